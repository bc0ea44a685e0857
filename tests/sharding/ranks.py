"""Replicas that are threads, for tests that track thousands of small programs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from abreast._batch.placements import Partial, Sharding
from abreast._batch.tree import flatten
from abreast._errors import Disagreement
from abreast._replica import tracked
from abreast._sharding.collectives import Communicator
from abreast._sharding.placement import dense_strides, partial_weights
from abreast._sharding.provenance import ModelTensors
from abreast._sharding.tensor import local_of
from abreast._sharding.tracker import Tracker

NO_MODEL = ModelTensors.of([], [], torch.device("cpu"))


class Table:
    """Where the ranks exchange. One runs at a time, with the random state that it left, as if it were a process."""

    def __init__(self, size):
        self.size = size
        self.offers = [None] * size
        self.barrier = threading.Barrier(size, timeout=30)
        self.turn = threading.Lock()


class Seat:
    on_device = None

    def __init__(self, table, rank):
        self.table, self.rank, self.size = table, rank, table.size

    def exchange(self, tag, payload):
        table, random = self.table, torch.get_rng_state()
        table.offers[self.rank] = tag, payload
        table.turn.release()
        try:
            table.barrier.wait()
            tags, parts = zip(*table.offers, strict=True)
            table.barrier.wait()
        finally:
            table.turn.acquire()
            torch.set_rng_state(random)
        if len(set(tags)) > 1:
            raise Disagreement
        return list(parts)


class Outcome(NamedTuple):
    outputs: list
    gradients: list
    report: object = None


def cotangent(output, index):
    generator = torch.Generator().manual_seed(index)
    return torch.randn(output.shape, generator=generator, dtype=output.dtype)


def is_differentiable(value):
    return torch.is_tensor(value) and value.requires_grad and value.layout == torch.strided


def gradients_of(roots, seeds, leaves):
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    found = iter(torch.autograd.grad(roots, wanted, seeds, allow_unused=True) if roots and wanted else ())
    return [next(found, None) if leaf.requires_grad else None for leaf in leaves]


def run_plain(program, tensors):
    """Return what `program(*tensors)` gives, with the gradients of a fixed function of it."""
    leaves = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in tensors]
    torch.manual_seed(0)
    outputs = flatten(program(*[leaf.clone() for leaf in leaves]))[0]
    roots = {index: output for index, output in enumerate(outputs) if is_differentiable(output)}
    seeds = [cotangent(output, index) for index, output in roots.items()]
    return Outcome(outputs, gradients_of(list(roots.values()), seeds, leaves))


def run_split(program, tensors, placements, shares):
    """Do the same in one thread for each of `shares`, with the tensors sharded as `placements` say."""
    size, table = len(shares), Table(len(shares))
    layouts = [
        Partial.sum(shares) if at is None else Sharding(at, it.shape, dense_strides(it.shape, it.stride()), size)
        for it, at in zip(tensors, placements, strict=True)
    ]

    def rank_runs(rank):
        leaves = [
            layout.scatter(tensor.detach())[rank].clone().requires_grad_(tensor.requires_grad)
            for tensor, layout in zip(tensors, layouts, strict=True)
        ]
        given = [
            layout.wrap(leaf.clone()) if type(layout) is Sharding else leaf.clone()
            for leaf, layout in zip(leaves, layouts, strict=True)
        ]
        tracker = Tracker(Communicator(Seat(table, rank)), shares, NO_MODEL, own_dropout=False)
        tracker.provenance.record_arguments(given, [])
        torch.manual_seed(0)
        with tracker.following():
            result = program(*given)
        outputs = flatten(result)[0]
        summary = tracked.summarize(tracker, outputs)
        tracked.agree(tracker, summary.digest)

        own = list(map(local_of, outputs))
        roots = {index: output for index, output in enumerate(own) if is_differentiable(output)}
        spreads = [summary.shardings.get(index, Partial(partial_weights(size))).scatter for index in roots]
        seeds = [spread(cotangent(outputs[index], index))[rank] for spread, index in zip(spreads, roots, strict=True)]
        gradients = gradients_of(list(roots.values()), seeds, leaves)
        tracker.communicator.exchange("done", b"")
        return Outcome(own, gradients, tracker.work.report()), summary.shardings

    def in_turn(rank):
        try:
            with table.turn:
                return rank_runs(rank)
        except BaseException:
            table.barrier.abort()
            raise

    with ThreadPoolExecutor(size) as threads:
        futures = [threads.submit(in_turn, rank) for rank in range(size)]
    errors = [error for future in futures if (error := future.exception())]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
    outcomes, (shardings, *_) = zip(*(future.result() for future in futures), strict=True)

    def joined(index, parts):
        with torch.no_grad():
            return (
                shardings[index].gather(parts).requires_grad_(parts[0].requires_grad)
                if index in shardings
                else parts[0]
            )

    outputs = [joined(*pair) for pair in enumerate(zip(*(it.outputs for it in outcomes), strict=True))]
    gradients = [
        layout.gather(parts) for layout, *parts in zip(layouts, *(it.gradients for it in outcomes), strict=True)
    ]
    return Outcome(outputs, gradients, outcomes[0].report)


def assert_alike(found, expected):
    """A gradient that is missing counts as zeros."""
    for ours, theirs in zip(found.outputs, expected.outputs, strict=True):
        if torch.is_tensor(theirs):
            assert ours.requires_grad == theirs.requires_grad
            assert_close(ours, theirs)
        else:
            assert ours == theirs or (ours != ours and theirs != theirs)
    for ours, theirs in zip(found.gradients, expected.gradients, strict=True):
        if ours is not None or theirs is not None:
            assert_close(
                torch.zeros_like(theirs) if ours is None else ours, torch.zeros_like(ours) if theirs is None else theirs
            )


def assert_close(ours, theirs):
    tolerance = {"rtol": 1e-9, "atol": 1e-10} if theirs.dtype in (torch.float64, torch.complex128) else {}
    torch.testing.assert_close(ours.detach().to_dense(), theirs.detach().to_dense(), equal_nan=True, **tolerance)
