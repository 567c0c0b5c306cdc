"""The engine's ways of going on after a fix."""

import pytest
from stand_in import RULE

pytestmark = pytest.mark.no_device

FAULT = """
import math, torch
log = []
def broken(x, why=""):
    raise RuntimeError("this is broken " + why)
def mended(x, why=""):
    return x
"""


@pytest.fixture
def nb(nb):
    nb.run(RULE)
    nb.run(FAULT)
    return nb


def test_a_late_failure_at_top_level_keeps_the_turns_before_it(nb):
    result = nb.port("""
        for turn in range(5):
            log.append(turn)
            if turn >= 3:
                log.append(broken(-turn))
        turn
    """)
    assert result.value == "4" and result.status == "repaired"
    nb.run("assert log == [0, 1, 2, 3, -3, 4, -4], log")
    nb.run("assert not [name for name in globals() if name.startswith('_portnb')]")


def test_a_function_goes_on_in_its_frame_with_break_continue_and_return(nb):
    nb.run("""
        def work(items):
            total = 0
            for item in items:
                log.append(item)
                if item > 1:
                    if broken(item) == 2:
                        continue
                    if item == 4:
                        break
                    total = total + broken(item) * sum(item for _ in "a")
            return broken(total)
    """)
    nb.port("got = work(iter(range(9)))")
    nb.run("assert (got, log) == (9, [0, 1, 2, 3, 4]), (got, log)")
    nb.run("assert work([3]) == 9 and 'Runtime' not in repr(work.__code__.co_consts)")


def test_a_method_keeps_super_private_names_and_globals(nb):
    nb.run("""
        class Base:
            def size(self):
                return 2
        class Box(Base):
            def __init__(self):
                self.__extra = 5
            def size(self):
                global seen
                log.append("once")
                seen = broken(super().size() + self.__extra)
                return seen
        box = Box()
    """)
    assert nb.port("box.size()").value == "7"
    nb.run("assert (seen, log) == (7, ['once']) and box.size() == 7")


def test_what_the_failed_statement_had_already_done_is_not_repeated(nb):
    nb.run("stream = iter(range(10))")
    nb.port("pair = (next(stream), log.append('x'), broken(next(stream)))")
    nb.run("assert pair == (0, None, 1) and log == ['x'] and next(stream) == 2")


def test_a_comprehension_over_a_stream_stops_and_offers(nb):
    nb.run("stream = iter(range(10))")
    result = nb.port("items = [broken(item) for item in stream]", fails=True)
    assert result.status == "offered" and "stream" in result.findings[0]["fix"]["waiting"]
    nb.run("assert next(stream) == 1")


def test_a_generator_is_fixed_while_it_is_suspended(nb):
    nb.port("""
        def numbers():
            for number in range(4):
                log.append(number)
                value = broken(number) if number > 1 else number
                yield value
        got = list(numbers())
    """)
    nb.run("assert got == log == [0, 1, 2, 3]")


def test_an_error_that_the_user_catches_is_theirs(nb):
    result = nb.port("""
        def inner():
            return broken(1)
        try:
            inner()
        except RuntimeError:
            log.append("caught")
    """)
    assert result.status == "clean"
    nb.run("assert log == ['caught']")


def test_a_replay_restores_the_state_and_prints_nothing_twice(nb):
    nb.run("""
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        optimizer = torch.optim.Adam(model.parameters())
        import copy
        twin = copy.deepcopy(model)
        twin_optimizer, state = torch.optim.Adam(twin.parameters()), torch.get_rng_state()
    """)
    result = nb.port(
        """
        for step in range(3):
            print("step", step)
            log.append(step)
            model(torch.randn(4, 2)).pow(3).sum().backward()
            optimizer.step()
            if step == 1:
                broken(0, "replay")
    """,
        "--ignore no-device",
    )
    assert [line for line in result.output.splitlines() if line.startswith("step")] == [
        "step 0",
        "step 1",
        "step 2",
    ]
    nb.run("""
        assert log == [0, 1, 2]
        torch.set_rng_state(state)
        for _ in range(3):
            twin(torch.randn(4, 2)).pow(3).sum().backward()
            twin_optimizer.step()
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
    """)


def test_no_replay_after_a_file_was_written(nb):
    result = nb.port(
        """
        weight = torch.ones(1, requires_grad=True)
        for step in range(2):
            with open("rows.txt", "a") as file:
                file.write("row")
            weight.sum().backward()
            broken(0, "replay")
    """,
        fails=True,
    )
    assert result.status == "offered" and "would happen twice" in result.findings[0]["fix"]["waiting"]
    nb.run("assert open('rows.txt').read() == 'row' and weight.grad == 1")


def test_a_fault_in_a_helper_file_leaves_the_file_alone(nb, plain):
    helper = "from __main__ import broken, mended\n\ndef double(x):\n    return 2 * broken(x)\n"
    for shell in (nb, plain):
        (shell.folder / "tools.py").write_text(helper)
    result = nb.port("from tools import double\ngot = double(4)")
    assert "tools.py" in result.findings[0]["fix"]["diff"] and (nb.folder / "tools.py").read_text() == helper
    nb.run("assert got == double(4) == 8")
    for source in nb.cells():
        plain.run(source)
    plain.run("assert got == 8")


def test_undo_gives_functions_their_old_code(nb):
    nb.run("def earlier(x):\n    return broken(x)")
    nb.port("earlier(1)")
    nb.run("assert earlier(2) == 2")
    assert "In [4]" in nb.run("%port_tpu undo").output
    assert "is broken" in nb.attempt("earlier(2)").error


def test_running_an_earlier_cell_again_keeps_its_fix(nb):
    nb.run("def earlier(x):\n    return broken(x)")
    nb.port("earlier(1)")
    assert "ran with its fixes" in nb.run("def earlier(x):\n    return broken(x)").output
    nb.run("assert earlier(2) == 2")


def test_a_traceback_shows_the_users_lines_and_none_of_portnbs(nb):
    result = nb.port(
        """
        def inner(x):
            return broken(x) / 0
        inner(1)
    """,
        fails=True,
    )
    traceback = result.output[result.output.index("Traceback") :]
    assert result.status == "failed" and "mended(x) / 0" in traceback and "inner(1)" in traceback
    assert "portnb" not in traceback and "run_cell" not in traceback


def test_the_test_of_a_while_loop_is_evaluated_anew_at_each_turn(nb):
    nb.run("layer = torch.nn.Identity()")
    nb.port("""
        n = 0
        while broken(layer(n)) < 3 and n < 9:
            n += 1
        while (broken(n) if n > 4 else n) < 7:
            n += 1
            log.append(n)
    """)
    nb.run("assert log == [4, 5, 6, 7], log")


def test_a_with_block_that_fails_as_it_ends_is_not_run_again(nb):
    nb.run("class Block:\n    def __enter__(self): pass\n    def __exit__(self, *error): locals(), broken(1)")
    assert nb.port("with Block():\n    log.append(1)", fails=True).status == "offered"
    nb.run("assert log == [1], log")


def test_a_loop_whose_first_item_fails_starts_again_with_a_fresh_iterator(nb):
    pytest.importorskip("tqdm")
    nb.run(
        "from tqdm import tqdm\nloader = torch.utils.data.DataLoader([5, 6], collate_fn=lambda b: broken(b))"
    )
    nb.port("for index, batch in enumerate(tqdm(loader)):\n    log.append(batch)")
    nb.run("assert log == [[5], [6]], log")


def test_a_fixed_inner_function_still_shares_its_variables(nb):
    nb.port("""
        def epoch():
            total = 0
            def step():
                nonlocal total
                total += broken(item)
            for item in (1, 2):
                step()
            return total
        got = epoch(), epoch()
    """)
    nb.run("assert got == (3, 3), got")


def test_a_fixed_lambda_sees_later_assignments(nb):
    result = nb.port("""
        def epoch():
            item, read = 0, lambda: broken(item)
            for item in (1, 2):
                log.append(read())
        epoch(), epoch()
        log
    """)
    assert result.value == "[1, 2, 1, 2]"


def test_a_walrus_that_has_run_does_not_run_again(nb):
    assert nb.port("n = 0\n(n := n + 1) + broken(1), n").value == "(2, 1)"


@pytest.mark.parametrize(
    ("before", "line", "once"),
    [
        (
            "file = open('rows', 'w', buffering=1)",
            "print('row', file=file)",
            "open('rows').read() == 'row\\n'",
        ),
        ("import numpy\ndata = numpy.ones(10**5)", "data /= 2", "data[0] == 0.5"),
        ("import pandas\nrows = pandas.DataFrame({'a': []})", "rows.loc[len(rows)] = 1", "len(rows) == 1"),
        ("stream = iter(range(9))\ndef take(s):\n    for x in s: break", "take(stream)", "next(stream) == 1"),
        (
            "class Feed:\n    def __init__(self): self.items = iter(range(9))\n"
            "    def take(self):\n        for x in self.items: break\nfeed = Feed()",
            "feed.take()",
            "next(feed.items) == 1",
        ),
        (
            "import logging\nlogger = logging.Logger('')\nlogger.addHandler(logging.FileHandler('rows'))\n"
            "def tell(to): to.log(50, 'row')",
            "tell(logger)",
            "open('rows').read() == 'row\\n'",
        ),
        (
            "def timed(f): return lambda: f()\n@timed\ndef save(): open('rows', 'a').write('row')",
            "save()",
            "open('rows').read() == 'row'",
        ),
    ],
    ids=[
        "print to a file",
        "large array",
        "data frame",
        "stream",
        "own stream",
        "logger",
        "decorated function",
    ],
)
def test_no_replay_of_what_a_checkpoint_cannot_take_back(nb, before, line, once):
    if "pandas" in before:
        pytest.importorskip("pandas")
    nb.run(before)
    cell = f"for _ in [0]:\n    {line}\n    torch.ones(1, requires_grad=True).backward()\n    broken(0, 'replay')"
    assert nb.port(cell, fails=True).status == "offered"
    nb.run(f"assert {once}")


def test_a_progress_bar_does_not_stop_a_replay(nb):
    pytest.importorskip("tqdm")
    nb.port("""
        from tqdm.auto import tqdm
        def epoch():
            with tqdm(range(2)) as bar:
                for step in bar:
                    torch.ones(1, requires_grad=True).backward()
                    log.append(step)
                    bar.refresh()
        epoch()
        broken(0, "replay")
    """)
    nb.run("assert log == [0, 1], log")


def test_a_replay_goes_through_an_everyday_loop(nb):
    nb.run("""
        import collections, numpy
        class Output(collections.OrderedDict):
            update = None
        output, data = Output(a=1), numpy.ones(10**5)
        loader = torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=2)
        weight = torch.ones(2, requires_grad=True)
    """)
    nb.port("""
        data /= 2
        for index, batch in enumerate(loader):
            loss = (batch * weight).log().sum() * output["a"]
            loss.backward()
            log.append(f"{loss.item():.1f}")
            broken(0, "replay")
    """)
    nb.run("assert len(log) == 2 and data[0] == 0.5 and output == {'a': 1} and weight.grad[0] == 4")


def test_helpers_that_import_each_other_all_get_their_fixes(nb, plain):
    head = "from __main__ import broken, mended\n"
    for shell in (nb, plain):
        (shell.folder / "kit").mkdir()
        (shell.folder / "kit/__init__.py").write_text("from .outer import both\n")
        (shell.folder / "kit/inner.py").write_text(head + "def one(x):\n    return broken(x)\n")
        (shell.folder / "kit/outer.py").write_text(
            head + "from .inner import one\ndef both(x):\n    y = broken(x)\n    return y + one(x)\n"
        )
    nb.port("from kit import both\ngot = both(4)")
    for source in nb.cells():
        plain.run(source)
    plain.run("assert got == 8")
