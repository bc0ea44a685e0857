"""A checkpointed block runs as often as in the plain model, and gives its gradients."""

import functools

import pytest
import torch
from torch import nn
from torch.utils import checkpoint as checkpointing

import abreast
from tests.controller.support import (
    ROWS,
    WIDTH,
    assert_alike,
    assert_split,
    batch,
    gradients,
    like_plain,
    net,
    raised_by,
    step,
    steps,
    through_both,
)
from tests.support import loss_of

reentrant = functools.partial(checkpointing.checkpoint, use_reentrant=True)
non_reentrant = functools.partial(checkpointing.checkpoint, use_reentrant=False)


@pytest.fixture(params=[reentrant, non_reentrant], ids=["reentrant", "non_reentrant"])
def checkpoint(request):
    return request.param


def two_steps(model):
    inputs = [batch().requires_grad_() for _ in range(2)]
    return [step(model, x) for x in inputs], [x.grad for x in inputs]


@like_plain(also_on_three=True)
def test_a_block_runs_once_in_each_pass_on_the_whole_batch(parallelize, checkpoint):
    def forward(model, x):
        def block(h):
            runs.append((len(h), torch.is_grad_enabled(), h.sum().item()))
            return model.b(h.tanh()).tanh()

        return checkpoint(block, model.a(x))

    runs = []
    yield two_steps(parallelize(net(forward))), runs


@like_plain()
def test_a_block_may_make_calls_that_only_return_their_operand(parallelize):
    def forward(model, x):
        def block(h):
            h = nn.functional.dropout(model.b(h), 0.0).contiguous().to(h.dtype).double()
            return h[:, 1:].reshape(len(h), -1).type_as(h).tanh()

        return non_reentrant(block, model.a(x))

    yield two_steps(parallelize(net(forward)))


@like_plain(also_on_three=True)
def test_batch_norm_in_a_block_uses_and_updates_the_whole_batchs_statistics(parallelize, checkpoint):
    block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh(), nn.BatchNorm1d(WIDTH))
    yield two_steps(parallelize(net(lambda model, x: model.b(checkpoint(model.a, x)), a=block)))


def test_dropout_in_a_block_has_the_same_mask_in_both_passes(checkpoint, replicas):
    def forward(model, x, drop):
        h = checkpoint(lambda x: drop(model.a(x)).tanh(), x)
        return model.b(h), h.detach() != 0

    model, plain = abreast.parallelize(net(forward), replicas), net(forward)
    plain.load_state_dict(model.state_dict())
    masks = []
    for _ in range(2):
        x = batch().requires_grad_()
        y, mask = model(x, nn.Dropout(0.5))
        expected, _ = plain(x, functools.partial(torch.mul, mask * 2))
        for output in y, expected:
            loss_of(output).backward()
        assert_alike((y, gradients(model)), (expected, gradients(plain)))
        masks += mask.tolist()
    assert len(set(map(tuple, masks))) > 2 * ROWS - 3
    assert_split(model, replicas)


@like_plain
def test_noise_in_a_block_is_the_plain_models_in_both_passes(parallelize, checkpoint):
    def forward(model, x):
        return model.b(checkpoint(lambda x: (model.a(x) * torch.randn_like(x)).tanh(), x)) * torch.rand(len(x), 1)

    yield two_steps(parallelize(net(forward)))


@like_plain(also_on_three=True)
def test_a_block_may_close_over_activations(parallelize, checkpoint):
    def forward(model, x):
        gate, mask = model.a(x) + 1, x > x.mean(0)
        if checkpoint is reentrant:  # Its inner backward pass would free the graph of the gate.
            gate = gate.detach()
        return checkpoint(lambda x: (model.b(x * mask) * gate).tanh(), x), gate

    yield two_steps(parallelize(net(forward)))


@like_plain
def test_a_reentrant_blocks_backward_reaches_through_an_activation_in_its_closure(parallelize):
    def forward(model, x):
        gate = model.a(x)
        return reentrant(lambda x: (model.b(x) * gate).tanh(), x)

    yield two_steps(parallelize(net(forward)))


@like_plain
def test_a_block_may_take_and_give_several_values(parallelize, checkpoint):
    def forward(model, x):
        def block(h, scale, nothing, weight, mask):
            y = (h * mask @ weight * scale).tanh()
            return y, y.mean(0), y.argmax(1), h.sin(), "name"

        y, mean, best, _, name = checkpoint(block, model.a(x), 0.5, None, model.b.weight, x > 1)
        return y - mean / 2, best, name

    yield two_steps(parallelize(net(forward)))


@pytest.mark.parametrize("inner", [reentrant, non_reentrant], ids=["reentrant_inside", "non_reentrant_inside"])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@like_plain(also_on_three=True)
def test_blocks_may_be_nested(parallelize, checkpoint, inner):
    def forward(model, x):
        def outer(x):
            return model.b(inner(lambda h: model.norm(model.a(h)).tanh(), x.sin())).tanh()

        return checkpoint(outer, checkpoint(outer, x))

    yield two_steps(parallelize(net(forward, norm=nn.BatchNorm1d(WIDTH))))


@pytest.mark.only_on("shared", "gloo")  # A caller without rows cannot tell which calls save tensors.
@pytest.mark.parametrize("stops_early", [True, False])
@like_plain(also_on_three=True)
def test_the_second_run_stops_where_the_plain_models_does(parallelize, stops_early):
    def forward(model, x):
        def block(x):
            h = model.a(x).tanh()
            model.ends += 1
            return h + h.sum(0)

        with checkpointing.set_checkpoint_early_stop(stops_early):
            return model.b(non_reentrant(block, x))

    yield two_steps(model := parallelize(net(forward, ends=0))), model.ends


@like_plain
def test_a_block_may_hold_hooks_and_store_tensors(parallelize, checkpoint):
    def forward(model, x):
        def block(x):
            h = model.a(x)
            kept.append(h.detach())
            if h.requires_grad:
                h.register_hook(lambda gradient: kept.append(gradient) or gradient - gradient.mean(0))
            return h.tanh()

        return model.b(checkpoint(block, x))

    kept = []
    yield two_steps(parallelize(net(forward))), kept


@like_plain
def test_a_retained_graph_is_recomputed_for_each_backward_pass(parallelize, checkpoint):
    block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh())
    model = parallelize(net(lambda model, x: model.b(checkpoint(model.a, x)), a=block))
    y = model(x := batch().requires_grad_())
    for retain_graph in True, True, False:
        y.sin().sum().backward(retain_graph=retain_graph)
        yield x.grad, gradients(model), model.state_dict()
    yield raised_by(y.sum().backward)


def checkpointed(checkpoint):
    return net(lambda model, x: checkpoint(through_both, model, x))


@like_plain
def test_several_calls_may_come_before_one_backward_pass(parallelize, checkpoint):
    model, x = parallelize(checkpointed(checkpoint)), batch().requires_grad_()
    (model(model(x)).sin().sum() + model(x[:8]).cos().sum()).backward()
    yield x.grad


@like_plain(also_on_three=True)
def test_a_non_reentrant_block_has_second_derivatives(parallelize):
    model, x = parallelize(checkpointed(non_reentrant)), batch().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    slope.square().sum().backward()
    yield slope, x.grad


@like_plain
def test_forward_may_differentiate_a_non_reentrant_block(parallelize):
    def forward(model, x):
        y = non_reentrant(through_both, model, x)
        return y, torch.autograd.grad(y.sin().sum(), x, create_graph=True)

    yield two_steps(parallelize(net(forward)))


@like_plain
def test_forward_may_call_backward_through_a_block(parallelize, checkpoint):
    def forward(model, x):
        checkpoint(through_both, model, x).sin().sum().backward()
        return model.a(x)

    yield two_steps(parallelize(net(forward)))


@like_plain
def test_a_reentrant_block_refuses_autograd_grad(parallelize):
    model, x = parallelize(checkpointed(reentrant)), batch().requires_grad_()
    yield raised_by(torch.autograd.grad, model(x).sum(), x)
    yield two_steps(model)


@pytest.mark.parametrize("use_reentrant", [True, False])
@like_plain
def test_a_sequence_may_be_checkpointed_in_segments(parallelize, use_reentrant):
    def forward(model, x):
        return checkpointing.checkpoint_sequential(model.a, 3, x, use_reentrant=use_reentrant)

    layers = [layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    yield two_steps(parallelize(net(forward, a=nn.Sequential(*layers))))


@like_plain(also_on_three=True)
def test_a_checkpoint_around_the_model(parallelize):
    model, head = parallelize(net()), nn.Linear(WIDTH, 2)
    for _ in range(2):
        x = batch().requires_grad_()
        output = checkpointing.checkpoint(lambda x: head(model(x.sin())).tanh(), x, use_reentrant=False)
        loss_of(output).backward()
        yield output, x.grad, head.weight.grad


@like_plain
def test_offloading_around_the_model(parallelize):
    model = parallelize(net())
    with torch.autograd.graph.save_on_cpu():
        yield steps(model)
