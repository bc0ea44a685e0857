"""A batch that cannot be cut is run once, and an argument of the wrong kind gives an error that names it."""

import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import abreast
from abreast import comm
from tests.data_parallel.conftest import by_class, by_function
from tests.support import Function, assert_same

TWO = ["cpu"] * 2
X = torch.ones(6, 4)
LAYER = nn.Linear(4, 3)


class Slotted:
    """This batch has no `__dict__` to look into."""

    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


def graphs():
    from torch_geometric.data import Batch, Data

    return Batch.from_data_list([Data(x=torch.ones(2, 4)) for _ in range(6)])


def tensor_dict():
    from tensordict import TensorDict

    return TensorDict({"x": X}, [6])


BATCHES = {
    "SimpleNamespace": lambda: types.SimpleNamespace(inner=types.SimpleNamespace(parts={"x": X})),
    "Slotted": lambda: Slotted(X),
    "ndarray": X.numpy,
    "list": lambda: [{"text": text} for text in "abcdef"],
    "tuple": lambda: tuple("abcdef"),
    "DataBatch": graphs,
    "TensorDict": tensor_dict,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("labels", [None, torch.ones(6)], ids=["alone", "beside a tensor"])
@pytest.mark.parametrize("kind", BATCHES)
@pytest.mark.parametrize("wrap", [by_class, by_function])
def test_a_batch_that_cannot_be_cut_is_run_once(wrap, kind, labels):
    def forward(self, labels, batch):
        calls.append(labels)
        return self.norm(X + torch.randn(4)), X.sum()

    def call(model):
        torch.manual_seed(0)
        return model(labels, batch={"a": BATCHES[kind]()})

    calls, (module, plain) = [], (Function(forward, norm=nn.BatchNorm1d(4)) for _ in range(2))
    parallel = wrap(module, TWO)
    for _ in range(2):
        calls.clear()
        with warnings.catch_warnings(action="error", category=UserWarning):
            assert_same((call(parallel), module.state_dict()), (call(plain), plain.state_dict()))
    assert len(calls) == 2


def test_a_batch_that_cannot_be_cut_is_found_on_dim():
    wrapper = abreast.DataParallel(Function(lambda self, x, batch: batch.x), TWO, dim=1)
    assert wrapper(X, Slotted(X)) is X


def test_replicas_that_are_applied_to_one_batch_by_hand_give_a_warning():
    replicas = abreast.replicate(Function(lambda self, batch: batch.x), TWO)
    with pytest.warns(UserWarning, match=r"args\[0\] is of type Slotted.*come back 2 times") as caught:
        abreast.parallel_apply(replicas, abreast.scatter((Slotted(X),), TWO))
    assert not caught[-1].filename.startswith(abreast.__path__[0])


def test_what_every_replica_needs_whole_gives_no_warning(wrap):
    table = types.SimpleNamespace(rows=X, names=list("abcdef"))
    table.itself = table
    (cycle := [1]).append(cycle)
    with warnings.catch_warnings(action="error"):
        wrap(Function(lambda self, index, *_: table.rows[index]), TWO)(torch.arange(6), table, np.ones(3), cycle)
        wrap(Function(lambda self, shape, _: torch.ones(shape)), TWO)((3, 4), types.SimpleNamespace(scale=2))
        abreast.parallel_apply([lambda batch: batch.rows] * 2, [table] * 2)


def test_a_subclass_that_cuts_the_batch_itself_gets_no_warning():
    class Cutting(abreast.DataParallel):
        def scatter(self, inputs, kwargs, device_ids):
            return [(Slotted(x),) for x in inputs[0].x.chunk(2)], [{}] * 2

    with warnings.catch_warnings(action="error"):
        assert Cutting(Function(lambda self, batch: batch.x), TWO)(Slotted(X)).equal(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: abreast.DataParallel(None), "module is None. Pass a torch.nn.Module"),
        (lambda: abreast.DataParallel(nn.Linear), "module is the class Linear"),
        (lambda: abreast.DataParallel([LAYER], TWO), "module is of type list"),
        (lambda: abreast.DataParallel(torch.sin, TWO), "module is of type builtin"),
        (lambda: abreast.DataParallel(LAYER, [True]), r"device_ids\[0\] is True"),
        (lambda: abreast.DataParallel(LAYER, output_device=[0]), "output_device is of type list"),
        (lambda: abreast.DataParallel(LAYER, dim="0"), "dim is '0'"),
        (lambda: abreast.data_parallel(None, X, TWO), "module is None"),
        (lambda: abreast.data_parallel(LAYER, X, 2), "device_ids is 2"),
        (lambda: abreast.data_parallel(LAYER, X, TWO, dim=None), "dim is None"),
        (lambda: abreast.data_parallel(LAYER, X, TWO, module_kwargs=[1]), "module_kwargs is of type list"),
        (lambda: abreast.replicate(None, TWO), "network is None"),
        (lambda: abreast.replicate(LAYER, None), "devices is None"),
        (lambda: abreast.scatter(X, "cpu"), "target_gpus is 'cpu'"),
        (lambda: abreast.scatter(X, TWO, 0.5), "dim is 0.5"),
        (lambda: abreast.scatter_kwargs(X, None, TWO), r"inputs is of type Tensor.*\(x,\)"),
        (lambda: abreast.scatter_kwargs((X,), TWO, TWO), "kwargs is of type list"),
        (lambda: abreast.gather(None, "cpu"), "outputs is None"),
        (lambda: abreast.gather({"a": X}, "cpu"), "outputs is of type dict"),
        (lambda: abreast.gather([X, X], TWO), "target_device is of type list"),
        (lambda: abreast.gather([X, X], "cpu", None), "dim is None"),
        (lambda: abreast.parallel_apply(LAYER, [X]), "modules is of type Linear"),
        (lambda: abreast.parallel_apply([None], [X]), r"modules\[0\] is None"),
        (lambda: abreast.parallel_apply([LAYER], None), "inputs is None"),
        (lambda: abreast.parallel_apply([LAYER], [X], {"a": 1}), "kwargs_tup is of type dict"),
        (lambda: abreast.parallel_apply([LAYER], [X], [None]), r"kwargs_tup\[0\] is None"),
        (lambda: abreast.parallel_apply([LAYER], [X], None, "cpu"), "devices is 'cpu'"),
        (lambda: comm.broadcast([X], TWO), "tensor is of type list"),
        (lambda: comm.broadcast(X, 0), "devices is 0"),
        (lambda: comm.broadcast(X, out=[None]), r"out\[0\] is None"),
        (lambda: comm.broadcast_coalesced([X, 1], TWO), r"tensors\[1\] is 1"),
        (lambda: comm.broadcast_coalesced([X], TWO, None), "buffer_size is None"),
        (lambda: comm.reduce_add(None), "inputs is None"),
        (lambda: comm.reduce_add([X], TWO), "destination is of type list"),
        (lambda: comm.reduce_add_coalesced([[X], None]), r"inputs\[1\] is None"),
        (lambda: comm.scatter(None, TWO), "tensor is None"),
        (lambda: comm.scatter(X, TWO, 3), "chunk_sizes is 3"),
        (lambda: comm.scatter(X, TWO, [3.0, 3.0]), r"chunk_sizes\[0\] is 3.0"),
        (lambda: comm.scatter(X, TWO, streams=[1, 2]), r"streams\[0\] is 1"),
        (lambda: comm.gather([X, None]), r"tensors\[1\] is None"),
        (lambda: comm.gather([X], "cpu"), "dim is 'cpu'"),
        (lambda: comm.gather([X], out=[X]), "out is of type list"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: abreast.DataParallel(LAYER, [-2]), RuntimeError, r"device_ids\[0\] is -2, which is not a device"),
        (lambda: abreast.DataParallel(LAYER, output_device="gpu"), RuntimeError, "output_device is 'gpu'"),
        (lambda: abreast.replicate(LAYER, ["cpu", "cuda:99"]), RuntimeError, r"devices\[1\] is 'cuda:99', but torch"),
        (lambda: abreast.scatter(X, [0, 99]), RuntimeError, "torch finds"),
        (lambda: comm.scatter(X, TWO, dim=2), IndexError, r"dim is 2, but a tensor of shape \(6, 4\)"),
    ],
)
def test_an_argument_with_a_wrong_value_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_function_is_passed_through_as_by_torch(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    assert abreast.DataParallel(torch.sin)(X).equal(X.sin())
