import importlib.util
import subprocess
import sys

import pytest

from portnb.rules.versions.renamed_api import changes
from portnb.rules.versions.xla_import_fails import diagnosis


def test_the_table_matches_the_installed_release(plain):
    plain.run("""
        import pkgutil
        def exists(name):
            try:
                pkgutil.resolve_name(name)
            except (ImportError, AttributeError):
                return False
            return True
    """)
    assert all(change.source.startswith("https://") for change in changes().values())
    new = [change.now for change in changes().values() if change.now]
    assert plain.run(f"[name for name in {list(changes())} if exists(name)]").value == "[]"
    assert plain.run(f"[name for name in {new} if not exists(name)]").value == "[]"


def test_renames_under_any_alias(ported):
    ported(
        "import torch, torch_xla.core.xla_model as core",
        """
        from torch_xla.core.xla_model import xrt_world_size, master_print
        from torch_xla.experimental import pjrt
        import torch_xla.experimental.xla_sharding as xs
        import torch_xla.utils.gcsfs as gcs
        """,
        """
        def describe():
            return xrt_world_size(defval=1), core.get_ordinal(defval=0), pjrt.world_size(), pjrt.using_pjrt()
        found = describe(), core.get_xla_supported_devices(devkind="TPU"), xs.Mesh.__name__
        """,
        check="assert found == ((1, 0, 1, True), ['xla:0'], 'Mesh'), found",
    )


def test_a_name_with_no_successor_is_explained(nb):
    result = nb.port("import torch_xla.amp\nscaler = torch_xla.amp.GradScaler()", fails=True)
    assert "bfloat16" in result.said and result.status == "failed"


def test_names_that_work_or_are_checked_stay(nb):
    cell = """
        import torch_xla.core.xla_model as xm
        size = xm.xrt_world_size() if hasattr(xm, "xrt_world_size") else 1
        xm.mark_step(), xm.get_xla_supported_devices(1)
    """
    assert nb.port(cell).status == "clean"


@pytest.mark.no_device
def test_an_absent_package_is_explained(nb):
    nb.run("""
        import sys
        sys.path[:] = [folder for folder in sys.path if "site-packages" not in folder]
        for name in [name for name in sys.modules if name.startswith("torch_xla")]:
            del sys.modules[name]
    """)
    result = nb.port("import torch_xla.core.xla_model as xm", fails=True)
    assert result.rules == ["xla-import-fails"] and "pip install torch==" in result.said
    assert nb.port("import no_such_package", fails=True).rules == []


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("ImportError: libpython3.11.so.1.0: cannot open shared object file", "apt install libpython3.11"),
        ("ImportError: _XLAC.cpython-311-x86_64-linux-gnu.so: undefined symbol: _ZN3c10", "torch-xla=="),
    ],
)
def test_a_broken_binary_is_explained(message, advice):
    assert advice in diagnosis(message)[1]


@pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="needs torch-xla")
def test_the_device_is_named_before_the_import(tmp_path):
    """The other shells start with torch-xla imported, so this takes a process of its own."""
    script = """
import portnb
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance(ipython_dir=".")
shell.run_cell("%load_ext portnb")
shell.run_cell("import torch\\ndef ones(where):\\n    return torch.ones(2).to(where)", store_history=True)
assert "xla" in str(shell.run_cell("ones('xla')", store_history=True).error_in_exec)
shell.run_cell("%%port_tpu\\nx = ones('xla')", store_history=True).raise_error()
assert portnb.last_report().source.startswith("import torch_xla")
assert shell.user_ns["x"].device.type == "xla" and shell.user_ns["x"].sum().item() == 2
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
