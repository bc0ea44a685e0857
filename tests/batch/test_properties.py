"""Seeded random structures and models."""

import collections
import warnings

import numpy as np
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import abreast
from abreast._sharding.placement import share_sizes
from tests.nested import map_tensors
from tests.support import Function, Twins, assert_same, lopsided, loss_of, state_of

Pair = collections.namedtuple("Pair", "left right")


def columns(rows):
    lengths = st.lists(st.integers(1, 4), min_size=rows, max_size=rows)
    return st.one_of(
        st.integers(0, 2).map(lambda axis: torch.randn(rows, rows, 2).movedim(0, axis)),
        st.integers(0, 1).map(lambda axis: np.moveaxis(torch.randn(rows, 3).numpy(), 0, axis)),
        lengths.map(lambda sizes: [{"box": torch.randn(size), "name": "x" * size} for size in sizes]),
        lengths.map(lambda sizes: pack_sequence([torch.randn(size, 2) for size in sizes], False)),
        st.sampled_from([None, 2.5, "flag", torch.eye(rows)]),
    )


def nestings(leaves):
    def branches(inner):
        return (
            st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner) | st.builds(Pair, inner, inner)
        )

    return st.recursive(leaves, branches, max_leaves=6)


@given(st.integers(1, 100), st.integers(1, 20))
def test_shares_are_even_and_none_is_empty(rows, replicas):
    shares = share_sizes(rows, replicas)
    assert (sum(shares), len(shares)) == (rows, min(rows, replicas))
    assert 1 <= min(shares) >= max(shares) - 1


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), st.integers(2, 9), st.integers(2, 3))
def test_any_nesting_of_arguments_is_split_and_comes_back_as_from_the_plain_model(spare_pools, data, rows, replicas):
    def forward(self, x, nesting):
        return self.net(x), map_tensors(lambda it: it * 2 if it.is_floating_point() else it, nesting)

    x, nesting = lopsided(rows, 4), data.draw(nestings(columns(rows)))
    twins = Twins(Function(forward, net=nn.Linear(4, 64)), replicas, in_dims={"x": 0})
    twins.compare(lambda model: model(x=x, nesting=nesting))
    spare_pools.take_back()


# Each takes rows of width 4 on axis 0, and keeps their shape.
LAYERS = {
    "linear": lambda: nn.Linear(4, 4),
    "tanh": nn.Tanh,
    "layer norm": lambda: nn.LayerNorm(4),
    "batch norm": lambda: Function(lambda self, x: self.norm(x.mT).mT, norm=nn.BatchNorm1d(4)),
    "recurrence": lambda: Function(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(4, 4, batch_first=True)),
    "softmax over time": lambda: nn.Softmax(1),
    "gathered mean": lambda: Function(lambda self, x: x - abreast.all_gather(x).mean(0)),
    "stored term": lambda: Function(lambda self, x: setattr(self, "term", x.square().mean()) or x),
    "centring": lambda: Function(lambda self, x: x - x.mean(0)),
    "a little centring": lambda: Function(lambda self, x: x - 1e-4 * x.mean(0)),
    "rolling": lambda: Function(lambda self, x: x + x.roll(1, 0)),
    "scaling by the largest": lambda: Function(lambda self, x: x / x.abs().max()),
    "the row's number": lambda: Function(lambda self, x: x + torch.arange(len(x))[:, None, None]),
}
ENDS = [lambda y: y, lambda y: y.mean(), lambda y: y.sum((0, 1)), lambda y: list(y), lambda y: y.flatten(0, 1).T]


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from([*LAYERS]), min_size=1, max_size=4),
    st.sampled_from(ENDS),
    st.integers(0, 2),
    st.lists(st.tuples(st.integers(2, 8), st.integers(2, 5)), min_size=2, max_size=2),
    st.integers(2, 3),
)
def test_a_random_model_is_split_and_equal(spare_pools, layers, end, axis, sizes, replicas):
    def train(model, x):
        loss_of(output := model(x)).backward()
        return output, state_of(model)

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), *(LAYERS[name]() for name in layers))
    twins = Twins(Function(lambda self, x: end(self.net(x.movedim(axis, 0))), net=net), replicas)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is not divided")  # Such small layers leave little to divide.
        for rows, steps in sizes:
            x = lopsided(rows, steps, 4).movedim(0, axis)
            assert_same(*(train(model, x) for model in twins), rtol=1e-7, atol=1e-9)
    spare_pools.take_back()
    assert twins.status.whole_calls == 0
