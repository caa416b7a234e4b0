"""A machine that has a TPU, as far as its PCI bus tells, and what loading and `doctor` say when it cannot be used."""

import os
from types import SimpleNamespace

import jax
import pytest
from jax._src import hardware_utils
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from optimum_tpu.cli import main
from optimum_tpu.errors import DeviceError, InvalidInputError
from optimum_tpu.runtimes import hardware, open_runtime
from optimum_tpu.runtimes.jax import cluster, devices, parity
from optimum_tpu.tools import doctor


@pytest.fixture(autouse=True)
def only_jax(runtime):
    if runtime != "jax":
        pytest.skip("these are the JAX runtime's devices")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Four v5e chips beside a network card of Google's. JAX fails to open them, and offers its other devices."""
    for slot, kind in enumerate(["0x0063"] * 4 + ["0x0042"]):
        (device := tmp_path / "pci" / str(slot)).mkdir(parents=True)
        (device / "vendor").write_text("0x1ae0\n")
        (device / "device").write_text(f"{kind}\n")
    others, platforms = jax.devices(), jax.config.values["jax_platforms"]

    def opened(backend=None):
        if backend == "tpu":
            raise RuntimeError("Unable to initialize backend 'tpu'")
        return others

    def open_file(pid, target):
        (folder := tmp_path / "proc" / str(pid) / "fd").mkdir(parents=True)
        (folder / "3").symlink_to(target)

    monkeypatch.setattr(hardware, "_PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(hardware, "_PROCESSES", tmp_path / "proc")
    monkeypatch.setattr(devices, "find_spec", lambda name: True)
    monkeypatch.setattr(jax, "devices", opened)
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    jax.config.update("jax_platforms", "tpu,cpu")  # as JAX sets it on such a machine
    yield SimpleNamespace(open_file=open_file, others=others)
    jax.config.update("jax_platforms", platforms)


def test_the_pci_ids_are_jax_s(machine):
    assert set(hardware_utils._TPU_PCI_DEVICE_IDS) <= hardware._TPU_DEVICE_IDS and hardware.tpu_chips() == 4


@pytest.mark.parametrize("file", ["/dev/accel0", "/dev/vfio/2"])
def test_a_tpu_that_is_held_is_an_error_that_names_the_holder(machine, file):
    machine.open_file(2**23, "/dev/vfio/vfio")  # every user of VFIO opens this one
    machine.open_file(os.getpid(), file)
    machine.open_file(2**23 + 1, file)
    with pytest.raises(DeviceError, match=f"held by process {2**23 + 1}: stop it"):
        open_runtime("jax", None)


def test_a_tpu_without_libtpu_is_an_error_with_the_install_line(machine, monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    jax.config.update("jax_platforms", None)
    with pytest.raises(DeviceError, match=r"libtpu is not installed.*jax\[tpu\].*JAX_PLATFORMS=cpu"):
        open_runtime("jax", None)


def test_any_other_failure_is_passed_on_and_the_cpu_is_used_only_when_asked_for(machine):
    with pytest.raises(DeviceError, match=r"cannot be opened.*Unable to initialize"):
        open_runtime("jax", None)
    jax.config.update("jax_platforms", "cpu")
    assert open_runtime("jax", None).devices == len(machine.others)


@pytest.mark.parametrize(("processes", "calls"), [((0, 0), []), ((0, 1), [None, "connect"])])
def test_other_hosts_are_looked_for_only_if_the_open_devices_span_several(monkeypatch, processes, calls):
    made = []
    monkeypatch.setattr(devices, "_devices", lambda: [SimpleNamespace(process_index=index) for index in processes])
    monkeypatch.setattr(cluster, "initialize", made.append)
    monkeypatch.setattr(cluster, "connect", lambda: made.append("connect"))
    devices.join_hosts.__wrapped__()
    assert made == calls


@pytest.mark.parametrize("name", ["UNRELATED", "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_a_gpu_s_memory_is_reserved_in_one_piece_and_the_user_s_share_holds(monkeypatch, name):
    monkeypatch.setattr(os, "environ", {name: "0.5", "OPTIMUM_TPU_CACHE": "off"})
    open_runtime("jax", 1)
    options = generate_pjrt_gpu_plugin_options()
    assert options.get("preallocate", True) and options["memory_fraction"] == (0.92 if name == "UNRELATED" else 0.5)


def test_a_gpu_is_refused_by_a_jax_that_cannot_build_its_kernels(monkeypatch):
    monkeypatch.setattr(devices, "_devices", lambda: [SimpleNamespace(platform="gpu", process_index=0)])
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    with pytest.raises(DeviceError, match="install the `cuda` extra"):
        open_runtime("jax", 1)


@pytest.mark.parametrize("count", [3, 5, 7])
def test_a_number_of_chips_that_forms_no_mesh_is_refused_with_those_that_do(monkeypatch, count):
    chips = [
        SimpleNamespace(platform="tpu", process_index=0, coords=(x, y, 0), core_on_chip=0)
        for y in range(4)
        for x in (0, 1)
    ]
    monkeypatch.setattr(devices, "_devices", lambda: chips)
    with pytest.raises(InvalidInputError, match=f"tensor_parallel is {count}.* 1, 2, 4, 6, 8"):
        open_runtime("jax", count)


def run_doctor(capsys):
    status = main(["doctor", "--runtime", "jax"])
    return status, [line.split(None, 2) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.long
@pytest.mark.optimized
def test_doctor_passes_on_a_sound_machine(capsys):
    status, lines = run_doctor(capsys)
    assert status == 0 and {topic for _, topic, _ in lines} == {"versions", "TPU", "cache", "devices", "kernels"}


def test_doctor_names_who_holds_the_tpu(machine, capsys):
    machine.open_file(os.getppid(), "/dev/accel0")
    status, lines = run_doctor(capsys)
    errors = {topic: text for level, topic, text in lines if level == "error"}
    assert status == 1 and all(f"process {os.getppid()}" in errors[topic] for topic in ("TPU", "devices"))


def test_doctor_fails_a_kernel_that_is_wrong_or_breaks_and_goes_on(monkeypatch, capsys):
    errors = iter([float("nan"), 0.5, 0.0])
    monkeypatch.setattr(parity.check, "attention_error", lambda *_: next(errors))
    monkeypatch.setattr(parity.check, "experts_error", lambda *_: 1 / 0)
    status, lines = run_doctor(capsys)
    assert status == 1 and [x[0] for x in lines if x[1] == "kernels"] == ["error", "error", "ok", "error"]


def test_doctor_says_which_version_does_not_match(machine, monkeypatch):
    real = doctor._version
    monkeypatch.setattr(doctor, "_version", lambda name: "0.0.17" if name == "libtpu" else real(name))
    (error,) = [finding.text for finding in doctor.versions("jax") if finding.level == "error"]
    assert "jax needs libtpu==" in error and "0.0.17 is installed" in error and "restart the kernel" in error


@pytest.mark.parametrize("value", ["off", f"{__file__}/cache"])
def test_doctor_warns_of_a_cache_that_keeps_nothing(monkeypatch, value):
    monkeypatch.setenv("OPTIMUM_TPU_CACHE", value)
    assert doctor.cache().level == "warning"
