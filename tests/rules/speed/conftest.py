import ast
import re
import textwrap
from dataclasses import dataclass

import pytest

SETUP = """
import torch
import torch.nn.functional as F
from torch import nn
import torch_xla

def new(*sizes):
    torch.manual_seed(0)
    return nn.Linear(*(sizes or (4, 3)))

torch.manual_seed(1)
batches = [(torch.randn(8, 4), torch.randint(3, (8,))) for _ in range(8)]
"""
COUNTS = """
import torch_xla.debug.metrics as met
count = lambda name: met.counter_value(name) or 0
moved = [name for name in met.executed_fallback_ops() if name != "aten::_local_scalar_dense"]
count("UncachedCompile"), count("UncachedCompile") + count("CachedCompile"), count("MarkStep"), moved
"""
NUMBER = re.compile(r"-?\d+\.?\d*(?:e-?\d+)?")


@dataclass
class Ported:
    """A cell's report, and what the ported source cost in a shell without portnb."""

    result: object
    compiles: int
    executions: int
    syncs: int
    fallbacks: list


def assert_same_output(got, wanted):
    assert NUMBER.sub("#", got) == NUMBER.sub("#", wanted)
    numbers = [[float(number) for number in NUMBER.findall(text)] for text in (got, wanted)]
    assert numbers[1], "the cell must print something to compare"
    assert numbers[0] == pytest.approx(numbers[1], rel=1e-3, abs=2e-4)


@pytest.fixture
def xla(nb):
    """A shell with portnb, some data, and `device` on XLA."""
    nb.run(SETUP + "device = torch_xla.device()")
    return nb


@pytest.fixture
def port(xla, new_shell):
    """Ports a cell. As it runs, and again without portnb, it must print what it did on the CPU."""

    def run(cell, options=""):
        cell, host, plain = textwrap.dedent(cell), new_shell(portnb=False), new_shell(portnb=False)
        host.run(SETUP + "device = 'cpu'")
        wanted = host.run(cell.replace("torch_xla.sync()", "pass")).output
        result = xla.port(cell, f"--quiet {options}")
        print(result.source, result.said, sep="\n")
        assert_same_output(result.output, wanted)
        plain.run(SETUP + "device = torch_xla.device()")
        assert_same_output(plain.run(result.source).output, wanted)
        assert xla.port(result.source, options).source == result.source
        return Ported(result, *ast.literal_eval(plain.run(COUNTS).value))

    return run
