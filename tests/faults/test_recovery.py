"""Faults that strike while much is under way: sums of large gradients, a backlog of instructions, other threads."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from tests.faults.test_late_errors import ROWS, look_up, model_of, tokens, warmed_up
from tests.support import Function, Twins, assert_same, lopsided, loss_of, mlp, state_of

locally = pytest.mark.only_on("shared", "gloo")


@abreast.rowwise
def trapped(hidden, marks):
    """Have the backward pass raise in the share that has a marked row."""
    hidden = hidden.clone()
    if marks.any():
        hidden.register_hook(lambda _: 1 / 0)
    return hidden


@pytest.mark.parametrize("depth", [0, 2, 4])
@pytest.mark.sampled(2)
def test_a_failed_backward_pass_leaves_large_accumulated_gradients_as_they_were(depth, replicas):
    def forward(model, x, marks):
        for index, layer in enumerate(model.layers):
            x = layer(x).tanh()
            x = trapped(x, marks) if index == depth else x
        return x

    layers = nn.ModuleList(nn.Linear(400, 400) for _ in range(5))
    twins, x, marks = Twins(Function(forward, layers=layers), replicas), lopsided(ROWS, 400), torch.zeros(ROWS)
    for row in 0, -1:
        twins.compare(lambda model: loss_of(model(x, marks)).backward())
        with pytest.raises(ZeroDivisionError):
            loss_of(twins.model(x, marks.index_fill(0, torch.tensor(row), 1))).backward()
        assert_same(*map(state_of, twins))
    twins.step(x, marks)


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fail):
        ctx.fail = fail
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.fail(gradient * 2), None


def in_a_hook(hidden, fail):
    hidden.register_hook(lambda gradient: fail(gradient * 2))
    return hidden


def in_a_second_run(use_reentrant):
    def place(hidden, fail):
        runs = iter([partial(fail, fails=False), fail])
        return checkpoint(lambda it: next(runs)(it.sin()).sin(), hidden, use_reentrant=use_reentrant)

    return place


def divide(tensor, fails=True):
    return tensor * (1 / (not fails))


def bad_index(tensor, fails=True):
    index = torch.zeros_like(tensor[:, :1], dtype=torch.long) + 99 * fails * (torch.arange(ROWS)[:, None] == ROWS - 1)
    return tensor + tensor.detach().gather(1, index)


@pytest.mark.parametrize(
    ("fail", "error", "text"),
    [(divide, ZeroDivisionError, "zero$"), (bad_index, RuntimeError, "out of bounds")],
    ids=["the user's", "a bad index"],
)
@pytest.mark.parametrize(
    "place",
    [in_a_hook, lambda *args: Failing.apply(*args), in_a_second_run(False), in_a_second_run(True)],
    ids=["hook", "custom function", "checkpoint", "reentrant checkpoint"],
)
def test_an_error_in_the_users_part_of_a_backward_pass(place, fail, error, text):
    def forward(model, x, fail=partial(fail, fails=False)):  # noqa: B008
        return model.net(place(model.first(x), fail))

    twins, x = Twins(model_of(forward)), lopsided(ROWS, 4)
    for _ in range(3):
        twins.step(x)
        for model in twins:
            model.zero_grad()
        with pytest.raises(error, match=text):
            loss_of(twins.model(x, fail)).backward()
        with pytest.raises(error):
            loss_of(twins.plain(x, fail)).backward()
        for ours, theirs in zip(*(model.parameters() for model in twins), strict=True):
            assert_same(theirs.grad if ours.grad is None else ours.grad, theirs.grad)
    twins.step(x)


def test_one_threads_error_is_not_anothers(replicas):
    twins = warmed_up(lambda model, ids: model.norm(model.net(look_up(model, ids))), replicas)
    batches = [tokens(bad_row) for bad_row in [None, -1, None, 0, None] * 8]

    def outcome(model, ids):
        with contextlib.suppress(IndexError):
            return torch.autograd.grad(loss_of(model(ids)), [model.table, *model.net.parameters()])

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(outcome, [twins.model] * len(batches), batches))
    assert_same(found, [outcome(twins.plain, it) for it in batches])
    assert twins.status.whole_calls == 0


def with_a_stopped_worker(then, **options):
    def forward(model, x, stops=False):
        hidden = model.net(x)
        if stops:
            os.kill(abreast.status(model).worker_pids[0], signal.SIGSTOP)
            then(hidden)
        return hidden

    twins = Twins(Function(forward, net=mlp()), **options)
    twins.step(lopsided(ROWS, 4))
    return twins


def compute_for_ever(hidden):
    while True:
        hidden = hidden.sin()


@locally
def test_a_stopped_worker_times_out_while_instructions_pile_up():
    twins = with_a_stopped_worker(compute_for_ever, timeout=1)
    with pytest.raises(abreast.WorkerError, match=r"replica 1 .* did not answer for 1 seconds"):
        twins.model(lopsided(ROWS, 4), stops=True)
    twins.step(lopsided(ROWS, 4))


@locally
def test_ctrl_c_in_the_users_code_does_not_wait_for_a_stopped_worker():
    twins = with_a_stopped_worker(lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as caught:
        twins.model(lopsided(ROWS, 4), stops=True)
    assert caught.value.__context__ is None
    twins.step(lopsided(ROWS, 4))


@pytest.mark.sampled(1)
def test_the_users_own_time_does_not_count(replicas):
    def forward(model, x):
        hidden = model.net(x)
        time.sleep(1.5)
        return hidden - hidden.mean(0)

    model = abreast.parallelize(Function(forward, net=mlp()), replicas, timeout=1)
    loss_of(model(lopsided(ROWS, 4))).backward()
    assert len(abreast.status(model).last_shares) == replicas
