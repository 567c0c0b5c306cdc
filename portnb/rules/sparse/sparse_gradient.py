"""`Embedding(sparse=True)` makes a sparse gradient, which XLA cannot hold.

The right fix depends on the optimizer. SGD and Adagrad do the same with a dense gradient, so the table stays
on the device. SparseAdam moves only the rows of the batch, while Adam goes on moving every row that it has
seen. So under SparseAdam the table stays on the CPU, and only the rows that are looked up go to the device.

    -words = nn.Embedding(50_000, 64, sparse=True)
    +words = nn.Embedding(50_000, 64, sparse=False)      # SGD, Adagrad
    +words = EmbeddingOnHost(50_000, 64, sparse=True)    # SparseAdam

Both fixes are safe: the weights come out the same. The second costs one read of the ids in each step.
"""

from __future__ import annotations

import ast
from typing import Any

from portnb.facts import placement, training
from portnb.fixes.reclassing import recipe_object
from portnb.live import moves, objects
from portnb.model import Undo
from portnb.rules import Editor, Evidence, Findings, on_error, on_reach, on_source
from portnb.rules.sparse import _tensors
from portnb.source import tree
from portnb.source.program import Program

SIGN = "It fails in `backward()` or `step()`, and the model has an embedding with `sparse=True`."
SOURCES = ("https://github.com/pytorch/xla/issues/8719",)
_TITLE = "XLA cannot hold a sparse gradient"
_ON_HOST = {"Embedding": "embeddings.EmbeddingOnHost", "EmbeddingBag": "sparse_data.EmbeddingBagOnHost"}
_SAME_WHEN_DENSE = ("torch.optim.SGD", "torch.optim.Adagrad")


def _asks_for_sparse(program: Program, *names: str) -> list[ast.Call]:
    return [call for call in program.calls(*names) if tree.may_be_on(call, "sparse")]


def _constructors(program: Program, kind: str) -> list[ast.Call]:
    return _asks_for_sparse(program, f"torch.nn.{kind}", f"torch.nn.{kind}.from_pretrained")


def _training_loops(program: Program) -> list[ast.AST]:
    has_table = any(_constructors(program, kind) for kind in _ON_HOST)
    return [*training.training_loops(program)] if has_table else []


@on_source(phase="reads")
def in_source(evidence: Evidence) -> Findings:
    """For `portnb check`. The fix depends on the live optimizer, so there is none here."""
    program = evidence.program
    calls = _constructors(program, "Embedding") if evidence.namespace is None else []
    trains = calls and any(not program.has_run(call) for call in training.backward_passes(program))
    for call in calls if trains and placement.uses_xla(evidence) else ():
        cause = f"`{tree.brief(call)}` makes a sparse gradient, so `backward()` fails if its table is on XLA."
        yield evidence.finding(call, _TITLE, cause)


@on_reach(_training_loops)
def before_training(evidence: Evidence, loop: ast.AST) -> Findings:
    yield from _layers(evidence, failed=False)


@on_error(rf"{_tensors.NO_XLA_KERNEL}|SparseAdam does not support dense gradients", after="sparse-batch")
def in_backward(evidence: Evidence) -> Findings:
    called = [name for name, _ in evidence.library_calls()]
    if any(name.startswith(("torch.autograd.", "torch.optim.")) for name in called):
        yield from list(_layers(evidence, failed=True)) or _lookups(evidence)


def _layers(evidence: Evidence, failed: bool) -> Findings:
    optimizers = objects.optimizers(evidence.variables).values()
    layers = evidence.layers()
    for kind, recipe in _ON_HOST.items():
        tables = [one for one in layers if type(one) is objects.lookup(f"torch.nn.{kind}") and one.sparse]
        moved = [one for one in tables if one.weight.requires_grad and one.weight.device.type == "xla"]
        holders = [
            o for o in optimizers if any(p is one.weight for p in objects.tensors_in(o) for one in moved)
        ]
        # An EmbeddingBag's gradient comes back dense by itself, which only SparseAdam minds.
        dense = all(objects.is_instance(holder, *_SAME_WHEN_DENSE) for holder in holders)
        if not moved or not (holders or failed) or (dense and kind == "EmbeddingBag"):
            continue
        names = " and ".join(sorted({type(holder).__name__ for holder in holders}))
        cause = f"`{kind}(sparse=True)` makes a sparse gradient, and its table is on the device."
        calls = [
            call for call in _constructors(evidence.program, kind) if not _is_elsewhere(evidence, call, moved)
        ]
        if not calls:
            if failed:
                yield evidence.finding(evidence.site.node, _TITLE, f"{cause} Keep the table on the CPU.")
            continue
        edit = Editor(evidence)
        for call in calls:
            if dense:
                edit.set_keyword(call, "sparse", "False")
            else:
                pretrained = tree.method_name(call) == "from_pretrained"
                edit.replace(tree.receiver(call) if pretrained else call.func, edit.recipe(recipe, call))
        if dense:
            summary = f"Use a dense gradient, with which {names or 'the update'} gives the same weights."
        else:
            summary = f"Keep the table on the CPU, so that {names} still moves only the rows of each batch."
        fix = edit.fix(summary, live=_action(evidence, moved, "" if dense else recipe), redo=failed)
        yield evidence.finding(calls[0], _TITLE, cause, fix)


def _is_elsewhere(evidence: Evidence, call: ast.Call, moved: list[Any]) -> bool:
    """Whether a constructor is known to have made a table that is not on the device."""
    table = evidence.value(moves.target_of(call))
    return objects.is_module(table) and table not in moved


def _action(evidence: Evidence, tables: list[Any], recipe: str) -> Any:
    def make_dense() -> Undo:
        return moves.together([moves.Variable.attribute(table, "sparse").set(False) for table in tables])

    def keep_on_host() -> Undo:
        kind, undos = recipe_object(recipe, evidence.variables), []
        for table in tables:
            undos.append(moves.in_place(table, "cpu"))
            undos.append(moves.Variable.attribute(table, "__class__").set(kind))
        return moves.together(undos)

    return keep_on_host if recipe else make_dense


def _lookups(evidence: Evidence) -> Findings:
    """`F.embedding(..., sparse=True)`, whose table is a plain parameter."""
    optimizers = objects.optimizers(evidence.variables).values()
    for call in _asks_for_sparse(evidence.program, "torch.nn.functional.embedding"):
        cause = f"`{tree.brief(call)}` makes a sparse gradient on the device."
        if any(objects.is_instance(optimizer, "torch.optim.SparseAdam") for optimizer in optimizers):
            advice = (
                "SparseAdam needs one, so keep the table on the CPU and move the rows that are looked up."
            )
            yield evidence.finding(call, _TITLE, f"{cause} {advice}")
        else:
            edit = Editor(evidence)
            edit.set_keyword(call, "sparse", "False")
            yield evidence.finding(call, _TITLE, cause, edit.fix("Use a dense gradient.", redo=True))
