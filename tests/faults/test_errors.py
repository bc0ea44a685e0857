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


class Fragile(nn.Module):
    """Springs `fault` at `moment` in the share that holds a marked row."""

    def __init__(self, fault, moment):
        super().__init__()
        self.fault, self.moment = fault, moment
        self.first, self.norm, self.last = nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2)

    def trap(self, hidden, x, in_forward, in_backward):
        fault, moment = self.fault, self.moment

        def spring(hidden, x):
            hidden, is_marked = hidden.clone(), bool((x == MARK).any())
            if is_marked and moment == in_forward:
                fault()
            if is_marked and moment == in_backward:
                hidden.register_hook(lambda _: fault())
            return hidden

        return abreast.rowwise(spring)(hidden, x)

    def forward(self, x):
        hidden = self.trap(self.first(x), x, "before a collective", "backward")
        return self.last(self.trap(self.norm(hidden), x, "forward", "backward, before a collective"))


MOMENTS = ["before a collective", "forward", "backward, before a collective", "backward"]


def suffer(fault, error, *, moment="forward", replica=1, replicas=2, **options):
    """Returns the exception, having checked that the model came through."""
    twins = Twins(Fragile(fault, moment), replicas, **options)
    twins.step(lopsided(6, 4))
    x = lopsided(6, 4)
    x[6 // replicas * replica, 0] = MARK
    with pytest.raises(error) as caught:
        loss_of(twins.model(x)).backward()
    if moment != "before a collective":
        twins.plain.norm(twins.plain.first(x))  # It has counted this batch.
    assert_same(*map(state_of, twins))
    twins.step(lopsided(6, 4))
    return caught.value


def divide_by_zero():
    return 1 / 0


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize(("replica", "replicas"), [(0, 2), (1, 2), (0, 3), (1, 3), (2, 3)])
def test_an_exception_keeps_its_type_and_names_its_replica_and_line(moment, replica, replicas, replicas_on):
    error = suffer(divide_by_zero, ZeroDivisionError, moment=moment, replica=replica, replicas=replicas)
    if replica or replicas_on == "ray":
        place = rf"replica {replica}( on node .*)?, at {re.escape(__file__)}:\d+"
        assert re.fullmatch(rf"division by zero \(raised in {place}\)", str(error))
    else:
        assert str(error) == "division by zero"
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


def test_a_traceback_has_the_lines_of_a_function_that_went_by_value():
    error = suffer(lambda: [].pop(), IndexError)
    assert "[].pop()" in traceback.extract_tb(error.__traceback__)[-1].line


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
        raise ValueError("mine")

    twins = Twins(Fragile(fault, "before a collective"))
    twins.step(lopsided(6, 4))
    with pytest.raises(ValueError, match=r"^mine$"):
        twins.model(lopsided(6, 4).index_fill(1, torch.tensor(0), MARK))
    twins.step(lopsided(6, 4))


@pytest.mark.slow
def test_imports_in_a_workers_first_pass_are_start_up(tmp_path, monkeypatch):
    for number in range(6):
        (tmp_path / f"slow_{number}.py").write_text(f"import time; time.sleep(0.4)\nimport slow_{number + 1}")
    (tmp_path / "slow_6.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    caller = os.getpid()

    @abreast.rowwise
    def importing(x):
        if os.getpid() != caller:
            __import__("slow_0")
        return x

    Twins(Function(lambda self, x: self.net(importing(x)), net=nn.Linear(4, 2)), timeout=1.5).step(lopsided(6, 4))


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
