"""Wherever memory runs out, the user gets that error, and it has no effect on later calls."""

import contextlib
from pathlib import PurePosixPath

import pytest
import torch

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


class TooLargeToPickle:
    __reduce__ = run_out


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
    abreast._sharding.tracker.plans.clear()
    with monkeypatch.context() as patch, running_out():
        patch.setattr(f"abreast._sharding.steps.{step}.dry_run", run_out)
        twins.model(x)
    twins.step(x)
    assert twins.status.whole_calls == 0


def test_in_a_rule():
    with running_out():
        planning._ask(Rule(run_out, "labels", False), Call(torch.sin, (), {}, []), [])


@pytest.mark.parametrize(
    "allocate", [lambda x: x.repeat(1, 1 << 54), lambda x: torch.empty(1 << 57)], ids=["on a share", "in the caller"]
)
def test_in_forward_which_may_catch_it(allocate):
    def forward(self, x, catches):
        hidden = self.net(x)
        with contextlib.suppress(RuntimeError) if catches else contextlib.nullcontext():
            allocate(hidden)
        return hidden

    twins, x = Twins(Function(forward, net=mlp())), lopsided(6, 4)
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        twins.model(x, False)
    twins.step(x, True)


def test_on_a_share_though_the_whole_batch_would_fit():
    greedy = abreast.rowwise(lambda x: x.new_empty(1 << 57) if len(x) < 6 else x)
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        abreast.parallelize(Function(lambda self, x: greedy(x)), 2)(lopsided(6, 4))


@pytest.mark.parametrize("obstacle", [TooLargeToLoad(), TooLargeToPickle()], ids=["in a worker", "in the caller"])
def test_while_a_rowwise_function_is_sent(obstacle):
    first = abreast.rowwise(lambda x, _: x)
    twins, x = Twins(Function(lambda self, x, other: self.net(first(x, other)), net=mlp())), lopsided(6, 4)
    with running_out():
        twins.model(x, obstacle)
    twins.step(x, None)


def test_while_a_parcel_is_pickled():
    with running_out():
        abreast.share([TooLargeToPickle()])
