"""The model stays the model, and the functions around it."""

import copy
import gc
import inspect
import io
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn

import abreast
from tests.support import (
    Function,
    Twins,
    assert_same,
    is_running,
    lopsided,
    loss_of,
    mlp,
    run_script,
    state_of,
    wait_until,
)


def shared_mappings():
    return [
        line for line in psutil.Process().memory_maps(grouped=False) if "abreast" in line.path and "memfd" in line.path
    ]


def is_in_shared_memory(tensor):
    bounds = [[int(end, 16) for end in mapping.addr.split("-")] for mapping in shared_mappings()]
    return any(start <= tensor.data_ptr() < stop for start, stop in bounds)


def test_its_class_parameters_keys_and_signature_are_the_same():
    model = nn.TransformerEncoderLayer(4, 2, 8)

    def traits():
        return (
            type(model),
            list(map(id, model.parameters())),
            list(model.state_dict()),
            inspect.signature(model.forward),
        )

    before = traits()
    assert abreast.parallelize(model, 2) is model
    assert traits() == before


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, copy.copy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_copies_are_plain(duplicate):
    twins, x = Twins(mlp()), lopsided(6, 4)
    twins.step(x)
    plain = duplicate(twins.model)
    assert vars(plain).keys() == vars(twins.plain).keys()
    assert_same(plain(x), twins.plain(x))
    assert twins.status.split_calls == 1
    twins.step(x)


def by_update(model):
    vars(clone := object.__new__(type(model))).update(vars(model))
    return clone


def by_copy(model):
    (clone := object.__new__(type(model))).__dict__ = model.__dict__.copy()
    return clone


def by_setattr(model):
    clone = nn.Linear(4, 3)
    for name, value in model.__dict__.items():
        object.__setattr__(clone, name, value)
    return clone


@pytest.mark.parametrize("clone", [by_update, by_copy, by_setattr, copy.copy])
def test_a_clone_of_the_instances_dict_computes_with_its_own_weights(clone):
    def adapted(model):
        fast = clone(model)
        fast._parameters = {name: 2 * parameter for name, parameter in model._parameters.items()}
        loss_of(outputs := (fast(x), fast.forward(x), model(x))).backward()
        return outputs

    x = lopsided(6, 4)
    Twins(nn.Linear(4, 3)).compare(adapted)


def test_functional_call_computes_with_the_given_weights():
    def adapted(model):
        weights = {name: 2 * parameter for name, parameter in model.named_parameters()}
        loss_of(output := torch.func.functional_call(model, weights, x)).backward()
        return output

    twins, x = Twins(mlp()), lopsided(6, 4)
    twins.compare(adapted)
    twins.step(x)


def test_a_deep_copy_of_a_parametrized_model_is_plain():
    twins = Twins(nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)))
    twins.step(lopsided(6, 4))
    assert vars(copy.deepcopy(twins.model)).keys() == vars(twins.plain).keys()


def test_a_saved_model_loads_without_abreast(tmp_path):
    twins = Twins(mlp())
    twins.step(lopsided(6, 4))
    torch.save([twins.model, twins.model.state_dict()], tmp_path / "model.pt")
    source = """
        import sys, torch
        sys.modules["abreast"] = None
        model, state = torch.load("model.pt", weights_only=False)
        model.load_state_dict(state)
        print(model(torch.ones(2, 4).double()).sum().item())
    """
    assert float(run_script(tmp_path, source)) == pytest.approx(twins.plain(torch.ones(2, 4)).sum().item())


def test_its_own_hooks_run_once_on_the_whole_batch():
    twins, seen = Twins(mlp()), []
    for model in twins:
        model.register_forward_pre_hook(lambda module, args: args[0] - args[0].mean(0))
        model.register_forward_hook(lambda module, args, output: seen.append(len(output)))
    twins.step(lopsided(8, 4))
    assert seen == [8, 8]


def test_an_instances_own_forward_is_split_and_comes_back_at_release():
    model = mlp()
    model.forward = lambda x, scale=2: model[2](model[0](x)) * scale
    x = lopsided(6, 4)

    def gradients():
        return torch.autograd.grad(loss_of(model(x)), [*model.parameters()])

    expected, forward = gradients(), model.forward
    abreast.parallelize(model, 2)
    assert list(inspect.signature(model.forward).parameters) == ["x", "scale"]
    assert_same(gradients(), expected)
    assert abreast.status(model).split_calls == 1
    abreast.release(model)
    assert model.forward is forward


def test_a_parallelized_part_of_a_parallelized_model():
    twins = Twins(nn.Sequential(mlp(), nn.Linear(3, 2)))
    abreast.parallelize(twins.model[0], 2)
    x = lopsided(6, 4)
    for _ in range(2):
        twins.step(x)
        assert_same(twins.model[0](x), twins.plain[0](x))
    assert abreast.status(twins.model[0]).split_calls == 2


@pytest.mark.parametrize("strict", [False, True])
def test_export_sees_the_plain_model(strict):
    twins, x = Twins(mlp()), lopsided(6, 4)
    assert_same(torch.export.export(twins.model, (x,), strict=strict).module()(x), twins.plain(x))


def test_a_compiled_function_may_call_it():
    x = lopsided(6, 4)

    def compiled(model):
        loss = torch.compile(lambda x: model(x.sin()).cos().sum(), backend="aot_eager")(x)
        loss.backward()
        return loss

    Twins(mlp()).compare(compiled)


def test_threads_may_call_it_at_once():
    twins = Twins(mlp())
    batches = [lopsided(rows, 4) for rows in range(4, 20)]
    together = threading.Barrier(4, timeout=60)

    def in_threads(model):
        def gradients(x):
            together.wait()
            return torch.autograd.grad(loss_of(model(x)), [*model.parameters()])

        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(gradients, batches))

    twins.compare(in_threads)


def test_the_callers_thread_count_is_put_back():
    before = torch.get_num_threads()
    twins = Twins(
        Function(lambda self, x: self.net(x) * (len(x) < 6 or torch.get_num_threads()), net=mlp()), before + 1
    )
    x = lopsided(6 * (before + 1), 4)
    assert_same(twins.model(x), twins.plain.net(x))  # Each replica had one thread.
    assert torch.get_num_threads() == before


def test_status_counts_the_calls(replicas_on):
    model = abreast.parallelize(mlp(), ["cpu", torch.device("cpu"), "cpu:0"])
    status = abreast.status(model)
    assert status == abreast.Status((torch.device("cpu"),) * 3, status.worker_pids)
    assert len(set(status.worker_pids) - {os.getpid()}) == (3 if replicas_on == "ray" else 2)
    model(lopsided(1, 4))
    assert "one row" in abreast.status(model).last_reason
    model(lopsided(7, 4))
    assert abreast.status(model) == abreast.Status(status.devices, status.worker_pids, 1, 1, (2, 2, 3), None)


@pytest.mark.own_workers
@pytest.mark.only_on("shared", "gloo")
def test_release_leaves_the_plain_model_and_nothing_else(replicas_on):
    gc.collect()
    mappings, descriptors = len(shared_mappings()), psutil.Process().num_fds()
    twins = Twins(nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 3)))  # A small gradient would be copied.
    twins.step(lopsided(6, 4))
    weight, (pid,) = twins.model[0].weight, twins.status.worker_pids
    assert is_in_shared_memory(weight) == is_in_shared_memory(weight.grad) == (replicas_on == "shared")
    unfinished = twins.model(lopsided(6, 4)).sum()

    abreast.release(twins.model)
    abreast.release(twins.model)
    assert not is_running(pid)
    assert vars(twins.model).keys() == vars(twins.plain).keys()
    assert_same(*map(state_of, twins))
    with pytest.raises(ValueError, match="not parallelized"):
        abreast.status(twins.model)
    with pytest.raises(abreast.WorkerError, match="release"):
        unfinished.backward()
    del unfinished
    gc.collect()
    assert len(shared_mappings()) <= mappings
    assert psutil.Process().num_fds() <= descriptors


@pytest.mark.own_workers
def test_parallelizing_again_replaces_the_workers():
    twins = Twins(mlp(), 3)
    old = twins.status.worker_pids
    abreast.parallelize(twins.model, 2)
    twins.step(lopsided(6, 4))
    assert twins.status.last_shares == (3, 3)
    wait_until(lambda: not any(map(is_running, old)))
    abreast.release(twins.model)


@pytest.mark.own_workers
def test_workers_stop_once_the_model_and_its_graphs_are_collected():
    model = abreast.parallelize(mlp(), 2)
    pid, weight = abreast.status(model).worker_pids[-1], model[0].weight
    loss = model(lopsided(6, 4)).sum()
    del model
    gc.collect()
    loss.backward()
    assert weight.grad is not None
    del loss
    gc.collect()
    wait_until(lambda: not is_running(pid))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"devices": 0}, ValueError, "leaves no replica"),
        ({"devices": []}, ValueError, "leaves no replica"),
        ({"devices": "cpu"}, TypeError, "neither a count nor a list"),
        ({"devices": True}, TypeError, "neither a count nor a list"),
        ({"devices": 2.0}, TypeError, "neither a count nor a list"),
        ({"devices": ["cpu", "abacus"]}, ValueError, "'abacus', which is not a device"),
        ({"devices": [0, 99]}, ValueError, "a GPU index"),
        ({"devices": ["meta"]}, ValueError, "CPU cores and CUDA GPUs only"),
        ({"timeout": 0}, ValueError, "positive and finite"),
        ({"timeout": None}, ValueError, "positive and finite"),
    ],
)
def test_bad_options_are_refused_and_change_nothing(options, error, message):
    twins = Twins(mlp())
    with pytest.raises(error, match=message):
        abreast.parallelize(twins.model, **options)
    twins.step(lopsided(6, 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: torch.tanh, "instance of torch.nn.Module"),
        (lambda: nn.DataParallel(mlp()), "wrapper.module"),
        (lambda: torch.jit.script(mlp()), "a scripted module"),
        (lambda: mlp().to("meta"), "Sequential.0.weight is on meta"),
    ],
)
def test_what_cannot_be_parallelized_is_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        abreast.parallelize(build(), 2)
