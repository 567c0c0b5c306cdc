"""Lets downloads through, and nothing else.

A network namespace belongs to a thread. One thread stays on the real network, and the rest of the process, with every
native library and child process, has none. That thread opens Python's sockets, which then send only requests to read,
and starts the commands that only download.
"""

from __future__ import annotations

import fcntl
import functools
import os
import re
import shlex
import socket
import ssl
import struct
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from ptyprocess import PtyProcess

from portnb.rehearsal import commands, filesystem

_HEADERS = rb" HTTP/1\.[01]\r\n(.+\r\n)*\r\n"
_READS = re.compile(rb"((GET|HEAD|OPTIONS|CONNECT) \S+" + _HEADERS + rb")?")
_HUB_LOOKUP = re.compile(rb"POST /api/\S+/paths-info/\S+" + _HEADERS)  # how the Hugging Face Hub lists files
_TLS_RECORD = re.compile(rb"[\x14-\x17]\x03[\x00-\x04]")  # what it holds was checked before it was encrypted
_INTERNET = (socket.AF_INET, socket.AF_INET6)
_SET_FLAGS, _UP = 0x8914, 0x1
# Trackers are switched off, and downloaders that are native code give way to Python's.
_SETTINGS = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "offline",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_ENABLE_HF_TRANSFER": "0",
}


def contain(refuse: Callable[[str], NoReturn]) -> None:
    """`refuse` is called with the reason, in place of what must not happen."""
    os.environ.update(_SETTINGS)
    online = _leave_the_network()
    _open_sockets_with(online)
    _check_what_is_sent(refuse)
    _check_commands(online, refuse)


def _leave_the_network() -> Callable[..., Any]:
    """Returns a function that makes a call on the real network."""
    thread, process = ThreadPoolExecutor(1), os.getpid()
    thread.submit(int).result()
    filesystem.unshare(filesystem.NEW_NETWORK)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))

    def online(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if os.getpid() != process:  # a fork does not have the thread
            return function(*args, **kwargs)
        return thread.submit(function, *args, **kwargs).result()

    return online


def _open_sockets_with(online: Callable[..., Any]) -> None:
    create = socket.socket.__init__

    def open_socket(self: Any, family: int = -1, type: int = -1, proto: int = -1, fileno: Any = None) -> None:
        if fileno is None and family in (-1, *_INTERNET):
            online(create, self, family, type, proto)
        else:
            create(self, family, type, proto, fileno)

    socket.socket.__init__ = open_socket  # type: ignore[method-assign]
    for name in ("getaddrinfo", "gethostbyname"):
        setattr(socket, name, functools.partial(online, getattr(socket, name)))


def _check_what_is_sent(refuse: Callable[[str], NoReturn]) -> None:
    bodies: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # bytes that a lookup has still to send

    def is_harmless(channel: Any, name: str, data: Any) -> bool:
        if getattr(channel, "family", socket.AF_INET) not in _INTERNET:
            return True
        if name == "sendfile":
            return False
        data = b"".join(data) if name == "sendmsg" else bytes(data)
        if 0 < len(data) <= bodies.get(channel, 0):
            bodies[channel] -= len(data)
            return True
        if _HUB_LOOKUP.fullmatch(data) and (size := re.search(rb"(?i)\ncontent-length: (\d+)", data)):
            bodies[channel] = int(size[1])
            return True
        return bool(_READS.fullmatch(data) or (type(channel) is socket.socket and _TLS_RECORD.match(data)))

    def guard(owner: type, name: str) -> None:
        send = getattr(owner, name)

        def checked(channel: Any, data: Any, *rest: Any, **named: Any) -> Any:
            data = list(data) if name == "sendmsg" else data
            if not is_harmless(channel, name, data):
                refuse("it sends data over the network")
            return send(channel, data, *rest, **named)

        setattr(owner, name, checked)

    for name in ("send", "sendall", "sendto", "sendmsg", "sendfile"):
        guard(socket.socket, name)
    guard(ssl.SSLSocket, "send")
    guard(ssl.SSLSocket, "write")
    guard(ssl.SSLObject, "write")


def _check_commands(online: Callable[..., Any], refuse: Callable[[str], NoReturn]) -> None:
    def guarded(start: Callable[..., Any], position: int) -> Callable[..., Any]:
        def checked(*args: Any, **kwargs: Any) -> Any:
            command = _text_of(args[position])
            if reason := commands.reason_to_skip(command):
                refuse(reason)
            return (
                online(start, *args, **kwargs) if commands.only_downloads(command) else start(*args, **kwargs)
            )

        return checked

    os.system = guarded(os.system, 0)
    subprocess.Popen._execute_child = guarded(subprocess.Popen._execute_child, 1)  # type: ignore[attr-defined]
    PtyProcess.spawn = classmethod(guarded(PtyProcess.spawn.__func__, 1))  # how IPython runs a `!` line


def _text_of(command: Any) -> str:
    if isinstance(command, (str, bytes, os.PathLike)):
        return os.fsdecode(command)
    words = list(map(os.fsdecode, command))
    return words[2] if len(words) > 2 and words[0].endswith("sh") and words[1] == "-c" else shlex.join(words)
