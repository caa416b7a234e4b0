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
from optimum_tpu.graph.state import Attention, Layout
from optimum_tpu.kernels import dispatch
from optimum_tpu.runtimes.protocol import Platform, Program, Target
from optimum_tpu.runtimes.torch_xla.mesh import Mesh
from optimum_tpu.runtimes.torch_xla.program import TracedProgram


class TorchXlaRuntime:
    name = "torch_xla"

    def __init__(self, platform: Platform, mesh: Mesh) -> None:
        self.platform, self.mesh, self.devices = platform, mesh, mesh.devices

    @property
    def device_kind(self) -> str:
        return "cpu" if self.platform == "cpu" else _chips()[0].device_kind

    def free_bytes(self) -> int:
        if self.platform == "cpu":
            return psutil.virtual_memory().available // self.mesh.total
        reports = (chip.memory_stats() for chip in _chips())
        return min(report["bytes_limit"] - report["bytes_in_use"] for report in reports)

    def path(self, layer: KernelLayer) -> str:
        return dispatch.path_of(layer, self.platform).NAME

    def layout(self, layer: Attention) -> Layout:
        return dispatch.layout(layer, self.platform)

    def place(self, node: Node, value: Callable[[int], Tensor]) -> Tensor:
        return self.mesh.place(node, value)

    def upload(self, node: Node, value: np.ndarray) -> Tensor:
        return self.mesh.upload(node, torch.tensor(value))

    def compile(self, graph: Graph, autotune: bool = True) -> Program:
        return TracedProgram(graph, Target(self.platform, self.device_kind), self.mesh)

    def start_read(self, array: Tensor) -> None:
        """torch_xla copies only when it is waited for."""

    def read(self, array: Tensor) -> np.ndarray:
        return array.cpu().numpy()


def _chips() -> list[Any]:
    """Under SPMD, torch_xla tells neither a chip's kind nor its memory. JAX reads both from the same libtpu."""
    try:
        with jax_env_context():
            return jax.local_devices(backend="tpu")
    except RuntimeError as error:
        raise DeviceError(f"the TPU's memory cannot be read ({error}): unset JAX_PLATFORMS") from error
