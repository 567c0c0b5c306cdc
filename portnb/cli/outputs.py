"""The files that `portnb port` writes, and those that it must not replace."""

from __future__ import annotations

import json
import os
from pathlib import Path

from portnb.model import Report
from portnb.notebook import files as notebook
from portnb.notebook import helper_files, scripts
from portnb.notebook.export import Export
from portnb.notebook.files import FileError
from portnb.views import sharing
from portnb.views.summary import Summary

_WIDGET = "application/vnd.jupyter.widget-view+json"
_REPORT_MARKS = (b"<title>portnb report</title>", b'"status": ')


def _require_apart(source: Path, path: Path) -> None:
    notebook.require_writable(path)
    if os.path.exists(path) and path.samefile(source):
        raise FileError(f"cannot write {path}: it is the input, which portnb never changes")


def require_sound_report(source: Path, report: Path | None) -> None:
    if report is None:
        return
    if report.suffix.lower() not in (".html", ".json"):
        raise FileError(f"cannot write {report}: a report's name ends in .html or .json")
    _require_apart(source, report)
    if _holds_something(report) and not _is_report(report):
        raise FileError(f"cannot write {report}: it exists, and is not one of portnb's reports")


def require_sound_paths(source: Path, output: Path, report: Path | None) -> None:
    _require_apart(source, output)
    if report and os.path.realpath(report) == os.path.realpath(output):
        raise FileError(f"cannot write both the notebook and the report to {output}")
    if scripts.is_script(source) != scripts.is_script(output):
        raise FileError(
            f"cannot write {output}: a notebook is ported to a notebook, and a .py file to a .py file"
        )
    if _holds_something(output) and scripts.is_script(output):
        if "torch_xla" not in scripts.text_of(output):
            raise FileError(f"cannot write {output}: it exists, and is not an earlier port")
    elif _holds_something(output) and _existing(output) is None:
        raise FileError(f"cannot write {output}: it exists, and is not a Python notebook")
    require_sound_report(source, report)
    helper_files.require_replaceable(helper_files.folder_beside(output))


def _holds_something(path: Path) -> bool:
    return os.path.exists(path) and path.stat().st_size > 0


def _existing(path: Path) -> notebook.Json | None:
    try:
        return notebook.read(path)
    except FileError:
        return None


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(400)
    return start.strip() == b"[]" or any(mark in start for mark in _REPORT_MARKS)


def place_for_unfinished(output: Path) -> Path:
    """A run that stopped replaces only what another such run left."""
    path = output
    if scripts.is_script(path):
        return path.with_suffix(".partial.py") if _holds_something(path) else path
    while _holds_something(path) and not _has_stopped(path):
        if path != output and _existing(path) and path.stem.endswith(".partial"):
            break
        path = path.with_name(f"{path.stem}.partial.ipynb")
    return path


def _has_stopped(path: Path) -> bool:
    cells = notebook.code_cells(_existing(path) or {"cells": []})
    outputs = (o for c in cells if "raises-exception" not in notebook.tags(c) for o in c.get("outputs") or ())
    return any(isinstance(output, dict) and output.get("output_type") == "error" for output in outputs)


def write_notebook(path: Path, ported: Export) -> None:
    for cell in notebook.code_cells(ported.book):
        for output in cell["outputs"]:  # a widget's state dies with its kernel, so only its text is kept
            output.get("data", {}).pop(_WIDGET, None)
        cell["outputs"] = [output for output in cell["outputs"] if output.get("data", True)]
    ported.complete(path, {})
    ported.write(path)


def write_report(path: Path, reports: list[Report], summary: Summary) -> None:
    if path.suffix.lower() == ".json":
        data = [sharing.shareable(report).to_dict() for report in reports]
        for last in data[-1:]:  # so that the file stays a list of reports
            last["summary"] = summary.to_dict()
        notebook.write_text(path, json.dumps(data, indent=1, ensure_ascii=False) + "\n")
    else:
        from portnb.views import html, table  # it brings matplotlib

        notebook.write_text(path, html.page(reports, table.html(summary)))
