"""Checks an installation: the versions, the TPU, the devices, the cache and the kernels."""

import os
import platform
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

import psutil
from packaging.requirements import Requirement

from optimum_tpu import __version__, disk_cache
from optimum_tpu.errors import OptimumTPUError
from optimum_tpu.kernels.protocol import Target
from optimum_tpu.loading import verdicts
from optimum_tpu.runtimes import default_runtime, hardware, open_hosts, open_runtime

_PACKAGES = ("torch", "transformers", "jax", "jaxlib", "libtpu", "torch-xla")


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    level: Literal["ok", "warning", "error"] = "ok"


def diagnose(runtime_name: str | None) -> Iterator[Finding]:
    """What needs no device comes first, so that it is known even if the devices cannot be opened."""
    name = runtime_name or default_runtime()
    yield from versions(name)
    yield tpu()
    yield cache()
    yield from kept_verdicts()
    try:
        runtime, hosts = open_runtime(name, None), open_hosts(name)
    except (OptimumTPUError, ImportError, RuntimeError) as error:  # the last two: jax and jaxlib do not match
        yield Finding("devices", str(error), "error")
        return
    text = (
        f"{runtime.devices} × {runtime.device_kind} ({runtime.name}), {runtime.free_bytes() / 2**30:.2f} GiB free each"
    )
    text += f"; this is host {hosts.seat.index} of {hosts.seat.count}" if hosts else ""
    unused = runtime.platform != "tpu" and hardware.tpu_chips()
    yield Finding("devices", f"{text}; the TPU is not used", "warning") if unused else Finding("devices", text)
    if name == "torch_xla" and runtime.platform == "tpu":
        yield Finding("kernels", "not checked: the checks run through JAX, and torch_xla holds the TPU", "warning")
        return
    from optimum_tpu.runtimes.jax.parity import comparisons

    for what, measure, tolerance in comparisons(Target(runtime.platform, runtime.device_kind)):
        try:
            difference = measure()
        except Exception as error:  # a kernel that does not compile must not hide the others
            yield Finding("kernels", f"{what}: {type(error).__name__}: {str(error)[:300]}", "error")
        else:
            text = f"{what}: differs from NumPy by {difference:.1e} (limit {tolerance:.0e})"
            yield Finding("kernels", text, "ok" if difference < tolerance else "error")


def versions(runtime_name: str) -> Iterator[Finding]:
    """Compares what is installed with what this package and the runtime's own package ask for."""
    installed = {name: version for name in _PACKAGES if (version := _version(name))}
    listed = {"optimum-tpu": __version__, "Python": platform.python_version(), **installed}
    yield Finding("versions", ", ".join(f"{name} {version}" for name, version in listed.items()))
    package, extra = ("jax", "tpu") if runtime_name == "jax" else ("torch-xla", "torch-xla")
    mismatches = dict.fromkeys(
        (f"{owner} needs {need.name}{need.specifier}, and {found} is installed", need.name)
        for owner in ("optimum-tpu", package)
        for need in map(Requirement, (_version(owner) and metadata.requires(owner)) or ())
        if (found := installed.get(need.name))
        and (need.marker is None or need.marker.evaluate({"extra": "tpu" if owner == package else extra}))
        and not need.specifier.contains(found, prereleases=True)
    )
    way_out = f'run `pip install -U ".[{extra}]"` in a clone of optimum-tpu, and in a notebook restart the kernel'
    for text, name in mismatches:
        harmless = name == "libtpu" and not hardware.tpu_chips()
        yield Finding("versions", f"{text}: {way_out}", "warning" if harmless else "error")
    if not mismatches:
        yield Finding("versions", "they match")


def tpu() -> Finding:
    if not (chips := hardware.tpu_chips()):
        return Finding("TPU", "none on this machine")
    if holders := hardware.tpu_holders():
        return Finding("TPU", f"{chips} on the PCI bus, held by {', '.join(map(_process, holders))}", "error")
    return Finding("TPU", f"{chips} on the PCI bus, held by no process that this user can see")


def cache() -> Finding:
    if (root := disk_cache.root()) is None:
        return Finding("cache", f"switched off by {disk_cache.VARIABLE}, so every start compiles", "warning")
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        return Finding(
            "cache", f"{root} cannot be written ({error.strerror}): {disk_cache.VARIABLE} moves it", "warning"
        )
    sizes = {path: os.path.getsize(path) for path in root.glob("*/*") if path.is_file()}
    counts = Counter(path.parent.name for path in sizes)
    programs = counts.total() - counts["graphs"] - counts[verdicts.FOLDER]
    text = f"{root}: {counts['graphs']} graphs and {programs} programs in {sum(sizes.values()) / 1e6:,.0f} MB"
    return Finding("cache", f"{text}, {shutil.disk_usage(root).free / 1e9:,.0f} GB free")


def kept_verdicts() -> Iterator[Finding]:
    """What the check at load has found for the models that were loaded with this installation."""
    for verdict in verdicts.all_kept():
        yield Finding("kernels", f"at load on {verdict.device_kind}, {verdict}", "warning" if verdict.problem else "ok")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _process(pid: int) -> str:
    """Its name alone: doctor's output gets pasted in public, and a command line can hold a key."""
    try:
        return f"process {pid} ({psutil.Process(pid).name()})"
    except psutil.Error:
        return f"process {pid}"
