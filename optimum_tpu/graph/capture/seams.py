"""Puts stand-ins in place of functions for which transformers has no interface, while one thread traces a model."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from optimum_tpu.errors import UnsupportedError

# Arguments of the forward pass that models hand on to every function, and that none of these reads.
_UNREAD = frozenset(
    {"position_ids", "position_embeddings", "cache_position", "input_ids", "use_cache", "return_dict"}
    | {"output_attentions", "output_hidden_states", "output_router_logits"}
)
_SWAPPING = threading.Lock()


@contextmanager
def swapped(module: nn.Module, stand_ins: Mapping[str, Callable]) -> Iterator[None]:
    """Replaces the functions of these names in the files that define the module's layers, for this thread alone.

    Only transformers' own files are touched. Elsewhere, a function of the same name may mean something else.
    """
    files = {base.__module__ for layer in module.modules() for base in type(layer).__mro__}
    spaces = [vars(sys.modules[name]) for name in files if name.startswith("transformers.models.")]
    with _SWAPPING:
        originals = [(space, name, value) for space in spaces for name, value in list(space.items())]
        changed = []
        for space, name, original in originals:
            if replacement := _replacement(name, original, stand_ins):
                space[name] = replacement
                changed.append((space, name, original))
        try:
            yield
        finally:
            for space, name, original in changed:
                space[name] = original


def _replacement(name: str, original: Any, stand_ins: Mapping[str, Callable]) -> Any:
    if name in stand_ins:
        return _on_this_thread(partial(_call, name, stand_ins[name]), original)
    if inspect.isclass(original) and issubclass(original, torch.autograd.Function):
        # The tracer refuses a function with a gradient of its own, though only its forward pass matters.
        forward = partial(original.forward, torch.autograd.function.FunctionCtx())
        return SimpleNamespace(apply=_on_this_thread(forward, original.apply))
    return None


def _on_this_thread(stand_in: Callable, original: Callable) -> Callable:
    tracer = threading.get_ident()
    return lambda *args, **kwargs: (stand_in if threading.get_ident() == tracer else original)(*args, **kwargs)


def _call(name: str, stand_in: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a stand-in, and refuses an argument that its function has gained since the stand-in was written."""
    known = inspect.signature(stand_in).parameters
    for keyword, value in kwargs.items():
        if keyword not in known and keyword not in _UNREAD and value is not None:
            raise UnsupportedError(f"`{name}` is given `{keyword}`, which the engine does not apply")
    return stand_in(*args, **{keyword: value for keyword, value in kwargs.items() if keyword in known})
