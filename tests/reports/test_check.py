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


def test_the_report_gives_each_axis_the_errors_and_where_rows_meet():
    report = abreast.check(Tagger(), torch.randn(3, 6, 4), list("abcdef"), scale=2.0)
    assert report.ok
    assert [finding[:2] for finding in (*report.arguments[:3], *report.results[:2])] == [
        ("argument 'x'", "split on axis 1"),
        ("argument 'names'", "split by item"),
        ("argument 'scale'", "whole to every replica"),
        ("output['scores']", "shape (6, 3)"),
        ("output['loss']", "shape ()"),
    ]
    assert "self.norm.running_var" in [finding.name for finding in report.results]
    errors = [finding.error for finding in report.gradients]
    assert len(errors) == 6
    assert 0 < errors[0] == max(errors) < 1e-9
    first = Tagger.forward.__code__.co_firstlineno
    assert [line[:2] for line in report.exchanges] == [
        (f"{__file__}:{first + 2}", "batch_norm"),
        (f"{__file__}:{first + 3}", "mean"),
    ]
    assert report.exchanges[0].amount == 2 * 3 * 3 * 8  # Each replica's count, mean and variance of each channel.
    for text in (str(report), report._repr_html_()):
        assert all(
            part in text for part in ("Tagger can be split", "split on axis 1", "batch_norm exchanges 144 bytes")
        )


def test_the_report_lists_the_work_that_every_replica_repeats():
    model = Function(lambda self, x: x @ (self.square @ self.square), square=nn.Parameter(torch.randn(4, 4)))
    report = abreast.check(model, lopsided(6, 4))
    assert [line[1:] for line in report.repeated] == [("matmul", 2 * 4**3)]
    assert report.split_fraction == 6 / (6 + 4)


@pytest.mark.parametrize(("argument", "reason"), [(6, "no argument has a batch axis"), (torch.ones(1), "only one row")])
def test_the_report_says_why_a_call_would_run_whole(argument, reason):
    report = abreast.check(Function(lambda self, rows: self.net(torch.ones(int(rows), 4)), net=mlp()), argument)
    assert not report.ok
    assert "would run whole" in str(report)
    assert reason in report.reason


def test_an_edit_of_an_argument_does_not_reach_the_users():
    x = -lopsided(6, 4).abs()
    assert abreast.check(Function(lambda self, x: self.net(x.relu_()), net=mlp()), x).ok
    assert x.lt(0).all()


def test_a_model_that_holds_a_lock_and_a_file_is_checked(tmp_path):
    with (tmp_path / "log").open("w") as log:
        model = Function(lambda self, x: self.net(x), net=mlp(), lock=threading.Lock(), log=log)
        assert abreast.check(model, lopsided(6, 4)).ok


def test_a_false_promise_is_found():
    report = abreast.check(nn.Sequential(mlp(), abreast.rowwise(nn.Softmax(0))), lopsided(6, 4))
    assert not report.ok
    assert "is split wrongly: output differs" in str(report)


def test_the_plain_models_error_is_raised():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        abreast.check(mlp(), lopsided(6, 5))


def test_it_leaves_the_model_the_arguments_and_the_generators_alone():
    model, x = Tagger(), torch.randn(3, 6, 4, requires_grad=True)
    before, random_state, address = copy.deepcopy(model), torch.get_rng_state(), model.norm.weight.data_ptr()
    assert abreast.check(model, x, list("abcdef"))
    assert_same(state_of(model), state_of(before))
    assert (vars(model).keys(), model.norm.weight.data_ptr(), x.grad) == (vars(before).keys(), address, None)
    assert torch.get_rng_state().equal(random_state)


@pytest.mark.own_workers
def test_on_a_parallelized_model_it_uses_the_stated_dims_and_counts_no_call():
    twins = Twins(mlp(), in_dims=1)
    before = twins.status
    assert [abreast.check(model, lopsided(6, 5, 4)).arguments[0].how for model in twins] == [
        "split on axis 1",
        "split on axis 0",
    ]
    assert twins.status == before


def test_a_lazy_model_stays_lazy_and_the_models_own_hook_counts():
    model = nn.Sequential(nn.LazyLinear(3))
    model.register_forward_pre_hook(lambda _, args: args[0].T)
    assert abreast.check(model, torch.randn(1, 6)).ok
    assert nn.parameter.is_lazy(model[0].weight)
