"""Opens a branch that asks for a GPU, and keeps all else that a test of the device decides as it was."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from functools import partial

from portnb.facts import gpu, placement
from portnb.facts.branches import QUESTION, Branches
from portnb.facts.evidence import Evidence
from portnb.fixes.editor import Editor, Live
from portnb.live import moves
from portnb.model import Undo
from portnb.source import layout, tree


def open_branch(edit: Editor, branches: Branches) -> Live | None:
    """Make a test take its GPU branch on XLA. Returns what sets the flags of earlier cells.

    A flag is changed where it is set. Where the branches differ in more than placement, the one for the GPU
    first gets the statements of the one that ran.
    """
    program, test = edit.program, branches.test
    asked = [q for q in gpu.questions(program, test) if gpu.is_reached(program, q)]
    wholes = list(dict.fromkeys(_whole(edit, question) for question in asked))
    if test not in wholes or gpu.named_gpu(program, test):
        equalise(edit, branches)
    for whole in wholes:
        guard = tree.parent(whole)
        if named := gpu.named_gpu(program, whole):
            _respell(edit, named)
        elif isinstance(guard, ast.BoolOp):
            _drop_from(edit, guard, wholes)
        elif whole is getattr(guard, "test", None) and isinstance(guard, (ast.If, ast.IfExp)):
            _fold(edit, branches if whole is test else branches.of(whole))
        else:
            edit.replace(whole, repr(gpu.outcome(program, whole, True)))
    flags = [question for question in asked if not tree.contains(test, question)]
    for other, outcome in _tests_out_of_reach(edit.evidence, flags):
        keep_outcome(edit, other, outcome)
    return partial(_set_flags, branches, flags) if flags and edit.evidence.namespace is not None else None


def equalise(edit: Editor, branches: Branches) -> None:
    """Make the GPU's branch do what the other does, with its own moves."""
    if branches.only_places.is_yes or gpu.before_port(edit.program, branches.test) is branches.wanted:
        return
    if branches.merged is None:
        edit.require(branches.only_places)
    else:
        _overwrite(edit, branches.for_gpu, branches.merged)


def keep_outcome(edit: Editor, condition: ast.expr, outcome: bool) -> None:
    """Make a condition give on XLA what it gave before the port."""
    if outcome and (named := gpu.named_gpu(edit.program, condition)):
        _respell(edit, named)
        return
    around, question = tree.parent(condition), f"{edit.name(QUESTION, condition)}()"
    outer = not isinstance(around, (ast.If, ast.IfExp, ast.While, ast.keyword, ast.Assign, ast.Call))
    inner = isinstance(condition, (ast.BoolOp, ast.IfExp, ast.NamedExpr))
    opening = f"not {question} or " if outcome else f"{question} and "
    edit.wrap(condition, "(" * outer + opening + "(" * inner, ")" * (inner + outer))


def _whole(edit: Editor, node: ast.expr) -> ast.expr:
    """`not torch.cuda.device_count() > 0` for its call."""
    while isinstance(around := tree.parent(node), ast.expr) and gpu.is_direct(edit.program, around):
        if isinstance(gpu.outcome(edit.program, around, True), str):
            break
        node = around
    return node


def _respell(edit: Editor, named: ast.expr) -> None:
    if isinstance(named, ast.Attribute):
        edit.splice(named, tree.span(named)[1] - len(named.attr), tree.span(named)[1], "is_xla")
    else:
        edit.replace(named, edit.device(named) if isinstance(named, ast.Call) else '"xla"')


def _drop_from(edit: Editor, test: ast.BoolOp, answered: list[ast.expr]) -> None:
    """`training` for `torch.cuda.is_available() and training`. A test of which GPU it is goes too."""
    is_and, kept = isinstance(test.op, ast.And), []
    for part in test.values:
        if part not in answered or gpu.named_gpu(edit.program, part):
            asks_details = any(edit.program.called(n).startswith("torch.cuda.") for n in ast.walk(part))
            kept += [] if asks_details else [_bracketed(part)]
        elif bool(gpu.outcome(edit.program, part, True)) != is_and:
            kept.append(str(not is_and))
    edit.replace(test, (" and " if is_and else " or ").join(kept) or str(is_and))


def _bracketed(node: ast.expr) -> str:
    loose = isinstance(node, (ast.BoolOp, ast.IfExp, ast.Lambda, ast.NamedExpr)) or "\n" in tree.text(node)
    return tree.operand(node) if loose and not isinstance(node, ast.Tuple) else tree.text(node)


def _can_fold(guard: ast.If | ast.IfExp, wanted: bool) -> bool:
    """Whether a branch can take the place of its `if`."""
    if isinstance(guard, ast.IfExp):
        return True
    chained = any(tree.text(s).startswith("elif") for s in (guard, *([] if wanted else guard.orelse[:1])))
    strings = (n for n in ast.walk(guard) if isinstance(n, (ast.Constant, ast.JoinedStr)))
    return not chained and all(string.lineno == string.end_lineno for string in strings)


def _fold(edit: Editor, branches: Branches) -> None:
    """Put the GPU's branch in the place of a test that asks nothing else."""
    guard, wanted = branches.guard, branches.wanted
    if not _can_fold(guard, wanted):
        equalise(edit, branches)
        edit.replace(guard.test, str(wanted))
        return
    if not branches.only_places.is_yes and branches.merged is not None:
        _overwrite(edit, [guard, *branches.rest], branches.merged)
        return
    edit.require(branches.only_places)
    if isinstance(guard, ast.IfExp):
        edit.replace(guard, _bracketed(guard.body if wanted else guard.orelse))
    elif branch := guard.body if wanted else guard.orelse:
        text, outer, inner = tree.cell_of(guard).text, *map(layout.indentation, (guard, branch[0]))
        start = tree.span(branch[0])[0]
        header_end = tree.span(guard.test)[1] if wanted else layout.line_end(guard.body[-1])
        comments = re.findall(r"#[^\r\n]*", text[header_end:start])
        code = text[start : layout.line_end(branch[-1])].replace(f"\n{inner}", f"\n{outer}")
        # After a `return`, what follows was the way for the CPU and can no longer run.
        last = tree.block_of(guard)[-1] if isinstance(branch[-1], ast.Return) else guard
        edit.splice(guard, tree.span(guard)[0], layout.line_end(last), f"\n{outer}".join([*comments, code]))
    else:
        edit.supersede(guard, branches.only_places)


def _overwrite(edit: Editor, nodes: Sequence[ast.AST], lines: list[str]) -> None:
    first, code = nodes[0], "\n".join(lines)
    if QUESTION in code:
        code = code.replace(QUESTION, edit.name(QUESTION, first))
    edit.replace(first, code)
    if isinstance(first, ast.stmt):  # its comment is in the new lines
        edit.splice(first, tree.span(first)[1], layout.line_end(first), "")
    edit.edits += layout.removal([node for node in nodes[1:] if isinstance(node, ast.stmt)])


def _tests_out_of_reach(evidence: Evidence, flags: list[ast.expr]) -> Iterator[tuple[ast.expr, bool]]:
    """Tests of these flags in code that is not being ported, which must go on as it ran."""
    if not flags:
        return
    program, reached = placement.of_every_cell(evidence).program, set(evidence.program.statements)
    for guard in program.nodes(ast.If, ast.IfExp):
        test = guard.test  # type: ignore[attr-defined]
        if (
            tree.top_statement(guard) not in reached
            and (now := gpu.outcome(program, test, False)) is not None
        ):
            yield from [(test, bool(now))] if {*gpu.questions(program, test)} & {*flags} else []


def _set_flags(branches: Branches, flags: list[ast.expr]) -> Undo:
    """In the variables that guards of moves read. Those that a flag has decided stay as they are."""
    program, undos = branches.program, []
    for node in (n for n in branches.relevant if isinstance(n, (ast.Name, ast.Attribute, ast.Subscript))):
        old, new = (gpu.outcome(program, node, has_gpu) for has_gpu in (False, True))
        if isinstance(new, int) and {*gpu.questions(program, node)} & {*flags}:
            held = _variables(branches.evidence, node)
            undos += [v.set(new) for v in held if isinstance(v.read(), int) and v.read() == old]
    return moves.together(undos)


def _variables(evidence: Evidence, node: ast.AST) -> list[moves.Variable]:
    """For `self.name`, the attribute of every instance."""
    if isinstance(node, ast.Attribute) and (owner := tree.class_of_self(node.value)):
        return [moves.Variable.attribute(one, node.attr) for one in evidence.instances(owner)]
    return list(filter(None, [evidence.variable(node)]))
