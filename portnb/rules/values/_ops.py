"""The ops that `op-differs` finds in the source: when each differs, and its repair."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from portnb.facts import dataflow, sharing, strides
from portnb.fixes import host_call
from portnb.live import objects
from portnb.rules import Editor, Evidence
from portnb.source import flow, pasting, tree
from portnb.source.program import Program

_FLOAT_RESULTS = ("float", "double", "half", "softmax", "sigmoid", "exp", "log", "rand", "randn", "linspace")
_KEEP_DTYPE = (
    "to",
    "view",
    "reshape",
    "flatten",
    "squeeze",
    "unsqueeze",
    "flip",
    "clone",
    "detach",
    "contiguous",
)


@dataclass(frozen=True)
class Call:
    """A call of an op as a function or as a method. Positions count the input as 0."""

    evidence: Evidence
    node: ast.Call

    @property
    def is_method(self) -> bool:
        return not self.evidence.program.called(self.node)

    def argument(self, index: int, name: str) -> ast.expr | None:
        if self.is_method and not index:
            return tree.receiver(self.node)
        return tree.argument(self.node, index - self.is_method, name)

    def value(self, index: int, name: str, default: Any = None) -> Any:
        given = self.argument(index, name)
        return default if given is None else self.evidence.known_value(given)

    @property
    def tensor(self) -> Any:
        """The input, if it is known and no other caller may pass another kind. Else None."""
        given, program = self.argument(0, "input"), self.evidence.program
        function = tree.function_of(self.node)
        if given is None or not objects.is_tensor(value := self.evidence.value(given)):
            return None
        is_shared = function and len(flow.callers(program, function)) > 1
        return None if is_shared and dataflow.depends_on_caller(program, given) else value


def dtype_of(evidence: Evidence, node: ast.expr | None) -> str:
    """`float`, `int64`, `narrow` for booleans and small integers, or "" if it is not known."""
    if node is None:
        return ""
    if objects.is_tensor(value := evidence.value(node)):
        is_float = value.is_floating_point() or value.is_complex()
        return "float" if is_float else "int64" if value.element_size() == 8 else "narrow"
    if isinstance(node, ast.Call) and objects.is_instance(evidence.value(node.func), "torch.nn.Module"):
        return "float" * any(p.is_floating_point() for p in evidence.value(node.func).parameters())
    name = evidence.program.callee(node)
    if isinstance(node, ast.Compare) or name in ("bool", "int", "byte", "eq", "ne"):
        return "narrow"
    if name in _FLOAT_RESULTS or name in ("long", "arange"):
        return "float" if name in _FLOAT_RESULTS else "int64"
    if isinstance(node, ast.BinOp):
        sides = {dtype_of(evidence, side) for side in (node.left, node.right)}
        return "float" if "float" in sides or isinstance(node.op, ast.Div) else "int64" * ("int64" in sides)
    if isinstance(node, ast.UnaryOp):
        return dtype_of(evidence, node.operand)
    if isinstance(node, ast.Constant):
        return "float" * isinstance(node.value, float)
    if (
        isinstance(node, ast.Call)
        and tree.method_name(node) in _KEEP_DTYPE
        and "torch." not in tree.text(node)
    ):
        return dtype_of(evidence, tree.receiver(node))
    return dtype_of(evidence, node.value) if isinstance(node, ast.Subscript) else ""


def _is_narrow_for_all(call: Call) -> bool:
    """What other callers may pass, or what is not known, is left to the kernel."""
    given = call.argument(0, "input")
    if given is None or tree.keyword(call.node, "dtype") or not _is_bool(call):
        return False
    return isinstance(given, ast.Compare) or not dataflow.depends_on_caller(call.evidence.program, given)


def _is_whole(call: Call) -> bool:
    return dtype_of(call.evidence, call.argument(0, "input")) in ("narrow", "int64")


def _is_bool(call: Call) -> bool:
    return dtype_of(call.evidence, call.argument(0, "input")) == "narrow"


def _is_complex(call: Call) -> bool:
    values = map(call.evidence.value, ast.walk(call.node))
    return any(objects.is_tensor(value) and value.is_complex() for value in values)


def _is_tried(call: Call) -> bool:
    """In a `try` of its own function, or of one that is calling it now."""
    places = (call.node, *(site.node for site in call.evidence.stack))
    return any(flow.is_guarded(call.evidence.program, at, "RuntimeError", "LinAlgError") for at in places)


def _may_learn(call: Call) -> bool:
    return bool(objects.lookup("torch").is_grad_enabled() and getattr(call.tensor, "requires_grad", True))


def _is_not_last_two(call: Call, dim1: int = 0, dim2: int = 1) -> bool:
    axes, rank = (
        (call.value(2, "dim1", dim1), call.value(3, "dim2", dim2)),
        getattr(call.tensor, "ndim", None),
    )
    return axes != (-2, -1) and (rank is None or (rank > 2 and axes != (rank - 2, rank - 1)))


def _shows_as_a_view(call: Call) -> bool:
    """XLA has no strides, so there every tensor is contiguous already."""
    given = call.argument(0, "input")
    origins = flow.origins(call.evidence.program, given) if given and not tree.arguments(call.node) else []
    return bool(origins) and all(map(_skips_memory, origins)) and _is_changed_afterwards(call)


def _copies_to_reshape(call: Call) -> bool:
    return _is_changed_afterwards(call) and strides.copies_on_cpu(call.evidence, call.node)


def _is_changed_afterwards(call: Call) -> bool:
    """Whether its input or its result is changed in place, so that a view would change the other too."""
    given = call.argument(0, "input")
    if given is None or getattr(tree.parent(call.node), "attr", "") == "clone":
        return False
    names = tree.names_written(tree.statement_of(call.node)) | tree.names_read(given)
    changed = filter(None, map(_changed_in_place, tree.walk(tree.scope_of(given))))
    is_changed = any(getattr(tree.root_name(target), "id", "") in names for target in changed)
    return is_changed and sharing.can_copy(call.evidence, call.node).is_no


def _skips_memory(node: ast.expr) -> bool:
    """As a transposition does, or some columns of all rows."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple) and node.slice.elts:
        rows, *others = map(tree.text, node.slice.elts)
        return rows in (":", "...") and any(index not in (":", "...", "None") for index in others)
    return tree.last_name(node) in ("t", "T", "mT", "transpose", "permute", "movedim")


def _changed_in_place(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return node.value
    is_in_place = isinstance(node, ast.Call) and tree.method_name(node).endswith("_")
    return tree.receiver(node) if is_in_place else None


def _clone(edit: Editor, call: Call) -> None:
    edit.append(call.node, ".clone()")


def widen(edit: Editor, call: Call) -> None:
    given = call.argument(0, "input")
    assert given is not None
    edit.append(given, ".long()")


def _name_axes(edit: Editor, call: Call) -> None:
    given = call.argument(0, "input")
    assert given is not None
    edit.append(given, ".flatten()")
    edit.add_argument(call.node, "dim=0")


def _formula(name: str) -> Callable[[Editor, Call], None]:
    return lambda edit, call: edit.replace_callee(call.node, edit.recipe(f"cpu_values.{name}", call.node))


def _by_indices(edit: Editor, call: Call) -> None:
    name = edit.program.callee(call.node)
    edit.replace_callee(call.node, edit.recipe(f"max_pooling.{name}_by_indices", call.node))


def _on_cpu(edit: Editor, call: Call) -> None:
    host_call.on_cpu(edit, call.node)


@dataclass(frozen=True)
class Op:
    names: str  # as in torch's operator database
    how: str
    repair: Callable[[Editor, Call], None] | None
    differs: Callable[[Call], Any] = lambda call: True
    needs_values: bool = False  # so it is asked as the call is reached, and not before the cell runs


_OTHER = "gives other values"
_NO_ERROR = "gives NaN where the CPU raises an error for a `try` to catch"
OPS = (
    Op("cumsum trace", "keeps the dtype of booleans and small integers", widen, _is_narrow_for_all, True),
    Op("contiguous", "gives a view where the CPU makes a copy", _clone, _shows_as_a_view),
    Op("reshape flatten", "gives a view where the CPU makes a copy", _clone, _copies_to_reshape, True),
    Op("count_nonzero", "counts in the dtype of its input", _formula("count_nonzero_by_sum")),
    Op("diagonal", "takes other elements", _formula("diagonal_by_move"), _is_not_last_two, True),
    Op(
        "amax amin",
        "reduces nothing",
        _name_axes,
        lambda call: len(tree.arguments(call.node)) + call.is_method == 1,
    ),
    Op("data_ptr", "is the same for tensors that share nothing", _formula("address_of")),
    Op("diag_embed linalg.diagonal", _OTHER, _on_cpu, lambda call: _is_not_last_two(call, -2, -1)),
    Op("linalg.lstsq", _OTHER, _on_cpu, _is_complex, True),
    Op(
        "inverse",
        f"{_NO_ERROR}, and is wrong for complex input",
        _on_cpu,
        lambda call: _is_complex(call) or _is_tried(call),
        True,
    ),
    Op("linalg.inv cholesky", _NO_ERROR, _on_cpu, _is_tried, True),
    Op(
        "logdet",
        "has no gradient, and no complex phase",
        _on_cpu,
        lambda call: _is_complex(call) or _may_learn(call),
        True,
    ),
    Op("asin isneginf", _OTHER, _on_cpu, _is_bool, True),
    Op("linalg.inv_ex svd diagonal_copy as_strided_scatter _chunk_cat", _OTHER, _on_cpu),
    Op("masked.amax masked.amin masked.argmax masked.argmin masked.logsumexp", _OTHER, _on_cpu),
    Op("native_dropout_backward", _OTHER, _on_cpu),
    Op("native_batch_norm _native_batch_norm_legit", "tracks the variance over n values and not n - 1", None),
    Op(
        "nn.functional.max_pool2d nn.functional.max_pool3d",
        "leaves the dilation out of its gradient",
        _by_indices,
        lambda call: call.value(4, "dilation", 1) not in (1, (1, 1), (1, 1, 1)),
    ),
    Op("topk kthvalue cummax", "breaks ties in another way", None, _is_whole, True),
    Op("linalg.svd linalg.eigh", "may give its vectors the other sign", None),
    Op("__rpow__", "gives 0 for some negative integer powers", None),
)
_BY_NAME = {name: op for op in OPS for name in op.names.split()}


def listed_calls(program: Program) -> dict[ast.Call, Op]:
    if listed_calls not in program.cache:
        found = {call: op for name, op in _BY_NAME.items() for call in program.calls(f"torch.{name}")}
        found |= {
            c: op for name, op in _BY_NAME.items() for c in program.methods(name) if not program.called(c)
        }
        plain = (
            c
            for c in found
            if not (tree.unpacks_arguments(c) or tree.keyword(c, "out") or pasting.is_pasted(c))
        )
        program.cache[listed_calls] = {call: found[call] for call in plain}
    return program.cache[listed_calls]
