import pytest

START = """
    import copy, torch, torch_xla
    from torch import nn
    device = torch_xla.device()
    torch.manual_seed(0)
    twin, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh()), torch.randn(2, 3)
    model = copy.deepcopy(twin).to(device)
    def same(ours, theirs):
        torch.testing.assert_close(ours, theirs, check_device=False, atol=1e-5, rtol=1e-4)
    def gradients(module):
        return [p.grad for p in module.parameters()]
"""


def test_inference_mode_in_every_form(ported):
    setup = """
    class Scorer:
        @staticmethod
        @torch.inference_mode
        def score(batch):
            return model(batch.view(-1, 3))
    """
    cell = """
        def run(training):
            with torch.inference_mode(not training):
                return model(x.to(device).view(-1, 3))
        found = Scorer.score(x.to(device)), run(False), run(True)
    """
    check = "same(found, [twin(x)] * 3)\nassert [y.requires_grad for y in found] == [False, False, True]"
    ported(START + setup, cell, check=check)


def test_inference_mode_deep_in_a_library(ported):
    library = "import torch\n@torch.inference_mode()\ndef _count(x): return x.view(-1).sum()\n"
    library += "def score(x): return _count(x)"
    setup = f"""
    import os, sys
    os.makedirs("site-packages", exist_ok=True)
    open("site-packages/scoring.py", "w").write({library!r})
    sys.path.append(os.path.abspath("site-packages"))
    import scoring
    def evaluate(batch):
        return scoring.score(model(batch))
    """
    cell = "scores = [evaluate(x.to(device)) for _ in range(2)]"
    ported(START + setup, cell, check="same(scores, [twin(x).sum()] * 2)\nassert not scores[0].requires_grad")


def test_inference_mode_on_the_cpu_stays(nb):
    assert (
        nb.port("import torch\nwith torch.inference_mode():\n    torch.ones(2).view(1, 2)").status == "clean"
    )


@pytest.mark.parametrize(
    "call",
    [
        "checkpoint(lambda a, k: {'y': model(a[0]) * k}, [x.to(device)], k=1, use_reentrant=False)['y']",
        "checkpoint_sequential(model, 2, x.to(device), use_reentrant=False)",
        "torch_xla.utils.checkpoint.checkpoint(model, x.to(device), use_reentrant=False)",
    ],
)
def test_checkpoints_keep_every_gradient(ported, call):
    imports = "from torch.utils.checkpoint import checkpoint, checkpoint_sequential\n"
    imports += "import torch_xla.utils.checkpoint"
    check = "twin(x).sum().backward()\nsame(gradients(model), gradients(twin))"
    assert ported(START, f"{imports}\n{call}.sum().backward()", check=check).rules == [
        "activation-checkpoint"
    ]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("learns", [True, False])
def test_a_checkpoint_has_the_gradients_and_statistics_of_the_cpus(ported, reentrant, learns):
    step = f"""
rows = (start + 5).to(WHERE).requires_grad_({learns})
net[2](checkpoint(net[:2], rows, use_reentrant={reentrant})).square().sum().backward()
got = [p.grad if p.grad is None else p.grad.cpu() for p in net.parameters()] + [net[1].running_mean.cpu()]
"""
    setup = f"""
import copy, torch, torch_xla
from torch.utils.checkpoint import checkpoint
torch_xla.device()
start = torch.randn(6, 3)
net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))
moved = copy.deepcopy(net).to("xla")
exec({step.replace("WHERE", "'cpu'")!r})
wanted, net = got, moved
"""
    check = "torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4)"
    assert "activation-checkpoint" in ported(setup, step.replace("WHERE", "'xla'"), check=check).rules


def test_a_checkpoint_under_autograd_grad(nb):
    nb.run(START)
    cell = """
        from torch.utils.checkpoint import checkpoint
        model.eval()
        got = torch.autograd.grad(checkpoint(model, x.to(device), use_reentrant=False).sum(), model[0].weight)
    """
    assert nb.port(cell).status == "repaired"
    nb.run("torch.testing.assert_close(got, torch.autograd.grad(model(x.to(device)).sum(), model[0].weight))")


def test_what_an_earlier_cell_compiled(ported):
    setup = """
    @torch.compile(fullgraph=True)
    def double(a):
        return a * 2
    fast = torch.compile(model, backend="inductor", mode="max-autotune", options=None)
    """
    cell = "with torch.no_grad():\n    y = double(fast(x.to(device)))"
    ported(START + setup, cell, check="same(y, twin(x) * 2)")


@pytest.mark.parametrize(("move", "found"), [("", False), ("fast.to(device)", True), ("place(small)", True)])
def test_only_a_model_that_reaches_xla_gets_another_backend(nb, move, found):
    nb.run(START)
    nb.run("def place(net):\n    net.to(device)")
    cell = f"small = torch.nn.Linear(1, 1)\nfast = torch.compile(small)\n{move}\nother = x.to(device)\n"
    cell += "def predict():\n    return fast(torch.ones(1))"
    assert ("compile-backend" in nb.port(cell).rules) == found


def test_a_module_that_compiles_itself(nb):
    nb.run(START)
    result = nb.port("model.compile()\nwith torch.no_grad():\n    same(model(x.to(device)), twin(x))")
    assert 'model.compile(backend="eager")' in result.source


STEP = """
    model(x.to(device)).sum().backward()
    optimizer.step()
    torch_xla.sync()
"""


@pytest.mark.parametrize(
    "build",
    [
        "optimizer = torch.optim.Adam(model.parameters(), fused=True)",
        "options = {'fused': True}; optimizer = torch.optim.Adam(model.parameters(), **options)",
        "optimizer = torch.optim.Adam(model.parameters(), fused=device.type != 'cpu')",
    ],
)
def test_a_fused_optimizer_from_an_earlier_cell(ported, build):
    check = """
        twin(x).sum().backward()
        torch.optim.Adam(twin.parameters()).step()
        same(model.state_dict(), twin.state_dict())
    """
    assert ported(f"{START}    {build}", STEP, check=check).rules == ["fused-options"]


def test_options_that_work_stay(nb):
    nb.run(START)
    cell = """
        import re
        re.compile("a"), torch.compile(model, backend="eager")
        optimizer = torch.optim.Adam(model.parameters(), foreach=True, fused=device.type == "cuda")
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)
    """
    assert nb.port(cell).status == "clean"
