"""A TPU's rounding on XLA's CPU backend, and training cells to verify under it: right ones, and wrong ones.

A TPU rounds the inputs of each matrix product and convolution to bfloat16, forward and backward, and sums in float32.
"""

EMULATION = """
import os
os.environ["XLA_FLAGS"] += " --xla_allow_excess_precision=false"  # or XLA leaves the rounding out
import torch, torch_xla, torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
import portnb.targets.xla

class Rounding(TorchDispatchMode):
    factors = dict(mm=(0, 1), bmm=(0, 1), mv=(0, 1), addmm=(1, 2), baddbmm=(1, 2), convolution=(0, 1),
                   convolution_backward=(0, 1, 2))
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        places = self.factors.get(op.overloadpacket.__name__, ())
        args = [x.bfloat16().to(x.dtype) if i in places and x.is_xla else x for i, x in enumerate(args)]
        return op(*args, **(kwargs or {}))

Rounding.__module__ = "torch"  # it stands for the device, and is none of the notebook's code
portnb.targets.xla.rounding = Rounding().__enter__()  # torch crashes unless something else holds it
portnb.targets.xla.describe = lambda: ("xla:0", "This is a TPU.")
device = torch_xla.device()
square = torch.randn(16, 16)
product = (square.to(device) @ square.to(device)).cpu()
assert (product - square @ square).abs().max() > 1e-3
torch.testing.assert_close(product, square.bfloat16().float() @ square.bfloat16().float())
"""
MODELS = """
class Residual(nn.Sequential):
    def forward(self, x):
        return F.relu(x + super().forward(x))

class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.randn(64, 32) / 6), nn.Parameter(torch.randn(10, 64) / 8)
    def forward(self, x):
        return F.linear(F.relu(F.linear(x, self.first)), self.second)

class Last(nn.Module):
    def forward(self, x):
        return (x[0] if isinstance(x, tuple) else x)[:, -1]
"""
# Each has its model, a batch of inputs, and its optimizer.
WORKLOADS = {
    "MLP": (
        "nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 128), nn.ReLU(),"
        " nn.Linear(128, 10))",
        "torch.randn(32, 32)",
        "Adam(model.parameters(), 1e-3)",
    ),
    "CNN": (
        "nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3), nn.ReLU(),"
        " nn.Flatten(), nn.Linear(144, 10))",
        "torch.randn(32, 1, 12, 12)",
        "SGD(model.parameters(), 0.05, momentum=0.9)",
    ),
    "ResNet": (
        "nn.Sequential(nn.Conv2d(3, 8, 3), *(Residual(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(),"
        " nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)) for _ in range(2)), nn.Flatten(), nn.Linear(288, 10))",
        "torch.randn(32, 3, 8, 8)",
        "AdamW(model.parameters(), 1e-3)",
    ),
    "Transformer": (
        "nn.Sequential(nn.Embedding(50, 32), nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), Last(),"
        " nn.Linear(32, 10))",
        "torch.randint(50, (32, 8))",
        "AdamW(model.parameters(), 1e-3)",
    ),
    "LSTM": (
        "nn.Sequential(nn.LSTM(8, 16, batch_first=True), Last(), nn.Linear(16, 10))",
        "torch.randn(32, 4, 8)",
        "RMSprop(model.parameters(), 1e-3)",
    ),
    "functional": ("Functional()", "torch.randn(32, 32)", "Adam(model.parameters(), 1e-3)"),
}
_CELL = """
torch.manual_seed({seed})
model = {0}.to(device)
optimizer = torch.optim.{2}
for x, y in [({1}, torch.randint(10, (32,))) for _ in range(2)]:
    x, y = x.to(device), y.to(device)
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    torch_xla.sync()
"""
# Each edit changes what the step does on XLA alone, as a wrong port would.
FAULTS = {
    "shifted labels": ("model(x), y", "model(x), y.roll(int(y.is_xla))"),
    "a scaled loss": ("loss.backward()", "(loss * (1.1 if y.is_xla else 1)).backward()"),
    "a dropped example": ("model(x), y)", "model(x), y, reduction='none')[int(y.is_xla):].mean()"),
    "kept gradients": ("optimizer.zero_grad()", "y.is_xla or optimizer.zero_grad()"),
    "another rate": ("optimizer.step()", "optimizer.param_groups[0]['lr'] *= 1 + y.is_xla / 4\n    optimizer.step()"),
    "a lost gradient": ("optimizer.step()", "next(model.parameters()).grad.mul_(1 - y.is_xla)\n    optimizer.step()"),
}  # fmt: skip


def outcome(shell, workload, seed, fault=None):
    """Of `--verify`: differed, matched if all four of its checks did, or not checked."""
    cell = _CELL.format(*WORKLOADS[workload], seed=seed)
    result = shell.port(cell.replace(*FAULTS[fault]) if fault else cell, "--verify --fix none")
    items = ("outputs", "loss", "gradients", "weights after a step")
    checks = [check for check in result.report["checks"] if check["item"] in items]
    worst = min(checks, key=lambda check: ("differed", "not checked", "matched").index(check["outcome"]))
    return worst["outcome"], f"{worst['item']}: {worst['detail']}"


def prepare(shell):
    shell.run(EMULATION)
    shell.run(MODELS)
    return shell
