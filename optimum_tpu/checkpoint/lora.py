"""Merges a PEFT LoRA adapter into its base model's tensors as they are read."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor

from optimum_tpu.checkpoint.files import TensorFiles
from optimum_tpu.checkpoint.hub import ADAPTER_CONFIG, Repository
from optimum_tpu.checkpoint.weights import untie
from optimum_tpu.errors import CheckpointError, UnsupportedError

CONFIG = ADAPTER_CONFIG
_PART = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
# Settings under which an adapter is more than a sum of tensors.
_REFUSED = (
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "use_qalora",
    "arrow_config",
    "use_bdlora",
)


class Adapter:
    def __init__(self, repository: Repository, settings: dict[str, Any]) -> None:
        if settings.get("peft_type") != "LORA":
            raise UnsupportedError(f"only LoRA adapters can be merged, and this one is {settings.get('peft_type')}")
        if refused := [name for name in _REFUSED if settings.get(name)]:
            raise UnsupportedError(
                f"a LoRA adapter with `{refused[0]}` cannot be merged at load: merge it with peft first"
            )
        if str(settings.get("init_lora_weights")).startswith(("pissa", "olora", "loftq", "corda")):
            raise UnsupportedError(
                f"`{settings['init_lora_weights']}` changes the base weights: merge it with peft first"
            )
        if not settings.get("base_model_name_or_path"):
            raise CheckpointError(f"{CONFIG} of {repository.model_id} has no base_model_name_or_path")
        self.settings = settings
        self._files = TensorFiles(repository, ("adapter_model.safetensors", "adapter_model.bin"))
        self._parts: dict[str, dict[str, str]] = defaultdict(dict)  # the saved names that go into each tensor
        for saved in self._files.names:
            name = saved.removeprefix("base_model.model.").replace(".base_layer.", ".")
            match = _PART.fullmatch(name)
            self._parts[f"{match[1]}.weight" if match else name][match[2] if match else "whole"] = saved

    def attach(self, module: Any, tied: dict[str, list[str]]) -> None:
        """Checks that every tensor has its place, and unties those that the adapter changes under one name."""
        for name, parts in self._parts.items():
            if name not in tied:
                raise CheckpointError(f"the adapter's {next(iter(parts.values()))} matches no tensor of its base model")
            if ("A" in parts) != ("B" in parts):
                raise CheckpointError(f"the adapter has only one of lora_A and lora_B for {name}")
            if len(tied[name]) > 1:
                untie(module, name)

    def merged(self, read: Callable[[str], Tensor], name: str) -> Tensor:
        tensor, saved = read(name), self._parts.get(name, {})
        parts = {kind: self._files.read(source).float() for kind, source in saved.items()}
        shape, tensor = tensor.shape, parts.get("whole", tensor)
        if "A" in parts:
            rank, layer = len(parts["A"]), name.removesuffix(".weight")
            patterns = (self.settings.get("alpha_pattern") or {}).items()
            alpha = next(
                (x for key, x in patterns if re.match(rf"(.*\.)?({key})$", layer)), self.settings["lora_alpha"]
            )
            change = parts["B"] @ parts["A"] * (alpha / (rank**0.5 if self.settings.get("use_rslora") else rank))
            is_head = name.endswith("lm_head.weight")
            transposed = "lora_embedding" in saved["A"] or (self.settings.get("fan_in_fan_out") and not is_head)
            tensor = tensor.T if transposed else tensor
            if tensor.shape != change.shape:
                raise CheckpointError(f"the adapter's change to {name} does not have the shape of that tensor")
            tensor = tensor + change
            if "magnitude_vector" in parts:  # DoRA
                tensor = tensor * parts["magnitude_vector"][:, None] / tensor.norm(dim=1, keepdim=True)
            tensor = tensor.T if transposed else tensor
        if tensor.shape != shape:
            raise CheckpointError(
                f"the adapter's {name} is {list(tensor.shape)}, but the base model's is {list(shape)}"
            )
        return tensor
