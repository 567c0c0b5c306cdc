"""`--verify` on the ways in which steps are written. Each must match, and end as it does without the option."""

import pytest

SETUP = """
import collections, itertools, random, time, numpy as np, torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0), random.seed(0), np.random.seed(0)
device = torch.device("cuda")
batches = [(torch.randn(8, 4), torch.randint(3, (8,))) for _ in range(4)]
seen = []
"""
# A library's class, as far as portnb can tell. Like many environments, it cannot be copied.
WORLD = """
import os, sys
os.mkdir("site-packages"), sys.path.append("site-packages")
open("site-packages/worlds.py", "w").write('''
import threading, numpy as np
class World:
    def __init__(self):
        self.lock, self.log, self.state = threading.Lock(), [], np.zeros(4, "float32")
    def reset(self):
        self.log.append("reset")
        self.left = 3
        return self.state
    def step(self, action):
        self.log.append(round(float(np.sum(action)), 3))
        self.left -= 1
        self.state += np.random.rand(4)
        return self.state, 1.0 + self.left, self.left == 0
class Mixer:
    def mix(self, x):
        return x * 2
def share(hits):
    return float(hits.mean())
def halve(x):
    return x / 2
''')
import worlds
env = worlds.World()
seen = env.log
"""
HELPER = """
open("loops.py", "w").write('''
import torch
history, count = [], 0
def fit(model, optimizer, batches, device):
    global count
    for x, y in batches:
        count += 1
        loss = torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        history.append(count)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
''')
"""
MODEL = """
model = nn.Linear(4, 3).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
"""
STEPS = {
    "an episode inside the step": """
        for episode in range(3):
            state, done, terms = env.reset(), False, []
            while not done:
                choice = torch.distributions.Categorical(logits=model(torch.tensor(state).to(device)))
                action = choice.sample()
                state, reward, done = env.step(action.item())
                terms.append(-choice.log_prob(action) * reward)
            optimizer.zero_grad()
            torch.stack(terms).sum().backward()
            optimizer.step()
    """,
    "an agent that acts in one method and learns in another": """
        class Agent:
            def __init__(self):
                self.terms = []
            def act(self, state):
                choice = torch.distributions.Normal(model(torch.tensor(state).to(device)), 1.0)
                action = choice.sample()
                self.terms.append(choice.log_prob(action).sum())
                return action.cpu().numpy()
            def learn(self):
                "One update."
                optimizer.zero_grad()
                (-torch.stack(self.terms).sum()).backward()
                optimizer.step()
                del self.terms[:]
        agent = Agent()
        for episode in range(3):
            state = env.reset()
            for t in itertools.count():
                state, reward, done = env.step(agent.act(state))
                if done:
                    break
            agent.learn()
    """,
    "a replay buffer that has to fill": """
        memory, state = collections.deque(maxlen=50), env.reset()
        for frame in range(14):
            action = random.randrange(3)
            after, reward, done = env.step(action)
            memory.append((after.copy(), action, reward + np.random.rand()))
            if len(memory) > 11:
                states, actions, rewards = zip(*random.sample(memory, 4))
                values = model(torch.tensor(np.array(states)).to(device))
                loss = F.mse_loss(values.sum(1), torch.tensor(rewards).float().to(device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        seen.append(len(memory))
    """,
    "a loader that is started again, and a file": """
        loader = torch.utils.data.DataLoader(batches[:1], batch_size=None, shuffle=True)
        class Trainer:
            steps = []
            def __init__(self):
                self.stream, self.log = iter(loader), open("log.txt", "w")
            def batch(self):
                try:
                    return next(self.stream)
                except StopIteration:
                    self.stream = iter(loader)
                    return next(self.stream)
            def step(self):
                x, y = self.batch()
                began = time.time()
                self.loss = F.cross_entropy(model(x.to(device)), y.to(device))
                print("row", file=self.log, flush=True)
                with open("log2.txt", "a") as other:
                    other.write(str(time.time() - began > 99))
                Trainer.steps.append(1)
                optimizer.zero_grad()
                self.loss.backward()
                optimizer.step()
        trainer = Trainer()
        for _ in range(3):
            trainer.step()
        def read():
            return open("log.txt").read(), open("log2.txt").read(), Trainer.steps
    """,
    "accumulation": """
        for index, (x, y) in enumerate(batches * 2):
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()
            if (index + 1) % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
    """,
    "accumulation over a stream": """
        stream = (batch for batch in batches * 2)
        for _ in range(3):
            optimizer.zero_grad()
            for x, y in itertools.islice(stream, 2):
                F.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
        read = lambda: len(list(stream))
    """,
    "a critic with a loop of its own": """
        maker = nn.Linear(2, 4).to(device)
        for_maker = torch.optim.RMSprop(maker.parameters())
        def make():
            return maker(torch.tensor(np.random.randn(8, 2), dtype=torch.float32).to(device))
        def judge(x):
            optimizer.zero_grad()
            (model(make().detach()).tanh().mean() - model(x).tanh().mean()).backward()
            optimizer.step()
        for x, _ in batches[:2]:
            for _ in range(2):
                judge(x.to(device))
            for_maker.zero_grad()
            (-model(make()).mean()).backward()
            for_maker.step()
    """,
    "bare tensors and an update by hand": """
        weights = [torch.randn(size, device=device, requires_grad=True) for size in ((4, 3), (3,))]
        for x, y in batches[:3]:
            logits = x.to(device) @ weights[0] + weights[1]
            F.cross_entropy(logits, y.to(device)).backward()
            with torch.no_grad():
                for weight in weights:
                    weight -= 0.1 * weight.grad
                    weight.grad.zero_()
        read = lambda: weights[0].tolist()
    """,
    "autograd.grad and a new tensor each step": """
        w = torch.randn(4, 3, device=device, requires_grad=True)
        for x, y in batches[:3]:
            loss = F.cross_entropy(x.to(device) @ w, y.to(device))
            (slope,) = torch.autograd.grad(loss, [w])
            w = (w - 0.1 * slope).detach().requires_grad_()
    """,
    "a dict of outputs, a prior, and layers made on the way": """
        class Settings(dict):
            __getattr__ = dict.__getitem__
        class Flow(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers, self.settings = nn.ModuleList([model]), Settings(scale=2)
                self.prior = torch.distributions.Normal(torch.zeros(3, device=device), 1.0)
            def forward(self, x):
                z = worlds.halve(self.layers[0](x)) * self.settings.scale
                z = z + nn.init.normal_(torch.empty(3, device=device))
                z = z * torch.distributions.Beta(2.0, 2.0).sample().item()
                return {"z": z, "loss": -self.prior.log_prob(z).mean()}
        flow = Flow()
        for x, _ in batches[:2]:
            optimizer.zero_grad()
            flow(x.to(device))["loss"].backward()
            optimizer.step()
    """,
    "a helper file with variables of its own": """
        import loops
        loops.fit(model, optimizer, batches, device)
        read = lambda: (loops.history, loops.count)
    """,
    "calls that look at their caller, and a file that is left to close itself": """
        def step(x, y, number):
            log = open("log.txt", "a")
            log.write(str(number))
            exec("seen.append(number)")
            step.calls += 1
            F.cross_entropy(eval("model")(x.to(device)), y.to(device)).backward()
            optimizer.step()
        step.calls = 0
        for number, (x, y) in enumerate(batches):
            step(x, y, number)
        read = lambda: (open("log.txt").read(), step.calls)
    """,
    "a metric that a fix moves to after the step": """
        total = 0
        for x, y in batches * 2:
            scores = model(x.to(device))
            loss = F.cross_entropy(scores, y.to(device))
            share = worlds.share(scores.argmax(1).cpu().numpy() == y.numpy())
            total += max(share, 0)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        read = lambda: total
    """,
    "buffers too large to copy": """
        frames, store = np.zeros((2**21 + 1, 4), "float32"), torch.zeros(2**21 + 1, 4)
        for x, y in batches[:2]:
            frames[:8] += x.numpy()
            store[:8].add_(x)
            loss = F.cross_entropy(model((store[:8] + torch.tensor(frames[:8])).to(device)), y.to(device))
            loss.backward()
            optimizer.step()
        read = lambda: (frames[:8].tolist(), store[:8].tolist())
    """,
}
STATE = """(
    seen, globals().get("read", list)(), model.weight.tolist(),
    random.random(), np.random.rand(), torch.rand(1).item(), torch.rand(1, device=device).item(),
)"""
ITEMS = ("outputs", "loss", "gradients", "weights after a step")


def outcomes(result):
    return [check["outcome"] for check in result.report["checks"] if check["item"] in ITEMS]


def prepared(shell):
    shell.run(SETUP + WORLD + HELPER)
    shell.port(MODEL)
    return shell


@pytest.mark.parametrize("cell", STEPS.values(), ids=STEPS)
def test_a_step_matches_and_nothing_is_disturbed(new_shell, cell):
    verified, other = prepared(new_shell()), prepared(new_shell())
    result = verified.port(cell, "--verify")
    assert outcomes(result) == ["matched"] * 4, result.report["checks"]
    assert not [note for note in result.report["notes"] if "cannot run" in note or "not checked" in note]
    assert result.source == other.port(cell).source
    assert verified.run(STATE).value == other.run(STATE).value


# Twice the gradient, or another action, on XLA alone.
FAULTS = """
class Leaky(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1)
    backward = staticmethod(lambda context, grad: grad * (2 if grad.is_xla else 1))
"""


@pytest.mark.parametrize(
    ("step", "right", "wrong", "item"),
    [
        (
            "an agent that acts in one method and learns in another",
            "choice.log_prob(action)",
            "Leaky.apply(choice.log_prob(action))",
            "gradients",
        ),
        ("an episode inside the step", "action.item()", "action.item() + action.is_xla", "outputs"),
        ("a critic with a loop of its own", "-model(make())", "-model(Leaky.apply(make()))", "gradients"),
        ("bare tensors and an update by hand", "0.1 * weight", "(0.1 + weight.is_xla) * weight", ITEMS[3]),
    ],
)
def test_a_difference_is_caught(nb, step, right, wrong, item):
    prepared(nb).run(FAULTS)
    result = nb.port(STEPS[step].replace(right, wrong), "--verify")
    assert outcomes(result)[ITEMS.index(item)] == "differed" and "verify" in result.rules, result.output


def test_a_gradient_through_an_object_that_cannot_be_copied_is_not_called_matched(nb):
    prepared(nb).run("mixer = worlds.Mixer()")
    cell = "for x, y in batches:\n    mixer.mix(model(x.to(device))).sum().backward()\n    optimizer.step()"
    result = nb.port(cell, "--verify")
    assert outcomes(result) == ["not checked"] * 4 and "would repeat `Mixer.mix`" in result.output
