import textwrap

import pytest

MODEL = """
model = new().to(device)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
"""
WEIGHT = "\nprint(model.weight.cpu().sum().item())"
ONE_SYNC_AN_ITERATION = {
    "top level, with accuracy": """
        total = correct = seen = 0
        for i, (x, y) in enumerate(batches):
            x, y = x.to(device), y.to(device)
            opt.zero_grad()
            out = model(x)
            loss = F.cross_entropy(out, y)
            loss.backward()
            opt.step()

            total += loss.item() * x.size(0)  # weighted
            _, guess = out.max(1)
            seen += y.size(0)
            correct += (guess == y).sum().item()
            if i % 4 == 0:
                print(f"{i}: {total / seen:.4f} {correct}")
        """,
    "method": """
        class Trainer:
            def __init__(self, net, optimizer):
                self.net, self.optimizer, self.losses = net, optimizer, []
            def step(self, x, y):
                loss = F.cross_entropy(self.net(x.to(device)), y.to(device))
                self.losses.append(loss.item())
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
            def fit(self):
                for x, y in batches:
                    self.step(x, y)
        trainer = Trainer(model, opt)
        trainer.fit()
        print(trainer.losses)
        """,
    "two optimizers": """
        critic = new(3, 1).to(device)
        opt_c = torch.optim.SGD(critic.parameters(), lr=0.1)
        for x, _ in batches:
            fake = model(x.to(device))
            opt_c.zero_grad()
            output = critic(fake.detach())
            loss_c = output.square().mean()
            loss_c.backward()
            before = output.mean().item()
            opt_c.step()
            opt.zero_grad()
            output = critic(fake)
            loss_g = (output - 1).square().mean()
            loss_g.backward()
            after = output.mean().item()
            opt.step()
            print("%.4f %.4f" % (loss_c.item(), loss_g.item()), before, after)
        """,
    "two step functions": """
        def first(x):
            opt.zero_grad(); model(x).square().mean().backward(); opt.step()
        def second(x):
            opt.zero_grad(); model(x).abs().mean().backward(); opt.step()
        for x, _ in batches:
            first(x.to(device))
            second(x.to(device))
        """,
    "accumulation": """
        for i, (x, y) in enumerate(batches):
            loss = F.cross_entropy(model(x.to(device)), y.to(device)) / 2
            loss.backward()
            if i % 2:
                opt.step()
                opt.zero_grad()
                print(loss.item())
        """,
    "continue": """
        for i, (x, y) in enumerate(batches):
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()
            if i % 2 == 0: continue
            opt.step()
            opt.zero_grad()
        """,
    "continue inside a with": """
        for i, (x, y) in enumerate(batches):
            with torch.enable_grad():
                F.cross_entropy(model(x.to(device)), y.to(device)).backward()
                if i % 2 == 0:
                    continue
                opt.step()
        """,
    "break": """
        for epoch in range(4):
            for i, (x, y) in enumerate(batches):
                F.cross_entropy(model(x.to(device)), y.to(device)).backward()
                if i == 1:
                    break
                opt.step()
        """,
    "return": """
        def step(i, x, y):
            loss = F.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
            if i % 2 == 0:
                return loss.item()
            opt.step()
            opt.zero_grad()
            return loss.item()
        for i, (x, y) in enumerate(batches):
            print(step(i, x, y))
        """,
    "closure": """
        for x, y in batches:
            def closure():
                opt.zero_grad()
                loss = F.cross_entropy(model(x.to(device)), y.to(device))
                loss.backward()
                return loss
            print(opt.step(closure).item())
        """,
    "manual update": """
        x, y = (part.to(device) for part in batches[0])
        for step in range(8):
            loss = F.cross_entropy(model(x), y)
            print(step, loss.item())
            loss.backward()
            with torch.no_grad():
                for p in model.parameters():
                    p -= 0.1 * p.grad
                    p.grad = None
        """,
    "evaluation": """
        guesses = []
        with torch.no_grad():
            for x, y in batches:
                guesses.append(model(x.to(device)).argmax(1))
        print(torch.cat(guesses).tolist())
        """,
    "generation": """
        cell = new(4, 4).to(device)
        @torch.no_grad()
        def sample(state):
            for _ in range(8):
                state = cell(state).tanh()
                print(state.sum().item())
        sample(batches[0][0].to(device))
        """,
}


@pytest.mark.parametrize("cell", ONE_SYNC_AN_ITERATION.values(), ids=ONE_SYNC_AN_ITERATION)
def test_each_iteration_is_one_graph(port, cell):
    ported = port(MODEL + textwrap.dedent(cell) + WEIGHT)
    assert ported.result.rules.count("missing-sync") == 1
    assert ported.syncs == 8
    assert ported.executions <= 10
    assert ported.compiles <= 4


LEFT_ALONE = {
    "device loader": """
        from torch_xla.distributed.parallel_loader import MpDeviceLoader
        def train(loader):
            for i, (x, y) in enumerate(loader):
                opt.zero_grad()
                F.cross_entropy(model(x), y).backward()
                opt.step()
        train(MpDeviceLoader(batches, device))
        """,
    "work on the CPU": """
        probe = new()
        probe_opt = torch.optim.SGD(probe.parameters(), lr=0.1)
        for x, y in batches:
            probe_opt.zero_grad()
            F.cross_entropy(probe(x), y).backward()
            probe_opt.step()
        """,
    "evaluation that reads each batch": """
        total = 0
        with torch.no_grad():
            for x, y in batches:
                out = model(x.to(device))
                total += F.cross_entropy(out, y.to(device)).item() + (out.argmax(1) == 0).sum().item()
        """,
    "times and layers inside a step": """
        cell = new(3, 3).to(device)
        for x, y in batches[:3]:
            state = model(x.to(device))
            for t in range(40):
                state = state + 0.01 * cell(state)
            opt.zero_grad()
            state.sum().backward()
            opt.step()
            torch_xla.sync()
        """,
    "moving data and weights": """
        kept, total = [], 0
        for i in range(40):
            x = batches[i % 8][0].to(device)
            kept.append(x * 2)
            total += len(x)
        """,
    "a different graph on purpose": """
        x = batches[0][0].to(device)
        for function in (F.relu, F.gelu, F.silu):
            print(function(x).sum().item())
        """,
    "torch_xla.step": """
        for x, y in batches:
            with torch_xla.step():
                opt.zero_grad()
                F.cross_entropy(model(x.to(device)), y.to(device)).backward()
                opt.step()
        """,
}


@pytest.mark.parametrize("cell", LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_loops_that_need_no_sync(xla, cell):
    assert xla.port(MODEL + textwrap.dedent(cell)).findings == []


def test_without_the_fix_every_step_compiles(xla):
    result = xla.port(MODEL + textwrap.dedent(ONE_SYNC_AN_ITERATION["closure"]), "--fix none")
    assert result.status == "offered"
    xla.run("assert torch_xla._XLAC._xla_counter_value('UncachedCompile') >= 8")


def test_accelerate_makes_its_own(xla):
    if xla.attempt("import accelerate").error:
        pytest.skip("needs accelerate")
    cell = """
        accelerator = accelerate.Accelerator()
        model = new()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        loader = torch.utils.data.DataLoader(batches, batch_size=1)
        model, opt, loader = accelerator.prepare(model, opt, loader)
        for x, y in loader:
            opt.zero_grad()
            accelerator.backward(F.cross_entropy(model(x[0]), y[0]))
            opt.step()
        assert torch_xla._XLAC._xla_counter_value("MarkStep") >= 8
        """
    assert "missing-sync" not in xla.port(cell).rules


def test_a_loop_without_a_model_is_found_by_measuring(port):
    ported = port("""
        heat = batches[0][0].to(device)
        for _ in range(40):
            heat = heat + 0.1 * (heat.roll(1, 0) - heat)
        print(heat.max().item())
        """)
    assert ported.result.rules == ["missing-sync"]
    assert ported.syncs == 40


def test_a_growing_graph_that_is_read_is_found_by_measuring(port):
    ported = port("""
        heat = batches[0][0].to(device)
        for _ in range(8):
            heat = heat + 0.1 * (heat.roll(1, 0) - heat)
            print(heat.max().item())
        """)
    assert ported.result.rules == ["missing-sync"]
    assert ported.compiles <= 3


def test_a_step_function_from_an_earlier_cell_gets_its_sync(xla):
    step = "def step(x, y):\n    loss = F.cross_entropy(model(x.to(device)), y.to(device))\n"
    xla.run(MODEL + step + "    loss.backward()\n    opt.step()\n    return loss.item()")
    assert xla.port("for x, y in batches[:2]:\n    step(x, y)").rules == ["missing-sync"]
    assert "opt.step()\n    torch_xla.sync()" in "".join(xla.cells())


def test_a_step_that_has_its_model_through_self_gets_its_sync(xla):
    xla.run(MODEL)
    result = xla.port("""
        class Trainer:
            def __init__(self, model, opt):
                self.opt = opt
                self.model = model
            def fit(self, stream):
                for x, y in stream:
                    F.cross_entropy(self.model(x), y).backward()
                    self.opt.step()
        Trainer(model, opt).fit(batches[:2])
    """)
    assert "self.opt.step()\n            torch_xla.sync()" in result.source


def test_acting_between_an_agents_updates_gets_its_own_sync(xla, plain):
    cell = """
def act(state):
    with torch.no_grad():
        return torch.distributions.Categorical(logits=model(state.to(device)), validate_args=False).sample().item()
def update():
    for x, y in batches[:1]:
        F.cross_entropy(model(x.to(device)), y.to(device)).backward()
        opt.step()
        torch_xla.sync()
actions = []
for episode in range(1):
    for turn in range(12):
        actions.append(act(batches[0][0][0]))
        if turn == 11:
            update()
"""
    result = xla.port(MODEL + cell)
    assert "missing-sync" in result.rules and "keeps-compiling" not in result.rules
    plain.run("\n".join(xla.cells()))
    plain.run("assert len(actions) == 12 and torch_xla._XLAC._xla_counter_value('UncachedCompile') <= 5")


@pytest.mark.parametrize(("imports", "call"), [("import kit", "kit.fit"), ("from kit import *", "fit")])
def test_a_loop_in_a_helper_that_a_package_passes_on(xla, imports, call):
    (xla.folder / "kit").mkdir()
    (xla.folder / "kit/__init__.py").write_text("from .loops import *\n")
    (xla.folder / "kit/loops.py").write_text(
        "def fit(net, optimizer, rows):\n    for _ in range(2):\n"
        "        net(rows).sum().backward()\n        optimizer.step()\n"
    )
    result = xla.port(f"{imports}{MODEL}{call}(model, opt, batches[0][0].to(device))")
    assert [(f["rule"], f["path"]) for f in result.findings] == [("missing-sync", "kit/loops.py")]
    xla.run("assert torch_xla._XLAC._xla_counter_value('MarkStep') == 2")
