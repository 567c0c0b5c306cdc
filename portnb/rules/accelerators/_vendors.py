"""Finds what the code takes from `torch_mlu` and `torch_npu`, even after their imports were removed."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass

from portnb.rules import Evidence
from portnb.source import flow, scopes, tree
from portnb.source.cell import Cell
from portnb.source.program import Program

CT = "torch_mlu.core.mlu_model"
QUANTIZATION = ("torch_mlu.core.mlu_quantize.quantize_dynamic_mlu", f"{CT}.set_quantized_bitwidth")
OFFLINE = f"{CT}.save_as_cambricon"
# What a use that is still in the source fails with: its import is kept, or an earlier cell's was removed.
FAILURE = r"No module named 'torch[_.](mlu|npu)|^NameError|'torch' has no attribute '(mlu|npu)'"
_PACKAGE = re.compile(r"torch[_.](mlu|npu)\b")


@dataclass(frozen=True)
class Use:
    node: ast.expr  # the whole dotted name
    dotted: str

    @property
    def call(self) -> ast.Call | None:
        return tree.call_of(self.node)

    @property
    def statement(self) -> ast.stmt | None:
        """The statement, where it does nothing but call this name or assign to it."""
        around = tree.parent(self.call or self.node)
        assigned = isinstance(around, ast.Assign) and around.targets == [self.node]
        return tree.statement_of(self.node) if assigned or isinstance(around, ast.Expr) else None


def is_vendors(alias: ast.alias) -> bool:
    statement = tree.parent(alias)
    module = f"{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
    return _PACKAGE.match(module + alias.name) is not None


def is_optional(program: Program, alias: ast.AST) -> bool:
    """The user's own `try` already deals with a missing package."""
    return flow.is_guarded(program, alias, "ImportError", "ModuleNotFoundError")


def imported(program: Program) -> dict[str, ast.alias]:
    """The vendors' imports in the cells as the user wrote them, by the name that each binds."""
    if "vendor imports" not in program.cache:
        helpers = (c for s in program.statements if (c := tree.cell_of(s)).path)
        cells: list[Cell] = [*program.mentioning(_PACKAGE.pattern), *helpers]
        originals = [
            c.original for c in {c.key: c for c in cells}.values() if c.original.has_code(_PACKAGE.pattern)
        ]
        aliases = [node for cell in originals for node in ast.walk(cell.tree) if isinstance(node, ast.alias)]
        program.cache["mentions vendor"] = bool(originals)
        program.cache["vendor imports"] = {scopes.bound_name(a): a for a in aliases if is_vendors(a)}
    return program.cache["vendor imports"]


def uses(program: Program) -> list[Use]:
    """Every mention of a vendor's name, `torch.mlu.*` and `torch.npu.*` among them."""
    if "vendor uses" not in program.cache:
        aliases = imported(program)
        names = program.nodes(ast.Name) if program.cache["mentions vendor"] else []
        found = (_use(program, name, aliases) for name in names if name.id in aliases or name.id == "torch")
        program.cache["vendor uses"] = [use for use in found if use]
    return program.cache["vendor uses"]


def _use(program: Program, name: ast.Name, aliases: dict[str, ast.alias]) -> Use | None:
    dotted = "torch"
    if name.id != "torch":
        alias, bindings = aliases[name.id], program.bindings(name.id, name)
        rebound = any(not (isinstance(b, ast.alias) and is_vendors(b)) for b in bindings)
        if rebound or not isinstance(name.ctx, ast.Load) or is_optional(program, alias):
            return None
        dotted = scopes.imported(alias)
    node: ast.expr = name
    while isinstance(around := tree.parent(node), ast.Attribute):
        node, dotted = around, f"{dotted}.{around.attr}"
    return Use(node, dotted) if _PACKAGE.match(dotted) else None


def is_behind(evidence: Evidence, use: Use) -> bool:
    """Whether a use is why the cell failed, or the cell has not failed."""
    if evidence.error is None or isinstance(evidence.error, ImportError):
        return True
    return tree.contains(use.node, evidence.site.node)
