"""Keeps a copy of the state at the start of a step, and compares the two versions once the cell has ended."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any

from portnb.engine.observer import Observer, RunView
from portnb.engine.verify import comparison, region
from portnb.engine.verify.region import Region, Unverifiable
from portnb.engine.verify.shadow import Shadow
from portnb.live import frames, objects
from portnb.model import Check, Finding, Report
from portnb.rules import training
from portnb.rules.evidence import message_of
from portnb.source import flow, tree
from portnb.targets import xla

if TYPE_CHECKING:
    from portnb.engine.verify.trial import Record

_CAPTURES = 2  # the second step's state is the one that fixes made during the first have had their effect on


class Verifier(Observer):
    def __init__(self, run: RunView):
        super().__init__(run)
        self._region: Region | None = None
        self._shadow: Shadow | None = None
        self._locals: set[str] = set()
        self._captures = 0
        self._reason = "the cell ran no training step and called no model"

    def starting(self) -> None:
        self._captures = 0

    def entering(self, statement: ast.stmt, frame: FrameType) -> bool:
        if not self.run.options.verify or self._captures >= _CAPTURES:
            return False
        evidence, cache = self.run.evidence(), self.run.program.cache
        if "step block" not in cache:
            cache["step block"] = region.step_block(evidence)
        block = cache["step block"]
        if block is None and self._shadow is None and region.calls_a_model(evidence, statement):
            block = [statement]
        if not block or statement not in block:
            return False
        try:
            found = region.trim(block, evidence)
        except Unverifiable as reason:
            self._reason = str(reason)
            return False
        if statement is not found.block[0]:
            return False
        program = evidence.program
        variables = frames.variables(frame)
        forwards = flow.methods_named(program, "forward")
        read = {
            node.id for node in flow.runs(program, [*found.block, *forwards]) if isinstance(node, ast.Name)
        }
        read |= {name for name in _read_by_callbacks(read, variables) if not name.startswith(objects.HIDDEN)}
        self._locals = set(frames.locals_of(frame)) | {""} if frames.is_function(frame) else set()
        self._shadow = Shadow(
            {name: variables[name] for name in sorted(read | self._locals) if name in variables}
            | self._stateful(variables)
        )
        self._region, self._captures = found, self._captures + 1
        return True

    @staticmethod
    def _stateful(variables: Mapping[str, Any]) -> dict[str, Any]:
        """Models and optimizers are copied whether or not the step is seen to name them."""
        return {
            n: v
            for n, v in objects.user_variables(variables)
            if objects.is_module(v) or objects.is_optimizer(v)
        }

    def amend(self, report: Report) -> Report:
        if not self.run.options.verify:
            return report
        try:
            if report.error or self._shadow is None or self._region is None:
                raise Unverifiable("the cell did not finish" if report.error else self._reason)
            checks = self._compare(self._region)
        except Unverifiable as reason:
            checks = [
                Check(item, "not checked", f"{str(reason)[0].upper()}{str(reason)[1:]}.")
                for item in comparison.ITEMS
            ]
        findings = report.findings
        if wrong := [check for check in checks if check.outcome == "differed"]:
            assert self._region is not None
            cause = f"In {wrong[0].item}: {wrong[0].detail}"
            found: Finding = self.run.evidence().finding(
                self._region.block[0], "The ported step differs from the original", cause
            )
            findings = (*findings, replace(found, rule="verify"))
        return replace(report, checks=(*report.checks, *checks), findings=findings)

    def _compare(self, chosen: Region) -> list[Check]:
        cell = self.run.latest(tree.cell_of(chosen.block[0]))
        ported_code = region.in_version(chosen, cell)
        try:  # on XLA first: a backward pass on the CPU before any there would break the device's
            ported = self._trial(ported_code, on_cpu=False)
        except Exception as error:
            raise Unverifiable(f"the step cannot run apart from the cell ({_first_line(error)})") from None
        against = "Compared with the original code on the CPU."
        try:
            with self._original_functions():
                original = self._trial(region.in_version(chosen, cell.original), on_cpu=True)
        except Exception as error:
            against = f"The original cannot run on the CPU ({_first_line(error)}), "
            against += "so this was compared with the ported code there."
            try:
                if "xla" not in ported.devices:
                    raise error
                original = self._trial(ported_code, on_cpu=True)
            except Exception:
                raise Unverifiable(
                    f"there is nothing to compare with: the original fails on the CPU ({_first_line(error)})"
                ) from None
        on_tpu = xla.started() and "CPU backend" not in xla.describe()[1]
        checks = comparison.compare(ported, original, comparison.tolerance(ported, original, on_tpu))
        allowances = [
            (
                ported.drew,
                "Both runs drew their random numbers, dropout's too, from one stream on the CPU.",
            ),
            (ported.unscanned, "torch's own GRU stood in for torch-xla's, which is not itself checked."),
            (ported.silenced, "Dropout inside attention and recurrent layers was switched off."),
            (
                ported.normalised,
                "BatchNorm's running variance is left out: XLA's is biased, and the CPU's is not.",
            ),
        ]
        self.run.note(
            " ".join(
                [
                    f"--verify ran one step on copies. {against}",
                    *(text for applies, text in allowances if applies),
                ]
            )
        )
        return checks

    def _trial(self, statements: list[ast.stmt], on_cpu: bool) -> Record:
        from portnb.engine.verify import trial

        assert self._shadow is not None and self._region is not None
        program, compiler = self.run.program, self.run.functions.compiler
        work = [
            s
            for s in statements
            if not (isinstance(s, ast.Expr) and on_cpu and training.is_sync(program, s.value))
        ]
        once = ast.parse("for _ in (0,): pass").body[0]  # so that `continue` and `break` end the step
        copier = region.Rehearsal(compiler.host.translate, self._region)
        once.body = [_Returns().visit(s) for s in copier.block(work)]  # type: ignore[attr-defined]
        code = compiler.compile([ast.fix_missing_locations(once)], tree.cell_of(statements[0]))
        with self._shadow.standing_in(self.run.namespace, self._locals, on_cpu) as namespace:
            return trial.run(code, namespace, on_cpu)

    @contextmanager
    def _original_functions(self) -> Iterator[None]:
        edited = {cell.key: cell for s in self.run.program.statements if (cell := tree.cell_of(s)).previous}
        try:
            for cell in edited.values():
                self.run.functions.update(cell, cell.original)
            yield
        finally:
            for cell in edited.values():
                self.run.functions.update(cell.original, cell)


class _Returns(ast.NodeTransformer):
    """The step may stand in a function, and here it does not."""

    def visit_Return(self, node: ast.Return) -> list[ast.stmt] | ast.stmt:
        body: list[ast.stmt] = [ast.Expr(node.value or ast.Constant(None)), ast.Break()]
        return ast.copy_location(ast.If(ast.Constant(True), body, []), node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        return node


def _read_by_callbacks(names: set[str], variables: Mapping[str, Any]) -> set[str]:
    """The global names in functions that torch calls for a step: hooks, and an optimizer's closure."""
    layers = (layer for model in objects.modules(variables).values() for layer in model.modules())
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
    hooks = [hook for layer in layers for kind in kinds for hook in vars(layer).get(kind, {}).values()]
    functions = [f for f in (*hooks, *map(variables.get, names)) if type(f) is FunctionType]
    return {name for f in functions if f.__module__ == "__main__" for name in f.__code__.co_names}


def _first_line(error: Exception) -> str:
    return message_of(error).partition("\n")[0][:160]
