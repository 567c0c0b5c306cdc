"""`generate_on_xla` against transformers' own `generate` on the CPU, for seeded models, prompts and settings."""

import importlib.util

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="needs the `libraries` extra")

CHECK = """
import copy, functools, random
import torch, torch_xla
import transformers as hf
from portnb.recipes.generation import generate_on_xla

def make(seed):
    shared = dict(vocab_size=12, pad_token_id=0, eos_token_id=1, bos_token_id=1, num_hidden_layers=1)
    shared |= dict(hidden_size=8, num_attention_heads=2)
    if seed % 3 == 0:
        return hf.LlamaForCausalLM(hf.LlamaConfig(**shared, intermediate_size=8, initializer_range=1.0))
    if seed % 3 == 1:
        return hf.GPT2LMHeadModel(hf.GPT2Config(**shared, n_positions=32, initializer_range=1.0))
    sizes = dict(vocab_size=12, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0, initializer_factor=3.0))

def check(seed):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    model, rows, width = make(seed).eval(), pick([1, 2, 3]), pick([1, 3, 6])
    mask = torch.arange(width) >= torch.tensor([[pick(range(width))] for _ in range(rows)])
    inputs = dict(input_ids=torch.randint(2, 12, (rows, width)) * mask, attention_mask=mask.long())
    settings = dict(max_new_tokens=pick([2, 5, 8]))
    settings |= pick([{}, {"num_beams": 3}, {"do_sample": True, "top_k": 5, "num_return_sequences": 2}])
    settings |= pick([{}, {"repetition_penalty": 1.5}, {"no_repeat_ngram_size": 2}, {"min_new_tokens": 2}])
    on_device = copy.deepcopy(model).to("xla")
    results = []
    for generate, device in (model.generate, "cpu"), (functools.partial(generate_on_xla, on_device), "xla"):
        torch.manual_seed(seed)
        given, logits = {name: value.to(device) for name, value in inputs.items()}, []
        keep = hf.LogitsProcessorList([lambda tokens, scores: logits.append(scores.clone()) or scores])
        tokens = generate(**given, **settings, logits_processor=keep)
        assert tokens.device.type == device
        results.append((tokens, logits))
    torch.testing.assert_close(*results, check_device=False, atol=1e-3, rtol=1e-3)

def continued(generate, device):
    settings = dict(max_new_tokens=3, min_new_tokens=3, output_logits=True, output_attentions=True)
    settings |= dict(return_dict_in_generate=True)
    first = generate(torch.tensor([[3, 4, 5]], device=device), **settings)
    more = generate(first.sequences.repeat(1, 2), past_key_values=first.past_key_values, **settings)
    return first.attentions, more.sequences, more.logits
"""


@pytest.mark.parametrize("seed", range(9))
def test_the_tokens_and_logits_are_those_of_the_cpu(nb, seed):
    nb.run(f"{CHECK}check({seed})")


def test_a_cache_that_is_handed_out_can_be_continued(nb):
    nb.run(CHECK)
    nb.run("""
        torch.manual_seed(0)
        model = make(0).eval()
        model.set_attn_implementation("eager")
        theirs = continued(model.generate, "cpu")
        ours = continued(functools.partial(generate_on_xla, model.to("xla")), "xla")
        torch.testing.assert_close(ours, theirs, check_device=False, atol=1e-3, rtol=1e-3)
    """)
