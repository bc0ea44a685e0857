"""NCCL tells no peer of a fault, and a transfer that spins holds up its whole GPU. Neither may make a call hang.

Each case is a script, since no time limit of pytest's would reach a thread that waits for a GPU.
"""

import textwrap

import pytest

from tests.support import run_script

pytestmark = pytest.mark.simulated

PRELUDE = """
import os, signal, threading, time, torch, abreast
from torch import nn
from unittest import mock
from tests import simulator
from tests.support import Function, Twins, lopsided, mlp

torch.set_default_dtype(torch.float64)

def in_backward(action, x):
    def hooked(own):
        (own := own.clone()).register_hook(lambda _: action())
        return own

    return abreast.rowwise(hooked)(x)
"""


def run(folder, source):
    return run_script(folder, PRELUDE + textwrap.dedent(source), seconds=60)


@pytest.mark.slow
def test_a_fault_in_a_workers_backward_pass_leaves_nothing_in_flight(tmp_path):
    source = """
        CALLER = os.getpid()

        def fail():
            if os.getpid() != CALLER and os.path.exists("armed"):
                os.remove("armed")
                raise ValueError("on purpose")

        forward = lambda self, x: self.last(in_backward(fail, self.first(x)))
        twins = Twins(Function(forward, first=nn.Linear(4, 400), last=nn.Linear(400, 400)).to(0), [0, 1], timeout=900)
        twins.step(x := lopsided(6, 4).to(0))
        open("armed", "x").close()
        try:
            twins.model(x).sum().backward()
        except ValueError as error:
            print("replica 1" in str(error), simulator.in_flight())
        twins.step(x)
    """
    assert run(tmp_path, source) == "True 0\n"


@pytest.mark.slow
def test_a_wait_for_the_whole_gpu_is_not_held_up_by_a_bucket_that_a_worker_has_later(tmp_path):
    source = """
        class Expert(nn.Linear):
            def forward(self, x, is_routed):
                return super().forward(x / 100).where(is_routed[:, None], x) if is_routed.any() else x

        def free_memory():
            time.sleep(0.2)  # The expert's bucket has left by now, if it is going to.
            torch.accelerator.empty_cache()

        def forward(self, x, is_routed):
            return self.expert(in_backward(free_memory, self.norm(self.first(x))), is_routed)

        layers = {"first": nn.Linear(4, 1500), "norm": nn.BatchNorm1d(1500)}
        model = Function(forward, **layers, expert=abreast.rowwise(Expert(1500, 1500, bias=False)))
        twins = Twins(model.to(0), [0, 1], timeout=5)
        for routed in (6, 6, 3, 3, 6):  # With three, the worker's expert gets no gradient.
            twins.step(lopsided(6, 4).to(0), (torch.arange(6) < routed).to(0))
        print(simulator.in_flight())
    """
    assert run(tmp_path, source) == "0\n"


@pytest.mark.slow
def test_a_timeout_that_was_spent_waiting_for_the_gpu_is_not_spent_again_waiting_for_the_worker(tmp_path):
    source = """
        twins = Twins(Function(lambda self, x: self.net(x * x.sum().item()), net=mlp()).to(0), [0, 1], timeout=3)
        twins.step(x := lopsided(6, 4).to(0))
        os.kill(twins.status.worker_pids[0], signal.SIGSTOP)
        abreast._workers.monitor.Stopwatch = lambda: mock.Mock(read=lambda: 0)  # Only the watchdog's is left.
        try:
            twins.model(x)
        except abreast.WorkerError as error:
            print(error)
    """
    assert "did not answer for 3 seconds" in run(tmp_path, source)


def test_a_death_is_noticed_during_a_wait_for_the_gpu_even_in_the_first_call(tmp_path):
    source = """
        def forward(self, x):
            os.kill(pid := abreast.status(self).worker_pids[0], signal.SIGSTOP)
            threading.Timer(1, os.kill, (pid, signal.SIGKILL)).start()
            y = self.net(x)  # The rows are on their way to a worker that will never take them.
            torch.accelerator.synchronize()
            return y

        try:
            abreast.parallelize(Function(forward, net=mlp()).to(0), [0, 1])(lopsided(6, 4).to(0))
        except abreast.WorkerError as error:
            print(error)
    """
    assert "was killed by SIGKILL" in run(tmp_path, source)


@pytest.mark.parametrize("ending", ["abreast.release(twins.model)", "pass"])
@pytest.mark.slow
def test_a_process_exits_cleanly_straight_after_a_slow_abort(tmp_path, ending):
    source = f"""
        (twins := Twins(mlp().to(0), [0, 1])).step(lopsided(6, 4).to(0))
        os.environ["SIMULATOR_ABORT_SECONDS"] = "1.5"
        {ending}
        print("done")
    """
    assert run(tmp_path, source) == "done\n"
