"""A large buffer, which workers may map, still behaves as the plain model's does."""

import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import abreast
from tests.support import Function, Twins, assert_same, lopsided, mlp

LARGE = 1 << 19


def with_table(write=None):
    def forward(self, x):
        if self.writes:
            write(self.table, x)
        y = self.net(x) * self.table[:3]
        assert x[-1, 0] < 50
        return y

    return Function(forward, net=mlp(), writes=False, table=nn.Buffer(torch.rand(LARGE)))


def test_a_large_constant_buffer_follows_the_users_writes(replicas):
    twins = Twins(with_table(), replicas)
    for write in (torch.Tensor.neg_, lambda it: it.data.add_(1), lambda it: it.numpy().fill(3), torch.Tensor.sqrt_):
        twins.step(lopsided(6, 4))
        for model in twins:
            write(model.table)
    twins.step(lopsided(6, 4))
    abreast.release(twins.model)
    assert_same(twins.model.table, twins.plain.table)


def test_a_large_buffer_on_an_arrays_memory_follows_the_array():
    twins, arrays = Twins(with_table()), [np.ones(LARGE), np.ones(LARGE)]
    for model, array in zip(twins, arrays, strict=True):
        model.table = torch.from_numpy(array)
    for step in range(3):
        for array in arrays:
            array[1] = step
        twins.step(lopsided(6, 4))


WRITES = {
    "in place": lambda table, x: table[:3].mul_(0.5),
    "through .data": lambda table, x: table.data[1].add_(1),
    "through .numpy()": lambda table, x: table.numpy().__setitem__(1, table[1].item() + 1),
    "running estimates": lambda table, x: functional.batch_norm(x, table[:4], table[-4:], training=True),
    "rowwise": lambda table, x: abreast.rowwise(lambda x: x + table.data[2].add_(1))(x),
}


@pytest.mark.parametrize(("write", "verify"), [*((it, True) for it in WRITES), ("through .numpy()", False)])
def test_a_write_to_a_large_buffer_counts_once_even_if_the_call_fails(write, verify):
    twins, bad = Twins(with_table(WRITES[write]), verify=verify), lopsided(7, 4)
    bad[-1, 0] = 99
    for writes in (False, True, False, True):
        twins.model.writes = twins.plain.writes = writes
        twins.step(lopsided(6, 4))
        for model in twins:
            model.writes = True
            with pytest.raises(AssertionError):
                model(bad)
        assert twins.model.table.allclose(twins.plain.table, 1e-9)
        for model in twins:
            model.table.data[0] += 1


def test_forward_enlarges_a_large_buffer():
    twins = Twins(with_table(lambda table, x: table.resize_(len(table) + 1)[-1].fill_(2)))
    for writes in (False, True, True):
        twins.model.writes = twins.plain.writes = writes
        twins.step(lopsided(6, 4))


def test_a_backward_pass_writes_to_a_large_buffer():
    def forward(self, x):
        (y := self.net(x) + self.table[:3]).register_hook(
            lambda gradient: self.table[:3].add_(gradient.sum(0)) * 0 + gradient
        )
        return y

    twins = Twins(Function(forward, net=mlp(), table=nn.Buffer(torch.rand(LARGE))))
    for _ in range(3):
        twins.step(lopsided(6, 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_childs_writes_to_a_large_buffer_stay_its_own():
    twins = Twins(with_table())
    twins.step(lopsided(6, 4))
    if not (child := os.fork()):
        twins.model.table[0] = 9
        os._exit(0)
    os.waitpid(child, 0)
    twins.step(lopsided(6, 4))
