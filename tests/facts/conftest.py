import ast
import textwrap

import pytest

from portnb.facts.evidence import Evidence
from portnb.source import scopes, tree
from portnb.source.cell import Cell
from portnb.source.program import Program

IMPORTS = "import math, sys\nimport numpy as np\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn\n"


@pytest.fixture(params=["source", "live"])
def notebook(request):
    """Gives the evidence and the statements of a cell. The cell before it has run, or is only read."""

    def make(setup, code):
        cells = [Cell(IMPORTS + textwrap.dedent(setup)), Cell(textwrap.dedent(code))]
        if request.param == "source":
            return Evidence(Program(cells, whole=True)), cells[1].tree.body
        namespace = {"__name__": "__main__"}
        exec(cells[0].text, namespace)

        def definition(live):
            if isinstance(live, type):
                return scopes.bound_in(cells[0].tree)[live.__name__][0]
            functions = (n for n in ast.walk(cells[0].tree) if isinstance(n, (*tree.FUNCTIONS, ast.Lambda)))
            return next(n for n in functions if tree.first_line(n) == live.__code__.co_firstlineno)

        evidence = Evidence(Program(cells, namespace=namespace), namespace=namespace, definition=definition)
        return evidence, cells[1].tree.body

    return make
