"""The few operators on complex tensors that some models write RoPE with. A complex value is a pair of real nodes."""

from functools import partial
from typing import Any

from optimum_tpu.graph import build as b
from optimum_tpu.graph.capture import aten
from optimum_tpu.graph.ir import Node

Pair = tuple[Node, Node]


def _multiply(out: Node, x: Pair | Node | float, y: Pair | Node | float) -> Pair:
    times = partial(b.pointwise, "mul", dtype=out.dtype)
    if not isinstance(x, tuple):
        return _multiply(out, y, x)
    if not isinstance(y, tuple):
        return times(x[0], y), times(x[1], y)
    real = b.pointwise("sub", times(x[0], y[0]), times(x[1], y[1]))
    return real, b.pointwise("add", times(x[0], y[1]), times(x[1], y[0]))


def _on_both_parts(name: str, out: Node, x: Pair, *arguments: Any, **keywords: Any) -> tuple[Node, ...]:
    return tuple(aten.RULES[name](out, part, *arguments, **keywords) for part in x)


RULES: dict[str, aten.Rule] = {
    "polar": lambda out, size, angle: _multiply(out, (b.pointwise("cos", angle), b.pointwise("sin", angle)), size),
    "view_as_complex": lambda out, x: tuple(aten.RULES["select"](out, x, -1, i) for i in (0, 1)),
    "view_as_real": lambda out, x: b.cat([b.unsqueeze(part, -1) for part in x], -1),
    "mul": _multiply,
    **{
        name: partial(_on_both_parts, name)
        for name in ("alias", "clone", "unsqueeze", "view", "slice", "permute", "transpose")
    },
}
