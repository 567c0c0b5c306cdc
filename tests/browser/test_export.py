"""A notebook that is edited, rearranged and clicked through in a real JupyterLab, and then exported."""

import textwrap

import nbformat
import pytest
from shells import HAS_XLA

expect = pytest.importorskip("playwright.sync_api").expect
pytest.importorskip("jupyterlab")

from browser.lab import CHROMIUM, open_lab  # noqa: E402

pytestmark = pytest.mark.skipif(not (CHROMIUM and HAS_XLA), reason="needs Chromium and torch-xla")
SETUP = """
    %load_ext portnb
    import time
    import torch
    from tqdm.notebook import tqdm
    token = "hf_edited_away"
    def place(x):
        return x.cuda()
"""
MODEL = """
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device("cpu")
    model = torch.nn.Linear(2, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""
DATA = "batches = torch.arange(24.0).view(3, 4, 2) / 10"
SCRATCH = "open('scratch.txt', 'w').close()"
TRAIN = """
    %%port_tpu
    for batch in tqdm(batches):
        optimizer.zero_grad()
        model(batch.to(device)).pow(2).mean().backward()
        optimizer.step()
"""
# A safe fix in the first cell, and an offer in this one.
TRACE = """
    %%port_tpu
    scale = place(torch.ones(1)).item()
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = [torch.nn.Linear(2, 2)]
        def forward(self, x):
            return self.layers[0](x)
    traced = torch.jit.trace(Net(), torch.ones(2))
"""
RESULT = (
    "print(model.weight.device, f'{model.weight.sum().item() * scale:.5f}', len(list(traced.parameters())))"
)


def button(output, name):
    return output.get_by_role("button", name=name)


def click(output, name):
    output.page.wait_for_timeout(1000)  # a click straight after the last one counts as a double click
    button(output, name).click()


def test_the_export_of_an_edited_notebook_gives_the_sessions_result(tmp_path, plain):
    with open_lab(tmp_path, [SETUP, MODEL, SCRATCH, TRAIN, TRACE, RESULT, DATA]) as lab:
        lab.move(6, 2)
        for index in range(4):
            lab.run(index)
        lab.delete(3)
        lab.type(0, textwrap.dedent(SETUP).strip().replace("hf_edited_away", ""))
        lab.run(0)

        train = lab.run(3)
        expect(train).to_contain_text("has already run to its end")
        expect(train).to_contain_text("without any edit you have made since")
        click(train, "Apply and run")
        expect(train).to_contain_text("Device xla:0")
        expect(train.locator(".widget-vbox").first).to_contain_text("3/3")
        expect(train).not_to_contain_text("has not been applied")
        click(train, "Undo")
        expect(train).to_contain_text("model is on the CPU")
        click(train, "Apply only")
        expect(train).to_contain_text("has not run with these fixes")

        lab.insert(3, "batches = batches * 2")
        lab.type(4, textwrap.dedent(TRAIN).strip().replace("pow(2)", "abs()"))
        for index in (1, 2, 3):
            lab.run(index)
        expect(lab.run(4)).to_contain_text("Device xla:0")

        trace = lab.run(5)
        click(trace, "Apply and run")
        expect(trace).to_contain_text("2 fixes applied")
        expect(trace.get_by_role("button", name="Copy In")).to_have_count(2)

        shown = lab.run(6)
        expect(shown).to_contain_text("xla:0")
        result = shown.inner_text().strip()
        assert result.startswith("xla:0") and result.endswith(" 2")
        lab.insert(0, "# My notebook", kind="markdown")
        lab.insert(8, "%port_tpu export ported.ipynb")
        lab.command("docmanager:save")
        expect(lab.run(8)).to_contain_text("It is work.ipynb with the fixes")

    cells = nbformat.read(tmp_path / "ported.ipynb", 4).cells
    text = "\n".join(cell.source for cell in cells)
    assert cells[0].source == "# My notebook" and text.count("import torch_xla") == 1
    assert not any(word in text for word in ("hf_edited_away", "scratch", "portnb", "port_tpu"))
    assert [plain.run(cell.source) for cell in cells[1:]][-1].output.strip() == result


def test_a_running_cell_has_a_live_line_and_write_loses_no_typing(tmp_path):
    cell = (
        "%%port_tpu --write\nx = torch.ones(1).cuda()\nwhile not os.path.exists('go'):\n    time.sleep(0.1)"
    )
    with open_lab(tmp_path, ["%load_ext portnb\nimport os, time, torch", cell]) as lab:
        lab.run(0)
        lab.select(1)
        lab.page.evaluate("() => { jupyterapp.commands.execute('notebook:run-cell') }")
        expect(lab.cell(1)).to_contain_text("1 fix applied, running")
        editor = lab.cell(1).locator(".cm-content")
        editor.click()
        lab.page.keyboard.type("typed")
        expect(editor).not_to_contain_text("typed")
        (tmp_path / "go").touch()
        expect(editor).to_contain_text("torch_xla")
        expect(lab.cell(1)).not_to_contain_text("so far")
        editor.click()
        lab.page.keyboard.type("typed")
        expect(editor).to_contain_text("typed")
