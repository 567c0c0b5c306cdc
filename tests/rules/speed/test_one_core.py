import pytest

SETUP = """
import os
os.environ["CPU_NUM_DEVICES"] = "4"
import torch
from torch import nn
torch.manual_seed(0)
batches = [(torch.randn(n, 4), torch.randn(n, 2)) for n in (8, 10, 7, 3)]
"""
TRAIN = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 2)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
seen, losses = [], []
for batch in batches:
    x, y = (part.to(device) for part in batch)
    seen.append(x)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
"""
CHOICE = 'device = torch.device("cuda" if torch.cuda.is_available() else "cpu")\n'


def test_four_devices_match_one_on_batches_that_do_not_divide(new_shell, plain):
    values = []
    for options in ("--cores one", "--cores all"):
        shell = new_shell()
        shell.run(SETUP)
        shell.run(CHOICE)
        result = shell.port(TRAIN, options)
        values.append(eval(shell.run("losses + model[0].weight.cpu().flatten().tolist()").value))
    assert values[1] == pytest.approx(values[0], abs=1e-5)
    assert shell.port(result.source, "--cores all").source == result.source
    for cell in shell.cells()[:3]:
        plain.run(cell)
    for where in (shell, plain):
        where.run("assert all('devices=[4' in torch_xla._XLAC._get_xla_sharding_spec(x) for x in seen[:3])")


def test_a_started_device_needs_a_restart_and_the_kernel_lives(nb):
    nb.run(SETUP + "import torch_xla\ndevice = torch_xla.device()\ntorch.ones(1).to(device)")
    result = nb.port(TRAIN, "--cores all")
    assert "Restart the kernel" in result.said
    assert "spmd" not in result.source
    nb.run("assert len(losses) == 4")
