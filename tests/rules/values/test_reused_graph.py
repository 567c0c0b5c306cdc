"""Graphs that XLA cannot tell apart, since they differ only in which operands are the same tensor."""

import pytest
from rules.values.test_differences import SETUP, agrees_only_once_ported

PAIR = "a, b = (row.clone().to(WHERE) for row in start[0, 0, :2])\n"
TRIPLETS = """import random
random.seed(0)
torch.manual_seed(0)
net = nn.Linear(5, 3).to(WHERE)
optimizer = torch.optim.SGD(net.parameters(), 0.02)
pool = [row.clone().to(WHERE) for row in start.view(-1, 5)[:SIZE]]
def step():
    anchor, near, far = map(net, DRAW)
    optimizer.zero_grad()
    ((anchor - near).square().sum() - 0.3 * (anchor - far).square().sum()).backward()
    optimizer.step()
for _ in range(60):
    step()
    torch_xla.sync()
got = net.weight.detach().cpu()"""


@pytest.mark.parametrize(
    "read",
    [
        "x.cpu()",
        "x.to('cpu', torch.float64)",
        "x.sum().item()",
        "x.tolist()",
        "x.numpy(force=True)",
        "float(f'{x.sum():.2f}')",
        "int(bool(x.sum() > 0))",
        "str(x).count('-')",
        "torch.ones(5).add_(x)",
        "torch.ones(5).mul_(x)",
        "torch.ones(5).copy_(x)",
        "torch.add(x, 1, out=torch.ones(5))",
        "x.to(torch.ones(5))",
        "x.type_as(torch.ones(5))",
        "x.type(torch.FloatTensor)",
        "torch.ones(5).new_tensor(x)",
        "torch.as_tensor(x, device='cpu')",
        "x.to('cpu:0')",
        "x.unique().cpu()",
        "torch.copysign(x, -2).cpu() * (x > 0).nonzero().sum().cpu()",
    ],
)
def test_a_read(new_shell, read):
    cell = PAIR + f"read = lambda x: {read}\ngot = [read((a - b) / a), read((a - b) / b)]"
    agrees_only_once_ported(new_shell, "", cell, "reused-graph")


def test_a_write_from_the_cpu_is_no_read(nb):
    nb.run(SETUP + PAIR.replace("WHERE", "device"))
    assert not nb.port("got = [((a - b) / under).copy_(start[0, 0, 0]) for under in (a, b)]").rules


def test_a_read_after_a_loop_of_the_other(new_shell):
    cell = PAIR + "got = [((a - b) / a).cpu() for _ in range(20)]\ngot.append(((a - b) / b).cpu())"
    agrees_only_once_ported(new_shell, "", cell, "reused-graph")


def test_a_read_keeps_the_gradient(new_shell):
    cell = """a.requires_grad_()
(((a - b) / a).cpu().sum() + ((a - b) / b).cpu().square().sum()).backward()
got = a.grad.cpu()"""
    agrees_only_once_ported(new_shell, "", PAIR + cell, "reused-graph")


def test_a_read_leaves_the_old_value_for_what_waits_for_it(new_shell):
    cell = """got = [((a - b) / a).cpu(), ((a - b) / b).cpu()]
torch_xla.sync()
old = a * 2
a += 1
got += [a.cpu().clone(), old.cpu()]"""
    agrees_only_once_ported(new_shell, "", PAIR + cell, "reused-graph")


def test_a_read_in_a_later_cell(nb):
    nb.run(SETUP + PAIR.replace("WHERE", "device"))
    assert not nb.port("first = (a.outer(b) @ a).cpu()").rules
    assert nb.port("second = (a.outer(b) @ b).cpu()").rules == ["reused-graph"]
    nb.run("a, b = a.cpu(), b.cpu()\ntorch.testing.assert_close(second, a.outer(b) @ b)")


def test_a_sync(new_shell):
    cell = """got = []
for under in (a, b):
    change = (a - b) / under
    torch_xla.sync()
    got.append(change.cpu())"""
    agrees_only_once_ported(new_shell, "", PAIR + cell, "reused-graph")


@pytest.mark.parametrize("size", [4, 20], ids=["often", "seldom"])
def test_a_step_that_draws_a_tensor_twice(new_shell, size):
    cell = TRIPLETS.replace("SIZE", str(size)).replace("DRAW", "random.choices(pool, k=3)")
    agrees_only_once_ported(new_shell, "", cell, "reused-graph")


def test_a_read_in_a_step_speaks_for_its_sync(new_shell):
    cell = """weight = torch.ones(5, device=WHERE, requires_grad=True)
got = []
for under in (a, a, b):
    loss = ((a - b) / under * weight).sum()
    if loss.item() > 1e9:
        break
    loss.backward()
    torch_xla.sync()
    got.append(weight.grad.cpu().clone())
    weight.grad = None"""
    agrees_only_once_ported(new_shell, "", PAIR + cell, "reused-graph")


def test_other_tensors_in_the_same_places_are_left_alone(nb):
    nb.run(SETUP + "before = torch_xla._XLAC._xla_step_marker")
    cell = TRIPLETS.replace("SIZE", "4").replace("DRAW", "random.sample(pool, k=3)")
    cell += f"\n{PAIR}both = [((a - b) / a).cpu(), ((b - a) / b).cpu()]"
    assert "reused-graph" not in nb.port(cell.replace("WHERE", "device")).rules
    nb.run("assert torch_xla._XLAC._xla_step_marker is before")


def test_reads_and_syncs_inside_a_transform(nb):
    nb.run(SETUP + PAIR.replace("WHERE", "device"))
    cell = """def f(x):
    y = (x - b) / b
    torch_xla.sync()
    return y.sum() * y.sum().item()
slope = torch.func.grad(f)(a).cpu()"""
    check = "torch.testing.assert_close(slope, (((a - b) / b).sum() / b).cpu())"
    nb.port(cell)
    nb.run(check)
    for end in ("y.cpu()", "torch_xla.sync()"):
        assert nb.port(f"y = (a - b) * a\n{end}\ny = (a - b) * b\n{end}").rules == ["reused-graph"]
    nb.run(f"{cell}\n{check}")


@pytest.mark.parametrize("join", ["torch.stack", "torch.cat", "torch.vstack"])
def test_samples_from_a_replay_memory(new_shell, join):
    cell = f"""import random
random.seed(0)
states, got = [row.clone().to(WHERE) for row in start[0, 0]], []
for _ in range(12):
    before, after = zip(*random.sample(list(zip(states, states[1:])), 3))
    change = {join}(before) * 2 - {join}(after)
    torch_xla.sync()
    got.append(change.cpu())"""
    agrees_only_once_ported(new_shell, "", cell, "reused-graph")


def test_joins_can_still_be_compiled_and_mapped(nb):
    nb.run(
        SETUP + "a, b = start[0].to(device), start[1].to(device)\ndef join(a, b): return torch.cat([a, b, a])"
    )
    cell = """other = torch.cat([a, b, b])
both = join(a, b), torch.compile(join, backend="openxla")(a, b)
mapped, slope = torch.vmap(join)(a, b), torch.func.grad(lambda a: join(a, b).sum())(a)"""
    assert "reused-graph" in nb.port(cell).rules
    nb.run(f"""{cell}
assert torch.compile(join, backend="openxla")(b, a).cpu().equal(join(*start.flip(0)))
assert all(one.cpu().equal(join(*start)) for one in both)
assert mapped.cpu().equal(torch.vmap(join)(*start)) and slope.min() == slope.max() == 2""")
