import pytest

pytestmark = pytest.mark.no_device
BOARD = "from torch.utils.tensorboard import SummaryWriter\nboard = SummaryWriter('log')\n"
DRAWN = "board.flush(); assert 'aten::linear' in drawn('log')"


def model(parameters, result):
    return f"""
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)
    def forward(self, {parameters}):
        return {result}
net, x = Net(), torch.randn(2, 3)
"""


def test_a_dict_of_tensors_is_traced_as_a_dict(repaired):
    setup = model("x", "{'score': self.fc(x), 'sum': x.sum()}")
    cell, check = "traced = torch.jit.trace(net, x)", "same(traced(-x), net(-x))"
    assert "strict=False" in repaired(setup, cell, check, error="dict", rules=["untraceable-output"]).source


def test_an_output_with_none_is_scripted(repaired):
    cell, check = (
        "traced = torch.jit.trace(net, x)",
        "same(traced(-x)[0], net(-x)[0]); assert traced(x)[1] is None",
    )
    repaired(model("x", "self.fc(x), None"), cell, check, error="Only tensors", rules=["untraceable-output"])


def test_a_drawing_leaves_out_what_is_not_a_tensor(repaired):
    setup = BOARD + model("x", "{'score': self.fc(x), 'loss': None, 'rows': 2}")
    repaired(setup, "board.add_graph(net, x)", DRAWN, error="RuntimeError", rules=["untraceable-output"])


@pytest.mark.parametrize("example", ["(x, None, 'sum')", "{'x': x, 'mask': x, 'how': 'sum'}"])
def test_a_drawing_keeps_arguments_that_are_not_tensors(repaired, example):
    setup = BOARD + model("x, mask, how", "getattr(self.fc(x), how)()")
    repaired(setup, f"board.add_graph(net, {example})", DRAWN, error="Error", rules=["untraceable-input"])


def test_a_number_becomes_a_tensor_and_a_default_is_left_out(repaired):
    setup = model("x, heat, mask=None", "self.fc(x) / heat if mask is None else mask")
    cell = "traced = torch.jit.trace(net, (x, 0.5, None))\nfirst = traced(x, 2.0, None)"
    check = "same(first, net(x, 2)); same(traced(-x, torch.tensor(4.0)), net(-x, 4))"
    repaired(setup, cell, check, error="cannot be traced", rules=["untraceable-input"])


def test_a_last_none_is_left_out(repaired):
    setup = model("x, mask=None", "self.fc(x) if mask is None else mask")
    cell, check = "traced = torch.jit.trace(net, (x, None))", "same(traced(-x), net(-x))"
    repaired(setup, cell, check, error="cannot be traced", rules=["untraceable-input"])


def test_a_number_that_steers_python_is_only_offered_as_a_constant(started):
    nb = started(model("x, turns", "sum(self.fc(x) for _ in range(turns))"))
    result = nb.port("traced = torch.jit.trace(net, (x, 2))", fails=True)
    assert (result.rules, result.status) == (["untraceable-input"], "offered")
    nb.port("traced = torch.jit.trace(net, (x, 2))", "--fix all")
    nb.run("same(traced(-x), net(-x, 2))")


def test_a_batch_dict_is_passed_by_name(repaired):
    setup = model("ids, mask", "self.fc(ids) * mask") + "batch = {'mask': x > 0, 'ids': x}"
    cell, check = "traced = torch.jit.trace(net, batch)", "same(traced(ids=-x, mask=x < 0), net(-x, x < 0))"
    repaired(setup, cell, check, error="TypeError", rules=["untraceable-input"])


def test_values_that_the_tracer_takes_are_left_alone(left_alone):
    left_alone("""
        batch = {"a": torch.ones(2), "b": torch.ones(2)}
        traced = torch.jit.trace(lambda batch: (batch["a"] + 1, batch["b"]), batch)
    """)


def test_layers_in_a_dict_and_an_appended_list_of_an_earlier_cell(repaired):
    setup = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.heads = {"a": nn.Linear(2, 2)}
                self.blocks = []
                for _ in range(2):
                    self.blocks.append(nn.Linear(2, 2))
            def forward(self, x):
                return self.heads["a"](self.blocks[1](self.blocks[0](x)))
        net, x = Net(), torch.ones(1, 2)
    """
    check = "same(traced(-x), net(-x)); assert len(list(traced.parameters())) == 6"
    cell, rules = "traced = torch.jit.trace(net, x)", ["layers-in-plain-list"]
    repaired(setup, cell, check, error="requires grad", rules=rules, options="--fix all")


def test_a_list_of_registered_layers_is_left_alone(left_alone):
    left_alone("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first = nn.Linear(2, 2)
                self.order = [self.first, self.first]
            def forward(self, x):
                return self.order[1](self.order[0](x))
        traced = torch.jit.trace(Net(), torch.ones(1, 2))
    """)


def test_a_model_behind_a_traced_function_is_named(started):
    nb = started("encoder = nn.Linear(2, 2)\ndef embed(x):\n    return encoder(x).relu()")
    result = nb.port("torch.jit.trace(embed, torch.ones(1, 2))", fails=True)
    assert result.rules == ["weights-outside-the-trace"] and "`encoder`" in result.said
