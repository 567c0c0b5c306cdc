"""A step fails in its backward pass, after it has changed state that its forward pass reads."""

import textwrap
from dataclasses import replace

import pytest
from shells import HAS_XLA

from generated.runner import judge
from generated.test_written import notebook

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
TRAINER = """
CHOOSE
BUILD
noise = torch.Generator().manual_seed(1)
class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, given):
        return given.clone()
    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2
class Counted(torch.autograd.Function):
    passes = 0
    @staticmethod
    def forward(ctx, given):
        return given.clone()
    @staticmethod
    def backward(ctx, gradient):
        Counted.passes += 1
        return gradient
def growing(out, calls=[1]):
    calls[0] += 1
    return out * calls[0]
class Trainer({base}):
    inherited = 1
    def __init__(self):
        super().__init__()
        self.last, self.count, self.phase = torch.zeros(4, 2).to(device), 1, 0
        self.settings, self.leaky, self.phases = {{"scale": 1.0}}, nn.LeakyReLU(0.1), []
    def keep(self, out):
        self.last = out.detach().clone()
    def enter(self, out):
        self.phase = 1
        return out * 2
    def grow(self, out):
        self.inherited += 1
        return out * self.inherited
    def fit(self):
        last = self.last
        for step, (x, y) in enumerate(batches):
            MOVE
            self.phases.append(self.phase)
            out = model(x)
            if step == 1:
                out = out - out // 1
{lines}
            loss = F.mse_loss(out, y)
            opt.zero_grad()
            loss.backward()
            opt.step()
trainer = Trainer()
trainer.fit()
"""
REDONE = {
    "a variable for the next step": "out = out + last\nlast = out.detach().clone()",
    "an attribute for the next step": "out = out + self.last\nself.last = out.detach().clone()",
    "a counter": "out = out * self.count\nself.count += 1",
    "a counter that it does not read": "out = self.leaky(out)\nself.count += 1",
    "an item that it does not read": "out = self.leaky(out)\nself.settings['scale'] = step",
    "an attribute that is assigned again": "out = self.enter(out)\nself.phase = 2",
}
STOPPED = {
    "a generator": "out = out * torch.rand(1, generator=noise).item()",
    "an attribute that a method assigns": "out = out + self.last\nself.keep(out)",
    "a layer's setting": "out = self.leaky(out - 0.5)\nself.leaky.negative_slope = step / 5",
    "an item": "out = out * self.settings['scale']\nself.settings['scale'] = step + 2.0",
    "a counter that starts in the class": "out = self.grow(out)",
    "a default argument": "out = growing(out)",
    "a backward function that counts": "out = Counted.apply(out)",
    "the gradient mode": """
        torch.set_grad_enabled(False)
        target = out * 2
        torch.set_grad_enabled(True)
        out = out + target
    """,
}


def with_twin(made):
    setup, cell = made.cells
    return replace(made, cells=(setup, replace(cell, oracle=cell.source.replace("out // 1", "out.floor()"))))


def outcome(lines, base):
    lines = textwrap.indent(textwrap.dedent(lines).strip(), " " * 12)
    verdict = judge(with_twin(notebook(TRAINER.format(base=base, lines=lines))))
    return verdict.outcome, verdict.detail


@pytest.mark.parametrize("base", ["object", "nn.Module"])
@pytest.mark.parametrize("name", REDONE)
def test_the_step_is_redone_from_the_state_that_it_first_saw(name, base):
    found, detail = outcome(REDONE[name], base)
    assert found == "repaired", detail


def test_a_backward_function_without_effects_may_run_twice():
    found, detail = outcome("out = Halve.apply(out)", "object")
    assert found == "repaired", detail


@pytest.mark.parametrize("base", ["object", "nn.Module"])
@pytest.mark.parametrize("name", STOPPED)
def test_the_cell_stops_where_that_state_is_gone(name, base):
    found, detail = outcome(STOPPED[name], base)
    assert found == "stopped" and "missing-derivative" in detail, detail


def test_a_statement_that_earlier_fixes_have_edited_is_redone_from_its_latest_start():
    made = notebook("""
        class Net(nn.Linear):
            def forward(self, x):
                self.passes += 1
                out = super().forward(x)
                return out - out // 1 if self.passes > 2 else out
        model = Net(3, 2)
        model.passes = 0
        CHOOSE
        BUILD
        for x, y in batches * 2:
            out = model(x * 2)
            loss = torch.cat([out, torch.ones(1, 2)]).pow(2).mean()
            opt.zero_grad()
            loss.backward()
            opt.step()
    """)
    verdict = judge(with_twin(made))
    assert verdict.outcome == "repaired", verdict.detail


@pytest.mark.parametrize(
    "batch",
    ["feeder.batch", "feeder.take()", "torch.randn(4, 3)", "torch.tensor(np.random.rand(4, 3)).float()"],
)
def test_a_statement_that_was_tried_again_is_redone_from_before_its_first_try(batch):
    made = notebook(f"""
        class Feeder:
            def __init__(self):
                self.position = 0
            def take(self):
                self.position += 1
                return batches[self.position % 3][0]
            batch = property(take)
        feeder = Feeder()
        np.random.seed(0)
        CHOOSE
        BUILD
        for _, y in batches:
            out = model({batch})
            loss = F.mse_loss(out - out // 1, y.to(device))
            opt.zero_grad()
            loss.backward()
            opt.step()
    """)
    verdict = judge(with_twin(made))
    assert verdict.outcome == "repaired", verdict.detail


def test_a_counter_that_started_in_its_class_before_the_first_try_cannot_be_put_back():
    made = notebook("""
        class Feeder:
            position = 0
            def take(self):
                self.position += 1
                return batches[self.position % 3][0]
        feeder = Feeder()
        CHOOSE
        BUILD
        for _, y in batches:
            out = model(feeder.take())
            loss = F.mse_loss(out - out // 1, y.to(device))
            opt.zero_grad()
            loss.backward()
            opt.step()
    """)
    verdict = judge(with_twin(made))
    assert verdict.outcome == "stopped" and "missing-derivative" in verdict.detail, verdict.detail


def test_a_helper_that_gets_a_derivative_still_serves_numbers_and_arrays():
    made = notebook("""
        def fraction(out):
            return out - out // 1
        CHOOSE
        BUILD
        for x, y in batches:
            MOVE
            loss = F.mse_loss(fraction(model(x)), y)
            opt.zero_grad()
            loss.backward()
            opt.step()
        number, array = fraction(2.5), fraction(np.arange(3) / 2)
    """)
    setup, cell = made.cells
    twin = cell.source.replace("out // 1", "(out.floor() if torch.is_tensor(out) else out // 1)")
    verdict = judge(replace(made, cells=(setup, replace(cell, oracle=twin))))
    assert verdict.outcome == "repaired", verdict.detail
