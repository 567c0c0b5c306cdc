"""Generation feeds the model a longer sequence at each iteration, so each new token compiles a new graph.

With the tokens in a buffer of their final length, and the position given as data, one graph serves all.

    +sequence = TokenBuffer(tokens, count)
     for _ in range(count):
    -    best = lm(tokens)[:, -1].argmax(-1, keepdim=True)
    -    tokens = torch.cat([tokens, best], dim=1)
    +    best = sequence.newest(lm(sequence.padded()))[:, -1].argmax(-1, keepdim=True)
    +    sequence.append(best)
    +tokens = sequence.tokens()

The fix is unsafe, and so only offered: the model sees padding after the newest token, which changes nothing
only if it is causal. A model that returns only its last position, as nanoGPT's does, is made to return them all.
A loop that uses the sequence in other ways, or keeps a cache, is left to
`keeps-compiling`.
"""

from __future__ import annotations

import ast
import re

from portnb.facts import placement
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.rules.speed import _syncs
from portnb.rules.speed._generation import Generation, generation
from portnb.source import flow, tree

SOURCES = ("https://github.com/pytorch/xla/issues/8901",)
_RISK = "The model sees padding after the newest token, which changes its output unless it is causal."


@on_source(phase="reads", after="host-read")
def growing_sequence(evidence: Evidence) -> Findings:
    program = evidence.program
    joins = program.calls("torch.cat", "torch.concat", "torch.concatenate")
    for loop in dict.fromkeys(loop for call in joins for loop in tree.loops_around(call)[:1]):
        found = generation(evidence, loop)
        if not found or program.has_run(loop) or not placement.uses_xla(evidence):
            continue
        if _syncs.on_device(evidence, loop) and (edit := buffered(evidence, found)):
            cause = (
                f"`{found.name}` is one token longer at each iteration, so `{tree.brief(found.model)}` never "
                "has the same shape twice, and XLA compiles the model for every token."
            )
            risk = _RISK + " It returns every position, to its other callers too." * bool(
                _last_positions_in_the_model(evidence, found)
            )
            fix = edit.offer("Generate into a buffer of fixed length.", risk)
            yield evidence.finding(found.growth, "Each new token compiles anew", cause, fix)


def buffered(evidence: Evidence, found: Generation) -> Editor | None:
    loop, edit = found.loop, Editor(evidence)
    buffer, room, last = edit.fresh("sequence", loop), _room(evidence, found), _last_position(found)
    picks = _last_positions_in_the_model(evidence, found)
    if not (room and last) or loop.orelse or _carries_a_state(found):
        return None
    for pick in picks:  # the newest token is no longer the last
        if not isinstance(position := pick.slice.elts[1], ast.List):  # type: ignore[attr-defined]
            return None
        edit.replace(position, ":")
    covered: list[ast.AST] = [found.growth]
    nodes = [node for statement in loop.body for node in tree.walk(statement)]
    for node in (n for n in nodes if isinstance(n, ast.expr)):
        if any(tree.contains(done, node) for done in covered) or found.name not in tree.names_read(node):
            continue
        if (context := _context(node, found.name)) is not None and _feeds(node, found):
            edit.replace(node, f"{buffer}.padded({context})")
            covered.append(node)
        elif isinstance(node, ast.Name) and isinstance(tree.statement_of(node), ast.Return):
            edit.replace(node, f"{buffer}.tokens()")
        elif isinstance(node, ast.Name):
            return None
    if len(covered) != 2 or found.name in tree.names_read(found.token):
        return None
    if isinstance(loop, ast.While):
        edit.replace(loop.test.left, f"{buffer}.length")  # type: ignore[attr-defined]
    edit.before(loop, f"{buffer} = {edit.recipe('shapes.TokenBuffer', loop)}({found.name}, {room})")
    edit.wrap(last.value, f"{buffer}.newest(", ")")
    edit.replace(found.growth, f"{buffer}.append({tree.text(found.token)})")
    edit.after(loop, f"{found.name} = {buffer}.tokens()")
    return edit


def _room(evidence: Evidence, found: Generation) -> str:
    """How many tokens the loop adds at most."""
    loop = found.loop
    if isinstance(loop, ast.While):
        size = re.fullmatch(
            rf"({found.name}\.(?:size\(-?1\)|shape\[-?1\])) < ([\w.]+)", ast.unparse(loop.test)
        )
        return f"{size[2]} - {size[1]}" if size else ""
    iterations = loop.iter
    if (
        isinstance(iterations, ast.Call)
        and evidence.program.called(iterations).endswith(".tqdm")
        and iterations.args
    ):
        iterations = iterations.args[0]
    if not (isinstance(iterations, ast.Call) and evidence.program.called(iterations) == "range"):
        return ""
    return tree.text(iterations.args[0]) if len(iterations.args) == 1 else f"len({tree.text(iterations)})"


def _context(node: ast.expr, name: str) -> str | None:
    """ "" for the whole sequence, `n` for `tokens[:, -n:]`, and None for any other use of it."""
    if isinstance(node, ast.IfExp):
        sides = {_context(node.body, name), _context(node.orelse, name)}
        return max(filter(None, sides), default=None) if "" in sides else None
    clamped = rf"min\(([\w.]+), {name}\.(?:shape\[1\]|size\(1\))\)"  # as `slice-past-start` writes it
    match = re.fullmatch(rf"{name}(?:\[:, -(?:([\w.]+)|{clamped}):\])?", ast.unparse(node))
    return match and (match[1] or match[2] or "")


def _feeds(node: ast.expr, found: Generation) -> bool:
    """Whether an expression is given to the model and to nothing else."""
    around, call = tree.parent(node), found.model
    if tree.method_name(tree.parent(around or node)) == "to":
        around = tree.parent(tree.parent(around))  # type: ignore[arg-type]
    if isinstance(around, ast.Assign) and isinstance(target := around.targets[0], ast.Name):
        names = (n for n in tree.walk(found.loop) if isinstance(n, ast.Name) and n is not target)
        uses = [name for name in names if name.id == target.id]
        return len(uses) == 1 and _feeds(uses[0], found)
    return around is call or around in call.keywords


def _last_position(found: Generation) -> ast.Subscript | None:
    """The one `[:, -1]` that is taken of the model's output."""
    holder = tree.statement_of(found.model)
    names = tree.names_written(holder) if isinstance(holder, ast.Assign) else set()
    picks = []
    for node in tree.walk(found.loop):
        if isinstance(node, ast.Subscript) and re.match(
            r"\(?(:|0), (-1:?|\[-1\])(,|\)|$)", ast.unparse(node.slice)
        ):
            root = tree.root_name(node.value)
            if tree.contains(node.value, found.model) or (root and root.id in names):
                picks.append(node)
    return picks[0] if len(picks) == 1 else None


def _carries_a_state(found: Generation) -> bool:
    has_cache = {word.arg for word in found.model.keywords} & {"past_key_values", "use_cache"}
    return bool(
        has_cache or tree.names_written(tree.statement_of(found.model)) & tree.names_read(found.model)
    )


def _last_positions_in_the_model(evidence: Evidence, found: Generation) -> list[ast.Subscript]:
    """Where the model itself picks the last position, which padding would fill."""
    owner = tree.class_of_self(found.model.func)
    forwards = [f for f in flow.methods_named(evidence.program, "forward") if tree.parent(f) is owner]
    nodes = (
        n for function in forwards or flow.callees(evidence.program, found.model) for n in ast.walk(function)
    )
    return [
        n for n in nodes if isinstance(n, ast.Subscript) and re.match(r"\(?:, \[?-1\b", ast.unparse(n.slice))
    ]
