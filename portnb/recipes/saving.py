"""Checkpoints that open without torch-xla."""

import typing

import torch


def cpu_pickle(module: typing.Any = None) -> typing.Any:
    """A `pickle_module` for `torch.save` that writes XLA tensors as CPU tensors, so the file opens anywhere."""
    import pickle
    import types

    base: typing.Any = (module or pickle).Pickler

    class Pickler(base):
        def reducer_override(self, part: typing.Any) -> typing.Any:
            if type(part) is not torch.Tensor or part.device.type != "xla":
                return NotImplemented
            copy = part.detach().cpu().requires_grad_(part.requires_grad)
            vars(copy).update(vars(part))
            return copy.__reduce_ex__(2)

    return types.SimpleNamespace(**vars(module or pickle) | {"Pickler": Pickler})
