# title: Lightning fails at its first checkpoint, when a hyperparameter is a class
# expect: repair
# error: TypeError

# %% setup
import os

os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v5e-1")
import torch
import torch_xla
import torch_xla.debug.metrics as met
from torch_xla._internal import tpu


def refuse(key):
    raise RuntimeError("a test must not ask for cloud metadata")


tpu._get_metadata, tpu.num_available_chips = refuse, lambda: 1
import lightning as L

rows = torch.utils.data.DataLoader(torch.ones(4, 1), 2)

# %% port
class Model(L.LightningModule):
    def __init__(self, activation=torch.nn.ReLU):
        super().__init__()
        self.save_hyperparameters()
        self.weight, self.activation = torch.nn.Parameter(torch.ones(())), activation()

    def training_step(self, x):
        self.ran_on = x.device.type
        return self.activation(x * self.weight).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


model = Model()
trainer = L.Trainer(max_epochs=1, devices=1, logger=False, enable_progress_bar=False)
trainer.fit(model, rows)

# %% check
saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=False)
assert model.ran_on == "xla" and saved["hyper_parameters"]["activation"] is torch.nn.ReLU
torch.testing.assert_close(saved["state_dict"]["weight"], torch.tensor(0.6))
