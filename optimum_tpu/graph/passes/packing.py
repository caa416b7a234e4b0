"""Makes one operator of a product and its matrix's parts, so that the matrix reaches the device in its own size."""

from dataclasses import replace
from math import lcm

import torch

from optimum_tpu.arithmetic import round_up
from optimum_tpu.graph import build as b
from optimum_tpu.graph.formats import Element
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.quantized import BLOCK, INT4_OFFSET, PLANES, WORDS, QuantizedProduct
from optimum_tpu.graph.splits import LANES


def pack(graph: Graph, aligned: bool) -> Graph:
    """Has every user of a quantized matrix read its packed arrays. `aligned` lays them out in a TPU's whole lanes."""

    def rule(node: Node) -> Node:
        if node.op is Op.DEQUANTIZE or not any(x.op is Op.DEQUANTIZE for x in node.inputs):
            return node
        return _lookup(node, aligned) if node.op is Op.TAKE else _product(node, aligned)

    return graph.rewrite(rule).deduplicated()


def _product(node: Node, aligned: bool) -> Node:
    weight = node.input("weight")
    routing: tuple[Node, ...] = ()
    if node.op is Op.LINEAR:
        layer = _layer(weight, aligned)
    else:
        routing = (node.input("ids"),)
        layer = _layer(weight, aligned, node.input("ids").shape[1], node.settings.share)
    inputs = (b.pad(node.input("x"), -1, layer.inputs), *_arrays(weight, layer), *routing)
    product = Node(Op.QUANTIZED_LINEAR, inputs, node.type.resized(-1, layer.outputs), layer)
    return b.narrow(product, -1, 0, node.shape[-1])


def _lookup(node: Node, aligned: bool) -> Node:
    """Reads an embedding's rows from the arrays of the head that it is tied to, which has a scale for each row."""
    table, ids = node.inputs
    values, scales = _arrays(table, _layer(table, aligned))
    rows = b.narrow(b.take(values, 0, ids), -1, 0, node.shape[-1])
    return b.pointwise(Op.MUL, rows, b.unsqueeze(b.take(scales, 0, ids), -1), dtype=node.dtype)


def _layer(weight: Node, aligned: bool, experts_per_token: int = 1, share: float = 1.0) -> QuantizedProduct:
    """Returns the settings of a product with weight `[outputs, inputs]` or `[experts, inputs, outputs]`, padded."""
    format = weight.settings.format
    if aligned and format.scale_dtype == torch.float16:  # which a TPU's kernels cannot load
        format = replace(format, scale_dtype=weight.dtype)
    experts = weight.shape[0] if weight.ndim == 3 else None
    inputs = weight.shape[1]
    outputs = weight.shape[2 if experts else 0]
    if format.group:
        inputs = round_up(inputs, lcm(BLOCK, format.group))
        outputs = round_up(outputs, BLOCK)
    elif aligned:
        inputs = round_up(inputs, LANES)
        outputs = round_up(outputs, LANES)
    outputs_last = aligned if format.group else experts is not None  # without groups, as a plain weight lies
    return QuantizedProduct(format, inputs, outputs, weight.dtype, outputs_last, experts, experts_per_token, share)


def _arrays(weight: Node, layer: QuantizedProduct) -> list[Node]:
    """Pads the matrix's parts and lays them out as the layer's arrays."""
    arrays = []
    padded_types = layer.format.part_types((layer.outputs, layer.inputs))
    for (name, type), part in zip(layer.array_types.items(), weight.inputs):
        if layer.experts:
            part = b.permute(part, (0, 2, 1))
        rows, columns = padded_types[name].shape
        part = b.pad(b.pad(part, -2, rows), -1, columns)
        if name == "values" and layer.format.group:
            part = _in_blocks(part, layer.format.element)
        if layer.output_dim(name) == -1:
            part = b.swap(part, -1, -2)
        arrays.append(b.cast(b.reshape(part, type.shape), type.dtype))
    return arrays


def _in_blocks(values: Node, element: Element) -> Node:
    """Turns `[..., outputs, inputs]` into `[..., blocks, outputs, BLOCK or WORDS]`."""
    *rows, inputs = values.shape
    blocks = b.reshape(values, (*rows, inputs // BLOCK, BLOCK))
    if element.bits == 4:
        blocks = _words(blocks, INT4_OFFSET if element is Element.INT4 else 0)
    return b.swap(blocks, -2, -3)


def _words(blocks: Node, offset: int) -> Node:
    """Packs `[..., BLOCK]` into `[..., WORDS]`. It computes in 16 bits, where `b.pointwise` would take 32."""

    def apply(op: Op, x: Node, y: Node | int) -> Node:
        return Node(op, (x, y if isinstance(y, Node) else b.scalar(y, torch.int16)), x.type)

    def plane(index: int) -> Node:
        return apply(Op.ADD, b.cast(b.narrow(blocks, -1, index * WORDS, (index + 1) * WORDS), torch.int16), offset)

    words = plane(PLANES - 1)
    for index in reversed(range(PLANES - 1)):
        words = apply(Op.ADD, apply(Op.MUL, words, 16), plane(index))  # the last time, into the sign's bit
    return words
