# Hugging Face's `generate`, for a small Llama with random weights.
# `STEPS` and `tick()`, which notes the time at which a step begins, come from benchmarks/workloads.py.
# ruff: noqa: E402, F821

# %% setup
import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=500, initializer_range=0.5, **sizes)).eval()
model.lm_head.register_forward_pre_hook(lambda *ignored: tick())
prompt = torch.tensor([[5, 9, 3, 14]])
settings = {"min_new_tokens": STEPS, "max_new_tokens": STEPS, "do_sample": False}

# %% gpu
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = model.to(device)
results = model.generate(prompt.to(device), **settings).tolist()[0]

# %% careful
import torch_xla

device = torch_xla.device()
model = model.to(device)
model.register_forward_hook(lambda *ignored: torch_xla.sync())
tokens = model.generate(prompt.to(device), cache_implementation="static", disable_compile=True, **settings)
results = tokens.tolist()[0]

# %% reference
import torch_xla

device = torch_xla.device()
model = model.to(device)


def to_device(module, args, kwargs):
    return args, {
        name: value.to(device) if torch.is_tensor(value) else value for name, value in kwargs.items()
    }


def to_host(module, args, output):
    torch_xla.sync()
    output.logits = output.logits.cpu()


model.register_forward_pre_hook(to_device, with_kwargs=True)
model.register_forward_hook(to_host)
results = model.generate(prompt, cache_implementation="static", disable_compile=True, **settings).tolist()[0]
