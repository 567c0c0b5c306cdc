"""Which way does a condition go on a machine with one GPU, and on one with none?"""

from __future__ import annotations

import ast
import contextlib
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

from portnb.facts import placement, training
from portnb.source import flow, tree
from portnb.source.program import Program

KINDS = ("cuda", "mlu", "npu")
_AVAILABILITY = re.compile(r"torch\b.*\.(cuda|mlu|npu|mps|accelerator)\.(is_available|is_built|device_count)")
_CONVERSIONS = ("bool", "int", "str", "torch.device")
_SETS_FLAG = re.compile(
    r"""is_available|is_built|device_count|is_cpu|get_device|= True|["'](cuda|mlu|npu|mps|cpu)"""
)
_CONDITIONS: tuple[type[ast.expr], ...] = (
    ast.BoolOp,
    ast.UnaryOp,
    ast.Compare,
    ast.Call,
    ast.Name,
    ast.Attribute,
    ast.Subscript,
)
_DEEPEST = 12
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.Is: operator.eq,
    ast.NotEq: operator.ne,
    ast.IsNot: operator.ne,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.In: lambda part, whole: part in whole,
    ast.NotIn: lambda part, whole: part not in whole,
}


class _Device(str):
    """A `torch.device`, which is not equal to its own name."""


def outcome(program: Program, node: ast.expr, gpu: bool, depth: int = 0) -> Any:
    """The value of a condition, a count or a device, or None where it depends on something else."""
    key = "outcome", node, gpu
    if key not in program.cache:
        program.cache[key] = None  # ends a cycle
        program.cache[key] = _outcome(program, node, gpu, depth + 1) if depth < _DEEPEST else None
    return program.cache[key]


def _outcome(program: Program, node: ast.expr, gpu: bool, depth: int) -> Any:
    def of(part: ast.expr) -> Any:
        return outcome(program, part, gpu, depth)

    called = program.called(node)
    if kind := "xla" if called in placement.XLA_DEVICE_CALLS else placement.device_text(node):
        if gpu:  # any accelerator stands for the one GPU
            kind = "cpu" if kind == "cpu" else "cuda"
        return (_Device if called else str)(kind if gpu else tree.constant(node, f"{kind}:0"))
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, int) else None
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return None if (inner := of(node.operand)) is None else not inner
    if isinstance(node, ast.BoolOp):
        parts, deciding = [of(part) for part in node.values], isinstance(node.op, ast.Or)
        if any(part is not None and bool(part) == deciding for part in parts):
            return deciding
        return None if None in parts else not deciding
    if isinstance(node, ast.IfExp):
        if (test := of(node.test)) is None:
            return of(node.body) if of(node.body) == of(node.orelse) else None
        return of(node.body if test else node.orelse)
    if compared := _compared(node):
        if compared[0] in (ast.In, ast.NotIn) and (names := _device_names(compared[2])):
            return (
                None if type(left := of(compared[1])) is not str else _COMPARISONS[compared[0]](left, names)
            )
        return _comparison(program, node, compared[0], of(compared[1]), of(compared[2]), gpu)
    if is_question(program, node):
        return int(gpu) if called.endswith("count") else gpu
    if converted := _converted(program, node):
        called, inner = called or "str", of(converted)
        kinds = (
            {"bool": bool, "int": int} if isinstance(inner, int) else {"str": str, "torch.device": _Device}
        )
        return kinds[called](inner) if inner is not None and called in kinds else None
    if isinstance(node, ast.Attribute) and node.attr == "type" and isinstance(of(node.value), _Device):
        return str(of(node.value)).partition(":")[0]
    values = [value for value in _values(program, node) if not _is_skipped(program, value, gpu, depth)]
    if values and any(of(test) is not None for test, _ in conditions(values[0])):
        values = values[:1]  # the latest assignment is known to run
    results = {of(value) for value in values} if values else {program.constant_now(node)}
    return results.pop() if len(results) == 1 else None


def _converted(program: Program, node: ast.expr) -> ast.expr | None:
    """`x` in `str(x)`, `f"{x}"` and their kind."""
    if (
        isinstance(node, ast.JoinedStr)
        and len(node.values) == 1
        and isinstance(node.values[0], ast.FormattedValue)
    ):
        return node.values[0].value
    return (
        tree.argument(node, 0)
        if isinstance(node, ast.Call) and program.called(node) in _CONVERSIONS
        else None
    )


def _device_names(node: ast.expr) -> list[str]:
    """The items of `("cuda", "mps")`."""
    items = getattr(node, "elts", [])
    return [item.value for item in items] if all(isinstance(i, ast.Constant) for i in items) else []


def _compared(node: ast.expr) -> tuple[type, ast.expr, ast.expr] | None:
    if isinstance(node, ast.Call) and tree.method_name(node) == "startswith" and node.args:
        return ast.In, node.args[0], tree.receiver(node)
    is_simple = isinstance(node, ast.Compare) and len(node.ops) == 1
    return (type(node.ops[0]), node.left, node.comparators[0]) if is_simple else None  # type: ignore[attr-defined]


def _comparison(program: Program, node: ast.expr, how: type, left: Any, right: Any, gpu: bool) -> Any:
    negated = how in (ast.NotEq, ast.IsNot, ast.NotIn)
    if left is None or right is None:
        return gpu != negated if named_gpu(program, node) else None
    if (
        isinstance(left, str) != isinstance(right, str)
        or how in (ast.In, ast.NotIn)
        and type(right) is not str
    ):
        return None
    return (
        negated if isinstance(left, _Device) != isinstance(right, _Device) else _COMPARISONS[how](left, right)
    )


def _values(program: Program, node: ast.expr) -> list[ast.expr]:
    """What a flag was given. Unlike `flow.origins` this keeps `a and b` whole, where it can."""
    if isinstance(node, ast.Name):
        parameters = [b for b in program.bindings(node.id, node) if isinstance(b, ast.arg)]
        functions = (tree.enclosing(parameter, ast.FunctionDef) for parameter in parameters)
        if any(function and not flow.callers(program, function) for function in functions):
            return []  # a later cell may pass anything
        return program.values(node) + [v for p in parameters for v in flow.passed(program, p)]
    if not program.qualified(node) and (values := program.values(node)):
        return values
    origins = [origin for origin in flow.origins(program, node) if origin is not node]
    wholes = (tree.parent(o) if isinstance(tree.parent(o), (ast.BoolOp, ast.IfExp)) else o for o in origins)
    return [whole for whole in wholes if isinstance(whole, ast.expr)]


def is_question(program: Program, node: ast.expr) -> bool:
    """`torch.cuda.is_available()` and its kind, or a test of whether something is on a GPU."""
    called = program.called(node)
    if isinstance(node, ast.Call) and called == "hasattr":
        return tree.constant(tree.argument(node, 1)) in ("mlu", "npu", "mps")
    return bool(_AVAILABILITY.fullmatch(called) or named_gpu(program, node))


def named_gpu(program: Program, node: ast.expr) -> ast.expr | None:
    """The part that names the GPU in `x.is_cuda`, `device.type == "cuda"` or `"cuda" in str(device)`."""
    if isinstance(node, ast.Attribute):
        return node if node.attr in [f"is_{kind}" for kind in KINDS] else None
    sides = (_compared(node) or ())[1:]
    for side, other in zip(sides, sides[::-1], strict=True):
        built = isinstance(side, ast.Call) and program.called(side) == "torch.device"
        if placement.device_text(tree.argument(side, 0) if built else side) in KINDS:  # type: ignore[arg-type]
            return None if placement.device_kinds(program, other) & {*KINDS} else side
    return None


def sources(program: Program, test: ast.expr) -> list[ast.expr]:
    """A condition, its parts, and what its flags and devices were given."""
    found = [test]
    for node in found:  # it grows
        if is_question(program, node):
            continue
        if isinstance(node, (ast.BoolOp, ast.UnaryOp, ast.IfExp, ast.Compare)) or _compared(node):
            more = tree.operands(node)
        elif converted := _converted(program, node):
            more = [converted]
        elif isinstance(node, ast.Attribute) and node.attr == "type":
            more = [node.value]
        else:
            more = _values(program, node)
            more += [t for value in more if isinstance(value, ast.Constant) for t, _ in conditions(value)]
        found += [part for part in dict.fromkeys(more) if part not in found and len(found) < 100]
    return found


def questions(program: Program, test: ast.expr) -> list[ast.expr]:
    """The questions about a GPU that a condition depends on, in itself or through flags."""
    return [node for node in sources(program, test) if is_question(program, node)]


def is_direct(program: Program, test: ast.expr) -> bool:
    """Whether a condition only asks if a GPU is there, and reads no flag or device."""
    is_variable = (ast.Name, ast.Attribute, ast.Subscript)
    return outcome(program, test, True) is not None and all(
        tree.contains(test, node) and not isinstance(node, is_variable) and not named_gpu(program, node)
        for node in sources(program, test)
    )


def conditions_before_port(program: Program) -> dict[ast.expr, bool]:
    """Each expression that has a `before_port`, if a fix may have changed any."""
    cells = {tree.cell_of(statement) for statement in program.statements}
    if not any(cell.previous and _SETS_FLAG.search(cell.original.text) for cell in cells):
        return {}
    # Following every name would double the cost of a check, so only those are that may hold a flag.
    setters = (
        s for s in program.original.nodes(ast.Assign, ast.AnnAssign) if _SETS_FLAG.search(tree.text(s))
    )
    words = {word for statement in setters for word in re.findall(r"\w+", tree.text(statement))}
    words |= {node.arg for node in program.nodes(ast.arg)} | {f.name for f in program.nodes(ast.FunctionDef)}
    words |= {"", "bool", "int", "startswith", "is_cpu"}
    found: dict[ast.expr, bool] = {}
    nodes = [node for kind in _CONDITIONS for node in program.nodes(kind) if not tree.call_of(node)]
    for node in sorted(nodes, key=program.order):
        key = tree.constant(node.slice) if isinstance(node, ast.Subscript) else tree.last_name(node)
        word = getattr(node, "id", None) or getattr(node, "attr", key)
        if str(word) in words and (before := before_port(program, node)) is not None:
            found[node] = before
            words.update(re.findall(r"\w+", tree.text(tree.statement_of(node)).partition(":\n")[0]))
    return found


def before_port(program: Program, node: ast.expr) -> bool | None:
    """The value that a condition had here before any fix, if it depends on a GPU or on a device's name."""
    if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
        return None
    original, twin = program.original, _original_of(node)
    if twin is None:
        return None
    if not isinstance(value := outcome(original, twin, False), int):
        is_on_cpu = _asks_for_cpu(original, twin)
        return is_on_cpu if is_on_cpu is not None and _stays_on_cpu(original) else None
    about = (is_question(original, n) or placement.device_text(n) for n in sources(original, twin))
    return bool(value) if any(about) else None


def _original_of(node: ast.AST) -> ast.expr | None:
    """The same expression in its cell as the user wrote that."""
    same = _by_text(tree.cell_of(node).original.tree).get(tree.text(node), ())
    alike = (other for other in same if type(other) is type(node))
    return min(alike, key=lambda other: abs(other.lineno - tree.line_of(node)), default=None)


def _asks_for_cpu(program: Program, node: ast.expr) -> bool | None:
    """What `x.is_cpu`, `x.device.type != "cpu"` and their kind give for a tensor on the CPU."""
    if isinstance(node, ast.Attribute):
        return node.attr == "is_cpu" or None
    how, *sides = _compared(node) or (ast.Eq,)
    if sides and tree.constant(sides[1], "") in (None, -1, 0):
        asked = program.value(sides[0])
        is_index = (
            isinstance(asked, ast.Attribute)
            and asked.attr == "index"
            and (tree.text(asked.value).endswith("device") or placement.device_kinds(program, asked.value))
        )
        if is_index or tree.method_name(asked) == "get_device":
            with contextlib.suppress(TypeError):
                return _COMPARISONS[how](None if is_index else -1, tree.constant(sides[1]))
    for side, other in zip(sides, sides[::-1], strict=True):
        named = outcome(program, side, False)
        is_device = isinstance(named, _Device)
        if named == "cpu" and re.search(
            r"\.device$" if is_device else r"\.device(\.type|\))$", tree.text(other)
        ):
            return how not in (ast.NotEq, ast.IsNot, ast.NotIn)
    return None


def _stays_on_cpu(program: Program) -> bool:
    """Whether a program, on a machine with no GPU, asks for no other device."""
    named = (n for n in program.nodes(ast.Constant) if placement.device_text(n) in KINDS)
    asks = [*(n for n in named if not isinstance(tree.parent(n), ast.Compare)), *program.methods(*KINDS)]
    uses_xla = bool(program.mentioning(r"xla(?![a-z])"))
    return not uses_xla and not any(is_reached(program, node) for node in asks)


def _by_text(module: ast.Module) -> dict[str, list[ast.expr]]:
    if "by text" not in module.__dict__:
        index = module.__dict__["by text"] = {}
        for node in (n for top in module.body for n in tree.all_nodes(top) if isinstance(n, ast.expr)):
            if isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
                index.setdefault(tree.text(node), []).append(node)
    return module.__dict__["by text"]


def conditions(node: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """The tests that stand between a function's start and a node, each with the result that leads to it."""
    for around in tree.ancestors(node):
        if isinstance(node, ast.stmt):
            for earlier in tree.block_of(node):
                if earlier is node:
                    break
                if isinstance(earlier, ast.If) and isinstance(earlier.body[-1], (ast.Return, ast.Continue)):
                    yield earlier.test, False
        if isinstance(around, (ast.If, ast.IfExp)) and node is not around.test:
            yield around.test, node in (around.body if isinstance(around, ast.If) else [around.body])
        elif isinstance(around, ast.BoolOp):
            for part in around.values[: around.values.index(node)]:  # type: ignore[arg-type]
                yield part, isinstance(around.op, ast.And)
        node = around


def _is_skipped(program: Program, node: ast.AST, gpu: bool, depth: int = 0) -> bool:
    results = ((outcome(program, test, gpu, depth), wanted) for test, wanted in conditions(node))
    return any(result is not None and bool(result) != wanted for result, wanted in results)


def never_runs(program: Program, node: ast.AST) -> bool:
    """Whether a node would be skipped even with a GPU, as under `use_cuda = False`."""
    return _is_skipped(program, node, gpu=True)


def is_skipped_here(program: Program, node: ast.AST) -> bool:
    """Whether a node is skipped where there is no GPU."""
    return _is_skipped(program, node, gpu=False)


def is_caught(program: Program, node: ast.AST) -> bool:
    """Whether a `try` is there to find out if a node works. One around a loop or a training step is not."""
    if not flow.is_guarded(program, node, "RuntimeError", "AssertionError", "AttributeError"):
        return False
    if written := _original_of(node):  # a fix may have taken away the question that stood before it
        program, node = program.original, written
    body = getattr(tree.enclosing(node, ast.Try), "body", [])
    does_work = any(isinstance(s, tree.LOOPS) for s in body) or training.runs_backward(program, body)
    return not (does_work or any(questions(program, test) for test, _ in conditions(node)))


def is_reached(program: Program, node: ast.AST) -> bool:
    """Whether a node may run without a GPU, outside the user's own `try`."""
    return not is_skipped_here(program, node) and not is_caught(program, node)


def needs_gpu(program: Program, test: ast.expr, wanted: bool) -> bool:
    """Whether only the lack of a GPU keeps a test from giving this result, for some caller at least."""

    def blocks(part: ast.expr) -> bool:
        without, with_one = outcome(program, part, False), outcome(program, part, True)
        return (
            without is not None and bool(without) != wanted and (with_one is None or bool(with_one) == wanted)
        )

    while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test, wanted = test.operand, not wanted
    is_unknown = outcome(program, test, False) is None
    if is_unknown and isinstance(test, ast.Compare):  # `torch.cuda.device_count() > index`
        return any(program.called(part).endswith(".device_count") for part in questions(program, test))
    given = _values(program, test) if is_unknown else []
    return any(blocks(part) and questions(program, part) for part in (test, *given))
