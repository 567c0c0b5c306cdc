"""Functions that assign the notebook's variables, which they declare `global`."""

from dataclasses import replace

import pytest
from shells import HAS_XLA

from generated.runner import judge
from generated.test_moves_of_models import cells

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
BUILD = "def build():\n    global net\n    net = nn.Linear(3, 2)\nbuild()\n"
OPTIMIZER = "opt = torch.optim.SGD(net.parameters(), lr=0.1)\n"
TRAIN = "for x, y in batches: opt.zero_grad(); F.mse_loss(net(x), y).backward(); opt.step()\n"
REPAIRED = {
    "a model": BUILD + OPTIMIZER + TRAIN,
    "a model in an earlier cell": f"{BUILD}{OPTIMIZER}---\n{TRAIN}",
    "a model that a plain cell has moved": f"# plain\nCHOOSE\n{BUILD}def place():\n    global _\n"
    f"    _ = net.to(device)\nplace()\n{OPTIMIZER}---\n{TRAIN.replace(': ', ': MOVE; ')}",
    "an optimizer that has been tried": "# plain\nnet = nn.Linear(3, 2)\ndef start():\n    global opt\n"
    f"    {OPTIMIZER}    net(batches[0][0]).sum().backward()\nstart(); opt.step()\n---\n{TRAIN}",
    "a selection": """
        CHOOSE
        net = model
        BUILD
        def fit():
            global chosen
            for x, y in batches:
                MOVE
                mask = x[:, 1] >= x[:, 1].mean()
                chosen = model(x)[mask]
                opt.zero_grad(); chosen.pow(2).sum().backward(); opt.step()
        fit()
    """,
}


@pytest.mark.parametrize("name", REPAIRED)
def test_the_port_computes_what_the_cpu_does(name):
    verdict = judge(replace(cells(REPAIRED[name]), model="net"))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail
