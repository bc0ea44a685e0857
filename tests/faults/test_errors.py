"""Any replica raises. The user gets that error, repeats the step, and has lost nothing."""

import contextlib
import gc
import os
import re
import threading
import time
import traceback

import psutil
import pytest
import torch
from torch import nn

import abreast
from tests.support import Function, Twins, assert_same, lopsided, loss_of, state_of

MARK = 1234.5


class Trap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, spring):
        ctx.spring = spring
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.spring()
        return gradient, None


class Fragile(nn.Module):
    """Springs `fault` at `moment` in the share that holds a marked row."""

    def __init__(self, fault, moment):
        super().__init__()
        self.fault, self.moment = fault, moment
        self.first, self.norm, self.last = nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2)

    def forward(self, x):
        marks = []
        abreast.rowwise(lambda share: marks.append(bool((share == MARK).any())))(x)

        def spring(moment):
            if marks == [True] and moment == self.moment:
                self.fault()

        hidden = Trap.apply(self.first(x), lambda: spring("backward"))
        spring("before a collective")
        hidden = Trap.apply(self.norm(hidden), lambda: spring("backward, before a collective"))
        spring("forward")
        return self.last(hidden)


MOMENTS = ["before a collective", "forward", "backward, before a collective", "backward"]


def suffer(fault, error, *, moment="forward", replica=1, replicas=2, **options):
    """Returns the exception, having checked that the model came through."""
    twins = Twins(Fragile(fault, moment), replicas, **options)
    twins.step(lopsided(6, 4))
    x = lopsided(6, 4)
    x[6 // replicas * replica, 0] = MARK
    with pytest.raises(error) as caught:
        loss_of(twins.model(x)).backward()
    if moment.startswith("backward"):
        twins.plain(x)  # The forward pass did count, for BatchNorm.
    assert_same(*map(state_of, twins))
    twins.step(lopsided(6, 4))
    return caught.value


def divide_by_zero():
    return 1 / 0


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize(("replica", "replicas"), [(0, 2), (1, 2), (0, 3), (1, 3), (2, 3)])
def test_an_exception_keeps_its_type_and_names_its_replica_and_line(moment, replica, replicas):
    error = suffer(divide_by_zero, ZeroDivisionError, moment=moment, replica=replica, replicas=replicas)
    assert re.fullmatch(rf"division by zero \(raised in replica {replica}( on node .*)?\)", str(error))
    assert traceback.extract_tb(error.__traceback__)[-1].line == "return 1 / 0"


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class HoldsALock(Exception):
    def __init__(self):
        super().__init__("locked")
        self.lock = threading.Lock()


def raise_from_a_class_that_only_the_worker_has():
    raise type("Homemade", (Exception,), {})("by hand")


def throw(make):
    def fault():
        raise make()

    return fault


@pytest.mark.parametrize(
    ("fault", "error", "text"),
    [
        (throw(lambda: KeyError("key")), KeyError, "KeyError: 'key'"),
        (throw(lambda: NeedsTwo(1, 2)), NeedsTwo, "1 and 2"),
        (throw(HoldsALock), HoldsALock, "locked"),
        (raise_from_a_class_that_only_the_worker_has, RuntimeError, "Homemade: by hand"),
    ],
)
def test_an_awkward_exception_keeps_all_that_can_be_kept(fault, error, text):
    shown = "".join(traceback.format_exception_only(suffer(fault, error)))
    assert text in shown
    assert "replica 1" in shown


def test_an_exception_of_a_local_class_is_that_class():
    class Local(Exception):
        def describe(self):
            return "mine"

    method = Local.describe
    suffer(throw(Local), Local)
    assert Local.describe is method


@pytest.mark.only_on("shared", "gloo")
def test_an_exception_in_a_worker_alone_is_raised():
    caller = os.getpid()

    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x) if os.getpid() == caller else divide_by_zero()

    with pytest.raises(ZeroDivisionError, match="replica 1") as caught:
        abreast.parallelize(Net(4, 2), 2)(lopsided(6, 4))
    assert "else divide_by_zero()" in traceback.extract_tb(caught.tb)[-2].line  # Though the class went by value.


def test_an_exit_code_and_the_replica_are_reported(replicas_on):
    error = suffer(lambda: os._exit(7), abreast.WorkerError, replica=2, replicas=3)
    assert "replica 2" in str(error)
    assert ("lost" if replicas_on == "ray" else "exited with code 7") in str(error)


@pytest.mark.only_on("shared", "gloo")
def test_a_worker_that_dies_over_a_call_that_had_failed_anyway_is_replaced_quietly():
    caller = os.getpid()

    def fault():
        if os.getpid() != caller:
            time.sleep(0.2)
            os._exit(1)
        raise ValueError

    twins = Twins(Fragile(fault, "forward"))
    twins.step(lopsided(6, 4))
    with pytest.raises(ValueError, match="replica 0"):
        twins.model(lopsided(6, 4).index_fill(1, torch.tensor(0), MARK))
    twins.step(lopsided(6, 4))


def test_imports_in_a_workers_first_pass_are_start_up(tmp_path, monkeypatch):
    for number in range(6):
        (tmp_path / f"slow_{number}.py").write_text(f"import time; time.sleep(0.4)\nimport slow_{number + 1}")
    (tmp_path / "slow_6.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    caller = os.getpid()

    def forward(self, x):
        if os.getpid() != caller:
            __import__("slow_0")
        return self.net(x)

    Twins(Function(forward, net=nn.Linear(4, 2)), timeout=1.5).step(lopsided(6, 4))


@pytest.mark.own_workers
@pytest.mark.only_on("shared", "gloo")
def test_a_lost_pools_descriptors_are_closed_without_the_garbage_collector():
    model, counts = abreast.parallelize(Fragile(lambda: os._exit(1), "backward, before a collective"), 2), []
    gc.collect()
    gc.disable()
    try:
        for _ in range(2):
            model.zero_grad()
            model(lopsided(6, 4)).sum().backward()
            counts.append(psutil.Process().num_fds())
            with contextlib.suppress(abreast.WorkerError):
                model(lopsided(6, 4).index_fill(0, torch.tensor(5), MARK)).sum().backward()
    finally:
        gc.enable()
    assert counts[0] == counts[1]
    assert abreast.status(model).worker_pids == ()
