"""Running a model so that nothing of it lasts: modes, buffers, attributes, random streams, output."""

from __future__ import annotations

import contextlib
import io
import random
import sys
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from portnb.targets import xla


def random_states() -> dict[str, Any]:
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy")
    return {
        "python": random.getstate(),
        "numpy": numpy and numpy.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "xla": xla.random_state(),
    }


def _restore_random(states: dict[str, Any]) -> None:
    torch = sys.modules["torch"]
    random.setstate(states["python"])
    if states["numpy"]:
        sys.modules["numpy"].random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    torch.cuda.set_rng_state_all(states["cuda"])
    if xla.random_state() != states["xla"]:
        xla.set_random_state(states["xla"])


@contextlib.contextmanager
def untouched(
    layers: Iterable[Any], generators: Iterable[Any] = (), outside: Iterable[Any] = ()
) -> Iterator[None]:
    """Inside, the layers work on copies of their buffers. All that they set or print is dropped.

    So is what changes in the lists and dicts that are `outside` them.
    """
    torch = sys.modules["torch"]
    layers = [layer for layer in layers if not isinstance(layer, torch.jit.ScriptModule)]
    stores = [vars(layer) for layer in layers]
    stores += [value for store in stores for value in store.values() if isinstance(value, (dict, list))]
    saved = [(store, store.copy()) for store in (*stores, *outside)]
    streams, own = random_states(), [(generator, _state_of(generator)) for generator in generators]
    try:
        for layer in layers:
            for name, buffer in layer._buffers.items():
                if buffer is not None and not torch.nn.parameter.is_lazy(buffer):
                    layer._buffers[name] = buffer.detach().clone()
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        for store, contents in saved:
            store.clear()
            store.extend(contents) if isinstance(store, (list, deque)) else store.update(contents)
        _restore_random(streams)
        for generator, state in own:
            _set_state(generator, state)


def _state_of(generator: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
