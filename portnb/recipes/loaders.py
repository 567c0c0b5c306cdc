"""Reaching through torch-xla's device loaders."""

import typing


def host_loader(loader: typing.Any) -> typing.Any:
    """The DataLoader inside a torch-xla device loader, which has no `dataset` or `sampler` of its own."""
    while type(loader).__name__ in ("MpDeviceLoader", "PerDeviceLoader", "ParallelLoader"):
        loader = loader._cpu_loader if hasattr(loader, "_cpu_loader") else loader._loader
    return loader
