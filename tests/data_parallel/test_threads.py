"""These tests cover where and when the replicas run, their randomness, and their exceptions."""

import contextlib
import contextvars
import gc
import random
import signal
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import abreast
from abreast._data_parallel import run_queues, scheduling, threads
from tests.data_parallel.support import assert_like_plain
from tests.support import Function, assert_same, lopsided, mlp, run_script

TWO = ["cpu"] * 2


@pytest.fixture
def side_by_side(monkeypatch):
    """Give each replica a thread of its own, as on distinct GPUs."""
    monkeypatch.setattr(scheduling._Behaviour, "__init__", lambda self, **_: vars(self).update(waits_for_others=True))


def test_each_device_keeps_its_thread(wrap, devices):
    seen = set()
    parallel = wrap(Function(lambda self, x: seen.add((x.device, threading.current_thread()))), devices)
    parallel(torch.ones(6))
    seen.clear()
    for _ in range(10):
        parallel(torch.ones(6))
    assert len({thread for _, thread in seen}) == len(seen) == len(set(devices))


@pytest.mark.usefixtures("side_by_side")
@pytest.mark.parametrize(
    "setting", [contextlib.nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.half)]
)
def test_the_callers_settings_hold_in_other_threads(wrap, setting):
    def forward(self, x):
        seen.add(threading.current_thread())
        product = x @ x.T
        return product.dtype, product.requires_grad, product.is_inference()

    seen, module, x = set(), Function(forward), torch.ones(2, 2, dtype=torch.float32, requires_grad=True)
    with setting():
        assert wrap(module, TWO)(x) == module(x)
    assert len(seen) == 2


def test_parallel_apply_takes_arguments_in_each_form(devices):
    def module(*args, **kwargs):
        return args, kwargs

    x, pair = torch.ones(1, device=devices[0]), [module, module]
    assert abreast.parallel_apply(pair, [x, [x, 2]]) == [((x,), {}), ((x, 2), {})]
    assert abreast.parallel_apply(pair, [(), None], [{"a": 1}, {}], devices[:2]) == [((), {"a": 1}), ((None,), {})]
    assert abreast.parallel_apply([], []) == []
    with pytest.raises(AssertionError, match="2 modules, but 1 devices"):
        abreast.parallel_apply(pair, [x, x], devices=devices[:1])


@pytest.mark.usefixtures("side_by_side")
def test_context_variables_and_the_thread_count_reach_the_replicas(wrap):
    variable, before = contextvars.ContextVar("variable"), torch.get_num_threads()
    parallel = wrap(Function(lambda self, x: (variable.get(), torch.get_num_threads())), TWO)
    try:
        for count in (1, 2):
            variable.set(count)
            torch.set_num_threads(count)
            assert parallel(torch.ones(2)) == (count, count)
    finally:
        torch.set_num_threads(before)


def test_a_mode_sees_every_replica(wrap):
    def operations(call):
        with FlopCounterMode(display=False) as counter:
            call(lopsided(6, 4))
        return counter.get_total_flops()

    assert operations(wrap(mlp(), TWO)) == operations(mlp()) > 0


@pytest.mark.usefixtures("side_by_side")
def test_nested_wrappers_and_several_callers(wrap):
    module, batches = nn.Sequential(mlp()), [lopsided(8, 4) for _ in range(40)]
    expected = list(map(module, batches))
    module[0] = abreast.DataParallel(module[0], TWO)
    with ThreadPoolExecutor(4) as callers:
        assert_same(list(callers.map(wrap(module, TWO), batches)), expected)


def dawdling_dropout(x):
    """Apply dropout, sleeping before each draw so that replicas which ran at the same time would interleave."""
    for _ in range(3):
        time.sleep(random.SystemRandom().uniform(0, 0.002))
        x = F.dropout(x, 0.25)
    return x


def seed_all():
    torch.manual_seed(1)
    np.random.seed(1)
    random.seed(1)


@pytest.mark.parametrize(
    "draw",
    [lambda: 0, lambda: torch.rand(()).item(), np.random.rand, random.random],
    ids=["on the device", "and torch's on the host", "and NumPy's", "and Python's"],
)
@pytest.mark.sampled(6)
def test_replicas_that_draw_are_repeatable(wrap, devices, draw):
    def run():
        seed_all()
        parallel = wrap(Function(lambda self, x: dawdling_dropout(x) + draw()), devices)
        return torch.stack([parallel(torch.ones(len(devices), 40)).cpu() for _ in range(4)])

    first = run()
    assert first.equal(run())
    assert not first[0].equal(first[1])
    assert len(set(devices)) > 1 or not first[0, 0].equal(first[0, 1])


def wrong_gradients(call, steps=4):
    """Count the steps with a wrong gradient, for a model that multiplies its input by a mask.

    On ones, such a model's output is its gradient.
    """
    wrong = 0
    for _ in range(steps):
        x = torch.ones(6, 40, requires_grad=True)
        output = call(x).cpu()
        output.square().sum().backward()
        wrong += not torch.allclose(x.grad, 2 * output.square())
    return wrong


def checkpointed_dropout(reentrant):
    return Function(lambda self, x: checkpoint(dawdling_dropout, x, use_reentrant=reentrant))


@pytest.mark.parametrize("reentrant", [True, False])
def test_dropout_under_checkpointing_gets_the_right_gradient(wrap, devices, reentrant):
    assert wrong_gradients(wrap(checkpointed_dropout(reentrant), devices)) == 0


@pytest.mark.usefixtures("side_by_side")
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_that_have_drawn_at_the_same_time_raise(reentrant):
    with pytest.raises(RuntimeError, match="which their checkpoints could not repeat"):
        wrong_gradients(abreast.DataParallel(checkpointed_dropout(reentrant), TWO))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("first_draws", [True, False])
@pytest.mark.sampled(6)
def test_a_checkpoint_around_the_wrapper_repeats_every_devices_draws(wrap, devices, reentrant, first_draws):
    def forward(self, x):
        return dawdling_dropout(x) if first_draws or x.device != devices[0] else x * 1

    def call(x):
        for _ in range(2):
            x = checkpoint(lambda x: parallel(x).relu(), x.to(devices[0]), use_reentrant=reentrant)
        return x

    parallel = wrap(Function(forward), devices)
    assert wrong_gradients(call) == 0


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.sampled(4)
def test_a_draw_on_the_host_inside_a_checkpointed_layer_is_repeated(wrap, devices, reentrant):
    def mask(x):
        for _ in range(3):
            time.sleep(0.003)
            x = x * torch.rand(x.shape).to(x.device)
        return x

    assert wrong_gradients(wrap(Function(lambda self, x: checkpoint(mask, x, use_reentrant=reentrant)), devices)) == 0


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_layers_get_their_gradients(wrap, devices, reentrant):
    module = Function(lambda self, x: checkpoint(self.net, x, use_reentrant=reentrant), net=mlp())
    assert_like_plain(wrap, module, devices, lopsided(6, 4).requires_grad_())


@pytest.mark.sampled(2)
def test_replicas_that_wait_for_each_other_are_let_through(wrap, devices, monkeypatch):
    barrier = threading.Barrier(len(devices), timeout=20)
    parallel = wrap(Function(lambda self, x: x + 0 * barrier.wait()), devices)
    assert parallel(torch.ones(6)).sum() == 6
    monkeypatch.setattr(run_queues, "_STALLED_TICKS", -1)  # From now on they must start together.
    assert parallel(torch.ones(6)).sum() == 6


def test_compiled_replicas_that_wait_for_each_other_are_let_through():
    barrier = threading.Barrier(2, timeout=20)
    module = Function(lambda self, x: self.net(x) + 0 * barrier.wait(), net=torch.compile(mlp(), backend="eager"))
    x = lopsided(6, 4)
    assert_same(abreast.DataParallel(module, TWO)(x), module.net(x))


def test_replicas_that_wait_for_each_other_under_a_mode_raise_rather_than_hang():
    barrier = threading.Barrier(2, timeout=20)
    with FlopCounterMode(display=False), pytest.raises(RuntimeError, match="wait for each other"):
        abreast.DataParallel(Function(lambda self, x: x + 0 * barrier.wait()), TWO)(torch.ones(6))


def test_a_replica_that_waits_for_a_future_keeps_its_turn():
    order = []

    def forward(self, rank):
        if not rank:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(time.sleep, 2 * threads.TICK * run_queues._STALLED_TICKS).result()
        order.append(int(rank))

    abreast.DataParallel(Function(forward), TWO)(torch.arange(2))
    assert order == [0, 1]


@pytest.mark.simulated
def test_distinct_devices_run_at_the_same_time_until_they_draw_on_the_host(wrap, monkeypatch):
    monkeypatch.setattr(run_queues, "_STALLED_TICKS", -1)
    barrier, order = threading.Barrier(2, timeout=20), []

    def forward(self, rank, meet=False, draw=False):
        barrier.wait() if meet else time.sleep(0.05 * (not rank))
        order.append(int(rank))
        return F.dropout(rank * 1.0) + (random.random() if draw else 0)

    parallel, ranks = wrap(Function(forward), [0, 1]), torch.arange(2)
    parallel(ranks)
    assert order == [0, 1]
    parallel(ranks, meet=True)
    with pytest.warns(RuntimeWarning, match="From now on they take turns"):
        parallel(ranks, meet=True, draw=True)
    order.clear()
    with warnings.catch_warnings(action="error"):
        parallel(ranks, draw=True)
    assert order == [0, 1]


class Elaborate(Exception):
    """This exception cannot be built from a message alone."""

    def __init__(self, code, place):
        super().__init__(code, place)
        self.code = code


class OwnText(Exception):
    """This exception builds its message from its arguments."""

    def __str__(self):
        return f"{self.args[1]} went wrong"


def raising(rank, make):
    def forward(self, x):
        if x[0] == rank:
            raise make()
        return x

    return Function(forward)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    "make",
    [
        lambda: KeyError("wonder"),
        lambda: Elaborate(7, "wonder"),
        lambda: OwnText(1, "wonder"),
        lambda: OSError(2, "wonder"),
    ],
)
def test_an_exception_keeps_its_type_and_has_torchs_form(wrap, devices, rank, make):
    cls, device = type(make()), devices[rank]
    where = f"in replica {rank} on device {'cpu' if device.type == 'cpu' else device.index}"
    parallel = wrap(raising(rank, make), devices)
    with pytest.raises(cls, match=rf"Caught {cls.__name__} {where}.\nOriginal Traceback[\s\S]+wonder") as caught:
        parallel(torch.arange(len(devices)))
    assert caught.type is cls
    assert vars(make()).items() <= vars(caught.value).items()
    assert parallel(torch.full((4,), 9)).tolist() == [9] * 4


@pytest.mark.usefixtures("side_by_side")
@pytest.mark.parametrize("rank", [0, 1])
def test_a_failed_call_frees_its_memory_without_the_collector(wrap, devices, rank):
    held = []

    def forward(self, x):
        held.extend(map(weakref.ref, (x, self.net[0].weight)))
        if x[0] == rank:
            raise MemoryError
        return x

    gc.disable()
    try:
        with contextlib.suppress(MemoryError):
            wrap(Function(forward, net=mlp()).to(devices[0]), devices)(torch.arange(len(devices)))
        assert [reference() for reference in held] == [None] * 2 * len(devices)
    finally:
        gc.enable()


def test_a_failure_is_raised_although_another_replica_waits_for_the_failed_one():
    barrier = threading.Barrier(2, timeout=20)

    def forward(self, x):
        if x == 2:
            raise ZeroDivisionError
        barrier.wait()

    parallel = abreast.DataParallel(Function(forward), TWO)
    parallel(torch.tensor([0, 1]))
    with pytest.raises(ZeroDivisionError):
        parallel(torch.tensor([2, 1]))
    assert barrier.n_waiting == 1
    barrier.abort()


@pytest.mark.usefixtures("side_by_side")
@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_does_not_wait_for_a_stuck_replica_and_the_next_call_works(rank):
    release = threading.Event()

    def forward(self, x):
        if x[0] == rank:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            release.wait(20)
        return x

    parallel = abreast.DataParallel(Function(forward), TWO)
    with pytest.raises(KeyboardInterrupt):
        parallel(torch.arange(2))
    assert parallel(torch.tensor([5, 6])).tolist() == [5, 6]
    release.set()


@pytest.mark.slow
def test_a_forked_child_gets_threads_of_its_own(tmp_path):
    script = """
        import os, threading, torch, abreast

        barrier = threading.Barrier(2, timeout=20)
        for _ in range(2):
            print(sorted(abreast.parallel_apply([barrier.wait] * 2, [(), ()], devices=["cpu", "cpu"])))
            if os.fork():
                os.wait()
                break
    """
    assert run_script(tmp_path, script) == "[0, 1]\n" * 2
