"""Merges a PEFT LoRA adapter into its base model's tensors as they are read."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from optimum_tpu.checkpoint.files import TensorFiles
from optimum_tpu.checkpoint.hub import ADAPTER_CONFIG, Repository
from optimum_tpu.checkpoint.weights import untie
from optimum_tpu.errors import CheckpointError, UnsupportedError
from optimum_tpu.graph.formats import PartName

CONFIG = ADAPTER_CONFIG
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# A saved name gives the layer, and which part of its adapter the tensor is.
_PART = re.compile(r"(?P<layer>.+)\.lora_(?:embedding_)?(?P<part>A|B|magnitude_vector)(?:\.weight)?")
_REPLACEMENT = "replacement"  # the part that a tensor is if it was saved whole
# Initializations that move a share of the base weights into the adapter.
_REFUSED_INITIALIZATIONS = ("pissa", "olora", "loftq", "corda")
# Settings under which an adapter is more than a sum of tensors.
_REFUSED_SETTINGS = (
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "use_qalora",
    "arrow_config",
    "use_bdlora",
)


class Adapter:
    """A saved LoRA adapter. `settings` is the content of its config."""

    def __init__(self, repository: Repository, settings: dict[str, Any]) -> None:
        _refuse_unless_mergeable(settings)
        if not settings.get("base_model_name_or_path"):
            raise CheckpointError(f"{CONFIG} of {repository.model_id} has no base_model_name_or_path")
        self.settings = settings
        self._files = TensorFiles(repository, _WEIGHT_FILES)
        # For each weight of the base model, the saved name of each part that goes into it.
        self._parts: dict[str, dict[str, str]] = defaultdict(dict)
        for saved_name in self._files.names:
            name = saved_name.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if match := _PART.fullmatch(name):
                self._parts[f"{match['layer']}.weight"][match["part"]] = saved_name
            else:
                self._parts[name][_REPLACEMENT] = saved_name

    @property
    def changed_names(self) -> Collection[str]:
        """The weights of the base model that it changes. They cannot stay quantized."""
        return self._parts.keys()

    def attach(self, module: Any, tied: dict[str, list[str]]) -> None:
        """Checks that every tensor has its place, and unties those that the adapter changes under one name."""
        for name, parts in self._parts.items():
            if name not in tied:
                saved_name = next(iter(parts.values()))
                raise CheckpointError(f"the adapter's {saved_name} matches no tensor of its base model")
            if ("A" in parts) != ("B" in parts):
                raise CheckpointError(f"the adapter has only one of lora_A and lora_B for {name}")
            if len(tied[name]) > 1:
                untie(module, name)

    def merged(self, read: Callable[[str, PartName | None], Tensor], name: str, part: PartName | None = None) -> Tensor:
        """Returns the base model's weight, which `read` gives, with the adapter applied."""
        base = read(name, part)
        if name not in self._parts:
            return base
        saved_names = self._parts[name]
        parts = {kind: self._files.read(saved_name).float() for kind, saved_name in saved_names.items()}
        weight = parts.get(_REPLACEMENT, base)
        if "A" in parts:
            if self._is_transposed(name):
                weight = self._add_update(name, weight.T, parts).T
            else:
                weight = self._add_update(name, weight, parts)
        if weight.shape != base.shape:
            raise CheckpointError(
                f"the adapter's {name} is {list(weight.shape)}, but the base model's is {list(base.shape)}"
            )
        return weight

    def _add_update(self, name: str, weight: Tensor, parts: dict[str, Tensor]) -> Tensor:
        """Adds the scaled product of B, `[outputs, rank]`, and A, `[rank, inputs]`, to `[outputs, inputs]`."""
        update = parts["B"] @ parts["A"] * self._scaling(name, rank=len(parts["A"]))
        if weight.shape != update.shape:
            raise CheckpointError(f"the adapter's change to {name} does not have the shape of that tensor")
        weight = weight + update
        if "magnitude_vector" in parts:  # DoRA
            weight = weight * parts["magnitude_vector"][:, None] / weight.norm(dim=1, keepdim=True)
        return weight

    def _scaling(self, name: str, rank: int) -> float:
        """Returns the factor on a weight's update, as peft computes it."""
        layer = name.removesuffix(".weight")
        alpha = self.settings["lora_alpha"]
        for pattern, layer_alpha in (self.settings.get("alpha_pattern") or {}).items():
            if re.match(rf"(.*\.)?({pattern})$", layer):
                alpha = layer_alpha
                break
        return alpha / rank**0.5 if self.settings.get("use_rslora") else alpha / rank

    def _is_transposed(self, name: str) -> bool:
        """Returns whether the weight is `[inputs, outputs]`, as an embedding and GPT-2's layers are, but no head."""
        if "lora_embedding" in self._parts[name]["A"]:
            return True
        return bool(self.settings.get("fan_in_fan_out")) and not name.endswith("lm_head.weight")


def _refuse_unless_mergeable(settings: dict[str, Any]) -> None:
    if settings.get("peft_type") != "LORA":
        raise UnsupportedError(f"only LoRA adapters can be merged, and this one is {settings.get('peft_type')}")
    for name in _REFUSED_SETTINGS:
        if settings.get(name):
            raise UnsupportedError(f"a LoRA adapter with `{name}` cannot be merged at load: merge it with peft first")
    initialization = str(settings.get("init_lora_weights"))
    if initialization.startswith(_REFUSED_INITIALIZATIONS):
        raise UnsupportedError(f"`{initialization}` changes the base weights: merge it with peft first")
