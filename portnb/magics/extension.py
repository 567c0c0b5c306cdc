"""The magics themselves, and the hooks that they keep in the shell."""

from __future__ import annotations

import ast
import sys
from collections.abc import Coroutine
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand

from portnb import options as flags
from portnb.engine.porter import Porter
from portnb.engine.run import Outcome
from portnb.magics import commands, display
from portnb.magics.history import History
from portnb.magics.host import ShellHost
from portnb.magics.transform import Transformer
from portnb.model import Options
from portnb.rules import registry
from portnb.source.cell import Cell


@magics_class
class PortMagics(Magics):
    def __init__(self, shell: Any):
        super().__init__(shell)
        self.host = ShellHost(shell)
        self.porter = Porter(self.host)
        self.history = History(shell, self.porter)
        self.session: Options | None = None  # set by `%port_tpu on`
        self._transformer = Transformer(self._session_line, self._ported_text)
        self._substituted = False
        registry.all_rules()

    def install(self) -> None:
        shell = self.host.shell
        shell.register_magics(self)
        shell.input_transformers_cleanup.insert(0, self._transformer)
        shell.events.register("post_run_cell", self._after_cell)

    def uninstall(self) -> None:
        shell = self.host.shell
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
        %port_tpu export PATH           write a notebook that runs without portnb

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
        commands.run(self, line)
        return None

    def run(self, line: str, body: str, offset: int = 1) -> Any:
        return self._conclude(finish(self._port(line, body, offset)))

    async def run_async(self, line: str, body: str, offset: int = 1) -> Any:
        return self._conclude(await self._port(line, body, offset))

    async def _port(self, line: str, body: str, offset: int) -> tuple[Any, BaseException | None]:
        try:
            options = flags.parse(line)
        except flags.OptionError as error:
            return None, UsageError(f"%%port_tpu: {error}")
        result = self.host.shell.displayhook.exec_result
        by_front_end = offset == 0 and result is not None and not result.info.store_history
        if by_front_end or not Cell(body).parses:
            return self._run_plainly(body, offset)
        cell = self.porter.admit(body, self.history.count, offset, options)
        self.history.ported(cell.key, self.history.count)
        outcome = await self.porter.run(cell, options)
        self._present(outcome, options)
        return outcome.value, outcome.error

    def _run_plainly(self, body: str, offset: int) -> tuple[Any, BaseException | None]:
        """For a syntax error, which is IPython's to show, and for what only IPython can read, such as `ls`."""
        shell = self.host.shell
        try:
            source = "\n" * offset + shell.transform_cell(body)
            name = self.host.register(source, self.history.count)
            module = shell.compile.ast_parse(source, filename=name)
            for statement in module.body:
                mode = "single" if statement is module.body[-1] else "exec"
                wrapped = ast.Interactive([statement]) if mode == "single" else ast.Module([statement], [])
                exec(shell.compile(wrapped, name, mode), self.host.namespace)
        except BaseException as error:
            return None, error
        return None, None

    def _present(self, outcome: Outcome, options: Options) -> None:
        report = outcome.report
        if options.quiet and report.status in ("clean", "repaired") and not report.notes:
            return
        try:
            display.show(self.host.shell, report)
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

    def _session_line(self) -> str | None:
        return None if self.session is None else flags.to_line(self.session)

    def _ported_text(self, text: str) -> str | None:
        """A cell that was fixed from a later one keeps its fixes when it is run again."""
        cell = self.porter.ledger.ported(text)
        self._substituted = cell is not None and self.porter.was_fixed_from_afar(cell)
        return cell.text if cell and self._substituted else None

    def _after_cell(self, result: Any) -> None:
        self.history.after_cell(result)
        if self._substituted and result is not None and result.info.store_history:
            print("portnb: this cell ran with its fixes. `%port_tpu undo` takes them back.")
        self._substituted = False


def finish(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """The result of a coroutine that awaits nothing."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    coroutine.close()
    raise UsageError("A cell that awaits needs `%%port_tpu` on its first line.")
