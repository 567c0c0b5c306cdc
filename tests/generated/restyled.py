"""Writes a notebook in other syntax with the same meaning, and with other borders between its cells."""

import ast
import random
from dataclasses import replace

from .generator import Cell, Notebook

_STATEMENTS = {
    "if": "if True:\n    BODY",
    "with": "with memoryview(b''):\n    BODY",
    "finally": "try:\n    BODY\nfinally:\n    pass",
}
_ASSIGNMENTS = {
    "annotated": "TARGET: object = VALUE",
    "unpacked": "TARGET, _ = VALUE, None",
    "chained": "TARGET = _ = VALUE\ndel _",
    "by a temporary": "_value = VALUE\nTARGET = _value\ndel _value",
    "walrus": "_ = (TARGET := VALUE) is None",
    "conditional": "TARGET = VALUE if __name__ else False",
}
_STYLES = (*_STATEMENTS, *_ASSIGNMENTS, "keyword", "split", "join")


def restyled(notebook: Notebook, seed: int) -> Notebook:
    rng = random.Random(seed)
    styles, cells = rng.sample(_STYLES, 2), list[Cell]()
    for cell in notebook.cells:
        twins = [ast.parse(text).body for text in (cell.source, cell.oracle)]
        can_split = "split" in styles and len(twins[0]) == len(twins[1])
        for parts in [([a], [b]) for a, b in zip(*twins, strict=True)] if can_split else [twins]:
            state = rng.random()
            source, oracle = (_Restyler(styles, random.Random(state)).code(part) for part in parts)
            if "join" in styles and cells and cells[-1].ported == cell.ported:
                last = cells.pop()
                source, oracle = f"{last.source}\n{source}", f"{last.oracle}\n{oracle}"
            cells.append(Cell(source, oracle, cell.ported))
    return replace(notebook, cells=tuple(cells))


class _Restyler(ast.NodeTransformer):
    def __init__(self, styles: list[str], rng: random.Random):
        self.styles, self.rng = styles, rng

    def code(self, statements: list[ast.stmt]) -> str:
        module = ast.Module(statements, [])
        self.declared = {
            name for n in ast.walk(module) if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names
        }
        return ast.unparse(ast.fix_missing_locations(self.visit(module)))

    def visit_ClassDef(self, node):
        node.body = [self.visit(line) if isinstance(line, ast.FunctionDef) else line for line in node.body]
        return node

    def visit_Call(self, node):
        is_move = getattr(node.func, "attr", "") == "to" and len(node.args) == 1
        if "keyword" in self.styles and is_move and "dev" in ast.unparse(node.args[0]).lower():
            node.keywords.insert(0, ast.keyword("device", node.args.pop()))
        return self.generic_visit(node)

    def visit(self, node):
        node, style = super().visit(node), self.rng.choice([*self.styles, ""])
        if style in _STATEMENTS and isinstance(node, ast.Assign | ast.AugAssign | ast.Expr | ast.For):
            (around,) = ast.parse(_STATEMENTS[style]).body
            around.body = [node]
            return around
        if style in _ASSIGNMENTS and isinstance(node, ast.Assign) and len(node.targets) == 1:
            (target,), form = node.targets, _ASSIGNMENTS[style]
            is_local = isinstance(target, ast.Name) and (style == "walrus" or target.id not in self.declared)
            if is_local or style not in ("annotated", "walrus"):
                form = form.replace("TARGET", ast.unparse(target))
                return ast.parse(form.replace("VALUE", f"({ast.unparse(node.value)})")).body
        return node


def ported_late(notebook: Notebook, seed: int) -> Notebook:
    """All above some statement of the last ported cell runs plainly, as where only the training cell has the magic."""
    rng, cells = random.Random(seed), [*notebook.cells]
    last = max(index for index, cell in enumerate(cells) if cell.ported)
    twins = [ast.parse(text).body for text in (cells[last].source, cells[last].oracle)]
    loops = [index for index, line in enumerate(twins[0]) if isinstance(line, ast.For | ast.While)]
    latest = [*loops, len(twins[0]) - 1][0] if len(twins[0]) == len(twins[1]) else 0
    if cut := max(rng.randint(0, latest), rng.randint(0, latest)):
        head, tail = (
            [ast.unparse(ast.Module(twin[part], [])) for twin in twins]
            for part in (slice(cut), slice(cut, None))
        )
        cells[last : last + 1] = Cell(*head, True), Cell(*tail, True)
        last += 1
    return replace(notebook, cells=(*(replace(cell, ported=False) for cell in cells[:last]), *cells[last:]))


def run_again(notebook: Notebook, seed: int) -> Notebook:
    """Some cells run a second time, from their first text: a ported one and those next to it."""
    rng, cells = random.Random(seed), notebook.cells
    chosen = rng.choice([index for index, cell in enumerate(cells) if cell.ported])
    start, end = rng.choice([chosen, rng.randint(0, chosen)]), rng.choice([chosen + 1, len(cells)])
    return replace(notebook, cells=(*cells[:end], *cells[start:]))
