"""What a cell printed and displayed when a button ran it, as one HTML output and as text."""

from __future__ import annotations

import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from portnb.views.markup import ROOT_CLASSES, div, escape, prose, style

_ESCAPE_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@dataclass
class Item:
    """One output. A stream or an error has only `text/plain`."""

    kind: str  # "stdout", "stderr", "error" or "display"
    data: dict[str, Any]
    display_id: str | None = None


def settled(text: str) -> str:
    """Text as a terminal would leave it: no colour codes, and only the last state of a progress bar."""
    lines = _ESCAPE_CODE.sub("", text).replace("\r\n", "\n").split("\n")
    return "\n".join(line[line.rstrip("\r").rfind("\r") + 1 :] for line in lines)


def text(heading: str, items: Sequence[Item]) -> str:
    parts = (settled(item.data.get("text/plain", "")).rstrip("\n") for item in items)
    return "\n".join([heading, *parts])


def html(heading: str, items: Sequence[Item]) -> str:
    outputs = "".join(div("output" if i.kind != "error" else "error", _output(i.data)) for i in items)
    return f'{style()}<div class="{ROOT_CLASSES} pn-transcript">{div("muted", prose(heading))}{outputs}</div>'


def _output(data: Mapping[str, Any]) -> str:
    if "text/html" in data:  # HTML that the cell itself chose to display
        return data["text/html"]
    for kind in ("image/png", "image/jpeg", "image/svg+xml"):
        if image := data.get(kind):
            raw = image.encode() if kind.endswith("xml") else image
            encoded = b64encode(raw).decode() if isinstance(raw, bytes) else raw
            return (
                f'<img src="data:{kind};base64,{escape(encoded)}" alt="{escape(data.get("text/plain", ""))}">'
            )
    return f"<pre>{escape(settled(data.get('text/markdown') or data.get('text/plain', '')).rstrip())}</pre>"
