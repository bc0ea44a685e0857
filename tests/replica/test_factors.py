"""A large weight's gradient is computed from its factors where that is exact, and else as usual."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._transport.shared_memory.gradients import SharedGradientSum
from tests.support import Function, Twins, lopsided, loss_of

pytestmark = pytest.mark.only_on("shared")
WIDE = 200


@pytest.fixture
def factored(monkeypatch):
    """The shapes of the weights of which replica 0 has handed over factors."""
    shapes = set()

    def noted(self, index, *factors, add=SharedGradientSum.add_factors):
        shapes.add(self._entries[index].shape)
        add(self, index, *factors)

    monkeypatch.setattr(SharedGradientSum, "add_factors", noted)
    return shapes


def hooked_transpose(self, x, words):
    (transposed := self.weight.T).register_hook(lambda gradient: gradient * 3)
    return x @ transposed


def hooked_node(x, weight):
    (y := x @ weight).grad_fn.register_hook(lambda inputs, _: (inputs[0], inputs[1] * 3))
    return y


FACTORED = {
    "linear": lambda self, x, words: F.linear(x, self.weight, self.bias),
    "no bias, and sequences": lambda self, x, words: F.linear(x[:, None].expand(-1, 3, -1).sin(), self.weight),
    "not transposed": lambda self, x, words: torch.addmm(x, F.pad(x, (0, 10)), self.weight),
    "in a loop": lambda self, x, words: F.linear(F.linear(x, self.weight)[:, :WIDE].tanh(), self.weight),
    "replicated rows": lambda self, x, words: F.linear(x, self.weight) + F.linear(x.mean(0, True), self.weight),
    "embedding": lambda self, x, words: F.embedding(words.int(), self.weight),
    "padding": lambda self, x, words: F.embedding(words, self.weight, padding_idx=1),
    "tied": lambda self, x, words: F.linear(F.embedding(words, self.weight), self.weight),
    "bags": lambda self, x, words: F.embedding_bag(words, self.weight, mode="mean", padding_idx=1),
    "weighted bags": lambda self, x, words: F.embedding_bag(
        words, self.weight, mode="sum", per_sample_weights=x[:, :4]
    ),
    "beside a hook": lambda self, x, words: ((y := F.embedding(words, self.weight)), y.register_hook(torch.tanh))[0],
    "also in a penalty": lambda self, x, words: (F.linear(x, self.weight), self.weight.norm()),
    "also an output": lambda self, x, words: (x @ (transposed := self.weight.t()), transposed),
    "hooked": hooked_transpose,
    "reentrant": lambda self, x, words: checkpoint(torch.sin, F.embedding(words, self.weight), use_reentrant=True),
}
DENSE = {
    "scaled": lambda self, x, words: torch.addmm(self.bias, x, self.weight.t(), alpha=2),
    "on the left": lambda self, x, words: self.weight @ x.T,
    "a hooked node": lambda self, x, words: abreast.rowwise(hooked_node)(F.pad(x, (0, 10)), self.weight),
    "largest of a bag": lambda self, x, words: F.embedding_bag(words, self.weight, mode="max"),
    "many rows": lambda self, x, words: F.linear(x[:, None].expand(-1, 90, -1).sin(), self.weight),
    "checkpoint": lambda self, x, words: checkpoint(F.linear, x, self.weight, use_reentrant=False),
}


def twins_of(forward, replicas=2, **options):
    weight, bias = nn.Parameter(torch.randn(WIDE + 10, WIDE) / 10), nn.Parameter(torch.randn(WIDE + 10))
    return Twins(Function(forward, weight=weight, bias=bias), replicas, **options)


@pytest.mark.parametrize("name", [*FACTORED, *DENSE])
def test_the_gradient_is_the_plain_one_with_factors_or_without(name, replicas, factored):
    twins = twins_of((FACTORED | DENSE)[name], replicas)
    x, words = lopsided(7, WIDE), torch.randint(5, (7, 4)) ** 3

    def accumulate(model):
        given = x.clone().requires_grad_()
        for rows in (given, x):
            loss_of(model(rows, words)).backward()
        return given.grad

    twins.compare(accumulate)
    assert {*map(frozenset, factored)} == ({frozenset([WIDE + 10, WIDE])} if name in FACTORED else set())


def test_accumulation_a_kept_graph_a_replaced_gradient_and_the_second_order(factored):
    def forward(self, x):
        return (features := F.linear(x, self.weight)), features.tanh()

    def train(model):
        features, output = model(x)
        features.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        for _ in range(3):
            loss_of(output).backward(retain_graph=True)
        (slope,) = torch.autograd.grad(loss_of(model(x)), x, create_graph=True)
        slope.square().sum().backward(inputs=[model.weight])

    x = lopsided(7, WIDE).requires_grad_()
    twins_of(forward).compare(train)
    assert factored


def test_editing_a_factor_before_the_backward_pass_raises_as_in_the_plain_model():
    def forward(self, x):
        return F.linear(hidden := x * 2, self.weight) + hidden.add_(1).sum()

    for model in twins_of(forward):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            model(lopsided(6, WIDE)).sum().backward()
        assert model.weight.grad is None
