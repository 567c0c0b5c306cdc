# A small causal transformer, with a schedule, clipping, and a loss that skips padding.
# `STEPS` and `tick()`, which notes the time at which a step begins, come from benchmarks/workloads.py.
# ruff: noqa: E402, F821

# %% setup
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class LanguageModel(nn.Module):
    def __init__(self, words=100, width=64, context=32):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(context, width)
        self.layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, words)

    def forward(self, tokens):
        places = torch.arange(tokens.shape[1], device=tokens.device)
        future = places[None] > places[:, None]
        return self.head(self.layer(self.words(tokens) + self.places(places), src_mask=future))


torch.manual_seed(0)
model = LanguageModel()
text = torch.randint(1, 100, (STEPS * 8, 33))
text[torch.arange(33) > torch.randint(16, 33, (len(text), 1))] = 0
loader = DataLoader(TensorDataset(text[:, :-1], text[:, 1:]), batch_size=8)

# %% gpu
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = model.to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
results = []
for index, (tokens, targets) in enumerate(loader):
    tick()
    tokens, targets = tokens.to(device), targets.to(device)
    scores = model(tokens)
    real = targets != 0
    loss = F.cross_entropy(scores[real], targets[real])
    if index % 10 == 0:
        results.append(loss.item())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()

# %% accelerate
from accelerate import Accelerator

accelerator = Accelerator()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
results = []
for index, (tokens, targets) in enumerate(loader):
    tick()
    scores = model(tokens)
    real = targets != 0
    loss = F.cross_entropy(scores[real], targets[real])
    if index % 10 == 0:
        results.append(loss.item())
    optimizer.zero_grad()
    accelerator.backward(loss)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()

# %% reference
import torch_xla

device = torch_xla.device()
model = model.to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)


def step(tokens, targets):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten(), ignore_index=0)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.detach()


results = []
for index, (tokens, targets) in enumerate(loader):
    tick()
    loss = step(tokens.to(device), targets.to(device))
    schedule.step()
    torch_xla.sync()
    if index % 10 == 0:
        results.append(loss.item())
