"""Batches are padded to their own longest sequence, so each new length compiles a new graph.

Padding further, to one of a few lengths, leaves few graphs to compile. No sequence is cut.

    -tokens = pad_sequence(rows, batch_first=True)
    +tokens = pad_sequence_to_bucket(rows, batch_first=True)

A tokenizer gets `pad_to_multiple_of`, and a hand-written `max(len(row) for row in rows)` is rounded up.

The fix is unsafe, and so only offered: a model that does not mask its padding gives other results, and a
table of positions may be too short for the bucket.
"""

from __future__ import annotations

import ast
import re

from portnb.facts.profile import Profile, TensorFact
from portnb.rules import Editor, Evidence, Findings, on_loop
from portnb.source import flow, tree

SOURCES = ("https://github.com/pytorch/xla/issues/6413",)
_RISK = "The model sees more padding, which changes its results unless it masks the padding."


@on_loop(phase="general")
def varying_length(evidence: Evidence, profile: Profile) -> Findings:
    program = evidence.program
    varying = _varying(profile)
    if varying is None or program.calls("torch.nn.utils.rnn.pack_padded_sequence"):
        return
    edit, places = Editor(evidence), list[ast.AST]()
    for call in (node for node in _feeding(evidence, profile.loop) if isinstance(node, ast.Call)):
        word = tree.keyword(call, "padding")
        if program.called(call) == "torch.nn.utils.rnn.pad_sequence":
            edit.replace(call.func, edit.recipe("shapes.pad_sequence_to_bucket", call))
        elif (
            word
            and tree.constant(word.value) in (True, "longest")
            and "token" in tree.text(call.func).lower()
        ):
            if tree.keyword(call, "pad_to_multiple_of") or tree.keyword(call, "max_length"):
                continue
            edit.set_keyword(call, "pad_to_multiple_of", "32")
        elif program.called(call) == "max" and _is_longest(call):
            edit.wrap(call, f"{edit.recipe('shapes.bucket_length', call)}(", ")")
        else:
            continue
        places.append(call)
    if places:
        node, shapes = varying
        cause = (
            f"`{tree.brief(places[0])}` pads each batch to a length of its own, so `{tree.brief(node)}` was "
            f"{', then '.join(map(str, shapes))}. XLA compiles a graph for each shape."
        )
        fix = edit.offer("Pad to one of a few lengths.", _RISK)
        yield evidence.finding(places[0], "Each sequence length compiles anew", cause, fix)


def _varying(profile: Profile) -> tuple[ast.AST, list[tuple[int, ...]]] | None:
    """The first tensor that had three shapes, in a loop that still compiles. A short last batch gives two."""
    compiling = sum(iteration.compiles > 0 for iteration in profile.settled) > 1
    for node in profile.samples[-1].facts if compiling and profile.samples else ():
        facts = profile.facts(node)
        shapes = list(
            dict.fromkeys(fact.shape for fact in facts if isinstance(fact, TensorFact) and fact.on_xla)
        )
        if len(shapes) > 2 and len(shapes[0]) > 1:
            return node, shapes[:3]
    return None


def _feeding(evidence: Evidence, loop: ast.stmt) -> list[ast.AST]:
    """The code that makes a loop's batches: what it runs, and the loaders' collate functions."""
    program, roots = evidence.program, list[ast.AST]([loop])
    for word in program.nodes(ast.keyword):
        if word.arg == "collate_fn":
            for value in flow.origins(program, word.value):
                roots += [
                    value,
                    *(
                        d
                        for n in ast.walk(value)
                        if isinstance(n, ast.Name)
                        for d in flow.definitions(program, n)
                    ),
                ]
    roots += [method for root in roots if isinstance(root, ast.ClassDef) for method in root.body]
    return list(dict.fromkeys(flow.runs(program, roots)))


def _is_longest(call: ast.Call) -> bool:
    statement = tree.parent(call)
    if not isinstance(statement, ast.Assign) or len(call.args) != 1:
        return False
    return "len" in tree.text(call.args[0]) and bool(
        re.search(r"(?i)max|long|width", tree.text(statement.targets[0]))
    )
