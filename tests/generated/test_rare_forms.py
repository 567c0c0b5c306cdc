"""Rarer forms of the faults that rules repair. Each is compared with its CPU run, and must meet its rule."""

import textwrap

import pytest
from shells import HAS_XLA

from generated.runner import judge
from generated.test_written import TRAIN, after_a_plain_cell, notebook

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
# By rule and name. A line of `---` ends a plain cell.
FORMS = {
    ("wrong-device", "a leaf that a method takes"): """
        CHOOSE
        w = torch.ones(2, requires_grad=True)
        opt = torch.optim.SGD([w, *model.parameters()], lr=0.1)
        for x, y in batches:
            MOVE
            opt.zero_grad(); loss = F.mse_loss(model(x).mul(w), y); loss.backward(); opt.step()
    """,
    ("wrong-device", "a leaf in each of two layers"): """
        class M(nn.Module):
            def __init__(self):
                super().__init__(); self.net = nn.Linear(3, 3); self.w = torch.ones(3, requires_grad=True)
            def forward(self, x):
                return self.net(x) * self.w.exp()
        model = nn.Sequential(M(), M(), model)
        CHOOSE
        opt = torch.optim.SGD([model[0].w, model[1].w, *model.parameters()], lr=0.1)
        TRAIN
    """,
    ("wrong-device", "a leaf that asks for a gradient later"): """
        CHOOSE
        w = torch.randn(2) * 0.1
        w.requires_grad = True
        opt = torch.optim.Adam([w, *model.parameters()], lr=0.1)
        for x, y in batches:
            MOVE
            opt.zero_grad(); loss = F.mse_loss(model(x) * w.exp(), y); loss.backward(); opt.step()
    """,
    ("wrong-device", "a parameter whose gradients add up"): """
        CHOOSE
        w = nn.Parameter(torch.randn(2))
        opt = torch.optim.SGD([w, *model.parameters()], lr=0.1)
        for x, y in batches:
            MOVE
            loss = F.mse_loss(model(x) * w.exp(), y); loss.backward()
        opt.step()
    """,
    ("wrong-device", "leaves in a list"): """
        CHOOSE
        ws = [torch.ones(2, requires_grad=True), torch.zeros(2, requires_grad=True)]
        opt = torch.optim.SGD([*ws, *model.parameters()], lr=0.1)
        for x, y in batches:
            MOVE
            opt.zero_grad(); loss = F.mse_loss(model(x) * ws[0] + ws[1], y); loss.backward(); opt.step()
    """,
    ("wrong-device", "an earlier cell's leaf that the CPU uses too"): """
        w = torch.ones(2, requires_grad=True)
        ---
        CHOOSE
        opt = torch.optim.SGD([w, *model.parameters()], lr=0.1)
        for x, y in batches:
            MOVE
            opt.zero_grad(); loss = F.mse_loss(model(x) * w.exp(), y) + (w - torch.ones(2) * 3).pow(2).sum()
            loss.backward(); opt.step()
    """,
    ("wrong-device", "a state in a tuple"): """
        rnn = nn.LSTM(3, 2)
        CHOOSE
        rnn.to(device); opt = torch.optim.SGD(rnn.parameters(), lr=0.1)
        state = (torch.zeros(1, 2), torch.randn(1, 2))
        for x, y in batches:
            MOVE
            opt.zero_grad(); out, state = rnn(x, state); F.mse_loss(out, y).backward(); opt.step()
            state = tuple(s.detach() for s in state)
    """,
    ("wrong-device", "a failure in a finally"): """
        CHOOSE
        log = []
        def f(x):
            try:
                log.append(1)
            finally:
                return model(x)
        got = f(batches[0][0])
    """,
    ("wrong-device", "a failure in a handler's loop"): """
        CHOOSE
        log = []
        def f(x):
            try:
                log.append(1); raise KeyError
            except KeyError:
                for i in range(2):
                    log.append(i)
                else:
                    return model(x)
        got = f(batches[0][0])
    """,
    ("wrong-device", "an operand that a later one changes"): """
        CHOOSE
        q = [batches[0][0], batches[1][0], batches[2][0]]
        got = len(q) * model(q.pop())
    """,
    ("lost-in-move", "a tie in an earlier cell's class"): """
        class T(nn.Module):
            def __init__(self):
                super().__init__()
                self.a = nn.Linear(3, 2); self.b = nn.Linear(2, 2); self.c = nn.Linear(2, 2)
                self.c.weight = self.b.weight
            def forward(self, x):
                return self.c(self.b(self.a(x)))
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        model = T().to(device)
        opt = torch.optim.Adam(model.parameters(), lr=0.1)
        ---
        TRAIN
    """,
    ("complex-gradient", "the abs of a helper's spectrum"): """
        CHOOSE
        def spec(x): return torch.fft.rfft(x) * 2
        x = batches[0][0].to(device)
        got = spec(x).abs()
    """,
    ("complex-gradient", "an einsum of a helper's spectrum"): """
        CHOOSE
        w = torch.randn(2, 2, 2).to(device).requires_grad_()
        def spec(x): return torch.fft.rfft(x) * 2
        for x, y in batches:
            out = torch.einsum("bi,io->bo", spec(x.to(device)), torch.view_as_complex(w * 1))
            torch.view_as_real(out).pow(2).sum().backward()
        del out
    """,
    ("cuda-guard", "moves in conditional expressions"): """
        model = model.cuda() if torch.cuda.is_available() else model
        BUILD
        for x, y in batches:
            x, y = (x.cuda(), y.cuda()) if torch.cuda.is_available() else (x, y)
            STEP
    """,
    ("cuda-guard", "a guard in an elif"): """
        mode = "train"
        if mode == "eval":
            model.eval()
        elif torch.cuda.is_available():
            model.cuda(); lr = 0.5
        else:
            lr = 0.1
        opt = torch.optim.SGD(model.parameters(), lr=lr)
        for x, y in batches:
            if mode == "eval": break
            elif torch.cuda.is_available(): x, y = x.cuda(), y.cuda()
            STEP
    """,
    ("cuda-guard", "a guard beside another flag"): """
        force = False
        if force or not torch.cuda.is_available():
            scale = 1
        else:
            scale = 1; model.cuda()
        BUILD
        for x, y in batches:
            if not (force or not torch.cuda.is_available()):
                x, y = x.cuda(), y.cuda()
            STEP
    """,
    ("cuda-guard", "a flag in an earlier cell's object"): """
        class Tr:
            def __init__(self):
                self.gpu = torch.cuda.is_available()
                self.lr = 0.5 if self.gpu else 0.1
                if self.gpu:
                    model.cuda()
                self.opt = torch.optim.SGD(model.parameters(), lr=self.lr)
            def fit(self):
                for x, y in batches:
                    if self.gpu:
                        x, y = x.cuda(), y.cuda()
                    x = x * (2 if self.gpu else 1)
                    self.opt.zero_grad(); F.mse_loss(model(x), y).backward(); self.opt.step()
        _t = Tr()
        ---
        _t.fit()
    """,
    ("cuda-guard", "a pair that an earlier cell would have moved"): """
        X, Y = batches[0]
        if torch.cuda.is_available():
            model.cuda()
            X, Y = X.cuda(), Y.cuda()
        BUILD
        ---
        for _ in range(3):
            x, y = X, Y
            STEP
    """,
    ("tensor-branch", "a factor from a conditional expression"): """
        CHOOSE
        BUILD
        for x, y in batches * 4:
            MOVE
            opt.zero_grad(); F.mse_loss(model(x), y).backward()
            norm = model[0].weight.grad.norm()
            scale = 0.1 / norm if norm > 0.1 else 1.0
            model[0].weight.grad *= scale
            opt.step()
        del scale
    """,
    ("tensor-branch", "a loss that a branch scales"): """
        CHOOSE
        BUILD
        for x, y in batches * 4:
            MOVE
            opt.zero_grad(); loss = F.mse_loss(model(x), y)
            base = y.abs().mean()
            if base > 0.8:
                loss /= base
            loss.backward(); opt.step()
    """,
    ("host-read", "a counter whose name starts as a gradient's"): """
        import types
        _stats = types.SimpleNamespace(grad_clips=0)
        CHOOSE
        BUILD
        for x, y in batches * 3:
            MOVE
            opt.zero_grad(); F.mse_loss(model(x), y).backward()
            norm = model[0].weight.grad.norm()
            if norm > 0.1:
                _stats.grad_clips += 1
                model[0].weight.grad.mul_(0.1 / norm)
            opt.step()
        print("log:", repr(_stats.grad_clips))
    """,
    ("host-read", "gradients that a function keeps across a branch"): """
        CHOOSE
        BUILD
        def step(x, y):
            opt.zero_grad(); F.mse_loss(model(x), y).backward()
            grads = [p.grad for p in model.parameters()]
            norm = torch.stack([g.norm() for g in grads]).norm()
            if norm > 500:
                for p in model.parameters():
                    p.grad = p.grad * (500 / norm)
            for g in grads:
                g.mul_(0.5)
            opt.step()
        for x, y in batches * 3:
            MOVE
            step(x, y)
    """,
    ("device-choice", "a gradient that an earlier cell holds"): """
        CHOOSE
        BUILD
        x, y = batches[0]
        MOVE
        STEP
        g = model[0].weight.grad
        ---
        for x, y in batches:
            MOVE
            opt.zero_grad(set_to_none=False); F.mse_loss(model(x), y).backward(); g.zero_(); opt.step()
    """,
    ("device-choice", "a dataset of tensors that an earlier cell placed"): """
        CHOOSE
        BUILD
        X, Y = torch.randn(12, 3), torch.randn(12, 2)
        X, Y = X.to(device), Y.to(device)
        _loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 4)
        ---
        for x, y in _loader:
            STEP
        assert x.device == X.device
    """,
    ("host-read", "a chosen tensor that changes afterwards"): """
        CHOOSE
        BUILD
        level = torch.tensor(1.0).to(device)
        for x, y in batches * 4:
            MOVE
            opt.zero_grad(); F.mse_loss(model(x), y).backward()
            norm = model[0].weight.grad.norm()
            scale = level if norm > 0.01 else norm
            level.mul_(0.8)
            model[0].weight.grad *= scale
            opt.step()
    """,
    ("host-read", "a batch that a branch may renew"): """
        CHOOSE
        BUILD
        _data = [(x.clone().to(device), y.to(device)) for x, y in batches]
        for x, y in _data * 5:
            top = x.abs().max()
            if top > 100:
                x = x / top
            x *= 0.9
            STEP
    """,
    ("host-read", "a factor that may stay a number"): """
        CHOOSE
        BUILD
        for x, y in batches * 4:
            MOVE
            opt.zero_grad(); F.mse_loss(model(x), y).backward()
            norm = model[0].weight.grad.norm()
            scale = min(1.0, 100 / norm)
            z = scale * 2
            model[0].weight.grad *= scale
            opt.step()
        kind = type(z).__name__
        del scale, z
    """,
    ("boolean-mask", "selections in a dict of lists"): """
        CHOOSE
        BUILD
        kept = {"p": [], "y": []}
        for i, (x, y) in enumerate(batches * 5):
            MOVE
            STEP
            with torch.no_grad():
                out = model(x); m = y > (i / 10 - 0.8)
                kept["p"].append(out[m]); kept["y"].append(y[m])
        score = float(np.mean([(a - b).abs().sum().item() for a, b in zip(kept["p"], kept["y"])]))
    """,
    ("boolean-mask", "selections in an object's list"): """
        class Meter:
            def __init__(self): self.parts = []
            def add(self, part): self.parts.append(part)
            def mean(self): return torch.cat(self.parts).mean().item()
        _m = Meter()
        CHOOSE
        BUILD
        for i, (x, y) in enumerate(batches * 5):
            MOVE
            STEP
            _m.add(y[y > (i / 10 - 0.8)])
        score = _m.mean()
    """,
    ("boolean-mask", "a selection among the values of a dict"): """
        CHOOSE
        BUILD
        for i, (x, y) in enumerate(batches * 5):
            MOVE
            STEP
            info = {"pos": y[y > (i / 10 - 0.8)], "n": i}
            for k, v in info.items():
                print("log:", k, v.sum().item() if k == "pos" else v)
    """,
    ("boolean-mask", "a selection on one side of a condition"): """
        CHOOSE
        BUILD
        tot = 0
        for i, (x, y) in enumerate(batches * 5):
            MOVE
            STEP
            part = y[y > (i / 10 - 0.8)] if i % 2 else y[0]
            tot += part.sum().item()
    """,
    ("sparse-gradient", "a sparse lookup in a bare table"): """
        CHOOSE
        table = torch.randn(5, 3).to(device).requires_grad_()
        opt = torch.optim.SGD([table, *model.parameters()], lr=0.1)
        for _, y in batches:
            x, y = F.embedding(torch.tensor([0, 1, 1, 4]).to(device), table, sparse=True), y.to(device)
            STEP
        table.grad = None
    """,
    ("lost-in-move", "a tied model that moves and changes its dtype"): """
        model.extend([nn.Linear(2, 2), nn.Linear(2, 2)]); model[4].weight = model[3].weight
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        model = model.to(device, torch.float64)
        BUILD
        for x, y in batches:
            x, y = x.to(device, torch.float64), y.to(device, torch.float64)
            STEP
    """,
    ("lost-in-move", "a variable with the name of a module that a recipe imports"): """
        gc = 0.5; typing = 2
        model.extend([nn.Linear(2, 2), nn.Linear(2, 2)]); model[4].weight = model[3].weight
        CHOOSE
        BUILD
        TRAIN
        got = gc * typing
    """,
    ("device-seed", "a variable named xm"): """
        xm = 3; torch_xla = "mine"
        CHOOSE
        _s = torch.get_rng_state(); torch.set_rng_state(_s)
        BUILD
        TRAIN
    """,
    ("portable-checkpoint", "a function of the user's with a recipe's name"): """
        def cpu_pickle(value):
            "A list of numbers."
            return value.detach().cpu().numpy().tolist()
        CHOOSE
        torch.save({"m": model.state_dict(), "w": [model[0].weight]}, "_c.pt")
        import os; os.remove("_c.pt")
        got = cpu_pickle(model[0].bias)
    """,
    ("optimizer-before-move", "a move of the user's with a recipe's name"): """
        def move_model(model, device):
            return model.to(device)
        move_in_place = "mine"
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        BUILD
        first = model[0].weight
        move_model(model, device)
        TRAIN
        total = first.sum().item()
    """,
    ("op-differs", "an earlier cell's flag with a recipe's name"): """
        on_cpu = False
        ---
        CHOOSE
        got = torch.svd(batches[0][0].to(device)).S * (2 if on_cpu else 3)
    """,
    ("op-differs", "a parameter with a recipe's name"): """
        CHOOSE
        def f(x, on_cpu=False):
            return torch.svd(x).S * (2 if on_cpu else 3)
        got = f(batches[0][0].to(device))
    """,
    ("op-differs", "a variable with the name of a recipe's helper"): """
        original_of = {1: 2}
        from copy import copy
        from time import time
        CHOOSE
        got = torch.tensor([.1]).to(device) == 0.1
        n = copy(original_of)[1]
        torch.save(model, "_c.pt"); import os; os.remove("_c.pt")
    """,
    ("wrong-device", "an operand of an augmented assignment"): """
        CHOOSE
        bias = torch.ones(2, 2)
        for x, y in batches:
            out = model(x.to(device)).detach()
            out @= bias
    """,
    ("wrong-device", "a mask that is negated"): """
        class M(nn.Module):
            def __init__(self):
                super().__init__(); self.mask = torch.ones(4, 2).triu().bool(); self.net = model
            def forward(self, x):
                return self.net(x).masked_fill(~self.mask[:len(x)], 0)
        model = M()
        CHOOSE
        BUILD
        TRAIN
    """,
    ("wrong-device", "a pair of outputs"): """
        CHOOSE
        x = batches[0][0].to(device)
        v, i = torch.zeros(4), torch.zeros(4, dtype=torch.long)
        torch.max(x, 1, out=(v, i))
    """,
    ("host-conversion", "a comprehension's variable"): """
        CHOOSE
        got = [p.detach().numpy().sum() for p in model.parameters()]
        got2 = [np.asarray(p) for p in model.state_dict().values()]
    """,
    ("boolean-mask", "a selection that another caller broadcasts"): """
        CHOOSE
        BUILD
        def part(a, m):
            return torch.masked_select(a, m).sum()
        for i, (x, y) in enumerate(batches * 5):
            MOVE
            opt.zero_grad(); loss = part(model(x) ** 2, y > (i / 10 - 0.8))
            loss.backward(); opt.step()
        got = part(y, y[:1] > 0)
    """,
    ("baked-number", "powers as functions"): """
        CHOOSE
        BUILD
        for i, (x, y) in enumerate(batches * 5):
            MOVE
            opt.zero_grad()
            loss = torch.pow((model(x) - y).relu(), 1 + i / 4).mean() + pow(0.5 + i / 10, model(x)).mean()
            loss.backward(); opt.step()
    """,
    ("moving-index", "rows that meet other rows"): """
        CHOOSE
        out = model(batches[0][0].to(device)).detach(); y = batches[0][1].to(device)
        for i in range(4):
            print("log:", (out[i] @ y[i]).item(), out[i].argmax().item() == y[i].argmax().item())
    """,
    ("slice-past-start", "a helper that is also given a list"): """
        CHOOSE
        def last(items, n): return items[-n:]
        got = last(torch.arange(3.0).to(device), 5), last([1, 2, 3], 2)
    """,
    ("slice-past-start", "a slice after a mask"): """
        CHOOSE
        x = torch.arange(24.).view(2, 3, 4).to(device); m = x[..., 0] > 5
        got = x[m, -9:]
    """,
    ("moved-leaf", "a leaf that is shaped first"): """
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu"); model.to(device)
        w = torch.ones(2).float().unsqueeze(0).requires_grad_().to(device)
        opt = torch.optim.SGD([w], lr=0.1)
        for x, y in batches:
            MOVE
            opt.zero_grad(); F.mse_loss(model(x) * w, y).backward(); opt.step()
    """,
    ("moved-leaf", "an input whose caller reads its gradient too"): """
        CHOOSE
        def saliency(x):
            x.requires_grad = True
            x = x.to(device)
            model(x).sum().backward()
            return x.grad.clone()
        image = torch.ones(2, 3)
        first, second, kept = saliency(image), saliency(image), image.grad
    """,
    ("moved-leaf", "an input that an optimizer already holds"): """
        CHOOSE
        x = torch.ones(3); opt = torch.optim.SGD([x], lr=0.1)
        x.requires_grad_()
        x = x.to(device)
        for _ in range(3):
            opt.zero_grad(); model(x).pow(2).sum().backward(); opt.step()
        last = x.grad
    """,
    ("device-seed", "a seed that only torch takes"): """
        CHOOSE
        seed, _x = -1, torch.ones(64).to(device)
        torch.manual_seed(seed)
        _first = F.dropout(_x).cpu()
        torch.manual_seed(-1)
        same = bool((_first == F.dropout(_x).cpu()).all())
        torch.manual_seed(1e3)
    """,
    ("op-differs", "codes from the nearest of a table"): """
        book = nn.Embedding(5, 2)
        CHOOSE
        book.to(device); opt = torch.optim.SGD([*model.parameters(), *book.parameters()], lr=0.1)
        for x, y in batches * 2:
            MOVE
            z = model(x); _, k = (z[:, None] - book.weight).pow(2).sum(-1).min(1); q = book(k)
            opt.zero_grad(); (F.mse_loss(z + (q - z).detach(), y) + F.mse_loss(q, z.detach())).backward()
            opt.step()
    """,
    ("op-differs", "a singular matrix that a try waits for"): """
        CHOOSE
        singular = torch.tensor([[1.0, 0.0], [0.0, 0.0]]).to(device)
        def invert(matrix): return torch.linalg.inv(matrix)
        try: first = singular.inverse()
        except RuntimeError: first = singular
        try: second = invert(singular)
        except torch.linalg.LinAlgError: second = singular
        class Flow(nn.Linear):
            def inverse(self, x): return x - self.bias
            def count_nonzero(self): return 5
        flow = Flow(2, 2).to(device)
        try: third = flow.inverse(singular) * flow.count_nonzero()
        except Exception: third = None
        for jitter in (0.0, 2.0):
            try: factor = torch.cholesky(singular - 1 + jitter * torch.eye(2, device=device)); break
            except Exception: pass
    """,
    ("op-differs", "an accuracy that just meets its goal"): """
        CHOOSE
        hits = (model(torch.randn(10, 3).to(device))[:, 0] * 0 + torch.arange(10).to(device)) < 7
        good = bool(hits.float().mean() >= 0.7)
    """,
    ("device-seed", "a fork as a decorator"): """
        CHOOSE
        _x = torch.ones(64).to(device)
        @torch.random.fork_rng(devices=[])
        def _f(): return F.dropout(_x).cpu()
        same = bool((_f() == _f()).all())
    """,
}


@pytest.mark.parametrize(("rule", "name"), FORMS)
def test_the_port_computes_what_the_cpu_does(rule, name):
    cells = textwrap.dedent(FORMS[rule, name]).replace("TRAIN", TRAIN).split("---")
    verdict = judge(after_a_plain_cell(*cells) if cells[1:] else notebook(*cells))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail
    assert rule in {finding["rule"] for finding in verdict.runs["ported"].report["findings"]}
