"""The few operators on complex tensors that some models write RoPE with. A complex value is a pair of real nodes."""

from functools import partial
from typing import Any, NamedTuple

from optimum_tpu.graph import build as b
from optimum_tpu.graph.capture import aten
from optimum_tpu.graph.ir import Node
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.tensors import TensorType


class Complex(NamedTuple):
    real: Node
    imaginary: Node


def _multiply(out: TensorType, x: Complex | aten.Operand, y: Complex | aten.Operand) -> Complex:
    times = partial(b.pointwise, Op.MUL, dtype=out.dtype)
    if not isinstance(x, Complex):
        return _multiply(out, y, x)
    if not isinstance(y, Complex):
        return Complex(times(x.real, y), times(x.imaginary, y))
    return Complex(
        real=b.pointwise(Op.SUB, times(x.real, y.real), times(x.imaginary, y.imaginary)),
        imaginary=b.pointwise(Op.ADD, times(x.real, y.imaginary), times(x.imaginary, y.real)),
    )


def _polar(out: TensorType, size: Node, angle: Node) -> Complex:
    return _multiply(out, Complex(b.pointwise(Op.COS, angle), b.pointwise(Op.SIN, angle)), size)


def _view_as_complex(out: TensorType, x: Node) -> Complex:
    select = aten.RULES["select"]
    return Complex(select(out, x, -1, 0), select(out, x, -1, 1))


def _view_as_real(out: TensorType, x: Complex) -> Node:
    return b.cat([b.unsqueeze(part, -1) for part in x], -1)


def _on_both_parts(name: str, out: TensorType, x: Complex, *arguments: Any, **keywords: Any) -> Complex:
    return Complex(*(aten.RULES[name](out, part, *arguments, **keywords) for part in x))


_SHAPE_OPERATORS = ("alias", "clone", "unsqueeze", "view", "slice", "permute", "transpose")
RULES: dict[str, aten.Rule] = {
    "polar": _polar,
    "view_as_complex": _view_as_complex,
    "view_as_real": _view_as_real,
    "mul": _multiply,
    **{name: partial(_on_both_parts, name) for name in _SHAPE_OPERATORS},
}
