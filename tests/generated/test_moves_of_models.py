"""However a notebook makes its models and optimizers, they train on XLA as on the CPU, and nothing is left behind."""

import textwrap
from dataclasses import replace

import pytest
from shells import HAS_XLA

from generated.runner import judge
from generated.test_written import notebook

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
LOOP = "for x, y in batches: STEP"
FIT = """
def fit(model):
    BUILD
    for x, y in batches:
        STEP
"""
LAZY = """
state = model.state_dict()
model = nn.Sequential(nn.LazyLinear(5), nn.Tanh(), nn.LazyLinear(2))
CHOOSE
model.load_state_dict(state)
BUILD
LOOP
"""


def cells(text):
    """Cells are parted by `---`, and one that starts with `# plain` is not ported."""
    parts = textwrap.dedent(text).replace("LOOP", LOOP).replace("FIT", FIT).split("---")
    own = [replace(notebook(part).cells[1], ported="# plain" not in part) for part in parts]
    return replace(notebook("pass"), cells=(notebook("pass").cells[0], *own))


REPAIRED = {
    "a live closure whose fix leaves one of its variables unread": """
        # plain
        def make(model):
            kind = torch.cuda.FloatTensor if torch.cuda.is_available() else torch.FloatTensor
            model.type(kind)
            BUILD
            def step(x, y):
                x = x.type(kind)
                STEP
            return step, lambda y: y.type(kind)
        step, cast = make(model)
        ---
        for x, y in batches: step(x, cast(y))
    """,
    "a tied model that gets another dtype in a cell of its own": """
        model.extend([nn.Linear(2, 2), nn.Linear(2, 2)]); model[4].weight = model[3].weight
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        ---
        model = model.to(device, torch.float64)
        ---
        BUILD
        ---
        for x, y in batches:
            x, y = x.to(device, torch.float64), y.to(device, torch.float64)
            STEP
    """,
    "a flag in the instance of a subclass": """
        # plain
        class Trainer:
            def __init__(self, model):
                self._gpu, self.model = torch.cuda.is_available(), model
                if self._gpu: self.model.cuda()
                self.opt = torch.optim.SGD(self.model.parameters(), lr=0.1)
            def fit(self):
                for x, y in batches:
                    if self._gpu: x, y = x.cuda(), y.cuda()
                    self.opt.zero_grad(); F.mse_loss(self.model(x), y).backward(); self.opt.step()
        class Mine(Trainer): pass
        trainer = Mine(model)
        ---
        trainer.fit()
    """,
    "two layers with a sparse matrix, of which one works on the CPU": """
        CHOOSE
        BUILD
        class Graph(nn.Module):
            def __init__(self): super().__init__(); self.matrix = torch.eye(4).to_sparse()
            def forward(self, values): return self.matrix @ values
        graph, other = Graph(), Graph()
        for x, y in batches:
            MOVE
            opt.zero_grad(); F.mse_loss(graph(model(x)), y).backward(); opt.step()
        print("log:", other(torch.ones(4, 2)).numpy().sum())
    """,
    "a helper that is given a sparse matrix, and later an array": """
        CHOOSE
        BUILD
        def mix(values, matrix): return matrix @ values
        graph = torch.eye(4).to_sparse()
        for x, y in batches:
            MOVE
            opt.zero_grad(); F.mse_loss(mix(model(x), graph), y).backward(); opt.step()
        print("log:", mix(np.ones(2), np.eye(2)))
    """,
    "a model on the CPU whose output meets the device, with its weights in a list": """
        # plain
        weights = list(model.parameters())
        BUILD
        def ones(on_gpu): return torch.ones(2).cuda() if on_gpu else torch.ones(2)
        shift = ones(torch.cuda.is_available())
        def fit():
            for x, y in batches:
                opt.zero_grad()
                (model(x) + shift - y).pow(2).mean().backward()
                nn.utils.clip_grad_value_(weights, 0.1)
                opt.step()
        ---
        fit()
    """,
    "a first step in a plain cell, through a helper that asks for a GPU": """
        # plain
        on_gpu = torch.cuda.is_available()
        def place(value): return value.cuda() if on_gpu else value
        if on_gpu: model.cuda()
        BUILD
        F.mse_loss(model(place(batches[0][0])), place(batches[0][1])).backward()
        opt.step()
        ---
        for x, y in batches:
            if on_gpu: x, y = x.cuda(), y.cuda()
            STEP
    """,
    "a sync before the optimizer's first step, whose graph the second step would reuse": """
        CHOOSE
        BUILD
        pair = [batches[0][1].to(device), batches[1][1].to(device)]
        for i, (x, y) in enumerate(batches):
            MOVE
            opt.zero_grad()
            loss = (((pair[0] - pair[1]) * pair[i % 2]).tanh() * model(x)).mean()
            loss.backward()
            norm = sum(p.grad.pow(2).sum().item() for p in model.parameters())
            opt.step()
    """,
    "a helper that a later cell gives a list as its index": """
        def part(which, guess, wanted): return (guess[which] - wanted[which]).pow(2).mean()
        CHOOSE
        BUILD
        LOOP
        x, y = batches[0]
        x = x.to(device)
        first = part(x[:, 0] > 0, model(x), y).item()
        ---
        second = part([3, 3], model(x), y.to(device)).item()
    """,
    "a device that is chosen by names from a `*` import": """
        from torch.cuda import *
        from torch.optim import *
        device = "cuda" if is_available() else "cpu"
        opt = SGD(model.parameters(), lr=0.1)
        model.to(device)
        for x, y in batches:
            MOVE
            STEP
    """,
    "a second model, in a notebook that labels a plot": """
        def label(axes):  # no device is needed
            axes.set_xlabel("timestamps")
        BUILD
        LOOP
        ---
        print(model)
        model = nn.Linear(3, 2)
        BUILD
        LOOP
    """,
    "a model of listed layers that is left behind": """
        class Listed(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList([nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)])
            def forward(self, x):
                for layer in self.layers:
                    x = layer(x)
                return x
        def train(model):
            for x, y in batches:
                MOVE
                STEP
        CHOOSE
        ---
        model = Listed()
        ---
        BUILD
        train(model)
    """,
    "a loop over a dict of models": """
        models = {"a": nn.Linear(3, 2), "b": nn.Linear(3, 2)}
        for name, model in models.items():
            BUILD
            LOOP
    """,
    "a model from either branch": """
        model_kind = "small"
        if model_kind == "small":
            model = nn.Linear(3, 2)
        else:
            model = nn.Linear(3, 3)
        BUILD
        LOOP
    """,
    "a model among several results": """
        def make_model(): return nn.Linear(3, 2), 0.1
        model, rate = make_model()
        BUILD
        LOOP
    """,
    "a model by its index": """
        models = [nn.Linear(3, 2), nn.Linear(3, 2)]
        for i in range(2):
            opt = torch.optim.SGD(models[i].parameters(), 0.1)
            model = models[i]
            LOOP
    """,
    "a global that a function sets": """
        def start():
            global model, opt
            model = nn.Linear(3, 2)
            BUILD
        start()
        LOOP
    """,
    "a model that is given or else made": """
        def fit(model=None):
            if model is None:
                model = nn.Linear(3, 2)
            BUILD
            LOOP
            return model
        first, second = fit(), fit(model)
    """,
    "a new head of a Sequential": """
        model.requires_grad_(False)
        model[2] = nn.Linear(5, 2)
        opt = torch.optim.SGD(model[2].parameters(), 0.1)
        LOOP
    """,
    "optimizers from a comprehension": """
        # plain
        models = [nn.Linear(3, 2) for _ in range(2)]
        opts = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in models]
        ---
        for x, y in batches:
            for model, opt in zip(models, opts):
                STEP
    """,
    "an optimizer's class from a loop": """
        for kind in (torch.optim.SGD, torch.optim.Adagrad):
            model = nn.Linear(3, 2)
            opt = kind(model.parameters(), 0.1)
            LOOP
    """,
    "parameters that a loop gathers": """
        params = []
        for layer in model:
            params += list(layer.parameters())
        opt = torch.optim.SGD(params, 0.1)
        LOOP
    """,
    "a function that only a library calls": """
        def score(rate):
            opt = torch.optim.SGD(model.parameters(), rate)
            LOOP
            return loss.item()
        best = min([0.1, 0.01], key=score)
    """,
    "an optimizer above the last layer": """
        # plain
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first = nn.Linear(3, 4)
                self.opt = torch.optim.SGD(self.parameters(), 0.1)
                self.last = nn.Linear(4, 2)
            def forward(self, x):
                return self.last(self.first(x))
        model = Net()
        opt = model.opt
        ---
        LOOP
    """,
    "labels that a later cell's loss would take from the CPU": """
        BUILD
        LOOP
        ---
        for x, y in batches:
            loss = F.binary_cross_entropy_with_logits(model(x), (y > 0).float())
            loss.backward()
            opt.step()
    """,
    "a copy of the weights above a helper": "FIT\nstart = copy.deepcopy(model.state_dict())\nfit(model)",
    "frozen weights that were made from a table": """
        table = torch.randn(5, 3)
        model = nn.Sequential(nn.Embedding.from_pretrained(table), model)
        batches = [(x.argmax(1), y) for x, y in batches]
        BUILD
        LOOP
    """,
    "lazy layers": LAZY,
    "lazy layers in a cell that runs twice": f"{LAZY}---{LAZY}",
    "a lambda in a function that has the device": """
        def main():
            CHOOSE
            BUILD
            predict = lambda values: model(values)
            for x, y in batches:
                opt.zero_grad(); F.mse_loss(predict(x), y.to(device)).backward(); opt.step()
        main()
    """,
    "models that a plain cell's helper would have placed": """
        # plain
        on_gpu = torch.cuda.is_available()
        def place(value): return value.cuda() if on_gpu else value
        models = [place(layer) for layer in model]
        BUILD
        ---
        for x, y in batches:
            opt.zero_grad(); F.mse_loss(models[2](models[0](place(x))), place(y)).backward(); opt.step()
    """,
    "a parameter's own class": """
        class Bounded(nn.Parameter):
            def project(self): self.data.clamp_(-0.1, 0.1)
        model[0].weight = Bounded(model[0].weight.data.clone())
        CHOOSE
        BUILD
        for x, y in batches:
            MOVE; STEP
            for p in model.parameters():
                if isinstance(p, Bounded): p.project()
    """,
    "a plain cell's trip to the CPU": """
        CHOOSE
        BUILD
        for x, y in batches: MOVE; STEP
        ---
        # plain
        model.cpu(); seen = model(batches[0][0]).detach(); model.to(device)
        ---
        for x, y in batches: MOVE; STEP
    """,
    "such a trip after a move in place": """
        BUILD
        before = model(batches[0][0])
        CHOOSE
        for x, y in batches: MOVE; STEP
        ---
        # plain
        model.cpu(); seen = model(batches[0][0]).detach(); model.to(device)
        ---
        for x, y in batches: MOVE; STEP
    """,
    "a penalty above the forward pass": """
        opt = getattr(torch.optim, "SGD")(model.parameters(), 0.1)
        for x, y in batches:
            penalty = sum(p.pow(2).sum() for p in model.parameters())
            loss = F.mse_loss(model(x), y) + penalty
            for p, grad in zip(model.parameters(), torch.autograd.grad(loss, list(model.parameters()))):
                p.grad = grad
            opt.step()
    """,
    "a penalty before the helper that calls the model": """
        opt = getattr(torch.optim, "SGD")(model.parameters(), 0.1)
        model[0].weight.register_hook(lambda grad: 2 * grad)
        def error(x, y):
            return F.mse_loss(model(x), y)
        for x, y in batches:
            opt.zero_grad(); (model[0].weight.pow(2).sum() + error(x, y)).backward(); opt.step()
    """,
    "a penalty above the user's move": """
        penalty = model[0].weight.pow(2).sum()
        CHOOSE
        BUILD
        x, y = batches[0]
        MOVE
        (F.mse_loss(model(x), y) + penalty).backward(); opt.step()
        for x, y in batches: MOVE; STEP
    """,
    "two models with one trunk": """
        other = nn.Sequential(model[0], nn.Linear(5, 2))
        opts = [torch.optim.SGD(m.parameters(), 0.1) for m in (other, model)]
        for x, y in batches:
            loss = F.mse_loss(other(x), y)
            loss = loss + F.mse_loss(model(x), y)
            loss.backward()
            for opt in opts: opt.step()
    """,
    "a plain cell that ties and moves": """
        CHOOSE
        ---
        # plain
        model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2), nn.Linear(2, 2))
        model[2].weight = model[1].weight
        model.to(device)
        BUILD
        ---
        for x, y in batches: MOVE; STEP
    """,
}
WITH_A_VIEW = {
    "of a model that a function built": """
        # plain
        def build():
            net = nn.Linear(3, 2)
            return net, torch.optim.SGD(net.parameters(), 0.1)
        model, opt = build()
        view = model.weight.detach()[0]
        ---
        LOOP
    """,
    "of a helper's argument": "FIT\nview = model.state_dict()['0.weight']\nfit(model)",
    "in an earlier cell's array": "# plain\nFIT\nview = model[0].weight.detach().numpy()\n---\nfit(model)",
    "of one of several models": """
        models = [model, copy.deepcopy(model)]
        view = models[1][0].weight.data[0]
        for model in models:
            BUILD
            LOOP
    """,
    "that only the run shows to be trained": """
        view = model[0].weight.data[0]
        opt = getattr(torch.optim, "SGD")(model.parameters(), 0.1)
        LOOP
    """,
}


@pytest.mark.parametrize("name", REPAIRED)
def test_it_trains_on_xla_as_on_the_cpu(name):
    verdict = judge(cells(REPAIRED[name]))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail
    assert "torch_xla.sync()" in "".join(verdict.runs["ported"].sources)


@pytest.mark.parametrize("name", WITH_A_VIEW)
def test_a_move_that_would_leave_a_view_behind_is_only_offered(name):
    verdict = judge(cells(WITH_A_VIEW[name]))
    assert verdict.outcome == "unchanged", verdict.detail
    assert "`view" in verdict.runs["ported"].output


def test_a_helper_that_has_been_ported_stops_before_a_later_view_goes_stale():
    later = "other = nn.Linear(3, 2)\nview = other.weight.data[0]\nfit(other)\ntotal = view.sum().item()"
    verdict = judge(cells(f"FIT\nfit(model)\n---\n{later}"))
    assert verdict.outcome == "stopped" and "and `view` were in one memory" in verdict.detail


def test_a_trial_that_is_not_read_again_leaves_a_plain_move():
    verdict = judge(
        cells("loss = model(batches[0][0]).sum()\nCHOOSE\nBUILD\nfor x, y in batches: MOVE; STEP")
    )
    assert verdict.outcome == "repaired" and "move_in_place" not in verdict.runs["ported"].sources[1]


def test_a_gradient_that_a_move_in_the_step_would_split_is_only_offered():
    verdict = judge(
        cells("""
        opt = getattr(torch.optim, "SGD")(model.parameters(), 0.1)
        def error(x, y):
            return F.mse_loss(model(x), y)
        for x, y in batches:
            penalty = model[2].bias.pow(2).sum()
            model[2].bias.grad, = torch.autograd.grad(error(x, y) + penalty, model[2].bias)
            opt.step()
        """)
    )
    assert verdict.outcome == "unchanged" and "`penalty`" in verdict.runs["ported"].output


def test_a_scanned_layer_leaves_the_stream_of_numpy_alone():
    """torch-xla's `scan` imports JAX where that is installed, and the import draws from the stream."""
    verdict = judge(
        cells("""
            np.random.seed(0)
            model = nn.RNN(3, 2)
            BUILD
            for _ in range(4):
                rows = torch.from_numpy(np.random.rand(40, 1, 3)).float()
                opt.zero_grad(); model(rows)[0].pow(2).mean().backward(); opt.step()
        """)
    )
    assert verdict.outcome == "repaired", verdict.detail
    assert "scanned(" in "".join(verdict.runs["ported"].sources)


def test_a_model_that_no_optimizer_holds_stays_on_the_cpu():
    start = "x = batches[0][0].requires_grad_()\nopt = torch.optim.SGD([x], 0.1)\n"
    assert judge(cells(start + "model(x).sum().backward()\nopt.step()")).outcome == "unchanged"


@pytest.mark.parametrize("layer", ["nn.LazyLinear(2)", "nn.LazyConv1d(2, 2)"])
def test_a_lazy_layer_learns_and_one_that_a_plain_cell_has_emptied_is_named(nb, layer):
    nb.run("import torch, torch_xla\nfrom torch import nn\ndevice = torch_xla.device()")
    make = f"model = {layer}.to(device)\nopt = torch.optim.SGD(model.parameters(), 0.1)\n"
    step = "out = model(torch.ones(1, 2, 3, device=device))\nout.sum().backward()\nopt.step()"
    nb.run(make)
    assert "A lazy layer has no weights" in nb.port(step, fails=True).output
    nb.port(make + step)
    nb.run("assert model.weight.is_xla and model(torch.ones(1, 2, 3, device=device)).sum() < out.sum()")


HOLD = "held = list(model[2].parameters())"
HELD_BEFORE_A_PLAIN_MOVE = {
    "in the same block": f"with torch.no_grad():\n    {HOLD}\n    model.to(device)",
    "by a function": f"{HOLD}\ndef prepare(net): net.to(device)\nprepare(model)",
    "by a trainer": f"{HOLD}\nclass T:\n    def __init__(self, net): self.net = net.to(device)\n_t = T(model)",
    "in a comprehension": f"{HOLD}\n[net.to(device) for net in [model]]",
    "as an item": f"{HOLD}\n_nets = dict(a=model)\n_nets['a'].to(device)",
    "both made by one function": f"def build(model):\n    {HOLD}\n    return model.to(device), held\n"
    "model, held = build(model)",
    "appended": "held = []\nheld.append(next(model.parameters()))\nmodel.to(device)",
    "extended": "held = []\nheld.extend(model.parameters())\nmodel.to(device)",
    "filtered afterwards": f"{HOLD}\nmodel.to(device)\nheld = [p for p in held if p.dim() > 1]",
}


def after_a_plain_move(text):
    choose = 'device = torch.device("cuda" if torch.cuda.is_available() else "cpu")'
    train = "for x, y in batches:\n    MOVE\n    STEP\n    for p in held: p.data -= 0.1 * p.data.pow(3)"
    return judge(cells(f"# plain\n{choose}\n{text}\nBUILD\n---\n{train}"))


@pytest.mark.parametrize("name", HELD_BEFORE_A_PLAIN_MOVE)
def test_parameters_that_were_taken_before_a_plain_cells_move_stay_the_models(name):
    verdict = after_a_plain_move(HELD_BEFORE_A_PLAIN_MOVE[name])
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail


@pytest.mark.parametrize(
    "build",
    [
        "_all = []\n_all.append(torch.optim.SGD(model.parameters(), 0.1))\n_get = lambda: _all[0]",
        "_one = torch.optim.SGD([torch.ones(1)], 0.1)\n_one.add_param_group({'params': model.parameters()})\n"
        "_get = lambda: _one",
        "_get = lambda: _get.opt\nsetattr(_get, 'opt', torch.optim.SGD(model.parameters(), 0.1))",
    ],
)
def test_an_optimizer_that_got_the_parameters_without_an_assignment_trains(build):
    step = "_get().zero_grad(); F.mse_loss(model(x), y).backward(); _get().step()"
    verdict = judge(cells(f"# plain\n{build}\nCHOOSE\n---\nfor x, y in batches:\n    MOVE\n    {step}"))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail


def test_a_plain_cells_move_stays_where_the_parameters_are_taken_after_it():
    verdict = after_a_plain_move(f"model.to(device)\n{HOLD}")
    assert verdict.outcome == "repaired" and "move_in_place" not in "".join(verdict.runs["ported"].sources)


@pytest.mark.parametrize("call", ["checkpoint(model, x", "checkpoint_sequential(model, 2, x"])
def test_a_batch_follows_a_model_that_a_checkpoint_calls(call):
    step = f"opt.zero_grad(); {call}, use_reentrant=False).pow(2).mean().backward(); opt.step()"
    imports = "from torch.utils.checkpoint import checkpoint, checkpoint_sequential"
    verdict = judge(cells(f"{imports}\nBUILD\nfor x, y in batches: {step}"))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail
