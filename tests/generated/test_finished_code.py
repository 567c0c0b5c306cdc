"""Code that has run on the CPU before a fix still runs, and gives the same, from the top of the ported notebook."""

from pathlib import Path

import pytest
from shells import HAS_XLA

from generated.runner import judge
from generated.test_moves_of_models import cells
from portnb.engine import static
from portnb.model import Options
from portnb.source.cell import Cell

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
REPAIRED = {
    "labels that NumPy has read": """
        data = torch.randn(8, 3)
        labels = torch.tensor([0, 1] * 4)
        print(np.where(labels == 0)[0])
        ---
        BUILD
        for epoch in range(3):
            out = model(data)
            opt.zero_grad(); F.cross_entropy(out, labels).backward(); opt.step()
            hits = out.argmax(1) == labels
    """,
    "labels that were a mask above the loop": """
        data = torch.randn(8, 3)
        labels = torch.tensor([0, 1] * 4)
        first = data[labels == 0]
        BUILD
        for epoch in range(3):
            out = model(data)
            opt.zero_grad(); F.cross_entropy(out, labels).backward(); opt.step()
            hits = out.argmax(1) == labels
    """,
    "a table that was joined to a CPU tensor": """
        CHOOSE
        table = torch.linspace(0.1, 0.9, 4)
        ---
        rest = torch.cat([torch.ones(1), table[:-1]])
        print(rest.numpy().round(2))
        ---
        BUILD
        for x, y in batches:
            MOVE
            x = x * table.gather(0, x.argmax(1))[:, None]
            STEP
    """,
    "a table that a function has read": """
        CHOOSE
        table = torch.linspace(0.1, 0.9, 4)
        def noisy(x):
            return x * table.gather(0, x.argmax(1))[:, None]
        ---
        print(noisy(batches[0][0]).numpy().round(2))
        ---
        BUILD
        for x, y in batches:
            MOVE
            x = noisy(x)
            STEP
    """,
    "a table that a method has read": """
        CHOOSE
        class Noise:
            def __init__(self):
                self.table = torch.linspace(0.1, 0.9, 4)
            def add(self, x):
                return x * self.table.gather(0, x.argmax(1))[:, None]
        noise = Noise()
        ---
        print(noise.add(batches[0][0]).numpy().round(2))
        ---
        BUILD
        for x, y in batches:
            MOVE
            x = noise.add(x)
            STEP
    """,
    "counts that the loop writes to": """
        counts = torch.zeros(2)
        ---
        print(counts.numpy().sum(), counts @ torch.ones(2))
        ---
        CHOOSE
        BUILD
        for x, y in batches:
            MOVE
            STEP
            counts.index_add_(0, model(x).argmax(1), torch.ones(4, device=device))
        print(counts.tolist())
    """,
    "a factory whose model was tried": """
        def make():
            net = nn.Sequential(nn.Linear(3, 2))
            return net, nn.MSELoss(), torch.optim.SGD(net.parameters(), 0.1)
        ---
        model, crit, opt = make()
        print(model(batches[0][0]).shape, crit(model(batches[0][0]), batches[0][1]).detach().numpy().round(2))
        ---
        def train():
            model, crit, opt = make()
            for x, y in batches:
                STEP
            return model
        ---
        model = train()
    """,
    "a factory's model that was tried, and is then trained": """
        def make():
            net = nn.Sequential(nn.Linear(3, 2))
            return net, torch.optim.SGD(net.parameters(), 0.1)
        ---
        model, opt = make()
        print(model(batches[0][0]).detach().numpy().round(2))
        ---
        LOOP
    """,
    "a factory of two models that were tried": """
        def make():
            g, d = nn.Linear(3, 2), nn.Linear(2, 1)
            return g, d, torch.optim.SGD(g.parameters(), 0.1), torch.optim.SGD(d.parameters(), 0.1)
        ---
        g, d, og, od = make()
        print(d(g(batches[0][0])).detach().numpy().round(2))
        ---
        g, d, og, od = make()
        for x, y in batches:
            od.zero_grad(); (d(g(x).detach()).mean() - d(y).mean()).backward(); od.step()
            og.zero_grad(); (-d(g(x)).mean()).backward(); og.step()
        model = g
    """,
    "an agent that has acted": """
        class Agent:
            def __init__(self):
                self.net = nn.Linear(3, 2); self.target = nn.Linear(3, 2)
                self.target.load_state_dict(self.net.state_dict())
                self.opt = torch.optim.SGD(self.net.parameters(), 0.1)
            def act(self, x):
                return self.net(x).argmax().item()
            def learn(self, x, y):
                q = self.net(x)
                goal = y + self.target(x).detach()
                self.opt.zero_grad(); F.mse_loss(q, goal).backward(); self.opt.step()
        ---
        agent = Agent()
        print(agent.act(batches[0][0]))
        ---
        for x, y in batches:
            print(agent.act(x))
            agent.learn(x, y)
            agent.target.load_state_dict(agent.net.state_dict())
        model = agent.net
    """,
    "an optimizer's helper that was tried": """
        def make(): return nn.Linear(3, 2)
        def setup(net): return torch.optim.SGD(net.parameters(), 0.1)
        ---
        trial = make(); o = setup(trial)
        print(trial(batches[0][0]).detach().numpy().round(2))
        ---
        model = make(); opt = setup(model)
        LOOP
    """,
    "a teacher that a function has run": """
        teacher = nn.Linear(3, 2)
        def soft(x): return teacher(x).detach()
        ---
        print(soft(batches[0][0]).numpy().round(2))
        ---
        CHOOSE
        BUILD
        for x, y in batches:
            MOVE
            y = soft(x)
            STEP
    """,
    "a leaf that was multiplied": """
        scale = torch.ones(2, requires_grad=True)
        ---
        print((batches[0][1] @ scale).detach().numpy().round(2))
        ---
        CHOOSE
        opt = torch.optim.SGD([*model.parameters(), scale], 0.1)
        for x, y in batches:
            MOVE
            opt.zero_grad(); (model(x) @ scale).sum().backward(); opt.step()
    """,
    "a leaf that was multiplied, with a view": """
        scale = torch.ones(2, requires_grad=True)
        seen = scale.detach().numpy()
        ---
        print((batches[0][1] @ scale).detach().numpy().round(2))
        ---
        CHOOSE
        opt = torch.optim.SGD([*model.parameters(), scale], 0.1)
        for x, y in batches:
            MOVE
            opt.zero_grad(); (model(x) @ scale).sum().backward(); opt.step()
        print(seen.round(2))
    """,
    "a helper that was given an array": """
        def show(scores):
            high = scores > 0.5
            print(np.asarray(high).sum(), np.asarray(scores * 2).round(1).shape)
        ---
        show(np.ones(3))
        ---
        BUILD
        LOOP
        show(model(x).detach())
    """,
    "a teacher that is passed to a running loop": """
        teacher = nn.Linear(3, 2)
        ---
        CHOOSE
        def fit(model, other):
            BUILD
            for x, y in batches:
                MOVE
                y = other(x).detach()
                STEP
        fit(model, teacher)
    """,
    "tensors that come from a tuple, swapped": """
        a, b = torch.zeros(4, 2), torch.ones(4, 2)
        def pair(): return a, b
        CHOOSE
        BUILD
        for x, y in batches:
            MOVE
            p, q = pair()
            p, q = q, p
            y = torch.cat([y, a])[2:6]
            q.add_(1)
            STEP
        print(a.sum().item(), b.sum().item())
    """,
    "weights that NumPy has read": """
        print(np.histogram(model[0].weight.detach())[0])
        ---
        BUILD
        LOOP
    """,
    "a factory's weights that NumPy has read": """
        def make():
            net = nn.Sequential(nn.Linear(3, 2))
            return net, torch.optim.SGD(net.parameters(), 0.1)
        ---
        model, opt = make()
        print(np.histogram(model[0].weight.detach())[0], model[0].weight.detach().numpy().shape)
        ---
        model, opt = make()
        LOOP
    """,
    "a factory's model that its caller initialises": """
        def make():
            net = nn.Sequential(nn.Linear(3, 2))
            return net, torch.optim.SGD(net.parameters(), 0.1)
        ---
        model, opt = make()
        nn.init.xavier_normal_(model[0].weight)
        ---
        LOOP
    """,
    "a factory's model that a function initialises": """
        def make():
            net = nn.Sequential(nn.Linear(3, 2))
            return net, torch.optim.SGD(net.parameters(), 0.1)
        def run():
            model, opt = make()
            for p in model.parameters(): nn.init.normal_(p)
            LOOP
            return model
        model = run()
    """,
    "an agent's model that is initialised from outside": """
        class Agent:
            def __init__(self):
                self.net = nn.Linear(3, 2)
                self.opt = torch.optim.SGD(self.net.parameters(), 0.1)
        agent = Agent()
        nn.init.normal_(agent.net.weight)
        model, opt = agent.net, agent.opt
        LOOP
    """,
    "a state's maker that NumPy has read": """
        CHOOSE
        def start(): return torch.zeros(4, 2)
        print(np.asarray(start()).shape)
        BUILD
        for x, y in batches:
            MOVE
            opt.zero_grad(); torch.cat([model(x), start()]).pow(2).sum().backward(); opt.step()
    """,
    "a method that has made a tensor for NumPy": """
        CHOOSE
        class Noise:
            def __init__(self): self.n = 4
            def draw(self): return torch.ones(self.n, 2)
        noise = Noise()
        ---
        print(np.asarray(noise.draw()).shape)
        ---
        BUILD
        for x, y in batches:
            MOVE
            opt.zero_grad(); torch.cat([model(x), noise.draw()]).pow(2).sum().backward(); opt.step()
    """,
    "a score whose comprehension has the loop's names": """
        def accuracy():
            with torch.no_grad():
                return round(float(np.mean([(model(x) - y).abs().mean() for x, y in batches])), 2)
        print(accuracy())
        ---
        BUILD
        LOOP
        print(accuracy())
    """,
    "a teacher in an attribute that has worked on the CPU": """
        # plain
        class Kit:
            def __init__(self): self.teacher = nn.Linear(3, 2)
        kit = Kit()
        ---
        # plain
        print("log:", kit.teacher(batches[0][0]).sum().item())
        ---
        CHOOSE
        BUILD
        for x, y in batches:
            MOVE
            y = kit.teacher(x).detach()
            STEP
    """,
    "a teacher that has worked on the CPU, given to a running function": """
        # plain
        teacher = nn.Linear(3, 2)
        print("log:", teacher(batches[0][0]).sum().item())
        def distil(model, teacher):
            model.to(device)
            BUILD
            for x, y in batches:
                MOVE
                y = teacher(x).detach()
                STEP
        ---
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        distil(model, teacher)
    """,
    "a teacher that is made in the call of a running function": """
        # plain
        def distil(model, teacher):
            model.to(device)
            BUILD
            for x, y in batches:
                MOVE
                y = teacher(x).detach()
                STEP
        ---
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        distil(model, nn.Linear(3, 2))
    """,
    "a prior that scores a layer's output inside a model": """
        # plain
        class Flow(nn.Module):
            def __init__(self, prior):
                super().__init__(); self.prior = prior; self.net = nn.Linear(3, 2)
            def forward(self, x):
                return self.prior.log_prob(self.net(x))
        model = Flow(torch.distributions.MultivariateNormal(torch.zeros(2), torch.eye(2)))
        ---
        BUILD
        for x, y in batches:
            opt.zero_grad(); loss = -model(x).mean(); loss.backward(); opt.step()
    """,
    "a tensor that a loss has used on the CPU": """
        # plain
        w = torch.tensor([1.0, 2.0])
        crit = nn.CrossEntropyLoss(weight=w)
        print("log:", crit(torch.ones(3, 2), torch.tensor([0, 1, 1])).item())
        ---
        CHOOSE
        BUILD
        for x, y in batches:
            MOVE
            y = y + (y @ w)[:, None]
            STEP
    """,
    "a loss that is begun before the move and finished in a later cell": """
        # plain
        x0, y0 = batches[0]
        early = F.mse_loss(model(x0), y0)
        ---
        CHOOSE
        BUILD
        ---
        early.backward(); opt.step()
    """,
    "tied weights that a plain cell takes to the CPU and back": """
        model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2), nn.Linear(2, 2))
        model[2].weight = model[1].weight
        CHOOSE
        ---
        # plain
        model.cpu(); model.to(device)
        ---
        BUILD
        for x, y in batches:
            MOVE
            STEP
    """,
    "hooks that a plain cell's move does not lose": """
        # plain
        h = model[0].weight.register_hook(lambda g: g * 0)
        h.remove()
        out = model(batches[0][0]); out.register_hook(print)
        ---
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        ---
        # plain
        model = model.to(device)
        ---
        BUILD
        for x, y in batches:
            MOVE
            STEP
    """,
    "a prior that is a mixture": """
        D = torch.distributions
        normals = D.Normal(torch.randn(3, 2), torch.ones(3, 2))
        prior = D.MixtureSameFamily(D.Categorical(torch.ones(3)), D.Independent(normals, 1))
        CHOOSE
        BUILD
        for x, y in batches:
            MOVE
            z = model(x)
            opt.zero_grad(); loss = -prior.log_prob(z).mean(); loss.backward(); opt.step()
    """,
    "a long LSTM that is evaluated before it trains": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.rnn = nn.Linear(1, 4), nn.LSTM(4, 2, batch_first=True)
            def forward(self, x):
                h = self.first(x.repeat(1, 8)[..., None])
                return self.rnn(h)[0][:, -1]
        model = Net()
        CHOOSE
        with torch.no_grad():
            print("log:", model(batches[0][0].to(device)).sum().item())
        BUILD
        for x, y in batches:
            MOVE
            STEP
    """,
    "a prior with a list of transforms": """
        D = torch.distributions
        prior = D.TransformedDistribution(D.Normal(torch.zeros(2), torch.ones(2)), [D.AffineTransform(0.0, 2.0)])
        CHOOSE
        BUILD
        for x, y in batches:
            MOVE
            opt.zero_grad(); loss = -prior.log_prob(model(x)).mean(); loss.backward(); opt.step()
    """,
    "a view that is taken below a move under an optimizer": """
        # plain
        device = "cuda" if torch.cuda.is_available() else "cpu"
        BUILD
        ---
        # plain
        model = model.to(device)
        watched = model[2].weight.detach()[0]
        ---
        for x, y in batches:
            MOVE
            STEP
            print("log:", watched.sum().item())
    """,
    "a snapshot that a plain cell took before its model moved": """
        # plain
        on_gpu = torch.cuda.is_available()
        if on_gpu:
            model.cuda()
        BUILD
        initial = copy.deepcopy(model.state_dict())
        ---
        for i, (x, y) in enumerate(batches):
            if on_gpu:
                x, y = x.cuda(), y.cuda()
            STEP
            if i == 1:
                model.load_state_dict(initial)
            model[2].weight.data.clamp_(-0.2, 0.2)
    """,
}
FACTORY = """
    def make():
        net = nn.Linear(3, 2)
        return net, torch.optim.SGD(net.parameters(), 0.1)
    ---
    def train():
        model, opt = make()
        LOOP
        return model
    model = train()
"""


@pytest.mark.parametrize("name", REPAIRED)
def test_a_move_goes_below_the_code_that_has_used_the_value(name):
    verdict = judge(cells(REPAIRED[name]))
    assert (verdict.outcome, verdict.detail, verdict.stayed_on_cpu) == ("repaired", "", False)


def test_a_factory_that_nothing_has_tried_makes_its_model_on_the_device():
    verdict = judge(cells(FACTORY))
    assert verdict.outcome == "repaired"
    assert "net = nn.Linear(3, 2).to(device)" in verdict.runs["ported"].sources[1]


def test_a_table_that_was_only_measured_is_made_on_the_device():
    verdict = judge(
        cells(
            REPAIRED["a table that a function has read"].replace(
                "noisy(batches[0][0]).numpy().round(2)", "len(table)"
            )
        )
    )
    assert verdict.outcome == "repaired"
    assert "torch.linspace(0.1, 0.9, 4).to(device)" in verdict.runs["ported"].sources[1]


@pytest.mark.parametrize(("use", "moved"), [("print(model)", True), ("nn.init.normal_(model.weight)", False)])
def test_by_the_source_alone_a_move_in_a_factory_waits_if_a_caller_needs_the_cpu(use, moved):
    notebook = cells(FACTORY.replace("LOOP", f"{use}\n        LOOP"))
    result = static.check([Cell(cell.oracle, count=1) for cell in notebook.cells], Options(), Path())
    assert "no-device" in [finding.rule for finding in result.findings]
    assert ("nn.Linear(3, 2).to(device)" in result.cells[1].text) == moved


def test_a_hook_that_a_plain_cells_move_has_lost_stops_the_training():
    verdict = judge(
        cells("""
        # plain
        for p in model.parameters():
            p.register_hook(lambda g: g.clamp(-0.01, 0.01))
        ---
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        ---
        # plain
        model = model.to(device)
        ---
        BUILD
        for x, y in batches:
            MOVE
            STEP
        """)
    )
    assert verdict.outcome == "stopped" and "they lack the hook" in verdict.detail
