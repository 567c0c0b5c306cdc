"""Each line differs on XLA as it is written, and gives the CPU's values and gradients once it is ported."""

import json
import re
from pathlib import Path

import pytest

import portnb
from portnb.rules.values._ops import OPS
from portnb.rules.values.elu_gradient import ELUS
from portnb.source.pasting import recipe_code

SETUP = """
import copy
import torch, torch_xla
import torch.nn.functional as F
from torch import nn

device = torch_xla.device()
torch.manual_seed(0)
start = torch.randn(2, 4, 5, 5)

def seen(out, x, model=None):
    if out.requires_grad:
        (out * torch.linspace(1, 2, out.numel()).view(out.shape).to(out.device)).sum().backward()
    state = [] if model is None else model.state_dict().values()
    return [t.detach().cpu() for t in (out, x.grad, *state) if t is not None]
"""
OPS_THAT_DIFFER = [
    "(x > 0).cumsum(1)",
    "torch.cumsum(x.ne(0).byte().flatten(), dim=0)",
    "(lambda *masks: torch.stack(masks))(x > 0, x > 1).cumsum(-1)",
    "(x > 0).count_nonzero()",
    "(start > 0).to(x.device) & (x * 9).long()",
    "(x * 2)[1, 2].fill_diagonal_(7)",
    "(lambda y: (y[:, 1:2].fill_diagonal_(7), y)[1])(x[0, 0] * 2)",
    "(x[0, 0].abs() + 99).byte().trace()",
    "x.diagonal(1)",
    "F.relu6(x - x.detach() + x.detach().round() * 3)",
    "nn.Hardtanh(-0.7, 0.1, inplace=True)(x - x.detach() + x.detach().clamp(-0.7, 0.1))",
    "F.max_pool2d(x, 2, 2, dilation=2)",
    "torch.amax(x)",
    "x.sum(1) / (x > 1).sum(1).clamp(min=1e-2)",
    "torch.clamp_max((x * 3).int(), 1.5)",
    "torch.where(x > 0, x.long(), x)",
    "(x > 1).where(x > 0, (x * 9).long())",
    "torch.where(x > 0, x.bfloat16(), x)",
    "((x * 9).long() % 1.5 + 1).bfloat16().addcmul_(x.round(), x.round())",
    "(x * 9).long() % 1.5",
    "torch.addcmul(x, x.long(), x, value=0.5)",
    "torch.tensor([86400 * 19000 - 1, 5]).to(x.device) // 86400 % 10",
    "(x.long() + (2**40 + 1)).div(3, rounding_mode='trunc') % 10",
    "(x.long() + (2**40 + 1)).floor_divide_(3) % 10",
    "torch.arange(0, 1, 0.1, device=x.device)",
    "torch.linspace(999, 0, 31, device=x.device).long() % 10",
    "(lambda codes: [codes >> 1 for _ in range(1)][0])((x * 9).long())",
    "eval('lambda mask: mask.cumsum(1)')(x > 0)",
    "x[0].norm('nuc', (1, 2))",
    "F.pdist(x[0, 0], p=float('inf'))",
    "torch.linalg.svdvals(x[0])",
    "torch.linalg.matrix_norm(x[0, :, :3], 'nuc')",
    "torch.linalg.matrix_rank(x[0])",
    "torch.linalg.svd(x[0, :, :3].detach(), full_matrices=False).Vh.abs()",
    "torch.svd(x[0, :, :3].detach()).V.abs()",
    "x.norm(float('inf'))",
    "torch.norm(x, -torch.inf, (1, 2), keepdim=True, dtype=torch.float64) + x.norm(dim=1).sum()",
    "F.normalize(x, float('inf'))",
    "F.pairwise_distance(x, x.flip(0), p=float('inf'))",
    "x.dist(x.flip(0) * 2, float('inf'))",
    "x.clamp(max=0.1) == 0.1",
    "x.clamp(max=0.7) >= torch.tensor(0.7, dtype=torch.float64)",
    "torch.tensor(0.1, dtype=torch.float64).to(x.device) == x.clamp(max=0.1)",
    "torch.cat([nn.PixelShuffle(n)(x.repeat(1, 9, 1, 1)).cpu().flatten() for n in (2, 3)])",
    "torch.stack([x[0, 0].index_add(d, torch.arange(5).flip(0).to(x.device), x[1, 0], alpha=2).cpu() for d in (0, 1)])",
    "torch.stack([(x[0, 0] * 1).index_copy_(d, x[0, 0, 0].argsort() + 0, x[1, 0]).cpu() for d in (0, -1)])",
    "x.detach().clamp(max=0.1).eq_(0.1)",
    "torch.tensor([0.6, 0.7, 0.8]).to(x.device) >= 0.7",
    "torch.tensor([[1, 0, 0, 0, 0], [1, 1, 0, 0, 0]]).to(x.device).float().mean(1) > 0.2",
    "x[[0, 1], 1:, torch.tensor([4, 2]).to(x.device)]",
    "x[..., 2:].contiguous()[range(2), :, [3, 0]]",
    "torch.cat([x, (y := x * 1).__setitem__(([0, 1], slice(None), [4, 2]), x[:, :, 0]) or y], 1)",
    "x.index_fill(1, torch.tensor([0, -1]).to(x.device), 3)",
    "(x * 2).index_fill_(-1, torch.tensor([-2]).to(x.device), x.detach().sum())",
    "torch.stack([F.celu(x.detach(), alpha).cpu() for alpha in (1.0, 3.0)])",
    "x.detach().clone().addcmul_(x.long(), x.detach(), value=0.5)",
    "(torch.tensor([9001, -30011]).to(x.device) * 40009 + 40008) // 40009 % 10",
    "x * (x.masked_fill(x < 0, -99.9) != -99.9)",
    "(x * 2).copy_(torch.arange(5.0)) + 0",
    "x.detach().clone().copy_(0.1).sum()",
    "torch.ones(3, 5).copy_(x[0, 0, 0].detach()).sum()",
    "((x > 0) << 3) | (x > 1)",
    "(start > 0).to(x.device) ^ (x * 9).long()",
    "torch.slogdet(x)[1]",
    "(x[0] @ x[0].mT + torch.eye(5).to(x.device)).logdet()",
    "x.long().bernoulli_(0.9999999)",
    "torch.bernoulli(x.byte(), 0.9999999)",
    "(x > 0).bernoulli_(1.0)",
    "torch.native_dropout(x.detach(), 1e-9, True)[0]",
    "F.embedding_bag(torch.tensor([[0, 1]]).to(x.device), -x[0, 0].detach().abs(), mode='max')",
    "torch.tensor(len({t.data_ptr() for t in (start.to(x.device), x, x.detach(), x[0], x[1])}))",
    "(lambda gap: F.max_pool2d(x, 2, 2, dilation=gap))(2)",
    "(x > 0).asin()",
    "((x * 99).int() >> 4) & 15",
    "(x * 99).long() >> torch.arange(5).to(x.device)",
]
LAYERS_THAT_DIFFER = [
    "nn.BatchNorm2d(4)",
    "nn.Sequential(nn.Flatten(2), nn.BatchNorm1d(4, momentum=None), nn.ReLU(inplace=True))",
    "nn.InstanceNorm2d(4, track_running_stats=True)",
    "nn.Sequential(Shifted(), nn.Flatten(2), nn.BatchNorm1d(4))",
    "nn.Sequential(Shifted(), nn.Flatten(2), nn.InstanceNorm1d(4))",
    "ChannelsLast(5)",
    "nn.Sequential(nn.BatchNorm2d(4), Frozen(4))",
    "nn.AvgPool2d(3, 1, 1, True, False, 2)",
    "nn.AvgPool2d(6, 3, ceil_mode=True)",
    "nn.Upsample(scale_factor=1.7)",
    "nn.Upsample(scale_factor=1.7, mode='bilinear')",
    "Counting(scale_factor=1.7)",
]
OWN_LAYERS = """
class Shifted(nn.Module):
    def forward(self, x):
        return x + 200
class ChannelsLast(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x.transpose(1, 3)).transpose(1, 3)
class Counting(nn.Upsample):
    calls = 0
    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls
class Frozen(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias).relu()
"""


def agrees_only_once_ported(new_shell, setup, cell, rule):
    setup = f"{SETUP}{setup}\n{cell.replace('WHERE', repr('cpu'))}\nwanted = got"
    cell, check = (
        cell.replace("WHERE", "device"),
        "torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4)",
    )
    nb, plain = new_shell(), new_shell(portnb=False)
    for shell in (nb, plain):
        shell.run(setup)
    assert plain.attempt(f"{cell}\n{check}").error, "nothing was wrong"
    result = nb.port(cell)
    assert rule in result.rules
    nb.run(check)
    plain.run(f"{result.source}\n{check}")
    assert nb.port(result.source).source == result.source


@pytest.mark.parametrize("code", OPS_THAT_DIFFER)
def test_an_op(new_shell, code):
    cell = f"x = start.clone().to(WHERE).requires_grad_()\nout = {code}\ngot = seen(out, x)"
    agrees_only_once_ported(new_shell, "", cell, "op-differs")


@pytest.mark.parametrize(
    "code",
    [
        "part = x[:, 1:].contiguous()\npart[part < 0] = -100",
        "part = x[:, 1:].reshape(-1)\npart[part < 0] = -100",
        "rest = x[:, :-1]\npart = rest.reshape(-1, x.shape[-1])\npart += 1",
        "part = x[0, 0].T.flatten()\nx += 1",
        "part = torch.flatten(x[:, 1:])\npart[0] = 10",
        "part = torch.reshape(torch.transpose(x, 0, 1), (8, 25))\nx += 1",
        "part = x.transpose(0, 1).contiguous()\nx += 1",
        "def shift(ids):\n    part = ids[..., 1:].contiguous()\n    return part.clamp_(min=0)\npart = shift(x)",
    ],
)
def test_a_copy_that_is_changed_in_place(new_shell, code):
    cell = f"x = start.clone().to(WHERE)\n{code}\ngot = [x.cpu(), part.cpu()]"
    agrees_only_once_ported(new_shell, "", cell, "op-differs")


@pytest.mark.parametrize("code", LAYERS_THAT_DIFFER)
def test_a_layer_of_each_model_that_a_loop_makes(new_shell, code):
    cell = """for fold in range(3):
    model = copy.deepcopy(made).to(WHERE)
    for scale in (1, 2):
        x = (start * scale).to(WHERE).requires_grad_()
        out = model(x)
        got = seen(out, x, model)"""
    agrees_only_once_ported(new_shell, f"{OWN_LAYERS}made = {code}", cell, "layer-differs")


@pytest.mark.parametrize(
    "code",
    [
        "(lambda var: (F.batch_norm(x, var * 0, var, training=True), var)[1])(torch.ones(4).to(x.device))",
        "F.avg_pool2d(x, 3, 1, 1, True, False, 2)",
        "F.interpolate(x, scale_factor=0.5, mode='bilinear')",
        "(lambda net: torch.optim.swa_utils.update_bn([x], net) or net.running_var)(nn.BatchNorm2d(4).to(x.device))",
    ],
)
def test_a_layer_as_a_function_or_in_a_library(new_shell, code):
    cell = f"x = start.clone().to(WHERE).requires_grad_()\nout = {code}\ngot = seen(out, x)"
    agrees_only_once_ported(new_shell, "", cell, "layer-differs")


@pytest.mark.parametrize(
    "code",
    [
        "F.elu(x, 0.5)",
        "torch.selu(x)",
        "nn.CELU(2.0)(x)",
        "F.elu(F.elu(x) * 2, inplace=True)",
        "getattr(F, 'el' + 'u')(x)",
    ],
)
def test_the_gradient_of_elu(new_shell, code):
    cell = f"x = start.clone().to(WHERE).requires_grad_()\nout = {code}\ngot = seen(out, x)"
    agrees_only_once_ported(new_shell, "", cell, "elu-gradient")


@pytest.mark.parametrize(
    "code",
    [
        "z / 5",
        "z / (z.flip(0) + 9)",
        "z / 2j + x / 2",
        "z * (x / (z + 9))",
        "(z / (x.abs() + 1)).tanh()",
        "(z * 0.1).sigmoid()",
        "torch.linalg.inv(z[0, 0])",
        "z[0, 0].inverse()",
        "z[0, 0].logdet()",
        "torch.linalg.slogdet(z[0, 0].detach()).sign",
    ],
)
def test_complex_numbers(new_shell, code):
    cell = f"""x = start.clone().to(WHERE).requires_grad_()
z = torch.complex(x, x.flip(-1).flip(0) * 0.1)
got = seen(torch.view_as_real(({code}).to(torch.cfloat)), x)"""
    is_listed = code.startswith("z[") or "slogdet" in code
    agrees_only_once_ported(new_shell, "", cell, "op-differs" if is_listed else "complex-gradient")


@pytest.mark.parametrize(
    "code", ["row = codes[0]\nrow >>= 3", "def half(n):\n    return n >> 1\ncodes = half(codes) * half(4)"]
)
def test_a_shift_of_negative_numbers(new_shell, code):
    cell = f"codes = (start * 99).int().to(WHERE)\n{code}\ngot = codes.cpu()"
    agrees_only_once_ported(new_shell, "", cell, "op-differs")


@pytest.mark.parametrize("norm", ["nn.LayerNorm([5, 5])", "nn.GroupNorm(2, 4)"])
@pytest.mark.parametrize("given", ["x", "x[:]"])
def test_a_first_layer_that_normalises_raw_values(new_shell, norm, given):
    cell = f"""model = nn.Sequential({norm}, nn.PReLU()).to(WHERE)
x = (start + 300).to(WHERE).requires_grad_()
batch = {given}
got = seen(model(batch), x, model)"""
    agrees_only_once_ported(new_shell, "", cell, "layer-differs")


@pytest.mark.parametrize(
    "code",
    [
        "F.cross_entropy(x[0, 0, 0], torch.tensor(2).to(x.device))",
        "nn.NLLLoss(torch.arange(5.0).to(x.device), reduction='none')(x[0, 0, 0], torch.tensor(3).to(x.device))",
        "x[:0].roll(1, 0).sum() + x.roll(1, 0)",
        "F.embedding(x[0, 0].max(1)[1], x[1, 1])",
        "x.index_select(2, x[0, 0, 0].argsort().int().long()) + x.index_select(2, x[0, 0, 0].argsort())",
        "x.index_add(-1, x[0, 0, 0].sort().indices, x * 2, alpha=3)",
        "(x * 2).index_fill_(3, x[0, 0, 0].topk(2).indices, 7)",
        "(x * 2).index_copy_(2, x[0, 0, 0].argsort(), x)",
        "x.index_reduce(1, x[0, :, 0, 0].argsort(), x * 2, 'amax')",
    ],
)
def test_a_call_that_kills_the_process(new_shell, ported, code):
    step = "x = start.clone().to({}).requires_grad_()\n{} = seen({}, x)"
    setup, cell = SETUP + step.format("'cpu'", "wanted", code), step.format("device", "got", code)
    assert new_shell(portnb=False).attempt(f"{setup}\n{cell}").error == "the kernel died"
    assert ported(setup, cell, check="torch.testing.assert_close(got, wanted)").rules == ["op-differs"]


@pytest.mark.parametrize(
    ("body", "values", "rule"),
    [
        ("torch.arange(0, 1, given, device=x.device)", (0.25, 0.1), "op-differs"),
        ("nn.MaxPool2d(2, dilation=given)(x).flatten()", (1, 2), "layer-differs"),
    ],
)
def test_an_option_that_each_caller_chooses(new_shell, body, values, rule):
    cell = f"""def run(x, given):
    return {body}
x = start.clone().to(WHERE).requires_grad_()
got = seen(torch.cat([run(x, {values[0]}), run(x, {values[1]})]), x)"""
    agrees_only_once_ported(new_shell, "", cell, rule)


def test_a_dilated_pool_of_an_earlier_cell(ported):
    setup = "model = nn.Sequential(nn.MaxPool2d(1), nn.MaxPool2d(2, dilation=2))\n"
    step = "x = start.clone().to({}).requires_grad_()\n{} = seen(model(x), x)"
    result = ported(
        SETUP + setup + step.format("'cpu'", "wanted"),
        step.format("device", "got"),
        check="torch.testing.assert_close(got, wanted)\nassert type(model[0]) is nn.MaxPool2d",
    )
    assert result.rules == ["layer-differs"]


def test_a_test_of_the_gradients_sees_a_nan_target(new_shell):
    cell = """x = start.clone().to(WHERE).requires_grad_()
F.smooth_l1_loss(x, start.log().to(WHERE), beta=0.5).backward()
got = x.grad.isfinite().cpu(), x.grad.nan_to_num().cpu()"""
    agrees_only_once_ported(new_shell, "", cell, "op-differs")


def test_a_smooth_l1_loss_is_left_alone_where_nothing_tests_for_nan(nb):
    nb.run(SETUP + "x = start.to(device).requires_grad_()")
    assert nb.port("F.smooth_l1_loss(x, x.detach() * 2).backward()\nout = F.relu6(x)").findings == []


def test_a_list_that_only_grows_or_is_still_computed_is_joined_on_the_device(nb):
    nb.run(SETUP + "rows = [row.clone().to(device) for row in start[0, 0]]")
    cell = """first, again, copies = torch.stack(rows[:3]), torch.cat(rows), torch.stack([start[1].to(device)] * 6)
c, d = (row.clone().to(device) for row in start[1, 0, :2])
twice = [torch.cat([c, d, c, d]) for _ in range(2)]
a, b = rows[0] * 2, rows[1] * 2
computed = torch.cat([a, b, a])"""
    assert nb.port(cell).findings == []


def test_a_model_that_comes_late_in_a_sweep(new_shell):
    cell = """for kind in (nn.Identity, nn.Identity, nn.Identity, nn.BatchNorm2d):
    model = nn.Sequential(nn.PReLU(), kind(4)).to(WHERE)
    x = start.to(WHERE)
    got = seen(model(x), x, model)"""
    agrees_only_once_ported(new_shell, "", cell, "layer-differs")


def test_a_helper_that_gets_floats_first_and_a_mask_later(new_shell):
    cell = """def running(values):
    return values.cumsum(0)
got = [running(start.to(WHERE)).cpu(), running(start.to(WHERE) > 0).cpu()]"""
    agrees_only_once_ported(new_shell, "", cell, "op-differs")


def test_a_corrected_model_can_be_scripted_and_pickled(nb):
    nb.run(SETUP + "model = nn.Sequential(nn.BatchNorm2d(4), nn.Upsample(scale_factor=1.5)).to(device)")
    assert nb.port("x = start.to(device)\nout = model(x)").rules == ["layer-differs"] * 2
    nb.run("""
        import pickle
        host = copy.deepcopy(model).cpu().eval()
        torch.testing.assert_close(torch.jit.script(host)(start), host(start))
        assert b"portnb" not in pickle.dumps(host)
    """)


def test_circular_padding_of_a_part_that_has_been_changed(ported):
    """Unported, it reads freed memory, so it may fail in any way or not at all."""
    step = "x = start.clone().to({})\nx[0] = 1\n{} = F.pad(x[1:], (1, 2, 2, 1), 'circular').cpu()"
    setup, cell = SETUP + step.format("'cpu'", "wanted"), step.format("device", "got")
    assert ported(setup, cell, check="assert got.equal(wanted)").rules == ["op-differs"]


def test_what_xla_gets_right_is_left_alone(nb):
    nb.run(
        SETUP + "x = start.to(device)\nnorm, host = nn.BatchNorm2d(4).eval().to(device), nn.BatchNorm2d(4)"
    )
    result = nb.port("""
        sums = x.cumsum(0), (x > 0).long().cumsum(0), (start > 0).cumsum(0), start.numpy().cumsum()
        others = F.elu(x * 1, inplace=True), F.elu(start), x[0, 0].diagonal(dim1=-2, dim2=-1), x.amax(1), x.topk(2)
        sized = F.interpolate(x, scale_factor=2), F.interpolate(x, size=3), F.avg_pool2d(x, 2)
        first = nn.LayerNorm(5).to(device)
        normed = norm(x), host(start), first(x)
        heads, same = x.transpose(0, 1).contiguous(), (x * 2)[0, 1:].contiguous()
        same += 1
        bits = -8 >> 1, start.long() >> 1
        table = x * 3
        row = table[0, 1:].contiguous()
        row += 1
        total = table.sum()
        column, flat = table[..., 0].reshape(-1), table[1:].flatten()
        column += 1
        flat += 1
        whole = x.long()
        mixed = torch.where(x > 0, 0, x), x.where(x > 0, whole), whole.clamp(0, 1)
        divided = whole // 2, 7 // (whole + 9), whole % 2
        steps = torch.arange(0, 1, 0.25, device=device), torch.arange(0, 1, 0.1)
        strided = [torch.arange(0, 9, gap, device=device) for gap in (2, 3)]
        norms = x.norm(), x.norm(1, 1), x.dist(x), F.pdist(x[0, 0]), torch.linalg.svdvals(x[0, 0]), x.roll(1, 0)
        ordered = x > 0.1, x.sigmoid() <= 0.3, x.index_fill(1, torch.tensor([1]).to(device), 0), F.celu(x)
        picked = x[[0, 1], :, [3, 0]], x[:, 1:][[0, 1], [2, 0]], F.pad(x[1:], (1, 1, 1, 1), "circular")
        looked_up = F.embedding(x[0, 0].argmax(1), x[0, 0]), F.embedding(x[0].max(1)[1], x[0, 0])
        filled, both = x[0, 0].clone().fill_diagonal_(0), (x > 0) & (x < 1)
        equal = x == 0, x == 0.5, x != -1e9, x == -torch.inf, whole == 0.1, x.double() == 0.1
        copies = x.clone().copy_(start), x.clone().copy_(x[0]), x.sum().copy_(1), (x > 0) | (x > 1), whole << 2
        volume = torch.slogdet(x), x.logdet(), x.inverse()
        drawn, address = x.clone().bernoulli_(0.5), start.data_ptr()
        losses = F.cross_entropy(x[0, 0], whole[0, 0, 0] * 0), F.embedding_bag(whole[0, 0] * 0, x[0, 0])
    """)
    assert result.findings == []


@pytest.mark.parametrize("options", ["--fix none", "--ignore op-differs"])
def test_a_kernel_that_is_not_in_the_source_is_not_used(nb, options):
    nb.run(SETUP)
    cell = "low = torch.zeros(1, dtype=torch.long).to(device).clamp(min=0.5)"
    assert nb.port(cell, options).source.strip() == cell
    nb.run(f"assert low == 0\n{cell}\nassert low == 0")


def test_a_kernel_serves_the_cells_after_it_and_survives_an_error(nb):
    nb.run(SETUP + "whole = start.long().to(device)")
    assert "correct_promotion()" in nb.port("low = whole.clamp(min=9.5)\n1 / 0", fails=True).source
    nb.run("assert low.max() == whole.clamp(min=9.5).max() == 9.5")


def test_a_ported_cell_registers_its_kernel_in_a_new_session(nb, new_shell):
    nb.run(SETUP)
    source = nb.port("low = start.long().to(device).clamp(min=9.5)").source
    (fresh := new_shell()).run(SETUP)
    assert fresh.port(source).findings == []
    fresh.run("assert low.max() == start.long().to(device).clamp(min=9.5).max() == 9.5")


def test_a_kernel_whose_name_is_taken(new_shell):
    cell = (
        "correct_comparisons = 3\ngot = (start.to(WHERE).clamp(max=0.1) == 0.1).cpu() * correct_comparisons"
    )
    agrees_only_once_ported(new_shell, "", cell, "op-differs")


def test_a_kernel_of_the_users_own_stays(nb):
    nb.run(SETUP + "torch.library.impl('aten::elu_backward', 'AutogradXLA', lambda grad, *rest: grad * 7)")
    assert nb.port("x = start.to(device).requires_grad_()\nF.elu(x).sum().backward()").findings == []
    nb.run("assert x.grad.min() == 7")


@pytest.mark.parametrize(("factor", "rules"), [(3, ["layer-differs"]), (2, []), (4, [])])
def test_bilinear_samples_that_fall_on_a_pixel(nb, factor, rules):
    """Whether XLA misses one depends on how its compiler rounds."""
    nb.run(SETUP + f"x, layer = torch.randn(1, 1, 56, 84), nn.Upsample(None, {factor}, 'bilinear')")
    assert nb.port("out = layer(x.to(device))").rules == rules
    nb.run("torch.testing.assert_close(out.cpu(), layer(x))")


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_kernel_that_is_heard_can_be_traced_for_any_size(nb, mode):
    nb.run(SETUP + f"layer, x = nn.Upsample(scale_factor=2, mode={mode!r}), start.to(device)")
    nb.port("program = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim('n')}])")
    nb.port("out = torch.compile(layer, backend='eager', dynamic=True)(x)")
    nb.run(
        "torch.testing.assert_close([out.cpu(), program.module()(x[:1]).cpu()], [layer(start), layer(start[:1])])"
    )


def test_a_compiled_model(nb):
    nb.run(SETUP + "twin = nn.BatchNorm2d(4)\nmodel = copy.deepcopy(twin).to(device)\ntwin(start)")
    result = nb.port("out = torch.compile(model, backend='openxla')(start.to(device))")
    assert "layer-differs" in result.rules
    nb.run("torch.testing.assert_close(model.running_var.cpu(), twin.running_var)")


@pytest.mark.parametrize(
    ("backend", "rule"), [("", "compile-backend"), (", backend='openxla'", "op-differs")]
)
def test_compiled_dropout_keeps_the_mean(nb, backend, rule):
    nb.run(SETUP + "x = torch.ones(4000).to(device).requires_grad_()")
    result = nb.port(f"out = torch.compile(lambda x: F.dropout(x, 0.2){backend})(x)")
    assert result.rules == [rule]
    nb.run("out.sum().backward()\nassert out.cpu().unique().tolist() == [0, 1.25] and x.grad.equal(out)")
    nb.run("assert abs(out.mean() - 1) < 0.05")


def test_a_report_gives_each_cause_and_folds_the_kernels(nb):
    nb.run(SETUP + "x = start.to(device)")
    shown = nb.port("largest = x.norm(torch.inf)\nfound = x == 0.1").output
    assert "whatever the values" in shown and "nothing equals it" in shown
    assert (
        "define original_of, call_kernels, register_for_xla, correct_max_norm" in shown
        and "_dispatch" not in shown
    )


def test_a_result_that_torch_leaves_open_is_only_named(nb):
    nb.run(SETUP + "votes = torch.tensor([1, 3, 3, 0]).to(device)")
    result = nb.port("best = votes.topk(2)")
    assert result.status == "warned" and "ties" in result.said


@pytest.mark.parametrize(
    "code",
    [
        "torch.view_as_real(torch.fft.fft(x).cpu())",
        "torch.fft.irfft(torch.fft.rfft(x) * 1j)",
        "(torch.complex(x, x.flip(0)) * 2).angle()",
        "torch.tensor(torch.complex(x, x)[0, 0, 0, 0].item().imag)",
        "torch.view_as_real(torch.complex(x, x).detach().conj().cpu().resolve_conj())",
    ],
)
def test_complex128_keeps_its_imaginary_part(new_shell, code):
    cell = f"x = start.double().to(WHERE).requires_grad_()\ngot = seen({code}, x)"
    agrees_only_once_ported(new_shell, "", cell, "complex-gradient")


def test_floor_division_is_exact_for_every_size(plain):
    plain.run(f"""{SETUP}
{chr(10).join(recipe_code("kernels.correct_floor_division"))}
correct_floor_division()
x, y = (torch.randint(-2**62, 2**62, (5000,)) >> torch.randint(62, (5000,)) for _ in range(2))
y[y == 0] = 3
x = torch.cat([x, x // y * y, x // y * y - 1])
for dtype in (torch.int64, torch.int32, torch.uint8):
    a, b = x.to(dtype), y.repeat(3).to(dtype) | 1
    for mode in ("floor", "trunc"):
        got = a.to(device).div(b.to(device), rounding_mode=mode).cpu()
        assert got.dtype == dtype and got.equal(a.div(b, rounding_mode=mode)), (dtype, mode)
assert (2**40 // y.to(device)).cpu().equal(2**40 // y) and (x.to(device) // 7).cpu().equal(x // 7)
""")


@pytest.mark.no_device
def test_every_op_of_the_survey_has_a_repair_or_a_finding():
    survey = json.loads((Path(portnb.__file__).parent / "facts/xla_differences.json").read_bytes())
    named = {*(name for op in OPS for name in op.names.split()), *ELUS}
    heard = r"addc...|clamp.*|div|floor_divide|remainder|__rmod__|where|nn.*(avg_pool.d|_norm|interpolate|upsample.*)"
    heard += r"|norm|nn.*(pdist|embedding_bag|pixel_shuffle)|linalg.(svdvals|matrix_rank|matrix_norm)"
    heard += r"|index_(add|copy|select)|nn.*(relu6|hardtanh)"
    named |= {"linalg.householder_product", "triangular_solve"}  # their samples are huge, or singular
    named |= {"resize_", "grid_sampler_3d"}  # their samples read memory that nothing has set
    named |= {
        "as_strided",
        "as_strided_copy",
        "max_pool2d_with_indices_backward",
        *("byte", "char", "logit", "linalg.norm", "nn.functional.gelu"),
    }  # docs/checks.md lists these
    divide = r"corrcoef|cov|true_divide|gradient|logaddexp|sinc|sgn|.*trap.*|masked.mean"
    for_complex = rf"{divide}|block_diag|cdouble|float_power"
    for_complex += r"|einsum|.*tanh.*|sigmoid|linalg.(.*inv|matrix_power|slogdet)"
    left = [
        row for row in survey["differences"] if row["op"] not in named and not re.fullmatch(heard, row["op"])
    ]
    assert not [
        row for row in left if row["dtype"] != "complex64" or not re.fullmatch(for_complex, row["op"])
    ]


def test_an_edited_cell_keeps_its_kernels_in_the_source(nb):
    nb.run(SETUP + "model = nn.Sequential(nn.Upsample(scale_factor=1.5), nn.BatchNorm2d(4)).to(device)")
    for cell in ("out = model(start.to(device))", "out = model(start.to(device) * 2)"):
        source = nb.port(cell).source
        assert source.count("correct_resampling()\n") == source.count("correct_batch_norm()\n") == 1


@pytest.mark.parametrize(
    "loss",
    [
        "F.binary_cross_entropy(p, y, weight=torch.tensor(20.0))",
        "F.binary_cross_entropy(p.clone(), y, torch.arange(5.0), reduction='sum')",
        "scored(p, y) + scored(p, y, weights)",
        "nn.BCELoss(weights)(p, y)",
        "made(p, y)",
        "smoothed(p, y)",
        "made(input=p, target=y)",
        "F.binary_cross_entropy(p, y, weight=weights.to(torch.float32))",
        "F.triplet_margin_loss(p, start * 2, y, swap=True)",
        "weighted(F.binary_cross_entropy, p, y)",
        "F.binary_cross_entropy(p, y, **{'weight': weights})",
        "p.clone().clamp_(weights / 5, y + 0.9)",
        "p.clamp(weights / 5, y + 0.9)",
        "torch.clip(p, min=y / 2, max=torch.tensor(0.6))",
        "reweighted(p, y)",
    ],
)
def test_a_weight_or_a_bound_on_the_cpu_still_counts(ported, loss):
    setup = """
weights, plain = torch.arange(5.0), nn.BCELoss()
made = nn.BCELoss(weight=weights)
class Smoothed(nn.BCELoss):
    def forward(self, p, y):
        return super().forward(p, y * 0.8 + 0.1)
smoothed = Smoothed(weights)
def scored(p, y, weight=None):
    return F.binary_cross_entropy(p, y, weight=weight)
def weighted(loss, p, y):
    return loss(p, y, weight=weights)
def reweighted(p, y):
    plain.weight = y.cpu() + 1
    return plain(p, y)
"""
    step = (
        "x = start.clone().to({0}).requires_grad_()\np, y = x.sigmoid(), (x > 0).float()\n{1} = seen({2}, x)"
    )
    ported(
        SETUP + setup + step.format("'cpu'", "wanted", loss),
        step.format("device", "got", loss),
        check="torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)",
    )


def test_a_weight_on_the_device_is_left_alone(nb):
    nb.run(SETUP + "p = start.to(device).sigmoid()\nweights = torch.ones(5, device=device)")
    assert (
        nb.port(
            "F.binary_cross_entropy(p, p.round(), weights), p.clamp(weights / 2, weights), p.clamp(0.1, 0.9)"
        ).status
        == "clean"
    )
