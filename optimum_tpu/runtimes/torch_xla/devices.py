"""Opens the machine's devices through torch_xla, in a process that may be using them already."""

import logging
import os

import torch_xla
import torch_xla.runtime as xr
from torch_xla import _XLAC

from optimum_tpu import disk_cache
from optimum_tpu.errors import DeviceError, UnsupportedError, first_line
from optimum_tpu.kernels.protocol import Platform
from optimum_tpu.runtimes import hardware
from optimum_tpu.runtimes.torch_xla.mesh import Mesh
from optimum_tpu.runtimes.torch_xla.runtime import TorchXlaRuntime

logger = logging.getLogger(__name__)
_PLATFORMS: dict[str | None, Platform] = {"CPU": "cpu", "TPU": "tpu"}
_SPMD_FIRST = "call torch_xla.runtime.use_spmd() at the start of the program"


def open_torch_xla(count: int | None) -> TorchXlaRuntime:
    if (platform := _PLATFORMS.get(xr.device_type())) is None:
        raise UnsupportedError(f"the torch_xla runtime needs PJRT_DEVICE=TPU or CPU, not {xr.device_type()}")
    for variable in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16"):
        if os.environ.get(variable, "0").lower() not in ("", "0", "false"):
            raise UnsupportedError(f'{variable} would round the sampler\'s token ids: unset it, pass dtype="bfloat16"')
    total = _open(platform)
    if xr.process_count() > 1:
        raise UnsupportedError(
            'the torch_xla runtime does not run multi-host or under torch_xla.launch: use runtime="jax" or one process'
        )
    if count and count > total:
        raise DeviceError(f"tensor_parallel is {count}, but there are only {total} {platform} devices")
    if platform == "tpu":  # torch_xla cannot read back a program for the CPU
        _keep_programs()
    return TorchXlaRuntime(platform, _mesh(count, total))


def _open(platform: Platform) -> int:
    if platform == "cpu" and "fast_min_max" not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_enable_fast_min_max=false"  # or a maximum may lose a NaN
    try:
        return xr.global_runtime_device_count()
    except RuntimeError as error:
        if platform == "tpu" and (holders := hardware.tpu_holders()):
            raise DeviceError(f"the TPU is held by process {holders[0]}: stop it") from error
        raise DeviceError(f"torch_xla cannot open its devices: {first_line(error)}") from error


def _mesh(count: int | None, total: int) -> Mesh:
    """Chooses the mesh. SPMD is a mode of the whole process, so it is switched on only if the caller has no tensor."""
    if not xr.is_spmd() and (total == 1 or _XLAC._xla_get_spmd_config_is_locked()):
        if count and count > 1:
            raise DeviceError(f"tensor_parallel is {count}, but this process uses one device at a time: {_SPMD_FIRST}")
        if not count and total > 1:
            logger.warning(f"The model runs on one of {total} devices. To use them all, {_SPMD_FIRST}.")
        return Mesh(1, 1, spmd=False)
    if count and total % count:
        raise UnsupportedError(f"on the torch_xla runtime, tensor_parallel must divide the {total} devices")
    if not xr.is_spmd():
        xr.use_spmd()
    return Mesh(count or total, total, spmd=True)


def _keep_programs() -> None:
    """Sets up the cache of compiled programs, unless the process already has one."""
    if "XLA_PERSISTENT_CACHE_PATH" in os.environ or _XLAC._xla_computation_cache_is_initialized():
        return
    if folder := disk_cache.folder("torch_xla"):
        xr.initialize_cache(str(folder), readonly=not os.access(folder, os.W_OK))


def sync() -> None:
    """Computes the pending tensors of the process, which a loop on lazy tensors must do after each step."""
    torch_xla.sync()
