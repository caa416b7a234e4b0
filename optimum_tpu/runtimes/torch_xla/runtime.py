"""The Runtime protocol on torch_xla."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import psutil
import torch
from torch import Tensor
from torch_xla._internal.jax_workarounds import jax_env_context

from optimum_tpu.errors import DeviceError
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.layers import KernelLayer
from optimum_tpu.graph.mixing import MixingLayer
from optimum_tpu.graph.state import StateSpec
from optimum_tpu.kernels import dispatch
from optimum_tpu.kernels.protocol import Platform, Target
from optimum_tpu.runtimes.protocol import Program
from optimum_tpu.runtimes.torch_xla.mesh import Mesh
from optimum_tpu.runtimes.torch_xla.program import TracedProgram


class TorchXlaRuntime:
    name = "torch_xla"

    def __init__(self, platform: Platform, mesh: Mesh) -> None:
        self.platform = platform
        self.mesh = mesh
        self.devices = mesh.devices

    @property
    def device_kind(self) -> str:
        return "cpu" if self.platform == "cpu" else _chips()[0].device_kind

    @property
    def target(self) -> Target:
        return Target(self.platform, self.device_kind)

    def free_bytes(self) -> int:
        if self.platform == "cpu":
            return psutil.virtual_memory().available // self.mesh.total
        reports = (chip.memory_stats() for chip in _chips())
        return min(report["bytes_limit"] - report["bytes_in_use"] for report in reports)

    def kernel_name(self, layer: KernelLayer) -> str:
        return dispatch.kernel_name(layer, self.target)

    def state(self, layer: MixingLayer) -> StateSpec:
        return dispatch.mixer_of(layer, self.target).state(layer)

    def place(self, node: Node, value: Callable[[int], Tensor]) -> Tensor:
        return self.mesh.place(node, value)

    def upload(self, node: Node, value: np.ndarray) -> Tensor:
        return self.mesh.upload(node, torch.tensor(value))

    def compile(self, graph: Graph, autotune: bool = True) -> Program:
        return TracedProgram(graph, self.target, self.mesh)

    def start_read(self, array: Tensor) -> None:
        """Does nothing: torch_xla copies only when it is waited for."""

    def read(self, array: Tensor) -> np.ndarray:
        array = array.cpu()
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy()  # NumPy has no bfloat16


def _chips() -> list[Any]:
    """Returns the chips as JAX sees them, since under SPMD torch_xla tells neither a chip's kind nor its memory."""
    try:
        with jax_env_context():
            return jax.local_devices(backend="tpu")
    except RuntimeError as error:
        raise DeviceError(f"the TPU's memory cannot be read ({error}): unset JAX_PLATFORMS") from error
