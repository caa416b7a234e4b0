"""Finds the attention layers whose keys and values are projected from a latent, and has them cache that instead."""

from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from optimum_tpu.graph import build as b
from optimum_tpu.graph.interpreter import evaluate
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.latent import LatentAttention
from optimum_tpu.graph.mixing import Attention
from optimum_tpu.graph.ops import Op

_MOVES = (Op.RESHAPE, Op.PERMUTE, Op.SLICE, Op.CAT)


def cache_latents(graph: Graph, devices: int) -> Graph:
    """Rewrites the whole model's graph, wherever that is exact and makes a device's cache smaller."""

    def rule(node: Node) -> Node:
        if type(node.settings) is Attention and (latent := _on_latent(node)) and _is_smaller(latent.settings, devices):
            return latent
        return node

    return graph.rewrite(rule)


def _is_smaller(layer: LatentAttention, devices: int) -> bool:
    """Tells whether the latent, which each device holds whole, is smaller than its own heads' keys and values."""
    heads = layer.share(devices).result
    assert heads
    return layer.absorbed.key_size < heads.size * (layer.key_size + layer.value_size)


class _Origins:
    """Numbers the elements of a token's tensors, and follows them through the operators that only move them."""

    def __init__(self) -> None:
        self._sources: list[Node] = []
        self._first_numbers = [0]

    def numbers(self, node: Node) -> Tensor:
        """Returns a tensor of the node's shape, in which elements have the same number if they are copies of one."""
        if node.op in _MOVES:
            return evaluate(node, *map(self.numbers, node.inputs))
        if node.op is Op.EXPAND:  # what is repeated is wanted as a whole, whatever it was put together from
            return evaluate(node, self.own_numbers(node.input("x")))
        return self.own_numbers(node)

    def own_numbers(self, source: Node) -> Tensor:
        """Returns the numbers of a node that is taken for a source. They follow those of the earlier sources."""
        if source not in self._sources:
            self._sources.append(source)
            self._first_numbers.append(self._first_numbers[-1] + prod(source.shape))
        first = self._first_numbers[self._sources.index(source)]
        return torch.arange(first, first + prod(source.shape)).reshape(source.shape)

    def source(self, number: Tensor) -> Node:
        """Returns the node in which the element with this number originates."""
        return next(source for source, stop in zip(self._sources, self._first_numbers[1:]) if number < stop)


def _on_latent(node: Node) -> Node | None:
    """Returns the layer on its latent, or None unless one product gives each head its key's start and its value."""
    layer: Attention = node.settings
    origins = _Origins()
    (values,) = origins.numbers(node.input("v"))
    product = origins.source(values[0, 0])
    if product.op is not Op.LINEAR or product.input("weight").dynamic or layer.kv_heads != layer.heads:
        return None
    latent, weight = product.inputs
    latent_size = latent.shape[-1]
    own_size = prod(product.shape) // layer.heads - layer.value_size
    fits_a_key = 0 < own_size <= layer.key_size  # a projection that is fused with the queries' gives too much
    is_one_vector = prod(latent.shape) == latent_size
    widens = latent_size < values.numel()  # a projection from the hidden state does not
    if not (fits_a_key and is_one_vector and widens):
        return None
    (keys,) = origins.numbers(node.input("k"))
    projected = torch.cat([keys[:, :own_size], values], 1)
    if not torch.equal(projected.flatten(), origins.own_numbers(product).flatten()):
        return None

    cached = [latent]
    if shared_size := layer.key_size - own_size:
        shared = origins.source(keys[0, own_size])
        in_every_head = origins.own_numbers(shared).flatten().expand(layer.heads, -1)
        if shared.token_dim is None or not torch.equal(keys[:, own_size:], in_every_head):
            return None
        cached.append(shared)

    by_head = b.reshape(weight, (layer.heads, projected.shape[1], latent_size))
    inputs = dict(zip(node.input_names, node.inputs)) | {
        "k": b.cat([b.reshape(x, (1, 1, prod(x.shape)), token_dim=0) for x in cached], 2),
        "key_up": b.narrow(by_head, 1, 0, own_size),
        "value_up": b.narrow(by_head, 1, own_size, projected.shape[1]),
    }
    settings = LatentAttention.of(layer, latent_size, shared_size)
    return replace(node, inputs=tuple(inputs[name] for name in settings.input_names), settings=settings)
