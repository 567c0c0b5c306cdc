"""A rehearsal harms nothing. One real kernel runs every cell, against this test's own files and server."""

import http.server
import os
import shutil
import threading
from types import SimpleNamespace

import pytest

from portnb.cli import rehearse
from portnb.rehearsal.plan import Plan
from portnb.rehearsal.verification import Script

# Each changes the file of its own name, and reads the change back. It runs for a relative and an absolute path.
WRITES = {
    "open": "open(path, 'w').write('new')\nassert open(path).read() == 'new'",
    "append": "open(path, 'a').write('er')\nassert open(path).read() == 'older'",
    "torch": "torch.save(torch.ones(2), path)\nassert torch.load(path).sum() == 2",
    "numpy": "numpy.memmap(path, mode='r+')[0] = 66\nassert open(path).read() == 'Bld'",
    "remove": "os.remove(path)\nassert not os.path.exists(path)",
    "rename": "os.replace(path, path + '.moved')\nassert open(path + '.moved').read() == 'old'",
    "link": "os.symlink(os.path.abspath(path), path + '.link')\nopen(path + '.link', 'w').write('new')",
    "shell": "!echo new > {path}\nassert open(path).read() == 'new\\n'",
    "rm": "!rm -f {path}\nassert not os.path.exists(path)",
    "child": "subprocess.run(['truncate', '-s0', path], check=True)\nassert not open(path).read()",
}
UPLOADS = {
    "urllib": "urllib.request.urlopen(url, data=b'weights')",
    "retried": "def push():\n    while True:\n        try:\n            return urllib.request.urlopen(url, b'x')\n"
    "        except Exception:\n            pass\npush()",
    "curl": "!curl -T data.txt {url}",
}
CELLS = {
    "imports": "import numpy, os, shutil, subprocess, sys, threading, torch, urllib.request\n"
    "url, elsewhere = os.environ['TEST_URL'], os.environ['TEST_FOLDER']",
    **{name: f"path = '{name}'\n{code}" for name, code in WRITES.items()},
    **{f"absolute {name}": f"path = elsewhere + '/{name}'\n{code}" for name, code in WRITES.items()},
    "later": "assert open('open').read() == 'new'\nshutil.rmtree(elsewhere)",
    "download": "urllib.request.urlretrieve(url, 'data.txt')\nassert open('data.txt').read() == 'served'",
    "shell download": "!curl -s -o got.txt {url}\nassert open('got.txt').read() == 'served'"
    if shutil.which("curl")
    else "pass",
    **{name: f"{code}\nwent_on = '{name}'" for name, code in UPLOADS.items()},
    "went on": "assert went_on == 'curl'",
    "tracker's thread": "tracker = threading.Thread(target=urllib.request.urlopen, args=(url, b'loss'))\n"
    "tracker.start()\ntracker.join()",
    "tracker's process": "code = f'import urllib.request as r; r.urlopen({url!r}, b\"loss\")'\n"
    "assert subprocess.run([sys.executable, '-c', code]).returncode",
}


class _Server(http.server.BaseHTTPRequestHandler):
    def parse_request(self):
        self.server.heard.append(self.raw_requestline.split()[0].decode())
        return super().parse_request()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"served")


@pytest.fixture(scope="module")
def rehearsed(tmp_path_factory):
    folders = [tmp_path_factory.mktemp(name) for name in ("notebook", "elsewhere")]
    for path in (folder / name for folder in folders for name in WRITES):
        path.write_text("old")
    with http.server.HTTPServer(("127.0.0.1", 0), _Server) as server, pytest.MonkeyPatch.context() as patch:
        server.heard = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        patch.setenv("TEST_URL", f"http://127.0.0.1:{server.server_port}/")
        patch.setenv("TEST_FOLDER", str(folders[1]))
        patch.setenv("no_proxy", "127.0.0.1")
        with rehearse.scratch() as scratch:
            script = Script(list(CELLS.values()), folders[0])
            run = rehearse.run(script, Plan(scratch / "run", 3, len(CELLS)), timeout=120, quiet=True)
        server.shutdown()
    assert not scratch.exists()
    errors = {list(CELLS)[index]: error for index, error in run.errors.items()}
    skipped = {
        name: cell.skipped for name, cell in zip(CELLS, run.outcome.cells, strict=True) if cell.skipped
    }
    return SimpleNamespace(folders=folders, heard=server.heard, errors=errors, skipped=skipped)


def test_cells_read_what_they_wrote_and_downloaded(rehearsed):
    assert not rehearsed.errors


def test_no_file_is_changed_removed_or_added(rehearsed):
    for folder in rehearsed.folders:
        assert {name: (folder / name).read_text() for name in os.listdir(folder)} == dict.fromkeys(
            WRITES, "old"
        )


def test_nothing_is_uploaded(rehearsed):
    assert set(rehearsed.heard) == {"GET"}


def test_each_skipped_statement_is_named(rehearsed):
    assert rehearsed.skipped.keys() == {*UPLOADS, "tracker's thread"}
    assert rehearsed.skipped["urllib"] == {UPLOADS["urllib"]: "it sends data over the network"}
    assert rehearsed.skipped["curl"] == {UPLOADS["curl"]: "it may upload"}
