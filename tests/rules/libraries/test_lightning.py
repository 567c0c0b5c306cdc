"""Where torch-xla can be imported, building a Lightning Trainer asks a cloud address for the TPU's version.

So the cells here only define `build`, and it is called in a process that cannot import torch-xla.
"""

import importlib.util
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(importlib.util.find_spec("lightning") is None, reason="needs lightning")

CELL = """
def build():
    import lightning as L

    return L.Trainer({})
"""
QUIET = "max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False"
FIT = """
import sys
sys.modules["torch_xla"] = None
import lightning as L, pytest, torch

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, rows):
        return (rows + self.bias).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

exec(sys.argv[1])
with pytest.raises(Exception, match="No supported gpu backend"):
    build()
exec(sys.argv[2])
model = Model()
build().fit(model, torch.utils.data.DataLoader(torch.ones(4), 2))
assert model.bias.item() == -4
"""


def test_the_ported_trainer_trains(nb, tmp_path):
    cell = CELL.format(f"accelerator='gpu', precision='16-mixed', {QUIET}")
    result = nb.port(cell)
    assert result.status == "repaired"
    assert nb.port(result.source).source == result.source
    run = subprocess.run(
        [sys.executable, "-c", FIT, cell, result.source], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


def test_the_precision_is_one_that_lightning_takes_on_xla(nb):
    assert 'precision="32-true"' in nb.port(CELL.format("precision=16")).source
    nb.run("from lightning.pytorch.plugins import XLAPrecision\nXLAPrecision('32-true')")
    assert "not supported in XLA" in nb.attempt("XLAPrecision('16-mixed')").error


@pytest.mark.parametrize(
    ("settings", "ported", "status"),
    [
        ("logger=Board(log_graph=True)", "logger=Board(log_graph=False)", "repaired"),
        ("gpus=1", "devices=1", "repaired"),
        ("accelerator='gpu' if fast else 'cpu', devices=1", 'accelerator="auto", devices=1', "repaired"),
        ("accelerator='cuda', devices=[0, 1], strategy='ddp'", None, "offered"),
        ("accelerator='auto'", None, "clean"),
        ("accelerator='cpu', precision='bf16-mixed'", None, "clean"),
    ],
)
def test_settings(nb, settings, ported, status):
    result = nb.port(CELL.format(settings))
    assert (result.status, result.source.strip()) == (status, CELL.format(ported or settings).strip())


def test_a_lightning_module_uses_its_own_device(nb):
    result = nb.port("""
        import lightning as L, torch

        class Model(L.LightningModule):
            def training_step(self, rows):
                self.manual_backward((rows + torch.ones(1).cuda()).sum())
                self.optimizers().step()
    """)
    assert ".to(self.device)" in result.source and "sync" not in result.source
