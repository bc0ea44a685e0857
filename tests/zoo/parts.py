"""What the zoo's models and batches are made of, and how they enter it."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from tests.support import IGNORE, Function, lopsided, loss_of


class Animal(NamedTuple):
    build: Callable
    batch: Callable
    """The arguments for some number of rows."""
    loss: Callable


ZOO = {}


def animal(batch, loss=lambda model, *args: ((output := model(*args)), loss_of(output)), **layers):
    """Enters a `forward` in the zoo. Each of `layers` makes an attribute. `loss` gives results and a loss."""

    def enter(forward):
        def build():
            return Function(forward, **{name: make() for name, make in layers.items()})

        ZOO[forward.__name__] = Animal(build, batch, loss)
        return forward

    return enter


def dense(*widths, activation=nn.Tanh):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def block(before, after, stride=1):
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.SiLU())


def lengths(rows, longest):
    """The last rows are the short ones, so the last share has no long one."""
    return torch.linspace(longest, 1, rows).round().long()


def words(rows, longest=6):
    """Padded with 0."""
    return torch.randint(1, 11, (rows, longest)) * (torch.arange(longest) < lengths(rows, longest)[:, None])


def labels_of(tokens):
    return tokens.masked_fill(tokens == 0, IGNORE)


def features(rows):
    return (lopsided(rows, 4),)


def images(rows):
    return (lopsided(rows, 3, 8, 8),)
