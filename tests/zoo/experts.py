"""Experts, recommenders and pairs."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import nn

import abreast
from tests.support import lopsided
from tests.zoo.parts import animal, dense, features


def routed(self, x):
    weights, output = self.router(x).softmax(1), torch.zeros_like(x)
    for number, expert in enumerate(self.experts):
        if len(rows := (weights.argmax(1) == number).nonzero()[:, 0]):
            output = output.index_add(0, rows, expert(x[rows]) * weights[rows, number, None])
    return output, weights


EXPERTS = {"router": lambda: nn.Linear(4, 4), "experts": lambda: nn.ModuleList(dense(4, 3, 4) for _ in range(4))}


@animal(features, **EXPERTS)
def mixture_of_experts(self, x):
    return routed(self, x)


@animal(features, **EXPERTS)
def mixture_of_experts_with_a_balance_loss(self, x):
    output, weights = routed(self, x)
    everyones = abreast.all_gather(weights)
    return output.square().mean() + (F.one_hot(everyones.argmax(1), 4).double().mean(0) * everyones.mean(0)).sum()


@animal(
    lambda rows: (torch.randint(9, (rows,)), torch.randint(9, (rows, 3)), torch.rand(rows, 3)),
    users=lambda: nn.Embedding(9, 3, sparse=True),
    items=lambda: nn.Embedding(9, 3, sparse=True),
)
def recommender_with_sparse_embeddings(self, users, items, clicks):
    scores = (self.users(users)[:, None] * self.items(items)).sum(2)
    return scores, F.binary_cross_entropy_with_logits(scores, clicks, pos_weight=scores.new_tensor(3.0))


@dataclasses.dataclass
class Table:
    numbers: object
    categories: dict


@animal(
    lambda rows: (Table(lopsided(rows, 3).numpy(), {name: torch.randint(4, (rows,)) for name in "ab"}),),
    tables=lambda: nn.ModuleDict({name: nn.Embedding(4, 2) for name in "ab"}),
    net=lambda: nn.Sequential(nn.BatchNorm1d(7), dense(7, 4, 1)),
)
def tabular_net_on_numpy(self, table):
    embedded = [self.tables[name](column) for name, column in table.categories.items()]
    return self.net(torch.cat([torch.as_tensor(table.numbers, device=embedded[0].device), *embedded], 1))


def two_views(rows):
    return lopsided(rows, 4), lopsided(rows, 4)


def negatives_outside(model, *views):
    left, right = model(*views)
    return (left, right), F.cross_entropy(left @ right.T, torch.arange(len(left), device=left.device))


@animal(two_views, negatives_outside, net=lambda: nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)))
def contrastive_pairs(self, left, right):
    return F.normalize(self.net(left)), F.normalize(self.net(right))


@animal(two_views, a=lambda: dense(4, 3), b=lambda: dense(4, 3), heat=lambda: nn.Parameter(torch.ones(())))
def contrastive_pairs_with_gathered_negatives(self, left, right):
    scores = abreast.all_gather(self.a(left)) @ abreast.all_gather(self.b(right)).T * self.heat.exp()
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device)), self.heat.exp()


@animal(lambda rows: ([lopsided(rows, 4) for _ in range(3)],), net=lambda: dense(4, 5, 3))
def triplets(self, group):
    return F.triplet_margin_loss(*map(self.net, group))
