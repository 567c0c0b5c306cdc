"""The device and sync calls are not those of the `--target`.

TorchTPU has a device of its own, runs eagerly, and waits through `torch.accelerator`.

    -device = torch_xla.device()
    +device = torch.device("tpu")
    -torch_xla.sync()
    -torch_xla.sync(wait=True)
    +torch.accelerator.synchronize()

The fix is offered, after the cell has run: the new code runs only on the target, and was not tried there.
"""

from __future__ import annotations

import ast

from portnb.facts import placement
from portnb.facts.device_choices import choices
from portnb.rules import Editor, Evidence, Findings, on_end, on_source
from portnb.source import tree
from portnb.targets import table

SOURCES = ("https://github.com/google-pytorch/torch_tpu",)
Change = tuple[ast.AST, str]  # a node, and a sentence on what becomes of it


@on_source(needs="target")
def read_in_source(evidence: Evidence) -> Findings:
    if evidence.namespace is None:
        yield from device_calls(evidence)


@on_end(needs="target", phase="explanation")
def device_calls(evidence: Evidence) -> Findings:
    target, edit = table.load(evidence.options.target), Editor(evidence)
    changes = _devices(edit, target.device) if target.device else []
    changes += _calls(edit, target, [node for node, _ in changes])
    if not changes:
        return
    changes.sort(key=lambda change: evidence.program.order(change[0]))
    here = next((n for n, _ in changes if tree.cell_of(n).key == evidence.program.cell.key), changes[0][0])
    cause = " ".join(dict.fromkeys(sentence for _, sentence in changes))
    risk = f"The new code runs only where {target.title} is installed. It was {table.CAVEAT}."
    fix = edit.offer(f"Use {target.title}'s device and sync calls.", risk)
    yield evidence.finding(here, f"{target.title} has its own device and sync calls", cause, fix)


def _spelled(edit: Editor, code: str, at: ast.AST) -> str:
    dotted, bracket, rest = code.partition("(")
    return edit.name(dotted, at) + bracket + rest


def _devices(edit: Editor, device: str) -> list[Change]:
    program = edit.program
    places = [(choice.node, choice.statement, choice.also) for choice in choices(program)]
    for node in program.nodes(ast.Constant):
        around = tree.parent(node)
        if placement.device_text(node) == "xla" and not isinstance(around, ast.Compare):
            places.append((around if around and program.called(around) == "torch.device" else node, "{}", ()))
    changes = []
    for place, statement, fallbacks in places:
        edit.replace(place, statement.replace("{}", _spelled(edit, device, place)))
        for fallback in fallbacks:
            edit.remove(fallback)
        changes.append((place, f"The device becomes `{device}`."))
    return changes


def _calls(edit: Editor, target: table.Table, replaced: list[ast.AST]) -> list[Change]:
    changes: list[Change] = []
    for mention in edit.program.references(*{name for s in target.spellings for name in s.names}):
        if any(tree.contains(outer, mention) for outer in replaced):
            continue
        call, name = tree.call_of(mention), edit.program.qualified(mention)
        words = {word.arg: word for word in call.keywords if word.arg} if call else {}
        given = {key: tree.constant(word.value) for key, word in words.items()}
        fitting = [s for s in target.spellings if name in s.names and all(c.holds(given) for c in s.when)]
        if not fitting:
            continue
        first, shown = fitting[0], f"`{tree.brief(call or mention)}`"
        dropped = [words[key] for spelling in fitting for key in spelling.drop if key in words]
        if call and dropped:
            edit.drop_arguments(call, *dropped)
            changes.append((mention, f"{shown} loses {' and '.join(f'`{word.arg}`' for word in dropped)}."))
        if first.callee:
            edit.replace(mention, _spelled(edit, first.callee, mention))
            changes.append((mention, f"`{tree.brief(mention)}` becomes `{first.callee}`."))
        elif call and first.becomes:
            edit.replace(call, _spelled(edit, first.becomes, call))
            changes.append((mention, f"{shown} becomes `{first.becomes}`."))
        elif call and not first.drop and isinstance(tree.parent(call), ast.Expr):
            edit.remove(tree.statement_of(call))
            changes.append((mention, f"{shown} has no counterpart, and is not needed."))
    return changes
