import pytest

MODEL = """
import torch
from torch import nn
class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.RNNCell(3, 2)
    def step(self, x, h):
        h = self.cell(x, h)
        return h * 2, h
    def forward(self, x):
        outputs, h = torch.zeros(5, len(x), 2), None
        {before}
        for t in range(5):
            {fill}
        return {result}
torch.manual_seed(0)
model, x = Decoder(), torch.randn(4, 3)
wanted = model(x).detach()
"""
USE = """
import torch_xla, torch_xla.debug.metrics as metrics
model.to(torch_xla.device())
metrics.clear_all()
got = model(x.to(torch_xla.device())).detach().cpu()
"""


def run(nb, fill, before="pass", result="outputs.sum(0)"):
    nb.port(MODEL.format(before=before, fill=fill, result=result))
    report = nb.port(USE)
    nb.run("torch.testing.assert_close(got, wanted)")
    return report


@pytest.mark.parametrize(
    "fill", ["outputs[t], h = self.step(x, h)", "h = self.cell(x, h); outputs[t, :] += h"]
)
def test_the_pieces_are_one_graph(nb, fill):
    assert "host-buffer" in run(nb, fill).rules
    assert "torch.zeros(5, len(x), 2, device=x.device)" in "".join(nb.cells())
    nb.run("assert metrics.metric_data('ExecuteTime')[0] == 1")


@pytest.mark.parametrize(
    ("before", "result"),
    [("first = outputs[0]", "first * 1"), ("array = outputs.numpy()", "torch.tensor(array.sum(0))")],
)
def test_one_that_shares_its_memory_stays(nb, before, result):
    assert "host-buffer" not in run(nb, "h = self.cell(x, h); outputs[t] = h.detach()", before, result).rules
