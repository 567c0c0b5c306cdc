"""Small transformers models give the CPU's values once ported, and can be saved, seeded and put in a pipeline."""

import importlib.util

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
GPT = """
import os
os.environ["HF_HUB_OFFLINE"] = "1"
import torch, torch_xla, transformers
from transformers import AutoModelForCausalLM

torch.manual_seed(0)
config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
model = AutoModelForCausalLM.from_config(config).eval()
"""
PIPELINE = """
from tokenizers import Tokenizer, models, pre_tokenizers
words = Tokenizer(models.WordLevel({word: i for i, word in enumerate("abcdefghi")}, "a"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a")
pipe = transformers.pipeline("feature-extraction", model=model, tokenizer=tokenizer)
wanted = pipe("b c")
"""
IS_TIED = "assert model.device.type == 'xla' and model.lm_head.weight is model.transformer.wte.weight\n"
EXPERTS = (
    "hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1"
)


@pytest.mark.parametrize(
    ("config", "rule"),
    [
        (f"MixtralConfig(vocab_size=9, {EXPERTS})", "op-differs"),
        (f"Qwen3MoeConfig(vocab_size=9, moe_intermediate_size=8, num_experts=9, {EXPERTS})", "op-differs"),
        ("XLNetConfig(vocab_size=9, d_model=8, n_layer=1, n_head=1, d_inner=8)", "slice-past-start"),
    ],
)
def test_a_model_that_fails_in_its_library(ported, config, rule):
    setup = f"""{GPT}
model = AutoModelForCausalLM.from_config(transformers.{config}).eval()
def measure():
    model.zero_grad()
    logits = model(torch.tensor([[1, 2, 3, 7]]).to(model.device)).logits
    logits.square().sum().backward()
    return [logits.cpu(), *(p.grad.cpu().clone() for p in model.parameters() if p.grad is not None)]
wanted = measure()
"""
    cell = 'model.to("xla")\ngot = measure()'
    assert rule in ported(setup, cell, check="torch.testing.assert_close(got, wanted)").rules


def test_a_pipeline_of_an_earlier_cell(ported):
    check = IS_TIED + "torch.testing.assert_close(torch.tensor(got), torch.tensor(wanted))"
    ported(GPT + PIPELINE, 'got = pipe("b c")', check=check)


def test_a_map_that_names_one_gpu(ported):
    cell = 'model = AutoModelForCausalLM.from_pretrained("saved", device_map={"": 0})'
    ported(GPT + 'model.save_pretrained("saved")', cell, check=IS_TIED)


@pytest.mark.parametrize("save", ["model.eval().{}", "[one.{} for one in [model]]", "done = model.eval().{}"])
def test_a_save_in_an_expression(ported, save):
    cell = 'model.to("xla")\n' + save.format('save_pretrained("saved")')
    check = "assert AutoModelForCausalLM.from_pretrained('saved').lm_head.weight.equal(wanted)"
    ported(GPT + "wanted = model.lm_head.weight.detach().clone()", cell, check=IS_TIED + check)


def test_a_tie_that_the_library_restores_is_left_alone(nb):
    nb.run(GPT)
    assert nb.port('model.to("xla")\nmodel.tie_weights()\n' + IS_TIED).findings == []


def test_the_librarys_seed_reaches_the_librarys_draws(ported, plain):
    setup = GPT + 'model.to("xla").tie_weights()'
    cell = """
def draw():
    transformers.set_seed(1)
    return model.train()(torch.tensor([[1, 2, 3, 4]]).to("xla")).logits.tolist()
same = draw() == draw()
"""
    plain.run(f"{setup}{cell}assert not same")
    assert "device-seed" in ported(setup, cell, check="assert same").rules
