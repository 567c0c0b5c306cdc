"""The panel in a real ipykernel, clicked through the widget protocol."""

import nbformat
import pytest
from nbconvert import HTMLExporter
from shells import HAS_XLA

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
    assert "&lt;b&gt;total" in cell.outputs[-3].data["text/html"]
    assert kernel.button(cell, APPLY) is None
    kernel.click(cell, "Undo")
    assert state(kernel) == "2 fails"
    assert "taken back" in cell.report and "Applied" not in cell.report and "total 42.0" in cell.report


def test_an_error_and_a_figure_from_a_button_appear_in_the_cell(kernel):
    cell = offered(kernel, "import matplotlib.pyplot as plt\nplt.plot([1, 2])\nraise KeyError('late')")
    assert kernel.click(cell, APPLY) == []
    assert "KeyError: 'late'" in cell.report and "controls.py" not in cell.report
    assert "data:image/png" in cell.outputs[-3].data["text/html"]
    assert kernel.run("print('still printing')").printed == "still printing\n"


def test_a_buttons_output_is_live_and_interrupt_stops_it(kernel):
    cell = offered(kernel, "import time\nprint('waiting')\ntime.sleep(120)")

    def interrupt(message):
        if message["content"].get("data", {}).get("text/plain", "").endswith("…\nwaiting"):
            kernel.manager.interrupt_kernel()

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
def test_an_outdated_panel_does_nothing_and_says_why(kernel, later, cell_id, reason):
    if cell_id and kernel.run("import IPython\nIPython.version_info < (8, 3)").value == "True":
        pytest.skip("this IPython does not pass on the cell's id")
    cell = offered(kernel, cell_id="same")
    kernel.run(later, cell_id)
    kernel.click(cell, APPLY)
    assert state(kernel) == "1 fails" and reason in kernel.said(cell)


def test_the_undo_command_outdates_the_panel(kernel):
    kernel.run("%%port_tpu\nimport torch\nfirst = torch.device('cuda')")
    kernel.run(SETUP)
    cell = kernel.run("%%port_tpu\nplace(torch.ones(1))")
    kernel.run("%port_tpu undo")
    kernel.click(cell, "Undo")
    assert "Nothing happened" in kernel.said(cell) and "taken back" in cell.report
    assert "took back" in kernel.run("%port_tpu undo").printed  # the first cell's fix was still there


def test_a_button_does_not_start_a_cell_that_awaits(kernel):
    cell = offered(kernel, "import asyncio\nawait asyncio.sleep(0)")
    kernel.click(cell, APPLY)
    assert state(kernel) == "1 fails" and "--fix all" in kernel.said(cell)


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
        watched = "Tensor Run Runtime Panel Report Figure Comparison OpRecorder Button".split()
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
