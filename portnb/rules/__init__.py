"""The rules: one file each, in a folder for its family. See docs/adding-a-rule.md.

A rule's name is its file's, and its docstring is its manual page. Files that start with `_` hold what a
family shares.
"""

from portnb.facts.evidence import MISSING, Evidence, Site
from portnb.fixes.editor import Editor
from portnb.rules.registry import (
    Findings,
    on_end,
    on_error,
    on_failed_step,
    on_kernel,
    on_leave,
    on_loop,
    on_move,
    on_reach,
    on_source,
    on_stop,
)

__all__ = [
    "MISSING",
    "Editor",
    "Evidence",
    "Findings",
    "Site",
    "on_end",
    "on_stop",
    "on_error",
    "on_failed_step",
    "on_kernel",
    "on_leave",
    "on_loop",
    "on_move",
    "on_reach",
    "on_source",
]
