import gc
import os
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from tests.support import Function, Twins, assert_same, assert_split_like_plain, lopsided, loss_of, mlp


def normalized_mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def two_heads():
    return Function(lambda self, x: (self.a(x), self.b(x)), a=mlp(), b=mlp(), unused=mlp())


def test_all_replicas_are_one_node_whose_inputs_are_the_parameters():
    model = abreast.parallelize(mlp(), 3)
    output = model(lopsided(6, 4))
    ((node, _),) = output.grad_fn.next_functions
    assert [id(edge.variable) for edge, _ in node.next_functions] == list(map(id, model.parameters()))


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.LBFGS])
def test_an_optimizer_made_beforehand_trains_to_the_plain_weights(optimizer, replicas):
    model, x = mlp(), lopsided(9, 4)
    optimizers = {model: optimizer(model.parameters(), lr=0.01)}
    twins = Twins(model, replicas)
    optimizers[twins.plain] = optimizer(twins.plain.parameters(), lr=0.01)

    def step(model):
        def closure():
            model.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss

        return optimizers[model].step(closure)

    for _ in range(3):
        twins.compare(step, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate(set_to_none, replicas):
    twins = Twins(normalized_mlp(), replicas)
    batches = [lopsided(rows, 4) for rows in (6, 7, 8, 9)]

    def accumulate(model):
        model.zero_grad(set_to_none)
        for batch in batches:
            loss_of(model(batch)).backward()

    twins.compare(accumulate)
    twins.compare(accumulate)


def test_gradients_that_the_user_keeps_are_never_overwritten():
    batches = [lopsided(6, 4) for _ in range(6)]
    Twins(mlp()).compare(lambda model: [torch.autograd.grad(loss_of(model(x)), [*model.parameters()]) for x in batches])


def test_several_forwards_go_backward_in_any_order(replicas):
    batches = [lopsided(rows, 4) for rows in (6, 2, 9)]

    def interleave(model):
        first, second, third = (loss_of(model(batch)) for batch in batches)
        second.backward()
        (first * third).backward()

    Twins(mlp(), replicas).compare(interleave)


def test_the_model_may_be_fed_its_own_output_and_sit_inside_another():
    outer = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    x = lopsided(6, 4)

    def gradients():
        return torch.autograd.grad(loss_of(outer[2](outer[1](outer[1](outer[0](x))))), [*outer.parameters()])

    expected = gradients()
    abreast.parallelize(outer[1], 2)
    assert_same(gradients(), expected)
    assert abreast.status(outer[1]).split_calls == 2


def test_a_second_backward_needs_retain_graph():
    twins, x = Twins(mlp()), lopsided(6, 4)

    def twice(model):
        loss = model(x).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            loss.backward()

    twins.compare(twice)


@pytest.mark.parametrize(("build", "order"), [(mlp, 2), (mlp, 3), (normalized_mlp, 2)])
def test_gradients_of_gradients(build, order, replicas):
    x = lopsided(7, 4)

    def penalize(model):
        leaf = x.clone().requires_grad_()
        total = term = loss_of(model(leaf))
        for _ in range(order - 1):
            of_input, of_weight = torch.autograd.grad(term, [leaf, model[0].weight], create_graph=True)
            term = of_input.square().mean() + of_weight.sin().mean()
            total = total + term
        total.backward()
        return leaf.grad

    Twins(build(), replicas).compare(penalize)


def test_the_third_derivative_of_batch_norm_is_the_true_one(replicas):
    """The oracle is BatchNorm written out, since torch's own layer is right only up to the second derivative."""

    def third_derivative(normalize):
        term = loss_of(normalize(leaf := x.clone().requires_grad_()))
        for _ in range(3):
            term = torch.autograd.grad(term, leaf, create_graph=True)[0].sin().sum()
        return term

    x, model = lopsided(7, 4), abreast.parallelize(nn.BatchNorm1d(4), replicas)
    expected = third_derivative(lambda x: (x - x.mean(0)) / (x.var(0, correction=0) + model.eps).sqrt())
    assert_same(third_derivative(model), expected)
    assert abreast.status(model).split_calls == 1


def test_a_vectorized_backward_pass_is_refused_with_a_way_out_that_works():
    twins, x = Twins(mlp()), lopsided(4, 4)
    with pytest.raises(RuntimeError, match="Leave out vectorize=True"):
        torch.autograd.functional.jacobian(twins.model, x, vectorize=True)
    twins.compare(lambda model: torch.autograd.functional.jacobian(model, x))
    with pytest.warns(abreast.NotSplitWarning):
        twins.compare(lambda model: torch.func.jacrev(model)(x), split=False)


def test_parameters_that_the_loss_does_not_reach_keep_no_gradient():
    twins, x = Twins(two_heads()), lopsided(6, 4)
    twins.compare(lambda model: loss_of(model(x)[1]).backward())
    assert [layer[0].weight.grad is None for layer in twins.model.children()] == [True, False, True]


def test_an_expert_that_only_one_share_uses_gets_its_gradient(replicas):
    def forward(self, x, choice):
        output = x.new_zeros(len(x), 3)
        for number, expert in enumerate(self.experts):
            if (chosen := choice == number).any():
                output[chosen] = expert(x[chosen])
        return output

    twins = Twins(Function(forward, experts=nn.ModuleList(mlp() for _ in range(4))), replicas)
    for choice in ([0, 0, 1, 1, 2, 2], [3, 3, 3, 3, 3, 0], [1, 2, 2, 2, 2, 2]):
        twins.step(lopsided(6, 4), torch.tensor(choice))


def test_parameter_hooks_fire_once_with_the_total_and_never_with_none():
    x = lopsided(6, 4)

    def observe(model):
        seen = []
        for layer in model.children():
            layer[0].weight.register_hook(lambda gradient: seen.append(gradient.clone()))
        loss_of(model(x)[0]).backward()
        return seen

    assert len(Twins(two_heads()).compare(observe)) == 1


def test_only_the_outputs_that_depend_on_something_trainable_require_grad():
    model = Function(lambda self, x: (self.a(x), self.b(x), x * 2, self.a(x).detach()), a=mlp(), b=mlp())
    model.b.requires_grad_(False)
    output = Twins(model).step(lopsided(6, 4))
    assert [tensor.requires_grad for tensor in output] == [True, False, False, False]


def test_an_output_may_be_edited_in_place():
    x = lopsided(6, 4)
    Twins(mlp()).compare(lambda model: loss_of(model(x).mul_(2).relu_()).backward())


def test_editing_a_parameter_before_backward_raises_exactly_where_the_plain_model_does():
    twins, x = Twins(mlp()), lopsided(6, 4)

    def edit(model):
        loss = loss_of(model(x))
        with torch.no_grad():
            model[2].weight.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        model.zero_grad()

        loss = loss_of(model(x))
        with torch.no_grad():
            model[2].bias.add_(1)  # No gradient depends on it.
        loss.backward()

    twins.compare(edit)


def test_a_graph_outlives_a_change_of_mode_and_of_structure():
    x = lopsided(6, 4)

    def outlive(model):
        loss = loss_of(model(x))
        model.requires_grad_(False).eval().append(nn.Tanh())
        frozen = model(x)
        model.requires_grad_(True)
        loss.backward()
        return frozen

    Twins(normalized_mlp()).compare(outlive)


def test_a_forward_never_followed_by_backward_frees_its_graph_in_every_replica(tmp_path):
    class Witness:
        def __init__(self, path):
            weakref.finalize(self, path.unlink)
            path.touch()

    class Mark(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.witness = Witness(tmp_path / str(os.getpid())) if len(x) > 5 else None
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    model = abreast.parallelize(
        Function(lambda self, x: abreast.rowwise(lambda y: Mark.apply(y))(self.net(x)), net=mlp()), 2
    )
    output = model(lopsided(13, 4))
    assert len(list(tmp_path.iterdir())) == 2
    gc.disable()
    try:
        del output
        model(lopsided(4, 4))
    finally:
        gc.enable()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_around_batch_norm_updates_it_twice_like_the_plain_model(reentrant, replicas):
    def forward(self, x):
        def inner(x):
            return checkpoint(self.net, x, use_reentrant=reentrant)

        return checkpoint(inner, self.first(x), use_reentrant=reentrant)

    twins = assert_split_like_plain(
        Function(forward, first=nn.Linear(4, 4), net=normalized_mlp()), lopsided(7, 4), devices=replicas
    )
    assert twins.model.net[1].num_batches_tracked > 2


def test_tied_weights(replicas):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Tanh(), nn.Linear(4, 9))
    model[2].weight = model[0].weight
    assert_split_like_plain(model, torch.randint(9, (7, 3)), devices=replicas)


def test_sparse_gradients_stay_sparse(replicas):
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 2))
    assert_split_like_plain(model, torch.randint(9, (7, 3)), devices=replicas)
    assert model[0].weight.grad.is_sparse


def test_complex_parameters():
    assert_split_like_plain(nn.Linear(4, 3, dtype=torch.complex128), torch.randn(7, 4, dtype=torch.complex128))


def test_large_gradients_are_summed_in_pieces(replicas):
    model = nn.Sequential(nn.Linear(4, 301), nn.Tanh(), nn.Linear(301, 203), nn.Tanh(), nn.Linear(203, 1))
    assert_split_like_plain(model, lopsided(7, 4), devices=replicas)


@pytest.mark.only_on("shared", "gloo")
def test_differentiating_for_the_input_alone_computes_no_weight_gradient():
    def products(action):
        with torch.profiler.profile() as profile:
            action()
        return sum(event.name == "aten::mm" for event in profile.events())

    twins, x = Twins(mlp()), lopsided(6, 4).requires_grad_()
    twins.compare(lambda model: torch.autograd.grad(loss_of(model(x)), x))
    assert products(lambda: torch.autograd.grad(twins.model(x).sum(), x)) == 2
    assert products(lambda: twins.model(x).sum().backward()) == 4
