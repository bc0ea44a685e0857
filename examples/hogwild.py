"""Hogwild: several processes train one model at once, each with its own batches and optimizer, and without locks."""

import argparse
import multiprocessing

import torch
import torch.nn.functional as F
from torch import nn

import abreast


def train(parcel: abreast.Parcel, seed: int, steps: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model, images, labels = parcel.open()
    # No parameter had a `.grad` when it was shared, so the gradients are this process's own. The weights are not.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(steps):
        rows = torch.randint(len(labels), (32,))
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()


def main() -> None:
    from sklearn.datasets import load_digits  # Here, since every child imports this script again.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--steps", type=int, default=1000, help="for each process")
    options = parser.parse_args()

    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
    seen, held_out = torch.randperm(len(labels)).split(1400)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def accuracy() -> float:
        return (model(images[held_out]).argmax(1) == labels[held_out]).float().mean().item()

    print(f"Held-out accuracy before: {accuracy():.1%}")
    parcel = abreast.share((model, images[seen], labels[seen]))
    context = multiprocessing.get_context("spawn")
    trainers = [context.Process(target=train, args=(parcel, seed, options.steps)) for seed in range(options.processes)]
    for trainer in trainers:
        trainer.start()
    for trainer in trainers:
        trainer.join()
    if any(trainer.exitcode for trainer in trainers):
        raise SystemExit("A training process has failed.")
    print(f"Held-out accuracy after {options.processes} processes took {options.steps} steps each: {accuracy():.1%}")


if __name__ == "__main__":
    main()
