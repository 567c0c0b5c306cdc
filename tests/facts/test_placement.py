import pytest

from portnb.facts import placement
from portnb.source.cell import Cell

SETUP = "host, array, net = torch.ones(3), np.ones(3), nn.Linear(3, 1)"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("host", "no"),
        ("array * 2", "no"),
        ("torch.zeros(3).to(torch.float64)", "no"),
        ("host.to(device) + 1", "yes"),
        ("host.to(device).cpu()", "no"),
        ("host.to(device).shape[0]", "no"),
        ("host = host.to(device)\nF.relu(host)", "yes"),
        ("x = host.to(device)\ntorch.zeros(3, device=x.device)", "yes"),
        ("net(host)", "no"),
        ("net.to(device)\nnet.weight", "yes"),
        ("net.to(device)\nnet.cpu()\nnet", "no"),
        ("def up(x):\n    return x.to(device)\nup(host)", "yes"),
        ("total = 0\nfor row in host.to(device):\n    total += row\ntotal", "probably"),
        ("x = host.to(device) if len(host) else host\nx", "probably"),
        ("host.cuda()", "probably"),
        ("mystery", "unknown"),
    ],
)
def test_whether_a_value_is_on_the_device(notebook, code, expected):
    evidence, statements = notebook(SETUP, f"import torch_xla\ndevice = torch_xla.device()\n{code}")
    answer = placement.on_device(evidence, statements[-1].value)
    found = "yes" if answer.is_yes else "no" if answer.is_no else "probably" if answer.value else "unknown"
    assert found == expected, answer


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("model.cuda()", True),
        ("where = 'cuda:0'", True),
        ("model.to(device)", True),
        ("model = to_gpu(model)", True),
        ("where = torch_xla.device()", True),
        ("pipeline('fill-mask', device=0)", True),
        ("Trainer(gpus=1)", True),
        ("load(device_map='auto')", True),
        ("kind = torch.cuda.FloatTensor", True),
        ("torch.set_default_tensor_type('torch.cuda.FloatTensor')", True),
        ("use_cuda = device_id = 'Needs a GPU'", False),
        ("torch.cuda.manual_seed(0); torch.cuda.empty_cache()", False),
        ("x.to(dtype) + torch.ones(1, device=x.device)", False),
        ("table.assign(device='phone'); load(use_gpu=False)", False),
        ("torch.load(path, map_location='cpu')", False),
    ],
)
def test_whether_a_cell_asks_for_a_device(code, expected):
    assert placement.asks_for_device(Cell(code).tree) == expected
