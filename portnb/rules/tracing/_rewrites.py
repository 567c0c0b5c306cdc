"""Trying an edit of the model's own code before it is made."""

from __future__ import annotations

import ast
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any

from portnb.facts.answer import no
from portnb.model import Graph
from portnb.rules import Editor
from portnb.rules.tracing import _graphs, _lines, _probes, _reads, _trials
from portnb.rules.tracing._calls import Tracing
from portnb.source import edits, tree
from portnb.source.cell import Cell


@contextmanager
def in_effect(tracing: Tracing, edit: Editor) -> Iterator[None]:
    """A block in which the user's live functions have the edited code."""
    program = tracing.evidence.program
    with ExitStack() as stack:
        for cell in dict.fromkeys(map(tree.cell_of, program.statements)):
            if not (own := [change for change in edit.edits if change.cell == cell.key]):
                continue
            names = tracing.evidence.globals_of(cell)
            assert names is not None
            _define_temporarily(names, [need.code for need in edit.needs if need.cell == cell.key], stack)
            edited = edits.apply(cell, own)
            functions = [item for item in gc.get_referrers(names) if type(item) is FunctionType]
            for node in ast.walk(cell.tree):
                if isinstance(node, (*tree.FUNCTIONS, ast.Lambda)) and _holds(node, own):
                    _swap(tracing, node, edited, functions, stack)
        yield


def _holds(node: ast.AST, changes: list[Any]) -> bool:
    start, end = tree.span(node)
    return any(start <= change.start <= end for change in changes)


def _define_temporarily(names: dict[str, Any], definitions: list[str], stack: ExitStack) -> None:
    """Define the imports and recipes that edited code needs, until the stack closes."""
    before = dict(names)
    exec("\n".join(definitions), names)
    for name in [name for name, value in names.items() if before.get(name) is not value]:
        if name in before:
            stack.callback(names.update, {name: before[name]})
        else:
            stack.callback(names.pop, name)


def _swap(
    tracing: Tracing, node: ast.AST, edited: Cell, functions: list[FunctionType], stack: ExitStack
) -> None:
    now, name = edits.follow(node, edited), getattr(node, "name", "<lambda>")
    if now is None:
        return
    module = ast.Module([tree.top_statement(now)], [])
    compiled = compile(module, "<trial>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    wanted = name, tree.first_line(now)
    code = next((code for code in _inner(compiled) if (code.co_name, code.co_firstlineno) == wanted), None)
    for function in functions:
        old = function.__code__
        fits = code and old.co_name == name and old.co_freevars == code.co_freevars
        if code and fits and _lines.definition(tracing.evidence.program, old) is node:
            stack.callback(setattr, function, "__code__", old)
            function.__code__ = code


def _inner(code: CodeType) -> Iterator[CodeType]:
    for item in code.co_consts:
        if isinstance(item, CodeType):
            yield item
            yield from _inner(item)


def tried(
    tracing: Tracing, edit: Editor, seen: _reads.Watch, build: Callable[[Tracing], Any]
) -> _trials.Trial | None:
    """The trial of an edit, or None unless the edited code gives the same values and reads fewer of them."""
    if edit.program.mentioning(r"\bjit\.script\b"):
        edit.require(no("`torch.jit.script` cannot compile the pasted function"))
    inputs = [*_probes.probes(tracing, _probes.EVERY_PROBE), _probes.example(tracing)]
    wanted = _probes.results(tracing, tracing.function, inputs)
    with in_effect(tracing, edit):
        with _reads.as_if_recording():
            got = _probes.results(tracing, tracing.function, inputs)
        if not _probes.all_agree(tracing, got, wanted):
            return None
        if wanted[-1] is _probes.FAILED or not _reads_less(_reads.watch(tracing), seen):
            return None
        return _trials.run(tracing, build, _probes.EVERY_PROBE, wanted[:-1])


def _reads_less(now: _reads.Watch, before: _reads.Watch) -> bool:
    """A number that has become a tensor may now be tested, and the branch that was not taken may read too."""

    def count(seen: _reads.Watch, kind: str) -> int:
        return sum(read.kind == kind for read in seen.reads)

    return any(count(now, kind) < count(before, kind) for kind in ("branch", "number", "mask"))


def both_ways(tracing: Tracing, branch: ast.AST) -> _graphs.GraphDivergence | None:
    """The TorchScript graph of the example beside the one that the other answer to a test gives."""

    def traced(flipped: ast.AST | None) -> Any:
        def build(tracing: Tracing) -> Any:
            with _reads.listening(tracing, _reads.Watch(), flipped=flipped):
                return _trials.trace(tracing)

        return _trials.attempt(tracing, build)

    made = [traced(None), traced(branch)]
    if any(trace is None for trace in made):
        return None
    return _graphs.part(tracing, [trace.graph for trace in made], ("Example's trace", "Other branch"), True)


def as_it_stands(tracing: Tracing, nodes: list[ast.AST]) -> tuple[Graph, ...]:
    """The graphs that show what is wrong with these reads."""
    if isinstance(nodes[0], _reads.TESTS) and (divergence := both_ways(tracing, nodes[0])):
        return divergence.graphs
    return _graphs.from_lines(tracing, _trials.attempt(tracing, _trials.trace), nodes)
