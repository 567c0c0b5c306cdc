"""Decides whether a failed statement can run again in its own frame with nothing happening twice."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from portnb.facts import effects, library, stack
from portnb.facts import values as known
from portnb.facts.answer import Answer, yes
from portnb.facts.effects import Effects
from portnb.facts.evidence import Evidence, Site
from portnb.facts.interpreter import in_order
from portnb.facts.step_records import StepRecords
from portnb.live import autograd_graph, autograd_trail, frames, objects
from portnb.model import Fix
from portnb.runtime.instrument import has_handler
from portnb.source import tree

_MODULE_CALLS = ("Module._call_impl", "Module._call_impl.<locals>.inner", "Module._wrapped_call_impl")
_COMPUTATIONS = (ast.Call, ast.BinOp, ast.Compare, ast.Subscript, *tree.COMPREHENSIONS)


class Refusal(Exception):
    """Says why running again would repeat or lose something."""


def insist(answer: Answer) -> None:
    if not answer.is_yes:
        raise Refusal(answer.reason)


@dataclass
class Retry:
    site: Site
    reused: dict[ast.AST, Any] = field(default_factory=dict)  # finished parts, which are not run again
    layers: dict[Any, int] = field(default_factory=dict)  # their calls that have counted the batch
    failed_layer: Any = None  # that has counted the batch, and then failed
    draws_again: bool = True  # no reused part drew random numbers, so the random state can be put back


def place(evidence: Evidence, fix: Fix, runtime: object) -> int:
    """The index in the stack of the outermost statement that a fix rewrites, or else the innermost."""
    sites = evidence.stack
    rewritten = (index for index, site in enumerate(sites) if _rewrites(fix, site.statement))
    default = len(sites) - 1 if fix.live_suffices else next(rewritten, len(sites) - 1)
    wanted = default if fix.retry is None else fix.retry % len(sites)
    for index in range(wanted, -1, -1):
        if is_watched(sites[index], runtime):
            return index
    raise Refusal("the statement that failed was not being watched")


def is_watched(site: Site, runtime: object) -> bool:
    in_class_body = (
        isinstance(tree.scope_of(site.node), ast.ClassDef) and site.frame.f_code.co_name != "<module>"
    )
    return not in_class_body and stack.is_watched(site, runtime)


def _rewrites(fix: Fix, statement: ast.stmt) -> bool:
    cell, (start, end) = tree.cell_of(statement), tree.span(statement)
    if body := next(filter(None, tree.blocks(statement)), None):
        end = tree.span(body[0])[0] - 1
    own = [edit for edit in fix.edits if edit.cell == cell.key and edit.version == cell.version]
    inside = (e for e in own if e.start <= end and start <= e.end)
    return any(not (e.start == e.end == end and e.text.lstrip("\r").startswith("\n")) for e in inside)


def is_edited(fix: Fix, node: ast.AST, done: Effects) -> bool:
    """Whether a fix edits the inside of a node, or a function that it runs."""
    for part in (node, *done.functions):
        cell, (start, end) = tree.cell_of(part), tree.span(part)
        own = (edit for edit in fix.edits if edit.cell == cell.key and edit.version == cell.version)
        if any(start < edit.end and edit.start < end for edit in own):
            return True
    return False


def plan(evidence: Evidence, index: int, fix: Fix, put_back: set[str]) -> Retry:
    """Raises `Refusal` unless the statement at this index of the stack can be tried again.

    `put_back` are the variables and attributes that will first get the values that they had before it.
    """
    retry = Retry(evidence.stack[index])
    site, statement = retry.site, retry.site.statement
    if not has_handler(statement):
        raise Refusal("the statement that failed is nested too deeply to be tried again")
    if isinstance(statement, (ast.For, ast.AsyncFor)) and stack.body_has_begun(statement, site):
        raise Refusal(f"the loop over `{tree.brief(statement.iter)}` cannot go on from where it failed")
    if isinstance(statement, ast.With) and stack.body_has_begun(statement, site):
        raise Refusal(f"the block under `{tree.brief(statement.items[0].context_expr)}` would run twice")
    done = _finished(site)
    for node in reversed(done):  # the outermost parts first
        if not any(tree.contains(outer, node) for outer in retry.reused):
            _reuse(retry, node, evidence, fix)
    again = [node for node in done if not any(tree.contains(outer, node) for outer in retry.reused)]
    for node in again:
        _check_undisturbed(
            evidence, node, [part for part in retry.reused if part in done[done.index(node) :]]
        )
    calling: list[tuple[Any, ast.AST]] = []
    if fix.retry is None:  # a rule that names the place vouches for the call that failed there
        for inner in evidence.stack[index + 1 :]:
            again += [*_earlier(inner), *_finished(inner)]
        for each in evidence.stack[index:]:
            again += _begun(evidence, each, calling)
    discarded = [tree.function_of(inner.node) for inner in evidence.stack[index + 1 :]]
    repeated = effects.of_nodes(evidence, again, calling).apart_from_variables_of(discarded)
    if not evidence.options.rehearses:
        insist(effects.can_repeat(repeated, put_back))
    if (draws := repeated.of_kind("draw")) and effects.of(evidence, *retry.reused).of_kind("draw"):
        raise Refusal(f"`{tree.brief(draws[0].node)}` would draw other random numbers")
    _count_layers(retry, evidence, repeated.layers)
    if fix.retry is not None:
        retry.layers = {layer: calls for layer, calls in retry.layers.items() if layer in repeated.layers}
    return retry


def _count_layers(retry: Retry, evidence: Evidence, suspects: list[Any]) -> None:
    """Note the calls of BatchNorm layers that have finished, and that will be made again."""
    statement, failed = retry.site.statement, _failed_batch_norm(evidence)
    calls = counted(evidence, statement, [layer for layer in suspects if layer is not failed])
    if failed in calls:
        calls[failed] -= 1
    if calls and retry.reused:
        again = effects.of(evidence, statement, without=retry.reused).layers
        for layer in effects.of(evidence, *retry.reused).layers:
            if layer in again and layer in calls:
                raise Refusal(f"`{type(layer).__name__}` has counted this batch more than once")
        calls = {layer: count for layer, count in calls.items() if layer in again}
    retry.layers, retry.failed_layer = calls, failed


def counted(evidence: Evidence, statement: ast.stmt, suspects: list[Any]) -> dict[Any, int]:
    """How often each layer has counted a batch since a statement began. It must be known for the `suspects`."""
    record = evidence.observations.of(StepRecords).get(statement)
    calls = record.batches.since() if record and record.batches else {}
    for layer in suspects:
        if layer.training and layer not in calls:
            raise Refusal(f"`{type(layer).__name__}` may have counted this batch in its running statistics")
    return {layer: count for layer, count in calls.items() if count}


def _failed_batch_norm(evidence: Evidence) -> Any:
    inside = (f for f in evidence.raised_through if f.f_code.co_qualname == "_BatchNorm.forward")
    variables = next(map(frames.locals_of, inside), {})
    layer = variables.get("self") if "bn_training" in variables else None
    return layer if layer is not None and layer.training and layer.track_running_stats else None


def _finished(site: Site) -> list[ast.AST]:
    """The nodes of a statement that may have run before the one that failed, in the order they ran."""
    statement, failed = site.statement, site.node
    nodes = [n for n in in_order(statement) if n is not statement and tree.statement_of(n) is statement]
    if isinstance(scope := tree.scope_of(failed), ast.Lambda):
        nodes = list(in_order(scope.body))
    elif isinstance(statement, (ast.For, ast.AsyncFor)):
        nodes = list(in_order(statement.iter))
        if failed in (statement, statement.iter):  # asking for the first item may have used up an iterator
            return [*nodes, statement]
    elif failed is statement or isinstance(statement, ast.AugAssign):
        nodes = [node for node in nodes if not isinstance(getattr(node, "ctx", None), ast.Store)]
    loops = [
        around for around in (failed, *tree.ancestors(failed)) if isinstance(around, tree.COMPREHENSIONS)
    ]
    last = loops[-1] if loops else failed  # all of a comprehension has run, for its earlier items
    return nodes[: nodes.index(last)] if last in nodes else nodes


def _reuse(retry: Retry, node: ast.AST, evidence: Evidence, fix: Fix) -> None:
    """Keep the value of a finished part that did something, unless the fix outdates it."""
    site = retry.site
    value = site.values.get(node)
    # The failure may have exhausted an iterator, and a `while` needs a new value in each iteration.
    if node not in site.values or isinstance(site.statement, ast.While) or hasattr(type(value), "__next__"):
        return
    done = effects.of(evidence, node)
    holds_graph = bool(autograd_graph.walk(value, limit=1))
    outdated = is_edited(fix, node, done) or (holds_graph and fix.redo) or (fix.live and done.runs_a_module)
    has_acted = not done.only("exit").is_yes
    if not outdated and (has_acted or _is_disturbed(evidence, done, retry.reused).is_yes):
        retry.reused[node] = value
        retry.draws_again &= not done.of_kind("draw", "unknown")


def _check_undisturbed(evidence: Evidence, node: ast.AST, reused: list[ast.AST]) -> None:
    """A part that computes something, or reads a number, must give the same again. A name for an object does."""
    if not reused or not isinstance(node, (ast.Name, ast.Attribute, *_COMPUTATIONS)):
        return
    if isinstance(node, _COMPUTATIONS) or {v.kind for v in effects.values_of(evidence, node)} <= {"constant"}:
        answer = _is_disturbed(evidence, effects.of(evidence, node), reused)
        if answer.is_yes:
            raise Refusal(f"`{tree.brief(node)}` is needed as it was, and {answer.reason}")


def _is_disturbed(evidence: Evidence, earlier: Effects, reused: Iterable[ast.AST]) -> Answer:
    """Whether the parts that keep their values have changed what an earlier part reads, as in `len(q) * q.pop()`."""
    later = effects.of(evidence, *reused)
    if rebound := later.names("bind") & earlier.names("read"):
        return yes(f"`{min(rebound)}` has been assigned since it was read")
    changes = Effects(tuple(later.of_kind("store", "write")))
    return changes.changes(earlier.memory("read") - {known.GRADIENTS})


def _earlier(site: Site) -> Iterator[ast.AST]:
    """The nodes of a frame's function that may have run before the statement that it stands at."""
    if not frames.is_function(site.frame) or site.frame.f_code.co_name.startswith("<"):
        return
    node: ast.AST = site.statement
    ran: list[ast.AST] = []
    for around in tree.ancestors(node):
        if isinstance(node, ast.stmt):
            block = tree.block_of(node)
            whole = isinstance(around, tree.LOOPS) and stack.body_has_begun(around, site)
            ran[:0] = block if whole else block[: block.index(node)]
            if isinstance(around, (ast.Try, ast.TryStar)):  # its `finally` runs as the frame is left
                ran += [*around.finalbody, *([] if block is around.body else around.body)]
            elif isinstance(around, tree.LOOPS) and block is around.orelse:
                ran[:0] = around.body
            elif isinstance(around, ast.ExceptHandler):
                ran[:0] = tree.statement_of(around).body  # type: ignore[attr-defined]
        if isinstance(around, tree.SCOPES):
            break
        if isinstance(around, ast.stmt):
            yield from (part for part in in_order(around) if tree.statement_of(part) is around)
        node = around
    yield from (part for statement in ran for part in in_order(statement))


def _begun(evidence: Evidence, site: Site, calling: list[tuple[Any, ast.AST]]) -> list[ast.AST]:
    """The call that failed in a frame, if it may have done part of its work. Adds what it is known to have called."""
    through, users = evidence.raised_through, [each.frame for each in evidence.stack]
    below = through[through.index(site.frame) + 1 :] if site.frame in through else ()
    end = next((position for position, frame in enumerate(below) if frame in users), None)
    libraries = [frame for frame in below[:end] if frame.f_code.co_name != "decorate_context"]
    for frame in libraries:
        module: Any = frames.locals_of(frame).get("self")
        if frame.f_code.co_qualname == "Module._call_impl":
            calling += [
                (hook, site.node) for hook in module._forward_pre_hooks.values() if not _is_ours(hook)
            ]
        elif frame.f_code.co_qualname == "Sequential.forward":
            layers, failed = list(module), frames.locals_of(frame).get("module")
            calling += [
                (layer, site.node) for layer in layers[: layers.index(failed) if failed in layers else 0]
            ]
        elif objects.is_module(module) and frame.f_code.co_name == "forward" and any(module.children()):
            calling += [(layer, site.node) for layer in _run_before(module, below)]
    is_pass = autograd_trail.differentiated(evidence.program, site.node) is not None
    others = [frame for frame in libraries if frame.f_code.co_qualname not in _MODULE_CALLS]
    names = [str(frame.f_globals.get("__name__")) + "." for frame in others]
    in_models = len(others) < len(libraries) and all(map(library.MODEL_LIBRARIES.match, names))
    if is_pass or in_models:  # gradients are put back, and what a model has run is in `calling`
        return []
    if end is None:  # it failed by itself
        converts_first = not names or library.ATOMIC_LIBRARIES.match(names[0]) or len(others) < len(libraries)
        takes_items = any(
            value.kind == "iterator"
            for part in tree.operands(site.node)
            for value in effects.values_of(evidence, part)
        )
        has_written = library.FAILED_COPY_BACK in str(evidence.error)
        return [] if converts_first and not (takes_items or has_written) else [site.node]
    callees = effects.values_of(evidence, site.node.func) if isinstance(site.node, ast.Call) else ()
    is_direct = bool(callees) and all(callee.kind in ("function", "module", "instance") for callee in callees)
    return [] if is_direct and not libraries else [site.node]  # a library may have called back before


def _run_before(module: Any, below: tuple[Any, ...]) -> list[Any]:
    """The layers of a library's module that may have run, by the autograd graph behind its frames' variables."""
    held = [value for frame in below for value in frames.locals_of(frame).values()]
    layers = [layer for layer in module.children() if not any(layer is value for value in held)]
    if objects.lookup("torch.is_grad_enabled")() and all(p.requires_grad for p in module.parameters()):
        used = {id(autograd_graph.leaf(node)) for node in autograd_graph.walk(held)} - {id(None)}
        return [layer for layer in layers if used and _is_among(layer, used)]
    if any(
        one.training and vars(one).get("track_running_stats") for layer in layers for one in layer.modules()
    ):
        raise Refusal(f"`{type(module).__name__}` may have counted this batch in its running statistics")
    return layers


def _is_among(layer: Any, used: set[int]) -> bool:
    weights = set(map(id, layer.parameters()))
    return not weights or not weights.isdisjoint(used)


def _is_ours(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("portnb.")
