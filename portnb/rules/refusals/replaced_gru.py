"""`import torch_xla` replaces `nn.GRU` with a version that runs only on plain XLA tensors.

The replacement fails on the CPU, on packed sequences, under `torch.jit.script`, and with `bidirectional`
given by position. With no error it drops gradients: once it has had an input that needs none, as in evaluation, no
input of that shape gets one again, so an embedding or a lower layer stops learning. It drops second derivatives too,
and `isinstance(layer, nn.GRU)` becomes false for a bidirectional layer and for one made before the import. torch's own
class is still there, and runs on both devices:

    -self.gru = nn.GRU(16, 32)
    +self.gru = nn.modules.rnn.GRU(16, 32)

A layer that already exists changes its class and keeps its weights. `unrolled-rnn` keeps a long sequence from
compiling slowly. A GRU that works and is not trained is left alone. Where a library builds the layer, a line gives
torch-xla's class the `forward` of torch's.

The fix is safe: both compute the same, with the same parameters.
"""

from __future__ import annotations

import ast
from functools import partial
from typing import Any

from portnb.facts import training
from portnb.fixes import reclassing
from portnb.live import moves, objects
from portnb.model import Finding, Fix
from portnb.rules import Editor, Evidence, Findings, on_error, on_reach, on_source
from portnb.rules.refusals._shared import refused
from portnb.rules.refusals.packed_sequence import RECIPES
from portnb.source import flow, tree
from portnb.source.program import Program

MESSAGES = (
    "PackedSequence is not supported",
    "Expected all tensors in the given list to be XLA tensors",
    r"torch_xla/experimental/gru\.py",
    "GRU only supports",
)
SIGN = "The traceback passes through `torch_xla/experimental/gru.py`."
SOURCES = ("https://github.com/pytorch/xla/issues/8860",)
_REPLACEMENT, _STOCK = "torch_xla.experimental.gru.GRU", "torch.nn.modules.rnn.GRU"


@on_source(phase="placement", after="no-device")
def fed_packed_sequences(evidence: Evidence) -> Findings:
    packers = [tree.enclosing(call, ast.ClassDef) for call in evidence.program.calls(*RECIPES)]
    names = [name for name in _constructions(evidence) if tree.enclosing(name, ast.ClassDef) in packers]
    if names := refused(evidence, names, "AssertionError"):
        yield _finding(evidence, names[0], names, _live_layers(evidence), "takes no packed sequence")


@on_source(phase="placement", after="no-device")
def wrong_with_no_error(evidence: Evidence) -> Findings:
    program = evidence.program
    if not (names := refused(evidence, [*program.references("torch.nn.GRU"), *_looked_up(program)])):
        return
    on = {word.arg for word in program.nodes(ast.keyword) if tree.constant(word.value, True)}
    tests = [n for n in names if not (tree.call_of(n) or isinstance(tree.parent(n), ast.ClassDef))]
    tests = [name for name in tests if name not in _looked_up(program)]
    if tests and ("bidirectional" in on or reclassing.live_layers(evidence, _STOCK)):
        yield _finding(
            evidence, tests[0], names, _live_layers(evidence), "is not the class of every GRU here"
        )
    elif (own := _constructions(evidence)) and training.may_train(program):
        limit = "drops second derivatives" if "create_graph" in on else "may give its input no gradient"
        yield _finding(evidence, own[0], names, _live_layers(evidence), limit)


def _starts_of_training(program: Program) -> list[ast.AST]:
    """A loop, a trainer's call, and each statement above a backward pass that stands alone."""
    alone = [call for call in training.backward_passes(program) if not tree.loops_around(call)]
    above = (s for call in alone for s in tree.block_of(tree.statement_of(call)) if isinstance(s, ast.Assign))
    return [*training.training_loops(program), *program.methods(*training.TRAINER_METHODS), *above, *alone]


@on_reach(_starts_of_training)
def built_by_a_library(evidence: Evidence, node: ast.AST) -> Findings:
    """Those of the notebook's own code have changed their class by now."""
    layers = _live_layers(evidence)
    if layers and objects.lookup(_REPLACEMENT).forward is not objects.lookup(_STOCK).forward:
        yield _finding(evidence, node, [], layers, "may give its input no gradient")


@on_error("|".join([*MESSAGES, "XLA tensor", "Expected hidden size"]))
def failed_inside(evidence: Evidence) -> Findings:
    running = [variables for name, variables in evidence.library_calls() if name == f"{_REPLACEMENT}.forward"]
    node, names = evidence.site.node, _constructions(evidence)
    if not running:
        if "experimental/gru.py" in evidence.message or "GRU only supports" in evidence.message:
            yield _finding(
                evidence, node, names, _live_layers(evidence), "cannot be scripted, or take these options"
            )
        return
    layer, given = running[0]["self"], running[0]["input"]
    if not objects.is_tensor(given):
        limit = "takes no packed sequence"
    elif objects.devices_of([layer, given]) == {"cpu"}:
        limit = "does not run on the CPU"
    elif layer.bidirectional:
        limit = "runs in one direction only"
    else:
        return
    origins = flow.origins(evidence.program, node.func) if isinstance(node, ast.Call) else []
    own = [name for name in names if any(tree.contains(origin, name) for origin in origins)]
    yield _finding(evidence, node, own or names, [layer], limit)


def _constructions(evidence: Evidence) -> list[ast.expr]:
    """Mentions of `nn.GRU` that may give the replacement. With `bidirectional=True` it gives torch's own."""
    found = []
    for node in evidence.program.references("torch.nn.GRU"):
        call = tree.parent(node)
        if not (
            isinstance(call, ast.Call) and tree.constant(tree.argument(call, None, "bidirectional")) is True
        ):
            found.append(node)
    return found + _looked_up(evidence.program)


def _looked_up(program: Program) -> list[ast.expr]:
    """The `nn` of `getattr(nn, kind)`, where a kind may be "GRU". `nn.modules` has the same layers, and torch's GRU."""
    calls = program.calls("getattr") if program.mentions(r"""(?i)["']gru["']""") else []
    named = (call for call in calls if len(call.args) > 1 and tree.constant(call.args[1], "GRU") == "GRU")
    return [call.args[0] for call in named if program.qualified(call.args[0]) == "torch.nn"]


def _live_layers(evidence: Evidence) -> list[Any]:
    return [layer for layer in evidence.layers() if objects.is_instance(layer, _REPLACEMENT)]


def _finding(
    evidence: Evidence, at: ast.AST, names: list[ast.expr], layers: list[Any], limit: str
) -> Finding:
    cause = f"`import torch_xla` put its own class in place of `nn.GRU`, and that one {limit}."
    fix = _rename(evidence, names, layers) if names else _replace_forward(evidence)
    return evidence.finding(at, "torch-xla has replaced `nn.GRU`", cause, fix)


def _replace_forward(evidence: Evidence) -> Fix:
    edit, top = Editor(evidence), tree.top_statement(evidence.stack[0].node)
    edit.before(
        top, f"{edit.name('torch_xla', top)}.experimental.gru.GRU.forward = {edit.name(_STOCK, top)}.forward"
    )
    method = moves.Variable.attribute(objects.lookup(_REPLACEMENT), "forward")
    return edit.fix("Use torch's own GRU.", live=partial(method.set, objects.lookup(_STOCK).forward))


def _rename(evidence: Evidence, names: list[ast.expr], layers: list[Any]) -> Fix:
    edit = Editor(evidence)
    for name in names:
        if name in _looked_up(evidence.program):
            edit.append(name, ".modules")
        else:
            edit.replace(name, edit.name(_STOCK, name))
    live = (
        partial(reclassing.reclass, layers, objects.lookup(_REPLACEMENT), objects.lookup(_STOCK))
        if layers
        else None
    )
    return edit.fix("Use torch's own GRU.", live=live)
