"""An `einsum` gives one letter two sizes, which the CPU refuses and XLA lets through.

On XLA the call returns a tensor, and the fault shows only later, if at all. The finding names the letter, its
two sizes and the operands that have them. A typical cure, which is yours to choose:

    -scores = torch.einsum("ij,jk->ik", queries, keys)
    +scores = torch.einsum("ij,kj->ik", queries, keys)

There is never an automatic fix: the equation or either operand may be the wrong one.
"""

from __future__ import annotations

import ast

from portnb.live import objects
from portnb.rules import Evidence, Findings, on_error, on_leave
from portnb.rules.bugs._operation import Operand, failed_operation, operands_of
from portnb.source import tree

MESSAGES = (r"einsum\(\): subscript \w has size \d+ for operand \d+ which does not broadcast",)
SOURCES = ("https://docs.pytorch.org/docs/stable/notes/broadcasting.html",)
_TITLE = "`einsum` gives one letter two sizes"


@on_leave(lambda program: program.calls("torch.einsum"))
def let_through(evidence: Evidence, call: ast.Call) -> Findings:
    if clash := _clash(evidence, call):
        cause = f"{clash} The CPU raises an error here. XLA does not, and its result means nothing."
        yield evidence.finding(call, _TITLE, cause)


@on_error(MESSAGES[0], needs="torch", phase="explanation")
def refused(evidence: Evidence) -> Findings:
    call = evidence.site.node
    clash = _clash(evidence, call) if isinstance(call, ast.Call) else ""
    said = evidence.message.partition("einsum(): ")[2]
    yield evidence.finding(call, _TITLE, clash or f"{failed_operation(evidence).shapes}Its {said}.")


def _clash(evidence: Evidence, call: ast.Call) -> str:
    """A sentence on the first letter whose sizes differ, or ""."""
    from portnb.recipes.einsum import einsum_axis_names

    equation = evidence.value(call.args[0]) if call.args else None
    parts = call.args[1:]
    if len(parts) == 1 and isinstance(parts[0], (ast.List, ast.Tuple)):
        parts = parts[0].elts
    if not isinstance(equation, str) or not all(objects.is_tensor(evidence.value(part)) for part in parts):
        return ""
    operands = [operand for part in parts for operand in operands_of(evidence, part)]
    try:
        terms, _ = einsum_axis_names(equation, [len(operand.shape) for operand in operands])
    except ValueError:
        return ""
    first_seen: dict[str, tuple[int, Operand]] = {}
    for term, operand in zip(terms, operands, strict=True):
        for letter, size in zip(term, operand.shape, strict=True):
            if size == 1:  # it broadcasts
                continue
            known, other = first_seen.setdefault(letter, (size, operand))
            if known != size:
                axis = letter if letter.isalpha() else "..."
                return (
                    f"In `{tree.brief(call)}`, `{axis}` is both {known} and {size}: {other}, and {operand}."
                )
    return ""
