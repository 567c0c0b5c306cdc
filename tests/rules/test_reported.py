"""Beside tests/cases/reported: other forms of those failures, and similar code that must be left alone."""

import pytest

SETUP = """
import os
import numpy as np
import torch, torch_xla
import torch_xla.distributed.parallel_loader as pl
from torch import nn
from torch.utils.checkpoint import checkpoint

device = torch_xla.device()
x = torch.randn(2, 3)

class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2
"""
LEFT_ALONE = {
    "a loader for each epoch": """
        for epoch in range(2):
            for rows in pl.ParallelLoader([x], [device]).per_device_loader(device):
                total = rows.sum()
    """,
    "today's autograd function": "y = Gate.apply(x)",
    "a trace that is not saved": "traced = torch.jit.trace(lambda a: Gate.apply(a), x)",
    "a checkpoint that is not traced": "y = checkpoint(torch.tanh, x, use_reentrant=False)",
    "an example of one with fixed sizes": "program = torch.export.export(nn.Linear(3, 1), (x[:1],))",
}
NOT_REPAIRED = {
    "a variable that is read": "name = os.environ.pop('TPU_WORKER_NAME')",
    "an array that leaves the model": """
        class Net(nn.Module):
            def forward(self, x):
                return x * np.median(x.numpy())
        torch.export.export(Net(), (x,))
    """,
}


@pytest.mark.parametrize("cell", LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_similar_code_is_left_alone(nb, cell):
    nb.run(SETUP)
    assert not [finding for finding in nb.port(cell).findings if finding["fix"]]


@pytest.mark.parametrize("cell", NOT_REPAIRED.values(), ids=NOT_REPAIRED)
def test_a_similar_error_arrives(nb, cell):
    nb.run(SETUP)
    assert nb.port(cell, fails=True).status == "failed"


def test_a_legacy_function_from_an_earlier_cell_saves_its_tensors(nb):
    nb.run(SETUP)
    nb.run("""
        class Square(torch.autograd.Function):
            def __init__(self, scale):
                super().__init__()
                self.scale = scale
            def forward(self, a):
                self.save_for_backward(a)
                return a * a * self.scale
            def backward(self, gradient):
                return 2 * self.scale * self.saved_tensors[0] * gradient
    """)
    assert nb.port("square = Square(3)\nsquare(square(x.requires_grad_())).sum().backward()").rules == [
        "legacy-function"
    ]
    nb.run("torch.testing.assert_close(x.grad, 108 * x.detach() ** 3)")


def test_a_legacy_function_keeps_what_its_calls_store(nb):
    nb.run(SETUP)
    nb.port("""
        class Reverse(torch.autograd.Function):
            def __init__(self):
                self.calls = 0
            def forward(self, a):
                self.calls += 1
                return a * 1.0
            def backward(self, gradient):
                self.strength = self.calls / 10
                return -self.strength * gradient
        reverse, w = Reverse(), torch.ones((), requires_grad=True)
        for _ in range(3):
            reverse(w).backward()
    """)
    nb.run("torch.testing.assert_close((w.grad.item(), reverse.strength), (-0.6, 0.3), atol=1e-6, rtol=0)")


def test_a_pointwise_numpy_function_is_exported(nb):
    nb.run(SETUP)
    nb.port("""
        class Net(nn.Module):
            def forward(self, x):
                return torch.from_numpy(np.tanh(x.numpy())) + 1
        program = torch.export.export(Net(), (x,))
    """)
    nb.run("torch.testing.assert_close(program.module()(x * 2), (x * 2).tanh() + 1)")


def test_an_op_that_xla_lacks_is_offered_the_host_with_lines_that_show_it(nb, plain):
    nb.run(SETUP)
    cell = "y = torch.nn.functional.pad(x.to(device)[None], (-1, 1), mode='reflect').cpu()"
    offered = nb.port(cell, fails=True)
    assert (offered.rules, offered.status) == (
        ["fails-on-xla"],
        "offered",
    ) and "float32 (1, 2, 3)" in offered.said
    assert plain.attempt(offered.said.split("`")[-2]).error
    nb.port(cell, "--fix all")
    nb.run("torch.testing.assert_close(y, torch.nn.functional.pad(x[None], (-1, 1), mode='reflect'))")


def test_a_call_that_fails_on_the_cpu_too_is_not_blamed_on_the_device(nb):
    nb.run(SETUP)
    result = nb.port("torch.nn.functional.one_hot(x.to(device), 3)", fails=True)
    assert result.status == "failed" and "not the device's" in result.said
