"""`import torch_xla` sets up the root logger, so a later `logging.basicConfig` does nothing.

The log file is never made, and `logging.info` prints nothing.

    -logging.basicConfig(filename="train.log", level=logging.INFO)
    +logging.basicConfig(filename="train.log", level=logging.INFO, force=True)

Only the notebook's first such call is changed, since the others would have done nothing anyway.

The fix is safe: the log is set up as it was before the import. It is only offered where the call may run again, or
the notebook adds handlers of its own, since `force` would then take those away.
"""

from __future__ import annotations

import ast

from portnb.facts import placement
from portnb.facts.answer import no
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.rules.versions import _history
from portnb.source import scopes, tree
from portnb.source.program import Program


@on_source(phase="reads")
def set_up_after_the_import(evidence: Evidence) -> Findings:
    if not evidence.program.mentioning("basicConfig"):
        return
    program = placement.of_every_cell(evidence).program
    call = min(program.calls("logging.basicConfig"), key=program.order, default=None)
    if call is None or tree.keyword(call, "force") or tree.unpacks_keywords(call):
        return
    aliases = _history.nodes_near(program, "torch_xla", ast.alias)
    imports = (alias for alias in aliases if scopes.imported(alias).startswith("torch_xla"))
    if any(program.order(alias) < program.order(call) for alias in imports):
        (edit := Editor(evidence)).add_argument(call, "force=True")
        cause = (
            f"`import torch_xla` gives the root logger a handler, and then `{tree.brief(call)}` does nothing."
        )
        if tree.function_of(call) or tree.loops_around(call) or _has_handlers(program, call):
            edit.require(no("`force` also takes away the handlers that were set up before it"))
        yield evidence.finding(call, "The log would not be set up", cause, edit.fix("Replace that handler."))


def _has_handlers(program: Program, call: ast.Call) -> bool:
    return any(program.order(added) < program.order(call) for added in program.methods("addHandler"))
