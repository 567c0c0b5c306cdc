"""A move is written where a tensor is really made, and suits the runs in which that is no tensor."""

import pytest
from shells import HAS_XLA

from generated.runner import judge
from generated.test_moves_of_models import cells

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
IMPORTS = "import types, typing\nfrom dataclasses import dataclass, field\nones = torch.ones(2)\n"
TRAIN = """
BUILD
for x, y in batches:
    out = model(x)
    opt.zero_grad(); F.mse_loss({}, y).backward(); opt.step()
"""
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
MAKERS = {
    "instances": "class make:\n    def __init__(self): self.t = torch.eye(2)\n"
    "    def __call__(self, v): return v @ self.t",
    "instances that are not called self": "class make:\n    def __init__(this): this.t = torch.eye(2)\n"
    "    def __call__(me, v): return v @ me.t",
    "instances with a layer": "class make:\n    def __init__(self): self.net = nn.Linear(2, 2)\n"
    "    def __call__(self, v): return self.net(v)",
    "instances that learn": "class make:\n    def __init__(self): self.w = torch.ones(2, requires_grad=True)\n"
    "    def __call__(self, v): return self.w * v",
    "instances that are given one tensor": "eye = torch.eye(2)\nclass make:\n    def __init__(self): self.t = eye\n"
    "    def __call__(self, v): return v @ self.t",
    "instances with a layer, beside a look at attributes": "vars(types)\nclass make:\n"
    "    def __init__(self): self.net = nn.Linear(2, 2)\n    def __call__(self, v): return self.net(v)",
    "closures": "def make():\n    t = torch.eye(2)\n    def mix(v): return v @ t\n    return mix",
    "lambdas": "def make():\n    t = torch.eye(2)\n    return lambda v: v @ t",
}
LAST_LOOPS = {
    "a list in the loop's header": "for w in [0.5, torch.ones(2)]: print('log:', torch.lerp(out, y, w).sum().item())",
    "a dict's items": "d = dict(a=3.0, b=out.detach())\nfor k, v in d.items(): print('log:', np.abs(v).sum().item())",
    "a dict's keys": "d = dict(a=np.ones(2), b=out.detach())\nfor k in d: print('log:', np.abs(d[k]).sum().item())",
}
NET = """
class Batch(dict):
    __getattr__ = dict.__getitem__
class Net(nn.Linear):
    def forward(self, b, w=None):
        out = super().forward(b["x"])
        {}
model = Net(3, 2)
data = [({}, y, w) for (x, y), w in zip(batches, [ones, {}, ones])]
BUILD
for epoch in range(2):
    for b, y, w in data:
        opt.zero_grad(); loss = F.mse_loss(model(b, w), y); (loss * len(b)).backward(); opt.step()
del data, b
"""
BATCHES = {
    "None in a later batch": (f"return {MIX}", "{'x': x}", "None"),
    "a number in a later batch": ("return torch.lerp(out, out * 2, w)", "{'x': x}", "0.5"),
    "a text in a later batch": ("return out", "{'x': x, 'id': 'a' if w is None else x}", "None"),
    "a subclass of dict": ("return out + b.x[:, :2]", "Batch(x=x)", "ones"),
    "an entry that the model takes out": ("return out + b.pop('n', 0)", "{'x': x, 'n': y * 2}", "ones"),
    "an entry that the model puts in": ("b['seen'] = True; return out", "{'x': x}", "ones"),
}


def ported(setup, guess=""):
    verdict = judge(cells(IMPORTS + setup + (guess and TRAIN.format(guess))))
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


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_that_a_plain_copy_does_not_suit(name):
    ported(NET.format(*BATCHES[name]))


def test_what_only_holds_a_model_is_not_moved():
    ported("""
a = types.SimpleNamespace(net=model)
opt = torch.optim.SGD(a.net.parameters(), lr=0.1)
for x, y in batches: opt.zero_grad(); F.mse_loss(a.net(x), y).backward(); opt.step()
""")


def test_a_move_that_the_user_wrote_keeps_its_error(nb):
    result = nb.port("import torch_xla\nw = None\nw.to(torch_xla.device())", fails=True)
    assert result.error.startswith("AttributeError") and not result.report["findings"]


@pytest.mark.parametrize("name", MAKERS)
def test_a_line_that_has_made_another_tensor_too(name):
    last = "print('log:', other(torch.ones(2)).detach().numpy().tolist())"
    ported(f"{MAKERS[name]}\nfirst, other = make(), make(){TRAIN.format('first(out)')}{last}")


@pytest.mark.parametrize(
    "leaves",
    [
        "[torch.ones(2, requires_grad=True) for _ in range(2)]",
        "{i: nn.Parameter(torch.ones(2)) for i in range(2)}",
        "make()",
        "named",
    ],
)
def test_leaves_in_a_container_stay_leaves(leaves):
    ported(f"""
def make(): return [torch.ones(2, requires_grad=True), torch.zeros(2, requires_grad=True)]
named = make()
CHOOSE
ws = {leaves}
opt = torch.optim.SGD([ws[0], ws[1], *model.parameters()], lr=0.1)
for x, y in batches:
    MOVE
    opt.zero_grad(); F.mse_loss(model(x) * ws[0] + ws[1], y).backward(); opt.step()
""")


@pytest.mark.parametrize("name", LAST_LOOPS)
def test_a_loop_that_has_already_had_a_number(name):
    ported(TRAIN.format("out") + LAST_LOOPS[name])
