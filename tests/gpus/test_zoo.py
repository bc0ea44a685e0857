"""Every model of the zoo trains on GPUs as its plain twin does on one."""

import pytest

from tests.zoo import ZOO
from tests.zoo.training import assert_trains_like_plain

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:enable_nested_tensor")


@pytest.mark.mainly_on_all_gpus
@pytest.mark.parametrize("name", ZOO)
@pytest.mark.sampled(10)
def test_a_first_step_and_a_repeated_one(name, gpus):
    assert_trains_like_plain(name, gpus, home=gpus[0], sizes=(7, 7))


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_batches_of_changing_sizes(name, gpus):
    assert_trains_like_plain(name, gpus, home=gpus[0])
