"""torch-xla's device loaders have none of a DataLoader's attributes.

`MpDeviceLoader` and `ParallelLoader.per_device_loader` give batches and a length. `dataset`, `sampler`,
`batch_size` and the rest stay with the DataLoader inside.

    -return total / len(loader.dataset)
    +return total / len(host_loader(loader).dataset)

The pasted `host_loader` returns a plain DataLoader as it is, so a function may be given either kind.

The fix is safe: it reads the attribute where it is.
"""

from __future__ import annotations

import ast

from portnb.model import Finding
from portnb.rules import Editor, Evidence, Findings, on_error, on_source
from portnb.source import flow, tree

SOURCES = ("https://github.com/pytorch/xla/issues/1191",)
_ATTRIBUTES = ("dataset", "sampler", "batch_sampler", "batch_size", "drop_last", "num_workers", "collate_fn")
_WRAPPER = "torch_xla.distributed.parallel_loader.MpDeviceLoader"


@on_source()
def read_from_wrapper(evidence: Evidence) -> Findings:
    program = evidence.program
    wrappers = {*program.calls(_WRAPPER), *program.methods("per_device_loader")}
    for node in program.nodes(ast.Attribute) if wrappers else ():
        if node.attr not in _ATTRIBUTES or not isinstance(node.ctx, ast.Load) or program.has_run(node):
            continue
        tests = (around.test for around in tree.ancestors(node) if isinstance(around, (ast.If, ast.IfExp)))
        if any("hasattr" in tree.text(t) or "isinstance" in tree.text(t) for t in tests):
            continue
        origins = set(flow.origins(program, node.value)) if isinstance(node.value, ast.Name) else set()
        if origins and origins <= wrappers and not flow.is_guarded(program, node, "AttributeError"):
            yield _finding(evidence, node)


@on_error(rf"'(MpDevice|PerDevice|Parallel)Loader' object has no attribute '({'|'.join(_ATTRIBUTES)})'")
def missing_attribute(evidence: Evidence) -> Findings:
    node = evidence.site.node
    if isinstance(node, ast.Attribute) and node.attr in _ATTRIBUTES:
        yield _finding(evidence, node)
    else:
        cause = f"`{tree.brief(node)}` needs a DataLoader. Give it the one inside the device loader."
        yield evidence.finding(node, "A device loader is not a DataLoader", cause)


def _finding(evidence: Evidence, node: ast.Attribute) -> Finding:
    edit = Editor(evidence)
    edit.wrap(node.value, f"{edit.recipe('loaders.host_loader', node)}(", ")")
    cause = (
        f"`{tree.brief(node.value)}` is torch-xla's wrapper, and `{node.attr}` belongs to the DataLoader "
        "inside it."
    )
    fix = edit.fix("Read it from the DataLoader.")
    return evidence.finding(node, f"A device loader has no `{node.attr}`", cause, fix)
