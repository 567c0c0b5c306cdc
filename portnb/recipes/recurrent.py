"""Recurrent layers as one loop on the device, in place of a graph that grows with the sequence."""

import typing

import torch
import torch_xla.experimental.scan


def lstm_step(carry: tuple, step: tuple) -> tuple:
    """One time step. Where `real` is 0 the state stays as it is."""
    (weight, bias, h, c), (x, real) = carry, step
    i, f, g, o = (x + h @ weight.T + bias).chunk(4, 1)
    cell = f.sigmoid() * c + i.sigmoid() * g.tanh()
    new = o.sigmoid() * cell.tanh()
    return (weight, bias, new.where(real > 0, h), cell.where(real > 0, c)), new * real


def gru_step(carry: tuple, step: tuple) -> tuple:
    """One time step. Where `real` is 0 the state stays as it is."""
    (weight, bias, h), (x, real) = carry, step
    (xr, xz, xn), (hr, hz, hn) = x.chunk(3, 1), (h @ weight.T + bias).chunk(3, 1)
    new = (xn + (xr + hr).sigmoid() * hn).tanh()
    new = new + (xz + hz).sigmoid() * (h - new)
    return (weight, bias, new.where(real > 0, h)), new * real


def tanh_step(carry: tuple, step: tuple) -> tuple:
    """One time step. Where `real` is 0 the state stays as it is."""
    (weight, bias, h), (x, real) = carry, step
    new = (x + h @ weight.T + bias).tanh()
    return (weight, bias, new.where(real > 0, h)), new * real


def relu_step(carry: tuple, step: tuple) -> tuple:
    """One time step. Where `real` is 0 the state stays as it is."""
    (weight, bias, h), (x, real) = carry, step
    new = (x + h @ weight.T + bias).relu()
    return (weight, bias, new.where(real > 0, h)), new * real


def over_time(step: typing.Callable, carry: tuple, x: torch.Tensor, real: torch.Tensor) -> tuple:
    """`scan` keeps the weights once for each time step, so a short or a very large layer is unrolled."""
    import sys

    import numpy

    if x.device.type == "xla" and len(x) >= 12 and len(x) * carry[0].numel() <= 1 << 28:
        tracked = torch.zeros((), device=x.device, requires_grad=True)  # `scan` wants a gradient for each
        # Also under `no_grad`: `scan` reuses the backward pass that it traced in a shape's first call.
        steps = (x + tracked).requires_grad_(), real
        stream = None if "jax" in sys.modules else numpy.random.get_state()
        result = torch_xla.experimental.scan.scan(
            step, tuple(part + tracked for part in carry), steps, is_fn_pure=True
        )
        if stream and "jax" in sys.modules:
            numpy.random.set_state(stream)  # `scan` has imported JAX, which draws from it
        return result
    outputs = []
    for pair in zip(x, real, strict=True):
        carry, output = step(carry, pair)
        outputs.append(output)
    return carry, torch.stack(outputs)


def scanned(layer: typing.Any, input: typing.Any, hx: typing.Any = None) -> typing.Any:
    """Call an `LSTM`, `GRU` or `RNN` so that its graph does not grow with the sequence."""
    is_masked = hasattr(input, "lengths")
    x = input.padded if is_masked else input
    hooks = (
        layer._forward_pre_hooks or layer._forward_hooks or layer._backward_pre_hooks or layer._backward_hooks
    )
    is_stock = getattr(layer.forward, "__module__", None) == "torch.nn.modules.rnn" and hasattr(layer, "mode")
    if not is_stock or layer.proj_size or hooks:  # this line may serve other layers too
        given = () if hx is None else (hx,)
        return input.through(layer, *given) if is_masked else layer(input, *given)
    if not is_masked:
        if not (torch.is_tensor(x) and x.device.type == "xla" and x.dim() == 3):
            return layer(input, hx)
        x = x.transpose(0, 1) if layer.batch_first else x
    lengths = input.lengths if is_masked else torch.full(x.shape[1:2], len(x), device="cpu")
    real = (torch.arange(len(x), device="cpu")[:, None] < lengths)[..., None].to(x.device)
    x, ways, finals = x.where(real, 0), 1 + layer.bidirectional, list[tuple]()
    step = {"LSTM": lstm_step, "GRU": gru_step, "RNN_TANH": tanh_step, "RNN_RELU": relu_step}[layer.mode]
    if hx is None:
        zeros = x.new_zeros(layer.num_layers * ways, x.shape[1], layer.hidden_size)
        hx = (zeros, zeros) if step is lstm_step else zeros
    for level in range(layer.num_layers):
        x, outputs = torch.nn.functional.dropout(x, layer.dropout, layer.training and level > 0), []
        for way in (f"l{level}", f"l{level}_reverse")[:ways]:
            weight, order = getattr(layer, f"weight_hh_{way}"), [0] * ("reverse" in way)
            bias = getattr(layer, f"bias_hh_{way}") if layer.bias else weight.new_zeros(len(weight))
            gates = x @ getattr(layer, f"weight_ih_{way}").T + getattr(layer, f"bias_ih_{way}", 0)
            state = [part[len(finals)].to(weight.dtype) for part in (hx if step is lstm_step else [hx])]
            gates, mask = (part.to(weight.dtype).flip(order) for part in (gates, real))
            with torch.autocast(x.device.type, enabled=False):
                carry, output = over_time(step, (weight, bias, *state), gates, mask)
            finals.append(carry[2:])
            outputs.append(output.flip(order))
        x = torch.cat(outputs, 2)
    final = tuple(map(torch.stack, zip(*finals, strict=True)))
    output = type(input)(x, lengths) if is_masked else x.transpose(0, 1) if layer.batch_first else x
    return output, final if step is lstm_step else final[0]


class Masked:
    """In place of a packed sequence: the padded one, time first, and its lengths. New lengths compile nothing."""

    def __init__(
        self, input: torch.Tensor, lengths: typing.Any, batch_first: bool = False, enforce_sorted: bool = True
    ):
        self.padded = input.transpose(0, 1) if batch_first else input
        self.lengths = torch.as_tensor(lengths, dtype=torch.int64, device="cpu").clone()
        if not 0 < self.lengths.min() <= self.lengths.max() <= len(self.padded):
            raise RuntimeError(f"each length must be from 1 to {len(self.padded)}, and they are {lengths}")

    def through(self, layer: typing.Any, *state: typing.Any) -> tuple:
        rnn, device = torch.nn.utils.rnn, self.padded.device
        packed = rnn.pack_padded_sequence(self.padded.cpu(), self.lengths, enforce_sorted=False)
        output, final = layer(packed.to(device), *state)
        return Masked(rnn.pad_packed_sequence(output.to("cpu"))[0].to(device), self.lengths), final

    def unpacked(
        self, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        length = total_length or int(self.lengths.max())
        x = torch.nn.functional.pad(self.padded, (0, 0, 0, 0, 0, length - len(self.padded)))
        real = torch.arange(length, device="cpu")[:, None] < self.lengths
        x = x.where(real[..., None].to(x.device), padding_value)
        return x.transpose(0, 1) if batch_first else x, self.lengths.clone()
