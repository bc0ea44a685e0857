"""Runs a user's whole program twice, with plain models and with parallelized ones, and compares all that it sees."""

import collections
import fcntl
import functools
import gc
import hashlib
import importlib.util
import inspect
import os
import random
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import abreast
from abreast._program.replica import Replica
from tests.support import ROOT, Function, lopsided, loss_of

ROWS, WIDTH = 13, 16
"""The rows divide evenly among neither two replicas nor three."""


def batch(rows=ROWS):
    return lopsided(rows, WIDTH)


def through_both(model, x):
    return model.b(model.a(x).tanh())


def net(forward=through_both, **members):
    """A model with the layers `a` and `b`, whose `forward` is the given function."""
    return Function(forward, **{"a": nn.Linear(WIDTH, WIDTH), "b": nn.Linear(WIDTH, WIDTH)} | members)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def step(model, *args, **kwargs):
    """A forward and a backward pass. Returns a record of the output, the gradients and the state."""
    model.zero_grad()
    output = model(*args, **kwargs)
    if torch.is_tensor(loss := loss_of(output)):
        loss.backward()
    return record({"output": output, "gradients": gradients(model), "state": model.state_dict()})


def steps(model, count=3):
    return [step(model, batch()) for _ in range(count)]


def holdings(x):
    """Return, for each row, how many registers its replica has, and how many tensors that have memory."""
    gc.collect()
    objects = gc.get_objects()
    registers = sum(len(it.registers) for it in objects if type(it) is Replica)
    return torch.tensor([[registers, sum(type(it) is torch.Tensor and not it.is_meta for it in objects)]] * len(x))


def raised_by(action, *args):
    """The type of the exception that `action` must raise."""
    with pytest.raises(Exception) as caught:  # noqa: PT011
        action(*args)
    return caught.type


def record(value):
    """A copy of a nested value as it is now. For a tensor, it includes the type and the place in the graph."""
    if isinstance(value, torch.Tensor):
        facts = {"type": type(value).__name__, "layout": value.layout, "requires_grad": value.requires_grad}
        facts["has_grad_fn"] = value.grad_fn is not None
        return facts | {"dtype": value.dtype, "values": np.array(value.detach().to_dense().numpy())}
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: record(item) for key, item in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return [record(item) for item in value]
    return value


def differences(found, expected, path="seen"):
    """Yield a line for each place at which two records differ by more than rounding."""
    if type(found) is not type(expected):
        yield f"{path} is {found!r}, and in the plain model {expected!r}"
    elif isinstance(expected, dict):
        if found.keys() != expected.keys():
            yield f"{path} has the keys {list(found)}, and in the plain model {list(expected)}"
        for key in filter(found.__contains__, expected):
            yield from differences(found[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(found, expected, strict=False)):
            yield from differences(*pair, f"{path}[{index}]")
        if len(found) != len(expected):
            yield f"{path} has {len(found)} items, and in the plain model {len(expected)}"
    elif isinstance(expected, np.ndarray | float):
        if np.shape(found) != np.shape(expected):
            yield f"{path} has the shape {np.shape(found)}, and in the plain model {np.shape(expected)}"
        elif not (np.array_equal(found, expected) or np.allclose(found, expected, 1e-8, 1e-10, equal_nan=True)):
            yield f"{path} is off by up to {np.abs(np.subtract(found, expected, dtype=complex)).max():.3g}"
    elif found != expected:
        yield f"{path} is {found!r}, and in the plain model {expected!r}"


def assert_alike(found, expected):
    lines = list(differences(record(found), record(expected)))
    assert not lines, "\n".join(lines[:8])


def assert_split(model, replicas=2, fraction=0.75, whole_calls=0):
    status = abreast.status(model)
    assert status.whole_calls <= whole_calls, status
    assert status.split_calls > 0, status
    assert len(status.last_shares) == replicas, status
    assert status.last_split_fraction >= fraction, status


def seed(number=0):
    for restart in torch.manual_seed, np.random.seed, random.seed:
        restart(number)


def next_draws():
    return torch.rand(()), np.random.random(), random.random()


def observe(program, replicas=None):
    """Run a program. Return records of what it yields and leaves behind, its models, and abreast's warnings."""
    models = []

    def parallelize(model, **options):
        models.append(model)
        return abreast.parallelize(model, replicas, **options) if replicas else model

    seed()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", abreast.NotSplitWarning)
        yielded = [record(value) for value in program(parallelize)]
    left = record([{"state": model.state_dict(), "gradients": gradients(model)} for model in models])
    said = [str(warning.message) for warning in caught if warning.category is abreast.NotSplitWarning]
    return {"yielded": yielded, "models": left, "next draws": record(next_draws())}, models, said


def like_plain(program=None, *, fraction=0.75, also_on_three=False):
    """Make a test of a generator that takes `parallelize` first, and then any fixtures.

    It runs twice, and the first time `parallelize` does nothing. Both runs must yield the same, and leave the models
    and the generators alike. Every call of the second must be split, the last one by at least `fraction`.
    """
    if program is None:
        return functools.partial(like_plain, fraction=fraction, also_on_three=also_on_three)

    @functools.wraps(program)
    def test(replicas=2, **fixtures):
        expected, _, _ = observe(functools.partial(program, **fixtures))
        found, models, said = observe(functools.partial(program, **fixtures), replicas)
        assert expected["yielded"], "The program yields nothing to compare."
        assert_alike(found, expected)
        assert models, "The program parallelizes no model."
        assert not said, said
        for model in models:
            assert_split(model, replicas, fraction)

    names = [*inspect.signature(program).parameters][1:] + ["replicas"] * also_on_three
    test.__signature__ = inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names])
    del test.__wrapped__  # Or pytest would take the test for a generator.
    return test


def each(name, cases):
    """Parametrize a test by the values of a dictionary, whose keys name the cases."""
    return pytest.mark.parametrize(name, cases.values(), ids=cases)


def load_module(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@functools.cache
def extension():
    """Import `extension.cpp`, which is compiled once for each version of it, of torch and of Python."""
    source, home = Path(__file__).with_name("extension.cpp"), Path(torch.__file__).parent
    versions = f"{torch.__version__} {sysconfig.get_config_var('SOABI')}"
    folder = ROOT / "build" / "extension" / hashlib.sha256(source.read_bytes() + versions.encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "extension.so").exists():
            options = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{sysconfig.get_path('include')}"]
            options += [f"-I{home}/include", f"-I{sys.prefix}/include", f"-L{home}/lib"]  # The second is conda's.
            files = [source, "-lc10", "-ltorch_cpu", "-o", folder / "unfinished.so"]
            subprocess.run([os.environ.get("CXX", "c++"), *options, *files], check=True, timeout=170)
            (folder / "unfinished.so").rename(folder / "extension.so")
    return load_module(folder / "extension.so")


class SavesItsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class TiledSquares(torch.autograd.Function):
    """The sum of each row's squared logits. One buffer serves for every stretch of the rows and of the words."""

    @staticmethod
    def tiles(hidden, words, chunk):
        buffer = torch.empty(min(len(hidden), chunk), 100)
        for rows in (slice(start, start + chunk) for start in range(0, len(hidden), chunk)):
            for columns in (slice(start, start + 100) for start in range(0, len(words), 100)):
                tile = buffer[: len(hidden[rows]), : len(words[columns])]
                yield rows, columns, torch.mm(hidden[rows], words[columns].T, out=tile)

    @staticmethod
    def forward(ctx, hidden, words, chunk):
        ctx.save_for_backward(hidden, words)
        ctx.chunk, total = chunk, torch.zeros(len(hidden))
        for rows, _, tile in TiledSquares.tiles(hidden, words, chunk):
            total[rows].add_(tile.square().sum(1))
        return total

    @staticmethod
    def backward(ctx, gradient):
        hidden, words = ctx.saved_tensors
        of_hidden, of_words = torch.zeros(hidden.shape), torch.zeros(words.shape)
        for rows, columns, tile in TiledSquares.tiles(hidden, words, ctx.chunk):
            tile.mul_(2 * gradient[rows, None])
            of_hidden[rows].addmm_(tile, words[columns])
            of_words[columns].addmm_(tile.T, hidden[rows])
        return of_hidden, of_words, None
