"""Another thread's random numbers never come twice, whatever abreast has to do twice, and its writes stay."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

import abreast
from abreast._controller.rehearsal import Rehearsal
from abreast._system.other_threads import OtherThreads
from tests.controller.support import WIDTH, assert_split, batch, each, net, next_draws, seed, through_both
from tests.support import Function, assert_same, wait_until

pytestmark = pytest.mark.only_on("shared")


class Loader:
    """A thread that was there before the call, and draws from every generator when it is told to."""

    def __init__(self):
        self.drawn, self._requests, self._answers = [], threading.Semaphore(0), threading.Semaphore(0)
        self.task = lambda: self.drawn.extend(map(float, next_draws()))
        self.thread = threading.Thread(target=self._serve, daemon=True)
        self.thread.start()

    def _serve(self):
        while self._requests.acquire() and self.task is not None:
            self.task()
            self._answers.release()

    def run_once(self):
        self._requests.release()
        assert self._answers.acquire(timeout=30)

    def assert_nothing_comes_again(self):
        assert self.drawn
        for _ in range(1000):
            self.run_once()
        assert len(set(self.drawn)) == len(self.drawn)

    def stop(self):
        self.task = None
        self._requests.release()
        self.thread.join()


@pytest.fixture
def loader():
    def are_all_waiting():
        others = OtherThreads()
        time.sleep(0.1)
        return not others.have_run()

    loader = Loader()
    wait_until(are_all_waiting)
    yield loader
    loader.stop()


def with_noise(h):
    return h + torch.randn_like(h) * np.random.random() * random.random()


def escaping(before):
    """A model whose first call is started again."""

    def forward(model, x):
        before()
        return model.b(torch.Tensor(with_noise(model.a(x))))

    return net(forward)


def test_a_call_that_is_started_again_while_another_thread_draws(loader):
    model = abreast.parallelize(escaping(loader.run_once), 2)
    with pytest.warns(abreast.NotSplitWarning, match="drew new random numbers, since another thread was running"):
        model(batch())
    loader.assert_nothing_comes_again()
    model(batch())
    assert_split(model, fraction=0.4, whole_calls=1)


@pytest.mark.parametrize("other", ["waits", "shows progress", "is started by the call"])
def test_a_call_that_is_started_again_draws_as_the_plain_model_if_the_other_thread(other, loader, monkeypatch):
    def in_a_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(next_draws).result()

    def wait_for_the_monitor():
        woken = tqdm.monitor.woken
        wait_until(lambda: tqdm.monitor.woken != woken)

    monkeypatch.setattr(tqdm, "monitor", None)
    monkeypatch.setattr(tqdm, "monitor_interval", 0.01)
    before = {"waits": tuple, "shows progress": wait_for_the_monitor, "is started by the call": in_a_thread}[other]
    results = []
    with tqdm(disable=False, leave=False):
        for is_split in (True, False):
            seed()
            model = escaping(before)
            if is_split:
                with pytest.warns(abreast.NotSplitWarning, match="ran twice[.]"):
                    results.append((abreast.parallelize(model, 2)(batch()), next_draws()))
            else:
                results.append((model(batch()), next_draws()))
    tqdm.monitor.exit()
    assert_same(*results)


DRAWS = {
    "noise": lambda h: h + torch.randn_like(h) * torch.rand(len(h), 1) + torch.bernoulli(h.sigmoid()),
    "dropout": lambda h: F.dropout(h).tanh().sin(),
    "attention": lambda h: F.scaled_dot_product_attention(*[h.view(-1, 4, 4)] * 3, dropout_p=0.5).flatten(1),
    "a checkpoint": lambda h: checkpoint(lambda it: F.dropout(it).tanh().sin(), h, use_reentrant=False),
}


@each("draw", DRAWS)
@pytest.mark.parametrize("other_draws", [True, False])
def test_the_rehearsal_of_a_compiled_graph_leaves_the_generators_alone(draw, other_draws, loader, monkeypatch):
    def run_node(self, node, usual=Rehearsal.run_node):
        loader.run_once()
        return usual(self, node)

    torch.compiler.reset()
    monkeypatch.setattr(Rehearsal, "run_node", run_node)
    if not other_draws:
        loader.task = tuple
    model = abreast.parallelize(net(lambda model, x: model.b(draw(model.a(x)))), 2)
    compiled, x = torch.compile(model, backend="eager", fullgraph=True), batch()
    first, second = ((seed(), compiled(x), next_draws()) for _ in range(2))
    assert_split(model, fraction=0.6)
    if other_draws:
        assert len(set(loader.drawn)) == len(loader.drawn) > 0
    else:  # Only the first call has been rehearsed.
        assert_same(first, second)


@pytest.mark.parametrize("look", [abreast.check, pytest.param(abreast.profile, marks=pytest.mark.slow)])
def test_looking_at_a_model_while_another_thread_draws(look, loader, monkeypatch):
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: loader.run_once() or x.tanh())
    assert look(nn.Sequential(nn.Linear(WIDTH, 4), nn.Tanh()), batch()).reason is None
    loader.assert_nothing_comes_again()


def test_check_says_so_if_another_thread_has_kept_it_from_repeating_the_draws(loader, monkeypatch):
    model = net(lambda model, x: with_noise(through_both(model, x)))
    assert abreast.check(model, batch()).ok
    monkeypatch.setattr(np.random, "random", lambda: loader.run_once() or 1.0)
    loader.task = tuple
    assert "Another thread was running" in abreast.check(model, batch()).reason


def test_the_drop_in_running_a_call_again_while_another_thread_draws(loader):
    class Rows:
        x = None

    (rows := Rows()).x = batch(6)
    model = Function(lambda self, rows, weights: loader.run_once() or self.layer(rows.x), layer=nn.Linear(WIDTH, 2))
    assert_same(abreast.DataParallel(model, ["cpu", "cpu"])(rows, torch.ones(4)), model.layer(rows.x))
    loader.assert_nothing_comes_again()


WRITES = {
    "an attribute": lambda model: setattr(model.b, "note", "loader"),
    "a list": lambda model: model.log.append("loader"),
    "a long list": lambda model: model.long.append("loader"),
    "a dict": lambda model: model.table.update(writer="loader"),
    "a set": lambda model: model.names.add("loader"),
}


@each("write", WRITES)
def test_a_call_is_not_started_again_if_that_could_undo_another_threads_write_to(write, loader):
    model = escaping(loader.run_once)
    vars(model).update(log=[], long=[0] * 1000, table={"writer": None}, names=set())
    loader.task = lambda: write(model)
    abreast.parallelize(model, 2)
    with pytest.raises(RuntimeError, match=r"another thread was running.*data_ptr"):
        model(batch())
    assert "loader" in [getattr(model.b, "note", None), *model.log, *model.long, *model.table.values(), *model.names]
    model(batch())
    assert_split(model, fraction=0.4)


def test_another_threads_writes_to_the_model_stay(loader):
    def forward(model, x):
        model.log.append("forward")
        loader.run_once()
        return model.b(model.a(x)[:, indices])

    model, indices = abreast.parallelize(net(forward, log=[], count=0), 2), torch.arange(WIDTH)
    loader.task = lambda: (model.log.append("loader"), setattr(model, "count", model.count + 1))
    model(batch())
    assert_split(model)
    indices[0] = WIDTH
    with pytest.raises(IndexError):
        model(batch())
    assert (model.log, model.count) == (["forward", "loader"] * 2, 2)
