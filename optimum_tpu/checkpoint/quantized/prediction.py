"""Tells from a config alone how a checkpoint holds its weights, so that a model can be sized before the download."""

import re
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from optimum_tpu.checkpoint.conversions import find_conversions
from optimum_tpu.checkpoint.orientation import is_transposed
from optimum_tpu.checkpoint.quantized.methods import scheme_of
from optimum_tpu.checkpoint.quantized.scheme import Layer
from optimum_tpu.graph.formats import Stored

_ROUTER = re.compile(r"router|gate$")  # some are linear layers, which quantizers spare without saying so


def predict_stored(module: Any, dtype: torch.dtype, expanded: Container[str] = ()) -> dict[str, Stored]:
    """Returns what `Weights.stored` will be if the skeleton's config is right. It states `dtype` for plain weights."""
    scheme = scheme_of(module.config)
    if scheme is None:
        return {}
    saved = revert_weight_conversion(module, dict(module.named_parameters()))
    conversions = find_conversions(module, saved)
    head = module.get_output_embeddings()
    stored = {}
    for name in _matrices(module):
        if name in expanded or name not in conversions:
            continue
        source = conversions[name].first_source  # which speaks for all the experts of a stack
        weight = module.get_parameter(name)
        transposed = is_transposed(module, name)
        layer = Layer(
            name=source.removesuffix(".weight"),
            shape=tuple((weight.mT if transposed else weight).shape[-saved[source].ndim :]),
            dtype=dtype,
            is_head=head is not None and weight is head.weight,
        )
        format = scheme.predict(layer)
        if format and format.group != 1:  # see `Matrix.is_compact`
            stored[name] = Stored(format, transposed)
    return stored


def _matrices(module: Any) -> Iterator[str]:
    """Yields the names of the linear layers' weights and of the stacks of experts. A tied head is an embedding."""
    for name, weight in module.named_parameters():
        layer = name.rpartition(".")[0]
        if isinstance(module.get_submodule(layer), nn.Linear | Conv1D):
            if weight.ndim == 2 and not _ROUTER.search(layer):
                yield name
        elif weight.ndim == 3 and layer.endswith("experts"):
            yield name
