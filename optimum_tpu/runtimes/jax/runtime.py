"""The Runtime protocol on JAX."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import jax
import numpy as np
import psutil
import torch
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.layers import KernelLayer
from optimum_tpu.graph.mixing import MixingLayer
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.state import StateSpec
from optimum_tpu.kernels import dispatch
from optimum_tpu.kernels.dtypes import jax_dtype
from optimum_tpu.kernels.protocol import Target
from optimum_tpu.kernels.quantized import activations
from optimum_tpu.runtimes.jax.lowering import AXIS, lower
from optimum_tpu.runtimes.protocol import Program

_FEW_ROWS = 16
_NOT_IN_NUMPY = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.int8}  # each with a type of its size


def _put(value: np.ndarray, sharding: NamedSharding) -> jax.Array:
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)


def _gains_from_tuning(product: Node, target: Target) -> bool:
    """Tells whether a GPU runs a product faster in XLA's own code, tuned, than as cuBLAS chooses.

    Only XLA's widens an 8-bit weight as it reads it, and cuBLAS loses a tenth on a few rows. Elsewhere, tuning takes
    eight times as long to compile and gains nothing.
    """
    rows = prod(product.shape[:-1])
    if product.op is Op.LINEAR:
        return 1 < rows <= _FEW_ROWS
    layer = product.settings
    return not (layer.format.group or layer.experts or activations.are_rounded(layer, rows, target))


def mesh_of(devices: Sequence[Any]) -> Mesh:
    """Orders the devices so that neighbours in the mesh are neighbours in the slice."""
    return Mesh(mesh_utils.create_device_mesh((len(devices),), devices), (AXIS,))


class JaxRuntime:
    name = "jax"

    def __init__(self, mesh: Any, target: Target | None = None) -> None:
        """Programs are built for the mesh's devices. An `AbstractMesh` has none, and so needs a `target`."""
        self.mesh = mesh
        self.devices: int = mesh.size
        self.target = target or Target(mesh.devices[0].platform, mesh.devices[0].device_kind)
        self.platform = self.target.platform
        self.device_kind = self.target.device_kind
        self._whole = NamedSharding(self.mesh, PartitionSpec())
        self._split = NamedSharding(self.mesh, PartitionSpec(AXIS)) if self.devices > 1 else self._whole
        self._fences: list[jax.Array] = []

    def free_bytes(self) -> int:
        if self.platform == "cpu":
            return psutil.virtual_memory().available // self.devices
        reports = (device.memory_stats() for device in self.mesh.local_devices)
        return min(report["bytes_limit"] - report["bytes_in_use"] for report in reports)

    def kernel_name(self, layer: KernelLayer) -> str:
        return dispatch.kernel_name(layer, self.target)

    def state(self, layer: MixingLayer) -> StateSpec:
        return dispatch.mixer_of(layer, self.target).state(layer)

    def place(self, node: Node, value: Callable[[int], torch.Tensor]) -> jax.Array:
        shards = [
            jax.device_put(self._to_numpy(value(index), node), device)
            for index, device in enumerate(self.mesh.devices)
            if device.process_index == jax.process_index()
        ]
        struct = self._struct(node)
        return jax.make_array_from_single_device_arrays(struct.shape, struct.sharding, shards).block_until_ready()

    def upload(self, node: Node, value: np.ndarray) -> jax.Array:
        if self.platform == "gpu" and not self._fences:
            # Small arrays come and go in the gaps between these. Elsewhere they would shift a step's temporaries,
            # and XLA would then rewrite every kernel's arguments in its CUDA graph at each launch.
            self._fences = [_put(np.zeros(2**14, np.uint8), self._whole) for _ in range(12)][::2]
        return _put(value, self._split if node.per_device else self._whole)

    def compile(self, graph: Graph, autotune: bool = True) -> Program:
        if self.platform != "gpu":
            return self.lowered(graph).compile()
        # XLA launches a step as a CUDA graph, without which a small model loses a third of its rate. It would
        # switch that off for a profile, which would then show a GPU that waits for the host.
        options: dict[str, Any] = {"xla_enable_command_buffers_during_profiling": True}
        options["xla_gpu_command_buffer_scheduling_mode"] = "CONCURRENT"  # small kernels that are independent overlap
        # That pass counts a write in place as a second array, and warns that a large cache would not fit.
        options["xla_disable_hlo_passes"] = "rematerialization"
        # Products that can share an array already do. XLA would join the others' weights anew at every step.
        options["xla_gpu_dot_merger_threshold_mb"] = 0
        products = graph.find(Op.LINEAR, Op.QUANTIZED_LINEAR)
        if not (autotune and any(_gains_from_tuning(product, self.target) for product in products)):
            options["xla_gpu_autotune_level"] = 0
            options["xla_gpu_enable_triton_gemm"] = False
        return self.lowered(graph).compile(options)

    def lowered(self, graph: Graph) -> jax.stages.Lowered:
        return self.traced(graph).lower()

    def traced(self, graph: Graph) -> jax.stages.Traced:
        def step(*arguments: jax.Array) -> list[jax.Array]:
            return graph.run(partial(lower, self.target), arguments)

        inputs = [self._struct(node) for node in graph.inputs]
        outputs = [self._struct(node) for node in graph.outputs]
        in_specs = tuple(x.sharding.spec for x in inputs)
        out_specs = [x.sharding.spec for x in outputs]
        step = jax.shard_map(step, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        donated = [graph.inputs.index(node) for node in graph.donated]
        return jax.jit(step, donate_argnums=donated, out_shardings=[x.sharding for x in outputs]).trace(*inputs)

    def start_read(self, array: jax.Array) -> None:
        array.copy_to_host_async()

    def read(self, array: jax.Array) -> np.ndarray:
        return np.asarray(array)

    def _to_numpy(self, tensor: torch.Tensor, node: Node) -> np.ndarray:
        # A CPU device adopts the memory that it is given, which must not be a file's or a live module's.
        tensor = tensor.to(memory_format=torch.contiguous_format, copy=self.platform == "cpu").contiguous()
        tensor = tensor.view(_NOT_IN_NUMPY.get(tensor.dtype, tensor.dtype))
        return tensor.numpy().view(jax_dtype(node.dtype))

    def _struct(self, node: Node) -> jax.ShapeDtypeStruct:
        sharding = self._split if node.per_device else self._whole
        shape = node.shape if sharding is self._whole else node.type.resized(0, node.shape[0] * self.devices).shape
        return jax.ShapeDtypeStruct(shape, jax_dtype(node.dtype), sharding=sharding)
