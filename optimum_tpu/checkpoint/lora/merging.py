"""Merges a LoRA adapter into its base model's tensors as they are read."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from optimum_tpu.checkpoint.conversions import find_conversions
from optimum_tpu.checkpoint.lora.adapter import Adapter, Change, Role, Target
from optimum_tpu.checkpoint.orientation import is_transposed
from optimum_tpu.checkpoint.ties import tied_names, untie
from optimum_tpu.errors import CheckpointError, UnsupportedError
from optimum_tpu.graph.formats import PartName

_WHOLE = (Role.COPY, Role.ORIGINAL)  # the first wins
_SHARED_BY_TIES = (Role.ORIGINAL, Role.ROWS)


def with_vocabulary_of(adapter: Adapter, module: Any, config: Any) -> Any:
    """Returns the base module's config for as many tokens as the adapter has, if it saved their embeddings."""
    config = copy.deepcopy(config)
    changes = adapter.changes(module)
    for name, conversion in find_conversions(module, changes).items():
        if _owner(module, name) in (module.get_input_embeddings(), module.get_output_embeddings()):
            saved = changes[conversion.first_source].saved
            for role in saved.keys() & _WHOLE:
                config.get_text_config().vocab_size = adapter.tensors.type(saved[role]).shape[0]
    return config


class Merge:
    """Applies one adapter to the tensors of a skeleton.

    Making it changes the skeleton: it unties what the adapter tells apart, and adds the adapter's biases.
    """

    def __init__(self, adapter: Adapter, module: Any) -> None:
        self._adapter = adapter
        self._module = module
        self._new_biases = _add_biases(adapter, module)
        self._targets = adapter.targets(module)
        self._share_with_tied_weights()
        self._untie_what_differs()

    @property
    def changed_names(self) -> Collection[str]:
        """The weights that it changes. They cannot stay quantized."""
        return self._targets.keys()

    def read(self, read_base: Callable[[str, PartName | None], Tensor], name: str, part: PartName | None) -> Tensor:
        """Returns the base model's tensor with the adapter applied."""
        if part:
            return read_base(name, part)
        shape = self._module.get_parameter_or_buffer(name).shape
        weight = torch.zeros(shape) if name in self._new_biases else read_base(name, None)
        if weight.shape[1:] == shape[1:] and weight.shape != shape:
            weight = weight[: shape[0]]  # the adapter's vocabulary may be smaller
        if target := self._targets.get(name):
            weight = self._changed(name, weight, target)
        if weight.shape != shape:
            raise CheckpointError(f"with the adapter {name} is {list(weight.shape)}, but the model needs {list(shape)}")
        return weight

    def _sole_change(self, name: str) -> Change | None:
        return self._targets[name].sole_change if name in self._targets else None

    def _share_with_tied_weights(self) -> None:
        """Gives the weights that are tied to a changed one those of its changes that follow a tie."""
        for name, (_, *aliases) in tied_names(self._module).items():
            if (change := self._sole_change(name)) is None:
                continue
            shared = {role: saved for role, saved in change.saved.items() if role in _SHARED_BY_TIES}
            if not shared:
                continue
            for alias in aliases:
                if alias not in self._targets:
                    conversion = find_conversions(self._module, [alias])[alias]
                    self._targets[alias] = Target(conversion, {alias: Change(change.key)})
                if other := self._sole_change(alias):
                    other.saved = shared | other.saved

    def _untie_what_differs(self) -> None:
        """Unties each changed weight from those that the adapter does not change in the same way."""
        for name, (_, *aliases) in tied_names(self._module).items():
            change = self._sole_change(name)
            others = map(self._sole_change, aliases)
            if change and any(other is None or other.saved != change.saved for other in others):
                untie(self._module, name)

    def _changed(self, name: str, weight: Tensor, target: Target) -> Tensor:
        if (change := target.sole_change) is None:
            return self._sum(name, weight, self._joined_update(name, target))
        read = self._adapter.read
        weight = next((read(change, role) for role in _WHOLE if role in change.saved), weight)
        if Role.ROWS in change.saved:
            weight = self._with_rows(name, weight, change)
        if Role.BIAS in change.saved:
            rank = self._adapter.tensors.type(change.saved[Role.BIAS].removesuffix("bias") + "weight").shape[1]
            weight = self._sum(name, weight, read(change, Role.BIAS) * self._adapter.scaling(change, rank))
        if Role.A not in change.saved:
            return weight
        if weight.ndim == 3:
            return self._sum(name, weight, self._experts_update(name, change, experts=len(weight)))
        if isinstance(_owner(self._module, name), nn.Embedding) or is_transposed(self._module, name):
            return self._with_update(name, weight.T, change).T
        return self._with_update(name, weight, change)

    def _with_update(self, name: str, weight: Tensor, change: Change) -> Tensor:
        """Adds the scaled product of B and A to `[outputs, inputs]`."""
        rank = self._adapter.tensors.type(change.saved[Role.A]).shape[0]
        if method := self._adapter.initialization:
            weight = weight - _first_update(method, weight.float(), rank, self._adapter.scaling(change, rank))
        weight = self._sum(name, weight, self._update(change))
        if Role.MAGNITUDES in change.saved:
            weight = weight * self._adapter.read(change, Role.MAGNITUDES)[:, None] / weight.norm(dim=1, keepdim=True)
        return weight

    def _update(self, change: Change) -> Tensor:
        down = self._adapter.read(change, Role.A)
        up = self._adapter.read(change, Role.B)
        if not (down.ndim == up.ndim == 2 and up.shape[1] == len(down)):
            raise CheckpointError(f"the adapter's lora_A and lora_B for {change.key} are not two factors of a matrix")
        return up @ down * self._adapter.scaling(change, rank=len(down))

    def _experts_update(self, name: str, change: Change, experts: int) -> Tensor:
        """Returns the update of a stack. A is `[experts * rank, inputs]`, and B is `[outputs, rank * experts]`."""
        self._refuse_unless_plain(name, change)
        down = self._adapter.read(change, Role.A).unflatten(0, (experts, -1))
        up = self._adapter.read(change, Role.B).unflatten(1, (-1, experts)).permute(2, 0, 1)
        update = up @ down * self._adapter.scaling(change, rank=down.shape[1])
        return update.mT if getattr(_owner(self._module, name), "is_transposed", False) else update

    def _joined_update(self, name: str, target: Target) -> Tensor:
        """Takes the updates through the conversion that their weights took, such as from experts to a stack."""
        for change in target.changes.values():
            self._refuse_unless_plain(name, change)
        return target.conversion.run(lambda source: self._update(target.changes[source]), name)[name]

    def _refuse_unless_plain(self, name: str, change: Change) -> None:
        if change.saved.keys() != {Role.A, Role.B} or self._adapter.initialization:
            raise UnsupportedError(f"only plain LoRA can be merged into {name}: merge this adapter with peft first")

    def _with_rows(self, name: str, weight: Tensor, change: Change) -> Tensor:
        ids = self._adapter.settings.get("trainable_token_indices") or []
        if isinstance(ids, dict):  # by layer
            layer = change.saved[Role.ROWS].partition(".token_adapter")[0]
            ids = next((own for ending, own in ids.items() if layer.endswith(ending)), [])
        rows = self._adapter.read(change, Role.ROWS)
        if len(ids) != len(rows) or max(ids, default=0) >= len(weight):
            raise CheckpointError(
                f"the adapter's trainable_token_indices do not fit the {len(weight)} rows of {name}: if it added "
                "tokens, save it with save_embedding_layers=True"
            )
        return weight.float().index_copy(0, torch.tensor(ids), rows)

    def _sum(self, name: str, weight: Tensor, update: Tensor) -> Tensor:
        if weight.shape != update.shape:
            raise CheckpointError(f"the adapter's change to {name} does not have the shape of that tensor")
        return weight + update


def _owner(module: Any, name: str) -> Any:
    return module.get_submodule(name.rpartition(".")[0])


def _add_biases(adapter: Adapter, module: Any) -> set[str]:
    """Gives a bias to each layer that has none and gets one from `lora_bias`. Returns their names."""
    layers = [change.key for change in adapter.changes(module).values() if Role.BIAS in change.saved]
    added: set[str] = set()
    for name in find_conversions(module, [f"{layer}.weight" for layer in layers]):
        layer = _owner(module, name)
        if isinstance(layer, nn.Linear) and layer.bias is None:
            layer.bias = nn.Parameter(layer.weight.new_empty(layer.out_features), requires_grad=False)
            added.add(name.removesuffix("weight") + "bias")
    return added


def _first_update(method: str, weight: Tensor, rank: int, scaling: float) -> Tensor:
    """Returns the share of `[outputs, inputs]` with which PiSSA or OLoRA starts an adapter."""
    if method == "pissa":
        left, values, right = torch.linalg.svd(weight, full_matrices=False)
        return left[:, :rank] * values[:rank] @ right[:rank]
    orthogonal, triangular = torch.linalg.qr(weight)
    return scaling * orthogonal[:, :rank] @ triangular[:rank]
