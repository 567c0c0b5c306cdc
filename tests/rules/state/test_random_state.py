"""Code that seeds, saves or restores the CPU's generator gets the same behaviour from the device's."""

import pytest

SETUP = """
import torch, torch_xla
import torch.nn.functional as F
from torch import nn

ones = torch.ones(64).to(WHERE)
"""
CELLS = {
    "a restored state replays a mask": """
state = torch.get_rng_state()
first = F.dropout(ones).cpu()
torch.set_rng_state(state)
holds = first.equal(F.dropout(ones).cpu())
""",
    "so does one from a file, and the CPU's stream is as it was": """
torch.manual_seed(0)
torch.save(torch.get_rng_state(), "state.pt")
drawn, first = torch.rand(1).item(), F.dropout(ones).cpu()
torch.set_rng_state(torch.load("state.pt"))
holds = torch.rand(1).item() == drawn and first.equal(F.dropout(ones).cpu()) and round(drawn, 4) == 0.4963
""",
    "and a copy of one, across a sync": """
F.dropout(ones)
state = torch.get_rng_state().clone().tolist()
torch_xla.sync()
first = F.dropout(ones).cpu(), torch.randn(3, dtype=torch.float64)
torch.set_rng_state(torch.ByteTensor(state))
torch_xla.sync()
holds = first[0].equal(F.dropout(ones).cpu()) and first[1].equal(torch.randn(3, dtype=torch.float64))
""",
    "a fork on a stack": """
import contextlib
with contextlib.ExitStack() as stack:
    stack.enter_context(torch.random.fork_rng())
    first = F.dropout(ones).cpu()
holds = first.equal(F.dropout(ones).cpu())
""",
    "a method draws": """
def sample():
    torch.manual_seed(3)
    return ones.multinomial(20, True).cpu()
holds = sample().equal(sample())
""",
    "code out of sight draws": """
noise, drop = eval("lambda x: torch.randn(9, device=x.device), lambda x: x.clone().bernoulli_(0.5)")
torch.manual_seed(3)
first = noise(ones).cpu(), drop(ones).cpu()
torch.manual_seed(3)
holds = first[0].equal(noise(ones).cpu()) and first[1].equal(drop(ones).cpu())
""",
    "a fork leaves the stream alone": """
with torch.random.fork_rng():
    first = F.dropout(ones).cpu()
holds = first.equal(F.dropout(ones).cpu())
""",
    "a seed in a fork repeats nothing outside it": """
inside, outside = [], []
for epoch in range(3):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        inside.append(F.dropout(ones).cpu())
    outside.append(F.dropout(ones).cpu())
holds = inside[1].equal(inside[2]) and not outside[1].equal(outside[2])
""",
    "nor does one between a save and a restore": """
inside, outside = [], []
for epoch in range(3):
    state = torch.get_rng_state()
    torch.manual_seed(1)
    inside.append(F.dropout(ones).cpu())
    torch.set_rng_state(state)
    outside.append(F.dropout(ones).cpu())
holds = inside[1].equal(inside[2]) and not outside[1].equal(outside[2])
""",
    "noise that is drawn in place can be taken back": """
def perturb(weight, scale):
    torch.manual_seed(3)
    weight.add_(torch.empty_like(weight).normal_(), alpha=scale)
perturb(ones, 1)
perturb(ones, -1)
holds = (ones - 1).abs().max().item() < 1e-5
""",
    "an initialiser on the device follows the seed": """
def made():
    torch.manual_seed(3)
    return nn.init.xavier_uniform_(ones.view(8, 8).clone()).cpu()
holds = made().equal(made())
""",
}


@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_the_device_follows(new_shell, cell):
    nb, plain = new_shell(), new_shell(portnb=False)
    plain.run(f"{SETUP.replace('WHERE', repr('cpu'))}{cell}assert holds")
    setup = SETUP.replace("WHERE", repr("xla"))
    plain.run(f"{setup}{cell}assert not holds")
    nb.run(setup)
    result = nb.port(cell)
    assert "device-seed" in result.rules
    nb.run("assert holds")
    plain.run(f"{setup}{result.source}\nassert holds")
    assert nb.port(result.source).source == result.source


def test_a_state_that_an_earlier_cell_saved(ported):
    save, _, rest = CELLS["a restored state replays a mask"].strip().partition("\n")
    ported(SETUP.replace("WHERE", repr("xla")) + save, rest, check="assert holds")


def test_draws_on_the_cpu_are_left_alone(nb):
    nb.run(SETUP.replace("WHERE", repr("xla")))
    result = nb.port("""
        torch.manual_seed(1)
        state = torch.get_rng_state()
        weight = nn.init.normal_(torch.empty(64)).uniform_()
        total = ones + weight.to(ones.device)
    """)
    assert result.findings == []


def test_states_that_are_only_compared_stay_equal(nb):
    nb.run(SETUP.replace("WHERE", repr("xla")))
    nb.port("""
        dropped = F.dropout(ones)
        before = torch.get_rng_state()
        torch_xla.sync()
        assert torch.equal(before, torch.get_rng_state())
    """)


def test_a_state_that_is_restored_in_a_later_cell(ported):
    first = 'state = torch.get_rng_state()\nfirst = eval("F.dropout")(ones).cpu()'
    second = "torch.set_rng_state(state)\nholds = first.equal(F.dropout(ones).cpu())"
    ported(SETUP.replace("WHERE", repr("xla")), first, second, check="assert holds")
