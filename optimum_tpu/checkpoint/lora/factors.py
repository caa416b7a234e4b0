"""Keeps an adapter apart from its base model, as two matrices for each product that it changes."""

from typing import Any, NamedTuple

from torch import Tensor

from optimum_tpu.checkpoint.lora.adapter import Adapter, Change, Role
from optimum_tpu.checkpoint.ties import tied_names
from optimum_tpu.errors import CheckpointError, UnsupportedError

# What the other kinds of tensor come from, in the words of peft's config.
_CAUSES = {
    Role.MAGNITUDES: "it has `use_dora`",
    Role.BIAS: "it has `lora_bias`",
    Role.ROWS: "it has `trainable_token_indices`",
    Role.COPY: "it replaces {name} (`modules_to_save`, `bias` or saved embeddings)",
    Role.ORIGINAL: "it replaces {name} (`modules_to_save`, `bias` or saved embeddings)",
}


class Factors(NamedTuple):
    """The two matrices whose product an adapter adds to a weight, in float32 on the host."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], with the adapter's scaling in it


def only_merged(adapter_name: str, cause: str) -> UnsupportedError:
    """Returns the error for an adapter that can be merged, but not kept apart."""
    return UnsupportedError(
        f"the adapter {adapter_name!r} cannot be chosen by request, since {cause}. "
        "Give it as the model's id instead, which merges it"
    )


def factors_of(adapter: Adapter, adapter_name: str, module: Any) -> dict[str, Factors]:
    """Returns the factors by the name of their weight, or refuses an adapter that has anything else."""
    if adapter.initialization:
        raise only_merged(adapter_name, f"`{adapter.initialization}` changes the base weights")
    if adapter.settings.get("lora_bias"):
        raise only_merged(adapter_name, _CAUSES[Role.BIAS])
    tied = tied_names(module)
    dtype = module.dtype
    factors = {}
    for name, target in adapter.targets(module).items():
        change = target.sole_change
        if change and (role := next((role for role in change.saved if role in _CAUSES), None)):
            raise only_merged(adapter_name, _CAUSES[role].format(name=name))
        if change is None or len(tied[name]) > 1 or module.get_parameter(name).ndim != 2:
            raise only_merged(adapter_name, f"it changes {name}")
        factors[name] = _read(adapter, change)
        if not all(x.to(dtype).isfinite().all() for x in factors[name]):  # a zero times them would reach every request
            raise CheckpointError(f"the adapter {adapter_name!r} has values that are not finite in {dtype} for {name}")
    return factors


def _read(adapter: Adapter, change: Change) -> Factors:
    down = adapter.read(change, Role.A).clone()  # its file or its module may change
    return Factors(down, adapter.read(change, Role.B) * adapter.scaling(change, rank=len(down)))
