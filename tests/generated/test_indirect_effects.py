"""Code that reads or changes state where no call shows it must neither be passed by a moved read, nor run twice."""

import textwrap

import pytest
from shells import HAS_XLA

from generated.runner import judge
from generated.test_written import notebook

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
UPDATE = "opt.zero_grad()\nloss.backward()\nopt.step()"
# Definitions, and the lines between the loss and its backward pass.
READS = {
    "a step that has been replaced": (
        "plain = opt.step\ndef step():\n    opt.param_groups[0]['lr'] = 0.1 / log[-1]\n    plain()\nopt.step = step",
        "log.append(loss.item())",
    ),
    "a forward that has been replaced": (
        "scale = nn.Identity()\nscale.forward = lambda value: value * log[-1]",
        "log.append(loss.item())\nloss = scale(loss)",
    ),
    "the environment": (
        "import os",
        "os.environ['LOSS'] = f'{loss.item():.2f}'\nloss = loss * float(os.environ['LOSS'])",
    ),
    "a function's attribute": (
        "def note(value):\n    note.last = value",
        "note(loss.item())\nloss = loss * note.last",
    ),
    "a class's attribute": (
        "class Meter:\n    last = 1.0\nmeter = Meter()",
        "Meter.last = loss.item()\nloss = loss * meter.last",
    ),
    "a list deep in a dict": (
        "held = dict(a=dict(b=dict(c=dict(d=dict(e=dict(f=log))))))\n"
        "def last(item):\n    while isinstance(item, dict):\n        item = next(iter(item.values()))\n"
        "    return item[-1]",
        "log.append(loss.item())\nloss = loss * last(held)",
    ),
    "a generator": (
        "def latest():\n    while True:\n        yield log[-1]\nstream = latest()",
        "log.append(loss.item())\nloss = loss * next(stream)",
    ),
    "a view of a dict": (
        "seen = {'loss': 1.0}\nview = seen.values()",
        "seen['loss'] = loss.item()\nloss = loss * sum(view)",
    ),
    "an operator": (
        "class Weight:\n    def __rmul__(self, other):\n        return other * log[-1]\nweight = Weight()",
        "log.append(loss.item())\nloss = loss * (2.0 * weight)",
    ),
    "a length": (
        "class Window:\n    def __len__(self):\n        return len(log)\nwindow = Window()",
        "log.append(loss.item())\nloss = loss / len(window)",
    ),
}
COUNTER = """
import collections, dataclasses
class Counter:
    def __add__(self, other):
        log.append(1)
        return len(log) / 9
    def __len__(self):
        log.append(1)
        return 1
    def __format__(self, how):
        log.append(1)
        return "a"
@dataclasses.dataclass
class Entry:
    size: int
    def __post_init__(self):
        log.append(1)
class Clock:
    def __init__(self):
        self.time = 1
    def tick(self):
        self.time += 1
        return self.time / 9
clock, queue = Clock(), [0.5] * 9
counter, norm = Counter(), nn.BatchNorm1d(2, eps=0.1).to(device)
twice = lambda out, z: torch.cat([norm(out), norm(out * 2), z]).pow(2).mean()
"""
# Each fails in the third step, where `z` is on the CPU.
TRIED_AGAIN = {
    "an operator": "(counter + 1) * JOIN",
    "a length": "len(counter) * JOIN",
    "a format": "len(f'{counter}') * JOIN",
    "a dataclass": "Entry(1).size * JOIN",
    "an attribute that a finished call has assigned": "clock.tick() * JOIN",
    "a read of an attribute before such a call": "clock.time / 9 * clock.tick() * JOIN",
    "a length before a pop": "len(queue) / 9 * queue.pop() * JOIN",
    "a BatchNorm that has run twice": "twice(out, z)",
    "a BatchNorm in a comprehension": "sum([torch.cat([norm(out), t]).pow(2).mean() for t in (y, z)])",
}
STOPPED = {
    "a test": "(JOIN if counter else 0)",
    "a draw after one that is kept": "torch.rand(1).item() * sum([torch.rand(1).item() * JOIN for _ in 'a'])",
}


def training(definitions, *lines, head="MOVE\nout = model(x)"):
    body = textwrap.indent("\n".join([head, *lines, UPDATE]), "    ")
    start = f"CHOOSE\nBUILD\nlog = [1.0]\n{definitions}\n"
    return judge(notebook(f"{start}for number, (x, y) in enumerate(batches * 2):\n{body}"))


@pytest.mark.parametrize("name", READS)
def test_a_read_stays_above_what_depends_on_it(name):
    definitions, lines = READS[name]
    verdict = training(definitions, "loss = F.mse_loss(out, y)", lines)
    assert verdict.outcome == "repaired", verdict.detail


@pytest.mark.parametrize("name", [*TRIED_AGAIN, *STOPPED])
def test_a_statement_that_fails_has_its_effects_once(name):
    term = (TRIED_AGAIN | STOPPED)[name].replace("JOIN", "torch.cat([out, z]).mean()")
    stray = "z = extra if number == 2 else y"
    lines = stray, f"out = out + {term}", "loss = F.mse_loss(out, y)"
    verdict = training(COUNTER + "extra = torch.ones(4, 2)", *lines)
    assert verdict.outcome == ("stopped" if name in STOPPED else "repaired"), verdict.detail


@pytest.mark.parametrize("move", ["", "x = x if number == 1 else x.to(device)"])
@pytest.mark.parametrize("kind", ["Looped", "nn.Sequential"])
def test_a_batch_norm_that_fails_counts_its_batch_once(kind, move):
    definitions = f"""
class Looped(nn.Sequential):
    def forward(self, h):
        for layer in self:
            h = layer(h)
        return h
model = {kind}(nn.BatchNorm1d(3, eps=0.1), nn.Linear(3, 2)).to(device)
BUILD"""
    verdict = training(
        definitions, "loss = F.mse_loss(out, y)", head=f"y = y.to(device)\n{move}\nout = model(x)"
    )
    assert verdict.outcome == "repaired", verdict.detail
