import pytest

DEVICE = "import torch_xla\ndevice = torch_xla.device()"


def test_an_alias_from_an_earlier_cell(repairs):
    earlier = """
        cuda = True if torch.cuda.is_available() else False
        Tensor = torch.cuda.FloatTensor if cuda else torch.FloatTensor
        ones = Tensor(4, 1).fill_(1.0)
    """
    cell = "out = x.double().type(Tensor) * ones + Tensor([1, 2, 3])"
    repairs("cuda-tensor-type", earlier, cell, check="on_xla(out, x + torch.arange(1, 4)); on_xla(ones)")


@pytest.mark.parametrize(
    "cell",
    [
        "out = torch.cuda.LongTensor([1, 2])",
        "out = torch.tensor([1.0, 2.0]).type('torch.cuda.LongTensor')",
        "from torch.cuda import LongTensor as Ids\nout = Ids([1, 2])",
        "if torch.cuda.is_available():\n    torch.set_default_tensor_type('torch.cuda.FloatTensor')\n"
        "out = torch.tensor([1, 2])",
    ],
)
def test_gpu_types(repairs, cell):
    repairs("cuda-tensor-type", cell, check="on_xla(out, torch.tensor([1, 2], device='cpu'))")


@pytest.mark.parametrize(
    "cell",
    [
        "ids = torch.ones(1).long().to(device)\nout = torch.tensor([1.0, 2.0]).type(ids.data.type())",
        "ids = torch.ones(1).long().to(device)\nkind = ids.type()\nout = torch.tensor([1.0, 2.0]).type(kind)",
        "out = torch.tensor([1.0, 2.0], device=device)\nout = out.type(torch.LongTensor)",
    ],
)
def test_casts(repairs, cell):
    repairs("type-cast", DEVICE, cell, check="on_xla(out, torch.tensor([1, 2]))")


def test_casts_that_mean_the_cpu_stay(leaves_alone):
    leaves_alone("""
        labels = x.type(torch.LongTensor).to(device)
        array = x.to(device).type(torch.FloatTensor).numpy()
        same = labels.type(torch.float32)
        Tensor = torch.FloatTensor
        rows = Tensor([1.0])
    """)


def test_a_cast_beside_a_tensor_on_the_cpu_stays(leaves_alone):
    leaves_alone("""
        guess, truth = x.to(device), x.to(device)
        assert (guess.type(torch.FloatTensor).cpu() == truth.type(torch.FloatTensor)).all()
        assert torch.equal(truth.type(torch.FloatTensor), x)
    """)


@pytest.mark.parametrize(
    "context",
    [
        "torch.cuda.amp.autocast()",
        "torch.cuda.amp.autocast(True, torch.float16)",
        "torch.autocast(device_type='cuda', dtype=torch.half)",
        "torch.amp.autocast(device.type, torch.float16)",
        "torch.npu.amp.autocast()",
    ],
)
def test_autocast(repairs, context):
    cell = f"layer.to(device)\nwith {context}:\n    out = layer(x.to(device))\n"
    cell += "array = out.detach().cpu().numpy()"
    check = "assert out.dtype == torch.bfloat16 and abs(array - wanted.numpy()).max() < 0.05"
    repairs("cuda-autocast", DEVICE, cell, check=check)


def test_autocast_as_a_decorator(repairs):
    cell = """
        from torch.cuda.amp import autocast

        @autocast()
        def predict(rows):
            return layer(rows)

        layer.to(device)
        out = predict(x.to(device))
    """
    repairs("cuda-autocast", DEVICE, cell, check="assert out.dtype == torch.bfloat16")


def test_a_scaler_from_an_earlier_cell_is_switched_off(repairs):
    earlier = """
        bias = layer.bias.detach().clone()
        sgd = torch.optim.SGD(layer.to(device).parameters(), lr=1.0)
        scaler = torch.amp.GradScaler("xla")
    """
    cell = "scaler.scale(layer(x.to(device)).sum()).backward()\nscaler.step(sgd)\nscaler.update()"
    check = "assert not scaler.is_enabled(); on_xla(layer.bias, bias - 4)"
    repairs("grad-scaler", DEVICE, earlier, cell, check=check)


def test_mixed_precision_that_is_right_stays(leaves_alone):
    leaves_alone("""
        off = torch.amp.GradScaler(enabled=torch.cuda.is_available())
        host = torch.amp.GradScaler("cpu")
        with torch.autocast("cpu"), torch.autocast("xla", dtype=torch.bfloat16):
            rows = x.to(device)
    """)
