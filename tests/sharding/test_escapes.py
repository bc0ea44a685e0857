"""Code that does not pass through torch's function modes gives the plain result, split or whole."""

import copy
import os
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function as Custom
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._sharding.rules import elementwise
from tests.support import Function, Twins, lopsided, loss_of, mlp, output_of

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
def test_an_edit_of_a_view_that_had_to_be_gathered_runs_whole(edit):
    Twins(of(lambda self, y: (edit(y), y)[1])).step_whole("shares its memory", lopsided(7, 4))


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


def centre(x):
    return x - x.mean(0)


@pytest.mark.only_on("ray")
def test_on_a_cluster_a_scripted_function_gets_gathered_rows():
    """Every replica there has it as a scripted module's method, which a function mode sees."""
    scripted = torch.jit.script(centre)
    assert_split(of(lambda self, y: scripted(y)))


@pytest.mark.only_on("shared", "gloo")
def test_a_scripted_function_runs_whole():
    scripted = torch.jit.script(centre)
    Twins(of(lambda self, y: scripted(y))).step_whole("TorchScript", lopsided(7, 4))


@pytest.mark.only_on("shared", "gloo")
def test_an_escape_is_noticed_though_forward_catches_the_error():
    def forward(self, y):
        try:
            return scripted(y)
        except Exception:
            return y

    scripted = torch.jit.script(centre)
    Twins(of(forward)).step_whole("TorchScript", lopsided(7, 4))


def test_a_thread_that_forward_starts_runs_whole():
    def forward(self, y):
        with ThreadPoolExecutor(1) as threads:
            return threads.submit(centre, y).result()

    Twins(of(forward)).step_whole("another thread", lopsided(7, 4))


@pytest.mark.parametrize("read", [torch.Tensor.data_ptr, torch.Tensor.untyped_storage, torch.Tensor.storage_offset])
def test_raw_memory_runs_whole(read):
    Twins(of(lambda self, y: (read(y.detach()), y)[1])).step_whole("the tensor's memory", lopsided(7, 4))


EXTENSION = """
#include <torch/csrc/utils/pybind.h>
#include <ATen/core/Tensor.h>

PYBIND11_MODULE(extension, module) {
  module.def("through_operators", [](at::Tensor x) { return x.cumsum(0); });
  module.def("through_a_pointer", [](at::Tensor x) { return x.data_ptr<double>()[x.numel() - 1]; });
}
"""


@pytest.mark.slow
@pytest.mark.only_on("shared")
def test_a_c_extension_runs_whole(tmp_path, monkeypatch):
    (tmp_path / "extension.cpp").write_text(EXTENSION)
    home = Path(torch.__file__).parent
    options = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-I{sysconfig.get_path('include')}"]
    libraries = [f"-L{home}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    output_of(*options, "extension.cpp", *libraries, "-o", "extension.so", program="c++", cwd=tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("through_operators", "through_a_pointer"):
        model = of(lambda self, y, name=name: y * getattr(__import__("extension"), name)(y))
        Twins(model).step_whole("a share", lopsided(7, 4))


@pytest.mark.only_on("shared", "gloo")
def test_a_tensor_left_in_a_global_is_the_whole_batchs_and_carries_gradients(replicas):
    twins, x = Twins(LeavesInAGlobal(4, 3), replicas), lopsided(7, 4)

    def train(model):
        KEPT.clear()
        loss_of((model(x), KEPT)).backward()
        assert type(KEPT["rows"]) is torch.Tensor
        return dict(KEPT)

    for _ in range(2):
        twins.compare(train)


@pytest.mark.only_on("ray")
def test_on_a_cluster_a_tensor_left_in_a_global_runs_whole():
    Twins(LeavesInAGlobal(4, 3)).step_whole("imported module", lopsided(7, 4))
    assert len(KEPT["rows"]) == 7


class LeavesInAGlobal(nn.Linear):
    def forward(self, x):
        KEPT["rows"] = (y := super().forward(x)).sin()
        KEPT["mean"] = y.mean(0)
        return y


@pytest.mark.only_on("shared", "gloo")
@pytest.mark.parametrize(
    "differ",
    [
        lambda y, other: y * (2 if other else 1),
        lambda y, other: y.sin() if other else y.cos(),
        lambda y, other: y + torch.from_numpy(np.full(3, float(other))),
        lambda y, other: y - y.mean(0) if other else y,
        lambda y, other: (y[:, 0].mul_(2) if other else None, y)[1],
        lambda y, other: (y.sin(), y.cos())[other],
    ],
    ids=["a number", "a function", "an array", "a collective", "an edit", "a choice"],
)
def test_replicas_that_differ_in_one_call_are_caught_on_that_call(differ):
    caller = os.getpid()
    twins = Twins(of(lambda self, y: differ(y, len(y) == 5 and os.getpid() != caller)))
    twins.step(lopsided(6, 4))
    with pytest.warns(abreast.NotSplitWarning, match="did not do the same thing"):
        twins.step(lopsided(5, 4), split=False)
    twins.step(lopsided(6, 4))


@pytest.mark.only_on("shared", "gloo")
def test_a_function_that_is_patched_at_run_time_is_caught(monkeypatch):
    twins = Twins(mlp())
    twins.step(lopsided(6, 4))
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.sigmoid())
    twins.step_whole("did not do the same thing", lopsided(6, 4))


@pytest.mark.only_on("shared", "gloo")
def test_an_error_that_only_a_share_has_is_not_the_users(break_rule):
    break_rule("topk", elementwise.elementwise)  # In this process, which then asks 3 rows for their largest 5.
    twins = Twins(of(lambda self, y: y.topk(5, 0).values))
    twins.step_whole("but not on the whole batch", lopsided(7, 4))


def test_an_error_of_the_whole_batch_has_the_whole_batchs_message():
    model = abreast.parallelize(of(lambda self, y: y + torch.ones(5, 3)), 2)
    with pytest.raises(RuntimeError, match=r"tensor a \(8\) must match the size of tensor b \(5\)"):
        model(lopsided(8, 4))
