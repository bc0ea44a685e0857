"""Every model of the zoo trains on GPUs as its plain twin does on one."""

import pytest

from tests.zoo import ZOO
from tests.zoo.training import assert_trains_like_plain


@pytest.mark.mainly_on_all_gpus
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", ZOO)
def test_it_trains_like_the_plain_model(name, gpus):
    assert_trains_like_plain(name, gpus, home=gpus[0])
