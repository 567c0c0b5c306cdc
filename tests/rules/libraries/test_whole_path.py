"""Load, train, save, load again and predict, with the real libraries and tiny models."""

import importlib.util

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="needs the `libraries` extra")

SETUP = """
import os
os.environ["HF_HUB_OFFLINE"] = "1"
import copy
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["<pad>", "</s>", *"abcdefgh"])}, "a"))
core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
names = ["input_ids", "attention_mask"]
words = hf.PreTrainedTokenizerFast(
    tokenizer_object=core, pad_token="<pad>", eos_token="</s>", padding_side="left", model_input_names=names
)
sizes = dict(vocab_size=10, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
torch.manual_seed(0)
config = hf.LlamaConfig(**sizes, tie_word_embeddings=True, initializer_range=1.0, pad_token_id=0, eos_token_id=1)
twin = hf.LlamaForCausalLM(config).eval()
twin.save_pretrained("base")
words.save_pretrained("base")
ids = torch.tensor([[2, 3, 4, 5], [6, 7, 8, 9]])

def same(ours, theirs, tolerance=1e-3):
    torch.testing.assert_close(ours, theirs, check_device=False, atol=tolerance, rtol=tolerance)
"""
T5 = """
config = hf.T5Config(vocab_size=10, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
config.initializer_factor = 5.0
writer = hf.T5ForConditionalGeneration(config).eval()
"""
COMPILES = "import torch_xla.debug.metrics as met\nassert (n := met.metric_data('CompileTime')[0]) <= {}, n\n"


@pytest.fixture
def holds(new_shell):
    """The check passes under portnb, and again on the ported source without it."""

    def run(cell, check, setup="", options=""):
        nb, plain = new_shell(), new_shell(portnb=False)
        nb.run(SETUP + setup)
        result = nb.port(cell, options)
        sources = nb.cells()
        nb.run(check)
        for source in (*sources, check):
            plain.run(source)
        return result

    return run


def test_a_save_keeps_its_ties_and_training_goes_on(holds):
    cell = """
        model = hf.AutoModelForCausalLM.from_pretrained("base", device_map="auto")
        sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in range(2):
            sgd.zero_grad()
            model(ids.cuda(), labels=ids.cuda()).loss.backward()
            sgd.step()
            model.save_pretrained(f"after_{epoch}")
    """
    check = """
        assert model.device.type == "xla"
        sgd = torch.optim.SGD(twin.parameters(), lr=0.1)
        for epoch in range(2):
            sgd.zero_grad()
            twin(ids, labels=ids).loss.backward()
            sgd.step()
            loaded = hf.AutoModelForCausalLM.from_pretrained(f"after_{epoch}")
            same(loaded.state_dict(), twin.state_dict())
            assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    """
    assert {"library-device", "saved-from-xla"} <= set(holds(cell, check).rules)


def test_a_trainer_keeps_its_memory_savings_and_its_checkpoints_open(holds):
    cell = """
        from peft import LoraConfig, PeftModel, get_peft_model

        class Settings(hf.TrainingArguments):
            pass

        model = get_peft_model(hf.AutoModelForCausalLM.from_pretrained("base"), LoraConfig(task_type="CAUSAL_LM"))
        seen = []
        model.base_model.model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *a: seen.append(a[2].dtype))
        args = Settings("out", max_steps=2, save_steps=2, fp16=True, gradient_checkpointing=True, report_to=[])
        hf.Trainer(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in ids]).train()
    """
    check = """
        assert seen == [torch.bfloat16] * 4, seen  # each step's forward pass runs twice
        assert {(p.dtype, p.device.type) for p in model.parameters()} == {(torch.float32, "xla")}
        loaded = PeftModel.from_pretrained(copy.deepcopy(twin), "out/checkpoint-2", torch_device="cpu")
        same(loaded.state_dict(), model.state_dict())
        assert any(p.any() for name, p in loaded.named_parameters() if "lora_B" in name)
    """
    holds(cell, check)


def test_checkpointing_gives_the_same_gradients_under_dropout(holds):
    cell = """
        import torch_xla
        gradients = []
        for saves_memory in (False, True):
            model = copy.deepcopy(bert).to("xla").train()
            if saves_memory:
                model.gradient_checkpointing_enable()
            torch_xla.sync()
            torch_xla.manual_seed(1)
            model(ids.to("xla")).pooler_output.sum().backward()
            torch_xla.sync()
            gradients.append([p.grad.cpu() for p in model.parameters()])
    """
    setup = "bert = hf.BertModel(hf.BertConfig(**sizes, hidden_dropout_prob=0.5, initializer_range=0.5))"
    holds(cell, "same(*gradients)", setup)


@pytest.mark.parametrize(
    ("model", "settings"),
    [("twin", "do_sample=True"), ("twin", "num_beams=2"), ("writer", "do_sample=False")],
)
def test_generate_gives_the_cpus_tokens_for_a_padded_batch(holds, model, settings):
    call = f"generate(**inputs, min_new_tokens=10, max_new_tokens=10, {settings})"
    setup = f'{T5}inputs = words(["a b c", "d"], padding=True, return_tensors="pt")\n'
    setup += f"torch.manual_seed(3)\nwanted = {model}.{call}"
    cell = f"{model}.cuda()\ninputs = inputs.to('cuda')\ntorch.manual_seed(3)\ngot = {model}.{call}"
    result = holds(cell, COMPILES.format(9) + "assert got.is_xla and got.cpu().equal(wanted)", setup)
    assert "library-generate" in result.rules


def test_a_pipeline_runs_on_xla_and_does_not_compile_each_token(holds):
    call = "('a b', do_sample=False, min_new_tokens=10, max_new_tokens=10)"
    setup = f"wanted = hf.pipeline('text-generation', 'base', device='cpu'){call}"
    cell = f"write = hf.pipeline('text-generation', 'base')\ngot = write{call}"
    holds(cell, COMPILES.format(6) + "assert got == wanted and write.model.device.type == 'xla'", setup)


def test_a_trainer_that_keeps_compiling_is_named_with_its_steps(nb):
    nb.run(SETUP + "rows = [{'input_ids': [2] * n, 'labels': [2] * n} for n in range(2, 12)]")
    result = nb.port("""
        args = hf.TrainingArguments("out", per_device_train_batch_size=1, num_train_epochs=1, report_to=[])
        trainer = hf.Trainer(twin, args, train_dataset=rows)
        trainer.train()
    """)
    assert "keeps-compiling" in result.rules and "in 10 steps" in result.said


def test_what_only_cuda_has_is_offered_with_its_cost(nb):
    nb.run(SETUP)
    cell = "model = hf.AutoModelForCausalLM.from_pretrained('base', attn_implementation='flash_attention_2')"
    offered = nb.port(cell, fails=True)
    assert offered.status == "offered" and "more memory" in offered.output
    nb.port(cell, "--fix all")
    nb.run("same(model(ids).logits, twin(ids).logits)")


def test_work_that_stays_on_the_cpu_is_left_alone(nb):
    nb.run(SETUP)
    result = nb.port("""
        model = hf.AutoModelForCausalLM.from_pretrained("base", device_map="cpu")
        model.gradient_checkpointing_enable()
        tokens = model.generate(ids, max_new_tokens=2)
        write = hf.pipeline("text-generation", "base", device="cpu")
        collator = hf.DataCollatorWithPadding(words)
        model.save_pretrained("copy")
        words.save_pretrained("copy")
    """)
    assert result.findings == []


def test_predictions_are_joined_on_the_cpu(holds):
    cell = """
        args = hf.TrainingArguments("out", per_device_eval_batch_size=1, report_to=[])
        got = hf.Trainer(copy.deepcopy(bert), args).predict([{"input_ids": row} for row in ids.repeat(8, 1)])
    """
    check = COMPILES.format(7) + "same(torch.tensor(got.predictions), bert(ids.repeat(8, 1)).logits)"
    holds(cell, check, "bert = hf.BertForSequenceClassification(hf.BertConfig(**sizes)).eval()")


UNET = """
from diffusers import UNet2DModel
blocks = dict(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], block_out_channels=[4])
first = UNet2DModel(4, 1, 1, **blocks, layers_per_block=1, norm_num_groups=2, add_attention=False)
x = torch.randn(2, 1, 4, 4)
"""
TIMM = """
import timm
first = timm.models.VisionTransformer(4, 2, 1, num_classes=2, embed_dim=4, depth=1, num_heads=1)
x = torch.randn(2, 1, 4, 4)
"""


@pytest.mark.parametrize(
    ("setup", "switch", "output", "save", "load"),
    [
        (
            UNET,
            "enable_gradient_checkpointing",
            "(x, 1).sample",
            "model.save_pretrained('out')",
            "UNet2DModel.from_pretrained('out').state_dict()",
        ),
        (TIMM, "set_grad_checkpointing", "(x)", "torch.save(model.state_dict(), 'out')", "torch.load('out')"),
    ],
    ids=["diffusers", "timm"],
)
def test_a_checkpointed_vision_model_trains_and_saves(holds, setup, switch, output, save, load):
    cell = f"""
        model, x = copy.deepcopy(first).cuda(), x.cuda()
        model.{switch}()
        sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        model{output}.square().mean().backward()
        sgd.step()
        {save}
    """
    check = f"""
assert x.is_xla
x = x.cpu()
first{output}.square().mean().backward()
torch.optim.SGD(first.parameters(), lr=0.1).step()
saved = dict({load})
assert not any(tensor.is_xla for tensor in saved.values())
same(saved, dict(first.state_dict()))
"""
    holds(cell, check, setup)


def test_sampling_after_training_compiles_no_graph_for_each_time(holds):
    cell = """
        model, sample = copy.deepcopy(first).cuda(), x.cuda()
        noisy = scheduler.add_noise(sample, sample, torch.tensor([1, 2]).cuda())
        for t in scheduler.timesteps:
            with torch.no_grad():
                sample = scheduler.step(model(sample, t).sample, t, sample).prev_sample
    """
    check = """
wanted = x
for t in scheduler.timesteps:
    wanted = fresh.step(first(wanted, t).sample, t, wanted).prev_sample
assert sample.is_xla
same(sample, wanted)
"""
    setup = "from diffusers import DDIMScheduler\nscheduler, fresh = DDIMScheduler(), DDIMScheduler()\n"
    setup += "scheduler.set_timesteps(20), fresh.set_timesteps(20)"
    assert "scheduler-table" in holds(cell, check + COMPILES.format(8), UNET + setup).rules


def test_a_scheduler_that_is_on_the_host_is_left_alone(nb):
    nb.run(SETUP + UNET + "from diffusers import DDPMScheduler\nimport torch_xla\nx = x.to('xla')")
    assert (
        nb.port("y = DDPMScheduler().step(x, 5, x)\ns = DDPMScheduler()\ny = s.step(x, 5, x)").status
        == "clean"
    )


def test_a_sentence_transformer_saves_and_loads(holds):
    cell = """
        from sentence_transformers import SentenceTransformer
        model = SentenceTransformer("base", device="cuda")
        model.save("out")
        found = model.encode(["a b c"])
    """
    check = "assert model.device.type == 'xla'\n"
    holds(cell, check + "same(found, SentenceTransformer('out', device='cpu').encode(['a b c']))")


def test_a_seq2seq_trainer_predicts_the_cpus_tokens(holds):
    cell = """
        args = hf.Seq2SeqTrainingArguments("out", predict_with_generate=True, generation_max_length=12, report_to=[])
        trainer = hf.Seq2SeqTrainer(copy.deepcopy(writer), args, processing_class=words)
        found = trainer.predict([{"input_ids": row, "labels": row} for row in ids]).predictions
    """
    check = "wanted = writer.generate(ids, max_length=12)\nassert trainer.model.device.type == 'xla'\n"
    check += "same(torch.tensor(found)[:, : wanted.shape[1]], wanted)\n"
    holds(cell, check + COMPILES.format(15), T5 + "writer.generation_config.pad_token_id = 0\n")


def test_quantized_weights_are_offered_unquantized(holds):
    cell = """
        small = hf.BitsAndBytesConfig(load_in_4bit=True)
        model = hf.AutoModelForCausalLM.from_pretrained("base", quantization_config=small, device_map="auto")
    """
    check = (
        "assert model.device.type == 'xla'\nsame(model(ids.to('xla')).logits.float(), twin(ids).logits, 0.2)"
    )
    holds(cell, check, options="--fix all")


@pytest.mark.parametrize("given, offered", [("", True), (", pad_to_multiple_of=16", False)])
def test_a_collator_of_the_users_is_offered_a_multiple(nb, given, offered):
    nb.run(SETUP + "rows = [{'input_ids': [2] * n} for n in range(2, 12)]")
    cell = f"""
        import dataclasses
        @dataclasses.dataclass
        class Collator:
            tokenizer: object
            pad_to_multiple_of: int | None = None
            def __call__(self, rows):
                batch = self.tokenizer.pad(rows, pad_to_multiple_of=self.pad_to_multiple_of, return_tensors="pt")
                return {{**batch, "labels": batch["input_ids"]}}
        args = hf.TrainingArguments("out", per_device_train_batch_size=1, max_steps=6, report_to=[])
        hf.Trainer(twin, args, train_dataset=rows, data_collator=Collator(words{given})).train()
    """
    assert ("varying-length" in nb.port(cell, "--fix all").rules) is offered
    nb.run(COMPILES.format(6))
