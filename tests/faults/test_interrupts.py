"""Faults at moments that no one chose: between any two of the caller's own instructions."""

import contextlib
import inspect
import itertools
import signal
import sys
import time

import pytest
import torch
from torch import nn

from abreast._program import tape
from abreast._system.interrupts import run_interruptibly
from abreast._torch.modes import function_modes
from tests.support import Function, Twins, assert_same, lopsided, loss_of, mlp, run_script


class Alarm(Exception):
    pass


def ring(*_):
    raise Alarm


@contextlib.contextmanager
def signalled_after(calls, number):
    """Have a handler raise at the start of one of abreast's functions. Yield a list that gets that one's name."""
    count, struck = itertools.count(), []

    def profile(frame, event, _):
        # Closing a generator counts as a call too, but no handler ever runs there.
        is_start = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_start and "abreast/_" in frame.f_code.co_filename and next(count) == calls:
            struck.append(frame.f_code.co_qualname)
            signal.raise_signal(number)

    earlier = signal.signal(number, ring)
    sys.setprofile(profile)
    try:
        yield struck
    finally:
        sys.setprofile(None)
        signal.signal(number, earlier)


def gradients(model, x):
    return torch.autograd.grad(loss_of(model(x)), [*model.parameters()])


def test_gradients_that_an_alarm_has_left_on_the_tape_do_not_reach_the_next_pass(monkeypatch):
    twins, x = Twins(mlp()), lopsided(6, 4)
    twins.step(x)
    with monkeypatch.context() as patch:
        patch.setattr(tape, "_take_gradient", ring)
        with pytest.raises(Alarm):
            gradients(twins.model, x)
    twins.step(x)


@pytest.mark.timeout(400, method="thread")  # The other method needs the alarm.
@pytest.mark.parametrize("stride", [97, pytest.param(7, marks=pytest.mark.slow)])
def test_an_alarms_exception_is_raised_wherever_it_lands_and_the_next_call_works(stride):
    def forward(self, x):
        self.hidden = self.norm(self.net(x))
        return self.hidden - self.hidden.mean(0)

    twins, x = Twins(Function(forward, net=mlp(), norm=nn.BatchNorm1d(3))), lopsided(6, 4)
    expected, threads = gradients(twins.plain, x), torch.get_num_threads()
    for calls in itertools.count(0, stride):
        assert_same(gradients(twins.model, x), expected)
        try:
            with signalled_after(calls, signal.SIGALRM) as struck:
                gradients(twins.model, x)
        except Alarm:
            assert (function_modes(), torch.is_grad_enabled(), torch.get_num_threads()) == ([], True, threads)
        else:
            break
    assert (struck, twins.status.whole_calls) == ([], 0)
    assert calls > 1000


def test_dropping_a_graph_runs_no_python_in_which_ctrl_c_would_be_lost():
    model, called = Twins(mlp()).model, []
    output = model(lopsided(6, 4))
    output.sum().backward(retain_graph=True)
    parameters = [*model.parameters()]
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_qualname))
    del output
    for parameter in parameters:
        parameter.grad = None
    sys.setprofile(None)
    assert called == []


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
