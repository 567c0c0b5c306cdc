"""Runs several processes in time slices of a few milliseconds, each with a clock that counts only its own slices.

A shared machine's speed drifts by 10% or more within seconds. Runs that follow one another meet different
machines; runs that alternate in short slices meet the same one.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

SLICE = 0.04  # seconds
GRACE = 3.0  # seconds past its limit in which a process may still answer
MEMORY_SHARE = 1 / 3  # of the machine's, at which a process is stopped: an unrolled LSTM can fill it

_wall_clock = time.perf_counter
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "torch_xla", "accelerate", "IPython"])


class Clock:
    """Shared between a process and the one that schedules it."""

    def __init__(self, pipe: Any):
        self._pipe = pipe
        self.paused = _context.RawValue("d", 0.0)
        self.limit = _context.RawValue("d", math.inf)

    def start(self) -> None:
        """Wait until every process is ready. The clock then reads zero."""
        self._pipe.send(None)
        self._pipe.recv()
        time.perf_counter = self.now  # portnb samples as often as a share of the time that passes allows

    def now(self) -> float:
        while True:  # a slice may end between the two readings
            paused, now = self.paused.value, _wall_clock()
            if paused == self.paused.value:
                return now - paused

    def is_late(self) -> bool:
        return self.now() > self.limit.value


class Runner:
    """`function(clock, *arguments)` in a fresh process, in which torch is imported and no device has started."""

    def __init__(self, function: Callable[..., Any], *arguments: Any):
        self.pipe, theirs = _context.Pipe()
        self.clock, self.seconds, self.answer = Clock(theirs), 0.0, None
        self.process = _context.Process(target=_answer, args=(theirs, function, (self.clock, *arguments)))
        self.process.start()
        theirs.close()

    def hold(self) -> None:
        self.pipe.recv()
        self._signal(signal.SIGSTOP)
        self.pipe.send(None)

    def run_slice(self) -> bool:
        """Returns whether it needs another."""
        began = time.perf_counter()
        self.clock.paused.value = began - self.seconds
        self._signal(signal.SIGCONT)
        if self.pipe.poll(SLICE):
            self.answer = self.pipe.recv()
        else:
            self._signal(signal.SIGSTOP)
        self.seconds += time.perf_counter() - began
        return self.answer is None and self.seconds < self.clock.limit.value + GRACE and self._fits()

    def _fits(self) -> bool:
        pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
        return pages < MEMORY_SHARE * os.sysconf("SC_PHYS_PAGES")

    def close(self) -> None:
        self.process.kill()
        self.process.join()

    def _signal(self, number: int) -> None:
        assert self.process.pid is not None
        os.kill(self.process.pid, number)


def _answer(pipe: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    pipe.send(function(*arguments))
    signal.pause()  # its exit would take time from another's slice


def race(runners: list[Runner], ended: Callable[[Runner], None] = lambda runner: None) -> list[Any]:
    """Each runner's answer, or None for one that ran out of time or memory. Each must call `clock.start()`."""
    waiting = list(runners)
    try:
        for runner in runners:
            runner.hold()
        while waiting:
            for runner in list(waiting):
                if not runner.run_slice():
                    waiting.remove(runner)
                    runner.close()
                    ended(runner)
    finally:
        for runner in waiting:
            runner.close()
    return [runner.answer for runner in runners]


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """The answer of a function that does not use its clock."""
    runner = Runner(function, *arguments)
    try:
        return runner.pipe.recv()
    finally:
        runner.close()
