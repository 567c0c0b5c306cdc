"""The ops that may fall back to the CPU: their counters, their spellings, and the recipe for each."""

from __future__ import annotations

import re
from dataclasses import dataclass

_F = "torch.nn.functional."


@dataclass(frozen=True)
class Op:
    counters: str  # a pattern of the names after `aten::`
    functions: tuple[str, ...]
    recipe: str = ""
    method: str = ""
    layer: str = ""  # in `torch.nn`
    layer_recipe: str = ""

    def moved(self, counter: str) -> bool:
        return re.fullmatch(self.counters, counter) is not None


def _layer(counters: str, function: str, recipe: str, layer: str, layer_recipe: str) -> Op:
    return Op(counters, (_F + function,), recipe, "", layer, f"{recipe.partition('.')[0]}.{layer_recipe}")


def _method(counters: str, name: str, recipe: str) -> Op:
    return Op(counters, (f"torch.{name}", f"torch.special.{name}"), recipe, name)


def _pool(kind: str, rank: int) -> Op:
    name, layer = f"adaptive_{kind}_pool{rank}d", f"Adaptive{kind.title()}Pool{rank}d"
    counters = f"_?adaptive_{kind}_pool{max(rank, 2)}d.*"
    return _layer(counters, name, f"adaptive_pooling.{name}_by_windows", layer, f"{layer}ByWindows")


OPS = (
    *(_pool(kind, rank) for kind in ("avg", "max") for rank in (1, 2, 3)),
    _layer(
        "_?upsample_.*", "interpolate", "interpolate.interpolate_by_gather", "Upsample", "UpsampleByGather"
    ),
    _layer("glu.*", "glu", "elementwise.glu_by_halves", "GLU", "GLUByHalves"),
    _layer("huber_loss.*", "huber_loss", "losses.huber_loss_by_where", "HuberLoss", "HuberLossByWhere"),
    _layer("im2col|col2im", "unfold", "patches.unfold_by_gather", "Unfold", "UnfoldByGather"),
    _layer("im2col|col2im", "fold", "patches.fold_by_scatter", "Fold", "FoldByScatter"),
    _layer(
        "channel_shuffle",
        "channel_shuffle",
        "patches.channel_shuffle_by_transpose",
        "ChannelShuffle",
        "ChannelShuffleByTranspose",
    ),
    _layer(
        "_embedding_bag.*",
        "embedding_bag",
        "embeddings.embedding_bag_by_scatter",
        "EmbeddingBag",
        "EmbeddingBagByScatter",
    ),
    _layer(
        "multi_margin_loss.*",
        "multi_margin_loss",
        "losses.multi_margin_loss_by_gather",
        "MultiMarginLoss",
        "MultiMarginLossByGather",
    ),
    _layer(
        "multilabel_margin_loss.*",
        "multilabel_margin_loss",
        "losses.multilabel_margin_loss_by_pairs",
        "MultiLabelMarginLoss",
        "MultiLabelMarginLossByPairs",
    ),
    Op("grid_sampler_.*", (_F + "grid_sample",), "grid_sample.grid_sample_by_gather"),
    Op("_cdist_.*", ("torch.cdist",), "distances.cdist_by_differences"),
    Op("_pdist_.*", ("torch.pdist", _F + "pdist"), "distances.pdist_by_differences"),
    Op("unfold_(backward|copy)", (), "patches.tensor_unfold_by_gather", "unfold"),
    Op("searchsorted.*", ("torch.searchsorted",), "lookups.searchsorted_by_bisection"),
    Op("bucketize.*", ("torch.bucketize",), "lookups.bucketize_by_bisection"),
    Op("isin.*", ("torch.isin",), "lookups.isin_by_comparison"),
    _method("logit_backward.*", "logit", "elementwise.logit_by_log"),
    _method("sinc.*", "sinc", "elementwise.sinc_by_sin"),
    _method("bincount", "bincount", "lookups.bincount_by_scatter"),
    _method("nansum", "nansum", "reductions.nansum_by_where"),
    _method("nansum", "nanmean", "reductions.nanmean_by_where"),
    _method("median.*", "median", "reductions.median_by_sort"),
    _method("logaddexp(\\..*)?", "logaddexp", "reductions.logaddexp_by_shift"),
    _method("_logcumsumexp", "logcumsumexp", "reductions.logcumsumexp_by_doubling"),
)
PLAIN_RESIZE = _layer(  # a third as long to paste
    "_?upsample_.*",
    "interpolate",
    "interpolate.resize_by_neighbours",
    "Upsample",
    "UpsampleByNeighbours",
)
SIZED_BY_DATA = Op("nonzero|masked_select|_?unique.*|repeat_interleave.*", ())  # for `boolean-mask`
ONLY_OFF_TPU = Op(
    "upsample_(nearest|bilinear)2d_backward.*", ()
)  # a port is meant for a TPU, which has these
WEIGHT_NORM = Op(
    "_weight_norm_interface.*",
    ("torch.nn.utils.weight_norm", "torch.nn.utils.parametrizations.weight_norm"),
    "weight_norm.weight_norm_on_device",
)
