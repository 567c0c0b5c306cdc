# An LSTM that classifies sequences of varying length. It averages over the real tokens only.
# `STEPS` and `tick()`, which notes the time at which a step begins, come from benchmarks/workloads.py.
# ruff: noqa: E402, F821

# %% setup
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 16)
        self.lstm = nn.LSTM(16, 32, batch_first=True)
        self.head = nn.Linear(32, 2)

    def forward(self, tokens):
        real = (tokens != 0).unsqueeze(-1)
        states, _ = self.lstm(self.words(tokens))
        return self.head((states * real).sum(1) / real.sum(1))


torch.manual_seed(0)
model = Classifier()
sentences = [torch.randint(1, 50, (length,)) for length in torch.randint(2, 9, (STEPS * 4,)).tolist()]
examples = [(sentence, int(sentence[0] % 2)) for sentence in sentences]


def collate(items):
    rows, labels = zip(*items, strict=True)
    tokens = pad_sequence(rows, batch_first=True)
    return tokens, torch.tensor(labels)


loader = DataLoader(examples, batch_size=4, collate_fn=collate)

# %% gpu
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = model.to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
results = []
for tokens, labels in loader:
    tick()
    tokens, labels = tokens.to(device), labels.to(device)
    optimizer.zero_grad()
    loss = F.cross_entropy(model(tokens), labels)
    loss.backward()
    optimizer.step()
    results.append(loss.item())

# %% accelerate
from accelerate import Accelerator

accelerator = Accelerator()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
results = []
for tokens, labels in loader:
    tick()
    optimizer.zero_grad()
    loss = F.cross_entropy(model(tokens), labels)
    accelerator.backward(loss)
    optimizer.step()
    results.append(loss.item())

# %% reference
import torch_xla

device = torch_xla.device()
model = model.to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def collate_to_8(items):
    tokens, labels = collate(items)
    return F.pad(tokens, (0, 8 - tokens.shape[1])), labels


def step(tokens, labels):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(tokens), labels)
    loss.backward()
    optimizer.step()
    return loss.detach()


loader = DataLoader(examples, batch_size=4, collate_fn=collate_to_8)
results = []
for tokens, labels in loader:
    tick()
    loss = step(tokens.to(device), labels.to(device))
    torch_xla.sync()
    results.append(loss.item())
