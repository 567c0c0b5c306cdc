"""Notebooks with habits that the generator lacks. Each is compared with its CPU run, as a generated one is."""

import textwrap
from dataclasses import replace

import pytest
from shells import HAS_XLA

from generated.generator import Cell, Notebook
from generated.runner import ACCEPTABLE, judge

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
SETUP = """
import contextlib, copy, weakref
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
batches = [(torch.randn(4, 3), torch.randn(4, 2)) for _ in range(3)]
model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
"""
PIECES = {
    "CHOOSE": 'device = torch.device("cuda" if torch.cuda.is_available() else "cpu"); model.to(device)',
    "BUILD": "opt = torch.optim.SGD(model.parameters(), lr=0.1)",
    "MOVE": "x, y = x.to(device), y.to(device)",
    "STEP": "opt.zero_grad(); loss = F.mse_loss(model(x), y); loss.backward(); opt.step()",
}
GUARDED_READ = """
        def summary(t):
            try:
                return float(t.detach().numpy().mean())
            except Exception:
                return 0.0
        CHOOSE
        mean = summary(model(batches[0][0].to(device)))
    """
REPAIRED = {
    "ids of parameters below another number": """
        _frozen = {"ids": [0, *map(id, model[2].parameters())]}
        CHOOSE
        opt = torch.optim.SGD([p for p in model.parameters() if id(p) not in _frozen["ids"]], lr=0.1)
        for x, y in batches:
            MOVE
            STEP
    """,
    "a tie_weights that restores another tie": """
        class Tied(nn.Sequential):
            def tie_weights(self):
                self[4].bias = self[3].bias
        model = Tied(*model, nn.Linear(2, 2), nn.Linear(2, 2))
        model[4].weight = model[3].weight
        CHOOSE
        model.tie_weights()
        BUILD
        for x, y in batches:
            MOVE
            STEP
    """,
    "a try around the training": """
        BUILD
        try:
            model.cuda()
            for x, y in batches:
                x, y = x.cuda(), y.cuda()
                STEP
        except Exception as error:
            print("log: gave up")
    """,
    "a trial on the CPU above the optimizer and the move": """
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        trial = model(batches[0][0])
        BUILD
        model = model.to(device)
        for x, y in batches:
            MOVE
            STEP
    """,
    "a guarded move below the optimizer": """
        on_gpu = torch.cuda.is_available()
        BUILD
        if on_gpu:
            model.cuda()
        class Trainer:
            def __init__(self, model):
                self.model = model
            def fit(self):
                for x, y in batches:
                    if on_gpu:
                        x, y = x.cuda(), y.cuda()
                    opt.zero_grad(); F.mse_loss(self.model(x), y).backward(); opt.step()
        Trainer(model).fit()
    """,
    "one helper for a tied model and a refilled buffer": """
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        def place(value):
            return value.to(device)
        model.extend([nn.Linear(2, 2), nn.Linear(2, 2)])
        model[4].weight = model[3].weight
        model = place(model)
        BUILD
        buffer = np.zeros((4, 3), np.float32)
        staged = torch.from_numpy(buffer)
        for x, y in batches:
            buffer[:] = x.numpy()
            x, y = place(staged), place(y)
            STEP
    """,
    "a try that skips bad batches": """
        CHOOSE
        BUILD
        skipped = 0
        for x, y in [*batches, (torch.ones(4, 3), None)]:
            try:
                assert y is not None
                STEP
            except Exception:
                skipped += 1
    """,
    "a read that a callee guards": GUARDED_READ,
    "a read that a callee guards, beside code for a TPU that is switched off": """
        # import torch_xla
        '''device = "xla"'''"""
    + GUARDED_READ,
    "a tensor that is asked where it is, beside a remark on XLA": """
        BUILD  # not for torch_xla
        for x, y in batches:
            STEP
            scale = 1 if loss.device.type == "cpu" else 2
    """,
    "no device, and a try in the loop": """
        BUILD
        for x, y in batches:
            with contextlib.suppress(RuntimeError):
                STEP
    """,
    "settings by the device's type": """
        CHOOSE
        rate = {"cpu": 0.1, "cuda": 0.5}.get(device.type, 0.0)
        repeats = 5 if device.type in ("cuda", "mps") else 1
        opt = torch.optim.SGD(model.parameters(), lr=rate)
        for x, y in batches * repeats:
            MOVE
            STEP
    """,
    "a match on the device's type": """
        CHOOSE
        match device.type:
            case "cpu":
                rate = 0.1
            case _:
                rate = 0.5
        opt = torch.optim.SGD(model.parameters(), lr=rate)
        for x, y in batches:
            MOVE
            STEP
    """,
    "tests of whether a tensor is on the CPU": """
        CHOOSE
        scale = 2 if next(model.parameters()).device.type == "cpu" else 3
        def host(t):
            return t if t.is_cpu else t.cpu()
        BUILD
        for x, y in batches:
            MOVE
            x = x * (scale if x.is_cpu else 5)
            if y.device != torch.device("cpu"):
                y = y * 7
            STEP
            last = host(loss.detach()).numpy()
    """,
    "other ways to ask for the device": """
        CHOOSE
        x, _where = batches[0][0].to(device), device
        is_first = 1 if _where.index is None else 2
        _index, _kind = x.get_device(), x.type()
        answers = [1 if f"{device}" == "cpu" else 2, 1 if device.index is None else 2, 1 if _index < 0 else 2]
        answers += [1 if _kind in ("torch.FloatTensor", "torch.HalfTensor") else 2, x.type() != "torch.FloatTensor"]
    """,
    "a test of the tensor's type": """
        CHOOSE
        x = batches[0][0].to(device)
        if isinstance(x, torch.FloatTensor):
            x = x * 2
        is_long = isinstance(x, torch.LongTensor)
        out = model(x)
    """,
    "a new head after the move": """
        CHOOSE
        model[2] = nn.Linear(5, 2)
        BUILD
        for x, y in batches:
            MOVE
            STEP
    """,
    "leaves that are moved after they are made": """
        CHOOSE
        model.gain = nn.Parameter(torch.ones(2)).to(device)
        shift = torch.zeros(2, requires_grad=True).to(device)
        opt = torch.optim.SGD([*model.parameters(), shift], lr=0.1)
        for x, y in batches:
            MOVE
            opt.zero_grad(); F.mse_loss(model(x) * model.gain + shift, y).backward(); opt.step()
    """,
    "parameters that are moved in other ways": """
        CHOOSE
        def made():
            return nn.Parameter(torch.ones(2)).float().to(device)
        class Scale(nn.Module):
            def __init__(self):
                super().__init__()
                start = nn.Parameter(torch.zeros(2))
                self.shift = start.to(device)
                self.gain = made()
            def forward(self, x):
                return x * self.gain + self.shift
        model.append(Scale())
        BUILD
        for x, y in batches:
            MOVE
            STEP
        probe = x.cpu().clone().detach().requires_grad_().to(device)
        model(probe).sum().backward()
    """,
    "a copy whose source learns": """
        CHOOSE
        source = torch.ones(4, 3, requires_grad=True)
        _moved = source.to(device)
        _doubled = (source * 2).requires_grad_().to(device)
        model(_moved + _doubled).sum().backward()
    """,
    **{
        name: f"""
        model.extend([nn.Linear(2, 2) for _ in range(4)])
        {before}
        CHOOSE
        {after}
        BUILD
        for x, y in batches:
            MOVE
            STEP
        total = float(({read}).sum())
    """
        for name, before, after, read in [
            (
                "a tie between two models",
                "head = nn.Linear(2, 2); head.weight = model[3].weight",
                "head.to(device)",
                "head.weight",
            ),
            (
                "two ties of which one is made again",
                "model[4].weight, model[6].weight = model[3].weight, model[5].weight",
                "model[4].weight = model[3].weight",
                "loss",
            ),
            (
                "a tie above another assignment",
                "model[4].weight = model[3].weight",
                "model[4].bias = None",
                "loss",
            ),
            (
                "a loop's variable that is read later",
                "for first in model.parameters(): break",
                "pass",
                "first",
            ),
        ]
    },
    "a head that is known by its parameters' ids": """
        head = list(map(id, model[2].parameters()))
        CHOOSE
        opt = torch.optim.SGD([p for p in model.parameters() if id(p) not in head], lr=0.1)
        del head
        for x, y in batches:
            MOVE
            STEP
    """,
    "a checkpoint with one part on the CPU": """
        CHOOSE
        torch.save({"weights": model.state_dict(), "bias": model[0].bias.detach().cpu()}, "saved.pt")
        where = torch.load("saved.pt")["weights"]["0.bias"].device.type
    """,
    "BatchNorm in an ensemble": """
        CHOOSE
        nets = {key: nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).to(device) for key in "ab"}
        outs = [net(batches[0][0].to(device)) for net in nets.values()]
    """,
    "the gradient of a moved input": """
        CHOOSE
        x, y = batches[0][0].clone(), batches[0][1]
        x.requires_grad = True
        x = x.to(device)
        F.mse_loss(model(x), y.to(device)).backward()
        adversarial = x + 0.1 * x.grad.sign()
    """,
    **{
        f"a weight that {name} holds": f"""
        {holder}
        BUILD
        for x, y in batches:
            STEP
        total = float({read}.sum())
    """
        for name, holder, read in [
            ("a class", "class Watch: weight = model[0].weight", "Watch.weight"),
            ("a weak reference", "watch = weakref.ref(model[0].weight)", "watch()"),
            ("a function", "watch = lambda: 0; watch.weight = model[0].weight", "watch.weight"),
        ]
    },
}
UNCHANGED = {
    "a leaf that is cast": "leaf = torch.ones(2, requires_grad=True).to(torch.float32)",
    "a try that asks for a GPU": """
        try:
            torch.zeros(1).to("cuda:0")
            found = True
        except Exception:
            found = False
    """,
    "a type test and a table on the CPU": """
        is_float = isinstance(batches[0][0], torch.FloatTensor)
        size = {"cpu": 16, "cuda": 256}[batches[0][0].device.type]
    """,
}


def notebook(body):
    source = textwrap.dedent(body).strip()
    for name, code in PIECES.items():
        source = source.replace(name, code)
    on_cpu = source.replace(".cuda()", ".cpu()").replace("torch_xla.device()", "torch.device('cpu')")
    cells = Cell(SETUP.strip(), SETUP, False), Cell(source, on_cpu, True)
    return Notebook(cells, (), "model", ("device", "on_gpu"), "")


@pytest.mark.parametrize("name", REPAIRED)
def test_the_port_computes_what_the_cpu_does(name):
    verdict = judge(notebook(REPAIRED[name]))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail


@pytest.mark.parametrize("name", UNCHANGED)
def test_similar_code_is_left_alone(name):
    verdict = judge(notebook(UNCHANGED[name]))
    assert verdict.outcome == "unchanged", verdict.detail


TRAIN = "for x, y in batches:\n    MOVE\n    STEP\n"
CLIP = TRAIN.replace("STEP", "opt.zero_grad(); F.mse_loss(model(x), y).backward(); clip(); opt.step()")
DEVICE = 'device = torch.device("cuda" if torch.cuda.is_available() else "cpu")\n'
HOLD = "import functools\nclip = functools.partial(nn.utils.clip_grad_norm_, list(model.parameters()), 0.2)\n"
AFTER_A_PLAIN_CELL = {
    "a move whose result is thrown away": (DEVICE + "BUILD\n_ = model.to(device)", TRAIN),
    "a move inside a larger expression": (DEVICE + "BUILD\nnet, size = model.to(device), 4", TRAIN),
    "an optimizer above a move under another name": (DEVICE + "BUILD\nnet = model\nnet.to(device)", TRAIN),
    "a move under another name": (DEVICE + HOLD + "net = model\nnet.to(device)\nBUILD", CLIP),
    "a helper that places a tied model and a refilled buffer": (
        DEVICE + "def place(value):\n    return value.to(device)\n"
        "model.extend([nn.Linear(2, 2), nn.Linear(2, 2)])\nmodel[4].weight = model[3].weight\n"
        "model = place(model)\nBUILD\nbuffer = np.zeros((4, 3), np.float32)\nstaged = torch.from_numpy(buffer)",
        "for x, y in batches:\n    buffer[:] = x.numpy()\n    x, y = place(staged), place(y)\n    STEP",
    ),
    "parameters that are held before the move": (DEVICE + HOLD + "model = model.to(device)\nBUILD", CLIP),
    "a gradient hook from before the move": (
        DEVICE + "model[2].weight.register_hook(lambda grad: grad / 2)\nmodel.to(device)\nBUILD",
        TRAIN,
    ),
    "tied weights that a helper has placed": (
        DEVICE + "def place(value):\n    return value.to(device)\n"
        "model.extend([nn.Linear(2, 2), nn.Linear(2, 2)])\nmodel[4].weight = model[3].weight\n"
        "model = place(model)\nBUILD",
        "for x, y in batches:\n    x, y = place(x), place(y)\n    STEP",
    ),
    "a tensor that a helper places for one of its callers": (
        "def ones(on_gpu):\n    made = torch.ones(2)\n    if on_gpu:\n        made = made.cuda()\n    return made\n"
        "on_gpu = torch.cuda.is_available()\nshift = ones(on_gpu)\nhost = ones(False)\n"
        "if on_gpu:\n    model.cuda()\nBUILD",
        "for x, y in batches:\n    if on_gpu:\n        x, y = x.cuda(), y.cuda()\n    y = y + shift\n    STEP\n"
        "assert shift.device == model[0].weight.device and host.is_cpu",
    ),
    "a row of a tensor that a helper would have placed": (
        "on_gpu = torch.cuda.is_available()\ndef place(value):\n    return value.cuda() if on_gpu else value\n"
        "if on_gpu:\n    model.cuda()\nBUILD\ntable = place(torch.zeros(2, 2))\nrow = table[1]",
        "for x, y in batches:\n    x, y = place(x), place(y)\n    STEP\n    row.add_(y.mean(0))",
    ),
    "parameters that this cell holds above its optimizer and its move": (
        "pass",
        DEVICE + HOLD + "BUILD\nmodel = model.to(device)\n" + CLIP,
    ),
    "a tensor in a dict that a helper would have placed": (
        "on_gpu = torch.cuda.is_available()\ndef place(value):\n    return value.cuda() if on_gpu else value\n"
        "if on_gpu:\n    model.cuda()\nBUILD\ncounts = place(torch.zeros(2))\nheld = {'counts': counts}",
        "for x, y in batches:\n    x, y = place(x), place(y)\n    STEP\n    held['counts'] += y.mean(0)",
    ),
    "gradients that wait for the next update": (
        DEVICE + "BUILD\nmodel.to(device)\nmodel(batches[0][0].to(device)).sum().backward()",
        "for x, y in batches:\n    MOVE\n    F.mse_loss(model(x), y).backward()\n    opt.step()\n    opt.zero_grad()",
    ),
    "a group that is held before the move": (
        "BUILD\ngroup = opt.param_groups[0]\nif torch.cuda.is_available():\n    model.to('cuda')",
        "for x, y in batches:\n    group['lr'] /= 2\n    STEP",
    ),
}


def after_a_plain_cell(earlier, body):
    setup, ported = notebook(body).cells
    plain = replace(notebook(earlier).cells[1], ported=False)
    return replace(notebook(body), cells=(setup, plain, ported))


@pytest.mark.parametrize("name", AFTER_A_PLAIN_CELL)
def test_the_port_of_an_earlier_plain_cell_computes_what_the_cpu_does(name):
    verdict = judge(after_a_plain_cell(*AFTER_A_PLAIN_CELL[name]))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail


@pytest.mark.parametrize(
    "helper",
    ["return value.cuda() if on_gpu else value", "value = value.to(device)\n    return value"],
)
@pytest.mark.parametrize(
    "trial",
    [
        "trial = F.mse_loss(model(batches[0][0]), batches[0][1])",
        "first = place(batches[0][0])\ntrial = torch.cat([model(first), place(batches[0][1])])",
    ],
)
def test_a_cell_that_tried_a_model_which_a_helper_places_runs_in_the_ported_notebook(helper, trial):
    placing = (
        f"on_gpu = torch.cuda.is_available()\n{DEVICE}def place(value):\n    {helper}\nmodel = place(model)"
    )
    made = after_a_plain_cell(placing, "BUILD\nfor x, y in batches:\n    x, y = place(x), place(y)\n    STEP")
    between = replace(notebook(trial).cells[1], ported=False)
    verdict = judge(replace(made, cells=(*made.cells[:2], between, made.cells[2])))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail


@pytest.mark.parametrize("given", ["batches[0][0]", "batches[0][0].to(device)"])
def test_a_plain_cell_that_placed_a_model_and_tried_it_runs_in_the_ported_notebook(given):
    placing = (
        f"{DEVICE}model = model.to(device)\ntrial = model({given})\ndef predict(x):\n    return model(x)"
    )
    step = "loss = F.mse_loss(predict(x), y); opt.zero_grad(); loss.backward(); opt.step()"
    verdict = judge(after_a_plain_cell(placing, f"BUILD\nfor x, y in batches:\n    MOVE\n    {step}"))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail


def test_parameters_that_are_held_after_the_move_leave_it_plain(nb):
    setup, plain, ported = after_a_plain_cell(DEVICE + "model = model.to(device)\nBUILD\n" + HOLD, CLIP).cells
    nb.run(setup.source)
    nb.run(plain.source)
    result = nb.port(ported.source)
    assert "device-choice" in result.output and "lost-in-move" not in result.output


PLACINGS = {
    "chosen": (DEVICE + "table = torch.zeros(3, 2).to(device)\nmodel.to(device)\n", "MOVE"),
    "skipped": (
        "table = torch.zeros(3, 2)\nif torch.cuda.is_available():\n    model.cuda()\n    table = table.cuda()\n",
        "x, y = x.cuda(), y.cuda()",
    ),
}


def trained_by_a_later_cell(placing, view):
    earlier, move = PLACINGS[placing]
    earlier = f"model.append(nn.BatchNorm1d(2))\n{earlier}BUILD\nview = {view}"
    made = after_a_plain_cell(earlier, f"def fit(x, y):\n    {move}\n    y = y + table[0]\n    STEP")
    later = notebook("table += 1\nfit(*batches[0])\ntotal = view.sum().item()").cells[1]
    return judge(replace(made, cells=(*made.cells, later)))


@pytest.mark.parametrize("placing", PLACINGS)
@pytest.mark.parametrize(
    "view", ["model[2].weight.detach()[1]", "model[3].running_mean", "table[1:]", "table[:, 1]"]
)
def test_a_view_from_an_earlier_cell_follows_what_a_later_cell_changes(placing, view):
    verdict = trained_by_a_later_cell(placing, view)
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail


@pytest.mark.parametrize("placing", PLACINGS)
def test_a_view_of_the_weights_that_cannot_go_along_is_not_left_behind(placing):
    verdict = trained_by_a_later_cell(placing, "model[2].weight.detach()[:, 1]")
    assert verdict.outcome in ACCEPTABLE, verdict.detail


def test_a_state_dict_goes_along_and_comes_back_with_an_undo(nb):
    setup, plain, ported = after_a_plain_cell("CHOOSE\nBUILD\nstate = model.state_dict()", TRAIN).cells
    nb.run(setup.source)
    nb.run(plain.source)
    nb.port(ported.source)
    follows = "assert torch.equal(state['0.weight'], model[0].weight) and state['0.weight']"
    nb.run(f"{follows}.is_xla")
    nb.run("%port_tpu undo")
    nb.run(f"model[0].weight.data.add_(1)\n{follows}.is_cpu")


TRANSPOSED_TIE = (
    "model.extend([nn.Linear(2, 3), nn.Linear(3, 2)])\nmodel[4].weight = nn.Parameter(model[3].weight.t())\n"
)
UNPLACED = "for x, y in batches:\n    STEP\n"


@pytest.mark.parametrize("training", ["CHOOSE\nBUILD\n" + TRAIN, "BUILD\n" + UNPLACED])
def test_parameters_in_one_memory_are_not_parted(training):
    verdict = judge(notebook(TRANSPOSED_TIE + training))
    assert verdict.outcome == "stopped" and "lost-in-move" in verdict.detail, verdict.detail
    verdict = judge(
        after_a_plain_cell(TRANSPOSED_TIE + training.split("for")[0], "for" + training.split("for")[1])
    )
    assert verdict.outcome in ("unchanged", "repaired") and verdict.stayed_on_cpu, verdict.detail


def test_parameters_that_only_lie_in_one_storage_move():
    halves = "whole = torch.randn(2, 4)\nmodel.extend([nn.Linear(2, 2), nn.Linear(2, 2)])\n"
    halves += "model[3].weight, model[4].weight = map(nn.Parameter, whole.chunk(2, 1))\ndel whole\n"
    verdict = judge(notebook(halves + "CHOOSE\nBUILD\n" + TRAIN))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail


def test_a_model_that_shares_layers_with_a_trained_one_does_not_renew_them():
    made = after_a_plain_cell("BUILD\nprobe = nn.Sequential(model[0], nn.Linear(5, 1))", UNPLACED)
    later = notebook("total = probe(batches[0][0]).sum().item()").cells[1]
    verdict = judge(replace(made, cells=(*made.cells, later)))
    assert verdict.outcome in ACCEPTABLE, verdict.detail


def test_a_model_that_is_built_on_moved_layers_moves_where_it_is_made():
    earlier = "CHOOSE\nprobe = nn.Sequential(model[0], nn.Linear(5, 1))"
    made = after_a_plain_cell(earlier, "BUILD\n" + TRAIN + "total = probe(x).sum().item()")
    verdict = judge(made)
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail


def test_an_op_that_fails_after_it_has_written_is_not_tried_again():
    verdict = judge(
        notebook("CHOOSE\nBUILD\ntable = torch.zeros(2, 2)\n" + TRAIN + "    table[0].addmv_(y.t(), x[:, 0])")
    )
    assert verdict.outcome == "stopped" and "wrong-device" in verdict.detail, verdict.detail


def test_a_handler_does_not_hide_an_error_of_the_port_that_has_no_fix(nb):
    nb.run(SETUP + PIECES["CHOOSE"])
    cell = "try:\n    model(batches[0][0])\nexcept Exception:\n    hidden = True"
    result = nb.port("model.to(device)\n" + cell, "--ignore wrong-device", fails=True)
    assert "would hide this error" in result.output and nb.run("'hidden' in dir()").value == "False"


def test_a_handler_that_knows_of_xla_gets_the_error(nb):
    nb.run(SETUP + "import torch_xla")
    result = nb.port("try:\n    torch.ones(1, device='xla').numpy()\nexcept TypeError:\n    caught = True")
    assert result.findings == [] and nb.run("caught").value == "True"
