"""A fix does the same for a statement that is annotated, unpacked, or inside a block."""

import pytest
from shells import HAS_XLA

from generated.runner import judge
from generated.test_moves_of_models import cells

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
LEAF = "CHOOSE\nw = torch.ones(3, requires_grad=True)\n"
DESCEND = (
    "\nfor _ in range(3):\n    model(w).sum().backward()\n    if w.grad is not None: w.data -= 0.1 * w.grad"
)
OPTIMIZE = "\nfor _ in range(3): opt.zero_grad(); model(moved).sum().backward(); opt.step()"
TRAIN = "\nBUILD\nfor x, y in batches:\n    MOVE\n    STEP"
REPAIRED = {
    "a leaf that moves with an annotation": f"{LEAF}w: torch.Tensor = w.to(device){DESCEND}",
    "a leaf that moves in a tuple": f"{LEAF}w, y = w.to(device), batches[0][1].to(device){DESCEND}",
    "a leaf that moves in a branch": f"{LEAF}if len(w): w = w.to(device){DESCEND}",
    "a leaf that a later cell trains": f"{LEAF}w = w.to(device)\n---{DESCEND}",
    "a leaf in an optimizer": f"{LEAF}opt = torch.optim.SGD([w], 0.1)\nmoved = w.to(device){OPTIMIZE}",
    "a copy in an optimizer": f"{LEAF}moved = w.to(device)\nopt = torch.optim.SGD([moved], 0.1){OPTIMIZE}",
    "a tensor that is no leaf": f"{LEAF}x = w * 2\nx.requires_grad_()\nx = x.to(device)\nmodel(x).sum().backward()",
    "a parameter that moves in a branch": f"""CHOOSE
class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        start, self.gain = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.ones(2))
        if len(batches):
            self.shift = start.to(device)
        self.gain = self.gain.to(device)
    def forward(self, x): return x * self.gain + self.shift
model.append(Shift()){TRAIN}""",
    "a parameter that is optional, and one in a list": f"""CHOOSE
class Shift(nn.Module):
    def __init__(self, shifts=True):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(2)).to(device) if shifts else None
        self.gains = []
        self.gains.append(torch.ones(2, requires_grad=True).to(device))
    def forward(self, x): return x * self.gains[0] + self.shift
model.append(Shift()){TRAIN}""",
    "an unpacked tensor that an earlier cell has used": f"""# plain
w, n = torch.ones(2), 2
print("log:", (batches[0][1] @ w).sum().item())
---
CHOOSE{TRAIN}
    total = (y @ w).sum().item()""",
    "a model that is built in a block of an earlier cell": f"""# plain
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
def build(model): return model.to(device)
if __name__ == "__main__":
    model = build(model)
---{TRAIN}""",
    "a guard around a try": """# plain
on_gpu = torch.cuda.is_available()
if on_gpu:
    try: model.cuda()
    except RuntimeError: print("no room")
---
BUILD
for x, y in batches:
    if on_gpu: x, y = x.cuda(), y.cuda()
    STEP""",
    "annotations that are read": """CHOOSE
count: int = 3
def predict(x):
    moved: Undefined = x.to(device)
    return model(moved)
out: "array" = predict(batches[0][0]).detach().numpy()
print("log:", __annotations__)""",
}


@pytest.mark.parametrize("name", REPAIRED)
def test_the_port_computes_what_the_cpu_does(name):
    verdict = judge(cells(REPAIRED[name]))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail


@pytest.mark.parametrize(
    "text",
    [
        f"{LEAF}def loss():\n    moved = w.to(device)\n    return model(moved).sum()\nloss().backward()",
        f"CHOOSE\nw = torch.ones(3, requires_grad=True, device=device)\nw = w.to(device){DESCEND}",
    ],
)
def test_a_leaf_whose_move_does_no_harm_is_left_alone(text):
    verdict = judge(cells(text))
    assert verdict.outcome == "repaired", verdict.detail
    assert "move_in_place" not in "".join(verdict.runs["ported"].sources)


@pytest.mark.parametrize("line", ["view: object = {}", "if models: view = {}"])
def test_a_move_that_would_leave_a_view_behind_is_only_offered(line):
    view = line.format("models[1][0].weight.data[0]")
    text = f"models = [model, copy.deepcopy(model)]\n{view}\nfor model in models:\n    BUILD\n    LOOP"
    verdict = judge(cells(text))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("unchanged", True), verdict.detail


@pytest.mark.parametrize(
    ("flag", "stays"),
    [("torch.cuda.is_available() if len(batches) else False", False), ("not len(batches)", True)],
)
def test_a_live_model_moves_only_if_its_cell_now_would(flag, stays):
    loop = "for x, y in batches:\n    if _on: x, y = x.cuda(), y.cuda()\n    STEP"
    verdict = judge(cells(f"# plain\n_on = {flag}\nif _on: model.cuda()\n---\nBUILD\n{loop}"))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", stays), verdict.detail
