"""In half precision each line is far off on XLA as it is written, and within its rounding once it is ported."""

import itertools

import pytest

SETUP = """
import copy
import torch, torch_xla
import torch.nn.functional as F
from torch import nn

device = torch_xla.device()
torch.manual_seed(0)
start = torch.rand(8, 4, 64, 64) * 2 + 1.5

def near(got, wanted):
    "Within four roundings of bfloat16, by the largest value of each tensor."
    assert [t.dtype for t in got] == [t.dtype for t in wanted]
    for one, other in zip(got, wanted):
        assert (one.cpu().float() - other).abs().max() <= other.abs().max() / 64, (one, other)
"""
BFLOAT16 = [
    "x.sum((2, 3))",
    "x.mean()",
    "x.std((0, 2, 3))",
    "x.norm(dim=(2, 3))",
    "x.norm(torch.inf) + x.norm()",
    "F.adaptive_avg_pool2d(x, 2)",
    "F.avg_pool2d(x, 32)",
    "F.avg_pool2d(x, 32, divisor_override=7) + F.avg_pool2d(x, 32)",
    "F.interpolate(x.view(1, 1, 512, 256), scale_factor=2)",
    "F.interpolate(x[:1, :1], 333, mode='bilinear', align_corners=True)",
    "F.mse_loss(x, x.detach() / 2)",
    "F.cross_entropy(x, torch.zeros(8, 64, 64, dtype=torch.long, device=x.device))",
    "x.detach() + x[0, :, :1, :1]",
    "F.conv2d(x.detach(), x.detach()[:2, :, :1, :1], x[0, 0, 0, :2])",
]
FLOAT16 = ["F.layer_norm(x * 999, [64]) * x.detach().flip(-1)", "F.softplus(x * 9)", "x.mean()"]
STEP = """
x = start.to(WHERE, torch.{dtype}).requires_grad_()
out = {code}
out.backward(torch.linspace(1, 2, out.numel()).view(out.shape).to(out))
got = [out.detach(), x.grad]
"""


def is_near_only_once_ported(new_shell, cell, on_cpu=None):
    setup = f"{SETUP}\n{(on_cpu or cell).replace('WHERE', repr('cpu'))}\nwanted = got"
    cell, check = cell.replace("WHERE", "device"), "near(got, wanted)"
    nb, plain = new_shell(), new_shell(portnb=False)
    for shell in (nb, plain):
        shell.run(setup)
    assert plain.attempt(f"{cell}\n{check}").error, "nothing was wrong"
    result = nb.port(cell)
    assert "half-precision" in result.rules
    nb.run(check)
    plain.run(f"{result.source}\n{check}")
    assert nb.port(result.source).source == result.source


@pytest.mark.parametrize(
    ("dtype", "code"), [*itertools.product(["bfloat16"], BFLOAT16), *itertools.product(["half"], FLOAT16)]
)
def test_an_op(new_shell, dtype, code):
    is_near_only_once_ported(new_shell, STEP.format(dtype=dtype, code=code))


@pytest.mark.parametrize("given", ["start", "start[:1] * 99", "start[0, :, 0].T.sin() * 300"])
def test_batch_norm_keeps_its_statistics(new_shell, given):
    """Also together with the kernel of `layer-differs`, which a small batch needs."""
    cell = f"""
x = ({given}).to(WHERE).half()
layer = (nn.BatchNorm2d if x.dim() == 4 else nn.BatchNorm1d)(4).to(WHERE).half()
got = [layer(x).detach(), layer.running_mean, layer.running_var]
"""
    is_near_only_once_ported(new_shell, cell)


def test_the_autocast_that_portnb_switches_on(new_shell):
    cell = """
torch.default_generator.manual_seed(0)
net = nn.Sequential(nn.Conv2d(4, 2, 3, padding=1), nn.Upsample(300), nn.Sigmoid()).to(WHERE)
with torch.cuda.amp.autocast():
    share = net(start.to(WHERE)).sum() / 300**2
share.backward()
got = [share.detach().float(), net[0].bias.grad]
"""
    nb, plain = new_shell(), new_shell(portnb=False)
    for shell in (nb, plain):
        shell.run(f"{SETUP}\n{cell.replace('WHERE', repr('cpu'))}\nwanted = got")
    result = nb.port(cell.replace("WHERE", "device"))
    assert {"cuda-autocast", "half-precision"} <= set(result.rules)
    nb.run("near(got, wanted)")
    assert plain.attempt(
        result.source.replace("\ncorrect_half_precision()", "") + "\nnear(got, wanted)"
    ).error
    plain.run(f"{result.source}\nnear(got, wanted)")


def test_a_total_of_losses_under_autocast_keeps_growing(new_shell):
    cell = """
net, total = nn.Linear(64, 4).to(device).requires_grad_(False), 0
for step in range(400):
    with torch.autocast("xla"):
        out = net(start[0, 0].to(device))
        total = total + F.cosine_similarity(out, out).mean()
    torch_xla.sync()
"""
    nb, plain = new_shell(), new_shell(portnb=False)
    plain.run(f"{SETUP}{cell}assert total < 300")
    nb.run(SETUP)
    plain.run(nb.port(cell).source)
    for shell in (nb, plain):
        shell.run("assert abs(total - 400) < 0.01")


@pytest.mark.parametrize(
    "code",
    [
        "F.grid_sample(start[:1].to(device), F.affine_grid(low.view(1, 2, 3), (1, 1, 4, 4)))",
        "F.huber_loss(low, low.detach().float() + 1)",
        "nn.Bilinear(6, 6, 2).to(device)(low, low)",
        "low.float().scatter_add(0, torch.zeros(6, dtype=torch.long, device=device), low)",
    ],
)
def test_what_only_a_gpus_autocast_can_run(new_shell, code):
    cell = f"""
with torch.autocast("xla"):
    low = F.linear(torch.ones(1, device=device, requires_grad=True), start[0, 0, :6, :1].to(device))
    out = {code}
out.sum().backward()
assert out.dtype == torch.float32 and out.cpu().isfinite().all()
"""
    nb, plain = new_shell(), new_shell(portnb=False)
    assert plain.attempt(SETUP + cell).error
    nb.run(SETUP)
    assert "half-precision" in nb.port(cell).rules


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        ("torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)", "torch.cuda.amp.custom_bwd"),
        (
            "torch.amp.custom_fwd(cast_inputs=torch.float32, device_type='cuda')",
            "custom_bwd(device_type='cuda')",
        ),
    ],
)
def test_a_function_that_asks_for_float32_gets_it(nb, forward, backward):
    nb.run(SETUP + "from torch.amp import custom_bwd")
    cell = f"""
class Square(torch.autograd.Function):
    @staticmethod
    @{forward}
    def forward(ctx, x): return x * x
    @staticmethod
    @{backward}
    def backward(ctx, grad): return grad
with torch.cuda.amp.autocast():
    out = Square.apply(nn.Linear(64, 2).to(device)(start[0, 0].to(device)))
out.sum().backward()
"""
    result = nb.port(cell)
    nb.run("assert out.dtype == torch.float32")
    assert "cuda" not in result.source and nb.port(result.source).source == result.source


def test_every_word_can_be_drawn(new_shell):
    nb, plain = new_shell(), new_shell(portnb=False)
    cell = "words = torch.multinomial(torch.ones(1000).to(device).bfloat16(), 20_000, True).cpu().unique()"
    plain.run(f"{SETUP}\n{cell}\nassert len(words) < 800")
    nb.run(SETUP)
    assert nb.port(cell).rules == ["half-precision"]
    nb.run("assert len(words) > 990")


@pytest.mark.parametrize(
    "code",
    [
        "start.to(device).sum((2, 3)).bfloat16()",
        "start[0, 0, :8, :8].bfloat16().to(device).sum()",
        "start.bfloat16().sum().to(device)",
        "start.to(device, torch.int16).sum().bfloat16()",
        "start.to(device).bfloat16() @ start.to(device).bfloat16()",
    ],
)
def test_what_loses_nothing_is_left_alone(nb, code):
    nb.run(SETUP)
    assert nb.port(f"out = {code}").findings == []


def test_the_kernels_of_one_op_have_different_names(nb):
    """Or the later one would take the place of the earlier."""
    nb.run("""
        import torch, torch_xla
        from portnb.live.kernel_faults import FAULTS
        from portnb.live.kernel_watch import _ops_of, _register
        recipes = [name for name in FAULTS if name != "draws"]
        for name in recipes * 2:
            _register(name)
        ops = [op for name in recipes for op in _ops_of(name)]
        assert all(len(op.xla_kernels) == ops.count(op) for op in ops)
    """)
