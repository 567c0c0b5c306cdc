import pytest

SAVED = """
import torch_xla
device = torch_xla.device()
torch.save({"model": layer.state_dict(), "rows": [x], "epoch": 3}, "run.pt")
torch.save({"module." + key: value for key, value in layer.state_dict().items()}, "wrapped.pt")
torch.save(layer, "whole.pt")
fresh = nn.Linear(3, 2).to(device)
"""
# A file's only trace of the GPU that saved it is each storage's location tag.
FROM_A_GPU = """
import zipfile
with zipfile.ZipFile("run.pt") as source, zipfile.ZipFile("gpu.pt", "w") as copied:
    for name in source.namelist():
        copied.writestr(name, source.read(name).replace(b"X\\x03\\0\\0\\0cpu", b"X\\x06\\0\\0\\0cuda:0"))
"""
LOADED = "on_xla(fresh(x.to(device)), wanted)"


@pytest.mark.parametrize(
    "place", ["device", "torch.device('cuda')", "lambda storage, _: storage.cuda(0)", "{'cpu': 'cuda:0'}"]
)
def test_loaded_tensors_are_on_the_device(repairs, place):
    cell = f"saved = torch.load('run.pt', map_location={place})"
    repairs("map-location", SAVED, cell, check="on_xla(saved['rows'][0], x); assert saved['epoch'] == 3")


def test_weights_alone_need_no_move(repairs):
    cell = "saved = torch.load('run.pt', device)\nfresh.load_state_dict(saved['model'])"
    assert "on_device" not in repairs("map-location", SAVED, cell, check=LOADED).source


def test_a_whole_model(repairs):
    repairs("map-location", SAVED, "fresh = torch.load('whole.pt', 'cuda', weights_only=False)", check=LOADED)


def test_a_file_saved_from_a_gpu(repairs):
    cell = "fresh.load_state_dict(torch.load('gpu.pt')['model'])"
    repairs("map-location", SAVED, FROM_A_GPU, cell, check=LOADED)


@pytest.mark.parametrize(
    "cell",
    [
        "fresh.load_state_dict(torch.load('wrapped.pt'))",
        "if torch.cuda.device_count() > 1:\n    fresh = nn.DataParallel(fresh)\n"
        "weights = torch.load('wrapped.pt')\nfresh.load_state_dict(weights, strict=False)",
        "fresh = nn.DataParallel(fresh)\nfresh.load_state_dict(layer.state_dict())",
        "if torch.cuda.device_count() > 1:\n    fresh = nn.DataParallel(fresh)\n"
        "fresh.module.load_state_dict(layer.state_dict())",
        "fresh.load_state_dict(layer.state_dict())\n"
        "out = nn.parallel.data_parallel(fresh, x.to(device), [0, 1])",
    ],
)
def test_data_parallel(repairs, cell):
    repairs("data-parallel", SAVED, cell, check=LOADED)


def test_a_checkpoint_that_no_machine_would_load_is_only_offered(nb):
    nb.run("import torch\nlayer = torch.nn.Linear(1, 1)\nweights = {'module.bias': torch.tensor([7.0])}")
    cell = "layer.load_state_dict(weights, strict=False)"
    assert [finding["fix"]["safety"] for finding in nb.port(cell).findings] == ["unsafe"]
    nb.run("assert layer.bias.item() != 7")
    nb.port(cell, "--fix all")
    nb.run("assert layer.bias.item() == 7")


def test_a_checkpoint_of_another_model_is_not_renamed(nb):
    nb.run("import torch\nlayer = torch.nn.Linear(2, 2)")
    result = nb.port("layer.load_state_dict({'module.other': torch.ones(1)})", fails=True)
    assert "data-parallel" not in result.rules


def test_loading_to_the_cpu_stays(leaves_alone):
    leaves_alone("""
        torch.save(layer.state_dict(), "run.pt")
        layer.load_state_dict(torch.load("run.pt"), strict=False)
        first = torch.load("run.pt", map_location=torch.device("cpu"))
        second = torch.load("run.pt", map_location=lambda storage, _: storage)
    """)


def test_what_was_one_tensor_in_the_file_stays_one(nb):
    nb.run("""
        import torch, torch_xla
        device = torch_xla.device()
        net = torch.nn.ModuleList([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.LSTM(2, 2)])
        net[1].weight, net.trained, rows = net[0].weight, [net[0].bias], torch.ones(1, 2)
        torch.save({"net": net, "rows": (rows, rows)}, "run.pt")
    """)
    nb.port("saved = torch.load('run.pt', map_location=device, weights_only=False)")
    nb.run("""
        loaded, (first, second) = saved["net"], saved["rows"]
        assert loaded[1].weight is loaded[0].weight and loaded.trained[0] is loaded[0].bias and first is second
        for model, given in (net, rows), (loaded, first):
            model[2](model[1](model[0](given)))[0].sum().backward()
        assert loaded[0].weight.grad.is_xla
        torch.testing.assert_close(loaded[0].weight.grad.cpu(), net[0].weight.grad)
    """)
