"""The IPython extension. Only this package knows IPython."""

from __future__ import annotations

from typing import Any

from portnb.magics.extension import PortMagics
from portnb.model import Report

_loaded: list[PortMagics] = []


def current() -> PortMagics | None:
    return _loaded[-1] if _loaded else None


def last_report() -> Report | None:
    return _loaded[-1].porter.report if _loaded else None


def load(shell: Any) -> None:
    unload(shell)
    _loaded.append(PortMagics(shell))
    _loaded[-1].install()


def unload(shell: Any) -> None:
    for extension in [extension for extension in _loaded if extension.shell is shell]:
        extension.uninstall()
        _loaded.remove(extension)
