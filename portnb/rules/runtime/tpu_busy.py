"""Another process holds the TPU, which only one can have.

It is often another notebook's kernel, or this notebook's own while it runs a script with `!python`. End that
process, or let the second one use XLA's CPU backend:

    !PJRT_DEVICE=CPU python train.py

A start that has failed is not tried again, so restart this kernel afterwards. In torch-xla 2.8 the next use of the
device kills it. `portnb doctor` names the process, and `portnb port` uses the CPU backend while there is one.

There is no fix in the source.
"""

from __future__ import annotations

from portnb.rules import Evidence, Findings, on_error
from portnb.targets import xla_host

SOURCES = ("https://github.com/pytorch/xla/blob/r2.9/torch_xla/csrc/runtime/runtime.cpp",)


@on_error(
    r"open\(/dev/(vfio/|accel)\d+\): (Device or resource busy|Operation not permitted)|TPU is already in use"
)
def held_by_another(evidence: Evidence) -> Findings:
    who = f"Process {owner}" if (owner := xla_host.owner()) else "Another process"
    cause = f"{who} holds the TPU, and only one can. End it, and then restart this kernel."
    yield evidence.finding(evidence.site.node, "The TPU is busy", cause)
