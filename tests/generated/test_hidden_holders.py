"""A move keeps what a GPU's would, wherever that is held and however the move is written. Or the cell stops."""

import textwrap

import pytest
from shells import HAS_XLA

from generated.runner import judge
from generated.test_moves_of_models import cells

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
PIECES = {
    "TIED": """def make():
    m = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    m[2].weight = m[1].weight
    return m
""",
    "ACTOR": """class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(3, 2)
        self.opt = torch.optim.Adam(self.parameters(), lr=0.1)
    def forward(self, x): return self.a(x)
""",
    "CLOSURE": """def mk(m):
    o = torch.optim.Adam(m.parameters(), lr=0.1)
    return lambda: o
_get = mk(model)
""",
    "DEVICE": 'device = torch.device("cuda" if torch.cuda.is_available() else "cpu")',
    "ON_XLA": "# plain\nimport torch_xla\ndevice = torch_xla.device()",
    "TRAIN": "BUILD\nfor x, y in batches: MOVE; STEP",
}
REPAIRED = {
    "a private attribute of a parameter": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a = nn.Linear(3, 2); self.g = nn.Parameter(torch.ones(2)); self.g._fixed = True
            def forward(self, x): return self.a(x) * self.g
        model = Net()
        CHOOSE
        opt = torch.optim.SGD([p for p in model.parameters() if not getattr(p, "_fixed", False)], lr=0.1)
        for x, y in batches: MOVE; STEP
    """,
    "the same in a notebook that names no device": """
        model[0].weight._fixed = True
        opt = torch.optim.SGD([p for p in model.parameters() if not getattr(p, "_fixed", False)], lr=0.1)
        LOOP
    """,
    "an optimizer in a layer, in a plain cell": """
        # plain
        ACTOR
        model = nn.ModuleList([Actor(), Actor()])
        CHOOSE
        ---
        for x, y in batches:
            MOVE
            for layer in model: layer.opt.zero_grad(); F.mse_loss(layer(x), y).backward(); layer.opt.step()
    """,
    "an optimizer in a layer, and no device": """
        # plain
        ACTOR
        class Agent(nn.Module):
            def __init__(self): super().__init__(); self.actor = Actor(); self.target = nn.Linear(3, 2)
            def learn(self, x, y):
                self.actor.opt.zero_grad()
                F.mse_loss(self.actor(x), y + self.target(x).detach()).backward(); self.actor.opt.step()
        model = Agent()
        ---
        for x, y in batches: model.learn(x, y)
    """,
    "layers with optimizers, moved in a comprehension": """
        # plain
        class Layer(nn.Linear):
            def __init__(self):
                super().__init__(3, 2)
                self.opt = torch.optim.Adam(self.parameters(), lr=0.1)
            def learn(self, x, y): self.opt.zero_grad(); F.mse_loss(self(x), y).backward(); self.opt.step()
        class Net(nn.Module):
            def __init__(self): super().__init__(); self.layers = nn.ModuleList([Layer().cuda() for _ in range(2)])
        ---
        model = Net()
        for x, y in batches:
            x, y = x.cuda(), y.cuda()
            for layer in model.layers: layer.learn(x, y)
    """,
    "an optimizer that only a closure holds": """
        CLOSURE
        CHOOSE
        for x, y in batches: MOVE; _get().zero_grad(); F.mse_loss(model(x), y).backward(); _get().step()
    """,
    "the same in a plain cell": """
        # plain
        CLOSURE
        CHOOSE
        ---
        for x, y in batches: MOVE; _get().zero_grad(); F.mse_loss(model(x), y).backward(); _get().step()
    """,
    "an optimizer in a default argument": """
        # plain
        def get(o=torch.optim.Adam(model.parameters(), lr=0.1)): return o
        CHOOSE
        ---
        for x, y in batches: MOVE; get().zero_grad(); F.mse_loss(model(x), y).backward(); get().step()
    """,
    "an optimizer in a tuple, left behind by a plain cell": """
        # plain
        _o = ('adam', torch.optim.Adam(model.parameters(), lr=0.1))
        import torch_xla
        device = torch_xla.device()
        model.to(device)
        ---
        for x, y in batches: MOVE; _o[1].zero_grad(); F.mse_loss(model(x), y).backward(); _o[1].step()
    """,
    "tied models in a comprehension": """
        TIED
        DEVICE
        models = [make().to(device) for _ in range(3)]
        for model in models:
            BUILD
            for x, y in batches: MOVE; STEP
    """,
    "a move to where a tensor is": """
        ON_XLA
        ---
        TIED
        x0 = batches[0][0].to(device)
        model = make().to(x0)
        TRAIN
    """,
    "a move to where another model is": """
        CHOOSE
        TIED
        model = make().to(next(model.parameters()).device)
        TRAIN
    """,
    "a trip to the CPU, after many moves that did nothing": """
        CHOOSE
        BUILD
        def place(m, d): m.to(d)
        for i in range(27):
            place(model, device)
            x, y = batches[i % 3]; MOVE; STEP
            if i == 24: place(model, "cpu")
    """,
    "a new head on a model that has moved": """
        CHOOSE
        model[2] = nn.Linear(5, 2); head = list(model[2].parameters())
        model = model.to(device)
        opt = torch.optim.SGD(head, lr=0.1)
        for x, y in batches: MOVE; STEP
    """,
    "a tie in the 25th model of one call": """
        DEVICE
        def make(tied):
            m = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2), nn.Linear(2, 2))
            if tied: m[2].weight = m[1].weight
            return m.to(device)
        for i in range(25): model = make(i == 24)
        TRAIN
    """,
}
NOTHING_LOST = {
    "a tie that is still to be made, in a copy": """
        class Agent(nn.Module):
            def __init__(self): super().__init__(); self.on = nn.Linear(3, 2); self.off = copy.deepcopy(self.on)
            def sync(self): self.off.weight = self.on.weight
            def forward(self, x): return self.on(x) + self.off(x)
        model = Agent()
        CHOOSE
        ema = copy.deepcopy(model)
        TRAIN
        model.sync()
    """,
    "a hook under a flag that is off": """
        # plain
        debug = False
        if debug: model[0].weight.register_hook(lambda g: g * 0)
        CHOOSE
        BUILD
        ---
        for x, y in batches: MOVE; STEP
    """,
    "an attribute under a flag that is off": """
        # plain
        debug = False
        if debug: model[0].weight.slow = True
        CHOOSE
        ---
        opt = torch.optim.SGD([p for p in model.parameters() if not hasattr(p, "slow")], lr=0.1)
        for x, y in batches: MOVE; STEP
    """,
    "an attribute that is set after the move": """
        ON_XLA
        class Lin(nn.Linear):
            def forward(self, x):
                if not hasattr(self.weight, "org"): self.weight.org = self.weight.data.clone()
                return F.linear(x, self.weight)
        model = Lin(3, 2).to(device)
        BUILD
        ---
        for x, y in batches: MOVE; STEP
    """,
    "ids that are taken after the move": """
        ON_XLA
        model.to(device)
        _ids = set(map(id, model[0].parameters()))
        ---
        opt = torch.optim.SGD([p for p in model.parameters() if id(p) not in _ids], lr=0.1)
        for x, y in batches: MOVE; STEP
    """,
}
STOPPED = {
    "the attribute `_fixed`": """
        ON_XLA
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a = nn.Linear(3, 2); self.g = nn.Parameter(torch.ones(2)); self.g._fixed = True
            def forward(self, x): return self.a(x) * self.g
        model = Net().to(device)
        ---
        opt = torch.optim.SGD([p for p in model.parameters() if not getattr(p, "_fixed", False)], lr=0.1)
        for x, y in batches: MOVE; STEP
    """,
    "the attribute `slow`": """
        ON_XLA
        def mark(m):
            for p in m.parameters(): setattr(p, "slow", True)
        mark(model[0])
        model.to(device)
        opt = torch.optim.SGD([p for p in model.parameters() if not hasattr(p, "slow")], lr=0.1)
        ---
        for x, y in batches: MOVE; STEP
    """,
    "the class `Slow`": """
        ON_XLA
        class Slow(nn.Parameter): pass
        model[0].weight = Slow(model[0].weight.data)
        model.to(device)
        ---
        opt = torch.optim.SGD([p for p in model.parameters() if not isinstance(p, Slow)], lr=0.1)
        for x, y in batches: MOVE; STEP
    """,
    "the class `Fixed`": """
        ON_XLA
        from torch.nn import Parameter as P
        class Fixed(P): pass
        model[0].weight = Fixed(model[0].weight.data)
        model.to(device)
        ---
        opt = torch.optim.SGD([p for p in model.parameters() if not isinstance(p, Fixed)], lr=0.1)
        for x, y in batches: MOVE; STEP
    """,
    "the ids of": """
        ON_XLA
        _ids = set(map(id, model[0].parameters()))
        model.to(device)
        ---
        opt = torch.optim.SGD([p for p in model.parameters() if id(p) not in _ids], lr=0.1)
        for x, y in batches: MOVE; STEP
    """,
    "two weights of `m[1].weight`": """
        TIED
        DEVICE
        build = lambda: make().to(device)
        model = build()
        TRAIN
    """,
}


def run(text):
    text = textwrap.dedent(text)
    for name, piece in PIECES.items():
        text = text.replace(name, piece)
    return judge(cells(text))


@pytest.mark.parametrize("name", REPAIRED)
def test_it_trains_as_on_the_cpu(name):
    verdict = run(REPAIRED[name])
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail


@pytest.mark.parametrize("name", NOTHING_LOST)
def test_a_move_that_loses_nothing_is_left_alone(name):
    verdict = run(NOTHING_LOST[name])
    assert verdict.outcome == "repaired", verdict.detail
    assert "move_in_place" not in "".join(verdict.runs["ported"].sources)


@pytest.mark.parametrize("loss", STOPPED)
def test_what_cannot_be_had_back_stops_the_cell(loss):
    verdict = run(STOPPED[loss])
    assert verdict.outcome == "stopped" and loss in verdict.detail


@pytest.mark.parametrize("given, is_lost", [("model", True), ("copy.deepcopy(model)", False)])
def test_a_trip_to_the_cpu_in_a_library_is_reported(given, is_lost):
    verdict = run(f"""
        import operator
        CHOOSE
        BUILD
        for x, y in batches:
            MOVE; STEP
            operator.methodcaller("cpu")({given}); model.to(device)
    """)
    assert ("From step 2 of 3, `opt` held" in verdict.runs["ported"].output) == is_lost
    assert is_lost or verdict.outcome == "repaired"


def test_the_advice_of_a_stop_ends_it(nb):
    marked = """
        import torch, torch_xla
        device = torch_xla.device()
        class Net(torch.nn.Linear):
            def __init__(self): super().__init__(2, 2); self.bias._fixed = True
    """
    train = """
        opt = torch.optim.SGD([p for p in model.parameters() if not hasattr(p, "_fixed")], lr=0.1)
        model(torch.ones(2, device=device)).sum().backward()
    """
    nb.run(marked)
    nb.run("model = spare = Net().to(device)")
    assert "lack the attribute `_fixed`" in nb.port(train, fails=None).error
    nb.port("model = Net().to(device)")
    nb.port(train)
    nb.run("assert len(opt.param_groups[0]['params']) == 1")
