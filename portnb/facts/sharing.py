"""Who else holds this object, or its memory?"""

from __future__ import annotations

import ast

from portnb.facts import effects
from portnb.facts import values as known
from portnb.facts.answer import Answer, no, unknown, yes
from portnb.facts.evidence import Evidence
from portnb.facts.values import Memory
from portnb.source import tree


def memory(evidence: Evidence, node: ast.AST) -> Memory:
    """The memory that an expression's value, and all that it holds, may have."""
    return known.reach(effects.values_of(evidence, node))


def may_share(evidence: Evidence, first: ast.AST, second: ast.AST) -> Answer:
    shared = known.overlap(memory(evidence, first), memory(evidence, second))
    pair = f"`{tree.brief(first)}` and `{tree.brief(second)}`"
    if shared is None:
        return unknown(f"{pair} may share memory")
    return yes(f"{pair} share memory") if shared else no()
