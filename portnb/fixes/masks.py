"""Rewrites a masked sum, mean, loss or assignment, so that it has the same shape whatever the mask holds.

The recipes handle other kinds of index as the original did. A shorter form is used where no caller can give one.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from portnb.facts import dataflow, effects, sharing
from portnb.facts.evidence import Evidence
from portnb.facts.profile import Fact, ModuleFact, TensorFact
from portnb.fixes.editor import Editor
from portnb.source import layout, scopes, tree

_POINTWISE = re.compile(
    r"abs|exp|log|log1p|sqrt|square|pow|neg|sigmoid|tanh|relu|float|long|int|clamp|eq|ne|sin|cos"
)
_LOSSES = re.compile(
    r"torch\.nn\.functional\.((mse|l1|smooth_l1|huber|nll)_loss|(binary_)?cross_entropy(_with_logits)?|kl_div)"
    r"|torch\.nn\.modules\.loss\.(MSE|L1|SmoothL1|Huber|CrossEntropy|NLL|BCE|BCEWithLogits|KLDiv)Loss"
)
_BY_CLASS = ("cross_entropy", "nll_loss", "CrossEntropyLoss", "NLLLoss")
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}


@dataclass(frozen=True)
class Selection:
    node: ast.expr  # `x[mask]` or `x.masked_select(mask)`
    source: ast.expr
    mask: ast.expr
    use: ast.expr  # the node again, or a variable that holds its value


Operands = list[Selection | ast.expr]  # selections and numbers


@dataclass
class Rewrite:
    evidence: Evidence
    fact: Callable[[ast.AST], Fact | None]  # what an expression was seen to hold
    edit: Editor
    done: set[ast.AST] = field(default_factory=set)
    kept_whole: list[str] = field(default_factory=list)  # notebook-level variables whose shape changes
    left: dict[ast.AST, bool] = field(
        default_factory=dict
    )  # the uses of such variables: is each still to be edited?

    @property
    def is_complete(self) -> bool:
        """Whether it has edited something, and nothing still needs what a variable held."""
        return bool(self.done) and not any(self.left.values())

    def tensor(self, node: ast.AST) -> TensorFact | None:
        return fact if isinstance(fact := self.fact(node), TensorFact) else None

    def statement(self, statement: ast.stmt) -> None:
        if isinstance(statement, (ast.Assign, ast.AugAssign)):
            self.assignment(statement)
        for call in (node for node in tree.header(statement) if isinstance(node, ast.Call)):
            if not any(tree.contains(call, node) for node in self.done):
                self.reduction(call)
                self.loss(call)

    def selection(self, node: ast.AST) -> Selection | None:
        if isinstance(node, ast.Subscript):
            source, mask = node.value, node.slice
        elif isinstance(node, ast.Call) and self.evidence.program.called(node) == "torch.masked_select":
            source, mask = [*node.args, node, node][:2]
        elif isinstance(node, ast.Call) and tree.method_name(node) == "masked_select" and node.args:
            source, mask = tree.receiver(node), node.args[0]
        else:
            return None
        data, picks = self.tensor(source), self.tensor(mask)
        if not (data and picks and picks.dtype == "bool" and picks.shape == data.shape[: len(picks.shape)]):
            return None
        flat = isinstance(node, ast.Call)
        return None if flat and picks.shape != data.shape else Selection(node, source, mask, node)

    def through_name(self, node: ast.expr) -> Selection | None:
        """A selection, or a variable that holds one of which nothing has changed the source or the mask since."""
        if not isinstance(node, ast.Name):
            return self.selection(node)
        evidence, bindings = self.evidence, self.evidence.program.bindings(node.id, node)
        found = (
            self.selection(value) if len(bindings) == 1 and (value := scopes.assigned(bindings[0])) else None
        )
        if found is None or not (mask := effects.of(evidence, found.mask)).only().is_yes:
            return None
        start, end = tree.statement_of(found.node), tree.statement_of(node)
        if end not in (block := tree.block_of(start)):
            return None
        between = effects.of(evidence, *block[block.index(start) + 1 : block.index(end)])
        changes = between.changes(
            sharing.memory(evidence, found.source)
            | sharing.memory(evidence, found.mask)
            | mask.memory("read")
        )
        rebound = (mask.names("read") | tree.names_read(found.mask)) & (
            between.names("bind") | tree.names_written(start)
        )
        return replace(found, use=node) if changes.is_no and not rebound else None

    def operands(self, node: ast.expr) -> Operands | None:
        """Those of an expression that works element by element on selections and numbers."""
        if found := self.through_name(node):
            return [found]
        if isinstance(tree.constant(node), (int, float)):
            return []
        fact, is_variable = self.fact(node), isinstance(node, (ast.Name, ast.Attribute))
        if isinstance(fact, (int, float)) or (is_variable and getattr(fact, "shape", None) == ()):
            return [node]
        name = self.evidence.program.called(node)
        if isinstance(node, ast.Call) and _POINTWISE.fullmatch(
            name.removeprefix("torch.") or tree.method_name(node)
        ):
            parts = tree.arguments(node) if name else tree.operands(node)
        elif isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare)):
            parts = tree.operands(node)
            if isinstance(getattr(node, "op", None), (ast.MatMult, ast.Not)) or len(parts) > 2:
                return None
        else:
            return None
        inner = [self.operands(part) for part in parts]
        return None if None in inner else [operand for operands in inner for operand in operands or ()]

    def agree(self, operands: Operands) -> bool:
        """Whether one mask, evaluated once, serves all."""
        found = [part for part in operands if isinstance(part, Selection)]
        if not found or len(operands) == 1:
            return bool(found)
        broadcasts = any(isinstance(part.node, ast.Call) for part in found) and self.varies(operands)
        is_pure = effects.of(self.evidence, found[0].mask).only().is_yes
        return is_pure and not broadcasts and all(tree.same(part.mask, found[0].mask) for part in found)

    def varies(self, operands: Sequence[Selection | ast.expr]) -> bool:
        nodes = (
            n
            for part in operands
            for n in ((part.source, part.mask) if isinstance(part, Selection) else [part])
        )
        return any(dataflow.depends_on_caller(self.evidence.program, node) for node in nodes)

    def whole(self, selection: Selection) -> str:
        """Code for a selection's value at its full shape. One that a variable holds is edited there."""
        node, use, program = selection.node, selection.use, self.evidence.program
        if isinstance(use, ast.Name):
            uses = dataflow.uses(program, program.bindings(use.id, use)[0])
            self.left = dict.fromkeys(uses, True) | self.left | {use: False}
        if node not in self.done and selection.use is not node:
            self.edit.replace(node, tree.operand(selection.source))
            self.kept_whole += (
                [tree.brief(node)] if scopes.is_global(use) or not tree.function_of(node) else []
            )
        self.done.add(node)
        return tree.operand(selection.source) if selection.use is node else tree.text(selection.use)

    def formula(self, node: ast.expr, operands: Operands, prefix: str = "") -> str | None:
        """The arguments of `reduce_where` and `update_where`: a lambda, the mask, the tensors and the numbers."""
        found = [part for part in operands if isinstance(part, Selection)]
        if not self.agree(operands) or len({self.tensor(p.source).shape for p in found}) > 1:  # type: ignore[union-attr]
            return None
        given: dict[str, str] = {}  # the code for each parameter
        names: dict[ast.expr, str] = {}
        for part in sorted(operands, key=lambda part: not isinstance(part, Selection)):
            use, code = (
                (part.use, self.whole(part)) if isinstance(part, Selection) else (part, tree.text(part))
            )
            name = code if code.isidentifier() else self.edit.fresh(f"x{len(given)}", node)
            names[use] = name
            given[name] = code if isinstance(part, Selection) else f"{name}={code}"
        body = layout.with_names(node, {use: name for use, name in names.items() if tree.contains(node, use)})
        if prefix:
            body = f"{next(iter(given))} {prefix} {body if tree.is_atom(node) or ' ' not in body else f'({body})'}"
        return ", ".join([f"lambda {', '.join(given)}: {body}", tree.text(found[0].mask), *given.values()])

    def reduction(self, call: ast.Call) -> None:
        edit, name = self.edit, self.evidence.program.called(call)
        kind = (
            name.removeprefix("torch.")
            if name.startswith("torch.")
            else ""
            if name
            else tree.method_name(call)
        )
        if kind not in ("sum", "mean") or call.keywords or len(call.args) != bool(name):
            return
        operand = call.args[0] if name else tree.receiver(call)
        if (found := self.through_name(operand)) and self.agree([found]):
            given = f"{self.whole(found)}, {tree.text(found.mask)}"
            if isinstance(found.node, ast.Call) and self.varies([found]):  # `masked_select` broadcasts
                given = f"*{edit.name('torch.broadcast_tensors', call)}({given})"
            edit.replace(call, f"{edit.recipe(f'masked.{kind}_where', call)}({given})")
        elif formula := self.formula(operand, self.operands(operand) or []):
            edit.replace(call, f'{edit.recipe("masked.reduce_where", call)}("{kind}", {formula})')

    def loss(self, call: ast.Call) -> None:
        if len(call.args) != 2 or not self._is_loss(call):
            return
        first, second = map(self.through_name, call.args)
        if first and second and self.agree([first, second]):
            given = [self.whole(first), self.whole(second)]
            function, options = tree.text(call.func), list(map(tree.text, call.keywords))
            varies = self.varies([first, second, call.func, *(word.value for word in call.keywords)])
            if varies or not (parts := self._with_ignored_labels(call, first, second, given)):
                parts = [function, *given, tree.text(first.mask)]
                function = self.edit.recipe("masked.loss_where", call)
            self.edit.replace(call, f"{function}({', '.join([*parts, *options])})")

    def _with_ignored_labels(
        self, call: ast.Call, scores: Selection, labels: Selection, given: list[str]
    ) -> list[str]:
        """The arguments with which a loss over classes skips rows by itself, if it can."""
        fact, word = self.fact(call.func), tree.keyword(call, "ignore_index")
        kind = fact.kind if isinstance(fact, ModuleFact) else self.evidence.program.called(call)
        rows, classes, picks = map(self.tensor, (scores.source, labels.source, labels.mask))
        assert rows and classes and picks
        if (
            kind.rpartition(".")[2] not in _BY_CLASS
            or classes.dtype != "int64"
            or not picks.shape == classes.shape == rows.shape[:-1]
            or any(isinstance(n, ast.Call) for part in (call.func, word or call.func) for n in ast.walk(part))
        ):
            return []
        ignored = tree.text(word.value) if word else "-100"
        ignored = f"{tree.text(call.func)}.ignore_index" if isinstance(fact, ModuleFact) else ignored
        parts = [
            f"{given[0]}.where({tree.operand(scores.mask)}[..., None], 0)",  # a NaN there reaches no gradient
            f"{given[1]}.where({tree.text(labels.mask)}, {ignored})",
        ]
        return [f"{parts[0]}.flatten(0, -2)", f"{parts[1]}.flatten()"] if len(picks.shape) > 1 else parts

    def _is_loss(self, call: ast.Call) -> bool:
        """Whether `loss_where` would keep its shapes fixed."""
        fact, name = self.fact(call.func), self.evidence.program.called(call)
        settings: dict[str | None, object] = {
            word.arg: tree.constant(word.value, word) for word in call.keywords
        }
        if isinstance(fact, ModuleFact):
            name, settings = fact.kind, {**fact.settings}  # type: ignore[dict-item]
        if settings.get("reduction") == "none" or settings.keys() & {None, "size_average", "reduce"}:
            return False
        is_weighted = settings.get("weight") is not None and name.rpartition(".")[2] not in _BY_CLASS
        return _LOSSES.fullmatch(name) is not None and not is_weighted

    def assignment(self, statement: ast.Assign | ast.AugAssign) -> None:
        edit, value = self.edit, statement.value
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        into = self.selection(targets[0]) if len(targets) == 1 else None
        if into is None or (operands := self.operands(value)) is None:
            return
        prefix = _OPERATORS.get(type(statement.op)) if isinstance(statement, ast.AugAssign) else ""
        if prefix == "" and not any(isinstance(part, Selection) or self.tensor(part) for part in operands):
            tensor, mask = self.whole(into), tree.text(into.mask)
            data, picks = self.tensor(into.source), self.tensor(into.mask)
            if self.varies([into, *operands]) or not (data and picks and data.shape == picks.shape):
                fill = edit.recipe("masked.fill_where", statement)
                edit.replace(statement, f"{fill}({tensor}, {mask}, {tree.text(value)})")
            else:
                edit.replace(statement, f"{tensor}.masked_fill_({mask}, {tree.text(value)})")
        elif prefix is not None and (formula := self.formula(value, [into, *operands], prefix)):
            edit.replace(statement, f"{edit.recipe('masked.update_where', statement)}({formula})")
