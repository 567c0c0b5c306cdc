"""torch's random state, with the XLA device's in it."""

import torch
import torch_xla.core.xla_model as xm


def get_rng_state_with_xla() -> torch.Tensor:
    """`torch.get_rng_state()`, which also notes where the XLA device's stream stands."""
    state = torch.get_rng_state()
    vars(state)["xla_state"] = xm.get_rng_state()
    return state


def set_rng_state_with_xla(new_state: torch.Tensor) -> None:
    """`torch.set_rng_state`, for the XLA device's stream too."""
    torch.set_rng_state(new_state)
    if hasattr(new_state, "xla_state"):
        xm.set_rng_state(new_state.xla_state)
