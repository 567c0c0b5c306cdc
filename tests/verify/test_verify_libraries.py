"""`--verify` on steps that lean on libraries, and on steps that are sensitive to rounding."""

import pytest

SETUP = """
import copy, numpy as np, torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
batches = [(torch.randn(8, 4), torch.randint(3, (8,))) for _ in range(3)]
"""
START = """
device = torch.device("cuda")
model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.3), nn.Linear(6, 3)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
"""
STEPS = {
    "transformers": """
        from tqdm.auto import tqdm
        from transformers import BatchEncoding, BertConfig, BertForSequenceClassification, get_scheduler
        sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
        bert = BertForSequenceClassification(BertConfig(vocab_size=9, num_labels=3, **sizes)).to(device)
        optimizer = torch.optim.AdamW(bert.parameters())
        schedule, bar = get_scheduler("linear", optimizer, 0, 9), tqdm(total=3)
        for batch in [BatchEncoding({"input_ids": torch.randint(9, (8, 5)), "labels": y}) for _, y in batches]:
            bar.update(1)
            outputs = bert(**batch.to(device), output_hidden_states=True)
            (outputs.loss + outputs.hidden_states[-1][:, 0, 0].mean()).backward()
            nn.utils.clip_grad_norm_(bert.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        check = lambda: bar.n == 3 and schedule.last_epoch == 3
    """,
    "gymnasium": """
        import gymnasium
        class Counted(gymnasium.Wrapper):
            calls = 0
            def step(self, action):
                self.calls += 1
                return super().step(action)
        envs = [Counted(gymnasium.make("CartPole-v1")) for _ in range(2)]
        for update in range(2):
            states, loss = [env.reset()[0] for env in envs], 0
            for _ in range(2):
                scores = model(torch.tensor(np.stack(states)).to(device))
                states = [env.step(env.action_space.sample())[0] for env in envs]
                loss = loss + scores.square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        check = lambda: envs[0].calls == 4
    """,
    "torch_geometric": """
        from torch_geometric.data import Data
        from torch_geometric.nn import SAGEConv
        graph = Data(x=batches[0][0], y=batches[0][1], edge_index=torch.randint(8, (2, 12))).to(device)
        layer = SAGEConv(4, 3).to(device)
        optimizer = torch.optim.Adam(layer.parameters())
        def train():
            optimizer.zero_grad()
            F.cross_entropy(layer(graph.x, graph.edge_index), graph.y).backward()
            optimizer.step()
        for epoch in range(2):
            train()
    """,
    "torch.a closure in a function, on an input": """
        def fit(picture):
            optimizer, calls = torch.optim.LBFGS([picture.requires_grad_()], max_iter=2), 0
            while calls < 3:
                def closure():
                    nonlocal calls
                    calls += 1
                    optimizer.zero_grad()
                    loss = model(picture).square().mean()
                    loss.backward()
                    return loss
                optimizer.step(closure)
        model.eval()
        fit(torch.randn(2, 4).to(device))
    """,
    "torch.a wrapped optimizer, phases and an average": """
        class Warm:
            def __init__(self, optimizer):
                self.optimizer, self.count = optimizer, 0
            def step(self):
                self.count += 1
                self.optimizer.param_groups[0]["lr"] = 0.01 * self.count
                self.optimizer.step()
        warm, average = Warm(optimizer), copy.deepcopy(model)
        for phase in ("val", "train"):
            for x, y in batches * 4:
                with torch.set_grad_enabled(phase == "train"):
                    loss = F.cross_entropy(model(x.to(device)), y.to(device))
                    if phase == "train":
                        optimizer.zero_grad()
                        loss.backward()
                        warm.step()
        check = lambda: warm.count == 12
    """,
    "torch.compile": """
        fast = torch.compile(model, backend="eager")
        for x, y in batches[:2]:
            optimizer.zero_grad()
            F.cross_entropy(fast(x.to(device)), y.to(device)).backward()
            optimizer.step()
    """,
    "torch.jit": """
        scripted = torch.jit.script(nn.Sequential(nn.Linear(4, 3), nn.Tanh())).to(device)
        optimizer = torch.optim.SGD(scripted.parameters(), lr=0.1)
        for x, y in batches[:2]:
            optimizer.zero_grad()
            F.cross_entropy(scripted(x.to(device)), y.to(device)).backward()
            optimizer.step()
    """,
    "torch.a penalty on the gradient, and spectral norm": """
        critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Tanh(), nn.Linear(4, 1)).to(device)
        optimizer = torch.optim.Adam(critic.parameters())
        for x, _ in batches[:2]:
            mixed = (x.to(device) * torch.rand(8, 1, device=device)).requires_grad_()
            score = critic(mixed)
            slope = torch.autograd.grad(outputs=score.sum(), inputs=mixed, create_graph=True)
            optimizer.zero_grad()
            (score.mean() + slope[0].square().sum()).backward()
            optimizer.step()
    """,
    "torch.checkpointed dropout": """
        from torch.utils.checkpoint import checkpoint
        for x, y in batches[:2]:
            optimizer.zero_grad()
            F.cross_entropy(checkpoint(model, x.to(device), use_reentrant=False), y.to(device)).backward()
            optimizer.step()
    """,
    "torch.a step that is split across methods": """
        class Base:
            def update(self):
                self.loss.backward()
        class Pair(Base):
            def feed(self, x, y):
                self.__x, self.y = x.to(device), y.to(device)
            def forward(self):
                self.scores = model(self.__x)
            def optimize(self):
                self.forward()
                self.loss = F.cross_entropy(self.scores, self.y) + self.__x.mean()
                optimizer.zero_grad()
                super().update()
                optimizer.step()
        pair = Pair()
        for x, y in batches:
            pair.feed(x, y)
            pair.optimize()
    """,
    "torch.a single step": """
        x, y = next(iter(torch.utils.data.DataLoader(batches, batch_size=None)))
        print(x.shape)
        loss = F.cross_entropy(model(x.to(device)), y)
        loss.backward()
        optimizer.step()
    """,
    "torch.a state that is carried and cut": """
        rnn, state = nn.LSTM(4, 3).to(device), None
        optimizer = torch.optim.SGD(rnn.parameters(), lr=0.1)
        for x, y in batches:
            state = state and tuple(part.detach() for part in state)
            out, state = rnn(x[:2].to(device), state)
            optimizer.zero_grad()
            F.cross_entropy(out, y[:2].to(device)).backward()
            optimizer.step()
    """,
}
ITEMS = ("outputs", "loss", "gradients", "weights after a step")


def checks(result):
    return [check for check in result.report["checks"] if check["item"] in ITEMS]


@pytest.fixture
def nb(nb):
    nb.run(SETUP)
    nb.port(START)
    return nb


@pytest.mark.parametrize("name", STEPS)
def test_a_step_matches(nb, name):
    if nb.attempt(f"import {name.partition('.')[0]}").error:
        pytest.skip(f"needs {name}")
    result = nb.port(STEPS[name], "--verify")
    assert [check["outcome"] for check in checks(result)] == ["matched"] * 4, checks(result)
    assert "cannot run on the CPU" not in result.output, result.report["notes"]
    nb.run("assert globals().get('check', lambda: True)()")


# The first unit is exactly at the kink of its ReLU, and on XLA a rounding error past it.
KINK = """
gate = nn.Linear(1, 16).to(device)
gate.weight.data.fill_(1), gate.bias.data.fill_(1), gate.bias.data[:1].fill_(-1)
optimizer = torch.optim.SGD(gate.parameters(), lr=0)
shares = torch.tensor([SHARE] + [1.0] * 15).to(device)
for _ in range(2):
    optimizer.zero_grad()
    hidden = gate(torch.ones(1, 1).to(device))
    ((hidden + 1e-7 * hidden.is_xla).relu() * shares).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(("share", "outcome"), [("0.05", "matched"), ("0.9", "not checked")])
def test_what_rounding_alone_does_is_not_called_a_difference(nb, share, outcome):
    gradients = checks(nb.port(KINK.replace("SHARE", share), "--verify"))[2]
    assert gradients["outcome"] == outcome and "ounding alone" in gradients["detail"], gradients
