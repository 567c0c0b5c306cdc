import os

import pytest
import torch

os.environ["PJRT_DEVICE"] = "CPU"
try:
    import torch_xla
except ImportError:
    torch_xla = None
else:
    # A CPU backward pass before the device exists would break every later one on XLA.
    torch.zeros(1, device=torch_xla.device())


@pytest.fixture
def xla():
    if torch_xla is None:
        pytest.skip("needs torch-xla")
    return torch_xla.device()
