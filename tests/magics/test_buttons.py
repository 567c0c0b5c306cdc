"""The panel in a real ipykernel, clicked through the widget protocol."""

import re
import time
from pathlib import Path

import nbformat
import pytest
from nbconvert import HTMLExporter
from shells import HAS_XLA
from test_cases import read

from portnb.views.panel import SETTLE_SECONDS

pytestmark = pytest.mark.skipif(not HAS_XLA, reason="needs torch-xla")
APPLY = "Apply and run"
SETUP = "import torch\nruns = []\ndef place(x):\n    return x.to(torch.device('cuda'))"
OFFER = "%%port_tpu --fix none\nruns.append(1)\nresult = place(torch.ones(2)) * 21\n"
STATE = """
    try:
        print(len(runs), place(torch.ones(1)).device.type)
    except Exception:
        print(len(runs), "fails")
"""
# A safe fix in the cell above, and an offer in this one.
BOTH = """%%port_tpu
runs.append(1)
placed = place(torch.ones(1))
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [torch.nn.Linear(2, 2)]
    def forward(self, x):
        return self.layers[0](x)
traced = torch.jit.trace(Net(), torch.ones(2))
"""
MODEL = """
    import torch
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
TRAIN = """
    %%port_tpu
    for batch in torch.ones(2, 4, 2):
        model(batch).sum().backward()
        optimizer.step()
"""
TRAINING = """
    %%port_tpu
    import torch
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = torch.nn.Linear(2, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.ones(2, 4, 2):
        model(batch.to(device)).sum().backward()
        optimizer.step()
"""


def offered(kernel, rest="", cell_id=None):
    kernel.run(SETUP)
    cell = kernel.attempt(OFFER + rest, cell_id)
    assert cell.error and "Offered" in cell.report
    return cell


def state(kernel):
    return kernel.run(STATE).printed.strip()


def test_apply_runs_the_fixed_cell_and_undo_takes_the_fix_back(kernel):
    cell = offered(
        kernel, "print('<b>total', result.sum().item())\ndisplay('shown')\n!echo shell\nresult.device"
    )
    assert state(kernel) == "1 fails"
    assert kernel.click(cell, APPLY) == []
    assert state(kernel) == "2 xla"
    for expected in ("total 42.0", "'shown'", "shell", "device(type='xla'", "Applied"):
        assert expected in cell.report
    assert "&lt;b&gt;total" in cell.html
    assert kernel.button(cell, APPLY) is None
    kernel.click(cell, "Undo")
    assert state(kernel) == "2 fails"
    assert "took back" in cell.report and "Applied" not in cell.report and "total 42.0" in cell.report
    assert kernel.button(cell, APPLY) and not kernel.button(cell, "Undo")


def test_undo_brings_back_the_offer_and_the_true_device(kernel):
    kernel.run(MODEL)
    cell = kernel.run(TRAIN.replace("%%port_tpu", "%%port_tpu --fix none"), "train")
    assert "already run to its end" in kernel.said(cell) and "without any edit" in kernel.said(cell)
    for _ in range(2):
        kernel.click(cell, APPLY)
        assert "Device: xla:0" in cell.report and kernel.run("model.weight.is_xla").value == "True"
        kernel.click(cell, "Undo")
        assert "`model` is on the CPU" in cell.report and "Device: xla" not in cell.report
        assert kernel.run("model.weight.is_xla").value == "False" and "Offered" in cell.report
        time.sleep(SETTLE_SECONDS)
    offers = cell.report.count("Offered")
    assert kernel.run(cell.source, "train").report.count("Offered") == offers


def test_a_fix_that_applied_itself_is_on_offer_after_undo(kernel):
    kernel.run(SETUP)
    cell = kernel.run("%%port_tpu\nruns.append(place(torch.ones(1)))")
    kernel.click(cell, "Undo")
    assert state(kernel) == "1 fails" and "taken back" in cell.report
    kernel.click(cell, "Apply only")
    assert state(kernel) == "1 xla" and "Applied" in cell.report


def test_every_fix_stays_listed_and_each_undo_takes_back_one_step(kernel):
    kernel.run(SETUP)
    cell = kernel.attempt(BOTH, "both")
    assert cell.report.count("Applied") == cell.report.count("Offered") == 1
    kernel.click(cell, APPLY)
    assert cell.report.count("Applied") == 2 and "Copy In [" in cell.html and "def place" in cell.html
    kernel.click(cell, "Undo")
    assert cell.report.count("Applied") == cell.report.count("Offered") == 1 and state(kernel) == "2 xla"
    time.sleep(SETTLE_SECONDS)
    kernel.click(cell, "Undo")
    assert "Applied" not in cell.report and state(kernel) == "2 fails"


@pytest.mark.parametrize("button", [APPLY, "Apply only"])
def test_an_accepted_fix_stays_through_an_edit_of_another_line(kernel, button):
    kernel.run(SETUP)
    kernel.click(cell := kernel.attempt(BOTH, "both"), button)
    assert state(kernel) == ("2 xla" if button == APPLY else "1 xla") and "Offered" not in cell.report
    edited = BOTH.replace("runs.append(1)", "runs.append(1)\nruns.append(2)")
    again = kernel.run(edited, "both")
    assert "Applied" in again.report and "Offered" not in again.report
    assert kernel.run("len(list(traced.parameters()))").value == "2"
    assert "Offered" in kernel.attempt(edited + "# a copy", "another").report


@pytest.mark.parametrize("case", ["ragged_last_batch", "pad_to_longest"])
def test_a_measured_offer_outlasts_xlas_cache_of_compiles(nb, case):
    *above, source = [text for _, text in read(Path(__file__).parent.parent / f"cases/speed/{case}.py")[1]]
    for text in above:
        nb.run(text)
    nb._ask("evaluate", "setattr(shell, 'parent_header', {'metadata': {'cellId': 'train'}})")
    (offer,) = [f["rule"] for f in nb.port(source).findings if f["fix"] and not f["fix"]["applied"]]
    assert offer in (again := nb.port(source)).rules and again.status == "offered"
    nb._ask("evaluate", "(s := magics.current().session).apply(s.latest, s.report.offers)")
    ported = nb._ask("evaluate", "magics.last_report().source")
    (diff,) = [f["fix"]["diff"] for f in again.findings if f["rule"] == offer]
    last = [line[1:] for line in diff.splitlines() if line.startswith("+")][-1]
    assert last not in source and last in ported and last in nb.port(f"{source}\ndone = True").source


@pytest.mark.parametrize(
    "source",
    [
        "x = torch.ones(2, device='xla') * 2\nvalues = x.numpy()",
        "x = torch.ones(2, device='xla', requires_grad=True)\n(x // 2 + x).sum().backward()",
        "w = torch.ones(2, device='xla', requires_grad=True)\no = torch.optim.SGD([w], lr=0.1)\n"
        "for _ in range(3):\n    w.sum().backward()\n    o.step()",
    ],
)
def test_the_graph_under_applied_is_of_what_ran(kernel, source):
    kernel.run("import torch, torch_xla")
    cell = kernel.attempt(f"%%port_tpu --fix none\n{source}")
    assert "has not been applied" in cell.html
    kernel.click(cell, APPLY)
    assert re.search(r'After: [^"]* added', cell.html) and "has not been applied" not in cell.html


def test_a_widget_that_a_button_displays_is_live_in_the_panel(kernel):
    cell = offered(kernel, "from tqdm.notebook import tqdm\nfor _ in tqdm(range(7)):\n    pass")
    kernel.click(cell, APPLY)
    assert "7/7" in kernel.said(cell)


def test_a_slow_cell_shows_a_live_line_that_goes_when_it_ends(kernel):
    lines = []

    def hear(message):
        lines.append(message["content"].get("data", {}).get("text/plain", ""))

    source = "%%port_tpu\nimport time, torch\nx = torch.ones(1).cuda()\ntime.sleep(3)"
    cell = kernel.attempt(source, hear=hear)
    assert any(re.fullmatch(r"portnb: 1 fix applied, running, \d+ s so far.", line) for line in lines)
    assert "so far" not in str(cell.outputs)


def test_the_live_line_sees_a_compile_from_another_thread(nb):
    nb.run("""
        import torch, torch_xla
        from portnb import magics
        from portnb.magics import progress
        x = torch.ones(8, 8, device="xla")
        for _ in range(300):
            x = (x @ x).tanh()
        line, seen = progress.Progress(magics.current().session), []
        with progress.repeating(lambda: seen.append(line.sentence()), 0, 0.001):
            torch_xla.sync()
        assert any("compiling step 1" in said for said in seen) and "running step 2" in line.sentence()
    """)


def test_an_error_and_a_figure_from_a_button_appear_in_the_cell(kernel):
    cell = offered(kernel, "import matplotlib.pyplot as plt\nplt.plot([1, 2])\nraise KeyError('late')")
    assert kernel.click(cell, APPLY) == []
    assert "KeyError: 'late'" in cell.report and "controls.py" not in cell.report
    assert "data:image/png" in cell.html
    assert kernel.run("print('still printing')").printed == "still printing\n"


def test_a_buttons_output_is_live_and_interrupt_stops_it(kernel):
    cell = offered(kernel, "import time\nprint('waiting')\ntime.sleep(120)")
    sent = []

    def interrupt(message):
        if message["content"].get("data", {}).get("text/plain", "").endswith("far.\nwaiting") and not sent:
            sent.append(kernel.manager.interrupt_kernel())

    kernel.click(cell, APPLY, hear=interrupt)
    assert "KeyboardInterrupt" in cell.report and state(kernel) == "2 xla"


def test_a_double_click_runs_the_cell_once(kernel):
    cell = offered(kernel)
    kernel.click(cell, APPLY, times=2)
    assert state(kernel) == "2 xla" and "second click was ignored" in kernel.said(cell)


@pytest.mark.parametrize(
    ("later", "cell_id", "reason"),
    [("%%port_tpu\nx = 1", None, "has been ported since"), ("x = 1", "same", "run again since")],
)
def test_an_outdated_panel_offers_nothing_and_says_why(kernel, later, cell_id, reason):
    cell = offered(kernel, cell_id="same")
    kernel.run(later, cell_id)
    assert not kernel.button(cell, APPLY) and reason in kernel.said(cell)


def test_the_panels_follow_the_undo_command(kernel):
    first = kernel.run("%%port_tpu\nimport torch\nfirst = torch.device('cuda')")
    kernel.run(SETUP)
    cell = kernel.run("%%port_tpu\nplace(torch.ones(1))")
    assert kernel.button(cell, "Undo") and not kernel.button(first, "Undo")
    kernel.run("%port_tpu undo")
    assert kernel.button(first, "Undo") and not kernel.button(cell, "Undo") and "taken back" in cell.report


def test_a_button_does_not_start_a_cell_that_awaits(kernel):
    cell = offered(kernel, "import asyncio\nawait asyncio.sleep(0)")
    assert not kernel.button(cell, APPLY) and "cannot run a cell that awaits" in kernel.said(cell)
    kernel.click(cell, "Apply only")
    assert state(kernel) == "1 xla"


def test_there_is_a_panel_only_where_there_is_something_to_click(kernel):
    assert kernel.run("%%port_tpu\nx = 1").panel is None
    assert kernel.attempt("%%port_tpu\n1 / 0").panel is None
    kernel.run("%env PORTNB_NO_PANEL=1")
    cell = offered(kernel)
    kernel.run("%env PORTNB_NO_PANEL=0")
    assert cell.panel is None


def test_write_replaces_the_running_cell_and_no_button_does(kernel):
    cell = kernel.run("#@title A\n%%port_tpu --write\nimport torch\ndevice = torch.device('cuda')")
    (payload,) = cell.reply["payload"]
    assert payload["replace"] and payload["text"].startswith("#@title A\n%%port_tpu --write\nimport torch\n")
    assert payload["text"].endswith("device = torch_xla.device()")
    assert kernel.run(payload["text"]).reply["payload"] == []
    cell = kernel.attempt("%%port_tpu --write --fix none\ntorch.ones(1, device=torch.device('cuda'))")
    kernel.click(cell, APPLY)
    assert "Applied" in cell.report and cell.reply["payload"] == kernel.run("1").reply["payload"] == []
    kernel.run(SETUP)
    assert "cannot reach In [" in kernel.run("%%port_tpu --write\nplace(torch.ones(1))").report


def test_write_warns_first_and_keeps_an_edit_that_was_saved_meanwhile(kernel, tmp_path):
    typed = nbformat.v4.new_code_cell("typed = True")
    saved, path, heard = nbformat.writes(nbformat.v4.new_notebook(cells=[typed])), tmp_path / "w.ipynb", []
    kernel.run(f"%env JPY_SESSION_NAME={path}\nimport pathlib, time, torch")
    save = f"pathlib.Path('{path}').write_text({saved!r})"
    source = f"%%port_tpu --write\ntime.sleep(0.1)\n{save}\nx = torch.ones(1).cuda()"
    cell = kernel.attempt(source, typed.id, heard.append)
    kernel.run("%env JPY_SESSION_NAME=")
    assert "Do not edit this cell" in str(heard) and "Do not edit" not in str(cell.outputs)
    assert cell.reply["payload"] == [] and "you have edited the cell" in cell.report


def test_the_report_and_its_graph_survive_saving_and_nbconvert(kernel):
    cell = kernel.run(TRAINING)
    saved = nbformat.writes(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=cell.outputs)]))
    kernel.run("%unload_ext portnb")
    page, _ = HTMLExporter().from_notebook_node(nbformat.reads(saved, 4))
    assert "The training step never ends" in page and "data:image/svg+xml" in page and "sync added" in page


def test_memory_is_flat_over_200_ported_cells(kernel):
    census = """
        import collections, gc, sys
        while gc.collect():  # code objects hide their constants from the collector, so freeing takes passes
            pass
        kinds = collections.Counter(type(thing).__name__ for thing in gc.get_objects())
        watched = "Tensor Run Runtime Panel Figure Comparison OpRecorder Button".split()
        [kinds[name] for name in watched]
    """
    kernel.run("import torch")

    def port(numbers):
        for n in numbers:
            kernel.run(f"%%port_tpu\nx = torch.ones(9, device=torch.device('cuda'))  # {n}")
        return [*eval(kernel.run(census).value), len(kernel.widgets)]

    early, late = port(range(40)), port(range(40, 200))
    # The count of runtimes wavers by one. A leak would add 160.
    assert all(now <= then + 2 for then, now in zip(early, late, strict=True)), (early, late)
