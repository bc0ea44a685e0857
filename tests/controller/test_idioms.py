"""Unusual things that code does with an activation between two layers."""

import contextlib
import copy
import cProfile
import io
import multiprocessing.pool
import queue
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge, register_multi_grad_hook, saved_tensors_hooks
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.flop_counter import FlopCounterMode

import abreast
from tests.controller.support import WIDTH, assert_alike, assert_split, batch, each, like_plain, net, observe, steps

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")


@torch.library.custom_op("abreast_tests::centred", mutates_args=())
def centred(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy(force=True) - x.numpy(force=True).mean(0))


centred.register_autograd(lambda ctx, gradient: gradient - gradient.mean(0))


@torch.library.custom_op("abreast_tests::doubled_", mutates_args=["x"])
def doubled_(x: torch.Tensor) -> None:
    x.numpy()[:] *= 2


def within(context, action):
    with context:
        return action()


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def in_a_thread_pool(h):
    with multiprocessing.pool.ThreadPool(1) as pool:
        return pool.apply(torch.sin, (h,))


def through_a_queue(h):
    def serve():
        answers.put(questions.get(timeout=60).sin())

    questions, answers = queue.Queue(), queue.Queue()
    threading.Thread(target=serve).start()
    questions.put(h.cos())
    return answers.get(timeout=60)


def with_a_multi_grad_hook(model, h):
    register_multi_grad_hook([h, other := h.sin()], lambda gradients: model.seen.append(gradients))
    return other


def with_new_data(h):
    other = h.sin()
    other.data = other.data.round()
    return other


def halved_in_a_list(h):
    torch._foreach_mul_(parts := [h.sin(), h.cos()], 0.5)
    return sum(parts)


def into_a_given_tensor(h):
    torch.add(h.detach(), 1, out=(out := torch.empty(0)))
    return h * out


def resized(h):
    return h * h.detach().clone().resize_(len(h) * WIDTH).view_as(h)


def with_an_edited_array(model, h):
    scale = torch.from_numpy(array := np.ones(WIDTH))
    first = h.detach() * scale
    array[:] = 3
    return h + first + h.detach() * scale


def with_a_sum_of_slices(h):
    total = torch.zeros(len(h), WIDTH)
    for column in range(3):
        total[:, column] = h[:, column + 1].sin()
        total[:, : column + 1] += h[:, :1]
    return total


def by_an_edge(h):
    edge = get_gradient_edge(h)
    return h * torch.autograd.grad(h.sin().sum(), [GradientEdge(edge.node, edge.output_nr)], create_graph=True)[0]


IDIOMS = {
    "a weak reference": lambda model, h: weakref.ref(h)(),
    "a key of a dict": lambda model, h: {h: h.sin()}[h],
    "a shallow copy": lambda model, h: h * copy.copy(h.detach()),
    "saving and loading": lambda model, h: h * saved_and_loaded(h.detach()),
    "DLPack": lambda model, h: h * torch.from_dlpack(h.detach()),
    "NumPy's DLPack": lambda model, h: h * np.from_dlpack(h.detach()).max(),
    "new with a tensor": lambda model, h: h * h.new(h.detach()),
    "new_tensor": lambda model, h: h * h.new_tensor(h),
    "a list of its numbers": lambda model, h: h * torch.tensor([h[0, 0], h[-1, 1]]).sum(),
    "an edit of its Variable": lambda model, h: (torch.autograd.Variable(h.data).mul_(2), h)[1],
    "a parameter of it": lambda model, h: h * nn.Parameter(h.detach()),
    "a buffer of it": lambda model, h: h * nn.Buffer(h.detach()),
    "type": lambda model, h: h.type(h.type()).type(torch.FloatTensor).double(),
    "its offset": lambda model, h: h * h[3:, 2:].storage_offset(),
    "as_strided": lambda model, h: h + h.as_strided((len(h), 1), (1, 1), 3),
    "is_set_to": lambda model, h: h * h.is_set_to(h.detach()),
    "a custom operator": lambda model, h: centred(h),
    "an operator that edits": lambda model, h: (doubled_(other := h.detach().sin()), h * other)[1],
    "a nested tensor": lambda model, h: torch.nested.as_nested_tensor([*h]).to_padded_tensor(0),
    "a jagged tensor": lambda model, h: (
        torch.nested.nested_tensor_from_jagged(h, torch.tensor([0, 4, len(h)])).sin().values()
    ),
    "a sparse tensor": lambda model, h: h.relu().to_sparse().to_dense(),
    "a quantised tensor": lambda model, h: h * torch.quantize_per_tensor(h.float(), 1, 0, torch.qint8).dequantize(),
    "the meta device": lambda model, h: h * h.to("meta").sum(1).numel(),
    "a conjugate": lambda model, h: torch.complex(h, h.sin()).conj().imag,
    "cond": lambda model, h: torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,)),
    "flex attention": lambda model, h: h + flex_attention(*[h.detach().view(-1, 1, 1, WIDTH)] * 3).view_as(h),
    "a distribution": lambda model, h: torch.distributions.Normal(h, h.exp()).rsample(),
    "a categorical": lambda model, h: h * torch.distributions.Categorical(logits=h).sample()[:, None],
    "gumbel_softmax": lambda model, h: F.gumbel_softmax(h, hard=True),
    "rrelu": lambda model, h: F.rrelu(h, training=True),
    "inference mode": lambda model, h: h + within(torch.inference_mode(), lambda: h.sin()[:, :1]),
    "a default device": lambda model, h: within(torch.device("cpu"), lambda: h + torch.ones(len(h), 1)),
    "a counter of flops": lambda model, h: within(FlopCounterMode(display=False), h.sin),
    "saved-tensor hooks": lambda model, h: within(saved_tensors_hooks(torch.round, torch.neg), h.sin),
    "anomaly mode": lambda model, h: within(torch.autograd.detect_anomaly(), h.sin),
    "a profiler's range": lambda model, h: within(torch.profiler.record_function("range"), h.sin),
    "a forked generator": lambda model, h: within(torch.random.fork_rng([]), lambda: h * torch.rand_like(h)),
    "a pool of threads": lambda model, h: in_a_thread_pool(h),
    "a queue": lambda model, h: through_a_queue(h),
    "a hook on several tensors": with_a_multi_grad_hook,
    "new data": lambda model, h: with_new_data(h),
    "foreach": lambda model, h: halved_in_a_list(h),
    "out": lambda model, h: into_a_given_tensor(h),
    "resize_": lambda model, h: resized(h),
    "apply_": lambda model, h: h * h.detach().clone().apply_(abs),
    "an array that changes": with_an_edited_array,
    "slices of zeros": lambda model, h: with_a_sum_of_slices(h),
    "an edge": lambda model, h: by_an_edge(h),
    "a Jacobian": lambda model, h: h * torch.autograd.functional.jacobian(lambda it: it.sin().sum(), h, True),
    "a traced function": lambda model, h: torch.jit.trace(lambda it: it - it.mean(0), torch.ones(2, WIDTH))(h),
    "tracing with it": lambda model, h: torch.jit.trace(lambda it: it - it.mean(0), h, check_trace=False)(h),
    "a graph module": lambda model, h: torch.fx.symbolic_trace(model.b)(h),
    "the model itself": lambda model, h: h if len(h) == 5 else h + model(h[:5]).mean(),
    "assert_close": lambda model, h: (torch.testing.assert_close(h, h.clone()), h)[1],
    "an assertion": lambda model, h: (torch._assert_async(h.isfinite().all()), torch._check(len(h) > 1), h)[2],
}


@each("idiom", IDIOMS)
@like_plain(fraction=0.5, also_on_three=True)
def test_between_two_layers(parallelize, idiom):
    model = parallelize(net(lambda model, x: model.b(idiom(model, model.a(x))), seen=[]))
    yield steps(model, 2), model.seen


UNANNOUNCED = {
    "the old DLPack": lambda h: h * torch.from_dlpack(torch.utils.dlpack.to_dlpack(h.detach())),
    "the old constructor": lambda h: h * torch.Tensor(h.detach()),
    "a typed constructor": lambda h: torch.DoubleTensor(h.sin()) * torch.LongTensor(h.long()),
}


def started_again(idiom, around=contextlib.nullcontext):
    def program(parallelize):
        model = parallelize(net(lambda model, x: model.b(idiom(model.a(x)))))
        with around():
            yield steps(model)

    (expected, _, _), (found, (model,), (said,)) = observe(program), observe(program, 2)
    assert_alike(found, expected)
    assert "ran twice" in said
    return model


@each("idiom", UNANNOUNCED)
@pytest.mark.parametrize("around", [contextlib.nullcontext, cProfile.Profile])
def test_only_the_first_call_is_started_again_for(idiom, around):
    assert_split(started_again(idiom, around), whole_calls=1)


@pytest.mark.parametrize("is_started_in_forward", [False, True])
def test_only_the_first_call_is_started_again_under_a_debugger(is_started_in_forward):
    def idiom(h):
        sys.settrace(lambda *_: None)
        h = UNANNOUNCED["the old DLPack"](h)
        sys.settrace(None if is_started_in_forward else sys.gettrace())
        return h

    try:
        assert_split(started_again(idiom), whole_calls=1)
    finally:
        sys.settrace(None)


def test_calls_that_make_a_vectorized_backward_pass_run_whole():
    def idiom(h):
        return h * torch.autograd.functional.jacobian(lambda it: it.sin().sum(0), h, vectorize=True).sum(0)

    assert abreast.status(started_again(idiom)).split_calls == 0


@like_plain
def test_a_parallelized_model_within_another(parallelize):
    inner = parallelize(net())
    yield steps(inner, 1)
    yield steps(parallelize(net(lambda model, x: model.inner(model.a(x)), inner=inner)))


@like_plain
def test_a_forward_that_is_a_generator(parallelize):
    def forward(model, x):
        h = model.a(x)
        return (model.b(h * step) for step in range(2))

    outputs = list(parallelize(net(forward))(batch()))
    sum(outputs).sum().backward()
    yield outputs
