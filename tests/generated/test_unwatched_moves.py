"""A plain cell has made the move, or will in the kept code. What holds the parameters must still follow."""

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


ON_XLA = """# plain
import torch_xla
device = torch_xla.device()
{}
model = model.to(device)
BUILD
---
for x, y in batches:
    MOVE
    opt.zero_grad(); (F.mse_loss(model(x), y) + {}.square().sum()).backward(); opt.step()
"""
TAKEN = {
    "a list": ("held = list(model.parameters())", "held[2]"),
    "a list that an optimizer has": (
        "held = list(model.parameters()); torch.optim.SGD(held, lr=1)",
        "held[2]",
    ),
    "one weight": ("held = model[2].weight", "held"),
    "chosen weights": ("held = [m.weight for m in model.modules() if isinstance(m, nn.Linear)]", "held[1]"),
    "by name": ("held = dict(model.named_parameters())", "held['2.weight']"),
    "a state dict of them": ("held = model.state_dict(keep_vars=True)", "held['2.weight']"),
}
APART = {
    "a parameter of its own": ("held = nn.Parameter(model[2].bias.detach().clone())", "held.to(device)"),
    "deep copies": ("held = [copy.deepcopy(p) for p in model.parameters()]", "held[2].to(device)"),
    "an earlier model": (
        "held = list(model.parameters()); model = copy.deepcopy(model)",
        "held[2].to(device)",
    ),
    "a layer": ("held = model[2]", "held.weight"),
}
BEYOND_REPAIR = {
    "appended": ("held = []\nfor p in model.parameters(): held.append(p)", "held[2]"),
    "in another order since": ("held = list(model.parameters()); held.reverse()", "held[1]"),
    "a part of a list": ("every = list(model.parameters()); held = every[2:]", "held[0]"),
    "in an object": (
        "class Held:\n    def __init__(self, net): self.all = list(net.parameters())\nheld = Held(model)",
        "held.all[2]",
    ),
}


@pytest.mark.parametrize("name", TAKEN | APART)
def test_what_a_move_to_xla_has_left_behind_follows(name):
    verdict = judge(cells(ON_XLA.format(*(TAKEN | APART)[name])))
    assert verdict.outcome == "repaired", verdict.detail
    assert ("the new ones" in verdict.runs["ported"].output) == (name in TAKEN)


@pytest.mark.parametrize("name", BEYOND_REPAIR)
def test_a_cell_that_would_use_the_old_parameters_stops(name):
    verdict = judge(cells(ON_XLA.format(*BEYOND_REPAIR[name])))
    assert verdict.outcome == "stopped" and "before a plain cell moved it" in verdict.detail
