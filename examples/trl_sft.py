"""Fine-tunes distilgpt2 with LoRA under trl's SFTTrainer, on the docstrings of Python's statistics module."""

import argparse
import inspect
import statistics
import tempfile

import datasets
import peft
import trl
from transformers import AutoModelForCausalLM

import abreast

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on huggingface.co, or a folder")
parser.add_argument("--steps", type=int, default=10)
options = parser.parse_args()

texts = [text for name in statistics.__all__ if (text := inspect.getdoc(getattr(statistics, name)))]
rows = datasets.Dataset.from_dict({"text": texts})
adapters = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)

model = AutoModelForCausalLM.from_pretrained(options.model)
abreast.parallelize(model, devices=2)  # The one line.

with tempfile.TemporaryDirectory() as folder:
    arguments = trl.SFTConfig(
        folder, max_steps=options.steps, max_length=32, learning_rate=1e-3, logging_steps=2, use_cpu=True, bf16=False
    )
    trl.SFTTrainer(model, arguments, train_dataset=rows, peft_config=adapters).train()
print(abreast.status(model))
