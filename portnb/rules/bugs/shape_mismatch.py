"""Tensors whose shapes do not fit: a bug in the code, which fails on the CPU too.

XLA reports these in its own terms, such as `Cannot infer shape for dot operation: f32[4,18] <dot> f32[32,10]`
or a failed C++ check. The finding names the layer or the expression and its live sizes, for matrix products
and linear layers, convolutions, normalisation and recurrent layers, broadcasting, `cat` and `stack`, `view`
and `reshape`, `topk`, an axis that does not exist, and a loss's targets. A typical cure, which is yours to
choose:

    -nn.Linear(32, 10)
    +nn.Linear(18, 10)

There is never an automatic fix: either side may be the wrong one.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from portnb.rules import Evidence, Findings, on_error
from portnb.rules.bugs._operation import Operation, failed_operation

SOURCES = ("https://docs.pytorch.org/docs/stable/notes/broadcasting.html",)
_XLA_SHAPE = re.compile(r"\b[a-z]+\d*\[([\d,]*)\]")
_SIZE_NAMES = (
    ("in_features", -1, "features"),
    ("input_size", -1, "features"),
    ("in_channels", 1, "channels"),
    ("num_features", 1, "channels"),
    ("num_channels", 1, "channels"),
)


def _shapes(op: Operation) -> tuple[str, list[tuple[int, ...]]]:
    """The first two operands as a sentence and as shapes: the live ones, or else those in XLA's message."""
    if len(op.operands) >= 2 and op.layer is None:
        return op.shapes, [operand.shape for operand in op.operands[:2]]
    found = [tuple(map(int, filter(None, sizes.split(",")))) for sizes in _XLA_SHAPE.findall(op.message)[:2]]
    return (f"The shapes are {found[0]} and {found[1]}. ", found) if len(found) == 2 else (op.shapes, [])


def _layer(op: Operation) -> str:
    """Where a layer was built for one size and is given another."""
    shape = op.layer_input
    for attribute, axis, unit in _SIZE_NAMES if shape else ():
        wanted = getattr(op.layer, attribute, None)
        if shape and isinstance(wanted, int) and len(shape) > axis:
            unbatched = attribute == "in_channels" and len(shape) == len(op.layer.kernel_size) + 1
            if (given := shape[0 if unbatched else axis]) != wanted:
                return (
                    f"{op.layer_name} expects {wanted} {unit}, and its input has shape {shape}, with "
                    f"{given}. Build it with `{attribute}={given}`, or change what comes before it."
                )
    return ""


def _layer_input(op: Operation) -> str:
    said = op.message.partition(": ")[2].partition("\n")[0].rstrip(".")
    if op.layer is not None and op.layer_input is not None:
        return f"{op.layer_name} is given shape {op.layer_input}. {said}."
    return f"{op.shapes}In {op.code}: {said}."


def _product(op: Operation) -> str:
    sentence, shapes = _shapes(op)
    if len(shapes) == 2 and all(shapes):
        left, right = shapes
        live_weight = op.name == "linear" and len(op.operands) >= 2
        inner = right[-1] if live_weight or len(right) == 1 else right[-2]
        if left[-1] != inner:
            return (
                f"{sentence}{op.code} multiplies along dimensions of size {left[-1]} and {inner}, which "
                "must be equal."
            )
    return (
        f"{sentence}{op.code} needs equal batch sizes, and as many columns on the left as rows on the right."
    )


def _broadcast(op: Operation) -> str:
    sentence, shapes = _shapes(op)
    pairs = zip(*(shape[::-1] for shape in shapes), strict=False)
    clash = next(((a, b) for a, b in pairs if a != b and 1 not in (a, b)), None)
    clash = next(
        iter(re.findall(r"tensor (?:a )?\((\d+)\) must match the [a-z ]+\((\d+)\)", op.message)), clash
    )
    detail = f", and here {clash[0]} meets {clash[1]}" if clash else ", and an in-place result cannot grow"
    return (
        f"{sentence}{op.code} lines shapes up from the right. Each pair of sizes must be equal or hold a "
        f"1{detail}."
    )


def _join(op: Operation) -> str:
    if "stack" in op.name:
        return f"{op.shapes}{op.code} needs tensors of one shape."
    return f"{_shapes(op)[0]}{op.code} needs the same sizes in every dimension but the one that it joins."


def _reshape(op: Operation) -> str:
    sizes, total = re.findall(r"shape '\[(.*?)\]' is invalid for input of size (\d+)", op.message)[0]
    wanted = tuple(int(size) for size in re.findall(r"-?\d+", sizes))
    need = ("a multiple of " if -1 in wanted else "") + str(abs(math.prod(wanted)))
    return f"{op.shapes}That is {total} elements, and {op.code} asks for shape {wanted}, which takes {need}."


def _topk(op: Operation) -> str:
    sizes = re.search(r"\((\d+) vs\. (\d+)\)", op.message)
    detail = (
        f"the top {sizes[1]} of a dimension that has only {sizes[2]}"
        if sizes
        else "more than the dimension has"
    )
    return f"{op.shapes}{op.code} asks `topk` for {detail}. Use a smaller `k`, or check `dim`."


def _axis(op: Operation) -> str:
    low, high, given = re.findall(r"range of \[(-?\d+), (-?\d+)\], but got (-?\d+)", op.message)[0]
    if int(high) < 0:
        return (
            f"{op.shapes}{op.code} names dimension {given} of a single number. The CPU allows that, and XLA "
            "does not."
        )
    return f"{op.shapes}{op.code} asks for position {given}, where only {low} to {high} exist."


def _targets(op: Operation) -> str:
    if sizes := re.search(r"batch_size \((\d+)\) to match target batch_size \((\d+)\)", op.message):
        rule = (
            f"gets {sizes[1]} predictions for {sizes[2]} targets. A `view` or `reshape` may have changed "
            "the batch size"
        )
    elif "binary" in op.name or "BCE" in type(op.layer).__name__ or "same as input" in op.message:
        rule = "needs predictions and targets of exactly the same shape"
    else:
        rule = (
            "takes scores of shape (n, classes, ...) and labels of shape (n, ...), without the classes' "
            "dimension"
        )
    return f"{op.shapes}{op.code} {rule}."


def _ranks(op: Operation) -> str:
    if re.search("entropy|nll", f"{op.name} {type(op.layer).__name__}", re.IGNORECASE):
        return _targets(op)
    return f"{_shapes(op)[0]}{op.code} needs them to agree in their number of dimensions."


_KINDS: tuple[tuple[str, str, Callable[[Operation], str]], ...] = (
    (
        r"Cannot infer shape for dot|cannot matrix-multiply|shapes cannot be multiplied|arguments for bmm",
        "The sizes of a matrix product do not match",
        _product,
    ),
    (
        r"to have \d+ channels, but got|Kernel size can't be greater|input to conv\w+, but got"
        r"|running_mean should contain|Given normalized_shape|must be equal to input_size"
        r"|Expected hidden\S* size|expected \dD.* input \(got",
        "A layer's input has the wrong shape",
        _layer_input,
    ),
    (
        r"not compatible for broadcasting|must match the (size of tensor|existing size)"
        r"|match the broadcast shape|Attempting to broadcast a dimension",
        "These shapes do not broadcast",
        _broadcast,
    ),
    (
        r"[Cc]annot concatenate (tensors|arrays)|Sizes of tensors must match|stack expects each tensor",
        "These shapes cannot be joined",
        _join,
    ),
    (
        r"shape '\[.*?\]' is invalid for input of size \d+",
        "The new shape has another number of elements",
        _reshape,
    ),
    (
        r"k <= shape\.dimensions\(dim\)|selected index k out of range",
        "`topk` asks for more than there is",
        _topk,
    ),
    (r"out of range \(expected to be in range of \[.*\], but got -?\d", "There is no such dimension", _axis),
    (
        r"to match target batch_size|Expected target size|must be the same as input size"
        r"|multi-target not supported|different to the input size .* is deprecated",
        "The targets do not fit the predictions",
        _targets,
    ),
    (r"Shapes must be equal rank|expected rank of input", "The numbers of dimensions differ", _ranks),
)


@on_error("|".join(kind[0] for kind in _KINDS), needs="torch", phase="explanation", after="einsum-sizes")
def shapes_do_not_fit(evidence: Evidence) -> Findings:
    op = failed_operation(evidence)
    title, explain = next(
        (title, explain) for pattern, title, explain in _KINDS if re.search(pattern, op.message, re.DOTALL)
    )
    if cause := _layer(op):
        title = "A layer's input has the wrong size"
    yield evidence.finding(evidence.site.node, title, cause or explain(op))
