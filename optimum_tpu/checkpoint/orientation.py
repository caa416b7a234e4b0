"""Tells which side of a module's weight is its inputs."""

from typing import Any

from transformers.pytorch_utils import Conv1D


def is_transposed(module: Any, name: str) -> bool:
    """Tells whether the weight is `[..., inputs, outputs]`, as GPT-2's layers and gpt-oss's stacks of experts are."""
    owner = module.get_submodule(name.rpartition(".")[0])
    return isinstance(owner, Conv1D) or bool(getattr(owner, "is_transposed", False))
