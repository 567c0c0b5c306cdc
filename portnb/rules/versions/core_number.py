"""The code asks for an XLA core that does not exist, such as XRT's `"xla:1"`.

Under XRT `xla:0` was the host's CPU, and the TPU's eight cores were `xla:1` to `xla:8`. Today the cores count
from 0, and Colab has one.

    -device = torch.device("xla:1")
    +device = torch.device("xla:0")
    -device = xm.xla_device(n=2, devkind="TPU")
    +device = xm.xla_device()

A core that exists is left alone. `portnb check` cannot count cores, so it reports only notebooks that show
other signs of XRT.

The fix is safe where the notebook names one core. Where it names several it is an offer: they would share
one.
"""

from __future__ import annotations

import ast
import re

from portnb.facts import placement
from portnb.facts.placement import XLA_DEVICE_CALLS
from portnb.live import moves, objects
from portnb.model import Undo
from portnb.rules import Editor, Evidence, Findings, on_error, on_reach, on_source
from portnb.rules.versions import _history
from portnb.source import flow, tree
from portnb.source.program import Program
from portnb.targets import xla_cores

MESSAGES = (r"vector::_M_range_check: __n \(which is \d+\)", r"Device index \d+ out of range")
SIGN = 'The code names a core such as `"xla:1"`.'
SOURCES = ("https://github.com/pytorch/xla/issues/6568",)


def _number(program: Program, node: ast.AST) -> int | None:
    """The core that an expression names outright."""
    if isinstance(node, ast.Constant) and placement.device_text(node) == "xla":
        return int(str(node.value)[4:]) if ":" in str(node.value) else None
    if isinstance(node, ast.Call) and program.called(node) in XLA_DEVICE_CALLS:
        index = tree.argument(node, 0, "n") or tree.argument(node, None, "index")
    elif isinstance(node, ast.Call) and program.called(node) == "torch.device" and node.args:
        index = tree.argument(node, 1, "index") if tree.constant(node.args[0]) == "xla" else None
    else:
        return None
    number = index and tree.constant(program.value(index))
    return number if isinstance(number, int) else None


def _is_only_text(program: Program, node: ast.AST) -> bool:
    around = tree.parent(node)
    return isinstance(around, (ast.Compare, ast.Expr)) or program.called(around) == "print"


def _later_cores(program: Program) -> list[ast.expr]:
    nodes = [*program.nodes(ast.Constant), *program.calls(*XLA_DEVICE_CALLS, "torch.device")]
    named = [
        n for n in nodes if _number(program, n) and (isinstance(n, ast.Call) or not _is_only_text(program, n))
    ]
    return [node for node in named if not flow.is_guarded(program, node, "RuntimeError", "IndexError")]


@on_source(phase="device", after="device-choice")
def named_earlier(evidence: Evidence) -> Findings:
    program = evidence.program
    for node in _later_cores(program):
        if evidence.namespace is None:
            if program.mentions("COLAB_TPU_ADDR|XRT_|xrt_|env-setup|cloud-tpu-client"):
                yield from _missing(evidence, node, 1)
        elif program.has_run(node):
            yield from _missing(evidence, node, xla_cores.count())


@on_reach(_later_cores)
def about_to_be_named(evidence: Evidence, node: ast.expr) -> Findings:
    if not tree.enclosing(node, ast.IfExp):  # the other branch may be the one for this runtime
        yield from _missing(evidence, node, xla_cores.count())


@on_error("|".join([*MESSAGES, "IndexError: list index out of range"]))
def failed(evidence: Evidence) -> Findings:
    if (
        "list index" not in evidence.message
        or evidence.program.called(evidence.site.node) in XLA_DEVICE_CALLS
    ):
        for node in _later_cores(evidence.program):
            yield from _missing(evidence, node, xla_cores.count())


def _missing(evidence: Evidence, node: ast.expr, count: int) -> Findings:
    program = evidence.program
    number = _number(program, node)
    if number is None or number < count:
        return
    edit = Editor(evidence)
    if not isinstance(node, ast.Call):
        edit.replace(node, re.sub(r":\d+", ":0", tree.text(node)))
    elif program.called(node) == "torch.device":
        edit.replace(tree.argument(node, 1, "index") or node, "0")
    else:
        edit.drop_arguments(node, *node.args, *node.keywords)
    cause = (
        f"`{tree.brief(node)}` names core {number}, and the cores here count from 0 to {count - 1}. "
        "Under XRT they counted from 1."
    )
    summary, live = "Use the first core.", lambda: _renumber(evidence, node, number)
    if len(_all_numbers(program)) == 1:
        fix = edit.fix(summary, live=live)
    else:
        fix = edit.offer(
            summary, "The notebook names several cores, and their work would share one.", live=live
        )
    yield evidence.finding(node, "There is no such XLA core", cause, fix)


def _all_numbers(program: Program) -> set[int]:
    """The cores after the first that the user named, before any fix."""
    originals = program.original
    nodes = _history.nodes_near(originals, "xla", ast.expr)
    return {n for node in nodes if (n := _number(originals, node))} | {
        n for node in _later_cores(program) if (n := _number(program, node))
    }


def _renumber(evidence: Evidence, node: ast.expr, number: int) -> Undo | None:
    """Mend a variable that already holds the missing core."""
    around = tree.parent(node)
    target = moves.target_of(node) or (moves.target_of(around) if isinstance(around, ast.Call) else None)
    variable = evidence.variable(target) if target else None
    held = variable.read() if variable else None
    is_device = isinstance(held, str) or objects.is_instance(held, "torch.device")
    if variable and is_device and str(held) == f"xla:{number}":
        return variable.set("xla:0" if isinstance(held, str) else objects.lookup("torch.device")("xla:0"))
    return None
