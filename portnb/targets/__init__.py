"""The devices that code is ported to: every use of torch_xla, and other accelerators' limits as data."""

from __future__ import annotations

from pathlib import Path


def names() -> list[str]:
    """What `--target` accepts: `xla`, and one name for each table in this folder."""
    return ["xla", *sorted(path.stem for path in Path(__file__).parent.glob("tables/*.toml"))]
