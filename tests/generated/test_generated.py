"""A sample of generated notebooks, and checks that the comparison sees what it should."""

from dataclasses import replace

import pytest
from shells import HAS_XLA

from generated.generator import FRAGMENTS, generate
from generated.misleading import misleading
from generated.restyled import restyled, run_again
from generated.runner import ACCEPTABLE, differences, execute, judge, same_text

needs_xla = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")


@needs_xla
@pytest.mark.parametrize("seed", range(12))
def test_port_agrees_with_the_cpu_or_stops(seed):
    notebook = generate(seed)
    verdict = judge(notebook)
    assert verdict.outcome in ACCEPTABLE, f"{verdict.outcome}: {verdict.detail}\n\n{notebook}"


@needs_xla
@pytest.mark.parametrize("seed", range(12, 16))
def test_names_comments_and_syntax_change_no_result(seed):
    notebook = misleading(restyled(generate(seed), seed), seed)
    verdict = judge(notebook)
    assert verdict.outcome in ACCEPTABLE, f"{verdict.outcome}: {verdict.detail}\n\n{notebook}"


@needs_xla
@pytest.mark.parametrize("seed", range(16, 18))
def test_cells_that_run_twice_give_what_they_would_on_the_cpu(seed):
    notebook = run_again(generate(seed), seed)
    verdict = judge(notebook)
    assert verdict.outcome in ACCEPTABLE, f"{verdict.outcome}: {verdict.detail}\n\n{notebook}"


def test_every_fragment_is_used_and_gives_valid_python():
    used = set()
    for seed in range(1000):
        notebook = generate(seed)
        used.update(notebook.features)
        for cell in notebook.cells:
            compile(cell.source, f"seed {seed}", "exec")
    assert used >= FRAGMENTS.keys()


def test_each_kind_of_difference_is_found():
    source = """
import numpy, torch
class Holder: pass
holder = Holder()
holder.items = {"weights": [torch.tensor([1.0, VALUE])]}
array, rounded = numpy.array([VALUE]), 1 + VALUE * 1e-7
leaf = torch.ones(1, requires_grad=True)
(leaf * VALUE).backward()
print(f"log: {VALUE:.4f}")
torch.save(torch.tensor(VALUE), "saved.pt")
"""
    notebook = replace(generate(0), model="absent")
    expected, actual = (execute(notebook, [(source.replace("VALUE", v), False)]) for v in ("2.0", "2.01"))
    assert list(differences(expected, actual)) == [
        "printed '2.0100', not '2.0000'",
        "holder.items['weights'][0] has 2.01, not 2",
        "array has 2.01, not 2",
        "leaf.grad has 2.01, not 2",
        "file saved.pt has 2.01, not 2",
    ]


@needs_xla
@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_a_run_says_whether_the_model_is_on_xla(device):
    source = f"import torch, torch_xla\nnet = torch.nn.Linear(1, 1).to({device!r})"
    assert execute(replace(generate(0), model="net"), [(source, False)]).on_xla == (device == "xla")


@pytest.mark.parametrize(
    ("actual", "same"),
    [("3 loss 0.1235", True), ("3 loss 0.1237", False), ("4 loss 0.1234", False), ("3 loss nan", False)],
)
def test_printed_numbers_may_differ_in_their_last_digit(actual, same):
    assert same_text("3 loss 0.1234", actual) == same
