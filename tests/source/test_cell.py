import pytest

from portnb.source.cell import Cell


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("import xla", True),
        ("tag = 'é # xla'", True),
        ("!pip install a#xla", True),
        ("import xla (", True),
        ("x = 1  # xla", False),
        ("%ls\nx = ['é',  # xla\n  2]", False),
        ("'''\nimport xla\n'''\nx = 1", False),
        ("def f():\n    'For xla.'\n    return 1", False),
    ],
)
def test_comments_and_docstrings_are_not_code(text, expected, newline):
    assert Cell(text.replace("\n", newline), offset=1).has_code("xla") == expected
