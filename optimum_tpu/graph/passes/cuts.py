"""Cuts a tensor into the devices' shares. A quantized matrix is cut by its parts, and never through a group."""

import numpy as np
import torch

from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Node
from optimum_tpu.graph.ops import Op


def cut(x: Node, dim: int, indices: np.ndarray) -> Node:
    """Returns each device's own `indices` `[devices, n]` of a dimension."""
    if len(indices) == 1 and np.array_equal(indices[0], np.arange(x.shape[dim])):
        return x
    if x.op is not Op.DEQUANTIZE:
        return b.take(x, dim, b.table(indices))
    if dim == 1:
        return _cut_inputs(x, indices)
    return b.dequantize(x.settings.format, [cut(part, dim, indices) for part in x.inputs], x.dtype)


def zeroed(x: Node, counted: np.ndarray, trailing: int = 0) -> Node:
    """Clears the repeated indices of the dimension that has `trailing` others after it."""
    if counted.all():
        return x
    keep = b.cast(b.table(counted.reshape(counted.shape + (1,) * trailing)), torch.bool)
    return b.where(keep, x, 0, x.dtype)


def over_own_inputs(x: Node, weight: Node, indices: np.ndarray, counted: np.ndarray) -> tuple[Node, Node]:
    """Returns the operands of a device's partial sums over the inputs `indices`, of which some are `counted`.

    `x` holds those inputs alone, and `weight` all of them, in its dimension 1.
    """
    if weight.op is not Op.DEQUANTIZE:
        return x, zeroed(cut(weight, 1, indices), counted, trailing=weight.ndim - 2)
    if group := weight.settings.format.group:
        return _over_own_groups(x, weight, indices, counted, group)
    return zeroed(x, counted), cut(weight, 1, indices)


def _over_own_groups(x: Node, weight: Node, indices: np.ndarray, counted: np.ndarray, group: int) -> tuple[Node, Node]:
    """Gives a device every group in which it has an input, and zeros in `x` for the inputs that are others'."""
    touched = [np.unique(own // group) for own in indices]
    most_groups = max(map(len, touched))
    groups = np.stack([np.resize(own, most_groups) for own in touched])  # [devices, groups], padded with repeats
    columns = (groups[..., None] * group + np.arange(group)).reshape(len(groups), -1)
    places = np.zeros_like(columns)  # of each column's input in `x`
    is_own = np.zeros(columns.shape, bool)
    for device, own in enumerate(indices):
        (sources,) = np.nonzero(counted[device])
        own_groups, offsets = np.divmod(own[sources], group)
        own_columns = np.searchsorted(touched[device], own_groups) * group + offsets
        places[device, own_columns] = sources
        is_own[device, own_columns] = True
    width = columns.shape[1]
    in_place = width <= x.shape[-1] and (places == np.arange(width))[is_own].all()
    x = b.narrow(x, -1, 0, width) if in_place else b.take(x, -1, b.table(places))
    return zeroed(x, is_own), _cut_inputs(weight, columns.clip(max=weight.shape[1] - 1), groups)


def _cut_inputs(weight: Node, columns: np.ndarray, groups: np.ndarray | None = None) -> Node:
    """Cuts a quantized matrix's values to each device's `columns`, and its scales and zeros to its `groups`."""
    parts = dict(zip(weight.input_names, weight.inputs))
    parts["values"] = cut(parts["values"], 1, columns)
    for name in parts.keys() & {"scales", "zeros"}:
        assert groups is not None
        parts[name] = cut(parts[name], 1, groups)
    return b.dequantize(weight.settings.format, list(parts.values()), weight.dtype)
