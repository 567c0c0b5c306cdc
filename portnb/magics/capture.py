"""Collects the output of code that a button runs.

A front end drops what a widget's callback prints. An update to an existing output is shown and saved, so
everything is gathered into one.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from portnb.magics.progress import repeating
from portnb.views import transcript
from portnb.views.transcript import Item

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_REFRESH_SECONDS = 0.3
_MOST_CHARACTERS, _MOST_ITEMS = 200_000, 400
_CUT = "[earlier output was cut]\n"


class Capture:
    """While it is entered, the output with this `display_id` shows what has been collected so far.

    Widgets, such as tqdm's bar, cannot live in that output. They go into `box`.
    """

    def __init__(self, shell: Any, display_id: str, heading: Callable[[], str], box: Any):
        self._heading, self._box, self._shown = heading, box, ""
        self.items: list[Item] = []
        self._publisher, self._display_id = shell.display_pub, display_id
        self._publish = shell.display_pub.publish
        self._lock = threading.RLock()
        self._patches = ExitStack()
        self._open = False

    def __enter__(self) -> Capture:
        self._open = True
        # The streams stay the same objects, because loggers and progress bars hold on to them.
        for name in ("stdout", "stderr"):
            self._patch(getattr(sys, name), "write", partial(self._write, name))
        self._patch(self._publisher, "publish", self._display)
        self._patch(self._publisher, "clear_output", lambda wait=False: self.items.clear())
        self._box.children = ()
        self._refresh()
        self._patches.enter_context(repeating(self._refresh, _REFRESH_SECONDS, _REFRESH_SECONDS))
        return self

    def __exit__(self, *exception: object) -> None:
        self._open = False
        self._patches.close()

    def add(self, item: Item) -> None:
        with self._lock:
            self.items.append(item)
            if len(self.items) > _MOST_ITEMS:
                self.items[:2] = [Item("stdout", {"text/plain": _CUT})]

    def _patch(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        original, own = getattr(owner, name), name in vars(owner)

        def patched(*arguments: Any, **keywords: Any) -> Any:
            return (replacement if self._open else original)(*arguments, **keywords)

        setattr(owner, name, patched)
        self._patches.callback(*((setattr, owner, name, original) if own else (delattr, owner, name)))

    def _write(self, stream: str, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        with self._lock:
            if not self.items or self.items[-1].kind != stream:
                self.add(Item(stream, {"text/plain": ""}))
            whole = self.items[-1].data["text/plain"] + text
            if len(whole) > _MOST_CHARACTERS:
                whole = transcript.settled(whole)
                if len(whole) > _MOST_CHARACTERS // 2:
                    whole = _CUT + whole[-_MOST_CHARACTERS // 2 :]
            self.items[-1].data["text/plain"] = whole
        return len(text)

    def _display(self, data: dict[str, Any], *rest: Any, **keywords: Any) -> None:
        display_id = (keywords.get("transient") or {}).get("display_id")
        if WIDGET_VIEW in data:
            return self._show_widget(data[WIDGET_VIEW]["model_id"])
        if not keywords.get("update"):
            return self.add(Item("display", data, display_id))
        own = [item for item in self.items if item.display_id == display_id]
        for item in own:
            item.data = data
        if not own:
            self._publish(data, *rest, **keywords)

    def _show_widget(self, model_id: str) -> None:
        from ipywidgets import widget_serialization

        widget = widget_serialization["from_json"](f"IPY_MODEL_{model_id}", None)
        self._box.children = (*(child for child in self._box.children if child.comm is not None), widget)

    def _refresh(self) -> None:
        with self._lock:
            shown = f"portnb: {self._heading()}", self.items
            data = {"text/plain": transcript.text(*shown), "text/html": transcript.html(*shown)}
        if self._open and data["text/html"] != self._shown:
            self._shown = data["text/html"]
            self._publish(data, transient={"display_id": self._display_id}, update=True)
