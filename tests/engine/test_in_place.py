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


@pytest.mark.parametrize("moment, phase", [("source", "state"), ("end", "specific")])
def test_a_fix_that_cannot_be_written_leaves_its_finding_in_the_report(nb, moment, phase):
    nb.run(f"""
        def garble(evidence):
            edit = Editor(evidence)
            edit.replace(statement := evidence.program.cell.tree.body[0], "log.append(")
            yield evidence.finding(statement, "Garbled", "It is.", edit.fix("Garble it."))
        trigger = registry.Trigger("garbled", {moment!r}, garble, "torch", {phase!r}, ())
        registry.all_rules()["garbled"] = registry.Rule("garbled", "tests", "A stand-in.", (trigger,))
        registry.stages.cache_clear()
    """)
    findings = nb.port("log.append(1)").report["findings"]
    assert [(finding["title"], finding["fix"]) for finding in findings] == [("Garbled", None)]
    nb.run("assert log == [1]")


@pytest.mark.parametrize("brackets", ["[]", "()"])
def test_a_failure_in_a_comprehension_that_moves_tensors_is_tried_again(nb, brackets):
    nb.port(f"total = sum({brackets[0]}broken(x).to(torch.float64) for x in torch.ones(3){brackets[1]})")
    nb.run("assert total == 3")
