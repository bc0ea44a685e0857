"""Arguments and outputs."""

import collections
import dataclasses
import types

import pytest
import torch
from torch import nn

import abreast
from tests.support import Function, Twins, assert_split_like_plain, lopsided, mlp

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    features: torch.Tensor
    scale: float


def test_batches_of_any_size_are_split_evenly(replicas):
    twins = Twins(mlp(), replicas)
    for rows in (8, 7, 2, 3, 33, 4, 5, 8):
        twins.step(lopsided(rows, 4))
        shares = twins.status.last_shares
        assert (sum(shares), len(shares)) == (rows, min(rows, replicas))
        assert max(shares) - min(shares) <= 1


def test_replicas_that_sat_out_a_small_batch_rejoin_up_to_date():
    twins = Twins(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2)), 5)
    for rows in (2, 3, 11, 2, 5):
        twins.step(lopsided(rows, 4), tolerance={"rtol": 1e-7, "atol": 1e-9})  # BatchNorm on two rows is ill-posed.
        assert len(twins.status.last_shares) == min(rows, 5)
    abreast.release(twins.model)


def test_one_replica_is_the_plain_model_without_a_worker_or_a_warning():
    twins = Twins(mlp(), 1)
    twins.step(lopsided(6, 4), split=False)
    assert twins.status.worker_pids == ()
    assert twins.status.last_shares == (6,)


@pytest.mark.parametrize("rows", [0, 1])
def test_a_batch_too_small_to_split_runs_whole_without_a_warning(rows):
    Twins(mlp()).step(lopsided(rows, 4), split=False)


def test_nested_arguments_and_outputs_keep_their_containers(replicas):
    def forward(self, pair, sample, *, extras, flag=False):
        hidden = self.net(pair.left + pair.right[0] * sample.scale + sample.features + extras["deep"][0]["x"])
        return {
            "pair": Pair(hidden, [hidden.argmax(1), None]),
            "sample": Sample(hidden.exp(), sample.scale),
            "ordered": collections.OrderedDict(b=hidden > 0, a="text"),
            "namespace": types.SimpleNamespace(flag=flag, best=hidden.max(1)),
        }

    def rows():
        return lopsided(7, 4).requires_grad_()

    arguments = Pair(rows(), [rows()]), Sample(rows(), 0.5)
    extras = collections.defaultdict(list, deep=({"x": rows()},))
    assert_split_like_plain(Function(forward, net=mlp()), *arguments, extras=extras, flag=True, devices=replicas)


def test_arguments_without_a_batch_axis_reach_every_replica_and_get_their_gradients(replicas):
    model = Function(lambda self, x, bias, scale, mix: self.net((x + bias) @ mix) * scale, net=mlp())
    shared = torch.randn(1, 4), torch.tensor(2.0), torch.randn(4, 4)
    assert_split_like_plain(model, lopsided(7, 4), *(tensor.requires_grad_() for tensor in shared), devices=replicas)


def test_a_broadcast_argument_may_come_first():
    model = Function(lambda self, bias, x: self.net(x + bias), net=mlp())
    assert_split_like_plain(model, torch.randn(1, 4), lopsided(7, 4))


def test_one_row_beside_a_square_mask_runs_whole_without_a_warning():
    Twins(Function(lambda self, x, mix: self.net(x @ mix), net=mlp())).step(lopsided(1, 4), torch.eye(4), split=False)


def test_a_local_class_as_both_argument_and_output():
    @dataclasses.dataclass
    class Box:
        rows: torch.Tensor

    assert_split_like_plain(Function(lambda self, box: Box(self.net(box.rows)), net=mlp()), Box(lopsided(7, 4)))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_the_transformer_encoders_fast_path_with_padding():
    twins = Twins(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval())
    x, padding = lopsided(7, 6, 4), torch.arange(6) >= torch.tensor([6, 5, 6, 3, 2, 4, 1])[:, None]
    with torch.no_grad():
        twins.compare(lambda model: model(x, src_key_padding_mask=padding))


def test_an_argument_given_twice_is_one_tensor():
    model = Function(lambda self, a, b: self.net(a + b) * (a is b), net=mlp())
    x = lopsided(6, 4).requires_grad_()
    assert assert_split_like_plain(model, x, x).step(x, x).any()


def test_outputs_are_joined_on_whichever_axis_holds_the_rows(replicas):
    def forward(self, x):
        steps, (hidden, cell) = self.lstm(x)
        return steps.flatten(0, 1), hidden, cell, steps.permute(1, 2, 0)

    model = Function(forward, lstm=nn.LSTM(4, 5, num_layers=2, batch_first=True))
    assert_split_like_plain(model, lopsided(7, 3, 4), devices=replicas)


def test_outputs_without_rows_are_kept_averaged_or_summed(replicas):
    def forward(self, x):
        y = self.net(x)
        return self.net[0].weight.norm(), y.mean(0), y.square().sum(), len(x), y.mean().item(), (y > 0).sum(), 3

    assert_split_like_plain(Function(forward, net=mlp()), lopsided(7, 4), devices=replicas)


def test_an_output_of_selected_rows_may_be_empty_in_a_share():
    twins = Twins(Function(lambda self, x, keep: self.net(x)[keep], net=mlp()))
    for keep in ([1, 0, 1, 1, 0, 1], [1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1]):
        twins.step(lopsided(6, 4), torch.tensor(keep).bool())


def test_outputs_whose_number_follows_the_sequence_length_stay_split():
    twins = Twins(Function(lambda self, x: [self.net(step) for step in x.unbind(1)], net=mlp()))
    for length in range(1, 9):
        twins.step(lopsided(10, length, 4))


def test_strided_arguments_and_channels_last_survive_the_trip():
    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    twins = Twins(model)
    output = twins.step(lopsided(6, 3, 5, 5).contiguous(memory_format=torch.channels_last).requires_grad_())
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert model.weight.grad.stride() == twins.plain.weight.grad.stride()
    twins.step(lopsided(12, 3, 5, 10)[::2, :, :, ::2])
    twins.step(lopsided(6, 1, 5, 5).expand(-1, 3, -1, -1))


def test_an_output_is_not_overwritten_by_later_calls():
    twins = Twins(mlp())
    batches = [lopsided(rows, 4) for rows in (6, 6, 600, 6)]
    twins.compare(lambda model: [model(batch) for batch in batches])


def test_forward_is_split_like_a_call():
    x = lopsided(6, 4)
    Twins(mlp()).compare(lambda model: model.forward(x))


def test_an_argument_may_be_returned_and_stored():
    def forward(self, x):
        self.last = x
        return self.layer(x), x

    twins, x = assert_split_like_plain(Function(forward, layer=mlp()), lopsided(6, 4)), lopsided(6, 4)
    assert twins.model(x)[1] is x


def test_a_view_of_a_parameter_may_be_returned_without_grad():
    def forward(self, x):
        return (mean := self.layer(x)), self.log_std.expand_as(mean)

    twins, x = Twins(Function(forward, layer=mlp(), log_std=nn.Parameter(torch.randn(3)))), lopsided(6, 4)
    twins.compare(torch.no_grad()(lambda model: [it.detach() for it in model(x)]))
