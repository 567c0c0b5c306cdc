"""`%port_tpu on`, `off`, `status`, `undo` and `export`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from IPython.core.error import UsageError

from portnb import options as flags

if TYPE_CHECKING:
    from portnb.magics.extension import PortMagics

_USAGE = "%port_tpu takes on [OPTIONS], off, status, undo or export PATH. To port one cell, start it with %%port_tpu."


def run(extension: PortMagics, line: str) -> None:
    command, rest = [*line.split(maxsplit=1), "", ""][:2]
    if command == "on":
        try:
            extension.session = flags.parse(rest)
        except flags.OptionError as error:
            raise UsageError(f"%port_tpu on: {error}") from None
        print("portnb: every cell that follows is ported. `%port_tpu off` stops that.")
    elif command == "off" and not rest:
        extension.session = None
        print("portnb: off. The fixes so far stay.")
    elif command == "undo" and not rest:
        print(undo(extension))
    else:
        raise UsageError(_USAGE)


def undo(extension: PortMagics) -> str:
    places = extension.porter.undo()
    if not places:
        return "portnb: there is nothing to undo."
    return f"portnb: took back the fixes to {', '.join(places)}. What the code computed, such as learned weights, stays."
