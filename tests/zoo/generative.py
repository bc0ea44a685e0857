"""Generative models."""

import torch
import torch.nn.functional as F
from torch import nn

import abreast
from tests.support import lopsided, loss_of
from tests.zoo.parts import animal, block, dense, features, images


def with_gradient_penalty(model, x):
    between = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(between).sum(), between, create_graph=True)
    scores = model(x), model(x.flip(0) / 2)
    return (scores, slope), scores[0].mean() - scores[1].mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()


@animal(images, with_gradient_penalty, body=lambda: block(3, 4, 2), head=lambda: nn.Linear(64, 1))
def critic_with_a_gradient_penalty(self, x):
    return self.head(self.body(x).flatten(1))


@animal(features, with_gradient_penalty, a=lambda: nn.utils.spectral_norm(nn.Linear(4, 5)), b=lambda: nn.Linear(5, 1))
def spectrally_normalized_discriminator(self, x):
    return self.b(self.a(x).tanh())


@animal(features, grow=lambda: nn.Sequential(nn.ConvTranspose2d(4, 3, 4), nn.BatchNorm2d(3), nn.Tanh()))
def generator(self, noise):
    return self.grow(noise[:, :, None, None])


def with_stored_divergence(model, *args):
    return (output := model(*args)), loss_of(output) + model.divergence


@animal(
    lambda rows: (lopsided(rows, 4), torch.randn(rows, 2)),
    with_stored_divergence,
    encoder=lambda: dense(4, 5, 4),
    decoder=lambda: dense(2, 5, 4),
)
def variational_autoencoder(self, x, noise):
    self.mean, log_variance = self.encoder(x).chunk(2, 1)
    self.divergence = 0.5 * (self.mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean()
    return self.decoder(self.mean + noise * (log_variance / 2).exp())


@animal(
    lambda rows: (lopsided(rows, 6, 4),),
    encoder=lambda: nn.Linear(4, 2),
    codes=lambda: nn.Embedding(3, 2),
    usage=lambda: nn.Buffer(torch.ones(3)),
)
def vector_quantiser(self, x):
    latent = self.encoder(x)
    index = torch.cdist(latent, self.codes.weight[None]).argmin(2)
    code = self.codes(index)
    self.usage.mul_(0.9).add_(F.one_hot(index, 3).flatten(0, 1).double().mean(0), alpha=0.1)
    loss = F.mse_loss(code, latent.detach()) + 0.25 * F.mse_loss(latent, code.detach())
    return latent + (code - latent).detach(), index, loss


@animal(
    lambda rows: (lopsided(rows, 6, 4),), encoder=lambda: nn.Linear(4, 2), codes=lambda: nn.Buffer(torch.randn(3, 2))
)
def quantiser_with_moving_codes(self, x):
    latent = self.encoder(x).flatten(0, 1)
    chosen = F.one_hot(torch.cdist(latent, self.codes).argmin(1), 3).double()
    code, counts = chosen @ self.codes.clone(), abreast.all_sum(chosen.sum(0))
    self.codes.lerp_(abreast.all_sum(chosen.T @ latent.detach()) / (counts[:, None] + 1), 0.1)
    return F.mse_loss(latent, code)


@animal(features, couplings=lambda: nn.ModuleList(dense(2, 4, 4) for _ in range(2)))
def normalizing_flow(self, x):
    volume = 0
    for coupling in self.couplings:
        kept, moved = x.chunk(2, 1)
        scale, shift = coupling(kept).chunk(2, 1)
        x, volume = torch.cat([moved * scale.tanh().exp() + shift, kept], 1), volume + scale.tanh().sum(1)
    return -(torch.distributions.Normal(0, 1).log_prob(x).sum(1) + volume).mean()
