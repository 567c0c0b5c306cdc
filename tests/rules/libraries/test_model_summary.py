import importlib.util

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torchsummary"), reason="needs torchsummary")

SETUP = """
import contextlib, io, torch
from torch import nn
import torchsummary as ts
from torchsummary import summary, summary as describe
model, shown = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 3)), io.StringIO()
def show(net):
    summary(net, (1, 4, 4))
"""


@pytest.mark.parametrize(
    "call",
    [
        "summary(model, (1, 4, 4))",
        "ts.summary(model, (1, 4, 4), -1, str(device))",
        "describe(model=model, input_size=(1, 4, 4))",
        "show(model)",
        "summary(model.to(device), input_size=(1, 4, 4), device='cuda')",
        "summary(model, (1, 4, 4), device=device.type)",
    ],
)
def test_the_table_is_printed_and_the_model_stays_on_xla(ported, call):
    cell = f"device = torch.device('cuda')\nmodel.to(device)\nwith contextlib.redirect_stdout(shown):\n    {call}"
    check = "assert 'Total params: 47' in shown.getvalue() and model[0].weight.is_xla and not model._forward_pre_hooks"
    assert "model-summary" in ported(SETUP, cell, check=check).rules


def test_a_model_on_the_cpu_is_left_alone(nb):
    nb.run(SETUP)
    assert nb.port("summary(model, (1, 4, 4))").status == "clean"
