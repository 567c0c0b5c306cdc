"""Gives this process and its children a copy-on-write view of every file, by Linux's own means.

The process gets a mount namespace, and in it a new root that overlays the real one. Whatever writes there, from Python,
a native library or a shell, changes only a copy in a scratch folder.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

NEW_NETWORK, _NEW_MOUNTS, _NEW_USER = 0x40000000, 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 4096, 16384, 1 << 18
_NOT_FILES = ("/dev", "/proc", "/sys")


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def unshare(flags: int) -> None:
    _call("unshare", flags)


def _mount(source: Path | str, target: Path | str, kind: str = "", flags: int = 0, options: str = "") -> None:
    _call("mount", *map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), os.fsencode(options))


def contain(scratch: Path, caches: Mapping[Path, Path], writable: Iterable[Path]) -> None:
    """Changes go to `scratch`, and those under a cache to the folder given for it. `writable` folders stay real.

    It raises OSError where the system does not allow this. The process must have only one thread.
    """
    if sys.platform != "linux":
        raise OSError("only Linux has the namespaces for it")
    start, view = os.getcwd(), _View(scratch, _enter_namespace())
    view.mirror(Path("/"))
    # Without privileges, no copy can be made below another user's folder, so these get overlays of their own.
    for folder in (Path.home(), Path(start)):
        if folder.is_dir() and not view.has_mounts_below(folder := folder.resolve()):
            with suppress(OSError):
                view.overlay(folder, view.new_layer())
    for cache, layer in caches.items():
        if not view.has_mounts_below(cache := cache.resolve()):
            with suppress(OSError):  # then it is contained like any folder, and each kernel fills it anew
                view.overlay(cache, layer)
    for folder in map(Path.resolve, writable):
        _mount(folder, view.inside(folder), flags=_BIND)
    os.chroot(view.root)
    os.chdir(start)


def _enter_namespace() -> bool:
    """Returns whether that took a user namespace."""
    user, group = os.geteuid(), os.getegid()
    try:
        unshare(_NEW_MOUNTS)
        unprivileged = False
    except PermissionError:
        unshare(_NEW_USER | _NEW_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        unprivileged = True
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)  # no mount from here on is seen outside
    return unprivileged


class _View:
    def __init__(self, scratch: Path, unprivileged: bool):
        table = os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines()
        points = (re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), line.split(" ")[4]) for line in table)
        self._above_mounts = {parent for point in points for parent in Path(point).parents}
        self._scratch, self._numbers = scratch, itertools.count()
        self._options = ",userxattr" if unprivileged else ""
        self.root = scratch / "root"
        try:
            self._try_an_overlay()
        except OSError:  # a container's own overlay cannot hold the copies, but memory can
            _mount("tmpfs", scratch, "tmpfs")
            self._try_an_overlay()

    def _try_an_overlay(self) -> None:
        (empty := self._scratch / "empty").mkdir()
        self.overlay(empty, self.new_layer())
        _call("umount", os.fsencode(self.inside(empty)))

    def inside(self, path: Path) -> Path:
        return self.root / path.relative_to("/")

    def has_mounts_below(self, folder: Path) -> bool:
        return folder in self._above_mounts

    def new_layer(self) -> Path:
        return self._scratch / str(next(self._numbers))

    def mirror(self, path: Path) -> None:
        """An overlay does not reach into other mounts, so a folder that holds any is built entry by entry."""
        target = self.inside(path)
        if path.is_symlink():
            target.symlink_to(path.readlink())
        elif path.is_file():
            target.touch()
            self._bind_read_only(path)
        elif not path.is_dir():
            return  # a socket or a pipe leads to a process outside
        elif str(path) in _NOT_FILES:
            target.mkdir()
            _mount(path, target, flags=_BIND | _RECURSIVE)
            if path.name == "dev" and (path / "shm").is_dir():
                self._cover((path / "shm").resolve())
        elif self.has_mounts_below(path):
            target.mkdir(parents=True, exist_ok=True)
            for entry in path.iterdir() if os.access(path, os.R_OK | os.X_OK) else ():
                self.mirror(entry)
        else:
            self._cover(path)

    def _cover(self, folder: Path) -> None:
        try:
            self.overlay(folder, self.new_layer())
        except OSError:
            self._bind_read_only(folder)

    def overlay(self, folder: Path, layer: Path) -> None:
        target = self.inside(folder)
        for needed in (target, layer / "upper", layer / "work"):
            needed.mkdir(parents=True, exist_ok=True)
        (layer / "upper").chmod(folder.stat().st_mode | 0o700)
        lower, base = (re.sub(r"([\\,:])", r"\\\1", str(path)) for path in (folder, layer))
        options = f"lowerdir={lower},upperdir={base}/upper,workdir={base}/work{self._options}"
        _mount("overlay", target, "overlay", options=options)

    def _bind_read_only(self, path: Path) -> None:
        # A remount may not drop these.
        kept = os.statvfs(path).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        _mount(path, self.inside(path), flags=_BIND)
        _mount("none", self.inside(path), flags=_REMOUNT | _BIND | _READ_ONLY | kept)
