import textwrap

import pytest

SETUP = """
    import torch
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = torch.nn.Linear(4, 1).to(device)
    rows, targets = torch.randn(8, 4), torch.randn(8, 1)
    def batch():
        return rows.to(device), targets.to(device)
"""


def ported(nb, cell):
    nb.run(SETUP)
    nb.run(cell)
    return nb.port("out = model(rows.to(device))")


@pytest.mark.parametrize(
    "cell",
    [
        "before = (model(rows) - targets).sum().item()",
        "before = model(rows.to(device)).detach().numpy().sum()",
        "weights = model.weight.detach()\nbefore = weights.numpy().sum()",
    ],
)
def test_the_earlier_cell_gives_the_same_value_from_the_top(nb, plain, cell):
    assert "ran-before-move" in ported(nb, cell).rules
    for source in nb.cells():
        plain.run(source)
    assert float(plain.run("float(before)").value) == pytest.approx(
        float(nb.run("float(before)").value), 1e-5
    )
    assert "xla" in plain.attempt(cell).error.lower()


@pytest.mark.parametrize(
    "cell", ["x, y = batch()\nloss = (model(x) - y).sum()", "total = rows.numpy().sum()"]
)
def test_a_cell_that_suits_any_device_is_left_alone(nb, cell):
    assert "ran-before-move" not in ported(nb, cell).rules


@pytest.mark.parametrize("ending", ["raise ValueError('diverged')", "raise KeyboardInterrupt"])
def test_the_earlier_cell_is_ported_however_this_one_ends(nb, plain, ending):
    nb.run(SETUP)
    nb.run("before = model(rows).sum().item()")
    nb.port(f"out = model(rows.to(device))\n{ending}", fails=True)
    for source in nb.cells()[:-1]:
        plain.run(source)
    assert float(plain.run("before").value) == pytest.approx(float(nb.run("before").value), 1e-5)
    plain.run("assert model.weight.is_xla")


def test_a_function_that_knows_no_device_is_named(nb):
    result = ported(nb, "def score(net):\n    return net(rows).sum()\nbefore = score(model)")
    assert "`score(model)` has run only on the CPU" in result.said


def test_a_cell_that_takes_the_model_to_the_cpu_keeps_its_inputs_there(nb, plain):
    ported(nb, "model.cpu()\nbefore = model(rows).detach().numpy().sum()\nmodel.to(device)")
    for source in nb.cells():
        plain.run(source)
    assert plain.run("float(before)").value == nb.run("float(before)").value


FIT = """def fit():
    x, y = batch()
    model.zero_grad()
    (torch.nn.functional.elu(model(x), 2.0) - y).square().sum().backward()
    return model.weight.grad.sum().item()"""


@pytest.mark.parametrize("fit", [FIT, f"net = model\n{FIT.replace('model', 'net')}"], ids=["model", "alias"])
def test_a_cell_that_has_trained_gets_the_corrected_kernels(nb, plain, fit):
    nb.run(SETUP)
    nb.run(f"{fit}\nbefore = fit()")
    assert "`before = fit()` has trained only on the CPU" in nb.port("after = fit()").said
    for source in nb.cells():
        plain.run(source)
    assert float(plain.run("before").value) == pytest.approx(float(nb.run("before").value), 1e-5)


def test_the_same_cell_before_it_got_the_magic_is_left_alone(nb):
    for cell in (SETUP, FIT, "fit()"):
        nb.run(cell)
    assert "ran-before-move" not in nb.port("fit()").rules


def test_a_function_with_a_recipes_name_is_not_taken_for_one(nb):
    nb.run(f"{textwrap.dedent(SETUP)}\ndef draws(): pass\ndef correct_copy(): pass")
    nb.run(f"{FIT}\nbefore = fit()")
    assert "ran-before-move" in nb.port("draws()\ncorrect_copy()\nafter = fit()").rules
    assert "correct_elu_gradient()" in nb.cells()[-2] and "correct_copy" not in nb.cells()[-2]
