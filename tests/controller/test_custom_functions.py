"""A custom autograd function may take any of the forms that torch allows."""

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from tests.controller.support import (
    WIDTH,
    SavesItsInput,
    batch,
    each,
    gradients,
    like_plain,
    net,
    raised_by,
    record,
    step,
    steps,
)


class SavesItsOutput(Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(output := h.tanh())
        return output

    @staticmethod
    def backward(ctx, gradient):
        return (1 - ctx.saved_tensors[0] ** 2) * gradient


class SetsUpItsContext(Function):
    @staticmethod
    def forward(h, rate=0.5):
        return (h * rate).exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.rate = inputs[1]
        ctx.save_for_backward(output, None)

    @staticmethod
    def backward(ctx, gradient):
        output, _ = ctx.saved_tensors
        return gradient * output * ctx.rate, None


class KeepsAttributes(Function):
    @staticmethod
    def forward(ctx, h):
        ctx.mask, ctx.rows, ctx.more = h > h.mean(0), len(h), {"spread": [h.std(0)], "function": lambda t: t * 2}
        return h * ctx.mask

    @staticmethod
    def backward(ctx, gradient):
        return ctx.more["function"](gradient * ctx.mask) * ctx.more["spread"][0] / ctx.rows


class MixesRows(Function):
    @staticmethod
    def forward(ctx, h):
        return h.cumsum(0)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.flip(0).cumsum(0).flip(0)


class ReducesTheBatch(Function):
    @staticmethod
    def forward(ctx, h):
        ctx.shape = h.shape
        return h.mean(0)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.expand(ctx.shape) / ctx.shape[0]


class EditsItsInput(Function):
    @staticmethod
    def forward(ctx, h):
        ctx.mark_dirty(h)
        ctx.save_for_backward(h.tanh_())
        return h

    @staticmethod
    def backward(ctx, gradient):
        return (1 - ctx.saved_tensors[0] ** 2) * gradient


class ReturnsItsInput(Function):
    @staticmethod
    def forward(ctx, h):
        return h

    @staticmethod
    def backward(ctx, gradient):
        return -gradient / gradient.norm()


class ReturnsAView(ReturnsItsInput):
    @staticmethod
    def forward(ctx, h):
        return h.view_as(h)


class GivesNoGradient(Function):
    @staticmethod
    def forward(ctx, h):
        return h.round()

    @staticmethod
    def backward(ctx, gradient):
        return None


class DifferentiableOnce(SavesItsInput):
    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class UsesNumpy(Function):
    @staticmethod
    def forward(ctx, h):
        ctx.array = h.detach().numpy().copy()
        return torch.from_numpy(ctx.array**2)

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(2 * ctx.array * gradient.numpy())


class CallsOtherFunctions(Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return SavesItsOutput.apply(h)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * SavesItsOutput.apply(ctx.saved_tensors[0])


class DifferentiatesInBackward(Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h.softmax(0)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            h = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(h.softmax(0), h, gradient)


class DrawsInBackward(ReturnsAView):
    @staticmethod
    def backward(ctx, gradient):
        return gradient + torch.randn_like(gradient)


TWICE_DIFFERENTIABLE = [SavesItsInput, SavesItsOutput, SetsUpItsContext, MixesRows, EditsItsInput, CallsOtherFunctions]
OTHERS = [KeepsAttributes, ReducesTheBatch, ReturnsItsInput, ReturnsAView, GivesNoGradient, DifferentiableOnce]
OTHERS += [UsesNumpy, DifferentiatesInBackward, DrawsInBackward]


def by_name(functions):
    return {function.__name__: function for function in functions}


def around(function):
    return net(lambda model, x: model.b(function.apply(model.a(x)) + x))


@each("function", by_name(TWICE_DIFFERENTIABLE + OTHERS))
@like_plain(also_on_three=True)
def test_a_custom_function_between_layers_gives_the_plain_gradients(parallelize, function):
    model = parallelize(around(function))
    yield steps(model, 2)
    with torch.no_grad():
        output = model(batch())
    yield output


@each("function", by_name(TWICE_DIFFERENTIABLE + OTHERS))
@like_plain
def test_a_custom_functions_result_may_be_returned_and_differentiated_twice_over(parallelize, function):
    model = parallelize(net(lambda model, x: (function.apply(model.a(x)), model.b(x))))
    loss = sum(output.sin().sum() for output in model(batch()))
    for retain_graph in True, False:
        loss.backward(retain_graph=retain_graph)
        yield gradients(model)


@each("function", by_name(TWICE_DIFFERENTIABLE))
@like_plain
def test_a_custom_functions_backward_is_differentiable(parallelize, function):
    model, x = parallelize(around(function)), batch().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    slope.square().sum().backward()
    yield slope, x.grad


@like_plain
def test_a_function_that_is_differentiable_once_refuses_a_second_time(parallelize):
    model, x = parallelize(around(DifferentiableOnce)), batch().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    yield slope, raised_by(slope.square().sum().backward)
    yield steps(model, 1)


@like_plain
def test_a_function_that_marks_an_argument_dirty_returns_that_argument(parallelize):
    def forward(model, x):
        assert EditsItsInput.apply(x) is x
        return model.a(x)

    leaf = batch().requires_grad_()
    x = leaf * 2
    (parallelize(net(forward))(x).sin().sum() + x.sum()).backward()
    yield x, leaf.grad


@pytest.mark.parametrize("materializes", [True, False])
@like_plain(also_on_three=True)
def test_backward_gets_zeros_or_none_for_the_outputs_that_were_not_used(parallelize, materializes):
    class Several(Function):
        @staticmethod
        def forward(ctx, h):
            ctx.set_materialize_grads(materializes)
            ctx.mark_non_differentiable(signs := h.sign())
            return h * 2, h.sum(0), signs, h.argmax(1), "name", None

        @staticmethod
        def backward(ctx, doubled, summed, *others):
            seen.append(record((doubled, summed, others)))
            return (0 if doubled is None else doubled * 2) + (0 if summed is None else summed) + torch.zeros(x.shape)

    def forward(model, x):
        doubled, *others = Several.apply(model.a(x))
        model.needs_grad = [getattr(other, "requires_grad", None) for other in others]
        return model.b(doubled), *others

    seen, model, x = [], parallelize(net(forward)), batch()
    for used in [0], [1], [0, 1]:
        outputs = model(x)
        sum(outputs[index].sin().sum() for index in used).backward()
        yield outputs, model.needs_grad, gradients(model), seen


@pytest.mark.parametrize("frozen", ["nothing", "weight", "input"])
@like_plain(also_on_three=True)
def test_a_custom_layer_sums_its_weights_gradients_over_all_rows(parallelize, frozen):
    class Linear(Function):
        @staticmethod
        def forward(ctx, x, weight, bias, name):
            ctx.save_for_backward(x, weight)
            return x @ weight.T + bias

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            needs.append(ctx.needs_input_grad)
            of_weight = (gradient.T @ x).clamp(-1, 1) if ctx.needs_input_grad[1] else None
            return gradient @ weight, of_weight, gradient, None  # Autograd sums the bias's to its shape.

    needs, x = [], batch().requires_grad_(frozen != "input")
    model = parallelize(net(lambda model, x: model.b(Linear.apply(x, model.a.weight, model.a.bias, "a").tanh())))
    model.a.weight.requires_grad_(frozen != "weight")
    yield step(model, x), x.grad, needs


@like_plain
def test_a_custom_function_of_a_weight_gets_the_whole_batchs_gradient_once(parallelize):
    class Binarise(Function):
        @staticmethod
        def forward(ctx, weight):
            return weight.sign()

        @staticmethod
        def backward(ctx, gradient):
            seen.append(gradient)
            return gradient.clamp(-1, 1)

    seen = []
    yield steps(parallelize(net(lambda model, x: model.b(x @ Binarise.apply(model.a.weight)))), 2), seen


@like_plain
def test_a_custom_backward_may_write_to_a_buffer_and_to_a_gradient(parallelize):
    class Remember(Function):
        @staticmethod
        def forward(ctx, h, model):
            ctx.model = model
            ctx.save_for_backward(h)
            return h @ model.memory

        @staticmethod
        def backward(ctx, gradient):
            result = gradient @ ctx.model.memory.T
            ctx.model.memory.lerp_(ctx.saved_tensors[0].mean(0), 0.5)
            ctx.model.b.bias.grad = gradient.sum(0)
            return result, None

    model = net(lambda model, x: Remember.apply(model.a(x), model), memory=nn.Buffer(torch.randn(WIDTH, WIDTH)))
    yield steps(parallelize(model))


@like_plain
def test_forward_may_catch_a_custom_functions_exception(parallelize):
    class Unsupported(Function):
        @staticmethod
        def forward(ctx, h):
            raise NotImplementedError(f"No kernel for {h.sum():.3f}")

    def forward(model, x):
        h = model.a(x)
        return raised_by(Unsupported.apply, h).__name__, model.b(h)

    yield steps(parallelize(net(forward)), 2)


@like_plain
def test_a_custom_backward_that_returns_a_wrong_shape_raises(parallelize):
    class Wrong(ReturnsAView):
        @staticmethod
        def backward(ctx, gradient):
            return gradient[1:]

    model = parallelize(around(Wrong))
    yield raised_by(step, model, batch())
    model.function = around(SavesItsInput).function
    yield steps(model, 1)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


@like_plain
def test_under_a_profiler_that_records_shapes(parallelize):
    def forward(model, x):
        h = Doubled.apply(low := model.a(x))
        return model.b(torch.zeros(h.shape).add_(h)), low, low[:, 1:], h, low.detach(), h.median()

    model = parallelize(net(forward))
    with torch.profiler.profile(record_shapes=True, profile_memory=True):
        yield steps(model)
