"""These test what the distributed transport sends, and when. The other suites test its results, with --replicas-on."""

import os
import signal

import psutil
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._transport.distributed.gradients import BucketedGradientSum
from abreast._transport.distributed.parameters import Chunk
from abreast._workers.pool import WorkerPool
from tests.support import Function, Twins, assert_same, lopsided, loss_of, mlp

pytestmark = pytest.mark.only_on("gloo", "ray")
WIDE = 400
"""A square weight of this size is a bucket of its own."""


@pytest.fixture
def broadcast(monkeypatch):
    """The sizes of the chunks of parameters that the caller sends."""
    sizes = []

    def counted(self, broadcast, send=Chunk.send):
        sizes.append(self.location.size)
        send(self, broadcast)

    monkeypatch.setattr(Chunk, "send", counted)
    return sizes


def layers(count=3):
    return nn.Sequential(nn.Linear(4, WIDE), *(nn.Linear(WIDE, WIDE) for _ in range(count)), nn.Linear(WIDE, 2))


def test_frozen_parameters_travel_again_only_if_they_have_changed(broadcast):
    twins = Twins(layers(1))
    frozen = [model[1].requires_grad_(False).weight for model in twins]

    def bytes_after(edit):
        broadcast.clear()
        for model, weight in zip(twins, frozen, strict=True):
            edit(model, weight.data)
        twins.step(lopsided(6, 4))
        return sum(broadcast)

    assert bytes_after(lambda *_: None) > frozen[0].nbytes
    assert 0 < bytes_after(lambda *_: None) < frozen[0].nbytes / 10
    assert bytes_after(lambda model, _: model.append(nn.Tanh())) < frozen[0].nbytes / 10
    assert bytes_after(lambda _, data: data[-1, -1].add_(1e-6)) > frozen[0].nbytes
    assert bytes_after(lambda _, data: data.copy_(data.flip(0))) > frozen[0].nbytes


def test_parameters_go_down_in_chunks_and_not_at_all_between_evaluations(broadcast):
    twins = Twins(nn.Sequential(nn.Linear(4, 300), *(nn.Linear(300, 300) for _ in range(16))))
    with torch.no_grad():
        for _ in range(3):
            twins.compare(lambda model: model(torch.ones(6, 4)))
    assert len(broadcast) == 2
    assert max(broadcast) == 8 << 20


def test_a_backward_pass_sees_a_write_through_data_as_the_plain_model_does():
    def step(model):
        loss = loss_of(model(x))
        model[2].weight.data.neg_()
        loss.backward()

    twins, x = Twins(mlp()), lopsided(6, 4)
    for _ in range(2):
        twins.compare(step)


@pytest.mark.only_on("gloo")
def test_gradients_go_up_while_the_backward_pass_is_running_despite_an_unused_layer(monkeypatch):
    def counted(self, flat, reduce=BucketedGradientSum._start_reduction):
        is_on_tape.append("AccumulateGrad" in torch._C._current_autograd_node().name())
        reduce(self, flat)

    is_on_tape = []
    monkeypatch.setattr(BucketedGradientSum, "_start_reduction", counted)
    twins = Twins(Function(lambda self, x: self.net(x), net=layers(), unused=nn.Linear(WIDE, WIDE)))
    for _ in range(2):
        is_on_tape.clear()
        twins.step(lopsided(12, 4))
        assert is_on_tape == [True] * 3 + [False]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_buckets_with_unused_repeated_sparse_and_mixed_gradients(replicas):
    def forward(self, x, words):
        hidden = self.net[0](x) + self.words(words) + nn.functional.embedding(words, self.net[3].weight, sparse=True)
        for _ in range(2):
            hidden = checkpoint(self.net[1], hidden, use_reentrant=True)
        hidden = hidden.index_put((words == 0,), self.net[2](hidden[words == 0])) if (words == 0).any() else hidden
        return hidden * (self.turn * self.turn).real / WIDE

    turn = nn.Parameter(torch.randn(WIDE, dtype=torch.complex128))
    twins = Twins(Function(forward, net=layers(), words=nn.Embedding(5, WIDE, sparse=True), turn=turn), replicas)
    for words in ([0, 1, 2, 3, 4, 1, 0], [1, 1, 2, 3, 4, 4, 0], [1, 2, 3, 4], [3, 0]):
        twins.step(lopsided(len(words), 4), torch.tensor(words))


def test_buckets_to_second_order(replicas):
    def penalised(model):
        slopes = torch.autograd.grad(loss_of(model(x)), [*model.parameters()], create_graph=True)
        sum(slope.square().sum() for slope in slopes).backward()

    x = lopsided(7, 4) / 10
    Twins(layers(2), replicas).compare(penalised)


def test_a_gradient_that_autograd_made_of_other_memory_is_not_summed_in_place():
    def forward(self, x):
        return x * 2, self.first.view(-1) + self.second.view(-1)

    first, second = (nn.Parameter(torch.randn(WIDE, WIDE)) for _ in range(2))
    twins = Twins(Function(forward, first=first, second=second), verify=False, out_dims=(0, "sum"))
    seed = torch.randn(WIDE * WIDE)
    before = seed.clone()
    twins.model(lopsided(6, 4))[1].backward(seed)
    assert_same([seed, first.grad.view(-1), second.grad.view(-1)], [before, before * 2, before * 2])


@pytest.mark.parametrize("culprit", [0, 1, 2])
@pytest.mark.slow
def test_running_out_of_memory_between_two_buckets_is_an_ordinary_exception(culprit):
    def forward(self, x):
        return self.net[3:](abreast.rowwise(hooked)(self.net[:3](x), x))

    def hooked(hidden, x):
        hidden = hidden.clone()
        if x.isinf().any():
            hidden.register_hook(lambda _: torch.empty(1 << 60, dtype=torch.uint8))
        return hidden

    twins = Twins(Function(forward, net=layers()), 3)
    twins.step(lopsided(6, 4))
    twins.model.zero_grad()
    with pytest.raises(RuntimeError, match=f"allocate.*replica {culprit}" if culprit else "allocate"):
        twins.model(lopsided(6, 4).index_fill(0, torch.tensor(2 * culprit), torch.inf)).sum().backward()
    assert all(parameter.grad is None for parameter in twins.model.parameters())
    twins.step(lopsided(6, 4))


@pytest.mark.own_workers
@pytest.mark.slow
def test_the_timeout_names_the_stuck_replica_and_not_one_that_waits_for_it_in_a_broadcast(monkeypatch):
    monkeypatch.setattr("abreast._workers.fork_client.is_stopped", lambda _: False)
    twins = Twins(layers(), 4, timeout=3)
    twins.step(lopsided(8, 4))
    os.kill(twins.status.worker_pids[-2], signal.SIGSTOP)
    with pytest.raises(abreast.WorkerError, match=r"^replica 2 .*\) did not answer"):
        twins.step(lopsided(8, 4))


def test_the_default_group_is_the_users_and_nothing_listens_beyond_loopback():
    twins = Twins(mlp())
    twins.step(lopsided(6, 4))
    assert not torch.distributed.is_initialized()
    for pid in (os.getpid(), *twins.status.worker_pids):
        listening = {it.laddr.ip for it in psutil.Process(pid).net_connections() if it.status == psutil.CONN_LISTEN}
        assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}


def test_a_worker_that_waits_in_an_exchange_may_be_sent_frees_before_it_is_cancelled(monkeypatch):
    def cancel_after_a_free(pool, serial):
        pool.send([-1])
        return cancel(pool, serial)

    twins, cancel = Twins(nn.Embedding(5, 4), 3), WorkerPool.cancel
    for _ in range(2):
        twins.step(torch.arange(6) % 5)
    pids = twins.status.worker_pids
    monkeypatch.setattr(WorkerPool, "cancel", cancel_after_a_free)
    with pytest.raises(IndexError):
        twins.model(torch.arange(6))
    twins.step(torch.arange(6) % 5)
    assert twins.status.worker_pids == pids
