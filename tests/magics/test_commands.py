"""`%port_tpu status`, and the hint under a plain cell."""

CHOICE = 'device = torch.device("cuda" if torch.cuda.is_available() else "cpu")'


def test_status(nb):
    assert "off" in (said := nb.run("%port_tpu status").output) and "No fixes" in said
    nb.run(f"import torch\n{CHOICE}")
    nb.run("%port_tpu on --fix all")
    nb.run("x = torch.ones(2).to(device)")
    said = nb.run("%port_tpu status").output
    assert "on, with --fix all" in said and "In [3]: fixed by device-choice" in said
    assert "In [5]: repaired, on xla:0" in said


def test_a_plain_cell_gets_one_line_and_no_change(nb, plain):
    cell = "import torch_xla.core.xla_model as xm\nbefore = 1\nx = xm.get_ordinal()"
    result = nb.attempt(cell)
    assert result.error == plain.attempt(cell).error
    hints = [line for line in result.output.splitlines() if line.startswith("portnb:")]
    assert len(hints) == 1 and "%%port_tpu" in hints[0]
    nb.run("assert before == 1 and 'x' not in dir()")
    assert "portnb:" not in nb.attempt("1 / 0").output
    assert "Start the cell" not in nb.port(cell, "--fix none", fails=True).output
