"""Batches are padded to their own longest sequence, so each new length compiles a new graph.

Padding further, to one of a few lengths, leaves few graphs to compile. No sequence is cut.

    -tokens = pad_sequence(rows, batch_first=True)
    +tokens = pad_sequence_to_bucket(rows, batch_first=True)

A tokenizer or a collator gets `pad_to_multiple_of`, as does the one that a Trainer would make, and
a hand-written `max(len(row) for row in rows)` is rounded up.

The fix is unsafe, and so only offered: a model that does not mask its padding gives other results, and a
table of positions may be too short for the bucket.
"""

from __future__ import annotations

import ast
import re
from functools import partial

from portnb.facts import library_objects
from portnb.facts.profile import Profile, TensorFact
from portnb.live.moves import Variable, together
from portnb.model import Undo
from portnb.rules import Editor, Evidence, Findings, on_loop, on_source
from portnb.source import flow, tree

SOURCES = ("https://github.com/pytorch/xla/issues/6413",)
_TITLE, _SUMMARY = "Each sequence length compiles anew", "Pad to one of a few lengths."
_PADS = re.compile(
    r"DataCollator(WithPadding|For(Seq2Seq|LanguageModeling|TokenClassification|MultipleChoice))"
)
_IS_EVEN = r"""padding ?= ?["']max_length|pad_to_multiple_of ?= ?(?! |None|self|pad_to)|packing ?= ?True|group_texts"""
_RISK = "The model sees more padding, which changes its results unless it masks the padding."


@on_loop(phase="general")
def varying_length(evidence: Evidence, profile: Profile) -> Findings:
    program = evidence.program
    varying = _varying(profile)
    if varying is None or program.calls("torch.nn.utils.rnn.pack_padded_sequence"):
        return
    edit, places = Editor(evidence), list[ast.AST]()
    for call in (node for node in _feeding(evidence, [profile.loop]) if isinstance(node, ast.Call)):
        if program.called(call) == "torch.nn.utils.rnn.pad_sequence":
            edit.replace(call.func, edit.recipe("shapes.pad_sequence_to_bucket", call))
        elif _pads_to_the_longest(evidence, call):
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
        fix = edit.offer(_SUMMARY, _RISK)
        yield evidence.finding(places[0], _TITLE, cause, fix)


def _pads_to_the_longest(evidence: Evidence, call: ast.Call) -> bool:
    if tree.constant(tree.argument(call, None, "padding")) not in (True, "longest"):
        return False
    owner = tree.receiver(call) if tree.method_name(call) == "pad" else call.func
    kinds = library_objects.of(evidence, owner)
    is_tokenizer = "tokenizer" in kinds if kinds else "token" in tree.text(owner).lower()
    return is_tokenizer and not tree.keyword(call, "pad_to_multiple_of")


def _takes_a_multiple(evidence: Evidence, call: ast.Call) -> bool:
    """A collator of the user's that has the setting, as those in Hugging Face's examples do."""
    classes = (
        kind for kind in flow.definitions(evidence.program, call.func) if isinstance(kind, ast.ClassDef)
    )
    return any(
        re.search(r"(?<![.=\w])pad_to_multiple_of\b[^=\n]*= ?None", tree.text(kind)) for kind in classes
    )


@on_source(phase="reads")
def padded_by_a_library(evidence: Evidence) -> Findings:
    program = evidence.program
    if not library_objects.are_used(program) or not library_objects.reaches_xla(evidence):
        return
    if program.mentioning(_IS_EVEN):
        return
    edit, places = Editor(evidence), list[ast.Call]()
    for call in library_objects.constructions(evidence, "collator"):
        if _PADS.search(" ".join(library_objects.lineage(evidence, call.func))):
            places.append(call)
    feeding = [node for node in _feeding(evidence, []) if isinstance(node, ast.Call)]
    places += [c for c in feeding if _pads_to_the_longest(evidence, c) or _takes_a_multiple(evidence, c)]
    for call in places:
        edit.set_keyword(call, "pad_to_multiple_of", "32")
    for call in library_objects.constructions(evidence, "trainer"):
        given = tree.argument(call, None, "processing_class") or tree.argument(call, None, "tokenizer")
        is_default = program.called(call).startswith("transformers.") and not tree.argument(
            call, 2, "data_collator"
        )
        if given and is_default and "tokenizer" in library_objects.of(evidence, given):
            collator = edit.name("transformers.DataCollatorWithPadding", call)
            edit.add_argument(call, f"data_collator={collator}({tree.text(given)}, pad_to_multiple_of=32)")
            places.append(call)
    if places:
        cause = f"`{tree.brief(places[0])}` pads each batch to a length of its own. XLA compiles a graph for each."
        live = partial(_set_multiple, [evidence.made_by(call) for call in places])
        yield evidence.finding(places[0], _TITLE, cause, edit.offer(_SUMMARY, _RISK, live=live))


def _set_multiple(made: list[object]) -> Undo:
    """For the collators that earlier cells have made."""
    holders = (getattr(value, "data_collator", value) for value in made)
    collators = [value for value in holders if hasattr(value, "pad_to_multiple_of")]
    return together([Variable.attribute(value, "pad_to_multiple_of").set(32) for value in collators])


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


def _feeding(evidence: Evidence, loops: list[ast.AST]) -> list[ast.AST]:
    """The code that makes a loop's batches: what it runs, and the loaders' collate functions."""
    program, roots = evidence.program, [*loops]
    for word in program.nodes(ast.keyword):
        if word.arg in ("collate_fn", "data_collator"):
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
