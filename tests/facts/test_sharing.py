import ast

import pytest

from portnb.facts import sharing
from portnb.source import tree

SETUP = """
    model = nn.Linear(3, 2)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    array = np.zeros((2, 3), dtype=np.float32)
    x, counts, kept = torch.from_numpy(array), torch.zeros(2, 3), []
    loader = torch.utils.data.DataLoader(torch.ones(4, 3))
    def halve(values):
        values /= 2
"""
LOOP = "for _ in range(3):\n    "


def marked(statements, kind=ast.expr):
    """The expression in double brackets."""
    nodes = (node for statement in statements for node in ast.walk(statement) if isinstance(node, kind))
    return next(n for n in nodes if tree.cell_of(n).text.startswith(" ))", tree.span(n)[1]))


@pytest.mark.parametrize(
    "code",
    [
        LOOP + "array[:] = 1\n    model((( x )))",
        "((x + 1 )).add_(1)",
        "def run(net, rows):\n    return net((( rows ))) + rows.sum()\nrun(model, *[x])",
        "w = ((model.weight.detach() )).numpy()\nprint(w)",
        LOOP + "opt.step()\n    w = ((model.weight.detach() )).numpy()\n    print(w.sum())",
        LOOP + "out = model(x)\n    out += 1\n    kept.append(((out.detach() )).numpy())",
        LOOP + "opt.step()\n    kept.append(((model.weight.detach() )).numpy().copy())",
        LOOP + "opt.step()\n    array[:] = ((model.weight.detach() )).numpy()",
        "def f():\n    out = model(x)\n    w = ((out.detach() )).numpy()\n    w[0] = 0\n    return w\nf()",
        "w = ((model.weight.detach() )).numpy()\nmodel.eval()\nprint(w)",
    ],
)
def test_a_copy_that_nothing_tells_from_its_source(notebook, code):
    evidence, statements = notebook(SETUP, code)
    assert (answer := sharing.can_copy(evidence, marked(statements))).is_yes, answer


@pytest.mark.parametrize(
    "code",
    [
        "((counts[0] )).add_(1)",
        "def run(times, rows):\n    halve(rows)\nrun(1, *[(( counts ))])",
        "halve((( counts )))",
        "torch.add(x, x, out=(( counts )))",
        "w = ((model.weight.data )).numpy()\nw[w < 0] = 0",
        "((model.weight.grad )).numpy()[0] = 0",
        "y = (( x ))\n" + LOOP + "array[:] = 1\n    model(y)",
        "w = ((model.weight.detach() )).numpy()\nopt.step()",
        LOOP + "opt.step()\n    kept.append(((model.weight.detach() )).numpy())",
        "def view(t):\n    return (( t )).numpy()\nw = view(counts)\nw += 1",
        "import imaging\nimaging.draw((( counts )).numpy())\nprint(counts)",
    ],
)
def test_a_copy_that_would_part_from_its_source(notebook, code):
    evidence, statements = notebook(SETUP, code)
    assert not sharing.can_copy(evidence, marked(statements)).is_yes


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("for row in loader:\n    model((( row )))\n    row /= 2", True),
        ("for row in counts:\n    model((( row )))", True),
        ("for row in counts:\n    model((( row )))\n    row /= 2", False),
        ("for row in [x]:\n    model((( row )))\n    array[:] = 1\n    model(row)", False),
    ],
)
def test_a_variable_takes_a_copy_unless_a_write_would_be_lost(notebook, code, expected):
    evidence, statements = notebook(SETUP, code)
    assert sharing.can_rebind(evidence, marked(statements, ast.Name)).is_yes == expected


@pytest.mark.parametrize("notebook", ["live"], indirect=True)
def test_live_holders_and_views_are_found(notebook):
    setup = SETUP + "    clip = (lambda held: lambda: held)(list(model.parameters()))\n"
    evidence, _ = notebook(setup, "pass")
    model, x, counts = (evidence.namespace[name] for name in ("model", "x", "counts"))
    assert sharing.holders(evidence, list(model.parameters())) == ["clip"]
    assert "`array`" in sharing.has_views(evidence, [x]).reason
    assert sharing.has_views(evidence, [counts, *model.parameters()]).is_no
