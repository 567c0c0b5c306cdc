"""The failures in tests/cases, each ported cell by cell ("magic") and as a whole notebook ("notebook")."""

import importlib.util
import re
from pathlib import Path

import pytest

CASES = sorted(Path(__file__).parent.glob("cases/*/*.py"))
LIBRARIES = ("transformers", "trl", "diffusers", "sentence_transformers", "safetensors", "lightning", "onnx")
ROLE = re.compile(r"^# %% (setup|port|check|reference)[ \t]*\n", re.MULTILINE)


def read(path):
    head, *parts = ROLE.split(path.read_text(encoding="utf-8"))
    cells = list(zip(parts[::2], map(str.strip, parts[1::2]), strict=True))
    header = dict(re.findall(r"^# (\w+): (.*)$", head, re.MULTILINE))
    return header, [cell for cell in cells if cell[0] in ("setup", "port")], dict(cells).get("check", "pass")


def run_cells(shell, cells, options, ported_roles, fails):
    results = []
    for role, source in cells:
        if role in ported_roles:
            results.append(shell.port(source, options, fails if role == "port" else False))
        else:
            shell.run(source)
    return results


@pytest.mark.parametrize("mode", ["magic", "notebook"])
@pytest.mark.parametrize("path", CASES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_case(path, mode, new_shell):
    header, cells, check = read(path)
    imported = re.findall(r"(?m)^(?:import|from) (\w+)", path.read_text(encoding="utf-8"))
    if missing := [name for name in LIBRARIES if name in imported and not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {missing[0]}")
    expect, options = header["expect"], header.get("options", "")
    roles = ("port",) if mode == "magic" else ("setup", "port")
    if expect == "offer":
        if mode == "magic":
            last = run_cells(new_shell(), cells, options, roles, fails=None)[-1]
            unsafe = [f["fix"] for f in last.findings if f["fix"] and f["fix"]["safety"] == "unsafe"]
            assert {fix["applied"] for fix in unsafe} == {False}, last.output
        options += " --fix all"
    shell = new_shell()
    results = run_cells(shell, cells, options, roles, fails=None if expect in ("explain", "sound") else False)
    if expect == "sound" and results[-1].error:
        assert results[-1].status == "offered", results[-1].output
        return
    output = "\n".join(result.output for result in results)
    if expect in ("explain", "warn"):
        last = next((result for result in results if result.error), results[-1])
        assert re.search(header["says"], last.said, re.IGNORECASE | re.DOTALL), output
        assert expect == "warn" or re.search(header["error"], last.error or "", re.DOTALL), output
        return
    if expect == "clean":
        assert not [f for result in results for f in result.findings if f["fix"]], output
    if mode == "notebook":
        ported, shell = shell.cells(), new_shell(portnb=False)
        for source in ported:
            assert (error := shell.attempt(source).error) is None, f"{error}\n{source}"
    assert (error := shell.attempt(check).error) is None, f"{error}\n{output}"
