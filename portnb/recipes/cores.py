"""Data parallelism through torch-xla's SPMD."""

import typing

import torch


def split_over_cores(batch: typing.Any) -> typing.Any:
    """Give each core a share of the rows of a batch that is on the device. XLA sums the gradients."""
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr

    cores = xr.global_runtime_device_count()
    if not isinstance(batch, torch.Tensor):
        for part in batch.values() if hasattr(batch, "values") else ():
            split_over_cores(part)
    elif batch.device.type == "xla" and batch.dim() and len(batch) >= cores > 1:
        mesh = xs.Mesh(list(range(cores)), (cores,), ("data",))
        xs.mark_sharding(batch, mesh, ("data", *[None] * (batch.dim() - 1)))
    return batch
