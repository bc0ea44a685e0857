"""A training script that suffers faults, repeats the failed steps, and prints what it saw as lines of JSON.

python -m tests.faults.victim SITE FAULT:MOMENT ...

The site is "shared", "gloo" or "ray" for two replicas on the CPU, or a list of GPUs such as "0,1,2". The last replica
is the one that is struck.
"""

import copy
import ctypes
import gc
import json
import os
import resource
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

import abreast
from abreast import _api
from abreast._program import tape
from abreast._program.replica import Replica
from abreast._torch.devices import GPU
from abreast._transport.shared_memory import collectives
from abreast._transport.shared_memory.collectives import SharedPeers
from abreast._workers import channel, protocol
from tests import launchers, simulator

CALLER, ARMED = os.getpid(), Path("armed").absolute()
TIMEOUT = 1.0
SIGNALS = {"SIGKILL": signal.SIGKILL, "segfault": signal.SIGSEGV, "SIGSTOP": signal.SIGSTOP}


class WillNotPickle(Exception):
    def __reduce__(self):
        raise TypeError("no")


class WillNotUnpickle(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def hold_the_gil():
    sum(range(10**15))


def strike(fault):
    """In a worker."""
    if fault == "segfault":
        ctypes.string_at(0)
    elif fault in SIGNALS:
        os.kill(os.getpid(), SIGNALS[fault])
    elif fault == "os._exit":
        os._exit(7)
    elif fault == "Ctrl-C":
        os.killpg(CALLER, signal.SIGINT)
    elif fault == "caller's death":
        os.kill(CALLER, signal.SIGKILL)
    elif fault != "endless loop":
        errors = [ValueError("on purpose"), WillNotPickle("on purpose"), WillNotUnpickle("on", "purpose")]
        raise next(error for error in errors if type(error).__name__ == fault)
    hold_the_gil()


def reach(moment):
    with suppress(FileNotFoundError):
        fault, when, pid = ARMED.read_text().split(":")
        if (when, pid) == (moment, str(os.getpid())):
            ARMED.rename(ARMED.with_name("struck"))
            strike(fault)


def reach_collective():
    reach("inside a backward collective" if is_recomputing() else "inside a collective")


def send_and_reach(self, frame, *args, send=channel.Channel.send):
    """The worker has offered its part of a collective, and has yet to get the others'."""
    send(self, frame, *args)
    if frame.startswith(protocol.OFFER) and b"BatchNorm" in frame:
        reach_collective()


def exchange_and_reach(self, tag, payload, exchange=SharedPeers.exchange):
    """The same in shared memory, where the first fence follows the writing of the payload, and the second its count."""
    fences = iter([False, tag.startswith("BatchNorm")])
    with mock.patch.object(collectives, "fence", side_effect=lambda: next(fences, False) and reach_collective()):
        return exchange(self, tag, payload)


def reaching(moment, function):
    return lambda *args, **kwargs: (reach(moment), function(*args, **kwargs))[1]


def is_recomputing():
    return torch._C._current_graph_task_id() != -1


def prepare_worker():
    """Give a worker the moments at which it runs none of the user's code."""
    if os.getpid() != CALLER and signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL:
        signal.signal(signal.SIGUSR1, lambda *_: (reach("between the passes"), reach("idle")))
        channel.Channel.send, SharedPeers.exchange = send_and_reach, exchange_and_reach
        Replica.call = reaching("an operation", Replica.call)
        tape.run_backward = reaching("a backward operation", tape.run_backward)


class Visit:
    """A function for `rowwise`, which takes a worker to a moment."""

    def __init__(self, moment):
        self.moment = moment

    def __setstate__(self, state):
        vars(self).update(state)
        prepare_worker()
        reach("loading")

    def __call__(self, x):
        x = x.clone()
        if self.moment != "backward":
            reach(self.moment)
        elif x.requires_grad:
            x.register_hook(lambda _: reach("backward"))
        return x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.middle, self.last = nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 5), nn.PReLU()
        self.moment = None

    def visit(self, x, *moments):
        return abreast.rowwise(Visit(self.moment))(x) if self.moment in moments else x

    def inner(self, x):
        x = abreast.rowwise(Visit("checkpointed backward" if is_recomputing() else None))(x)
        return self.middle(x).tanh()

    def forward(self, x):
        x = self.visit(self.first(x), "preparation", "loading", "before a collective", "backward")
        x = self.last(self.norm(x))
        if self.moment == "checkpointed backward":
            # What `checkpoint(use_reentrant=True)` runs, which would also import the compiler.
            return CheckpointFunction.apply(self.inner, True, x)
        return self.visit(self.middle(x).tanh(), "forward")


class Run:
    def __init__(self, devices):
        self.devices = devices
        self.plain = Net().to(devices[0])
        self.model = copy.deepcopy(self.plain)
        self.parallelize()

    def parallelize(self, timeout=600):
        abreast.parallelize(self.model, self.devices, timeout=timeout)
        self.timeout = timeout

    def step(self, net, x, between=lambda: None):
        net.zero_grad()
        loss = net(x.to(self.devices[0])).sin().sum()
        between()
        loss.backward()
        with torch.no_grad():
            for parameter in net.parameters():
                parameter -= 0.1 * parameter.grad

    def train(self, x):
        for net in (self.plain, self.model):
            self.step(net, x)
        self.require_plain_weights()
        assert abreast.status(self.model).last_shares == (len(x) // len(self.devices),) * len(self.devices)

    def require_plain_weights(self):
        for ours, theirs in zip(self.model.parameters(), self.plain.parameters(), strict=True):
            assert torch.allclose(ours, theirs, rtol=1e-9, atol=1e-11)

    def nudge(self):
        """Have a worker that is waiting for its next instruction reach its moment."""
        os.kill(abreast.status(self.model).worker_pids[-1], signal.SIGUSR1)
        while ARMED.exists():
            time.sleep(0.01)
        time.sleep(0.3)

    def from_outside(self, fault):
        worker = abreast.status(self.model).worker_pids[-1]

        def interrupt():
            os.killpg(CALLER, signal.SIGINT)
            with suppress(ProcessLookupError):
                os.kill(worker, signal.SIGCONT)

        if fault in SIGNALS:
            os.kill(worker, SIGNALS[fault])
        else:
            os.kill(worker, signal.SIGSTOP)  # Or a forked worker would have taken the whole step by then.
            threading.Timer(0.1, interrupt if fault == "Ctrl-C" else lambda: os.killpg(CALLER, signal.SIGKILL)).start()
        ARMED.rename("struck")

    def suffer(self, fault, moment):
        timeout = TIMEOUT if fault in ("SIGSTOP", "endless loop") else 600
        if moment == "start-up" or timeout != self.timeout:
            self.parallelize(timeout)
        if moment != "start-up":
            self.model.moment = "preparation"
            self.train(batch())
        self.model.moment = moment
        print(json.dumps({"workers": abreast.status(self.model).worker_pids}))
        ARMED.write_text(f"{fault}:{moment}:{abreast.status(self.model).worker_pids[-1]}")
        x, error = batch(), None
        try:
            if moment == "start-up":
                self.from_outside(fault)
            elif moment == "idle":
                self.nudge()
            self.step(self.model, x, self.nudge if moment == "between the passes" else lambda: None)
        except (Exception, KeyboardInterrupt) as caught:
            error = caught
        seconds = time.time() - Path("struck").stat().st_ctime
        Path("struck").unlink()
        assert GPU != "sim" or simulator.in_flight() == 0
        self.model.moment = None
        if error is None:
            self.step(self.plain, x)
        else:
            self.require_plain_weights()
            assert moment == "idle" or all(parameter.grad is None for parameter in self.model.parameters())
            if (fault, moment) in [("Ctrl-C", "idle"), ("Ctrl-C", "between the passes")]:
                os.kill(abreast.status(self.model).worker_pids[-1], signal.SIGKILL)  # Which `strike` left stuck.
                time.sleep(0.3)
            self.train(x)
        text = " ".join([str(error), *getattr(error, "__notes__", ())])
        print(json.dumps({"case": [fault, moment], "error": type(error).__name__, "text": text, "seconds": seconds}))


def batch():
    return torch.randn(12, 4) * torch.linspace(0.5, 2, 12)[:, None]


def holdings():
    me = psutil.Process()
    maps = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:abreast" in line]
    return {"children": len(me.children(True)), "descriptors": me.num_fds(), "mappings": len(maps)}


def main():
    warnings.simplefilter("error", abreast.NotSplitWarning)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    site, *cases = sys.argv[1:]
    if site in launchers.NAMES:
        _api.launcher_for, devices = launchers.launcher_for(site), ["cpu"] * 2
    else:
        devices = [*map(int, site.split(","))]
        Net().to(devices[0])(batch().to(devices[0])).sum().backward()  # The driver keeps descriptors of its own.
    if site == "ray":
        __import__("ray").init("auto", log_to_driver=False)
    before = holdings()
    run = Run(devices)
    for case in cases:
        run.suffer(*case.split(":"))
    run.train(batch())
    abreast.release(run.model)
    gc.collect()
    print(json.dumps({"before": before, "after": holdings()}))


if __name__ == "__main__":
    main()
