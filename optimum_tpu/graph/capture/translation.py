"""Turns what PyTorch traced into nodes, and refuses an operator that would be wrong in a step of many sequences."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph import axes
from optimum_tpu.graph.capture import aten, complex_numbers, markers, scores, sparse
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.settings import Constant, Mask
from optimum_tpu.graph.tensors import TensorType

# A TPU has no 64-bit arithmetic, and a complex tensor becomes two real ones.
_NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32, torch.complex64: torch.float32}
# Operators whose sizes can be read off the result, so that the number of tokens may be among their arguments.
_SIZED_BY_RESULT = frozenset(
    {"view", "_unsafe_view", "expand", "slice", "slice_scatter", "arange", "empty_strided", "empty_permuted"}
    | {"empty", "zeros", "ones", "full", "new_empty", "new_zeros", "new_ones", "new_full"}
)
_SMALL_FACTOR = 1024  # an integer that is multiplied by no more than this is taken to stay within 32 bits


def translate(traced: fx.GraphModule, inputs: Sequence[Node]) -> Graph:
    *body, output = traced.graph.nodes
    if any(map(_changes_in_place, body)):
        raise UnsupportedError("it changes a weight or a buffer as it runs")
    translator = _Translator(traced, inputs)
    needed = _needed(body, output)
    for node in body:
        if node in needed:
            translator.add(node)
    return Graph(tuple(inputs), tuple(translator.done[x] for x in output.args[0]))


def operator_name(target: Any) -> str:
    return target.__name__.partition(".")[0]


def _changes_in_place(node: Any) -> bool:
    """Tells whether the node overwrites a tensor that another can see. Some decompositions overwrite their own."""
    if node.op != "call_function" or not operator_name(node.target).endswith("_"):
        return False
    changed = node.args[0]
    return len(changed.users) > 1 or getattr(changed.target, "is_view", True)


def _needed(body: list[fx.Node], output: fx.Node) -> set[fx.Node]:
    """Returns the nodes whose values the outputs depend on."""
    needed = set(output.all_input_nodes)
    for node in reversed(body):
        if node not in needed:
            continue
        inputs = node.all_input_nodes
        if node.target is markers.mask.default:
            inputs = inputs[1:]  # the first only gives its shape
        needed.update(x for x in inputs if not isinstance(x.meta.get("val"), torch.SymInt))
    return needed


def _type_of(value: Any) -> Any:
    """Returns the type of a traced tensor, or a list of them for several."""
    if isinstance(value, (tuple, list)):
        return [_type_of(part) for part in value]
    shape = []
    token_dims = []
    for dim, size in enumerate(value.shape):
        if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
            shape.append(int(size))
            continue
        multiple, symbol = size.node.expr.as_coeff_Mul()
        if not symbol.is_Symbol or symbol.name.startswith("u"):  # PyTorch's prefix for a size read from the data
            raise UnsupportedError("makes a tensor whose size depends on the data or on neighbouring tokens")
        shape.append(int(multiple))
        token_dims.append(dim)
    if len(token_dims) > 1:
        raise UnsupportedError(scores.PROBLEM)
    return TensorType(tuple(shape), _NARROWED.get(value.dtype, value.dtype), next(iter(token_dims), None))


def _leaves_mask_as_it_is(node: Any) -> bool:
    """Tells whether an operator neither cuts a mask nor turns its numbers into booleans."""
    before = node.args[0].meta["val"]
    after = node.meta["val"]
    return str(after.shape) == str(before.shape) and after.dtype != torch.bool  # as text, shapes add no guard


def _is_mask(value: Any) -> bool:
    return isinstance(value, Node) and value.op is Op.MASK


def _is_complex(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.is_complex()


def _is_small_factor(x: aten.Operand) -> bool:
    return axes.is_filled(x, 1) if isinstance(x, Node) else abs(x) <= _SMALL_FACTOR


class _Translator:
    def __init__(self, traced: fx.GraphModule, inputs: Sequence[Node]) -> None:
        self.done: dict[fx.Node, Any] = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs))
        self._traced = traced
        self._checked = set(inputs)

    def add(self, node: fx.Node) -> None:
        if node in self.done:
            return
        try:
            self.done[node] = self._translate(node)
        except UnsupportedError as error:
            raise UnsupportedError(f"`{operator_name(node.target)}`{self._near(node)} {error}") from None

    def _translate(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            value = getattr(self._traced, str(node.target))
            return Node(Op.CONSTANT, (), _type_of(value), Constant(tuple(value.flatten().tolist())))
        if node.target is markers.mask.default:
            return self._mask(*node.args[1:])
        name = operator_name(node.target).removesuffix("_")
        args: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: self._argument(x, name))
        if node.target is operator.getitem:
            return args[0][args[1]]
        if name in ("alias", "_to_copy", "slice") and _is_mask(args[0]) and _leaves_mask_as_it_is(node):
            return args[0]
        traced = node.meta["val"]
        if sparse.concerns(name, traced, args):
            return sparse.follow(name, traced, *args, **kwargs)
        if scores.concerns(traced, args):
            return scores.follow(name, traced, *args, **kwargs)
        return self._apply_rule(node, name, args, kwargs)

    def _apply_rule(self, node: fx.Node, name: str, args: Any, kwargs: Any) -> Any:
        """Translates an operator that relates no tokens to each other, by its entry in a table of rules."""
        traced = node.meta["val"]
        is_complex = any(map(_is_complex, (node, *node.all_input_nodes)))
        rules = complex_numbers.RULES if is_complex else aten.RULES
        if name not in rules:
            raise UnsupportedError("is not an operator that the engine has")
        if name in ("mul", "pow") and traced.dtype == torch.int64 and not any(map(_is_small_factor, args)):
            raise UnsupportedError("may need 64-bit integers")
        result = rules[name](_type_of(traced), *args, **kwargs)
        self._check_new_nodes(tree_leaves(result))
        return result

    def _mask(self, blocks: Any, window: Any, chunk: Any, problem: Any) -> Node:
        if blocks is not None and not axes.is_filled(self.done[blocks], -1):
            problem = "blocks of tokens that see ahead"
        return Node(Op.MASK, (), TensorType((), torch.bool), Mask(window, chunk, problem))

    def _argument(self, node: fx.Node, consumer: str) -> Any:
        """Returns a tensor's node, a fixed size, or None for the number of tokens."""
        if node in self.done:
            return self.done[node]
        value = node.meta["val"]
        if isinstance(value, torch.SymInt) and value.node.expr.is_number:
            return int(value)
        if isinstance(value, torch.SymInt) and consumer in _SIZED_BY_RESULT:
            return None
        raise UnsupportedError("computes with the number of tokens")

    def _check_new_nodes(self, unchecked: list[Node]) -> None:
        """Raises if a rule's results, or any nodes that it made on the way to them, mix tokens."""
        while unchecked:
            node = unchecked.pop()
            if node not in self._checked:
                axes.check_tokens_stay_apart(node)
                self._checked.add(node)
                unchecked += node.inputs

    def _near(self, node: fx.Node) -> str:
        """Returns " near <layer>" for an error message, going by the weight that was last used before the node."""
        while node.op != "root":
            for x in node.all_input_nodes:
                if x.op == "placeholder" and self.done[x].op is Op.WEIGHT:
                    return f" near {self.done[x].name.rpartition('.')[0]}"
            node = node.prev
        return ""
