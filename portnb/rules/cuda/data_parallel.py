"""`DataParallel` spreads work over GPUs only, and puts a prefix on a checkpoint's keys.

Without a GPU the wrapper just calls its module. It stays, so `.module` and the checkpoint's keys do too, and
the model runs on one core. `--cores all` uses the others. What fails is rewritten: the function
`data_parallel`, and code that counts on a wrapper which is made only where there are several GPUs.

    -model.load_state_dict(weights)
    +model.load_state_dict({key.removeprefix("module."): value for key, value in weights.items()})

With `strict=False` such a checkpoint loads nothing and raises nothing, so the keys are compared then too.

The fix is safe: keys are renamed only where the prefix is all that keeps them from matching. With `strict=False`
it is an offer, unless the model would have had the wrapper on several GPUs.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

from portnb.facts import effects, gpu, placement
from portnb.facts.answer import no
from portnb.live import objects
from portnb.rules import Editor, Evidence, Findings, on_error, on_leave, on_source
from portnb.source import tree
from portnb.source.program import Program

MESSAGES = (r"(Missing|Unexpected) key\(s\) in state_dict: \"module\.", "device type could not be determined")
SOURCES = ("https://github.com/huggingface/transformers/issues/7976",)
_WRAPPERS = ("torch.nn.DataParallel", "torch.nn.parallel.DataParallel")
_PREFIX = "module."


@on_source(phase="placement", after="cuda-timing")
def spread_over_gpus(evidence: Evidence) -> Findings:
    program = evidence.program
    for call in program.calls("torch.nn.parallel.data_parallel"):
        module, inputs = tree.argument(call, 0, "module"), tree.argument(call, 1, "inputs")
        if module and inputs and gpu.is_reached(program, call):
            given = ("*" if isinstance(program.value(inputs), ast.Tuple) else "") + tree.text(inputs)
            if extra := tree.argument(call, 5, "module_kwargs"):
                given += f", **{tree.operand(extra)}"
            edit = Editor(evidence)
            edit.replace(call, f"{tree.operand(module)}({given})")
            cause = f"`{tree.brief(call)}` splits a batch over GPUs, and a TPU runtime has none."
            yield evidence.finding(
                call, "There are no GPUs to share the work", cause, edit.fix("Call the module.")
            )
    for call in program.calls(*_WRAPPERS):
        runs_now = evidence.namespace is not None and tree.cell_of(call).key == program.cell.key
        on_one_core = runs_now and evidence.options.cores == "one" and placement.uses_xla(evidence)
        if on_one_core and gpu.is_reached(program, call):
            cause = (
                f"Without GPUs `{tree.brief(call)}` only calls its module. It stays, so `.module` and "
                "checkpoints keep working. `--cores all` spreads the batch over a TPU's cores."
            )
            yield evidence.finding(call, "DataParallel uses one core", cause)


def _skips_a_wrapper(program: Program) -> bool:
    return any(not gpu.is_reached(program, call) for call in program.calls(*_WRAPPERS))


@on_error(r"object has no attribute 'module'", on_cpu_too=True)
def missing_wrapper(evidence: Evidence) -> Findings:
    node, skipped = evidence.site.node, _skips_a_wrapper(evidence.program)
    if skipped and isinstance(node, ast.Attribute) and objects.is_module(evidence.value(node.value)):
        edit, model = Editor(evidence), tree.text(node.value)
        edit.require(effects.of(evidence, node.value).only())  # it is written twice
        edit.replace(node, f'getattr({model}, "module", {model})')
        cause = f"`{tree.brief(node.value)}` gets its `DataParallel` wrapper only where there are GPUs."
        yield evidence.finding(
            node, "The model is not wrapped", cause, edit.fix("Unwrap it only if it is wrapped.")
        )


@on_error(MESSAGES[0], needs="torch")
def refused_keys(evidence: Evidence) -> Findings:
    yield from _renamed(evidence, evidence.site.node, has_run=False)


def _lenient_loads(program: Program) -> list[ast.Call]:
    loads = program.methods("load_state_dict")
    return [call for call in loads if tree.constant(tree.argument(call, 1, "strict")) is False]


@on_leave(_lenient_loads, needs="torch")
def ignored_keys(evidence: Evidence, node: ast.AST) -> Findings:
    yield from _renamed(evidence, node, has_run=True)


def _renamed(evidence: Evidence, call: ast.AST, has_run: bool) -> Findings:
    if not isinstance(call, ast.Call) or tree.method_name(call) != "load_state_dict":
        return
    given = tree.argument(call, 0, "state_dict")
    model, saved = evidence.value(tree.receiver(call)), evidence.value(given)
    if not (given and objects.is_module(model) and isinstance(saved, Mapping)):
        return
    wanted = model.state_dict().keys()
    strip = all(key.startswith(_PREFIX) for key in saved)
    renamed: dict[str, Any] = {
        (k.removeprefix(_PREFIX) if strip else _PREFIX + k): v for k, v in saved.items()
    }
    if wanted & saved.keys() or not (wanted & renamed.keys() if has_run else wanted == renamed.keys()):
        return
    edit = Editor(evidence)
    if has_run and not (strip and _skips_a_wrapper(evidence.program)):
        edit.require(no("the call has loaded nothing so far, with or without a GPU"))
    key = f'key.removeprefix("{_PREFIX}")' if strip else f'"{_PREFIX}" + key'
    edit.replace(given, f"{{{key}: value for key, value in {tree.operand(given)}.items()}}")

    def load() -> None:
        model.load_state_dict(renamed, strict=False)

    wrapped, bare = ("the checkpoint", "the model") if strip else ("the model", "the checkpoint")
    cause = f"`DataParallel` put `{_PREFIX}` before each key of {wrapped} and not of {bare}."
    summary = "Rename the keys as they are loaded."
    fix = edit.fix(summary, live=load) if has_run else edit.fix(summary, retry=-1)
    yield evidence.finding(call, "The checkpoint's keys do not match", cause, fix)
