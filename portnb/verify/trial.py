"""Runs one step on copies, and records its outputs, loss, gradients and weights on the CPU."""

from __future__ import annotations

import contextlib
import io
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from portnb.facts.placement import ACCELERATORS
from portnb.live import objects
from portnb.verify import copies, kinds
from portnb.verify.region import Region
from portnb.verify.tape import Player

END = f"{objects.HIDDEN}end"  # a function that ends the step, in place of `return`
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MOST_OUTPUTS = 8  # tensors of one call
_RANDOM = re.compile(
    r"\w*dropout\w*|rand(n|int|perm)?(_like)?|normal|bernoulli|multinomial|poisson|binomial|gumbel_softmax"
    r"|rrelu|_standard_gamma|_sample_dirichlet"
)
_RANDOM_IN_PLACE = re.compile(r"(\w*normal|\w*uniform|bernoulli|exponential|random|cauchy|geometric)_")
_IN_PLACE = re.compile(r"[a-z]\w*[a-z]_|__(setitem|i(add|sub|mul|truediv|and|or))__")
_SCANNED = (
    "torch_xla.experimental.gru"  # its GRU fails on the CPU, and kills the process while it is recorded
)
_ELSEWHERE = re.compile(rf"({'|'.join(ACCELERATORS)}|xla)(:\d+)?")


@dataclass
class Record:
    outputs: list[tuple[Any, Any]] = field(default_factory=list)  # by module, in the order that they finished
    losses: list[Any] = field(default_factory=list)
    gradients: dict[Any, Any] = field(default_factory=dict)  # by parameter, and in the end by its name
    before: dict[Any, Any] = field(default_factory=dict)
    after: dict[Any, Any] = field(default_factory=dict)
    held: set[Any] = field(default_factory=set)  # the parameters of the optimizers that took a step
    stepped: bool = False
    drew: bool = False  # random numbers, from the CPU's generator
    silenced: bool = False  # dropout inside a fused layer was switched off
    unscanned: bool = False  # torch's own GRU stood in for torch-xla's
    normalised: bool = False  # there is a running variance, which is left out
    replayed: list[str] = field(default_factory=list)  # the calls that were answered from the real step
    unhooked: bool = False  # a library's hooks, which would report to its real objects, were left out
    dtypes: set[torch.dtype] = field(default_factory=set)
    devices: set[str] = field(default_factory=set)


class _Ended(BaseException):
    pass


def _end(*ignored: Any) -> NoReturn:
    raise _Ended


class _Comparable(TorchFunctionMode):
    """Draws every random number on the CPU, so that both runs get the same. May keep everything there."""

    def __init__(self, record: Record, player: Player, differentiated: Callable[[Any], None]):
        super().__init__()
        self.record, self.on_cpu, self.differentiated = record, player.on_cpu, differentiated
        self.is_differentiating = False
        self.real = set(map(_memory, filter(torch.is_tensor, player.tape.real.values()))) - {0}

    @contextlib.contextmanager
    def _differentiating(self) -> Iterator[None]:
        """A mode is off in a backward pass, where a checkpointed layer draws its numbers a second time."""

        def enter(*ignored: Any) -> None:
            self.__enter__()

        def leave(*ignored: Any) -> None:
            self.__exit__(None, None, None)

        was, self.is_differentiating = self.is_differentiating, True
        try:
            with (
                register_module_forward_pre_hook(enter),
                register_module_forward_hook(leave, always_call=True),
            ):
                yield
        finally:
            self.is_differentiating = was

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "backward" or function is torch.autograd.grad:
            self.record.losses += objects.tensors_in(args[0])
            with self._differentiating():
                result = function(*args, **kwargs)
            self.differentiated(None if result is None else zip(args[1], result, strict=False))
            return result
        if self.real and args and _IN_PLACE.fullmatch(name) and _memory(args[0]) in self.real:
            return None if name == "__setitem__" else args[0]  # it is the user's own, too large to copy
        if self.on_cpu:
            if name in ("cuda", "pin_memory"):
                return args[0]
            args = tuple(map(_to_cpu, args)) if name in ("to", "_parse_to") else args
            kwargs |= {"device": "cpu"} if kwargs.get("device") is not None else {}
        if name == "scaled_dot_product_attention" and (kwargs.pop("dropout_p", 0) or any(args[4:5])):
            args, self.record.silenced = (*args[:4], 0.0, *args[5:])[: len(args)], True
        if _RANDOM_IN_PLACE.fullmatch(name):
            self.record.drew = True
            tensor = args[0] if args else kwargs.pop("tensor")  # `nn.init` passes it by name
            blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            rest, kwargs = tree_map(_drawable, (args[1:], kwargs))
            with torch.no_grad():
                return tensor.copy_(function(blank, *rest, **kwargs))
        if not _RANDOM.fullmatch(name):
            return function(*args, **kwargs)
        self.record.drew |= kwargs.get("training", True) and (torch.is_tensor(p := kwargs.get("p")) or p != 0)
        tensors = objects.tensors_in([args, kwargs])
        device = kwargs.pop("device", None) or next((tensor.device for tensor in tensors), "cpu")
        moved, kwargs = tree_map(_drawable, (args, kwargs))
        result = function(*moved, **kwargs).to(device)
        return args[0].copy_(result) if kwargs.get("inplace") and result is not args[0] else result


def _drawable(value: Any) -> Any:
    """Numbers are drawn in the order of memory, and only the CPU has tensors that are not contiguous."""
    return value.cpu().contiguous() if torch.is_tensor(value) else value


def _memory(value: Any) -> int:
    dense = torch.is_tensor(value) and value.is_cpu and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if dense else 0


def _to_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, (str, torch.device)) and _ELSEWHERE.fullmatch(str(value)) else value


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
    nudge: Callable[[Any], Any] | None,
) -> Record:
    """`variables` gives the copies, and what the step has assigned so far."""
    record, start = Record(), _learners(variables())
    _make_comparable(record, variables())
    if nudge:
        for weight in start.values():
            weight.data = nudge(weight.data)
    # A clone on XLA would share the weight's buffer, which the next sync gives to the new weight.
    record.before = dict(zip(start.values(), copies.to_host(list(start.values())), strict=True))

    def finished(module: Any, inputs: Any, output: Any) -> None:
        if not mode.is_differentiating:
            record.outputs += [
                ((module, part), tensor.detach().clone()) for part, tensor in _returned(output)
            ]

    def stepping(optimizer: Any, *arguments: Any) -> None:
        own = objects.tensors_in(optimizer)
        record.stepped = True
        record.held.update(own)
        record.before |= {p: objects.copy_to(p) for p in own if p not in record.before}
        _keep_gradients(
            record, [p for p in _learners(variables()).values() if p not in record.gradients] + own
        )

    def differentiated(pairs: Any) -> None:
        """With no optimizer, the user's own update is about to clear the gradients."""
        if region.steps:
            return
        if pairs is None:
            _keep_gradients(record, list(_learners(variables()).values()))
        record.gradients |= {p: grad.detach().clone() for p, grad in pairs or () if grad is not None}

    mode, silence = _Comparable(record, player, differentiated), io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.enter_context(register_module_forward_hook(finished))
        stack.enter_context(register_optimizer_step_pre_hook(stepping))
        if region.once:
            stack.enter_context(register_optimizer_step_post_hook(_end))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(contextlib.redirect_stdout(silence))
        stack.enter_context(contextlib.redirect_stderr(silence))
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(mode)
        stack.enter_context(contextlib.suppress(_Ended))
        scope[END] = _end
        exec(code, scope)
    record.replayed = list(player.replayed)
    return _named(record, start, variables(), player)


def _make_comparable(record: Record, variables: Mapping[str, Any]) -> None:
    for layer in (layer for model in objects.modules(variables).values() for layer in model.modules()):
        if any(kind.__module__ == _SCANNED for kind in type(layer).__mro__):
            if type(layer).__module__ != _SCANNED:
                raise TypeError(f"`{type(layer).__name__}` is built on torch-xla's GRU")
            layer.__class__, record.unscanned = torch.nn.modules.rnn.GRU, True
        if isinstance(layer, (torch.nn.MultiheadAttention, torch.nn.RNNBase)) and layer.dropout:
            layer.dropout, record.silenced = 0.0, True
        for hooks in (vars(layer).get(kind, {}) for kind in _HOOKS):
            for key, hook in list(hooks.items()):
                hook = kinds.unwrapped(kinds.fields_of(hook).get("hook", hook))
                if kinds.calls_outside(hook) and not str(getattr(hook, "__module__", "")).startswith(
                    "transformers."
                ):
                    del hooks[key]
                    record.unhooked = True


def _returned(output: Any, part: str = "", depth: int = 3) -> list[tuple[str, Any]]:
    """The tensors in a module's output, each with the way to it."""
    if torch.is_tensor(output):
        return [] if output.is_nested or output.layout != torch.strided else [(part, output)]
    if isinstance(output, (list, tuple)):
        parts = {f"[{index}]": value for index, value in enumerate(output[:_MOST_OUTPUTS])}
    else:
        fields = output if isinstance(output, Mapping) else kinds.fields_of(output)
        parts = (
            {f"[{key!r}]": value for key, value in fields.items()} if not objects.is_module(output) else {}
        )
    found = (
        pair for key, value in parts.items() if depth for pair in _returned(value, part + key, depth - 1)
    )
    return list(found)[:_MOST_OUTPUTS]


def _keep_gradients(record: Record, parameters: list[Any]) -> None:
    """A parameter's gradient counts as its own optimizer sees it, or else as it first was."""
    for parameter in parameters:
        if parameter.grad is not None:
            gradient = parameter.grad.detach()
            record.gradients[parameter] = gradient.to_dense() if gradient.is_sparse else gradient.clone()


def _learners(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Each tensor that can learn, once, by name."""
    names: dict[Any, str] = {}
    found = list(objects.survey(dict(sorted(variables.items())), depth=5))
    for path, value in found:
        for name, parameter in value.named_parameters() if objects.is_module(value) else ():
            names.setdefault(parameter, f"{path}.{name}")
    for path, value in found:
        if objects.is_tensor(value) and value.is_leaf and value.requires_grad:
            names.setdefault(value, path)
    for path, value in found:
        for index, parameter in enumerate(objects.tensors_in(value) if objects.is_optimizer(value) else ()):
            names.setdefault(parameter, f"parameter {index} of {path}")
    return {name: p for p, name in names.items() if not torch.nn.parameter.is_lazy(p)}


def _named(record: Record, start: dict[str, Any], variables: Mapping[str, Any], player: Player) -> Record:
    now, layers = _learners(variables), dict[Any, str]()
    for path, model in objects.modules(dict(sorted(variables.items()))).items():
        for name, layer in model.named_modules():
            layers.setdefault(layer, f"{path}.{name}".rstrip("."))
    old = set(start.values())
    learners = start | {name: p for name, p in now.items() if p not in old and name not in start}
    if record.losses:  # else the gradients are an earlier step's
        _keep_gradients(record, [p for p in learners.values() if p not in record.gradients])
    used = {name: p for name, p in learners.items() if p in record.gradients or p in record.held}
    ran = dict.fromkeys(module for (module, _), _ in record.outputs)
    means = {
        f"{layers[m]}.running_mean": m.running_mean
        for m in ran
        if m in layers and getattr(m, "running_mean", None) is not None
    }
    outputs = [(layers.get(m, type(m).__name__) + part, tensor) for (m, part), tensor in record.outputs]
    # Without modules, the outputs are what the step has computed from its weights.
    outputs = outputs or [
        (n, v) for n, v in variables.items() if torch.is_tensor(v) and v.grad_fn is not None
    ]
    tensors = [tensor for _, tensor in outputs] + record.losses + list(used.values())
    record.dtypes, record.devices = {t.dtype for t in tensors}, {t.device.type for t in tensors}
    given = [(f"what {name} is given", _as_tensor(value)) for name, value in player.given if outputs]
    outputs += [(name, tensor) for name, tensor in given if tensor is not None]
    gradients = {name: record.gradients[p] for name, p in used.items() if p in record.gradients}
    # An update by hand may put a new tensor in the place of the old.
    after = {name: p if now.get(name, p) in old else now.get(name, p) for name, p in used.items()} | means
    tensors = [*(tensor for _, tensor in outputs), *record.losses, *gradients.values(), *after.values()]
    values = iter(copies.to_host(tensors))
    record.outputs = [(name, next(values)) for name, _ in outputs]
    record.losses = [next(values) for _ in record.losses]
    record.gradients = {name: next(values) for name in gradients}
    record.after = {name: next(values) for name in after}
    record.before = {name: record.before.get(p, record.after[name]) for name, p in used.items()}
    record.held = {name for name, p in used.items() if p in record.held}
    record.stepped |= any(not before.equal(record.after[name]) for name, before in record.before.items())
    record.normalised = bool(means)
    return record


def _as_tensor(value: Any) -> Any:
    if torch.is_tensor(value):
        return value
    if type(value) in (int, float, list) or objects.is_instance(value, "numpy.ndarray", "numpy.generic"):
        with contextlib.suppress(Exception):
            return torch.tensor(value)
    return None
