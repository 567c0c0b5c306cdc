"""A plain cell's move stayed on the CPU. In the kept code it goes to XLA, and the optimizer must still train."""

import pytest
from shells import HAS_XLA

from generated.runner import judge
from generated.test_moves_of_models import cells

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
NOTEBOOK = """# plain
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
def make(net): return torch.optim.SGD(net.parameters(), lr=0.1)
{}
---
for x, y in batches: MOVE; STEP
"""
HELD = {
    "built by a helper": "opt = make(model); model.to(device)",
    "moved by a helper": "BUILD\ndef place(): model.to(device)\nplace()",
    "moved layer by layer": "BUILD\nfor layer in model: layer.to(device)",
    "of a class that is looked up": "opt = getattr(torch.optim, 'SGD')(model.parameters(), lr=0.1); model.to(device)",
    "in a dict": "opts = {'a': make(model)}; model.to(device); opt = opts['a']",
    "of a model that a library made": "model = copy.copy(model); BUILD; model.to(device)",
    "of groups from a loop": "chosen = []\nfor p in model.parameters(): chosen.append(p)\n"
    "opt = torch.optim.SGD([{'params': chosen}], lr=0.1); del chosen, p; model.to(device)",
    "used, and then built again": "BUILD; model.to(device)\nfor x, y in batches: MOVE; STEP\nBUILD",
    "built by the model": "class Net(nn.Linear):\n    def __init__(self):\n        super().__init__(3, 2)\n"
    "        self.opt = make(self)\nmodel = Net().to(device); opt = model.opt",
    "built in the statement that moves": "class Trainer:\n"
    "    def __init__(self, net): self.net, self.opt = net, make(net)\n"
    "    def place(self): self.net.to(device); return self\nopt = Trainer(model).place().opt",
}
NOT_HELD = {
    "counted and frozen": "n = sum(p.numel() for p in model.parameters())\n"
    "def count(net):\n    weights = list(net.parameters())\n    return len(weights)\n"
    "k = count(model); model[0].requires_grad_(False); model.to(device); BUILD",
    "an earlier model of that name": "model.to(device); first = make(model)\n"
    "model = nn.Linear(3, 2); model.to(device); BUILD",
    "another model": "other = nn.Linear(3, 2).to(device); first = make(other); model.to(device); BUILD",
    "a function for several models": "def start(net):\n    net.to(device)\n    return make(net)\n"
    "first = start(nn.Linear(3, 2)); opt = start(model)",
}


@pytest.mark.parametrize("name", HELD)
def test_an_optimizer_from_before_the_move_trains(name):
    verdict = judge(cells(NOTEBOOK.format(HELD[name])))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail


@pytest.mark.parametrize("name", NOT_HELD)
def test_a_move_that_loses_nothing_stays(name):
    verdict = judge(cells(NOTEBOOK.format(NOT_HELD[name])))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail
    assert "move_in_place" not in "".join(verdict.runs["ported"].sources)
