"""The user's handlers get the errors that they would get on the CPU, and no others."""

import pytest
from shells import HAS_XLA

from generated.runner import judge
from generated.test_moves_of_models import cells
from generated.test_stale_copies import verdict_on

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
EACH_STEP = "BUILD\nfor x, y in batches:\n    try: {}\n    except Exception: continue"
SCORED = "BUILD\nz = 0\nfor x, y in batches:\n    STEP\n    try:\n        {}\n    except Exception: z += 100"
ONLY_ON_XLA = {
    "a checkpoint": "from torch.utils.checkpoint import checkpoint\n"
    + EACH_STEP.format("F.mse_loss(checkpoint(model, x, use_reentrant=False), y).backward(); opt.step()"),
    "a frozen BatchNorm": "model.insert(1, nn.BatchNorm1d(5).eval())\n" + EACH_STEP.format("STEP"),
    "in a notebook for XLA": "import torch_xla\nmodel.insert(1, nn.BatchNorm1d(5).eval())\n"
    + EACH_STEP.format("STEP"),
    "inference mode": SCORED.format("with torch.inference_mode(): z += model(x)[0].sum().item()"),
    "a slice past the start": SCORED.format("z += model(x)[-10:-7].sum().item() + 1"),
    "in a function that the try calls": "def score(x): return model(x)[-10:-7].sum().item() + 1\n"
    + SCORED.format("z += score(x)"),
}
ON_THE_CPU_TOO = {
    "shapes that do not fit": "z += (model(x) @ model(x)).sum().item()",
    "an axis that is not there": "z += model(x).sum(5).item()",
    "a wrapper that is not there": "z += len(model.module)",
    "a text that is no number": "z += int('a')",
    "an import for another device": "import torch_npu",
}


@pytest.mark.parametrize("name", ONLY_ON_XLA)
def test_what_fails_only_on_xla_is_repaired_and_not_skipped(name):
    verdict = judge(cells(ONLY_ON_XLA[name]))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail


@pytest.mark.parametrize("name", ON_THE_CPU_TOO)
def test_what_fails_on_the_cpu_too_is_left_to_the_handler(name):
    verdict = judge(cells(SCORED.format(ON_THE_CPU_TOO[name])))
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail
    assert verdict.runs["ported"].values["z"][1] == [300]


def test_an_op_that_xla_lacks_stops_the_cell():
    verdict = judge(cells(SCORED.format("z += loss.cumsum(0).item()")))
    assert verdict.outcome == "stopped", verdict.detail


@pytest.mark.parametrize(
    "change",
    [
        "try: mask.mul_(0.9)\n        except RuntimeError: continue",
        "try: mask.mul_(0.9)\n        except: pass",
        "try: mask.mul_(0.9)\n        except (ValueError, BaseException): pass",
        "with contextlib.suppress(Exception): mask.mul_(0.9)",
    ],
)
def test_no_handler_catches_a_stop(change):
    train = (
        f"def train():\n    for x, y in batches:\n        {change}\n        print('log: on')\n        STEP"
    )
    verdict = verdict_on(f"LOOP\n---\n{train}\ntrain()", {})
    assert verdict.outcome == "stopped" and "stale-copy" in verdict.detail, verdict.detail
    assert not verdict.runs["ported"].printed


def test_the_cause_is_named_though_the_finally_fails_too():
    cell = "out = model(x).detach()\ntry: array = out.numpy()\nfinally: out.mul_(2); z = array.sum()"
    verdict = judge(cells(f"BUILD\nLOOP\n---\n{cell}"))
    assert verdict.outcome == "stopped" and "host-conversion" in verdict.detail, verdict.detail


@pytest.mark.parametrize(
    "inside",
    [
        "rate = 0.5 if _flag else 0.1",
        "rate = 0.1 if device.type == 'cpu' else 0.5",
        "if _flag: model.cuda()\n    rate = 0.1",
    ],
)
def test_a_flag_that_a_fix_has_changed_decides_nothing_new_inside_a_try(inside):
    verdict = judge(
        cells(
            f"CHOOSE\n_flag = torch.cuda.is_available()\ntry:\n    {inside}\nexcept Exception: rate = 0.5\n"
            "opt = torch.optim.SGD(model.parameters(), lr=rate)\n"
            "for x, y in batches:\n    if _flag: x, y = x.cuda(), y.cuda()\n    STEP"
        )
    )
    assert (verdict.outcome, verdict.stayed_on_cpu) == ("repaired", False), verdict.detail
