"""Faults at moments that no one chose: between any two of the caller's own instructions."""

import contextlib
import itertools
import signal
import sys
import time

import pytest
import torch
from torch import nn

from abreast._system.interrupts import run_interruptibly
from abreast._workers.pool import WorkerPool
from tests.support import Function, Twins, lopsided, run_script


class Alarm(Exception):
    pass


@contextlib.contextmanager
def interrupted_after(calls, error):
    """Raises where a signal handler could, at the start of a function, but not while the workers are involved."""
    count, depth = itertools.count(), 0

    def profile(frame, event, _):
        nonlocal depth
        if frame.f_code is WorkerPool.run.__code__:
            depth += {"call": 1, "return": -1}.get(event, 0)
        elif event == "call" and not depth and "abreast/_" in frame.f_code.co_filename and next(count) == calls:
            raise error

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_a_change_to_the_model_is_not_lost_wherever_an_exception_lands():
    def forward(self, x):
        return self.net(x) * self.gain + self.shift

    twins = Twins(Function(forward, net=nn.Linear(4, 2), gain=1.0, shift=nn.Buffer(torch.zeros(2))))
    x = lopsided(6, 4)
    for calls in range(0, 120, 3):
        for model in twins:
            model.gain = 1 + calls / 1000
        twins.step(x)
        for model in twins:
            model.gain += 0.1
        with pytest.raises(Alarm), interrupted_after(calls, Alarm):
            twins.model(x)
        twins.step(x)


def test_ctrl_c_waits_for_a_context_to_be_left():
    class Context:
        is_left = False

        def __enter__(self):
            return self

        def __exit__(self, *_):
            signal.raise_signal(signal.SIGINT)
            self.is_left = True

    def action(context):
        with context:
            pass
        time.sleep(30)

    with pytest.raises(KeyboardInterrupt):
        run_interruptibly(action, context := Context())
    assert context.is_left
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.slow
def test_ctrl_c_and_kills_at_seeded_random_times(tmp_path):
    source = """
        import copy, os, random, signal, threading, warnings
        import torch, abreast
        from torch import nn
        warnings.simplefilter("error", abreast.NotSplitWarning)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.manual_seed(0), torch.set_default_dtype(torch.float64), torch.set_num_threads(2)
        chance, plain = random.Random(0), nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
        model = abreast.parallelize(copy.deepcopy(plain), 2)

        def gradients(net, x):
            return torch.autograd.grad(net(x).sin().sum(), [*net.parameters()])

        for turn in range(8):
            x = torch.randn(8, 4).cumsum(0)
            for net in (plain, model):
                for parameter, gradient in zip(net.parameters(), gradients(net, x)):
                    parameter.data -= 0.1 * gradient
            torch.testing.assert_close([*model.parameters()], [*plain.parameters()], rtol=1e-9, atol=1e-11)
            worker = abreast.status(model).worker_pids[0]
            target = (os.getpid(), signal.SIGINT) if turn % 4 else (worker, signal.SIGKILL)
            timer = threading.Timer(0.01 + chance.random() / 50, os.kill, target)
            try:
                timer.start()
                while abreast.status(model).worker_pids == (worker,):
                    gradients(model, x)
            except (KeyboardInterrupt, abreast.WorkerError):
                pass
            assert torch.is_grad_enabled() and torch.get_num_threads() == 2
        print(abreast.status(model).whole_calls)
    """
    assert run_script(tmp_path, source) == "0\n"
