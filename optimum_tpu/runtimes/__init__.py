"""The XLA front ends. A runtime places tensors, compiles graphs and supplies kernels; nothing else lives here."""

import os
import re
import sys
from importlib import metadata

from optimum_tpu.errors import DeviceError, UnsupportedError
from optimum_tpu.forks import refuse_a_fork
from optimum_tpu.runtimes import hardware
from optimum_tpu.runtimes.hosts import Hosts, Rank
from optimum_tpu.runtimes.protocol import Runtime

_TORCH_XLA_NEEDS = {"torch_xla": (2, 9), "torch": (2, 9), "jax": (0, 7, 1)}
_INSTALL_TORCH_XLA = 'run `pip install ".[torch-xla]"` in a clone of optimum-tpu, and in a notebook restart the kernel'


def open_runtime(name: str | None, devices: int | None) -> Runtime:
    """Opens the first `devices` devices, or all of them."""
    refuse_a_fork()
    hardware.prepare_libtpu()
    if (name or default_runtime()) == "torch_xla":
        if problem := _torch_xla_problem():
            raise DeviceError(f"{problem}: {_INSTALL_TORCH_XLA}")
        from optimum_tpu.runtimes.torch_xla.devices import open_torch_xla

        return open_torch_xla(devices)
    if _torch_xla_holds_the_chips():
        raise DeviceError('torch_xla holds the TPU in this process, so JAX cannot have it: pass runtime="torch_xla"')
    from optimum_tpu.runtimes.jax.devices import open_jax

    return open_jax(devices)


def open_hosts(name: str | None) -> Hosts | None:
    """Waits for the other hosts of the slice. Returns None if there is only this one."""
    if (name or default_runtime()) == "torch_xla":
        if Rank.from_environment():
            raise UnsupportedError('the torch_xla runtime does not run on several hosts: use runtime="jax"')
        return None
    open_runtime(name, None)
    from optimum_tpu.runtimes.jax.devices import join_hosts

    return join_hosts()


def default_runtime() -> str:
    """Chooses JAX, unless torch_xla holds the chips or is installed with its own JAX, which is too old."""
    return "torch_xla" if _torch_xla_holds_the_chips() or not _torch_xla_problem() else "jax"


def _torch_xla_holds_the_chips() -> bool:
    module = sys.modules.get("torch_xla")  # importing it, as transformers may, sets PJRT_DEVICE but opens nothing
    return bool(module and os.environ.get("PJRT_DEVICE") == "TPU" and module._XLAC._xla_runtime_is_initialized())


def _torch_xla_problem() -> str | None:
    """Says why the installed versions will not do, if they will not.

    The runtime calls private functions of torch_xla, whose XLA must also read what this JAX writes.
    """
    for package, needed in _TORCH_XLA_NEEDS.items():
        try:
            found = metadata.version(package)
        except metadata.PackageNotFoundError:
            return f"the torch_xla runtime needs {package}, which is not installed"
        if tuple(map(int, re.findall(r"\d+", found)))[: len(needed)] != needed:
            return f"the torch_xla runtime needs {package} {'.'.join(map(str, needed))}, and {found} is installed"
    return None
