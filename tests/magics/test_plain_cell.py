"""Under the magic, in a real ipykernel, a cell behaves as it does without it."""

import re

import pytest
from shells import HAS_XLA

needs_xla = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
MAGIC = "%%port_tpu\n"
GPU_CODE = "import torch\ndevice = torch.device('cuda')\n"


def seen(cell):
    """What a user sees of a cell, without the report and without times."""
    printed = re.sub(r"[\d.]+(e\+\d+)? [nµμm]?s", "T", cell.printed)
    return cell.value, cell.error and cell.error.partition(" (")[0], printed, cell.reply["status"]


@pytest.mark.parametrize(
    "body",
    [
        "x = 20\nx * 2 + 2",
        "1 + 1;",
        "1 + 1;  # quiet",
        "x = 3",
        "for i in range(2):\n    i",
        "'only a string'",
        "# only a comment",
        "name = 'ab'\n!echo {name} $name",
        "lines = !echo one\nlines",
        "for i in range(2):\n    !echo {i}",
        "def shout(word):\n    !echo {word}\nshout('hey')",
        "%env PORTNB_TEST=1\nwhere = %pwd\nlen(where) > 0",
        "%time y = 6 * 7\ny",
        "%time 6 * 7",
        "print(f'{1}', '{x}', '$x')",
        "pwd",
        "import asyncio\nawait asyncio.sleep(0)\nawait asyncio.sleep(0, 'done')",
        "import asyncio\nawait asyncio.sleep(0)\n1 / 0",
        "print('before')\nraise ValueError('bad')",
        "import sys\nprint('warned', file=sys.stderr)",
        "raise SystemExit(3)",
        "%no_such_magic",
        "    x = 1\n    x",
        ">>> x = 4\n>>> x",
        "%%writefile note.txt\nnot Python",
    ],
)
def test_a_cell_gives_what_it_gives_without_the_magic(kernel, body):
    kernel.attempt(body)
    expected = seen(kernel.attempt(body))
    found = seen(kernel.attempt(MAGIC + body))
    assert found[:2] + found[3:] == expected[:2] + expected[3:]
    assert found[2] == expected[2] or "SystemExit" in body  # its warning comes once


def test_the_last_value_is_in_the_output_history(kernel):
    cell = kernel.run(MAGIC + "6 * 7")
    assert kernel.run(f"_, Out[{cell.reply['execution_count']}]").value == "(42, 42)"


@pytest.mark.parametrize("head", ["%%time\n%%port_tpu\n", "%%port_tpu\n%%time\n"])
@pytest.mark.parametrize("body", ["z = 5\nz + 1", "print('a')\n1 / 0"])
def test_time_works_above_and_below_the_magic(kernel, head, body):
    cell = kernel.attempt(head + body)
    assert seen(cell) == seen(kernel.attempt("%%time\n" + body))
    assert cell.report


@pytest.mark.parametrize("head", ["%%capture got\n%%port_tpu\n", "%%port_tpu\n%%capture got\n"])
def test_capture_takes_the_output(kernel, head):
    assert kernel.run(head + "kept = 1\nprint('inside')").outputs == []
    assert kernel.run("kept, got.stdout").value == "(1, 'inside\\n')"


def test_a_colab_title_may_stand_above_the_magic(kernel):
    cell = kernel.attempt("#@title Train\n%%port_tpu\nrate = 0  #@param\n1 / rate")
    assert "----> 4 1 / rate" in cell.traceback


def test_output_and_progress_bars_arrive_while_the_cell_runs(kernel):
    folder = kernel.run("import os; print(os.getcwd(), end='')").printed

    def answer(message):
        if "1/2" in message["content"].get("text", ""):
            open(f"{folder}/heard", "w").close()

    body = """
        %%port_tpu
        import time
        from tqdm import tqdm
        for turn in tqdm(range(2), mininterval=0):
            deadline = time.monotonic() + 60
            while turn and not os.path.exists("heard") and time.monotonic() < deadline:
                time.sleep(0.01)
        os.path.exists("heard")
    """
    cell = kernel.attempt(body, hear=answer)
    assert cell.value == "True" and "2/2" in cell.printed


def test_interrupt_stops_the_cell_and_keeps_its_state(kernel):
    body = """
        %%port_tpu
        turns = 0
        while True:
            turns += 1
            if turns == 3:
                print("go", end="", flush=True)  # one write: each message that arrives sends an interrupt
    """
    cell = kernel.attempt(
        body, hear=lambda m: m["msg_type"] == "stream" and kernel.manager.interrupt_kernel()
    )
    assert cell.error.startswith("KeyboardInterrupt") and "portnb" not in cell.traceback
    assert "interrupted" in cell.report
    assert kernel.run("turns >= 3, [name for name in globals() if 'portnb' in name]").value == "(True, [])"


def test_debug_opens_in_the_users_frame(kernel):
    kernel.attempt(MAGIC + "def divide(top):\n    return top / 0\ndivide(6 * 7)")
    sent = kernel.send("%debug", allow_stdin=True)
    for command in ("p top", "where", "quit"):
        kernel.client.get_stdin_msg(timeout=120)
        kernel.client.input(command)
    printed = kernel.wait(*sent).printed
    assert "42" in printed and "divide" in printed and "extension.py" not in printed


def test_run_all_stops_at_an_error(kernel):
    first, second = kernel.send(MAGIC + "import time\ntime.sleep(0.5)\n1 / 0"), kernel.send("went_on = True")
    assert kernel.wait(*first).reply["status"] == "error"
    assert kernel.wait(*second).reply["status"] == "aborted"


@pytest.mark.parametrize("head", [MAGIC, "%%time\n%%port_tpu\n"])
def test_a_traceback_shows_the_users_lines_and_none_of_portnbs(kernel, head):
    kernel.run("def inner(n):\n    return 1 / n")
    cell = kernel.attempt(head + "x = 0\ninner(x)")
    assert f"----> {head.count('%%') + 2} inner(x)" in cell.traceback and "return 1 / n" in cell.traceback
    assert "portnb" not in cell.traceback and "PortMagics" not in cell.traceback


@pytest.mark.parametrize("line", ["x = 1 +* 2", "return 1", "def f(:", "  y = 2"])
def test_a_syntax_error_is_shown_at_its_line(kernel, line):
    cell = kernel.attempt(f"{MAGIC}x = 1\n{line}")
    assert re.match("(Syntax|Indentation)Error", cell.error) and cell.reply["status"] == "error"
    assert "line 3" in cell.traceback and "portnb" not in cell.traceback


def test_a_wrong_option_names_the_right_ones_and_runs_nothing(kernel):
    cell = kernel.attempt("%%port_tpu --fxi all\nran = True")
    assert cell.reply["status"] == "error" and "--fix safe|all|none" in cell.printed
    assert kernel.run("'ran' in globals()").value == "False"


def test_a_rule_that_crashes_costs_one_line(kernel):
    kernel.run("""
        from dataclasses import replace
        from portnb.rules import registry
        crash = registry.Trigger("faulty", "source", lambda evidence: [][0], "torch")
        triggers = crash, replace(crash, moment="error")
        registry.all_rules()["faulty"] = registry.Rule("faulty", "bugs", "", triggers)
        registry.stages.cache_clear()
    """)
    try:
        healthy, failing = kernel.run(MAGIC + "6 * 7"), kernel.attempt(MAGIC + "1 / 0")
    finally:
        kernel.run("del registry.all_rules()['faulty']\nregistry.stages.cache_clear()")
    assert healthy.value == "42" and healthy.report.count("`faulty` crashed") == 1
    assert failing.error.startswith("ZeroDivisionError") and "IndexError" not in failing.traceback


@needs_xla
def test_unloading_and_reloading_leave_nothing_behind(kernel):
    hooks = """
        shell = get_ipython()
        print(
            len(shell.input_transformers_cleanup), len(shell.configurables),
            [len(shell.events.callbacks[event]) for event in ("pre_run_cell", "post_run_cell")],
            [name for names in shell.magics_manager.magics.values() for name in names if "port_" in name],
        )
    """
    loaded, others = kernel.run(hooks).printed, set(kernel.widgets)
    kernel.run("%unload_ext portnb")
    unloaded = kernel.run(hooks).printed
    kernel.run("%load_ext portnb")
    cell = kernel.run(MAGIC + GPU_CODE)
    kernel.run("%port_tpu on")
    kernel.run("%reload_ext portnb")
    after = kernel.run(hooks)
    assert after.printed == loaded and after.report is None
    assert cell.panel is None and set(kernel.widgets) == others
    kernel.run("%unload_ext portnb")
    assert kernel.run(hooks).printed == unloaded and unloaded.endswith("[]\n")
    assert "not found" in kernel.attempt(MAGIC + "1").printed


@needs_xla
@pytest.mark.parametrize("head", ["", "%%time\n", "\n\n"])
@pytest.mark.parametrize("loaded", [True, False])
def test_functions_of_earlier_cells_are_fixed(kernel, head, loaded):
    kernel.run("import torch" if loaded else "import torch\n%unload_ext portnb")
    kernel.wait(*kernel.send(head + "def place(x):\n    return x.to(torch.device('cuda'))"))
    kernel.run("%load_ext portnb")
    assert kernel.run(MAGIC + "place(torch.ones(1)).device.type").value == "'xla'"
    assert kernel.run("place(torch.ones(1)).device.type").value == "'xla'"


@needs_xla
def test_port_tpu_on_ports_every_cell_until_off(kernel):
    kernel.run("%port_tpu on")
    assert kernel.run(GPU_CODE + "device.type").value == "'xla'"
    assert kernel.run("import asyncio\nawait asyncio.sleep(0, 5)").value == "5"
    assert "Wall time" in kernel.run("%%time\n!echo hi").printed
    assert "----> 2 1 / x" in kernel.attempt("x = 0\n1 / x").traceback
    kernel.run("%port_tpu off")
    assert kernel.run("torch.device('cuda').type").value == "'cuda'"


@needs_xla
def test_quiet_shows_only_what_needs_attention(kernel):
    assert kernel.run("%%port_tpu --quiet\nx = 1").outputs == []
    assert kernel.run("%%port_tpu --quiet\n" + GPU_CODE).of("display_data") == []
    assert kernel.run("device.type").value == "'xla'"
    assert [output.output_type for output in kernel.attempt("%%port_tpu --quiet\n1 / 0").outputs] == ["error"]
    assert "Offered" in kernel.run("%%port_tpu --quiet --fix none\n" + GPU_CODE).report


def test_port_explain_never_runs_the_paste(kernel):
    cell = kernel.run("%%port_explain\nAssertionError: Torch not compiled with CUDA enabled\nran = {1 / 0}")
    assert "device-choice" in cell.of("display_data")[0].data["text/plain"]


@needs_xla
@pytest.mark.parametrize("magic", ["%port_tpu on", ""])
@pytest.mark.parametrize("head", ["", "%%capture\n", "%%time\n"])
def test_captured_and_indented_cells_are_ported_and_their_failures_count(kernel, magic, head):
    kernel.run(magic or "pass")
    head = head if magic else MAGIC + head
    kernel.attempt(head + "    import torch\n    device = torch.device('cuda')\n    1 / 0")
    kernel.run("import portnb.magics as m\n%port_tpu off\nreport = m.last_report()")
    assert kernel.run("device.type, report.status").value == "('xla', 'failed')"
