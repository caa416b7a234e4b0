"""Along which dimensions an operator treats each index on its own.

Two things follow from that one fact. Requests can share a step only if tokens stay apart outside the mixing layers;
and a device can compute its part of a result from parts of the inputs.
"""

from math import gcd, prod

import numpy as np

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph.ir import Node
from optimum_tpu.graph.ops import ELEMENTWISE, EXPERTS, REDUCTIONS, Op

_MANY_TOKENS = 1_000_003  # a prime, so that no other size can be mistaken for a multiple of it
_ALONG_ONE_DIMENSION = REDUCTIONS | {Op.SLICE, Op.CAT, Op.CUMSUM, Op.TOPK, Op.GATHER, Op.SCATTER}


def input_dims(node: Node, dim: int) -> list[int | None] | None:
    """Returns the dimension of each input whose index i is all that index i of `dim` needs, or None if there is none.

    An entry of None is an input that every index needs whole.
    """
    op = node.op
    last = node.ndim - 1
    if op is Op.CAST:
        return [dim]  # even where there is one index alone, as with a key that all heads share
    if op in ELEMENTWISE or op in (Op.EXPAND, Op.FULL):
        return [_broadcast_dim(x, dim - node.ndim + x.ndim) for x in node.inputs]
    if op in _ALONG_ONE_DIMENSION:
        same_size = all(_long_shape(x)[dim] == _long_shape(node)[dim] for x in node.inputs)
        return [dim] * len(node.inputs) if dim != node.dim and same_size else None
    match op:
        case Op.PERMUTE:
            return [node.settings.dims[dim]]
        case Op.TAKE:
            index_dims = node.input("index").ndim
            if dim < node.dim:
                return [dim, None]
            if dim < node.dim + index_dims:
                return [None, dim - node.dim]
            return [dim - index_dims + 1, None]
        case Op.LINEAR:
            return [None, 0] if dim == last else [dim, None]
        case Op.LOW_RANK if dim == last:
            return [None, None, 0, None]
        case Op.MATMUL if dim == last:
            return [None, dim]
        case Op.MATMUL:
            return [dim, None] if dim == last - 1 else [dim, dim]
    return None


def _broadcast_dim(x: Node, dim: int) -> int | None:
    """Returns `dim`, unless `x` is repeated along it."""
    return dim if dim >= 0 and (x.shape[dim] > 1 or dim == x.token_dim) else None


def _long_shape(x: Node) -> tuple[int, ...]:
    return x.type.shape_for(_MANY_TOKENS)


def reshaped_part(node: Node, dim: int, indices: np.ndarray) -> tuple[int, np.ndarray] | None:
    """Finds the part of a reshape's input that holds just `indices` `[devices, n]` of the result's `dim`.

    Returns its dimension and its indices, or None if there is no such part.
    """
    x = node.input("x")
    source = _long_shape(x)
    target = _long_shape(node)
    outer = prod(target[:dim])
    found = max((d for d in range(len(source)) if outer % prod(source[:d]) == 0), default=None)
    if found is None or found == x.token_dim:
        return None
    # One index of the result is `repeats` runs of `run` elements, and one index of the input is a block of elements.
    repeats = outer // prod(source[:found])
    run = prod(target[dim + 1 :])
    block = prod(source[found + 1 :])
    common = gcd(run, block)
    run //= common
    block //= common
    if (run * block * repeats) % _MANY_TOKENS == 0:
        return None
    starts = (np.arange(repeats)[:, None] * target[dim] + indices[:, None, :]) * run
    elements = (starts[..., None] + np.arange(run)).reshape(len(indices), -1)
    if elements.shape[1] % block:
        return None
    blocks = elements.reshape(len(indices), -1, block)
    source_indices = blocks[..., 0] // block
    whole_blocks = source_indices[..., None] * block + np.arange(block)
    return (found, source_indices) if np.array_equal(blocks, whole_blocks) else None


def check_tokens_stay_apart(node: Node) -> None:
    """Raises unless each token's part of the result depends on that token alone, or the node is a mixing layer."""
    if any(x.op is Op.MASK for x in node.inputs):
        raise UnsupportedError("reads the attention mask outside transformers' attention interface")
    if not _keeps_tokens_apart(node):
        raise UnsupportedError("mixes tokens outside attention")


def _keeps_tokens_apart(node: Node) -> bool:
    dim = node.token_dim
    input_token_dims = [x.token_dim for x in node.inputs]
    if dim is None:
        return all(d is None for d in input_token_dims)
    if node.op is Op.RESHAPE:
        x = node.input("x")
        return x.token_dim is not None and prod(node.shape[:dim]) == prod(x.shape[: x.token_dim])
    if node.op is Op.MIX:
        return dim == 0 and all(x.token_dim == 0 and x.shape[0] == 1 for x in node.inputs if x.dynamic)
    if node.op in EXPERTS:
        return dim == 0 and node.input("x").token_dim == 0
    return counts_tokens(node) or input_dims(node, dim) == input_token_dims


def counts_tokens(node: Node) -> bool:
    """Tells whether the node is `arange(T)` or a running sum of ones: the two ways in which models number tokens."""
    if node.token_dim is None or node.shape[node.token_dim] != 1:
        return False
    if node.op is Op.CUMSUM:
        return node.dim == node.token_dim and is_filled(node.input("x"), 1)
    return node.op is Op.ARANGE


def is_filled(x: Node, value: int) -> bool:
    """Tells whether every element of `x` is known to be `value`."""
    x = x.skipping(Op.CAST, Op.EXPAND, Op.RESHAPE)
    return x.op is Op.FULL and x.settings.value == value
