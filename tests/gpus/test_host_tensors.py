"""A model on a GPU may take, hold and return tensors that are on the host, and each stays where it is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import IGNORE, Function, Twins, lopsided, mlp

pytestmark = pytest.mark.mainly_on_all_gpus


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_batch_on_the_host_that_forward_moves(gpus, verify, is_pinned):
    def forward(self, x, labels):
        scores = self.net(x.to(self.net[0].weight.device, non_blocking=True))
        return scores, scores.cpu(), F.cross_entropy(scores, labels.to(scores.device))

    twins = Twins(Function(forward, net=mlp()).to(gpus[0]), gpus, verify=verify)
    for rows in (7, 2, 7):
        x, labels = lopsided(rows, 4), torch.randint(3, (rows,))
        twins.step(x.requires_grad_(), labels)
        x = x.detach().pin_memory() if is_pinned else x
        twins.compare(lambda model, x=x, labels=labels: model(x, labels))


def test_a_batch_on_the_host_that_forward_does_not_move_gives_the_plain_models_error(gpus):
    twins, x = Twins(mlp().to(gpus[0]), gpus), lopsided(7, 4)
    for model in twins:
        with pytest.raises(RuntimeError, match="same device"):
            model(x)
    twins.step(x.to(gpus[0]))


def test_rows_meet_on_the_host_and_are_stored_there(gpus):
    def forward(self, x):
        on_host = self.net(x).cpu()
        self.total += on_host.detach().sum(0)
        self.last = on_host.detach()
        return (on_host - on_host.mean(0)).to(x.device), on_host.argmax(1).numpy()

    twins = Twins(Function(forward, net=mlp(), total=torch.zeros(3)).to(gpus[0]), gpus)
    for rows in (7, 7, 7, 2):
        twins.step(lopsided(rows, 4).to(gpus[0]))


def long_row(y):
    """A replica that lacks this row learns what is made of it on the meta device."""
    return y[-1].repeat(9000)


MIXTURES = {
    "a mask": lambda y: y[(y[:, 0] > y[:, 0].min()).cpu()],
    "the numbers of the rows": lambda y: y[torch.arange(len(y)), y.argmax(1)],
    "a number that comes first": lambda y: y.cpu().mean() * y,
    "a number before a long row": lambda y: (torch.tensor(2.0) * long_row(y))[:3] * y,
    "a long row on its way there": lambda y: long_row(y).type_as(torch.ones(1))[:3].to(y.device) * y,
    "zeros like a long row": lambda y: torch.zeros_like(long_row(y), device="cpu")[:3] + y.cpu(),
    "one call that leads to both": lambda y: [y.to(y.new_ones(1, device=it)).is_cpu for it in (y.device, "cpu")],
    "a sum and a number of one row": lambda y: y * y.cpu().sum() + y[3, 0].cpu(),
    "rows that shares lack": lambda y: y[-2:].cpu().sum(0) + y[:2].to("cpu", torch.float64).to(y).sum().cpu(),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_torch_lets_a_gpus_tensor_meet_the_hosts_in(gpus, name):
    twins = Twins(Function(lambda self, x: MIXTURES[name](self.net(x)), net=mlp()).to(gpus[0]), gpus)
    for _ in range(2):
        twins.step(lopsided(9, 4).to(gpus[0]))


@pytest.mark.filterwarnings("error:RNN module weights are not part of single contiguous chunk")
def test_a_flattened_rnn_with_lengths_on_the_cpu_and_a_loss_inside(gpus):
    def forward(self, x, lengths, labels):
        self.rnn.flatten_parameters()
        state = self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))[1][0]
        return F.cross_entropy(state[-1], labels), lengths * 2

    twins = Twins.built_by(lambda: Function(forward, rnn=nn.LSTM(4, 3, 2)).to(gpus[0]), gpus)
    address = twins.model.rnn.weight_ih_l0.data_ptr()
    labels = torch.tensor([IGNORE] * 3 + [0, 1, 2, 1], device=gpus[0])
    for _ in range(2):
        twins.step(lopsided(6, 7, 4).to(gpus[0]), torch.tensor([6, 2, 3, 5, 1, 1, 4]), labels)
    assert twins.model.rnn.weight_ih_l0.data_ptr() == address  # Or the workers would need new copies for each call.
