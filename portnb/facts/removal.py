"""Can this code go? Only if it does nothing but talk to an absent accelerator or its tools."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from portnb.facts import effects, gpu, library, placement
from portnb.facts.answer import Answer, every, no
from portnb.facts.evidence import Evidence
from portnb.facts.interpreter import in_order
from portnb.source import flow, scopes, tree
from portnb.source.program import Program


def is_removable(evidence: Evidence, code: Sequence[ast.AST]) -> Answer:
    """For statements or arguments that go together. Messages and exits may go with a call of the tools."""
    return every(_objections(evidence, code, is_aside=False))


def is_aside(evidence: Evidence, statement: ast.stmt) -> Answer:
    """The same for a statement that runs only with a GPU, or only without, where any message is about that."""
    return every(_objections(evidence, [statement], is_aside=True))


def _objections(evidence: Evidence, code: Sequence[ast.AST], is_aside: bool) -> Iterator[Answer]:
    program = evidence.program
    nodes = [node for piece in code for node in in_order(piece)]
    excused = {node for node in nodes if _is_tooling(program, node, code)}
    tests = [node.test for node in nodes if isinstance(node, (ast.If, ast.Assert))]
    if _asks_xrt(code):  # it reached the TPU over HTTP
        excused.update(n for n in nodes if library.HTTP.fullmatch(program.called(n) or tree.method_name(n)))
    if excused or is_aside or any(gpu.questions(program, test) for test in tests):
        for node in nodes:
            if isinstance(node, (ast.Raise, ast.Assert)) or library.REMARKS.fullmatch(program.called(node)):
                excused.add(node)
                if not isinstance(node, ast.Raise):
                    yield from _lost_values(program, getattr(node, "test", node), code, excused)
    found = effects.of_nodes(evidence, [node for node in nodes if node not in excused])
    yield found.only("bind")
    bound = found.names("bind")
    for name in placement.of_every_cell(evidence).program.nodes(ast.Name) if bound else ():
        is_read = isinstance(name.ctx, ast.Load) or isinstance(tree.parent(name), ast.AugAssign)
        bindings = program.bindings(name.id, name) if name.id in bound and is_read else []
        if not _is_in(code, name) and any(_is_in(code, binding) for binding in bindings):
            yield no(f"`{tree.brief(tree.statement_of(name))}` reads `{name.id}`")


def _asks_xrt(code: Sequence[ast.AST]) -> bool:
    return any(library.XRT_SETTINGS.search(tree.text(piece)) for piece in code)


def _is_in(code: Sequence[ast.AST], node: ast.AST) -> bool:
    return any(tree.contains(piece, node) for piece in code)


def _lost_values(
    program: Program, message: ast.AST, code: Sequence[ast.AST], tooling: set[ast.AST]
) -> Iterator[Answer]:
    """A message or a check may be about the device and its flags, and about nothing else."""
    for name in ast.walk(message):
        if not isinstance(name, ast.Name) or program.qualified(name):
            continue
        around = [part for part in (name, *tree.ancestors(name)) if isinstance(part, ast.expr)]
        asks = (part in tooling and not library.REMARKS.fullmatch(program.called(part)) for part in around)
        if not any(asks) and not any(_is_about_device(program, part, code) for part in around):
            yield no(f"`{tree.brief(message)}` is also about `{name.id}`")


def _is_about_device(program: Program, node: ast.expr, code: Sequence[ast.AST]) -> bool:
    return isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) and bool(
        placement.device_kinds(program, node)
        or gpu.questions(program, node)
        or all(
            origin is not node and _is_in(code, origin) or _is_tooling(program, origin, code)
            for origin in flow.origins(program, node)
        )
    )


def _is_tooling(program: Program, node: ast.AST, code: Sequence[ast.AST]) -> bool:
    if isinstance(node, (ast.Import, ast.ImportFrom)):  # it fails, so it binds nothing
        return all(library.ABSENT_PACKAGES.match(scopes.loaded(alias)) for alias in node.names)
    if isinstance(node, ast.Expr) and (line := tree.cell_of(node).escaped.get(node.lineno)):
        scripts = re.findall(r"\s-[oO]\s+(\S+\.py)", tree.cell_of(node).text)
        commands = filter(str.strip, re.split(r"&&|;", expanded(program, line.split(" #")[0], node)))
        return all(library.SETUP_COMMANDS.search(c) or {*c.split()} & {*scripts} for c in commands)
    if isinstance(node, (ast.Subscript, ast.Call)) and "environ" in tree.text(node):
        key = node.slice if isinstance(node, ast.Subscript) else tree.argument(node, 0)
        if library.XRT_SETTINGS.fullmatch(str(tree.constant(key))):
            return True
    target = node.func if isinstance(node, ast.Call) else node
    is_used = isinstance(node, ast.Call) or isinstance(getattr(node, "ctx", None), ast.Store)
    if not (is_used and isinstance(target, (ast.Name, ast.Attribute)) and (root := tree.root_name(target))):
        return False
    # An earlier fix may have taken the import out.
    module = program.qualified(root) or program.original.meaning(root.id, root)
    dotted = module + ast.unparse(target).removeprefix(root.id) if module else f".{tree.method_name(node)}"
    return bool(library.ACCELERATOR_TOOLS.fullmatch(dotted))


def expanded(program: Program, words: str, at: ast.AST) -> str:
    """Shell words, with each `$NAME` and `{NAME}` replaced by the text that is assigned to it."""

    def assigned(match: re.Match[str]) -> str:
        binding = next(iter(program.bindings(match[1], at)), None)
        parts = tree.all_nodes(tree.statement_of(binding)) if isinstance(binding, ast.Name) else ()
        return "".join(str(part.value) for part in parts if isinstance(part, ast.Constant)) or match[0]

    return re.sub(r"(?:\$\{?|\{)(\w+)\}?", assigned, words)
