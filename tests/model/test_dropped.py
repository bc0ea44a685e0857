"""A dropped model's workers stop without the cycle collector, and its methods stay what they were."""

import copy
import functools
import gc
import inspect
import pickle
import weakref

import psutil
import pytest
import torch
import transformers
from torch import nn

import abreast
from tests.support import Function, Twins, assert_same, is_running, lopsided, mlp

pytestmark = pytest.mark.only_on("shared", "gloo")


@pytest.fixture
def without_collector():
    torch.optim.SGD(mlp().parameters())  # The first imports the compiler, which leaves its callers' frames in a cycle.
    gc.collect()
    gc.disable()
    yield
    gc.enable()


class Storing(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        self.mean = (y := super().forward(x)).mean()
        return y


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2))


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        model(lopsided(6, 4)).sum().backward()
        optimizer.step()


def fail(model):
    for x in (lopsided(6, 4), lopsided(6, 5)):
        try:
            model(x)
        except RuntimeError:
            assert x.shape[1] == 5


def run_whole(model):
    with pytest.warns(abreast.NotSplitWarning):
        torch.vmap(model)(lopsided(2, 6, 4))


USES = {
    "never called": (mlp, lambda model: None),
    "trained": (lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), train),
    "storing its graph": (lambda: Storing(4, 2), train),
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(2)), train),
    "after an error": (mlp, fail),
    "after one row": (mlp, lambda model: model(lopsided(1, 4))),
    "after running whole": (mlp, run_whole),
    "transformers": (gpt2, lambda model: model(torch.ones(4, 3).long(), output_hidden_states=True)),
}


@pytest.mark.own_workers
@pytest.mark.parametrize("use", USES)
def test_a_dropped_model_leaves_nothing(use, without_collector):
    build, action = USES[use]
    model, me = build(), psutil.Process()
    children = me.children(recursive=True)
    abreast.parallelize(model, 2)
    action(model)
    (worker,), reference = abreast.status(model).worker_pids, weakref.ref(model)
    del model
    assert reference() is None
    assert not psutil.pid_exists(worker)
    assert set(me.children(recursive=True)) <= set(children)


@pytest.mark.own_workers
def test_a_dropped_model_that_chose_its_replicas_leaves_nothing(without_collector, monkeypatch):
    monkeypatch.setattr("abreast._torch.devices.usable_cores", lambda: 2)
    model = abreast.parallelize(nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512)))
    for rows in (2, 2, 2, 2048, 2048):
        model(lopsided(rows, 512)).sum().backward()
    workers, reference = abreast.status(model).worker_pids, weakref.ref(model)
    del model
    assert reference() is None
    assert not any(map(psutil.pid_exists, workers))


@pytest.mark.own_workers
def test_a_graph_keeps_the_workers_for_as_long_as_it_lives(without_collector):
    plain, x = mlp(), lopsided(6, 4)
    model = abreast.parallelize(copy.deepcopy(plain), 2)
    (worker,), weight, loss = abreast.status(model).worker_pids, model[0].weight, model(x).sum()
    del model
    loss.backward()
    plain(x).sum().backward()
    assert_same(weight.grad, plain[0].weight.grad)
    del loss
    assert not is_running(worker)


@pytest.mark.own_workers
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_method_that_outlives_its_model_is_still_split(is_wrapped, without_collector, caplog):
    twins, x = Twins(Storing(4, 2)), lopsided(6, 4)
    for model in twins if is_wrapped else ():
        model.forward = functools.partial(lambda inner, x: 2 * inner(x), model.forward)
    twins.step(x)
    (worker,), forward, plain = twins.status.worker_pids, twins.model.forward, twins.plain
    del twins
    with caplog.at_level("DEBUG", "abreast"):
        assert_same(forward(x), plain(x))
    assert "split into shares (3, 3)" in caplog.text
    if not is_wrapped:
        assert_same((forward.__self__.calls, forward.__self__.mean), (plain.calls, plain.mean))
        del forward
        assert not is_running(worker)


def test_a_method_that_outlives_release_and_its_model_sees_the_last_state():
    model = abreast.parallelize(Function(lambda self, x: x * self.scale, scale=1), 2)
    forward = model.forward
    abreast.release(model)
    model.scale = 3
    del model
    assert forward(torch.ones(2)).tolist() == [3, 3]


def test_forward_passes_for_a_bound_method():
    twins, x = Twins(mlp()), lopsided(6, 4)
    forward, plain = twins.model.forward, twins.plain.forward
    assert inspect.ismethod(forward)
    assert forward.__self__ is twins.model
    assert (forward.__name__, forward.__doc__, forward.__module__) == (plain.__name__, plain.__doc__, plain.__module__)
    assert {forward.__func__.__get__(twins.model): 1}[forward] == 1
    assert weakref.WeakMethod(forward)() == forward
    for duplicate in (copy.deepcopy(forward), pickle.loads(pickle.dumps(forward))):
        assert duplicate.__self__ is not twins.model
        assert_same(duplicate(x), plain(x))
    assert twins.status.split_calls == 0


@pytest.mark.parametrize("wrap", [functools.partial(torch.compile, backend="aot_eager"), torch.no_grad()])
@pytest.mark.sampled(1)
def test_forward_may_be_wrapped_like_a_bound_method(wrap):
    twins, x = Twins(mlp()), lopsided(6, 4)
    twins.compare(lambda model: wrap(model.forward)(x))


def test_what_forward_stores_under_the_model_itself_is_found_there():
    def forward(self, x):
        self._seen[self] = (y := self.net(x)).sum()
        return y

    twins = Twins(Function(forward, net=mlp(), _seen={}))
    for _ in range(2):
        twins.step(lopsided(6, 4))
        assert_same(*(model._seen[model] for model in twins))
        assert list(twins.model._seen) == [twins.model]


def test_a_models_finalizer_is_not_run_for_an_alias():
    class Closing(nn.Linear):
        def __del__(self):
            ended.append(id(self))

    ended, model = [], Closing(4, 2)
    abreast.release(abreast.parallelize(model, 1))
    gc.collect()
    assert ended == []
