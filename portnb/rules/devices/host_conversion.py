"""An XLA tensor is handed to NumPy, scikit-learn, pandas or matplotlib.

Those libraries read host memory, so the tensor has to be copied there first.

    -accuracy_score(labels, guesses.numpy())
    +accuracy_score(labels.cpu(), guesses.cpu().numpy())

The operands that need it are found from their live values, also inside lists, tuples and dicts. A function's
parameter, which other calls may give a list or an array, goes through a pasted `to_cpu`.

On the CPU, `.numpy()` shares the tensor's memory, and a copy does not. So the fix is safe only if nothing writes to
one of the two and then reads the other. Otherwise it is offered.
"""

from __future__ import annotations

import ast

from portnb.facts import placement
from portnb.fixes import copies
from portnb.live import objects
from portnb.model import Finding
from portnb.rules import MISSING, Editor, Evidence, Findings, on_error, on_reach
from portnb.rules.devices import _strays
from portnb.source import scopes, tree
from portnb.source.program import Program

_TO_NUMPY = r"can't convert xla\S* device type tensor to numpy"
MESSAGES = (_TO_NUMPY,)
SOURCES = ("https://github.com/keras-team/keras/pull/20042",)


@on_error(
    _TO_NUMPY + r"|unsupported operand type.*'numpy\.\w+' and 'Tensor'|setting an array element with a seq"
)
def to_numpy(evidence: Evidence) -> Findings:
    failed = evidence.site.node
    found = _strays.operands(evidence, failed)
    placed = [o for o in found if "xla" in o.devices and not objects.is_module(o.value)]
    if not placed and tree.method_name(failed) == "numpy":
        placed = [operand for operand in found if operand.value is MISSING]  # a comprehension's variable
    elif not placed and len(found) == 1 and found[0].value is MISSING and "xla" in evidence.message:
        placed = found
    if not placed:
        return
    yield _finding(evidence, failed, [operand.node for operand in placed])


def _unpacked_items(program: Program) -> list[ast.Subscript]:
    targets = (node for node in program.nodes(ast.Subscript) if isinstance(tree.parent(node), ast.Tuple))
    return [target for target in targets if scopes.assigned(target)]


@on_reach(_unpacked_items)
def item_of_an_array(evidence: Evidence, target: ast.Subscript) -> Findings:
    """Before it fails, since `step, table[0] = step + 1, out` is half done by then."""
    value = scopes.assigned(target)
    is_array = objects.is_instance(evidence.value(target.value), "numpy.ndarray")
    if value and is_array and placement.on_device(evidence, value).is_yes:
        yield _finding(evidence, target, [value])


def _finding(evidence: Evidence, failed: ast.AST, placed: list[ast.expr]) -> Finding:
    edit = Editor(evidence)
    for node in placed:
        copies.to_host(edit, node, detach=True)
    names = " and ".join(f"`{tree.brief(node, 40)}`" for node in placed)
    reader = tree.brief(failed.func, 40) if isinstance(failed, ast.Call) else "numpy"
    reader = ".numpy()" if tree.method_name(failed) == "numpy" else reader
    cause = (
        f"{names} {'is' if len(placed) == 1 else 'are'} on XLA, and `{reader}` reads only the CPU's memory."
    )
    return evidence.finding(failed, "NumPy cannot read the device", cause, edit.fix("Copy to the CPU first."))
