"""Rewrites a masked sum, mean, loss or assignment, so that it has the same shape whatever the mask holds."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field

from portnb.facts.dataflow import uses
from portnb.facts.profile import ModuleFact, Profile, TensorFact
from portnb.rules import Editor, Evidence
from portnb.source import scopes, tree

_POINTWISE = re.compile(
    r"abs|exp|log|log1p|sqrt|square|pow|neg|sigmoid|tanh|relu|float|long|int|clamp|eq|ne|sin|cos"
)
_FUNCTIONS = re.compile(r"(mse|l1|smooth_l1|huber|nll)_loss|(binary_)?cross_entropy(_with_logits)?|kl_div")
_CLASSES = re.compile(r"(MSE|L1|SmoothL1|Huber|CrossEntropy|NLL|BCE|BCEWithLogits|KLDiv)Loss")
_BY_CLASS = ("cross_entropy", "nll_loss", "CrossEntropyLoss", "NLLLoss")
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}


@dataclass(frozen=True)
class Selection:
    node: ast.expr  # `x[mask]` or `x.masked_select(mask)`
    source: ast.expr
    mask: ast.expr


@dataclass
class Rewrite:
    evidence: Evidence
    profile: Profile
    edit: Editor
    done: set[ast.AST] = field(default_factory=set)
    kept_whole: list[str] = field(default_factory=list)  # notebook-level variables whose shape changes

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
        data, picks = self.profile.tensor(source), self.profile.tensor(mask)
        if not (data and picks and picks.dtype == "bool" and picks.shape == data.shape[: len(picks.shape)]):
            return None
        flat = isinstance(node, ast.Call)
        return None if flat and picks.shape != data.shape else Selection(node, source, mask)

    def through_name(self, node: ast.expr, consumer: ast.AST) -> Selection | None:
        """A selection, or a variable that holds one and that only `consumer` uses."""
        if not isinstance(node, ast.Name):
            return self.selection(node)
        program = self.evidence.program
        bindings = program.bindings(node.id, node)
        found = (
            self.selection(value) if len(bindings) == 1 and (value := scopes.assigned(bindings[0])) else None
        )
        if found is None or not isinstance(found.mask, ast.Name):
            return None
        assert isinstance(bindings[0], ast.Name)
        if not all(tree.contains(consumer, use) for use in uses(program, bindings[0])):
            return None
        same_mask = program.bindings(found.mask.id, node) == program.bindings(found.mask.id, found.mask)
        return found if same_mask else None

    def leaves(self, node: ast.expr, consumer: ast.AST) -> list[Selection] | None:
        """The selections in an expression that works element by element on them and on numbers."""
        if found := self.through_name(node, consumer):
            return [found]
        if (
            isinstance(self.profile.fact(node) or tree.constant(node), (int, float))
            or self.profile.fact(node) == 0
        ):
            return []
        name = self.evidence.program.called(node)
        parts: list[ast.expr]
        if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.MatMult):
            parts = [node.left, node.right]
        elif isinstance(node, ast.Compare) and len(node.ops) == 1:
            parts = [node.left, *node.comparators]
        elif isinstance(node, ast.UnaryOp):
            parts = [node.operand]
        elif isinstance(node, ast.Call) and _POINTWISE.fullmatch(
            name.removeprefix("torch.") or tree.method_name(node)
        ):
            parts = [*([] if name else [tree.receiver(node)]), *node.args, *(w.value for w in node.keywords)]
        else:
            return None
        inner = [self.leaves(part, consumer) for part in parts]
        return None if None in inner else [leaf for leaves in inner for leaf in leaves or ()]

    def agree(self, leaves: list[Selection], mask: ast.expr) -> bool:
        shapes = {self.profile.tensor(leaf.source).shape for leaf in leaves}  # type: ignore[union-attr]
        return len(shapes) <= 1 and _repeatable(mask) and all(tree.same(leaf.mask, mask) for leaf in leaves)

    def text(self, node: ast.expr, leaves: list[Selection], zeroed: bool) -> str:
        """An expression with each selection at its full shape. One that a variable holds is edited there."""
        start, code = tree.span(node)[0], tree.text(node)
        for leaf in sorted(set(leaves), key=lambda leaf: tree.span(leaf.node), reverse=True):
            whole = tree.operand(leaf.source)
            if zeroed:
                zero = self.edit.recipe("masked.zero_outside_mask", leaf.node)
                whole = f"{zero}({tree.text(leaf.source)}, {tree.text(leaf.mask)})"
            self.done.add(leaf.node)
            if tree.contains(node, leaf.node):
                first, last = tree.span(leaf.node)
                code = code[: first - start] + whole + code[last - start :]
            else:
                self.edit.replace(leaf.node, whole)
                self.kept_whole += [] if tree.function_of(leaf.node) else [tree.brief(leaf.node)]
        return code

    def reduction(self, call: ast.Call) -> None:
        name = self.evidence.program.called(call)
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
        if (leaves := self.leaves(operand, call)) and self.agree(leaves, leaves[0].mask):
            code = self.text(operand, leaves, zeroed=self.through_name(operand, call) is None)
            recipe = self.edit.recipe(f"masked.{kind}_where", call)
            self.edit.replace(call, f"{recipe}({code}, {tree.text(leaves[0].mask)})")

    def loss(self, call: ast.Call) -> None:
        if len(call.args) != 2 or not self._is_loss(call):
            return
        first, second = (self.through_name(argument, call) for argument in call.args)
        if first and second and tree.same(first.mask, second.mask) and _repeatable(first.mask):
            given = [self.text(a, [leaf], False) for a, leaf in zip(call.args, (first, second), strict=True)]
            function, options = tree.text(call.func), list(map(tree.text, call.keywords))
            if not (parts := self._with_ignored_labels(call, first, second, given)):
                parts = [function, *given, tree.text(first.mask)]
                function = self.edit.recipe("masked.loss_where", call)
            self.edit.replace(call, f"{function}({', '.join([*parts, *options])})")

    def _with_ignored_labels(
        self, call: ast.Call, scores: Selection, labels: Selection, given: list[str]
    ) -> list[str]:
        """The arguments with which a loss over classes skips rows by itself, if it can."""
        fact, word = self.profile.fact(call.func), tree.keyword(call, "ignore_index")
        kind = fact.kind if isinstance(fact, ModuleFact) else self.evidence.program.called(call)
        rows, classes, picks = map(self.profile.tensor, (scores.source, labels.source, labels.mask))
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
        fact, (module, _, name) = (
            self.profile.fact(call.func),
            self.evidence.program.called(call).rpartition("."),
        )
        if isinstance(fact, ModuleFact):
            module, _, name = fact.kind.rpartition(".")
            known, reduction = (
                module == "torch.nn.modules.loss" and bool(_CLASSES.fullmatch(name)),
                fact.settings["reduction"],
            )
            weights = [item for item in fact.settings.values() if isinstance(item, TensorFact)]
        else:
            known = module == "torch.nn.functional" and bool(_FUNCTIONS.fullmatch(name))
            word = tree.keyword(call, "reduction")
            reduction = tree.constant(word.value) if word else "mean"
            if any(w.arg in (None, "size_average", "reduce") for w in call.keywords):
                return False
            given = [self.profile.fact(w.value) for w in call.keywords if "weight" in (w.arg or "")]
            weights = [
                item if isinstance(item, TensorFact) else TensorFact((0,), "", True, False) for item in given
            ]
        by_class = name in _BY_CLASS
        per_element = not by_class and any(weight.shape not in ((), (1,)) for weight in weights)
        return known and reduction in ("mean", "sum", "batchmean") and not per_element

    def assignment(self, statement: ast.Assign | ast.AugAssign) -> None:
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        into = self.selection(targets[0]) if len(targets) == 1 else None
        leaves = self.leaves(statement.value, statement) if into else None
        if into is None or leaves is None or any(isinstance(n, ast.Call) for n in ast.walk(into.source)):
            return
        data, picks = self.profile.tensor(into.source), self.profile.tensor(into.mask)
        assert data and picks
        tensor, mask = tree.operand(into.source), tree.text(into.mask)
        if extra := len(data.shape) - len(picks.shape):
            mask = f"{tree.operand(into.mask)}[...{', None' * extra}]"
        if isinstance(statement, ast.Assign) and not leaves:
            self.edit.replace(statement, f"{tensor}.masked_fill_({mask}, {tree.text(statement.value)})")
        elif (
            self.agree([into, *leaves], into.mask) and type(getattr(statement, "op", ast.Add())) in _OPERATORS
        ):
            value = self.text(statement.value, leaves, zeroed=True)
            if isinstance(statement, ast.AugAssign):
                value = (
                    value
                    if tree.is_atom(statement.value) or not leaves and " " not in value
                    else f"({value})"
                )
                value = (
                    f"{self.text(into.node, [into], zeroed=True)} {_OPERATORS[type(statement.op)]} {value}"
                )
            where = self.edit.name("torch.where", statement)
            self.edit.replace(statement, f"{tensor}.copy_({where}({mask}, {value}, {tensor}))")
        else:
            return
        self.done.add(into.node)


def _repeatable(mask: ast.expr) -> bool:
    return not any(word in tree.text(mask) for word in ("rand", "bernoulli", "next(", ".pop"))
