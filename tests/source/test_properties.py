"""Seeded properties of source editing: edits parse, other text stays, and porting twice changes nothing.

Cells are drawn at random from the forms that trip up text edits: CRLF, tabs, non-ASCII text before a node,
one-line compound statements, semicolons, continued lines, multi-line strings and IPython lines.
"""

import ast
import io
import itertools
import random
import tokenize

import pytest

from portnb.engine import static
from portnb.model import Options
from portnb.rules import Editor, Evidence
from portnb.source import tree
from portnb.source.cell import Cell
from portnb.source.ledger import Ledger
from portnb.source.masking import mask, split_lines

SEEDS = range(300)
VALUES = [
    "1",
    "'é%d' % 2",
    '"数据 # no comment"',
    "f(a, k=2)",
    "f('\u2028', (b), *c,)",
    "f(n for n in 名)",
    "f(\n    a,  # NOTE\n    k=(2),\n)",
    "f(  # NOTE\n  (a  # NOTE\n  ), b)",
    "(a\n% b\n!= c)",
    '"""text\n!not a command\n  %nor this\n"""',
    "a + \\\n  f(b)",
    "f'{f(a)} é'",
    "-a if b else f()",
]
GPU_VALUES = [
    "model.cuda()",
    "名.cuda(0).sum()",
    "f('é', x.to('cuda:0'))",
    'torch.device("cuda" if torch.cuda.is_available() else "cpu")',
    "torch.cuda.FloatTensor(\n  [1],  # NOTE\n)",
    "x.type(torch.cuda.LongTensor)",
    "f'{x.cuda()} é'",
]
GPU_STATEMENTS = [
    "torch.cuda.synchronize()",
    "torch.cuda.manual_seed_all(0)",
    "torch.cuda.empty_cache()",
    "device = 'cuda'",
    "model = torch.nn.DataParallel(model)",
    "loss.backward(); optimizer.step()",
]
ESCAPED = ["!pip install é  # it's", "%matplotlib inline", "files = !ls (", "%time f(1)", "f?", "!a \\\n  b"]
OPENINGS = ["if 名:", "for i in f(2):", "while a:", "with f() as w:", "def g(p='é'):", "class K:"]


class Writer:
    def __init__(self, seed, gpu=False):
        self.random, self.gpu, self.numbers = random.Random(seed), gpu, itertools.count()
        self.step = self.random.choice(["    ", "  ", "\t"])

    def chance(self, share):
        return self.random.random() < share

    def simple(self):
        if self.gpu and self.chance(0.3):
            return self.random.choice(GPU_STATEMENTS)
        value = self.random.choice(GPU_VALUES if self.gpu and self.chance(0.5) else VALUES)
        return self.random.choice(["v = ", "变量 = ", "", "v += "]) + value

    def line(self):
        statements = [self.simple() for _ in range(self.random.choice([1, 1, 1, 2, 3]))]
        return self.random.choice(["; ", ";"]).join(statements) + self.random.choice(
            ["", "", ";", "  # NOTE"]
        )

    def suite(self, opening, indent):
        if self.chance(0.3):
            return [f"{indent}{opening} {self.line()}"]
        return [indent + opening + self.random.choice(["", "  # NOTE"]), *self.block(indent + self.step)]

    def block(self, indent):
        lines = []
        for _ in range(self.random.randint(1, 3)):
            if self.chance(0.2):
                lines.append(self.random.choice(["", f"{indent}# NOTE", "# NOTE"]))
            if self.chance(0.15):
                lines.append(indent + self.random.choice(ESCAPED))
            elif len(indent) < 2 * len(self.step) and self.chance(0.35):
                lines += self.compound(indent)
            else:
                lines.append(indent + self.line())
        return lines

    def compound(self, indent):
        opening = self.random.choice(OPENINGS + ["with torch.inference_mode():"] * self.gpu)
        lines = [f"{indent}@f"] if opening.startswith("def") and self.chance(0.5) else []
        lines += self.suite(opening, indent)
        for clause in ("elif b:", "else:") if opening.startswith("if") else ():
            lines += self.suite(clause, indent) if self.chance(0.4) else []
        return lines

    def cell(self):
        first = self.random.choice(["", "", "", "%%time\n", "#@title é\n", "\n", "import os\n"])
        text = first + "\n".join(self.block("")) + self.random.choice(["", "\n"])
        while "NOTE" in text:
            text = text.replace("NOTE", f"注 {next(self.numbers)} (it's", 1)
        return text.replace("\n", self.random.choice(["\n", "\r\n"]))


def comments(cell):
    tokens = tokenize.generate_tokens(io.StringIO(mask(cell.text)[0], newline=None).readline)
    return [token.string for token in tokens if token.type == tokenize.COMMENT]


def assert_style_is_kept(before, after):
    assert list(after.escaped.values()) == list(before.escaped.values())
    endings = {line[len(line.rstrip("\r\n")) :] for line in after.lines}
    assert endings <= {"", before.newline}
    if before.text.startswith(("%%", "#@")):
        assert after.lines[0] == before.lines[0]


def edited(cell, make):
    ledger = Ledger([cell])
    editor = Editor(Evidence(ledger.whole(), Options()))
    make(editor)
    ((_, new),) = ledger.preview(editor.fix(""))
    return new


def statement(code):
    return ast.parse(code).body[0]


def pick(seed, kind, wanted=lambda node: True):
    """A cell, one of its nodes, and a second tree with the twin of that node, to be changed as expected."""
    writer = Writer(seed)
    while True:
        cell = Cell(writer.cell(), offset=seed % 2)
        twin = cell.parse()
        pairs = zip(ast.walk(cell.tree), ast.walk(twin), strict=True)
        found = [
            p for p in pairs if isinstance(p[0], kind) and p[0].lineno not in cell.escaped and wanted(p[0])
        ]
        if found:
            return cell, twin, *writer.random.choice(found)


def for_each_seed(check, **arguments):
    """Names the shortest cell that fails. A check adds to `seen` what a failure should show."""
    failures = []
    for seed in SEEDS:
        seen = []
        try:
            check(seed, seen, **arguments)
        except Exception as error:
            failures.append((len(repr(seen)), seed, seen, error))
    if failures:
        _, seed, seen, error = min(failures)
        raise AssertionError(f"{len(failures)} seeds fail. Seed {seed}: {seen!r}") from error


def check_masking(seed, seen):
    seen.append(text := Writer(seed).cell())
    masked, escaped = mask(text)
    cell = Cell(text)
    assert cell.parses and "".join(split_lines(text)) == text
    assert list(map(len, split_lines(masked))) == list(map(len, split_lines(text)))
    assert all(line.replace("\r", "") in ESCAPED for line in escaped.values())
    for node in ast.walk(cell.tree):
        if isinstance(node, ast.Call) and not tree.enclosing(node, ast.JoinedStr):
            assert ast.dump(ast.parse(tree.text(node), mode="eval").body) == ast.dump(node)


def test_masking_moves_no_character():
    for_each_seed(check_masking)


def check_statement_edit(seed, seen, operation):
    cell, expected, node, twin = pick(seed, ast.stmt, lambda node: not tree.text(node).startswith("elif"))
    seen += [cell.text, tree.text(node)]
    block = next(b for n in ast.walk(expected) for b in tree.blocks(n) if any(s is twin for s in b))
    index, code = block.index(twin), "if new:\n    new()"
    if operation == "remove":
        new = edited(cell, lambda editor: editor.remove(node))
        del block[index]
    elif operation == "nest":
        new = edited(cell, lambda editor: editor.nest(tree.block_of(node)[index : index + 2], "with new:"))
        outer = statement("with new: pass")
        outer.body, block[index : index + 2] = block[index : index + 2], [outer]
    else:
        new = edited(cell, lambda editor: getattr(editor, operation)(node, code))
        start, end = {"before": (0, 0), "after": (1, 1), "replace": (0, 1)}[operation]
        block[index + start : index + end] = [statement(code)]
    seen.append(new.text)
    assert without_pass(new.parse()) == without_pass(expected)
    if operation in ("before", "after", "nest"):
        assert comments(new) == comments(cell)
    if operation in ("before", "after", "nest") or not tree.blocks(node):
        assert_style_is_kept(cell, new)


def without_pass(module):
    for block in [block for node in ast.walk(module) for block in tree.blocks(node)]:
        block[:] = [item for item in block if not isinstance(item, ast.Pass)]
    return ast.dump(module)


@pytest.mark.parametrize("operation", ["before", "after", "replace", "remove", "nest"])
def test_a_statement_edit_changes_only_that_statement(operation):
    for_each_seed(check_statement_edit, operation=operation)


def check_call_edit(seed, seen, operation):
    def wanted(call):
        return bool(call.args or call.keywords) or operation != "drop"

    cell, expected, node, twin = pick(seed, ast.Call, wanted)
    seen += [cell.text, tree.text(node)]
    if operation == "keyword":
        new = edited(cell, lambda editor: editor.set_keyword(node, "k", '"new"'))
        twin.keywords = [ast.keyword("k", ast.Constant("new"))]
    elif operation == "drop":
        index = seed % len(node.args + node.keywords)
        new = edited(cell, lambda editor: editor.drop_arguments(node, (node.args + node.keywords)[index]))
        gone = (twin.args + twin.keywords)[index]
        (twin.args if gone in twin.args else twin.keywords).remove(gone)
    else:
        new = edited(cell, lambda editor: editor.append(node, ".cpu()"))
        inner = ast.Call(twin.func, twin.args, twin.keywords)
        twin.func, twin.args, twin.keywords = ast.Attribute(inner, "cpu", ast.Load()), [], []
    seen.append(new.text)
    assert ast.dump(new.parse()) == ast.dump(expected)
    start, end = tree.span(node)
    assert new.text.startswith(cell.text[:start]) and new.text.endswith(cell.text[end:])
    assert operation == "drop" or comments(new) == comments(cell)


@pytest.mark.parametrize("operation", ["keyword", "drop", "append"])
def test_a_call_edit_changes_only_that_call(operation):
    for_each_seed(check_call_edit, operation=operation)


def check_need(seed, seen, code):
    cell, expected, node, _ = pick(seed, ast.stmt)
    seen += [cell.text, tree.text(node)]
    new = edited(cell, lambda editor: editor.need(code, node))
    seen.append(new.text)
    body = [ast.dump(item) for item in new.tree.body]
    index = body.index(ast.dump(statement(code)))
    assert index <= cell.tree.body.index(tree.top_statement(node))
    assert body[:index] + body[index + 1 :] == [ast.dump(item) for item in expected.body]
    assert comments(new) == comments(cell)
    assert_style_is_kept(cell, new)


@pytest.mark.parametrize("code", ["import torch_xla", "def pasted():\n    return 1"], ids=["import", "def"])
def test_what_an_edit_needs_goes_above_it(code):
    for_each_seed(check_need, code=code)


def check_porting(seed, seen, folder):
    writer = Writer(seed, gpu=True)
    cells = [
        Cell(text, count) for count, text in enumerate(["import torch", writer.cell(), writer.cell()], 1)
    ]
    seen += [cell.text for cell in cells]
    first = static.check(cells, Options(fix="all"), folder)
    seen += [cell.text for cell in first.cells]
    assert not first.notes
    for before, after in zip(cells, first.cells, strict=True):
        assert after.parses
        assert_style_is_kept(before, after)
    second = static.check([Cell(cell.text, cell.count) for cell in first.cells], Options(fix="all"), folder)
    assert [cell.text for cell in second.cells] == [cell.text for cell in first.cells]


def test_porting_twice_changes_nothing(tmp_path):
    for_each_seed(check_porting, folder=tmp_path)


def test_a_new_argument_gets_its_own_line_where_the_others_have_one():
    cell = Cell("f(\r\n\ta,  # first\r\n)")
    new = edited(cell, lambda editor: editor.set_keyword(cell.tree.body[0].value, "k", "1"))
    assert new.text == "f(\r\n\ta,  # first\r\n\tk=1,\r\n)"
