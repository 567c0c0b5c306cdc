# An MLP classifier, trained with Adam.
# `STEPS` and `tick()`, which notes the time at which a step begins, come from benchmarks/workloads.py.
# ruff: noqa: E402, F821

# %% setup
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features = torch.randn(STEPS * 64, 128)
loader = DataLoader(TensorDataset(features, features[:, :10].argmax(1)), batch_size=64)
model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))

# %% gpu
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = model.to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
results = []
for x, y in loader:
    tick()
    x, y = x.to(device), y.to(device)
    loss = F.cross_entropy(model(x), y)
    results.append(loss.item())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

# %% accelerate
from accelerate import Accelerator

accelerator = Accelerator()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
results = []
for x, y in loader:
    tick()
    loss = F.cross_entropy(model(x), y)
    results.append(loss.item())
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()

# %% reference
import torch_xla

device = torch_xla.device()
model = model.to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def step(x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.detach()


results = []
for x, y in loader:
    tick()
    loss = step(x.to(device), y.to(device))
    torch_xla.sync()
    results.append(loss.item())
