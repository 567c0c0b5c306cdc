"""Each recipe beside the op that it replaces, with the arguments to try."""

import torch
import torch.nn.functional as F
from recipes.agreement import Case, on

from portnb.recipes import (
    adaptive_pooling,
    attention,
    distances,
    einsum,
    elementwise,
    embeddings,
    grid_sample,
    interpolate,
    limits,
    lookups,
    losses,
    masked,
    max_pooling,
    patches,
    reductions,
    sparse,
)

CASES = []


def add(recipe, original, shapes, *variants, inputs="ties nan empty", xla=2):
    """A variant is keyword arguments or a whole call. The first `xla` of them also run on XLA."""
    for at, variant in enumerate(variants or [{}]):
        call = variant if callable(variant) else lambda op, *x, options=variant: op(*x, **options)
        CASES.append(Case(recipe, original, shapes, call, inputs, at < xla))


SEEN = torch.tensor([[1, 0, 1], [0, 0, 0], [1, 1, 0]]).bool()
sdpa = attention.attention_by_matmul, F.scaled_dot_product_attention
add(
    *sdpa,
    [(2, 2, 3, 4)] * 3,
    lambda op, q, k, v: op(q, k, v, on(q, SEEN)),
    {"is_causal": True},
    {"scale": 0.3},
    lambda op, q, k, v: op(q, k, v, on(q, SEEN).to(q.dtype).log1p()),
    inputs="ties empty",
)
add(*sdpa, [(1, 4, 2, 4), (1, 2, 3, 4), (1, 2, 3, 4)], {"enable_gqa": True, "is_causal": True}, inputs="ties")

for at, (equation, shapes) in enumerate(
    {
        "...ij,...jk->...ik": [(2, 1, 2, 3), (3, 3, 2)],
        "bii,ij,bjk->kb": [(2, 3, 3), (3, 2), (2, 2, 4)],
        "ba, aC": [(2, 3), (3, 4)],
        "ii": [(3, 3)],
        "i,j": [(2,), (3,)],
        "ij,ij->": [(2, 1), (2, 3)],
        "a...b->b": [(2, 3, 2)],
        "iii,->i": [(2, 2, 2), ()],
        "ij,ij,ij->j": [(2, 3)] * 3,
    }.items()
):
    add(
        einsum.einsum_by_matmul,
        torch.einsum,
        shapes,
        lambda op, *x, e=equation: op(e, *x),
        inputs="ties nan",
        xla=at < 2,
    )
add(einsum.einsum_by_matmul, torch.einsum, [(2, 3), (2, 4)], lambda op, *x: op("ij,ik->jk", x), xla=0)

add(elementwise.glu_by_halves, F.glu, [(3, 4, 2)], {"dim": 1}, {}, xla=1)
add(
    elementwise.hardsigmoid_by_clamp,
    F.hardsigmoid,
    [(3, 4)],
    lambda op, x: op(3 * x),
    lambda op, x: op(3 * x, True),
)
add(elementwise.mish_by_softplus, F.mish, [(3, 4)], {}, lambda op, x: op(x * 30, True))
add(elementwise.logit_by_log, torch.logit, [(3, 4)], lambda op, x: op(x, 0.1), lambda op, x: op(x.sigmoid()))
add(elementwise.sinc_by_sin, torch.sinc, [(3, 4)])
add(
    elementwise.complex_abs_by_parts,
    torch.abs,
    [(5, 2)],
    lambda op, x: op(torch.view_as_complex(x)),
    {},
    xla=1,
)

for p in (2, 1, 3, 0.5, torch.inf, 0):
    kinds = "ties empty" if p in (0, torch.inf) else "ties nan empty"
    add(
        distances.cdist_by_differences, torch.cdist, [(2, 4, 2), (2, 3, 2)], {"p": p}, inputs=kinds, xla=p > 1
    )
    add(distances.pdist_by_differences, F.pdist, [(5, 2)], {"p": p}, inputs=kinds, xla=p == 2)
add(distances.cdist_by_differences, torch.cdist, [(26, 2), (2, 2)])

for mode in ("bilinear", "nearest", "bicubic"):
    for padding in ("zeros", "border", "reflection"):
        options = [{"mode": mode, "padding_mode": padding, "align_corners": flag} for flag in (False, True)]
        pair = grid_sample.grid_sample_by_gather, F.grid_sample
        on_xla = (mode, padding) in [("bilinear", "reflection"), ("nearest", "zeros")]
        add(*pair, [(2, 2, 3, 4), (2, 2, 2, 2)], *options, inputs="ties empty", xla=on_xla)
        if mode != "bicubic":
            add(*pair, [(1, 2, 1, 3, 2), (1, 2, 1, 2, 3)], *options, inputs="ties", xla=0)

for mode, rank in [
    ("nearest", 1),
    ("nearest", 3),
    ("nearest-exact", 2),
    ("linear", 1),
    ("bilinear", 2),
    ("trilinear", 3),
    ("bicubic", 2),
    ("area", 2),
]:
    options = [
        {"size": (7, 3, 2)[:rank]},
        {"scale_factor": 1.7},
        {"scale_factor": 0.6, "recompute_scale_factor": True},
        {"scale_factor": 2},
    ]
    if "linear" in mode or mode == "bicubic":
        options += [{"size": 6, "align_corners": True}, {"size": 1, "align_corners": True}]
    if mode in ("bilinear", "bicubic"):
        options += [
            {"size": (2, 7), "antialias": True},
            {"size": 3, "antialias": True, "align_corners": True},
        ]
    add(
        interpolate.interpolate_by_gather,
        F.interpolate,
        [(1, 2, *(5, 4, 3)[:rank])],
        *[o | {"mode": mode} for o in options],
        inputs="ties nan empty" if "nearest" in mode else "ties empty",
        xla=1,
    )
    if mode == "nearest" or "linear" in mode:
        add(
            interpolate.resize_by_neighbours,
            F.interpolate,
            [(1, 2, *(5, 4, 3)[:rank])],
            *[o | {"mode": mode} for o in options if not {"antialias", "recompute_scale_factor"} & set(o)],
            inputs="ties nan empty" if "nearest" in mode else "ties empty",
            xla=1,
        )

for rank in (1, 2, 3):
    image, size = [(2, 2, *(5, 4, 3)[:rank])], {"output_size": (3, 5, 2)[:rank]}
    for name, options in [("avg", size), ("max", size | {"return_indices": True})]:
        name = f"adaptive_{name}_pool{rank}d"
        add(
            getattr(adaptive_pooling, name + "_by_windows"),
            getattr(F, name),
            image,
            options,
            {"output_size": 2},
            xla=1,
        )
    add(
        getattr(max_pooling, f"max_pool{rank}d_by_indices"),
        getattr(F, f"max_pool{rank}d"),
        image,
        {"kernel_size": 2},
        {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True},
        {"kernel_size": 2, "dilation": 2, "return_indices": True},
    )
    add(
        getattr(limits, f"conv{rank}d_by_groups"),
        getattr(F, f"conv{rank}d"),
        [(2, 4, *[3] * rank), (4, 2, *[2] * rank), (4,)],
        {"groups": 2, "stride": 2, "padding": 1},
        inputs="ties nan",
    )

WINDOW = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": 1, "stride": (1, 2)}
add(patches.unfold_by_gather, F.unfold, [(2, 2, 4, 5)], WINDOW, {"kernel_size": 2}, xla=1)
add(patches.fold_by_scatter, F.fold, [(2, 12, 12)], WINDOW | {"output_size": (4, 5)})
add(patches.tensor_unfold_by_gather, torch.Tensor.unfold, [(2, 6, 2)], lambda op, x: op(x, -2, 3, 2))
add(patches.channel_shuffle_by_transpose, F.channel_shuffle, [(2, 6, 2)], {"groups": 2})

add(
    losses.huber_loss_by_where,
    F.huber_loss,
    [(3, 4)] * 2,
    {},
    {"delta": 0.5, "reduction": "none"},
    lambda op, x, y: op(x, y, weight=y.detach().abs()),
    xla=1,
)
add(
    losses.smooth_l1_loss_by_where,
    F.smooth_l1_loss,
    [(3, 4)] * 2,
    {"beta": 2.0},
    {"beta": 0.0},
    {"size_average": False},
    xla=1,
)
add(
    losses.multi_margin_loss_by_gather,
    F.multi_margin_loss,
    [(3, 4)],
    lambda op, x: op(x, on(x, [0, 3, 3])),
    lambda op, x: op(x, on(x, [0, 3, 1]), 2, 0.5, on(x, [1, 2, 3, 4]).to(x.dtype), reduction="none"),
    lambda op, x: op(x[0], on(x, 2), reduction="none"),
    inputs="ties nan",
)
add(
    losses.multilabel_margin_loss_by_pairs,
    F.multilabel_margin_loss,
    [(2, 4)],
    lambda op, x: op(x, on(x, [[3, 0, -1, 1], [2, 2, 1, -1]])),
    inputs="ties nan",
)

add(masked.sum_where, lambda x, m: x[m].sum(), [(3, 4)], lambda op, x: op(x, x > 0))
add(
    masked.mean_where,
    lambda x, m: x[m].mean(),
    [(3, 4)],
    lambda op, x: op(x, x > 0),
    lambda op, x: op(x, x[:, 0] > 0),
)
add(
    masked.loss_where,
    lambda loss, x, y, m, **options: loss(x[m], y[m], **options),
    [(4, 2, 3)] * 2,
    lambda op, x, y: op(F.mse_loss, x, y.masked_fill(y < 0, torch.nan), y >= 0),
    lambda op, x, y: op(
        F.cross_entropy, x, y.argmax(-1), y[..., 0] > -0.5, weight=on(x, [1.0, 2, 3]).to(x.dtype)
    ),
    lambda op, x, y: op(torch.nn.CrossEntropyLoss(ignore_index=1), x, y.argmax(-1), y[..., 0] > -0.5),
    lambda op, x, y: op(torch.nn.L1Loss(reduction="sum"), x, y, y[:, 0, 0] > 0),
    lambda op, x, y: op(F.kl_div, x, y.detach().softmax(-1), y[..., 0] > -0.5, reduction="batchmean"),
    inputs="ties nan",
)

add(reductions.nansum_by_where, torch.nansum, [(3, 4)], {}, {"dim": 1, "keepdim": True})
add(reductions.nanmean_by_where, torch.nanmean, [(3, 4)], {}, {"dim": (0,)})
add(reductions.trace_by_diagonal, torch.trace, [(3, 4)])
add(
    reductions.median_by_sort,
    torch.median,
    [(3, 4)],
    {},
    {"dim": 1},
    {"dim": 0, "keepdim": True},
    inputs="ties nan",
)
add(
    reductions.kthvalue_by_sort,
    torch.kthvalue,
    [(3, 4)],
    {"k": 2},
    {"k": 3, "dim": 0, "keepdim": True},
    inputs="nan",
)
add(reductions.logaddexp_by_shift, torch.logaddexp, [(3, 4)] * 2)
add(
    reductions.logcumsumexp_by_doubling,
    torch.logcumsumexp,
    [(2, 5)],
    {"dim": 1},
    lambda op, x: op(x * 200, 0),
    xla=1,
)

add(
    lookups.bincount_fixed_length,
    torch.bincount,
    [(9,)],
    lambda op, x: op((x > 0).long(), minlength=3),
    lambda op, x: op((x > 0).long(), x.detach(), 2),
    inputs="ties nan",
)
add(
    lookups.bincount_by_scatter, torch.bincount, [(9,)], lambda op, x: op(x.abs().long()), inputs="ties empty"
)
add(
    lookups.searchsorted_by_bisection,
    torch.searchsorted,
    [(2, 4), (2, 5)],
    lambda op, x, s: op(s.sort().values, x),
    lambda op, x, s: op(s, x, side="right", sorter=s.argsort(), out_int32=True),
)
add(
    lookups.bucketize_by_bisection,
    torch.bucketize,
    [(2, 4), (4,)],
    lambda op, x, s: op(x, s.sort().values, right=True),
    lambda op, x, s: op(0.0, s.sort().values),
    lambda op, x, s: op(0.1, torch.tensor([0.1, 0.3], dtype=torch.float64).to(s.device)),
)
add(
    lookups.isin_by_comparison,
    torch.isin,
    [(2, 4), (3,)],
    lambda op, x, y: op(x.detach().round(), y.detach().round()),
    lambda op, x, y: op(x.detach(), 1, invert=True),
    lambda op, x, y: op(torch.tensor([0.1, 0.3], dtype=torch.float64).to(x.device), 0.1),
)

for mode in ("sum", "mean", "max"):
    add(
        embeddings.embedding_bag_by_scatter,
        F.embedding_bag,
        [(4, 3)],
        lambda op, w, m=mode: op(on(w, [0, 1, 1, 3, 2]), w, on(w, [0, 0, 4, 5]), mode=m, padding_idx=-1),
        lambda op, w, m=mode: op(on(w, [[0, 1], [2, 2]]), w, mode=m),
        lambda op, w, m=mode: op(on(w, [0, 1, 3]), w, on(w, [0, 1, 3]), mode=m, include_last_offset=True),
        inputs="ties" if mode == "max" else "ties nan",
        xla=1,
    )
add(
    embeddings.embedding_bag_by_scatter,
    F.embedding_bag,
    [(4, 3), (1, 2)],
    lambda op, w, s: op(on(w, [[0, 3]]), w, mode="sum", per_sample_weights=s),
    inputs="ties nan",
)
add(
    embeddings.embedding_with_frozen_padding,
    F.embedding,
    [(4, 3)],
    lambda op, w: op(on(w, [[0, 3, 1]]), w, -1),
    inputs="ties nan",
)

add(
    limits.gru_cell_by_gru,
    torch.gru_cell,
    [(2, 3), (2, 2), (6, 3), (6, 2), (6,), (6,)],
    {},
    lambda op, *x: op(*x[:4]),
    inputs="ties nan",
    xla=1,
)
add(limits.cat_in_chunks, torch.cat, [(1, 2)], lambda op, x: op([x, 2 * x, -x] * 50, -1))
add(limits.stack_in_chunks, torch.stack, [(1, 2)], lambda op, x: op([x, 2 * x, -x] * 50, -1))
add(
    limits.conv2d_widened,
    F.conv2d,
    [(2, 2, 4, 3), (2, 2, 3, 3)],
    {"stride": 2},
    {"stride": (1, 3), "padding": 1},
    {"padding": "same"},
    inputs="ties nan",
    xla=1,
)
add(
    limits.max_unpool2d_by_scatter,
    F.max_unpool2d,
    [(2, 2, 4, 4)],
    lambda op, x: op(*F.max_pool2d_with_indices(x, 2), 2),
    lambda op, x: op(*F.max_pool2d_with_indices(x, 3, 1, 1), 3, 1, 1, x.shape),
    xla=1,
)

EDGES = [[0, 0, 2, 2, 2], [1, 3, 0, 0, 2]]  # one entry is listed twice


def summed_densely(indices, values, size):
    return values.new_zeros(size).index_put(tuple(indices), values, accumulate=True)


add(
    sparse.SparseByIndex,
    summed_densely,
    [(5,), (4, 3)],
    lambda op, v, x: torch.mm(op(on(v, EDGES), v, (3, 4)), x),
    lambda op, v, x: x @ op(on(v, EDGES), v, (3, 4)),
    lambda op, v, x: op(on(v, EDGES), v, (3, 4)).t() @ x[0],
    lambda op, v, x: torch.matmul(op(on(v, EDGES), v, (3, 4)), torch.stack([x, -x])),
    lambda op, v, x: torch.addmm(x[0], op(on(v, EDGES), v, (3, 4)), x, alpha=2),
    inputs="ties",
    xla=4,
)
