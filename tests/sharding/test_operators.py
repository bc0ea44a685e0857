"""Every operator gives the plain result and gradient, however its arguments are sharded."""

import random

import pytest

from abreast._sharding.rules import elementwise, reductions
from tests.sharding.operators import RECORDED_CASES, check_operator, operators, recorded

PARTS = 8


def assert_exact_and_as_sharded_as_recorded(names):
    """Gathering every case would give the plain results too. Another version of torch may have other samples."""
    record = recorded()
    for name in names:
        counts, (sharded, cases) = check_operator(name, RECORDED_CASES), record.get(name, (0, 0))
        assert counts["sharded"] >= (sharded if counts.total() == cases else min(sharded, 1)), name


def test_a_seeded_choice_of_torchs_samples():
    sharded_ones = [name for name, (sharded, _) in recorded().items() if sharded and name in operators()]
    assert_exact_and_as_sharded_as_recorded(random.Random(0).sample(sharded_ones, 30))


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("part", range(PARTS))
def test_all_of_torchs_samples(part):
    assert_exact_and_as_sharded_as_recorded(names := list(operators())[part::PARTS])
    for name in names:
        check_operator(name)


def test_a_lost_rule_is_found(break_rule):
    break_rule("cumsum", lambda *args, **kwargs: None, 3)
    with pytest.raises(AssertionError, match="cumsum"):
        assert_exact_and_as_sharded_as_recorded(["cumsum"])


@pytest.mark.parametrize(
    ("name", "wrong"),
    [("softmax", elementwise.elementwise), ("cumsum", elementwise.elementwise), ("prod", reductions.sum_)],
)
def test_a_wrong_rule_is_found(name, wrong, break_rule):
    assert check_operator(name)["sharded"]
    break_rule(name, wrong, 3)
    with pytest.raises(AssertionError, match="not close"):
        check_operator(name)
