"""Fine-tunes a pretrained language model for a few steps on a text file of yours.

With --compare, it turns dropout off, trains a plain copy on the same batches, and prints both losses.
"""

import argparse
import copy
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import abreast

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="a UTF-8 text file")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on huggingface.co, or a folder")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--rows", type=int, default=8, help="sequences in a batch")
parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
parser.add_argument("--replicas", type=int, help="default: as many as pay off")
parser.add_argument("--compare", action="store_true", help="also train the plain model, both without dropout")
parser.add_argument("--save", type=Path, help="a folder for the fine-tuned model")
options = parser.parse_args()

try:
    text = options.text.read_text(encoding="utf-8-sig")
except (OSError, UnicodeDecodeError) as error:
    parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
if len(tokens) < options.length:
    parser.error(f"{options.text} has {len(tokens)} tokens. Use a longer text, or a --length of at most that.")
sequences = tokens.unfold(0, options.length, 1)

model = AutoModelForCausalLM.from_pretrained(options.model).train(not options.compare)
models = {"plain": copy.deepcopy(model)} if options.compare else {}
models["parallelized"] = abreast.parallelize(model, options.replicas)  # The one line.
optimizers = {name: torch.optim.AdamW(model.parameters(), lr=5e-5) for name, model in models.items()}


def train_on(batch: Tensor, model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


torch.manual_seed(0)
for step in range(1, options.steps + 1):
    batch = sequences[torch.randint(len(sequences), (options.rows,))]
    losses = [f"{name} {train_on(batch, models[name], optimizers[name]):.6f}" for name in models]
    print(f"step {step:3}:", *losses, sep="  ", flush=True)

status = abreast.status(model)
print(f"{len(status.devices)} replicas: {status.split_calls} calls split, {status.whole_calls} whole")
if options.save:
    model.save_pretrained(options.save)
    tokenizer.save_pretrained(options.save)
