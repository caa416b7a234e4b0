"""What can be learnt about the machine's TPU without opening it."""

import os
import re
from contextlib import suppress
from pathlib import Path

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_PROCESSES = Path("/proc")
_GOOGLE = "0x1ae0"
_TPU_DEVICE_IDS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"}
_TPU_FILE = re.compile(r"/dev/(accel|vfio/)\d+")


def tpu_chips() -> int:
    """Counts the TPU chips on this host's PCI bus."""
    chips = 0
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "device"))
            if vendor == _GOOGLE and kind in _TPU_DEVICE_IDS:
                chips += 1
    return chips


def tpu_holders() -> list[int]:
    """Lists the other processes, among those that this user may inspect, that have a TPU's device file open."""
    holders = set()
    for process in _PROCESSES.glob("[0-9]*"):
        with suppress(OSError):  # it has ended, or is another user's
            if any(_TPU_FILE.fullmatch(os.path.realpath(link)) for link in (process / "fd").iterdir()):
                holders.add(int(process.name))
    return sorted(holders - {os.getpid()})


def prepare_libtpu() -> None:
    """Keeps libtpu, on a machine with no TPU, from looking for Google Cloud's metadata server for minutes."""
    if not tpu_chips():
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_LOG_DIR", "disabled")


if __name__ == "__main__":  # the Makefile asks before anything is installed
    print(tpu_chips() or "")
