"""A module with sparse buffers, on its way to the device."""

from __future__ import annotations

import ast
from typing import Any

from portnb.facts import dataflow
from portnb.live import moves, objects
from portnb.model import Undo
from portnb.rules import Editor, Evidence, Findings
from portnb.rules.sparse import _tensors
from portnb.source import tree


def moved_module(evidence: Evidence, title: str) -> Findings:
    call, program = evidence.site.node, evidence.program
    model = next(v["self"] for name, v in evidence.library_calls() if name.endswith("Module._apply"))
    for name, parameter in model.named_parameters():
        if _tensors.is_sparse(parameter):
            cause = (
                f"The parameter `{name}` is sparse, and a dense one would also learn its zeros. Keep its "
                "indices as a buffer and its values as the parameter, and multiply with `index_add`."
            )
            yield evidence.finding(call, title, cause)
            return
    held = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if _tensors.is_sparse(buffer)
    ]
    if not held or not tree.method_name(call):
        return
    names = {name for _, name, _ in held}
    largest = max((buffer for _, _, buffer in held), key=_tensors.dense_bytes)
    cause = (
        f"`{tree.brief(call)}` would also move the sparse buffer `{'`, `'.join(sorted(names))}` "
        f"({_tensors.dense_size(largest)} if dense)."
    )
    edit = Editor(evidence)
    registered = {c: tree.constant(tree.argument(c, 0, "name")) for c in program.methods("register_buffer")}
    values = [tree.argument(c, 1, "tensor") for c, name in registered.items() if name in names]
    # A checkpoint holds the buffer as a sparse tensor, which cannot be loaded into a dense one.
    stays_sparse = program.methods("load_state_dict") or any(
        _tensors.needs_entries(program, dataflow.taker(node))
        for node in program.nodes(ast.Attribute)
        if node.attr in names
    )
    small = _tensors.dense_bytes(largest) <= _tensors.SMALL
    if small and not stays_sparse and names <= set(registered.values()) and all(values):
        for value in filter(None, values):
            edit.append(value, ".to_dense()")
        fix = edit.fix("Make the buffer dense once.", live=lambda: _densify(held), retry=-1)
    elif all(_tensors.is_matrix(buffer) for _, _, buffer in held):
        edit.wrap(tree.receiver(call), f"{edit.recipe('sparse.SparseByIndex', call)}.replace_in(", ")")
        fix = edit.fix("Hold it as indices and values, and multiply by gather and scatter.", retry=-1)
    else:
        fix = None
    yield evidence.finding(call, title, cause, fix)


def _densify(held: list[tuple[Any, str, Any]]) -> Undo:
    places = [moves.Variable.item(module._buffers, name) for module, name, _ in held]
    return moves.together([p.set(p.read().to_dense()) for p in places if objects.is_tensor(p.read())])
