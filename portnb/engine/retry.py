"""Decide whether a failed statement can run again in its own frame with nothing happening twice."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from portnb.engine.effects import REPEATABLE, Effect, Effects, is_repeatable_library
from portnb.facts import stack
from portnb.facts.evidence import Evidence, Site
from portnb.live import frames, objects
from portnb.model import Fix
from portnb.runtime.instrument import has_handler
from portnb.source import edits, flow, tree
from portnb.source.ledger import Change


class Refusal(Exception):
    """Says why running again would repeat or lose something."""


@dataclass
class Retry:
    site: Site
    reused: dict[ast.AST, Any] = field(default_factory=dict)  # finished parts, which are not run again
    repeated: list[Any] = field(default_factory=list)  # modules that have run, and will run again

    def reusable(self, cell_now: Any) -> Mapping[ast.AST, Any]:
        return {now: value for node, value in self.reused.items() if (now := edits.follow(node, cell_now))}


def plan(evidence: Evidence, fix: Fix, changes: list[Change], runtime: object) -> Retry:
    """Where to try again after a fix. Raises `Refusal` if there is no such place."""
    index = _choose(evidence, fix, runtime)
    retry, effects = Retry(evidence.stack[index]), Effects(evidence)
    statement = retry.site.statement
    if not has_handler(statement):
        raise Refusal("the statement that failed is nested too deeply to be tried again")
    if isinstance(statement, (ast.For, ast.AsyncFor)) and stack.has_turned(statement, retry.site):
        raise Refusal(f"the loop over `{tree.brief(statement.iter)}` cannot go on from where it failed")
    if isinstance(statement, ast.With) and stack.has_turned(statement, retry.site):
        raise Refusal(f"the block under `{tree.brief(statement.items[0].context_expr)}` would run twice")
    _reuse(retry, evidence, effects, fix, changes)
    if fix.retry is None:  # a rule that names the place vouches for the call that failed there
        for site in evidence.stack[index + 1 :]:
            _discard(site, retry, evidence, effects)
        _check_libraries(retry, evidence)
    return retry


def _choose(evidence: Evidence, fix: Fix, runtime: object) -> int:
    """The outermost statement that the fix rewrites, or else the innermost. It must be instrumented."""
    sites = evidence.stack
    rewritten = (index for index, site in enumerate(sites) if _rewrites(fix, site.statement))
    wanted = next(rewritten, len(sites) - 1) if fix.retry is None else fix.retry % len(sites)
    for index in range(wanted, -1, -1):
        if stack.is_watched(sites[index], runtime):
            if not tree.enclosing(sites[index].node, ast.ClassDef) or tree.function_of(sites[index].node):
                return index
            if sites[index].frame.f_code.co_name == "<module>":
                return index
    raise Refusal("the statement that failed was not being watched")


def _rewrites(fix: Fix, statement: ast.stmt) -> bool:
    cell, (start, end) = tree.cell_of(statement), tree.span(statement)
    if body := next(filter(None, tree.blocks(statement)), None):
        end = tree.span(body[0])[0] - 1
    own = [edit for edit in fix.edits if edit.cell == cell.key and edit.version == cell.version]
    inside = (e for e in own if e.start <= end and start <= e.end)
    return any(not (e.start == e.end == end and e.text.lstrip("\r").startswith("\n")) for e in inside)


def _reuse(retry: Retry, evidence: Evidence, effects: Effects, fix: Fix, changes: list[Change]) -> None:
    """Keep the values of finished calls that did something. Those that the fix outdates must be repeatable."""
    site = retry.site
    edited = {old.key: new for old, new in changes}

    def is_edited(node: ast.AST) -> bool:
        new = edited.get(tree.cell_of(node).key)
        now = edits.follow(node, new) if new else node
        return now is None or ast.dump(now) != ast.dump(node)

    def visit(node: ast.AST) -> None:
        in_loop = tree.enclosing(node, (*tree.COMPREHENSIONS, ast.stmt)) is not site.statement
        effect = effects.of(ast.walk(node)) if _can_reuse(node, site) else Effect.NONE
        if effect:
            called = [
                f for n in flow.runs(evidence.program, [node]) if isinstance(n, ast.Call) for f in _run_by(n)
            ]
            outdated = (
                is_edited(node) or any(map(is_edited, called)) or (fix.live and Effect.MODULE in effect)
            )
            if not outdated:
                retry.reused[node] = site.values[node]
                return
        finished = any(part in site.values for part in (node, *tree.ancestors(node)))
        if node is not site.statement and (finished or (in_loop and _has_begun(node, site))):
            _must_be_repeatable([node], effects)
            retry.repeated += _modules_called([node], evidence)
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, (ast.stmt, ast.Lambda)) and "cell" in child.__dict__:
                visit(child)

    def _run_by(call: ast.Call) -> list[tree.Function]:
        module = objects.is_module(evidence.value(call.func))
        return (
            flow.methods_named(evidence.program, "forward")
            if module
            else flow.callees(evidence.program, call)
        )

    visit(site.statement)
    for stream in effects.streams(site.node if isinstance(site.node, ast.expr) else _head(site.statement)):
        if not any(tree.contains(node, stream) for node in retry.reused):
            raise Refusal(f"an item of `{tree.brief(stream)}` would be lost")


def _can_reuse(node: ast.AST, site: Site) -> bool:
    """The failure may have exhausted an iterator, and a `while` needs a new value at each turn."""
    if node not in site.values or isinstance(site.statement, ast.While):
        return False
    return not hasattr(type(site.values[node]), "__next__")


def _head(statement: ast.stmt) -> ast.AST:
    return statement.iter if isinstance(statement, (ast.For, ast.AsyncFor)) else ast.Pass()


def _has_begun(node: ast.AST, site: Site) -> bool:
    """Whether a part of a comprehension may have run: it has, unless the failure lies before the comprehension."""
    outermost = [around for around in tree.ancestors(node) if isinstance(around, tree.COMPREHENSIONS)]
    return bool(outermost) and tree.span(outermost[-1])[0] <= tree.span(site.node)[1]


def _discard(site: Site, retry: Retry, evidence: Evidence, effects: Effects) -> None:
    """A frame under the retried statement runs again from its start, so what it has done must be repeatable."""
    begun = (
        node
        for node in tree.header(site.statement)
        if "lineno" in node._attributes and _has_begun(node, site)
    )
    done = [*site.values, *begun, *_earlier(site)]
    _must_be_repeatable(done, effects, discarded=True)
    retry.repeated += _modules_called(done, evidence)


def _earlier(site: Site) -> Iterator[ast.AST]:
    """The nodes of a frame's function that may have run before the statement that it stands at."""
    if not frames.is_function(site.frame) or site.frame.f_code.co_name.startswith("<"):
        return
    node: ast.AST = site.statement
    for around in tree.ancestors(node):
        if isinstance(node, ast.stmt):
            block = tree.block_of(node)
            whole = isinstance(around, tree.LOOPS) and stack.has_turned(around, site)
            ran = block if whole else block[: block.index(node)]
            if isinstance(around, (ast.Try, ast.TryStar)):  # its `finally` runs as the frame is left
                ran = [*ran, *around.finalbody, *([] if block is around.body else around.body)]
            elif isinstance(around, tree.LOOPS) and block is around.orelse:
                ran = [*ran, *around.body]
            elif isinstance(around, ast.ExceptHandler):
                ran = [*ran, *tree.statement_of(around).body]  # type: ignore[attr-defined]
            for statement in ran:
                yield from () if isinstance(statement, tree.SCOPES) else tree.walk(statement)
        if isinstance(around, tree.SCOPES):
            return
        yield from tree.header(around) if isinstance(around, ast.stmt) else ()
        node = around


def _must_be_repeatable(nodes: list[ast.AST], effects: Effects, discarded: bool = False) -> None:
    if culprit := effects.culprit(nodes, REPEATABLE, discarded):
        shown = culprit.iter if isinstance(culprit, (ast.For, ast.comprehension)) else culprit
        raise Refusal(f"`{tree.brief(shown)}` would happen twice")


def _modules_called(nodes: list[ast.AST], evidence: Evidence) -> list[Any]:
    values = (evidence.value(node.func) for node in nodes if isinstance(node, ast.Call))
    return [value for value in values if objects.is_module(value)]


def _check_libraries(retry: Retry, evidence: Evidence) -> None:
    users = [site.frame for site in evidence.stack]
    for frame in evidence.raised_through[evidence.raised_through.index(retry.site.frame) + 1 :]:
        module = str(frame.f_globals.get("__name__"))
        if frame not in users and not is_repeatable_library(module):
            raise Refusal(f"`{module}.{frame.f_code.co_name}` had already done part of its work")
        if frame.f_code.co_qualname == "Sequential.forward":
            variables = frames.locals_of(frame)
            layers = list(variables["self"])
            retry.repeated += layers[: layers.index(variables["module"])] if "module" in variables else []


def keep_statistics(modules: list[Any]) -> list[Any]:
    """Stop the next call of these modules from counting the same batch again. Returns the hooks' handles."""
    handles = []
    for layer in {layer for module in modules for layer in module.modules()}:
        if layer.training and getattr(layer, "track_running_stats", False):
            handles += _skip_one_update(layer)
    return handles


def _skip_one_update(layer: Any) -> list[Any]:
    def before(layer: Any, inputs: Any) -> None:
        layer.track_running_stats = False  # in training mode the output does not depend on it

    def after(layer: Any, inputs: Any, output: Any) -> None:
        layer.track_running_stats = True
        for handle in handles:
            handle.remove()

    handles = [layer.register_forward_pre_hook(before), layer.register_forward_hook(after, always_call=True)]
    return handles
