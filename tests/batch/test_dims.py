"""`in_dims`, `out_dims` and `verify=False`."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from tests.support import IGNORE, Function, Twins, lopsided, mlp

Scores = collections.namedtuple("Scores", "rows loss")
VERIFY = pytest.mark.parametrize("verify", [True, False])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x, mix, names, extras=None):
        y = self.net(x @ mix) + (0 if extras is None else extras["shift"] * extras["gain"])
        return {"scores": Scores(y, y.mean()), "total": y.sum(), "names": [n * 2 for n in names], "mix": mix * 2}


OUT_DIMS = {"scores": (1, "mean"), "total": "sum", "names": "items", "mix": None}
EXTRAS = {"shift": -2, "gain": None}


@VERIFY
@pytest.mark.parametrize("in_dims", [(1, None, "items", EXTRAS), {"x": 1, "mix": None, "extras": EXTRAS}])
def test_stated_dims_settle_what_sizes_cannot(in_dims, verify, replicas):
    twins = Twins(Tagger(), replicas, in_dims=in_dims, out_dims=OUT_DIMS, verify=verify)
    extras = {"shift": torch.randn(4, 3), "gain": torch.randn(4, 1, 1)}
    twins.step(lopsided(4, 4, 4), torch.randn(4, 4, requires_grad=True), list("abcd"), extras=extras)
    twins.step(lopsided(2, 7, 4), names=list("abcdefg"), mix=torch.randn(4, 4))
    assert sum(twins.status.last_shares) == 7


@VERIFY
def test_one_axis_for_everything(verify):
    twins = Twins(nn.LSTM(4, 3, 2), in_dims=1, out_dims=1, verify=verify)
    twins.step(lopsided(6, 6, 4), (lopsided(2, 6, 3), lopsided(2, 6, 3)))


def test_a_stated_axis_is_used_even_if_another_would_do():
    twins = Twins(mlp(), in_dims=1)
    twins.step(lopsided(8, 6, 4))
    assert twins.status.last_shares == (3, 3)


def test_wrongly_stated_dims_cost_only_time():
    Twins(nn.GRU(4, 3), in_dims=0).step(lopsided(6, 4, 4))
    Twins(Function(lambda self, x: self.net(x).mean(), net=mlp()), out_dims="sum").step(lopsided(6, 4))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"in_dims": "rows"}, ValueError, "in_dims holds 'rows'. Use an axis, None"),
        ({"in_dims": ("mean",)}, ValueError, "in_dims holds 'mean'"),
        ({"out_dims": {"a": 0.5}}, TypeError, "out_dims holds 0.5"),
        ({"in_dims": True}, TypeError, "in_dims holds True"),
        ({"in_dims": {"y": 0}}, ValueError, r"names 'y', but forward\(\) takes only x, mix, names, extras"),
        ({"in_dims": (0,) * 5}, ValueError, r"5 entries, but forward\(\) takes 4"),
        ({"verify": "no"}, TypeError, "neither True nor False"),
    ],
)
def test_bad_options_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        abreast.parallelize(Tagger(), 2, **options)


@VERIFY
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_dims": {"x": 3}}, r"in_dims gives 3 for argument 'x', which has shape \(6, 4\)"),
        ({"in_dims": {"x": "items"}}, "in_dims gives 'items' for argument 'x'"),
        ({"in_dims": 0}, "argument 'x' has 6 rows, but argument 'mix' has 4"),
        ({"in_dims": (0, None)}, "2 entries, but the call has 3 positional arguments"),
        ({"in_dims": {"names": (0, 0)}}, "2 entries for argument 'names', which has 6"),
        ({"out_dims": {"sum": "sum"}}, "names 'sum' in output, which holds only 'scores', 'total'"),
        ({"out_dims": {"total": 0}}, r"out_dims gives 0 for output\['total'\], which has shape \(\)"),
        ({"out_dims": (0, 0)}, "2 entries for output, which has 4"),
    ],
)
def test_dims_that_do_not_fit_the_call_raise_every_time(options, message, verify):
    model = abreast.parallelize(Tagger(), 2, verify=verify, **options)
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            model(lopsided(6, 4), torch.eye(4), list("abcdef"))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_without_verify_the_usual_joins_are_presumed(replicas):
    def forward(self, x, labels, names):
        y = self.norm(self.net(x))
        self.calls += 1
        self.kept = y.square().mean()
        return (
            y,
            y.T,
            y.flatten(),
            F.cross_entropy(y, labels),
            y.mean(),
            self.net[0].bias * 2,
            len(x),
            list(names),
            None,
        )

    twins = Twins(Function(forward, net=mlp(), norm=nn.BatchNorm1d(3), calls=0), replicas, verify=False)
    for rows in (13, 12):
        labels = torch.randint(3, (rows,)).index_fill(0, torch.arange(4), IGNORE)
        twins.step(lopsided(rows, 4), labels, list(map(str, range(rows))))


def test_without_verify_a_hook_on_an_inner_layer_runs_in_every_replica():
    model = mlp()
    model[1].register_forward_hook(lambda layer, args, output: output * 2)
    Twins(model, verify=False).step(lopsided(7, 4))


def test_without_verify_a_model_that_mixes_rows_is_wrong():
    with pytest.raises(AssertionError, match="not close"):
        Twins(Function(lambda self, x: self.net(x - x.mean(0)), net=mlp()), verify=False).step(lopsided(8, 4))


def test_without_verify_forward_sees_its_share_as_plain_tensors():
    model = Function(lambda self, x: x.new_full((len(x),), len(x) * (type(x) is torch.Tensor)))
    assert abreast.parallelize(model, 2, verify=False)(torch.ones(5)).tolist() == [2, 2, 3, 3, 3]
