"""A move is written where a tensor is really made, and suits the runs in which that is no tensor."""

import pytest
from shells import HAS_XLA

from generated.runner import judge
from generated.test_moves_of_models import cells

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
IMPORTS = "import types, typing\nfrom dataclasses import dataclass, field\nones = torch.ones(2)\n"
TRAIN = "\nBUILD\nfor x, y in batches:\n    out = model(x)\n    opt.zero_grad(); F.mse_loss({}, y).backward(); opt.step()"
OWNERS = {
    "a field's factory": "@dataclass\nclass S:\n    w: object = field(default_factory=lambda: torch.ones(2))\ns = S()",
    "a field's default": "@dataclass\nclass S:\n    w: object = field(default=torch.ones(2))\ns = S()",
    "a default that is not taken": "@dataclass\nclass S:\n    w: object = torch.zeros(2)\ns = S(torch.ones(2))",
    "a named tuple": "class S(typing.NamedTuple):\n    w: object = torch.zeros(2)\ns = S(torch.ones(2))",
    "set by its name": "class S:\n    def __init__(self, **given):\n        self.w = torch.zeros(2)\n"
    "        for key in given: setattr(self, key, given[key])\ns = S(w=torch.ones(2))",
    "another class has the name": "class T:\n    def __init__(self): self.w = 0.5\n"
    "t = T(); s = types.SimpleNamespace(w=torch.ones(2), t=t)",
    "an optional argument": "class S:\n    def __init__(self, w=None): self.w = w\nt = S(); s = S(torch.ones(2))",
    "set by a later call": "class S:\n    def __init__(self): self.w = torch.zeros(2)\n"
    "    def fit(self): self.w = torch.ones(2)\ns = S(); s.fit()",
}
MIX = "out if w is None else torch.lerp(out, w, 0.3)"
HELPERS = {
    "an entry that may be missing": (
        f"def mix(out, table):\n    w = table.get('w')\n    return {MIX}",
        "mix(out, {'w': ones}) + mix(out, {})",
    ),
    "an optional argument in a loop": (
        f"def mix(out, w=None):\n    for _ in range(2): out = {MIX}\n    return out",
        "mix(out, ones) + mix(out)",
    ),
    "a number or a tensor": (
        "def mix(out, w=0.5): return torch.lerp(out, out * 2, w)",
        "mix(out, ones) + mix(out)",
    ),
    "None, which torch takes too": (
        "def mix(out, w=None): return F.linear(out, torch.eye(2, device=out.device), w)",
        "mix(out, ones) + mix(out)",
    ),
    "an optional layer": (
        "class B:\n    def __init__(self, head=None): self.head = head\nb, c = B(nn.Linear(2, 2)), B()",
        "b.head(out)",
    ),
}
LAYER = """
class S(nn.Module):
    {}
    def __init__(self, w=0.5):
        {}
    def forward(self, out): return torch.lerp(out, out * 2, self.w)
"""
START, MAKE, BUILD = "super().__init__()", "self.w = torch.ones(2)", "model = nn.Sequential(model, S())"
LAYERS = {
    "a number in another layer": ("", f"{START}; self.w = w", "model = nn.Sequential(model, S(ones), S())"),
    "a name of the class": ("w = None", f"{START}; {MAKE}", BUILD),
    "before the module starts": ("", f"{MAKE}; {START}", BUILD),
    "two targets": ("", f"{START}; self.w = own = torch.ones(2); self.n = len(own)", BUILD),
    "set from outside": ("", f"{START}; {MAKE}", f"{BUILD}\nCHOOSE\nmodel[1].w = torch.zeros(2)"),
    "a number in a subclass": (
        "",
        f"{START}; {MAKE}",
        f"class T(S):\n    def __init__(self): {START}; self.w = w = 0.5\nmodel = nn.Sequential(model, S(), T())",
    ),
}


def ported(setup, guess):
    verdict = judge(cells(IMPORTS + setup + TRAIN.format(guess)))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail
    return verdict.runs["ported"].sources[-1]


@pytest.mark.parametrize("name", OWNERS)
def test_an_attribute_that_another_line_has_made(name):
    ported(OWNERS[name], "torch.lerp(out, s.w, 0.3)")


@pytest.mark.parametrize("name", HELPERS)
def test_a_value_that_is_not_always_a_tensor(name):
    ported(*HELPERS[name])


@pytest.mark.parametrize("name", LAYERS)
def test_a_tensor_that_cannot_be_a_buffer(name):
    top, start, rest = LAYERS[name]
    assert "register_buffer" not in ported(LAYER.format(top, start) + rest, "out")


def test_a_value_that_the_code_has_tested_gets_a_plain_move():
    source = ported(f"def mix(out, w=None): return {MIX}", "mix(out, ones) + mix(out)")
    assert "torch.lerp(out, w.to(out.device), 0.3)" in source
