"""Encodes sentences with MiniLM, then trains it for a few steps with in-batch negatives."""

import argparse

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import abreast

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name on huggingface.co")
options = parser.parse_args()

questions = [f"What is {a} plus {b}?" for a in range(2, 6) for b in range(10, 50, 10)]
answers = [f"It makes {a + b}." for a in range(2, 6) for b in range(10, 50, 10)]

model = abreast.parallelize(SentenceTransformer(options.model, device="cpu"), devices=2)  # The one line.


def accuracy() -> float:
    nearest = model.similarity(model.encode(questions), model.encode(answers)).argmax(1)
    return (nearest == torch.arange(len(answers))).float().mean().item()


print(f"before: {accuracy():.0%} of the questions find their answer")
# The loss runs in this process, so each question is compared with the whole batch's answers.
loss, optimizer = MultipleNegativesRankingLoss(model.train()), torch.optim.AdamW(model.parameters(), lr=1e-4)
for _ in range(15):
    optimizer.zero_grad()
    loss([model.preprocess(questions), model.preprocess(answers)], None).backward()
    optimizer.step()
print(f"after:  {accuracy():.0%}")
print(abreast.status(model))
