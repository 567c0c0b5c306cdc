# A CNN with BatchNorm, trained with momentum, that counts its accuracy.
# `STEPS` and `tick()`, which notes the time at which a step begins, come from benchmarks/workloads.py.
# ruff: noqa: E402, F821

# %% setup
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
pictures = torch.randn(STEPS * 16, 3, 16, 16)
loader = DataLoader(TensorDataset(pictures, pictures.mean((2, 3)).argmax(1)), batch_size=16)


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())


model = nn.Sequential(block(3, 8), block(8, 16), nn.Flatten(), nn.Linear(256, 3))

# %% gpu
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = model.to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
results, correct = [], 0
model.train()
for images, labels in loader:
    tick()
    images, labels = images.to(device), labels.to(device)
    optimizer.zero_grad()
    outputs = model(images)
    loss = F.cross_entropy(outputs, labels)
    loss.backward()
    optimizer.step()
    results.append(loss.item())
    correct += (outputs.argmax(1) == labels).sum().item()

# %% accelerate
from accelerate import Accelerator

accelerator = Accelerator()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
results, correct = [], 0
model.train()
for images, labels in loader:
    tick()
    optimizer.zero_grad()
    outputs = model(images)
    loss = F.cross_entropy(outputs, labels)
    accelerator.backward(loss)
    optimizer.step()
    results.append(loss.item())
    correct += (outputs.argmax(1) == labels).sum().item()

# %% reference
import torch_xla

device = torch_xla.device()
model = model.to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def step(images, labels):
    optimizer.zero_grad()
    outputs = model(images)
    loss = F.cross_entropy(outputs, labels)
    loss.backward()
    optimizer.step()
    return loss.detach(), (outputs.argmax(1) == labels).sum()


results, correct = [], 0
for images, labels in loader:
    tick()
    loss, hits = step(images.to(device), labels.to(device))
    torch_xla.sync()
    results.append(loss.item())
    correct += hits.item()
for (_, norm, _), values in zip(model[:2], (16 * 8 * 8, 16 * 4 * 4), strict=True):
    norm.running_var += (norm.running_var - 0.9**STEPS) / (values - 1)  # XLA tracks it over n, and not n - 1
