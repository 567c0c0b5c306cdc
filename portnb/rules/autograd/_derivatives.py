"""The ops that lack a derivative, with the recipes that have it."""

from __future__ import annotations

import re
from dataclasses import dataclass

_F = "torch.nn.functional."


@dataclass(frozen=True)
class Op:
    message: str  # a pattern for the name in the error
    node: str  # and for the forward op's name in the autograd graph
    function: str
    recipe: str = ""
    layer: str = ""
    layer_recipe: str = ""

    @property
    def name(self) -> str:
        return self.function.rpartition(".")[2]


ATTENTION = Op("_scaled_dot_product", "ScaledDotProduct", f"{_F}scaled_dot_product_attention")
FLOOR = Op("floor_divide", "NotImplemented", "torch.floor_divide")
_OPS = (
    ATTENTION,
    FLOOR,
    Op("heaviside", "NotImplemented", "torch.heaviside", "elementwise.heaviside_with_gradient"),
    Op("grid_sampler", "(Cudnn)?GridSampler", f"{_F}grid_sample", "grid_sample.grid_sample_by_gather"),
    Op("_cdist", "Cdist", "torch.cdist", "distances.cdist_by_differences"),
    Op("_pdist", "Pdist", f"{_F}pdist", "distances.pdist_by_differences"),
    Op("ctc_loss", "(Cudnn)?CtcLoss", f"{_F}ctc_loss"),
    Op(
        "hardsigmoid",
        "Hardsigmoid",
        f"{_F}hardsigmoid",
        "elementwise.hardsigmoid_by_clamp",
        "torch.nn.Hardsigmoid",
        "elementwise.HardsigmoidByClamp",
    ),
    Op(
        "_embedding_bag",
        "EmbeddingBag",
        f"{_F}embedding_bag",
        "embeddings.embedding_bag_by_scatter",
        "torch.nn.EmbeddingBag",
        "embeddings.EmbeddingBagByScatter",
    ),
    Op(
        "multi_margin_loss",
        "MultiMarginLoss",
        f"{_F}multi_margin_loss",
        "losses.multi_margin_loss_by_gather",
        "torch.nn.MultiMarginLoss",
        "losses.MultiMarginLossByGather",
    ),
    Op(
        "multilabel_margin_loss",
        "MultilabelMarginLoss",
        f"{_F}multilabel_margin_loss",
        "losses.multilabel_margin_loss_by_pairs",
        "torch.nn.MultiLabelMarginLoss",
        "losses.MultiLabelMarginLossByPairs",
    ),
)


def op_named(name: str) -> Op:
    """The op behind the name in an error. One that is not listed has no recipe."""
    plain = re.sub(r"_backward.*|\d+$", "", name).strip("_")
    unknown = Op(name, plain.replace("_", ""), f"torch.{plain}")
    return next((op for op in _OPS if re.search(op.message, name)), unknown)
