import pytest

SETUP = """
import torch, torch_xla
import torch_xla.debug.metrics as met
from torch import nn

device = torch_xla.device()
table = nn.Embedding(8, 4).to(device)
batches = [torch.randint(4, (2, 3)) for _ in range(40)]
"""


def indices(result):
    (check,) = [check for check in result.report["checks"] if check["item"] == "indices in range"]
    return check


@pytest.mark.parametrize("ending", ["torch_xla.sync()", "out.sum().item(); torch_xla.sync()"])
@pytest.mark.parametrize("bad", [True, False])
def test_ids_that_the_device_computes_are_checked_in_every_batch(nb, ending, bad):
    nb.run(f"{SETUP}batches[31][0, 0] += {4 * bad}")
    result = nb.port(f"for ids in batches:\n    out = table(ids.to(device) * 2)\n    {ending}", "--fix none")
    assert ("index-out-of-range" in result.rules, indices(result)["outcome"]) == (
        bad,
        ["matched", "differed"][bad],
    )
    assert indices(result)["detail"].startswith("40 of 40")


def test_no_step_gains_an_execution(nb, plain):
    cell = "for ids in batches:\n    out = table(ids.to(device) + 1)\n    torch_xla.sync()"
    count = "torch_xla.sync(wait=True); [met.counter_value(n) for n in ('UncachedCompile', 'CachedCompile')]"
    for shell in (nb, plain):
        shell.run(SETUP)
    nb.port(cell)
    plain.run(cell)
    assert nb.run(count).value == plain.run(count).value


def test_indices_that_no_sync_computes_are_not_called_matched(nb):
    nb.run(SETUP)
    result = nb.port("totals = [table(ids.to(device) + 1).sum().item() for ids in batches]")
    assert indices(result)["outcome"] == "not checked"
    result = nb.port("totals = [table(ids.to(device).view(-1)).sum().item() for ids in batches]")
    assert indices(result)["outcome"] == "matched"


def test_a_position_that_moves_on_in_place_is_no_false_alarm(nb):
    nb.run(SETUP + "at = torch.tensor([0]).to(device)")
    result = nb.port("for _ in range(8):\n    out = table(at)\n    at += 1\n    torch_xla.sync()")
    assert result.findings == []


def test_a_cell_that_stops_still_names_the_label(nb):
    nb.run(SETUP)
    result = nb.port("table(torch.tensor([8]).to(device))\nraise KeyError", fails=True)
    assert "index-out-of-range" in result.rules
    nb.run(
        "assert 'BackendSelect: registered at /dev/null' not in torch._C._dispatch_dump('aten::embedding')"
    )


def test_a_long_loop_keeps_few_indices_and_misses_none(nb):
    result = nb.port("""
        import gc, torch, torch_xla
        scores = torch.zeros(1, 3).to("xla")
        for step in range(300):
            labels = torch.tensor([7 if step == 95 else 1]).to("xla")
            loss = torch.nn.functional.cross_entropy(scores, labels)
            torch_xla.sync()
            if step == 299:
                held = sum(type(value) is torch.Tensor and value.is_xla for value in gc.get_objects())
    """)
    assert result.rules == ["index-out-of-range"] and "7" in result.said
    nb.run("assert held < 80, held")
