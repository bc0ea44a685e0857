import collections
import dataclasses
import types

import torch
from hypothesis import given
from hypothesis import strategies as st

from abreast._batch.tree import flatten, leaf_paths, unflatten

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    content: object


def containers(children):
    lists, dicts = st.lists(children, max_size=3), st.dictionaries(st.text("ab", max_size=2), children, max_size=3)
    return st.one_of(
        lists,
        lists.map(tuple),
        dicts,
        dicts.map(collections.OrderedDict),
        dicts.map(collections.UserDict),
        st.builds(Point, children, children),
        st.builds(Box, children),
        st.builds(types.SimpleNamespace, member=children),
    )


VALUES = st.recursive(st.none() | st.integers() | st.text(max_size=2), containers, max_leaves=12)


@given(VALUES)
def test_unflatten_undoes_flatten(value):
    leaves, structure = flatten(value)
    assert repr(unflatten(leaves, structure)) == repr(value)
    assert hash(structure) == hash(flatten(value)[1])


@given(VALUES)
def test_a_leafs_path_is_the_python_that_reaches_it(value):
    leaves, structure = flatten(value)
    assert [eval(path, {"value": value}) for path in leaf_paths(structure, "value")] == leaves


def test_repeats_and_cycles_are_kept():
    tensor, cycle = torch.ones(2), []
    cycle += [tensor, cycle, {"again": tensor}]
    leaves, structure = flatten(cycle)
    rebuilt = unflatten([leaf * 2 for leaf in leaves], structure)
    assert len(leaves) == 1
    assert rebuilt[1] is rebuilt
    assert rebuilt[2]["again"] is rebuilt[0] is not tensor


def test_a_defaultdict_keeps_its_factory():
    assert unflatten(*flatten(collections.defaultdict(list, a=1)))["missing"] == []
