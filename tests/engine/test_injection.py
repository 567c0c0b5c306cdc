"""A failure is injected around each call of several training loops in turn, late in the run.

Every run must end as the unbroken one does, or in a stop that leaves things as they were at the failure.
`pytest -s` prints the count of each.
"""

import ast
import textwrap
from collections import Counter

import pytest
from stand_in import RULE

SETUP = """
import os, sqlite3, torch, torch_xla
import torch.nn.functional as F
from torch import nn
device = torch_xla.device()

def reset(late):
    global model, optimizer, schedule, data, stream, history, database, fails_from, seen
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    data = [(torch.randn(4, 3), torch.randn(4, 1)) for _ in range(6)]
    stream, history, fails_from, seen = iter(data), [], late, []
    database = sqlite3.connect(":memory:")
    database.execute("create table rows (step)")
    open("log.txt", "w").close()
    torch_xla.sync()

def broken(value, why=""):
    if schedule.last_epoch >= fails_from:
        raise RuntimeError("this is broken " + why)
    return value

def mended(value, why=""):
    return value

def state():
    tensors = [*model.state_dict().values(), *(s["momentum_buffer"] for s in optimizer.state.values())]
    numbers = [t.cpu().double().round(decimals=4).tolist() for t in tensors]
    outside = open("log.txt").read(), database.execute("select * from rows").fetchall(), len(list(stream))
    return numbers, schedule.last_epoch, [round(float(value), 4) for value in history], outside
"""
LOOPS = {
    "top level": """
        for epoch in range(3):
            for x, y in data[:2]:
                optimizer.zero_grad()
                loss = F.mse_loss(model(x.to(device)), y.to(device))
                loss.backward()
                optimizer.step()
                torch_xla.sync()
                history.append(loss.item())
            schedule.step()
            print("epoch", epoch)
    """,
    "a stream, a file and a database": """
        for step in range(3):
            x, y = next(stream)
            with open("log.txt", "a") as log:
                log.write(str(step))
            F.mse_loss(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
            database.execute("insert into rows values (?)", [step])
            schedule.step()
    """,
    "methods and a generator": """
        class Trainer:
            def batches(self):
                for x, y in stream:
                    yield x.to(device), y.to(device)
            def step(self, x, y):
                optimizer.zero_grad()
                loss = F.mse_loss(model(x), y)
                loss.backward()
                optimizer.step()
                torch_xla.sync()
                return loss.item()
            def fit(self):
                for x, y in self.batches():
                    history.append(self.step(x, y))
                    print("epoch", len(history))
                    schedule.step()
        Trainer().fit()
    """,
}


def injections(loop, why):
    """The loop with `broken(...)` around one call, for each of its calls."""
    lines = loop.splitlines(keepends=True)
    for node in ast.walk(ast.parse(loop)):
        if isinstance(node, ast.Call):
            line = lines[node.lineno - 1]
            call = line[node.col_offset : node.end_col_offset]
            changed = f"{line[: node.col_offset]}broken({call}, {why!r}){line[node.end_col_offset :]}"
            yield "".join([*lines[: node.lineno - 1], changed, *lines[node.lineno :]])


def printed(result):
    return [line for line in result.output.splitlines() if line.startswith("epoch")]


def plain_run(shell, cell, late):
    shell.run(f"reset({late})")
    result = shell.attempt(cell)
    return shell.run("state()").value, printed(result)


@pytest.mark.parametrize("why", ["here", "redo"])
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_every_injected_failure_ends_as_unbroken_or_in_a_true_stop(nb, plain, loop, why, request):
    loop, outcomes = textwrap.dedent(loop).strip(), Counter()
    nb.run(RULE)
    for shell in (nb, plain):
        shell.run(SETUP)
    unbroken = plain_run(plain, loop, late=99)
    for cell in injections(loop, why):
        nb.run("reset(2)")
        result = nb.port(cell, "--quiet --ignore layer-differs", fails=None)
        ending = nb.run("state()").value, printed(result)
        if result.error is None:
            assert ending == unbroken, cell
            outcomes["repaired" if "stand-in" in result.rules else "never failed"] += 1
        else:
            assert ending == plain_run(plain, cell, late=2), cell
            assert result.status == "offered" and "kept the state" in result.output, cell
            outcomes["stopped"] += 1
    print(request.node.name, dict(outcomes))
    assert outcomes["repaired"] >= 8
