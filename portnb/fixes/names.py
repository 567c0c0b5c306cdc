"""How a fix spells a name: by the user's own imports and variables, or by adding what it needs."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable

from portnb.facts.evidence import Evidence
from portnb.facts.placement import XLA_DEVICE_CALLS
from portnb.model import Need
from portnb.source import pasting, scopes, tree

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


class Names:
    """The part of `Editor` that finds names, and collects the imports and recipes that they need."""

    def __init__(self, evidence: Evidence):
        self.evidence, self.program, self._namespace = evidence, evidence.program, evidence.namespace
        self.needs: list[Need] = []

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
        root = module.partition(".")[0]
        is_free = all(
            isinstance(binding, ast.alias) and scopes.imported(binding) in (module, short or root)
            for binding in self.program.every_binding(short or root, at)
        )
        if not is_free:
            is_hidden = not short and self.program.meaning(root, at) != root
            short = self.fresh(f"{module.rpartition('.')[2]}_module", at) if is_hidden else ""
        self.need(f"import {module} as {short}" if short else f"import {module}", at)
        return (short or module) + dotted[len(module) :]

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

    def fresh(self, name: str, at: ast.AST) -> str:
        """A variable name that the user's code does not use."""
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        return next(
            c for c in candidates if not (any(self.program.every_binding(c, at)) or self._is_unseen(c, at))
        )

    def _is_unseen(self, name: str, at: ast.AST) -> bool:
        """Whether a name that no cell binds may have come from a `*` import or a script."""
        is_live = name in (self._namespace or ()) and self.program.mentions(r"import \*|%run")
        return is_live or bool(self.program.starred(name, at))

    def device(self, at: ast.AST) -> str:
        """The user's own variable for the XLA device, if one is in sight. Otherwise `torch_xla.device()`."""
        home = tree.cell_of(at)
        owners = [*filter(None, [tree.function_of(at)]), *([home.tree] if home.path else [])]
        if not home.path and "device names" not in self.program.cache:
            cells = (cell for cell in reversed(self.program.cells) if "xla" in cell.text)
            self.program.cache["device names"] = self._device_names(cell.tree for cell in cells)
        for name in self._device_names(owners) + ([] if home.path else self.program.cache["device names"]):
            seen = [] if _would_capture(name, at) else self.program.bindings(name, at)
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
        """Paste `module.name` from portnb/recipes above a place, unless it is there. Returns its name.

        A definition whose name the user has given to something else gets another.
        """
        codes = pasting.recipe_code(dotted)
        taken = [name for name in pasting.defined_in("\n".join(codes)) if self._is_taken(name, at)]
        for code in (pasting.renamed(code, taken) for code in codes):
            statement = ast.parse(code).body[0]
            if isinstance(statement, ast.Import):
                alias = statement.names[0]
                known = "." not in alias.name and self._imported(at).get(alias.name) == alias.name
            else:
                bindings = self.program.bindings(statement.name, at)  # type: ignore[attr-defined]
                known = any(self._holds(b, at) and ast.dump(b) == ast.dump(statement) for b in bindings)
            if not known:
                self.need(code, at)
        return pasting.renamed(dotted.rpartition(".")[2], taken)

    def _is_taken(self, name: str, at: ast.AST) -> bool:
        """By anything but that recipe, word for word."""
        if bindings := list(self.program.every_binding(name, at)):
            return not all(tree.top_statement(b) is b and pasting.is_pasted(b) for b in bindings)
        return self._is_unseen(name, at)

    def need(self, code: str, at: ast.AST) -> None:
        """Add an import or a definition at top level, above a place."""
        cell = tree.cell_of(at)
        self.needs.append(Need(cell.key, cell.version, tree.span(tree.top_statement(at))[0], code))

    def _first_needs(self) -> tuple[Need, ...]:
        """Cells share their names, so only the first that needs a thing gets it. Helper files do not."""
        places = self.program.places
        first: dict[str, int] = {}
        for need in sorted(
            (need for need in self.needs if need.cell in places), key=lambda n: places[n.cell]
        ):
            first.setdefault(need.code, need.cell)
        return tuple(need for need in self.needs if need.cell not in places or first[need.code] == need.cell)


def _would_capture(name: str, at: ast.AST) -> bool:
    """A live closure cannot be given code that reads one more variable of the function around it."""
    scope = tree.scope_of(at)
    is_outer = scopes.owner_of(name, at) is not scope and bool(scopes.local_bindings(name, at))
    return is_outer and name not in tree.names_read(scope)


@tree.remembered
def _imported_names(scope: ast.AST) -> set[str]:
    return {name for name, bound in scopes.bound_in(scope).items() if isinstance(bound[0], ast.alias)}
