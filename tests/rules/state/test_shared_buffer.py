import re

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


NOTEBOOK = """
import copy, torch
from torch import nn
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
data = [(torch.randn(4, 2), torch.randn(4, 2)) for _ in range(3)]
model, other = nn.Linear(2, 2).to(device), nn.Linear(2, 2).to(device)
opt, scores = torch.optim.SGD(model.parameters(), lr=0.1), []
def train():
    for x, y in data:
        opt.zero_grad()
        (model(x.to(device)) - y.to(device)).pow(2).mean().backward()
        opt.step()
@torch.no_grad()
def evaluate(net):
    total = 0
    for x, y in data:
        total += (net(x.to(device)) - y.to(device)).pow(2).mean()
    scores.append(round(float(total), 4))
"""
LATER = ["evaluate(model)", "train()", "evaluate(other)"]
LOST = {
    "a teacher": ["model.load_state_dict(other.state_dict())", *LATER],
    "by keyword": ["model.load_state_dict(strict=True, state_dict=other.state_dict())", *LATER],
    "a frozen copy": ["keys = other.load_state_dict(model.state_dict())", *LATER],
    "the start of each fold": [
        "start = copy.deepcopy(model.state_dict())\nfor fold in range(3):\n"
        "    model.load_state_dict(start)\n    evaluate(model)\n    train()"
    ],
    "the best weights": [
        "train()\nbest = {k: v.clone() for k, v in model.state_dict().items()}\ntrain()",
        "model.load_state_dict(best)",
        "evaluate(model)\ntrain()",
        "model.load_state_dict(best)\nevaluate(model)",
    ],
    "a restore in the step": [
        "start = copy.deepcopy(model.state_dict())\nfor step in range(4):\n"
        "    model(data[0][0].to(device)).sum().backward()\n    opt.step()\n"
        "    if step == 1:\n        model.load_state_dict(start)",
        "scores.append(round(start['weight'].sum().item(), 4))",
    ],
}
KEPT = {
    "a snapshot on the host": [
        "best = {k: v.cpu().clone() for k, v in model.state_dict().items()}\ntrain()",
        "model.load_state_dict(best)",
        *LATER,
    ],
    "a file": [
        "torch.save({'model': model.state_dict()}, 'weights.pt')\ntrain()",
        "other.load_state_dict(torch.load('weights.pt')['model'])",
        *LATER,
    ],
    "a snapshot that ends with its function": [
        "def fit():\n    best = copy.deepcopy(model.state_dict())\n    train()\n    model.load_state_dict(best)\nfit()",
        *LATER,
    ],
    "a target that is set in the step": [
        "for step in range(5):\n    x = data[0][0].to(device)\n    (other(x).detach() - model(x)).sum().backward()\n"
        "    opt.step()\n    if step % 2:\n        other.load_state_dict(model.state_dict())",
        *LATER,
    ],
}


@pytest.mark.parametrize("name", LOST | KEPT)
def test_weights_outlive_a_copy_that_is_evaluated_and_then_trained(nb, new_shell, name):
    host, cells = new_shell(portnb=False), [NOTEBOOK, *(LOST | KEPT)[name]]
    for cell in cells:
        host.run(cell)
    rules = [rule for cell in cells for rule in nb.port(cell).rules]
    assert nb.run("scores").value == host.run("scores").value
    assert ("shared-buffer" in rules) == (name in LOST)


def test_a_read_of_lost_weights_is_explained(nb):
    nb.run("import torch_xla" + re.sub("device = .*", "device = torch_xla.device()", NOTEBOOK))
    nb.run("model.load_state_dict(other.state_dict())\ntorch_xla.sync()\ntrain()\ntorch_xla.sync()")
    assert "shared-buffer" in nb.port("other.weight.cpu()", fails=True).rules
