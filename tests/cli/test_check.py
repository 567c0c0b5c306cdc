import json
import subprocess
import sys

GPU = 'import torch\ndevice = torch.device("cuda")'


def test_a_finding_has_its_place_and_a_diff(save, portnb):
    path = save("# notes", "", f"%%port_tpu\n{GPU}")
    before = path.read_bytes()
    status, said, _ = portnb("check", path)
    assert status == 1 and path.read_bytes() == before
    assert "in.ipynb: In [2], line 3: " in said and "[device-choice]" in said
    assert '-device = torch.device("cuda")\n+import torch_xla\n+device = torch_xla.device()' in said
    assert portnb("check", path, "--ignore", "device-choice")[0] == 0


def test_folders_as_json_go_on_past_a_bad_file(save, portnb, tmp_path):
    save(GPU, name="a/gpu.ipynb")
    save(GPU, name="a/.ipynb_checkpoints/gpu-checkpoint.ipynb")
    save("x = 1", 'print "old"', "%%bash\nls", name="b/clean.ipynb")
    save("x <- 1", name="b/r.ipynb", metadata={"language_info": {"name": "R"}})
    assert portnb("check", tmp_path / "b")[0] == 0
    (tmp_path / "a/cut.ipynb").write_text('{"cells": [')
    status, said, errors = portnb("check", tmp_path, tmp_path / "a/gpu.ipynb", "--format", "json")
    cut, gpu, clean, other = json.loads(said)
    assert status == 2 and "cut short" in cut["error"] and "cut short" in errors
    assert [(f["rule"], f["cell"], f["line"]) for f in gpu["findings"]] == [("device-choice", 1, 2)]
    assert "+import torch_xla" in gpu["diff"] and not gpu["findings"][0]["fix"]["applied"]
    assert clean["notes"] == ["In [2] does not parse as Python, so it was not checked."]
    assert "Skipped" in other["notes"][0]


def test_many_files_come_back_in_order(save, tmp_path):
    paths = [save(GPU if number % 2 else "x = 1", name=f"{number:02}.ipynb") for number in range(20)]
    command = [sys.executable, "-m", "portnb", "check", tmp_path, "--format", "json"]
    results = json.loads(subprocess.run(command, capture_output=True).stdout)
    assert [(r["path"], len(r["findings"])) for r in results] == [
        (str(p), i % 2) for i, p in enumerate(paths)
    ]


def test_a_long_cell_gets_the_same_fixes_as_its_parts(save, portnb):
    parts = [f"# {'-' * 100}\nx{number} = torch.ones(2).cuda() + y.cuda()" for number in range(50)]
    found = []
    for cells in (parts, ["\n".join(parts)]):
        (result,) = json.loads(portnb("check", save(GPU, *cells), "--format", "json")[1])
        assert all("+" in finding["fix"]["diff"] for finding in result["findings"])
        found.append([line for line in result["diff"].splitlines() if line.startswith("+x")])
    assert found[0] == found[1] and len(found[0]) == 50 and "cuda" not in "".join(found[0])


def test_an_import_in_a_later_cell_does_not_take_the_name(save, portnb):
    said = portnb("check", save("import torch\nx = torch.ones(1).cuda()", GPU))[1]
    assert "x = torch.ones(1).to(torch_xla.device())" in said


def test_an_empty_folder_is_not_a_pass(portnb, tmp_path):
    status, _, errors = portnb("check", tmp_path)
    assert status == 2 and "no .ipynb" in errors


def test_a_helper_file_is_read_and_left_as_it_is(save, portnb, tmp_path):
    helper = 'import torch\ndef make():\n    return torch.ones(1).to(torch.device("cuda"))\n'
    (tmp_path / "tools.py").write_text(helper)
    status, said, _ = portnb("check", save("import tools\ntools.make()"))
    assert status == 1 and "--- tools.py" in said and (tmp_path / "tools.py").read_text() == helper


def test_escape_codes_in_a_cell_do_not_reach_the_terminal(save, portnb):
    said = portnb("check", save(f"{GPU}  # \x1b[2J"))[1]
    assert "\x1b" not in said and r"\x1b[2J" in said


def test_it_runs_nothing_and_imports_neither_torch_nor_ipython(save, tmp_path):
    path = save("open('ran', 'w')\n!touch ran", GPU)
    script = "import sys, portnb.cli; portnb.cli.main(); print({'torch', 'IPython'} & sys.modules.keys())"
    done = subprocess.run([sys.executable, "-c", script, "check", path], cwd=tmp_path, capture_output=True)
    assert b"device-choice" in done.stdout and done.stdout.strip().endswith(b"set()")
    assert not (tmp_path / "ran").exists()


def test_many_comment_lines_with_crlf_do_not_hang(save, portnb):
    comments = "# a line\r\n" * 200
    assert portnb("check", save(comments + "x = 1", f"{comments}%%port_tpu\r\n{GPU}"))[0] == 1


def test_an_import_is_added_once(save, portnb):
    cells = [f"x{number} = torch.ones(1).cuda()" for number in range(3)]
    assert portnb("check", save("import torch", *cells))[1].count("+import torch_xla") == 1
