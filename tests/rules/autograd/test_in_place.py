import pytest

pytestmark = pytest.mark.no_device

CELL = """
def forward(x):
    h = (x @ w).sigmoid()
    spare = x * 2
    spare += 1
    {}
    return h * spare
forward(x).sum().backward()
"""
CHANGES = {
    "h += x - 1": "h = h + x - 1",
    "h *= x + 1": "h = h * (x + 1)",
    "h.mul_(3)": "h = h * 3",
    "h = h.clamp_(max=0.5)": "h = h.clamp(max=0.5)",
    "h[:, 0] = 0": "h = h * torch.tensor([0, 1, 1])",
    "h[0] += 1": "h = h + torch.eye(4)[0, :, None]",
    "h[0].zero_()": "h = h * (1 - torch.eye(4)[0, :, None])",
    "F.leaky_relu(h, inplace=True)": "pass",
    "h = h.exp().add_(1)": "h = h.exp() + 1",
}


@pytest.mark.parametrize(("change", "correct"), CHANGES.items(), ids=CHANGES)
def test_the_line_that_changed_a_saved_tensor(change, correct, repair):
    result = repair(CELL.format(change), CELL.format(correct), error="inplace operation")
    assert [(f["rule"], f["line"]) for f in result.findings] == [("changed-in-place", 6)]
    assert "spare += 1" in result.source


def test_a_recurrence_that_fills_one_tensor(repair):
    cell = (
        "h = torch.ones(4, 3)\nfor t in range(1, 4):\n    h[t] = (h[t - 1] @ w).tanh()\nh[3].sum().backward()"
    )
    correct = "h = torch.ones(3)\nfor t in range(3):\n    h = (h @ w).tanh()\nh.sum().backward()"
    repair(cell, correct, error="inplace operation")


def test_a_mask_that_is_updated_after_its_use(repair):
    cell = "mask = torch.ones(4, 3)\nloss = (x @ w * mask).sum()\nmask[0] = 0\nloss.backward()"
    assert repair(cell, "(x @ w).sum().backward()").findings[0]["line"] == 4


def test_a_layer_with_inplace(repair):
    setup = "net = nn.Sequential(nn.Sigmoid(), nn.ReLU(inplace=True))"
    result = repair("net(x @ w).sum().backward()", "(x @ w).sigmoid().sum().backward()", setup=setup)
    assert "`ReLU(inplace=True)` overwrites" in result.said


SKIPPING = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        relu = nn.ReLU(True)
        parts = [relu] + [nn.Tanh()]
        self.down = nn.Sequential(*parts)
    def forward(self, x):
        h = (x @ w).tanh()
        return {}
block = Block()
"""


@pytest.mark.parametrize("skip", ["self.down(h) + h", "torch.cat([h, self.down(h)])"])
def test_a_skip_connection_that_sees_a_layers_change_is_only_offered(started, skip):
    started.run(SKIPPING.format(skip))
    result = started.port("block(x).sum().backward()", fails=True)
    assert result.status == "offered" and "would no longer change" in result.output


@pytest.mark.parametrize(
    "lines",
    [
        "y = block(h) + h",
        "y = nn.Sequential(block)(h) + h",
        "y = nn.Sequential(nn.Identity(), block)(h) + h",
        "y = block.forward(x=h) + h",
        "kept = h\ny = block(h) + kept",
        "def both(h):\n    return block(h.contiguous())\ny = both(h) + h",
    ],
)
def test_a_caller_that_sees_a_layers_change_is_only_offered(started, lines):
    started.run(SKIPPING.format("self.down(x)"))
    result = started.port(f"h = (x @ w).tanh()\n{lines}\ny.sum().backward()", fails=True)
    assert result.status == "offered" and "would no longer change" in result.output


def test_a_layer_that_is_also_called_for_its_change_is_only_offered(started):
    started.run("act = nn.ReLU(inplace=True)")
    assert started.port("h = x @ act(w)\nact(h)\nh.sum().backward()", fails=True).status == "offered"


def test_a_comparison_in_place_keeps_its_dtype(repair):
    cell = "h = (x @ w).exp()\nloss = h.sum()\nh.gt_(1)\nloss.backward()"
    repair(cell, "(x @ w).exp().sum().backward()").shell.run("assert h.dtype == torch.float32")


def test_an_input_whose_shape_is_read_does_not_rely_on_the_change(repair):
    setup, correct = SKIPPING.format("self.down(h) / h.shape[0]"), "((x @ w).tanh().relu().tanh() / 4)"
    repair("block(x).sum().backward()", f"{correct}.sum().backward()", setup=setup)


@pytest.mark.parametrize(
    ("cell", "correct"),
    [
        (
            "h = (x @ w).exp()\nkept = [h]\nh += 1\n(h * kept[0]).sum().backward()",
            "((x @ w).exp() + 1).square()",
        ),
        (
            "h = x @ w\nkept, s = h[0], h.sin()\nh += 1\n(s + kept).sum().backward()",
            "((x @ w).sin() + (x @ w + 1)[0])",
        ),
    ],
    ids=["saved as a result", "saved as an input"],
)
def test_another_holder_still_sees_the_change(repair, cell, correct):
    assert ".clone()" in repair(cell, f"{correct}.sum().backward()", error="inplace").source


def test_harmless_changes_are_left_alone(started):
    assert started.port("h = x @ w\nh += 1\nh[0] = 0\nh.relu_().sum().backward()").rules == []


LEAVES = {
    "update": (
        "for _ in range(2):\n    (x @ w).pow(2).sum().backward()\n    w -= 0.1 * w.grad\n    w.grad = None",
        "for _ in range(2):\n    w = w - 0.1 * torch.autograd.grad((x @ w).pow(2).sum(), w)[0]",
        "w",
    ),
    "initialisation": ("w[0] = 1\nw.clamp_(0, 2)", "w.data[0] = 1\nw.data.clamp_(0, 2)", "w"),
    "sum": (
        "total = torch.zeros(1, requires_grad=True)\ntotal += (x @ w).sum()\ntotal.backward()",
        "(x @ w).sum().backward()",
        "w.grad",
    ),
    "layer": ("nn.ReLU(True)(w).sum().backward()", "w.relu().sum().backward()", "w.grad"),
    "one of several views": (
        "a, b = (x @ w).chunk(2)\na *= 2\n(a * b).sum().backward()",
        "a, b = (x @ w).chunk(2)\n(2 * a * b).sum().backward()",
        "w.grad",
    ),
}


@pytest.mark.parametrize(("cell", "correct", "result"), LEAVES.values(), ids=LEAVES)
def test_a_leaf_that_is_changed(cell, correct, result, repair):
    assert set(repair(cell, correct, result).rules) == {"leaf-changed"}


@pytest.mark.parametrize(
    "cell",
    [
        "w *= 2",
        "w.mul_(2)",
        "out = torch.zeros(4, 3, requires_grad=True)\ntorch.matmul(x, w, out=out)",
    ],
)
def test_a_change_with_two_readings_is_only_offered(started, cell):
    assert started.port(cell, fails=True).status == "offered"


@pytest.mark.parametrize("call", ["torch.mm(x, w, out=y)", "torch.mm(x, w, out=y[:4])"])
def test_out(call, repair):
    cell = f"y = torch.zeros(4, 3)\n{call}\ny.pow(2).sum().backward()"
    assert repair(cell, "(x @ w).pow(2).sum().backward()", error="out=").rules == ["out-argument"]


def test_out_without_gradients_is_left_alone(started):
    assert started.port("y = torch.zeros(4, 3)\ntorch.add(x, x, out=y)").rules == []


def test_a_step_before_a_later_backward_offers_a_new_forward_pass(repair, started):
    cell = """
        def train(optimizer):
            hidden = x @ w
            score = (hidden @ w).tanh()
            optimizer.zero_grad()
            score.sum().backward(retain_graph=True)
            optimizer.step()
            {}
            score.pow(2).sum().backward()
        train(torch.optim.SGD([w], 0.1))
    """
    offered = started.port(cell.format(""), fails=True)
    assert offered.status == "offered" and "`optimizer.step()` changes the weights" in offered.said
    setup = "sgd = torch.optim.SGD([w], 0.1)"
    cell = cell.replace("torch.optim.SGD([w], 0.1)", "sgd")
    repair(cell.format(""), cell.format("score = (x @ w @ w).tanh()"), setup=setup, options="--fix all")


@pytest.mark.no_device
def test_a_change_that_is_harmless_until_a_weight_is_unfrozen(repair):
    cell = """
for step in range(9):
    w.requires_grad_(step > 6)
    y = (x @ w).tanh()
    {}
    (y * torch.ones(3, requires_grad=True)).sum().backward()
"""
    result = repair(cell.format("y += 1"), cell.format("y = y + 1"), error="inplace")
    assert result.rules == ["changed-in-place"]


@pytest.mark.no_device
def test_a_view_of_a_weight_is_clamped(repair):
    start, change = "(x @ w).sum().backward()\n", "w[0].clamp_(min=0)"
    repair(start + change, f"{start}with torch.no_grad(): {change}", "w", error="leaf Variable")


CUBE = """
class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, given):
        ctx.save_for_backward(given)
        return given**3
    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient
"""


def test_a_tensor_that_the_users_own_function_saved(repair):
    cell = "h = x @ w\ncubed = Cube.apply(h)\n{}\ncubed += 1\n(cubed + h).sum().backward()"
    result = repair(cell.format("h *= 2"), cell.format("h = h * 2"), setup=CUBE, error="inplace operation")
    assert [(f["rule"], f["line"]) for f in result.findings] == [("changed-in-place", 4)]
    assert "cubed += 1" in result.source
