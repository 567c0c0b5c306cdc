"""Which expressions are models, and which code is a model's own or runs without gradients. All are guesses."""

from __future__ import annotations

import ast
import re

from portnb.facts import effects
from portnb.facts.evidence import Evidence
from portnb.source import flow, tree
from portnb.source.program import Program

_NO_GRAD = ("torch.no_grad", "torch.inference_mode")
_MODEL_NAME = re.compile(
    r"(.*_)?(model|net|network|lm|encoder|decoder|classifier|generator|discriminator"
    r"|criterion|loss_?f\w*)\d*",
    re.IGNORECASE,
)


def is_model(evidence: Evidence, node: ast.expr) -> bool:
    """Whether an expression is a module: by its live value, by its name or use, or by where it comes from."""
    program = evidence.program
    if not isinstance(node, (ast.Name, ast.Attribute)) or program.qualified(node):
        return False
    if "models" not in program.cache:
        used = program.methods("parameters", "eval", "state_dict")
        program.cache["models"] = {tree.text(tree.receiver(call)): True for call in used}
    known, text = program.cache["models"], tree.text(node)
    if node not in known:
        name = text.rpartition(".")[2]
        known[node] = bool(
            name in (tree.self_name(node), "forward") or text in known or _MODEL_NAME.fullmatch(name)
        ) or (any(value.kind == "module" for value in effects.values_of(evidence, node)))
    return known[node]


def in_forward(node: ast.AST) -> bool:
    function = tree.function_of(node)
    return function is not None and function.name in ("forward", "__call__", "__init__", "backward")


def without_gradients(program: Program, node: ast.AST, depth: int = 2) -> bool:
    """Whether a node stands under `no_grad`, or in a function that puts a model in evaluation mode."""
    function = tree.function_of(node)
    contexts = [i.context_expr for w in tree.ancestors(node) if isinstance(w, ast.With) for i in w.items]
    contexts += function.decorator_list if function else []
    if any((program.called(item) or program.qualified(item)) in _NO_GRAD for item in contexts):
        return True
    if function is None:
        return False
    if any(tree.method_name(getattr(statement, "value", None)) == "eval" for statement in function.body):
        return True
    calls = flow.callers(program, function) if depth else []
    return bool(calls) and all(without_gradients(program, call, depth - 1) for call in calls)
