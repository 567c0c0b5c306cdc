"""The live line of a cell that takes a while: the fixes so far, what XLA is doing, and the time."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from portnb.engine.session import Session
from portnb.targets import xla_metrics
from portnb.views import progress as view

SECONDS = 1.0  # between two updates
QUIET_SECONDS = 2.0  # a cell that ends sooner shows no line


class Progress:
    """Reads only counters, so another thread may ask while the cell is inside XLA's compiler."""

    def __init__(self, session: Session):
        self._session, self._start = session, time.monotonic()
        self._first = xla_metrics.progress()

    def sentence(self) -> str:
        run = self._session.running
        fixes = sum(bool(f.fix and f.fix.applied) for f in run.rules.findings[:]) if run else 0
        steps, compiling = (now - then for now, then in zip(xla_metrics.progress(), self._first, strict=True))
        return view.sentence(fixes, max(steps, 0), compiling > 0, time.monotonic() - self._start)


@contextmanager
def repeating(action: Callable[[], None], delay: float, interval: float) -> Iterator[None]:
    """Call `action` from another thread, for as long as the block runs."""
    stop = threading.Event()

    def repeat() -> None:
        wait = delay
        while not stop.wait(wait):
            action()
            wait = interval

    thread = threading.Thread(target=repeat, name="portnb-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextmanager
def shown(shell: Any, session: Session, writes: bool) -> Iterator[None]:
    """Keep the line in the running cell's output. With `writes` it is there at once, to warn against typing."""
    progress, publish = Progress(session), shell.display_pub.publish
    transient: dict[str, str] = {}

    def update() -> None:
        is_new = not transient
        transient.setdefault("display_id", uuid.uuid4().hex)
        publish(view.bundle(progress.sentence(), writes), transient=transient, update=not is_new)

    if writes:
        update()
    try:
        with repeating(update, QUIET_SECONDS, SECONDS):
            yield
    finally:
        if transient:
            publish({"text/plain": "", "text/html": ""}, transient=transient, update=True)
