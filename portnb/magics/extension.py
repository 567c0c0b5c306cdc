"""The magics themselves, and the hooks that they keep in the shell."""

from __future__ import annotations

import ast
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_cell_magic, magics_class, no_var_expand

from portnb import options as flags
from portnb.engine.session import Port
from portnb.magics import display, hints, progress, write
from portnb.magics.controls import Panels
from portnb.magics.history import History
from portnb.magics.host import ShellHost
from portnb.magics.transform import Transformer, finish
from portnb.model import Options
from portnb.notebook.executions import Execution
from portnb.source.cell import Cell


@magics_class
class PortMagics(Magics):
    def __init__(self, history: History):
        super().__init__(shell := history.shell)
        self.host, self.history, self.session = ShellHost(shell), history, history.session
        self.every_cell: Options | None = None  # set by `%port_tpu on`
        self._transformer = Transformer(shell, self._session_line, self._ported_text)
        self.shows_reports = True  # `portnb port` collects them instead
        self.rehearses = False
        self._substituted = False
        self.panels = Panels(self)

    def install(self) -> None:
        shell = self.host.shell
        shell.register_magics(self)
        shell.input_transformers_cleanup.insert(0, self._transformer)
        shell.events.register("pre_run_cell", self.history.before_cell)
        shell.events.register("post_run_cell", self._after_cell)

    def uninstall(self) -> None:
        shell = self.host.shell
        self.panels.close()
        shell.events.unregister("pre_run_cell", self.history.before_cell)
        shell.events.unregister("post_run_cell", self._after_cell)
        shell.input_transformers_cleanup.remove(self._transformer)
        for kind, names in self.magics.items():
            for name in names:
                shell.magics_manager.magics[kind].pop(name, None)
        shell.magics_manager.registry.pop(type(self).__name__, None)
        if self in shell.configurables:
            shell.configurables.remove(self)

    @no_var_expand
    @line_cell_magic
    def port_tpu(self, line: str, cell: str | None = None) -> Any:
        """Port a PyTorch cell to the TPU and run it.

        %%port_tpu [OPTIONS]            port and run this cell
        %port_tpu on [OPTIONS] | off    the same for every cell that follows
        %port_tpu status                what has been ported so far
        %port_tpu undo                  take back the latest cell's fixes
        %port_tpu export PATH           write this notebook with its fixes, to run without portnb
                  [--from NOTEBOOK]     where this notebook is saved, if portnb cannot find it

        --fix safe|all|none     which fixes apply themselves (safe)
        --ignore RULE[,RULE]    rules to leave out; `# portnb: ignore` does that for one line
        --verify                compare the ported code with the original on the CPU
        --write                 put the ported code into this cell
        --quiet                 show a report only if something needs attention
        --target NAME           the device to port to (xla)
        --cores one|all         how many TPU cores to train on (one)
        """
        if cell is not None:
            return self.run(line, cell)
        from portnb.magics import commands  # only now, to keep `%load_ext` quick

        commands.run(self, line)
        return None

    @no_var_expand
    @cell_magic
    def port_explain(self, line: str, cell: str = "") -> None:
        """Paste an error below this line, and get its cause and its fix. The paste is never run."""
        from portnb.magics.explain import port_explain

        port_explain(line, cell)

    def run(self, line: str, body: str, offset: int = 1) -> Any:
        return self._conclude(finish(self._port(line, body, offset)))

    async def run_async(self, line: str, body: str, offset: int = 1) -> Any:
        return self._conclude(await self._port(line, body, offset))

    async def _port(self, line: str, body: str, offset: int) -> tuple[Any, BaseException | None]:
        try:
            options = replace(flags.parse(line), rehearses=self.rehearses)
        except flags.OptionError as error:
            return None, UsageError(f"%%port_tpu: {error}")
        result = self.host.shell.displayhook.exec_result
        wrapped = body.lstrip().startswith("%%")  # `%%capture` runs its body as a cell with no history
        by_front_end = offset == 0 and not wrapped and result is not None and not result.info.store_history
        if by_front_end or not Cell(body).parses:
            return self._run_plainly(body, offset)
        cell = self.session.admit(body, self.history.count, offset, options)
        entry = self.history.ported(cell.key)
        with self._progress(options):
            outcome = await self.session.run(cell, options, self.history.previous(entry))
        self.history.ended(entry, outcome.error)
        if offset or outcome.report.status != "clean":  # under `%port_tpu on`, a look at a value is harmless
            self.panels.outdate(f"In [{cell.count}] has been ported since.")
        if self.shows_reports and self.session.latest:
            self._present(self.session.latest, entry, body)
        return outcome.value, outcome.error

    def _run_plainly(self, body: str, offset: int) -> tuple[Any, BaseException | None]:
        """For a front end's own requests, and for a body from `run_cell_magic` that does not parse."""
        shell = self.host.shell
        try:
            source = "\n" * offset + shell.transform_cell(body)
            name = self.host.register(source, self.history.count)
            module = shell.compile.ast_parse(source, filename=name)
            last = module.body.pop() if module.body and isinstance(module.body[-1], ast.Expr) else None
            exec(shell.compile(module, name, "exec"), self.host.namespace)
            if last is None:
                return None, None
            value = eval(shell.compile(ast.Expression(last.value), name, "eval"), self.host.namespace)
        except BaseException as error:
            return None, error
        return None if source.rstrip().endswith(";") else value, None

    def _progress(self, options: Options) -> AbstractContextManager[None]:
        shell = self.host.shell
        if not (
            self.shows_reports and hasattr(shell.display_pub, "pub_socket")
        ):  # a terminal, or `%%capture`
            return nullcontext()
        return progress.shown(shell, self.session, options.write and write.is_possible(shell))

    def _present(self, port: Port, entry: Execution, body: str) -> None:
        shell = self.host.shell
        try:
            if port.options.write:
                left = write.write(shell, entry, body, port.report)
                port.report = replace(port.report, notes=(*port.report.notes, *left))
            if not port.options.quiet or display.needs_attention(port.report):
                self.panels.offer(port, display.show(shell, port.report))
        except Exception as error:
            print(f"portnb could not show its report ({type(error).__name__}: {error}).", file=sys.stderr)

    def _conclude(self, ending: tuple[Any, BaseException | None]) -> Any:
        value, error = ending
        if error is None:
            return value
        self.host.hide_own_frames(error)
        try:
            raise error
        finally:
            del ending, error

    def _ran_again(self, key: int) -> bool:
        """Whether the latest cell is a later run, with or without the magic, of the one with this key."""
        latest, ledger = self.history.entries[-1], self.session.ledger
        ids = {entry.cell_id for entry in self.history.entries if entry.key == key} - {None}
        same_text = ledger[latest.key].original.text.strip() == ledger[key].original.text.strip()
        return latest.key != key and (same_text or latest.cell_id in ids)

    def _session_line(self) -> str | None:
        return None if self.every_cell is None else flags.to_line(self.every_cell)

    def _ported_text(self, text: str) -> str | None:
        """A cell that was fixed from a later one keeps its fixes when it is run again."""
        cell = self.session.ledger.ported(text)
        self._substituted = cell is not None and self.session.was_fixed_from_afar(cell)
        return cell.text if cell and self._substituted else None

    def _after_cell(self, result: Any) -> None:
        self.history.after_cell(result)
        hints.after_cell(self, result)
        if self.panels.open and self._ran_again(self.panels.open[-1].port.key):
            self.panels.outdate("This cell has been run again since.")
        self.panels.refresh()
        if self._substituted and result is not None and result.info.store_history:
            print("portnb: this cell ran with its fixes. `%port_tpu undo` takes them back.")
        self._substituted = False
