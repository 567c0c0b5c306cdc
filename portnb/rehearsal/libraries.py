"""What a rehearsal changes in libraries, by the module that has to be imported first."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from portnb.targets import xla

Adapters = dict[str, Callable[[ModuleType], None]]
_CUDA_NO_OPS = ("synchronize", "set_device", "reset_peak_memory_stats", "reset_max_memory_allocated")


def adapters(
    steps: int, on_cpu: bool, recorded: bool, skipped: Callable[[str], None], noted: Callable[[str], None]
) -> Adapters:
    lightning = functools.partial(_limit_lightning, steps, on_cpu)
    found: Adapters = {
        "lightning.pytorch.trainer.trainer": lightning,
        "pytorch_lightning.trainer.trainer": lightning,
        "accelerate.launchers": functools.partial(_launch_here, noted),
        "transformers.trainer": functools.partial(_keep_trainer_local, skipped),
    }
    if recorded:
        found["torch_xla.distributed.parallel_loader"] = functools.partial(_load_in_order, on_cpu)
    if on_cpu:
        os.environ["USE_TORCH_XLA"] = "0"  # or Transformers and Accelerate would choose XLA by themselves
        found["torch"] = _read_cuda_as_cpu
    return found


def _limit_lightning(steps: int, on_cpu: bool, module: Any) -> None:
    """Lightning validates at an epoch's last batch, so it is told of the limits, and its loops are not cut."""
    create = module.Trainer.__init__
    if not xla.problem():  # Lightning takes XLA only where it counts a chip
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5e-1")
        importlib.import_module("torch_xla._internal.tpu").num_available_chips = lambda: 1  # type: ignore[attr-defined]

    @functools.wraps(create)
    def limited(self: Any, **options: Any) -> None:
        def cap(name: str, most: int) -> None:
            given = options.get(name)
            options[name] = min(given, most) if given == 0 or (type(given) is int and given > 0) else most

        cap("max_epochs", 2)
        cap("log_every_n_steps", 1)  # later cells read the log
        cap("limit_train_batches", steps * options.get("accumulate_grad_batches", 1))
        for stage in ("val", "test", "predict"):
            cap(f"limit_{stage}_batches", steps)
        options |= {"min_epochs": None, "min_steps": None, "val_check_interval": None}
        options |= {"check_val_every_n_epoch": 1}
        if on_cpu:
            options |= {"accelerator": "cpu", "devices": 1, "strategy": "auto"}
        create(self, **options)

    module.Trainer.__init__ = limited


def _keep_trainer_local(skipped: Callable[[str], None], module: Any) -> None:
    """Its constructor would make a repository on the Hub, and skipping that would leave nothing to rehearse."""

    def stay_local(trainer: Any, *args: Any, **kwargs: Any) -> None:
        trainer.args.push_to_hub = False
        skipped("its pushes to the Hub were left out")

    module.Trainer.init_hf_repo = module.Trainer.push_to_hub = stay_local


def _launch_here(noted: Callable[[str], None], module: Any) -> None:
    """Nothing would be seen of the steps that other processes take."""

    def launch(function: Callable[..., Any], args: Any = (), *rest: Any, **options: Any) -> None:
        noted("`notebook_launcher` ran its function in this process alone.")
        function(*args)

    module.notebook_launcher = launch


def _load_in_order(on_cpu: bool, module: Any) -> None:
    """The real loader reads ahead in a thread, whose random numbers would mix with the step's by chance."""
    import torch_xla

    def batches(loader: Any) -> Iterator[Any]:
        for batch in loader._loader:
            torch_xla.sync()
            yield batch if on_cpu else tree_map_only(torch.Tensor, lambda t: t.to(loader._device), batch)
        torch_xla.sync()

    module.MpDeviceLoader.__iter__ = batches


class _Event:
    """A CUDA timer, on the host's clock."""

    def __init__(self, *args: Any, **kwargs: Any):
        self.seconds = 0.0

    def record(self, stream: Any = None) -> None:
        self.seconds = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: _Event) -> float:
        return 1000 * (end.seconds - self.seconds)


def _read_cuda_as_cpu(module: Any) -> None:
    """The calls that no torch function mode sees."""
    for name in _CUDA_NO_OPS:
        setattr(torch.cuda, name, lambda *args, **kwargs: None)
    for name in ("FloatTensor", "DoubleTensor", "LongTensor", "IntTensor", "ByteTensor", "BoolTensor"):
        setattr(torch.cuda, name, getattr(torch, name))
    torch.amp.GradScaler._enabled = property(lambda scaler: False, lambda scaler, value: None)  # type: ignore[assignment]
    torch.accelerator.current_accelerator = lambda check_available=False: (
        None if check_available else torch.device("cuda")
    )
    torch.cuda.get_device_name = lambda *args, **kwargs: "CPU"
    torch.cuda.Event = _Event  # type: ignore[assignment, misc]
    torch.cuda.device = contextlib.nullcontext  # type: ignore[assignment, misc]
    torch.serialization.register_package(0, lambda storage: None, lambda storage, location: storage)
