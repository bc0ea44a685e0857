"""The oracle of every test: a plain copy of the model, run on the whole batch."""

import copy
import os
import random
import subprocess
import sys
import textwrap
import time
import warnings
from multiprocessing import resource_tracker
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import abreast
from abreast._controller.team import Team
from abreast._workers.fork_client import ForkServerLease
from tests.nested import leaves_of, map_tensors, take_apart, tensors_of

IGNORE = -100
ROOT = Path(__file__).parents[1]


class SparePools:
    """Real pools of workers, and their fork servers, passed from test to test, since importing torch takes seconds."""

    def __init__(self):
        self._idle, self._lent, self._leases = [], [], {}
        self._environment = dict(os.environ)

    def lease(self, environment, usual=ForkServerLease.for_environment):
        """A test that borrows workers gets the session's fork server too, whatever it has done to the environment."""
        threads = environment["OMP_NUM_THREADS"]
        if threads not in self._leases or not self._leases[threads].server.is_usable():
            self._leases[threads] = usual(self._environment | {"OMP_NUM_THREADS": threads})
        return ForkServerLease(self._leases[threads].server)

    def lend(self, launcher, timeout):
        fitting = [pair for pair in self._idle if pair[0] == (launcher, timeout) and pair[1].is_usable()]
        pair = fitting[0] if fitting else ((launcher, timeout), Team(launcher, timeout))
        self._idle = [other for other in self._idle if other is not pair]
        self._lent.append(pair)
        return pair[1]

    def take_back(self):
        self._idle = [pair for pair in self._lent + self._idle if pair[1].pool.close.alive]
        self._lent = []

    def pids(self):
        return {pid for _, team in self._idle for pid in team.pool.pids}

    def strays(self):
        """The processes that are neither spare workers, nor theirs, nor fork servers that are meant to be running."""
        spare, servers = self.pids(), {lease.server.process.pid for lease in self._leases.values()}
        servers |= {psutil.Process(pid).ppid() for pid in spare if is_running(pid)}
        family = psutil.Process().children()
        family += [worker for child in family if child.pid in servers for worker in child.children()]
        tracker = resource_tracker._resource_tracker._pid  # From Python 3.14, any lock of multiprocessing's starts it.
        return [process for process in family if process.pid not in {*spare, *servers, tracker}]

    def close(self):
        for _, team in self._idle:
            team.pool.close()
        for lease in self._leases.values():
            lease.end()


class Function(nn.Module):
    """A model whose `forward` is `function(self, ...)`, with the given layers and attributes."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def lopsided(rows, *shape):
    """Random rows whose mean and spread grow along the batch, so that no share's statistics pass for the whole's."""
    ramp = torch.linspace(0.5, 2, rows).reshape(-1, *[1] * len(shape))
    return torch.randn(rows, *shape) * ramp + ramp


def assert_same(found, expected, **tolerance):
    """Equal structure, container types, values and `requires_grad`."""
    (found_leaves, found_structure), (expected_leaves, expected_structure) = take_apart(found), take_apart(expected)
    assert (found_structure, [*found_leaves]) == (expected_structure, [*expected_leaves])
    for ours, theirs in zip(found_leaves.values(), expected_leaves.values(), strict=True):
        if isinstance(theirs, torch.Tensor):
            assert ours.requires_grad == theirs.requires_grad
            default = {"rtol": 1e-9, "atol": 1e-11} if theirs.dtype == torch.float64 else {}
            if theirs.is_sparse:
                ours, theirs = ours.coalesce(), theirs.coalesce()
            torch.testing.assert_close(ours, theirs, equal_nan=True, **(tolerance or default))
        elif isinstance(theirs, np.ndarray):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert np.allclose(ours, theirs, 1e-9, 1e-11) if theirs.dtype.kind == "f" else (ours == theirs).all()
        else:
            assert type(ours) is type(theirs)
            assert ours == (pytest.approx(theirs, rel=1e-9) if isinstance(theirs, float) else theirs)


def loss_of(output):
    """A loss that depends on every differentiable element in its own way."""
    tensors = [tensor for tensor in tensors_of(output) if tensor.requires_grad]
    tensors = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors]
    return sum(
        (tensor * torch.linspace(1, 2, tensor.numel(), device=tensor.device).view(tensor.shape)).sin().sum()
        for tensor in tensors
    )


def copy_of_arguments(arguments):
    copies = map_tensors(lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), arguments)
    return copies, tensors_of(copies)


class Twins:
    """A parallelized model beside a plain copy. All that is done to them is compared."""

    def __init__(self, model, devices=2, plain=None, **options):
        self.plain = copy.deepcopy(model) if plain is None else plain
        self.model = abreast.parallelize(model, devices, **options)

    @classmethod
    def built_by(cls, build, devices=2, **options):
        """For a model that cannot be deep-copied."""
        with torch.random.fork_rng([]):
            plain = build()
        return cls(build(), devices, plain, **options)

    def __iter__(self):
        return iter((self.model, self.plain))

    @property
    def status(self):
        return abreast.status(self.model)

    def compare(self, action, *, split=True, **tolerance):
        """Run `action(model)` on both, and compare its results and the state that it leaves."""
        before = self.status
        found = action(self.model)
        after = self.status
        if split:
            assert after.split_calls > before.split_calls, after.last_reason
            assert after.whole_calls == before.whole_calls
            assert len(after.last_shares) > 1
        else:
            assert after.split_calls == before.split_calls
            assert after.whole_calls > before.whole_calls
        assert_same(found, action(self.plain), **tolerance)
        assert_same(*map(state_of, self), **tolerance)
        return found

    def step(self, *args, split=True, tolerance=None, seed=None, **kwargs):
        """A forward pass, a backward pass and a step of SGD. Returns the parallelized model's output.

        With a `seed`, both models start from it, and must leave the generators alike.
        """

        def train(model):
            for restart in () if seed is None else (torch.manual_seed, np.random.seed, random.seed):
                restart(seed)
            (own_args, own_kwargs), inputs = copy_of_arguments((args, kwargs))
            model.zero_grad()
            output = model(*own_args, **own_kwargs)
            if torch.is_tensor(loss := loss_of(output)):
                loss.backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    if parameter.grad is not None:
                        parameter -= 0.01 * parameter.grad
            next_draws = () if seed is None else (torch.rand(()), np.random.random(), random.random())
            return output, [tensor.grad for tensor in inputs], inputs, next_draws

        return self.compare(train, split=split, **(tolerance or {}))[0]

    def step_whole(self, cause, *args, **kwargs):
        """Two steps that run whole, with one warning that names `cause`."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                self.step(*args, split=False, **kwargs)
        (warning,) = [warning for warning in caught if warning.category is abreast.NotSplitWarning]
        assert cause in str(warning.message)
        assert cause in self.status.last_reason


def state_of(model):
    parameters = dict(model.named_parameters())
    return parameters, {name: p.grad for name, p in parameters.items()}, dict(model.named_buffers()), written_to(model)


def written_to(model):
    """The attributes that hold only tensors and numbers, one at a time, so that their aliasing does not count."""
    return {
        f"{path}.{name}": map_tensors(torch.Tensor.detach, value)
        for path, module in model.named_modules()
        for name, value in sorted(vars(module).items())
        if not name.startswith("_") and all(isinstance(leaf, torch.Tensor | int | float) for leaf in leaves_of(value))
    }


def assert_split_like_plain(model, *args, devices=2, **kwargs):
    twins = Twins(model, devices)
    for _ in range(2):
        twins.step(*args, **kwargs)
    return twins


def python_calls(action):
    """Count the calls of and by abreast's code, except where it waits for workers, and their number is luck."""
    count = 0

    def note(frame, event, _):
        nonlocal count
        package, _, module = frame.f_globals.get("__name__", "").partition(".")
        count += (
            event.endswith("call")
            and package == "abreast"
            and not module.startswith(("_system", "_transport", "_workers"))
        )

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


def start_script(folder, source, **options):
    (folder / "script.py").write_text(textwrap.dedent(source))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-u", "script.py"], cwd=folder, **pipes, **options)


def run_script(folder, source, seconds=120, **options):
    """What a script prints. It must succeed."""
    with start_script(folder, source, **options) as process:
        try:
            output, errors = process.communicate(timeout=seconds)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return output


def output_of(*arguments, program=sys.executable, cwd=ROOT):
    """What a command prints. It must succeed."""
    result = subprocess.run([program, *arguments], cwd=cwd, capture_output=True, text=True, timeout=170)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.01)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
