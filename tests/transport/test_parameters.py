import gc

import pytest
import torch
from torch import nn

import abreast
from abreast._torch.swapping import can_swap_memory
from abreast._transport.shared_memory import parameters, segment
from tests.support import Function, Twins, assert_same, assert_split_like_plain, lopsided, mlp, state_of


@pytest.fixture(
    params=sorted({can_swap_memory(), False}), ids=lambda swaps: "swapping" if swaps else "as in torch 2.11"
)
def either_way_of_moving(request, monkeypatch):
    monkeypatch.setattr(parameters, "can_swap_memory", lambda: request.param)


@pytest.mark.usefixtures("either_way_of_moving")
def test_parameters_and_buffers_that_share_memory_still_do():
    def build():
        flat = torch.linspace(-1, 1, 15)
        members = {
            "weight": nn.Parameter(flat[:12].view(3, 4)),
            "bias": nn.Parameter(flat[9:12]),
            "view": nn.Buffer(flat[1:4]),
        }
        return Function(lambda self, x: x @ self.weight.T + self.bias * self.view, **members)

    twins = Twins(build())
    twins.plain = build()  # A deep copy would part the parameters.
    for _ in range(3):
        twins.step(lopsided(6, 4))


@pytest.mark.usefixtures("either_way_of_moving")
def test_moving_out_again_keeps_values_and_identity():
    model = mlp()
    expected = state_of(Twins(model, 1).plain)
    weights = list(model.parameters())
    parameters.move_to_shared_memory(weights)
    location = parameters.SharedParameters(weights).locations[0]
    parameters.make_private(weights)
    location.storage().fill_(0)
    assert_same(state_of(model), expected)


def test_aliases_from_before_follow_the_parameter_where_torch_can_swap_memory():
    model = mlp()
    alias, array = model[0].weight.data, model[2].weight.detach().numpy()
    values = array.copy()
    abreast.parallelize(model, 2)
    assert (alias.data_ptr() == model[0].weight.data_ptr()) == can_swap_memory()
    scribbles = [torch.zeros(24) for _ in range(100)]  # They would land on the array's memory, had it been freed.
    assert (array == values).all(), scribbles


def test_an_array_of_a_shared_parameter_stays_readable_after_release():
    model = abreast.parallelize(mlp(), 2)
    array = model[0].weight.detach().numpy()
    abreast.release(model)
    gc.collect()
    assert (array == model[0].weight.detach().numpy()).all()


def test_a_model_that_the_user_shares_with_other_processes_stays_shared():
    model = mlp().share_memory()
    address = model[0].weight.data_ptr()
    assert_split_like_plain(model, lopsided(6, 4))
    assert model[0].weight.is_shared()
    assert model[0].weight.data_ptr() == address


def test_more_memory_than_the_machine_has_is_refused_at_once():
    with pytest.raises(MemoryError, match="MB more of shared memory"):
        segment.SharedSegment().grow(1 << 46)
