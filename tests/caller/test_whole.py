"""Calls that cannot be split exactly: they give the plain result, and one warning that names the cause."""

import os
import random
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from tests.support import Function, Twins, assert_same, lopsided, loss_of, mlp

SCALE = 1.0


def of(function, **members):
    """A model that applies `function` to the output of a small net."""
    return Function(lambda self, x, *rest: function(self, self.net(x), *rest), net=mlp(), **members)


def zeroed(layer):
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class MixGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient - gradient.mean(0))


MIXING = {
    "centring": lambda self, y: y - y.mean(0),
    "in-batch negatives": lambda self, y: F.cross_entropy(y @ y.T, torch.arange(len(y))),
    "a softmax over the rows": lambda self, y: y.softmax(0),
    "a cumulative sum": lambda self, y: y.cumsum(0),
    "division by the number of rows": lambda self, y: y / len(y),
    "a mean plus a sum": lambda self, y: y.mean() + y.square().sum(),
    "a function of a mean": lambda self, y: y.square().mean().sqrt(),
    "a maximum": lambda self, y: y.max(),
    "a slight balance loss": lambda self, y: y.mean() + 1e-3 * y.softmax(1).mean(0).square().sum(),
    "a zero-initialised head": lambda self, y: self.head(y - y.mean(0)),
    "a backward pass": lambda self, y: MixGradient.apply(y),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("way", MIXING)
def test_a_model_that_mixes_rows_by(way, dtype):
    twins = Twins(of(MIXING[way], head=zeroed(nn.Linear(3, 3))).to(dtype))
    twins.step_whole("changes when the batch is split", lopsided(8, 4).to(dtype))


def test_without_the_rehearsal_such_a_model_would_be_wrong():
    with pytest.raises(AssertionError, match="not close"):
        Twins(of(MIXING["centring"]), verify=False).step(lopsided(8, 4))


def test_the_warning_names_the_model_the_output_and_the_users_line():
    model = abreast.parallelize(of(lambda self, y: {"loss": y.max()}), 2)
    message = r"Function ran whole on cpu: output\['loss'\] changes .* for 5 rows, but .* for shares of 3 and 2"
    with pytest.warns(abreast.NotSplitWarning, match=message) as caught:
        model(lopsided(8, 4))
    assert caught[0].filename == __file__


def test_shuffling_the_rows_at_random():
    model = abreast.parallelize(of(lambda self, y: y + y[torch.randperm(len(y))]), 2)
    with pytest.warns(abreast.NotSplitWarning, match="changes when the batch is split"):
        model(lopsided(8, 4))


HIDDEN_MEANS = {
    "a mask": lambda self, y, labels: (y * (labels > 0)).sum() / (labels > 0).sum().clamp(min=1),
    "a Python count": lambda self, y, labels: (y * (labels > 0)).sum() / int((labels > 0).sum()),
    "a selection": lambda self, y, labels: y[labels > 0].mean(),
    "a loss that is not pooled": lambda self, y, labels: F.cross_entropy(
        y, labels[:, 0], size_average=True, ignore_index=0
    ),
}


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize("way", HIDDEN_MEANS)
def test_a_masked_mean_whose_first_batch_has_no_padding(way):
    twins = Twins(of(HIDDEN_MEANS[way]))
    twins.step_whole("depends on the data", lopsided(8, 4), torch.randint(1, 3, (8, 3)))


def test_a_mean_over_a_random_mask():
    model = abreast.parallelize(of(lambda self, y: (y * (mask := torch.rand_like(y) < 0.75)).sum() / mask.sum()), 2)
    with pytest.warns(abreast.NotSplitWarning, match="depends on the data"):
        model(lopsided(8, 4))


def test_scaling_by_a_maximum_that_every_row_reaches():
    x = torch.rand(8, 4)
    x[:, 0] = 1
    Twins(Function(lambda self, x: self.net(x / x.max()), net=mlp())).step_whole("from all rows to each", x)


def test_the_same_arithmetic_within_each_row_is_split():
    def forward(self, y, mask):
        return torch.stack([(row / row.abs().max())[keep].mean() for row, keep in zip(y, mask, strict=True)]).mean()

    mask = torch.tensor([[1, 1, 0], [1, 1, 1], [0, 1, 1]] * 3).bool()
    Twins(of(forward)).step(lopsided(9, 4), mask)


def test_a_first_batch_of_identical_rows_vouches_for_nothing():
    twins = Twins(Function(lambda self, x: self.net(x - x.mean(0)), net=mlp()))
    twins.step(torch.full((8, 4), 2.0))
    twins.step_whole("changes when the batch is split", lopsided(8, 4))


@pytest.mark.parametrize("switch", [lambda model: model.train(), lambda model: setattr(model, "penalty", 0.1)])
def test_mixing_that_is_switched_on_later(switch):
    twins = Twins(of(lambda self, y: y - (self.training + self.penalty) * y.mean(0), penalty=0.0).eval())
    twins.step(lopsided(8, 4))
    for model in twins:
        switch(model)
    twins.step_whole("changes when the batch is split", lopsided(8, 4))


def test_a_spot_check_finds_mixing_that_only_later_data_brings_out():
    model = abreast.parallelize(Function(lambda self, x: (x.cumsum(0) if x.min() < 0 else x) @ torch.eye(4)), 2)
    model(torch.rand(8, 4))
    with pytest.warns(abreast.NotSplitWarning):
        outputs = [model(-torch.ones(8, 4)) for _ in range(20)]
    assert outputs[-1][-1, 0] == -8


def test_a_share_of_one_row_is_rehearsed_apart():
    twins = Twins(of(lambda self, y: y.squeeze().softmax(-1)))
    twins.step(lopsided(8, 4))
    twins.step_whole("output changes", lopsided(3, 4))
    twins.step(lopsided(8, 4))


def test_a_model_with_a_fixed_batch_size():
    twins = Twins(of(lambda self, y: y + self.state, state=nn.Buffer(lopsided(8, 3))))
    twins.step_whole("fails on 5 of the batch's rows", lopsided(8, 4))


def test_a_bad_batch_raises_the_plain_error_and_does_not_count_against_the_model():
    twins = Twins(mlp())
    for _ in range(3):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            twins.model(lopsided(8, 5))
    twins.step(lopsided(8, 4))


def test_a_graph_batch():
    def forward(self, nodes, edges):
        return torch.zeros(len(nodes), 3).index_add(0, edges[1], self.net(nodes)[edges[0]]).tanh()

    twins = Twins(Function(forward, net=mlp()))
    twins.step_whole("a share of the rows", lopsided(9, 4), torch.randint(9, (2, 14)))


@pytest.mark.parametrize("argument", [torch.Generator(), iter([1]), torch.eye(8).to_sparse()], ids=type)
def test_an_argument_that_cannot_be_sent(argument):
    model = abreast.parallelize(Function(lambda self, x, extra: self.net(x), net=mlp()), 2)
    with pytest.warns(abreast.NotSplitWarning, match="argument 'extra' is of"):
        model(lopsided(8, 4), extra=argument)


def test_a_mixing_model_is_not_split_on_an_argument_that_it_hardly_uses():
    twins = Twins(Function(lambda self, x, labels: (self.net(x - x.mean(0)), labels + 1), net=mlp()))
    twins.step_whole("changes when the batch is split", lopsided(8, 4), torch.arange(8))


def test_mixing_that_happens_only_if_two_arguments_have_the_same_size():
    def forward(self, x, other):
        return self.net(x + other.mean(0) if len(other) == len(x) else x)

    Twins(Function(forward, net=mlp())).step_whole("changes when the batch is split", lopsided(8, 4), lopsided(8, 4))


PADDED_ROWS = {
    "a mask": (lambda self, y, mask: (y * mask).sum(0) / mask.sum(0), torch.ones(8, 3)),
    "a padding token": (lambda self, y, ids: (y * (ids != 0)).sum(0) / (ids != 0).sum(0), torch.randint(1, 9, (8, 3))),
    "lengths": (lambda self, y, n: (y * n[:, None])[:, : int(n.max())].mean(1), torch.full((8,), 3)),
    "lengths in a list": (lambda self, y, n: (y * torch.tensor(n)[:, None])[:, : max(n)].mean(1), [3] * 8),
}


@pytest.mark.parametrize("way", PADDED_ROWS)
def test_mixing_that_only_padding_would_show_by(way):
    forward, argument = PADDED_ROWS[way]
    Twins(of(forward)).step_whole("changes when the batch is split", lopsided(8, 4), argument)


def test_a_routers_balance_loss():
    def forward(self, y):
        shares = F.one_hot(y.argmax(1), 3).double().mean(0)
        return y.square().mean() + 0.01 * (shares * y.softmax(1).mean(0)).sum()

    Twins(of(forward)).step_whole("changes when the batch is split", torch.randn(8, 4) * 9)


def test_no_tensor_among_the_arguments():
    Twins(Function(lambda self, n: self.net(torch.ones(n, 4)), net=mlp())).step_whole("no argument has a batch axis", 4)


def test_a_dict_with_a_key_for_each_row_as_output():
    Twins(of(lambda self, y: dict(enumerate(y)))).step_whole(
        "structure of the output depends on the rows", lopsided(8, 4)
    )


def test_outputs_that_stop_fitting_together_are_computed_again_whole():
    twins = Twins(Function(lambda self, x: self.net(x)[:, : 2 + (x[:, 0] > 50).any()], net=mlp()))
    twins.step(x := lopsided(8, 4))
    x[7, 0] = 99
    twins.step_whole("output", x)


def test_a_count_that_was_zero_when_rehearsed_is_not_taken_for_a_constant():
    twins = Twins(Function(lambda self, x: (self.net(x), (x[:, 0] > 50).sum()), net=mlp()))
    twins.step(x := lopsided(8, 4))
    x[[0, 7], 0] = 99
    assert twins.step(x)[1] == 2


def test_row_numbers_that_only_the_first_share_had_when_rehearsed():
    twins = Twins(Function(lambda self, x: (self.net(x), (x[:, 0] > 50).nonzero()), net=mlp()))
    x = lopsided(8, 4)
    x[0, 0] = 99
    twins.step(x)
    x[7, 0] = 99
    twins.step_whole("output[1] changes", x)


def test_replicas_that_reach_different_batch_norms_leave_no_trace():
    def forward(self, y, flag):
        return (self.first if flag.any() else self.second)(self.common(y))

    twins = Twins(of(forward, **{name: nn.BatchNorm1d(3) for name in ("common", "first", "second")}))
    twins.step(lopsided(8, 4), torch.tensor([1, 0, 0, 0, 0, 0, 0, 1]))
    with pytest.warns(abreast.NotSplitWarning, match="same BatchNorm layers"):
        twins.step(lopsided(8, 4), torch.tensor([1, 0, 0, 0, 0, 0, 0, 0]), split=False)
    twins.step(lopsided(8, 4), torch.tensor([1, 0, 0, 0, 0, 0, 0, 1]))


def test_an_embedding_with_max_norm():
    Twins(nn.Embedding(9, 4, max_norm=0.5)).step_whole("edits a parameter in place", torch.randint(9, (8,)))


def test_a_clamp_through_data_that_does_nothing_yet():
    twins = Twins(of(lambda self, y: y @ self.net[2].weight.data.clamp_(-9, 9)))
    twins.step_whole("edits a parameter in place", lopsided(8, 4))


def test_an_argument_edited_in_place():
    Twins(nn.Sequential(nn.ReLU(inplace=True), mlp())).step_whole("edits an argument", lopsided(8, 4) - 1)


@pytest.mark.parametrize(
    ("edit", "argument"),
    [
        (lambda items: items.append(1), lambda: [1, 2]),
        (lambda array: array.fill(0), lambda: np.ones(8)),
        (lambda targets: targets[0].update(seen=True), lambda: [{"row": row} for row in range(8)]),
        (lambda cache: setattr(cache, "length", 4), lambda: types.SimpleNamespace(length=0)),
    ],
)
def test_an_argument_edited_in_another_way(edit, argument):
    model, given, expected = abreast.parallelize(of(lambda self, y, extra: edit(extra) or y), 2), argument(), argument()
    with pytest.warns(abreast.NotSplitWarning, match="argument"):
        model(lopsided(8, 4), given)
    edit(expected)
    assert repr(given) == repr(expected)


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (lambda self, y: setattr(self, "kept", y.detach().std()), "self.kept"),
        (lambda self, y: setattr(self, "kept", len(y) ** 2), "self.kept"),
        (lambda self, y: self.average.lerp_(y.detach().var(0), 0.1), "self.average"),
        (lambda self, y: self.generator.random(), "self.generator"),
    ],
)
def test_what_forward_writes_to_the_model(write, name):
    members = {"kept": None, "average": nn.Buffer(torch.zeros(3)), "generator": random.Random(0)}
    twins = Twins(of(lambda self, y: (write(self, y), y)[1], **members))
    twins.step_whole(name, lopsided(8, 4))
    assert twins.model.generator.random() == twins.plain.generator.random()


def test_a_class_attribute_that_forward_counts_up():
    class Net(nn.Linear):
        calls = 0

        def forward(self, x):
            Net.calls += 1
            return super().forward(x)

    with pytest.warns(abreast.NotSplitWarning, match="writes to Net.calls"):
        abreast.parallelize(Net(4, 2), 2)(lopsided(8, 4))
    assert Net.calls == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_part():
    twins = Twins(mlp())
    for model in twins:
        model[2] = torch.jit.script(model[2])
    twins.step_whole("cannot be sent to another process", lopsided(8, 4))


def test_a_trainable_tensor_from_outside_the_model_gets_its_gradient():
    temperature = torch.tensor(2.0, requires_grad=True)

    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x) / temperature

    model, x = Net(4, 2), lopsided(8, 4)
    (expected,) = torch.autograd.grad(loss_of(model(x)), temperature)
    with pytest.warns(abreast.NotSplitWarning, match="neither an argument nor one of the model's parameters"):
        loss_of(abreast.parallelize(model, 2)(x)).backward()
    assert_same(temperature.grad, expected)


def test_a_hook_on_an_inner_layer_sees_the_whole_batch_until_it_is_removed():
    twins, seen = Twins(mlp()), []
    twins.step(lopsided(8, 4))
    hook = twins.model[1].register_forward_hook(lambda module, args, output: seen.append(len(output)))
    twins.step_whole("self.1 has a hook", lopsided(8, 4))
    hook.remove()
    twins.step(lopsided(8, 4))
    assert seen == [8, 8]


def test_a_hook_on_all_modules():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        Twins(mlp()).step_whole("a hook on all modules", lopsided(8, 4))


def test_an_attribute_that_cannot_be_sent_until_it_is_removed():
    twins = Twins(mlp())
    twins.model[0].lock = threading.Lock()
    twins.step_whole("self.0.lock cannot be sent to another process", lopsided(8, 4))
    del twins.model[0].lock
    twins.step(lopsided(8, 4))


class NeedsTheCaller(nn.Linear):
    def __setstate__(self, state):
        super().__setstate__(state)
        if os.getpid() != self.pid:
            raise ImportError("No such module here")


@pytest.mark.only_on("shared", "gloo")
def test_a_model_that_a_worker_cannot_unpickle():
    model = NeedsTheCaller(4, 2)
    model.pid = os.getpid()
    Twins(model).step_whole("ImportError: No such module here", lopsided(8, 4))


class ReadsAGlobal(nn.Linear):
    def forward(self, x):
        return super().forward(x) * SCALE


def test_a_changed_global_of_an_imported_module(monkeypatch):
    twins = Twins(ReadsAGlobal(4, 2))
    twins.step(lopsided(8, 4))
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    twins.step_whole("changes when the batch is split", lopsided(8, 4))


TRANSFORMS = {
    "vmap": lambda model, x: torch.vmap(model)(x.view(2, 4, 4)),
    "vmap or jvp": lambda model, x: torch.func.jvp(model, (x,), (x,)),
    "torch.jit.trace": lambda model, x: torch.jit.trace(model, x, check_trace=False)(x[:3]),
    "saved-tensor hooks": lambda model, x: loss_of(checkpoint(model, x, use_reentrant=False)).backward(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_call_under(transform):
    x = lopsided(8, 4)
    with pytest.warns(abreast.NotSplitWarning, match=transform.split()[0]):
        Twins(mlp()).compare(lambda model: TRANSFORMS[transform](model, x), split=False)
