"""The programs and inputs on which a tuned kernel is compared with the portable path.

The portable path computes a layer once, for every token of a made-up document. A trial then has the kernel compute some
of those tokens again, packed as a step of the engine's, and gives its error. Every device does the same.
"""

from functools import singledispatch

from optimum_tpu.engine.limits import Limits
from optimum_tpu.graph.layers import GroupedProduct, KernelLayer
from optimum_tpu.graph.mixing import Attention
from optimum_tpu.graph.passes.state import StateOf
from optimum_tpu.graph.quantized import QuantizedProduct
from optimum_tpu.graph.recurrent import Recurrence
from optimum_tpu.loading.kernel_trials import mixers, products
from optimum_tpu.loading.kernel_trials.trial import Comparison


@singledispatch
def comparison(layer: KernelLayer, limits: Limits, state_of: StateOf) -> Comparison:
    """Returns the trials for a layer. Each kind of layer that has a tuned kernel registers its own."""
    raise NotImplementedError(f"no comparison is registered for {type(layer).__name__}")


comparison.register(Attention, mixers.attention)
comparison.register(Recurrence, mixers.recurrence)
comparison.register(GroupedProduct, products.experts)
comparison.register(QuantizedProduct, products.quantized)
