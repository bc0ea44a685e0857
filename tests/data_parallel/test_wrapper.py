"""`DataParallel` behaves as a module among others, and as torch's class does."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import abreast
from tests.data_parallel.support import assert_like_plain
from tests.support import Function, assert_same, lopsided, mlp

TWO = ["cpu"] * 2


@pytest.mark.parametrize(
    "name",
    [
        *("DataParallel", "data_parallel", "replicate", "scatter", "scatter_kwargs", "gather", "parallel_apply"),
        *(f"DataParallel.{method}" for method in ("forward", "scatter", "replicate", "parallel_apply", "gather")),
        *(f"comm.{function}" for function in abreast.comm.__all__),
    ],
)
def test_signatures_are_torchs(name):
    def signature(owner):
        for step in name.split("."):
            owner = getattr(owner, step)
        return [(p.name, p.kind, p.default) for p in inspect.signature(owner).parameters.values()]

    if name == "scatter_kwargs":
        assert signature(abreast) == signature(nn.parallel.scatter_gather)
    else:
        assert signature(abreast) == signature(nn.parallel)


def test_it_is_a_torch_data_parallel():
    wrapper = abreast.DataParallel(module := mlp(), TWO)
    assert isinstance(wrapper, nn.DataParallel)
    assert wrapper.module is module
    assert list(wrapper.state_dict()) == list(nn.DataParallel(mlp()).state_dict())


@pytest.mark.parametrize("device_ids", [None, [0, 1], ["cuda:0"], []])
def test_without_a_gpu_calls_pass_through(device_ids, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    module, x = Function(lambda self, x: (self, x)), torch.ones(4)
    wrapper = abreast.DataParallel(module, device_ids)
    assert wrapper.device_ids == []
    assert wrapper(x) == (module, x)
    with pytest.raises(RuntimeError, match="no device to run on"):
        abreast.data_parallel(module, x)
    with pytest.raises(RuntimeError, match="torch finds no GPU"):
        abreast.DataParallel(module, ["cpu", 0])


@pytest.mark.parametrize(
    ("device_ids", "error"), [(2, TypeError), ("cpu", TypeError), ([0.5], TypeError), (["abacus"], RuntimeError)]
)
def test_bad_device_ids(device_ids, error):
    with pytest.raises(error, match="device"):
        abreast.DataParallel(mlp(), device_ids)


def test_one_device_gets_the_module_itself(devices):
    module = Function(lambda self, x: (self, self.net(x).sum()), net=mlp())
    runner, total = abreast.DataParallel(module, devices[-1:])(lopsided(4, 4))
    assert runner is module
    assert (total.device, total.ndim) == (devices[-1], 0)


def test_the_four_methods_can_be_overridden(devices):
    calls = []

    def noting(name):
        return lambda self, *args: calls.append(name) or getattr(abreast.DataParallel, name)(self, *args)

    steps = ["scatter", "replicate", "parallel_apply", "gather"]
    assert_like_plain(
        type("Own", (abreast.DataParallel,), {s: noting(s) for s in steps}), mlp(), devices, lopsided(6, 4)
    )
    assert calls == steps * 2


def test_a_subclass_that_takes_lists_and_leaves_the_outputs_apart(devices):
    class Apart(abreast.DataParallel):
        def scatter(self, inputs, kwargs, device_ids):
            return [(x.to(device),) for x, device in zip(inputs[0], device_ids, strict=True)], [{}] * len(device_ids)

        def gather(self, outputs, output_device):
            return outputs

    outputs = Apart(mlp().to(devices[0]), devices)([lopsided(rows + 1, 4) for rows in range(len(devices))])
    assert [(len(output), output.device) for output in outputs] == list(enumerate(devices, 1))


def test_unknown_attributes_are_the_modules():
    module = Function(None, net=mlp(), width=3)
    wrapper = abreast.DataParallel(module, TWO)
    assert (wrapper.net, wrapper.width) == (module.net, 3)
    with pytest.raises(AttributeError, match="'Function' object has no attribute 'height'"):
        _ = wrapper.height


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_it_can_be_copied_and_saved_after_a_call(devices, duplicate):
    wrapper, x = abreast.DataParallel(mlp().to(devices[0]), devices), lopsided(6, 4)
    expected = wrapper(x)
    twin = duplicate(wrapper)
    wrapper.load_state_dict(mlp().state_dict())
    assert type(twin) is abreast.DataParallel
    assert_same(twin(x), expected)
    twin.load_state_dict(wrapper.module.state_dict())
    assert_same(twin(x), wrapper(x))


def test_a_saved_wrapper_names_nothing_private():
    assert b"abreast._" not in pickle.dumps(abreast.DataParallel(mlp(), TWO))


def test_a_copy_is_a_wrapper_even_if_the_module_copies_itself():
    assert type(copy.deepcopy(abreast.DataParallel(weight_norm(nn.Linear(2, 2)), TWO))) is abreast.DataParallel


@pytest.mark.parametrize(
    "build", [mlp, lambda: Function(None, module=mlp()), lambda: Function(None, module=mlp(), b=mlp())]
)
@pytest.mark.parametrize("prefixed", [True, False])
@pytest.mark.parametrize("inside", [lambda part: part, lambda part: nn.ModuleDict({"a": nn.Tanh(), "part": part})])
def test_it_loads_a_state_dict_with_or_without_the_prefix(build, prefixed, inside):
    source, target = build(), build()
    state = inside(nn.DataParallel(source) if prefixed else source).state_dict()
    keys = list(state)
    inside(abreast.DataParallel(target, TWO)).load_state_dict(state)
    assert_same(target.state_dict(), source.cpu().state_dict())
    assert list(state) == keys


def test_a_layer_learns_its_version_from_a_state_dict_without_the_prefix():
    module, versions = nn.Sequential(nn.BatchNorm1d(2)), []
    module[0].register_load_state_dict_pre_hook(lambda _, state, prefix, about, *__: versions.append(about["version"]))
    abreast.DataParallel(module, TWO).load_state_dict(module.state_dict())
    assert versions == [2]


def test_a_wrong_state_dict_is_still_refused():
    with pytest.raises(RuntimeError, match=r'Missing key.*"module\.0\.bias"'):
        abreast.DataParallel(mlp(), TWO).load_state_dict({"0.weight": torch.ones(8, 4)})


def test_a_subclass_keeps_its_own_entries_in_a_state_dict():
    wrapper, source = abreast.DataParallel(mlp(), TWO), mlp()
    wrapper.register_buffer("steps", torch.zeros(()))
    wrapper.load_state_dict(source.state_dict() | {"steps": torch.ones(())})
    assert wrapper.steps == 1
    assert_same(wrapper.module.state_dict(), source.state_dict())
