"""Work that only the host reads moves to the CPU, where no shape and no index compiles."""

import textwrap

import pytest

TRAIN = """
import numpy as np
model = new().to(device)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
def share(guesses, labels):
    return (guesses == labels).float().sum() / max(len(labels), 1)
def train():
    kept, total = [], 0
    for x, y in batches[:6]:
        x, y = x.to(device), y.to(device)
        out = model(x)
        loss = F.cross_entropy(out, y)
        best, real = out.argmax(1), x[:, 0] > 0
{}
        opt.zero_grad()
        loss.backward()
        opt.step()
        torch_xla.sync()
    print(loss.item(), float(total), torch.cat(kept).tolist() if kept else 0)
train()
"""


def train(body):
    return TRAIN.format(textwrap.indent(body, " " * 8))


@pytest.mark.parametrize(
    "body",
    [
        "y = torch.masked_select(y, real)\nbest = best.masked_select(real)\nkept.append(best)\n"
        "total += np.mean(y.cpu().numpy() == best.cpu().numpy())",
        "total += share(best[real], y[real])",
        "wrong = (best != y).nonzero().flatten()\nkept.append(y[wrong])",
        "(rows,) = torch.where(real)\nprint(rows.tolist(), len(best.unique()))",
    ],
)
def test_a_selection_for_metrics_is_made_on_the_host_after_the_sync(port, body):
    ported = port(train(body))
    assert set(ported.result.rules) == {"boolean-mask", "host-read"}
    assert (ported.fallbacks, ported.executions) == ([], 6)


@pytest.mark.parametrize(
    "body",
    [
        "picked = out[real]\nkept.append(picked.detach()[:, 0])\nloss = loss + picked.square().sum(1).sum()",
        "rows = real.nonzero()[:, 0]\nprint(model(x[rows]).sum().item())",
    ],
)
def test_a_selection_that_the_device_needs_stays_there(xla, body):
    result = xla.port(train(body).replace(":6]", ":3]"))
    assert "boolean-mask" in result.rules and ".cpu()" not in result.source


SCORES = """
import numpy as np
scores = new().to(device)(batches[0][0].to(device)).detach()
labels = batches[0][1].to(device)
torch_xla.sync()
"""


@pytest.mark.parametrize(
    ("cell", "wanted"),
    [
        ("for row in scores:\n    print(row.max().item())", "in scores.cpu():"),
        ("for i in range(6):\n    print(scores.max(1)[1][i].item())", "scores_cpu.max(1)[1][i]"),
        (
            """
            wrong = [0, 0, 0]
            for index, row in enumerate(scores):
                if torch.argmax(row) != labels[index]:
                    wrong[labels[index]] += 1
            print(wrong)
            """,
            "labels_cpu = labels.cpu()\n",
        ),
        (
            "print([float(a[0] * b) for a, b in zip(scores[:5], labels)])",
            "zip(scores.cpu()[:5], labels.cpu())",
        ),
        (
            """
            hits = [0, 0, 0]
            for i in range(len(labels)):
                label = labels[i]
                hits[label] += (scores[i].argmax() == label).item()
            print(hits)
            """,
            "scores_cpu = scores.cpu()\n",
        ),
        (
            """
            def shade(values):
                print([int(values[i] * 100) for i in range(len(values))])
            def show(state, first):
                for column in range(state.shape[1]):
                    shade(abs(state[first:, column]))
            show(np.ones((2, 2)), 0)
            show(scores, 1)
            """,
            "show(scores.cpu(), 1)",
        ),
    ],
)
def test_a_tensor_that_a_loop_only_looks_at_is_copied_once(port, cell, wanted):
    ported = port(SCORES + textwrap.dedent(cell))
    assert ported.result.rules == ["moving-index"]
    assert wanted in ported.result.source
    assert (ported.compiles, ported.syncs) == (1, 1)


@pytest.mark.parametrize(
    "cell",
    [
        "for row in scores[:2]:\n    row += 1\n    print(row[0].item())\nprint(scores.sum().item())",
        "same = scores\nfor i in range(2):\n    same[1] = 5.0\n    print(scores[i, 0].item())",
        "head = new(3, 1).to(device)\nfor row in scores[:2]:\n    print(head(row).item())",
    ],
)
def test_a_tensor_that_a_loop_changes_or_computes_with_stays(port, cell):
    assert ".cpu()" not in port(SCORES + cell).result.source
