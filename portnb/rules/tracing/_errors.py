"""The tracers' errors, and the `Tracing` that one came out of."""

from __future__ import annotations

import ast
import inspect
from typing import Any

from portnb.live import frames
from portnb.rules import MISSING, Evidence
from portnb.rules.tracing._calls import Kind, Tracing

CHECK_FAILED = r"Graphs differed across invocations|Tensor-valued Constant nodes differed"
NEEDS_GRAD = r"Cannot insert a Tensor that requires grad as a constant"
UNKNOWN_LAYER = r"is not part of the active trace"
DATA_DEPENDENT = (
    r"GuardOnDataDependentSymNode|data-dependent expression|Data-dependent (branching|jump)"
    r"|Dynamic control flow is not supported"
    r"|Unsupported.*(Tensor\.item|[Dd]ynamic shape operator|[Dd]ata dependent op)"
)


def _name(frame: Any) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"


def library_frames(evidence: Evidence) -> dict[str, Any]:
    """The frames that an error came through, by dotted name. Of those with one name, the outermost."""
    through = reversed(evidence.raised_through)
    return {_name(frame): frame for frame in through}


def failed(evidence: Evidence, *kinds: Kind) -> Tracing | None:
    """The tracing that an error came out of, if it is of one of these kinds."""
    sites, site = {site.frame: site for site in evidence.stack}, None
    for frame in evidence.raised_through:
        site = sites.get(frame, site)
        if site and frame not in sites and (tracing := _entered(evidence, site.node, frame)):
            return tracing if tracing.kind in kinds else None
    return None


def _entered(evidence: Evidence, node: ast.AST, frame: Any) -> Tracing | None:
    name = _name(frame)
    if not name.startswith("torch."):
        return None
    given = frames.locals_of(frame)
    settings = {"strict": given.get("strict", True), "checked": given.get("check_trace", True)}
    if name == "torch.utils.tensorboard._pytorch_graph.graph":
        return Tracing(
            evidence, "graph", node, given["model"], given["args"], strict=given["use_strict_trace"]
        )
    if name == "torch.jit._trace.trace":
        inputs = given["example_inputs"], given["example_kwarg_inputs"] or {}
        return Tracing(evidence, "trace", node, given["func"], *inputs, **settings)
    if name == "torch.jit._trace.trace_module" and isinstance(given["inputs"], dict) and given["inputs"]:
        method = given.get("method_name") or next(iter(given["inputs"]))
        return Tracing(evidence, "trace", node, given["mod"], given["inputs"][method], {}, method, **settings)
    if name == "torch.export.export":
        return Tracing(evidence, "export", node, given["mod"], given["args"], given["kwargs"] or {})
    if name.startswith("torch._dynamo.eval_frame.") and isinstance(node, ast.Call):
        return _compiled(evidence, node)
    return None


def _compiled(evidence: Evidence, call: ast.Call) -> Tracing | None:
    arguments: list[Any] = []
    keywords: dict[str, Any] = {}
    for node in call.args:
        starred = isinstance(node, ast.Starred)
        value = evidence.value(node.value if isinstance(node, ast.Starred) else node)
        arguments += (value if isinstance(value, (tuple, list)) else [MISSING]) if starred else [value]
    for word in call.keywords:
        value = evidence.value(word.value)
        keywords |= {word.arg: value} if word.arg else value if isinstance(value, dict) else {"": MISSING}
    subject = evidence.value(call.func)
    if any(value is MISSING for value in (subject, *arguments, *keywords.values())):
        return None
    subject = getattr(subject, "_orig_mod", subject)
    subject = inspect.unwrap(subject) if inspect.isfunction(subject) else subject
    return Tracing(evidence, "compile", call, subject, tuple(arguments), keywords)
