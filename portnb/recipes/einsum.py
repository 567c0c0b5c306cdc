"""Einstein summation without `torch.einsum`, whose complex and second-order gradients XLA gets wrong."""

import math
import typing

import torch


def einsum_by_matmul(equation: str, *operands: typing.Any) -> torch.Tensor:
    """`torch.einsum` as matrix products, taken left to right; refuses the sublist format."""
    if not isinstance(equation, str):
        raise NotImplementedError("einsum_by_matmul needs an equation, not the sublist format")
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    terms, output = einsum_axis_names(equation, [operand.dim() for operand in operands])
    result, names = operands[0], terms[0]
    for at in range(1, len(operands)):
        needed = set(output).union(*terms[at + 1 :])
        result, names = einsum_sum_unneeded(result, names, needed.union(terms[at]))
        other, other_names = einsum_sum_unneeded(operands[at], terms[at], needed.union(names))
        result, names = einsum_contract(result, names, other, other_names, needed)
    result, names = einsum_sum_unneeded(result, names, set(output))
    return result.permute([names.index(name) for name in output])


def einsum_axis_names(equation: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """The names of each operand's axes and of the result's; axes under `...` are numbered from the right."""

    def spell(term: str, hidden: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *(str(axis) for axis in range(-hidden, 0) if dots), *after]

    inputs, arrow, output = equation.replace(" ", "").partition("->")
    written = inputs.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(written, ranks, strict=False)]
    terms = [spell(term, count) for term, count in zip(written, hidden, strict=False)]
    if len(written) != len(ranks) or [len(term) for term in terms] != ranks:
        raise ValueError(f"einsum equation {equation!r} does not fit operands with {ranks} dimensions")
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    return terms, spell(output, max(hidden))


def einsum_sum_unneeded(
    x: torch.Tensor, names: list[str], needed: set[str]
) -> tuple[torch.Tensor, list[str]]:
    """Take the diagonal of repeated axes, and sum over the axes that nothing needs."""
    for name in dict.fromkeys(names):
        while names.count(name) > 1:
            first, second = [axis for axis, other in enumerate(names) if other == name][:2]
            x = x.diagonal(0, first, second)
            names = [other for axis, other in enumerate(names) if axis not in (first, second)] + [name]
    unneeded = [axis for axis, name in enumerate(names) if name not in needed]
    return x.sum(unneeded, dtype=x.dtype) if unneeded else x, [name for name in names if name in needed]


def einsum_contract(
    a: torch.Tensor, a_names: list[str], b: torch.Tensor, b_names: list[str], needed: set[str]
) -> tuple[torch.Tensor, list[str]]:
    """Multiply two operands, summing over the shared axes that nothing else needs."""
    size = dict(zip(a_names, a.shape, strict=True))
    size |= {name: n for name, n in zip(b_names, b.shape, strict=True) if size.get(name, 1) == 1}
    batch = [name for name in a_names if name in b_names and name in needed]
    inner = [name for name in a_names if name in b_names and name not in needed]
    left = [name for name in a_names if name not in b_names]
    right = [name for name in b_names if name not in a_names]

    def as_matrices(x: torch.Tensor, names: list[str], *groups: list[str]) -> torch.Tensor:
        order = [name for group in groups for name in group]
        x = x.permute([names.index(name) for name in order]).expand([size[name] for name in order])
        return x.reshape([math.prod(size[name] for name in group) for group in groups])

    a, b = as_matrices(a, a_names, batch, left, inner), as_matrices(b, b_names, batch, inner, right)
    names = batch + left + right
    return (a @ b if inner else a * b).reshape([size[name] for name in names]), names
