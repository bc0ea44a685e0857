"""Outputs share memory, and share or do not share a graph, as the plain model's do."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from tests.controller.support import (
    WIDTH,
    batch,
    each,
    gradients,
    like_plain,
    net,
    raised_by,
    step,
    steps,
    through_both,
)

ALIASES = {
    "itself": lambda h: h,
    "columns": lambda h: h[:, 1:4],
    "rows": lambda h: h[4:11],
    "last_row": lambda h: h[-1],
    "transpose": lambda h: h.T,
    "flat": lambda h: h.view(-1),
    "diagonal": lambda h: h.diagonal(),
    "view_of_a_view": lambda h: h.unflatten(1, (4, 4)).permute(2, 0, 1)[1],
    "detached": lambda h: h.detach(),
    "data": lambda h: h.data,
}


@each("alias", ALIASES)
@like_plain(also_on_three=True)
def test_an_edit_of_one_output_is_seen_in_its_alias_and_in_the_gradients(parallelize, alias):
    model = parallelize(net(lambda model, x: (y := through_both(model, x), alias(y))))
    y, other = model(batch())
    yield y is other, other.stride(), other.storage_offset()
    y /= 2
    yield y, other
    other += 1
    other *= 3
    yield y, other
    (y.sin().sum() + other.cos().sum()).backward()


@each("alias", ALIASES)
@like_plain
def test_an_output_may_alias_an_argument(parallelize, alias):
    model, leaf = parallelize(net(lambda model, x: (model.a(x + 1), alias(x)))), batch().requires_grad_()
    for x in batch(), leaf * 2:
        y, other = model(x)
        other *= 2
        yield other is x, x, other
        x += 1
        yield x, other
        (y.sin().sum() + other.cos().sum() + x.square().sum()).backward()
        yield leaf.grad


@pytest.mark.parametrize("with_grad", [False, True])
@each("alias", {name: ALIASES[name] for name in ("itself", "transpose", "last_row", "detached", "data")})
@like_plain
def test_an_output_may_alias_a_parameter(parallelize, alias, with_grad):
    model = parallelize(net(lambda model, x: (model.a(x), alias(model.a.weight))))
    with torch.set_grad_enabled(with_grad):
        y, other = model(batch())
    yield other is model.a.weight, other
    if with_grad:
        (y.sin().sum() + other.cos().sum()).backward()
        yield gradients(model)
    with torch.no_grad():
        other *= 2
        model.a.weight += 1
    yield other.detach(), steps(model, 1)


@like_plain
def test_overlapping_views_share_memory_when_their_base_is_not_returned(parallelize):
    model = parallelize(net(lambda model, x: ((y := model.a(x))[:, :10], y[2:, 6:])))
    left, right = model(batch())
    left.mul_(3)
    yield left, right
    right.sin().sum().backward()


@like_plain
def test_chunks_share_memory_and_refuse_edits_that_autograd_cannot_follow(parallelize):
    model = parallelize(net(lambda model, x: (y := model.a(x), *y.chunk(2, 1))))
    y, mean, spread = model(batch())
    yield raised_by(mean.add_, 1)
    (mean * spread.exp()).sum().backward()
    spread.detach().zero_()
    yield y


@like_plain
def test_outputs_that_are_only_equal_share_nothing(parallelize):
    model = parallelize(net(lambda model, x: (y := model.a(x), y.clone(), y + 0, x.clone())))
    outputs = model(x := batch())
    for number, output in enumerate(outputs):
        output += number
    yield outputs, x


@like_plain
def test_outputs_are_not_overwritten_by_later_calls(parallelize):
    model = parallelize(net())
    with torch.no_grad():
        yield [model(batch()) for _ in range(6)]


@like_plain
def test_an_edit_of_an_output_reaches_the_state_that_was_detached_from_it(parallelize):
    def forward(model, x):
        h = (model.a(x) + model.h).tanh()
        model.h = h.detach()
        return h

    model = parallelize(net(forward, h=0))
    for _ in range(3):
        yield (h := model(batch()))
        h.detach().clamp_(-0.1, 0.1)


@like_plain(also_on_three=True)
def test_views_of_one_cache_stay_together_over_calls(parallelize):
    def forward(model, x, position):
        if model.cache is None:
            model.cache = torch.zeros(2, len(x), 3, WIDTH)
            model.keys, model.values = model.cache
        model.keys[:, position], model.values[:, position] = model.a(x), model.b(x)
        return model.cache.sum((0, 2))

    model = parallelize(net(forward, cache=None))
    with torch.no_grad():
        outputs = [model(batch(), position) for position in range(3)]
    yield outputs, model.cache, model.keys, model.values


@like_plain
def test_a_view_taken_under_no_grad_may_be_stored(parallelize):
    def forward(model, x):
        y = model.a(x)
        with torch.no_grad():
            model.kept = y[:, :2]
        return y

    model = parallelize(net(forward))
    yield steps(model, 2), model.kept


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@like_plain
def test_outputs_without_grad_share_memory_too(parallelize, mode):
    model = parallelize(net(lambda model, x: (y := model.a(x), y[:, :2], x[-1], model.a.bias.expand_as(y))))
    with mode():
        outputs = model(x := batch())
        outputs[1].zero_()
        outputs[2].zero_()
    yield outputs, x, [output.is_inference() for output in outputs]


@like_plain
def test_a_leaf_made_in_a_hook_gets_its_gradient(parallelize):
    def cut(layer, args, output):
        leaves.append(output.detach().requires_grad_())
        return leaves[-1]

    leaves, model = [], net()
    model.a.register_forward_hook(cut)
    yield steps(parallelize(model), 2), leaves, [leaf.grad for leaf in leaves]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h * h

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


class Squaring(nn.Linear):
    def forward(self, x):
        return Square.apply(super().forward(x))


class Checkpointed(nn.Linear):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)


HEADS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "batch_norm": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)),
    "custom_function": lambda: Squaring(WIDTH, WIDTH),
    "checkpoint": lambda: Checkpointed(WIDTH, WIDTH),
}


@each("head", HEADS)
@like_plain(fraction=0.5, also_on_three=True)
def test_separate_heads_have_separate_backward_passes(parallelize, head):
    model = parallelize(net(lambda model, x: (model.a(x).tanh(), model.b(x).tanh()), a=head(), b=head()))
    for order in 1, -1:
        model.zero_grad()
        for output in model(batch())[::order]:
            output.square().sum().backward()
            yield gradients(model)


@each("head", HEADS)
@like_plain(fraction=0.5)
def test_one_head_may_be_trained_before_the_others_backward_pass(parallelize, head):
    model = parallelize(net(lambda model, x: (h := model.a(x).tanh(), model.b(h.detach())), a=head(), b=head()))
    for _ in range(2):
        for output, part in zip(model(batch()), (model.a, model.b), strict=True):
            output.sin().mean().backward()
            torch.optim.SGD(part.parameters(), 0.1).step()
            yield gradients(model)


@like_plain
def test_heads_on_one_trunk_need_the_graph_retained(parallelize):
    model = parallelize(net(lambda model, x: (model.b(h := model.a(x).tanh()), h.sin())))
    first, second = model(batch())
    first.sum().backward(retain_graph=True)
    yield gradients(model)
    second.sum().backward()
    yield gradients(model)
    yield raised_by(second.sum().backward)
    yield step(model, batch())


@like_plain
def test_backward_through_one_head_leaves_the_others_argument_alone(parallelize):
    model = parallelize(net(lambda model, x, y: (model.a(x), model.b(y))))
    leaves = [batch().requires_grad_() for _ in range(2)]
    for output in model(*(leaf.sin() for leaf in leaves)):
        output.square().sum().backward()
        yield [leaf.grad for leaf in leaves]
