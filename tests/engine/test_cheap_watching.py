"""Watching costs little: large temporaries are freed, and hot code without torch goes on plainly."""

import pytest
from stand_in import RULE

from portnb.source.cell import Cell
from portnb.source.ledger import Ledger

pytestmark = pytest.mark.no_device

SETUP = """
import sys, tracemalloc, numpy as np, torch
log = []
def broken(x):
    raise RuntimeError("this is broken")
def mended(x):
    return x
def is_watched():
    "Whether the caller's statement, which must begin with `abs(0)`, has kept that value."
    return type(sys._getframe(1).f_locals.get("_portnb_0", None)) is int
"""


@pytest.fixture
def nb(nb):
    nb.run(RULE)
    nb.run(SETUP)
    return nb


@pytest.mark.parametrize(
    "expression",
    [
        "(raw.astype('float32') / 255 - 0.5) / 0.25",
        "np.sqrt(np.abs(np.exp(np.negative(raw, dtype='float32')))).reshape(-1).copy()",
        "(raw * 2.0 - raw.mean()) / raw.max(initial=1)",
        "len(np.sqrt(raw + 1.0).copy().copy()), len(np.sqrt(raw + 2.0).copy()), 1 + abs(0 or 1 or raw.sum())",
    ],
)
def test_temporaries_are_freed_when_python_would_free_them(nb, expression):
    nb.run(f"raw = np.ones(2_000_000, np.uint8)\ndef work():\n    return {expression}")
    for statement in (f"X = {expression}", "X = work()"):
        cell = f"tracemalloc.start()\n{statement}\npeak = tracemalloc.get_traced_memory()[1]\ntracemalloc.stop()\npeak"
        assert int(nb.port(cell).value) < int(nb.run(cell).value) + 1_000_000


def test_a_freed_value_is_never_reused_and_its_call_never_repeated(nb):
    nb.run("stream = iter([np.zeros(10**6), np.ones(10**6), np.full(10**6, 2)])\nfirst = np.ones(1)")
    nb.port("got = next(stream).sum() + broken(5)")  # the sum is kept
    nb.run("assert got == 5")
    # A fix edits the sum too, and the array under it is gone. The cell may stop, but not take another array.
    nb.port("got = np.sum(next(stream) if got else broken(first)) + broken(1)", fails=None)
    nb.run("assert next(stream)[0] == 2")


def test_the_value_of_a_property_is_among_the_finished_parts(nb):
    nb.run("""
        class Feed:
            stored = 1
            computed = property(lambda self: 2)
        feed, seen = Feed(), {}
        def look(evidence):
            seen.update({ast.unparse(part): value for part, value in evidence.stack[0].values.items()})
            return []
        import dataclasses
        triggers = (dataclasses.replace(trigger, function=look),)
        registry.all_rules()["stand-in"] = registry.Rule("stand-in", "tests", "", triggers)
        registry.stages.cache_clear()
    """)
    nb.port("broken([feed.stored, feed.computed])", fails=True)
    nb.run("assert seen == {'feed.computed': 2}, seen")


LOOPS = {
    "for": "for i in range(100):\n    got = abs(0) or is_watched()\n    EXTRA",
    "while": "i = 0\nwhile (i := i + 1) < 100:\n    got = abs(0) or is_watched()\n    EXTRA",
    "function": "def f(i):\n    got = abs(0) or is_watched()\n    EXTRA\n    return got\n"
    "got = [f(i) for i in range(100)][-1]",
}


@pytest.mark.parametrize("code", LOOPS.values(), ids=LOOPS)
def test_hot_code_goes_on_plainly_unless_it_can_reach_torch(nb, code):
    nb.run("""
        class Holder(torch.nn.Module):
            names, tensors = ["a"], [{"a": torch.ones(1)}]
        holder = Holder()
        def late():
            return torch.ones(1)
    """)
    for extra, watched in [
        ("np.add(i, len(holder.names))", False),
        ("try: {}[i]\n    except KeyError as error: str(error)", False),
        ("len(holder.tensors)", True),
        ("i > 500 and late()", True),
        ("i > 500 and not_yet_defined", True),
    ]:
        assert nb.port(code.replace("EXTRA", extra) + "\ngot").value == str(watched), extra


def test_a_plain_function_is_watched_again_in_the_next_statement(nb):
    nb.port("""
        def work(x):
            log.append(x)
            return broken(x) if x < 0 else x
        total = sum(map(work, range(100)))
        got = work(-1)
    """)
    nb.run("assert got == -1 and log == [*range(100), -1]")


@pytest.mark.parametrize("head", ["for i in range(100):", "while (i := i + 1) < 100:"])
def test_an_error_in_a_plain_loop_repeats_nothing(nb, head):
    loop = f"    i = -1\n    {head}\n        log.append(i) or (i == 90 and broken(i))"
    for cell in (f"if True:\n{loop}", f"def work():\n{loop}\nwork()"):
        nb.run("log.clear()")
        assert nb.port(cell, fails=True).status == "offered"
        nb.run("assert log == list(range(91)), log")


def test_a_loop_with_a_fix_keeps_it_when_it_is_hot(nb):
    nb.port("for i in range(200):\n    log.append(broken(i))")
    nb.run("assert log == list(range(200))")


def test_hot_loops_keep_their_control_flow(nb):
    cell = """
        class Restarts:
            def __iter__(self):
                self.n = 0
                return self
            def __next__(self):
                self.n += 1
                if self.n > 150:
                    raise StopIteration
                return self.n
        def numbers():
            for n in Restarts():
                if n % 7 == 0:
                    continue
                while n > 100:
                    n -= 9
                    if n % 5 == 0:
                        break
                yield (lambda: n)()
            else:
                yield -1
        got = []
        for n in numbers():
            for k in range(3):
                if (n + k) % 4 == 0:
                    break
            else:
                got.append(n)
        got
    """
    assert nb.port(cell).value == nb.run(cell).value


def test_an_error_that_the_user_catches_is_looked_at_once(nb):
    nb.run("""
        from portnb.runtime import handlers
        looks, find = [], handlers.handler_of
        handlers.handler_of = lambda *arguments: looks.append(1) or find(*arguments)
    """)
    result = nb.port("""
        for i in range(200):
            try:
                broken(torch.ones(1))
            except RuntimeError:
                log.append(i)
    """)
    assert result.status == "clean"
    nb.run("assert len(log) == 200 and len(looks) < 5, len(looks)")


def test_what_is_in_reach_does_not_grow_with_repeated_cells():
    ledger, sizes = Ledger([Cell("model = make()")]), []
    for number in range(30):
        ledger.add(Cell(f"model.train()\nrate = {number}"))
        ledger.add(cell := Cell("for x in data:\n    loss = model(x)\nprint(loss)"))
        sizes.append(len(ledger.program(cell.key).statements))
    assert sizes[2] == sizes[-1] == 6
