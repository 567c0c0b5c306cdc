"""Activation checkpointing on the XLA device."""

import typing

import torch.utils.checkpoint
import torch_xla.utils.checkpoint


def checkpoint_on_xla(function: typing.Callable, *args: typing.Any, **kwargs: typing.Any) -> typing.Any:
    """`torch.utils.checkpoint.checkpoint` by torch-xla's own, which alone takes only flat tensors."""
    trees = torch.utils._pytree
    own = ("use_reentrant", "preserve_rng_state", "determinism_check", "debug", "early_stop")
    leaves, inputs = trees.tree_flatten((args, {k: v for k, v in kwargs.items() if k not in own}))
    devices = [x.device for x in leaves if torch.is_tensor(x) and x.device.type == "xla"]
    if not devices:
        return torch.utils.checkpoint.checkpoint(function, *args, **kwargs)
    layouts = []

    def run(anchor: torch.Tensor, *flat: typing.Any) -> tuple:
        positional, named = trees.tree_unflatten(flat, inputs)
        results, layout = trees.tree_flatten(function(*positional, **named))
        layouts.append(layout)
        return anchor.clone(), *results

    # Without an input that needs a gradient, the weights inside `function` would get none.
    anchor = torch.zeros((), device=devices[0], requires_grad=True)
    keep = kwargs.get("preserve_rng_state", True)
    _, *results = torch_xla.utils.checkpoint.checkpoint(run, anchor, *leaves, preserve_rng_state=keep)
    return trees.tree_unflatten(results, layouts[0])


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
