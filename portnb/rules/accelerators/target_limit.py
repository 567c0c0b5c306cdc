"""The code breaks a published limit of the device that `--target` names.

The cell runs on the CPU, and each torch call that it makes is held against the target's table, with the
arguments that it really had. Where PyTorch has an exact form, the call or the layer is rewritten.
Otherwise the limit is explained.

    -self.memory = nn.GRUCell(16, 16)
    +self.memory = GRUCellByGRU(16, 16)

A new layer is a subclass with another `forward`, so checkpoints keep their keys, and live models keep their
weights. `portnb check` runs nothing, and finds only what the source alone shows.

The fix is safe: it keeps values and gradients, and is first compared with the op on the cell's own arguments.
Nothing is run on the target, and an op that is missing from its table is unknown, not supported.
"""

from __future__ import annotations

import ast
from collections import defaultdict

from portnb.facts.violations import LimitViolation, Violations, latest
from portnb.model import Comparison, Finding, Fix
from portnb.rules import MISSING, Editor, Evidence, Findings, on_source, on_stop
from portnb.rules.accelerators import _calls, _layers
from portnb.rules.accelerators._recipe_check import as_called, check_recipe
from portnb.source import tree
from portnb.targets import table


@on_stop(needs="target")
def seen_running(evidence: Evidence) -> Findings:
    violations = evidence.observations.of(Violations)
    places: dict[tuple[str, _layers.Origin | ast.AST], list[LimitViolation]] = defaultdict(list)
    while violations:
        violation = violations.pop(0)
        origin = _layers.origin_of(evidence, violation) if violation.layer is not None else None
        if place := origin or latest(evidence.program, violation.node):
            places[violation.limit.title, place].append(violation)
    for (_, place), alike in places.items():
        if isinstance(place, _layers.Origin):
            yield _in_layer(evidence, place, alike)
        else:
            yield _in_call(evidence, place, alike)


def _in_layer(evidence: Evidence, origin: _layers.Origin, alike: list[LimitViolation]) -> Finding:
    limit = alike[0].limit
    graphs = check_recipe(alike[0], limit.functions[alike[0].op])
    summary = f"{_use(limit.layers[origin.base])} The checkpoint's keys stay the same."
    fix = _layers.swap_layers(evidence, origin, alike, summary) if graphs else None
    return _of_violation(evidence, origin.before or origin.mentions[0], alike[0], fix, graphs)


def _in_call(evidence: Evidence, node: ast.AST, alike: list[LimitViolation]) -> Finding:
    program, edit, violation = evidence.program, Editor(evidence), alike[0]
    reduction, whole = _calls.reduced_by(program, node)
    parts, graphs = _calls.selection(program, node), None
    if parts and (recipe := violation.limit.reductions.get(reduction, "")):
        if graphs := check_recipe(violation, recipe, reduction):
            _calls.swap_reduction(edit, whole, *parts, recipe)
    elif isinstance(node, ast.Call) and _calls.calls_op(program, node, violation.op):
        recipe = violation.limit.functions.get(violation.op, "")
        if recipe and (graphs := check_recipe(violation, recipe)):
            _calls.swap_call(edit, node, recipe)
    fix = edit.fix(_use(recipe), redo=any(each.traced for each in alike)) if graphs else None
    return _of_violation(evidence, node, violation, fix, graphs)


def _of_violation(
    evidence: Evidence, node: ast.AST, violation: LimitViolation, fix: Fix | None, graphs: Comparison | None
) -> Finding:
    graphs = graphs or Comparison((as_called(violation),), after_note="No exact rewrite fits this call.")
    return _finding(evidence, node, violation.limit, fix, violation.measured, graphs)


@on_source(needs="target")
def read_in_source(evidence: Evidence) -> Findings:
    if evidence.namespace is not None:
        return  # the cell is about to run, and will show what it really uses
    program = evidence.program
    for limit in table.load(evidence.options.target).limits:
        recipes = {name: limit.functions.get(op, "") for op in limit.ops for name in _calls.spellings(op)}
        recipes |= {f"torch.nn.{layer}": recipe for layer, recipe in limit.layers.items()}
        for call in program.calls(*recipes):
            given = {word.arg: tree.constant(word.value, MISSING) for word in call.keywords if word.arg}
            if limit.is_broken_by({name: value for name, value in given.items() if value is not MISSING}):
                edit, recipe = Editor(evidence), recipes[program.called(call)]
                if recipe and given.keys().isdisjoint({"out", "sparse"}):
                    _calls.swap_call(edit, call, recipe)
                yield _finding(evidence, call, limit, edit.fix(_use(recipe)) if edit.edits else None)


def _use(recipe: str) -> str:
    return f"Use `{recipe.rpartition('.')[2]}`, which gives the same values and gradients."


def _finding(
    evidence: Evidence,
    node: ast.AST,
    limit: table.Limit,
    fix: Fix | None,
    measured: str = "",
    graphs: Comparison | None = None,
) -> Finding:
    shown = tree.brief(tree.call_of(node) or node)
    sentences = [
        limit.cause,
        f"`{shown}` breaks this limit" + (f" ({measured})." if measured else "."),
        table.load(evidence.options.target).consequence,
        limit.advice,
        f"This was {table.CAVEAT}. Source: {limit.citation}.",
    ]
    return evidence.finding(node, limit.title, " ".join(filter(None, sentences)), fix, graphs)
