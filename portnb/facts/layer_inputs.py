"""Who would miss the change that a layer with `inplace=True` makes to its input?"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from portnb.facts import dataflow, sharing
from portnb.facts.answer import Answer, no, yes
from portnb.facts.evaluation import ADDERS
from portnb.facts.evidence import Evidence
from portnb.source import flow, scopes, tree
from portnb.source.program import Program

_MAY_PASS_ON = re.compile(
    r"torch\.nn\.(Identity|(Un)?[Ff]latten|\w*Dropout\w*)"
)  # their input, or a view of it


def can_stay_unchanged(evidence: Evidence, constructors: list[ast.Call]) -> Answer:
    """Whether the layers that these calls make are used for their results alone."""
    program, layers = evidence.program, list(constructors)
    calls = [call for call in program.nodes(ast.Call) if tree.arguments(call)]
    called = {
        call: tree.receiver(call) if tree.method_name(call) == "forward" else call.func for call in calls
    }
    for layer in layers:  # it grows by the models that hand their own input to one
        inputs = [tree.arguments(call)[0] for call in calls if layer in _first_layers(program, called[call])]
        for given in inputs:  # it grows by what each is another name, or a view, for
            if isinstance(given, ast.Attribute) or (
                isinstance(given, ast.Name) and _is_read_again(program, given)
            ):
                return no(
                    f"the layer's input `{tree.brief(given)}` is read again, and would no longer change"
                )
            inputs += [source for source in _sources(evidence, given) if source not in inputs]
            layers += [made for made in _models_given(program, given) if made not in layers]
    return yes()


def _first_layers(program: Program, node: ast.expr, depth: int = 8) -> Iterator[ast.expr]:
    """What may get the input of a layer, of a `Sequential`, or of a list of layers."""
    for made in flow.origins(program, node) if depth else ():
        yield made
        is_list = isinstance(made, (ast.List, ast.Starred, ast.BinOp)) or tree.method_name(made) == "to"
        parts = made.args if program.called(made) == "torch.nn.Sequential" else []  # type: ignore[attr-defined]
        for part in tree.operands(made) if is_list else parts:
            yield from _first_layers(program, part, depth - 1)
            if not _MAY_PASS_ON.fullmatch(program.called(program.value(part))):
                break


def _is_read_again(program: Program, given: ast.Name) -> bool:
    """From its statement on, as in `x + layers(x)`, or through what has kept it before."""
    start = tree.span(tree.statement_of(given))[0]
    uses = (use for b in program.bindings(given.id, given) for use in dataflow.uses(program, b))
    return any(
        (tree.span(use)[0] >= start or _is_kept(use)) and not dataflow.tells_form(program, tree.parent(use))  # type: ignore[arg-type]
        for use in uses
        if use is not given and tree.scope_of(use) is tree.scope_of(given)
    )


def _is_kept(use: ast.AST) -> bool:
    around = tree.parent(use)
    if isinstance(around, (ast.Subscript, ast.IfExp, ast.Tuple, ast.List, ast.Dict)):
        return _is_kept(around)
    return (isinstance(around, ast.Assign) and around.value is use) or tree.method_name(around) in ADDERS


def _sources(evidence: Evidence, given: ast.expr) -> list[ast.expr]:
    """The expressions whose memory this one may have."""
    if isinstance(given, ast.Name):
        bindings = evidence.program.bindings(given.id, given)
        passed = [a for b in bindings if isinstance(b, ast.arg) for a in flow.passed(evidence.program, b)]
        return [*passed, *filter(None, map(scopes.assigned, bindings))]
    if isinstance(given, ast.Subscript):
        return [given.value]
    is_view = tree.method_name(given) and sharing.may_share(evidence, given, tree.receiver(given)).is_yes
    return [tree.receiver(given)] if is_view and not tree.is_self(tree.receiver(given)) else []


def _models_given(program: Program, given: ast.expr) -> list[ast.Call]:
    """The constructors of the model whose `forward` takes this as its input."""
    function = tree.function_of(given)
    if not (isinstance(given, ast.Name) and function and function.name == "forward"):
        return []
    owner, is_input = tree.parent(function), {*function.args.args[1:2]} & {*program.bindings(given.id, given)}
    return flow.instantiations(program, owner) if is_input and isinstance(owner, ast.ClassDef) else []
