"""Gives a notebook misleading names and comments. They may help to find a fault, but no result may rest on them."""

import ast
import builtins
import random
import re
from dataclasses import replace

from .generator import SHARED, Notebook

_TELLING = sorted(
    {"self", "writer", "logger", "scheduler", "scaler", "loader", "criterion"}.union(*SHARED.values())
)


_COMMENTS = (
    "model.cuda()  # on a GPU, or device = 'cpu'",
    "w = w.detach().cpu().numpy()",
    "import torch_xla; torch_xla.sync(); xm.mark_step(); use_spmd()",
    "if hasattr(x, 'to') and isinstance(x, torch.FloatTensor): x = x.to(device, dtype)",
    "for p in model.parameters(): p.data.view(-1)[:1] = 0",
    "setattr(vars(self), '__dict__', None); global weights",
    "nn.Parameter(w, requires_grad=True); register_buffer, set_rng_state, register_hook",
    "for i in range(3): x.split(2); os.environ; multiprocessing; random",
)


def misleading(notebook: Notebook, seed: int) -> Notebook:
    rng = random.Random(seed)
    sources = [text for cell in notebook.cells for text in (cell.source, cell.oracle)]
    variables, fixed = _names([node for text in sources for node in ast.walk(ast.parse(text))])
    spellings = sorted({*variables, *_TELLING} - fixed)
    names = dict(zip(variables, rng.sample(spellings, len(variables)), strict=True))
    comment = " ".join(rng.sample(_COMMENTS, rng.randrange(4)))

    def reworded(source: str) -> str:
        code = _renamed(source, names)
        return re.sub(r"(?m)(?<=\S)$", f"  # {comment}", code) if comment and '"""' not in code else code

    cells = [replace(c, source=reworded(c.source), oracle=reworded(c.oracle)) for c in notebook.cells]
    return replace(
        notebook,
        cells=tuple(cells),
        model=names.get(notebook.model, notebook.model),
        ignored=tuple(re.sub(r"^\w+", lambda m: names.get(m[0], m[0]), path) for path in notebook.ignored),
    )


def _names(nodes: list[ast.AST]) -> tuple[list[str], set[str]]:
    """The variables, and the names that must stay, since a keyword, a string or a definition may refer to them."""
    variables, fixed = set(), set(dir(builtins))
    for node in nodes:
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                variables.add(name)
            case ast.ClassDef(name=name, body=body):
                fields = (
                    part for line in body if not isinstance(line, ast.FunctionDef) for part in ast.walk(line)
                )
                fixed |= {name, *(part.id for part in fields if isinstance(part, ast.Name))}
            case ast.alias():
                fixed.add(node.asname or node.name.partition(".")[0])
            case ast.keyword(arg=name) | ast.Constant(value=str(name)) | ast.AST(name=name):
                fixed.add(name)
    return sorted(name for name in variables - fixed if name[0] != "_"), fixed


def _renamed(source: str, names: dict[str, str]) -> str:
    module = ast.parse(source)
    for node in ast.walk(module):
        match node:
            case ast.Name():
                node.id = names.get(node.id, node.id)
            case ast.arg():
                node.arg = names.get(node.arg, node.arg)
            case ast.Global() | ast.Nonlocal():
                node.names = [names.get(name, name) for name in node.names]
    return ast.unparse(module)
