"""The panel in a real JupyterLab: a failing cell, Apply, Undo, saving and a restart."""

import pytest
from shells import HAS_XLA

expect = pytest.importorskip("playwright.sync_api").expect
pytest.importorskip("jupyterlab")

from browser.lab import CHROMIUM, open_lab  # noqa: E402

pytestmark = pytest.mark.skipif(not (CHROMIUM and HAS_XLA), reason="needs Chromium and torch-xla")
CELLS = [
    """
    %load_ext portnb
    import torch
    runs = []
    def place(x):
        return x.to(torch.device("cuda"))
    """,
    """
    %%port_tpu --fix none
    runs.append(1)
    total = place(torch.ones(2)).sum() * 21
    print("<script>$x^$ 总计", total.item())
    """,
    """
    try:
        print(len(runs), "runs;", place(torch.ones(1)).device)
    except Exception:
        print(len(runs), "runs; no device")
    """,
]


def test_apply_and_undo_change_the_kernel_and_the_report_outlives_it(tmp_path):
    with open_lab(tmp_path, CELLS) as lab:
        lab.run(0)
        output = lab.run(1)
        expect(output).to_contain_text("1 fix waits for you")
        expect(lab.run(2)).to_have_text("1 runs; no device")

        output.get_by_role("button", name="Apply and run").click()
        expect(output).to_contain_text("1 fix applied")
        expect(output).to_contain_text("<script>$x^$ 总计 42.0")
        expect(lab.run(2)).to_have_text("2 runs; xla:0")

        lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        output.get_by_role("button", name="Copy In [1]").click()
        expect(output).to_contain_text("Copied")
        assert "x.to(torch_xla.device())" in lab.page.evaluate("navigator.clipboard.readText()")

        output.get_by_role("button", name="Undo").click()
        expect(output).to_contain_text("took back")
        expect(lab.run(2)).to_have_text("2 runs; no device")
        expect(lab.cell(2).locator(".cm-content")).to_contain_text("except Exception")

        lab.command("docmanager:save")
        assert "总计 42.0" in (tmp_path / "work.ipynb").read_text(encoding="utf-8")
        lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        lab.page.reload()
        expect(output).to_contain_text("This runtime has no GPU")
        expect(output).to_contain_text("总计 42.0")
