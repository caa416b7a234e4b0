"""Chooses each layer's kernel. Kernels are written in JAX, which torch_xla also uses to trace them."""

from collections.abc import Iterable, Iterator
from functools import singledispatch
from importlib import import_module

from jax import Array

from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.ir import Node
from optimum_tpu.graph.latent import LatentAttention
from optimum_tpu.graph.layers import PORTABLE, GroupedProduct, KernelLayer
from optimum_tpu.graph.mixing import Attention, MixingLayer
from optimum_tpu.graph.ops import EXPERTS, Op
from optimum_tpu.graph.quantized import QuantizedProduct
from optimum_tpu.graph.recurrent import History, Recurrence, SelectiveScan
from optimum_tpu.graph.sparse import Indexer
from optimum_tpu.kernels.attention.latent import latent_mixers
from optimum_tpu.kernels.attention.mixer import attention_mixers
from optimum_tpu.kernels.dtypes import jax_dtype
from optimum_tpu.kernels.experts import experts_path, routing
from optimum_tpu.kernels.protocol import Mixer, Target
from optimum_tpu.kernels.quantized import product as quantized
from optimum_tpu.kernels.recurrent.history import HistoryMixer
from optimum_tpu.kernels.recurrent.recurrence import RecurrenceMixer
from optimum_tpu.kernels.recurrent.selective_scan import SelectiveScanMixer
from optimum_tpu.kernels.sparse.indexer import IndexerMixer

OPERATORS = EXPERTS | {Op.MIX_WITH_STATE, Op.QUANTIZED_LINEAR}


@singledispatch
def mixers(layer: MixingLayer, target: Target) -> Iterable[Mixer]:
    """Lists the kernels for a kind of layer, best first. The last is portable, and serves every such layer."""
    raise NotImplementedError(f"no mixer is registered for {type(layer).__name__}")


mixers.register(Attention, attention_mixers)
mixers.register(LatentAttention, latent_mixers)
mixers.register(History, lambda layer, target: [HistoryMixer(target)])
mixers.register(Indexer, lambda layer, target: [IndexerMixer(target)])
mixers.register(SelectiveScan, lambda layer, target: [SelectiveScanMixer()])


@mixers.register
def _recurrence_mixers(layer: Recurrence, target: Target) -> Iterator[Mixer]:
    if layer.tuned and target.platform == "gpu":
        yield import_module(f"{__package__}.recurrent.gpu").GpuRecurrence()  # a JAX may lack this back end of Pallas
    yield RecurrenceMixer(target)


def mixer_of(layer: MixingLayer, target: Target) -> Mixer:
    allowed = (mixer for mixer in mixers(layer, target) if layer.tuned or mixer.name == PORTABLE)
    return next(mixer for mixer in allowed if mixer.serves(layer))


def kernel_name(layer: KernelLayer, target: Target) -> str:
    if isinstance(layer, GroupedProduct):
        return experts_path(layer.tuned, target.platform).NAME
    if isinstance(layer, QuantizedProduct):
        return quantized.kernel_name(layer, target)
    return mixer_of(layer, target).name


def apply(target: Target, node: Node, *inputs: Array) -> Array | tuple[Array, ...]:
    """Computes one of `OPERATORS`."""
    match node.op:
        case Op.MIX_WITH_STATE:
            return _mix(target, node, dict(zip(node.input_names, inputs)))
        case Op.QUANTIZED_LINEAR:
            return quantized.quantized_linear(node.settings, dict(zip(node.input_names, inputs)), target)
        case Op.DISPATCH:
            return routing.dispatch(*inputs)
        case Op.GROUPED_LINEAR:
            path = experts_path(node.settings.tuned, target.platform)
            return path.grouped_product(*inputs, jax_dtype(node.dtype))
        case Op.COMBINE:
            return routing.combine(*inputs, experts=node.settings.count)
    raise NotImplementedError(node.op)


def _mix(target: Target, node: Node, arrays: dict[str, Array]) -> tuple[Array, ...]:
    layer = node.settings.layer
    inputs = {name: arrays[name] for name in layer.input_names}
    state = tuple(arrays[name] for name in node.settings.state_names)
    batch = Batch(*(arrays[f"batch.{name}"] for name in Batch._fields))
    result, state = mixer_of(layer, target).apply(layer, inputs, state, batch)
    return result, *state
