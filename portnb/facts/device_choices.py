"""Finds the places where a notebook chooses its device."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from portnb.facts import gpu, placement, removal
from portnb.facts.answer import yes
from portnb.facts.evidence import Evidence
from portnb.facts.placement import ACCELERATORS, device_text
from portnb.source import flow, scopes, tree
from portnb.source.program import Program

# These take a device's name, and have rules of their own.
_NOT_PLACEMENT = re.compile(r"torch\.(load|jit\.load|Generator|.*autocast|.*GradScaler|cuda\..*)")
_DEVICE_NAME = re.compile(r"(^|_)(device|dev)(_?(name|str|string))?$|[a-z]Device$", re.IGNORECASE)


@dataclass(frozen=True)
class Choice:
    node: ast.AST  # the code to replace: an expression, or a whole `if`
    value: ast.expr  # an expression in it that stands for the device
    statement: str = "{}"  # for an `if`: what takes its place, around the device
    optional: bool = False  # without a GPU it falls back to the CPU
    also: tuple[ast.stmt, ...] = ()  # the fallback, where that is a statement of its own
    settled = yes("one GPU is all that the choice depends on")  # or there would be no `also`


def choices(program: Program) -> Iterator[Choice]:
    taken: list[ast.AST] = []
    for find in (_if_statements, _conditional_expressions, _literals):
        for choice in find(program):
            if not any(tree.contains(outer, choice.node) for outer in taken) and not _is_left_alone(
                program, choice
            ):
                taken += [choice.node, *choice.also]
                yield choice


def _is_left_alone(program: Program, choice: Choice) -> bool:
    if not choice.optional and flow.is_guarded(program, choice.node, "RuntimeError", "AssertionError"):
        return True
    fallback_for_xla = (
        around for around in tree.ancestors(choice.node) if isinstance(around, (ast.Try, ast.If, ast.IfExp))
    )
    if any(_names_xla(program, around) and _only_chooses(around) for around in fallback_for_xla):
        return True
    word = tree.parent(choice.node)
    call = tree.parent(word) if isinstance(word, ast.keyword) else word
    if isinstance(word, ast.keyword) and word.arg in (
        "map_location",
        "device_type",
        "accelerator",
        "pin_memory_device",
    ):
        return True
    return bool(_NOT_PLACEMENT.fullmatch(program.called(call))) or isinstance(
        word, (ast.Compare, ast.FormattedValue)
    )


def _only_chooses(node: ast.AST) -> bool:
    return not any(isinstance(inner, (*tree.LOOPS, ast.With)) for inner in ast.walk(node))


def _names_xla(program: Program, node: ast.AST) -> bool:
    parts = list(ast.walk(node))
    return any(
        device_text(part) == "xla" or re.match(r"torch_xla\b.*device$", program.called(part))
        for part in parts
    )


def _kinds(program: Program, node: ast.expr | None) -> set[str]:
    """The devices that an expression names outright. "" stands for anything else."""
    if isinstance(node, ast.IfExp):
        return _branch_kinds(program, node.body) | _branch_kinds(program, node.orelse)
    if (
        isinstance(node, ast.Call)
        and program.called(node) == "torch.device"
        and (kind := tree.argument(node, 0, "type"))
    ):
        return {"cuda"} if type(tree.constant(kind)) is int else _kinds(program, kind)
    return {"cuda" if _is_current_accelerator(program, node) else device_text(node)}


def _is_current_accelerator(program: Program, node: ast.AST | None) -> bool:
    """It is CUDA or None, by how torch was built, and never XLA."""
    inner = node.value if isinstance(node, ast.Attribute) and node.attr == "type" else node
    return program.called(inner) == "torch.accelerator.current_accelerator"


def _branch_kinds(program: Program, node: ast.expr) -> set[str]:
    """In `DEVICE if torch.cuda.is_available() else "cpu"`, a variable or a GPU's number may stand for the GPU."""
    if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) and (
        kinds := placement.device_kinds(program, node)
    ):
        return {"cuda" if kind == "xla" else kind for kind in kinds}
    choice, kinds = tree.parent(node), _kinds(program, node)
    if (
        kinds == {""}
        and isinstance(choice, ast.IfExp)
        and "cpu" in map(device_text, (choice.body, choice.orelse))
    ):
        is_device = _outermost(program, choice) is not choice or (
            _is_named_device(choice) and not isinstance(node, (ast.Call, ast.Constant))
        )
        if is_device or type(tree.constant(program.value(node))) is int:
            return {"cuda"}
    return kinds


def _outermost(program: Program, node: ast.expr) -> ast.expr:
    around = tree.parent(node)
    around = tree.parent(around) if isinstance(around, ast.keyword) else around
    return around if isinstance(around, ast.Call) and program.called(around) == "torch.device" else node


def _conditional_expressions(program: Program) -> Iterator[Choice]:
    for node in program.nodes(ast.IfExp):
        kinds = _kinds(program, node)
        if kinds <= {*ACCELERATORS} and program.called(node.test) == "hasattr":  # which torch has which call
            yield Choice(whole := _outermost(program, node), whole)
        elif (
            kinds & {*ACCELERATORS}
            and kinds <= {*ACCELERATORS, "cpu"}
            and gpu.questions(program, node.test)
            and getattr(node.test, "attr", "") != "is_cuda"
        ):
            whole = _outermost(program, node)
            if whole is node and _is_only_text(program, node):
                continue
            named = [part for part in _alternatives(node) if _branch_kinds(program, part) & {*ACCELERATORS}]
            if any(_is_settled(program, value, node) for value in named):
                yield Choice(whole, whole, optional=True)
            else:
                yield from _one_by_one(program, named)


def _alternatives(node: ast.expr) -> list[ast.expr]:
    return [*_alternatives(node.body), *_alternatives(node.orelse)] if isinstance(node, ast.IfExp) else [node]


def _is_settled(program: Program, value: ast.AST, choice: ast.AST) -> bool:
    """Whether one GPU is all that it takes for a choice to give this value, whenever it runs."""
    tests = [(test, wanted) for test, wanted in gpu.conditions(value) if tree.contains(choice, test)]
    for test, wanted in tests:
        result = gpu.outcome(program, test, True)
        if result is None or bool(result) != wanted:
            return False
        if tree.enclosing(test, (*tree.FUNCTIONS, ast.Lambda)) and not gpu.is_direct(program, test):
            return False  # another call may find the flag off
    return bool(tests)


def _one_by_one(program: Program, values: list[ast.expr]) -> Iterator[Choice]:
    """The test stays, and XLA takes the GPU's place in its branch. `cuda-guard` opens that."""
    return (Choice(value, value, optional=True) for value in values if not gpu.never_runs(program, value))


def _is_only_text(program: Program, node: ast.expr) -> bool:
    """As in `print("cuda" if torch.cuda.is_available() else "cpu")`."""
    around = tree.parent(node)
    return (
        isinstance(around, ast.BinOp)
        or program.called(around) == "print"
        or tree.method_name(around) == "format"
    )


def _chain(node: ast.If) -> tuple[list[ast.expr], list[list[ast.stmt]]]:
    """The tests and the branches of `if ... elif ... else`."""
    rest = node.orelse
    if len(rest) == 1 and isinstance(rest[0], ast.If):
        tests, branches = _chain(rest[0])
        return [node.test, *tests], [node.body, *branches]
    return [node.test], [node.body, rest] if rest else [node.body]


def _if_statements(program: Program) -> Iterator[Choice]:
    for node in program.nodes(ast.If):
        tests, branches = _chain(node)
        chosen = {s: value for branch in branches for s in branch if (value := _chosen(program, s))}
        named = [s for s, value in chosen.items() if _kinds(program, value) & {*ACCELERATORS}]
        if not named or _names_xla(program, node) or not any(gpu.questions(program, t) for t in tests):
            continue
        if (first := next((s for s in named if _is_settled(program, s, node)), None)) is None:
            yield from _one_by_one(program, [chosen[statement] for statement in named])
            continue
        also = () if len(branches) > len(tests) else _fallback(program, node, first)
        others = [s for branch in branches for s in branch if s not in chosen or _head(s) != _head(first)]
        if all(removal.is_aside(Evidence(program), statement).is_yes for statement in others):
            yield Choice(node, chosen[first], f"{_head(first)} {{}}", optional=True, also=also)
            continue
        # The branches differ in more than the device, so XLA takes the place of the CPU in the one that runs.
        for statement in [*chosen, *also]:
            value = _chosen(program, statement)
            if value and _head(statement) == _head(first) and _kinds(program, value) == {"cpu"}:
                yield Choice(value, value, optional=True)


def _chosen(program: Program, statement: ast.stmt) -> ast.expr | None:
    """The device that a statement assigns or returns."""
    value = statement.value if isinstance(statement, (ast.Assign, ast.AnnAssign, ast.Return)) else None
    return None if "" in _kinds(program, value) else value


def _head(statement: ast.stmt) -> str:
    """`device =` or `return`."""
    return (
        "return"
        if isinstance(statement, ast.Return)
        else tree.text(statement).partition("=")[0].strip() + " ="
    )


def _fallback(program: Program, node: ast.If, chosen: ast.stmt) -> tuple[ast.stmt, ...]:
    """The `device = "cpu"` above an `if` without `else`, or the `return "cpu"` below it."""
    block = tree.block_of(node)
    index = block.index(node) + (1 if isinstance(chosen, ast.Return) else -1)
    other = block[index] if 0 <= index < len(block) else None
    return (other,) if other and _chosen(program, other) and _head(other) == _head(chosen) else ()


def _literals(program: Program) -> Iterator[Choice]:
    """`"cuda"` that is used as a device, or kept under a name that says it is one."""
    used: set[ast.AST] = set()
    for call in program.nodes(ast.Call):
        given = tree.argument(call, 0, "type") if program.called(call) == "torch.device" else None
        if given := given or placement.device_argument(program, call):
            used.update(placement.device_origins(program, given))
    for call in program.calls("torch.accelerator.current_accelerator"):
        around = tree.parent(call)
        asked = around if isinstance(around, ast.Attribute) and around.attr == "type" else call
        if asked in used or _is_named_device(asked):
            yield Choice(whole := _outermost(program, asked), whole)
    for node in program.nodes(ast.Constant, ast.JoinedStr, ast.BinOp, ast.Call):
        first = tree.argument(node, 0) if isinstance(node, ast.Call) else None
        indexed = program.called(node) == "torch.device" and type(tree.constant(first)) is int
        named = device_text(node) in ACCELERATORS and (node in used or _is_named_device(node))
        if (indexed or named) and not gpu.is_skipped_here(program, node):
            whole = _outermost(program, node)
            yield Choice(whole, whole)


def _is_named_device(node: ast.AST) -> bool:
    around = tree.parent(node)
    targets = around.targets if isinstance(around, ast.Assign) else [getattr(around, "target", None)]
    names = [tree.text(t).rpartition(".")[2] for t in targets if t is not None and scopes.assigned(t) is node]
    return any(_DEVICE_NAME.search(name) for name in names)
