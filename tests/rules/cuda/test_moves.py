import pytest

MOVED = "on_xla(out, wanted)"


@pytest.mark.parametrize(
    "cell",
    [
        "out = layer.cuda()(x.cuda(0, True))",
        "gpu = 0\nout = layer.cuda(device=gpu)(x.to(gpu, non_blocking=True)) + torch.zeros(2, device=0)",
        "layer.cuda()\nout = layer(x.cuda(layer.weight.get_device()))",
        "out = layer.npu()(x.mlu())",
        "def run(model, *parts):\n    return model.cuda()(*map(lambda t: t.cuda(), parts))\n"
        "out = run(layer, x)",
    ],
)
def test_moves(repairs, cell):
    repairs("cuda-move", cell, check=MOVED)


def test_a_function_named_get_device_is_no_tensors(nb):
    (nb.folder / "tools.py").write_text(
        "import torch_xla\ndef get_device():\n    return torch_xla.device()\n"
    )
    assert nb.port("import torch, tools\nout = torch.ones(2).to(tools.get_device())").status == "clean"
    nb.run("assert out.is_xla")


def test_the_users_own_method_stays_and_its_body_is_ported(repairs):
    cell = """
        class Batch:
            def __init__(self, rows):
                self.rows = rows

            def cuda(self):
                self.rows = self.rows.cuda()
                return self

        out = layer.cuda()(Batch(x).cuda().rows)
    """
    assert "Batch(x).cuda()" in repairs("cuda-move", cell, check=MOVED).source


@pytest.mark.parametrize(
    "cell",
    [
        "if torch.cuda.is_available():\n    layer.cuda()\n    x = x.cuda()\nout = layer(x)",
        "gpu = torch.cuda.device_count() > 0\nif gpu: layer, x = layer.cuda(), x.cuda()\nout = layer(x)",
        "gpu = torch.cuda.is_available()\nmove = lambda t: t if not gpu else t.cuda()\n"
        "out = move(layer)(move(x))",
        "def move(t):\n    if not torch.cuda.is_available():\n        return t\n    return t.cuda()\n"
        "out = move(layer)(move(x))",
        "gpu = False\nif torch.cuda.is_available():\n    gpu = True\n"
        "if gpu and len(x):\n    layer, x = layer.cuda(), x.cuda()\nout = layer(x)",
        "import argparse\nargs = argparse.Namespace(off=False)\n"
        "args.cuda = not args.off and torch.cuda.is_available()\n"
        "def run(t, gpu):\n    return layer.cuda()(t.cuda()) if gpu else layer(t)\nout = run(x, args.cuda)",
        "layer.cuda()\nif layer.weight.is_cuda:\n    x = x.cuda()\nout = layer(x)",
        "dev = torch.device('cuda')\nif dev.type == 'cuda':\n    layer.cuda()\n    x = x.to(dev)\n"
        "out = layer(x)",
        "if torch.npu.is_available():\n    layer, x = layer.npu(), x.npu()\nout = layer(x)",
    ],
)
def test_guarded_moves_happen(repairs, cell):
    repairs("cuda-guard", cell, check=MOVED)


def test_an_opened_guard_that_returns_leaves_no_dead_code(repairs):
    cell = "def move(t):\n    if torch.cuda.is_available(): return t.cuda()\n    return t\n"
    source = repairs("cuda-guard", cell + "out = move(layer)(move(x))", check=MOVED).source
    assert source.count("return") == 1


def test_an_opened_guard_keeps_its_comments(repairs):
    cell = """
        for _ in range(1):
            if torch.cuda.is_available():  # first
                # second
                print(torch.cuda.get_device_name(0))
                out = layer.cuda()(  # third
                    x.cuda()
                )
            else:
                out = layer(x)
    """
    source = repairs("cuda-guard", cell, check=MOVED).source
    assert "    # first\n    # second\n    print(" in source and "# third" in source and "else" not in source


def test_a_guard_in_an_earlier_cell_moves_the_live_model_with_its_optimizer(repairs):
    earlier = """
        use_cuda = torch.cuda.is_available()
        if use_cuda:
            layer.cuda()
        sgd = torch.optim.SGD(layer.parameters(), lr=1.0)
        bias = layer.bias.detach().cpu().clone()
    """
    cell = "layer(x.cuda() if use_cuda else x).sum().backward()\nsgd.step()"
    repairs("cuda-guard", earlier, cell, check="on_xla(layer.bias, bias - 4)")


@pytest.mark.parametrize(
    "demand",
    [
        "assert torch.cuda.is_available(), 'no GPU'",
        "if not torch.cuda.is_available():\n    raise SystemError('no GPU')",
    ],
)
def test_a_demand_for_a_gpu_goes(repairs, demand):
    repairs("cuda-required", f"{demand}\nout = layer.cuda()(x.cuda())", check=MOVED)


def test_what_only_informs_or_never_runs_stays(leaves_alone):
    leaves_alone("""
        use_cuda = False
        if use_cuda:
            x = x.cuda()
        if torch.cuda.device_count() > 1:
            layer = nn.DataParallel(layer).cuda()
        if torch.cuda.is_available():
            print(torch.cuda.get_device_name(0))
            torch.cuda.synchronize()
            torch.cuda.manual_seed_all(0)
        name = torch.cuda.is_available() and torch.cuda.get_device_name(0)
        if device.type == "cuda":
            print(torch.cuda.memory_summary())
        try:
            x.cuda()
        except (RuntimeError, AssertionError):
            x = x.to(device)
        assert len(x) == 4 and not x.is_cuda
        torch.cuda.empty_cache()
    """)


@pytest.mark.parametrize(("earlier", "name"), [("", "device"), ("device = 'a sensor'\n", "xla_device")])
def test_several_moves_share_one_variable(repairs, earlier, name):
    earlier += "def predict(rows):\n    return layer(rows.cuda())"
    cell = "layer.cuda()\nout = predict(x) + torch.cuda.FloatTensor([0])"
    result = repairs("cuda-move", earlier, cell, check="on_xla(out, wanted)")
    assert result.source.strip() == f"layer.to({name})\nout = predict(x) + torch.FloatTensor([0]).to({name})"


def test_a_cell_of_definitions_does_not_start_the_device(nb):
    source = nb.port("def place(a, b):\n    return a.cuda(), b.cuda()").source
    assert "return a.to(torch_xla.device()), b.to(torch_xla.device())" in source


def test_a_parameter_that_is_a_number_in_one_call_may_be_the_cpu_in_another(repairs):
    cell = "def place(t, where):\n    return t.to(where)\nout, kept = place(x, 0), place(x, 'cpu')"
    repairs("cuda-move", cell, check="on_xla(out, x); assert kept.is_cpu")
