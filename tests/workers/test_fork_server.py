"""Workers are forked from a fork server, and are what a newly started process would be."""

import contextlib
import os
import random
import signal
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import abreast
from abreast._workers.local_launcher import LocalLauncher
from tests.support import Function, Twins, is_running, lopsided, mlp, run_script, wait_until

pytestmark = [pytest.mark.own_workers, pytest.mark.only_on("shared")]


@pytest.fixture(autouse=True)
def running_server(spare_pools):
    spare_pools.lease(os.environ | LocalLauncher.of([torch.device("cpu")] * 2)._variables(torch.device("cpu"))).end()


def worker_and_server(model):
    worker = psutil.Process(abreast.status(model).worker_pids[0])
    return worker, worker.parent()


class Probe(nn.Linear):
    """Has each worker run `action` when it loads this rowwise module, and keeps what that returns in a folder."""

    def __init__(self, folder, action):
        super().__init__(4, 2)
        self.folder, self.action, self.caller = str(folder), action, os.getpid()

    def __setstate__(self, state):
        super().__setstate__(state)
        if os.getpid() != self.caller:
            Path(self.folder, f"{os.getpid()}.found").write_text(repr(self.action()))

    def findings(self, replicas=2):
        abreast.parallelize(abreast.rowwise(self), replicas)(lopsided(6, 4))
        return [Path(self.folder, f"{pid}.found").read_text() for pid in abreast.status(self).worker_pids]


def test_models_share_one_fork_server_which_ends_with_the_last(monkeypatch):
    monkeypatch.setenv("ONLY_THIS_TEST", "1")
    descriptors = psutil.Process().num_fds()
    first, second = Twins(mlp()), Twins(mlp())
    worker, server = worker_and_server(first.model)
    assert worker_and_server(second.model)[1] == server
    assert server.ppid() == os.getpid()
    assert len({os.getpgid(it) for it in (0, worker.pid, server.pid)}) == 3
    abreast.release(first.model)
    second.step(lopsided(6, 4))
    assert (worker.is_running(), server.num_threads()) == (False, 1)
    abreast.release(second.model)
    assert not server.is_running()
    del first, second
    assert psutil.Process().num_fds() <= descriptors


def test_a_lost_worker_is_replaced_from_the_same_fork_server():
    twins = Twins(mlp())
    worker, server = worker_and_server(twins.model)
    worker.kill()
    wait_until(lambda: not worker.is_running())
    with contextlib.suppress(abreast.WorkerError):
        twins.model(lopsided(6, 4))
    twins.step(lopsided(6, 4))
    assert worker_and_server(twins.model)[1] == server


@pytest.mark.slow
def test_a_killed_fork_server_is_reported_and_replaced(monkeypatch):
    monkeypatch.setenv("ONLY_THIS_TEST", "1")
    caller = os.getpid()

    @abreast.rowwise
    def strike(x):
        if os.getpid() != caller and len(x) > 3:
            os.kill(os.getppid(), signal.SIGKILL)
            sum(range(10**15))
        return x

    twins = Twins(Function(lambda self, x: self.net(strike(x)), net=mlp()))
    with pytest.raises(abreast.WorkerError, match=r"replica 1 .* forked from, which was killed by SIGKILL"):
        twins.model(lopsided(12, 4))
    twins.step(lopsided(6, 4))


def test_a_stopped_fork_server_still_forks_and_reports():
    caller = os.getpid()

    @abreast.rowwise
    def strike(x):
        if os.getpid() != caller and len(x) > 3:
            os.kill(os.getppid(), signal.SIGSTOP)
            os._exit(7)
        return x

    twins = Twins(Function(lambda self, x: self.net(strike(x)), net=mlp()))
    _, server = worker_and_server(twins.model)
    with pytest.raises(abreast.WorkerError, match="exited with code 7"):
        twins.model(lopsided(12, 4))
    server.suspend()
    twins.step(lopsided(6, 4))


def test_workers_have_generators_of_their_own(tmp_path):
    draws = Probe(tmp_path, lambda: (torch.rand(()).item(), np.random.random(), random.random())).findings(3)
    assert all(ours != theirs for ours, theirs in zip(*(it.split() for it in draws), strict=True))


def test_a_worker_has_the_callers_present_directory_path_and_streams(tmp_path, monkeypatch, capfd):
    (tmp_path / "only_here.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    probe = Probe(tmp_path, lambda: (os.write(1, b"out"), os.write(2, b"err"), os.getcwd(), __import__("only_here")))
    assert probe.findings()[0].count(str(tmp_path)) == 2
    assert capfd.readouterr() == ("out", "err")


@pytest.mark.parametrize("ending", ["release", "death"])
def test_a_workers_children_end_with_it(tmp_path, ending):
    probe = Probe(tmp_path, lambda: subprocess.Popen(["sleep", "600"]).pid)
    (child,) = probe.findings()
    abreast.release(probe) if ending == "release" else worker_and_server(probe)[0].kill()
    wait_until(lambda: not is_running(int(child)))


def test_where_forking_is_not_safe_workers_are_started_by_exec(monkeypatch):
    monkeypatch.setattr(LocalLauncher, "_forks", False)
    twins = Twins(mlp())
    twins.step(lopsided(6, 4))
    assert worker_and_server(twins.model)[1].pid == os.getpid()


@pytest.mark.slow
def test_a_forked_child_gets_a_fork_server_of_its_own_and_neither_outlives_its_caller(tmp_path):
    source = """
        import os, signal, sys, psutil, torch, abreast
        torch.set_num_threads(1)
        model, x = abreast.parallelize(torch.nn.Linear(4, 2), 2), torch.ones(6, 4)
        if not os.fork():
            del model
            abreast.parallelize(own := torch.nn.Linear(4, 2), 2)(x)
            print(abreast.status(own).split_calls, *[it.pid for it in psutil.Process().children(True)], flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        pids = abreast.status(model).worker_pids
        os.wait()
        model(x)
        print(abreast.status(model).split_calls, abreast.status(model).worker_pids == pids)
    """
    (calls, *family), parent = map(str.split, run_script(tmp_path, source).splitlines())
    assert (calls, len(family), parent) == ("1", 2, ["1", "True"])
    wait_until(lambda: not any(is_running(int(pid)) for pid in family))
