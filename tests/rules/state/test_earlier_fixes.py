"""The user's code meets what an earlier fix has put into the notebook."""

import textwrap

import pytest

SETUP = "import torch, torch_xla\nfrom torch import nn\ntorch.manual_seed(0)\ndevice = {!r}\n"
TRAIN = """
    model = nn.Sequential(nn.Embedding(5, 2, sparse=True)).apply(start).to(device)
    optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.1)
    for ids in ([0, 0, 1], [2, 3, 3]):
        optimizer.zero_grad()
        model(torch.tensor(ids).to(device)).pow(2).sum().backward()
        optimizer.step()
    got = model[0].weight.sum().item(), model.apply(start)[0].weight.sum().item()
"""
SCORE = """
    import numpy as np
    def score(values):
        return [np.asarray(values).sum()]
    score(torch.ones(2).to(device))
"""


@pytest.fixture
def rules_of(nb, new_shell):
    """Ports cells. `got` must be the CPU's, at once and in the ported notebook. Returns the rules that fired."""

    def port(earlier, *cells):
        cells, show = list(map(textwrap.dedent, cells)), "[round(float(part), 4) for part in got]"
        wanted = new_shell(portnb=False).run("\n".join([SETUP.format("cpu") + earlier, *cells, show])).value
        nb.run(SETUP.format("xla") + earlier)
        rules = [rule for cell in cells for rule in nb.port(cell).rules]
        assert nb.run(show).value == wanted
        assert new_shell(portnb=False).run("\n".join([*nb.cells(), show])).value == wanted
        return rules

    return port


@pytest.mark.parametrize(
    ("test", "is_exact"),
    [
        ("type(layer) == nn.Embedding", True),
        ("type(layer) in KINDS", True),
        ("KINDS.get(layer.__class__)", True),
        ("layer.__class__.__name__ == 'Embedding'", True),
        ("isinstance(layer, nn.Embedding) and type(layer) is not nn.Linear", False),
        ("type(layer).__name__.find('Embedding') != -1", True),
    ],
)
def test_an_initialisation_still_finds_a_layer_that_has_a_new_class(rules_of, test, is_exact):
    start = (
        f"KINDS = {{nn.Embedding: 1}}\ndef start(layer):\n    if {test}:\n        nn.init.ones_(layer.weight)"
    )
    rules = rules_of(start, TRAIN)
    assert "sparse-gradient" in rules and rules.count("exact-type") == is_exact


def test_a_later_cell_still_finds_it(rules_of):
    pool = "model = nn.Sequential(nn.MaxPool2d(2, dilation=2)).to(device)"
    assert rules_of("", pool, "got = [type(model[0]) is nn.MaxPool2d]") == ["layer-differs", "exact-type"]


@pytest.mark.parametrize("line", ["def to_cpu(value): return value.argmax().cpu()", "to_cpu = True"])
def test_a_later_cell_may_take_a_pasted_name(rules_of, line):
    again = f"{line}\ngot = score(torch.ones(3).to(device))"
    assert rules_of("", SCORE, again) == ["host-conversion", "name-reused"]


def test_a_pasted_name_that_no_function_calls_is_free(rules_of):
    save = "model = nn.Linear(2, 2).to(device)\ntorch.save(model.state_dict(), 'model.pt')"
    assert rules_of("", save, "def cpu_pickle(n): return [n]\ngot = cpu_pickle(3)") == ["portable-checkpoint"]
