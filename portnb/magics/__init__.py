"""The IPython extension. Only this package knows IPython."""

from __future__ import annotations

from typing import Any

from portnb.magics.extension import PortMagics
from portnb.views.html import ShareableReport

_loaded: list[PortMagics] = []


def current() -> PortMagics | None:
    return _loaded[-1] if _loaded else None


def last_report() -> ShareableReport | None:
    report = _loaded[-1].session.report if _loaded else None
    if report and not isinstance(report, ShareableReport):  # once, so that each call gives the same object
        report = _loaded[-1].session.report = ShareableReport(**vars(report))
    return report


def load(shell: Any) -> None:
    unload(shell)
    _loaded.append(PortMagics(shell))
    _loaded[-1].install()


def unload(shell: Any) -> None:
    for extension in [extension for extension in _loaded if extension.shell is shell]:
        extension.uninstall()
        _loaded.remove(extension)
