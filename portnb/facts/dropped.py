"""What did a model's parameters have that an unwatched move to XLA has dropped, and that cannot be had back?"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from portnb.facts import dataflow, parameter_holders, placement, sharing
from portnb.facts.evidence import Evidence
from portnb.live import moves, objects
from portnb.source import flow, tree

_HOOKS = "register_(post_accumulate_grad_)?hook"
HINTS = rf"{_HOOKS}|\b(getattr|hasattr|id)\b|class .*Parameter\)|Parameter as "  # else nothing is looked for


def is_possible(evidence: Evidence, model: Any) -> bool:
    is_suspect = evidence.program.mentions(_HOOKS) or _is_unwatched(model)
    return is_suspect and objects.devices_of(model) == {"xla"}


def by_move(evidence: Evidence, move: ast.Call, models: list[Any]) -> Iterator[str]:
    """Each as a phrase. The source shows that it was there before the move, and no live parameter has it."""
    whole, is_unwatched = placement.of_every_cell(evidence), all(map(_is_unwatched, models))
    earlier = list(flow.runs(whole.program, parameter_holders.since_made(whole, move)))
    parameters = [parameter for model in models for parameter in model.parameters()]
    has_hooks = any(p._backward_hooks is not None or p._post_accumulate_grad_hooks for p in parameters)
    if not has_hooks and (is_unwatched or any(_takes_back(whole, node, move) for node in earlier)):
        yield from _hooks(whole, move, earlier)
    if is_unwatched:
        yield from _attributes(whole, earlier, parameters)
        yield from _classes(whole, earlier, parameters)
        yield from _ids(whole, earlier)


def _takes_back(evidence: Evidence, node: ast.AST, move: ast.Call) -> bool:
    """A model whose first move was watched may have been to the CPU since."""
    is_away = isinstance(node, ast.Call) and placement.destination(evidence, node) == "cpu"
    return is_away and tree.same(tree.receiver(node), tree.receiver(move))


def _is_unwatched(model: Any) -> bool:
    return any(layer._parameters and layer not in moves.watched for layer in model.modules())


def _hooks(evidence: Evidence, move: ast.Call, earlier: list[ast.AST]) -> Iterator[str]:
    program = evidence.program
    removed = {
        hook for call in program.methods("remove") for hook in flow.origins(program, tree.receiver(call))
    }
    for hook in (node for node in earlier if re.fullmatch(_HOOKS, tree.method_name(node))):
        if (
            hook not in removed
            and sharing.may_share(evidence, tree.receiver(hook), tree.receiver(move)).value
        ):
            yield f"the hook of `{tree.brief(hook)}`"


def _attributes(evidence: Evidence, earlier: list[ast.AST], parameters: list[Any]) -> Iterator[str]:
    """Any other way to read one that is missing raises an error."""
    stored = {n.attr for n in earlier if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)}
    stored |= {_name_in(node) for node in evidence.program.calls("setattr") if node in earlier}
    for call in evidence.program.calls("getattr", "hasattr"):
        name = _name_in(call)
        if name and name in stored and not any(hasattr(parameter, name) for parameter in parameters):
            yield from [f"the attribute `{name}`"] * _is_given_parameters(evidence, call)


def _name_in(call: ast.Call) -> str:
    name = tree.constant(tree.argument(call, 1, "name"))
    return name if isinstance(name, str) else ""


def _classes(evidence: Evidence, earlier: list[ast.AST], parameters: list[Any]) -> Iterator[str]:
    for kind in (evidence.value(node.func) for node in earlier if isinstance(node, ast.Call)):
        is_special = isinstance(kind, type) and objects.lookup("torch.nn.Parameter") in kind.__mro__[1:]
        if is_special and not any(isinstance(parameter, kind) for parameter in parameters):
            yield f"the class `{kind.__name__}`"


def _ids(evidence: Evidence, earlier: list[ast.AST]) -> Iterator[str]:
    """Those taken before the move, if any are taken after it too."""
    calls = filter(None, (tree.enclosing(name, ast.Call) for name in evidence.program.references("id")))
    taken = [call for call in calls if _is_given_parameters(evidence, call)]
    if any(call not in earlier for call in taken):
        yield from (f"the ids of `{tree.brief(call)}`" for call in taken if call in earlier)


def _is_given_parameters(evidence: Evidence, call: ast.Call) -> bool:
    behind = (node for given in call.args for node in dataflow.upstream(evidence.program, given))
    return any(
        parameter_holders.giver(evidence, n) for n in behind if isinstance(n, (ast.Call, ast.Attribute))
    )
