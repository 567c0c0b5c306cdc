"""The observers that follow every run, besides its checkpoints."""

from __future__ import annotations

from portnb.observers.autograd_graphs import AutogradGraphs
from portnb.observers.autograd_trail import AutogradTrail
from portnb.observers.base import Observer
from portnb.observers.failed_sync import FailedSyncRecovery
from portnb.observers.graphs import Graphs
from portnb.observers.limits import Limits
from portnb.observers.loops import Loops
from portnb.observers.optimizer_steps import OptimizerSteps
from portnb.observers.pickling import Pickling
from portnb.verify import Verifier

OBSERVERS: list[type[Observer]] = [
    AutogradTrail,
    AutogradGraphs,
    OptimizerSteps,
    Verifier,
    FailedSyncRecovery,
    Graphs,
    Limits,
    Loops,
    Pickling,
]
