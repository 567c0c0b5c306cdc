"""What a test of the device decides besides placement stays as it was without a GPU."""

import textwrap
from pathlib import Path

import pytest

from portnb.engine import static
from portnb.model import Options
from portnb.source.cell import Cell

FLAG = "use_cuda = torch.cuda.is_available()\n"
CHOICE = 'device = "cuda" if torch.cuda.is_available() else "cpu"\n'
# Each notebook leaves `out`, and `rest` for all that must be as on the CPU.
NOTEBOOKS = {
    "a batch size beside the move": FLAG
    + "if use_cuda:\n    rest = 256\n    x = x.cuda()\nelse:\n    rest = 16\nout = x",
    "a setting that has no else": "rest = 1\nif torch.cuda.is_available():\n    rest = 2\n    x = x.cuda()\nout = x",
    "other readers of the flag": FLAG + "out = x.cuda() if use_cuda else x\nalias = use_cuda\n"
    "rest = 8 if alias else 2, dict(workers=4 * use_cuda), not use_cuda, [0, 1][use_cuda]",
    "a dtype": FLAG + "if use_cuda:\n    x = x.cuda().half()\nout, rest = x, x.dtype",
    "a dtype in an expression": "out = x.half().cuda() if torch.cuda.is_available() else x\nrest = out.dtype",
    "a dtype in a tensor type": FLAG
    + "Tensor = torch.cuda.HalfTensor if use_cuda else torch.FloatTensor\nout = x.type(Tensor)\nrest = out.dtype",
    "another model": "if torch.cuda.is_available():\n    net = nn.Linear(3, 99).cuda()\nelse:\n"
    "    net = nn.Linear(3, 2)\nout, rest = net.weight, net.out_features",
    "an import behind a flag": FLAG
    + "if use_cuda:\n    import cupy as xp\n    out = x.cuda()\nelse:\n    import numpy as xp\n    out = x\n"
    "rest = xp.__name__",
    "an early return": "def prepare(t):\n    if not torch.cuda.is_available():\n        return t * 2\n"
    "    return (t * 3).cuda()\nout = prepare(x)\nrest = None",
    "a flag that is set in a branch": "gpu, rest = False, 1\nif torch.cuda.is_available():\n    gpu = True\n"
    "    rest = 2\nout = x.cuda() if gpu else x",
    "a test for the CPU": CHOICE + 'out = x.to(device)\nrest = 1 if device == "cpu" else 50',
    "a test for anything but the CPU": CHOICE
    + 'out, rest = x.to(device), 0\nif device != "cpu":\n    import cupy',
    "a parameter that chooses the device": "def place(t, gpu):\n"
    '    return t.to("cuda" if gpu and torch.cuda.is_available() else "cpu")\n'
    "out, rest = place(x, True), place(x, False).device",
    "a flag that is off": 'off = True\nd = "cuda" if torch.cuda.is_available() and not off else "cpu"\n'
    + CHOICE
    + "out, rest = x.to(device), d",
    "a function with several callers": "def place(t, gpu):\n    return t.cuda() if gpu else t\n"
    "out, rest = place(x, torch.cuda.is_available()), place(x, False).device",
    "a choice that also logs": "rest = []\nif torch.cuda.is_available():\n    d = 'cuda'\n"
    "else:\n    d = 'cpu'\n    print(rest.append('ran'))\nout = x.to(d)",
    "an option of the command line": "import argparse\nargs = argparse.Namespace(**{'off': False})\n"
    "args.cuda = not args.off and torch.cuda.is_available()\n"
    "out = x.to('cuda' if args.cuda else 'cpu')\nrest = {'workers': 2} if args.cuda else {}",
    "a count": "def pick(i=0):\n    if torch.cuda.device_count() >= i + 1:\n        return f'cuda:{i}'\n"
    "    return 'cpu'\nout, rest = x.to(pick()), pick(3)",
    "a test of which GPU": "new = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] > 6\n"
    "out, rest = x.cuda() if new else x, 2 if new else 1",
    "a dict of tensors": FLAG
    + "batch = {'x': x}\nif use_cuda:\n    for key, value in batch.items():\n        batch[key] = value.cuda()\n"
    "out, rest = batch['x'], None",
    "a wrapper and cudnn": FLAG
    + "if use_cuda:\n    layer = nn.DataParallel(layer).cuda()\n    torch.backends.cudnn.benchmark = True\n"
    "out, rest = next(layer.parameters()), None",
}
SETUP = "import torch\nfrom torch import nn\ntorch.manual_seed(0)\nx = torch.randn(4, 3)\nlayer = nn.Linear(3, 2)\n"
SHOW = "print(out.tolist(), rest)"


def ported(source):
    checked = static.check([Cell(source)], Options(), Path())
    assert not checked.notes
    return checked.cells[0].text, checked.findings


@pytest.mark.parametrize("notebook", NOTEBOOKS.values(), ids=NOTEBOOKS)
def test_only_the_placement_changes(plain, notebook):
    source, findings = ported(SETUP + notebook)
    assert all(finding.fix.applied for finding in findings if finding.fix), source
    wanted = plain.run(f"{SETUP}{notebook}\nassert out.is_cpu\n{SHOW}").output
    assert plain.run(f"%reset -f\n{source}\nassert out.is_xla\n{SHOW}").output == wanted, source
    assert ported(source)[0] == source


def test_a_test_that_held_for_the_gpu_holds_for_xla(plain):
    source, _ = ported(SETUP + 'device = "cuda"\nsize = 256 if device == "cuda" else 16\nout = x.to(device)')
    plain.run(f"{source}\nassert size == 256 and out.is_xla")


def test_work_that_only_a_gpu_did_is_offered():
    cell = "log = []\nif torch.cuda.is_available():\n    layer.cuda()\n    log.append(x.cuda().sum())"
    assert [(f.rule, f.fix.safety) for f in ported(SETUP + cell)[1]] == [("cuda-guard", "unsafe")]


def test_a_later_cell_reads_the_changed_flag_as_it_would_have(nb, plain):
    nb.run(SETUP + FLAG)
    nb.run("unrelated = 9 if use_cuda else 1")
    nb.port("if use_cuda:\n    layer.cuda()")
    nb.port(
        textwrap.dedent("""
            if use_cuda:
                import cupy
                x = x.cuda()
            size = 256 if use_cuda else 16
            out = layer(x)
        """)
    )
    check = "assert (out.is_xla, size, unrelated) == (True, 16, 1), (out, size, unrelated)"
    for source in (*nb.cells(), check):
        plain.run(source)
    nb.run(check)
