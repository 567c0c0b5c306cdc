"""Indexing and padding that give XLA the same graph at every step."""

import typing

import torch


class MovingIndex:
    """`MovingIndex(x, 1)[:, i]` is a copy of `x[:, i]`, and can be assigned to. The offset at that position of the
    index reaches XLA as data, so moving it compiles nothing. Anything else is indexed as usual."""

    def __init__(self, input: typing.Any, position: int = 0):
        self.input, self.position = input, position

    def split(self, index: typing.Any) -> typing.Any:
        """The moving axis, the rows along it, and the index to apply to those."""
        import numbers

        parts, at = list(index) if type(index) is tuple else [index], self.position
        plain = all(
            p is ... or isinstance(p, slice | numbers.Integral) and type(p) is not bool for p in parts
        )
        if not (plain and getattr(self.input, "is_xla", False) and at < len(parts)) or parts[at] is ...:
            return None
        dim = at - len(parts) if ... in parts[:at] else at
        rows = torch.arange(self.input.shape[dim], device="cpu")[parts[at]].reshape(-1)
        parts[at] = slice(None) if isinstance(parts[at], slice) else 0
        return dim, rows.to(self.input.device), tuple(parts)

    def __getitem__(self, index: typing.Any) -> typing.Any:
        if not (found := self.split(index)):
            return self.input[index]
        dim, rows, rest = found
        return self.input.index_select(dim, rows)[rest]

    def __setitem__(self, index: typing.Any, value: typing.Any) -> None:
        if not (found := self.split(index)):
            self.input[index] = value
            return
        dim, rows, rest = found
        part = self.input.index_select(dim, rows)
        part[rest] = value
        self.input.index_copy_(dim, rows, part)


def pow_by_data(base: typing.Any, exponent: typing.Any) -> typing.Any:
    """`base ** exponent`. A number beside a float tensor reaches XLA as data, so changing it compiles nothing."""
    import numbers

    pair = [base, exponent]
    for at, (number, other) in enumerate([(base, exponent), (exponent, base)]):
        if isinstance(number, numbers.Real) and getattr(other, "is_xla", False) and other.is_floating_point():
            pair[at] = torch.tensor(float(number), dtype=torch.promote_types(other.dtype, torch.float32))
            return (pair[0].to(other.device) ** pair[1].to(other.device)).to(other.dtype)
    return base**exponent


def bucket_length(length: int) -> int:
    """The next of 8, 16, 32, 48, 64, 96, 128, 192, 256 and so on, so that few lengths are ever compiled."""
    step = 8 if length <= 8 else max(16, 1 << int(length).bit_length() - 2)
    return -(-int(length) // step) * step


def trim_to_bucket(rows: typing.Any) -> typing.Any:
    """The first rows, in one of eight counts for each doubling, so that few sizes are ever compiled."""
    return rows[: len(rows) - len(rows) % (1 << max(len(rows).bit_length() - 4, 0))]


def pad_sequence_to_bucket(
    sequences: typing.Any, batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> torch.Tensor:
    """`pad_sequence`, padded further to one of a few lengths."""
    padded = torch.nn.utils.rnn.pad_sequence(sequences, batch_first, padding_value, padding_side)
    axis = 1 if batch_first else 0
    extra = bucket_length(padded.shape[axis]) - padded.shape[axis]
    sides = (extra, 0) if padding_side == "left" else (0, extra)
    return torch.nn.functional.pad(padded, (0, 0) * (padded.dim() - 1 - axis) + sides, value=padding_value)


class TokenBuffer:
    """A growing (batch, length) sequence in a tensor of fixed size, so that each step has the same graph."""

    def __init__(self, tokens: torch.Tensor, room: int):
        self.length = tokens.shape[1]
        self.data = torch.nn.functional.pad(tokens.cpu(), (0, max(room, 0))).to(tokens.device)
        self.end = torch.tensor([self.length]).to(tokens.device)  # the length again, as data
        self.width = self.data.shape[1] - 1  # the model never sees the final token

    def padded(self, context: int | None = None) -> torch.Tensor:
        """The tokens so far, or the last `context` of them, with padding after them."""
        if not context or context >= self.data.shape[1] - 1:
            return self.data[:, :-1]
        self.width = context
        start = (self.end - context).clamp(min=0)
        return self.data.index_select(1, start + torch.arange(context, device=start.device))

    def newest(self, scores: torch.Tensor) -> torch.Tensor:
        """Of a model's output for `padded()`, the one position that belongs to the newest token."""
        if scores.shape[1] != self.width:
            raise ValueError("generating at a fixed length needs the model's output for every position")
        return scores.index_select(1, self.end.clamp(max=self.width) - 1)

    def append(self, token: torch.Tensor) -> None:
        self.data = self.data.index_copy(1, self.end, token.to(self.data))
        self.length, self.end = self.length + 1, self.end + 1

    def tokens(self) -> torch.Tensor:
        return self.data if self.length == self.data.shape[1] else self.data[:, : self.length]


def paste_box(target: typing.Any, box: tuple, source: typing.Any, source_box: tuple | None = None) -> None:
    """`target[box] = source[source_box]`. The box reaches XLA as a mask, so moving it compiles nothing."""
    import numbers

    whole = tuple(slice(None) if isinstance(part, slice) else part for part in source_box or ())
    values = source if source_box is None else source[whole]
    fits = isinstance(values, numbers.Real) if source_box is None else values.shape == target.shape
    if not (fits and getattr(target, "is_xla", False)):
        target[box] = source if source_box is None else source[source_box]
        return
    is_cut = [part != slice(None) for part in box] + [False] * (target.dim() - len(box))
    sizes = [size if cut else 1 for size, cut in zip(target.shape, is_cut, strict=True)]
    mask = torch.zeros(sizes, dtype=torch.bool, device="cpu")
    mask[box] = True
    values = torch.as_tensor(values, dtype=target.dtype).to(target.device)
    target.copy_(torch.where(mask.to(target.device), values, target))


def rows_at_once(dataset: typing.Any, indices: list[int]) -> list:
    """The samples of a batch, picked by one tensor of indices. XLA takes that as data, and compiles once."""
    import sys
    import traceback

    # They are copies. Any `collate_fn` but the default one may write to its samples, and so gets the views.
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "fetch")
    collate = next((getattr(frame.f_locals.get("self"), "collate_fn", None) for frame in callers), None)
    is_plain = collate is torch.utils.data.default_collate and "__getitems__" in vars(type(dataset))
    tensors = [*vars(dataset).values(), *vars(dataset).get("tensors", ())]
    if not is_plain or not any(getattr(tensor, "is_xla", False) for tensor in tensors):
        return [dataset[index] for index in indices]
    dataset[max(indices)]  # raises if it is out of range, which a tensor of indices does not on XLA
    parts, layout = torch.utils._pytree.tree_flatten(dataset[torch.tensor(indices, device="cpu")])
    return [layout.unflatten(row) for row in zip(*parts, strict=True)]
