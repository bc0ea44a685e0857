"""The functions in `abreast.comm` move tensors between any devices."""

import pytest
import torch

from abreast import comm
from tests import simulator
from tests.data_parallel.support import on_cpu
from tests.support import assert_same

TWO = ["cpu"] * 2
BUFFER_SIZES = pytest.mark.parametrize("buffer_size", [0, 600, 2**20])


def assortment(device):
    """Return runs of tensors of one dtype, with others between them."""
    tensors = [
        *torch.randn(3, 5),
        torch.arange(6),
        torch.randn(2, 3).T,
        torch.randn(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        torch.randn(10)[::2],
        *torch.randn(2, 3, dtype=torch.complex128),
        torch.randn(()),
        torch.randn(0, 2),
        torch.randn(200),
        torch.arange(3),
        torch.eye(3).to_sparse(),
    ]
    return [tensor.to(device, copy=True) for tensor in tensors]


def assert_own_version_counters(tensors):
    versions = [tensor._version for tensor in tensors]
    for tensor in tensors:
        tensor.zero_()
    assert [tensor._version for tensor in tensors] == [version + 1 for version in versions]


def test_broadcast(devices):
    for tensor in assortment(devices[0]):
        copies = comm.broadcast(tensor, devices)
        assert [copy.device for copy in copies] == devices
        assert [copy is tensor for copy in copies] == [True] + [False] * (len(devices) - 1)
        for copy in copies:
            assert_same(copy.cpu(), tensor.cpu())


def test_broadcast_from_the_host_into_given_tensors(devices):
    out = [torch.zeros(2, device=device) for device in devices]
    assert list(map(id, comm.broadcast(torch.ones(2), out=out))) == list(map(id, out))
    assert [tensor.tolist() for tensor in out] == [[1, 1]] * len(devices)


@BUFFER_SIZES
def test_broadcast_coalesced_gives_each_tensor_its_own_version_counter(devices, buffer_size):
    tensors = assortment(devices[0])
    expected = [tensor.cpu().clone() for tensor in tensors]
    own, *others = comm.broadcast_coalesced(tensors, devices, buffer_size)
    assert list(map(id, own)) == list(map(id, tensors))
    for copies, device in zip(others, devices[1:], strict=True):
        assert {copy.device for copy in copies} == {device}
        assert_same(on_cpu(copies), expected)
        assert copies[5].is_contiguous(memory_format=torch.channels_last)
        assert_own_version_counters(copies)
    assert_same(on_cpu(tensors), expected)


@BUFFER_SIZES
@pytest.mark.parametrize("count", [1, None])
def test_reduce_add_coalesced_gives_each_sum_its_own_version_counter(devices, buffer_size, count):
    rows = list(map(assortment, devices[:count]))
    before = [[tensor.cpu().clone() for tensor in row] for row in rows]
    sums = comm.reduce_add_coalesced(rows, devices[:count][-1], buffer_size)
    assert {total.device for total in sums} == {devices[:count][-1]}
    assert_same(on_cpu(sums), tuple(sum(column[1:], column[0]) for column in zip(*before, strict=True)))
    assert_own_version_counters(sums)
    assert_same(on_cpu(rows), before)


def test_coalesced_functions_take_empty_lists():
    assert comm.broadcast_coalesced([], TWO) == [[], []]
    assert comm.reduce_add_coalesced([[], []]) == ()


def test_reduce_add(devices):
    parts = [torch.full((2,), rank + 1.0, device=device) for rank, device in enumerate(devices)]
    total = comm.reduce_add(parts, devices[-1])
    assert (total.device, total.tolist()) == (devices[-1], [sum(range(len(devices) + 1))] * 2)
    assert [part.tolist() for part in parts] == [[rank + 1] * 2 for rank in range(len(devices))]


def test_sparse_and_dense_add_up_in_either_order():
    sparse, dense = torch.eye(2).to_sparse(), torch.ones(2, 2)
    for total in comm.reduce_add_coalesced([[sparse, dense], [dense, sparse]]):
        assert total.tolist() == [[2, 1], [1, 2]]


@pytest.mark.simulated
def test_the_default_destination_is_the_current_device():
    parts = [torch.ones(1, device=index) for index in range(3)]
    with torch.accelerator.device_index(2):
        assert comm.reduce_add(parts).device == comm.gather(parts).device == torch.device("sim:2")
    with pytest.raises(RuntimeError, match="sim:3, holds none of the tensors"):
        comm.reduce_add(parts, 3)


@pytest.mark.parametrize("dim", [0, 1, -2])
@pytest.mark.parametrize("uneven", [False, True])
def test_scatter_and_gather(devices, dim, uneven):
    x = torch.randn(6, 6).to(devices[0])
    sizes = [1] * (len(devices) - 1) + [7 - len(devices)] if uneven else None
    pieces = comm.scatter(x, devices, sizes, dim)
    assert [piece.device for piece in pieces] == devices
    assert_same(on_cpu(pieces), x.cpu().split(sizes or 6 // len(devices), dim))
    assert pieces[0]._base is x
    assert_same(comm.gather(pieces, dim, "cpu"), x.cpu())

    out, whole = list(map(torch.zeros_like, pieces)), torch.zeros(6, 6, device=devices[-1])
    assert list(map(id, comm.scatter(x, dim=dim, out=out))) == list(map(id, out))
    assert comm.gather(out, dim, out=whole) is whole
    assert_same(whole.cpu(), x.cpu())


@pytest.mark.simulated
def test_scatter_copies_on_the_given_streams():
    stream = torch.Stream("sim:1")
    with simulator.counting() as counts:
        comm.scatter(torch.ones(2), [0, 1], streams=[None, stream])
    assert [transfer.stream for transfer in counts.transfers] == [0, stream.stream_id]
    with pytest.raises(RuntimeError, match=r"streams\[0\] is on sim:1"):
        comm.scatter(torch.ones(2), [0, 1], streams=[stream, stream])


X = torch.ones(4, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: comm.broadcast(X), RuntimeError, "Exactly one of 'devices' and 'out'"),
        (lambda: comm.broadcast(X, TWO, out=[X]), RuntimeError, "Exactly one of 'devices' and 'out'"),
        (lambda: comm.broadcast(X[0], out=[X[1], X]), RuntimeError, r"out\[1\] has shape \(4, 2\)"),
        (lambda: comm.broadcast_coalesced([X, X.to("meta")], TWO), RuntimeError, "but 1 is on meta"),
        (lambda: comm.broadcast_coalesced([X], []), RuntimeError, "at least one device"),
        (lambda: comm.reduce_add([X, X[0]]), ValueError, "input 1 has invalid size"),
        (lambda: comm.reduce_add([]), IndexError, "at least one tensor"),
        (lambda: comm.reduce_add_coalesced([[X], [X.T]]), ValueError, "input 1 has invalid size"),
        (lambda: comm.reduce_add_coalesced([[X], []]), ValueError, r"inputs\[1\] has 0 tensors"),
        (lambda: comm.scatter(X, []), RuntimeError, "at least one device"),
        (lambda: comm.scatter(X.sum(), TWO), RuntimeError, "without axes"),
        (lambda: comm.scatter(X, TWO, [4]), RuntimeError, "same length"),
        (lambda: comm.scatter(X, TWO, [1, 2]), RuntimeError, "sum up to its size, 4"),
        (lambda: comm.scatter(X, TWO, out=[X]), RuntimeError, "'devices' must not be specified"),
        (lambda: comm.scatter(X, out=[]), RuntimeError, "at least one output tensor"),
        (lambda: comm.scatter(X, out=[X[:2], X.T]), RuntimeError, "index 1 has incorrect shape"),
        (lambda: comm.scatter(X, out=[X[:2]]), RuntimeError, "hold 2 along dim 0, but need 4"),
        (lambda: comm.gather([]), RuntimeError, "at least one tensor"),
        (lambda: comm.gather([X, X.T]), RuntimeError, "index 1 has invalid shape"),
        (lambda: comm.gather([X], 0, "cpu", out=X), RuntimeError, "'destination' must not be specified"),
        (lambda: comm.gather([X, X], out=X), RuntimeError, "with 8 along dim 0"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
