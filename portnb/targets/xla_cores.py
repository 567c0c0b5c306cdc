"""What torch-xla knows of its cores, and of how this process may still use them."""

from __future__ import annotations

import sys

from portnb.targets import xla


def count() -> int:
    """How many cores this process can address. This starts the runtime, but leaves SPMD open."""
    import torch_xla.runtime

    return torch_xla.runtime.addressable_runtime_device_count()


def is_too_late_for_spmd() -> bool:
    """Whether a device was handed out without SPMD. After `use_spmd()` the next tensor would crash."""
    if not xla.started():
        return False
    package = sys.modules["torch_xla"]
    return bool(package._XLAC._xla_get_spmd_config_is_locked()) and not package.runtime.is_spmd()
