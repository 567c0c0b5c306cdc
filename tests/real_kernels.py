"""A real ipykernel, driven as a front end drives it: cells, saved outputs, widgets and clicks."""

import os
import re
import sys
import textwrap
import uuid
from dataclasses import dataclass, field

import nbformat
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

WIDGET = "application/vnd.jupyter.widget-view+json"
_OUTPUTS = ("stream", "display_data", "execute_result", "error")


@dataclass
class Cell:
    source: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    outputs: list = field(default_factory=list)  # as a notebook would save them
    reply: dict | None = None

    def of(self, kind):
        return [output for output in self.outputs if output.output_type == kind]

    @property
    def printed(self):
        return "".join(output.text for output in self.of("stream"))

    @property
    def value(self):
        return next((output.data["text/plain"] for output in self.of("execute_result")), None)

    @property
    def error(self):
        return next((f"{output.ename}: {output.evalue}" for output in self.of("error")), None)

    @property
    def traceback(self):
        return re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(self.of("error")[0].traceback))

    @property
    def report(self):
        """The text of the output that holds portnb's report."""
        shown = (o.data["text/plain"] for o in self.of("display_data") if "text/html" in o.data)
        return next((text for text in shown if "portnb" in text), None)

    @property
    def html(self):
        return "".join(output.data.get("text/html", "") for output in self.of("display_data"))

    @property
    def panel(self):
        return next((o.data[WIDGET]["model_id"] for o in self.of("display_data") if WIDGET in o.data), None)


class Kernel:
    def __init__(self, folder, **environment):
        self.manager = KernelManager(transport="ipc", ip=str(folder / "k"))
        arguments = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=arguments, language="python")
        inherited = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
        settings = {"PJRT_DEVICE": "CPU", "IPYTHONDIR": str(folder), "PORTNB_NO_PANEL": "", **environment}
        self.manager.start_kernel(cwd=folder, env=inherited | settings)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(300)
        self.widgets = {}  # the state of each open widget, by its id
        self._displays = {}

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def send(self, source, cell_id=None, allow_stdin=False, stop_on_error=True):
        cell = Cell(textwrap.dedent(source).strip("\n"), cell_id or uuid.uuid4().hex)
        content = {"code": cell.source, "silent": False, "store_history": True, "user_expressions": {}}
        content |= {"stop_on_error": stop_on_error, "allow_stdin": allow_stdin}
        return cell, self._request("execute_request", content, {"cellId": cell.id})

    def wait(self, cell, request, hear=lambda message: None):
        self._follow(request, cell, hear)
        while (reply := self.client.get_shell_msg(timeout=300))["parent_header"]["msg_id"] != request:
            pass
        cell.reply = reply["content"]
        return cell

    def attempt(self, source, cell_id=None, hear=lambda message: None):
        """Run a cell, which may fail. With `stop_on_error` the kernel might abort the next one too."""
        return self.wait(*self.send(source, cell_id, stop_on_error=False), hear)

    def run(self, source, cell_id=None):
        cell = self.attempt(source, cell_id)
        assert cell.reply["status"] == "ok", cell.outputs
        return cell

    def parts(self, widget):
        """A widget's id and those of everything in it."""
        children = (child.removeprefix("IPY_MODEL_") for child in self.widgets[widget].get("children", ()))
        return [widget, *(part for child in children for part in self.parts(child))]

    def button(self, cell, description):
        found = (p for p in self.parts(cell.panel) if self.widgets[p].get("description") == description)
        return next(found, None)

    def click(self, cell, description, times=1, hear=lambda message: None):
        """Returns what was sent outside any cell, which a front end would drop."""
        data = {"method": "custom", "content": {"event": "click"}}
        content, lost = {"comm_id": self.button(cell, description), "data": data}, Cell("")
        for request in [self._request("comm_msg", content) for _ in range(times)]:
            self._follow(request, lost, hear)
        return lost.outputs

    def said(self, cell):
        """The HTML in a cell's panel."""
        values = (self.widgets[part].get("value") for part in self.parts(cell.panel))
        return "".join(value for value in values if isinstance(value, str))

    def _request(self, kind, content, metadata=None):
        message = self.client.session.msg(kind, content, metadata=metadata)
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def _follow(self, request, cell, hear):
        while True:
            message = self.client.get_iopub_msg(timeout=300)
            kind, content = message["msg_type"], message["content"]
            own = message["parent_header"].get("msg_id") == request
            if kind in _OUTPUTS and own:
                cell.outputs.append(output := nbformat.v4.output_from_msg(message))
                self._displays[content.get("transient", {}).get("display_id")] = output
            elif kind == "update_display_data" and content["transient"]["display_id"] in self._displays:
                self._displays[content["transient"]["display_id"]].data = content["data"]
            elif kind in ("comm_open", "comm_msg"):
                self.widgets.setdefault(content["comm_id"], {}).update(content["data"].get("state", {}))
            elif kind == "comm_close":
                self.widgets.pop(content["comm_id"], None)
            elif kind == "status" and own and content["execution_state"] == "idle":
                return
            hear(message)
