"""Outputs that depend on each other have the plain model's gradients, for hooks, `retain_grad` and `autograd.grad`."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from abreast._program import tape
from tests.support import Function, Twins, lopsided, loss_of


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.2, 0.2))


def simple(self, x):
    features = (low := self.first(x).tanh()) + self.norm(self.second(low)).sin()
    return self.head(features).tanh(), features, low


def with_a_mean(self, x):
    mean = (low := self.first(x)).mean(0).exp()
    return self.head(low * mean).square().mean(), mean, low


def with_a_row(self, x):
    row = (low := self.first(x))[-1].sin()
    return self.head(low * row), row, low


def with_a_clipped_gradient(self, x):
    features = self.second(low := Clipped.apply(self.first(x))).tanh()
    return self.head(Clipped.apply(features) + low), features, low


def with_a_hook_inside(self, x):
    features = self.second(low := self.first(x)).tanh()
    features.register_hook(lambda gradient: gradient.clamp(-0.2, 0.2))
    return self.head(features), features, low


FORWARDS = [simple, with_a_mean, with_a_row, with_a_clipped_gradient, with_a_hook_inside]


def twins_of(forward, replicas=2, home="cpu", **options):
    layers = {"first": nn.Linear(4, 5), "second": nn.Linear(5, 5), "norm": nn.BatchNorm1d(5), "head": nn.Linear(5, 3)}
    return Twins(Function(forward, **layers).to(home), replicas, **options)


def reversal(logits, features, low):
    features.register_hook(torch.neg)
    loss_of(logits).backward()


def hooks_on_both(logits, features, low):
    seen = []
    features.register_hook(lambda gradient: seen.append(gradient) or gradient / gradient.norm())
    low.register_hook(lambda gradient: seen.append(gradient) or gradient.relu())
    loss_of((logits, features, low)).backward()
    return seen


def retained(logits, features, low):
    features.retain_grad()
    low.retain_grad()
    for _ in range(2):
        loss_of((logits, low)).backward(retain_graph=True)
    return features.grad, low.grad


def by_an_output(logits, features, low):
    return grad(loss_of((logits, features)), features, retain_graph=True), grad(loss_of(logits), [low, features])


def by_backward_with_inputs(logits, features, low):
    loss_of(logits).backward(inputs=[features])
    return features.grad


def against_the_flow(logits, features, low):
    features.register_hook(lambda gradient: 1 / 0)
    return grad(loss_of(low), [features, logits], allow_unused=True, retain_graph=True), loss_of(low).backward()


USES = [reversal, hooks_on_both, retained, by_an_output, by_backward_with_inputs, against_the_flow]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("forward", FORWARDS)
def test_first_order(forward, use):
    x = lopsided(7, 4)
    twins_of(forward, 3).compare(lambda model: use(*model(x)))


def path_length_penalty(logits, features, low):
    (slope,) = grad(loss_of(logits), features, create_graph=True)
    (slope.square().sum().sqrt() - 1).square().backward()
    return slope


def curvature(logits, features, low):
    slopes = grad(loss_of(logits), [features, low], create_graph=True)
    return grad(loss_of(slopes), [features, low])


def hooks_in_both_orders(logits, features, low):
    for output in (logits, features, low):
        output.register_hook(lambda gradient: 3 * gradient)
    (slope,) = grad(loss_of(logits), low, create_graph=True)
    loss_of((slope, features)).backward()


def third_order(logits, features, low):
    (slope,) = grad(loss_of(logits), low, create_graph=True)
    (bend,) = grad(loss_of(slope), features, create_graph=True)
    return grad(loss_of(bend), low)


@pytest.mark.parametrize("use", [path_length_penalty, curvature, hooks_in_both_orders, third_order])
@pytest.mark.parametrize("forward", [simple, with_a_mean, with_a_row])
def test_higher_orders(forward, use, replicas):
    twins, x = twins_of(forward, replicas), lopsided(7, 4)
    for model in twins:
        model.norm.eval()  # torch's own third derivative of it is wrong in training.
    twins.compare(lambda model: use(*model(x)))


def with_hooks_on_hidden_values(self, x):
    mean = (low := self.first(x)).mean(0).exp()
    mean.register_hook(lambda gradient: gradient / gradient.norm())
    (hidden := (low * mean).sin()).register_hook(lambda gradient: gradient.clamp_(-0.1, 0.1))
    return self.head(features := self.second(hidden).tanh()).tanh(), features, low


NOT_LINEAR = [with_a_hook_inside, with_a_clipped_gradient, with_hooks_on_hidden_values]


def loss_and_penalty(logits, features, low):
    (slope,) = grad(loss_of(logits), low, create_graph=True)
    for _ in range(2):
        (loss_of(logits) + slope.square().sum()).backward(retain_graph=True)


@pytest.mark.parametrize("use", [path_length_penalty, curvature, hooks_in_both_orders, loss_and_penalty])
@pytest.mark.parametrize("forward", NOT_LINEAR)
def test_a_second_order_through_code_that_is_not_linear(forward, use, replicas):
    x = lopsided(7, 4)
    twins_of(forward, replicas).compare(lambda model: use(*model(x)))


def third_order_of_both(logits, features, low):
    (slope,) = grad(loss_of(logits), low, create_graph=True)
    (bend,) = grad(loss_of((slope, logits)), low, create_graph=True)
    loss_of((bend, slope, logits)).backward()


@pytest.mark.parametrize("hook", [lambda it: it.mean(0) - 3 * it, lambda it: it.clamp(-0.1, 0.1)])
def test_a_third_order_goes_through_a_hook_on_a_tensor_that_has_died(hook):
    def forward(self, x):
        (hidden := self.second(low := self.first(x)).tanh()).register_hook(hook)
        return self.head(features := hidden.sin()), features, low

    x = lopsided(7, 4)
    twins_of(forward).compare(lambda model: third_order_of_both(*model(x)))


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x.detach(), layer
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.layer(x := ctx.x.detach().requires_grad_()).backward(gradient)
        return x.grad, None


def test_a_function_that_fills_gradients_itself_counts_each_part_once():
    def forward(self, x):
        low = Recomputed.apply(x, self.first)
        return self.head(features := self.second(low).tanh()), features, low

    x = lopsided(7, 4).requires_grad_()
    twins_of(forward).compare(lambda model: loss_and_penalty(*model(x)))


@pytest.mark.parametrize("use", [hooks_in_both_orders, third_order])
@pytest.mark.parametrize("forward", [with_a_mean, with_a_row])
def test_higher_orders_in_another_thread_than_forward(forward, use):
    """A GPU's hooks run in such a thread. Autograd orders nodes by their numbers, which each thread counts from 0."""

    def train(model):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(use, *model(x)).result()

    x = lopsided(7, 4)
    twins_of(forward).compare(train)


@pytest.mark.parametrize("use", USES)
def test_without_tracking(use):
    x = lopsided(7, 4)
    twins_of(simple, verify=False).compare(lambda model: use(*model(x)))


@pytest.mark.parametrize("reentrant", [True, False])
def test_through_a_checkpoint(reentrant):
    def forward(self, x):
        features = checkpoint(self.second, low := self.first(x), use_reentrant=reentrant)
        return checkpoint(self.head, features.sin(), use_reentrant=reentrant), features, low

    x = lopsided(7, 4)
    twins_of(forward).compare(lambda model: hooks_on_both(*model(x)))


def test_a_hook_outlives_its_tensor_and_an_edit_of_it():
    def train(model):
        logits, features, low = model(x)
        features.register_hook(torch.neg)
        low.register_hook(torch.relu)
        del features
        loss_of((logits, low.mul_(2))).backward()

    def forward(self, x):
        return self.head((features := (low := self.first(x)) * 2) + 1), features, low

    x = lopsided(7, 4)
    twins_of(forward).compare(train)


@pytest.mark.parametrize("keep", [lambda it: (it.retain_grad(), it)[1], lambda it: it.detach().requires_grad_()])
def test_a_stored_tensor_gets_the_gradient_that_forward_asks_for(keep):
    def forward(self, x):
        self.features = keep(self.first(x))
        return self.head(self.features)

    twins, x = twins_of(forward), lopsided(7, 4)
    for _ in range(2):
        twins.compare(lambda model: (loss_of(model(x)).backward(), model.features.grad))


def test_saliency_from_hidden_states():
    def saliency(model):
        output = model(tokens, labels=tokens, output_hidden_states=True)
        for state in output.hidden_states:
            state.retain_grad()
        output.loss.backward()
        return [state.grad for state in output.hidden_states]

    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    tokens = torch.randint(50, (5, 6))
    Twins(transformers.GPT2LMHeadModel(config).eval()).compare(saliency)


def test_a_backward_pass_that_observes_no_output_is_one_round_trip(monkeypatch):
    trips = []
    monkeypatch.setattr(tape, "backward", lambda *args, run=tape.backward: trips.append(1) or run(*args))
    model = twins_of(simple).model
    loss_of(model(lopsided(7, 4))).backward()
    grad(loss_of(model(lopsided(7, 4))), [*model.parameters()])
    assert len(trips) == 2


def test_the_outputs_and_the_graph_are_freed_without_the_garbage_collector():
    model, x = twins_of(simple).model, lopsided(7, 4)
    gc.disable()
    try:
        logits, features, low = model(x)
        (slope,) = grad(logits.sum(), features, create_graph=True)
        memory, call = weakref.ref(low.untyped_storage()), weakref.ref(logits.grad_fn.owners[0])
        del features, low
        assert memory() is None
        del logits, slope
        assert call() is None
    finally:
        gc.enable()
