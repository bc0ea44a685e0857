"""Each warning names the true cause, and following its advice gets the call split."""

import contextlib
import ctypes
import threading

import numpy as np
import pytest
import torch
from torch import nn

import abreast
from tests.support import Function, Twins, assert_same, lopsided, mlp

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def warning_of(model):
    """Return the one warning that two calls give, which must also give the plain results."""
    twins, x = Twins(model), lopsided(8, 4)
    with pytest.warns(abreast.NotSplitWarning) as caught:
        assert_same(*([model(x.clone()), model(x.clone())] for model in twins))
    (warning,) = [it for it in caught if it.category is abreast.NotSplitWarning]
    return str(warning.message)


def assert_divided(model, rows=8):
    twins = Twins(model)
    twins.step(lopsided(rows, 4), seed=0)
    assert twins.status.last_split_fraction > 0.9


def then_much_work(step):
    """The work after `step` has no weights, so nothing divides it again if it is gathered."""

    def forward(self, x):
        y = step(self.scale * x)
        for _ in range(5):
            y = y.sin()
        return y

    return Function(forward, scale=nn.Parameter(torch.ones(4)))


def line_of(function, offset=1):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def without_a_rule(x):
    return torch.renorm(x, 2, 0, 1.0)


def in_numpy(x):
    return torch.from_numpy(np.sort(x.detach().numpy()))


def under_vmap(x):
    return torch.vmap(torch.sin)(x)


def with_raw_memory(x):
    return torch.frombuffer(bytearray(ctypes.string_at(x.data_ptr(), x.nbytes)), dtype=x.dtype).view(x.shape)


def with_saved_tensor_hooks(x):
    with torch.autograd.graph.saved_tensors_hooks(lambda it: it.clone(), lambda it: it):
        return x.sin()


def with_forward_mode(x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(torch.autograd.forward_ad.make_dual(x, x).sin()).tangent


@pytest.mark.parametrize(
    ("step", "cause", "offset"),
    [
        (without_a_rule, "gathered for renorm", 1),
        (in_numpy, "gathered for numpy", 1),
        (under_vmap, "vmap", 1),
        (with_raw_memory, "gathered for data_ptr", 1),
        (with_saved_tensor_hooks, "saved-tensor hooks", 2),
        (with_forward_mode, "forward-mode AD", 1),
    ],
)
def test_rowwise_is_the_way_out_of(step, cause, offset):
    warning = warning_of(then_much_work(step))
    assert all(part in warning for part in (cause, line_of(step, offset), "abreast.rowwise("))
    assert_divided(then_much_work(abreast.rowwise(step)))


def test_rowwise_is_the_way_out_of_torchscript():
    scripted = torch.jit.script(without_a_rule)
    warning = warning_of(then_much_work(scripted))
    assert all(part in warning for part in ("TorchScript", "abreast.rowwise(function)", "abreast.rowwise(module)"))
    assert_divided(then_much_work(abreast.rowwise(scripted)))
    assert_divided(nn.Sequential(abreast.rowwise(then_much_work(scripted))))


def test_a_larger_batch_is_the_way_out_of_work_on_the_weights():
    def forward(self, x):
        return x @ (self.left @ self.right)

    model = Function(forward, left=nn.Parameter(torch.randn(4, 24)), right=nn.Parameter(torch.randn(24, 4)))
    warning = warning_of(model)
    assert all(part in warning for part in ("75% of the work", line_of(forward), "matmul", "Use a larger batch"))
    abreast.release(model)
    assert_divided(model, 256)


def test_work_on_the_weights_is_not_blamed_on_a_small_gather():
    def forward(self, x):
        return without_a_rule(x * 2) @ (self.left @ self.right).sin()

    warning = warning_of(Function(forward, left=nn.Buffer(torch.randn(4, 64)), right=nn.Buffer(torch.randn(64, 4))))
    assert f"{line_of(forward)}, matmul works on tensors that are not divided" in warning


def test_a_tensor_is_the_way_out_of_a_call_without_rows():
    twins = Twins(Function(lambda self, rows: self.net(torch.as_tensor(rows).view(-1, 1) * torch.ones(4)), net=mlp()))
    twins.step_whole("Pass the batch as tensors", 2.0)
    twins.step(torch.arange(8.0))


def test_dropping_a_lock_is_the_way_out_of_a_rowwise_function_that_cannot_be_sent():
    def locked(x):
        with lock:
            return x.cos()

    lock = threading.Lock()
    twins = Twins(Function(lambda self, x: self.net(abreast.rowwise(locked)(x)), net=mlp()))
    with pytest.warns(abreast.NotSplitWarning, match="cannot be pickled.*_thread.lock.*Keep locks"):
        twins.step(lopsided(8, 4))
    lock = contextlib.nullcontext()
    twins.step(lopsided(8, 4))


def test_out_dims_is_the_way_out_of_outputs_that_do_not_fit_together():
    def build():
        return Function(lambda self, x: self.net(x)[x[:, 0] > 0].T, net=mlp())

    x = lopsided(8, 4).abs() * torch.tensor([1, 1, -1, -1, 1, 1, 1, -1])[:, None]
    with pytest.warns(abreast.NotSplitWarning, match="did not fit together.*ran twice.*Give out_dims"):
        Twins(build(), verify=False).step(x, split=False)
    Twins(build(), verify=False, out_dims=1).step(x)
    Twins(build()).step(x)


def test_parallelizing_a_part_is_the_way_out_of_a_bypass():
    model = abreast.parallelize(nn.ModuleDict({"encoder": mlp()}), 2)
    with pytest.warns(abreast.NotSplitWarning, match=r"abreast.parallelize\(model.encoder\)"):
        model.encoder(lopsided(8, 4)).sum().backward()
    abreast.parallelize(model.encoder, 2)(lopsided(8, 4)).sum().backward()
    assert abreast.status(model.encoder).last_shares == (4, 4)


def edit_a_view(self, x):
    (y := self.net(x)).diagonal().zero_()
    return y


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.net(x.relu_()),
        lambda self, x: self.net(x * self.net[0].bias.data.clamp_(0, 1)[0]),
        edit_a_view,
    ],
    ids=["an argument", "a parameter", "a gathered view"],
)
def test_no_warning_is_needed_for_an_edit_of(forward):
    assert_divided(Function(forward, net=mlp()))


@pytest.mark.parametrize(
    "step", [lambda x: x + torch.tensor(np.random.randn(*x.shape)), lambda x: x[:, :, None].squeeze()]
)
def test_numpy_noise_and_squeeze_need_no_warning(step):
    assert_divided(then_much_work(step), rows=3)
