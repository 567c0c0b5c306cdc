"""`portnb doctor`: what runtime this is, and whether torch and torch-xla match.

It reads installed versions, the environment and local device files. It asks torch-xla for no device, because
the search for a TPU queries a cloud address.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Iterator

from portnb import __version__
from portnb.cli.terminal import printable
from portnb.rules import registry
from portnb.targets import xla, xla_host

_IMPORT_TIMEOUT = 120  # seconds
_SHOWN = ("torch", "torch_xla", "libtpu", "ipython", "ipykernel", "ipywidgets")


def run(given: argparse.Namespace) -> int:
    rows = [
        ("portnb", __version__),
        ("Python", f"{platform.python_version()} ({sys.executable})"),
        ("runtime", f"{_host()}, {platform.system()} {platform.machine()}"),
        ("accelerator", _accelerator()),
        ("PJRT_DEVICE", os.environ.get("PJRT_DEVICE", "not set")),
        *((name.replace("_", "-"), _version(name) or "not installed") for name in _SHOWN),
    ]
    problems = list(_problems())
    lines = [*(f"{name:<12} {value}" for name, value in rows), ""]
    lines += [f"Problem: {problem}" for problem in problems] or list(_verdict())
    print(printable("\n".join(lines)))
    return 1 if problems else 0


def _version(package: str) -> str | None:
    if package.startswith("torch"):
        return xla.version(package)
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _host() -> str:
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:  # first, because Kaggle's image is built on Colab's
        return "Kaggle"
    if "COLAB_RELEASE_TAG" in os.environ:
        return "Colab"
    return "Binder" if "BINDER_SERVICE_HOST" in os.environ else "neither Colab nor Kaggle"


def _sees_tpu() -> bool:
    return bool(xla_host.attached_chips() or os.environ.get("TPU_ACCELERATOR_TYPE"))


def _accelerator() -> str:
    if _sees_tpu():
        chips = f", {count} chips" if (count := xla_host.attached_chips()) > 1 else ""
        return f"TPU {os.environ.get('TPU_ACCELERATOR_TYPE', '')}".strip() + chips
    return "an NVIDIA GPU; no TPU in sight" if os.path.exists("/dev/nvidiactl") else "no TPU in sight"


def _problems() -> Iterator[str]:
    if problem := xla.problem():
        supported = (platform.system(), platform.machine()) == ("Linux", "x86_64")
        yield (
            problem if supported else "torch-xla is built only for Linux on x86-64. Use Colab's TPU runtime."
        )
    elif failure := _import_failure():
        shared = sysconfig.get_config_var("LDLIBRARY")
        advice = f"Reinstall both: `{xla.install('--force-reinstall', '--no-deps')}`."
        if "libpython" in failure:
            folder = sysconfig.get_config_var("LIBDIR")
            advice = f"It needs a shared libpython. If {shared} is in {folder}, add that to LD_LIBRARY_PATH."
        yield f"torch-xla does not import ({failure}). {advice}"
    elif _sees_tpu() and not (_version("libtpu") or os.environ.get("TPU_LIBRARY_PATH")):
        yield f"libtpu is not installed. To get it: `pip install 'torch-xla[tpu]=={_version('torch_xla')}'`."
    if _sees_tpu() and os.environ.get("PJRT_DEVICE", "TPU") != "TPU":
        yield "PJRT_DEVICE keeps the TPU idle. To use it: `unset PJRT_DEVICE`."
    if os.environ.get("XLA_USE_BF16", "0") != "0":
        yield "XLA_USE_BF16 narrows the weights, and most then never move. To keep float32: `unset XLA_USE_BF16`."
    registry.all_rules()
    for name, reason in registry.broken.items():
        yield f"the rule `{name}` does not load ({reason}). Reinstall portnb."


def _import_failure() -> str:
    """Load only torch-xla's native library, in another process. A mismatch shows, and no device starts."""
    command = [sys.executable, "-c", "import torch, _XLAC"]
    environment = {**os.environ, "PJRT_DEVICE": "CPU"}
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, errors="replace", timeout=_IMPORT_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        return f"it took over {_IMPORT_TIMEOUT} s"
    last = done.stderr.strip().rpartition("\n")[2][:300]
    return (last or f"exit status {done.returncode}") if done.returncode else ""


def _verdict() -> Iterator[str]:
    yield "torch and torch-xla match."
    if not xla.tested_release("torch_xla"):
        yield f"portnb is tested with torch-xla {' and '.join(xla.TESTED)}. To get it: `{xla.install()}`."
    if owner := xla_host.owner():
        yield (
            f"Process {owner} holds the TPU, as a notebook's kernel does once it has used it. Any other process "
            'gets "Device or resource busy", and the memory that it holds stays taken until it ends.'
        )
    if xla_host.has_one_worker_address():
        yield (
            'With TPU_PROCESS_ADDRESSES=local, `spawn` fails with "Expected 8 worker addresses, got 1". '
            "portnb's fix removes that variable and CLOUD_TPU_TASK_ID first."
        )
    if not _sees_tpu():
        yield "Notebooks run here on XLA's CPU backend: good for porting, but no guide to a TPU's speed."
        if _host() == "Colab":
            yield "To get a TPU: Runtime > Change runtime type."
