"""This machine's TPU chips, and who holds them. It reads local files, and neither imports torch-xla nor starts it."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

DEVICE_FILES = r"/dev/(vfio/|accel)\d+"
_GOOGLE = "0x1ae0"  # the PCI vendor of TPU chips, and also of a cloud machine's disks and network cards
_DISK_AND_NETWORK = ("0x01", "0x02")  # PCI classes


def attached_chips() -> int:
    count = 0
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            count += vendor == _GOOGLE and not kind.startswith(_DISK_AND_NETWORK)
    return count


def visible_chips() -> int:
    """How many devices torch-xla would find, were it started now. Its CPU backend can have several too."""
    if os.environ.get("PJRT_DEVICE") == "CPU" or not attached_chips():
        count = os.environ.get("CPU_NUM_DEVICES", "")
        return int(count) if count.isdecimal() else 1
    chosen = os.environ.get("TPU_VISIBLE_CHIPS")
    return len(chosen.split(",")) if chosen else attached_chips()


def owner() -> int | None:
    """The id of another process that has the TPU open, as a notebook's kernel has once it has used the device."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # another user's, or gone
            for descriptor in (process / "fd").iterdir() if process.name != str(os.getpid()) else ():
                with suppress(OSError):
                    if re.fullmatch(DEVICE_FILES, os.readlink(descriptor)):
                        return int(process.name)
    return None


def has_one_worker_address() -> bool:
    """Kaggle sets this for a single process, and torch-xla does not replace it when it starts several."""
    return os.environ.get("TPU_PROCESS_ADDRESSES") == "local"
