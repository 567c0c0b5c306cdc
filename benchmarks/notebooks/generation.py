# Greedy text generation with a small causal transformer.
# `STEPS` and `tick()`, which notes the time at which a step begins, come from benchmarks/workloads.py.
# ruff: noqa: E402, F821

# %% setup
import torch
import torch.nn.functional as F
from torch import nn


class LanguageModel(nn.Module):
    def __init__(self, words=100, width=64, context=STEPS + 4):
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
prompt = torch.tensor([[5, 9, 2, 14]])

# %% gpu
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = model.to(device).eval()


@torch.no_grad()
def generate(tokens, count):
    for _ in range(count):
        tick()
        best = model(tokens)[:, -1].argmax(-1, keepdim=True)
        tokens = torch.cat([tokens, best], dim=1)
    return tokens


results = generate(prompt.to(device), STEPS).tolist()[0]

# %% accelerate
from accelerate import Accelerator

accelerator = Accelerator()
device = accelerator.device
model = accelerator.prepare(model).eval()


@torch.no_grad()
def generate(tokens, count):
    for _ in range(count):
        tick()
        best = model(tokens)[:, -1].argmax(-1, keepdim=True)
        tokens = torch.cat([tokens, best], dim=1)
    return tokens


results = generate(prompt.to(device), STEPS).tolist()[0]

# %% reference
import torch_xla

device = torch_xla.device()
model = model.to(device).eval()


@torch.no_grad()
def step(tokens, last):
    best = model(tokens[:, :-1]).index_select(1, last).argmax(-1)
    following = last + 1
    return tokens.index_copy(1, following, best), following


tokens, last = F.pad(prompt, (0, STEPS)).to(device), torch.tensor([prompt.shape[1] - 1]).to(device)
for _ in range(STEPS):
    tick()
    tokens, last = step(tokens, last)
    torch_xla.sync()
results = tokens.tolist()[0]
