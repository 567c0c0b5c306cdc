"""torch's random state, with the XLA device's in it."""

import contextlib
import typing

import torch


def with_xla_state(state: torch.Tensor) -> torch.Tensor:
    """Puts the XLA device's random state into two unused fields of the CPU's, so that every copy has it."""
    import torch_xla.core.xla_model as xm

    xm.set_rng_state(seed := xm.get_rng_state())  # the stream now goes on as it will after a restore
    state[5016:5024] = torch.tensor(list(seed.to_bytes(8, "little")), device="cpu")
    state[5032] = 1
    return state


def set_rng_state_with_xla(new_state: torch.Tensor) -> None:
    """`torch.set_rng_state`, for the XLA device's stream too."""
    import torch_xla.core.xla_model as xm

    torch.set_rng_state(new_state)
    if new_state[5032]:
        xm.set_rng_state(int.from_bytes(new_state[5016:5024].tolist(), "little"))


@contextlib.contextmanager
def fork_rng_with_xla(devices: typing.Any = None, enabled: bool = True, **options: typing.Any) -> typing.Any:
    """`torch.random.fork_rng`, for the XLA device's stream too."""
    import torch_xla.core.xla_model as xm

    with torch.random.fork_rng(devices, enabled, **options), xm.fork_rng(enabled=enabled):
        yield
