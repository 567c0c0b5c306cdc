"""Runs one step on copies, and records its outputs, loss, gradients and weights on the CPU."""

from __future__ import annotations

import contextlib
import io
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from portnb.live import objects
from portnb.rules.placement import ACCELERATORS

_RANDOM = re.compile(r"\w*dropout\w*|rand\w*|normal|bernoulli|multinomial|poisson|gumbel_softmax|rrelu")
_RANDOM_IN_PLACE = ("normal_", "uniform_", "bernoulli_", "exponential_", "random_")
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
    held: set[str] = field(default_factory=set)  # the parameters of the optimizers that took a step
    stepped: bool = False
    drew: bool = False  # random numbers, from the CPU's generator
    silenced: bool = False  # dropout inside a fused layer was switched off
    unscanned: bool = False  # torch's own GRU stood in for torch-xla's
    normalised: bool = False  # there is a running variance, which is left out
    dtypes: set[torch.dtype] = field(default_factory=set)
    devices: set[str] = field(default_factory=set)


class _Comparable(TorchFunctionMode):
    """Draws every random number on the CPU, so that both runs get the same. May keep everything there."""

    def __init__(self, record: Record, on_cpu: bool):
        super().__init__()
        self.record, self.on_cpu = record, on_cpu

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "backward":
            self.record.losses += objects.tensors_in(args[0])
        if self.on_cpu:
            if name in ("cuda", "pin_memory"):
                return args[0]
            args = tuple(map(_to_cpu, args)) if name in ("to", "_parse_to") else args
            kwargs |= {"device": "cpu"} if kwargs.get("device") is not None else {}
        if name == "scaled_dot_product_attention" and (kwargs.pop("dropout_p", 0) or any(args[4:5])):
            args, self.record.silenced = (*args[:4], 0.0, *args[5:])[: len(args)], True
        if name in _RANDOM_IN_PLACE:
            self.record.drew = True
            blank = torch.empty(args[0].shape, dtype=args[0].dtype, device="cpu")
            return args[0].copy_(function(blank, *args[1:], **kwargs))
        if not _RANDOM.fullmatch(name):
            return function(*args, **kwargs)
        self.record.drew |= kwargs.get("training", True) and kwargs.get("p", 1) != 0
        device = kwargs.pop("device", None) or next((t.device for t in objects.tensors_in(args)), "cpu")
        # Numbers are drawn in the order of memory, and only the CPU has tensors that are not contiguous.
        args, kwargs = tree_map(
            lambda value: value.cpu().contiguous() if torch.is_tensor(value) else value, (args, kwargs)
        )
        return function(*args, **kwargs).to(device)


def _to_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, (str, torch.device)) and _ELSEWHERE.fullmatch(str(value)) else value


def run(code: CodeType, namespace: dict[str, Any], on_cpu: bool) -> Record:
    record = Record()
    models = objects.modules(namespace)
    for layer in (layer for model in models.values() for layer in model.modules()):
        if any(kind.__module__ == _SCANNED for kind in type(layer).__mro__):
            if type(layer).__module__ != _SCANNED:
                raise TypeError(f"`{type(layer).__name__}` is built on torch-xla's GRU")
            layer.__class__, record.unscanned = torch.nn.modules.rnn.GRU, True
        if (
            isinstance(layer, (torch.nn.MultiheadAttention, torch.nn.RNNBase))
            and layer.training
            and layer.dropout
        ):
            layer.dropout, record.silenced = 0.0, True

    def finished(module: Any, inputs: Any, output: Any) -> None:
        record.outputs += [(module, tensor.detach().clone()) for tensor in objects.tensors_in(output)[:1]]

    def stepping(optimizer: Any, *arguments: Any) -> None:
        record.stepped = True
        # A clone on XLA would share the weight's buffer, which the next sync gives to the new weight.
        record.before |= {p: _host(p) for p in objects.tensors_in(optimizer) if p not in record.before}
        _keep_gradients(record, [*objects.tensors_in(optimizer), *_learners(namespace).values()], optimizer)

    silence = io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.enter_context(register_module_forward_hook(finished))
        stack.enter_context(register_optimizer_step_pre_hook(stepping))
        stack.enter_context(contextlib.redirect_stdout(silence))
        stack.enter_context(contextlib.redirect_stderr(silence))
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(_Comparable(record, on_cpu))
        exec(code, namespace)
    return _named(record, namespace)


def _keep_gradients(record: Record, parameters: list[Any], optimizer: Any = None) -> None:
    """A parameter's gradient counts as its own optimizer sees it, or else as it first was."""
    own = set(objects.tensors_in(optimizer))
    for parameter in parameters:
        if parameter.grad is not None and (parameter in own or parameter not in record.gradients):
            gradient = parameter.grad.detach()
            record.gradients[parameter] = gradient.to_dense() if gradient.is_sparse else gradient.clone()


def _learners(namespace: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path, value in objects.survey(namespace):
        if objects.is_module(value):
            found |= {f"{path}.{name}": parameter for name, parameter in value.named_parameters()}
        elif objects.is_tensor(value) and value.is_leaf and value.requires_grad:
            found[path] = value
    return found


def _named(record: Record, namespace: Mapping[str, Any]) -> Record:
    learners, layers = _learners(namespace), dict[Any, str]()
    for path, model in objects.modules(namespace).items():
        for name, layer in model.named_modules():
            layers.setdefault(layer, f"{path}.{name}".rstrip("."))
    _keep_gradients(
        record, list(learners.values()) if record.losses else []
    )  # else they are an earlier step's
    used = {name: p for name, p in learners.items() if p in record.gradients or p in record.before}
    record.held = {name for name, p in used.items() if p in record.before}
    ran = dict.fromkeys(module for module, _ in record.outputs)
    means = {
        f"{layers[m]}.running_mean": m.running_mean
        for m in ran
        if m in layers and getattr(m, "running_mean", None) is not None
    }
    record.normalised = bool(means)
    tensors = [tensor for _, tensor in record.outputs] + record.losses + list(used.values())
    record.dtypes, record.devices = {t.dtype for t in tensors}, {t.device.type for t in tensors}
    record.outputs = [
        (layers.get(module, type(module).__name__), _host(tensor)) for module, tensor in record.outputs
    ]
    record.losses = [_host(loss) for loss in record.losses]
    record.gradients = {name: _host(record.gradients[p]) for name, p in used.items() if p in record.gradients}
    record.before = {name: _host(record.before.get(p, p)) for name, p in used.items()}
    record.after = {name: _host(tensor) for name, tensor in (used | means).items()}
    return record


def _host(tensor: Any) -> Any:
    return tensor.detach().to("cpu", copy=True)
