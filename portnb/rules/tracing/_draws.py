"""NumPy's and Python's random draws, written with torch."""

from __future__ import annotations

import ast

from portnb.rules import Editor
from portnb.source import tree

_NORMAL, _UNIFORM = "{a} + {b} * {torch}randn({size})", "{a} + ({b} - {a}) * {torch}rand({size})"
# A draw's parameters with their defaults, before its `size`, and its formula.
_FORMULAS: dict[str, tuple[dict[str, str], str]] = {
    "standard_normal": ({}, "{torch}randn({size})"),
    "random": ({}, "{torch}rand({size})"),
    "random_sample": ({}, "{torch}rand({size})"),
    "normal": ({"loc": "0", "scale": "1"}, _NORMAL),
    "gauss": ({"mu": "0", "sigma": "1"}, _NORMAL),
    "normalvariate": ({"mu": "0", "sigma": "1"}, _NORMAL),
    "uniform": ({"low": "0", "high": "1"}, _UNIFORM),
    "randint": ({"low": "", "high": ""}, "{torch}randint({a}, {b}, {size})"),
    "integers": ({"low": "", "high": ""}, "{torch}randint({a}, {b}, {size})"),
    "permutation": ({"x": ""}, "{torch}randperm({a})"),
}
_CONVERTERS = {"from_numpy": "", "tensor": "", "as_tensor": "", "Tensor": "float32", "FloatTensor": "float32"}
_CONVERTERS |= {"LongTensor": "int64"}
_DTYPES = ("float16", "float32", "float64", "int32", "int64")


def rewrite(edit: Editor, call: ast.Call, module: str) -> bool:
    """Replace a draw, with the calls around it that made a tensor of it. False if there is no formula."""
    if not (formula := _formula(edit, call, module)):
        return False
    test = tree.enclosing(call, (ast.If, ast.IfExp, ast.While))
    if isinstance(test, (ast.If, ast.IfExp, ast.While)) and tree.contains(test.test, call):
        return False
    whole, dtype, moves = _converted(edit, call)
    is_array = module == "numpy.random" and not formula.endswith("(())")
    if dtype is None:
        return False
    is_real = "randint" not in formula and "randperm" not in formula
    dtype = dtype or ("float64" if is_array and is_real else "")
    moves += (
        [edit.name(f"torch.{dtype}", call)] if dtype not in ("", "float32" if is_real else "int64") else []
    )
    if " + " in formula and (moves or not isinstance(tree.parent(whole), (ast.Assign, ast.Return))):
        formula = f"({formula})"
    edit.replace(whole, formula + "".join(f".to({target})" for target in moves))
    if whole is call or tree.method_name(whole) == "astype":
        _drop_later_conversion(edit, whole)
    return True


def _formula(edit: Editor, call: ast.Call, module: str) -> str:
    name = edit.program.callee(call)
    torch = edit.name("torch.rand", call).removesuffix("rand")
    if name in ("rand", "randn"):
        return f"{torch}{name}({', '.join(map(tree.text, call.args)) or '()'})"
    if name not in _FORMULAS or tree.unpacks_arguments(call):
        return ""
    defaults, formula = _FORMULAS[name]
    if any(word.arg not in (*defaults, "size") for word in call.keywords):
        return ""
    given = [tree.argument(call, index, parameter) for index, parameter in enumerate(defaults)]
    values = [
        _operand(node) if node else default for node, default in zip(given, defaults.values(), strict=True)
    ]
    a, b = [*values, "", ""][:2]
    size = tree.argument(call, len(defaults), "size")
    shape = tree.text(size) if size else "()"
    if "randint" in formula:
        a, b = (a, f"{b} + 1" if module == "random" else b) if b else ("0", a)
        shape = f"({shape},)" if isinstance(tree.constant(size), int) else shape
    if (a, b) == ("0", "1") and formula in (_NORMAL, _UNIFORM):
        formula = formula.rpartition(" * ")[2]
    return formula.format(a=a, b=b, torch=torch, size=shape).removeprefix("0 + ")


def _operand(node: ast.expr) -> str:
    return tree.text(node) if isinstance(node, ast.Constant) else tree.operand(node)


def _converted(edit: Editor, node: ast.expr) -> tuple[ast.expr, str | None, list[str]]:
    """The outermost `.astype(...)` or `torch.from_numpy(...)` around a node, its dtype and its device."""
    dtype: str | None = ""
    cast = tree.parent(tree.parent(node) or node)
    if isinstance(cast, ast.Call) and tree.method_name(cast) == "astype" and tree.receiver(cast) is node:
        node, dtype = cast, _dtype(tree.argument(cast, 0, "dtype"))
    around = tree.parent(node)
    name = edit.program.called(around).removeprefix("torch.")
    if not isinstance(around, ast.Call) or name not in _CONVERTERS:
        return node, dtype, []
    wanted, device = (tree.argument(around, None, word) for word in ("dtype", "device"))
    moves = [tree.text(device)] if device else []
    if wanted and _dtype(wanted) is None:
        return around, "float32", [*moves, tree.text(wanted)]
    return around, _dtype(wanted) if wanted else _CONVERTERS[name] or dtype, moves


def _dtype(node: ast.expr | None) -> str | None:
    name = node.attr if isinstance(node, ast.Attribute) else tree.constant(node)
    return name if name in _DTYPES else None


def _drop_later_conversion(edit: Editor, value: ast.expr) -> None:
    """Where a draw is kept in a variable, `torch.from_numpy(variable)` is now given a tensor."""
    assignment = tree.parent(value)
    for call in (
        edit.program.calls("torch.from_numpy", "torch.tensor") if isinstance(assignment, ast.Assign) else ()
    ):
        if call.args and edit.program.values(call.args[0]) == [value]:
            targets = [tree.text(word.value) for word in call.keywords if word.arg in ("dtype", "device")]
            edit.replace(call, tree.text(call.args[0]) + "".join(f".to({target})" for target in targets))
