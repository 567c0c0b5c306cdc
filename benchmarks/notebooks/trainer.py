# A Trainer that fine-tunes a small BERT, with a collator that pads each batch to its longest text.
# `STEPS` and `tick()`, which notes the time at which a step begins, come from benchmarks/workloads.py.
# ruff: noqa: F821

# %% setup
import tempfile

import torch
import transformers as hf
from tokenizers import Tokenizer, models

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
model = hf.BertForSequenceClassification(hf.BertConfig(vocab_size=100, **sizes, **still))
model.classifier.register_forward_pre_hook(lambda *ignored: tick())
core = Tokenizer(models.WordLevel({"[PAD]": 0, "a": 1}, "a"))
tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]")
texts = [torch.randint(1, 100, (length,)).tolist() for length in torch.randint(4, 33, (STEPS * 4,)).tolist()]
rows = [{"input_ids": text, "label": text[0] % 2} for text in texts]
settings = {"output_dir": tempfile.gettempdir(), "per_device_train_batch_size": 4, "num_train_epochs": 1}
settings |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}

# %% gpu
args = hf.TrainingArguments(**settings)
trainer = hf.Trainer(model, args, train_dataset=rows, data_collator=hf.DataCollatorWithPadding(tokenizer))
trainer.remove_callback(hf.PrinterCallback)
results = [trainer.train().training_loss]

# %% unpadded
args = hf.TrainingArguments(optim="adamw_torch", **settings)
trainer = hf.Trainer(model, args, train_dataset=rows, data_collator=hf.DataCollatorWithPadding(tokenizer))
trainer.remove_callback(hf.PrinterCallback)
results = [trainer.train().training_loss]

# %% reference
args = hf.TrainingArguments(optim="adamw_torch", **settings)
collator = hf.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=32)
trainer = hf.Trainer(model, args, train_dataset=rows, data_collator=collator)
trainer.remove_callback(hf.PrinterCallback)
results = [trainer.train().training_loss]
