"""Memory and descriptors follow what is alive."""

import gc
import os
import sys
import warnings
import weakref
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function

import abreast
from abreast._sharding import tracker
from abreast._system import caches
from abreast._transport.shared_memory import parameters
from tests.support import Function, Twins, assert_same, lopsided, loss_of, mlp, run_script, wait_until

pytestmark = pytest.mark.only_on("shared")


def shared_bytes():
    gc.collect()
    files = {}
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if "memfd" in os.readlink(path):
                files[path.stat().st_ino] = path.stat().st_blocks * 512
    return sum(files.values())


LISTS = {
    "data": lambda x, ids: x * torch.tensor(ids)[:, None],
    "an index": lambda x, ids: x[ids],
    "sizes": lambda x, ids: torch.cat(x.repeat(1, 250).split([1] * ids[0] + [1000 - ids[0]], 1), 1),
}


@pytest.mark.parametrize("name", LISTS)
@pytest.mark.sampled(1)
def test_lists_that_are_given_to_torch_functions_take_bounded_memory(name, monkeypatch):
    def blocks_after(steps):
        for _ in range(steps):
            model(lopsided(1000, 4), torch.randperm(1000).tolist()).sum().backward()
        gc.collect()
        return sys.getallocatedblocks()

    model = abreast.parallelize(
        Function(lambda self, x, ids: LISTS[name](self.layer(x), ids), layer=nn.Linear(4, 4)), 2
    )
    routes = abreast._engine.Engine.of(model)._replicas.team().routes
    for cache in (routes, tracker.plans):
        monkeypatch.setattr(cache, "_most_bytes", 200_000)
    before = blocks_after(3)
    assert blocks_after(30) - before < 10_000
    abreast.release(model)
    assert not routes
    assert not tracker.plans
    assert {it.cache_info().currsize for it in caches._remembering} == {0}


def test_a_function_that_forward_makes_for_torch_function_is_not_kept():
    def forward(self, x):
        def scaled(h):
            return handle_torch_function(scaled, (h,), h) if has_torch_function((h,)) else h * scale

        made.add(scaled)
        scale = x.new_full((), 2)
        return scaled(self.net(x))

    twins, made = Twins(Function(forward, net=mlp())), weakref.WeakSet()
    twins.step(lopsided(6, 4))
    gc.collect()
    assert not made


def test_added_layers_and_replaced_data_take_no_descriptors():
    def descriptors_after(heads):
        for _ in range(heads):
            model.heads.append(nn.Linear(4, 64))
            model.heads[0].weight.data = model.heads[0].weight.data + 1
            model(lopsided(8, 4)).sum().backward()
        gc.collect()
        return np.array([psutil.Process(it).num_fds() for it in (None, *abreast.status(model).worker_pids)])

    model = abreast.parallelize(Function(lambda self, x: self.heads[-1](x), heads=nn.ModuleList([nn.Linear(4, 2)])), 2)
    before = descriptors_after(2)
    assert (descriptors_after(30) <= before + 2).all()


@contextmanager
def forked_child(check=lambda: True):
    """Keep a child alive within this context. It then has to find that `check` holds."""
    reader, writer = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        os.closerange(3, reader)  # As a daemon does.
        os.closerange(writer, 1024)
        os.read(reader, 1)
        os._exit(not check())
    try:
        yield
    finally:
        os.close(reader)
        os.close(writer)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.own_workers
@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize("has_forked", [False, True])
@pytest.mark.parametrize("kept", ["parameter", "gradient"])
@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.sampled(2)
def test_one_small_tensor_does_not_keep_a_models_memory(name, kept, has_forked, is_released):
    before, model = shared_bytes(), abreast.parallelize(nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 8)), 2)
    model(lopsided(8, 1024)).sum().backward()
    small = getattr(model[1], name).detach() if kept == "parameter" else getattr(model[1], name).grad.detach()
    values = small.clone()
    with forked_child() if has_forked else nullcontext():
        pass
    if is_released:
        abreast.release(model)
    del model
    assert shared_bytes() - before < 1 << 20
    assert small.equal(values)


def test_a_graph_keeps_the_memory_of_a_weight_that_has_been_dropped():
    def train(model):
        x = batch.clone().requires_grad_()
        output = model(x)
        model[0].weight = nn.Parameter(torch.zeros(64, 64), requires_grad=False)
        model(x)
        gc.collect()
        loss_of(output).backward()
        return x.grad

    batch = lopsided(6, 64)
    Twins(nn.Sequential(nn.Linear(64, 64).requires_grad_(False))).compare(train)


@pytest.mark.own_workers
def test_a_forked_child_keeps_its_tensors_while_its_parent_goes_on_and_releases_them():
    def values():
        return [it.tolist() for it in (twins.model.weight, twins.model.weight.grad)]

    def train(model):
        model.zero_grad()
        loss_of(model(batch)).backward()

    twins, batch = Twins(nn.Linear(64, 64)), lopsided(6, 64)
    twins.compare(train)
    expected = values()
    with forked_child(lambda: values() == expected):
        for batch in [lopsided(6, 64) for _ in range(3)]:  # noqa: B007
            twins.compare(train)
        twins.model.zero_grad()
        abreast.release(twins.model)


def test_an_idle_worker_frees_a_dropped_graph():
    weight = nn.Parameter(torch.ones(1 << 17))
    model = abreast.parallelize(Function(lambda self, x: (x * self.weight).tanh().sin().sum(1), weight=weight), 2)
    model(torch.ones(2, 1))
    worker = psutil.Process(abreast.status(model).worker_pids[0])
    before, output = worker.memory_info().rss, model(torch.ones(256, 1))
    assert worker.memory_info().rss - before > 100 << 20
    del output
    wait_until(lambda: worker.memory_info().rss - before < 50 << 20)


@pytest.mark.slow
def test_running_out_of_descriptors_names_the_limit_and_the_way_out(tmp_path):
    script = """
        import contextlib, os, resource, abreast, torch

        model, other = abreast.parallelize(torch.nn.Sequential(torch.nn.Linear(4, 4)), 2), torch.nn.Linear(999, 999)
        model(torch.ones(8, 4))
        model.append(torch.nn.Linear(4, 1 << 18))
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        files = []
        with contextlib.suppress(OSError):
            while True:
                files.append(os.open(os.devnull, os.O_RDONLY))
        for action in (lambda: model(torch.ones(8, 4)), lambda: abreast.parallelize(other, 2)):
            try:
                action()
            except Exception as error:
                print("ulimit -n" in str(error) or repr(error))
        list(map(os.close, files))
        print(len(model(torch.ones(8, 4))), len(other(torch.ones(8, 999))))
    """
    assert run_script(tmp_path, script) == "True\nTrue\n8 8\n"


@pytest.mark.parametrize("made", ["from the weight", "before the weight", "from the shared weight"])
@pytest.mark.parametrize("export", [torch.Tensor.numpy, np.from_dlpack])
def test_a_numpy_array_goes_on_sharing_a_weights_memory(made, export):
    def array_of(model):
        if made == "before the weight":
            model[0].weight = nn.Parameter(torch.from_numpy(array := np.ones((8, 4))))
            return array
        return export(model[0].weight.detach())

    model, plain = mlp(), mlp()
    plain.load_state_dict(model.state_dict())
    if made == "from the shared weight":
        abreast.parallelize(model, 2)
    arrays = [array_of(it) for it in (model, plain)]
    twins = Twins(model, plain=plain)
    for _ in range(2):
        for array in arrays:
            array *= 0.5
        twins.step(lopsided(6, 4))
        assert_same(*arrays)
    abreast.release(model)
    arrays[0].fill(3)
    assert model[0].weight.eq(3).all()


def test_an_array_goes_on_sharing_a_gradients_memory_after_release():
    (model := abreast.parallelize(nn.Linear(64, 64), 2))(lopsided(6, 64)).sum().backward()
    array = model.weight.grad.numpy()
    abreast.release(model)
    model.weight.grad.fill_(3)
    assert (array == 3).all()


def test_neither_views_nor_a_graph_keep_a_weight_out_of_shared_memory():
    model = mlp()
    model[0].requires_grad_(False)
    held = model(lopsided(6, 4).requires_grad_()), [it.detach()[1:] for it in model.parameters()]
    abreast.parallelize(model, 2)
    assert all(map(parameters._location_of, map(torch.Tensor.untyped_storage, model.parameters()))), held


def test_aliases_that_are_no_arrays_leave_shared_memory_with_their_weights():
    state = (model := abreast.parallelize(mlp(), 2)).state_dict()
    abreast.release(model)
    assert all(it.untyped_storage().resizable() for it in model.parameters())
    assert_same(dict(state), dict(model.state_dict()))
