"""A steady step makes few Python calls and sends few messages. These counts stand in for a timed test."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from abreast._workers import pool, protocol
from tests.support import Function, Twins, lopsided, python_calls

pytestmark = pytest.mark.only_on("shared")


def block(self, x):
    """It makes six torch calls on rows."""
    return x + self.linear(self.norm(x)).view(len(x), 2, 2).tanh().flatten(1)


def plain_block():
    return Function(block, norm=nn.LayerNorm(4), linear=nn.Linear(4, 4))


def checkpointed_block():
    return Function(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=plain_block())


@pytest.fixture
def frames(monkeypatch):
    """The frames that the caller has made for its workers."""
    made = []

    def encode(*message):
        made.append((encoded := protocol.encode(*message))[0])
        return encoded

    monkeypatch.setattr(pool, "encode", encode)
    return made


def cost_of_a_step(make_block, blocks, rows, frames, is_compiled=False):
    """Return the Python calls, the messages and the pickled bytes of a steady step."""
    twins, x = (
        Twins(Function(lambda self, x: self.net(x), net=nn.Sequential(*(make_block() for _ in range(blocks))))),
        lopsided(rows, 4),
    )
    if is_compiled:
        torch.compiler.reset()
        twins.model.compile(backend="eager")
    for _ in range(3):
        twins.step(x)
    costs = []
    for _ in range(3):  # A step may also carry what the collector has freed meanwhile.
        frames.clear()
        calls = python_calls(lambda: twins.model(x).sum().backward())
        costs.append([calls, len(frames), sum(len(it) for it in frames if not it.startswith(protocol.NUMBERS))])
    return torch.tensor(costs).amin(0)


@pytest.mark.parametrize(
    ("make_block", "rows", "is_compiled", "most"),
    [
        pytest.param(plain_block, 8, False, (460, 0.5, 40), id="eager"),
        pytest.param(plain_block, 2, False, (460, 0.5, 40), id="one row each"),
        pytest.param(checkpointed_block, 8, False, (1850, 5, 1550), id="checkpoints"),
        pytest.param(lambda: nn.BatchNorm1d(4), 8, False, (550, 2, 20), id="BatchNorm"),
        pytest.param(plain_block, 8, True, (160, 0, 70), id="compiled"),
    ],
)
def test_what_a_further_block_adds(make_block, rows, is_compiled, most, frames):
    few, many = (cost_of_a_step(make_block, blocks, rows, frames, is_compiled) for blocks in (4, 24))
    added = (many - few) / 20
    assert (added <= torch.tensor(most)).all(), added


def test_what_every_step_costs(frames):
    cost = cost_of_a_step(plain_block, 1, 8, frames)
    assert (cost <= torch.tensor([1660, 7, 1650])).all(), cost
