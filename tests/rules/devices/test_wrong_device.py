import textwrap

import pytest

SETUP = """
import copy, numpy as np, torch, torch_xla
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
x, labels = torch.randn(4, 3), torch.tensor([0, 1, 1, 0])
"""
# Each has an earlier cell and a cell to port, which give `got`. It must equal what they give on the CPU.
STRAYS = {
    "a lookup table": (
        "table = torch.arange(6.0).view(2, 3)\ndef look(ids):\n    return table[ids]",
        "got = look(labels.to(device)) + look(labels.to(device))",
        "table = torch.arange(6.0).view(2, 3).to(device)",
    ),
    "a hidden state made in forward": (
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn = nn.LSTM(3, 2)
            def forward(self, rows):
                h, c = torch.zeros(1, 2), torch.randn(1, 2) * 0
                return self.rnn(rows, (h, c))[0]
        net = Net().to(device)
        """,
        "got = net(x.to(device))",
        "torch.zeros(1, 2, device=rows.device)",
    ),
    "an input that forward reshapes": (
        """
        class Net(nn.Linear):
            def forward(self, rows):
                rows = rows.view(-1, 3)
                return F.linear(rows, self.weight)
        net = Net(3, 2).to(device)
        """,
        "got = net(x)",
        "net(x.to(device))",
    ),
    "arguments of a function with a loop": (
        """
        net = nn.Linear(3, 2).to(device)
        def total(rows):
            result = 0
            for _ in range(2):
                result = result + net(rows)
            return result
        """,
        "got = total(x)",
        "    rows = rows.to(device)",
    ),
    "a parameter that each turn assigns anew": (
        """
        net = nn.Linear(3, 3).to(device)
        def walk(point):
            for _ in range(2):
                point = point + net(point)
            return point
        """,
        "got = walk(x)",
        "    point = point.to(device)",
    ),
    "an input that other methods take apart": (
        """
        class Net(nn.Linear):
            def halves(self, rows):
                first, second = rows.chunk(2)
                return super().forward(first) + second[:, :2]
            def forward(self, batch):
                return self.halves(batch["rows"].flip(0))
        net = Net(3, 2).to(device)
        """,
        'got = net({"rows": x})',
        "part.to(device) for key, part in",
    ),
    "a matrix that is built in steps": (
        """
        class Net(nn.Linear):
            def __init__(self):
                super().__init__(3, 2)
                self.links = torch.ones(4, 4)
                self.links = self.links / 4
            def forward(self, rows):
                return torch.mm(self.links, rows)
        net = Net().to(device)
        """,
        "got = net(x.to(device))",
        "(self.links / 4).to(device)",
    ),
    "an input that follows a library's layer, beside a class that counts its calls": (
        """
        class Counted(nn.Identity):
            def forward(self, rows):
                calls.append(1)
                return rows
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer, self.last = nn.Linear(3, 3), Counted()
            def forward(self, rows, more):
                first = self.layer(rows)
                return self.last(torch.cat([first, more]))
        calls, net = [], Net().to(device)
        """,
        "got = net(x.to(device), x)",
        "x.to(device), x.to(device)",
    ),
    "a prior": (
        "prior = torch.distributions.MultivariateNormal(torch.zeros(3), torch.eye(3))",
        "z = x.clone().to(device).requires_grad_()\n(z.sum(1) + prior.log_prob(z)).sum().backward()\ngot = z.grad",
        "torch.eye(3).to(device)",
    ),
    "a batch in a comprehension": (
        "net = nn.Linear(3, 2).to(device)",
        "got = torch.cat([net(rows) for rows in x.split(2)])",
        "net(rows.to(device))",
    ),
    "labels in a generator": (
        "net = nn.Linear(3, 2).to(device)",
        "got = sum((net(a).argmax(1) == b).sum() for a, b in [(x, labels)])",
        "b.to(device)",
    ),
    "a layer that is built as it is called": (
        "",
        "got = nn.Linear(3, 2)(x.to(device))",
        "nn.Linear(3, 2).to(device)(",
    ),
    "a model that was loaded": (
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList([nn.Linear(3, 2)])
            def forward(self, rows):
                return self.layers[0](rows)
        torch.save(Net(), "net.pt")
        """,
        "net = torch.load('net.pt', weights_only=False)\ngot = net(x.to(device))",
        "weights_only=False).to(device)",
    ),
    "a second network": ("net = nn.Linear(3, 2)", "got = net(x.to(device))", "nn.Linear(3, 2).to(device)"),
    "a value that the user brought to the CPU": (
        "on_device = labels.to(device)",
        "guess = x.to(device).argmax(1).cpu()\ngot = guess == on_device",
        "on_device.cpu()",
    ),
    "a list to join": (
        "parts = list(x)",
        "parts.append(x[0].to(device))\ngot = torch.stack(parts)",
        "for part in parts",
    ),
    "a tensor that learns, from an earlier cell": (
        "weight = torch.randn(3, 2, requires_grad=True)\nopt = torch.optim.SGD([weight], lr=0.1)",
        "for _ in range(2):\n    (x.to(device) @ weight).sum().backward()\n    opt.step()\ngot = weight",
        ".requires_grad_(True)",
    ),
    "a list for NumPy": ("", "got = torch.tensor(np.mean([v for v in x.to(device)[0]]))", ".cpu()"),
    "a dict for pandas": (
        "import pandas as pd",
        "got = torch.tensor(pd.DataFrame({'a': x.to(device)[0]}).values)",
        ".cpu()",
    ),
    "a plot": (
        "import matplotlib.pyplot as plt",
        "plt.plot(x.to(device)[0])\ngot = torch.tensor([line.get_ydata() for line in plt.gca().lines])",
        "[0].cpu()",
    ),
}
SHOW = "got.detach().cpu().float().round(decimals=3).tolist()"


@pytest.mark.parametrize(("earlier", "cell", "edit"), STRAYS.values(), ids=STRAYS)
def test_a_stray_is_moved_once_and_the_values_are_the_cpus(nb, new_shell, earlier, cell, edit):
    earlier = textwrap.dedent(earlier)
    reference, exported = new_shell(portnb=False), new_shell(portnb=False)
    wanted = reference.run(f"{SETUP}\ndevice = 'cpu'\n{earlier}\n{cell}\n{SHOW}").value
    assert reference.attempt(f"{SETUP}\ndevice = torch_xla.device()\n{earlier}\n{cell}").error
    nb.run(f"{SETUP}\ndevice = torch_xla.device()\n{earlier}")
    nb.port(cell)
    ported = nb.cells()
    assert edit in "\n".join(ported)
    assert nb.run(SHOW).value == wanted
    assert exported.run("\n".join([*ported, SHOW])).value == wanted


PLAIN_TENSOR = """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.table = torch.randn(4, 3) + 1000
    def forward(self, rows):
        return torch.cat([rows.float(), self.table.float()])
net, other = Net().to(device), Net().to(device)
"""


@pytest.mark.parametrize("separator", ["\n", "---"], ids=["in the same cell", "in a later cell"])
@pytest.mark.parametrize(
    "use",
    [
        "net.bfloat16()",
        "net.to(dtype=torch.float16)",
        "for ours, theirs in zip(net.buffers(), other.buffers()):\n    ours.copy_(theirs)",
    ],
)
def test_a_plain_tensor_is_no_buffer_where_that_would_change_it(nb, new_shell, use, separator):
    cells = f"net(x.to(device)){separator}{use}\ngot = net(x.to(device))".split("---")
    wanted = (
        new_shell(portnb=False).run("\n".join([SETUP, "device = 'cpu'", PLAIN_TENSOR, *cells, SHOW])).value
    )
    nb.run(f"{SETUP}\ndevice = torch_xla.device()\n{PLAIN_TENSOR}")
    for cell in cells:
        nb.port(cell)
    assert new_shell(portnb=False).run("\n".join([*nb.cells(), SHOW])).value == wanted == nb.run(SHOW).value


def test_evenly_spaced_bounds_keep_their_last_digit(nb, plain):
    nb.run(SETUP + "scores = torch.tensor([0.9]).to('xla')")
    nb.port("bounds = torch.linspace(0, 1, 11)\ngot = torch.cat([scores, bounds])[1:]")
    plain.run("\n".join([*nb.cells(), "assert torch.equal(got.cpu(), torch.linspace(0, 1, 11))"]))


def test_work_that_is_on_the_cpu_on_purpose_is_left_alone(nb):
    nb.run(SETUP)
    result = nb.port(
        "scaled = x.to('xla') * torch.tensor(2.0)\nhost = (x @ x.T).numpy()\nback = scaled.cpu().numpy()"
    )
    assert result.status == "clean"


@pytest.mark.parametrize(
    "call", ["criterion(scores, wanted)", "F.cross_entropy(scores, wanted, weight=weights)"]
)
def test_the_weights_of_a_loss_are_moved_where_they_are_made(nb, call):
    nb.run(SETUP + "weights = torch.tensor([1.0, 2.0, 3.0])\ncriterion = nn.CrossEntropyLoss(weight=weights)")
    result = nb.port(f"""
        scores, wanted = x.to("xla").requires_grad_(), labels.to("xla")
        for _ in range(2):
            loss = {call}
            loss.backward()
    """)
    assert "--- In [2]" in result.findings[result.rules.index("wrong-device")]["fix"]["diff"]
    nb.run("assert 'xla' in (weights.device.type, criterion.weight.device.type)")
    nb.run("torch.testing.assert_close(loss.cpu(), F.cross_entropy(x, labels, weights.cpu()))")
