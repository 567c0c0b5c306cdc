"""Telling a sparse tensor's size and its role: a batch, a data set, or a matrix to multiply with."""

from __future__ import annotations

import ast
from typing import Any

from portnb.facts import dataflow
from portnb.live import objects
from portnb.rules import MISSING, Evidence
from portnb.source import flow, tree
from portnb.source.program import Program

SMALL = 16 * 2**20  # bytes; any sparse tensor that is no larger when dense may become so
LARGEST_BATCH = 512 * 2**20
NO_XLA_KERNEL = r"'Sparse(Csr)?XLA' backend|'new_compressed_tensor' from the 'xla"
NO_CPU_KERNEL = (
    r"'Sparse(Csr)?(CPU|CUDA)' backend|[Ss]parse (\w+ )?tensors do not have (strides|is_contiguous)"
    r"|reshape is not implemented for sparse"
)
NEED_ENTRIES = ("indices", "values", "_indices", "_values", "coalesce")  # methods that dense tensors lack
SUM = "torch.sparse.sum"  # it refuses a dense tensor
_PRODUCTS = ("mm", "spmm", "dsmm", "mv", "matmul", "addmm")
_SELECTIONS = ("index_select", "narrow_copy", "sparse_getitem")


def is_sparse(value: Any) -> bool:
    return objects.is_tensor(value) and "sparse" in str(value.layout)


def is_matrix(tensor: Any) -> bool:
    return tensor.dim() == 2 and not tensor.dense_dim()


def dense_bytes(tensor: Any) -> int:
    return tensor.numel() * tensor.element_size()


def dense_size(tensor: Any) -> str:
    size = dense_bytes(tensor)
    scale, unit = next((s, u) for s, u in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (0, "bytes")) if size >= s)
    return f"{size / (scale or 1):,.0f} {unit}"


def callee(program: Program, node: ast.AST | None) -> str:
    """As `Program.callee`, but the user's own classes and pasted recipes have names too."""
    return program.callee(node) or tree.last_name(node)


def sparse_value(evidence: Evidence, node: ast.expr) -> Any:
    """The sparse tensor that an expression gave. For rows that were not kept, the one they came from."""
    value = evidence.value(node)
    if value is MISSING and _selects(evidence.program, node):
        value = next(filter(is_sparse, map(evidence.value, tree.operands(node))), None)
    return value if is_sparse(value) else None


def _selects(program: Program, node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) or callee(program, node) in _SELECTIONS


def may_become_dense(evidence: Evidence, node: ast.expr, tensor: Any) -> bool:
    """Whether it is small, or is one batch of a size that a device can hold."""
    if dense_bytes(tensor) <= SMALL:
        return True
    program = evidence.program
    batch = any(_selects(program, o) or _is_loop_variable(program, o) for o in flow.origins(program, node))
    return batch and (dense_bytes(tensor) <= LARGEST_BATCH or evidence.value(node) is MISSING)


def _is_loop_variable(program: Program, node: ast.expr) -> bool:
    """Also what is unpacked inside a loop, as in `rows, labels = batch`."""
    bindings = program.bindings(node.id, node) if isinstance(node, ast.Name) else []
    return any(
        tree.enclosing(binding, (ast.comprehension, ast.For)) and not isinstance(binding, ast.arg)
        for binding in bindings
    )


def needs_entries(program: Program, use: ast.AST) -> bool:
    return tree.method_name(use) in NEED_ENTRIES or program.called(use) == SUM


def is_product(program: Program, node: ast.AST) -> bool:
    operator = isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult)
    return operator or callee(program, node) in _PRODUCTS


def is_data_set(program: Program, node: ast.expr) -> bool:
    """Whether batches are drawn from it: by a `Dataset`, or by taking rows in a loop."""
    takers = dataflow.takers(program, node)
    drawn = any(
        callee(program, use).endswith(("Dataset", "DataLoader"))
        or (_selects(program, use) and tree.enclosing(use, (*tree.LOOPS, *tree.COMPREHENSIONS)))
        for use in takers
    )
    return drawn and not any(is_product(program, use) for use in takers)
