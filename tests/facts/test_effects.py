import json
import runpy
from pathlib import Path

import pytest

from portnb.facts import effects, library, sharing
from portnb.facts.answer import every, no, some, unknown, yes

SETUP = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True))
        def forward(self, x):
            out = self.body(x)
            out += x
            self.last = out
            parts = []
            for scale in (1, 2):
                parts.append(out.view(-1) * scale)
            return torch.stack(parts)
    class Counting(nn.Module):
        calls = 0
        def forward(self, x):
            self.calls += 1
            return x
    class Stateful(nn.Module):
        state = 0
        def forward(self, x):
            self.state = self.state + x
            return self.state
    class Feeder:
        position = 0
        @property
        def batch(self):
            self.position += 1
            return self.position
    def normalise(array):
        array /= 255
    def scaled(array):
        array = array.copy()
        array /= 255
        return array
    def count():
        global total
        total = total + 1
    model, counting, stateful, feeder = Block(), Counting(), Stateful(), Feeder()
    outer = nn.Sequential(nn.Linear(4, 4), Counting())
    relu = nn.Sequential(nn.Flatten(), nn.ReLU(True))
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    group = opt.param_groups[0]
    x, images, log, total = torch.ones(2, 4), np.ones((2, 4)), [], 0
    view, copy = torch.from_numpy(images)[1], torch.tensor(images)
    data = [(torch.ones(2, 4), torch.ones(2, 4))]
    streams = {"test": iter(data)}
"""


@pytest.mark.parametrize(
    "code",
    [
        "y = F.mse_loss(model(x), x)",
        "y = scaled(images)",
        "y = [model(a).sum().item() for a, b in data]",
        "y = x * 2; y += 1; y[0] = 3; y.add_(1)",
        "y = relu(x + 1)",
        "y = torch.randn(3) + np.random.rand()",
        "for i, (a, b) in enumerate(data):\n    y = a.to('cpu').sum()\n    if y: break",
        "images[0] = 1",
    ],
)
def test_code_that_may_run_again(notebook, code):
    evidence, body = notebook(SETUP, code)
    answer = effects.can_repeat(effects.of(evidence, *body))
    assert answer.is_yes, answer


@pytest.mark.parametrize(
    ("code", "culprit"),
    [
        ("normalise(images)", "array /= 255"),
        ("counting(x)", "self.calls += 1"),
        ("outer(x)", "self.calls += 1"),
        ("stateful(x)", "self.state ="),
        ("relu(x)", "relu(x)"),
        ("count()", "total = total + 1"),
        ("y = feeder.batch", "self.position += 1"),
        ("y = [a for a in streams['test']]", "streams['test']"),
        ("y = list(zip(streams['test'], data))", "streams['test']"),
        ("y = x.view(-1); y += 1", "y += 1"),
        ("y = x.numpy(); y[0] += 1", "y[0] += 1"),
        ("images[0] = images[0] + 1", "images[0] ="),
        ("torch.add(x, 1, out=x)", "out=x"),
        ("F.relu(x, inplace=True)", "inplace"),
        ("log.append(1)", "log.append"),
        ("opt.step()", "opt.step"),
        ("print(x)", "print"),
        ("import sqlite3; sqlite3.connect('a').execute('b')", "sqlite3"),
        ("y = list(map(normalise, [images]))", "array /= 255"),
        ("!ls", "ls"),
    ],
)
def test_code_that_may_not(notebook, code, culprit):
    evidence, body = notebook(SETUP, code)
    answer = effects.can_repeat(effects.of(evidence, *body))
    assert not answer.is_yes and culprit in answer.reason, answer


def test_a_hook_is_part_of_a_call(notebook):
    evidence, body = notebook(
        SETUP + "    model.register_forward_hook(lambda *given: log.append(1))", "model(x)"
    )
    assert "log.append" in effects.can_repeat(effects.of(evidence, *body)).reason


@pytest.mark.parametrize(
    ("first", "second", "swaps"),
    [
        ("log.append(loss.item())", "opt.zero_grad(); loss.backward(); opt.step()", True),
        ("total += loss.item()", "loss.backward(); opt.step()", True),
        ("print(f'{loss:.3f}')", "opt.step()", True),
        ("log.append(loss.item())", "alias += 1", False),
        ("group['lr'] = loss.item()", "opt.step()", False),
        ("print(model.body[0].weight.sum())", "opt.step()", False),
        ("print(model.body[0].weight.grad)", "opt.zero_grad()", False),
        ("if not math.isfinite(loss.item()): sys.exit(1)", "opt.step()", False),
        ("print(1)", "print(2)", False),
        ("print(view)", "normalise(images)", False),
        ("print(copy)", "normalise(images)", True),
        ("y = torch.rand(1)", "z = torch.rand(1)", False),
    ],
)
def test_order(notebook, first, second, swaps):
    evidence, body = notebook(SETUP, f"loss = alias = model(x).sum()\n{first}\n{second}")
    answer = effects.can_swap(effects.of(evidence, body[1]), effects.of(evidence, *body[2:]))
    assert answer.is_yes == swaps, answer


TRAINER = """
    class Trainer:
        def __init__(self):
            self.opt, self.losses, self.total, self.scale = opt, [], 0, 1.0
    trainer = Trainer()
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 1 / (1 + len(log)))
    model.body[0].weight.register_hook(lambda grad: grad * total)
"""


@pytest.mark.parametrize(
    ("first", "second", "swaps"),
    [
        ("trainer.losses.append(1); trainer.total += 1", "trainer.opt.step()", True),
        ("trainer.scale = 2.0", "y = x * trainer.scale", False),
        ("trainer.scale = 2.0", "print(vars, trainer)", False),
        ("opt.param_groups[0]['lr'] = 0.2", "opt.step()", False),
        ("alias = group; alias['lr'] = 0.2", "trainer.opt.step()", False),
        ("log.append(1)", "schedule.step()", False),
        ("total += 1", "model(x).sum().backward()", False),
    ],
)
def test_order_of_attributes_and_callbacks(notebook, first, second, swaps):
    evidence, body = notebook(SETUP + TRAINER, f"if x is not None: {first}\n{second}")
    answer = effects.can_swap(effects.of(evidence, *body[0].body), effects.of(evidence, body[1]))
    assert answer.is_yes == swaps, answer


@pytest.mark.parametrize(
    ("pair", "shared"),
    [
        ("view, images", True),
        ("copy, images", False),
        ("x.detach().numpy()[0], x", True),
        ("x.clone(), x", False),
        ("x + 0, x", False),
        ("opt, model", True),
        ("{'a': [x]}, x.T", True),
        ("unheard_of(x), x", None),
        ("np.load('a.npz').get('b'), x", False),
        ("globals()['x'], x", None),
    ],
)
def test_shared_memory(notebook, pair, shared):
    evidence, body = notebook(SETUP, pair)
    assert sharing.may_share(evidence, *body[0].value.elts).value is shared


def test_only_what_is_observed_or_shown_is_certain():
    assert every([yes(), yes(basis="observed")]).is_yes
    assert not every([yes(), yes(basis="guessed")]).is_yes
    assert every([unknown("a"), no("b")]).reason == "b"
    assert some([no(), unknown("a")]).value is None
    with pytest.raises(TypeError):
        bool(yes())


def test_the_listed_ops_agree_with_torch():
    """Ops come and go between releases, and those that both know must mutate alike."""
    made = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "torch_ops.py"))["classify"]()
    kept = json.loads(Path(library.__file__).with_name("torch_ops.json").read_bytes())
    common = set(made["all"].split()) & set(kept["all"].split())
    assert len(common) > 800
    assert common & set(made["mutates"].split()) == common & set(kept["mutates"].split())
