"""A `DataLoader` cannot stack sparse samples into a batch.

The default `collate_fn` refuses sparse tensors, and XLA could not hold a sparse batch anyway. The loader gets
one that makes each sample dense as its batch is built, so the data set stays sparse.

    -loader = DataLoader(dataset, batch_size=64)
    +loader = DataLoader(dataset, batch_size=64, collate_fn=dense_batch)

The fix is safe: the batches hold the same numbers. A `collate_fn` of your own is kept, and only its call of
`default_collate` changes. Rows of a SciPy matrix become vectors of torch's default dtype.
"""

from __future__ import annotations

import ast
from typing import Any

from portnb.fixes.reclassing import recipe_object
from portnb.live import moves, objects
from portnb.model import Undo
from portnb.rules import Editor, Evidence, Findings, on_error
from portnb.source import flow, tree

SIGN = "The traceback passes through a DataLoader's `default_collate`."
SOURCES = ("https://docs.pytorch.org/docs/stable/data.html",)
_LOADERS = ("torch.utils.data.DataLoader", "torch.utils.data.dataloader.DataLoader")
_DEFAULTS = tuple(
    f"torch.utils.data.{home}default_collate" for home in ("", "dataloader.", "_utils.collate.")
)
_SCIPY = r"batch must contain tensors.*found <class 'scipy\.sparse"
_DENSE_BATCH = "sparse_data.dense_batch"
_TITLE = "Sparse samples cannot be stacked into a batch"
_SUMMARY = "Make each batch dense as it is built, and keep the data set sparse."


@on_error(f"Batches of sparse tensors|sparse tensors do not have strides|{_SCIPY}", needs="torch")
def sparse_batch(evidence: Evidence) -> Findings:
    if (
        not any(".collate" in name for name, _ in evidence.library_calls())
        and "Batches" not in evidence.message
    ):
        return
    failed, program = evidence.site.node, evidence.program
    if isinstance(failed, ast.Call) and program.called(failed) in _DEFAULTS:
        edit = Editor(evidence)
        edit.replace(failed.func, edit.recipe(_DENSE_BATCH, failed))
        cause = f"`{tree.brief(failed)}` is given sparse tensors, which it refuses."
        yield evidence.finding(failed, _TITLE, cause, edit.fix(_SUMMARY))
        return
    loader = _running_loader(evidence)
    if loader is not None and loader.collate_fn is not objects.lookup(_DEFAULTS[0]):
        return
    cause = "The loader's data set gives sparse samples, and the default `collate_fn` stacks only dense ones."
    calls = _constructors(evidence, loader)
    if not calls:
        yield evidence.finding(failed, _TITLE, f"{cause} Call `.to_dense()` on each sample in `__getitem__`.")
        return
    edit = Editor(evidence)
    for call in calls:
        edit.set_keyword(call, "collate_fn", edit.recipe(_DENSE_BATCH, call), index=6)
    # One call in a function may have made several loaders.
    made = [one for one in (loader, *_loaders(evidence)) if one is not None]
    made = [one for one in made if _constructors(evidence, one) == calls]
    fix = edit.fix(
        _SUMMARY, live=(lambda: _collate_densely(made, evidence.namespace or {})) if made else None
    )
    yield evidence.finding(calls[0], _TITLE, cause, fix)


def _loaders(evidence: Evidence) -> list[Any]:
    found = (value for _, value in objects.survey(evidence.variables))
    return [value for value in found if objects.is_instance(value, _LOADERS[0])]


def _running_loader(evidence: Evidence) -> Any:
    datasets = [getattr(variables.get("self"), "_dataset", None) for _, variables in evidence.library_calls()]
    named = [
        evidence.value(node) for node in tree.header(evidence.site.statement) if isinstance(node, ast.expr)
    ]
    candidates = [value for value in named if objects.is_instance(value, _LOADERS[0])] + _loaders(evidence)
    return next((one for one in candidates if any(one.dataset is dataset for dataset in datasets)), None)


def _constructors(evidence: Evidence, loader: Any) -> list[ast.Call]:
    """The calls that may have made a live loader, and that leave it the default `collate_fn`."""
    program = evidence.program
    calls = [
        call
        for call in program.calls(*_LOADERS)
        if (given := tree.argument(call, 6, "collate_fn")) is None
        or tree.constant(given, True) is None
        or program.qualified(given) in _DEFAULTS
    ]
    if loader is None:  # no variable holds it
        return [call for call in calls if tree.statement_of(call) is evidence.site.statement]
    held = {call: evidence.value(moves.target_of(call)) for call in calls}
    calls = [c for c in calls if held[c] is loader or not objects.is_instance(held[c], _LOADERS[0])]
    holders = [n for n in program.nodes(ast.Name, ast.Attribute, ast.Call) if evidence.value(n) is loader]
    origins = [origin for node in holders for origin in flow.origins(program, node)]
    return [call for call in calls if call in origins or held[call] is loader] or calls


def _collate_densely(loaders: list[Any], namespace: dict[str, Any]) -> Undo:
    undos = []
    for loader in loaders:
        if loader.collate_fn is objects.lookup(_DEFAULTS[0]):
            collate = recipe_object(_DENSE_BATCH, namespace)
            undos.append(moves.Variable.attribute(loader, "collate_fn").set(collate))
            loader._iterator = None  # persistent workers hold the old function
    return moves.together(undos)
