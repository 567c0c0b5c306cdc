"""What shares its memory on the CPU goes on changing together, after a fix has made two copies of it."""

import pytest
from shells import HAS_XLA

from generated.runner import judge
from generated.test_leaves import assert_repaired
from generated.test_moves_of_models import cells
from generated.test_written import SETUP

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
NET = """class Net(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.layer = nn.Linear(3, 2)
        {slot}
    def forward(self, x):
        {forward}
        return self.layer(x * self.mask)
def two(mask): return Net(mask), nn.Linear(2, 3), Net(mask)
mask = torch.ones(3)
{start}
---
BUILD
"""
BUFFER, FROZEN = 'self.register_buffer("mask", mask)', "self.mask = nn.Parameter(mask, requires_grad=False)"
EACH_STEP = "for x, y in batches:\n    STEP\n    "
ARRAY = "w = model.layer.weight.detach().numpy()"
ARRAYS = "ws = [p.data.numpy() for p in model.parameters()]"
DECAY = {"forward": "self.mask.mul_(0.9)"}
PASSED_ON = {
    "in a later cell": ("LOOP\n---\nmask[0] = 0\nLOOP", {}),
    "a frozen weight": ("LOOP\nmask *= 2\nLOOP", {"slot": FROZEN}),
    "in each step": (EACH_STEP + "mask[1] *= 0.5", {}),
    "by two calls": ("def prune(i): mask[i] = 0\nLOOP\nprune(0)\nLOOP\nprune(1)\nLOOP", {}),
    "by the model": ("LOOP\n---\nprint(mask.sum().item())", DECAY),
    "by the model, and read in each step": (EACH_STEP + "print(mask.sum().item())", DECAY),
    "in a loop that raises": (
        "try:\n    for x, y in batches:\n        STEP\n        model.mask[0] += 1\n        assert model.mask[0] < 3\n"
        "except AssertionError:\n    pass",
        {},
    ),
    "in a function that raises": (
        "def train():\n    for x, y in batches:\n        STEP\n        model.mask[0] += 1\n"
        "        assert model.mask[0] < 3\ntry:\n    train()\nexcept AssertionError:\n    pass\n---\nmask[1] = 0",
        {},
    ),
    "by a checkpoint": ("LOOP\nmodel.load_state_dict({k: v * 2 for k, v in model.state_dict().items()})", {}),
    "new data for one object": ("LOOP\nmask.data = mask * 2\nmask[0] = 5\nLOOP", {}),
    "two models": ("first = model\nLOOP\nmodel = Net(mask)\nBUILD\nLOOP\nmask[0] = 0\nLOOP", {}),
    "an array in a dict": (
        "LOOP\nkept['a'][0] = 0\nLOOP\nmodel.mask[1] = 3",
        {"start": "kept = {'a': mask.numpy().copy()}\nmodel = Net(torch.from_numpy(kept['a']))"},
    ),
    "one buffer in two layers, changed between steps": (
        "LOOP\nmodel[0].mask.mul_(2)\nLOOP",
        {"start": "model = nn.Sequential(*two(mask.clone()))"},
    ),
    "a buffer that follows a weight": (
        "model = Net(mask)\nBUILD\nLOOP",
        {"slot": 'self.layer.register_buffer("old", self.layer.weight.data); self.mask = 1', "start": ""},
    ),
    "from the array of a weight": (f"LOOP\n---\n{ARRAY}\n---\nw[w < 0] = 0\nLOOP", {}),
    "to the array of a weight": (f"LOOP\n---\n{ARRAY}\n---\nLOOP\nprint(w.sum())", {}),
    "to the array of an output": (
        "LOOP\nout = model(batches[0][0]).detach()\na = out.numpy()\n---\nout.zero_()",
        {},
    ),
    "to the array that a weight was set to": (
        "LOOP\nw = np.ones(2, 'f')\nmodel.layer.bias.data = torch.from_numpy(w)\n---\nLOOP",
        {},
    ),
    "from `asarray`": ("LOOP\n---\nw = np.asarray(model.layer.weight.data)\n---\nw *= 0.5", {}),
    "past a `cpu()` that did nothing": ("LOOP\n---\nw = model.layer.weight.data.cpu().numpy()\nw *= 0.5", {}),
    "past a `cpu()` beside a comment on CUDA": (
        "LOOP\n---\n# no cuda here\nw = model.layer.weight.data.cpu().numpy()\nw *= 0.5",
        {},
    ),
    **{
        f"past a `cpu()` beside {what}": (
            f"{line}\nLOOP\n---\nw = model.layer.weight.data.cpu().numpy()\nw *= 0.5",
            {},
        )
        for what, line in {
            "a column of devices": "device_types = dict(device='phone', n_gpus=None)",
            "a text about a GPU": "print('This needs no GPU.')",
            "a seed for CUDA": "torch.cuda.manual_seed_all(0); print(torch.cuda.is_available())",
            "a checkpoint": "torch.save(mask, 'a.pt'); torch.load('a.pt', map_location=torch.device('cpu'))",
        }.items()
    },
    "from arrays in a list": (f"LOOP\n---\n{ARRAYS}\n---\nfor w in ws: w *= 0.5", {}),
    "from arrays by index, between reads": (
        f"LOOP\n---\n{ARRAYS}\n---\nfor i in range(2):\n    ws[i] *= 0.5\n    print(model(x).sum().item())",
        {},
    ),
    "from arrays that a loop took": (
        "LOOP\nws = []\nfor p in (model.layer.bias, model.layer.weight): ws.append(p.data.numpy())\n"
        "---\nfor w in ws: w *= 0.5",
        {},
    ),
    "from arrays that functions take and change": (
        f"LOOP\ndef take():\n    {ARRAYS}\n    return ws\ndef halve(w): w *= 0.5\nws = take()\n"
        "---\nfor w in ws: halve(w)",
        {},
    ),
    "to arrays in a dict": (
        "LOOP\n---\nold = {k: v.numpy() for k, v in model.layer.state_dict().items()}\n---\nLOOP",
        {},
    ),
    "to the arrays that all weights were set to": (
        "LOOP\nws = [np.ones(tuple(p.shape), 'f') for p in model.parameters()]\n---\n"
        "for p, w in zip(model.parameters(), ws): p.data = torch.from_numpy(w)\n---\nLOOP",
        {},
    ),
    "from the array of a gradient": (
        "LOOP\n---\ng = model.layer.bias.grad.numpy()\n---\ng *= 2\nopt.step()",
        {},
    ),
    "from the last batch": ("LOOP\n---\nx.zero_()", {}),
    "running statistics": (
        "LOOP",
        {"start": "model = nn.Sequential(nn.BatchNorm1d(3), model)\nmean = model[0].running_mean"},
    ),
    "a model that was left behind": (
        "device = torch.device('cuda' if torch.cuda.is_available() else 'cpu')\n"
        "for x, y in batches:\n    MOVE\n    STEP\nmask[0] = 0",
        {},
    ),
}
LEFT_ALONE = {
    "only read": ("LOOP\nprint(mask.sum().item())", {"slot": FROZEN}),
    "one buffer in two layers, only read": ("LOOP", {"start": "model = nn.Sequential(*two(mask))"}),
    "spectral norm": ("LOOP", {"start": "model = Net(mask)\nnn.utils.spectral_norm(model.layer)"}),
    "an array that is taken again": (f"LOOP\n---\n{ARRAY}\n---\n{EACH_STEP}{ARRAY}\n    print(w.sum())", {}),
    "the user's own copy": (f"LOOP\n---\n{ARRAY}.copy()\n---\nLOOP", {}),
    "a search that restores each model": (
        "for _ in range(2):\n    model = Net(mask)\n    BUILD\n    LOOP\n"
        "    model.load_state_dict(copy.deepcopy(model.state_dict()))",
        {},
    ),
    "a new array at the address of one that is gone": (
        "LOOP\nmodel.layer.bias.data = torch.from_numpy(np.zeros(2, 'f'))\ntotal = np.zeros(2, 'f')\n"
        "---\ntotal += 1\nLOOP",
        {},
    ),
    "a batch that the next loop replaces": ("LOOP\n---\nfor x, y in batches:\n    y += 1\n    STEP", {}),
    "a batch that is left over when a plain cell changes the data": (
        "LOOP\n---\n# plain\nbatches[-1][0].mul_(2)\n---\nLOOP",
        {},
    ),
    "a change in a plain cell to a copy, of which the other is not used": (
        "LOOP\n---\n# plain\nmodel.mask.mul_(2)\n---\nLOOP\ndel mask",
        {},
    ),
    "a plain cell that changes both": (
        "LOOP\n---\n# plain\nmodel.mask.fill_(2); mask.fill_(2)\n---\nLOOP",
        {},
    ),
    "a NaN in both": (
        "LOOP\n---\nprint(mask.sum())",
        {"start": "model = Net(mask)\nmask = torch.full([2], np.nan)\nmodel.register_buffer('other', mask)"},
    ),
    "an array in another byte order": (
        "LOOP\n---\nLOOP\ndel big",
        {"start": "model = Net(mask)\nbig = mask.numpy().view('>f4')"},
    ),
    "a buffer that is filled again after its batch has been used": (
        "buffer = np.ones((4, 3), 'f')\nBUILD\nfor _, y in batches:\n    x = torch.from_numpy(buffer)\n    STEP\n"
        "    getattr(buffer, 'fill')(buffer.sum() / 24)\n---\nprint('log:', buffer.sum())\ndel x",
        {},
    ),
    "a clone": ("LOOP\nother = mask.clone()\nother[0] = 0\nLOOP", {}),
    "a new buffer": ("LOOP\nmodel.mask = torch.ones_like(model.mask)\nmask[0] = 5\nLOOP", {}),
    "a new buffer in each step": ("LOOP\nmask[0] = 5\nLOOP", {"forward": "self.mask = self.mask * 0.9"}),
    "new data for one of two": (
        "LOOP\nmodel.mask.data = model.mask * 2\nmask[0] = 5\nLOOP",
        {"slot": FROZEN},
    ),
}

STOPPED = {
    "one call changes one and reads the other": (
        "def train():\n    for x, y in batches:\n        mask.mul_(0.9)\n        STEP\ntrain()",
        {},
    ),
    "the array of one row": ("LOOP\n---\nrow = model.layer.weight.data[1].numpy()\n---\nrow[:] = 0", {}),
    "gradients that a later loop masks": (
        "LOOP\n---\nfor p in model.parameters():\n    g = p.grad.cpu().numpy()\n    g[g < 0] = 0\nopt.step()",
        {},
    ),
    "too many to write out": (
        "kept = []\nfor x, y in batches * 11:\n    STEP\n    kept.append(model(x).detach())\n"
        "arrays = [out.numpy() for out in kept]\n---\nfor a in arrays: a *= 2\nprint(sum(kept).sum().item())",
        {},
    ),
    "a row that only a later cell reads": (
        "LOOP\n---\nrow = model.mask[:2].numpy()\n---\nmodel.mask += 1\n---\nif row[0] > 1: print('changed')",
        {},
    ),
    "a read in the finally of the call": (
        "def train():\n    for x, y in batches:\n        STEP\n        model.mask[0] += 1\n"
        "        assert model.mask[0] < 3\ntry: train()\nexcept AssertionError: pass\nfinally: total = mask.sum()",
        {},
    ),
    "a change in a plain cell": ("LOOP\n---\n# plain\nmask[0] = 0\n---\nLOOP", {}),
    "a plain cell that changes the array of a weight": (
        f"LOOP\n---\n{ARRAY}\n---\n# plain\nw *= 2\n---\nLOOP",
        {},
    ),
    "a batch that is left over, and used": (
        "LOOP\n---\n# plain\nbatches[-1][0].mul_(2)\n---\nfor _ in range(2):\n    x = x * 2\n    STEP",
        {},
    ),
    **{
        f"hidden by {what}": (f"LOOP\n---\n{write}\nprint('log:', mask.tolist(), model.mask.tolist())", {})
        for what, write in {
            "getattr": "getattr(mask, 'mul' + '_')(2)",
            "get_buffer": "model.get_buffer('mask').data.__imul__(2)",
            "an op's overload": "torch.ops.aten.mul_.Scalar(mask, 2)",
            "a memoryview": "memoryview(mask.numpy())[0] = 5.0",
        }.items()
    },
    "hidden in the loop that reads the other": (f"LOOP\n---\n{EACH_STEP}getattr(mask, 'mul' + '_')(2)", {}),
    "a flat array": (f"LOOP\n---\n{ARRAY}.ravel()\n---\nw[0] = 0", {}),
    "by a lambda": ("train = lambda: (mask.mul_(0.9), model(batches[0][0]))\nLOOP\ntrain()", {}),
    "one buffer in two layers": ("LOOP", DECAY | {"start": "model = nn.Sequential(*two(mask.clone()))"}),
    "a part that the model keeps": (
        "model = Net(mask)\nBUILD\nLOOP",
        {
            "slot": f"{BUFFER}; self.part = mask[:1]",
            "forward": "x = x * self.mask.mul_(0.9) + self.part",
            "start": "",
        },
    ),
}


def verdict_on(text, options):
    parts = {"slot": BUFFER, "forward": "pass", "start": "model = Net(mask)"} | options
    return judge(cells(NET.format(**parts) + text))


@pytest.mark.parametrize("name", PASSED_ON | LEFT_ALONE)
def test_both_hold_what_they_would_on_the_cpu(name):
    verdict = verdict_on(*(PASSED_ON | LEFT_ALONE)[name])
    assert verdict.outcome == "repaired" and not verdict.stayed_on_cpu, verdict.detail
    assert ("two copies" in "".join(verdict.runs["ported"].sources)) == (name in PASSED_ON)


@pytest.mark.parametrize("name", STOPPED)
def test_a_change_that_cannot_be_passed_on_in_time_stops_the_cell(name):
    verdict = verdict_on(*STOPPED[name])
    assert verdict.outcome == "stopped" and "stale-copy" in verdict.detail


@pytest.mark.parametrize(
    "weight",
    [
        "(x is batches[0][0])",
        "by_batch.get(x, 0)",
        "(x in by_batch)",
        "(id(x) == id(batches[0][0]))",
        "getattr(y, 'w', 0)",
    ],
)
def test_a_batch_stays_itself_where_the_loop_would_tell_a_copy(weight):
    start = "by_batch, total = {batches[0][0]: 2}, 0\nbatches[0][1].w = 3\n"
    verdict = verdict_on(f"{start}{EACH_STEP}total += {weight}\ndel by_batch", {})
    assert verdict.outcome == "repaired" and not verdict.stayed_on_cpu, verdict.detail


@pytest.mark.parametrize(
    "kept, moves",
    [
        ("best = {k: v.cpu() for k, v in model.state_dict().items()}", False),
        ("model.layer.weight.data.cpu().clamp_(min=0)", False),
        ("best = {k: v.cpu().clone() for k, v in model.state_dict().items()}", True),
        ("best = model(x).detach().cpu()", True),
    ],
)
def test_a_model_moves_only_if_the_users_cpu_calls_may_become_copies(kept, moves):
    verdict = verdict_on(f"LOOP\n{kept}\nLOOP", {})
    assert verdict.outcome == ("repaired" if moves else "unchanged"), verdict.detail
    assert verdict.stayed_on_cpu != moves


def test_a_copy_that_a_gpu_would_make_too_stays_apart(nb):
    nb.port("import torch\nhost = torch.ones(2)\nother = host.cuda()\nback = other.cpu().numpy()")
    assert not nb.port("host += 1\nback[0] = 5").rules
    nb.run("assert other.tolist() == [1, 1]")


def test_a_start_value_that_is_not_read_again_is_only_named():
    verdict = judge(
        cells("""
        FIT
        def run():
            start, net = torch.ones(2, 3), nn.Linear(3, 2)
            net.weight = nn.Parameter(start)
            fit(net)
            return net
        fit(model)
        ---
        model = run()
        """)
    )
    assert verdict.outcome == "repaired" and "in one memory" in verdict.runs["ported"].output


@pytest.mark.parametrize(
    "start",
    [
        "CHOOSE\nw = torch.from_numpy(a).requires_grad_()\nw = w.to(device)",
        "model.register_buffer('w', torch.from_numpy(a))\nBUILD\nLOOP\nw = model.w",
    ],
    ids=["a leaf", "a buffer"],
)
@pytest.mark.parametrize(
    "write",
    [
        "w.data *= 0.5",
        "w.data.view(-1)[1:].mul_(0.5)",
        "nn.init.zeros_(w[0])",
        "torch.mul(w, 0.5, out=w)",
        "torch._foreach_mul_([w], 0.5)",
    ],
)
def test_a_write_through_a_view_or_a_function_reaches_the_array(start, write):
    loop = f"for _ in range(2):\n    with torch.no_grad():\n        {write}"
    assert_repaired(f"a = np.ones((2, 2), 'f')\n{start}\n{loop}\nprint('log:', a.sum())")


@pytest.mark.parametrize(
    "call",
    [
        "np.random.default_rng(3).shuffle(a.reshape(-1))",
        "import operator; operator.imul(a, 0.5)",
        "nn.utils.vector_to_parameters(torch.zeros(4).to(model.w.device), [model.w])",
    ],
)
def test_an_unknown_call_may_change_an_array_and_may_part_a_tensor_from_it(call):
    start = "a = np.arange(4, dtype='f').reshape(2, 2)\nmodel.register_buffer('w', torch.from_numpy(a))"
    assert_repaired(f"{start}\nBUILD\nLOOP\n{call}\nprint('log:', a.tolist(), model.w.tolist())")


USE = "total = model(torch.ones(3).to(model.mask.device)).sum().item()"


@pytest.fixture
def parted(nb):
    nb.run(SETUP)
    start = NET.format(slot=BUFFER, forward="pass", start="model = Net(mask)")
    for cell in cells(start + "LOOP").cells[1:]:
        nb.port(cell.source)
    nb.run("assert model.mask.is_xla\nmask[0] = 0")
    return nb


def test_a_stale_copy_stops_the_cell_each_time_until_the_offer_is_taken(parted):
    for _ in range(2):
        assert "has missed a change" in parted.port(USE, fails=True).error
    assert "model.mask.data[...] = mask.data" in parted.port(USE, "--fix all").source
    parted.run("assert model.mask.tolist() == [0, 1, 1]")
    assert not parted.port("total = model.mask.sum()").rules


@pytest.mark.parametrize("cure", ["model.mask[0] = 0", "del mask"])
def test_the_cell_goes_on_once_they_agree_or_one_is_gone(parted, cure):
    parted.port(USE, fails=True)
    parted.run(cure)
    assert "stale-copy" not in parted.port(USE).rules


@pytest.mark.parametrize("use", [USE, "total = mask.sum()"])
def test_both_are_stale_if_each_has_missed_a_change(parted, use):
    parted.run("model.mask[1] = 5")
    stopped = parted.port(use, "--fix all", fails=True)
    assert "has missed a change" in stopped.error and "two copies" not in stopped.source
