"""Attention and experts for each platform. They are written in JAX, which torch_xla also uses to trace kernels."""

from importlib import import_module
from types import ModuleType

import torch
from jax import Array

from optimum_tpu.graph.ir import Node
from optimum_tpu.graph.layers import GroupedProduct, KernelLayer
from optimum_tpu.graph.state import Attention, Batch, Layout
from optimum_tpu.kernels.attention import portable as portable_attention
from optimum_tpu.kernels.attention import writes as cache
from optimum_tpu.kernels.dtypes import jax_dtype
from optimum_tpu.kernels.experts import portable as portable_experts
from optimum_tpu.kernels.experts import routing as experts
from optimum_tpu.runtimes.protocol import Platform, Target

OPERATORS = frozenset({"write_cache", "paged_attention", "dispatch", "grouped_linear", "combine"})


def path_of(layer: KernelLayer, platform: Platform) -> ModuleType:
    """Returns the module that computes the layer: the platform's tuned kernel if that serves it, else the portable one.

    Each has a `NAME`. For attention it has `row_shape`, `rows` and `attend`, and for experts `grouped_product`.
    """
    is_attention = isinstance(layer, Attention)
    if layer.tuned and platform != "cpu":
        # Imported only here, since a JAX may lack another platform's back end of Pallas.
        tuned = import_module(f"{__package__}.{'attention' if is_attention else 'experts'}.{platform}")
        if tuned.serves(layer):
            return tuned
    return portable_attention if is_attention else portable_experts


def layout(layer: Attention, platform: Platform) -> Layout:
    path = path_of(layer, platform)
    # On a CPU, XLA would convert all of a 16-bit cache to float32 and back for every write.
    return Layout(path.NAME, path.row_shape(layer), torch.float32 if platform == "cpu" else layer.dtype)


def write_cache(platform: Platform, layer: Attention, pages: Array, k: Array, v: Array, batch: Batch) -> Array:
    """A TPU scatters one row after another, so it writes by page. The other platforms scatter as fast as they copy."""
    write = cache.write_by_page if platform == "tpu" else cache.write_by_token
    return write(pages, path_of(layer, platform).rows(k, v, layer).astype(pages.dtype), batch)


def apply(target: Target, node: Node, *inputs: Array) -> Array:
    """Computes one of `OPERATORS`."""
    if node.op == "write_cache":
        pages, k, v, *batch = inputs
        return write_cache(target.platform, node.attrs["layer"], pages, k, v, Batch(*batch))
    if node.op == "paged_attention":
        pages, q, *rest = inputs
        layer = node.attrs["layer"]
        sinks = rest.pop() if layer.sinks else None
        return path_of(layer, target.platform).attend(q, pages, Batch(*rest), sinks, layer, target)
    if node.op == "grouped_linear":
        rows, weight, ids = inputs
        path = path_of(GroupedProduct.of(node), target.platform)
        return path.grouped_product(rows, weight, ids, jax_dtype(node.dtype))
    return getattr(experts, node.op)(*inputs, experts=node.attrs["experts"])
