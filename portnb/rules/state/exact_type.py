"""A fix has put a subclass in a layer's place, and the notebook tests for the exact class.

`isinstance` still holds, but a test of `type(layer)` or of its name does not. An initialisation would skip the layer.

    -if type(layer) == nn.Embedding:
    +if original_type(layer, "EmbeddingOnHost") == nn.Embedding:

The fix is safe: the pasted function gives the class that the layer had. A library's own tests, and
a search in the text of `str(model)`, are not changed.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from portnb.facts import dataflow, placement
from portnb.rules import Editor, Evidence, Findings, on_reach, on_source, on_stop
from portnb.source import flow, pasting, tree
from portnb.source.program import Program

_RECIPE = "original_type"


@on_source(needs="torch", phase="reads")
@on_stop(needs="torch")
def exact_type(evidence: Evidence) -> Findings:
    if not (bases := _stand_ins(evidence.program)):
        return
    whole = placement.of_every_cell(evidence)
    for read, layer in _class_reads(whole.program):
        seen = [tree.constant(given) for given in getattr(read, "args", [])[1:]]
        tested = _compared_with(whole.program, read)
        if missed := [name for name, base in bases.items() if base in tested and name not in seen]:
            edit, names = Editor(whole), ", ".join(f'"{name}"' for name in (*seen, *missed))
            edit.replace(read, f"{edit.recipe(f'classes.{_RECIPE}', read)}({tree.text(layer)}, {names})")
            cause = f"Since a fix, `{tree.brief(read)}` may be `{missed[0]}`, and not `{bases[missed[0]]}`."
            yield evidence.finding(
                read, "A test of the class would fail", cause, edit.fix("Test the layer's own class.")
            )


@on_reach(
    lambda program: [read for read, _ in _class_reads(program)] if _stand_ins(program) else [], needs="torch"
)
def about_to_test(evidence: Evidence, read: ast.expr) -> Findings:
    """For a subclass that has come in while the cell runs."""
    yield from exact_type(evidence)


def _stand_ins(program: Program) -> dict[str, str]:
    """The pasted subclasses of torch's layers, each with the name of its base."""
    cells = (cell for cell in program.cells if "(torch.nn." in cell.text)
    classes = (s for cell in cells for s in cell.tree.body if isinstance(s, ast.ClassDef) and s.bases)
    bases = {
        kind.name: tree.text(kind.bases[0]).rpartition(".")[2] for kind in classes if pasting.is_pasted(kind)
    }
    return {name: base for name, base in bases.items() if name.startswith(base)}


def _class_reads(program: Program) -> Iterator[tuple[ast.expr, ast.expr]]:
    """`type(x)` and `x.__class__`, each with its `x`. Not one that is called to make another layer."""
    calls = (c for c in program.nodes(ast.Call) if c.args)
    reads = [
        (c, c.args[0]) for c in calls if program.called(c) == "type" or pasting.name_called(c) == _RECIPE
    ]
    attributes = (
        a for a in program.nodes(ast.Attribute) if a.attr == "__class__" and isinstance(a.ctx, ast.Load)
    )
    for read, layer in (*reads, *((attribute, attribute.value) for attribute in attributes)):
        sets_it = f"{tree.text(layer)}.__class__ = " in tree.text(tree.statement_of(read))  # as a fix does
        if not (tree.call_of(read) or pasting.is_pasted(read) or sets_it):
            yield read, layer


def _compared_with(program: Program, read: ast.expr) -> set[str]:
    """The names of the classes, and the strings, that a class is compared with or looked up among."""
    steps = dataflow.downstream(program, read)
    tests = (s for s in steps if isinstance(s, (ast.Compare, ast.Subscript)) or tree.method_name(s) == "get")
    parts = [part for test in tests for part in ast.walk(test) if isinstance(part, ast.expr)]
    parts += [
        n
        for part in parts
        for o in flow.origins(program, part)
        for n in ast.walk(o)
        if isinstance(n, ast.expr)
    ]
    classes = (name for name in map(program.qualified, parts) if name.startswith("torch.nn."))
    return {name.rpartition(".")[2] for name in classes} | {str(tree.constant(part)) for part in parts}
