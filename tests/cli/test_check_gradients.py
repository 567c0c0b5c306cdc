"""The faults of differentiation and tracing that are certain from source."""

import pytest

TRAINS = "import torch_xla\ntable = torch.nn.Embedding(4, 2{}).to('xla')\ntable(ids).sum().backward()"
TRACES = """
class Net(torch.nn.Module):
    def __init__(self):
        self.layers = [torch.nn.Linear(2, 2) for _ in range(2)]
        {}
torch.jit.trace(Net(), x)
"""
UPDATE = "w -= 0.1 * w.grad"


@pytest.mark.parametrize(
    ("rule", "faulty", "correct"),
    [
        (
            "integer-gradient",
            "w = torch.tensor([[1, -2]], requires_grad=True)",
            "w = torch.tensor([[1, -2.0]], requires_grad=True)",
        ),
        (
            "layers-in-plain-list",
            TRACES.format(""),
            TRACES.format("self.net = torch.nn.Sequential(*self.layers)"),
        ),
        ("leaf-changed", UPDATE, f"with torch.no_grad():\n    {UPDATE}"),
        ("sparse-gradient", TRAINS.format(", sparse=True"), TRAINS.format("")),
    ],
)
def test_found_without_running(save, portnb, rule, faulty, correct):
    assert portnb("check", save("import torch", faulty, "x = 1"))[1].count(f"[{rule}]") == 1
    assert f"[{rule}]" not in portnb("check", save("import torch", correct))[1]
