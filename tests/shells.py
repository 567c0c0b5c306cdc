"""Real IPython shells, each in a fresh process that starts with torch already imported.

Importing torch and torch-xla takes seconds, and most faults depend on the state of the process. So a server
imports them once, without starting the device, and each shell is forked from it.
"""

import contextlib
import faulthandler
import importlib.util
import io
import multiprocessing
import os
import re
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

os.environ["PJRT_DEVICE"] = "CPU"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# Tests compile often and run little, and XLA compiles three times as fast without optimising.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PORTNB_DEBUG"] = "1"
os.environ.setdefault("MPLBACKEND", "agg")
HAS_XLA = importlib.util.find_spec("torch_xla") is not None
# The server takes its path from the environment.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.getenv("PYTHONPATH")]))
_PATIENCE = 120  # seconds for one cell
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preloaded"])


@dataclass
class Result:
    error: str | None  # "Type: message"
    output: str
    value: str | None  # the repr of the cell's value
    report: dict | None = None

    @property
    def findings(self):
        return self.report["findings"]

    @property
    def rules(self):
        return [finding["rule"] for finding in self.findings]

    @property
    def status(self):
        return self.report["status"]

    @property
    def source(self):
        return self.report["source"]

    @property
    def said(self):
        return " ".join(f"{finding['title']} {finding['cause']}" for finding in self.findings)


def ported_cells():
    """In a shell's process: the ledger's cells, after any that import the fixed helper files."""
    from portnb import magics
    from portnb.notebook import additions, files, helper_files

    book, ledger = files.new(), magics.current().session.ledger
    book["cells"] = [files.new_cell(book, cell.text) for cell in ledger.cells.values()]
    drafts = [additions.Draft(cell, files.source(cell)) for cell in book["cells"]]
    copies = helper_files.put_in(book, drafts, helper_files.fixed(ledger.helpers), "fixed")
    helper_files.write(folder := Path("fixed").absolute(), copies)
    return [files.source(cell).replace('realpath("fixed"', f'realpath("{folder}"') for cell in book["cells"]]


def _serve(pipe, folder):
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    os.chdir(folder)
    sys.path.insert(0, "")
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}), ipython_dir=folder)
    shell.enable_gui = lambda gui=None: None  # there is no event loop here for `%matplotlib` to join
    while True:
        kind, code = pipe.recv()
        if kind == "evaluate":
            pipe.send(eval(code, {"magics": sys.modules.get("portnb.magics"), "shell": shell, **globals()}))
            continue
        output = io.StringIO()
        faulthandler.dump_traceback_later(_PATIENCE - 5, file=sys.__stderr__)
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            result = shell.run_cell(code, store_history=True)
        error = result.error_before_exec or result.error_in_exec
        value = None if result.result is None else repr(result.result)
        text = re.sub(r"\x1b\[[0-9;]*m", "", output.getvalue())
        pipe.send((error and f"{type(error).__name__}: {error}", text, value))
        del result, error
        faulthandler.cancel_dump_traceback_later()


class Shell:
    """Cells are dedented, so they can be written in indented triple quotes."""

    def __init__(self, folder, portnb=True):
        self.folder = folder
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(theirs, str(folder)))
        self._process.start()
        theirs.close()
        if portnb is not None:
            self.run("%load_ext portnb" if portnb else "import sys; sys.modules['portnb'] = None")

    def _ask(self, kind, code):
        self._pipe.send((kind, code))
        assert self._pipe.poll(_PATIENCE), f"the cell ran past {_PATIENCE} s"
        return self._pipe.recv()

    def attempt(self, code):
        """Run a plain cell, which may fail."""
        try:
            return Result(*self._ask("run", textwrap.dedent(code).strip("\n")))
        except EOFError:
            return Result("the kernel died", "", None)

    def run(self, code):
        """Run a plain cell, which must succeed. Assertions about the shell's state go here."""
        result = self.attempt(code)
        assert result.error is None, f"{result.error}\n{result.output}"
        return result

    def port(self, code, options="", fails=False):
        """Run a cell under `%%port_tpu`. It must fail only if `fails`; None allows either."""
        result = self.attempt(f"%%port_tpu {options}\n" + textwrap.dedent(code).strip("\n"))
        assert result.error != "the kernel died"
        result.report = self._ask("evaluate", "magics.last_report() and magics.last_report().to_dict()")
        assert fails is None or (result.error is not None) == fails, f"{result.error}\n{result.output}"
        notes = result.report["notes"] if result.report else []
        assert not [note for note in notes if "crashed" in note or "could not be" in note], result.output
        assert "kept leading to more fixes" not in result.output, result.output
        return result

    def cells(self):
        """Every cell so far in its ported version, without those that use portnb."""
        cells = self._ask("evaluate", "ported_cells()")
        return [
            text for text in cells if not re.search(r"(import|_ext) portnb|^%port_tpu", text, re.MULTILINE)
        ]

    def close(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()
