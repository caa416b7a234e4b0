"""Reads the input embedding back from the devices."""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn

from optimum_tpu.engine.engine import Engine
from optimum_tpu.errors import UnsupportedError
from optimum_tpu.executor.programs import Programs

_ROWS_AT_ONCE = 2048


def read_embedding(module: Any, engine: Engine, programs: Programs) -> nn.Embedding:
    """Returns a copy of the skeleton's embedding layer, on the host, with the weight that the devices hold."""
    layer = copy.deepcopy(module.get_input_embeddings())
    if not isinstance(layer, nn.Embedding):
        raise UnsupportedError(f"the model's input embedding is a {type(layer).__name__}, which cannot be read back")
    weight = torch.empty(layer.weight.shape, dtype=layer.weight.dtype)

    def read_rows() -> None:
        for start in range(0, len(weight), _ROWS_AT_ONCE):
            ids = np.arange(start, start + _ROWS_AT_ONCE, dtype=np.int32).clip(max=len(weight) - 1)
            programs.run("table_rows", _ROWS_AT_ONCE, table_ids=ids)
            rows = torch.tensor(programs.runtime.read(programs.take("table_rows")))
            weight[start : start + _ROWS_AT_ONCE] = rows[: len(weight) - start]

    engine.while_idle(read_rows)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer
