"""Builds a `Fix`: edits in the user's own names and layout, with the imports and recipes that they need."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Callable, Iterable, Sequence

from portnb.model import Edit, Fix, Need, Undo
from portnb.rules.evidence import Evidence
from portnb.source import layout, scopes, tree
from portnb.source.pasting import recipe_code

XLA_DEVICE_CALLS = ("torch_xla.device", "torch_xla.core.xla_model.xla_device")
# Modules that `import torch` or `import torch_xla` does not bring, with the import that is usual for each.
_IMPORTS = {
    "torch_xla.core.xla_model": "xm",
    "torch_xla.runtime": "xr",
    "torch_xla.distributed.spmd": "xs",
    "torch_xla.distributed.parallel_loader": "pl",
    "torch_xla.distributed.xla_multiprocessing": "xmp",
    "torch_xla.debug.metrics": "met",
    "torch_xla.utils.checkpoint": "",
    "torch.nn.attention": "",
    "torch.utils.checkpoint": "",
    "numpy": "np",
}
_CLOSING = re.compile(r"(?:\s|#[^\r\n]*+)*\)")
Live = Callable[[], Undo | None]


class Editor:
    """Code given to it is written with four spaces a level and no indentation of its own."""

    def __init__(self, evidence: Evidence):
        self.program, self._namespace = evidence.program, evidence.namespace
        self.edits: list[Edit] = []
        self.needs: list[Need] = []
        self._removed: list[ast.stmt] = []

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

    def rename_method(self, call: ast.Call, name: str) -> None:
        end = tree.span(call.func)[1]
        self.splice(call, end - len(tree.method_name(call)), end, name)

    def set_keyword(self, call: ast.Call, name: str, code: str) -> None:
        """Give a call a keyword argument, or a new value for one that it has."""
        if word := tree.keyword(call, name):
            self.replace(word.value, code)
        else:
            self.add_argument(call, f"{name}={code}")

    def add_argument(self, call: ast.Call, code: str) -> None:
        spans = self._argument_spans(call)
        if (
            len(spans) == 1 and spans[0][1] == tree.span(call)[1]
        ):  # a generator that shares the call's brackets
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
        self.edits += layout.before(statement, code)

    def after(self, node: ast.AST, code: str) -> None:
        """Add lines below the statement that holds a node."""
        self.edits += layout.after(tree.statement_of(node), code)

    def remove(self, statement: ast.stmt) -> None:
        self._removed.append(statement)

    def nest(self, statements: Sequence[ast.stmt], opening: str, closing: str = "") -> None:
        """Indent neighbouring statements under `opening` (`with x:`, `try:`), with `closing` after them."""
        self.edits += layout.nested(statements, opening, closing)

    # Names

    def name(self, dotted: str, at: ast.AST) -> str:
        """How to write `torch_xla.sync` or the like at a place: by the user's import, or by a new one."""
        module = max((m for m in _IMPORTS if f"{dotted}.".startswith(f"{m}.")), key=len, default="")
        spellings = [
            name + dotted[len(meaning) :]
            for name, meaning in self._imported(at).items()
            if f"{dotted}.".startswith(f"{meaning}.") and len(meaning) >= len(module)
        ]
        if spellings:
            return min(spellings, key=len)
        module = module or dotted.partition(".")[0]
        short = _IMPORTS.get(module, "")
        taken = self._is_taken(short or module.partition(".")[0], at)
        taken = taken and not self._is_only_imported(short or module.partition(".")[0], module, at)
        if short and not taken:
            self.need(f"import {module} as {short}", at)
            return short + dotted[len(module) :]
        if taken and not short and self.program.meaning(root := module.partition(".")[0], at) != root:
            short = self.fresh(f"{module.rpartition('.')[2]}_module", at)
            self.need(f"import {module} as {short}", at)
            return short + dotted[len(module) :]
        self.need(f"import {module}", at)
        return dotted

    def _imported(self, at: ast.AST) -> dict[str, str]:
        """The names that imports have certainly bound by the time that `at` runs, with their meanings."""
        home = tree.cell_of(at)
        cells = [home] if home.path else [cell for cell in self.program.cells if "import" in cell.text]
        owners = [*(cell.tree for cell in cells), *filter(None, [tree.function_of(at)])]
        names = set().union(*map(_imported_names, owners))
        found = {}
        for name in sorted(names - {"*"}):
            latest = next(iter(self.program.bindings(name, at)), None)
            if isinstance(latest, ast.alias) and self._holds(latest, at):
                found[name] = scopes.imported(latest)
        return found

    def _holds(self, binding: ast.AST, at: ast.AST) -> bool:
        """Whether a binding is sure to have run before `at`, even if `at` is in a function called at once."""
        ran = self._namespace is not None and self.program.has_run(binding) and not tree.cell_of(binding).path
        name = (
            getattr(binding, "asname", None) or getattr(binding, "name", None) or getattr(binding, "id", "")
        )
        if ran and str(name).partition(".")[0] not in (self._namespace or ()):
            return False  # after `%reset`, or in a cell that failed above it
        return scopes.is_certain(binding, at) and self.program.order(binding) < self.program.order(at)

    def _is_taken(self, name: str, at: ast.AST) -> bool:
        pattern = re.compile(rf"\b{re.escape(name)}\b")
        cells = [tree.cell_of(at), *self.program.cells]
        bound = (name in scopes.bound_in(cell.tree) for cell in cells if pattern.search(cell.text))
        return scopes.local_bindings(name, at) is not None or any(bound)

    def _is_only_imported(self, name: str, module: str, at: ast.AST) -> bool:
        """Whether every binding of a name, in later cells too, is an import of this module."""
        cells = [cell for cell in (tree.cell_of(at), *self.program.cells) if name in cell.text]
        bound = [binding for cell in cells for binding in scopes.bound_in(cell.tree).get(name, ())]
        bound += scopes.local_bindings(name, at) or ()
        return all(isinstance(b, ast.alias) and scopes.imported(b) in (module, name) for b in bound)

    def fresh(self, name: str, at: ast.AST) -> str:
        """A variable name that the user's code does not use."""
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        return next(candidate for candidate in candidates if not self._is_taken(candidate, at))

    def device(self, at: ast.AST) -> str:
        """The user's own variable for the XLA device, if one is in sight. Otherwise `torch_xla.device()`."""
        home = tree.cell_of(at)
        owners = [*filter(None, [tree.function_of(at)]), *([home.tree] if home.path else [])]
        if not home.path and "device names" not in self.program.cache:
            cells = (cell for cell in reversed(self.program.cells) if "xla" in cell.text)
            self.program.cache["device names"] = self._device_names(cell.tree for cell in cells)
        for name in self._device_names(owners) + ([] if home.path else self.program.cache["device names"]):
            seen = self.program.bindings(name, at)
            if seen and all(self._holds(b, at) and self._is_xla(scopes.assigned(b)) for b in seen):
                return name
        return f"{self.name('torch_xla.device', at)}()"

    def _device_names(self, owners: Iterable[ast.AST]) -> list[str]:
        bindings = (item for owner in owners for item in scopes.bound_in(owner).items())
        return list({name: None for name, bound in bindings if self._is_xla(scopes.assigned(bound[-1]))})

    def _is_xla(self, node: ast.expr | None) -> bool:
        if isinstance(node, ast.Call) and self.program.called(node) == "torch.device" and node.args:
            node = node.args[0]
        literal = node.value if isinstance(node, ast.Constant) else None
        return self.program.called(node) in XLA_DEVICE_CALLS or literal in ("xla", "xla:0")

    def recipe(self, dotted: str, at: ast.AST) -> str:
        """Paste `module.name` from portnb/recipes above a place, unless it is there. Returns its name."""
        for code in recipe_code(dotted):
            statement = ast.parse(code).body[0]
            if isinstance(statement, ast.Import):
                alias = statement.names[0]
                known = (
                    "." not in alias.name and self._imported(at).get(alias.asname or alias.name) == alias.name
                )
            else:
                bindings = self.program.bindings(statement.name, at)  # type: ignore[attr-defined]
                known = any(self._holds(b, at) and ast.dump(b) == ast.dump(statement) for b in bindings)
            if not known:
                self.need(code, at)
        return dotted.rpartition(".")[2]

    def need(self, code: str, at: ast.AST) -> None:
        """Add an import or a definition at top level, above a place."""
        cell = tree.cell_of(at)
        self.needs.append(Need(cell.key, cell.version, tree.span(tree.top_statement(at))[0], code))

    # The result

    def safe(
        self, summary: str, *, live: Live | None = None, replay: bool = False, retry: int | None = None
    ) -> Fix:
        """A fix that keeps the code's meaning. See `Fix` for the arguments."""
        return Fix("safe", summary, self._all(), self._first_needs(), "", live, replay, retry)

    def unsafe(
        self,
        summary: str,
        risk: str,
        *,
        live: Live | None = None,
        replay: bool = False,
        retry: int | None = None,
    ) -> Fix:
        """A fix that changes results or guesses intent, as `risk` says."""
        return Fix("unsafe", summary, self._all(), self._first_needs(), risk, live, replay, retry)

    def _first_needs(self) -> tuple[Need, ...]:
        """Cells share their names, so only the first that needs a thing gets it. Helper files do not."""
        places = self.program.places
        first: dict[str, int] = {}
        for need in sorted(
            (need for need in self.needs if need.cell in places), key=lambda n: places[n.cell]
        ):
            first.setdefault(need.code, need.cell)
        return tuple(need for need in self.needs if need.cell not in places or first[need.code] == need.cell)

    def _all(self) -> tuple[Edit, ...]:
        return tuple(dict.fromkeys([*self.edits, *layout.removal(self._removed)]))


@tree.remembered
def _imported_names(scope: ast.AST) -> set[str]:
    return {name for name, bound in scopes.bound_in(scope).items() if isinstance(bound[0], ast.alias)}
