"""`torch.export`, and `torch.compile` with `fullgraph=True`."""

import textwrap

import pytest

INPUTS = "torch.tensor([[1.0, 2.0], [-3.0, 1.0], [0.0, 0.0], [9.0, 30.0]])"


def twins(body):
    """One class to port, and one with the same weights that nothing reaches, to compare with."""
    source = f"""
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)
        self.scale = nn.Parameter(torch.tensor(0.5))
    def forward(self, x):
{textwrap.indent(textwrap.dedent(body), " " * 8)}
"""
    made = "net, old = Net(), Old()\nold.load_state_dict(net.state_dict())"
    return f"{source}\n{source.replace('Net', 'Old')}\n{made}"


SAME_AS_OLD = f"""
for x in {INPUTS}:
    same(made(x), old(x))
    x = x.clone().requires_grad_()
    for ours in net, made:
        same(*(torch.autograd.grad(f(x).sum(), x) for f in (ours, old)))
"""


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("body", "rules"),
    [
        ("if x.sum() > 0:\n    return self.a(x)\nelse:\n    return self.b(x)", ["captured-branch"]),
        (
            """
            total = x.sum()
            if total > 20 and not x.min() < 0:
                h = total.log()
                x = x * h
            elif total.item() > 0:
                x = x / total
            return self.a(x)
            """,
            ["captured-branch"],
        ),
        ("if x.min() > 0:\n    x = x.log() if self.training else x\nreturn x", ["captured-branch"]),
        ("return x.sqrt() if x.min() > 0 else x", ["captured-branch"]),
        ("if x.min() > 1:\n    return x.acosh()\nreturn x * 2", ["captured-branch"]),
        (
            "parts = [x, x]\nif not x.min() > 0:\n    return x\nreturn torch.stack(parts).sqrt()[0]",
            ["captured-branch"],
        ),
        ("y = x * 2\nif x.sum():\n    x = x / x.sum()\n    y = y + 1\nreturn x + y", ["captured-branch"]),
        (
            "top = x.max().item()\nif top > 1:\n    x = x / top\nreturn x",
            ["captured-item", "captured-branch"],
        ),
    ],
)
def test_a_branch_is_exported_with_its_values_and_gradients(repaired, body, rules):
    cell = "made = torch.export.export(net, (torch.ones(2),)).module()"
    repaired(twins(body), cell, SAME_AS_OLD, error="data-dependent", rules=rules)


@pytest.mark.no_device
@pytest.mark.parametrize(
    "body",
    [
        "if x.sum() > 0:\n    return x\nreturn x.sum()",
        "if x.sum() > 0:\n    x = F.dropout(x)\nreturn x",
        "while x.sum() > 1:\n    x = x / 2\nreturn x",
    ],
)
def test_a_branch_that_where_cannot_replace_is_explained(started, body):
    result = started(twins(body)).port("torch.export.export(net, (torch.ones(2),))", fails=True)
    assert (result.rules, result.status) == (["captured-value"], "failed") and "x.sum() >" in result.said


@pytest.mark.no_device
def test_what_can_be_captured_is_left_alone(left_alone):
    left_alone("""
        class Net(nn.Module):
            def forward(self, x):
                return x * x.max().item() if x.dim() == 1 else x
        program = torch.export.export(Net(), (torch.ones(2),))
        broken_up = torch.compile(lambda x: x if x.sum() > 0 else -x, backend="eager")(torch.ones(2))
    """)


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        ("x = self.a(x)\nif x.sum() > 0:\n    x = x / x.sum()\nreturn x", "captured-branch"),
        ("kept = x[x > -1]\nreturn torch.mean(kept.exp()) + kept.sum()", "captured-mask"),
        ("seen = x > -1\nreturn F.mse_loss(self.a(x)[seen], x[seen])", "captured-mask"),
    ],
)
def test_a_module_compiled_in_an_earlier_cell_becomes_one_graph_on_xla(repaired, body, rule):
    setup = twins(body) + textwrap.dedent("""
        import torch_xla
        device = torch_xla.device()
        made = torch.compile(net.to(device), backend="openxla", fullgraph=True)
    """)
    check = f"for x in {INPUTS}: same(made(x.to(device)), old(x))"
    repaired(setup, "first = made(torch.ones(2, device=device))", check, error="Unsupported", rules=[rule])


@pytest.mark.parametrize(
    "body",
    [
        "y = self.a(x)\ny[x < 0] = x[x < 0].exp() * 0.1\nreturn y",
        "y = self.a(x)\ny[x > 0] *= 2\nreturn y",
        "return (x[x > 0].pow(-1) * self.scale).sum()",
        "return (x[x > 0] * self.scale).log().sum()",
        "y = x * 1\ny[x > 0] = x[x > 0] ** self.scale\nreturn y",
        "return torch.masked_select(self.a(x) - x, x > 0).sum()",
        "known = x > 0\nreturn total_error(self.a(x)[known], x[known])",
    ],
)
def test_other_uses_of_a_mask(started, body):
    nb = started("import torch_xla\ntotal_error = nn.L1Loss(reduction='sum')" + twins(body))
    result = nb.port("made = torch.compile(net, backend='eager', fullgraph=True)\ny = made(torch.ones(2))")
    assert result.rules == ["captured-mask"]
    nb.run(SAME_AS_OLD)
    nb.run("""
        for f in made, old:
            (f(torch.tensor([2.0, -1.0])).sum() + net.scale + old.scale).backward()
        same(net.scale.grad, old.scale.grad)
    """)


@pytest.mark.no_device
@pytest.mark.parametrize(
    "body",
    [
        "y = x\nif x.sum() > 0:\n    y += 1\nreturn x * y",
        "if x.max() > 9:\n    x = x / 255\nreturn x.add_(1)",
        "y = x * 2\nview = y[:]\nif x.sum() > 50:\n    y += 1\nreturn view + y",
    ],
)
def test_a_branch_that_writes_through_an_alias_stays(started, body):
    result = started(twins(body)).port("torch.export.export(net, (torch.ones(2),))", fails=True)
    assert "captured-branch" not in result.rules


@pytest.mark.no_device
def test_a_compiled_branch_between_layers_is_only_offered(started):
    nb = started(twins("if x.sum() > 0:\n    return self.a(x)\nreturn self.b(x)"))
    result = nb.port("torch.compile(net, backend='eager', fullgraph=True)(torch.ones(2))", fails=True)
    assert [(f["rule"], f["fix"]["safety"]) for f in result.findings] == [("captured-branch", "unsafe")]


@pytest.mark.no_device
def test_a_model_that_was_exported_trains_as_before(started):
    nb = started(twins("if x.isnan().any():\n    return self.a.bias\nreturn self.b(x)"))
    assert nb.port("torch.export.export(net, (torch.ones(2),))").rules == ["captured-branch"]
    nb.run("""
        net(torch.tensor([1, torch.nan])).sum().backward()
        assert net.b.weight.grad is None and net.a.bias.grad.tolist() == [1, 1]
    """)


def test_a_number_does_not_overflow_with_its_tensor(started):
    nb = started("def scaled(x):\n    return x / (x.max().item() + 1)")
    cell = "made = torch.compile(scaled, backend='eager', fullgraph=True)\nmade(torch.ones(2).byte())"
    assert nb.port(cell).rules == ["captured-item"]
    nb.run("for f in scaled, made: same(f(torch.tensor([1, 255]).byte()), torch.tensor([1, 255]) / 256)")


@pytest.mark.no_device
def test_a_model_that_is_scripted_too_is_only_offered_the_rewrite(started):
    nb = started(twins("return x if x.sum() > 0 else -x"))
    result = nb.port("torch.export.export(net, (torch.ones(2),))\ntorch.jit.script(net)", fails=True)
    assert [(f["rule"], f["fix"]["safety"]) for f in result.findings] == [("captured-branch", "unsafe")]
