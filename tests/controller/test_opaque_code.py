"""Code that abreast cannot see into gets whole tensors, and the rest of the call is still split."""

import ctypes
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from tests.controller.support import (
    WIDTH,
    assert_alike,
    assert_split,
    batch,
    each,
    extension,
    like_plain,
    net,
    observe,
    step,
    steps,
    through_both,
)

pytestmark = pytest.mark.filterwarnings(r"ignore:.*torch\.jit.*deprecated")


def standardise(h: torch.Tensor) -> torch.Tensor:
    return (h - h.mean(0)).tanh() * h.size(0) / 10


def shift_in_place(h: torch.Tensor) -> torch.Tensor:
    return h.sub_(h.mean(0))


def multiply_all(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(tensors).prod(0).cumsum(0)


def by_dual_numbers(h):
    with forward_ad.dual_level():
        value, tangent = forward_ad.unpack_dual(standardise(forward_ad.make_dual(h, h.cos())))
    return value + tangent


def memory_of(tensor):
    """An array over the tensor's address, as a kernel gets it."""
    assert tensor.is_contiguous()
    doubles = (ctypes.c_double * tensor.numel()).from_address(tensor.data_ptr())
    return np.ctypeslib.as_array(doubles).reshape(tensor.shape)


class Kernel(torch.autograd.Function):
    """Allocates its results and fills them through their addresses, as the wrapper of a Triton kernel does."""

    @staticmethod
    def forward(ctx, h):
        h = h.contiguous()
        output = torch.empty_like(h)
        np.cumsum(np.sin(memory_of(h)), 0, out=memory_of(output))
        ctx.save_for_backward(h)
        return output

    @staticmethod
    def backward(ctx, gradient):
        (h,), gradient = ctx.saved_tensors, gradient.contiguous()
        result = torch.empty_like(h)
        np.multiply(np.cos(memory_of(h)), memory_of(gradient)[::-1].cumsum(0)[::-1], out=memory_of(result))
        return result


class KernelInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        memory_of(h)[-3:] *= 2
        ctx.mark_dirty(h)
        return h

    @staticmethod
    def backward(ctx, gradient):
        memory_of(result := gradient.clone(memory_format=torch.contiguous_format))[-3:] *= 2
        return result


class KernelOnlyInBackward(Kernel):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h.sin().cumsum(0)


def between_layers(opaque, **members):
    """A model that counts its runs, and has most of its work in layers before and after `opaque`."""

    def forward(model, x):
        model.runs += 1
        return through_both(model, opaque(through_both(model, x)))

    return net(forward, runs=0, **members)


OPAQUE = {
    "scripted_function": lambda: torch.jit.script(standardise),
    "scripted_edit": lambda: lambda h: torch.jit.script(shift_in_place)(h) + h,
    "scripted_function_of_a_list": lambda: lambda h: torch.jit.script(multiply_all)([h, h.sin()]),
    "traced_function": lambda: torch.jit.trace(lambda h: h.softmax(0), batch()),
    "vmap_over_rows": lambda: torch.vmap(lambda row: row.softmax(0) * row.sum()),
    "vmap_over_columns": lambda: torch.vmap(standardise, 1, 1),
    "vmap_with_a_closure": lambda: lambda h: torch.vmap(lambda row: row * h.mean(0))(h),
    "grad": lambda: torch.func.grad(lambda h: standardise(h).square().sum()),
    "jacrev": lambda: lambda h: torch.func.jacrev(lambda h: h.tanh().mean().square())(h),
    "jvp": lambda: lambda h: sum(torch.func.jvp(standardise, (h,), (h.cos(),))),
    "dual_numbers": lambda: by_dual_numbers,
    "kernel": lambda: Kernel.apply,
    "kernel_in_place": lambda: KernelInPlace.apply,
    "kernel_only_in_backward": lambda: KernelOnlyInBackward.apply,
    "address_outside_a_function": lambda: lambda h: h * memory_of(h)[-1].sum(),
}


@each("make", OPAQUE)
@like_plain(fraction=0.6, also_on_three=True)
def test_opaque_code_gets_whole_tensors_and_forward_runs_once(parallelize, make):
    model = parallelize(between_layers(make()))
    yield steps(model, 2), model.runs
    with torch.no_grad():
        output = model(batch(8))
    yield output, model.runs


@like_plain(fraction=0.5, also_on_three=True)
def test_a_scripted_submodule_keeps_its_gradients_and_statistics(parallelize):
    scripted = torch.jit.script(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh()))
    model = parallelize(between_layers(scripted, scripted=scripted))
    yield steps(model), model.runs


@like_plain(fraction=0.5)
def test_a_transform_may_call_one_of_the_models_layers(parallelize):
    layer = nn.Sequential(nn.Linear(WIDTH, 1), nn.Tanh())
    model = parallelize(between_layers(lambda h: torch.vmap(torch.func.jacrev(layer))(h)[:, 0], layer=layer))
    yield steps(model, 2), model.runs


@pytest.mark.parametrize("use_reentrant", [True, False])
@like_plain(fraction=0.6)
def test_a_kernel_may_run_inside_a_checkpoint(parallelize, use_reentrant):
    def block(h):
        return torch.utils.checkpoint.checkpoint(lambda h: Kernel.apply(h.tanh()), h, use_reentrant=use_reentrant)

    yield steps(model := parallelize(between_layers(block)), 2), model.runs


def reads_in_forward(h):
    return h * np.tanh(extension().weighted_sum(h) / 100)


class ReadsInAFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.factor = np.tanh(extension().weighted_sum(h) / 100)
        return h * ctx.factor

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor


@each("read", {"in_forward": reads_in_forward, "in_a_custom_function": lambda h: ReadsInAFunction.apply(h)})
@pytest.mark.sampled(1)
def test_a_c_extension_starts_at_most_one_call_again_with_the_state_put_back(read, replicas):
    def forward(model, x):
        starts.append(len(x))
        model.count += 1
        model.history = [*model.history, x.mean(0)]
        model.total += x.sum(0)
        h = model.norm(through_both(model, x)) + torch.randn_like(x) * np.random.random() * random.random()
        return through_both(model, read(h))

    def program(parallelize):
        state = {"count": 0, "history": [], "total": nn.Buffer(torch.zeros(WIDTH)), "norm": nn.BatchNorm1d(WIDTH)}
        model = parallelize(net(forward, **state))
        starts.clear()
        for rows in 13, 12, 11:
            yield step(model, batch(rows)), model.count, model.history

    starts = []
    expected, _, _ = observe(program)
    found, (model,), said = observe(program, replicas)
    assert_alike(found, expected)
    was_started_again = starts != [13, 12, 11]
    if was_started_again:
        assert starts == [13, 13, 12, 11]
        assert "twice" in said[0]
    assert len(said) == was_started_again
    assert_split(model, replicas, fraction=0.6, whole_calls=was_started_again)


@like_plain
def test_a_c_extension_reads_parameters_and_whatever_a_call_has_left_behind(parallelize):
    def forward(model, x):
        model.h = model.a(x) * np.tanh(extension().weighted_sum(model.a.weight))
        return model.b(model.h)

    model = parallelize(net(forward))
    y = model(batch())
    y.sin().sum().backward()
    yield [extension().weighted_sum(tensor) for tensor in (y, model.h, model.a.weight.grad)]
