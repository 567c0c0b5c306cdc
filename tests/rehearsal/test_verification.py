"""A port beside its original, in forked shells."""

import tempfile
from pathlib import Path

import pytest
import rehearsals
from shells import HAS_XLA

from portnb.model import Finding, Report, Step
from portnb.views import table
from portnb.views.summary import summarise

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")

GPU = "import time, torch\nfrom torch import nn\ndevice = torch.device('cuda')\ndef sync(): pass"
XLA = (
    "import time, torch, torch_xla\nfrom torch import nn\ndevice = torch_xla.device()\nsync = torch_xla.sync"
)
CALLBACK = """
model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Linear(4, 1)).to(device)
optimizer, total = torch.optim.Adam(model.parameters(), lr=0.1), 0
def step():
    loss = model(torch.randn(8, 4, device=device)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    sync()
    return loss.item()
def repeat(callback):
    return sum(callback() for _ in range(10**6))
"""
TRAIN = "began = time.time()\ntotal += repeat(step)\nseconds = time.time() - began"
BARE = """
w, x = torch.ones(4, device=device, requires_grad=True), torch.randn(8, 4).to(device)
for _ in range(10**6):
    (x @ w).square().mean().backward()
    with torch.no_grad():
        w -= 0.1 * w.grad
    w.grad = None
    sync()
"""


@pytest.fixture
def verify(tmp_path):
    def run(original, ported):
        found = rehearsals.verify(original, ported, Path(tempfile.mkdtemp(dir=tmp_path)))
        return found, " ".join(table.text(summarise([], found, range(1, len(ported) + 1))).split())

    return run


def test_a_count_of_outputs_is_compared_and_one_of_cores_is_not(verify):
    found, _ = verify([GPU, "outputs, n_cores = 3, 1"], [XLA, "outputs, n_cores = 4, 8"])
    assert [difference.name for difference in found.differences] == ["outputs"]


def test_two_optimizers_after_one_backward_pass_share_its_loss(verify):
    second = "other = torch.optim.SGD(model[2].parameters(), 0.1)\n"
    second += "optimizer = torch.optim.SGD(model[0].parameters(), 0.1)"
    step = CALLBACK.replace("optimizer.step()", "optimizer.step(); other.step()") + second
    found, said = verify([GPU, step, TRAIN], [XLA, step, TRAIN])
    assert found.port.outcome.losses and "nan" not in said and "?" not in said


def test_a_callback_with_dropout_matches_and_a_timer_is_left_out(verify):
    found, said = verify([GPU, CALLBACK, TRAIN], [XLA, CALLBACK, TRAIN])
    assert found.matched and "matched in 3 steps" in said and "other values each time: `seconds`" in said, (
        said
    )
    assert said.count("Loss of the") == 2


def test_what_a_failed_cell_left_undone_is_no_difference_of_its_own(verify):
    cells = ["x = torch.ones(2).to(device)", "x = x * 2", "y = x + 1"]
    found, said = verify([GPU, *cells], [XLA, cells[0], "x = x.missing() * 2", cells[2]])
    assert not found.matched and said.endswith("Not ready for a TPU: 1 cell fails."), said


def test_a_parametrized_weight_stays_equal_to_its_formula(verify):
    cell = """
class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(64, 64))
    def forward(self, weight):
        return weight + (self.shift @ self.shift).exp()
layer = nn.Linear(64, 64)
nn.utils.parametrize.register_parametrization(layer, "weight", shifted := Shifted())
layer.to(device)
assert torch.equal(layer.weight, layer.parametrizations.weight.original + (shifted.shift @ shifted.shift).exp())
"""
    found, said = verify([GPU, cell], [XLA, cell])
    assert found.matched, said


def test_a_graph_with_batch_norm_may_outlive_the_step_of_another_optimizer(verify):
    cell = """
maker = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device)
judge = nn.Linear(4, 1).to(device)
first, second = (torch.optim.SGD(model.parameters(), lr=0.1) for model in (judge, maker))
for _ in range(10**6):
    made = maker(torch.randn(32, 4, device=device))
    judge(made.detach()).square().mean().backward()
    first.step()
    judge(made).exp().mean().backward()
    second.step()
    sync()
"""
    found, said = verify([GPU, cell], [XLA, cell])
    assert "matched in 6 steps" in said and not found.failures, said


@pytest.mark.parametrize("rate, ready", [("0.1", True), ("0.2", False)])
def test_a_fault_that_the_original_shares_is_no_reason_to_stay_off_a_tpu(verify, rate, ready):
    found, _ = verify([GPU, BARE], [XLA, BARE.replace("0.1", rate)])
    idle = Finding("Some parameters never learn", "", rule="not-learning")
    summary = summarise([Report(2, BARE, "xla:0", findings=(idle,))], found, [1, 2])
    assert summary.ready is ready and ("as in the original" in summary.rows[-1].items[-1]) is ready


def test_a_random_transform_in_a_loaders_worker_repeats(verify):
    cell = """
class Jitter(nn.Module):
    def forward(self, rows):
        return torch.stack(rows) + torch.rand(4)
workers = dict(num_workers=1, multiprocessing_context="fork")
rows = torch.utils.data.DataLoader(torch.ones(64, 4), 8, collate_fn=Jitter(), **workers)
model = nn.Linear(4, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in rows:
    model(batch.to(device)).square().mean().backward()
    optimizer.step()
    sync()
"""
    found, said = verify([GPU, cell], [XLA, cell])
    assert found.matched, said


def test_the_steps_that_accelerate_would_launch_elsewhere_are_compared(verify):
    pytest.importorskip("accelerate")
    launch = "import accelerate\naccelerate.notebook_launcher(repeat, (step,), num_processes=2)"
    found, said = verify([GPU, CALLBACK, launch], [XLA, CALLBACK, launch])
    assert "matched in 3 steps" in said and "in this process alone" in said, said


@pytest.mark.parametrize("magic", ["%%time", "%%capture"])
def test_an_error_that_a_magic_swallows_is_a_failure(verify, magic):
    cell = f"{magic}\nx = torch.ones(2).to(device) * 2\n"
    found, said = verify([GPU, cell + "y = 1", "x = x * y"], [XLA, cell + "y = x.missing", "x = x * y"])
    assert [failure.kind for failure in found.failures.values()] == ["cause", "consequence"], said


def test_what_a_loop_over_parameters_left_in_its_variable_is_not_compared(verify):
    first = "model = nn.Linear(4, 1)\nfor name, weight in model.named_parameters(): pass"
    then = (
        "model.to(device)(torch.ones(4).to(device)).backward()\ntorch.optim.SGD(model.parameters(), 1).step()"
    )
    found, said = verify([GPU, first, then], [XLA, first, then])
    assert found.matched, said
    held = first.replace("for name, weight in model.named_parameters(): pass", "weight = model.bias")
    assert not verify([GPU, held, then], [XLA, held, then])[0].matched


@pytest.mark.parametrize("late, ready", [(0, True), (1, False)])
def test_a_mask_stands_in_the_way_only_while_it_compiles(late, ready):
    steps = tuple(Step(index, 0.1, 1 if index < 2 else late, 1, 0) for index in range(8))
    mask = Finding("A mask changes the shape", "", rule="boolean-mask")
    assert summarise([Report(1, "", "xla:0", findings=(mask,), steps=steps)]).ready is ready


def test_a_draw_between_two_epochs_does_not_shift_the_next_batch(verify):
    cell = """
rows = torch.utils.data.DataLoader(torch.ones(16, 4), 8, collate_fn=lambda rows: torch.stack(rows) * torch.rand(4))
model = nn.Linear(4, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(2):
    for batch in rows:
        model(batch.to(device)).square().mean().backward()
        optimizer.step()
        sync()
    pass
"""
    found, said = verify([GPU, cell], [XLA, cell.replace("pass", "torch.rand(1)")])
    assert found.matched, said


@pytest.mark.parametrize("compiles, said", [("1100000001", "3, settled"), ("1111101100", "7, not settled")])
def test_one_late_compile_is_told_from_many(compiles, said):
    steps = tuple(Step(index, 0.1, int(count), 1, 0) for index, count in enumerate(compiles))
    assert summarise([Report(1, "", "xla:0", steps=steps)]).rows[0].compiles == said


def test_the_first_cell_step_and_tensor_that_differ_are_named(verify):
    found, said = verify([GPU, CALLBACK, TRAIN], [XLA, CALLBACK.replace("optimizer.zero_grad()", "0"), TRAIN])
    assert not found.matched and found.differences[0].cell == 2
    assert "In step 2, the gradient of `model.2." in said and "Not ready for a TPU: 1 cell differs" in said, (
        said
    )


@pytest.mark.parametrize(("rate", "matched"), [("0.1", True), ("0.11", False)])
def test_bare_tensors(verify, rate, matched):
    found, said = verify([GPU, BARE], [XLA, BARE.replace("0.1", rate)])
    assert found.matched == matched and ("the update of `w`" in said) != matched, said


def test_a_variable_differs_though_the_cells_are_split_otherwise(verify):
    work = "x = torch.arange(4.0).to(device)\ntop = x.max().item()"
    found, said = verify([f"{GPU}\n{work}"], [XLA, work.replace("max", "min")])
    assert not found.matched and "At the cell's end, `top` differs" in said, said


@pytest.mark.parametrize(
    ("ported", "work", "reason"),
    [
        (XLA, "torch.ones(2).to(device).sum().item()", "nothing that the port computes could be compared"),
        (GPU.replace("cuda", "cpu"), BARE, "the port ran nothing on XLA"),
        (
            XLA,
            CALLBACK + "for frame in range(10**6):\n"
            "    with torch.no_grad():\n        model(torch.ones(4, device=device))\n"
            "    if frame > 1000:\n        step()",
            "before the optimizer's first step",
        ),
    ],
    ids=["no result", "no device", "no step"],
)
def test_nothing_compared_is_no_match(verify, ported, work, reason):
    found, said = verify([GPU, work], [ported, work])
    assert not found.matched and reason in said, said


def test_the_port_stands_in_for_an_original_that_needs_a_gpu(verify):
    found, said = verify([GPU, "torch.cuda.current_stream()\n" + BARE], [XLA, BARE])
    assert found.matched and "the port itself, run on the CPU, stood in for it" in said, said


def test_a_trainer(verify):
    pytest.importorskip("accelerate")
    cell = """
        import transformers
        class Net(nn.Linear):
            def forward(self, x, labels):
                return {"loss": (super().forward(x) - labels).square().mean()}
        rows = [{"x": torch.randn(4), "labels": torch.randn(1)} for _ in range(80)]
        settings = transformers.TrainingArguments(
            "out", num_train_epochs=10**4, optim="adamw_torch", learning_rate=0.1, report_to=[]
        )
        def noisy(rows):
            batch = transformers.default_data_collator(rows)
            return batch | {"x": batch["x"] + torch.rand(4)}
        transformers.Trainer(Net(4, 1), settings, noisy, train_dataset=rows).train()
    """
    found, said = verify([GPU, cell], [XLA, cell])
    assert found.matched and "in 6 training steps" in said, said


def test_a_gradient_scaler_and_a_scanned_layer_are_no_difference(tmp_path):
    start = "import torch\nlstm = torch.nn.LSTM(2, 3, 2, dropout=0.5)\n"
    start += "sgd = torch.optim.SGD(lstm.parameters(), lr=0.1)\n"
    loop = "for x in torch.randn(4, 12, 2, 2):\n    sgd.zero_grad()\n    "
    original = f"{start}scaler = torch.cuda.amp.GradScaler()\n{loop}"
    original += "scaler.scale(lstm(x.cuda())[0].sum()).backward()\n    scaler.step(sgd)\n    scaler.update()"
    ported = "import torch_xla\nfrom portnb.recipes.recurrent import scanned\n" + start.replace(
        "0.5)", "0.5).to('xla')"
    )
    ported += f"{loop}scanned(lstm, x.to('xla'))[0].sum().backward()\n    sgd.step()\n    torch_xla.sync()"
    found = rehearsals.verify([original], [ported], tmp_path)
    assert found.matched, (found.differences, found.obstacles, found.failures)


def test_a_port_that_pads_gets_the_same_dropout(tmp_path):
    cell = """
        import torch, torch_xla
        net = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(0.5)).to(DEVICE)
        sgd = torch.optim.SGD(net.parameters(), lr=0.1)
        for x in torch.randn(3, 4, 3, 2):
            net(torch.nn.functional.pad(x, (0, 0, 0, EXTRA)).to(DEVICE))[:, :3].sum().backward()
            sgd.step()
    """
    original, ported = (
        cell.replace("DEVICE", repr(d)).replace("EXTRA", n) for d, n in [("cpu", "0"), ("xla", "5")]
    )
    assert rehearsals.verify([original], [ported], tmp_path).matched


def test_a_loader_that_draws_more_in_the_port_does_not_shift_its_dropout(tmp_path):
    cell = """
        import torch, torch_xla
        net = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(0.5)).to(DEVICE)
        sgd = torch.optim.SGD(net.parameters(), lr=0.1)
        for x in torch.randn(3, 4, 2):
            torch.rand(DRAWS)
            with torch.no_grad():
                net(x.to(DEVICE))
            torch.rand(DRAWS)
            net(x.to(DEVICE)).sum().backward()
            sgd.step()
    """
    original, ported = (
        cell.replace("DEVICE", repr(d)).replace("DRAWS", n) for d, n in [("cpu", "1"), ("xla", "2")]
    )
    assert rehearsals.verify([original], [ported], tmp_path).matched
