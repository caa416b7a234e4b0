"""What the executor asks of an XLA front end.

Every device runs the same graph on its own arrays. An array is either the same on all devices, or, where its node is
`per_device`, their arrays joined along the first dimension.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.layers import KernelLayer
from optimum_tpu.graph.mixing import MixingLayer
from optimum_tpu.graph.state import StateSpec
from optimum_tpu.kernels.protocol import Platform, Target

Array = Any  # on the devices; it is freed with its last reference


class Program(Protocol):
    def __call__(self, *arguments: Array) -> Sequence[Array]:
        """Starts the graph and does not wait for it. Donated arguments are used up."""


class Runtime(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def platform(self) -> Platform: ...

    @property
    def devices(self) -> int: ...

    @property
    def device_kind(self) -> str: ...

    @property
    def target(self) -> Target: ...

    def free_bytes(self) -> int:
        """Returns the free memory of the fullest device."""

    def kernel_name(self, layer: KernelLayer) -> str:
        """Names what computes the layer: a tuned kernel, or `PORTABLE`."""

    def state(self, layer: MixingLayer) -> StateSpec:
        """Says what that kernel keeps for the layer."""

    def place(self, node: Node, value: Callable[[int], Tensor]) -> Array:
        """Copies `value(device)` to each device of this host. Unless the node is `per_device`, they are all equal."""

    def upload(self, node: Node, value: np.ndarray) -> Array:
        """Starts to copy a small array, which every host has whole, and does not wait. It must not be changed after."""

    def compile(self, graph: Graph, autotune: bool = True) -> Program:
        """Compiles a graph that has no open token dimension. Several threads may call this at once.

        `autotune` lets the compiler time variants of its code, which takes seconds and pays only over many runs.
        """

    def start_read(self, array: Array) -> None:
        """Lets the copy to the host follow the array's computation at once, ahead of later programs."""

    def read(self, array: Array) -> np.ndarray:
        """Waits for an array that is the same on all devices."""
