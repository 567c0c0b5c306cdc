"""Lightning is told to use a GPU, or a precision that it refuses on XLA.

Lightning moves the model and the batches and ends each step itself, so portnb changes only its settings.

    -trainer = L.Trainer(accelerator="gpu", precision="16-mixed")
    +trainer = with_xla_autocast(L.Trainer(accelerator="auto", precision="32-true", devices=1), "16-mixed")

`"auto"` takes the TPU where there is one. Lightning counts TPU chips and knows nothing of XLA's CPU backend,
so without a TPU it trains on the plain CPU. It has no mixed precision on XLA, so a pasted function puts
its steps under XLA's autocast. `Fabric` takes the same settings, but runs in float32. `accelerator="cpu"` stays.
The logger's `log_graph` is switched off, since tracing fails on XLA.

The fix is safe for one device. Replacing several, or a strategy for them, changes the size of each step's
batch, so that is only offered.
"""

from __future__ import annotations

import ast
from typing import Any

from portnb.facts import library_objects
from portnb.fixes import wrapping
from portnb.rules import Editor, Evidence, Findings, on_reach, on_source
from portnb.rules.libraries import _settings
from portnb.source import flow, tree

MESSAGES = (
    "No supported gpu backend found",
    "CUDAAccelerator.? can not run on your system",
    r"precision=.* is not supported in XLA",
    "unexpected keyword argument '(gpus|tpu_cores)'",
)
SOURCES = ("https://github.com/Lightning-AI/pytorch-lightning/issues/17927",)
_GPUS = ("gpu", "cuda", "mps")
_MIXED = (16, "16", "16-mixed", "bf16", "bf16-mixed")
_SET = {"accelerator", "precision", "strategy"}
_REMOVED = ("gpus", "tpu_cores")


@on_source(phase="placement")
def trainer_settings(evidence: Evidence) -> Findings:
    for call in library_objects.constructions(evidence, "lightning"):
        yield from live_settings(evidence, call)


@on_reach(
    lambda program: [call for call in _settings.calls(program) if {w.arg for w in call.keywords} & _SET]
)
def live_settings(evidence: Evidence, call: ast.Call) -> Findings:
    is_guarded = flow.is_guarded(evidence.program, call, "MisconfigurationException", "RuntimeError")
    on_cpu = _settings.possible(evidence, call, "accelerator") == ["cpu"]
    if library_objects.made_by(evidence, call) == "lightning" and not (is_guarded or on_cpu):
        yield from _ported(evidence, call)


@on_source(phase="reads")
def logged_graph(evidence: Evidence) -> Findings:
    program = evidence.program
    if not (library_objects.constructions(evidence, "lightning") and library_objects.reaches_xla(evidence)):
        return
    flags = [word.value for word in program.nodes(ast.keyword) if word.arg == "log_graph"]
    flags += [s.value for s in program.nodes(ast.Assign) if getattr(s.targets[0], "attr", "") == "_log_graph"]
    for flag in (flag for flag in flags if tree.constant(flag) is True and not program.has_run(flag)):
        (edit := Editor(evidence)).replace(flag, "False")
        cause = "The logger traces the model for TensorBoard. On XLA that fails, or freezes each convolution."
        yield evidence.finding(
            flag, "Lightning cannot draw the graph on XLA", cause, edit.fix("Do not log it.")
        )


def _ported(evidence: Evidence, call: ast.Call) -> Findings:
    def possible(name: str) -> list[Any]:
        return _settings.possible(evidence, call, name)

    settings: dict[str, str] = {}
    old = next((word for word in call.keywords if word.arg in _REMOVED), None)
    counts = possible(old.arg if old and old.arg else "devices")
    strategies = [name for name in possible("strategy") if name != "auto" and "xla" not in str(name)]
    if any(name in _GPUS for name in possible("accelerator")):
        settings["accelerator"] = '"auto"'
    if any(precision in _MIXED for precision in possible("precision")):
        settings["precision"] = '"32-true"'
    if strategies:
        settings["strategy"] = '"auto"'
    replaces_devices = bool(old or strategies or "accelerator" in settings)
    can_set = tree.keyword(call, "devices") or not tree.unpacks_keywords(call)
    if replaces_devices and can_set and not old and counts != [1]:
        settings["devices"] = "1"
    edit = _settings.change(evidence, call, settings)
    if old:
        edit.replace(old, "devices=1")
        settings["devices"] = "1"
    if not settings:
        return
    summary = f"Set {_settings.listed(settings)}."
    if "precision" in settings and any(
        c.endswith(".Trainer") for c in library_objects.lineage(evidence, call.func)
    ):
        wrapping.wrap(edit, call, _settings.AUTOCAST, tree.argument(call, None, "precision"))
        summary += " Use XLA's autocast, in bfloat16."
    if replaces_devices and any(map(_is_several, counts)):
        fix = edit.offer(
            summary, "One core takes the place of several devices, so each step sees a smaller batch."
        )
    else:
        fix = edit.fix(summary)
    cause = f"`{tree.brief(call)}` has settings that Lightning refuses on a TPU runtime."
    if evidence.program.has_run(call):
        cause += " The trainer that this made keeps its old settings until its cell runs again."
    yield evidence.finding(call, "Lightning is set up for a GPU", cause, fix)


def _is_several(devices: object) -> bool:
    if isinstance(devices, str):
        devices = int(devices) if devices.isdigit() else devices.strip(",").split(",")
    return (
        len(devices) > 1 if isinstance(devices, (list, tuple)) else isinstance(devices, int) and devices > 1
    )
