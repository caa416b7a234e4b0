"""Recognises attention that a model writes by hand: two products, with a scale, a mask and a softmax between them.

No node can relate tokens to each other. So a matrix of scores `[..., T, T]` is followed by its description, and must
end as an `Attention` layer. Whatever else is done to it is refused.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph import build as b
from optimum_tpu.graph.capture import markers
from optimum_tpu.graph.capture.markers import Slopes
from optimum_tpu.graph.interpreter import evaluate
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.settings import Constant
from optimum_tpu.graph.tensors import TensorType

PROBLEM = "relates tokens to each other outside transformers' attention interface"
_CHECKED_POSITIONS = 2**15  # over which a bias must be a straight line
_LOWEST = torch.finfo(torch.float16).min  # a score this low stands for minus infinity


@dataclass(frozen=True)
class Scores:
    q: Node  # [heads, T, size]
    k: Node  # [heads, size, T]
    scale: float = 1.0
    slopes: Node | None = None
    mask: Node | None = None


@dataclass(frozen=True)
class Probabilities:
    scores: Scores


@dataclass(frozen=True)
class Hidden:
    """A mask as booleans, which are True where a key is hidden."""

    mask: Node


class Zeros:
    """A matrix of scores to start a sum from."""


_DESCRIPTIONS = (Scores, Probabilities, Hidden, Zeros, Slopes)


def is_pairwise(x: Any) -> bool:
    """Tells whether a traced value is a tensor `[..., T, T]`."""
    if not isinstance(x, Tensor) or x.ndim < 2:
        return False
    return all(isinstance(size, torch.SymInt) and size.node.expr.is_Symbol for size in x.shape[-2:])


def concerns(result: Any, arguments: tuple) -> bool:
    """Tells whether an operator makes a matrix of scores, or takes a description."""
    return is_pairwise(result) or any(isinstance(x, _DESCRIPTIONS) for x in arguments)


def follow(name: str, result: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """Returns what an operator makes of descriptions, or the description that it starts. `result` is as traced."""
    if "alpha" in keywords:
        raise UnsupportedError(PROBLEM)
    match name, arguments:
        case "bmm", (Node(token_dim=1) as q, Node(token_dim=2) as k):
            return Scores(q, k)
        case "bmm", (Probabilities(scores), Node(token_dim=1) as v):
            return _attention(scores, v)
        case "zeros", _:
            return Zeros()
        case "_to_copy", (Node(op=Op.MASK) as mask,) if result.dtype == torch.bool:
            return Hidden(mask)
        case "view" | "_unsafe_view" | "expand" | "clone" | "alias" | "_to_copy", (Scores() | Probabilities() as x, *_):
            if is_pairwise(result) and result.is_floating_point() and result.shape[:-2].numel() == _heads(x):
                return x
        case "alias" | "slice", (Slopes() as slopes, *_) if result.numel() == slopes.values.shape[0]:
            return slopes
        case "add", (Scores() as scores, other) | (other, Scores() as scores):
            return _plus(scores, other)
        case "mul", (Scores(slopes=None, mask=None) as scores, int() | float() as factor):
            return replace(scores, scale=scores.scale * factor)
        case "div", (Scores(slopes=None, mask=None) as scores, int() | float() as divisor) if not keywords:
            return replace(scores, scale=scores.scale / divisor)
        case "masked_fill", (Scores(mask=None) as scores, Hidden(mask), float() as value) if value <= _LOWEST:
            return replace(scores, mask=mask)
        case "maximum", (Scores() as scores, Node(op=Op.FULL) as floor) if floor.settings.value <= _LOWEST:
            return scores
        case "softmax_over_keys", (Scores() as scores,):
            return Probabilities(scores)
    raise UnsupportedError(PROBLEM)


def _heads(x: Scores | Probabilities) -> int:
    return (x if isinstance(x, Scores) else x.scores).q.shape[0]


def _plus(scores: Scores, other: Any) -> Scores:
    match scores, other:
        case _, Zeros():
            return scores
        case Scores(mask=None), Node(op=Op.MASK):
            return replace(scores, mask=other)
        case Scores(slopes=None), Slopes(values):
            return replace(scores, slopes=values)
        case Scores(slopes=None), Node(shape=(*_, 1, 1)) if other.token_dim == other.ndim - 1:
            return replace(scores, slopes=_slopes(other))
    raise UnsupportedError(PROBLEM)


def _slopes(bias: Node) -> Node:
    """Returns ALiBi's slopes `[heads]`, if a bias `[..., heads, 1, T]` grows evenly with the key's position alone."""

    def unrounded(node: Node, *inputs: Tensor) -> Tensor:
        return inputs[0].float() if node.op is Op.CAST and node.dtype.is_floating_point else evaluate(node, *inputs)

    graph = Graph((), (bias,))
    if graph.find(Op.INPUT, Op.WEIGHT):
        raise UnsupportedError(PROBLEM)
    (values,) = graph.sized(_CHECKED_POSITIONS).run(unrounded, ())
    rises = (values - values[..., :1]).reshape(-1, _CHECKED_POSITIONS)
    slopes = rises[:, 1]
    if not torch.allclose(rises, slopes[:, None] * torch.arange(_CHECKED_POSITIONS), rtol=1e-5, atol=0):
        raise UnsupportedError(PROBLEM)
    return Node(Op.CONSTANT, (), TensorType((len(slopes),), torch.float32), Constant(tuple(slopes.tolist())))


def _attention(scores: Scores, v: Node) -> Node:
    """Returns `[heads, T, size]` for v of that shape."""
    if scores.mask is None:
        raise UnsupportedError("attends without a causal mask")
    if scores.slopes is not None and scores.slopes.shape != (_heads(scores),):
        raise UnsupportedError(PROBLEM)
    q, v = (b.permute(x, (1, 0, 2)) for x in (scores.q, v))
    k = b.permute(scores.k, (2, 0, 1))
    result = markers.attention_node(v.type.to(q.dtype), q, k, v, None, scores.mask, scores.scale, None, scores.slopes)
    return b.permute(b.cast(result, v.dtype), (1, 0, 2))
