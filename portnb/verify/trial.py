"""Runs one step on copies, under the recorder."""

from __future__ import annotations

import contextlib
import io
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from portnb.live import objects
from portnb.verify import copies, kinds
from portnb.verify.comparable import Comparable
from portnb.verify.names import Names
from portnb.verify.record import Record
from portnb.verify.recorder import Recorder
from portnb.verify.region import Region
from portnb.verify.tape import Player

END = f"{objects.HIDDEN}end"  # a function that ends the step, in place of `return`
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_IN_PLACE = re.compile(r"[a-z]\w*[a-z]_|__(setitem|i(add|sub|mul|truediv|and|or))__")
_SCANNED = (
    "torch_xla.experimental.gru"  # its GRU fails on the CPU, and kills the process while it is recorded
)


@dataclass
class Trial:
    records: list[Record] = field(default_factory=list)
    drew: bool = False  # random numbers, from the CPU's generator
    silenced: bool = False  # dropout inside a fused layer was switched off
    unscanned: bool = False  # torch's own GRU stood in for torch-xla's
    replayed: list[str] = field(default_factory=list)  # the calls that were answered from the real step
    unhooked: bool = False  # a library's hooks, which would report to its real objects, were left out

    @property
    def dtypes(self) -> set[str]:
        return {dtype for record in self.records for dtype in record.dtypes}

    @property
    def on_xla(self) -> bool:
        return any("xla" in record.devices for record in self.records)


class _Ended(BaseException):
    pass


def _end(*ignored: Any) -> NoReturn:
    raise _Ended


class _OnCopies(Comparable):
    """Drops writes to the user's own tensors, which were too large to copy."""

    def __init__(self, player: Player):
        super().__init__(player.on_cpu)
        self.real = set(map(_memory, filter(torch.is_tensor, player.tape.real.values()))) - {0}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if self.real and args and _IN_PLACE.fullmatch(name) and _memory(args[0]) in self.real:
            return None if name == "__setitem__" else args[0]
        return super().__torch_function__(function, types, args, kwargs)


def _memory(value: Any) -> int:
    dense = torch.is_tensor(value) and value.is_cpu and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if dense else 0


def nudger(size: float) -> Callable[[Any], Any]:
    """Gives a function that moves each element of a tensor by about this share of itself, in new ways each time."""
    generator = torch.Generator().manual_seed(0)
    return lambda tensor: (
        tensor + (size * tensor * torch.randn(tensor.shape, generator=generator)).to(tensor.dtype)
    )


def run(
    code: CodeType,
    scope: dict[str, Any],
    variables: Callable[[], Mapping[str, Any]],
    player: Player,
    region: Region,
    leader: Sequence[Record],
    nudge: Callable[[Any], Any] | None,
) -> Trial:
    """`variables` gives the copies, and what the step has assigned so far."""
    trial, mode, silence = Trial(), _OnCopies(player), io.StringIO()
    _make_comparable(trial, variables())
    if nudge:
        for weight in dict.fromkeys(Names(variables).weights().values()):
            weight.data = nudge(weight.data)
    recorder = Recorder(
        variables, lambda _: not region.steps, trial.records.append, dict(enumerate(leader)).get
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(recorder.watching())
        if region.once:
            stack.enter_context(register_optimizer_step_post_hook(_end))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(contextlib.redirect_stdout(silence))
        stack.enter_context(contextlib.redirect_stderr(silence))
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(mode.applied())
        stack.enter_context(contextlib.suppress(_Ended))
        scope[END] = _end
        exec(code, scope)
    recorder.close()
    trial.drew, trial.silenced, trial.replayed = mode.drew, mode.silenced, list(player.replayed)
    _add_outputs(trial, variables(), player)
    return trial


def _add_outputs(trial: Trial, variables: Mapping[str, Any], player: Player) -> None:
    """What the step gave to the outside, and with no module, what it computed from its weights."""
    trial.records = trial.records or [Record()]
    first, outputs = trial.records[0], {}
    if not first.outputs:
        outputs = {n: v for n, v in variables.items() if torch.is_tensor(v) and v.grad_fn is not None}
    for index, (name, value) in enumerate(player.given if outputs or first.outputs else ()):
        if (tensor := _as_tensor(value)) is not None:
            outputs[f"what {name} is given ({index + 1})"] = tensor
    first.outputs |= zip(outputs, copies.to_host(list(outputs.values())), strict=True)


def _make_comparable(trial: Trial, variables: Mapping[str, Any]) -> None:
    for layer in (layer for model in objects.modules(variables).values() for layer in model.modules()):
        if any(kind.__module__ == _SCANNED for kind in type(layer).__mro__):
            if type(layer).__module__ != _SCANNED:
                raise TypeError(f"`{type(layer).__name__}` is built on torch-xla's GRU")
            layer.__class__, trial.unscanned = torch.nn.modules.rnn.GRU, True
        for hooks in (vars(layer).get(kind, {}) for kind in _HOOKS):
            for key, hook in list(hooks.items()):
                hook = kinds.unwrapped(kinds.fields_of(hook).get("hook", hook))
                if kinds.calls_outside(hook) and not str(getattr(hook, "__module__", "")).startswith(
                    "transformers."
                ):
                    del hooks[key]
                    trial.unhooked = True


def _as_tensor(value: Any) -> Any:
    if torch.is_tensor(value):
        return value
    if type(value) in (int, float, list) or objects.is_instance(value, "numpy.ndarray", "numpy.generic"):
        with contextlib.suppress(Exception):
            return torch.tensor(value)
    return None
