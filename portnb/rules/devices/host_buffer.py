"""A model fills a tensor on the CPU, piece by piece, with results from the device.

Nothing raises, but each piece runs a graph of its own while the host waits, and so does its gradient.

    -outputs = torch.zeros(steps, batch, words)
    +outputs = torch.zeros(steps, batch, words, device=x.device)
     for t in range(steps):
         outputs[t], state = self.decoder(x, state)

The fix is safe: the values are the same. It is for a tensor that a module's method makes and fills, and that shares
its memory with nothing. One of 64 bits, or that this method gives to NumPy or a plot, stays on the CPU.
"""

from __future__ import annotations

import ast
from typing import Any

from portnb.facts import placement
from portnb.live import objects
from portnb.rules import Evidence, Findings, on_reach
from portnb.rules.devices._relocation import Relocation
from portnb.source import flow, scopes, tree
from portnb.source.program import Program

_MAKERS = ("torch.zeros", "torch.empty", "torch.ones", "torch.full")


def _stores(program: Program) -> list[ast.Subscript]:
    models = {tree.parent(forward) for forward in flow.methods_named(program, "forward")}
    stores = (n for n in (program.nodes(ast.Subscript) if models else ()) if isinstance(n.ctx, ast.Store))
    return [n for n in stores if tree.loops_around(n) and tree.enclosing(n, ast.ClassDef) in models]


@on_reach(_stores)
def about_to_fill(evidence: Evidence, store: ast.Subscript) -> Findings:
    name: Any = store.value
    piece, buffer = getattr(tree.statement_of(store), "value", None), evidence.value(name)
    if not (piece and isinstance(name, ast.Name) and objects.is_tensor(buffer) and buffer.is_cpu):
        return
    sources = evidence.program.values(name) if scopes.local_bindings(name.id, name) else []
    is_made_here = len(sources) == 1 and evidence.program.called(sources[0]) in _MAKERS
    if not (is_made_here and placement.on_device(evidence, piece).value) or buffer.dtype.itemsize > 4:
        return
    relocation = Relocation(evidence)
    if relocation.edit.followed(sources[0]) and relocation.where_made(name, buffer):
        fix = relocation.edit.fix(f"Make `{name.id}` on the device.", live=relocation.live)
        cause = f"`{name.id}` is on the CPU, so `{tree.brief(store, 40)}` waits for the device each time."
        if fix.safety == "safe":
            yield evidence.finding(store, "A model collects its results on the CPU", cause, fix)
