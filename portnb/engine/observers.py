"""The observers that follow every run, besides its checkpoints."""

from __future__ import annotations

from portnb.engine.autograd_graphs import AutogradGraphs
from portnb.engine.autograd_trail import AutogradTrail
from portnb.engine.graphs import Graphs
from portnb.engine.limits import Limits
from portnb.engine.loops import Loops
from portnb.engine.observer import Observer
from portnb.engine.stepping import Stepping
from portnb.engine.verify import Verifier
from portnb.engine.wreckage import Wreckage

OBSERVERS: list[type[Observer]] = [
    AutogradTrail,
    AutogradGraphs,
    Stepping,
    Verifier,
    Wreckage,
    Graphs,
    Limits,
    Loops,
]
