import pytest

XLA = "import torch_xla\ndevice = torch_xla.device()\nv = w.detach().to(device).requires_grad_()\n"
PENALTY = """
points = x.to(device).requires_grad_()
score = critic(points, v).tanh().sum()
(slope,) = torch.autograd.grad(score, points, create_graph=True)
(score + slope.pow(2).sum()).backward()
"""
CRITICS = {
    "einsum in a module": """
class Critic(nn.Module):
    def forward(self, h, v):
        return torch.einsum("ni,ij->nj", h, v)
critic = Critic()
""",
    "function": "def critic(h, v):\n    return F.max_pool2d((h @ v)[None], 2)",
    "layer of a library": """
pool = getattr(nn, "MaxPool2d")(2)
def critic(h, v):
    return pool((h @ v)[None])
""",
}


def on_cpu(cell):
    return "device, v = 'cpu', w\n" + cell


@pytest.mark.parametrize("critic", CRITICS.values(), ids=CRITICS)
def test_second_derivatives_match_the_cpu(critic, repair):
    result = repair(PENALTY, on_cpu(PENALTY), "v.grad", setup=XLA + critic, error=None)
    assert result.rules == ["lost-second-derivative"]
    result.shell.run("import portnb; assert portnb.last_report().findings[0].graphs.after")
    assert result.shell.port(result.source).source == result.source


def test_ops_outside_the_second_derivative_are_left_alone(started):
    started.run(XLA + "critic = torch.mm")
    assert started.port(PENALTY + "torch.einsum('ij,jk->ik', v, v).sum().backward()").rules == []


@pytest.mark.parametrize(
    "loss",
    [
        "abs(torch.fft.rfft(v * 1)[:, 1:]).sum()",
        "torch.abs(torch.fft.fft(v)).sum()",
        "torch.view_as_real(torch.einsum('ij,jk->ik', torch.fft.fft(v), torch.fft.fft(v * v))).std()",
    ],
)
def test_complex_gradients_match_the_cpu(loss, repair):
    cell = f"loss = {loss}\nloss.backward()"
    assert "complex-gradient" in repair(cell, on_cpu(cell), "v.grad", setup=XLA, error=None).rules


def test_real_tensors_and_the_cpu_are_left_alone(started):
    started.run(XLA)
    assert started.port("on_host = torch.fft.fft(x).abs()\nv.abs().sum().backward()").rules == []
    assert (
        started.port("spectrum = torch.fft.fft(v) * 2\n(v / 2).tanh().inverse().sum().backward()").rules == []
    )
