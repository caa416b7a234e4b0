"""Finds, makes and undoes the ties by which several of a module's names share one weight."""

from collections import defaultdict
from typing import Any

from torch import nn

from optimum_tpu.checkpoint.conversions import find_conversions
from optimum_tpu.checkpoint.tensors import Tensors


def tied_names(module: Any) -> dict[str, list[str]]:
    """Maps each weight's name to all the names that share its tensor, itself first."""
    groups = defaultdict(list)
    for name, weight in module.named_parameters(remove_duplicate=False):
        groups[id(weight)].append(name)
    tied = {}
    for group in groups.values():
        for name in group:
            tied[name] = [name, *(other for other in group if other != name)]
    return tied


def untie(module: Any, name: str) -> None:
    """Gives this name a weight of its own."""
    owner, _, attribute = name.rpartition(".")
    weight = nn.Parameter(module.get_parameter(name).clone(), requires_grad=False)
    setattr(module.get_submodule(owner), attribute, weight)


def tie_missing_head(modules: list[Any], files: Tensors) -> bool:
    """Ties the head to the embedding if the checkpoint is of the bare decoder, as those for embeddings are.

    The logits then mean nothing. Returns whether it did so, to each of the modules.
    """
    module = modules[0]
    head = module.get_output_embeddings()
    is_named_bare = type(module.base_model).__name__ in (module.config.architectures or ())
    is_bare = is_named_bare or not any(name.startswith(f"{module.base_model_prefix}.") for name in files.names)
    if not is_bare or head is None or head.weight is module.get_input_embeddings().weight:
        return False
    head_name = next(name for name, weight in module.named_parameters() if weight is head.weight)
    if head_name in find_conversions(module, files.names):
        return False
    for each in modules:
        each.get_output_embeddings().weight = each.get_input_embeddings().weight
        each.get_output_embeddings().bias = None
    return True
