"""Wherever memory runs out, the user gets that error, and it has no effect on later calls."""

import copy
from pathlib import PurePosixPath

import pytest
import torch
from torch import nn

import abreast
from abreast._errors import is_out_of_memory
from abreast._sharding import planning
from abreast._sharding.calls import Call
from abreast._sharding.registry import Rule
from tests.support import Function, Twins, lopsided, mlp

MESSAGE = "CUDA out of memory. Tried to allocate 2.00 GiB"


def run_out(*_, **__):
    raise torch.OutOfMemoryError(MESSAGE)


def running_out():
    return pytest.raises(torch.OutOfMemoryError, match=MESSAGE)


class TooLargeToLoad(PurePosixPath):
    def __reduce__(self):
        return run_out, ()


def test_which_errors_say_that_memory_has_run_out():
    with pytest.raises(RuntimeError) as on_the_host:
        torch.empty(1 << 60, dtype=torch.uint8)
    errors = [MemoryError(), torch.OutOfMemoryError(), on_the_host.value, RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")]
    assert all(map(is_out_of_memory, errors))
    assert not any(map(is_out_of_memory, [RuntimeError("The shapes differ."), ValueError(MESSAGE)]))


@pytest.mark.parametrize(
    ("step", "function"),
    [("on_shares", lambda x: x.cumsum(1) * 0.125), ("on_one_replica", lambda x: x[0].cumsum(0) * 0.125)],
)
def test_in_a_dry_run(step, function, monkeypatch):
    twins, x = Twins(Function(lambda self, x: function(self.net(x)), net=mlp())), lopsided(2, 4)
    monkeypatch.setattr("abreast._sharding.tracker._plans", {})
    with monkeypatch.context() as patch, running_out():
        patch.setattr(f"abreast._sharding.steps.{step}.dry_run", run_out)
        twins.model(x)
    twins.step(x)
    assert twins.status.whole_calls == 0


def test_in_a_rule():
    with running_out():
        planning._ask(Rule(run_out, "labels", False), Call(torch.sin, (), {}, []), [])


@pytest.mark.parametrize(
    "allocate", [lambda x: x.repeat(1, 1 << 54), lambda x: torch.empty(1 << 57)], ids=["on a share", "replicated"]
)
@pytest.mark.parametrize("is_caught", [False, True])
def test_in_forward_even_if_that_catches_it(allocate, is_caught):
    def forward(self, x, is_greedy):
        try:
            x = allocate(x) if is_greedy else x
        except RuntimeError:
            if not is_caught:
                raise
        return self.net(x)

    twins, x = Twins(Function(forward, net=mlp())), lopsided(6, 4)
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        twins.model(x, True)
    twins.step(x, False)
    assert twins.status.whole_calls == 0


def test_on_a_share_though_the_whole_batch_would_fit():
    greedy = abreast.rowwise(lambda x: x.new_empty(1 << 57) if len(x) < 6 else x)
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        abreast.parallelize(Function(lambda self, x: greedy(x)), 2)(lopsided(6, 4))


def test_a_mistake_is_not_hidden_by_a_whole_batch_that_would_not_fit():
    greedy = abreast.rowwise(lambda x: x if len(x) < 6 else run_out())
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        abreast.parallelize(Function(lambda self, x: self.net(greedy(x)), net=mlp()), 2)(lopsided(6, 5))


def test_while_a_replica_is_built():
    twins, x = Twins(Function(lambda self, x: self.net(x) * bool(self.table), net=mlp(), table=1)), lopsided(6, 4)
    twins.model.table = TooLargeToLoad()
    with running_out():
        twins.model(x)
    twins.model.table = 1
    twins.step(x)


def test_while_a_worker_unpickles_an_argument():
    twins, x = Twins(Function(lambda self, x, _: self.net(x), net=mlp())), lopsided(6, 4)
    with running_out():
        twins.model(x, TooLargeToLoad())
    twins.step(x, None)


def test_while_the_model_is_pickled(monkeypatch):
    twins, x = Twins(mlp()), lopsided(6, 4)
    for model in twins:
        model.append(nn.Tanh())
    with monkeypatch.context() as patch:
        patch.setattr("abreast._model.snapshot.Snapshot._pickle", run_out)
        for attempt in (twins.model, lambda x: abreast.check(twins.plain, x), lambda x: abreast.profile(mlp(), x)):
            with running_out():
                attempt(x)
    twins.step(x)


def test_while_a_parcel_is_pickled():
    with running_out():
        abreast.share([type("Lazy", (), {"__reduce__": run_out})()])


def test_while_lazy_modules_get_their_shapes(monkeypatch):
    model, x = abreast.parallelize(nn.Sequential(nn.LazyLinear(3)), 2), lopsided(6, 4)
    with monkeypatch.context() as patch, running_out():
        patch.setattr("abreast._model.lazy.private_copy", run_out)
        model(x)
    torch.testing.assert_close(model(x), copy.deepcopy(model)(x))
    assert (abreast.status(model).split_calls, abreast.status(model).whole_calls) == (1, 0)
