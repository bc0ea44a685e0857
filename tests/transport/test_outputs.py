"""Large outputs are written once, into shared memory that is the user's for as long as they are held."""

import os

import pytest
import torch
from torch import nn

import abreast
from abreast._engine import Engine
from abreast._transport.shared_memory import lending, outputs
from tests.support import Function, Twins, assert_same, lopsided, run_script

pytestmark = pytest.mark.only_on("shared")


def wide():
    return Function(lambda self, x: (y := self.net(x), y.T * 2, y[:, 0] * 2, y[-1] * 2), net=nn.Linear(4, 10_000))


def test_outputs_that_are_kept_are_never_overwritten(replicas):
    twins, batches = Twins(wide(), replicas), [lopsided(7, 4) for _ in range(5)]
    kept = twins.compare(lambda model: [model(x) for x in batches])
    assert [list(map(lending.is_on_loan, it)) for it in kept] == [[True, True, False, False]] * 2 + [[False] * 4] * 3
    del kept
    assert lending.is_on_loan(twins.step(batches[0])[0])


def test_an_output_outlives_its_workers_and_can_be_edited():
    twins, x = Twins(wide()), lopsided(7, 4)
    found, expected = (model(x)[0].detach() for model in twins)
    abreast.release(twins.model)
    assert_same(found.mul_(2), expected * 2)


@pytest.mark.own_workers
@pytest.mark.parametrize(("kept_bytes", "small_calls"), [(1 << 20, 0), (1 << 30, 8)])
def test_the_memory_of_a_large_output_is_given_back(monkeypatch, kept_bytes, small_calls):
    monkeypatch.setattr(outputs, "KEPT_BYTES", kept_bytes)
    model = abreast.parallelize(wide(), 2)
    output = model(torch.ones(64, 4))
    segments = Engine.of(model)._replicas.team().transport._outputs.segments

    def used():
        return sum(os.fstat(segment.descriptor).st_blocks * 512 for segment in segments)

    assert used() >= output[0].nbytes
    del output
    for _ in range(small_calls):
        model(torch.ones(2, 4))
    assert used() <= (500_000 if small_calls else 4096)
    abreast.release(model)


@pytest.mark.slow
def test_a_forked_child_keeps_its_outputs_whatever_the_parent_does_next(tmp_path):
    source = """
        import os, torch, abreast
        model = abreast.parallelize(torch.nn.ReLU(), 2)
        output, (theirs, ours) = model(torch.ones(8, 100_000)), os.pipe()
        if not (child := os.fork()):
            output.numpy()[0] = 5
            os.read(theirs, 1)
            os._exit(int((output.numpy()[1:] != 1).any()))
        del output
        sums = [model(torch.full((8, 100_000), 2.0)).sum().item() for _ in range(3)]
        os.write(ours, b"!")
        print(os.waitpid(child, 0)[1], set(sums))
    """
    assert run_script(tmp_path, source) == "0 {1600000.0}\n"


@pytest.mark.slow
def test_small_calls_follow_a_large_output_that_a_forked_child_has_inherited(tmp_path):
    source = """
        import os, torch, abreast
        model = abreast.parallelize(torch.nn.ReLU(), 2)
        output = model(torch.ones(8, 100_000))
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        del output
        print({model(torch.ones(8, 2)).sum().item() for _ in range(20)}, abreast.status(model).split_calls)
    """
    assert run_script(tmp_path, source) == "{16.0} 21\n"
