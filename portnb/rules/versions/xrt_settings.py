"""The notebook looks for the TPU's network address, as Colab's did under XRT.

XRT reached the TPU on another machine, through `COLAB_TPU_ADDR` and `XRT_TPU_CONFIG`. Today the TPU is
attached to this one and neither is set. So a check of them fails, or quietly sends the work to the CPU.

    -assert os.environ["COLAB_TPU_ADDR"], "Choose a TPU runtime"
    -os.environ["XRT_TPU_CONFIG"] = "tpu_worker;0;" + os.environ["COLAB_TPU_ADDR"]
    -if "COLAB_TPU_ADDR" in os.environ:
    +if importlib.util.find_spec("torch_xla") is not None:

Lines that only build, print or call that address go with it. No address is made up.

The fix is safe: today's runtime reads none of these. Where other code needs the address, there is no fix.
"""

from __future__ import annotations

import ast
import re

from portnb.facts import removal
from portnb.facts.library import XRT_SETTINGS
from portnb.live import moves
from portnb.rules import Editor, Evidence, Findings, on_source
from portnb.source import flow, tree
from portnb.source.program import Program

MESSAGES = (r"KeyError: '(COLAB_TPU_ADDR|XRT_\w+|TPU_NAME)'", "Missing XLA configuration")
SOURCES = ("https://github.com/pytorch/xla/issues/6568", "https://github.com/pytorch/xla/pull/5240")
_TITLE = "The TPU no longer has an address"


@on_source(phase="versions", after="xrt-install")
def xrt_settings(evidence: Evidence) -> Findings:
    program = evidence.program
    constants = (node for node in program.nodes(ast.Constant) if isinstance(node.value, str))
    uses = [use for c in constants if XRT_SETTINGS.fullmatch(str(c.value)) and (use := _use(program, c))]
    if not uses or _is_set_by_hand(uses):
        return
    for use in uses:
        if program.has_run(use) or flow.is_guarded(program, use, "KeyError", "AssertionError"):
            continue
        name = next(XRT_SETTINGS.finditer(tree.text(use)))[0]
        if name == "TPU_NAME" and (isinstance(use, ast.Call) or not program.mentions("torch_xla|XRT_")):
            continue
        cause = (
            f"`{name}` belonged to XRT, which reached the TPU over the network. Today's runtime does not "
            "set or read it."
        )
        edit = Editor(evidence)
        statement = tree.statement_of(use)
        if not isinstance(statement, ast.Assert) and (_is_test(use) or _is_flag(program, use)):
            if _is_about_xla(program, use):
                _ask_for_package(edit, use)
                yield evidence.finding(use, _TITLE, cause, edit.fix("Ask whether torch-xla is there."))
        elif _is_behind_test(program, use) or (
            isinstance(use, ast.Call) and not isinstance(statement, ast.Assert)
        ):
            continue  # it never runs, or it cannot fail
        elif not removal.is_removable(evidence, dead := _dependents(program, statement)).is_yes:
            if isinstance(use, ast.Subscript):
                yield evidence.finding(use, _TITLE, f"{cause} Remove the code that needs the address.")
        else:
            for statement in dead:
                edit.remove(statement)
            yield evidence.finding(use, _TITLE, cause, edit.fix("Remove the XRT set-up."))


def _use(program: Program, key: ast.Constant) -> ast.expr | None:
    """The expression that reads, tests or sets an environment variable of this name."""
    around = tree.parent(key)
    if isinstance(around, ast.Subscript) and program.qualified(around.value) == "os.environ":
        return around
    if isinstance(around, ast.Call) and re.fullmatch(r"os\.(getenv|environ\.get)", program.called(around)):
        return around
    if isinstance(around, ast.Compare) and isinstance(around.ops[0], (ast.In, ast.NotIn)):
        names = map(program.qualified, ast.walk(around.comparators[0]))
        return around if "os.environ" in names else None
    return None


def _is_set_by_hand(uses: list[ast.expr]) -> bool:
    """`TPU_NAME` is also an ordinary variable, which a user may set."""
    return any(
        isinstance(getattr(use, "ctx", None), ast.Store) and "TPU_NAME" in tree.text(use) for use in uses
    )


def _is_test(use: ast.expr) -> bool:
    node: ast.AST = use
    while isinstance(around := tree.parent(node), (ast.UnaryOp, ast.BoolOp)):
        node = around
    is_bool = isinstance(around, ast.Call) and tree.text(around.func) == "bool"
    return (
        isinstance(use, ast.Compare)
        or is_bool
        or bool(_none_check(use))
        or getattr(around, "test", None) is node
    )


def _is_flag(program: Program, use: ast.expr) -> bool:
    """`on_tpu = os.getenv(...)`, where the variable is only tested."""
    target = moves.target_of(use)
    if not (isinstance(use, ast.Call) and isinstance(target, ast.Name)):
        return False
    reads = (n for n in program.nodes(ast.Name) if n.id == target.id and isinstance(n.ctx, ast.Load))
    return all(map(_is_test, reads))


def _none_check(use: ast.expr) -> ast.Compare | None:
    around = tree.parent(use)
    return around if isinstance(around, ast.Compare) and tree.text(around.comparators[0]) == "None" else None


def _is_about_xla(program: Program, test: ast.expr) -> bool:
    """A test that guards TensorFlow's or JAX's set-up is right to be false."""
    statement = tree.statement_of(test)
    code = tree.text(statement)
    if re.search(r"\b(tf|tensorflow|jax)\b", code):
        return False
    own = re.search(r"xla(?![a-z])|\braise\b|\bexit\b", code) is not None
    return own or program.mentions("torch_xla")


def _is_behind_test(program: Program, use: ast.expr) -> bool:
    branches = (around for around in tree.ancestors(use) if isinstance(around, (ast.If, ast.IfExp)))
    return any(
        XRT_SETTINGS.search(tree.text(b.test)) and not _is_about_xla(program, b.test) for b in branches
    )


def _ask_for_package(edit: Editor, use: ast.expr) -> None:
    test = _none_check(use) or use
    absent = isinstance(test, ast.Compare) and isinstance(test.ops[0], (ast.NotIn, ast.Is, ast.Eq))
    edit.need("import importlib.util", use)
    edit.replace(test, f'importlib.util.find_spec("torch_xla") is {"" if absent else "not "}None')


def _dependents(program: Program, first: ast.stmt) -> list[ast.stmt]:
    """A statement, and the simple statements that use what it assigns."""
    dead = [first]
    for statement in dead:  # it grows
        targets = [node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store)]
        names = {target.id for target in targets if isinstance(target, ast.Name)}
        for node in program.nodes(ast.Name):
            if node.id in names and any(binding in targets for binding in program.bindings(node.id, node)):
                user = tree.statement_of(node)
                dead += [user] if user not in dead and not tree.blocks(user) else []
    return dead
