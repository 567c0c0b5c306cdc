"""Records each training step at torch's global hooks, so it sees a library's loop as it sees the user's.

A run may follow the records of another. It then goes on from the other's layer outputs, gradients and buffers, once
its own are recorded and if they are near. So rounding neither grows with depth and time, nor flips a ReLU or the sign
of Adam's step, and each difference shows where it arises.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils.parametrize import ParametrizationList
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from portnb.live import objects
from portnb.verify import backward, comparison, copies, kinds
from portnb.verify.names import Names
from portnb.verify.record import Record, Tensors

_MOST_OUTPUTS = 8  # tensors of one call
_MOST_ELEMENTS = 2**26  # in the outputs of one step
_LARGE_BATCH = 16  # values in a channel, from which on XLA's biased running variance is let pass


class Recorder:
    """`by_hand` says whether no optimizer will update these weights. `leader` gives the other run's records."""

    def __init__(
        self,
        variables: Callable[[], Mapping[str, Any]],
        by_hand: Callable[[list[Any]], bool],
        finished: Callable[[Record], None],
        leader: Callable[[int], Record | None],
    ):
        self.cell = 0
        self._names, self._by_hand = Names(variables), by_hand
        self._finished, self._leader_of = finished, leader
        self._awaited: tuple[Record, Tensors] | None = None  # a step whose update by hand is still to come
        self._stepping: Any = None
        self._index = -1
        self._begin()

    def _begin(self) -> None:
        self._index += 1
        self._record, self._leader = Record(), self._leader_of(self._index)
        self._calls: Counter[str] = Counter()
        self._layers: dict[Any, str] = {}
        self._weight_makers: set[Any] = (
            set()
        )  # a weight that they give may be compared exactly with its parts
        self._leaves: list[Any] = []
        self._weights: Tensors = {}
        self._room = _MOST_ELEMENTS

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._calling),
            register_module_forward_hook(self._called),
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
            backward.watched(self._differentiated),
        ):
            yield

    def settle(self) -> None:
        """A cell has ended."""
        self._stepping = None
        self._end_update_by_hand()
        self._read(self._record.outputs, self._record.losses)

    def close(self) -> None:
        """The run has ended. What it did after its last update becomes a record too."""
        self.settle()
        if self._record.outputs or self._record.losses:
            self._take_gradients(self._leaves, {})
            self._finished(self._end())

    def _calling(self, module: Any, inputs: Any) -> None:
        if not _is_plain_call() or not _has_identity(module):
            return
        # A loader may take more of the random stream on one device, before an evaluation and again after it.
        learns = torch.is_grad_enabled() and module.training
        if learns not in self._record.random_states:
            if self._leader and learns in self._leader.random_states:
                torch.set_rng_state(self._leader.random_states[learns])
            self._record.random_states[learns] = torch.get_rng_state()
        self._layers.setdefault(module, self._names.of_module(module))
        if isinstance(module, ParametrizationList):
            self._weight_makers.update(module.modules())

    def _called(self, module: Any, inputs: Any, output: Any) -> Any:
        if not _is_plain_call() or not _has_identity(module) or module not in self._layers:
            return None
        record, name = self._record, self._layers[module]
        if isinstance(module, _BatchNorm) and module.training and inputs:
            count = inputs[0].numel() // max(module.num_features, 1)
            if count >= _LARGE_BATCH:
                key = f"{name}.running_var"
                record.slack[key] = max(record.slack.get(key, 0), 1 / count)
        self._calls[name] += 1
        call = comparison.call_suffix(self._calls[name])
        for part, tensor in _returned(output):
            self._room -= tensor.numel()
            self._note(tensor)
            if self._room >= 0:
                record.outputs[name + part + call] = tensor.detach().clone()
                record.cells[name + part + call] = self.cell
                record.learning |= {name + part + call} if module.training and tensor.requires_grad else set()
        theirs = self._leader and self._leader.outputs.get(name + call)
        is_layer = any(p is not None for p in getattr(module, "_parameters", {}).values())
        if (
            theirs is None
            or not is_layer
            or module in self._weight_makers
            or name + call not in record.outputs
        ):
            return None
        return _following(output, theirs)

    def _differentiated(self, roots: list[Any], given: Mapping[Any, Any], builds_graph: bool) -> None:
        if not _is_plain_call():
            return
        self._end_update_by_hand()
        for root in roots:
            name = "the loss" + comparison.call_suffix(len(self._record.losses) + 1)
            self._record.losses[name], self._record.cells[name] = root.detach().clone(), self.cell
            self._note(root)
        leaves = [tensor for tensor in given if tensor.is_leaf] if given else backward.leaves(roots)
        if not given and any("Checkpoint" in node.name() for node in backward.nodes(roots)):
            called = (weight for layer in self._layers for weight in layer.parameters(recurse=False))
            leaves += [weight for weight in called if weight.grad is not None]  # the graph hides them
        self._leaves = list(dict.fromkeys([*self._leaves, *leaves]))
        if leaves and not builds_graph and self._stepping is None and self._by_hand(leaves):
            self._take_gradients(self._leaves, given)
            weights = self._weights
            self._awaited = self._end(), weights

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if self._stepping is not None:  # one optimizer may wrap another
            return None
        self._end_update_by_hand()
        self._stepping = optimizer
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": partial(self._evaluate, kwargs["closure"])}
        if args[1:] and callable(args[1]):
            return (args[0], partial(self._evaluate, args[1]), *args[2:]), kwargs
        self._take_optimizers_gradients()
        return None

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._record.evaluations += 1
        if self._record.evaluations == 1:
            self._take_optimizers_gradients()
        return loss

    def _take_optimizers_gradients(self) -> None:
        held = objects.tensors_in(self._stepping)
        learning = [weight for weight in held if weight.grad is not None]
        # If the optimizer holds none of what has a gradient, the record has to show that.
        self._take_gradients(learning or self._leaves, {})
        own = set(held)
        self._record.held = {name for name, weight in self._weights.items() if weight in own}

    def _take_gradients(self, weights: list[Any], given: Mapping[Any, Any]) -> None:
        record, self._weights = self._record, self._names.of_weights(weights)
        real = {name: given.get(weight, weight.grad) for name, weight in self._weights.items()}
        real = {name: gradient for name, gradient in real.items() if gradient is not None}
        record.gradients = {name: g.to_dense() if g.is_sparse else g for name, g in real.items()}
        record.before = dict(self._weights)
        for weight in weights:
            self._note(weight)
        self._read(record.outputs, record.losses, record.gradients, record.before)
        # XLA would compute them again for the update, and round a gradient of zero in another way.
        kept = {name: gradient for name, gradient in record.gradients.items() if real[name].is_xla}
        kept |= comparison.near_gradients(record, self._leader) if self._leader else {}
        for name, gradient in kept.items():
            if not real[name].is_sparse:
                _overwrite(real[name], gradient)

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if optimizer is self._stepping:
            self._stepping, self._record.stepped = None, True
            self._record.after = dict(self._weights)
            self._finished(self._end())

    def _end(self) -> Record:
        record, buffers = self._record, self._buffers()
        record.buffers, record.cell = dict(buffers), self.cell
        self._read(record.outputs, record.losses, record.after, record.buffers)
        for name, theirs in self._leader.buffers.items() if self._leader else ():
            if name in buffers and comparison.is_near(record.buffers[name], theirs):
                _overwrite(buffers[name], theirs)
        self._begin()
        return record

    def _buffers(self) -> Tensors:
        return {
            f"{name}.{key}": buffer
            for layer, name in self._layers.items()
            for key, buffer in layer.named_buffers(recurse=False)
            if is_readable(buffer) and buffer.numel() <= _MOST_ELEMENTS and not buffer.requires_grad
        }

    def _end_update_by_hand(self) -> None:
        if self._awaited is None:
            return
        (record, weights), self._awaited = self._awaited, None
        now = self._names.weights()  # the update may have put a new tensor in the place of the old
        record.after = {name: now.get(name, weight) for name, weight in weights.items()}
        self._read(record.after)
        record.stepped = any(not record.after[name].equal(old) for name, old in record.before.items())
        self._finished(record)

    def _note(self, tensor: Any) -> None:
        self._record.dtypes.add(str(tensor.dtype))
        self._record.devices.add(tensor.device.type)

    @staticmethod
    def _read(*groups: Tensors) -> None:
        """Replace tensors by copies on the CPU, with one run of the device."""
        values = iter(copies.to_host([tensor for group in groups for tensor in group.values()]))
        for group in groups:
            group.update({name: next(values) for name in group})


def _is_plain_call() -> bool:
    """Not in a loader's worker, in traced or transformed code, or when a checkpointed layer runs again."""
    return not (
        torch.utils.data.get_worker_info()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or backward.is_running()
        or backward.is_scanning()
    )


def _has_identity(module: Any) -> bool:
    """The hash of a torchmetrics metric changes as it is updated, so its calls cannot be counted."""
    return type(module).__hash__ is object.__hash__


def is_readable(value: Any) -> bool:
    plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return (
        plain
        and value.layout == torch.strided
        and not (value.is_nested or value.is_meta or value.is_quantized)
    )


def _overwrite(tensor: Any, values: Any) -> None:
    """Autograd must not notice: a graph that is still to be differentiated may have saved the tensor."""
    unseen = torch.autograd._unsafe_preserve_version_counter
    with torch.no_grad(), torch.inference_mode() if tensor.is_inference() else unseen(tensor):
        tensor.copy_(values.to(tensor.dtype).to(tensor.device))


def _following(ours: Any, theirs: Any) -> Any:
    """`ours` with the values of `theirs` if they are near, and its own gradient. The device is not waited for."""
    if ours.shape != theirs.shape or not (ours.is_floating_point() and ours.numel()):
        return None
    limit = torch.tensor(comparison.NEAR * comparison.largest(theirs)).to(ours.device)
    difference = theirs.to(ours.dtype).to(ours.device) - ours.detach()
    return ours + torch.where(difference.abs().max() <= limit, difference, torch.zeros_like(difference))


def _returned(output: Any, part: str = "", depth: int = 3) -> list[tuple[str, Any]]:
    """The tensors in a module's output, each with the way to it."""
    if torch.is_tensor(output):
        return [(part, output)] if is_readable(output) else []
    if isinstance(output, (list, tuple)):
        parts = {f"[{index}]": value for index, value in enumerate(output[:_MOST_OUTPUTS])}
    else:
        fields = output if isinstance(output, Mapping) else kinds.fields_of(output)
        parts = {} if objects.is_module(output) else {f"[{key!r}]": value for key, value in fields.items()}
    found = (
        pair for key, value in parts.items() if depth for pair in _returned(value, part + key, depth - 1)
    )
    return list(found)[:_MOST_OUTPUTS]
