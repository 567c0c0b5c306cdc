"""The device `"xla"` is used before `import torch_xla`.

torch knows the name, but the device behind it exists only once torch-xla has been imported.

    +import torch_xla
     model.to("xla")

The fix is safe: without it the line cannot run.
"""

from __future__ import annotations

import ast
import sys

from portnb.facts import placement
from portnb.model import Finding
from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.rules.versions import _history
from portnb.source import flow, tree
from portnb.source.program import Program

MESSAGES = (
    "not linked with support for xla devices",
    r"Could not run '[\w:.]+' with arguments from the 'XLA' backend",
)
SIGN = "No earlier line imports `torch_xla`."
_IMPORTERS = "torch_xla|lightning|accelerate"


@on_source(phase="device", after="cuda-guard")
def named_too_early(evidence: Evidence) -> Findings:
    program = evidence.program
    if evidence.namespace is not None and "torch_xla" in sys.modules:
        return
    for call in program.nodes(ast.Call):
        device = placement.device_argument(program, call)
        if device is None or tree.function_of(call) or program.has_run(call):
            continue
        if placement.device_kinds(program, device) == {"xla"} and not flow.is_guarded(
            program, call, "RuntimeError"
        ):
            if not _is_imported_by(program, call):
                yield _finding(evidence, call, call)
            return


def _is_imported_by(program: Program, node: ast.AST) -> bool:
    if any(tree.cell_of(s).path and tree.cell_of(s).has_code("torch_xla") for s in program.statements):
        return True
    for alias in _history.nodes_near(program, _IMPORTERS, ast.alias):
        statement = tree.statement_of(alias)
        named = any(package in tree.text(statement) for package in _IMPORTERS.split("|"))
        if named and program.order(statement) < program.order(node):
            return True
    return False


@on_error("|".join(MESSAGES))
def failed_without_import(evidence: Evidence) -> Findings:
    if "torch_xla" not in sys.modules:
        yield _finding(evidence, evidence.site.node, evidence.stack[0].node)


def _finding(evidence: Evidence, node: ast.AST, top: ast.AST) -> Finding:
    edit = Editor(evidence)
    edit.need("import torch_xla", top)
    cause = f"`{tree.brief(node)}` asks for the XLA device, which exists only after `import torch_xla`."
    return evidence.finding(node, "torch-xla has not been imported", cause, edit.fix("Import it first."))
