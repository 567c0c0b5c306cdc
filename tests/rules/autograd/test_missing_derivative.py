import pytest

pytestmark = pytest.mark.no_device

PENALTY = """
x.requires_grad_()
score = critic(x @ w).pow(2).sum()
(slope,) = torch.autograd.grad(score, x, create_graph=True)
slope.pow(2).sum().backward()
"""
UNFUSED = "with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):" + PENALTY.replace(
    "\n", "\n    "
)
GATE = "critic = lambda h: ((h + 3) / 6).clamp(0, 1)\n" + PENALTY
SECOND = {
    "cdist": (
        "from torch import cdist as far\ndef critic(h):\n    return far(h, torch.eye(3))",
        "critic = lambda h: (h[:, None] - torch.eye(3)).pow(2).sum(-1).sqrt()\n" + PENALTY,
    ),
    "layer of an earlier cell": ("critic = nn.Sequential(nn.Hardsigmoid())", GATE),
    "layer of a library": ("critic = getattr(nn, 'Hardsigmoid')()", GATE),
    "transformer": (
        "layer = nn.TransformerEncoderLayer(3, 1, 4, 0.0)\n"
        "def critic(h):\n    return layer(h[:, None])[..., 0]",
        UNFUSED,
    ),
}


@pytest.mark.parametrize(("setup", "correct"), SECOND.values(), ids=SECOND)
def test_second_derivatives(setup, correct, repair):
    result = repair(PENALTY, correct, setup=setup, error="is not implemented")
    assert result.rules == ["missing-derivative"]


@pytest.mark.parametrize(
    "line",
    [
        "y = (h // 2)[: len(h) // 2]",
        "y = h.floor_divide(2)[:2]",
        "y = torch.floor_divide(h, 2)[:2]",
        "y = h[:2].clone(); y //= 2",
        "y = torch.stack([row // 2 for row in h[:2]])",
    ],
)
def test_floor_division_of_tensors_only(line, repair):
    cell = "h = x @ w\n{}\n(y * h[:2]).sum().backward()"
    result = repair(cell.format(line), cell.format("y = (h[:2] / 2).floor()"), error="floor_divide")
    assert result.source.count("rounding_mode") == 1 and result.findings[0]["line"] == 3


def test_an_op_without_a_formula_is_explained_at_its_line(started):
    result = started.port("y = torch.igamma(w.abs(), x[:3].abs())\ny.sum().backward()", fails=True)
    assert "`igamma` has no derivative" in result.said
    assert (result.findings[0]["line"], result.findings[0]["fix"]) == (2, None)


def test_arguments_that_the_formula_lacks_are_declined(started):
    started.run("bag = nn.EmbeddingBag(4, 3, scale_grad_by_freq=True)")
    cell = """
        score = bag(torch.tensor([[0, 1]])).pow(2).sum()
        (slope,) = torch.autograd.grad(score, bag.weight, create_graph=True)
        slope.pow(2).sum().backward()
    """
    assert started.port(cell, fails=True).findings[0]["fix"] is None


def test_first_derivatives_that_exist_are_left_alone(started):
    assert started.port("(torch.cdist(x @ w, x).sum() + (x // 2).sum()).backward()").rules == []


def test_the_graphs_are_those_that_ran(started):
    started.port("h = x @ w\n(h // 2 * h).sum().backward()")
    started.run("""
        import portnb
        graphs = portnb.last_report().findings[0].graphs
        (before,), (after,) = graphs.before, graphs.after
        marks = lambda graph: [(n.op, n.shape, n.device, n.mark) for n in graph.nodes if n.mark]
        assert marks(before) == [("floor_divide", "(4, 3)", "cpu", "failing")], before
        assert marks(after) == [("Div", "(4, 3)", "cpu", "added")], after
    """)


@pytest.mark.no_device
def test_inside_a_function_that_hessian_calls(repair):
    cell = "h = torch.autograd.functional.hessian(lambda p: {}.sum(), w.detach())"
    by_hand = cell.format("(p[:, None] - x).norm(dim=-1)")
    setup = "def energy(p):\n    return torch.cdist(p, x)"
    result = repair(cell.format("energy(p)"), by_hand, "h", setup, error="_cdist_backward")
    assert result.rules == ["missing-derivative"]
