"""Continues some prompts with a pretrained language model, plain and parallelized, and compares the tokens."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import abreast

PROMPTS = ["The ferry left at dawn, and", "To bake bread, first", "Nobody knew why the", "In the year 1900,"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", nargs="*", default=PROMPTS, help="two or more, so that there are rows to divide")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on huggingface.co, or a folder")
parser.add_argument("--tokens", type=int, default=16, help="how many to add to each prompt")
parser.add_argument("--replicas", type=int, default=2)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
batch = tokenizer(options.prompts, padding=True, return_tensors="pt")
model = AutoModelForCausalLM.from_pretrained(options.model)


def sample() -> torch.Tensor:
    torch.manual_seed(0)
    return model.generate(**batch, do_sample=True, max_new_tokens=options.tokens, pad_token_id=tokenizer.pad_token_id)


plain = sample()
abreast.parallelize(model, options.replicas)  # The one line.
split = sample()

for text in tokenizer.batch_decode(split, skip_special_tokens=True):
    print(repr(text))
print(f"The same tokens as the plain model's: {split.equal(plain)}")
print(abreast.status(model))
