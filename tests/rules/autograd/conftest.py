import pytest

START = """
import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
w, x = torch.randn(3, 3, requires_grad=True), torch.randn(4, 3)
"""


@pytest.fixture
def repair(new_shell):
    """Port a cell that fails, and compare `result` with that of a correct cell: live, and without portnb."""

    def run(cell, correct, result="w.grad", setup="", options="", error=""):
        nb, plain = new_shell(), new_shell(portnb=False)
        for shell in (nb, plain):
            shell.run(START)
            shell.run(setup or "pass")
        assert error is None or error in plain.attempt(cell).error
        for source in (START, setup or "pass", correct):
            plain.run(source)
        wanted = plain.run(f"{result}.flatten().tolist()").value
        check = f"torch.testing.assert_close({result}.flatten().tolist(), {wanted}, atol=1e-4, rtol=1e-3)"
        ported = nb.port(cell, options)
        for source in nb.cells():
            plain.run(source)
        plain.run(check)
        nb.run(check)
        ported.shell = nb
        return ported

    return run


@pytest.fixture
def started(nb):
    nb.run(START)
    return nb
