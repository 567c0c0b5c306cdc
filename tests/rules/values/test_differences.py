"""Each line differs on XLA as it is written, and gives the CPU's values and gradients once it is ported."""

import json
from pathlib import Path

import pytest

import portnb
from portnb.rules.values.elu_gradient import ELUS
from portnb.rules.values.op_differs import OPS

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
    "(lambda var: (F.batch_norm(x, var * 0, var, training=True), var)[1])(torch.ones(4).to(x.device))",
    "(x > 0).count_nonzero()",
    "x.diagonal(1)",
    "torch.amax(x)",
    "F.avg_pool2d(x, 3, 1, 1, True, False, 2)",
    "F.interpolate(x, scale_factor=0.5, mode='bilinear')",
    "x[0].norm('nuc', (1, 2))",
    "F.pdist(x[0, 0], p=float('inf'))",
    "torch.linalg.svdvals(x[0])",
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
        "part = x.transpose(0, 1).contiguous()\nx += 1",
        "def shift(ids):\n    part = ids[..., 1:].contiguous()\n    return part.clamp_(min=0)\npart = shift(x)",
    ],
)
def test_a_contiguous_copy_that_is_changed_in_place(new_shell, code):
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
    assert nb.port("x = start.to(device)\nout = model(x)").rules == ["layer-differs"]
    nb.run("""
        import pickle
        host = copy.deepcopy(model).cpu().eval()
        torch.testing.assert_close(torch.jit.script(host)(start), host(start))
        assert b"portnb" not in pickle.dumps(host)
    """)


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
    """)
    assert result.findings == []


def test_a_result_that_torch_leaves_open_is_only_named(nb):
    nb.run(SETUP + "votes = torch.tensor([1, 3, 3, 0]).to(device)")
    result = nb.port("best = votes.topk(2)")
    assert result.status == "warned" and "ties" in result.said


@pytest.mark.no_device
def test_every_op_of_the_survey_has_a_repair_or_a_finding():
    survey = json.loads((Path(portnb.__file__).parent / "facts/xla_differences.json").read_bytes())
    assert {row["op"] for row in survey["differences"]} <= {
        *(name for op in OPS for name in op.names.split()),
        *ELUS,
    }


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
