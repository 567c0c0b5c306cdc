"""An old TPU preamble removes an environment variable that today's runtime does not set.

    -os.environ.pop("CLOUD_TPU_TASK_ID")
    +os.environ.pop("CLOUD_TPU_TASK_ID", None)

`del os.environ[...]` gets the same. The fix is safe: the variable is absent afterwards, as was meant.
"""

from __future__ import annotations

import ast

from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.source import tree

SOURCES = ("https://github.com/pytorch/xla/issues/5039",)


@on_error(r"KeyError: '(\w*TPU\w*|XRT_\w+|XLA_\w+|PJRT_\w+|LD_PRELOAD)'", on_cpu_too=True)
def already_absent(evidence: Evidence) -> Findings:
    node, statement, edit = evidence.site.node, evidence.site.statement, Editor(evidence)
    if not isinstance(statement, (ast.Expr, ast.Delete)):
        return
    if (
        isinstance(node, ast.Call)
        and evidence.program.called(node) == "os.environ.pop"
        and tree.parent(node) is statement
    ):
        edit.add_argument(node, "None")
    elif isinstance(statement, ast.Delete) and len(statement.targets) == 1:
        target = statement.targets[0]
        if isinstance(target, ast.Subscript) and evidence.program.qualified(target.value) == "os.environ":
            edit.replace(statement, f"{tree.text(target.value)}.pop({tree.text(target.slice)}, None)")
    if edit.edits:
        cause = f"`{tree.brief(statement)}` removes a variable that this runtime has not set."
        yield evidence.finding(
            node, "The variable is not set", cause, edit.fix("Remove it only if it is there.", retry=-1)
        )
