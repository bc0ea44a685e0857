"""Life beside other processes, threads and models, and under a shell's job control."""

import os
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn

import abreast
from abreast._engine import Engine
from tests.faults.test_containers import PRELUDE
from tests.support import (
    Function,
    Twins,
    assert_same,
    is_running,
    lopsided,
    loss_of,
    mlp,
    run_script,
    start_script,
    wait_until,
)


@pytest.mark.slow
def test_beside_a_data_loader_whose_forked_workers_hold_our_sockets(tmp_path):
    source = """
import signal
model = abreast.parallelize(nn.Linear(4, 2), 2)
loader = torch.utils.data.DataLoader(
    torch.randn(24, 4), 6, num_workers=2, multiprocessing_context="fork", persistent_workers=True
)
for step, x in enumerate(loader):
    output = model(x)
    torch.testing.assert_close(output, x @ model.weight.T + model.bias)
    if step == 1:
        os.kill(abreast.status(model).worker_pids[0], signal.SIGKILL)
    try:
        output.sum().backward()
    except abreast.WorkerError:
        print("lost at", step)
print(abreast.status(model).split_calls, *abreast.status(model).worker_pids, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    with start_script(tmp_path, PRELUDE + source, process_group=0) as caller:
        try:
            assert caller.stdout.readline() == "lost at 1\n"
            calls, worker = map(int, caller.stdout.readline().split())
            assert calls == 4
            wait_until(lambda: not is_running(worker))
        finally:
            os.killpg(caller.pid, signal.SIGKILL)


@pytest.mark.slow
def test_in_a_daemonic_child_that_was_forked_after_openmp_had_run(tmp_path):
    source = """
import multiprocessing
torch.set_num_threads(2)
model = abreast.parallelize(nn.Linear(4, 2), 2)
loss = model(torch.ones(6, 4)).sum()
torch.ones(1_000_000).exp()

def child():
    try:
        loss.backward()
    except abreast.WorkerError as error:
        print("belong to the parent" in str(error))
    train(nn.PReLU(), torch.randn(6, 4))

process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
process.start()
process.join(100)
loss.backward()
print(process.exitcode, model.bias.grad.tolist())
"""
    assert run_script(tmp_path, PRELUDE + source).splitlines() == ["True", "(3, 3)", "0 [6.0, 6.0]"]


@pytest.mark.slow
def test_ctrl_z_and_resuming_causes_no_timeout(tmp_path):
    source = """
import signal, time
CALLER = os.getpid()

class Net(nn.Linear):
    def forward(self, x):
        if os.getpid() != CALLER:
            time.sleep(0.1)
            os.kill(CALLER, signal.SIGSTOP)
            time.sleep(3)
            os.kill(CALLER, signal.SIGCONT)
            time.sleep(0.2)
        return super().forward(x)

model = abreast.parallelize(abreast.rowwise(Net(4, 2)), 2, timeout=2)
model(torch.randn(12, 4))
print(abreast.status(model).last_shares)
"""
    assert run_script(tmp_path, PRELUDE + source) == "(6, 6)\n"


def test_threads_train_two_models_at_once():
    pairs = [Twins(mlp()), Twins(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, track_running_stats=False)))]
    jobs = [(twins, lopsided(rows, 4)) for rows in range(4, 24) for twins in pairs]

    def gradients(model, x):
        return torch.autograd.grad(loss_of(model(x)), [*model.parameters()])

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda job: gradients(job[0].model, job[1]), jobs))
    assert_same(found, [gradients(twins.plain, x) for twins, x in jobs])
    assert [twins.status.split_calls for twins in pairs] == [20, 20]


def test_the_workers_of_a_gans_idle_half_are_never_woken():
    generator, critic = Twins(nn.Linear(4, 4)), Twins(mlp())
    x = lopsided(6, 4)
    for make, judge in zip(generator, critic, strict=True):
        loss_of(judge(make(x))).backward()
    assert_same(*([p.grad for p in model.parameters()] for model in generator))

    idle = psutil.Process(*generator.status.worker_pids)
    wait_until(lambda: not any(Engine.of(generator.model)._replicas.team()._streams.values()))  # Its last frees.
    wait_until(lambda: idle.status() == psutil.STATUS_SLEEPING)
    switches = idle.num_ctx_switches()
    for _ in range(5):
        critic.step(x)
        time.sleep(0.05)
    assert idle.num_ctx_switches() == switches


def speak_in_a_worker(speak):
    caller = os.getpid()

    @abreast.rowwise
    def speaking(x):
        if os.getpid() != caller and len(x) > 3:
            speak()
        return x

    return Function(lambda self, x: self.net(speaking(x)), net=mlp())


def test_a_workers_prints_follow_the_callers_streams(capsys):
    def speak():
        import sys

        print("two", "words")
        print("no newline", end="", file=sys.stderr)

    abreast.parallelize(speak_in_a_worker(speak), 2)(lopsided(12, 4))
    assert capsys.readouterr() == ("two words\n", "no newline")


def test_a_worker_that_prints_for_ever_times_out(capsys):
    def speak():
        while True:
            print()

    with pytest.raises(abreast.WorkerError, match="did not answer"):
        abreast.parallelize(speak_in_a_worker(speak), 2, timeout=0.5)(lopsided(12, 4))


def test_a_workers_warnings_obey_the_callers_filters():
    class Mine(UserWarning):
        pass

    twins = Twins(speak_in_a_worker(lambda: warnings.warn("careful", Mine, stacklevel=1)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            twins.model(lopsided(12, 4))
    assert [(it.category, str(it.message), it.filename) for it in caught] == [(Mine, "careful", __file__)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(Mine):
            twins.model(lopsided(12, 4))
    twins.step(lopsided(6, 4))
