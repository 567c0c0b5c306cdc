import json

import nbformat
import pytest

from portnb.cli import main


@pytest.fixture
def save(tmp_path):
    """Saves a notebook of code cells, and of any cells that are given whole."""

    def write(*cells, name="in.ipynb", **fields):
        whole = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        book = {"cells": whole, "metadata": {}, "nbformat": 4, "nbformat_minor": 5, **fields}
        path.write_text(json.dumps(book, indent=1, ensure_ascii=False), encoding="utf-8")
        return path

    return write


@pytest.fixture
def portnb(capsys):
    """Runs a command in this process. Gives its exit status, standard output and standard error."""

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
