"""Hooks of every kind fire as often as in the plain model, and see the whole batch."""

import collections

import pytest
import torch
from torch import nn
from torch.nn.modules import module as all_modules

from tests.controller.support import WIDTH, batch, gradients, like_plain, net, record, step, steps, through_both


def centred(tensors):
    return tuple(None if tensor is None else tensor - tensor.mean(0) for tensor in tensors)


@pytest.mark.parametrize("path", ["", "a", "b"], ids=["model", "first_layer", "last_layer"])
@like_plain(also_on_three=True)
def test_a_modules_backward_hooks_see_and_replace_whole_gradients(parallelize, path):
    def before(module, output_gradients):
        seen.append(record(("before", output_gradients)))
        return (output_gradients[0].flip(0),)

    def after(module, input_gradients, output_gradients):
        seen.append(record(("after", input_gradients, output_gradients)))
        return centred(input_gradients)

    seen, model, x = [], parallelize(net()), batch().requires_grad_()
    model.get_submodule(path).register_full_backward_pre_hook(before)
    model.get_submodule(path).register_full_backward_hook(after)
    yield [step(model, x) for _ in range(2)], x.grad, seen


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@like_plain
def test_a_backward_hook_fires_on_a_layer_whose_input_needs_no_gradient(parallelize):
    seen, model = [], net()
    model.a.register_full_backward_hook(lambda _, inputs, outputs: seen.append((inputs, outputs)))
    yield steps(parallelize(model), 2), seen


@like_plain
def test_hooks_collect_what_per_sample_gradients_need(parallelize):
    def combine(layer, _, output_gradients):
        layer.weight.per_sample = torch.einsum("no,ni->noi", output_gradients[0], layer.inputs.pop())

    model = net()
    model.b.inputs = []
    model.b.register_forward_hook(lambda layer, args, _: layer.inputs.append(args[0].detach()))
    model.b.register_full_backward_hook(combine)
    yield steps(parallelize(model), 2), model.b.weight.per_sample


@like_plain(also_on_three=True)
def test_hooks_on_all_modules_fire_once_for_each(parallelize):
    def note(kind):
        return lambda module, *tensors: seen.append(record((kind, type(module), tensors)))

    seen, model, x = [], parallelize(net()), batch().requires_grad_()
    with (
        all_modules.register_module_forward_pre_hook(note("before forward")),
        all_modules.register_module_forward_hook(note("after forward")),
        all_modules.register_module_forward_hook(lambda _, args, output: output - output.mean(0) / 2),
        all_modules.register_module_full_backward_pre_hook(note("before backward")),
        all_modules.register_module_full_backward_hook(note("after backward")),
    ):
        yield step(model, x), x.grad, seen
    yield step(model, x), len(seen)


@like_plain(also_on_three=True)
def test_a_hook_that_forward_puts_on_a_parameter_fires_once_with_the_total(parallelize):
    def clip(gradient):
        seen.append(gradient.clone())
        return gradient / gradient.norm()

    def forward(model, x):
        h = model.a(x)
        handles.append(model.a.weight.register_hook(clip))
        handles.append(model.a.bias.register_post_accumulate_grad_hook(lambda bias: totals.append(bias.grad + 0)))
        return model.a(h.tanh())

    seen, totals, handles, model = [], [], [], parallelize(net(forward))
    yield steps(model, 2), seen, totals
    for handle in handles:
        handle.remove()
    yield steps(model, 1), seen, totals


@like_plain
def test_a_hook_on_a_tensor_derived_from_a_parameter_sees_the_total(parallelize):
    def forward(model, x):
        weight = model.a.weight.tanh()
        weight.register_hook(lambda gradient: seen.append(gradient) or gradient.sign())
        return model.b(x @ weight)

    seen = []
    yield steps(parallelize(net(forward)), 2), seen


@like_plain
def test_a_hook_that_forward_puts_on_an_argument_sees_its_other_uses_too(parallelize):
    def forward(model, x):
        x.register_hook(lambda gradient: -gradient.flip(0))
        x.retain_grad()
        return model.a(x)

    leaf = batch().requires_grad_()
    x = leaf * 2
    (parallelize(net(forward))(x).sin().sum() + x.square().sum()).backward()
    yield leaf.grad, x.grad


@like_plain
def test_a_hook_on_a_returned_tensor_fires_once_for_its_uses_inside_and_outside(parallelize):
    def forward(model, x):
        h = model.a(x)
        h.register_hook(lambda gradient: seen.append(gradient) or gradient.tanh())
        return model.b(h), h

    seen = []
    yield steps(parallelize(net(forward)), 2), seen


@like_plain
def test_a_tensor_hook_reads_attributes_as_they_are_during_backward(parallelize):
    def forward(model, x):
        h = model.a(x)
        h.register_hook(lambda gradient: gradient * model.factor)
        return model.b(h)

    model = parallelize(net(forward, factor=1.0))
    for factor in -0.5, torch.randn(WIDTH), batch():
        y = model(batch())
        model.factor = factor
        y.sin().sum().backward()
        yield gradients(model)


@like_plain(also_on_three=True)
def test_tensor_hooks_of_several_calls_add_to_the_same_totals(parallelize):
    def forward(model, x):
        def note(gradient):
            model.count += 1
            model.last = gradient
            totals["importance"] += (gradient * h.detach()).abs().sum(0)

        h = model.a(x)
        h.register_hook(note)
        return model.b(h)

    totals, model = collections.defaultdict(float), parallelize(net(forward, count=0))
    for _ in range(2):
        (model(batch()).sin().sum() + model(batch(8)).cos().sum()).backward()
        yield model.count, model.last, totals, gradients(model)


@like_plain
def test_a_tensor_hook_may_be_removed_between_forward_and_backward(parallelize):
    def forward(model, x):
        h = model.a(x)
        return model.b(h), h.register_hook(torch.neg), h.register_hook(torch.tanh)

    y, first, _ = (model := parallelize(net(forward)))(batch())
    first.remove()
    y.sin().sum().backward()
    yield gradients(model)


@like_plain
def test_an_exception_in_a_backward_hook_is_the_users_own_and_the_next_step_works(parallelize):
    error = FloatingPointError("The gradient is too large.")

    def refuse(*_):
        raise error

    model = parallelize(net(lambda model, x: through_both(model, model.stem(x)), stem=nn.Linear(WIDTH, WIDTH)))
    with model.b.register_full_backward_pre_hook(refuse), pytest.raises(FloatingPointError) as caught:
        step(model, batch())
    assert caught.value is error
    yield gradients(model)
    yield steps(model, 1)
