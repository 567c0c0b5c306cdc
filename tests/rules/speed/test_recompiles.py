import textwrap

import pytest

LOOP = """
model = new().to(device)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
table = torch.randn(30, 4).to(device)
criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0]).to(device))
def train():
    for i, (x, y) in enumerate(batches[:7]):
        x, y = x.to(device), y.to(device)
        out = model(x)
{}
        opt.zero_grad()
        loss.backward()
        opt.step()
        torch_xla.sync()
        print(loss.item())
train()
"""


def loop(body):
    return LOOP.format(textwrap.indent(body, " " * 8))


FIXED = [
    ("boolean-mask", "loss = out[y > 0].mean()"),
    ("boolean-mask", "keep = x[:, :3] > 0\nloss = torch.sum((out[keep] - x[:, :3][keep].log()) ** 2) / 9"),
    ("boolean-mask", "keep = y != 1\nout, y = out[keep], y[keep]\nloss = criterion(out, y)"),
    ("boolean-mask", "keep = y != 1\nloss = F.mse_loss(out[keep], x[:, :3][keep])"),
    ("boolean-mask", "out[out < 0] = 0\nout[y == 1] = 0.5\nloss = out.sum()"),
    ("boolean-mask", "big = out > 0\nout[big] *= 0.5\nout[big] = out[big] ** 2\nloss = out.sum()"),
    ("boolean-mask", "loss = out.masked_select(out > 0).sum()"),
    ("moving-index", "loss = (out * table[i, :3] + table[-i - 1].sum()).mean()"),
    ("moving-index", "loss = model(table.t()[..., 2 * i : 2 * i + 4]).mean()"),
    ("moving-index", "table[i] = x.mean(0)\nloss = out.mean() * table.sum()"),
    ("baked-number", "loss = out.abs().pow(1.1 + i / 10).mean() + ((1.5 + i) ** out).mean()"),
    ("baked-number", "loss = (out * torch.arange(i + 2, i + 5, device=device)).mean()"),
]


@pytest.mark.parametrize(("rule", "body"), FIXED)
def test_one_graph_serves_every_step(port, rule, body):
    ported = port(loop(body))
    assert set(ported.result.rules) == {rule}
    assert (ported.fallbacks, ported.executions) == ([], 7)
    assert ported.compiles <= 2


@pytest.mark.parametrize(
    "call",
    [
        "F.cross_entropy(scores[real], labels[real])",
        "F.nll_loss(scores[real], labels[real], ignore_index=2, reduction='sum')",
        "criterion(scores[labels > 0], labels[labels > 0])",
    ],
)
def test_a_masked_loss_over_classes_needs_no_pasted_function(port, call):
    body = "labels = y.view(2, 4)\nreal = labels > 0\n"
    body += "scores = out.view(2, 4, 3).masked_fill(~real[..., None], torch.nan)\n"
    ported = port(loop(f"{body}loss = {call}"))
    assert ported.result.rules == ["boolean-mask"] and "loss_where" not in ported.result.source
    assert (ported.fallbacks, ported.executions) == ([], 7)


@pytest.mark.parametrize(
    "body",
    [
        "loss = out[:, 0].mean() * (0.9**i) + out.clamp(max=i + 2.5).mean()",
        "loss = sum(out[:, t].mean() * t for t in range(3))\nfor t in range(8):\n    loss = loss + out[t, 0]",
        "loss = out.mean() + batches[i][0][i].sum().to(device)",
        "loss = out[y].mean()",
    ],
)
def test_numbers_and_indices_that_compile_nothing(xla, body):
    assert xla.port(loop(body)).findings == []


@pytest.mark.parametrize(
    ("body", "rule", "said"),
    [
        ("shift = i + 1\nloss = out.roll(shift, 0)[0].sum()", "keeps-compiling", "`shift` went from "),
        ("part = out[: i + 1]\nloss = part.mean()", "keeps-compiling", ", 3) to ("),
        ("row = table[i]\nrow += 1\nloss = out.mean() * table.sum()", "keeps-compiling", "`table[i]`"),
        ("loss = out[out > 0].std()", "boolean-mask", "torch.where"),
    ],
)
def test_what_cannot_be_fixed_is_named_with_its_line(xla, body, rule, said):
    result = xla.port(loop(body))
    assert (result.rules, result.status) == ([rule], "warned")
    assert said.strip("`") in result.said
    assert result.findings[0]["line"] in (10, 11)


def test_a_fix_takes_effect_while_the_loop_runs(xla):
    xla.port(loop("loss = (out.abs() ** (1.1 + i / 10)).mean()").replace("batches[:7]", "batches * 40"))
    xla.run("""
        import portnb
        steps = portnb.last_report().steps
        before, after = ([s for s in steps if s.after_fix is fixed] for fixed in (False, True))
        assert len(before) <= 4 and all(step.compiles == 1 for step in before)
        assert sum(step.compiles for step in after) <= 2 and {step.executions for step in after} == {1}
        assert 100 < len(steps) < 320
        assert torch_xla._XLAC._xla_counter_value("MarkStep") == 320
        """)


def test_an_interrupted_loop_is_still_diagnosed(xla):
    result = xla.port(loop("if i == 4: raise KeyboardInterrupt\nloss = out.roll(i, 0)[0].sum()"), fails=True)
    assert result.rules == ["keeps-compiling"]


def test_a_short_last_batch_that_recurs_is_fine(xla):
    cell = loop("loss = F.cross_entropy(out, y)").replace("batches[:7]", "loader").replace("\ntrain()", "")
    data = "loader = torch.utils.data.DataLoader([(x, y) for x, y in zip(*batches[0])], batch_size=3)\n"
    assert xla.port(data + cell + "for epoch in range(4):\n    train()").findings == []


SHARED = [
    (
        "boolean-mask",
        "return F.mse_loss(a[at], b[at])",
        "out, x[:, :3], y > 0",
        ["t, t + 1, on([0, 2, 2])", "t, t + 1, slice(1, 3)", "t[:, :1], t[:, 0], t[:, 0] > 3"],
    ),
    (
        "boolean-mask",
        "return ((a[at] - b[at]) ** 2 * weight).mean()",
        "out, x[:, :3], y > 0",
        ["t, t[:3] * 2, [0, 2]", "n, n * 2, n > 3", "t[:, 0], t[:, 1], t[:, 0] > 3, on([1.0, 2.0])"],
    ),
    (
        "boolean-mask",
        "a = a * 1\n    a[at] *= weight\n    a[a < 0] = 0\n    return a.sum()",
        "out, None, y > 0",
        ["t - 4, None, on([1])", "n - 4, None, 0"],
    ),
    (
        "moving-index",
        "return (a[at] * 2).sum() * b",
        "table, out.mean(), i",
        ["[n, n + 1], 1, 1", "t, 1, on([0, 1])", "{'k': n}, 1, 'k'", "t, 1, (1, 2)"],
    ),
    (
        "baked-number",
        "return (a**at).sum()",
        "out.abs(), None, 1.1 + i / 10",
        ["n, None, 2", "t.long(), None, 2", "2, None, t[0]"],
    ),
]


@pytest.mark.parametrize(("rule", "body", "given", "others"), SHARED)
def test_a_rewritten_function_serves_its_later_callers(port, xla, rule, body, given, others):
    helper = f"def helper(a, b, at, weight=0.5):\n    {body}\n"
    ported = port(helper + loop(f"loss = helper({given})"))
    assert set(ported.result.rules) == {rule} and ported.compiles <= 2
    xla.run(helper.replace("helper", "original"))
    xla.run(
        "on = lambda data: torch.tensor(data).to(device)\nn = torch.arange(12.0).view(4, 3).numpy()\nt = on(n)"
    )
    for arguments in others:
        xla.run(f"torch.testing.assert_close(helper({arguments}), original({arguments}))")


def test_a_function_that_returns_a_slice_still_gives_other_callers_a_view(port, xla):
    helper = "def window(rows, start, count=2):\n    return rows[start : start + count]\n"
    ported = port(helper + loop("loss = model(window(table, i)).mean()"))
    assert ported.result.rules == ["moving-index"] and ported.compiles <= 2
    xla.run("window(table, 3).zero_()\nassert table[3:5].abs().sum().item() == 0")


def test_a_selection_is_not_widened_past_a_change_of_its_source(xla):
    result = xla.port(
        loop("keep = y > 0\npart = out[keep]\nout.mul_(2)\nloss = part.sum()").replace(":7]", ":3]")
    )
    assert (result.rules, result.status) == (["boolean-mask"], "warned")


ROWS = """
model = new().to(device)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
pairs = [([[1.0, 0.0, 2.0, n / 99]] * n, [1] * n) for n in (65, 66, 67, 68, 69, 70, 71)]
for step, (rows, labels) in enumerate(pairs):
    loss = F.cross_entropy(model(torch.tensor(rows).to(device)), torch.tensor(labels).to(device))
    opt.zero_grad()
    loss.backward()
    opt.step()
    torch_xla.sync()
    print(loss.item())
"""


def test_trimming_batches_of_many_sizes_is_offered(port, xla):
    offered = xla.port(ROWS)
    assert (offered.rules, offered.status) == (["varying-rows"], "offered")
    ported = port(ROWS.replace("(65, 66, 67, 68, 69, 70, 71)", "range(73, 80)"), "--fix all")
    assert "rows, labels = trim" in ported.result.source and ported.compiles <= 2


def test_an_evaluation_is_never_trimmed(xla):
    cell = "\n".join(line for line in ROWS.splitlines() if "opt." not in line and "backward" not in line)
    assert xla.port(cell, "--fix all").rules == ["keeps-compiling"]


def test_padding_in_a_collate_function_is_offered(port):
    ported = port(
        """
        rows = [torch.arange(1, n) for n in (3, 10, 5, 11, 7, 12, 9, 11, 11, 13, 13, 14)]
        def collate(items):
            longest = max(len(item) for item in items)
            return torch.stack([F.pad(item, (0, longest - len(item))) for item in items])
        for tokens in torch.utils.data.DataLoader(rows, batch_size=2, collate_fn=collate):
            total = tokens.to(device).sum()
            torch_xla.sync()
            print(total.item())
        """,
        "--fix all",
    )
    assert [(f["rule"], f["fix"]["safety"]) for f in ported.result.findings] == [("varying-length", "unsafe")]
    assert ported.compiles == 1


GPT = """
class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(20, 8), nn.Embedding(5, 8), nn.Linear(8, 20)
    def forward(self, idx):
        x = self.words(idx) + self.places(torch.arange(idx.shape[1], device=idx.device))
        return self.head(x.cumsum(1).sin()), None
    def generate(self, idx, count, block=5):
        for _ in range(count):
            idx_cond = idx if idx.size(1) <= block else idx[:, -block:]
            logits, _ = self(idx_cond)
            logits = logits[:, -1, :]
            idx_next = logits.argmax(-1, keepdim=True)
            idx = torch.cat((idx, idx_next), dim=1)
        return idx
torch.manual_seed(0)
gpt = GPT().to(device)
print(gpt.generate(torch.tensor([[1, 2], [3, 4]]).to(device), 8).tolist())
"""


@pytest.mark.parametrize("window", [None, "idx[:, -min(block, idx.shape[1]):]"])
def test_generation_with_a_moving_window_gives_the_same_tokens(port, window):
    usual = "idx if idx.size(1) <= block else idx[:, -block:]"
    ported = port(GPT.replace(usual, window or usual), "--fix all")
    assert set(ported.result.rules) == {"missing-sync", "growing-sequence"}
    assert ported.compiles <= 2


def test_a_model_that_lists_its_last_position_gives_the_same_tokens(port):
    ported = port(GPT.replace("sin())", "sin()[:, [-1]])"), "--fix all")
    assert set(ported.result.rules) == {"missing-sync", "growing-sequence"}
    assert ported.compiles <= 2


def test_a_model_that_slices_its_last_position_is_not_padded(xla):
    result = xla.port(GPT.replace("sin())", "sin()[:, -1:])"), "--fix all")
    assert result.rules == ["missing-sync", "keeps-compiling"]
