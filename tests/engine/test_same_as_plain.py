"""Python that the instrumenter has to get right: each cell gives what it gives without portnb."""

import pytest

pytestmark = pytest.mark.no_device

CELLS = {
    "a late future import": "import os\nfrom __future__ import annotations\ndef f(x: Nope): pass\nf.__annotations__",
    "global at top level": "count = 1\nglobal count\ncount += 1\ncount",
    "return in an async generator": """
        async def numbers():
            for n in range(5):
                if n == 2:
                    return
                yield n
        [n async for n in numbers()]
    """,
    "a long elif chain": "def name(n):\n    if n < 0: return -1\n"
    + "".join(f"    elif n == {n}: return {n * n}\n" for n in range(30))
    + "name(28)",
    "deep nesting": "".join(f"{' ' * n}for i{n} in [{n}]:\n" for n in range(11))
    + " " * 11
    + "got = i10\ngot",
    "match, walrus and except*": """
        def f(x):
            match x:
                case [a, *rest] if (n := len(rest)) > 1:
                    try:
                        raise ExceptionGroup("", [KeyError(a)])
                    except* KeyError as group:
                        n += len(group.exceptions)
                    return n
        f([1, 2, 3])
    """,
    "classes, closures and send": """
        import dataclasses, pickle
        @dataclasses.dataclass
        class Point:
            "A point."
            x: int = abs(-1)
            def total(self):
                "Adds up."
                n = self.x
                def add(k):
                    nonlocal n
                    n += k
                while (k := (yield n)) is not None:
                    add(k)
        adder = pickle.loads(pickle.dumps(Point())).total()
        next(adder), adder.send(4), Point.__doc__, Point.total.__doc__
    """,
    "shell lines in a function": """
        def echo(words):
            for word in words:
                got = %sx echo {word}
                yield got[0]
        list(echo("ab"))
    """,
}


@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_a_cell_gives_the_same_value(nb, cell):
    result = nb.port(cell)
    assert result.status == "clean" and result.value == nb.run(cell).value is not None


def test_a_helper_that_changed_on_disk_runs_as_it_was_imported(nb):
    (nb.folder / "tools.py").write_text("def scale(x):\n    return x * 2\n")
    nb.run("import tools")
    (nb.folder / "tools.py").write_text("def scale(x):\n    return x + 2\n")
    assert nb.port("tools.scale(5)").value == "10"


MODEL = """
import cloudpickle, subprocess, sys
class Model:
    def predict(self, xs):
        for x in xs:
            yield (lambda: abs(x) * 2 + len(str(x).strip()))()
def loads(data):
    code = "import sys, pickle; sys.modules['portnb'] = None; print(*pickle.load(sys.stdin.buffer).predict([-1]))"
    return subprocess.run([sys.executable, "-c", code], input=data, capture_output=True).stdout
"""


def test_a_model_pickled_by_value_holds_nothing_of_portnb(nb):
    pytest.importorskip("cloudpickle")
    nb.run(MODEL)
    nb.port("own = cloudpickle.dumps(Model())\nby_library = getattr(cloudpickle, 'dumps')(Model())")
    nb.run("assert b'portnb' not in own and loads(own) == loads(by_library) == b'4\\n'")


def test_only_the_statement_that_is_too_deep_runs_unread(nb):
    terms = " + ".join(["a"] * 400)
    result = nb.port(
        f"a = 1\ndef f(b):\n    c = {terms}\n    return c / b\nd = (\n{terms}\n)\nf(0)", fails=True
    )
    assert len([note for note in result.report["notes"] if "too deeply" in note]) == 2
    assert "----> 5" in result.output and "ZeroDivisionError" in result.error
    assert nb.port(f"d + {terms}").value == "800"
    assert nb.attempt(f"%%port_tpu\ne = 1; {terms}").value == "400"


def test_endless_recursion_is_the_users_own_error(nb):
    result = nb.port("def f(x):\n    return f(x or x.to('xla')) + 1\nf(1)", fails=True)
    assert result.error.startswith("RecursionError") and "portnb/" not in result.output
