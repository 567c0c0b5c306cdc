"""`portnb port --rehearse` and `portnb verify`, with real kernels."""

import json

import nbformat
import pytest
from shells import HAS_XLA

needs_xla = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")

MODEL = """import torch
device = torch.device("cuda")
model = torch.nn.Linear(4, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)"""
TRAIN = """for epoch in range(10**6):
    for x in torch.randn(50, 8, 4):
        optimizer.zero_grad()
        model(x.to(device)).square().mean().backward()
        optimizer.step()
    print("epoch", epoch)
torch.save(model.state_dict(), "model.pt")"""


@needs_xla
def test_one_pass_ports_verifies_and_shows_every_blocker(save, portnb, tmp_path):
    path, out = save(MODEL, TRAIN, "size = int('many')", "size + 1", "model.fly()"), tmp_path / "out.ipynb"
    (tmp_path / "model.pt").write_text("ninety epochs")
    status, said, _ = portnb("port", path, "-o", out, "--rehearse", 4, "--report", tmp_path / "report.json")
    assert status == 1 and (tmp_path / "model.pt").read_text() == "ninety epochs"
    cells = nbformat.read(out, 4).cells
    assert any("range(10**6)" in cell.source and "torch_xla.sync()" in cell.source for cell in cells)
    assert not any(cell.outputs for cell in cells) and "portnb" not in out.read_text()
    reports = json.loads((tmp_path / "report.json").read_text())
    assert [report["cell"] for report in reports] == [1, 2, 3, 4, 5]
    rows = {row["cell"]: row for row in reports[-1]["summary"]["rows"]}
    assert rows[2]["agreement"].startswith("matched in 8 steps") and rows[2]["compiles"].endswith(", settled")
    assert [rows[cell]["items"][0][:10] for cell in (3, 4, 5)] == ["Fails: Val", "Fails only", "Fails: Att"]
    assert said.splitlines()[-1] == reports[-1]["summary"]["verdict"] == "Not ready for a TPU: 2 cells fail."


@needs_xla
def test_a_rare_branch_is_ported_though_its_statement_has_to_run_twice(save, portnb, tmp_path):
    train = """class Sampler(torch.nn.Module):
    def forward(self, rows):
        print("sampling")
        return model(rows).sum().item()
sampler = Sampler()
for step in range(10**6):
    model(torch.ones(4).to(device)).backward()
    optimizer.step()
    if (step + 1) % 5000 == 0:
        total = sampler(torch.ones(2, 4))
        assert total"""
    status, said, _ = portnb("port", save(MODEL, train), "-o", tmp_path / "out.ipynb", "--rehearse", 3)
    assert status == 0 and "Ready for a TPU" in said, said


@needs_xla
def test_verify_accepts_a_port_by_hand_and_draws_the_losses(save, portnb, tmp_path):
    work = "for _ in range(99):\n    w.square().sum().backward()\n    w.data -= 0.1 * w.grad"
    original = save("import torch\nw = torch.ones(2, device='cuda', requires_grad=True)", work)
    ported = save(
        "import torch, torch_xla\nw = torch.ones(2).to('xla').requires_grad_()", work, name="b.ipynb"
    )
    status, said, _ = portnb("verify", original, ported, "--steps", 3, "--report", tmp_path / "report.html")
    assert status == 0 and "Ready for a TPU: it matched the original in 3 training steps" in said
    page = (tmp_path / "report.html").read_text()
    assert "The loss of the original and of the port" in page and "<table" in page


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["verify", "in.ipynb", "gone.ipynb"], "gone.ipynb"),
        (["verify", "in.ipynb", "empty.ipynb"], "it has no code"),
        (["verify", "in.ipynb", "in.ipynb", "--steps", "0"], "above 0"),
        (["verify", "in.ipynb", "in.ipynb", "--report", "in.ipynb"], ".html or .json"),
        (["port", "in.ipynb", "-o", "out.ipynb", "--rehearse", "few"], "above 0"),
    ],
)
def test_bad_input_is_refused(save, portnb, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    save("1"), save(name="empty.ipynb")
    status, _, errors = portnb(*arguments)
    assert status == 2 and cause in errors
