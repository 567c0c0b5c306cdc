import importlib.util
from pathlib import Path

import pytest

from portnb.engine import static
from portnb.model import Options
from portnb.source.cell import Cell

SETUP = """
import copy
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x, y = torch.randn(8, 3), torch.randint(2, (8,))
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=4)
start = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
"""
BUILD = "model = copy.deepcopy(start)\nadam = torch.optim.Adam(model.parameters(), lr=0.1)\n"
LOOP = """
for rows, labels in loader:
    adam.zero_grad()
    F.cross_entropy(model(rows), labels).backward()
    adam.step()
"""
FUNCTION = """
def step(net, optimizer, rows, labels):
    optimizer.zero_grad()
    loss = nn.CrossEntropyLoss()(net(rows.view(-1, 3)), labels)
    loss.backward()
    optimizer.step()

def epoch():
    for batch in loader:
        step(model, adam, *batch)
"""
METHOD = """
class Learner:
    def __init__(self, net):
        self.net = net
        groups = [{"params": self.net[0].parameters()}, {"params": self.net[2].parameters()}]
        self.adam = torch.optim.Adam(groups, lr=0.1)

    def fit(self):
        for index in torch.arange(8).split(4):
            self.adam.zero_grad()
            F.cross_entropy(self.net(x[index]), y[index]).backward()
            self.adam.step()

model = copy.deepcopy(start)
learner = Learner(model)
"""
CHECK = """
assert x.device.type == "cpu" and {{p.device.type for p in model.parameters()}} == {{"xla"}}
twin = copy.deepcopy(start)
twin_adam = torch.optim.Adam(twin.parameters(), lr=0.1)
for rows, labels in list(loader) * {epochs}:
    twin_adam.zero_grad()
    F.cross_entropy(twin(rows), labels).backward()
    twin_adam.step()
torch.testing.assert_close(model.state_dict(), twin.state_dict(), check_device=False, atol=1e-4, rtol=1e-4)
"""


@pytest.mark.parametrize(
    ("earlier", "cell", "epochs"),
    [
        pytest.param([], BUILD + LOOP, 1, id="one cell"),
        pytest.param([BUILD], LOOP, 1, id="built earlier"),
        pytest.param([], BUILD + LOOP + "share = y.sum().double() / 8", 1, id="a share in float64"),
        pytest.param([BUILD, "before = model(x).detach().numpy()", LOOP], LOOP, 2, id="used earlier"),
        pytest.param([BUILD, FUNCTION, "epoch()"], "epoch()", 2, id="functions"),
        pytest.param([], METHOD + "learner.fit()", 1, id="methods"),
        pytest.param([METHOD], "learner.fit()", 1, id="live object"),
    ],
)
def test_training_moves_and_keeps_what_it_learned(nb, plain, earlier, cell, epochs):
    for code in (SETUP, *earlier):
        nb.run(code)
    result = nb.port(cell)
    assert "no-device" in result.rules and "wrong-device" not in result.rules, result.output
    ported, check = nb.cells(), CHECK.format(epochs=epochs)
    nb.run(check)
    for code in (*ported, check):
        plain.run(code)
    assert "no-device" not in nb.port(result.source).rules


def test_the_fix_reads_as_it_would_be_written(nb):
    nb.run(SETUP + "import torch_xla\ndevice = torch_xla.device()")
    source = nb.port(BUILD + LOOP).source
    assert "model = copy.deepcopy(start).to(device)" in source
    assert "    rows, labels = rows.to(device), labels.to(device)\n" in source


@pytest.mark.parametrize(
    "cell",
    [
        BUILD.replace("(start)", "(start).to('cpu')") + LOOP,
        BUILD.replace("(start)", "(start).cpu()") + LOOP,
        (BUILD + LOOP).replace("model", "cpu_model"),
        BUILD + FUNCTION,
        "scores = start(x).detach().numpy()",
        "dummy = nn.Linear(1, 1)\nsgd, rates = torch.optim.SGD(dummy.parameters()), []\n"
        "for _ in range(9):\n    sgd.step()\n    rates.append(sgd.param_groups[0]['lr'])",
        "table = nn.Embedding(4, 2, sparse=True)\nsgd = torch.optim.SGD(table.parameters(), lr=0.1)\n"
        "table(y).sum().backward()\nsgd.step()",
    ],
)
def test_work_that_belongs_on_the_cpu_stays(nb, cell):
    nb.run(SETUP)
    assert nb.port(cell).findings == []


def checked(*cells):
    """The cells as `portnb check` would leave them, and its findings."""
    numbered = [Cell(text, count=count) for count, text in enumerate(cells, start=1)]
    result = static.check(numbered, Options(), Path())
    return [cell.text for cell in result.cells], result.findings


FORWARD = "loss = F.cross_entropy(model(x), y)\n"
STEP = "sgd = torch.optim.SGD(model.parameters(), lr=0.1)\nloss.backward()\nsgd.step()\n"
STEPPED = """
F.cross_entropy(start(x), y).backward()
torch.testing.assert_close(model[0].weight.cpu(), start[0].weight - 0.1 * start[0].weight.grad)
"""


def test_a_model_moves_above_the_forward_pass_of_its_step(nb, plain):
    nb.run(SETUP + "model = copy.deepcopy(start)")
    assert "no-device" in nb.port(FORWARD + STEP).rules
    for code in (*nb.cells(), STEPPED + "assert model[0].weight.is_xla"):
        plain.run(code)
    nb.run(STEPPED)


def test_a_step_that_began_on_the_cpu_ends_there(nb):
    nb.run(SETUP + "model = copy.deepcopy(start)\n" + FORWARD)
    assert "no-device" not in nb.port(STEP).rules
    nb.run(STEPPED)


VALIDATION = """
right = 0
for rows, labels in loader:
    with torch.no_grad():
        right += (model(rows).argmax(1) == labels).sum().item()
"""


def test_the_validation_batch_moves_too(nb, plain):
    check = CHECK.format(epochs=1) + "assert right == (twin(x).argmax(1) == y).sum()"
    cells, _ = checked(SETUP, BUILD + LOOP + VALIDATION)
    for code in (*cells, check):
        plain.run(code)
    nb.run(SETUP)
    result = nb.port(BUILD + LOOP + VALIDATION)
    nb.run(check)
    for source in (result.source, cells[1]):
        assert source.count("rows, labels = rows.to(device), labels.to(device)") == 2
        assert source.count("torch_xla.device()") == 1


def test_data_from_outside_the_loop_is_uploaded_at_each_use(nb):
    nb.run(SETUP)
    loop = "for _ in range(2):\n    adam.zero_grad()\n    F.cross_entropy(model(x), y).backward()\n    adam.step()\n"
    source = nb.port(BUILD + loop).source
    assert "model(x.to(device)), y.to(device)" in source
    nb.run(CHECK.format(epochs=2).replace("list(loader)", "[(x, y)]"))


@pytest.mark.no_device
def test_nothing_is_said_or_moved_twice():
    loop = "for graph in loader:\n    out = model(graph)\n    F.nll_loss(out, graph.y).backward()\n    adam.step()\n"
    cells, findings = checked(SETUP, BUILD + loop, BUILD + loop)
    assert "graph = graph.to(device)" in cells[1] and "graph.y.to" not in cells[1]
    assert next(f for f in findings if f.rule == "no-device").cause.count("`model`") == 1


@pytest.mark.no_device
def test_the_device_is_not_started_above_a_setting():
    cells, _ = checked(SETUP + FUNCTION, "import os\nos.environ['XLA_USE_BF16'] = '1'", BUILD + "epoch()")
    assert "\ndevice =" not in cells[0] and "torch_xla.device()" in cells[2]


FLAGGED = """
class Net(nn.Module):
    def __init__(self, cuda=False):
        super().__init__()
        self.body, self.on_gpu = copy.deepcopy(start), cuda
    def forward(self, rows):
        scale = torch.ones(3)
        if self.on_gpu:
            scale = scale.cuda()
        return self.body(rows * scale)
    def loss(self, rows, labels):
        return F.cross_entropy(self(rows), labels)
net = Net()
model, adam = net.body, torch.optim.Adam(net.parameters(), lr=0.1)
for rows, labels in loader:
    adam.zero_grad()
    net.loss(rows, labels).backward()
    adam.step()
"""


def test_a_layers_own_cuda_flag_chooses_no_device(nb, plain):
    nb.run(SETUP)
    result = nb.port(FLAGGED)
    nb.run(CHECK.format(epochs=1))
    plain.run(SETUP + result.source + CHECK.format(epochs=1))


def test_a_target_network_moves_with_the_one_that_it_copies(nb, plain):
    cell = (
        BUILD
        + """
target, spare = copy.deepcopy(start), copy.deepcopy(start)
goal = copy.deepcopy(start)
spare.load_state_dict(model.state_dict())
for rows, labels in loader:
    adam.zero_grad()
    F.cross_entropy(model(rows) + 0 * goal(rows).detach(), labels).backward()
    adam.step()
    goal.load_state_dict(model.state_dict())
"""
    )
    placed = "assert goal[0].weight.is_xla and spare[0].weight.is_cpu"
    nb.run(SETUP)
    plain.run(SETUP + nb.port(cell).source + CHECK.format(epochs=1) + placed)


def test_a_notebook_gets_one_import_and_one_device_variable(nb, plain):
    nb.run(SETUP)
    second = (BUILD + LOOP).replace("model", "other").replace("adam", "again")
    for cell in (BUILD + LOOP, second):
        nb.port(cell)
    source = "\n".join(nb.cells())
    assert (source.count("import torch_xla"), source.count("torch_xla.device()")) == (1, 1)
    plain.run(source + CHECK.format(epochs=1) + "assert other[0].weight.is_xla")


BY_HAND = """
torch.manual_seed(1)
first, second = torch.randn(3, WIDTH, requires_grad=True), torch.zeros(WIDTH, 2, requires_grad=True)
weights = [first, second]
for rows, labels in loader:
    loss = F.cross_entropy((rows @ first).tanh() @ second, labels)
    for weight in weights:
        weight.grad = None
    loss.backward()
    for weight in weights:
        weight.data += -0.01 * weight.grad
print(round(loss.item(), 3), round(second.abs().sum().item(), 2))
"""


def test_moving_bare_tensors_is_offered(nb, plain):
    nb.run(SETUP)
    assert nb.port(BY_HAND.replace("WIDTH", "4")).findings == []  # a small example of autograd
    cell = BY_HAND.replace("WIDTH", "256")
    offered = nb.port(cell, "--quiet")
    assert (offered.rules, offered.status) == (["bare-tensors"], "offered")
    made, loop = cell.split("for rows")
    nb.run(made)
    assert nb.port("for rows" + loop).rules == ["bare-tensors"]
    nb.run(made)
    ported = nb.port("for rows" + loop + "pass", "--fix all").source
    assert "sync()" in ported
    assert plain.run(f"{SETUP}{made}{ported}\nassert first.is_xla").output.strip() in offered.output


PLACED = (
    (BUILD + LOOP)
    .replace("(start)", "(start).to(WHERE)")
    .replace("(rows), labels", "(rows.to(WHERE)), labels.to(WHERE)")
)


@pytest.mark.parametrize(
    ("setting", "where"),
    [
        ("config = {'device': 'cpu'}  # or cuda", "config['device']"),
        ("dev = 'cuda' if torch.cuda.is_available() else 'cpu'\ndev = torch.device('cpu')", "dev"),
    ],
)
def test_a_setting_that_stands_at_cpu_gets_an_offer(nb, plain, setting, where):
    nb.run(SETUP + setting)
    cell = PLACED.replace("WHERE", where)
    offered = nb.port(cell)
    assert (offered.rules, offered.status) == (["cpu-setting"], "offered")
    nb.run("assert model[0].weight.is_cpu")
    ported = nb.port(cell + "pass", "--fix all").source
    nb.run(CHECK.format(epochs=1))
    plain.run(next(text for text in nb.cells() if "xla" in text) + "\n" + ported + CHECK.format(epochs=1))


def test_a_plain_cpu_setting_is_deliberate(nb):
    assert nb.port(SETUP + "dev = 'cpu'\n" + PLACED.replace("WHERE", "dev")).status == "clean"


def test_following_a_tensor_chooses_no_device_for_a_later_model(nb):
    nb.run(SETUP + "def beside(a, b):\n    return a.to(b.device)")
    nb.port(BUILD + LOOP)
    nb.port(BUILD + LOOP + "beside(x, y)")
    nb.run(CHECK.format(epochs=1))


@pytest.mark.skipif(not importlib.util.find_spec("torch_geometric"), reason="needs torch_geometric")
def test_a_batch_of_graphs_moves_as_one(nb, plain):
    graphs = """
from torch_geometric.data import Batch, Data
from torch_geometric.nn import global_add_pool
batches = [Batch.from_data_list([Data(x=row[None], y=label) for row, label in zip(*pair)]) for pair in loader]
"""
    cell = (
        BUILD
        + """
for data in batches:
    adam.zero_grad()
    F.cross_entropy(global_add_pool(model(data.x), data.batch, size=4), data.y).backward()
    adam.step()
"""
    )
    nb.run(SETUP + graphs)
    source = nb.port(cell).source
    assert "data = data.to(device)" in source and source.count(".to(") == 2
    plain.run(SETUP + graphs + source + CHECK.format(epochs=1))
