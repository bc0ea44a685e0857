"""`rowwise`, `verify=False` and the user's own collectives work on GPUs."""

import pytest
import torch
import torch.nn.functional as F

import abreast
from tests.gpus.support import normalized_mlp
from tests.replica import test_rowwise
from tests.support import IGNORE, Function, Twins, lopsided, mlp

pytestmark = pytest.mark.mainly_on_all_gpus

USES = test_rowwise.USES | {"an array": lambda self, y: (y, abreast.rowwise(lambda it: it * 2)(y.numpy(force=True)))}


@pytest.mark.parametrize("use", USES)
def test_rowwise_gives_the_plain_results_with(gpus, use):
    twins = Twins(test_rowwise.of(USES[use]).to(gpus[0]), gpus)
    for rows in (7, 3):
        twins.step(lopsided(rows, 4).to(gpus[0]))


def test_an_untracked_call_has_the_whole_batchs_statistics_and_loss(gpus):
    model = Function(lambda self, x, labels: ((y := self.net(x)), F.cross_entropy(y, labels)), net=normalized_mlp())
    twins = Twins(model.to(gpus[0]), gpus, verify=False)
    for labels in ([0, 1, 2, 1, 0, 2, 1], [IGNORE] * 4 + [0, 1, 2], [0, 1] + [IGNORE] * 5, [2, 0, 1]):
        twins.step(lopsided(len(labels), 4).to(gpus[0]).requires_grad_(), torch.tensor(labels, device=gpus[0]))


def test_an_untracked_call_combines_rows_by_hand(gpus):
    def forward(self, x):
        y = self.net(x)
        return y - abreast.all_sum(y.sum(0)), (y @ abreast.all_gather(y).T).logsumexp(1)

    twins = Twins(Function(forward, net=mlp()).to(gpus[0]), gpus, verify=False)
    for rows in (7, 7, 7, 2, 9):
        twins.step(lopsided(rows, 4).to(gpus[0]).requires_grad_())
