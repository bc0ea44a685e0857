"""Science and control."""

import collections

import torch
from torch import nn

from tests.support import lopsided
from tests.zoo.parts import animal, dense


def heat_equation(model, points):
    points = points.clone().requires_grad_()
    (first,) = torch.autograd.grad((heat := model(points)).sum(), points, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), points, create_graph=True)
    return (heat, first, second), (first[:, 1] - second[:, 0]).square().mean() + heat.square().mean()


@animal(lambda rows: (lopsided(rows, 2),), heat_equation, net=lambda: dense(2, 6, 6, 1))
def physics_loss_outside(self, points):
    return self.net(points)


@animal(lambda rows: (lopsided(rows, 5, 3),), net=lambda: dense(3, 6, 1))
def forces_inside_forward(self, atoms):
    with torch.enable_grad():
        atoms = atoms.clone().requires_grad_()
        energy = self.net(atoms).sum((1, 2))
        return energy, -torch.autograd.grad(energy.sum(), atoms, create_graph=True)[0]


@animal(lambda rows: (lopsided(rows, 2, 8),), modes=lambda: nn.Parameter(torch.randn(2, 2, 5, dtype=torch.complex128)))
def fourier_operator(self, x):
    return torch.fft.irfft(torch.einsum("bim,iom->bom", torch.fft.rfft(x), self.modes))


Decision = collections.namedtuple("Decision", "log_probability entropy value")


@animal(
    lambda rows: (lopsided(rows, 4), torch.randint(3, (rows,))),
    actor=lambda: dense(4, 5, 3),
    critic=lambda: dense(4, 1),
)
def actor_and_critic(self, observations, actions):
    policy = torch.distributions.Categorical(logits=self.actor(observations))
    return Decision(policy.log_prob(actions), policy.entropy().mean(), self.critic(observations).squeeze(1))


@animal(lambda rows: (lopsided(rows, 5, 4), (torch.rand(5, 5) > 0.5).double()), net=lambda: dense(4, 4))
def graph_convolution_with_one_adjacency(self, nodes, links):
    return (links @ self.net(nodes)).tanh().sum(1)


@animal(
    lambda rows: (lopsided(rows, 2, 8),),
    net=lambda: nn.Sequential(nn.utils.weight_norm(nn.Conv1d(2, 3, 2, dilation=2)), nn.PReLU(), nn.Conv1d(3, 1, 1)),
    seen=lambda: 0,
)
def forecaster_that_counts_its_rows(self, series):
    self.seen += len(series)
    return self.net(series)[..., -1]
