"""Builds a `Fix`: edits in the user's own names and layout, with the imports and recipes that they need."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress

from portnb.facts import effects, removal
from portnb.facts.answer import Answer, every
from portnb.facts.evidence import Evidence
from portnb.fixes.names import Names
from portnb.model import Edit, Fix, Undo
from portnb.source import layout, tree

_CLOSING = re.compile(r"(?:\s|#[^\r\n]*+)*\)")
Live = Callable[[], Undo | None]


class Editor(Names):
    """Code given to it is written with four spaces a level and no indentation of its own."""

    def __init__(self, evidence: Evidence):
        super().__init__(evidence)
        self.edits: list[Edit] = []
        self._removed: list[ast.stmt] = []
        self._discarded: list[ast.AST] = []
        self._conditions: list[Answer] = []

    # Expressions

    def replace(self, node: ast.AST, code: str) -> None:
        """Put code in place of a node. Prefer the narrower edits, which combine with other rules' fixes."""
        if isinstance(node, ast.stmt):
            self.edits += layout.instead(node, code)
        else:
            self.splice(node, *tree.span(node), code)

    def splice(self, node: ast.AST, start: int, end: int, code: str) -> None:
        """Replace a span of the text of the cell that holds `node`."""
        self.edits.append(layout.edit(tree.cell_of(node), start, end, self._quoted(node, code)))

    def wrap(self, node: ast.AST, opening: str, closing: str) -> None:
        start, end = tree.span(node)
        if opening:
            self.splice(node, start, start, opening)
        self.splice(node, end, end, closing)

    def append(self, node: ast.expr, suffix: str) -> None:
        """Add `.cpu()` or the like to an expression, in brackets where it needs them."""
        bare = tree.is_atom(node)
        self.wrap(node, "" if bare else "(", suffix if bare else ")" + suffix)

    def replace_callee(self, call: ast.Call, name: str) -> None:
        """Call a function in place of another, or of a method, whose receiver becomes the first argument."""
        if self.program.called(call) or not tree.method_name(call):
            self.replace(call.func, name)
            return
        first, last = tree.span(tree.receiver(call))
        opened = tree.cell_of(call).text.index("(", tree.span(call.func)[1]) + 1
        self.splice(call, tree.span(call)[0], first, f"{name}(")
        self.splice(call, last, opened, ", " if call.args or call.keywords else "")

    def rename_method(self, call: ast.Call, name: str) -> None:
        end = tree.span(call.func)[1]
        self.splice(call, end - len(tree.method_name(call)), end, name)

    def set_keyword(self, call: ast.Call, name: str, code: str, index: int | None = None) -> None:
        """Give a call a keyword argument, or a new value for one that it has by name or at `index`."""
        if given := tree.argument(call, index, name):
            self.replace(given, code)
        else:
            self.add_argument(call, f"{name}={code}")

    def add_argument(self, call: ast.Call, code: str) -> None:
        spans = self._argument_spans(call)
        if len(spans) == 1 and spans[0][1] == tree.span(call)[1]:  # a generator in the call's own brackets
            self.wrap(call.args[0], "(", f", {code})")
        elif spans and (place := layout.line_below(tree.cell_of(call), *spans[-1])):
            self.splice(call, place[0], place[0], f"\n{place[1]}{code},")
        elif spans:
            self.splice(call, spans[-1][1], spans[-1][1], f", {code}")
        else:
            self.splice(call, tree.span(call)[1] - 1, tree.span(call)[1] - 1, code)

    def drop_arguments(self, call: ast.Call, *dropped: ast.expr | ast.keyword) -> None:
        """Remove arguments, each given as its value or as its `ast.keyword`, with their commas."""
        parts = self._arguments(call)
        spans = self._argument_spans(call)
        gone = [
            part in dropped or (isinstance(part, ast.keyword) and part.value in dropped) for part in parts
        ]
        self.discard(*(p.value if isinstance(p, ast.keyword) else p for p in compress(parts, gone)))
        if all(gone):
            shares_brackets = spans[0][1] == tree.span(call)[1]  # a lone generator
            self.splice(call, spans[0][0] + shares_brackets, tree.span(call)[1] - 1, "")
            return
        for index in (index for index, is_gone in enumerate(gone) if is_gone):
            if all(gone[:index]):
                self.splice(call, spans[index][0], spans[index + 1][0], "")
            else:
                self.splice(call, spans[index - 1][1], spans[index][1], "")

    @staticmethod
    def _arguments(call: ast.Call) -> list[ast.expr | ast.keyword]:
        parts: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
        return sorted(parts, key=tree.span)

    def _argument_spans(self, call: ast.Call) -> list[tuple[int, int]]:
        """The arguments' spans, each with any brackets of its own."""
        source, spans = tree.cell_of(call).text, []
        parts, closing = self._arguments(call), tree.span(call)[1] - 1
        for index, part in enumerate(parts):
            start, end = tree.span(part)
            limit = tree.span(parts[index + 1])[0] if index + 1 < len(parts) else closing
            while bracket := _CLOSING.match(source, end, max(limit, end)):
                start, end = source.rindex("(", 0, start), bracket.end()
            spans.append((start, end))
        return spans

    @staticmethod
    def _quoted(node: ast.AST, code: str) -> str:
        """Before Python 3.12 an f-string cannot hold its own kind of quote."""
        string = tree.enclosing(node, ast.JoinedStr)
        if string is None:
            return code
        return code.replace('"', "'") if tree.text(string).endswith('"') else code.replace("'", '"')

    # Statements

    def before(self, node: ast.AST, code: str) -> None:
        """Add lines above the statement that holds a node."""
        statement = tree.statement_of(node)
        while tree.text(statement).startswith("elif"):
            statement = tree.statement_of(tree.parent(statement) or statement)
        block = tree.block_of(statement)
        while isinstance(statement, (ast.Global, ast.Nonlocal)) and statement is not block[-1]:
            statement = block[block.index(statement) + 1]  # a name must not be used above its declaration
        self.edits += layout.before(statement, code)

    def after(self, node: ast.AST, code: str) -> None:
        """Add lines below the statement that holds a node."""
        self.edits += layout.after(tree.statement_of(node), code)

    def remove(self, statement: ast.stmt) -> None:
        self._removed.append(statement)
        self.discard(statement)

    def supersede(self, statement: ast.stmt, condition: Answer) -> None:
        """Take out a statement whose work other edits of this fix do, if `condition` holds."""
        self._removed.append(statement)
        self.require(condition)

    def discard(self, *code: ast.AST | None) -> None:
        """An edit leaves this code out. See `facts.removal` for when that is safe.

        Code that another edit of this fix writes again has only moved, and that edit has its own condition.
        """
        self._discarded += filter(None, code)

    def keep_effects(self, argument: ast.expr) -> None:
        """An edit leaves an argument out. If it does more than give a value, it gets a line above."""
        self.discard(argument)
        own, statement = effects.of(self.evidence, argument), tree.statement_of(argument)
        around = tree.enclosing(argument, (ast.stmt, ast.IfExp, ast.BoolOp, ast.Lambda, *tree.COMPREHENSIONS))
        if around is statement and not tree.blocks(statement) and not own.only().is_yes:
            start = tree.span(argument)[0]
            earlier = [n for n in ast.walk(statement) if isinstance(n, ast.Call) and tree.span(n)[1] <= start]
            self.require(every(effects.can_swap(effects.of(self.evidence, n), own) for n in earlier))
            self.before(statement, tree.operand(argument))

    def drop_imports(
        self, statement: ast.Import | ast.ImportFrom, gone: Sequence[ast.alias], *instead: str
    ) -> None:
        """Take some names out of an import, and put the lines of `instead` under what is left of it."""
        rest = copy.copy(statement)
        rest.names = [alias for alias in statement.names if alias not in gone]
        if lines := [ast.unparse(rest), *instead] if rest.names else [*instead]:
            self.replace(statement, "\n".join(lines))
        else:
            self.remove(statement)

    def nest(self, statements: Sequence[ast.stmt], opening: str, closing: str = "") -> None:
        """Indent neighbouring statements under `opening` (`with x:`, `try:`), with `closing` after them."""
        self.edits += layout.nested(statements, opening, closing)

    # The result

    def require(self, condition: Answer) -> None:
        """The fix is safe only if this holds. An edit that moves, copies, reorders or removes code says so here."""
        self._conditions.append(condition)

    def fix(
        self, summary: str, *, live: Live | None = None, redo: bool = False, retry: int | None = None
    ) -> Fix:
        """A fix that is safe if all that its edits require is observed or shown. See `Fix` for the arguments."""
        written = "".join("".join(edit.text.split()) for edit in self.edits)
        gone = [node for node in self._discarded if "".join(tree.text(node).split()) not in written]
        held = every([*self._conditions, *([removal.is_removable(self.evidence, gone)] if gone else [])])
        risk = (
            "" if held.is_yes else f"It may change results, because {held.reason or 'it rests on a guess'}."
        )
        return self._finish(Fix("unsafe" if risk else "safe", summary, (), (), risk, live, redo, retry))

    def offer(
        self,
        summary: str,
        risk: str,
        *,
        live: Live | None = None,
        redo: bool = False,
        retry: int | None = None,
    ) -> Fix:
        """A fix that changes results or guesses intent, as `risk` says."""
        return self._finish(Fix("unsafe", summary, (), (), risk, live, redo, retry))

    def _finish(self, fix: Fix) -> Fix:
        edits = tuple(dict.fromkeys([*self.edits, *layout.removal(self._removed)]))
        return replace(fix, edits=edits, needs=self._first_needs())
