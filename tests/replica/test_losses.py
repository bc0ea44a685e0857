from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from abreast._program.whole_batch_layers import WholeBatchLayers
from tests.support import IGNORE, Function, Twins, assert_split_like_plain, lopsided, mlp

LOSSES = {
    "cross_entropy": F.cross_entropy,
    "a module": nn.CrossEntropyLoss(),
    "class weights": lambda y, t: F.cross_entropy(y, t, torch.tensor([0.2, 1.0, 5.0])),
    "label smoothing": lambda y, t: F.cross_entropy(y, t, torch.tensor([0.0, 1.0, 5.0]), label_smoothing=0.2),
    "nll_loss": lambda y, t: F.nll_loss(y.log_softmax(1), t),
    "a sum": lambda y, t: F.cross_entropy(y, t, reduction="sum") + y.square().sum(),
    "a mix of means": lambda y, t: F.cross_entropy(y, t) + 0.1 * y.square().mean() + F.l1_loss(y, y.detach().round()),
    "a mean by hand": lambda y, t: y.square().sum() / len(y),
    "perplexity": lambda y, t: F.cross_entropy(y, t).exp(),
    "selected rows": lambda y, t: F.cross_entropy(y[t >= 0], t[t >= 0]),
    "soft targets": lambda y, t: F.cross_entropy(y, F.one_hot(t.clamp(min=0), 3) * 0.7 + 0.1),
    "pixels": lambda y, t: F.cross_entropy(y[:, :, None, None].expand(-1, -1, 2, 2), t[:, None, None].expand(-1, 2, 2)),
}


def classifier(loss):
    return Function(lambda self, x, labels: {"scores": (y := self.net(x)), "loss": loss(y, labels)}, net=mlp())


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.sampled(12)
def test_a_loss_inside_forward_is_the_whole_batchs_however_the_targets_fall(loss, verify, replicas):
    out_dims = {"scores": 0, "loss": "sum" if loss == "a sum" else "mean"}
    twins = Twins(classifier(LOSSES[loss]), replicas, verify=verify, out_dims=out_dims)
    for ignored in ([], [1, 2, 6], [3, 4, 5, 6], [0, 1, 2, 3]):  # At first none, in the end all of a share's.
        labels = torch.tensor([0, 1, 2, 2, 1, 0, 2])
        labels[ignored] = IGNORE
        twins.step(lopsided(7, 4), labels)


def test_a_batch_without_targets_gives_nan_like_the_plain_model():
    twins = Twins(classifier(F.cross_entropy))
    x, labels = lopsided(6, 4), torch.full((6,), IGNORE)

    def backward(model):
        (loss := model(x, labels)["loss"]).backward()
        return loss

    assert twins.compare(backward).isnan()


def test_another_ignore_index():
    model = classifier(nn.CrossEntropyLoss(ignore_index=0))
    assert_split_like_plain(model, lopsided(7, 4), torch.tensor([0, 0, 0, 1, 2, 0, 1]))


def test_a_loss_called_once_for_each_row_beside_one_for_the_batch(replicas):
    def loss(y, t):
        each = [F.cross_entropy(row[None], target[None].clamp(min=0)) for row, target in zip(y, t, strict=True)]
        return torch.stack(each).mean() + F.cross_entropy(y, t)

    twins = Twins(classifier(loss), replicas)
    for rows in (6, 7):
        twins.step(lopsided(rows, 4), torch.tensor([IGNORE, IGNORE, 1, 2, 0, 1, 2][:rows]))


@pytest.mark.parametrize("weight", [None, torch.ones(3, device="meta")])
def test_a_mean_loss_reads_no_number_but_in_its_one_exchange(weight):
    """A tensor on the meta device has no numbers, so whatever would wait for a GPU raises."""
    scores, labels = torch.ones(5, 3, device="meta", requires_grad=True), torch.ones(5, device="meta").long()
    exchanges = []
    with WholeBatchLayers(SimpleNamespace(all_reduce=lambda _, own: exchanges.append(own) or own)):
        F.cross_entropy(scores, labels, None if weight is None else weight.to(scores)).backward()
    assert (len(exchanges), scores.grad.shape) == (1, (5, 3))
