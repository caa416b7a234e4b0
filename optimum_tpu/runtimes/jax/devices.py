"""Opens the machine's devices through JAX, and never falls back from a TPU to the CPU."""

import os
from functools import cache
from importlib.util import find_spec

import jax

from optimum_tpu.errors import DeviceError
from optimum_tpu.runtimes import hardware
from optimum_tpu.runtimes.hosts import Hosts, Rank
from optimum_tpu.runtimes.jax import cluster
from optimum_tpu.runtimes.jax.program_cache import keep_programs, keep_programs_on_every_host
from optimum_tpu.runtimes.jax.runtime import JaxRuntime, mesh_of
from optimum_tpu.slices import require_a_block

MINIMUM_JAX = (0, 10)
_INSTALL = 'run `pip install -U "jax[tpu]"`, and in a notebook restart the kernel'


def open_jax(count: int | None) -> JaxRuntime:
    if jax.__version_info__ < MINIMUM_JAX:
        raise DeviceError(f"the JAX runtime needs jax 0.10 or later, and {jax.__version__} is installed: {_INSTALL}")
    hosts = join_hosts()
    devices = _devices()
    if devices[0].platform == "gpu" and not find_spec("jax.experimental.pallas.triton"):
        raise DeviceError(f"a GPU needs jax below 0.12.2, and {jax.__version__} is installed: install the `cuda` extra")
    if count and count > len(devices):
        raise DeviceError(
            f"tensor_parallel is {count}, but there are only {len(devices)} {devices[0].platform} devices"
        )
    if hosts and count and count < len(devices):
        raise DeviceError(f"tensor_parallel is {count}, but on several hosts a model takes all {len(devices)} devices")
    if count and count < len(devices) and devices[0].platform == "tpu":
        require_a_block(count, [(*device.coords, device.core_on_chip) for device in devices])
    return cluster.ClusterRuntime(devices, hosts) if hosts else JaxRuntime(mesh_of(devices[:count]))


@cache
def join_hosts() -> Hosts | None:
    """Connects to the other hosts, if there are any. They are looked for only once an open TPU has said so."""
    if (rank := Rank.from_environment()) and not jax.distributed.is_initialized():
        cluster.initialize(rank)
    if len({device.process_index for device in _devices()}) == 1:
        return None
    if not jax.distributed.is_initialized():
        cluster.initialize(None)
    hosts = cluster.connect()
    keep_programs_on_every_host()
    return hosts


def _devices() -> list:
    # The cache takes what is free, which JAX would cap at 75% of a GPU. JAX must go on reserving that in one piece:
    # a pool that grows piece by piece is left with gaps too small for a layer's cache.
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the older name; JAX refuses the two together
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.92")
    keep_programs()
    # Where JAX finds a TPU and libtpu, it sets this to "tpu,cpu" itself.
    wanted = (jax.config.values["jax_platforms"] or "tpu").partition(",")[0]
    if wanted == "tpu" and hardware.tpu_chips():
        return _tpu_devices()
    try:
        return jax.devices()
    except RuntimeError as error:
        raise DeviceError(f"JAX cannot open its devices: {error}") from error


def _tpu_devices() -> list:
    way_out = "or set JAX_PLATFORMS=cpu to do without it"
    if not (find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")):
        raise DeviceError(f"this machine has a TPU, but libtpu is not installed: {_INSTALL}, {way_out}")
    try:
        return jax.devices("tpu")
    except RuntimeError as error:
        if holders := hardware.tpu_holders():
            raise DeviceError(f"the TPU is held by process {holders[0]}: stop it, {way_out}") from error
        raise DeviceError(f"the TPU cannot be opened ({error}): {_INSTALL}, {way_out}") from error
