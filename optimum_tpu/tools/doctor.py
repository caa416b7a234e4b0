"""Checks an installation: the versions, the TPU, the devices, the cache and the kernels."""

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
from optimum_tpu.loading import verdicts
from optimum_tpu.runtimes import default_runtime, hardware, open_hosts, open_runtime
from optimum_tpu.runtimes.hosts import Hosts
from optimum_tpu.runtimes.protocol import Runtime

_PACKAGES = ("torch", "transformers", "jax", "jaxlib", "libtpu", "torch-xla")


@dataclass(frozen=True)
class Finding:
    """One line of the report."""

    topic: str
    text: str
    level: Literal["ok", "warning", "error"] = "ok"


def diagnose(runtime_name: str | None) -> Iterator[Finding]:
    """Yields every finding. What needs no device comes first, so that it is known even if none can be opened."""
    name = runtime_name or default_runtime()
    yield from versions(name)
    yield tpu()
    yield cache()
    yield from kept_verdicts()
    try:
        runtime = open_runtime(name, None)
        hosts = open_hosts(name)
    except (OptimumTPUError, ImportError, RuntimeError) as error:  # the last two: jax and jaxlib do not match
        yield Finding("devices", str(error), "error")
        return
    yield devices(runtime, hosts)
    yield from kernels(runtime)


def devices(runtime: Runtime, hosts: Hosts | None) -> Finding:
    """Describes the devices that were opened, and warns if the machine's TPU is not among them."""
    free_gib = runtime.free_bytes() / 2**30
    text = f"{runtime.devices} × {runtime.device_kind} ({runtime.name}), {free_gib:.2f} GiB free each"
    if hosts:
        text += f"; this is host {hosts.rank.index} of {hosts.rank.count}"
    if runtime.platform != "tpu" and hardware.tpu_chips():
        return Finding("devices", f"{text}; the TPU is not used", "warning")
    return Finding("devices", text)


def kernels(runtime: Runtime) -> Iterator[Finding]:
    """Compares each kernel with NumPy, on the device at hand."""
    if runtime.name == "torch_xla" and runtime.platform == "tpu":
        yield Finding("kernels", "not checked: the checks run through JAX, and torch_xla holds the TPU", "warning")
        return
    from optimum_tpu.runtimes.jax.parity import comparisons  # only now: a broken JAX must not hide the versions

    for what, measure, tolerance in comparisons(runtime.target):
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

    runtime_package = "jax" if runtime_name == "jax" else "torch-xla"
    our_extra = "tpu" if runtime_name == "jax" else "torch-xla"
    way_out = f'run `pip install -U ".[{our_extra}]"` in a clone of optimum-tpu, and in a notebook restart the kernel'
    mismatches = []
    for package, extra in (("optimum-tpu", our_extra), (runtime_package, "tpu")):
        for requirement in _requirements(package, extra):
            version = installed.get(requirement.name)
            if version is None or requirement.specifier.contains(version, prereleases=True):
                continue
            text = f"{package} needs {requirement.name}{requirement.specifier}, and {version} is installed: {way_out}"
            is_harmless = requirement.name == "libtpu" and not hardware.tpu_chips()
            finding = Finding("versions", text, "warning" if is_harmless else "error")
            if finding not in mismatches:
                mismatches.append(finding)
    yield from mismatches or [Finding("versions", "they match")]


def tpu() -> Finding:
    """Says whether the machine has a TPU, and which processes hold it."""
    if not (chips := hardware.tpu_chips()):
        return Finding("TPU", "none on this machine")
    if holders := hardware.tpu_holders():
        processes = ", ".join(_describe_process(pid) for pid in holders)
        return Finding("TPU", f"{chips} on the PCI bus, held by {processes}", "error")
    return Finding("TPU", f"{chips} on the PCI bus, held by no process that this user can see")


def cache() -> Finding:
    """Says where the compile cache is, what it holds, and whether it can be written."""
    if (root := disk_cache.root()) is None:
        return Finding("cache", f"switched off by {disk_cache.VARIABLE}, so every start compiles", "warning")
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        text = f"{root} cannot be written ({error.strerror}): {disk_cache.VARIABLE} moves it"
        return Finding("cache", text, "warning")
    entries = [path for path in root.glob("*/*") if path.is_file()]
    counts = Counter(path.parent.name for path in entries)
    graphs = counts["graphs"]
    programs = len(entries) - graphs - counts[verdicts.FOLDER]
    used_mb = sum(path.stat().st_size for path in entries) / 1e6
    free_gb = shutil.disk_usage(root).free / 1e9
    text = f"{root}: {graphs} graphs and {programs} programs in {used_mb:,.0f} MB, {free_gb:,.0f} GB free"
    return Finding("cache", text)


def kept_verdicts() -> Iterator[Finding]:
    """Yields what the check at load has found for the models that were loaded with this installation."""
    for verdict in verdicts.all_kept():
        yield Finding("kernels", f"at load on {verdict.device_kind}, {verdict}", "warning" if verdict.problem else "ok")


def _requirements(package: str, extra: str) -> list[Requirement]:
    """Returns what a package asks for on this machine with this extra, or nothing if it is not installed."""
    if _version(package) is None:
        return []
    requirements = [Requirement(line) for line in metadata.requires(package) or ()]
    return [needed for needed in requirements if needed.marker is None or needed.marker.evaluate({"extra": extra})]


def _version(package: str) -> str | None:
    """Returns the installed version, if there is one."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _describe_process(pid: int) -> str:
    """Names a process without its command line, which can hold a key: doctor's output gets pasted in public."""
    try:
        return f"process {pid} ({psutil.Process(pid).name()})"
    except psutil.Error:
        return f"process {pid}"
