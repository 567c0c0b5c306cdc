import pytest

CNN = """
    import torch_xla
    device = torch_xla.device()
    class Small(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2, affine=False)
            self.attend = nn.MultiheadAttention(4, 2, batch_first=True)
        def forward(self, x):
            x = self.conv(self.norm(x))
            return self.attend(x, x, x)[0] if attends else x
    attends = False
    net, x = Small().to(device).eval(), torch.randn(3, 2, 4).to(device)
"""


@pytest.mark.no_device
@pytest.mark.parametrize("example", ["torch.ones(3)", "next(iter([torch.ones(3)]))"])
def test_a_loop_on_the_data_is_scripted(repaired, example):
    setup = """
        def shrink(x):
            while x.norm() > 1:
                x = x / 2
            return x
    """
    cell, check = (
        f"traced = torch.jit.trace(shrink, {example})",
        "x = torch.full((3,), 99.0); same(traced(x), shrink(x))",
    )
    result = repaired(setup, cell, check, error="not close", rules=["trace-keeps-one-path"])
    assert result.source.strip() == "traced = torch.jit.script(shrink)"


@pytest.mark.no_device
def test_a_trace_that_was_saved_at_once_is_saved_right(repaired):
    setup = """
        class Flip(nn.Module):
            def forward(self, x):
                return x if x.sum() > 0 else -x
    """
    cell = "torch.jit.trace(Flip().eval(), torch.ones(2)).save('flip.pt')"
    check = "same(torch.jit.load('flip.pt')(-torch.ones(2)), torch.ones(2))"
    repaired(setup, cell, check, error="not close", rules=["trace-keeps-one-path"])


@pytest.mark.no_device
def test_a_model_that_cannot_be_scripted_is_rewritten(repaired):
    setup = """
        class Gate(nn.Module):
            def forward(self, x, **unused):
                scale = x.abs().max().item()
                if x.sum() > 0:
                    y = x.abs().sqrt()
                else:
                    y = -x
                return y * scale
        gate = Gate()
    """
    check = """
        for x in torch.tensor([[4.0, 9.0], [-3.0, 1.0]]):
            same(traced(x), x.abs().max() * (x.sqrt() if x[0] > 0 else -x))
    """
    repaired(
        setup,
        "traced = torch.jit.trace(gate, torch.ones(2))",
        check,
        error="not close",
        rules=["trace-keeps-one-path"],
    )


@pytest.mark.no_device
def test_values_that_pass_through_numpy_are_a_warning(started):
    nb = started("def spread(x):\n    return x * float(np.ptp(x.numpy()))")
    result = nb.port("traced = torch.jit.trace(spread, torch.arange(3.0))")
    assert (result.rules, result.status, result.findings[0]["line"]) == (
        ["trace-keeps-one-path"],
        "warned",
        2,
    )


@pytest.mark.no_device
def test_checks_and_logs_are_left_alone_and_looking_changes_nothing(started):
    setup = """
        class Careful(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm, self.seen = nn.BatchNorm1d(2), []
            def forward(self, x):
                if x.isnan().any():
                    raise ValueError("NaN")
                if x.size(0) > 1:
                    self.seen.append(x.mean().item() + random.random())
                print("called")
                return self.norm(x)
        random.seed(0)
        net = Careful()
    """
    cell = "traced = torch.jit.trace(net, torch.randn(4, 2))"
    state = "net.seen, net.state_dict(), net.training, torch.rand(1), random.random()"
    nb, plain = started(setup), started(setup, portnb=False)
    result = nb.port(cell)
    assert result.status == "clean" and result.output.count("called") == plain.run(cell).output.count(
        "called"
    )
    assert nb.run(state).value == plain.run(state).value


@pytest.mark.parametrize("example", ["x", "next(iter([x]))"])
def test_a_convolution_on_xla_is_traced_on_the_cpu_and_shares_its_weights(repaired, example):
    check = """
        same(traced(-x), net(-x))
        traced(x).sum().backward()
        assert net.conv.weight.grad.device.type == "xla"
    """
    cell = f"traced = torch.jit.trace(net, {example})"
    repaired(CNN, cell, check, error="requires grad", rules=["convolution-traced-on-xla"])


def test_a_convolution_and_attention_on_xla_are_drawn(repaired):
    setup = CNN + "    attends = True\n    from torch.utils.tensorboard import SummaryWriter"
    cell = "with SummaryWriter('log') as board:\n    board.add_graph(net, [x])"
    check = "assert {'aten::_convolution', 'aten::softmax'} <= set(drawn('log')) and net.conv.weight.is_xla"
    repaired(
        setup, cell, check, error="requires grad", rules=["convolution-traced-on-xla", "attention-fast-path"]
    )


def test_an_encoder_traced_on_xla_is_left_alone(left_alone):
    left_alone("""
        import torch_xla
        layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).to(torch_xla.device()).eval()
        x = torch.randn(1, 2, 4, device=torch_xla.device())
        traced = torch.jit.trace(layer, x)
        same(traced(-x), layer(-x))
    """)


@pytest.mark.no_device
def test_an_example_that_a_script_does_not_need_is_still_taken(repaired):
    setup = """
        def flip(x):
            return x if x.sum() > 0 else -x
        batches = iter([torch.ones(2), torch.zeros(2)])
    """
    check = "same(traced(-torch.ones(2)), torch.ones(2)); assert len(list(batches)) == 1"
    cell = "traced = torch.jit.trace(flip, next(batches))"
    repaired(setup, cell, check, error="not close", rules=["trace-keeps-one-path"])


@pytest.mark.no_device
@pytest.mark.parametrize(
    "line",
    [
        "seen.append(x.shape)",
        "global calls; calls += 1",
        "meter.count += 1",
        "Net.count += 1",
        "total.add_(1)",
        "self.plain += 1",
        "self.weight.data.mul_(2)",
        "open('log.txt', 'a').write('called')",
        "next(ticks)",
        "table.execute('insert into calls values (1)')",
        "self.inner(x)",
    ],
)
def test_looking_at_a_model_repeats_nothing_that_it_does(started, line):
    setup = f"""
        import itertools, pathlib, sqlite3
        table = sqlite3.connect(':memory:')
        table.execute('create table calls (number)')
        class Meter:
            count = 0
        class Net(nn.Module):
            count = 0
            def __init__(self):
                super().__init__()
                self.weight, self.plain, self.inner = nn.Parameter(torch.ones(2)), torch.zeros(()), nn.Tanh()
            def forward(self, x):
                {line}
                if x.isnan().any():
                    raise ValueError("NaN")
                return x * 2
        seen, calls, meter, total, ticks, net = [], 0, Meter(), torch.zeros(()), itertools.count(), Net()
        net.inner.register_forward_hook(lambda layer, given, result: seen.append(result.tolist()))
        pathlib.Path("log.txt").write_text("")
    """
    cell = "traced = torch.jit.trace(net, torch.ones(2), check_trace=False)"
    state = "seen, calls, meter.count, Net.count, total, net.plain, net.weight, ticks, open('log.txt').read()"
    state += ", table.total_changes"
    nb, plain = started(setup), started(setup, portnb=False)
    plain.run(cell)
    wanted = plain.run(state).value
    nb.run("pathlib.Path('log.txt').write_text('')")
    nb.port(cell)
    assert nb.run(state).value == wanted


def test_a_convolution_that_cannot_be_tried_is_still_traced_on_the_cpu(started):
    nb = started(
        CNN + "    net.conv.register_forward_hook(lambda *given: open('log.txt', 'a').write('.') and None)"
    )
    cell = "with torch.no_grad():\n    traced = torch.jit.trace(net, x, check_trace=False)"
    assert nb.port(cell).rules == ["convolution-traced-on-xla"]
    nb.run("assert open('log.txt').read() == '.'\nsame(traced(-x), net(-x))")


@pytest.mark.no_device
def test_trying_a_wrapper_repeats_nothing(started):
    nb = started("""
        seen = []
        class Net(nn.Module):
            def forward(self, x, **unused):
                seen.append(x.tolist())
                return x * 2, None
    """)
    assert nb.port("torch.jit.trace(Net(), torch.ones(2))", fails=True).status == "offered"
    nb.run("assert seen == [[1, 1]], seen")
