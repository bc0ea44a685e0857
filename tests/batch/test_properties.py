"""Seeded random structures and models."""

import collections
import warnings

import numpy as np
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import abreast
from abreast._batch.arguments import ITEMS, Arguments, Batch
from abreast._batch.gathering import Gather, Parts
from abreast._batch.tree import flatten, follow, leaf_key_paths, unflatten
from abreast._sharding.placement import share_sizes
from tests.support import Function, Twins, assert_same, lopsided, loss_of, state_of

Pair = collections.namedtuple("Pair", "left right")


class Column:
    """A leaf of a nesting, with the axis of its rows."""

    def __init__(self, value, axis):
        self.value, self.axis = value, axis


def columns(rows):
    lengths = st.lists(st.integers(1, 4), min_size=rows, max_size=rows)
    return st.one_of(
        st.integers(0, 2).map(lambda axis: Column(torch.randn(rows, rows, 2).movedim(0, axis), axis)),
        st.integers(0, 1).map(lambda axis: Column(np.moveaxis(torch.randn(rows, 3).numpy(), 0, axis), axis)),
        lengths.map(lambda sizes: Column([{"box": torch.randn(size), "name": "x" * size} for size in sizes], ITEMS)),
        lengths.map(lambda sizes: Column(pack_sequence([torch.randn(size, 2) for size in sizes], False), 0)),
        st.sampled_from([None, 2.5, "flag", ()]).map(lambda it: Column(torch.eye(rows) if it == () else it, None)),
    )


def nestings(leaves):
    def branches(inner):
        return (
            st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner) | st.builds(Pair, inner, inner)
        )

    return st.recursive(leaves, branches, max_leaves=6)


@given(st.data(), st.integers(1, 9), st.integers(1, 4))
def test_split_then_join_is_the_identity(data, rows, replicas):
    nesting = ((Column(torch.arange(rows), 0), data.draw(nestings(columns(rows)))), {}, {})
    leaves, structure = flatten(nesting, lambda value: isinstance(value, tuple | list | dict))
    key_paths, value = list(leaf_key_paths(structure)), unflatten([leaf.value for leaf in leaves], structure)
    layout = tuple(
        (key_path, leaf.axis) for key_path, leaf in zip(key_paths, leaves, strict=True) if leaf.axis is not None
    )
    shares = share_sizes(rows, replicas)
    divided = [
        unflatten(it.leaves, it.tree_spec)
        for it in Batch.along(layout, Arguments(*value)).scatter_untracked(shares).shares
    ]

    assert [len(share[0][0]) for share in divided] == list(shares)
    for key_path, leaf in zip(key_paths, leaves, strict=True):
        join = Gather("concatenate", leaf.axis) if isinstance(leaf.axis, int) else Gather(leaf.axis or "same")
        is_packed = isinstance(leaf.value, PackedSequence)
        parts = Parts([follow(share, key_path) for share in divided], shares, packed_inputs=[leaf.value] * is_packed)
        assert_same((Gather("packed") if is_packed else join)(parts)[0], leaf.value)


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
        warnings.filterwarnings("ignore", "Every replica")  # Such small layers leave little to divide.
        for rows, steps in sizes:
            x = lopsided(rows, steps, 4).movedim(0, axis)
            assert_same(*(train(model, x) for model in twins), rtol=1e-7, atol=1e-9)
    spare_pools.take_back()
    assert twins.status.whole_calls == 0
