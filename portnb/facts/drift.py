"""Do the copies of what was one memory still hold the same values? It is observed, so any kind of write shows."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from portnb.facts import parted
from portnb.live import holders, objects
from portnb.targets import xla

_MOST_BYTES = 32 << 20  # read at one time, the smallest copies first


class Drift(NamedTuple):
    """Copies that have come to differ."""

    copies: list[parted.Copy]
    changed: list[parted.Copy]  # since they were last compared; none if this is the first time


def since_last_time(variables: Mapping[str, Any]) -> Iterator[Drift]:
    """Copies that agree again have no longer missed anything."""
    for same in _comparable(variables):
        values, before = [*map(_read, same)], [copy.checksum for copy in same]
        for copy, value in zip(same, values, strict=True):
            copy.checksum = zlib.crc32(value.reshape(-1).view(objects.lookup("torch.uint8")).numpy())
        if before == [copy.checksum for copy in same]:
            continue
        if _agree(same, values):
            for copy in same:
                copy.missed = ""
        else:
            pairs = zip(same, before, strict=True)
            yield Drift(same, [copy for copy, old in pairs if old not in (None, copy.checksum)])


def _comparable(variables: Mapping[str, Any]) -> Iterator[list[parted.Copy]]:
    """Not one that is out of the user's reach, as a batch of an earlier step that is still to be collected."""
    found, groups = defaultdict(list), parted.groups()
    held = {id(item) for _, item in holders.by_variable(variables)} if groups else set()
    for index, group in enumerate(groups):
        for copy in group:
            if (copy.slot or id(copy.value) in held) and _can_be_read(copy):
                found[index, copy.layout].append(copy)
    total = 0
    for same in sorted(found.values(), key=lambda same: same[0].value.nbytes):
        total += (is_parted := len({copy.storage for copy in same}) > 1) * len(same) * same[0].value.nbytes
        if is_parted and total <= _MOST_BYTES:
            yield same


def _can_be_read(copy: parted.Copy) -> bool:
    """One that has got new `.data` would have left the others on the CPU too."""
    value = copy.value
    if tuple(value.shape) != copy.layout[1] or copy.storage != parted.storage_of(value):
        return False
    if objects.is_tensor(value):
        return not xla.needs_destroyed(value)
    return value.dtype.isnative and value.dtype.kind in "biufc"


def _read(copy: parted.Copy) -> Any:
    value = copy.value
    if objects.is_tensor(value):
        return objects.copy_to(value).contiguous()
    return objects.lookup("torch.from_numpy")(value.copy())


def _agree(same: list[parted.Copy], values: list[Any]) -> bool:
    """But for what a device does to values that it only holds: it may round them, and flush the smallest to zero."""
    stored = {xla.stored_type(copy.value) for copy in same if getattr(copy.value, "is_xla", False)}
    first, relative = values[0], 2**-7 if "bf16" in stored else 2**-22
    others = (value for value in values[1:] if value.dtype == first.dtype and not value.equal(first))
    return all(
        first.is_floating_point() and value.allclose(first, relative, 1e-37, equal_nan=True)
        for value in others
    )
