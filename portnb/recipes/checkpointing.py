"""Activation checkpointing on the XLA device."""

import sys
import typing

import torch.utils.checkpoint


def checkpoint_on_xla(
    function: typing.Callable,
    *args: typing.Any,
    stock: typing.Callable = torch.utils.checkpoint.checkpoint,
    **kwargs: typing.Any,
) -> typing.Any:
    """torch's `checkpoint`, with XLA's random state and autocast, and a barrier that keeps the saving."""
    import torch_xla.core.xla_model as xm

    trees = torch.utils._pytree
    own = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")
    options = {name: kwargs.pop(name) for name in own if name in kwargs}
    inputs = [x for x in trees.tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.device.type == "xla"]
    if not inputs:
        return stock(function, *args, **options, **kwargs)
    is_reentrant = options.get("use_reentrant") is not False
    if is_reentrant and not any(torch.is_tensor(x) and x.requires_grad for x in args):
        return torch.no_grad()(function)(*args, **kwargs)  # as in torch, its weights then get no gradient
    seed, hooks, gradients = xm.get_rng_state(), None, list[torch.Tensor]()
    autocast = torch.autocast("xla", torch.get_autocast_dtype("xla"), torch.is_autocast_enabled("xla"))

    def run() -> typing.Any:
        if hooks is None:
            return function(*args, **kwargs)
        # Without the barrier XLA would see the same work twice, and keep the first pass's activations.
        copies = {x: x.detach().clone() for x in inputs}
        xm.optimization_barrier_([*copies.values(), *gradients])
        gradients.clear()
        for hook in hooks:
            hook.remove()
        for x in inputs:
            copies[x].requires_grad_(x.requires_grad)
        positional, named = trees.tree_map_only(torch.Tensor, lambda x: copies.get(x, x), (args, kwargs))
        with xm.fork_rng(), autocast:
            xm.set_rng_state(seed)
            return function(*positional, **named)

    result = stock(run, **options | {"use_reentrant": False})
    outputs = [
        y for y in trees.tree_leaves(result) if torch.is_tensor(y) and y.device.type == "xla" and y.grad_fn
    ]
    hooks = [y.register_hook(lambda g: None if g is None else gradients.append(g)) for y in outputs]
    return result


def use_xla_checkpoints() -> None:
    """Libraries call torch's `checkpoint`, which fails on XLA. From here on they call the one above."""
    stock = torch.utils.checkpoint.checkpoint
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("checkpoint") is stock:
            vars(module)["checkpoint"] = checkpoint_on_xla


def checkpoint_sequential_on_xla(
    functions: typing.Iterable,
    segments: int,
    input: typing.Any,
    use_reentrant: bool | None = None,
    **kwargs: typing.Any,
) -> typing.Any:
    """`checkpoint_sequential` on XLA. As in torch, the last segment keeps its activations."""
    layers = list(functions)
    size = len(layers) // segments

    def run(value: typing.Any, start: int, end: int) -> typing.Any:
        for layer in layers[start:end]:
            value = layer(value)
        return value

    last = size * (segments - 1)
    for start in range(0, last, size):
        input = checkpoint_on_xla(run, input, start, start + size, use_reentrant=use_reentrant, **kwargs)
    return run(input, last, len(layers))
