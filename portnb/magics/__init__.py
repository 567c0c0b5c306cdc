"""The IPython extension. Only this package knows IPython."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from portnb.engine.session import Session
from portnb.magics.extension import PortMagics
from portnb.magics.history import History
from portnb.magics.host import ShellHost

if TYPE_CHECKING:
    from portnb.views.html import ShareableReport

_loaded: list[PortMagics] = []
histories: dict[Any, History] = {}  # by shell. The fixes outlast `%reload_ext`, so their record does too


def current() -> PortMagics | None:
    return _loaded[-1] if _loaded else None


def last_report() -> ShareableReport | None:
    from portnb.views.html import ShareableReport

    report = _loaded[-1].session.report if _loaded else None
    if report is not None and not isinstance(
        report, ShareableReport
    ):  # once, so that each call gives the same object
        report = _loaded[-1].session.report = ShareableReport(**vars(report))
    return cast("ShareableReport | None", report)


def load(shell: Any) -> None:
    unload(shell)
    if shell not in histories:
        histories[shell] = History(shell, Session(ShellHost(shell)))
    histories[shell].catch_up()
    _loaded.append(PortMagics(histories[shell]))
    _loaded[-1].install()


def unload(shell: Any) -> None:
    for extension in [extension for extension in _loaded if extension.shell is shell]:
        extension.uninstall()
        _loaded.remove(extension)
