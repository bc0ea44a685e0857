"""Every operator gives the plain result and gradient, however its arguments are sharded."""

import random

import pytest

from abreast._sharding.rules import elementwise, reductions
from tests.sharding.operators import check_operator, operators

PARTS = 8
IN_CI, CASES_IN_CI = 200, 6
"""How many operators `make test` runs, and how many cases of each."""


@pytest.mark.parametrize("part", range(2))
def test_a_seeded_choice_of_torchs_samples(part):
    counts = [check_operator(name, CASES_IN_CI) for name in random.Random(0).sample([*operators()], IN_CI)[part::2]]
    assert sum(count["sharded"] > 0 for count in counts) > len(counts) / 3


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("part", range(PARTS))
def test_all_of_torchs_samples(part):
    counts = [check_operator(name) for name in list(operators())[part::PARTS]]
    assert sum(count["sharded"] > 0 for count in counts) > len(counts) / 2


@pytest.mark.parametrize(
    ("name", "wrong"),
    [("softmax", elementwise.elementwise), ("cumsum", elementwise.elementwise), ("prod", reductions.sum_)],
)
def test_a_wrong_rule_is_found(name, wrong, break_rule):
    assert check_operator(name)["sharded"]
    break_rule(name, wrong, 3)
    with pytest.raises(AssertionError, match="not close"):
        check_operator(name)
