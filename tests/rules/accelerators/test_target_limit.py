import re
from pathlib import Path

import pytest

from portnb import targets
from portnb.engine import static
from portnb.model import Options
from portnb.source.cell import Cell
from portnb.targets import table

pytestmark = pytest.mark.no_device
ASCEND, MLU, TPU = "--target mindspore-ascend", "--target mlu270", "--target torch-tpu"
SETUP = """
import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
x = torch.randn(2, 4, 6, 6, requires_grad=True)
ids = torch.tensor([0, 2, 4, 0])
"""
# Gives `y`, and the gradients of every leaf under it.
OUTCOME = """
leaves = [x, *(p for m in list(globals().values()) if isinstance(m, nn.Module) for p in m.parameters())]
grads = torch.autograd.grad((y * y).sum(), leaves, allow_unused=True)
[v for t in (y, *grads) if t is not None for v in t.flatten().tolist()]
"""
REWRITTEN = {
    "gru cell": (MLU, "m = nn.GRUCell(6, 3, bias=False)\ny = m(x[0, 0], m(x[0, 1]))"),
    "own gru cell": (MLU, "class Own(nn.GRUCell):\n    pass\nm = Own(6, 3)\ny = m(x[0, 0, 0])"),
    "cat": (ASCEND, "y = torch.concatenate([x[0, 0] * i for i in range(192)], axis=1)"),
    "stack": (ASCEND, "from torch import stack as pile\ny = pile([x.mean() * i for i in range(200)])"),
    "groups": (
        ASCEND,
        "g = 2\nm = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 6, 3, 1, 1, 1, g))\ny = m(x)",
    ),
    "groups by function": (ASCEND, "y = F.conv1d(x[0], torch.ones(4, 3, 2), groups=2)"),
    "narrow": (ASCEND, "m = nn.Conv2d(4, 2, (3, 6), groups=2)\ny = m(x)"),
    "padding_idx": (ASCEND, "m = nn.Embedding(5, 3, padding_idx=-1)\ny = m(ids) + 1"),
    "pretrained": (ASCEND, "m = nn.Embedding.from_pretrained(torch.ones(5, 3), False, 0)\ny = m(ids)"),
    "unpool": (ASCEND, "m = nn.MaxUnpool2d(3, 1)\ny = m(*F.max_pool2d(x, 3, 1, return_indices=True))"),
    "negatives": (ASCEND, "y = x[x >= 0].mean() + torch.sum((x * 2).masked_select(x > 0))"),
    "losses": (TPU, "m = nn.HuberLoss(delta=0.5)\ny = m(x, x * 0) + F.smooth_l1_loss(x, x * 0)"),
    "mish": (TPU, "m = nn.Mish(inplace=True)\ny = m(x * 1) + F.mish(x)"),
    "reductions": (TPU, "y = (x + 1).median() + x.kthvalue(2).values + x[0, 0].trace() + torch.nansum(x)"),
    "antialias": (TPU, "y = F.interpolate(x, size=3, mode='bilinear', antialias=True)"),
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_rewrite_keeps_values_and_gradients(name, nb, plain):
    target, cell = REWRITTEN[name]
    nb.run(SETUP)
    result = nb.port(cell, target)
    assert result.status == "repaired" and all(f["fix"] for f in result.findings), result.output
    outcomes = []
    for source in (cell, result.source):
        plain.run(f"{SETUP}\n{source}")
        outcomes.append(eval(plain.run(OUTCOME).value))
    assert outcomes[1] == pytest.approx(outcomes[0], rel=1e-3, abs=1e-4)
    assert nb.port(result.source, target).status == "clean"


def test_code_within_the_limits_is_left_alone_and_not_called_supported(nb):
    nb.run(SETUP)
    cell = """
        m = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.Conv2d(4, 2, 3))
        unused = nn.Embedding(5, 3, padding_idx=0)
        y = m(x).repeat(int(x.size(0)), 1, 1, 1).var(unbiased=False).erf()
        torch.cat([x] * 191), nn.Embedding(5, 3)(ids), x[ids[:1]], ids[ids > 0]
    """
    report = nb.port(cell, ASCEND).report
    assert report["status"] == "clean" and report["device"] == "cpu"
    assert "checked against published limits, not run on this device" in report["device_note"]
    assert "unknown, not supported" in report["device_note"]
    assert "erf" in report["checks"][0]["detail"]
    nb.run("assert not torch._C._len_torch_function_stack()")


def test_limits_with_no_exact_form_are_explained(nb):
    nb.run(SETUP)
    cell = """
        kept = x[x >= 0]
        times = 2 * int(ids[1])
        y = x.repeat(times, 1, 1, 1).std()
        nn.Embedding(5, 3, padding_idx=0, sparse=True)(ids)
    """
    result = nb.port(cell, ASCEND)
    assert result.status == "warned" and [f["line"] for f in result.findings] == [2, 4, 4, 5]
    assert all(word in result.said for word in ("clip", "multiples", "biased", "padding_idx", "2.6.0rc1"))


def test_a_live_model_of_an_earlier_cell_follows_and_keeps_its_keys(nb):
    nb.run(SETUP)
    nb.run("""
        class Agent(nn.Module):
            def __init__(self):
                super().__init__()
                self.memory = nn.GRUCell(6, 3)

            def forward(self, seen):
                return self.memory(seen)

        agent = Agent()
        keys, weight = list(agent.state_dict()), agent.memory.weight_ih
    """)
    result = nb.port("y = agent(x[0, 0])", MLU)
    assert "prevents fusion and the offline model" in result.said and result.findings[0]["line"] == 4
    nb.run("assert list(agent.state_dict()) == keys and agent.memory.weight_ih is weight")
    nb.run("assert type(agent.memory) is type(Agent().memory) is GRUCellByGRU")
    graphs = "sys.modules['portnb'].last_report().findings[0].graphs"
    nb.run(f"import sys; assert {graphs}.before[0].nodes[-1].op == 'gru_cell' and {graphs}.after[0].nodes")
    nb.run("%port_tpu undo")
    nb.run("assert type(agent.memory) is nn.GRUCell")


def test_a_trace_holds_the_new_op(nb):
    nb.run(SETUP)
    nb.port("m = nn.GRUCell(6, 3)\nfused = torch.jit.trace(m, x[0, 0])", MLU)
    nb.run("assert 'aten::gru_cell' not in str(fused.inlined_graph)")
    nb.run("torch.testing.assert_close(fused(x[0, 0, :2]), m(x[0, 0, :2]))")


def test_layers_that_the_source_does_not_build(nb, plain):
    nb.run(SETUP)
    nb.run("m = nn.Sequential(*[getattr(nn, 'Conv2d')(4, 4, 1, groups=2) for _ in range(2)])")
    assert nb.port("y = m(x)", ASCEND).status == "repaired"
    for cell in nb.cells():
        plain.run(cell)
    for shell in (nb, plain):
        shell.run("assert {type(layer) for layer in m} == {Conv2dByGroups}")


def test_an_initialisation_by_class_still_finds_the_new_layer(nb, plain):
    nb.run(SETUP)
    nb.run("def start(layer):\n    if type(layer) == nn.Conv2d:\n        nn.init.ones_(layer.weight)")
    assert "exact-type" in nb.port("m = nn.Conv2d(4, 4, 1, groups=2).apply(start)\ny = m(x)", ASCEND).rules
    plain.run("\n".join([*nb.cells(), "assert type(m) is Conv2dByGroups and (m.weight == 1).all()"]))


def test_a_failing_cell_keeps_its_error_and_its_findings(nb):
    nb.run(SETUP)
    result = nb.port("x.median()\nx.view(7)", TPU, fails=True)
    assert "invalid for input of size" in result.error and "target-limit" in result.rules
    assert "portnb/engine" not in result.output


def test_a_cell_that_asks_for_a_gpu_is_checked_on_the_cpu(nb, plain):
    nb.run(SETUP + "device = torch.device('cuda:0')")
    cell = "m = nn.GRUCell(6, 3).cuda()\ny = m(x[0, 0].to(device))\ntorch.cuda.synchronize()"
    assert set(nb.port(cell, MLU).rules) == {"target-runs-on-cpu", "target-limit"}
    for source in nb.cells():
        plain.run(source)
    assert "portnb check" in nb.port("import torch_mlu", MLU, fails=True).said


def check(source, target):
    return static.check([Cell(source)], Options(target=target), Path())


def test_the_diff_to_torch_tpu_is_offered():
    source = """import torch, torch_xla
import torch_xla.core.xla_model as xm
device = xm.xla_device()
fast = torch.compile(model.to("xla"), backend="openxla", dynamic=True)
for batch in data:
    fast(batch)
    xm.mark_step()
torch_xla.sync(wait=True)
"""
    (finding,) = check(source, "torch-tpu").findings
    assert not finding.fix.applied
    assert re.findall(r"^\+(?!\+)(.*)", finding.fix.diff, re.MULTILINE) == [
        'device = torch.device("tpu")',
        'fast = torch.compile(model.to(torch.device("tpu")))',
        "torch.accelerator.synchronize()",
    ]
    assert "-    xm.mark_step()" in finding.fix.diff
    assert not check("import torch\ntorch.compile(model.to(torch.device('tpu')))", "torch-tpu").findings


def test_the_device_is_offered_after_a_run(nb):
    result = nb.port("import torch\nx = torch.ones(2).cuda()", TPU)
    assert result.status == "offered" and 'to(torch.device("tpu"))' in result.findings[-1]["fix"]["diff"]


def test_check_finds_what_the_source_alone_shows():
    source = "from torch import nn\na = nn.Embedding(5, 3, padding_idx=0)\nb = nn.Embedding(5, 3)"
    checked = check(source, "mindspore-ascend")
    assert [finding.line for finding in checked.findings] == [2]
    assert "a = EmbeddingWithFrozenPadding(5" in checked.cells[0].text


def test_a_new_target_is_only_a_table(nb):
    (nb.folder / "mlu270.toml").write_text("""
        title = "Abacus"
        [[limit]]
        title = "No wide sums"
        cause = "It sums along the first axis only."
        advice = "Transpose first."
        source = "Its manual"
        version = "1.0"
        ops = ["cumsum"]
        when = ["dim > 0"]
    """)
    nb.run(
        SETUP + "import pathlib, portnb.targets.table as t; t.FOLDER = pathlib.Path(); t.load.cache_clear()"
    )
    result = nb.port("x.cumsum(0)\nx.cumsum(dim=1)\ntorch.cumsum(x, 2)", MLU)
    assert [f["line"] for f in result.findings] == [3, 4] and "dim = 2" in result.said


@pytest.mark.parametrize("name", targets.names()[1:])
def test_every_limit_has_its_source_and_version(name):
    limits = table.load(name).limits
    assert limits and all(limit.source and limit.version and limit.example for limit in limits)


def test_a_bad_condition_is_named():
    with pytest.raises(ValueError, match="groups is 2"):
        table.Condition.parse("groups is 2")
