"""What a rule is given: the source in reach, the live values, and the error if there is one."""

from __future__ import annotations

import ast
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from portnb.facts.observations import Observations
from portnb.live import frames, objects
from portnb.live.moves import Variable, target_of
from portnb.live.peek import MISSING, builtin, peek
from portnb.model import Comparison, Finding, Fix, Options
from portnb.source import flow, scopes, tree
from portnb.source.cell import Cell
from portnb.source.program import Program

__all__ = ["MISSING", "Evidence", "Site"]


@dataclass(frozen=True)
class Site:
    """A frame of the user's code, and where it stands."""

    node: ast.AST  # the expression that is running or failed; its statement where that is not known
    frame: FrameType
    variables: Mapping[str, Any]
    values: Mapping[ast.AST, Any]  # the calls, subscripts and operations of this statement that have finished

    @property
    def statement(self) -> ast.stmt:
        return tree.statement_of(self.node)


@dataclass(frozen=True)
class Evidence:
    program: Program
    options: Options = Options()
    namespace: dict[str, Any] | None = None  # None in `portnb check`
    stack: tuple[Site, ...] = ()  # outermost first; empty before and after the run
    error: BaseException | None = None
    raised_through: tuple[FrameType, ...] = ()  # every frame from the cell to the error, libraries' too
    ran: bool = False  # the cell has started
    observations: Observations = field(default_factory=Observations)
    # The source of a live function or class of the user's, in the latest version of its cell.
    definition: Callable[[Any], ast.AST | None] = lambda live: None
    cache: dict[Any, Any] = field(default_factory=dict, init=False, compare=False)  # for facts of this moment

    @property
    def site(self) -> Site:
        """The innermost frame of the user's code."""
        return self.stack[-1]

    @property
    def message(self) -> str:
        return message_of(self.error) if self.error else ""

    @property
    def variables(self) -> Mapping[str, Any]:
        """The variables of every frame in the stack, innermost first, and the notebook's."""
        return ChainMap(*(site.variables for site in reversed(self.stack)), self.namespace or {})  # type: ignore[arg-type]

    def variables_in_reach(self) -> dict[str, Any]:
        """Those that this cell names, or the code that it depends on."""
        read = {name.id for name in self.program.nodes(ast.Name)}
        return {name: value for name, value in self.variables.items() if name in read}

    def site_of(self, node: ast.AST) -> Site | None:
        """The innermost frame that is running the function, or the top-level code, that a node stands in."""
        function, key = tree.function_of(node), tree.cell_of(node).key
        running = (site for site in reversed(self.stack) if tree.cell_of(site.node).key == key)
        return next((site for site in running if tree.function_of(site.node) is function), None)

    def value(self, node: ast.AST | None) -> Any:
        """The live value of an expression, or MISSING. None of the user's code is run to get it."""
        if not isinstance(node, ast.expr):
            return MISSING
        site = self.site_of(node)

        def known(part: ast.AST) -> Any:
            if site and part in site.values:
                return site.values[part]
            if not isinstance(part, ast.Name):
                return MISSING
            if site and self._is_out_of_scope(part, site):
                return MISSING
            return site.variables.get(part.id, builtin(part.id)) if site else self._global(part)

        return peek(node, known)

    def _is_out_of_scope(self, name: ast.Name, site: Site) -> bool:
        """A comprehension's variable, unless that is running. The frame may have another of the same name."""
        bound = scopes.local_bindings(name.id, name)
        if not (bound and tree.enclosing(bound[0], ast.comprehension)):
            return False
        is_inside = tree.contains(tree.enclosing(bound[0], tree.COMPREHENSIONS) or name, site.node)
        has_own_frame = site.frame.f_code.co_name.endswith(("comp>", "genexpr>"))
        return not (is_inside and (has_own_frame or site is not self.stack[-1]))

    def _global(self, name: ast.Name) -> Any:
        if self.namespace is None or scopes.local_bindings(name.id, name):
            return MISSING
        if tree.cell_of(name).path:
            return (self.globals_of(tree.cell_of(name)) or {}).get(name.id, builtin(name.id))
        if not self.ran and any(map(self._is_to_come, self.program.bindings(name.id, name))):
            return MISSING  # what it holds now is about to be replaced
        return self.namespace.get(name.id, builtin(name.id))

    def is_past(self, name: ast.AST) -> bool:
        """Whether only earlier cells run this binding or read of a global, so that the live value shows the result."""
        is_earlier = scopes.is_global(name) and not self.program.whole and not self._is_to_come(name)
        return self.program.has_run(name) or is_earlier

    def _is_to_come(self, binding: ast.AST) -> bool:
        """Whether this cell makes a binding, itself or by a call."""
        cell = self.program.cell
        if tree.cell_of(binding).key == cell.key:
            return True
        return bool(tree.function_of(binding)) and binding in flow.runs(self.program, [cell.tree])

    def globals_of(self, cell: Cell) -> dict[str, Any] | None:
        """The notebook's variables, or a helper file's. None if there are none yet."""
        return getattr(sys.modules.get(cell.module), "__dict__", None) if cell.path else self.namespace

    def made_by(self, node: ast.AST) -> Any:
        """What an expression of an earlier cell made, from the variable that it was assigned to. Or MISSING."""
        return self.value(target_of(node)) if self.program.has_run(node) else MISSING

    def known_value(self, node: ast.expr) -> Any:
        """The live value of an expression, or else the one literal that it stands for, or MISSING."""
        value = self.value(node)
        return tree.constant(self.program.value(node), MISSING) if value is MISSING else value

    def layers(self) -> list[Any]:
        """Every live module within reach of the variables, with those inside it, each once."""
        models = objects.modules(self.variables).values()
        return list({id(layer): layer for model in models for layer in model.modules()}.values())

    def instances(self, owner: ast.ClassDef) -> list[Any]:
        """The live instances of a class of the user's, and of its subclasses and its earlier definitions."""
        values = [value for _, value in objects.survey(self.variables)]
        values += [inner for value in values if objects.is_module(value) for inner in value.modules()]
        return list({id(v): v for v in values if objects.descends_from(type(v), owner.name)}.values())

    def variable(self, node: ast.AST) -> Variable | None:
        """The live place that a name, attribute or subscript stands for, for a fix's live action."""
        if isinstance(node, ast.Name):
            if not scopes.local_bindings(node.id, node):
                module = self.globals_of(tree.cell_of(node))
                return None if module is None else Variable.item(module, node.id)
            site = self.site_of(node)
            return Variable.local(site.frame, node.id) if site else None
        owner = self.value(node.value) if isinstance(node, (ast.Attribute, ast.Subscript)) else MISSING
        if isinstance(node, ast.Attribute) and owner is not MISSING:
            return Variable.attribute(owner, node.attr)
        if isinstance(node, ast.Subscript) and isinstance(owner, (dict, list)):
            return None if self.value(node) is MISSING else Variable.item(owner, self.value(node.slice))
        return None

    def library_calls(self) -> list[tuple[str, dict[str, Any]]]:
        """For each frame under the user's innermost, outermost first: its dotted name and its variables."""
        inner = self.raised_through[self.raised_through.index(self.site.frame) + 1 :] if self.error else ()
        names = [f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}" for frame in inner]
        return [(name, frames.locals_of(frame)) for name, frame in zip(names, inner, strict=True)]

    def finding(
        self, at: ast.AST, title: str, cause: str, fix: Fix | None = None, graphs: Comparison | None = None
    ) -> Finding:
        """A finding at a node, with the line number that the user sees."""
        cell = tree.cell_of(at)
        return Finding(title, cause, cell.count, tree.line_of(at), cell.path, fix, graphs, unit=cell.key)


def message_of(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
