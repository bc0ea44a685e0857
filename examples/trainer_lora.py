"""Fine-tunes distilgpt2 with LoRA under transformers' Trainer, on the source of Python's textwrap module."""

import argparse
import inspect
import tempfile
import textwrap

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import abreast

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on huggingface.co, or a folder")
parser.add_argument("--steps", type=int, default=10)
options = parser.parse_args()

tokens = AutoTokenizer.from_pretrained(options.model)(inspect.getsource(textwrap), verbose=False)["input_ids"]
rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, 32, 32)]

model = AutoModelForCausalLM.from_pretrained(options.model)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
abreast.parallelize(model, devices=2)  # The one line.

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, max_steps=options.steps, learning_rate=1e-3, logging_steps=2, use_cpu=True)
    Trainer(model, arguments, train_dataset=rows).train()
print(abreast.status(model))
