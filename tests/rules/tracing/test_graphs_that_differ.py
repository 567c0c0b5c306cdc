import pytest

pytestmark = pytest.mark.no_device
DIFFERED = "Graphs differed"
ENCODER = """
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
            self.body = nn.Sequential(nn.Linear(8, 8), nn.TransformerEncoder(layer, 2))
        def forward(self, x):
            return self.body(x)
        def pooled(self, x):
            return self.body(x).mean(1)
    net = Tagger().eval()
"""


def test_a_nested_encoder_traced_in_a_function_stays_differentiable(repaired):
    cell = """
        from torch.jit import trace as record
        def ship(model):
            return record(model, torch.randn(2, 3, 8))
        traced = ship(net)
    """
    check = """
        x = torch.randn(2, 3, 8, requires_grad=True)
        same(*(torch.autograd.grad(f(x)[..., 0].sum(), x) for f in (traced, net)))
        assert torch.backends.mha.get_fastpath_enabled()
    """
    result = repaired(ENCODER, cell, check, error=DIFFERED, rules=["attention-fast-path"])
    assert "check_trace" not in result.source and "_transformer_encoder_layer_fwd" in result.said
    result.shell.run("""
        first, second = portnb.last_report().findings[0].graphs.before
        assert [n.op for n in second.nodes if n.mark == "failing"] == ["_transformer_encoder_layer_fwd"]
        assert not first.derived and ("[2, 3, 8]", "cpu") in [(n.shape, n.device) for n in first.nodes]
    """)


def test_a_trace_that_is_the_cells_value_is_still_shown(started):
    assert "Tagger" in started(ENCODER).port("torch.jit.trace(net, torch.randn(2, 3, 8))").value


def test_attention_under_trace_module(repaired):
    cell = 'traced = torch.jit.trace_module(net, {"pooled": torch.randn(2, 3, 8)})'
    check = "x = torch.randn(2, 3, 8); same(traced.pooled(x), net.pooled(x))"
    repaired(ENCODER, cell, check, error=DIFFERED, rules=["attention-fast-path"])


def test_attention_that_keeps_one_path_is_left_alone(left_alone):
    left_alone("""
        attend = nn.MultiheadAttention(8, 2).eval()
        x = torch.randn(3, 2, 8)
        traced = torch.jit.trace(attend, (x, x, x))
    """)


def test_a_cached_grid_is_built_before_the_trace_and_statistics_are_counted_once(repaired):
    setup = """
        class Head(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm, self.grids = nn.BatchNorm1d(3), {}
            def forward(self, x, y):
                if "grid" not in self.grids:
                    self.grids["grid"] = torch.arange(3.0).cos()
                return self.norm(x) + y * self.grids["grid"]
        head, twin = Head(), Head()
        x = torch.randn(4, 3)
        twin.grids["grid"] = torch.arange(3.0).cos()
        torch.jit.trace(twin, (x, x))
    """
    check = """
        assert head.training
        same(head.state_dict(), twin.state_dict())
        same(traced(-x, x), head(-x, x))
    """
    cell = "traced = torch.jit.trace(head, (x, torch.ones(4, 3)))"
    result = repaired(setup, cell, check, error=DIFFERED, rules=["state-built-in-forward"])
    assert "self.grids" in result.said and "line 7" in result.said


def test_a_layer_made_in_the_first_call(repaired):
    setup = """
        class Late(nn.Module):
            def forward(self, x):
                if "top" not in self._modules:
                    self.top = nn.Linear(x.shape[1], 2)
                return self.top(x)
        late = Late().eval()
    """
    check = "x = torch.randn(2, 5); same(traced(x), late(x))"
    cell = "traced = torch.jit.trace(late, torch.ones(2, 5))"
    repaired(setup, cell, check, error=DIFFERED, rules=["state-built-in-forward"])


@pytest.mark.parametrize("call", ["torch.jit.trace(net, x)", "torch.export.export(net, (x,)).module()"])
def test_lazy_layers(repaired, call):
    setup = "net = nn.Sequential(nn.LazyLinear(4), nn.Tanh()); net[1].eval(); x = torch.ones(2, 3)"
    check = "same(made(-x), net(-x)); assert net[0].training and not net[1].training"
    repaired(setup, f"made = {call}", check, error="uninitialized", rules=["lazy-layers"])


def test_layers_skipped_at_random_in_training(repaired):
    setup = """
        class Skipping(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(16))
            def forward(self, x):
                for layer in self.layers:
                    if not (self.training and random.random() < 0.5):
                        x = x + layer(x)
                return x
        random.seed(0)
        net, x = Skipping(), torch.ones(1, 2)
    """
    check = "assert net.training; same(traced(-x), net.eval()(-x))"
    rules = ["traced-in-training-mode"]
    repaired(
        setup, "traced = torch.jit.trace(net, x)", check, error=DIFFERED, rules=rules, options="--fix all"
    )


@pytest.mark.parametrize("example", ["x", "next(iter([x]))"])
def test_dropout_kept_in_a_trace_is_offered_eval_mode(repaired, started, example):
    setup = "net, x = nn.Sequential(nn.Linear(2, 50), nn.Dropout()), torch.ones(1, 2)"
    cell, check = (
        f"traced = torch.jit.trace(net, {example})",
        "assert net.training; same(traced(x), net[0](x))",
    )
    assert started(setup).port(cell).status == "offered"
    repaired(setup, cell, check, error="not close", rules=["traced-in-training-mode"], options="--fix all")


def test_dropout_that_is_meant_is_left_alone(left_alone):
    left_alone("""
        net, x = nn.Sequential(nn.Linear(2, 50), nn.Dropout()), torch.ones(1, 2)
        sampler = torch.jit.trace(net, x, check_trace=False)
        trained = torch.jit.trace(net, x)
        weights = list(trained.parameters())
    """)


@pytest.mark.parametrize(
    ("draw", "options", "mean"),
    [
        ("torch.tensor(np.random.normal(2, 0.5, size=x.shape), dtype=torch.float32)", "", 2),
        ("torch.from_numpy(np.random.rand(400)).float()", ", check_trace=False", 0.5),
        ("torch.as_tensor(rng.integers(1, 4, 400))", "", 2),
        ("random.uniform(1, 1.2)", "", 1.1),
    ],
)
def test_random_draws_move_to_torch(repaired, draw, options, mean):
    setup = f"""
        rng = np.random.default_rng(0)
        class Noisy(nn.Module):
            def forward(self, x):
                return x + {draw}
        x = torch.zeros(400)
    """
    check = f"""
        assert not torch.equal(traced(x), traced(x)), "frozen"
        assert abs(traced(x).mean() - {mean}) < 0.2 and traced(x).dtype == torch.float32
    """
    cell = f"traced = torch.jit.trace(Noisy(), x{options})"
    rules = ["randomness-frozen-in-trace"]
    repaired(setup, cell, check, error="differed|frozen", rules=rules, options="--fix all")


def test_a_draw_with_no_formula_is_explained(started):
    result = started().port(
        "traced = torch.jit.trace(lambda x: x * np.random.beta(1, 2), torch.ones(2))", fails=True
    )
    assert (result.rules, result.status) == (["randomness-frozen-in-trace"], "failed")


def test_numpy_draws_in_a_constructor_are_left_alone(left_alone):
    left_alone("""
        class Projection(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("basis", torch.tensor(np.random.rand(2, 2)).float())
            def forward(self, x):
                return x @ self.basis
        traced = torch.jit.trace(Projection(), torch.ones(1, 2), check_trace=False)
    """)


def test_an_unknown_cause_still_shows_where_the_graphs_part(started):
    nb = started("""
        class Counting(nn.Module):
            calls = 0
            def forward(self, x):
                self.calls += 1
                x = x.tanh()
                return x.roll(self.calls, 0)
        net = Counting()
    """)
    result = nb.port("torch.jit.trace(net, torch.arange(9.0))", fails=True)
    assert (result.rules, result.status, result.findings[0]["line"]) == (["graphs-differ"], "failed", 6)
    assert "`roll`" in result.said
    nb.run("assert net.calls == 3, 'only the tracer ran it'")


def test_lazy_running_statistics(started):
    nb = started("net = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()).eval()\nx = torch.randn(3, 4)")
    assert nb.port("traced = torch.jit.trace(net, x)").rules == ["lazy-layers"]
    nb.run("same(traced(x + 1), net(x + 1)); assert net[1].num_batches_tracked == 0")
