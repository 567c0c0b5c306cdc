"""Packed sequences whose data is on the XLA device."""

import torch


def pack_padded_on_device(
    input: torch.Tensor, lengths: torch.Tensor | list, batch_first: bool = False, enforce_sorted: bool = True
) -> torch.nn.utils.rnn.PackedSequence:
    """`pack_padded_sequence`, with the order worked out on the CPU and the data left on its device."""
    steps = torch.arange(input.shape[0] * input.shape[1], device="cpu").view(input.shape[:2])
    on_host = torch.as_tensor(lengths, device="cpu")
    order = torch.nn.utils.rnn.pack_padded_sequence(steps, on_host, batch_first, enforce_sorted)
    order = order.to(input.device)
    return order._replace(data=input.flatten(0, 1).index_select(0, order.data))


def pack_list_on_device(sequences: list, enforce_sorted: bool = True) -> torch.nn.utils.rnn.PackedSequence:
    """`pack_sequence`, with the order worked out on the CPU and the data left on its device."""
    padded = torch.nn.utils.rnn.pad_sequence(sequences)
    return pack_padded_on_device(padded, [len(item) for item in sequences], enforce_sorted=enforce_sorted)
