"""Workers free all that a step has made, however its calls have ended."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from tests.controller.support import WIDTH, TiledSquares, assert_split, batch, holdings, net, through_both
from tests.support import Twins, loss_of


def checkpointed(function):
    return lambda model, x: checkpoint(function, model, x, use_reentrant=False)


FORWARDS = {
    "a checkpoint": checkpointed(through_both),
    "a checkpoint around compiled code": checkpointed(torch.compile(through_both, backend="eager")),
    "edits": lambda model, x: model.b(model.a(x).mul_(2).add_(x).relu_()),
    "a buffer that is filled tile by tile": lambda model, x: TiledSquares.apply(model.a(x), model.words, 6),
}


def gradients_for(x, model):
    model.zero_grad()
    loss_of(model(x)).backward()


@pytest.mark.parametrize("name", FORWARDS)
def test_a_worker_holds_no_more_after_further_steps(name):
    def forward(model, x, counts=False):
        return abreast.rowwise(holdings)(x) if counts else FORWARDS[name](model, x)

    twins, counts = Twins(net(forward, words=nn.Parameter(torch.randn(50, WIDTH) / 50))), []
    for _ in range(3):
        for _ in range(2):
            twins.compare(partial(gradients_for, batch()))
            assert_split(twins.model)
        counts.append(twins.model(batch(), counts=True)[-1].tolist())
    assert counts[1] == counts[2]
