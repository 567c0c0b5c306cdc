"""A tensor that learns on the CPU still does after its move, and what it was made from follows it."""

import pytest
from shells import HAS_XLA

from generated.runner import judge
from generated.test_moves_of_models import cells

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
BUILD = "opt = torch.optim.SGD([w], 0.1)"
OPTIMIZE = "for _ in range(3): opt.zero_grad(); model(w).square().sum().backward(); opt.step()"
MOVES = {
    "at once": "w = torch.ones(3, requires_grad=True).to(device)",
    "afterwards": "w = torch.ones(3, requires_grad=True)\nw = w.to(device)",
    "under another name": "start = torch.ones(3, requires_grad=True)\nw = start.to(device)",
    "in a list": "ws = [torch.ones(3, requires_grad=True).to(device) for _ in range(2)]\nw = ws[0]",
    "from a helper": "def make(): return torch.ones(3, requires_grad=True)\nw = make().to(device)",
    "in brackets": "w = (nn.Parameter(torch.ones(3), True)).to(device)",
    "of a product": "w = ((batches[0][0] * 2)\n  .requires_grad_()\n  .to(device))",
}


def assert_repaired(text):
    verdict = judge(cells(text))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail
    return "".join(verdict.runs["ported"].sources)


@pytest.mark.parametrize(
    "first", ["# plain\nCHOOSE\n", "CHOOSE\n---\n# plain\n"], ids=["on the CPU", "on XLA"]
)
@pytest.mark.parametrize("name", MOVES)
def test_a_leaf_that_a_plain_cell_has_moved(name, first):
    assert_repaired(f"{first}{MOVES[name]}\n---\n{BUILD}\n{OPTIMIZE}")


def test_a_leaf_that_a_plain_cell_has_moved_under_its_optimizer():
    assert_repaired(
        f"CHOOSE\n---\n# plain\nw = torch.ones(3, requires_grad=True)\n{BUILD}\nw = w.to(device)\n---\n{OPTIMIZE}"
    )


def test_a_copy_that_a_plain_cell_has_changed_is_not_dropped():
    text = f"CHOOSE\n---\n# plain\n{MOVES['afterwards']}\nw.data.mul_(2)\n---\n{BUILD}\n{OPTIMIZE}"
    verdict = judge(cells(text))
    assert verdict.outcome == "stopped" and "moved-leaf" in verdict.detail, verdict.detail


@pytest.mark.parametrize("change", ["", " * 2"], ids=["a copy", "a product"])
def test_a_copy_whose_move_the_source_does_not_show_is_named(nb, change):
    nb.run(f"import torch, torch_xla\nw = getattr(torch.ones(3, requires_grad=True), 'to')('xla'){change}")
    assert ("`w` holds a moved copy" in nb.port(BUILD, fails=True).said) == (not change)


def test_a_leaf_that_is_an_item():
    start = "ws = {'w': torch.ones(3, requires_grad=True)}\nws['w'] = ws['w'].to(device)\nw = ws['w']"
    assert_repaired(f"CHOOSE\n{start}\n{BUILD}\n{OPTIMIZE}")


def test_a_leaf_that_only_a_later_plain_cell_trains():
    train = "BUILD\nfor x, y in batches:\n    MOVE\n    STEP"
    assert_repaired(f"# plain\nCHOOSE\n{MOVES['at once']}\n---\n{train}\n---\n# plain\n{BUILD}\n{OPTIMIZE}")


@pytest.mark.parametrize("name", ["at once", "afterwards"])
def test_the_gradient_that_a_plain_cell_has_computed_is_kept(name):
    assert_repaired(f"CHOOSE\n---\n# plain\n{MOVES[name]}\nmodel(w).sum().backward()\n---\ng = w.grad.abs()")


@pytest.mark.parametrize(
    "move",
    [
        "x = image.unsqueeze(0).requires_grad_(True).to(device)",
        "x = image.requires_grad_().to(device)",
        "x = image[1:].requires_grad_(); x = x.to(device)",
    ],
)
def test_the_gradient_of_an_input(move):
    body = f"{move}\n    model(x).sum().backward()\n    return 0 if x.grad is None else x.grad.abs()"
    assert_repaired(f"CHOOSE\ndef saliency(image):\n    {body}\ng = saliency(batches[0][0].clone())")


def test_a_tensor_with_a_history_keeps_it():
    start = "w = torch.ones(3, requires_grad=True)\nx = (w * 2).requires_grad_().to(device)"
    assert_repaired(f"CHOOSE\n{start}\nmodel(x).sum().backward()\ng = x.grad is None, w.grad")


def test_an_input_whose_own_gradient_is_not_read_is_left_alone():
    move = "x = (x * 2).requires_grad_().to(device)"
    body = f"{move}\n    return torch.autograd.grad(model(x).sum(), x)"
    assert move in assert_repaired(f"CHOOSE\ndef slope(x):\n    {body}\ng = slope(batches[0][0])")


@pytest.mark.parametrize(
    "leaf", ["torch.from_numpy(a).requires_grad_()", "nn.Parameter(torch.from_numpy(a))"]
)
def test_the_array_that_a_leaf_was_made_from_follows_it(leaf):
    assert_repaired(
        f"CHOOSE\na = np.ones(3, 'f')\nw = {leaf}.to(device)\n{BUILD}\n{OPTIMIZE}\nprint('log:', a[0] < 1)"
    )
