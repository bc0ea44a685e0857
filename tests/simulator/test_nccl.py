"""The stand-in for NCCL is asynchronous, tells no peer of a fault, and holds up whatever depends on it."""

import signal
import threading
import time

import pytest
import torch

from tests import simulator
from tests.support import wait_until

pytestmark = pytest.mark.simulated


def ranks_tensors(size, length=2):
    return [torch.full((length,), rank + 1.0).to(rank) for rank in range(size)]


def test_collectives_give_their_results_without_a_host_wait(groups):
    ranks, tensors = groups(3), ranks_tensors(3, 100_000)
    wholes = [it.new_empty(3) for it in tensors]
    with simulator.counting() as counts:
        for group, x, whole in zip(ranks, tensors, wholes, strict=True):
            group._allgather_base(whole, x[:1])
            group.allreduce([x])
            group.reduce([x])
            group.broadcast([x[:1]]).wait()
    assert ([it.name for it in counts.on(2).transfers], counts.host_waits) == (
        ["allgather", "allreduce", "reduce", "broadcast"],
        [],
    )
    assert [it[:2].tolist() for it in tensors] == [[18, 18], [18, 6], [18, 6]]
    assert [it.tolist() for it in wholes] == [[1, 2, 3]] * 3


def test_two_ranks_that_both_send_first_need_to_coalesce(groups):
    ranks, tensors = groups(2), ranks_tensors(2)
    for group, x in zip(ranks, tensors, strict=True):
        group._start_coalescing()
        group.send([x[:1]], 1 - group.rank(), 0)
        group.recv([x[1:]], 1 - group.rank(), 0)
        group._end_coalescing().wait()
    assert [it.tolist() for it in tensors] == [[1, 2], [2, 1]]
    works = [group.send([x], 1 - group.rank(), 0) for group, x in zip(ranks, tensors, strict=True)]
    found = []
    wait_until(lambda: found.extend(simulator.take_violations()) or len(found) == 2)
    assert all("runs ('send'" in it for it in found)
    assert not any(work.is_completed() for work in works)


def test_a_result_must_be_waited_for_and_an_abort_tells_no_peer_and_leaves_poison(groups):
    (ours, theirs), (x, _) = groups(2), ranks_tensors(2)
    work = ours.allreduce([x])
    with pytest.raises(RuntimeError, match="not waited for its writer, allreduce"):
        x.clone()
    assert len(simulator.take_violations()) == 1
    theirs.abort()
    time.sleep(0.1)
    assert (work.is_completed(), simulator.in_flight()) == (False, 1)
    ours.abort()
    work.wait()
    assert x.isnan().all()
    with pytest.raises(RuntimeError, match="aborted"):
        ours.allreduce([x])


@pytest.mark.parametrize(
    "action",
    [
        lambda work, x: (work.wait(), x.clone()),
        lambda work, x: torch.sim.synchronize(),
        lambda work, x: torch.sim.empty_cache(),
        lambda work, x: torch.special.airy_ai(x),
    ],
    ids=["a dependent kernel", "synchronize", "empty_cache", "a first launch"],
)
def test_a_spinning_operation_blocks_a_thread_beyond_ctrl_c(groups, action):
    (ours, _), (x, _) = groups(2), ranks_tensors(2)
    work, start = ours.send([x], 1, 0), time.monotonic()
    threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    threading.Timer(0.2, ours.abort).start()
    with pytest.raises(KeyboardInterrupt):
        action(work, x)
    assert time.monotonic() - start >= 0.2


def test_it_refuses_what_nccl_refuses(groups):
    (ours, _), x = groups(2), torch.ones(2, 2, device="sim:0")
    for tensor, text in ((x.cpu(), "on a GPU"), (x.T, "contiguous"), (x * 1j, "not supported")):
        with pytest.raises((ValueError, TypeError), match=text):
            ours.allreduce([tensor])
    with pytest.raises(RuntimeError, match="Duplicate GPU"):
        groups(2, [0, 0])[0].allreduce([x])
