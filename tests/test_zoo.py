import pytest

from tests.zoo import ZOO
from tests.zoo.training import assert_trains_like_plain


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", ZOO)
def test_it_trains_like_the_plain_model(name, replicas):
    assert_trains_like_plain(name, replicas)
