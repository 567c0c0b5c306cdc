"""Sparse tensors for a device that has none, and indexing that sparse tensors lack. Nothing is made dense."""

import typing

import torch


class SparseByIndex:
    """A sparse matrix as indices and values, so that it can live on XLA; products gather and scatter."""

    layout, is_sparse, ndim = torch.sparse_coo, True, 2

    def __init__(self, indices: torch.Tensor, values: torch.Tensor, size: typing.Sequence[int]) -> None:
        if len(size) != 2 or values.dim() != 1 or indices.shape != (2, len(values)):
            raise NotImplementedError("SparseByIndex holds one matrix, with a number for each entry")
        self.positions, self.entries, self.shape = indices.to(values.device), values, torch.Size(size)

    @classmethod
    def of(cls, matrix: typing.Any) -> typing.Any:
        """Stand in for a COO, CSR or CSC matrix; anything else is returned as it is."""
        if not isinstance(matrix, torch.Tensor) or matrix.layout == torch.strided:
            return matrix
        if matrix.is_sparse and not matrix.requires_grad:  # the entries keep their order
            return cls(matrix._indices(), matrix._values(), matrix.shape)
        merged = matrix.to_sparse_coo().coalesce()
        return cls(merged.indices(), merged.values(), merged.shape)

    @classmethod
    def replace_in(cls, model: torch.nn.Module) -> torch.nn.Module:
        """Stand in for a model's sparse buffers; its checkpoints still hold ordinary sparse tensors."""
        for module in model.modules():
            module._buffers.update({name: cls.of(buffer) for name, buffer in module._buffers.items()})
        model.register_state_dict_post_hook(cls._save_as_tensors)
        return model

    @staticmethod
    def _save_as_tensors(module: torch.nn.Module, state: dict[str, typing.Any], *_: object) -> None:
        state.update({key: x.cpu() for key, x in state.items() if isinstance(x, SparseByIndex)})

    device = property(lambda self: self.entries.device)
    dtype = property(lambda self: self.entries.dtype)
    requires_grad = property(lambda self: self.entries.requires_grad)
    is_meta = property(lambda self: self.entries.is_meta)
    T = property(lambda self: self.t())

    def size(self, dim: int | None = None) -> typing.Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return 2

    def indices(self) -> torch.Tensor:
        return self.positions

    def values(self) -> torch.Tensor:
        return self.entries

    _indices, _values = indices, values

    def coalesce(self) -> "SparseByIndex":
        return self.of(self.cpu()).to(self.device)

    def is_floating_point(self) -> bool:
        return self.entries.is_floating_point()

    def is_complex(self) -> bool:
        return self.entries.is_complex()

    def to(self, *args: typing.Any, **kwargs: typing.Any) -> "SparseByIndex":
        return SparseByIndex(self.positions, self.entries.to(*args, **kwargs), self.shape)

    def cpu(self) -> torch.Tensor:
        """The ordinary sparse tensor."""
        return torch.sparse_coo_tensor(self.positions.cpu(), self.entries.cpu(), self.shape).coalesce()

    def detach(self) -> "SparseByIndex":
        return SparseByIndex(self.positions, self.entries.detach(), self.shape)

    def copy_(self, source: typing.Any) -> "SparseByIndex":
        vars(self).update(vars(self.of(source).to(self.device, self.dtype)))
        return self

    def t(self) -> "SparseByIndex":
        return SparseByIndex(self.positions.flip(0), self.entries, self.shape[::-1])

    def to_dense(self) -> torch.Tensor:
        return self.entries.new_zeros(self.shape).index_put(tuple(self.positions), self.entries, True)

    def matmul(self, dense: torch.Tensor) -> torch.Tensor:
        if not isinstance(dense, torch.Tensor) or dense.layout != torch.strided:
            raise NotImplementedError("SparseByIndex multiplies only with a dense tensor")
        axis = max(dense.dim() - 2, 0)
        if dense.shape[axis] != self.shape[1]:
            raise ValueError(f"shapes {tuple(self.shape)} and {tuple(dense.shape)} cannot be multiplied")
        rows, columns = self.positions
        terms = dense.index_select(axis, columns) * (
            self.entries[:, None] if dense.dim() > 1 else self.entries
        )
        result = terms.new_zeros(*dense.shape[:axis], self.shape[0], *dense.shape[axis + 1 :])
        return result.index_add(axis, rows, terms)

    mm = mv = __matmul__ = matmul

    def __rmatmul__(self, dense: torch.Tensor) -> torch.Tensor:
        return self.t().matmul(dense) if dense.dim() == 1 else self.t().matmul(dense.mT).mT

    def __mul__(self, factor: typing.Any) -> "SparseByIndex":
        """Times a number, or times a dense tensor that broadcasts to this shape."""
        if isinstance(factor, torch.Tensor) and factor.dim():
            factor = factor.expand(self.shape)[tuple(self.positions)]
        return SparseByIndex(self.positions, self.entries * factor, self.shape)

    mul = __rmul__ = __mul__

    def transpose(self, dim0: int, dim1: int) -> "SparseByIndex":
        return self if dim0 % 2 == dim1 % 2 else self.t()

    def sum(self, dim: typing.Any = None) -> torch.Tensor:
        """The total, or the sums along one axis as a dense vector."""
        axes = {0, 1} if dim is None else {axis % 2 for axis in ([dim] if isinstance(dim, int) else dim)}
        if len(axes) != 1:
            return self.entries.sum()
        kept = 1 - axes.pop()
        return self.entries.new_zeros(self.shape[kept]).index_add(0, self.positions[kept], self.entries)

    def float(self) -> "SparseByIndex":
        return self.to(torch.float32)

    @classmethod
    def __torch_function__(
        cls, func: typing.Any, types: object, args: typing.Any = (), kwargs: typing.Any = None
    ) -> torch.Tensor:
        name, kwargs = func.__name__.strip("_").removeprefix("sparse_"), kwargs or {}
        if name in ("mm", "spmm", "dsmm", "mv", "matmul") and len(args) == 2 and not kwargs:
            return args[0].matmul(args[1]) if isinstance(args[0], cls) else args[1].__rmatmul__(args[0])
        if name == "sum" and len(args) <= 2 and set(kwargs) <= {"dim"}:
            return args[0].sum(*args[1:], **kwargs)
        if name == "addmm" and len(args) == 3 and set(kwargs) <= {"alpha", "beta"}:
            return kwargs.get("beta", 1) * args[0] + kwargs.get("alpha", 1) * (args[1] @ args[2])
        if name == "linear" and len(args) > 1 and isinstance(args[0], cls) and not kwargs:
            return args[0] @ args[1].T + (0 if len(args) < 3 or args[2] is None else args[2])
        raise NotImplementedError(f"SparseByIndex has no {func.__name__} with these arguments")


def sparse_getitem(input: torch.Tensor, index: typing.Any) -> torch.Tensor:
    """`input[index]` as a COO tensor, for integers, slices, `...` and one 1-D list or mask only."""
    parts = index if isinstance(index, tuple) else (index,)
    result, axis, lists = input.to_sparse_coo(), 0, 0
    for at, part in enumerate(parts):
        if part is Ellipsis:
            axis = result.dim() - len(parts[at + 1 :])
            continue
        if part is None or isinstance(part, bool):
            raise NotImplementedError("sparse_getitem cannot add an axis")
        chosen = torch.arange(result.shape[axis], device=result.device)[part]
        lists += not isinstance(part, slice) and chosen.dim() > 0
        if chosen.dim() > 1 or lists > 1:
            raise NotImplementedError("sparse_getitem takes at most one list of indices, with one dimension")
        result = result.index_select(axis, chosen.reshape(-1))
        if chosen.dim() == 0:
            result = torch.sparse.sum(result, axis)
        axis += chosen.dim()
    return result


def sparse_reshape(input: torch.Tensor, *shape: typing.Any) -> torch.Tensor:
    """`input.view(*shape)` or `input.reshape(*shape)` as a COO tensor; refuses one with dense axes."""
    merged = input.to_sparse_coo().coalesce()
    if merged.dense_dim():
        raise NotImplementedError("sparse_reshape needs a tensor that is sparse in every axis")
    size = torch.empty(input.shape, device="meta").reshape(*shape).shape
    flat = merged.indices()[0]
    for index, length in zip(merged.indices()[1:], input.shape[1:], strict=True):
        flat = flat * length + index
    indices = torch.stack(torch.unravel_index(flat, size))
    return torch.sparse_coo_tensor(indices, merged.values(), size, is_coalesced=True)
