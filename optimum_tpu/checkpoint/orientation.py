"""Tells which side of a module's weight is its inputs."""

from typing import Any

from transformers.pytorch_utils import Conv1D


def is_transposed(module: Any, name: str) -> bool:
    """Tells whether the weight is `[..., inputs, outputs]`, as GPT-2's layers and gpt-oss's stacks of experts are."""
    owner = module.get_submodule(name.rpartition(".")[0])
    weights = dict(owner.named_parameters(recurse=False))
    if {"gate_up_proj", "down_proj"} <= weights.keys():  # not all such experts say so, but their shapes do
        return weights["gate_up_proj"].shape[-1] == 2 * weights["down_proj"].shape[-2]
    return isinstance(owner, Conv1D) or getattr(owner, "is_transposed", False)
