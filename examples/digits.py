"""Trains one small convolutional net on scikit-learn's digits twice, plain and parallelized, and compares the two."""

import argparse
import copy
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

import abreast


def convolution(before: int, after: int) -> list[nn.Module]:
    return [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.GELU()]


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int, title: str) -> str:
    """An ordinary training loop, which knows nothing of abreast. Returns how long it took."""
    order = torch.Generator().manual_seed(0)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(images), generator=order).split(256)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    times = [time.perf_counter()]
    for rows in tqdm(batches, f"{title:>12}", unit="step"):
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        times.append(time.perf_counter())
    return f"{times[-1] - times[0]:.1f} s, of which {times[1] - times[0]:.1f} s for the first step"


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return (model.eval()(images).argmax(1) == labels).float().mean().item()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--replicas", type=int, default=2, help="a net this small would not be split by default")
options = parser.parse_args()

digits = load_digits()
torch.manual_seed(0)
shuffled = torch.randperm(len(digits.target))
images = torch.tensor(digits.images / 16, dtype=torch.float32)[shuffled].unsqueeze(1)
labels = torch.tensor(digits.target)[shuffled]
training, held_out = (images[:1400], labels[:1400]), (images[1400:], labels[1400:])

layers = [*convolution(1, 32), *convolution(32, 64), *convolution(64, 64)]
plain = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, 10))
parallel = copy.deepcopy(plain)

plain_time = train(plain, *training, options.epochs, "plain")
abreast.parallelize(parallel, options.replicas)  # The one line.
parallel_time = train(parallel, *training, options.epochs, "parallelized")

status = abreast.status(parallel)
print(f"\n{len(status.devices)} replicas: {status.split_calls} calls split, {status.whole_calls} whole")
print(f"       plain: accuracy {accuracy(plain, *held_out):.2%} in {plain_time}")
print(f"parallelized: accuracy {accuracy(parallel, *held_out):.2%} in {parallel_time}")
difference = max((a - b).abs().max().item() for a, b in zip(plain.parameters(), parallel.parameters(), strict=True))
print(f"largest difference between the weights: {difference:.1e}")
