import re
import textwrap

import pytest

IMPORTS = """
import random
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
def same(got, wanted):
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4, check_device=False)
def drawn(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    return [node.op for node in EventAccumulator(folder).Reload().Graph().node]
"""


@pytest.fixture
def started(new_shell):
    """Makes a shell that has run the usual imports and an earlier cell."""

    def start(setup="pass", portnb=True):
        shell = new_shell(portnb)
        shell.run(IMPORTS)
        shell.run(setup)
        return shell

    return start


@pytest.fixture
def repaired(started, new_shell):
    """Sees a cell fail or go wrong, ports it, and checks it in the kernel and without portnb."""

    def repair(setup, cell, check, *, error, rules, options=""):
        broken = started(setup, portnb=False)
        failure = broken.attempt(cell).error or broken.attempt(check).error
        assert re.search(error, failure or "", re.DOTALL), failure
        nb = started(setup)
        result = nb.port(cell, options)
        assert (result.rules, result.status) == (rules, "repaired"), result.output
        assert {check["outcome"] for check in result.report["checks"]} == {"matched"}, result.output
        nb.run("import portnb; assert portnb.last_report().findings[-1].graphs.after[0].nodes")
        notebook, plain = nb.cells(), new_shell(portnb=False)
        nb.run(check)
        for source in [*notebook, check]:
            plain.run(source)
        again = new_shell()
        for source in notebook[:-1]:
            again.run(source)
        assert again.port(notebook[-1], options).rules == []
        result.shell = nb
        return result

    return repair


@pytest.fixture
def left_alone(started):
    def port(cell):
        result = started().port(cell)
        assert (result.status, result.source.strip()) == ("clean", textwrap.dedent(cell).strip()), (
            result.output
        )

    return port
