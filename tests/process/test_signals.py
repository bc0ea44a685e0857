"""No signal is lost, and none leaves the model broken, at whatever moment it comes."""

import ctypes
import gc
import inspect
import itertools
import operator
import random
import signal
import sys
import threading
import traceback
from contextlib import suppress
from functools import partial
from types import MethodType

import psutil
import pytest
import torch
from torch import nn

import abreast
from abreast._workers.launcher import Worker
from tests.support import Function, Twins, assert_same, lopsided, mlp, run_script, start_script


def at_call(moment, action, call):
    """Run `call`, and `action` as its so-manieth Python function begins. Tell whether it has come to that."""

    def profile(frame, event, _):
        # Closing a generator counts as a call, though no signal's handler could run there.
        if event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR and next(calls) == moment:
            action()

    calls = itertools.count(1)
    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return next(calls) > moment


@pytest.mark.parametrize(("number", "kind"), [(signal.SIGALRM, TimeoutError), (signal.SIGUSR1, RuntimeError)])
def test_what_a_handler_raises_is_raised(number, kind):
    def deadline(*_):
        raise kind("The time is up.")

    def step():
        twins.model.zero_grad()
        twins.model(lopsided(next(rows), 4)).sum().backward()

    twins, rows, earlier = Twins(mlp()), itertools.count(4), signal.signal(number, deadline)
    try:
        for moment in itertools.count(1, 23):  # Every batch has a new size, so its calls are planned anew.
            try:
                assert not at_call(moment, partial(signal.raise_signal, number), step), "It was lost."
                break
            except kind as error:
                assert error.args == ("The time is up.",)  # noqa: PT017
        assert moment > 1000
    finally:
        signal.signal(number, earlier)
    twins.step(lopsided(6, 4))


class Table:
    def __init__(self):
        self.values = [[1, 2], [3, 4]]


def calling(model, *others):
    return lambda: model(lopsided(6, 4), *others)


ACTIONS = {
    "parallelize": lambda: partial(abreast.parallelize, mlp()),
    "choosing": lambda: calling(abreast.parallelize(mlp())),
    "rowwise": lambda: calling(abreast.parallelize(nn.Sequential(abreast.rowwise(mlp())), 2)),
    "the drop-in": lambda: calling(abreast.DataParallel(Function(lambda self, x, table: x), ["cpu"] * 2), Table()),
    "share": lambda: partial(abreast.share, mlp()),
}


@pytest.mark.only_on("shared")
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", ACTIONS)
def test_no_error_of_a_handlers_is_taken_for_one_that_abreast_expects_in(name, spare_pools):
    class Deadline(TimeoutError, ValueError):
        pass

    def deadline(*_):
        raise Deadline

    def send():
        places.append([frame.f_code.co_qualname for frame, _ in traceback.walk_stack(sys._getframe(2))][:8])
        signal.raise_signal(signal.SIGUSR1)

    places, waiting = [], threading.Timer(180, tuple)
    waiting.start()  # So that there is another thread to look at.
    ACTIONS[name]()()  # torch swallows any error in some of its first imports.
    earlier = signal.signal(signal.SIGUSR1, deadline)
    gc.disable()  # The garbage of other tests has finalizers.
    try:
        for moment in itertools.count(1, {"rowwise": 97, "the drop-in": 1}.get(name, 7)):
            spare_pools.take_back()
            action = ACTIONS[name]()
            with suppress(Deadline):
                assert not at_call(moment, send, action), f"It was lost in {places[-1]}"
                break
    finally:
        gc.enable()
        waiting.cancel()
        waiting.join()
        signal.signal(signal.SIGUSR1, earlier)
    assert moment > 100


def test_forward_may_catch_what_a_handler_raises():
    def forward(self, x):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            x = x * 2
        return self.net(x)

    Twins(Function(forward, net=mlp())).step(lopsided(6, 4))


@pytest.mark.only_on("shared")
@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=[pytest.mark.slow, pytest.mark.timeout(900)])])
@pytest.mark.parametrize("function", ["parallelize", "release"])
def test_ctrl_c_at_any_point_leaves_a_model_that_works_and_a_second_call_finishes(function, stride, spare_pools):
    def parallelized(model):
        return abreast.parallelize(model, 2)

    x = lopsided(6, 4)
    for moment in itertools.count(1, stride):
        spare_pools.take_back()
        expected = (model := nn.Sequential(nn.Linear(4, 4)))(x)
        if function == "release":
            parallelized(model)
        action = partial(parallelized if function == "parallelize" else abreast.release, model)
        try:
            assert not at_call(moment, partial(signal.raise_signal, signal.SIGINT), action), "It was lost."
            break
        except KeyboardInterrupt:
            assert_same(model(x[:1]), expected[:1])
        action()
        if function == "parallelize" and not moment % 50:
            assert_same(model(x), expected)
            assert abreast.status(model).split_calls == 1
        abreast.release(model)
        assert all(it.untyped_storage().resizable() for it in model.parameters())
        assert [type(vars(it)) for it in model.modules()] == [dict, dict]
    abreast.release(model)
    assert moment > 100


def test_an_error_inside_parallelize_leaves_the_plain_model(monkeypatch):
    model = mlp()
    monkeypatch.setattr("abreast._controller.replicas.Replicas._suits", None)
    with pytest.raises(TypeError):
        abreast.parallelize(model)
    assert (type(vars(model)), model(lopsided(6, 4)).shape) == (dict, (6, 3))


def test_a_weight_that_is_no_leaf_is_no_obstacle():
    model = mlp()
    model[0]._parameters["weight"] = model[0].weight * 2  # As meta-learning libraries do.
    expected = model(x := lopsided(6, 4))
    assert_same(abreast.parallelize(model, 2)(x), expected)


def drop_after(number, held):
    """Have a signal come during C code that then frees some objects, as autograd does when it accumulates."""
    list(map(operator.call, [partial(getattr(ctypes.CDLL(None), "raise"), int(number)), held.clear, gc.collect]))
    threading.Event().wait(5)


def test_dropping_gradients_outputs_and_graphs_runs_no_python_code_in_which_ctrl_c_would_be_lost():
    def forward(self, x, scale):
        self.kept = torch.zeros(512)
        return self.layer(x * scale).cummax(0).values + self.kept, self.layer(x)

    model = abreast.parallelize(Function(forward, layer=nn.Linear(64, 512)), 2)
    for _ in range(2):
        held = [scale := torch.ones(64), outputs := model(lopsided(100, 64), scale), model.kept]
        sum(outputs).sum().backward(retain_graph=True)
        held += [it.grad for it in model.parameters()]
        model.zero_grad()
        del scale, outputs, model.kept
        gc.collect()
        with pytest.raises(KeyboardInterrupt):
            drop_after(signal.SIGINT, held)


def trained(model):
    (output := model(lopsided(6, 4))).sum().backward()
    return [output, model]


def referring_to_itself():
    model = Function(lambda self, x: self.method(x), net=mlp())
    model.method = MethodType(lambda self, x: self.net(x), model)
    return model


DROPPED = {
    "a model with its workers": lambda: trained(abreast.parallelize(mlp(), 2)),
    "the graph of the drop-in's replicas": lambda: trained(abreast.DataParallel(referring_to_itself(), ["cpu"] * 2)),
    "a parcel": lambda: [abreast.share(mlp())],
}


@pytest.mark.own_workers
@pytest.mark.parametrize("name", DROPPED)
@pytest.mark.parametrize(("number", "kind"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGALRM, TimeoutError)])
def test_a_signal_that_is_pending_when_something_is_dropped_is_raised(name, number, kind):
    def deadline(*_):
        raise TimeoutError

    held, earlier = DROPPED[name](), signal.signal(signal.SIGALRM, deadline)
    torch.compiler.reset()  # Once it has been used, the compiler has a finalizer of its own for every module.
    gc.collect()
    try:
        with pytest.raises(kind):
            drop_after(number, held)
    finally:
        signal.signal(signal.SIGALRM, earlier)


@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.sampled(1)
def test_an_uncaught_ctrl_c_prints_one_traceback(tmp_path, place):
    script = f"""
        import os, signal, time, abreast, torch

        def stop(*_):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(5)

        model = abreast.parallelize(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), 2)
        for step in range(3):
            model(torch.ones(8, 4)).sum().backward()
            model[1].register_{"forward_hook" if place == "forward" else "full_backward_hook"}(stop)
    """
    with start_script(tmp_path, script) as process:
        errors = process.communicate(timeout=120)[1]
    assert (errors.count("Traceback"), errors.splitlines()[-1]) == (1, "KeyboardInterrupt")


@pytest.mark.only_on("shared")
@pytest.mark.slow
def test_a_handler_of_sigint_in_c_stays(tmp_path):
    script = """
        import faulthandler, signal, sys, abreast, torch

        def interrupt(*_):
            signal.raise_signal(signal.SIGINT)

        faulthandler.register(signal.SIGINT, sys.stdout, all_threads=False)
        model = abreast.parallelize(torch.nn.Sequential(torch.nn.Linear(4, 4)), 2)
        model[0].register_forward_hook(interrupt)
        model(torch.ones(8, 4)).sum().backward()
        abreast.release(model)
        interrupt()
    """
    assert run_script(tmp_path, script).count("Stack (most recent call first)") == 2


def test_another_threads_writes_stay_and_its_draws_never_repeat(replicas):
    def draw():
        model.log.append((random.random(), torch.rand(()).item()))

    def in_a_thread():
        (thread := threading.Thread(target=draw)).start()
        thread.join()

    # With one row for each replica, every new plan has a dry run.
    model = abreast.parallelize(Function(lambda self, x: self.net(x), net=nn.Sequential(mlp(), nn.Dropout())), replicas)
    model.log, calls = [], itertools.count()

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_name in ("on", "forward", "dry_run"):
            next(calls)
            draw()

    sys.setprofile(profile)
    try:
        model(lopsided(replicas, 11, 4))
    finally:
        sys.setprofile(None)
    in_a_thread()
    assert [len({*it}) for it in zip(*model.log, strict=True)] == [next(calls) + 1] * 2


@pytest.mark.own_workers
@pytest.mark.only_on("shared")
def test_ctrl_c_is_not_lost_while_a_dropped_models_workers_are_stopped(monkeypatch):
    def drop_and_wait():
        models.clear()
        gc.collect()
        threading.Event().wait(5)

    models, kill = [abreast.parallelize(mlp(), 2)], Worker.kill
    models[0](lopsided(6, 4))
    (pid,) = abreast.status(models[0]).worker_pids
    monkeypatch.setattr(Worker, "kill", lambda worker: (signal.raise_signal(signal.SIGINT), kill(worker)))
    with pytest.raises(KeyboardInterrupt):
        drop_and_wait()
    assert not psutil.pid_exists(pid)
