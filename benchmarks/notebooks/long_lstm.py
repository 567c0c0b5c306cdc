# An LSTM that classifies texts of 200 tokens.
# `STEPS` and `tick()`, which notes the time at which a step begins, come from benchmarks/workloads.py.
# ruff: noqa: E402, F821

# %% setup
import torch
import torch.nn.functional as F
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(500, 32)
        self.lstm = nn.LSTM(32, 64, batch_first=True)
        self.head = nn.Linear(64, 2)

    def forward(self, tokens):
        _, (last, _) = self.lstm(self.words(tokens))
        return self.head(last[0])


torch.manual_seed(0)
model = Classifier()
texts = torch.randint(500, (STEPS, 16, 200))
loader = [(tokens, tokens[:, -1] % 2) for tokens in texts]

# %% gpu
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = model.to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
results = []
for tokens, labels in loader:
    tick()
    optimizer.zero_grad()
    loss = F.cross_entropy(model(tokens.to(device)), labels.to(device))
    loss.backward()
    optimizer.step()
    results.append(loss.item())

# %% careful
import torch_xla

device = torch_xla.device()
model = model.to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
results = []
for tokens, labels in loader:
    tick()
    optimizer.zero_grad()
    loss = F.cross_entropy(model(tokens.to(device)), labels.to(device))
    loss.backward()
    optimizer.step()
    torch_xla.sync()
    results.append(loss.item())

# %% reference
import torch_xla
from torch_xla.experimental.scan import scan

device = torch_xla.device()
model = model.to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def cell(carry, gates):
    h, c, weight = carry
    i, f, g, o = (gates + h @ weight.T).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    h = o.sigmoid() * c.tanh()
    return (h, c, weight), h.sum()


results, lstm = [], model.lstm
for tokens, labels in loader:
    tick()
    optimizer.zero_grad()
    gates = model.words(tokens.T.to(device)) @ lstm.weight_ih_l0.T + lstm.bias_ih_l0 + lstm.bias_hh_l0
    zeros = torch.zeros(16, 64, device=device, requires_grad=True)
    (last, _, _), _ = scan(cell, (zeros, zeros.clone(), lstm.weight_hh_l0), gates, is_fn_pure=True)
    loss = F.cross_entropy(model.head(last), labels.to(device))
    loss.backward()
    optimizer.step()
    torch_xla.sync()
    results.append(loss.item())
