"""The observers that follow every run, besides its checkpoints."""

from __future__ import annotations

from portnb.engine.graphs import Graphs
from portnb.engine.limits import Limits
from portnb.engine.observer import Observer

OBSERVERS: list[type[Observer]] = [Graphs, Limits]
