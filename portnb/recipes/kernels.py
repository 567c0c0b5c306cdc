"""Kernels for XLA tensors, in place of those that give other values than the CPU's. Each serves every caller."""

import functools
import typing

import torch


def original_of(op: typing.Any, key: str) -> typing.Callable:
    """An op as torch and XLA have it, whatever has been registered for it at this dispatch key since."""
    is_basic = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Autograd")
    keys = torch._C.DispatchKey
    if key == "BackendSelect":  # the last key before the device's own

        def on_device(*args: typing.Any) -> typing.Any:
            is_xla = any(getattr(x, "is_xla", False) for x in torch.utils._pytree.tree_leaves(args))
            return op.redispatch(torch._C.DispatchKeySet(keys.XLA if is_xla else keys.CPU), *args)

        return on_device
    return functools.partial(op._op_dk, keys.Autograd if is_basic else keys.CompositeImplicitAutograd)


def call_kernels(
    op: typing.Any, call: typing.Callable, /, *args: typing.Any, **kwargs: typing.Any
) -> typing.Any:
    """Each of an op's kernels takes the one before it for the original."""
    for kernel in getattr(op, "xla_kernels", {}).values():
        call = functools.partial(kernel, call)
    return call(*args, **kwargs)


def register_for_xla(op: typing.Any, kernel: typing.Callable, key: str = "AutogradXLA") -> None:
    """From now on, `op(*args)` of XLA tensors is `kernel(original, *args)`."""
    vars(op).setdefault("xla_kernels", {})[kernel.__name__] = kernel
    if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        torch.library.impl(op.name(), key, functools.partial(call_kernels, op, original_of(op, key)))


def correct_batch_norm() -> None:
    """XLA's BatchNorm tracks too small a variance, fails far from zero, and has no gradient in evaluation mode."""

    def batch_norm(original: typing.Callable, x: torch.Tensor, *args: typing.Any) -> torch.Tensor:
        weight, bias, mean, variance, training, rate, eps, _ = args
        shape, n = (-1,) + (1,) * (x.dim() - 2), x.numel() // x.shape[1]
        if not training:
            if not (y := original(x, *args)).requires_grad:
                return y
            z = (x - mean.view(shape)) * (variance + eps).rsqrt().view(shape)
            z = z if weight is None else z * weight.view(shape)
            return (z if bias is None else z + bias.view(shape)).to(y.dtype)
        # XLA's variance is mean(x²) - mean(x)². Unlike pixels, features and signals may be far from zero.
        centre = x.detach().mean([0, *range(2, x.dim())]) if n and x.dim() < 4 else None
        y, _, scale, *_ = torch._batch_norm_impl_index(x if centre is None else x - centre.view(shape), *args)
        if mean is not None and centre is not None:
            mean.data.add_(centre, alpha=rate)
        if mean is not None and 1 < n < 10_000:  # beyond that it is off by less than 0.01%
            variance.data.add_(scale.data**-2 - eps, alpha=rate / (n - 1))
        # A checkpoint's second pass stops at its last product, which has to come after these updates.
        return y if centre is None else y * y.new_ones(())

    register_for_xla(torch.ops.aten.batch_norm.default, batch_norm)


def correct_layer_norm() -> None:
    """XLA's variance is mean(x²) - mean(x)², which fails far from zero. This centres the input first."""

    def layer_norm(
        original: typing.Callable, x: torch.Tensor, shape: list[int], *args: typing.Any
    ) -> torch.Tensor:
        return original(x - x.detach().mean(list(range(-len(shape), 0)), True), shape, *args)

    def group_norm(
        original: typing.Callable, x: torch.Tensor, groups: int, *args: typing.Any
    ) -> torch.Tensor:
        parts = x.reshape(len(x), groups, -1)
        return original((parts - parts.detach().mean(2, True)).view(x.shape), groups, *args)

    register_for_xla(torch.ops.aten.layer_norm.default, layer_norm)
    register_for_xla(torch.ops.aten.group_norm.default, group_norm)


def is_half(x: typing.Any) -> bool:
    """A tensor of float16 or bfloat16."""
    return torch.is_tensor(x) and x.dtype in (torch.half, torch.bfloat16)


def correct_half_precision() -> None:
    """In half precision XLA adds, counts and finds pixels in that precision too. This takes float32, as torch does."""

    def widened(original: typing.Callable, *args: typing.Any, **options: typing.Any) -> typing.Any:
        if options.get("dtype"):
            return original(*args, **options)
        return original(*(x.float() if is_half(x) else x for x in args), **options)

    def rounded(original: typing.Callable, *args: typing.Any, **options: typing.Any) -> typing.Any:
        result = widened(original, *args, **options)
        if options.get("dtype") or not any(map(is_half, args)):
            return result
        dtype = functools.reduce(torch.promote_types, (x.dtype for x in args if torch.is_tensor(x)))
        return torch.utils._pytree.tree_map(lambda y: y.to(dtype) if y.is_floating_point() else y, result)

    def as_on_a_gpu(*args: typing.Any, **options: typing.Any) -> typing.Any:
        return (widened if torch.is_autocast_enabled("xla") else rounded)(*args, **options)

    def with_statistics(original: typing.Callable, x: torch.Tensor, *args: typing.Any) -> typing.Any:
        wide = [t.float() if is_half(t) else t for t in (x, *args)]
        y, *saved = original(*wide)
        for running, updated in zip(args[2:4], wide[3:5], strict=True):
            if args[4] and running is not updated:
                running.data.copy_(updated)
        return y.to(x.dtype), *saved

    def with_bias(
        original: typing.Callable, x: torch.Tensor, w: torch.Tensor, *args: typing.Any
    ) -> torch.Tensor:
        if not is_half(args[0]):
            return original(x, w, *args)
        bias = args[0].view(-1, *[1] * (x.dim() - 2))  # added apart, so that its gradient is a `sum`
        return original(x, w, None, *args[1:]) + bias

    for kernel, names in {
        rounded: """mean mean.dim var.correction std.correction var_mean.correction std_mean.correction _softmax
            _log_softmax avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d upsample_nearest2d
            upsample_bilinear2d mse_loss smooth_l1_loss soft_margin_loss nll_loss nll_loss2d binary_cross_entropy
            binary_cross_entropy_with_logits prelu multinomial bernoulli""",
        as_on_a_gpu: """sum sum.dim_IntList cumsum cumprod exp log log1p logsumexp softplus norm.Scalar
            norm.ScalarOpt_dim linalg_vector_norm cosine_similarity layer_norm group_norm huber_loss grid_sampler
            bilinear tensordot cross scatter_add _upsample_bilinear2d_aa _upsample_bicubic2d_aa""",
    }.items():
        for name, _, overload in (name.partition(".") for name in names.split()):
            register_for_xla(getattr(getattr(torch.ops.aten, name), overload or "default"), kernel)
    register_for_xla(torch.ops.aten.native_batch_norm.default, with_statistics)
    register_for_xla(torch.ops.aten.convolution.default, with_bias)


def correct_elu_gradient() -> None:
    """XLA's gradient of ELU, SELU and CELU is wrong for negative inputs. This registers torch's formula."""

    def backward(original: typing.Callable, grad: torch.Tensor, *args: typing.Any) -> torch.Tensor:
        alpha, scale, rate, is_result, x = args
        below = x + alpha * scale if is_result else alpha * scale * (x.clamp(max=0) * rate).exp()
        return torch.where(x > 0, grad * scale, grad * rate * below)

    register_for_xla(torch.ops.aten.elu_backward.default, backward)


def correct_hardtanh_gradient() -> None:
    """On XLA a gradient passes ReLU6 and hardtanh at exactly a bound, as at 0. This stops it there, as torch does."""

    def backward(
        original: typing.Callable, grad: torch.Tensor, x: torch.Tensor, low: float, high: float
    ) -> torch.Tensor:
        return grad.masked_fill((x - low <= 0) | (x - high >= 0), 0)

    register_for_xla(torch.ops.aten.hardtanh_backward.default, backward)


def correct_smooth_l1_gradient() -> None:
    """XLA's gradient of this loss is finite for a NaN, so a test of the gradients passes. This keeps the NaN."""

    def backward(
        original: typing.Callable, grad: torch.Tensor, x: torch.Tensor, y: torch.Tensor, *args: typing.Any
    ) -> torch.Tensor:
        return original(grad, x, y, *args).masked_fill((x - y).isnan(), torch.nan)

    register_for_xla(torch.ops.aten.smooth_l1_loss_backward.default, backward)


def correct_right_shift() -> None:
    """XLA's `>>` divides, and so rounds a negative number up. This registers a real shift."""

    def shift(original: typing.Callable, x: torch.Tensor, bits: typing.Any) -> torch.Tensor:
        return x.bitwise_right_shift(bits).to(torch.result_type(x, bits))

    for kind in ("Scalar", "Tensor"):
        register_for_xla(getattr(torch.ops.aten.__rshift__, kind), shift)
        register_for_xla(getattr(torch.ops.aten.__irshift__, kind), lambda _, x, bits: x.copy_(x >> bits))


def correct_devices() -> None:
    """XLA ignores a loss's weight, a bound or a sample while that is on the CPU. This moves it in each call."""

    def moved(original: typing.Callable, *args: typing.Any) -> torch.Tensor:
        return original(*(x.to(args[0].device) if torch.is_tensor(x) else x for x in args))

    aten = torch.ops.aten
    losses = aten.binary_cross_entropy.default, aten.triplet_margin_loss.default
    for op in (*losses, aten.clamp.Tensor, aten.clamp_.Tensor):
        register_for_xla(op, moved)


def correct_mixed_results() -> None:
    """Given tensors on the CPU and on XLA, some ops return a wrapper whose `numpy()` is garbage. This unwraps it."""

    def unwrapped(original: typing.Callable, x: torch.Tensor) -> torch.Tensor:
        if type(x) is torch.Tensor and x.is_cpu and torch._is_functional_tensor(x):
            torch._sync(x)
            x = torch._from_functional_tensor(x).cpu()
        return original(x)

    # `numpy()` and `tolist()` call both. Under `inference_mode` only the second is heard.
    register_for_xla(torch.ops.aten.resolve_conj.default, unwrapped, "AutogradCPU")
    register_for_xla(torch.ops.aten.resolve_neg.default, unwrapped, "Functionalize")


def correct_copy() -> None:
    """Between the CPU and XLA, `copy_` does not broadcast: the target takes the source's shape. This expands it."""

    def copy(
        original: typing.Callable, x: torch.Tensor, source: typing.Any, *args: typing.Any
    ) -> torch.Tensor:
        source = source if torch.is_tensor(source) else torch.tensor(source, dtype=x.dtype)
        return original(x, source if source.shape == x.shape else source.expand_as(x), *args)

    register_for_xla(torch.ops.aten.copy_.default, copy)


def correct_promotion() -> None:
    """Given two dtypes, these ops choose another on XLA, and so drop fractions or miss equals. This converts first."""

    def promoted(original: typing.Callable, *args: typing.Any, **kwargs: typing.Any) -> torch.Tensor:
        dtypes = [torch.result_type(args[0], x) for x in args[1:] if x is not None] or [args[0].dtype]
        dtype = functools.reduce(torch.promote_types, dtypes)
        return original(*(x.to(dtype) if torch.is_tensor(x) else x for x in args), **kwargs)

    aten = torch.ops.aten
    for op in (aten.clamp, aten.clamp_min, aten.clamp_max, aten.addcmul, aten.addcdiv):
        register_for_xla(op.default, promoted)
    register_for_xla(aten.addcmul_.default, lambda _, x, *args, **value: x.copy_(x.addcmul(*args, **value)))
    register_for_xla(aten.addcdiv_.default, lambda _, x, *args, **value: x.copy_(x.addcdiv(*args, **value)))
    for op in (aten.remainder, aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor, aten.__lshift__):
        register_for_xla(op.Scalar, promoted)
        register_for_xla(op.Tensor, promoted)
    for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge):
        register_for_xla(op.Tensor, promoted)
    register_for_xla(
        aten.where.self, lambda where, mask, *both: promoted(functools.partial(where, mask), *both)
    )


def correct_cumsum() -> None:
    """The CPU sums booleans and small integers as int64. XLA would keep their dtype."""

    def cumsum(
        original: typing.Callable, x: torch.Tensor, dim: int, dtype: typing.Any = None
    ) -> torch.Tensor:
        is_whole = not (dtype or x.is_floating_point() or x.is_complex())
        return original(x.long() if is_whole else x, dim, dtype=dtype)

    register_for_xla(torch.ops.aten.cumsum.default, cumsum)


def correct_floor_division() -> None:
    """XLA divides integers as float32, which is wrong from 2**24 on. This finds 22 bits at a time."""

    def divide(original: typing.Callable, x: typing.Any, y: typing.Any, **mode: typing.Any) -> torch.Tensor:
        rounding, dtype = mode.get("rounding_mode", "floor"), torch.result_type(x, y)
        if dtype.is_floating_point or not rounding:
            return original(x, y, **mode)
        x, y = (torch.as_tensor(part).to("xla", dtype) for part in (x, y))
        quotient = torch.zeros_like(multiple := x - x.fmod(y))
        for _ in range(3):
            quotient = quotient + ((multiple - quotient * y).float() / y.float()).round().to(dtype)
        return (
            quotient - ((multiple != x) & ((x < 0) != (y < 0))).to(dtype) if rounding == "floor" else quotient
        )

    aten = torch.ops.aten
    register_for_xla(aten.floor_divide.default, divide)
    register_for_xla(aten.div.Tensor_mode, divide)
    for op in (aten.floor_divide_.Tensor, aten.div_.Tensor_mode):
        register_for_xla(op, lambda original, x, y, **mode: x.copy_(divide(original, x, y, **mode)))


def pools_wrongly(x: torch.Tensor, window: list[int], *args: typing.Any) -> bool:
    """With `divisor_override` at a padded edge, or with `ceil_mode` and a window that exceeds the input."""
    exceeds = any(args[2:3]) and min(x.shape[-len(window) :]) < max(window)
    return exceeds or (any(args[4:]) and (args[2] or any(args[1])))


def resizes_wrongly(x: torch.Tensor, size: list[int], *args: typing.Any) -> bool:
    """To a fractional size. Off a TPU, also where a bilinear sample falls on a pixel but for its rounding."""
    import math

    import torch_xla

    corners = [option for option in args if isinstance(option, bool)]  # which only a bilinear call has
    is_fractional = any(n * (f or 0) % 1 for n, f in zip(x.shape[2:], args[len(corners) :], strict=False))
    if is_fractional or not corners or torch_xla.runtime.device_type() == "TPU":
        return is_fractional
    steps = ((old - corners[0], new - corners[0]) for old, new in zip(x.shape[2:], size, strict=True))
    ratios = ((old // g, new // g, g) for old, new in steps if (g := math.gcd(old, new)))
    return any(new.bit_count() > 1 and (g > 1 if corners[0] else old * new % 2) for old, new, g in ratios)


def correct_resampling() -> None:
    """XLA's average pooling and `interpolate` read other pixels for some options and sizes. Those run on the CPU."""

    def resample(
        is_wrong: typing.Callable, original: typing.Callable, x: torch.Tensor, *args: typing.Any
    ) -> torch.Tensor:
        return original(x.cpu(), *args).to(x.device) if is_wrong(x, *args) else original(x, *args)

    for op in (torch.ops.aten.avg_pool2d, torch.ops.aten.avg_pool3d):
        register_for_xla(op.default, lambda *args: resample(pools_wrongly, *args))
    for op in (torch.ops.aten.upsample_nearest2d, torch.ops.aten.upsample_bilinear2d):
        register_for_xla(op.default, lambda *args: resample(resizes_wrongly, *args))


def correct_max_norm() -> None:
    """XLA's `norm` gives 1 for `p=inf`, whatever the values. `vector_norm` is right."""

    def norm(
        original: typing.Callable, x: torch.Tensor, p: typing.Any = 2, *args: typing.Any, **dtype: typing.Any
    ) -> torch.Tensor:
        is_infinite = p in (torch.inf, -torch.inf)
        return (torch.linalg.vector_norm if is_infinite else original)(x, p, *args, **dtype)

    for kind in ("Scalar", "ScalarOpt_dtype", "ScalarOpt_dim", "ScalarOpt_dim_dtype"):
        register_for_xla(getattr(torch.ops.aten.norm, kind), norm)
    register_for_xla(torch.ops.aten.dist.default, lambda _, x, y, p=2: (x - y).norm(p))


def correct_comparisons() -> None:
    """XLA compares with a Python float as float64, so no float32 equals 0.1. This rounds the number first."""

    def compare(original: typing.Callable, x: torch.Tensor, number: typing.Any) -> torch.Tensor:
        if x.is_floating_point() and isinstance(number, float):
            number = torch.tensor(number, dtype=x.dtype, device="cpu").item()
        return original(x, number)

    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        register_for_xla(getattr(torch.ops.aten, name).Scalar, compare)
        register_for_xla(getattr(torch.ops.aten, name + "_").Scalar, compare)


def correct_index_ops() -> None:
    """XLA dies of indices straight from `max` or `sort`. It may also ignore a negative one, or reuse an old `dim`."""

    def along(
        original: typing.Callable,
        x: torch.Tensor,
        dim: int,
        index: torch.Tensor,
        *args: typing.Any,
        **options: typing.Any,
    ) -> torch.Tensor:
        if dim and torch.is_tensor(args[0]) and args[0].dim():
            turned = along(
                original, x.transpose(0, dim), 0, index, args[0].transpose(0, dim), *args[1:], **options
            )
            return turned.transpose(0, dim)
        is_fill = not (torch.is_tensor(args[0]) and args[0].dim()) and x.dim() > 0
        return original(
            x, dim, index + (index < 0) * x.shape[dim] if is_fill else index + 0, *args, **options
        )

    aten = torch.ops.aten
    register_for_xla(aten.embedding.default, lambda embed, table, ids, *args: embed(table, ids + 0, *args))
    register_for_xla(aten.index_select.default, lambda select, x, dim, index: select(x, dim, index + 0))
    for name in ("add.default", "copy.default", "reduce.default", "fill.int_Scalar", "fill.int_Tensor"):
        kind, overload = name.split(".")
        register_for_xla(getattr(getattr(aten, f"index_{kind}"), overload), along)
        register_for_xla(
            getattr(getattr(aten, f"index_{kind}_"), overload),
            lambda *args, **options: (along(*args, **options), args[1])[1],
        )


def correct_indexing() -> None:
    """XLA takes other elements of a slice, if the indices are apart, as in `x[rows, 1:, columns]`. This copies it."""
    register_for_xla(torch.ops.aten.index.Tensor, lambda index, x, indices: index(x.clone(), indices))


def correct_circular_padding() -> None:
    """XLA's reads a freed shape, if its input shares memory with one that has been changed. This pads a copy."""
    register_for_xla(torch.ops.aten._pad_circular.default, lambda pad, x, widths: pad(x.clone(), widths))


def correct_reused_graphs() -> None:
    """XLA takes two graphs that differ only in an option of these ops for one. These forms show the option."""

    def celu(original: typing.Callable, x: torch.Tensor, alpha: float = 1) -> torch.Tensor:
        return torch.nn.functional.elu(x / alpha) * alpha

    def pixel_shuffle(original: typing.Callable, x: torch.Tensor, n: int) -> torch.Tensor:
        blocks = x.unflatten(-3, (-1, n, n)).movedim((-4, -3), (-3, -1))
        return blocks.flatten(-4, -3).flatten(-2).clone()

    aten = torch.ops.aten
    register_for_xla(aten.celu.default, celu)
    register_for_xla(aten.celu_.default, lambda _, x, *alpha: x.copy_(celu(_, x, *alpha)))
    register_for_xla(aten.pixel_shuffle.default, pixel_shuffle)


def graph_marker(tensors: typing.Iterable[typing.Any]) -> list[torch.Tensor]:
    """XLA may run `(a - b) / b` as an earlier `(a - b) / a`. Computed with them, this keeps their graphs apart."""
    import zlib

    import torch_xla

    native = torch_xla._XLAC
    plain = (x for x in tensors if type(x) in (torch.Tensor, torch.nn.Parameter) and x.device.type == "xla")
    if not (pending := [x for x in plain if native._check_tensor_need_materialization([x])[0]]):
        return []
    text = native._get_xla_tensors_text(sorted(pending, key=native._xla_get_tensor_id))
    number = zlib.crc32(text.encode()) // 2
    return [torch.arange(number, number + 1, device=pending[0].device)]


def tensors_read(op: str, x: typing.Any, *args: typing.Any, **options: typing.Any) -> list[torch.Tensor]:
    """The tensors that a call of an op that copies takes to the CPU."""
    if op == "_to_cpu":
        return as_tensors(x)
    source, targets = (args[0], [x]) if op == "copy_" else (x, [*args, *options.values()])
    devices = (target.device if torch.is_tensor(target) else target for target in targets)
    return [source] if any(getattr(device, "type", None) == "cpu" for device in devices) else []


def correct_reads() -> None:
    """From now on, a tensor that is read is computed by a graph of its own."""

    def register(op: typing.Any, key: str) -> None:
        def read(original: typing.Callable, *args: typing.Any, **options: typing.Any) -> typing.Any:
            import torch_xla

            tensors = tensors_read(name := op.overloadpacket.__name__, *args, **options)
            if marker := graph_marker(tensors):
                torch_xla._XLAC._xla_sync_multi([*tensors, *marker], [], wait=True, sync_xla_data=False)
            return original(tensors) if name == "_to_cpu" else original(*args, **options)

        register_for_xla(op, read, key)

    aten = torch.ops.aten
    for op in (aten.to.device, aten.to.dtype_layout, aten.copy_.default):
        register(op, "AutogradXLA")
    # For `item()` and each op that XLA leaves to the CPU, for `on_cpu.add_(x)`, and for `out=on_cpu`.
    for op in (aten._to_cpu.default, aten._copy_from.default, aten._copy_from_and_resize.default):
        register(op, "BackendSelect")


def correct_syncs() -> None:
    """From now on, a sync runs a graph of its own. To find its tensors takes about 0.1 s."""
    import gc
    import inspect

    import torch_xla

    kinds = torch.Tensor, torch.nn.Parameter

    @functools.wraps(original := inspect.unwrap(torch_xla._XLAC._xla_step_marker))
    def sync(*args: typing.Any, **options: typing.Any) -> None:
        resume = gc.enable if gc.isenabled() else gc.disable
        gc.disable()  # until `_fix_weakref`, the list does not keep alive a tensor that only C++ holds
        found = [x for x in gc.get_objects() if type(x) in kinds and not x._fix_weakref()]
        resume()
        _marker, found = graph_marker(found + [x.grad for x in found if x.is_leaf]), []
        original(*args, **options)

    torch_xla._XLAC._xla_step_marker = sync


def correct_joins() -> None:
    """XLA runs `stack([a, b, b])` with the graph of `stack([a, b, a])`. This joins stored tensors on the CPU."""

    def join(original: typing.Callable, parts: list[torch.Tensor], *dim: int) -> torch.Tensor:
        import sys
        import traceback

        import torch_xla

        # `torch.compile` traces with real tensors too, and would take the result for a constant.
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        if (
            len(parts) > 2
            and all(type(x) is torch.Tensor and x.device.type == "xla" and not x.requires_grad for x in parts)
            and sum(torch_xla._XLAC._check_tensor_need_materialization(parts)) < len(parts) / 2
            and not any("dynamo_bridge" in name for name in files)
        ):
            return original(torch.ops.aten._to_cpu(parts), *dim).to(parts[0].device)
        return original(parts, *dim)

    for name in ("cat", "stack", "vstack", "hstack"):
        register_for_xla(getattr(torch.ops.aten, name).default, join)


def correct_bernoulli() -> None:
    """XLA draws only zeros into a tensor of integers, and fails on booleans. This draws floats, and converts them."""

    def draw(
        original: typing.Callable, x: torch.Tensor, *args: typing.Any, **generator: typing.Any
    ) -> torch.Tensor:
        return original(x if x.is_floating_point() else x.float(), *args, **generator).to(x.dtype)

    register_for_xla(torch.ops.aten.bernoulli.p, draw)
    register_for_xla(
        torch.ops.aten.bernoulli_.float, lambda fill, x, *args, **kw: x.copy_(draw(fill, x, *args, **kw))
    )


def correct_dropout() -> None:
    """The dropout of compiled code divides by p on XLA, and not by 1 - p. This is made of other ops."""

    def dropout(original: typing.Callable, x: torch.Tensor, p: float, train: bool | None) -> typing.Any:
        if train is False or p == 1:
            return original(x, p, train)
        kept = torch.rand_like(x, dtype=torch.float32) >= p
        return x * kept * (1 / (1 - p)), kept

    register_for_xla(torch.ops.aten.native_dropout.default, dropout)


def correct_complex() -> None:
    """XLA drops the imaginary part of a complex quotient, and does not conjugate in two backward passes."""

    def divide(original: typing.Callable, x: typing.Any, y: typing.Any) -> torch.Tensor:
        return x * (1 / y) if torch.is_tensor(x) and x.is_complex() else original(x, y)

    def backward(original: typing.Callable, grad: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        return original(grad, output.conj().resolve_conj())

    register_for_xla(torch.ops.aten.div.Tensor, divide)
    register_for_xla(torch.ops.aten.div.Scalar, divide)
    register_for_xla(torch.ops.aten.tanh_backward.default, backward)
    register_for_xla(torch.ops.aten.sigmoid_backward.default, backward)


def as_tensors(operands: list[typing.Any]) -> list[torch.Tensor]:
    """A kernel in Python gets the `2` of `copysign(x, 2)` as a number, and has to give a tensor back."""
    tensors = list(filter(torch.is_tensor, operands))
    return [
        n if torch.is_tensor(n) else torch.tensor(n, dtype=torch.result_type(tensors[0], n), device="cpu")
        for n in operands
    ]


def correct_complex128() -> None:
    """complex128 loses its imaginary part on the way to the CPU, where an FFT runs too. This sends real pairs."""

    def fetched(x: torch.Tensor) -> torch.Tensor:
        is_wide = x.device.type == "xla" and x.dtype == torch.complex128
        return torch.view_as_complex(torch.view_as_real_copy(x.resolve_conj()).cpu()) if is_wide else x

    def convert(original: typing.Callable, x: torch.Tensor, **options: typing.Any) -> torch.Tensor:
        return original(fetched(x) if str(options.get("device")) == "cpu" else x, **options)

    register_for_xla(torch.ops.aten._to_copy.default, convert)
    # Each op that XLA leaves to the CPU calls this one, below autograd.
    register_for_xla(
        torch.ops.aten._to_cpu.default,
        lambda original, xs: original([fetched(x) for x in as_tensors(xs)]),
        "BackendSelect",
    )


def correct_unbatched_loss() -> None:
    """XLA's `nll_loss` and `cross_entropy` kill the process if the scores have no batch axis. This adds one."""

    def nll_loss(
        original: typing.Callable, scores: torch.Tensor, label: torch.Tensor, *args: typing.Any
    ) -> torch.Tensor:
        if scores.dim() != 1:
            return original(scores, label, *args)
        return original(scores[None], label.reshape(-1), *args).squeeze()

    register_for_xla(torch.ops.aten.nll_loss.default, nll_loss)


def correct_fill_diagonal() -> None:
    """On XLA `fill_diagonal_` of a slice fails, or fills other places. This fills a copy, and writes that back."""
    op = torch.ops.aten.fill_diagonal_.default
    register_for_xla(op, lambda fill, x, *args: x.copy_(fill(x.clone(), *args)))


def correct_histc() -> None:
    """A GPU counts integers too. XLA leaves `histc` to the CPU, which takes only floats."""

    def histc(original: typing.Callable, x: torch.Tensor, *args: typing.Any) -> torch.Tensor:
        return original(x, *args) if x.is_floating_point() else original(x.cpu().double(), *args).to(x)

    register_for_xla(torch.ops.aten.histc.default, histc)


def correct_grouped_mm() -> None:
    """`grouped_mm` kills the process on XLA. Here every expert takes every row, so that no shape changes."""

    def grouped(
        original: typing.Callable, x: torch.Tensor, w: torch.Tensor, *args: typing.Any
    ) -> torch.Tensor:
        if (x.dim(), w.dim(), len(args)) != (2, 3, 1):
            return op(*(t.cpu() if torch.is_tensor(t) else t for t in (x, w, *args))).to("xla")
        owner = (torch.arange(len(x), device=x.device)[:, None] >= args[0]).sum(1, keepdim=True)
        return functools.reduce(torch.add, (x.where(owner == i, 0) @ one for i, one in enumerate(w)))

    op = torch.ops.aten._grouped_mm.default
    register_for_xla(op, grouped)


def correct_slices() -> None:
    """XLA refuses a slice that counts back past the start. This stops there, as the CPU does."""

    def sliced(original: typing.Callable, x: torch.Tensor, dim: int = 0, *bounds: typing.Any) -> torch.Tensor:
        return original(x, dim, *(bound and max(bound, -x.shape[dim]) for bound in bounds))

    register_for_xla(torch.ops.aten.slice.Tensor, sliced)


def compute_on_cpu(name: str) -> None:
    """From now on this op, which XLA gets wrong, runs on CPU copies. Gradients pass through."""

    def kernel(original: typing.Callable, *args: typing.Any, **kwargs: typing.Any) -> typing.Any:
        move = functools.partial(torch.utils._pytree.tree_map_only, torch.Tensor)
        return move(lambda result: result.to("xla"), op(*move(torch.Tensor.cpu, args), **kwargs))

    op = getattr(torch.ops.aten, name).default
    register_for_xla(op, kernel)
