"""`%port_tpu status`, and the hint under a plain cell."""

CHOICE = 'device = torch.device("cuda" if torch.cuda.is_available() else "cpu")'


def test_status(nb):
    assert "off" in (said := nb.run("%port_tpu status").output) and "No fixes" in said
    nb.run(f"import torch\n{CHOICE}")
    nb.run("%port_tpu on --fix all")
    nb.run("x = torch.ones(2).to(device)")
    said = nb.run("%port_tpu status").output
    assert "on, with --fix all" in said and "In [3]: fixed by device-choice" in said
    assert said.splitlines()[-1].startswith("Ready for a TPU") and "In [5]  xla" in said


def test_a_plain_cell_gets_one_line_and_no_change(nb, plain):
    cell = "import torch_xla.core.xla_model as xm\nbefore = 1\nx = xm.get_ordinal()"
    result = nb.attempt(cell)
    assert result.error == plain.attempt(cell).error
    hints = [line for line in result.output.splitlines() if line.startswith("portnb:")]
    assert len(hints) == 1 and "%%port_tpu" in hints[0]
    nb.run("assert before == 1 and 'x' not in dir()")
    assert "portnb:" not in nb.attempt("1 / 0").output
    assert "Start the cell" not in nb.port(cell, "--fix none", fails=True).output


def test_the_cause_of_an_error_leads_and_the_diff_is_net(nb):
    nb.run("import torch\ndef early():\n    return torch.ones(1).cuda()")
    nb.port("a = torch.ones(1).cuda()")
    result = nb.port("b = early().cuda()\nc = torch.ones(2).cuda()\nb @ torch.ones(3, 3).cuda()", fails=True)
    assert result.findings[0]["fix"] is None and len(result.findings) > 3
    report = result.output.partition("portnb: ")[2].partition("-----")[0].strip()
    assert report.count("Applied:") == 1 and "%port_tpu export" in report.splitlines()[-1]
    diffs = report.split("  --- ")[1:]
    assert [diff.splitlines()[0] for diff in diffs] == ["In [2]", "In [3]", "In [4]"]
    for diff in diffs:
        added, removed = ({line[3:] for line in diff.splitlines() if line[2:3] == sign} for sign in "+-")
        assert added & removed <= {""} < added | {""}


def test_a_cell_that_only_chooses_the_device_says_so(nb):
    output = nb.port(f"import torch\n{CHOICE}").output
    assert "The XLA device is chosen" in output and "Device: cpu" not in output


def test_a_cell_that_failed_without_the_magic_is_not_ported_beside_itself(nb):
    nb.run("import torch\nmodel = torch.nn.Linear(2, 2)")
    source = "device = torch.device('cuda')\nmodel.to(device)"
    assert nb.attempt(source).error
    assert {finding["cell"] for finding in nb.port(source).findings} == {4}
