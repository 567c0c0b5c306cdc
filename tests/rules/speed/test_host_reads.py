import textwrap

import pytest

STEP = """
model = new().to(device)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
log = []
def accuracy(scores, labels):
    return (scores.argmax(1) == labels).float().mean().item()
for i, (x, y) in enumerate(batches):
    x, y = x.to(device), y.to(device)
    out = model(x)
    loss = F.cross_entropy(out, y)
    opt.zero_grad()
{forward}
    loss.backward()
{backward}
    opt.step()
    torch_xla.sync()
print(log, model.weight.cpu().sum().item())
"""


def step(forward="", backward=""):
    parts = {"forward": forward, "backward": backward}
    return STEP.format(**{k: textwrap.indent(textwrap.dedent(v), "    ") for k, v in parts.items()})


@pytest.mark.parametrize(
    "cell",
    [
        step("print(f'{i}: {loss:.4f}')"),
        step("value = float(loss.detach())\nlog.append(value)\nif i % 2:\n    print(i, value)"),
        step("log.append((out.argmax(1) == y).sum().item())"),
        step("print(model.weight.norm().item())\nprint('step', i)"),
        step("log.append(model.bias.tolist())"),
        step("guesses = out.argmax(-1).cpu().detach().numpy()\nlog.append(int(guesses.sum()))"),
        step(backward="log.append(model.weight.grad.abs().max().item())"),
        step(backward="norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)\nprint(norm.item())"),
    ],
)
def test_reads_move_after_the_sync_and_give_the_same_output(port, cell):
    ported = port(cell)
    assert ported.result.rules == ["host-read"]
    assert ported.executions == 8


def test_a_helper_that_reads_no_longer_runs_the_model_twice(port):
    source = port(step("log.append(accuracy(out, y))")).result.source
    assert source.index("torch_xla.sync()") < source.index("log.append")


@pytest.mark.parametrize(
    "cell",
    [
        step("scale = loss.item()\nloss = loss / scale"),
        step("if torch.isnan(loss):\n    break"),
        step(backward="if loss > 1.2:\n    print(i)\n    model.bias.grad.mul_(0.5)"),
    ],
)
def test_a_read_that_the_step_needs_is_named_and_stays(xla, cell):
    result = xla.port(cell)
    assert (result.rules, result.status) == (["host-read"], "warned")


@pytest.mark.parametrize(
    "branch",
    [
        """
        limit = 0.5
        norm = model.weight.grad.norm()
        if norm.item() > limit:
            for p in model.parameters():
                if p.grad is not None:
                    p.grad *= limit / (norm + 1e-6)
        """,
        """
        norm = model.weight.grad.norm()
        if 0.5 < norm: model.weight.grad.data.div_(norm)
        """,
        """
        for p in model.parameters():
            if p.grad.abs().max() > 0.2:
                p.grad = p.grad * (0.2 / p.grad.abs().max())
        """,
        """
        norm = model.weight.grad.norm()
        scale = min(1.0, 0.5 / norm)
        model.weight.grad.mul_(scale)
        """,
        """
        norm = model.weight.grad.norm()
        if norm > 0.5:
            scale = 0.5 / norm
        else:
            scale = 1.0
        model.weight.grad *= scale
        """,
    ],
)
def test_a_branch_that_scales_stays_on_the_device(port, branch):
    ported = port(step(backward=branch))
    assert ported.result.rules == ["tensor-branch"]
    assert ported.executions == 8


@pytest.mark.parametrize(
    "code",
    [
        "opt.param_groups[0]['lr'] = 0.1 / loss.item()",
        "log.append(loss.item())\nloss = loss / len(log)",
        "def check(value):\n    assert value < 9\ncheck(loss.item())",
        "log.append(loss.item())\nif i == 6:\n    continue",
        "print(f'{loss.item()=}')\nloss = loss * 2",
    ],
)
def test_a_read_stays_above_what_depends_on_it_or_may_leave(xla, code):
    cell = step(code)
    assert xla.port(cell).source.strip() == cell.strip()


def test_a_value_that_the_step_changes_through_an_alias_is_saved_first(port):
    ported = port(step("plain = loss\nlog.append(plain.item())\nloss += model.weight.abs().sum()"))
    assert (ported.result.rules, ported.executions) == (["host-read"], 8)


def test_a_branch_in_a_function_that_may_be_given_numbers_stays(xla):
    helper = "def clip(size):\n    if size > 0.5:\n        model.weight.grad.mul_(0.5 / size)\n"
    result = xla.port(helper + step(backward="clip(model.weight.grad.norm())"))
    assert "tensor-branch" not in result.rules
    xla.run("clip(0.0)")


def test_reads_after_a_sync_and_of_the_host_are_fine(xla):
    cell = step("print(len(x), out.shape, batches[i][1].sum().item())")
    assert xla.port(cell.replace("sync()", "sync()\n    log.append(accuracy(out, y))")).findings == []


def test_a_progress_bar_with_the_learning_rate_moves_below_the_sync(port):
    bar = "from tqdm import tqdm\nimport io\nbar = tqdm(file=io.StringIO())\n"
    shown = "bar.set_postfix(loss=loss.item(), lr=opt.param_groups[0]['lr'])\n    torch_xla.sync()\n"
    ported = port(bar + step().replace("torch_xla.sync()\n", shown) + "print(bar.postfix)")
    assert (ported.result.rules, ported.executions) == (["host-read"], 8)
