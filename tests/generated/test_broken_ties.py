"""A plain cell has moved a model to XLA, and so untied its weights. The ported cell trains them as one."""

import importlib.util

import pytest
from shells import HAS_XLA

from generated.runner import judge
from generated.test_moves_of_models import cells

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
NOTEBOOK = """# plain
import torch_xla
device = torch_xla.device()
class Net(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(3, 2), nn.Linear(2, 2), nn.Linear(2, 2)
        {}
    def tie(self): self.c.weight = self.b.weight
    def forward(self, x): return self.c(self.b(self.a(x)).tanh())
{}
BUILD
---
for x, y in batches: MOVE; STEP
"""
TIE = "self.c.weight = self.b.weight"
FLAG = f"if tied: {TIE}"
TIED = {
    "under a flag": (FLAG, "model = Net(True).to(device)"),
    "by a method, with a copy": ("self.tie()", "model = Net().to(device); target = copy.deepcopy(model)"),
    "moved by a helper": (TIE, "def place(value): return value.to(device)\nmodel = place(Net())"),
    "there and back": (TIE, "model = Net().to(device); model.cpu(); model.to(device)"),
    "outside the class": ("pass", "model = Net(); model.b.weight = model.c.weight; model.to(device)"),
    "between two models": (
        "pass",
        "model, head = Net(), nn.Linear(2, 2); head.weight = model.c.weight; model.to(device); head.to(device)",
    ),
}
APART = {
    "clones under a flag that is off": (
        f"self.c = copy.deepcopy(self.b)\n        {FLAG}",
        "model = Net().to(device)",
    ),
    "untied on purpose": (
        TIE,
        "model = Net(); model.c.weight = nn.Parameter(model.c.weight.detach().clone()); model.to(device)",
    ),
    "only the values": ("self.c.weight.data = self.b.weight.data.clone()", "model = Net().to(device)"),
    "an earlier model": ("pass", "model = Net(); model.c.weight = model.b.weight; model = Net().to(device)"),
}


@pytest.mark.parametrize("name", TIED | APART)
def test_the_weights_are_one_if_they_were(name):
    verdict = judge(cells(NOTEBOOK.format(*(TIED | APART)[name])))
    assert verdict.outcome == "repaired", verdict.detail
    assert ("Tie them again" in verdict.runs["ported"].output) == (name in TIED)


def test_a_tie_in_doubt_stops_the_cell():
    verdict = judge(
        cells(NOTEBOOK.format(FLAG, "model, other = Net(True).to(device), Net(False).to(device)"))
    )
    assert verdict.outcome == "stopped" and "may not have run" in verdict.runs["ported"].output


@pytest.mark.parametrize(
    "given, outcome", [("model.b.weight", "stopped"), ("nn.Parameter(torch.randn(2, 2))", "repaired")]
)
def test_a_weight_that_was_passed_to_a_constructor(given, outcome):
    made = f"""class Head(nn.Linear):
    def __init__(self, weight): super().__init__(2, 2); self.weight = weight
model = Net(); model.c = Head({given}); model.to(device)"""
    verdict = judge(cells(NOTEBOOK.format("pass", made)))
    assert verdict.outcome == outcome, verdict.detail


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
@pytest.mark.parametrize("tied", [True, False])
def test_a_model_of_transformers(tied):
    verdict = judge(
        cells(f"""
        # plain
        import torch_xla, transformers
        device = torch_xla.device()
        _config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, tie_word_embeddings={tied})
        model = transformers.GPT2LMHeadModel(_config).eval().to(device)
        BUILD
        ids = torch.randint(20, (2, 6)).to(device)
        ---
        for _ in range(2):
            opt.zero_grad(); model(ids, labels=ids).loss.backward(); opt.step()
        """)
    )
    assert verdict.outcome == "repaired", verdict.detail
    assert ("Tie them again" in verdict.runs["ported"].output) == tied
