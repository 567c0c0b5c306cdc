"""Install lines and calls to the TPU's address are only checked as source. None of them is run."""

import textwrap

import pytest

from portnb.engine.static import check
from portnb.model import Options
from portnb.source.cell import Cell

WHEEL = "https://storage.googleapis.com/tpu-pytorch/wheels/torch_xla-1.9-cp37-cp37m-linux_x86_64.whl"


@pytest.fixture
def port(tmp_path):
    def source(text):
        checked = check([Cell(textwrap.dedent(text).lstrip("\n"), 1)], Options(), tmp_path)
        assert not checked.notes
        return checked.cells[0].text

    return source


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (f"!pip install cloud-tpu-client==0.10 torch==1.9.0 {WHEEL}\nx = 1\n", "x = 1\n"),
        (
            f"%pip install -q {WHEEL} \\\n  timm torchmetrics > log\n",
            "%pip install -q timm torchmetrics > log\n",
        ),
        (
            "!curl https://example.com/env-setup.py -o setup.py\n!python setup.py --version 1.7\n!ls\n",
            "!ls\n",
        ),
        ("!curl https://example.com/env-setup.py -o s.py && unzip a.zip\n!python s.py\n", "!unzip a.zip\n"),
        (
            f"!pip uninstall -y torch torchvision\nif True:\n    !pip install {WHEEL}\n",
            "if True:\n    pass\n",
        ),
        (
            'B = "gs://tpu-pytorch/wheels"\nW = "torch-{}-cp36.whl".format(1)\n'
            '!gsutil cp "$B/$W" .\n!pip install "$W"\n',
            'B = "gs://tpu-pytorch/wheels"\nW = "torch-{}-cp36.whl".format(1)\n',
        ),
    ],
)
def test_old_installs_go(port, before, after):
    assert port(before) == after == port(after)


@pytest.mark.parametrize(
    "source",
    [
        "!pip install torch==2.9.0 torch_xla[tpu]==2.9.0\n",
        "!pip install torch==1.9.0 timm\n",
        "import os, torch_xla\nif 'COLAB_TPU_ADDR' in os.environ:\n    tf.f(os.getenv('COLAB_TPU_ADDR'))\n",
        "import os\ntry:\n    address = os.environ['COLAB_TPU_ADDR']\nexcept KeyError:\n    address = None\n",
        "import os, torch_xla\nname = os.environ.get('TPU_NAME', 'local')\n",
        "import torch, torch_xla\nx = torch.ones(1).to('xla:1')\n",
    ],
)
def test_other_lines_stay(port, source):
    assert port(source) == source


def test_the_call_to_the_tpus_address_goes(port):
    before = """
        import os, requests
        def update():
            print("updating")
            url = "http://{}:8475/requestversion".format(os.environ["COLAB_TPU_ADDR"].split(":")[0])
            print(requests.post(url))
    """
    assert port(before) == 'import os, requests\ndef update():\n    print("updating")\n'


def test_check_adds_a_missing_import(port):
    assert port("import torch\ntorch.ones(1, device='xla')\n").startswith("import torch\nimport torch_xla\n")


@pytest.mark.parametrize(
    "test", ["'COLAB_TPU_ADDR' in os.environ", "os.getenv('COLAB_TPU_ADDR') is not None"]
)
def test_a_probe_no_longer_sends_the_work_to_the_cpu(ported, test):
    ported(
        "import os, torch",
        f"""
        if {test}:
            import torch_xla.core.xla_model as xm
            device = xm.xla_device(n=2, devkind="TPU")
        else:
            device = "cpu"
        x = torch.ones(2, device=device)
        """,
        check="assert x.device.type == 'xla' and x.sum().item() == 2",
    )


def test_a_core_from_an_earlier_cell(ported):
    ported(
        "import torch, torch_xla\ndevice = torch.device('xla:1')",
        "x = torch.ones(2).to(device)",
        check="assert str(x.device) == 'xla:0'",
    )


TWO_CORES = "import torch, torch_xla\na = torch.ones(1).to('xla:1')\nb = torch.ones(1).to('xla:2')"


def test_several_missing_cores_are_an_offer(nb):
    assert nb.port(TWO_CORES, fails=True).status == "offered"
    assert nb.port(TWO_CORES, "--fix all").source.count("xla:0") == 2


def test_cores_that_exist_stay(nb):
    assert nb.port(f"import os\nos.environ['CPU_NUM_DEVICES'] = '3'\n{TWO_CORES}").status == "clean"


def test_a_flag_that_holds_the_address(port):
    before = "import os, torch_xla\non_tpu = os.getenv('COLAB_TPU_ADDR')\nsize = 128 if on_tpu else 8\n"
    assert 'on_tpu = importlib.util.find_spec("torch_xla") is not None' in port(before)
