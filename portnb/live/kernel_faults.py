"""Says from a call's own arguments whether XLA's kernel gets it wrong. `recipes/kernels.py` has the replacements."""

from __future__ import annotations

import contextlib
import importlib
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any

from portnb.live.graph_reuse import is_taken_for_another
from portnb.live.objects import is_tensor, lookup
from portnb.targets import xla

_FAR = 30  # standard deviations from zero, at which XLA's normalised output is off by 0.001
_LARGE_BATCH = 10_000  # values in a channel, from which the running variance is off by less than 0.01%
_SMALL_GRAPH, _MOST_READ = 24, 1 << 22  # nodes, and elements
_LOOKS, _MOST_LOOKS = 2, 32  # at the values of one shape; shapes
_LEAST_SHARE, _COMPARISONS = 1e-3, {f"aten::{op}" for op in ("eq", "ne", "lt", "le", "gt", "ge")}
_FEW = 256  # bfloat16 counts no further
_BY_MAXIMUM = 2  # the mode of an `EmbeddingBag`
DRAWS = "draws"  # heard as a faulty kernel is, though no recipe replaces them
SYNCS = "correct_syncs"  # a sync is no op of the dispatcher's
COMPLEX = ("correct_complex", "compute_on_cpu linalg_inv_ex")
looks: dict[str, Counter[Any]] = defaultdict(Counter)  # for each question, in this cell
_joined = deque[list[int]](maxlen=8)  # the operands of the latest joins of stored tensors
_options: dict[Any, Any] = {}  # for as long as XLA keeps its graphs


def _is_plain(tensor: Any) -> bool:
    """An XLA tensor, and not a tracer's stand-in for one."""
    return type(tensor) is lookup("torch.Tensor") and tensor.is_xla


def _may_look(tensor: Any, question: str, number: float = 0) -> bool:
    if not _is_plain(tensor) or len(looks[question]) >= _MOST_LOOKS:
        return False
    looks[question][key := (number, tensor.shape, tensor.dtype)] += 1
    return looks[question][key] <= _LOOKS


def _data(tensor: Any, question: str, number: float = 0) -> list[Any]:
    """A tensor, or the data that a few ops are about to make it from, on the CPU. No graph is run to read those."""
    if not _may_look(tensor, question, number):
        return []
    is_small = not xla.needs_graph(tensor) or len(xla.graph_ops(tensor)) <= _SMALL_GRAPH
    parts = xla.graph_inputs(tensor) if is_small else []
    return [part.cpu() for part in parts if 0 < part.numel() <= _MOST_READ and not xla.is_pending(part)]


def _is_fraction(value: Any) -> bool:
    return value.is_floating_point() if is_tensor(value) else isinstance(value, float)


def _has_inexact_variance(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *_: Any
) -> bool:
    if any(t is not None and (t.device, len(t)) != (x.device, x.shape[1]) for t in (weight, mean)):
        return False  # it fails
    return training and (x.dim() < 4 or (mean is not None and x.numel() < _LARGE_BATCH * x.shape[1]))


def _is_far_from_zero(x: Any, *_: Any) -> bool:
    data = [part for part in _data(x, "mean") if part.is_floating_point() and part.dim()]
    rows = (part.float() for part in data if len(data) == 1 and part.shape[-1] > 1)
    return any((row.mean(-1).abs() > _FAR * row.std(-1) + 10).any() for row in rows)


def _is_narrow(op: str, *args: Any, **_: Any) -> bool:
    """A few bfloat16 numbers add up within their rounding. An overflow or a misplaced pixel needs no size."""
    if not (halves := list(filter(recipes().is_half, args))) or (op == "convolution" and args[2] is None):
        return False
    is_few = halves[0].numel() <= _FEW and halves[0].dtype == lookup("torch.bfloat16")
    return not is_few or "upsample" in op or lookup("torch.is_autocast_enabled")("xla")


def _divides_large_integers(*args: Any, rounding_mode: str | None = "floor") -> bool:
    if not rounding_mode or any(map(_is_fraction, args)):
        return False
    if not is_tensor(args[0]):
        return abs(args[0]) >= 2**24
    sizes = [max(1.0, part.double().abs().max().item()) for part in _data(args[0], "size")]
    is_product = len(sizes) > 1 and "aten::mul" in xla.graph_ops(args[0])
    return (math.prod(sizes) if is_product else sum(sizes)) >= 2**24


def _ignores_an_argument(op: str, *args: Any) -> bool:
    """With any other of its tensors on the CPU, each of these ops raises an error or is right."""
    on_cpu = [tensor.is_cpu for tensor in args if is_tensor(tensor)]
    if op == "triplet_margin_loss":
        return any(on_cpu) and any(args[6:7])
    return on_cpu == [False, False, True] or (op.startswith("clamp") and on_cpu == [False, True, False])


def is_mixed_result(x: Any) -> bool:
    """On the CPU by its `device`, but in the wrapper that XLA's tensors have."""
    return type(x) is lookup("torch.Tensor") and x.is_cpu and lookup("torch._is_functional_tensor")(x)


def _loses_a_fraction(op: str, *args: Any, value: Any = 1) -> bool:
    if op.startswith("addc"):
        return not _is_fraction(args[1]) and value % 1 != 0
    first, *others = args[op == "where" :]
    if f"aten::{op}" in _COMPARISONS:  # a tensor of one number does not widen the other on the CPU
        widest = lookup("torch.promote_types")(first.dtype, others[0].dtype)
        return widest.is_floating_point and widest != lookup("torch.result_type")(*args)
    if op in ("where", "bitwise_and", "bitwise_or", "bitwise_xor", "__lshift__"):
        return first.dtype != lookup("torch.result_type")(first, *others)
    return is_tensor(first) and not _is_fraction(first) and any(map(_is_fraction, others))


def _is_broadcast_across(x: Any, source: Any) -> bool:
    if not is_tensor(source):
        return x.dim() > 0
    return source.is_xla != x.is_xla and source.shape != x.shape and source.numel() <= x.numel()


def _misses_an_equal(op: str, x: Any, number: Any) -> bool:
    """For `<` and its kind only a value that is the number, as a grade or a count over ten may be, is misjudged."""
    if not (isinstance(number, float) and math.isfinite(number) and _is_fraction(x)):
        return False
    if _is_exact(number, x.dtype):
        return False
    if op.startswith(("eq", "ne")):
        return True
    if abs(number) < _LEAST_SHARE:  # a tolerance
        return False
    if not x.dim() and _may_look(x, "share", number) and _COMPARISONS.intersection(xla.graph_ops(x)[-8:]):
        return True  # an accuracy
    data = _data(x, "equal", number)
    arrays = [part for part in data if part.dim()]
    return any((part == number).any() for part in data) or (bool(arrays) and all(map(_is_whole, arrays)))


@lru_cache
def _is_exact(number: float, dtype: Any) -> bool:
    return bool(lookup("torch.tensor")(number, dtype=dtype, device="cpu").item() == number)


def _is_whole(data: Any) -> bool:
    return not _is_fraction(data) or bool((data == data.round()).all())


def _has_another_option(op: str, x: Any, option: Any = 1, *others: Any, **_: Any) -> bool:
    """Than an earlier call with the same shapes. What a plain cell has called is not known."""
    key = op.rstrip("_"), x.shape, *(other.shape for other in others)
    return _options.setdefault(key, option) != option


def _joins_a_tensor_again(op: str, parts: Any, *_: Any) -> bool:
    """In another place than a recent list had it, or with other repeats, as samples from a replay memory do.

    A graph's hash does not say which of its operands are the same, so such a graph may run as an earlier one.
    """
    if len(parts) < 3 or any(part.requires_grad or not _is_plain(part) for part in parts):
        return False
    numbers = list(map(xla.number_of, parts))
    places, earlier = _places(numbers), [one for one in _joined if one != numbers]
    _joined.append(numbers)
    is_moved = any(places.get(number, at) != at for one in earlier for number, at in _places(one).items())
    repeats = [[*map(_places(one).get, one)] for one in (numbers, *earlier) if len(one) == len(numbers)]
    is_other = is_moved or any(pattern != repeats[0] for pattern in repeats)
    return is_other and sum(map(xla.needs_graph, parts)) < len(parts) / 2


def _reads_another_graph(op: str, *args: Any, **options: Any) -> bool:
    tensors = filter(_is_plain, recipes().tensors_read(op, *args, **options))
    return is_taken_for_another("read", tensors, looks["read"])


def syncs_another_graph(values: Iterable[Any]) -> bool:
    """By the tensors among these values. A look at a view would have it computed again."""
    plain = id(lookup("torch.Tensor")), id(lookup("torch.nn.Parameter"))
    tensors = (x for x in values if id(type(x)) in plain and x.is_xla and not x._is_view())
    return is_taken_for_another("sync", tensors, looks["sync"])


def _places(numbers: list[int]) -> dict[int, int]:
    return {number: place for place, number in enumerate(numbers)}


def _mistakes_indices(op: str, x: Any, *args: Any, **_: Any) -> bool:
    index = args[op != "embedding"]
    if index.is_xla and index.dim() == 1 and xla.is_one_of_several(index):
        return True
    if op.startswith("index_fill"):
        return any(part.min() < 0 for part in _data(index, "sign"))
    return op.startswith(("index_add", "index_copy")) and _has_another_option(
        op, x, args[0] % max(x.dim(), 1), *args[1:]
    )


def _indexes_a_slice(op: str, x: Any, indices: list[Any]) -> bool:
    """For indices that are not side by side, XLA permutes the axes of the tensor that the slice is part of."""
    given = [axis for axis, index in enumerate(indices) if index is not None]
    return (
        given[-1] - given[0] >= len(given)
        and x.is_xla
        and x.untyped_storage().nbytes() != x.numel() * x.itemsize
    )


def _fetches_complex128(op: str, given: Any, device: Any = "cpu", **_: Any) -> bool:
    tensors = filter(is_tensor, given) if isinstance(given, list) else [given]
    return str(device) == "cpu" and any(x.is_xla and x.dtype == lookup("torch.complex128") for x in tensors)


@cache
def recipes() -> Any:
    return importlib.import_module("portnb.recipes.kernels")  # it imports torch


def _resamples_wrongly(op: str, *args: Any) -> bool:
    return (recipes().pools_wrongly if op.startswith("avg_pool") else recipes().resizes_wrongly)(*args)


# For each recipe, with its argument if it takes one: whether a call `(the op's name, *its arguments)` needs it.
FAULTS: dict[str, Callable[..., Any]] = {
    "correct_batch_norm": lambda op, *args: _has_inexact_variance(*args),
    "correct_layer_norm": lambda op, *args: _is_far_from_zero(*args),
    "correct_half_precision": _is_narrow,
    "correct_dropout": lambda op, x, p, train: _is_plain(x) and train is not False and p not in (0.5, 1),
    "correct_elu_gradient": lambda op, *args: True,
    "correct_hardtanh_gradient": lambda op, *args: True,
    "correct_smooth_l1_gradient": lambda op, *args: True,
    "correct_resampling": _resamples_wrongly,
    "correct_devices": _ignores_an_argument,
    "correct_mixed_results": lambda op, x: is_mixed_result(x),
    "correct_copy": lambda op, x, source, *_: _is_broadcast_across(x, source),
    "correct_promotion": _loses_a_fraction,
    "correct_cumsum": lambda op, x, *_, dtype=None: not (dtype or _is_fraction(x)) and x.element_size() < 4,
    "correct_floor_division": lambda op, *args, **options: _divides_large_integers(*args, **options),
    "correct_right_shift": lambda op, x, bits: x.dtype.is_signed,
    "correct_max_norm": lambda op, *args, **_: abs(args[1 + (op == "dist")]) == math.inf,
    "correct_comparisons": _misses_an_equal,
    "correct_index_ops": _mistakes_indices,
    "correct_indexing": _indexes_a_slice,
    "correct_circular_padding": lambda op, x, widths: x._version > 0,
    "correct_reused_graphs": _has_another_option,
    "correct_reads": _reads_another_graph,
    "correct_joins": _joins_a_tensor_again,
    "correct_complex128": _fetches_complex128,
    "correct_bernoulli": lambda op, x, *args, **_: not _is_fraction(x),
    "correct_fill_diagonal": lambda op, x, *args: x._is_view(),
    "correct_histc": lambda op, x, *args: not _is_fraction(x),
    "correct_grouped_mm": lambda op, *args: True,
    "correct_unbatched_loss": lambda op, scores, *_: scores.dim() == 1,
    "compute_on_cpu _linalg_svd": lambda op, x, *args, **_: x.dim() > 2,
    "compute_on_cpu _embedding_bag_forward_only": lambda op, *args: args[4] == _BY_MAXIMUM,
    "compute_on_cpu pdist": lambda op, x, p=2: p in (0, math.inf),
    "compute_on_cpu roll": lambda op, x, *_: not x.numel(),
    "compute_on_cpu _linalg_slogdet": lambda op, x: (
        x.is_complex() or (x.requires_grad and lookup("torch").is_grad_enabled())
    ),
    DRAWS: lambda op, *args, generator=None, **_: not generator and (op != "native_dropout" or all(args[1:])),
    **dict.fromkeys(COMPLEX, lambda op, x, *args, **_: is_tensor(x) and x.is_complex()),
}


def call_of(name: str) -> str:
    """The line that registers one of `FAULTS`."""
    recipe, _, argument = name.partition(" ")
    return f'{recipe}("{argument}")' if argument else f"{recipe}()"


def is_faulty(name: str, op: str, args: Any, kwargs: Any) -> bool:
    with contextlib.suppress(IndexError, TypeError, ValueError):  # such arguments get torch's own error
        return bool(FAULTS[name](op, *args, **kwargs))
    return False
