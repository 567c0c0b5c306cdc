"""A real JupyterLab on loopback, open in headless Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager

import nbformat
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PATIENCE = int(os.getenv("LAB_PATIENCE", 90_000))  # milliseconds
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


class Lab:
    def __init__(self, page):
        self.page = page

    def command(self, name, **arguments):
        self.page.evaluate("async ([n, a]) => { await jupyterapp.commands.execute(n, a) }", [name, arguments])

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def select(self, index):
        self.page.evaluate("i => { jupyterapp.shell.currentWidget.content.activeCellIndex = i }", index)

    def run(self, index):
        """Run a cell, wait for it to end, and return its output area."""
        self.select(index)
        self.command("notebook:run-cell")
        return self.cell(index).locator(".jp-Cell-outputArea")

    def _edit(self, call, *arguments):
        self.page.evaluate(f"a => {{ jupyterapp.shell.currentWidget.model.sharedModel.{call} }}", arguments)

    def insert(self, index, source, kind="code"):
        self._edit("insertCell(...a)", index, {"cell_type": kind, "source": source})

    def move(self, index, to):
        self._edit("moveCell(...a)", index, to)

    def delete(self, index):
        self.select(index)
        self.command("notebook:delete-cell")

    def type(self, index, source):
        """Replace a cell's text, at the keyboard."""
        self.cell(index).locator(".cm-content").click()
        self.page.keyboard.press("Control+a")
        self.page.keyboard.insert_text(source)

    def theme(self, name):
        self.command("apputils:change-theme", theme=name)
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", name)
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)


@contextmanager
def open_lab(folder, cells, width=1180, height=1500, scale=1):
    """Yields a `Lab` that shows these cells as `folder/work.ipynb`."""
    code = [nbformat.v4.new_code_cell(textwrap.dedent(cell).strip("\n")) for cell in cells]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=code, metadata=kernel), folder / "work.ipynb")
    expect.set_options(timeout=PATIENCE)
    with _server(folder) as (url, token), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": width, "height": height}, device_scale_factor=scale)
        page.set_default_timeout(PATIENCE)
        page.goto(f"{url}lab/tree/work.ipynb?token={token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        page.evaluate("async () => { await jupyterapp.restored; jupyterapp.shell.collapseLeft() }")
        yield Lab(page)
        browser.close()


@contextmanager
def _server(folder):
    home = folder / ".jupyter"
    for name, values in _SETTINGS.items():
        path = home / "settings/@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    places = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | dict.fromkeys(places, str(home))
    environment |= {"JUPYTERLAB_SETTINGS_DIR": str(home / "settings"), "JUPYTER_TOKEN": secrets.token_hex()}
    environment |= {"PJRT_DEVICE": "CPU", "PORTNB_NO_PANEL": ""}
    command = [
        sys.executable,
        "-m",
        "jupyterlab",
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
    ]
    command += ["--expose-app-in-browser", "--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with open(home / "log", "w") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + PATIENCE / 1000
        while not list(home.glob("jpserver-*-open.html")):  # written after the server's address
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.2)
        yield json.loads(next(home.glob("jpserver-*.json")).read_text())["url"], environment["JUPYTER_TOKEN"]
    finally:
        server.terminate()
        try:
            server.wait(20)
        except subprocess.TimeoutExpired:  # it can hang while it shuts down
            server.kill()
            server.wait()
