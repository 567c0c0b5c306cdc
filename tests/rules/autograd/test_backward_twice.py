import pytest

pytestmark = pytest.mark.no_device


def test_each_pass_but_the_last_keeps_the_graph(repair):
    cell = """
        h = (x @ w).tanh()
        h.sum().backward()
        (w * w).sum().backward()
        torch.autograd.backward(h.pow(2).sum())
        h.pow(3).sum().backward()
    """
    correct = "h = (x @ w).tanh()\n((h + h**2 + h**3).sum() + (w * w).sum()).backward()"
    source = repair(cell, correct, error="a second time").source
    assert ["retain_graph" in line for line in source.splitlines()] == [False, True, False, True, False]


def test_a_trunk_that_a_loop_shares(repair):
    cell = "h = (x @ w).tanh()\nfor index in range(4):\n    h[index].sum().backward()"
    repair(cell, "(x @ w).tanh().sum().backward()", error="a second time")


def test_a_loop_over_the_trunk_itself_cannot_be_given_a_new_one(started):
    result = started.port("h = (x @ w).tanh()\nfor row in h:\n    row.sum().backward()", fails=True)
    assert result.status == "offered" and "earlier iteration" in result.findings[0]["fix"]["waiting"]


TRUNCATED = """
h = torch.zeros(3)
for row in x:
    h = (h.detach() @ w + row).tanh()
    h.sum().backward()
"""
CARRIED = {
    "through a function": """
        def step(row, h):
            h = (h @ w + row).tanh()
            h.sum().backward()
            return h
        state = torch.zeros(3)
        for row in x:
            state = step(row, state)
    """,
    "in an attribute": """
        class Cell(nn.Module):
            def forward(self, row):
                self.h = (self.h @ w + row).tanh()
                return self.h
        cell = Cell()
        cell.h = torch.zeros(3)
        for row in x:
            cell(row).sum().backward()
    """,
}


@pytest.mark.parametrize("cell", CARRIED.values(), ids=CARRIED)
def test_a_carried_state_is_detached_on_request(cell, repair, started):
    assert started.port(cell, fails=True).status == "offered"
    assert repair(cell, TRUNCATED, options="--fix all").rules == ["backward-twice"]


def test_a_trunk_of_stepped_weights_is_explained(started):
    started.run("optimizer = torch.optim.SGD([w], 0.1)")
    cell = "h = (x @ w).tanh()\nfor _ in range(2):\n    h.sum().backward()\n    optimizer.step()"
    result = started.port(cell, fails=True)
    assert "inside the loop" in result.said and result.findings[0]["fix"] is None


def test_a_graph_of_an_earlier_cell_is_explained(started):
    started.run("loss = (x @ w).tanh().sum()\nloss.backward()")
    assert "Run the forward pass again" in started.port("loss.backward()", fails=True).said


def test_separate_graphs_are_left_alone(started):
    assert started.port(TRUNCATED).rules == []


def test_a_trunk_with_the_users_own_function(repair):
    setup = """
class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, given: given * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)
"""
    cell = "h = Double.apply(x @ w)\nh.sum().backward()\nh.mean().backward()"
    correct = "h = x @ w * 2\n(h.sum() + h.mean()).backward()"
    assert repair(cell, correct, setup=setup, error="a second time").rules == ["backward-twice"]
