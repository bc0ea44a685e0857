"""Each warning names the true cause, and following its advice gets the call split."""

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
    return x * (x.data_ptr() != 0)


def with_saved_tensor_hooks(x):
    with torch.autograd.graph.saved_tensors_hooks(lambda it: it.clone(), lambda it: it):
        return x.sin()


def with_forward_mode(x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(torch.autograd.forward_ad.make_dual(x, x).sin()).tangent


@pytest.mark.parametrize(
    ("step", "cause", "offset"),
    [
        (without_a_rule, "renorm needed the whole batch", 1),
        (in_numpy, "numpy needed the whole batch", 1),
        (under_vmap, "vmap", 1),
        (with_raw_memory, "reaches data_ptr", 1),
        (with_saved_tensor_hooks, "saved-tensor hooks", 2),
        (with_forward_mode, "forward-mode AD", 2),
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
    assert all(part in warning for part in ("repeats 75%", line_of(forward), "matmul", "Use a larger batch"))
    abreast.release(model)
    assert_divided(model, 256)


def test_a_copy_is_the_way_out_of_editing_an_argument():
    assert "work on a copy" in warning_of(Function(lambda self, x: self.net(x.relu_()), net=mlp()))
    assert_divided(Function(lambda self, x: self.net(x.clone().relu_()), net=mlp()))


def test_a_clone_is_the_way_out_of_editing_a_gathered_view():
    def forward(self, x):
        (y := self.net(x)).diagonal().zero_()
        return y

    assert "do not edit in place" in warning_of(Function(forward, net=mlp()))
    assert_divided(Function(lambda self, x: self.net(x) * (1 - torch.eye(len(x), 3)), net=mlp()))


def test_a_submodule_is_the_way_out_of_editing_a_parameter():
    model = Function(lambda self, x: self.net(x * self.scale.data.clamp_(0, 1)), net=mlp(), scale=nn.PReLU().weight)
    assert "parallelize a submodule" in warning_of(model)
    abreast.release(model)
    abreast.parallelize(model.net, 2)
    model(lopsided(8, 4))
    assert abreast.status(model.net).last_shares == (4, 4)


def test_an_argument_is_the_way_out_of_a_foreign_gradient():
    scale = torch.tensor(2.0, requires_grad=True)

    class Net(nn.Linear):
        def forward(self, x, own=None):
            return super().forward(x) * (scale if own is None else own)

    model = Net(4, 3)
    assert "Pass it as an argument" in warning_of(model)
    abreast.release(model)
    Twins(model).step(lopsided(8, 4), scale)


@pytest.mark.parametrize(
    "step", [lambda x: x + torch.tensor(np.random.randn(*x.shape)), lambda x: x[:, :, None].squeeze()]
)
def test_numpy_noise_and_squeeze_need_no_warning(step):
    assert_divided(then_much_work(step), rows=3)
