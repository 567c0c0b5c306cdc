"""Colab's calls that wait for its web page. In a kernel of the command line there is none, and they would hang."""

from __future__ import annotations

import importlib
import os
from contextlib import suppress
from typing import Any, NoReturn

_NO_PAGE = (
    "This call waits for Colab's web page, which the command line does not have. Make it in the notebook first, "
    "or tag its cell `skip-execution`."
)


def before_cell(info: Any) -> None:
    """For IPython's `pre_run_cell`."""
    if "colab" in (info.raw_cell or ""):
        with suppress(ImportError):  # not on Colab: the cell's own import says so
            _message, drive = (importlib.import_module(f"google.colab.{n}") for n in ("_message", "drive"))
            vars(_message).update(blocking_request=_refuse, read_reply_from_input=_refuse)
            vars(drive).update(mount=_mount)


def _refuse(*arguments: Any, **keywords: Any) -> NoReturn:
    raise RuntimeError(_NO_PAGE)


def _mount(mountpoint: str, *arguments: Any, **keywords: Any) -> None:
    """A Drive that the notebook has mounted is there for every process."""
    if not any(os.path.isdir(os.path.join(mountpoint, name)) for name in ("MyDrive", "My Drive")):
        _refuse()
