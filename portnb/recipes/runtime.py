"""Stand-ins for CUDA's events, streams and device information."""

import torch_xla


def wait_for_device() -> None:
    """Run what has been recorded, and wait until the device has finished it."""
    import torch_xla.core.xla_model as xm

    torch_xla.sync()
    xm.wait_device_ops()


class XlaEvent:
    """A `torch.cuda.Event` for XLA: it waits for the device, then reads the host's clock."""

    def record(self, stream: object = None) -> None:
        import time

        wait_for_device()
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "XlaEvent") -> float:
        return (end.seconds - self.seconds) * 1000

    def synchronize(self, stream: object = None) -> None:
        """`record` has already waited."""

    wait = synchronize

    def query(self) -> bool:
        return True


class XlaStream:
    """A `torch.cuda.Stream` for XLA, which orders all work itself."""

    def synchronize(self) -> None:
        wait_for_device()

    def wait_stream(self, other: object) -> None:
        """Work is already in order."""

    wait_event = wait_stream

    def record_event(self, event: XlaEvent | None = None) -> XlaEvent:
        event = event or XlaEvent()
        event.record()
        return event


def xla_memory() -> tuple[float, float]:
    """The device's free and total bytes. They are NaN on a backend that does not report them."""
    import torch_xla.core.xla_model as xm

    try:
        memory = xm.get_memory_info(torch_xla.device())
    except RuntimeError:
        return float("nan"), float("nan")
    return memory["bytes_limit"] - int(memory["bytes_used"]), memory["bytes_limit"]


def xla_properties() -> object:
    """The device's name and its memory in bytes."""
    import types

    import torch_xla.core.xla_model as xm

    return types.SimpleNamespace(name=xm.xla_device_kind(), total_memory=xla_memory()[1])
