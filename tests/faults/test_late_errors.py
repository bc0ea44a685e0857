"""The caller runs ahead of its workers, so it may hear of an error in their rows some lines later."""

import contextlib
import copy
import gc
import inspect
import os
import random
import re
import signal
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._engine import Engine
from abreast._transport.shared_memory.gradients import SharedGradientSum
from tests.controller.support import holdings
from tests.support import Function, Twins, assert_same, lopsided, loss_of, mlp, state_of

ROWS, WORDS = 6, 10


def tokens(bad_row=None, rows=ROWS):
    ids = torch.randint(WORDS, (rows, 3))
    if bad_row is not None:
        ids[bad_row, 1] = WORDS
    return ids


def look_up(model, ids):
    return F.embedding(ids, model.table)


def model_of(forward):
    members = {"table": nn.Parameter(torch.randn(WORDS, 4)), "first": nn.Linear(4, 4), "net": mlp()}
    return Function(forward, norm=nn.BatchNorm1d(3, track_running_stats=False), **members)


def warmed_up(forward, replicas=2):
    """A call that has been seen before is not waited for."""
    twins = Twins(model_of(forward), replicas)
    for _ in range(2):
        twins.step(tokens())
    return twins


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def with_a_hook(_, hidden):
    hidden.register_hook(lambda gradient: 2 * gradient)
    return hidden


SEQUELS = {
    "the end": lambda _, hidden: hidden,
    "a result that nothing needs": lambda model, _: model.first(torch.ones(ROWS, 4)),
    "more layers": lambda model, hidden: model.net(hidden),
    "BatchNorm": lambda model, hidden: model.norm(hidden),
    "a mean": lambda _, hidden: hidden - hidden.mean(0),
    "item": lambda _, hidden: hidden * hidden.sum().item(),
    "numpy": lambda _, hidden: hidden * hidden.detach().numpy().max(),
    "an edit": lambda _, hidden: hidden[:, 0].mul_(2),
    "a large input": lambda _, hidden: (hidden[:, :1, :1] * torch.ones(ROWS, 200, 200)).mean(1),
    "linalg": lambda _, hidden: torch.linalg.inv(hidden[..., :3] + 9 * torch.eye(3)),
    "rowwise": lambda _, hidden: abreast.rowwise(torch.tanh)(hidden),
    "a custom function": lambda _, hidden: Doubled.apply(hidden),
    "a hook": with_a_hook,
    "a checkpoint": lambda model, hidden: checkpoint(model.net, hidden, use_reentrant=False),
    "a reentrant checkpoint": lambda model, hidden: checkpoint(model.net, hidden, use_reentrant=True),
    "grad": lambda model, hidden: hidden + torch.autograd.grad(hidden.sum(), model.table, retain_graph=True)[0][0],
}


@pytest.mark.filterwarnings("ignore::abreast.NotSplitWarning")
@pytest.mark.parametrize("sequel", SEQUELS.values(), ids=SEQUELS)
@pytest.mark.sampled(8)
def test_a_bad_index_in_a_workers_rows_names_the_replica_and_the_line(sequel, replicas):
    twins = warmed_up(lambda model, ids: sequel(model, look_up(model, ids)), replicas)
    pids, line = twins.status.worker_pids, inspect.getsourcelines(look_up)[1] + 1
    for replica in range(1, replicas):
        place = rf"raised in replica {replica}( on node .*)?, at {re.escape(__file__)}:{line}\)"
        with pytest.raises(IndexError, match=place):
            twins.model(tokens(bad_row=ROWS // replicas * replica))
        assert_same(*map(state_of, twins))
        twins.step(tokens())
    assert twins.status.worker_pids == pids


def test_a_bad_index_in_a_models_first_call(replicas):
    twins = Twins(model_of(lambda model, ids: model.net(look_up(model, ids))), replicas)
    with pytest.raises(IndexError, match=f"replica {replicas - 1}"):
        twins.model(tokens(bad_row=-1))
    twins.step(tokens())


@pytest.mark.parametrize("later", [lambda hidden: hidden.view(7, -1), lambda _: 1 / 0], ids=["torch's", "Python's"])
def test_it_comes_before_an_error_at_a_later_line(later):
    twins = warmed_up(lambda model, ids, then=torch.tanh: then(look_up(model, ids)))
    with pytest.raises(IndexError, match="replica 1"):
        twins.model(tokens(bad_row=-1), later)
    twins.step(tokens())


@pytest.mark.parametrize("uses_the_rows", [False, True])
def test_a_handler_around_a_later_line_does_not_hide_it(uses_the_rows):
    def forward(model, ids):
        sound, hidden = model.first(ids[:, :1] * torch.ones(4)), look_up(model, ids)
        with contextlib.suppress(IndexError):
            hidden.sum().item()
        return model.net(hidden if uses_the_rows else sound)

    twins = warmed_up(forward)
    with pytest.raises(IndexError, match="replica 1"):
        twins.model(tokens(bad_row=-1))
    twins.step(tokens())


@pytest.mark.parametrize(
    "function", [torch.linalg.cholesky, torch.linalg.inv, torch.inverse, lambda it: torch.linalg.solve(it, it)]
)
def test_an_error_of_linalg_is_the_plain_models_and_may_be_caught_at_its_line(function, replicas):
    def forward(model, x, scales):
        hidden = model.first(x)
        try:
            result = function(torch.diag_embed((1 + hidden.sigmoid()) * scales))
        except torch.linalg.LinAlgError as error:
            result = str(error)
        return result, model.net(hidden)

    twins = Twins(model_of(forward), replicas)
    for row in None, None, -1, ROWS // 2, None, 0, -1:
        scales = torch.ones(ROWS, 1)
        if row is not None:
            scales[row] = 0
        result, _ = twins.step(lopsided(ROWS, 4), scales)
        assert isinstance(result, str) == (row is not None)


def test_what_was_computed_before_the_error_is_whole_and_what_came_after_raises():
    def forward(model, ids, kept=None):
        kept = {} if kept is None else kept
        kept["before"] = model.first(ids[:, :1] * torch.ones(4))
        kept["after"] = model.net(look_up(model, ids))
        return Doubled.apply(kept["after"])

    twins, ids, kept = warmed_up(forward), tokens(bad_row=-1), ({}, {})
    for model, own in zip(twins, kept, strict=True):
        with pytest.raises(IndexError):
            model(ids, own)
    assert_same(*(own["before"] for own in kept))
    with pytest.raises(abreast.WorkerError, match=r"rows were lost.*IndexError"):
        kept[0]["after"].sum()
    with contextlib.suppress(abreast.WorkerError):
        assert_same(
            *(torch.autograd.grad(it["before"].sum(), m.first.weight) for m, it in zip(twins, kept, strict=True))
        )
    twins.step(tokens())


def test_the_graph_of_an_earlier_call_survives_it():
    twins, good, bad = warmed_up(lambda model, ids: model.net(look_up(model, ids))), tokens(), tokens(bad_row=-1)

    def train(model):
        loss = loss_of(model(good))
        with pytest.raises(IndexError):
            model(bad)
        (loss + loss_of(model(good))).backward()

    twins.compare(train)


def test_an_edit_of_a_weight_before_that_graphs_backward_pass_still_raises():
    twins = warmed_up(lambda model, ids: model.net(look_up(model, ids)))
    for model in twins:
        loss = loss_of(model(tokens()))
        with pytest.raises(IndexError):
            model(tokens(bad_row=-1))
        model(tokens())
        with torch.no_grad():
            model.net[2].weight += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.only_on("shared", "gloo")
@pytest.mark.parametrize("use", [torch.sum, torch.Tensor.tolist, lambda it: it + 1, lambda it: it.detach().numpy()])
def test_a_tensor_whose_rows_died_with_a_worker_raises_and_the_model_does_not_keep_it(use):
    def forward(model, x, kept=None):
        model.state = model.first(x) + model.state.detach()
        if kept is not None:
            kept.append(model.state)
            os.kill(abreast.status(model).worker_pids[0], signal.SIGKILL)
        return model.net(model.state)

    twins, kept = Twins(Function(forward, first=nn.Linear(4, 4), net=mlp(), state=torch.zeros(ROWS, 4))), []
    twins.step(lopsided(ROWS, 4))
    with pytest.raises(abreast.WorkerError, match=r"replica 1 .* SIGKILL"):
        twins.model(lopsided(ROWS, 4), kept)
    assert kept[0].shape == (ROWS, 4)
    for attempt in (use, twins.model):
        with pytest.raises(abreast.WorkerError, match=r"rows were lost.*SIGKILL"):
            attempt(kept[0])
    twins.step(lopsided(ROWS, 4))


@pytest.mark.only_on("shared", "gloo")
def test_the_users_exception_is_not_replaced_by_a_workers_death():
    def forward(model, x, error=None):
        hidden = model.net(x)
        if error is not None:
            os.kill(abreast.status(model).worker_pids[0], signal.SIGKILL)
            raise error
        return hidden

    twins, error = Twins(Function(forward, net=mlp())), ValueError()
    with pytest.raises(ValueError) as caught:  # noqa: PT011
        twins.model(lopsided(ROWS, 4), error)
    assert caught.value is error
    twins.step(lopsided(ROWS, 4))


@pytest.mark.filterwarnings("ignore::abreast.NotSplitWarning")
@pytest.mark.slow
def test_the_replicas_hold_no_more_after_many_calls_of_which_some_have_failed():
    def forward(model, ids, sequel=None):
        return sequel(model, look_up(model, ids)) if sequel else abreast.rowwise(holdings)(ids)

    def mistake(_, hidden):
        return hidden.view(7, -1)

    twins, counts = Twins(model_of(forward)), []
    for _ in range(4):
        for sequel in (*SEQUELS.values(), mistake):
            for bad_row in None, 0, -1:
                with contextlib.suppress(IndexError, RuntimeError):
                    loss_of(twins.model(tokens(bad_row), sequel)).backward()
            with contextlib.suppress(RuntimeError):
                twins.model(tokens(), sequel)
        gc.collect()
        own = len(Engine.of(twins.model)._replicas.team().replica.registers)
        counts.append([own, *twins.model(tokens())[-1].tolist()])
    assert counts[1] == counts[2] == counts[3]


@pytest.mark.parametrize("bad_row", [0, -1])
def test_a_failed_call_keeps_nothing_alive_until_a_collection(bad_row):
    twins = warmed_up(lambda model, ids: model.norm(look_up(model, ids)))
    ids = tokens(bad_row)
    reference = weakref.ref(ids)
    gc.disable()
    try:
        with contextlib.suppress(IndexError):
            twins.model(ids)
        del ids
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore::abreast.NotSplitWarning")
@pytest.mark.parametrize("seed", [0, *(pytest.param(it, marks=pytest.mark.slow) for it in range(1, 4))])
@pytest.mark.sampled(1)
def test_training_among_random_failures_follows_the_plain_model(seed, replicas):
    def forward(model, ids, before, after):
        return before(model, model.first(ids[..., None] * torch.ones(4))), after(model, look_up(model, ids))

    twins, chance = Twins(model_of(forward), replicas), random.Random(seed)
    start = copy.deepcopy(twins.plain.state_dict())
    sequels = [it for name, it in SEQUELS.items() if name not in ("grad", "a large input")]
    for _ in range(60):
        rows, around = chance.choice([2, 5, ROWS]), chance.choices(sequels, k=2)
        if chance.random() < 0.5:
            twins.step(tokens(rows=rows), *around)
            for model in twins:  # Or the weights would grow without bound.
                model.load_state_dict(start)
        else:
            with pytest.raises(IndexError):
                twins.model(tokens(chance.randrange(rows), rows), *around)


@pytest.mark.only_on("shared")
@pytest.mark.own_workers
@pytest.mark.parametrize("failure", ["an error", "an exit"])
@pytest.mark.parametrize("method", ["_finish_lap", "collect"])
def test_a_worker_that_fails_at_the_end_of_the_gradient_sum_is_noticed_without_a_timeout(method, failure):
    def sabotage(x):
        def fail(*_):
            setattr(SharedGradientSum, method, usual)
            raise MemoryError("No room.") if failure == "an error" else os._exit(3)

        if os.getpid() == victim:
            usual = getattr(SharedGradientSum, method)
            setattr(SharedGradientSum, method, fail)
        return x

    twins = Twins(Function(lambda self, x: self.before(self.net(x)), net=mlp(), before=nn.Identity()), 3)
    twins.step(lopsided(6, 4))
    victim = twins.status.worker_pids[0]
    twins.model.before = Function(lambda self, x: abreast.rowwise(sabotage)(x))
    with pytest.raises(MemoryError if failure == "an error" else abreast.WorkerError):  # noqa: PT012
        for _ in range(2):  # After its last exchange, the worker's part is done.
            twins.model(lopsided(6, 4)).sum().backward()
    twins.model.before = nn.Identity()
    twins.step(lopsided(6, 4))
