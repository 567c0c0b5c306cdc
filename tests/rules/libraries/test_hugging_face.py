import importlib.util
import textwrap

import pytest


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"needs {package}")


BERT = """
import os
os.environ["HF_HUB_OFFLINE"] = "1"
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

sizes = dict(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
model = BertForSequenceClassification(BertConfig(**sizes))
start = model.classifier.weight.detach().clone()
data = [{"input_ids": torch.randint(9, (4,)), "labels": torch.tensor(0)} for _ in range(4)]
"""
ARGUMENTS = """
args = TrainingArguments("out", max_steps=1, report_to=[], save_strategy="no", disable_tqdm=True, {})
"""
TRAIN = "Trainer(model, args, train_dataset=data).train()"
TRAINED = """
weight = model.classifier.weight
assert weight.device.type == "xla" and weight.dtype == torch.float32 and not torch.equal(weight.cpu(), start)
"""


@needs("transformers")
def test_the_trainer_trains_on_xla(nb):
    nb.run(BERT)
    nb.run(ARGUMENTS.format(""))
    assert "fused=True" in nb.attempt(TRAIN).error
    result = nb.port(TRAIN)  # the arguments are alive from an earlier cell
    assert result.rules == ["transformers-trainer"] and result.source.strip() == TRAIN
    nb.run(TRAINED)

    cell = ARGUMENTS.format("fp16=True, tf32=True, gradient_checkpointing=True, torch_compile=True") + TRAIN
    assert "tf32" in nb.attempt(cell).error
    nb.run(BERT)
    result = nb.port(cell)
    assert (
        set(result.rules) == {"transformers-trainer", "activation-checkpoint"}
        and "tf32=False" in result.source
    )
    nb.run(TRAINED)
    assert nb.port(result.source).source == result.source

    offered = nb.port("def later():\n    return TrainingArguments('out', optim='paged_adamw_8bit')")
    assert offered.status == "offered"
    assert nb.port("def later():\n    return TrainingArguments('out', use_cpu=True)").findings == []
    assert "adamw_torch" in nb.port("trainer = Trainer(model, train_dataset=data)").source


@needs("accelerate")
def test_accelerate_keeps_its_loop(nb):
    cell = """
        import torch
        from accelerate import Accelerator

        accelerator = Accelerator(mixed_precision="fp16")
        model = torch.nn.Linear(3, 1)
        bias = model.bias.detach().clone()
        sgd = torch.optim.SGD(model.parameters(), lr=1.0)
        model, sgd, loader = accelerator.prepare(model, sgd, torch.utils.data.DataLoader(torch.ones(4, 3), 2))
        for rows in loader:
            sgd.zero_grad()
            accelerator.backward(model(rows).sum())
            sgd.step()
    """
    result = nb.port(cell)
    assert set(result.rules) == {"accelerate-setup"}, result.output
    assert result.source.partition("model = ")[2] == textwrap.dedent(cell).partition("model = ")[2]
    nb.run("assert accelerator.scaler is None and model.bias.device.type == 'xla'")
    nb.run("torch.testing.assert_close(model.bias.detach().cpu(), bias - 4)")
    assert nb.port("def later():\n    return Accelerator(cpu=True, mixed_precision='fp16')").findings == []


@needs("kernels")
def test_a_pretrained_model_changes_its_mode_on_xla(nb, new_shell):
    start = BERT + "import torch_xla\nmodel.save_pretrained('tiny')\nids = torch.tensor([[1, 2, 3]])\n"
    load = "loaded = BertForSequenceClassification.from_pretrained('tiny').to(torch_xla.device())\n"
    cell = "loaded.train()\nloaded.eval()\ngot = loaded(ids.to(loaded.device)).logits.cpu()\n"
    check = "torch.testing.assert_close(got, model.eval()(ids).logits)"
    plain = new_shell(portnb=False)
    plain.run(start + load)
    if not (error := plain.attempt(cell).error):
        pytest.skip("this version of transformers does not look for kernels by default")
    assert "Unsupported device type" in error
    nb.run(start)
    assert nb.port("BertForSequenceClassification.from_pretrained('tiny').train()").findings == []
    nb.run(load)
    assert nb.port(cell).rules == ["hub-kernels"]
    nb.run(check)
    plain.run(next(text for text in nb.cells() if "use_kernels" in text) + "\n" + cell + check)


@needs("kernels")
def test_the_trainer_trains_a_pretrained_model(nb):
    nb.run(
        BERT + "model.save_pretrained('tiny')\nmodel = BertForSequenceClassification.from_pretrained('tiny')"
    )
    nb.port(ARGUMENTS.format("") + "trainer = Trainer(model, args, train_dataset=data)\ntrainer.train()")
    nb.run(TRAINED)


@needs("transformers")
def test_a_list_of_parameters_follows_the_trainers_move(nb):
    nb.run(BERT + "held = list(model.parameters())")
    nb.port(ARGUMENTS.format("") + TRAIN)
    nb.run(TRAINED + "assert any(weight is other for other in held)")


@needs("torchmetrics")
def test_an_accuracy_that_xla_refuses_is_computed_on_the_cpu(ported):
    setup = (
        "import torch, torch_xla\nfrom torchmetrics.functional import accuracy\ny = torch.arange(4).to('xla')"
    )
    cell = "score = accuracy(y % 3, y, 'multiclass', num_classes=4)"
    assert ported(setup, cell, check="assert score.is_xla and score == 0.75").rules == ["axis-of-a-number"]
