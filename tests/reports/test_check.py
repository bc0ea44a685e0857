import copy
import threading

import pytest
import torch
from torch import nn

import abreast
from tests.support import Function, Twins, assert_same, lopsided, mlp, state_of


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm, self.calls = nn.GRU(4, 3), nn.BatchNorm1d(3), 0

    def forward(self, x, names, scale=1.0):
        self.calls += 1
        y = self.norm(self.rnn(x)[1][0]) * scale
        return {"scores": torch.dropout(y, 0.5, True), "loss": y.exp().mean(), "names": list(names)}


def test_the_report_gives_each_axis_each_join_and_the_errors():
    report = abreast.check(Tagger(), torch.randn(3, 6, 4), list("abcdef"), scale=2.0)
    assert report.ok
    assert [finding[:2] for finding in (*report.arguments[:3], *report.results)] == [
        ("argument 'x'", "split on axis 1"),
        ("argument 'names'", "split by item"),
        ("argument 'scale'", "whole to every replica"),
        ("output['scores']", "concatenated on axis 0"),
        ("output['loss']", "mean, weighted by rows"),
        ("output['names']", "one list of all rows' items"),
        ("self.calls", "the same in every replica"),
    ]
    errors = [finding.error for finding in report.gradients]
    assert len(errors) == 6
    assert 0 < errors[0] == max(errors) < 1e-9
    for text in (str(report), report._repr_html_()):
        assert all(part in text for part in ("Tagger can be split", "split on axis 1", report.gradients[0].name))


@pytest.mark.parametrize(
    ("model", "rows", "reason"),
    [
        (lambda: Function(lambda self, x: self.net(x).softmax(0), net=mlp()), 6, "abreast.all_gather()"),
        (lambda: Function(lambda self, x: x, lock=threading.Lock()), 6, "self.lock cannot be sent"),
        (mlp, 1, "only one row"),
    ],
)
def test_the_report_says_why_a_call_would_run_whole(model, rows, reason):
    report = abreast.check(model(), lopsided(rows, 4))
    assert not report.ok
    assert "would run whole" in str(report)
    assert reason in report.reason


def test_it_leaves_the_model_the_arguments_and_the_generators_alone():
    model, x = Tagger(), torch.randn(3, 6, 4, requires_grad=True)
    before, random_state, address = copy.deepcopy(model), torch.get_rng_state(), model.norm.weight.data_ptr()
    assert abreast.check(model, x, list("abcdef"))
    assert_same(state_of(model), state_of(before))
    assert (vars(model).keys(), model.norm.weight.data_ptr(), x.grad) == (vars(before).keys(), address, None)
    assert torch.get_rng_state().equal(random_state)


@pytest.mark.own_workers
def test_on_a_parallelized_model_it_uses_the_stated_dims_and_counts_no_call():
    twins = Twins(nn.GRU(4, 3), in_dims=0)
    before = twins.status
    assert not abreast.check(twins.model, lopsided(6, 6, 4)).ok
    assert abreast.check(twins.plain, lopsided(6, 6, 4)).ok
    assert twins.status == before


def test_a_lazy_model_stays_lazy_and_the_models_own_hook_counts():
    model = nn.Sequential(nn.LazyLinear(3))
    model.register_forward_pre_hook(lambda _, args: args[0].T)
    assert abreast.check(model, torch.randn(1, 6)).ok
    assert nn.parameter.is_lazy(model[0].weight)
