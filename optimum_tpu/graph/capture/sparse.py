"""Recognises a sparse indexer, which scores every key for each token and lets attention see only the best.

Every modeling file that has one calls functions of the same names before and after it scores, and these get stand-ins.
What lies between them relates tokens to each other. So it is followed by its description, as in `scores.py`, and must
end as an `Indexer` layer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph import build as b
from optimum_tpu.graph.capture import markers
from optimum_tpu.graph.ir import Graph, Node, sources
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.recurrent import History
from optimum_tpu.graph.sparse import Indexer
from optimum_tpu.graph.tensors import TensorType

PROBLEM = "chooses the tokens to attend to in a way that the engine does not know"
MASK_FUNCTION = "build_attention_mask_from_topk"


# The stand-ins. Their `attention_mask` counts the tokens that are not padding, of which a traced sequence has none.


def _no_padding(config: Any, inputs_embeds: Tensor, attention_mask: Tensor | None) -> None:
    """Stands in for the mask that counts the tokens which are not padding."""


def _keys(keys: Tensor, attention_mask: Any) -> Tensor:
    return keys


def _groups(states: Tensor, attention_mask: Any, group_size: int) -> tuple[Tensor, None]:
    """Turns `[1, T, channels]` into `[1, T, group_size, channels]`: for each token, the group that would end in it."""
    rows = states[0]
    groups = markers.history(rows, group_size, 1) if group_size > 1 else rows[:, None]
    return groups[None], None


def _best_tokens(scores: Tensor, attention_mask: Any, budget: int) -> Tensor:
    return _best_groups(scores, attention_mask, budget, group_size=1)


def _best_groups(
    scores: Tensor, attention_mask: Any, budget: int, group_size: int, include_tail: bool = True
) -> Tensor:
    if attention_mask is not None:
        raise UnsupportedError(f"its indexer {PROBLEM}: it has a mask of the model's own making")
    if group_size > 1 and not include_tail:
        raise UnsupportedError(f"its indexer {PROBLEM}: it leaves a sequence's first tokens nothing to attend to")
    return markers.best_keys(scores[0], budget // group_size, group_size)[None]


def _selection_mask(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Tensor:
    """Lets the indices stand for the mask that shows nothing else."""
    return topk_indices


STAND_INS: dict[str, Callable] = {
    "create_compression_mask": _no_padding,
    "prepare_indexer_keys": _keys,
    "prepare_compression_groups": _groups,
    "select_indexer_tokens": _best_tokens,
    "select_compression_indices": _best_groups,
    MASK_FUNCTION: _selection_mask,
}


# The descriptions. They leave out positive factors, which do not change the order of scores.


@dataclass(frozen=True)
class _Keys:
    """All keys, once for each token: `[T, size, T]`."""

    k: Node  # [T, size]


@dataclass(frozen=True)
class _Products:
    """Each head's product with each key: `[T, heads, T]`."""

    q: Node  # [T, heads, size]
    k: Node
    rectified: bool = False


@dataclass(frozen=True)
class _Scores:
    """The weighted sum of rectified products over the heads: `[T, T]`."""

    products: _Products
    weights: Node  # [T, heads]


_Description = _Keys | _Products | _Scores


def concerns(name: str, result: Any, arguments: tuple) -> bool:
    """Tells whether an operator takes a description, or repeats keys `[1, 1, size, T]` for each token."""
    match name, arguments:
        case "expand", (Node(shape=(1, 1, size, 1), token_dim=3), *_) if _sizes(result) == (None, size, None):
            return True
    return any(isinstance(x, _Description) for x in arguments)


def follow(name: str, result: Tensor, *arguments: Any, **keywords: Any) -> _Description | Node:
    """Returns the description that an operator makes or, at the end, the `Indexer` layer. `result` is as traced."""
    match name, arguments:
        case "expand", (Node() as k, *_):
            return _Keys(b.permute(b.reshape(k, k.shape[2:], 1), (1, 0)))
        case "view" | "_unsafe_view" | "expand" | "clone" | "alias" | "squeeze" | "unsqueeze" | "select", (x, *_):
            if _sizes(result) == _described_sizes(x):
                return x
        case "bmm", (Node(token_dim=0) as q, _Keys(k)):
            return _Products(q, k)
        case "relu", (_Products(q, k),):
            return _Products(q, k, rectified=True)
        case "mul" | "div", (x, int() | float() as factor) if factor > 0 and not keywords:
            return x
        case "bmm", (Node(shape=(1, 1, heads), token_dim=0) as weights, _Products(rectified=True) as products):
            return _Scores(products, b.reshape(weights, (1, heads), 0))
        case "sum", (_Products(q, rectified=True) as products, *_) if _sizes(result) == (None, None):
            return _Scores(products, b.full(TensorType(q.shape[:2], torch.float32, 0), 1))
        case "best_keys", (_Scores() as scores, budget, group_size):
            return _indexer(scores, budget, group_size)
    raise UnsupportedError(PROBLEM)


def _sizes(x: Tensor) -> tuple[int | None, ...]:
    """Returns a traced tensor's sizes other than 1, with None for the number of tokens."""
    sizes = (None if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol else int(size) for size in x.shape)
    return tuple(size for size in sizes if size != 1)


def _described_sizes(x: _Description) -> tuple[int | None, ...]:
    match x:
        case _Keys(Node(shape=(_, size))) | _Products(Node(shape=(_, size, _))) if size > 1:
            return None, size, None
    return None, None


def _indexer(scores: _Scores, budget: int, group_size: int) -> Node:
    q, k = scores.products.q, scores.products.k
    if group_size > 1 and not _is_made_of_groups(k, group_size):
        raise UnsupportedError(PROBLEM)
    dtype = torch.promote_types(_exact_dtype(q), _exact_dtype(k))
    layer = Indexer(heads=q.shape[1], key_size=q.shape[2], budget=budget, group_size=group_size, dtype=dtype)
    inputs = (b.cast(q, dtype), b.cast(k, dtype), b.cast(scores.weights, torch.float32))
    return Node(Op.MIX, inputs, TensorType((1, layer.selected), torch.int32, 0), layer)


def _is_made_of_groups(k: Node, group_size: int) -> bool:
    """Tells whether keys depend on the tokens through `_groups` alone.

    The trace has a group for each token, where the model has fewer. Code that numbers them would come out wrong.
    """
    groups = (x for x in sources(k) if isinstance(x.settings, History) and x.settings.size == group_size)
    after_groups = Graph(tuple(groups), (k,))
    return not any(x.dynamic and (x.op is Op.MIX or not x.inputs) for x in after_groups.body)


def _exact_dtype(x: Node) -> torch.dtype:
    """Returns the type from which `x` was widened, if it was. Its products lose nothing in that type."""
    x = x.skipping(Op.RESHAPE, Op.PERMUTE, Op.EXPAND)
    was_widened = x.op is Op.CAST and x.dtype == torch.float32 and x.input("x").dtype.is_floating_point
    return x.input("x").dtype if was_widened else x.dtype
