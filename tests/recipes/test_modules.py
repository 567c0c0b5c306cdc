import copy
import warnings

import pytest
import torch
from recipes.agreement import assert_same, derivatives, no_fallback
from torch import nn

from portnb.recipes import (
    adaptive_pooling,
    attention,
    elementwise,
    embeddings,
    interpolate,
    limits,
    losses,
    max_pooling,
    patches,
    weight_norm,
)

IMAGE, ROWS, IDS = (2, 4, 5, 4), (2, 4), torch.tensor([[0, 2, 1, -1], [3, 1, -1, 0]])
LAYERS = [
    (elementwise.GLUByHalves, (1,), [IMAGE]),
    (elementwise.HardsigmoidByClamp, (), [ROWS]),
    (elementwise.MishBySoftplus, (), [ROWS]),
    (attention.MultiheadAttentionByMatmul, (4, 2), [ROWS] * 3),
    (interpolate.UpsampleByNeighbours, (None, 2, "bilinear", True), [IMAGE]),
    (interpolate.UpsampleByGather, (None, 2, "bilinear", True), [IMAGE]),
    (adaptive_pooling.AdaptiveAvgPool1dByWindows, (3,), [ROWS]),
    (adaptive_pooling.AdaptiveAvgPool2dByWindows, ((3, None),), [IMAGE]),
    (adaptive_pooling.AdaptiveAvgPool3dByWindows, (3,), [IMAGE]),
    (adaptive_pooling.AdaptiveMaxPool1dByWindows, (3,), [ROWS]),
    (adaptive_pooling.AdaptiveMaxPool2dByWindows, (3, True), [IMAGE]),
    (adaptive_pooling.AdaptiveMaxPool3dByWindows, (3,), [IMAGE]),
    (max_pooling.MaxPool1dByIndices, (2,), [ROWS]),
    (max_pooling.MaxPool2dByIndices, (3, 2, 1), [IMAGE]),
    (max_pooling.MaxPool3dByIndices, (2,), [IMAGE]),
    (patches.UnfoldByGather, (2, 2, 1, 3), [IMAGE[1:]]),
    (patches.FoldByScatter, (3, 2), [(8, 4)]),
    (patches.ChannelShuffleByTranspose, (2,), [IMAGE]),
    (losses.HuberLossByWhere, ("sum", 0.5), [ROWS, ROWS]),
    (losses.SmoothL1LossByWhere, (None, None, "none", 0.5), [ROWS, ROWS]),
    (losses.MultiMarginLossByGather, (2, 0.5), [ROWS, IDS[:, 0]]),
    (losses.MultiLabelMarginLossByPairs, (), [ROWS, IDS]),
    (embeddings.EmbeddingBagByScatter, (4, 3), [IDS.abs()]),
    (embeddings.EmbeddingWithFrozenPadding, (4, 3, 1), [IDS.abs()]),
    (limits.GRUCellByGRU, (4, 4), [ROWS, ROWS]),
    (limits.GRUCellByGRU, (4, 3, False), [(4,)]),
    (limits.Conv1dByGroups, (4, 6, 3, 1, "same", 1, 2), [(4, 5)]),
    (limits.Conv2dByGroups, (4, 6, 3, 2, 1, 1, 2, False, "reflect"), [IMAGE]),
    (limits.Conv3dByGroups, (4, 6, 2, 1, 0, 1, 2), [(4, 2, 2, 3)]),
    (limits.Conv2dWidened, (4, 6, 4, 2, 1, 1, 2, True, "circular"), [IMAGE]),
    (limits.MaxUnpool2dByScatter, (2,), [(1, 1, 2), torch.tensor([[[4, 3]]])]),
]


def output_and_gradients(layer, inputs):
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    output = layer(*inputs)
    output = output[0] if isinstance(output, tuple) else output
    leaves = [x for x in [*inputs, *layer.parameters()] if x.requires_grad]
    return [output.detach(), *torch.autograd.grad(output.sin().sum(), leaves)]


@pytest.mark.parametrize(("recipe", "arguments", "inputs"), LAYERS)
def test_swapping_the_class_of_a_live_layer_changes_nothing(recipe, arguments, inputs):
    torch.manual_seed(0)
    layer = recipe.__base__(*arguments)
    inputs = [torch.randn(x) if isinstance(x, tuple) else x for x in inputs]
    wanted, keys = output_and_gradients(layer, inputs), list(layer.state_dict())
    layer.__class__ = recipe
    assert_same(output_and_gradients(layer, inputs), wanted, 1e-5)
    assert list(layer.state_dict()) == keys


def test_multihead_attention_gains_a_second_derivative():
    layer, x = nn.MultiheadAttention(4, 2).double(), torch.randn(3, 1, 4).double().requires_grad_()

    def attend(x):
        return layer(x, x, x, need_weights=False)[0]

    with pytest.raises(RuntimeError, match="not implemented"):
        derivatives(attend, [x], 2)
    layer.__class__ = attention.MultiheadAttentionByMatmul
    assert torch.autograd.gradgradcheck(attend, [x], fast_mode=True)


@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("split", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm_stays_on_the_device(split, dim, xla):
    with warnings.catch_warnings(action="ignore"):
        layer, x = split(nn.Linear(3, 2), dim=dim), torch.randn(4, 3)
    wanted = output_and_gradients(layer, [x])
    layer = weight_norm.weight_norm_on_device(layer).to(xla)
    with no_fallback():
        got = output_and_gradients(layer, [x.to(xla)])
    assert_same(got, wanted, 1e-4)


def test_a_table_on_the_host_trains_with_sparse_adam(xla):
    plain = nn.Embedding(5, 2, sparse=True)
    hosted = copy.deepcopy(plain)
    hosted.__class__ = embeddings.EmbeddingOnHost
    for table, device in [(plain, "cpu"), (hosted, xla)]:
        optimizer = torch.optim.SparseAdam(table.parameters(), lr=0.1)
        model = nn.Sequential(table).to(device)
        for ids in torch.tensor([[0, 1, 1], [2, 3, 0]]).to(device):
            optimizer.zero_grad()
            rows = model(ids)
            assert rows.device == ids.device
            rows.square().sum().backward()
            optimizer.step()
    assert_same([hosted.weight], [plain.weight], 1e-5)
