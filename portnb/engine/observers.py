"""The observers that follow every run, besides its checkpoints."""

from __future__ import annotations

from portnb.engine.observer import Observer

OBSERVERS: list[type[Observer]] = []
