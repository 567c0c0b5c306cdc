import pytest

SETUP = "import argparse, torch\nfrom torch import nn"
CHOICES = {
    "a string": ('where = "cuda" if torch.cuda.is_available() else "cpu"', "where"),
    "a flag": (
        'gpu = torch.cuda.is_available()\ndev = torch.device("cuda:0") if gpu else torch.device("cpu")',
        "dev",
    ),
    "a number in a variable": (
        'index = 0\nd = torch.device(index if torch.cuda.is_available() else "cpu")',
        "d",
    ),
    "a number from the arguments": (
        'args = argparse.Namespace(**{"gpu": 0})\ndevice = args.gpu if torch.cuda.is_available() else "cpu"',
        "device",
    ),
    "if and elif": (
        'if torch.cuda.is_available():\n    d = "cuda"\n    print("GPU")\n'
        'elif torch.backends.mps.is_available():\n    d = "mps"\nelse:\n    d = "cpu"',
        "d",
    ),
    "branches that differ in more": (
        'if torch.cuda.is_available():\n    d = "cuda"\n    size = 9\nelse:\n    d = "cpu"\n    size = 1',
        "d",
    ),
    "a default and an if": ('d = "cpu"\nif torch.cuda.device_count():\n    d = "cuda"', "d"),
    "a function": (
        'def pick():\n    if torch.cuda.is_available():\n        return torch.device("cuda")\n'
        '    return torch.device("cpu")\nd = pick()',
        "d",
    ),
    "a class": (
        'class Config:\n    device = "cuda" if torch.cuda.is_available() else "cpu"',
        "Config.device",
    ),
    "an attribute": (
        "class Job:\n    def __init__(self):\n"
        '        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")\njob = Job()',
        "job.device",
    ),
    "a name for the GPU": (
        'GPU = "cuda:3"\nd = torch.device(GPU if torch.cuda.is_available() else "cpu")',
        "d",
    ),
    "a dict": ('config = {"device": "cuda" if torch.cuda.is_available() else "cpu"}', 'config["device"]'),
    "the accelerator API": (
        'd = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"',
        "d",
    ),
}
ON_XLA = "assert net.weight.device.type == got.device.type == 'xla'"


@pytest.mark.parametrize(("choice", "name"), CHOICES.values(), ids=CHOICES)
def test_an_earlier_choice_and_its_model_move_to_xla(nb, plain, choice, name):
    nb.run(
        f"{SETUP}\n{choice}\nnet = nn.Linear(2, 2).to({name})\nwanted = net(torch.ones(2)).tolist()".replace(
            "torch.ones(2)", f"torch.ones(2).to({name})"
        )
    )
    assert nb.run("net.weight.device.type").value == "'cpu'"
    result = nb.port(f"got = net(torch.ones(2, device={name}))")
    assert set(result.rules) == {"device-choice"} and result.report["device"] == "xla:0"
    ported = nb.cells()
    nb.run(f"{ON_XLA}\ntorch.testing.assert_close(got.tolist(), wanted)")
    plain.run("\n".join([*ported, ON_XLA]))


@pytest.mark.parametrize(
    "cell",
    [
        'd = torch.accelerator.current_accelerator().type if hasattr(torch, "accelerator") else "cuda"\n'
        "got = torch.ones(1).to(d)",
        "device = torch.accelerator.current_accelerator()\ngot = torch.ones(1).to(device.type)",
        "where = torch.accelerator.current_accelerator().type\ngot = torch.ones(1, device=where)",
        'index = 0\ngot = torch.ones(1).to(f"cuda:{index}")',
        'w = torch.ones(1).cuda()\ngot = torch.ones(1).to("cuda" if w.is_cuda else "cpu")',
        'def make(device="cuda"):\n    return torch.ones(1, device=device)\ngot = make()',
        'parser = argparse.ArgumentParser()\nparser.add_argument("--device", default="cuda:1")\n'
        "got = torch.ones(1).to(parser.parse_args([]).device)",
    ],
)
def test_a_gpu_with_no_fallback_becomes_xla(nb, plain, cell):
    assert plain.attempt(f"{SETUP}\n{cell}").error
    result = nb.port(f"{SETUP}\n{cell}")
    nb.run("assert got.device.type == 'xla'")
    assert nb.port(result.source).status == "clean"


def test_undo_brings_the_device_and_the_model_back(nb):
    nb.run(
        f"{SETUP}\n{CHOICES['a string'][0]}\nnet = nn.Linear(2, 2).to(where)\nopt = torch.optim.SGD(net.parameters())"
    )
    nb.port("got = net(torch.ones(2, device=where))")
    nb.run("%port_tpu undo")
    nb.run(
        "assert where == net.weight.device.type == 'cpu' and opt.param_groups[0]['params'][0] is net.weight"
    )


@pytest.mark.parametrize(
    "cell",
    [
        'device = torch.device("cpu")',
        'device = "cuda" if torch.cuda.is_available() else "cpu"  # portnb: ignore',
        'name = "A100"\nlabel = name if torch.cuda.is_available() else "cpu"',
        'print("cuda" if torch.cuda.is_available() else "cpu")',
        "try:\n    import torch_xla\n    device = torch_xla.device()\n"
        'except ImportError:\n    device = torch.device("cuda")',
    ],
)
def test_other_choices_are_left_alone(nb, cell):
    assert nb.port(f"{SETUP}\n{cell}").status == "clean"


def test_an_import_that_is_no_longer_alive_is_added_again(nb):
    nb.run("import torch, torch_xla")
    nb.run("%reset -f")
    nb.port("import torch\ngot = torch.ones(1, device=torch.device('cuda'))")
    nb.run("assert got.device.type == 'xla'")
