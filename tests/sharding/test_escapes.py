"""Code that does not pass through torch's function modes gives the plain result, and the rest of the call is split."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function as Custom
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._sharding.rules import elementwise
from tests.sharding.ranks import runner
from tests.support import Function, Twins, assert_same, lopsided, loss_of, mlp

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

KEPT = {}


def of(function, **members):
    """Return a model that applies `function` between two nets."""
    layers = {"net": mlp(), "head": nn.Linear(3, 9)}
    return Function(lambda self, x: self.head(function(self, self.net(x))), **layers, **members)


def assert_split(model, replicas=2):
    twins = Twins(model, replicas)
    for rows in (7, 2, 8):
        twins.step(lopsided(rows, 4))
    return twins


class Reversal(Custom):
    forward = staticmethod(lambda ctx, x, strength: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: (-0.5 * gradient, None))


class CentredGradient(Custom):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: (gradient - gradient.mean(0)) / gradient.norm())


class Scale(Custom):
    @staticmethod
    def forward(x, weight):
        return x * weight / x.abs().max(), x.argmax(0)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.largest = inputs[0].abs().max()
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, gradient, _):
        x, weight = ctx.saved_tensors
        return gradient * weight / ctx.largest, (gradient * x).sum(0).clamp(-1, 1)


class DoubleInPlace(Custom):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


class Sign(Custom):
    forward = staticmethod(lambda ctx, x: x.sign())
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.3, 0.3))


class InNumPy(Custom):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach().numpy()
        return torch.from_numpy(np.sin(ctx.x).cumsum(0))

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.numpy()[::-1].cumsum(0)[::-1] * np.cos(ctx.x))


CUSTOM = {
    "reverses the gradient": lambda self, y: Reversal.apply(y, 0.5),
    "combines rows in its backward": lambda self, y: CentredGradient.apply(y),
    "has a weight and two results": lambda self, y: Scale.apply(y, self.net[2].bias)[0],
    "edits its input": lambda self, y: (DoubleInPlace.apply(y), y)[1],
    "clips the gradient of a weight": lambda self, y: y * Sign.apply(self.net[2].bias),
    "clips the gradient of a mean": lambda self, y: y * Sign.apply(y.mean(0)),
    "gets one row": lambda self, y: y * Sign.apply(y[-1]),
    "works in NumPy": lambda self, y: InNumPy.apply(y),
    "is checkpointed": lambda self, y: checkpoint(CentredGradient.apply, y.sin(), use_reentrant=False),
}


@pytest.mark.parametrize("way", CUSTOM)
def test_a_custom_function_that(way, replicas):
    assert_split(of(CUSTOM[way]), replicas)


def hooked(tensor, hook):
    tensor.register_hook(hook)
    return tensor


HOOKS = {
    "normalizes": lambda self, y: hooked(y, lambda gradient: gradient / gradient.norm()),
    "uses an activation": lambda self, y: hooked(y.sin(), lambda gradient: gradient * y.detach().mean(0)),
    "clips the gradient of a mean": lambda self, y: y * hooked(y.mean(0), lambda gradient: gradient.clamp(-0.1, 0.1)),
    "is on one row": lambda self, y: y * hooked(y[0], torch.tanh),
    "draws": lambda self, y: hooked(y, lambda it: it * torch.rand(it.shape, generator=torch.Generator())),
    "stores the gradient": lambda self, y: hooked(y, lambda gradient: setattr(self, "kept", gradient)),
    "appends its norm": lambda self, y: hooked(y, lambda gradient: self.norms.append(gradient.norm().item())),
}


@pytest.mark.parametrize("way", HOOKS)
def test_a_tensor_hook_that(way, replicas):
    assert_split(of(HOOKS[way], kept=None, norms=[]), replicas)


def through_flat_view(y):
    y.view(-1)[-2] = 0


def through_each_row(y):
    for number in range(len(y)):
        y[number] *= number


EDITS = {
    "a row": lambda y: y[0].mul_(2),
    "a flat view": through_flat_view,
    "each row": through_each_row,
    "a transpose": lambda y: y.T[1].zero_(),
    "a chunk of the rows": lambda y: y[1::2].add_(y[0]),
    "data": lambda y: y.data[-1].clamp_(max=0),
    "out": lambda y: torch.cumsum(y.detach().clone(), 0, out=y.detach()),
    "its diagonal": lambda y: y.fill_diagonal_(3),
}


@pytest.mark.parametrize("way", EDITS)
def test_an_edit_in_place_through(way, replicas):
    assert_split(of(lambda self, y: (EDITS[way](y), y)[1]), replicas)


def through_numpy(y):
    y.detach().numpy()[-1] = 0


@pytest.mark.parametrize("edit", [lambda y: y.diagonal().zero_(), through_numpy])
def test_an_edit_of_a_view_that_had_to_be_gathered(edit):
    assert_split(of(lambda self, y: (edit(y), y)[1]))


EXPORTS = {
    "numpy": lambda y: torch.from_numpy(np.sort(y.detach().numpy(), 0)),
    "a NumPy function": lambda y: torch.as_tensor(np.median(np.asarray(y.detach()), 0)),
    "tolist": lambda y: torch.tensor(y.tolist()[::-1]),
    "a list of rows' numbers": lambda y: torch.tensor([[row[0]] for row in y.detach()]),
    "format": lambda y: float(f"{y.sum():.2f}"),
    "deepcopy": lambda y: copy.deepcopy(y.detach()).flip(0),
    "Variable": lambda y: torch.autograd.Variable(y.data).flip(0),
    "a sparse tensor": lambda y: torch.sparse.mm(torch.eye(len(y)).flip(0).to_sparse(), y),
    "an operator": lambda y: torch.ops.aten.cumsum(y, 0),
}


@pytest.mark.parametrize("way", EXPORTS)
def test_values_that_leave_by(way):
    assert_split(of(lambda self, y: y * EXPORTS[way](y)))


def test_variable_makes_a_leaf():
    def forward(self, x):
        leaf = torch.autograd.Variable(x, requires_grad=True)
        return torch.autograd.grad(self.net(leaf).sum(), leaf, create_graph=True)[0]

    assert_split(Function(forward, net=mlp()))


@pytest.mark.parametrize("read", [torch.Tensor.data_ptr, torch.Tensor.untyped_storage, torch.Tensor.storage_offset])
def test_raw_memory(read):
    assert_split(of(lambda self, y: (read(y.detach()), y)[1]))


def test_a_tensor_left_in_a_global_is_the_whole_batchs_and_carries_gradients(replicas):
    twins, x = Twins(LeavesInAGlobal(4, 3), replicas), lopsided(7, 4)

    def train(model):
        KEPT.clear()
        loss_of((model(x), KEPT)).backward()
        assert type(KEPT["rows"]) is torch.Tensor
        return dict(KEPT)

    for _ in range(2):
        twins.compare(train)


class LeavesInAGlobal(nn.Linear):
    def forward(self, x):
        KEPT["rows"] = (y := super().forward(x)).sin()
        KEPT["mean"] = y.mean(0)
        return y


def test_a_function_that_is_patched_at_run_time_is_followed(monkeypatch):
    twins = Twins(mlp())
    twins.step(lopsided(6, 4))
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.sigmoid())
    twins.step(lopsided(6, 4))


def test_an_error_that_only_a_share_has_is_not_the_users(break_rule):
    break_rule("topk", elementwise.elementwise, 2)  # It then asks 3 rows for their largest 5.
    x = lopsided(7, 4)
    assert_same(runner(2)(x, lambda: (x + 1).topk(5, 0).values), (x + 1).topk(5, 0).values)


def test_an_error_of_the_whole_batch_has_the_whole_batchs_message():
    model = abreast.parallelize(of(lambda self, y: y + torch.ones(5, 3)), 2)
    with pytest.raises(RuntimeError, match=r"tensor a \(8\) must match the size of tensor b \(5\)"):
        model(lopsided(8, 4))
