"""Tracing a model without changing it."""

import contextlib
import typing

import torch


@contextlib.contextmanager
def in_eval_mode(model: torch.nn.Module) -> typing.Iterator[None]:
    """Evaluation mode for a block. Afterwards each layer has the mode that it had."""
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def trace_on_cpu(model: torch.nn.Module, example_inputs: typing.Any, **options: typing.Any) -> typing.Any:
    """`torch.jit.trace` of a CPU copy, since XLA hides convolutions. The trace shares the model's weights."""
    import copy

    tree_map_only = torch.utils._pytree.tree_map_only
    inputs, options = tree_map_only(torch.Tensor, torch.Tensor.cpu, (example_inputs, options))
    traced = torch.jit.trace(copy.deepcopy(model).cpu(), inputs, **options)
    weights = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    for path, tensor in weights:
        *layers, name = path.split(".")
        owner = traced
        for layer in layers:
            owner = getattr(owner, layer)
        setattr(owner, name, tensor)
    return traced


def is_recording() -> bool:
    """Whether a trace, an export or `torch.compile` is recording a graph."""
    return torch.jit.is_tracing() or torch.compiler.is_compiling()


def traceable_if(
    test: typing.Any, then: typing.Callable, otherwise: typing.Callable, operands: tuple = ()
) -> typing.Any:
    """A plain `if`. A graph computes both sides, and no gradient leaves the one that is not taken."""
    if not (is_recording() and torch.is_tensor(test)):
        return then(*operands) if test else otherwise(*operands)
    pytree, test = torch.utils._pytree, test.reshape(()).bool()

    def given(taken: torch.Tensor) -> tuple:
        return pytree.tree_map(lambda x: x.where(taken, x.detach()) if torch.is_tensor(x) else x, operands)

    return pytree.tree_map(lambda a, b: torch.where(test, a, b), then(*given(test)), otherwise(*given(~test)))


def traceable_item(value: typing.Any, kind: type | None = None) -> typing.Any:
    """`value.item()`, or `kind(value)`. In a graph the number stays a tensor, which passes no gradient."""
    if not (is_recording() and torch.is_tensor(value)):
        return kind(value) if kind else value.item()
    is_whole = kind is int or (kind is None and not (value.is_floating_point() or value.is_complex()))
    dtype = torch.int64 if is_whole else torch.promote_types(value.dtype, torch.float32)
    return value.detach().reshape(()).to(dtype, copy=True)


class TensorsOnly(torch.nn.Module):
    """A model that takes and returns only tensors. Its other arguments keep the values given here."""

    def __init__(self, model: typing.Any, /, *args: typing.Any, **kwargs: typing.Any):
        super().__init__()
        self.model, self.training = model, getattr(model, "training", False)
        self.given, self.layout = torch.utils._pytree.tree_flatten((args, kwargs))
        self.example = tuple(value for value in self.given if torch.is_tensor(value))

    def forward(self, *tensors: torch.Tensor) -> typing.Any:
        fresh = iter(tensors)
        values = [next(fresh) if torch.is_tensor(value) else value for value in self.given]
        args, kwargs = torch.utils._pytree.tree_unflatten(values, self.layout)
        results = torch.utils._pytree.tree_leaves(self.model(*args, **kwargs))
        kept = tuple(value for value in results if torch.is_tensor(value))
        return kept[0] if len(kept) == 1 else kept


def two_along_dynamic_axes(example: tuple, shapes: typing.Any) -> tuple:
    """`torch.export` takes a size of 1 for a constant, so each such axis that should vary is doubled."""
    wider = []
    for value, axes in zip(example, shapes.values() if isinstance(shapes, dict) else shapes, strict=False):
        for axis, size in axes.items() if isinstance(axes, dict) else enumerate(axes or ()):
            if isinstance(size, torch.export.Dim) and value.shape[axis] == 1:
                value = torch.cat([value, value], axis)
        wider.append(value)
    return (*wider, *example[len(wider) :])


class NoContext:
    """Stands for an autograd function's `ctx` where only its `forward` runs."""

    needs_input_grad = (False,) * 32

    def __getattr__(self, name: str) -> typing.Callable:
        return lambda *arguments: None
