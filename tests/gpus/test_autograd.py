"""Autograd runs a GPU's nodes and hooks in a thread of its own, from which the replicas may have to run backward."""

import pytest

from tests.autograd import test_outputs as cases
from tests.support import lopsided

pytestmark = pytest.mark.mainly_on_all_gpus


@pytest.mark.parametrize("use", [*cases.USES, cases.path_length_penalty, cases.hooks_in_both_orders, cases.third_order])
@pytest.mark.parametrize("forward", [cases.with_a_mean, cases.with_a_row])
@pytest.mark.sampled(5)
def test_outputs_that_depend_on_each_other(gpus, forward, use):
    twins, x = cases.twins_of(forward, gpus, home=gpus[0]), lopsided(7, 4).to(gpus[0])
    twins.compare(lambda model: use(*model(x)))
