import textwrap

import pytest

SETUP = """
import copy
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(4, 3)
layer = nn.Linear(3, 2)
wanted = layer(x).detach()


def on_xla(value, expected=None):
    assert value.device.type == "xla", value.device
    if expected is not None:
        torch.testing.assert_close(value.detach().cpu(), expected)
"""


@pytest.fixture
def repairs(new_shell):
    """The last cell or the check fails as it is, passes once ported, and passes again without portnb."""

    def run(rule, *cells, check, options=""):
        *earlier, cell = (textwrap.dedent(code) for code in cells)
        before, nb, after = new_shell(portnb=False), new_shell(), new_shell(portnb=False)
        for code in (SETUP, *earlier):
            before.run(code)
            nb.run(code)
        assert before.attempt(cell).error or before.attempt(check).error, "nothing was wrong"
        result = nb.port(cell, options)
        assert rule in result.rules, result.output
        ported = nb.cells()
        assert (error := nb.attempt(check).error) is None, f"{error}\n{result.output}"
        for code in (*ported, check):
            after.run(code)
        assert nb.port(result.source, options, fails=None).source == result.source
        return result

    return run


@pytest.fixture
def leaves_alone(nb):
    def run(cell):
        nb.run(SETUP)
        nb.run("import torch_xla\ndevice = torch_xla.device()")
        result = nb.port(cell)
        assert result.findings == [], result.output

    return run
