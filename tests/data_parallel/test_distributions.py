"""Distributions among the outputs are gathered into one over the whole batch."""

import copy

import pytest
import torch
from torch import distributions as d
from torch import nn

import abreast
from tests.support import Function, assert_same, lopsided

TWO = ["cpu"] * 2


class Squashed(d.TransformedDistribution):
    """Stands for a user's own subclass of a distribution."""

    def __init__(self, mean, bounds):
        self.centre, self.bounds, self.notes = mean, bounds, {"first": mean[:, 0]}
        squash = [d.TanhTransform(cache_size=1), d.AffineTransform(0, bounds)]
        super().__init__(d.Normal(mean / 100, 0.1), squash)


def after_use(distribution):
    distribution.log_prob(distribution.sample((2,)))
    return distribution


def covariance(w):
    return torch.outer(w, w) + torch.eye(3, device=w.device)


# Each takes a tensor with three numbers a row, and three positive weights. Shares of three rows look like those.
KINDS = {
    "normal": lambda h, w: d.Normal(h, w),
    "categorical": lambda h, w: d.Categorical(logits=h),
    "used categorical": lambda h, w: after_use(d.Categorical(probs=h.sigmoid())),
    "one-hot": lambda h, w: d.OneHotCategorical(logits=h),
    "bernoulli": lambda h, w: d.Bernoulli(logits=h[:, 0]),
    "beta": lambda h, w: d.Beta(h.sigmoid() + 1, w + 1),
    "dirichlet": lambda h, w: d.Dirichlet(h.sigmoid() + 1),
    "uniform": lambda h, w: d.Uniform(h - w, h + w),
    "student": lambda h, w: d.StudentT(w + 2, h),
    "multinomial": lambda h, w: d.Multinomial(5, logits=h),
    "von mises": lambda h, w: after_use(d.VonMises(h, w)),
    "relaxed": lambda h, w: d.RelaxedOneHotCategorical(w[0] + 1, logits=h.tanh()),
    "log-normal": lambda h, w: d.LogNormal(h.tanh(), w),
    "gumbel": lambda h, w: d.Gumbel(h, w),
    "weibull": lambda h, w: d.Weibull(h.sigmoid(), w + 1),
    "independent": lambda h, w: d.Independent(d.Normal(h, w), 1),
    "one covariance": lambda h, w: d.MultivariateNormal(h, covariance(w)),
    "a covariance a row": lambda h, w: d.MultivariateNormal(w, scale_tril=h.sigmoid().diag_embed()),
    "low rank": lambda h, w: d.LowRankMultivariateNormal(h, covariance(w), w),
    "wishart": lambda h, w: d.Wishart(h[:, 0].sigmoid() + 5, covariance(w)),
    "mixture": lambda h, w: d.MixtureSameFamily(d.Categorical(logits=h), d.Normal(h, w)),
    "mixture with fixed weights": lambda h, w: d.MixtureSameFamily(d.Categorical(w), d.Normal(h, 1)),
    "affine": lambda h, w: after_use(d.TransformedDistribution(d.Normal(h, 1), d.AffineTransform(h[:, :1], w).inv)),
    "subclass": lambda h, w: after_use(Squashed(h, w)),
    "prior": lambda h, w: d.MultivariateNormal(w, covariance(w)),
}


@pytest.mark.filterwarnings("ignore:Singular sample")
@pytest.mark.parametrize("rows", [2, 5, 6])
@pytest.mark.parametrize("kind", KINDS)
def test_a_distribution_is_the_plain_models(devices, kind, rows):
    def forward(self, x):
        return {"policy": KINDS[kind](self.layer(x), self.weights.exp())}

    plain, x = Function(forward, layer=nn.Linear(4, 3), weights=nn.Parameter(torch.rand(3))), torch.randn(rows, 4)
    module = copy.deepcopy(plain).to(devices[0])
    found, expected = abreast.DataParallel(module, devices, "cpu")(x)["policy"], plain(x)["policy"]
    assert type(found) is type(expected)
    assert (found.batch_shape, found.event_shape) == (expected.batch_shape, expected.event_shape)
    sample = found.sample()
    assert sample.shape == expected.batch_shape + expected.event_shape
    results = []
    for distribution, model in ((found, module), (expected, plain)):
        score = distribution.log_prob(sample)
        gradients = torch.autograd.grad(score.sin().sum(), list(model.parameters()), materialize_grads=True)
        results.append([score, *(gradient.cpu() for gradient in gradients)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dim", [1, -2])
def test_rows_on_another_axis(wrap, dim):
    x = lopsided(5, 6, 4)
    found = wrap(Function(lambda self, x: d.Independent(d.Normal(x, 1), 1)), TWO, dim=dim)(x)
    assert found.batch_shape == (5, 6)
    assert_same(found.mean, x)


def test_a_sample_that_is_returned_too_is_still_the_one_that_the_transform_remembers(wrap):
    def forward(self, x):
        policy = d.TransformedDistribution(d.Normal(x, 1), d.TanhTransform(cache_size=1))
        action = policy.rsample()
        return policy, action, policy.log_prob(action)

    policy, action, score = wrap(Function(forward), TWO)(torch.full((4, 2), 50.0))  # There tanh has no inverse.
    assert_same(policy.log_prob(action), score)


def test_a_librarys_own_kind_of_distribution(wrap):
    class Posterior:
        def __init__(self, mean):
            self.mean, self.deterministic = mean, True

        def sample(self):
            return self.mean

    x = lopsided(5, 4)
    assert_same(wrap(Function(lambda self, x: Posterior(x)), TWO)(x).sample(), x)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: d.Normal(x.sum(), 1), RuntimeError, "output.loc differs between the replicas, but has no rows"),
        (lambda x: d.Normal(x @ x.T, 1), RuntimeError, r"batch shape \(3, 3\) in replica 0, but \(2, 2\)"),
        (lambda x: d.Multinomial(len(x), logits=x), TypeError, "output.total_count is of type int and differs"),
    ],
)
def test_a_distribution_that_cannot_be_joined_names_the_culprit(wrap, build, error, message):
    with pytest.raises(error, match=message):
        wrap(Function(lambda self, x: build(x)), TWO)(lopsided(5, 4))
