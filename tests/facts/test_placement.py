import pytest

from portnb.facts import placement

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
