"""Lowers the engine's own stages for a TPU slice, as far as jaxlib goes without libtpu, and reads the StableHLO.

That takes a Pallas kernel as far as Mosaic's dialect. What the compiler would make of either is not seen.
"""

from collections import Counter
from math import prod

import jax
from jax.extend.mlir import ir
from jax.sharding import AbstractDevice, AbstractMesh

from optimum_tpu.graph.ops import Op
from optimum_tpu.kernels.protocol import Target
from optimum_tpu.runtimes.jax.lowering import AXIS
from optimum_tpu.runtimes.jax.runtime import JaxRuntime

SLICES = ("v4-8", "v5e-8", "v5p-8", "v6e-4", "tpu7x-8")
_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "collective_permute", "reduce_scatter")


def mesh_on(generation, devices):
    cores = 2 if generation.name in ("v4", "v5p") else 1  # that make one device
    chip = AbstractDevice(device_kind=generation.device_kind, num_cores=cores, platform="tpu")
    return AbstractMesh((devices,), (AXIS,), abstract_device=chip)


def lowered_for(generation, devices, graph):
    mesh = mesh_on(generation, devices)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = JaxRuntime(mesh, Target("tpu", generation.device_kind)).traced(graph)
        return traced, traced.lower(lowering_platforms=("tpu",))


def _first_value(array):
    """Follows a state's array back through every layer that has written it."""
    while array.op is Op.OUTPUT and array.settings.index > 0:
        layer = array.input("x")
        array = layer.input(layer.settings.state_names[array.settings.index - 1])
    return array


class Lowered:
    def __init__(self, blueprint, stage, size):
        self.blueprint, self.size = blueprint, size
        self.graph = blueprint.stages.build(stage, size).graph
        self.traced, lowered = lowered_for(blueprint.runtime.tpu.generation, blueprint.runtime.devices, self.graph)
        self._module = lowered.compiler_ir()
        self._functions = ir.SymbolTable(self._module.operation)
        self._operations = list(self._inside(self._functions["main"].operation))

    def _inside(self, operation):
        """Yields a function's operations once for each call, since layers of one kind share a function."""
        for region in operation.regions:
            for block in region.blocks:
                for inner in (view.operation for view in block.operations):
                    yield inner
                    is_call = inner.name == "func.call"
                    yield from self._inside(self._functions[inner.attributes["callee"].value] if is_call else inner)

    def named(self, *names):
        return [operation for operation in self._operations if operation.name.partition(".")[2] in names]

    def kernels(self, name):
        kernels = [x for x in self.named("custom_call") if x.attributes["call_target_name"].value == "tpu_custom_call"]
        return sum(name in x.attributes["kernel_name"].value for x in kernels)

    def attention_kernels(self):
        return self.kernels("paged_attention")

    def weight_bytes(self):
        """Returns the size of the program's arguments that are weights, on all devices."""
        arguments = zip(self.graph.inputs, self._functions["main"].arguments, strict=True)
        types = [argument.type for x, argument in arguments if x.name in self.blueprint.parts.weights]
        return sum(prod(type.shape) * max(1, type.element_type.width // 8) for type in types)

    def collectives(self):
        return Counter(x.name.partition(".")[2].replace("_", "-") for x in self.named(*_COLLECTIVES))

    def largest_collective(self):
        """In elements."""
        return max(prod(result.type.shape) for x in self.named(*_COLLECTIVES) for result in x.results)

    def updates_caches_in_place(self):
        """Each cache is an argument that gives its memory to the output in which its new value is returned."""
        arguments = self._functions["main"].arg_attrs
        caches = [x for x in self.graph.inputs if x.name.startswith("cache")]
        for cache in caches:
            attributes = arguments[self.graph.inputs.index(cache)]
            if "tf.aliasing_output" not in attributes:
                return False
            if _first_value(self.graph.outputs[attributes["tf.aliasing_output"].value]) is not cache:
                return False
        return bool(caches)
