"""A TPU slice that is not there. It has sizes, libtpu can compile for it on any Linux machine, and nothing can run."""

import os
from importlib.util import find_spec
from typing import Any

import jax
from jax._src import cloud_tpu_init
from jax.experimental import topologies
from jax.sharding import AbstractMesh

from optimum_tpu.errors import DeviceError, InvalidInputError, first_line
from optimum_tpu.graph.ir import Graph
from optimum_tpu.kernels.protocol import Target
from optimum_tpu.runtimes.jax.lowering import AXIS
from optimum_tpu.runtimes.jax.runtime import JaxRuntime, mesh_of
from optimum_tpu.slices import Slice, require_a_block

# libtpu must neither look for Google Cloud's metadata server nor claim the chips of the machine that it is on.
_COMPILE_ONLY = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_LOG_DIR": "disabled",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def has_compiler() -> bool:
    return find_spec("libtpu") is not None


class AbsentSlice(JaxRuntime):
    def __init__(self, tpu: Slice, devices: int | None = None) -> None:
        if devices:
            if devices > tpu.devices:
                raise InvalidInputError(f"tensor_parallel is {devices}, but {tpu} has only {tpu.devices} devices")
            require_a_block(devices, tpu.places)
        super().__init__(AbstractMesh((devices or tpu.devices,), (AXIS,)), Target("tpu", tpu.generation.device_kind))
        self.tpu = tpu

    def free_bytes(self) -> int:
        return int(self.tpu.generation.usable_gib * 2**30)

    def compiler(self) -> JaxRuntime:
        """Returns a runtime on libtpu's description of the slice. It needs `has_compiler()`."""
        os.environ.update(_COMPILE_ONLY)
        if (jax.config.values["jax_platforms"] or "tpu").startswith("tpu"):  # JAX asks for a TPU wherever it sees one
            jax.config.update("jax_platforms", "cpu")
        # Off a TPU VM this check always passes, so JAX would write kernels that the installed libtpu cannot read.
        if hasattr(cloud_tpu_init, "is_libtpu_at_least"):
            cloud_tpu_init.running_in_cloud_tpu_vm = True
        generation = self.tpu.generation
        name = f"{generation.name}:{generation.topologies[max(4, self.tpu.chips)]}"
        joined = {"chip_config_name": "megacore"} if generation.name == "v4" else {}  # else each core is a device
        return JaxRuntime(mesh_of(topologies.get_topology_desc(name, "tpu", **joined).devices[: self.devices]))

    def temporary_bytes(self, graph: Graph) -> int:
        """Compiles the graph. Raises DeviceError if the compiler finds that it does not fit a device."""
        try:
            report: Any = self.compiler().lowered(graph).compile().memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            raise DeviceError(f"the compiler refuses the step: {first_line(error)}") from error
        return report.temp_size_in_bytes
