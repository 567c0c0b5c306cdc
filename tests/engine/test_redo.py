"""A fix that lies before the failure: the step is done again in its frame, and nothing else is."""

import textwrap

import pytest

pytestmark = pytest.mark.no_device

SETUP = """
import random, numpy as np, torch, torch.nn.functional as F
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3))
        self.head = nn.Linear(4, 1)
    def forward(self, x):
        h = torch.sigmoid(self.body(x))
        if late:
            CHANGE
        return self.head(h)
torch.manual_seed(0), random.seed(0), np.random.seed(0)
model, late, log = Net(), False, []
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
data = [(torch.randn(8, 3), torch.randn(8, 1)) for _ in range(3)]
def state():
    numbers = [t.tolist() for t in (*model.state_dict().values(), torch.rand(1))]
    return numbers, log, random.random(), np.random.rand()
"""
STEPS = {
    "plain": """
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        log.append(loss.item())
        print("loss", log[-1])
        loss.backward()
        optimizer.step()
    """,
    "one statement": "F.mse_loss(model(x), y).backward()\noptimizer.step()\noptimizer.zero_grad()",
    "gradients add up": """
        loss = F.mse_loss(model(x), y)
        loss /= 3
        loss.backward()
        log.append(model.head.bias.grad.item())
    """,
    "names are reused, and numbers drawn between": """
        x = x + torch.randn(8, 3) * random.random() + np.random.rand()
        x = model(x)
        log.append(torch.rand(1).item() + random.random())
        with torch.enable_grad():
            loss = (F.dropout(x) - y).square().mean()
        x = None
        loss.backward()
        log.append(x)
        optimizer.step()
    """,
    "two losses": """
        out = model(x)
        first, second = out.mean(), out.abs().mean()
        first.backward(retain_graph=True)
        second.backward()
        optimizer.step()
    """,
    "the pass is in a helper": """
        def update(loss):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss = F.mse_loss(model(x), y)
        update(loss)
    """,
}
LOOPS = {
    "top level": "for epoch in range(5):\n    late = epoch == 4\n    for x, y in iter(data):\n{step}",
    "function": "def fit():\n    for x, y in iter(data):\n{step}\n"
    "for epoch in range(5):\n    late = epoch == 4\n    fit()",
}


def training(loop, step):
    return LOOPS[loop].format(step=textwrap.indent(textwrap.dedent(step).strip(), " " * 8))


def printed(result):
    return [line for line in result.output.splitlines() if line.startswith("loss ")]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_failure_in_the_fifth_epoch_ends_as_the_right_code_does(nb, plain, loop, step):
    nb.run(SETUP.replace("CHANGE", "h += 1"))
    plain.run(SETUP.replace("CHANGE", "h = h + 1"))
    result, right = nb.port(training(loop, step), "--ignore no-device"), plain.run(training(loop, step))
    assert result.rules == ["changed-in-place"] and printed(result) == printed(right)
    assert nb.run("state()").value == plain.run("state()").value


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        ("x *= 2", "`x` is needed as it was"),
        ("model.eval()", "model.eval()"),
        ("out.register_hook(lambda grad: log.append(1))", "log.append(1)"),
    ],
)
def test_it_stops_if_the_step_cannot_be_computed_as_it_was(nb, between, reason):
    nb.run(SETUP.replace("CHANGE", "h += 1"))
    step = f"out = model(x + 0)\nif late: {between}\nout.sum().backward()"
    result = nb.port(training("top level", step), "--ignore no-device", fails=True)
    assert result.status == "offered" and reason in result.findings[0]["fix"]["waiting"]


def test_it_stops_if_the_forward_pass_does_more(nb):
    nb.run(SETUP.replace("CHANGE", "h += 1; log.append(1)"))
    result = nb.port(training("function", STEPS["one statement"]), "--ignore no-device", fails=True)
    assert "`log.append(1)` would happen twice" in result.findings[0]["fix"]["waiting"]
    nb.run("assert log == [1]")


def test_state_that_a_module_carries_is_put_back(nb, plain):
    setup = SETUP.replace("self.head = ", "self.calls = 0\n        self.head = ")
    nb.run(setup.replace("CHANGE", "self.calls += 1; h *= self.calls + 1"))
    plain.run(setup.replace("CHANGE", "self.calls += 1; h = h * (self.calls + 1)"))
    nb.port(training("top level", STEPS["plain"]), "--ignore no-device")
    plain.run(training("top level", STEPS["plain"]))
    assert nb.run("state(), model.calls").value == plain.run("state(), model.calls").value
