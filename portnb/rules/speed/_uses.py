"""The places that read what a variable was given."""

from __future__ import annotations

import ast
from collections import defaultdict

from portnb.source import scopes, tree
from portnb.source.program import Program


def uses(program: Program, binding: ast.Name | ast.arg) -> list[ast.Name]:
    """The reads that may get a binding's value. The target of `+=` is one."""
    if "reads by name" not in program.cache:
        program.cache["reads by name"] = reads = defaultdict(list)
        for name in program.nodes(ast.Name):
            if isinstance(name.ctx, ast.Load) or isinstance(tree.parent(name), ast.AugAssign):
                reads[name.id].append(name)
    text = binding.id if isinstance(binding, ast.Name) else binding.arg
    return [use for use in program.cache["reads by name"].get(text, ()) if binding in seen_by(program, use)]


def seen_by(program: Program, use: ast.Name) -> list[ast.AST]:
    """The bindings whose value a read may get. Of a name that each turn binds anew, none comes round."""
    bindings = program.bindings(use.id, use)

    def comes_too_late(binding: ast.AST) -> bool:
        loops = tree.loops_around(binding)
        renewed = bool(loops) and bindings[-1] is not binding and tree.contains(loops[0], bindings[-1])
        return renewed and tree.span(use)[0] < scopes.takes_effect(binding)

    return [binding for binding in bindings if not comes_too_late(binding)]
