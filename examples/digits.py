"""Trains one small vision transformer on scikit-learn's digits twice, plain and parallelized, and compares the two."""

import argparse
import copy
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

import abreast


class DigitReader(nn.Module):
    """Each of an image's 6 x 6 overlapping patches is a token."""

    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 3)
        self.positions = nn.Parameter(torch.randn(36, width) / 2)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).mT + self.positions
        return self.head(self.encoder(tokens).mean(1))


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int, title: str) -> None:
    """An ordinary training loop, which knows nothing of abreast."""
    order = torch.Generator().manual_seed(0)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(images), generator=order).split(100)]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=len(batches))
    for rows in tqdm(batches, f"{title:>12}", unit="step"):
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return (model.eval()(images).argmax(1) == labels).float().mean().item()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--replicas", type=int, help="by default, abreast chooses")
options = parser.parse_args()

digits = load_digits()
torch.manual_seed(0)
shuffled = torch.randperm(len(digits.target))
images = torch.tensor(digits.images / 4 - 1, dtype=torch.float32)[shuffled].unsqueeze(1)
labels = torch.tensor(digits.target)[shuffled]
training, held_out = (images[:1400], labels[:1400]), (images[1400:], labels[1400:])

plain = DigitReader()
parallel = copy.deepcopy(plain)
torch.optim.AdamW(plain.parameters())  # A process's first optimizer imports for seconds, which neither run should pay.

start = time.perf_counter()
train(plain, *training, options.epochs, "plain")
plain_time = time.perf_counter() - start

start = time.perf_counter()
abreast.parallelize(parallel, options.replicas)  # The one line.
train(parallel, *training, options.epochs, "parallelized")
parallel_time = time.perf_counter() - start

status = abreast.status(parallel)
print(f"\n{len(status.last_shares)} replicas: {status.split_calls} calls split, {status.whole_calls} whole")
print(f"       plain: {plain_time:.1f} s, accuracy {accuracy(plain, *held_out):.1%}")
print(f"parallelized: {parallel_time:.1f} s, accuracy {accuracy(parallel, *held_out):.1%}")
print(f"speed-up: {plain_time / parallel_time:.2f}x, with the workers' start. The runs draw different dropout masks.")
