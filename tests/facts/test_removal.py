import pytest

from portnb.fixes.editor import Editor

SETUP = """
    import os, requests
    ids, log, loss = iter([0, 1]), [], torch.ones(1)
    def remember():
        log.append(1)
"""


def safety_of_removing_the_first(notebook, code):
    evidence, statements = notebook(SETUP, code)
    edit = Editor(evidence)
    edit.remove(statements[0])
    return edit.fix("Remove it.").safety


@pytest.mark.parametrize(
    "code",
    [
        "torch.cuda.set_device(int(os.environ['LOCAL_RANK']))",
        "print('memory', torch.cuda.memory_summary())",
        "torch.backends.cudnn.benchmark = True",
        "assert torch.cuda.is_available(), f'{log} needs a GPU'",
        "if not torch.cuda.is_available():\n    print('no GPU')\n    sys.exit(1)",
        "name = torch.cuda.get_device_name(0)",
        "requests.post('http://' + os.environ['COLAB_TPU_ADDR'])",
        "import torch_npu",
    ],
)
def test_what_only_talks_to_the_accelerator_can_go(notebook, code):
    assert safety_of_removing_the_first(notebook, code) == "safe"


@pytest.mark.parametrize(
    "code",
    [
        "torch.cuda.set_device(next(ids))",
        "torch.cuda.set_device(next(not_in_sight))",
        "torch.cuda.nvtx.mark(remember())",
        "print(loss, torch.cuda.memory_summary())",
        "print('done')",
        "assert loss > 0",
        "assert torch.cuda.is_available() and loss > 0",
        "name = torch.cuda.get_device_name(0)\nlog.append(name)",
        "requests.post('http://localhost/results')",
        "import json\njson.dumps(1)",
    ],
)
def test_anything_else_is_only_offered(notebook, code):
    assert safety_of_removing_the_first(notebook, code) == "unsafe"


@pytest.mark.parametrize(("argument", "safety"), [("len(log)", "safe"), ("next(ids)", "unsafe")])
def test_an_argument_goes_only_if_it_does_nothing(notebook, argument, safety):
    evidence, (statement,) = notebook(SETUP, f"torch.Generator({argument})")
    edit = Editor(evidence)
    edit.drop_arguments(statement.value, *statement.value.args)
    assert edit.fix("Drop it.").safety == safety
