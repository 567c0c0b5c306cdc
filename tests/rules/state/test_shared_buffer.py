import pytest

SETUP = """
import copy, torch, torch_xla
from torch import nn
def new():
    torch.manual_seed(0)
    return nn.Linear(2, 2).to(device)
"""
TRAINING = """
model, average = new(), new()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
{before}
for step in range(4):
    model(torch.ones(2, device=device)).sum().backward()
    if step % 3 == 2:
        opt.step()
    {inside}
    torch_xla.sync()
total = round(sum((p + 0).sum().item() for p in average.parameters()), 4)
"""
COPIES = {
    "a state dict": ("average.load_state_dict(model.state_dict())", "pass"),
    "one by one": (
        "for a, p in zip(average.parameters(), model.parameters()):\n    a.data.copy_(p.data)",
        "pass",
    ),
    "in the step": (
        "average = torch.optim.swa_utils.AveragedModel(model)",
        "average.update_parameters(model)",
    ),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_survives_a_first_step_without_an_update(nb, new_shell, name):
    cell = TRAINING.format(before=COPIES[name][0], inside=COPIES[name][1])
    host, broken, plain = (new_shell(portnb=False) for _ in range(3))
    wanted = host.run(SETUP + "device = 'cpu'" + cell + "total").value
    for shell in (nb, broken, plain):
        shell.run(SETUP + "device = torch_xla.device()")
    assert "is deleted" in broken.attempt(cell).error
    result = nb.port(cell)
    assert "shared-buffer" in result.rules
    assert nb.run("total").value == plain.run(result.source + "\ntotal").value == wanted
    assert "shared-buffer" not in nb.port(result.source).rules


def test_a_copy_is_left_alone_where_each_step_updates(nb):
    nb.run(SETUP + "device = torch_xla.device()")
    cell = TRAINING.format(before=COPIES["a state dict"][0], inside="pass")
    assert "shared-buffer" not in nb.port(cell.replace("if step % 3 == 2:\n        opt", "opt")).rules


def test_the_error_is_explained_where_the_copy_is_not_seen(nb):
    nb.run(SETUP + "device = torch_xla.device()")
    hidden = "getattr(average, 'load_state_dict')(model.state_dict())"
    result = nb.port(TRAINING.format(before=hidden, inside="pass"), fails=True)
    assert "shared-buffer" in result.rules and "its source's buffer" in result.said
