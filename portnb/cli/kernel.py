"""A fresh kernel of this interpreter, which ports each cell that it is given."""

from __future__ import annotations

import ast
import asyncio
import base64
import contextlib
import logging
import os
import pickle
import re
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import DeadKernelError
from nbformat import v4

from portnb.model import Report
from portnb.notebook.helper_files import Copy

GRACE = 10  # seconds for an interrupted cell to stop, before its kernel is killed
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
CLEAN_EXITS = ("SystemExit: ", "SystemExit: 0", "SystemExit: None")  # as a script may end
_STARTUP = 180  # seconds
_LONGEST_SOCKET_FOLDER = 80  # bytes
_BATCH = "__import__('importlib').import_module('portnb.magics.batch')"


class KernelError(Exception):
    """The kernel did not start, or portnb does not work in it."""


@dataclass
class Ran:
    """How one cell came out."""

    outputs: list[Any]  # later cells may still update these
    error: str = ""  # "Type: message"
    stopped: str = ""  # what cut the cell short, as in "the kernel died"
    report: Report | None = None
    edited: dict[int, str] = field(default_factory=dict)  # every cell so far that has fixes, by count


class _ThisInterpreter(KernelSpecManager):
    def __init__(self, launcher: Sequence[str]):
        super().__init__()
        self._launcher = launcher

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        argv = [sys.executable, *self._launcher, "-f", "{connection_file}"]
        argv.append("--IPKernelApp.capture_fd_output=False")  # or a library's last words die with the kernel
        return KernelSpec(argv=argv, display_name="portnb", language="python")


class Kernel:
    def __init__(self, client: Any, log: IO[bytes]):
        self._client, self._log = client, log
        self._signalled = asyncio.Event()
        self.copies: list[Copy] = []  # of the helper files that have fixes so far

    def interrupt(self) -> None:
        self._signalled.set()

    @property
    def is_interrupted(self) -> bool:
        return self._signalled.is_set()

    async def run(
        self, text: str, options: str | None, timeout: float | None, rehearses: bool = False
    ) -> Ran:
        """With no options, the cell runs as it is."""
        cells = self._client.nb.cells
        cells.append(cell := v4.new_code_cell(text))
        ran = Ran([])
        self._log.truncate(0)

        def note_error(execute_reply: dict[str, Any], **_: Any) -> None:
            ran.error = "{ename}: {evalue}".format_map(
                {"ename": "Error", "evalue": "", **execute_reply["content"]}
            )

        self._client.on_cell_error = note_error
        try:
            if options is not None:
                await self._call(f"prepare({options!r}, {rehearses})")
            running = asyncio.ensure_future(self._client.async_execute_cell(cell, len(cells) - 1))
            ran.stopped = await self._wait(running, timeout)
            await running
            if options is not None:
                collected = base64.b64decode(await self._call("collect()"))
                ran.report, ran.edited, self.copies = pickle.loads(collected)
        except DeadKernelError:
            ran.stopped = ran.stopped or f"the kernel died{await self._cause_of_death()}"
        except KernelError as error:
            ran.stopped = ran.stopped or str(error)
        ran.outputs = cell.outputs
        if ran.report and not ran.error:
            ran.error = ran.report.error  # `%%capture` swallows errors, and so does `%%time` in IPython 7
        return ran

    async def _wait(self, running: asyncio.Future[Any], timeout: float | None) -> str:
        """Wait for a cell, and stop it if need be. Returns why it was stopped."""
        signalled = asyncio.ensure_future(self._signalled.wait())
        await asyncio.wait([running, signalled], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()
        if running.done():
            return ""
        await self._client.km.interrupt_kernel()
        await asyncio.wait([running], timeout=GRACE)
        if not running.done():
            await self._client.km.signal_kernel(signal.SIGKILL if os.name == "posix" else signal.SIGTERM)
        if self._signalled.is_set():
            return "the run was interrupted"
        return f"the cell ran past the timeout of {timeout:g} s"

    async def _call(self, call: str) -> str:
        """Call a function of `portnb.magics.batch`. It leaves no trace in the history or the namespace."""
        expressions = {"answer": f"{_BATCH}.{call}"}
        request = self._client.kc.execute("", silent=True, user_expressions=expressions)
        content = (await self._client.async_wait_for_reply(request))["content"]
        answer = content.get("user_expressions", {}).get("answer", content)
        if "data" not in answer:
            raise KernelError(f"portnb failed in the kernel ({answer.get('ename')}: {answer.get('evalue')})")
        return ast.literal_eval(answer["data"]["text/plain"])

    async def _cause_of_death(self) -> str:
        status = await self._client.km.provisioner.poll()
        if status is None or status >= 0:
            return f" with exit status {status}" if status else ""
        memory = ", as it does when memory runs out" if -status == signal.SIGKILL else ""
        return f" of signal {-status} ({signal.strsignal(-status)}){memory}"

    def last_words(self) -> str:
        """The end of what the process wrote outside any cell, where a native library explains an abort."""
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - 2000))
        return "\n".join(self._log.read().decode(errors="replace").strip().splitlines()[-12:])


def _stopping_signals() -> list[signal.Signals]:
    hangs_up = os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # not under `nohup`
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


@contextlib.asynccontextmanager
async def started(
    folder: Path,
    launcher: Sequence[str] = ("-m", "ipykernel_launcher"),
    variables: Mapping[str, str] | None = None,
) -> AsyncIterator[Kernel]:
    """A kernel whose working directory is `folder`. Ctrl-C, SIGTERM and SIGHUP stop its cell, not this process."""
    quiet = logging.Logger("portnb.kernel", logging.CRITICAL)
    manager = AsyncKernelManager(kernel_spec_manager=_ThisInterpreter(launcher), log=quiet)
    settings = {"allow_errors": True, "record_timing": False, "store_widget_state": False}
    client = NotebookClient(
        v4.new_notebook(), manager, log=quiet, startup_timeout=_STARTUP, shell_timeout_interval=1, **settings
    )
    client.comm_open_handlers.clear()  # no widget's state is kept, so an `Output` widget's text goes to its cell
    # So that `!pip` and `!python` mean this interpreter, as they would in its activated environment.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    environment = {**os.environ, "PATH": path, "PYDEVD_DISABLE_FILE_VALIDATION": "1", **(variables or {})}
    with tempfile.TemporaryDirectory() as private, Path(private, "log").open("a+b") as log:
        if os.name == "posix" and len(os.fsencode(private)) < _LONGEST_SOCKET_FOLDER:
            manager.transport, manager.ip = "ipc", f"{private}/kernel"  # no port is opened
        kernel = Kernel(client, log)
        try:
            try:
                await client.async_start_new_kernel(cwd=str(folder), env=environment, stdout=log, stderr=log)
                await client.async_start_new_kernel_client()
            except (OSError, RuntimeError) as error:
                raise KernelError(f"the kernel did not start: {error}\n{kernel.last_words()}") from None
            for number in _stopping_signals():
                with contextlib.suppress(NotImplementedError, RuntimeError):  # Windows; not the main thread
                    asyncio.get_running_loop().add_signal_handler(number, kernel.interrupt)
            yield kernel
        finally:
            if manager.has_kernel:
                await manager.shutdown_kernel()
            if client.kc is not None:
                client.kc.stop_channels()
