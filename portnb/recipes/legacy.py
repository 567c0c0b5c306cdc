"""Autograd functions in the style that torch dropped in 1.5."""

import typing

import torch


class LegacyCall(torch.autograd.Function):
    """One call of a `LegacyFunction`."""

    @staticmethod
    def forward(ctx: typing.Any, function: typing.Any, *inputs: typing.Any) -> typing.Any:
        ctx.function, function.needs_input_grad = function, ctx.needs_input_grad[1:]
        names = ("save_for_backward", "mark_dirty", "mark_non_differentiable")
        vars(function).update({name: getattr(ctx, name) for name in names})
        result = function.forward(*inputs)
        vars(function).update(dict.fromkeys(names))  # or the graph would keep itself alive
        return result

    @staticmethod
    def backward(ctx: typing.Any, *gradients: typing.Any) -> tuple:
        function = ctx.function
        function.needs_input_grad = ctx.needs_input_grad[1:]
        function.saved_tensors = function.saved_variables = ctx.saved_tensors
        result = function.backward(*gradients)
        function.saved_tensors = function.saved_variables = ()
        return None, *(result if isinstance(result, tuple) else [result])


class LegacyFunction:
    """The base of an autograd function that is made and then called, with `forward(self, ...)`."""

    def __call__(self, *inputs: typing.Any) -> typing.Any:
        return LegacyCall.apply(self, *inputs)
