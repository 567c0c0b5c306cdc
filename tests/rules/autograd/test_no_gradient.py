import pytest

pytestmark = pytest.mark.no_device

CORRECT = "(x @ w).pow(2).sum().backward()"
WRAPPED = {
    "tensor": "y = x @ w\ntorch.tensor(y, dtype=torch.float32).pow(2).sum().backward()",
    "variable": "from torch.autograd import Variable\nloss = Variable((x @ w).pow(2).sum())\nloss.backward()",
    "item": "loss = (x @ w).pow(2).sum()\nloss = torch.tensor(loss.item())\nloss.backward()",
    "literal": "y = (x @ w).pow(2)\ntorch.Tensor([y[:2].sum(), y[2:].sum()]).sum().backward()",
    "items": "each = (x @ w).pow(2).sum(1)\ntorch.tensor([one.item() for one in each]).sum().backward()",
    "in a function": """
        def total(rows):
            each = []
            for row in rows:
                each.append((row @ w).pow(2).sum())
            return torch.FloatTensor(each).sum()
        total(x).backward()
    """,
}


@pytest.mark.parametrize("cell", WRAPPED.values(), ids=WRAPPED)
def test_tensors_wrapped_anew_are_repaired(cell, repair):
    assert repair(cell, CORRECT, error="does not require grad").rules == ["graph-cut"]


def test_what_was_a_copy_stays_one(repair):
    cell = "y = x @ w\nkept = torch.tensor(y)\nkept[0] = 0\nassert y[0].any()\nkept.sum().backward()"
    repair(cell, "(x @ w)[1:].sum().backward()", error="does not require grad")


def test_of_two_cuts_either_may_be_meant(started):
    cell = "y = x @ w\nscale = torch.tensor(y.max().item())\ntorch.tensor(y / scale).sum().backward()"
    assert started.port(cell, fails=True).status == "offered"


def test_a_silenced_error_is_found(repair):
    cell = "loss = torch.tensor((x @ w).pow(2).sum(), requires_grad=True)\nloss.backward()\nopt.step()"
    result = repair(cell, CORRECT, setup="opt = torch.optim.SGD([w], 0.1)", error=None)
    assert "trains nothing" in result.said


def test_a_detach_is_offered(repair, started):
    cell = "y = (x @ w).detach()\ny.pow(2).sum().backward()"
    assert started.port(cell, fails=True).status == "offered"
    repair(cell, CORRECT, options="--fix all")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("y = layer(x).argmax(1).float() - (x @ w).detach()[:, 0]", "argmax"),
        ("_, y = torch.max(layer(x), 1); y = y.float()", "discrete"),
        ("y = (layer(x) > 0).float()", "comparison"),
        ("y = torch.from_numpy(layer(x).detach().numpy() * 2)", "drops the graph"),
        ("with torch.no_grad(): y = layer(x)", "no_grad"),
        ("layer.requires_grad_(False); y = layer(x)", "frozen"),
        ("y = x * 2", "Nothing that"),
    ],
)
def test_other_cuts_are_explained(line, said, started):
    started.run("layer = nn.Linear(3, 2)")
    result = started.port(f"{line}\nloss = y.sum()\nloss.backward()", fails=True)
    assert said in result.said and [f["fix"] for f in result.findings] == [None]


def test_a_gradient_for_a_wrapped_input_is_left_alone(started):
    cell = "features = torch.tensor(x @ w, requires_grad=True)\nloss = features.pow(2).sum()\nloss.backward()"
    assert started.port(cell).rules == []


@pytest.mark.parametrize(
    "line",
    [
        "v = torch.arange(3, requires_grad=True)",
        "v = torch.arange(3).requires_grad_()",
        "v = torch.arange(3); v.requires_grad_(True)",
        "v = torch.arange(3); v.requires_grad = True",
        "v = nn.Parameter(torch.arange(3))",
    ],
)
def test_integers_become_floats(line, started):
    assert started.port(f"{line}\nv.pow(2).sum().backward()").rules == ["integer-gradient"]
    started.run("assert v.grad.tolist() == [0, 2, 4]")


def test_ids_must_stay_integers(started):
    started.run("words = nn.Embedding(4, 2)")
    result = started.port("ids = torch.tensor([0, 1], requires_grad=True)\nwords(ids)", fails=True)
    assert "needs them as integers" in result.said and result.findings[0]["fix"] is None


def test_integers_that_would_be_rounded_are_only_offered(started):
    assert started.port("v = torch.tensor([2**24 + 1], requires_grad=True)", fails=True).status == "offered"
