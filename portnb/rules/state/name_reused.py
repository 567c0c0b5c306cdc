"""A later cell takes the name of a function that a fix has pasted, so the fixed code would call the new one.

     def score(labels, guesses):
    -    return accuracy_score(labels, to_cpu(guesses))
    +    return accuracy_score(labels, to_cpu_ported(guesses))

The fix is safe: the same function is pasted under another name.
"""

from __future__ import annotations

import ast

from portnb.facts import placement
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.source import pasting, scopes, tree


@on_source(needs="torch", phase="versions")
def name_reused(evidence: Evidence) -> Findings:
    for name, bindings in scopes.bound_in(evidence.program.cell.tree).items():
        if not (recipe := pasting.recipe_named(name)) or all(map(pasting.is_pasted, bindings)):
            continue
        edit = Editor(whole := placement.of_every_cell(evidence))
        for use in whole.program.nodes(ast.Name):
            is_added = use.id == name and tree.cell_of(use).written_for(tree.span(use)[0]) is not None
            if is_added and tree.function_of(use) and not pasting.is_pasted(use):
                edit.replace(use, edit.recipe(recipe, use))
        if edit.edits:
            cause = f"An earlier fix calls its own `{name}` in a function, and this line takes that name."
            fix = edit.fix("Give the pasted one another name.")
            yield evidence.finding(bindings[0], "The name of a pasted function is reused", cause, fix)
