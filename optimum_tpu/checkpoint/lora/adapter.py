"""Reads a LoRA adapter, and finds the weights of the base model that its tensors belong to."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from torch import Tensor

from optimum_tpu.checkpoint.conversions import Conversion, find_conversions, is_skipped
from optimum_tpu.checkpoint.files import TensorFiles
from optimum_tpu.checkpoint.hub import ADAPTER_CONFIG, Repository
from optimum_tpu.checkpoint.tensors import HeldTensors, Tensors
from optimum_tpu.errors import CheckpointError, UnsupportedError

_PREFIX = "base_model.model."  # of a PEFT model's names
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# These move a share of the base weights into the adapter. That of the second kind depends on chance or on data.
_REPEATABLE_INITIALIZATIONS = ("pissa", "olora")
_REFUSED_INITIALIZATIONS = ("pissa_niter", "loftq", "corda", "astra", "lora_ga")
# Settings under which an adapter is more than a sum of tensors.
_REFUSED_SETTINGS = (
    "alora_invocation_tokens",
    "layer_replication",
    "use_qalora",
    "arrow_config",
    "use_bdlora",
    "kasa_config",
)


class Role(Enum):
    """What one of an adapter's tensors is to its weight."""

    A = auto()  # [rank, inputs]
    B = auto()  # [outputs, rank]
    MAGNITUDES = auto()  # DoRA's, [outputs]
    BIAS = auto()  # B's own, which is scaled as the product is
    ROWS = auto()  # new embeddings for some tokens
    COPY = auto()  # the whole weight, for this layer alone
    ORIGINAL = auto()  # the whole weight, for every layer that is tied to it too


# How peft spells each. Wrappers around one layer nest, as `base_layer`.
_LAYER = r"(?P<layer>.+?)(?P<wrappers>(\.base_layer)*)"
_SPELLINGS = {
    Role.A: rf"{_LAYER}\.lora_(embedding_A|A\.weight)",
    Role.B: rf"{_LAYER}\.lora_(embedding_B|B\.weight)",
    Role.MAGNITUDES: rf"{_LAYER}\.lora_magnitude_vector(\.weight)?",
    Role.BIAS: rf"{_LAYER}\.lora_B\.(?P<tensor>bias)",
    Role.ROWS: r"(?P<layer>.+)\.token_adapter\.trainable_tokens_delta",
    Role.ORIGINAL: r"(?P<layer>.+?)(\.token_adapter|\.base_layer|\.original_module)+\.(?P<tensor>.+)",
    Role.COPY: r"(?P<layer>.+?)(\.modules_to_save)?\.(?P<tensor>[^.]+)",
}


@dataclass
class Change:
    """What an adapter does to one tensor."""

    key: str  # by which the settings name it: the layer, or for `target_parameters` the tensor
    saved: dict[Role, str] = field(default_factory=dict)  # the names of the adapter's tensors

    @property
    def first_name(self) -> str:
        return next(iter(self.saved.values()))


@dataclass(frozen=True)
class Target:
    """The changes that go into one of the module's weights: several, if transformers joins it from older ones."""

    conversion: Conversion
    changes: dict[str, Change]  # for each of the conversion's sources

    @property
    def sole_change(self) -> Change | None:
        """The change, if the weight is used as it was saved."""
        return None if self.conversion.converter else self.changes[self.conversion.first_source]


class Adapter:
    """One LoRA adapter's tensors, and the content of its config as `settings`.

    One from a model in memory has that model's own `scalings`, by layer.
    """

    def __init__(self, settings: dict[str, Any], tensors: Tensors, scalings: dict[str, float] | None = None) -> None:
        self._scalings = scalings or {}
        self.settings = settings
        self.tensors = tensors

    @classmethod
    def saved_in(cls, repository: Repository) -> "Adapter":
        if (settings := repository.adapter_settings) is None:
            raise CheckpointError(f"{repository.model_id} is no adapter: it has no {ADAPTER_CONFIG}")
        _check_settings(settings)
        files = TensorFiles(repository, _WEIGHT_FILES)
        files.fetch(files.names)
        return cls(settings, files)

    @classmethod
    def active_in(cls, peft_model: Any) -> "Adapter":
        import peft  # whoever has such a model has peft

        active = peft_model.active_adapters  # a method, where transformers has added the adapter
        name, *others = active() if callable(active) else active
        if others:
            raise UnsupportedError("the PEFT model has several active adapters: choose one with its `set_adapter`")
        settings = peft_model.peft_config[name].to_dict()
        _check_settings(settings)
        tensors = peft.get_peft_model_state_dict(peft_model, adapter_name=name, save_embedding_layers=False)
        scalings = {
            key.removeprefix(_PREFIX): layer.scaling[name]
            for key, layer in peft_model.named_modules()
            if isinstance(layer, peft.tuners.lora.LoraLayer) and name in layer.scaling
        }
        return cls(settings, HeldTensors(tensors), scalings)

    @property
    def initialization(self) -> str | None:
        """The method by which a share of the base weights was moved into the adapter, if any was."""
        method = str(self.settings.get("init_lora_weights"))
        return method if method in _REPEATABLE_INITIALIZATIONS else None

    def read(self, change: Change, role: Role) -> Tensor:
        return self.tensors.read(change.saved[role]).float()

    def scaling(self, change: Change, rank: int) -> float:
        """Returns the factor on the product of B and A, as peft computes it."""
        if change.key in self._scalings:
            return self._scalings[change.key]
        patterns = (self.settings.get("alpha_pattern") or {}).items()
        matching = (alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", change.key))
        alpha = next(matching, self.settings["lora_alpha"])
        return alpha / rank**0.5 if self.settings.get("use_rslora") else alpha / rank

    def changes(self, module: Any) -> dict[str, Change]:
        """Returns the change to each tensor, by the name that the tensor had when the adapter was saved."""
        changes: dict[str, Change] = {}
        for saved_name in self.tensors.names:
            role, found = _parse(saved_name)
            layer = found["layer"]
            if role in (Role.A, Role.B) and (parameters := self._targeted_parameters(module, layer)):
                depth = found["wrappers"].count(".base_layer")  # the outermost wrapper is the last parameter's
                name = parameters[-1 - depth % len(parameters)]
                key = name
            else:
                name = f"{layer}.{found.get('tensor') or 'weight'}"
                key = layer
            changes.setdefault(name, Change(key)).saved[role] = saved_name
        for name, change in changes.items():
            if (Role.A in change.saved) != (Role.B in change.saved):
                raise CheckpointError(f"the adapter has only one of lora_A and lora_B for {name}")
        return changes

    def targets(self, module: Any) -> dict[str, Target]:
        """Returns what goes into each of the module's weights. Raises for a tensor that has no place."""
        changes = self.changes(module)
        conversions = find_conversions(module, changes)
        placed = {source for conversion in conversions.values() for source in conversion.sources}
        for name, change in changes.items():
            if name not in placed and not (placed and is_skipped(module, name)):
                raise CheckpointError(f"the adapter's {change.first_name} matches no tensor of its base model")
        if not changes:
            raise CheckpointError("the adapter has no tensors")
        return {name: Target(x, {source: changes[source] for source in x.sources}) for name, x in conversions.items()}

    def _targeted_parameters(self, module: Any, layer: str) -> list[str]:
        """Returns the layer's tensors that `target_parameters` names, in the order in which peft wraps them."""
        if not (wanted := self.settings.get("target_parameters")):
            return []
        try:
            names = [name for name, _ in module.get_submodule(layer).named_parameters(layer, recurse=False)]
        except AttributeError:  # it was saved under an older name
            return []
        return [name for name in names if any(f".{name}".endswith(f".{ending}") for ending in wanted)]


def _parse(saved_name: str) -> tuple[Role, dict[str, str]]:
    name = saved_name.removeprefix(_PREFIX)
    for role, spelling in _SPELLINGS.items():
        if match := re.fullmatch(spelling, name):
            return role, match.groupdict()
    raise CheckpointError(f"the adapter's {saved_name} matches no tensor of its base model")


def _check_settings(settings: dict[str, Any]) -> None:
    if settings.get("peft_type") != "LORA":
        raise UnsupportedError(f"only LoRA adapters can be loaded, and this one is {settings.get('peft_type')}")
    for name in _REFUSED_SETTINGS:
        if settings.get(name):
            raise UnsupportedError(f"a LoRA adapter with `{name}` cannot be loaded: merge it with peft first")
    initialization = str(settings.get("init_lora_weights"))
    if initialization.startswith(_REFUSED_INITIALIZATIONS):
        raise UnsupportedError(f"`{initialization}` changes the base weights: merge it with peft first")
