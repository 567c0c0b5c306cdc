"""Span edits that add, remove and wrap whole statements, in the user's own indentation."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Mapping, Sequence

from portnb.model import Edit
from portnb.source import tree
from portnb.source.cell import Cell


def edit(cell: Cell, start: int, end: int, code: str) -> Edit:
    return Edit(cell.key, cell.version, start, end, code.replace("\r\n", "\n").replace("\n", cell.newline))


def unit(cell: Cell) -> str:
    """One level of the cell's indentation."""
    for statement in cell.tree.body:
        for block in filter(None, tree.blocks(statement)):
            if (lead := _lead(block[0])).isspace():
                return lead
    return "    "


def _lead(node: ast.stmt) -> str:
    """The text between the start of its line and a statement."""
    cell, start = tree.cell_of(node), tree.span(node)[0]
    return cell.text[cell.position(cell.line_at(start)) : start]


def indentation(statement: ast.stmt) -> str:
    """The indentation that a statement has, or would have on a line of its own."""
    first, around = tree.block_of(statement)[0], tree.parent(statement)
    if not _lead(first).strip():
        return _lead(first)
    assert around is not None
    return indentation(tree.statement_of(around)) + unit(tree.cell_of(statement))


def laid_out(code: str, indent: str, cell: Cell) -> str:
    """Code written with four spaces a level, in the cell's style. Its first line gets no indentation."""
    step = unit(cell)
    lines = [re.sub(r"^(    )+", lambda m: step * (len(m[0]) // 4), line) for line in code.split("\n")]
    return textwrap.indent("\n".join(lines), indent).removeprefix(indent)


def own_line(statement: ast.stmt) -> list[Edit]:
    """Edits that break `if x: a; b` into lines, where this statement shares one."""
    block, cell = tree.block_of(statement), tree.cell_of(statement)
    index, is_inline = block.index(statement), bool(_lead(block[0]).strip())
    edits = []
    for item in block if is_inline else block[index : index + 2]:
        if _lead(item).strip():
            start = tree.span(item)[0]
            gap = len(_lead(item)) - len(_lead(item).rstrip(" \t;"))
            edits.append(edit(cell, start - gap, start, "\n" + indentation(statement)))
    return edits


def line_end(statement: ast.stmt) -> int:
    """The end of a statement, with its comment."""
    cell, end = tree.cell_of(statement), tree.span(statement)[1]
    rest = re.compile(r"[ \t]*;?[ \t]*(#[^\r\n]*)?(?=[\r\n]|\Z)").match(cell.text, end)
    return rest.end() if rest else end


def line_below(cell: Cell, start: int, end: int) -> tuple[int, str] | None:
    """For an argument on a line of its own, with a comma: the end of that line, and its indentation."""
    lead = cell.text[cell.position(cell.line_at(start)) : start]
    rest = re.compile(r"[ \t]*,[ \t]*(#[^\r\n]*)?(?=[\r\n])").match(cell.text, end)
    return (rest.end(), lead) if rest and not lead.strip() else None


def before(statement: ast.stmt, code: str) -> list[Edit]:
    cell, indent, start = tree.cell_of(statement), indentation(statement), tree.span(statement)[0]
    return [*own_line(statement), edit(cell, start, start, f"{laid_out(code, indent, cell)}\n{indent}")]


def after(statement: ast.stmt, code: str) -> list[Edit]:
    cell, indent, end = tree.cell_of(statement), indentation(statement), line_end(statement)
    return [*own_line(statement), edit(cell, end, end, f"\n{indent}{laid_out(code, indent, cell)}")]


def instead(statement: ast.stmt, code: str) -> list[Edit]:
    cell, (start, end) = tree.cell_of(statement), tree.span(statement)
    breaks = own_line(statement) if "\n" in code or "#" in code else []
    return [*breaks, edit(cell, start, end, laid_out(code, indentation(statement), cell))]


def removal(statements: Sequence[ast.stmt]) -> list[Edit]:
    """Edits that remove statements. A block that would be empty keeps a `pass`."""
    edits = []
    for statement in statements:
        cell, block, (start, end) = tree.cell_of(statement), tree.block_of(statement), tree.span(statement)
        emptied = statement is block[0] and all(item in statements for item in block)
        if own_line(statement) or (emptied and not isinstance(tree.parent(statement), ast.Module)):
            edits.append(edit(cell, start, end, "pass"))
        else:
            edits.append(
                edit(cell, cell.position(cell.line_at(start)), cell.position(cell.line_at(end) + 1), "")
            )
    return edits


def nested(statements: Sequence[ast.stmt], opening: str, closing: str = "") -> list[Edit]:
    """Edits that put neighbouring statements under `opening`, such as `with x:`, and `closing` after them."""
    first, last = statements[0], statements[-1]
    cell, indent, step = tree.cell_of(first), indentation(first), unit(tree.cell_of(first))
    start, end = tree.span(first)[0], line_end(last)
    shared = [e for item in statements for e in own_line(item)]
    edits = [
        edit(cell, e.start, e.end, e.text + step) if start < e.start < tree.span(last)[0] else e
        for e in shared
    ]
    edits.append(edit(cell, start, start, f"{laid_out(opening, indent, cell)}\n{indent}{step}"))
    strings = [
        tree.span(n) for s in statements for n in ast.walk(s) if isinstance(n, (ast.Constant, ast.JoinedStr))
    ]
    strings += [tree.span(n) for s in statements for n in ast.walk(s) if _is_ipython(n)]
    for line in range(cell.line_at(start) + 1, cell.line_at(end) + 1):
        at = cell.position(line)
        if cell.lines[line - 1 - cell.offset].strip() and not any(a < at < b for a, b in strings):
            edits.append(edit(cell, at, at, step))
    if closing:
        edits.append(edit(cell, end, end, f"\n{indent}{laid_out(closing, indent, cell)}"))
    return edits


def _is_ipython(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and node.lineno in tree.cell_of(node).escaped


def dedented(statement: ast.stmt) -> str:
    """A statement's text as code for `before`, `after` or `instead`, so that it can be moved."""
    indent, step = indentation(statement), unit(tree.cell_of(statement))
    first, *rest = tree.text(statement).replace("\r\n", "\n").split("\n")
    if any(
        isinstance(n, (ast.Constant, ast.JoinedStr)) and n.lineno != n.end_lineno for n in ast.walk(statement)
    ):
        return ast.unparse(statement)  # indenting the lines of a string would change it
    rest = [line.removeprefix(indent) for line in rest]
    levels = re.compile(f"^({re.escape(step)})+")
    return "\n".join(
        [first, *(levels.sub(lambda m: "    " * (len(m[0]) // len(step)), line) for line in rest)]
    )


def with_variables(statement: ast.stmt, names: Mapping[ast.expr, str]) -> str:
    """A statement as code for `Editor`, with variables in place of some of its expressions."""
    code = dedented(statement)
    lines = code.encode().splitlines(keepends=True)
    twins = zip(ast.walk(statement), ast.walk(ast.parse(code).body[0]), strict=True)
    spans = []
    for node, twin in twins:
        if isinstance(node, ast.expr) and isinstance(twin, ast.expr) and node in names:
            start = sum(map(len, lines[: twin.lineno - 1])) + twin.col_offset
            end = sum(map(len, lines[: (twin.end_lineno or 1) - 1])) + (twin.end_col_offset or 0)
            spans.append((start, end, names[node]))
    text = code.encode()
    for start, end, name in sorted(spans, reverse=True):
        if re.search(rb"(^|[^\w)\]])\($", text[:start]) and text[end:].startswith(b")"):
            start, end = start - 1, end + 1  # brackets that a name does not need
        text = text[:start] + name.encode() + text[end:]
    return text.decode()


def with_names(node: ast.AST, names: Mapping[ast.expr, str]) -> str:
    """A node's text, with other code in place of some of its expressions."""
    start, code = tree.span(node)[0], tree.text(node)
    for part in sorted(names, key=tree.span, reverse=True):
        first, last = tree.span(part)
        code = code[: first - start] + names[part] + code[last - start :]
    return code
