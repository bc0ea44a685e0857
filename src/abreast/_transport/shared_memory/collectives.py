"""Replicas on one machine exchange through shared memory, without the caller's help and without a socket.

Each replica publishes its payload, counts its arrival in a table, and waits until all have arrived. A replica that has
waited for a while sleeps on a pipe, its *doorbell*, which is rung only if the table says that it sleeps.
"""

import os
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from ..._errors import disagreement
from ..._system.lifetimes import OnDrop
from ..._system.waiting import spin_seconds
from ..._torch.phases import phase
from ..peers import Relay
from .scratch import TABLE_BYTES, Region
from .segment import SharedSegment

_RUNNING, _SPINNING, _ASLEEP = range(3)
_COLUMNS = 7


def fence() -> None:
    """Keep this process's earlier reads and writes of shared memory before its later ones, as a lock does."""
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()


class SharedPeers:
    """The `Peers` of one process's replica."""

    on_device = None

    def __init__(self, rank: int, scratch: SharedSegment, doorbell: int, bell_pushes: Sequence[int]) -> None:
        """`doorbell` is the reading end of this replica's pipe, and `bell_pushes` are the writing ends of all."""
        self.rank, self.size = rank, len(bell_pushes)
        self.scratch = scratch
        self.relay: Relay | None = None
        self.count = 0
        """The number of the latest exchange. It only ever rises, so that the table need not be cleared."""
        self.while_waiting: Callable[[], None] | None = None
        """Called when `wake` reaches this replica in a wait, to do work that others may be waiting for."""
        self._doorbell, self._bell_pushes = doorbell, bell_pushes
        self._closer = closing([doorbell, *bell_pushes])
        self._table = scratch.memory(TABLE_BYTES)[: 8 * _COLUMNS * self.size].cast("q")
        # A replica that has gone on writes its next payload while a slower one still reads its last.
        self._regions = [Region(scratch, rank, self.size, use) for use in range(2)]

    def begin(self, count: int) -> None:
        """Go on from this number of exchanges, among as many replicas as the relay has."""
        assert self.relay is not None
        most, self.size, self.count, self.while_waiting = len(self._bell_pushes), self.relay.size, count, None
        columns = [self._table[at * most : at * most + self.size] for at in range(_COLUMNS)]
        self._arrivals, self._states, self._news, *places = columns
        self._offsets, self._lengths = places[:2], places[2:]
        self._states[self.rank] = _RUNNING

    def exchange(self, tag: str, payload: bytes) -> list[bytes]:
        self.count = count = self.count + 1
        header, offsets, lengths = tag.encode() + b"\0", self._offsets[count % 2], self._lengths[count % 2]
        length = len(header) + len(payload)
        self._regions[count % 2].trim(length)
        offset = self._regions[count % 2].reserve(length)
        memory = self.scratch.memory(offset + length)
        memory[offset : offset + len(header)] = header
        memory[offset + len(header) : offset + length] = payload
        offsets[self.rank], lengths[self.rank] = offset, length
        fence()
        self._arrivals[self.rank] = count
        fence()
        if min(self._arrivals) >= count:
            self._news[:] = array("q", [1] * self.size)
            self._wake_all()
        else:
            self.wait_until(lambda: min(self._arrivals) >= count)
        fence()

        memory, parts = self.scratch.memory(max(map(int.__add__, offsets, lengths))), []
        for offset, length in zip(offsets, lengths, strict=True):
            if length < len(header) or memory[offset : offset + len(header)] != header:
                assert self.relay is not None
                self.relay.abandon(disagreement())
            parts.append(memory[offset + len(header) : offset + length].tobytes())
        return parts

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for something that another replica does. That one must then call `wake`."""
        assert self.relay is not None
        with phase("waiting"):
            give_up = time.perf_counter() + spin_seconds(self.size)
            while not (is_over := self._look(condition, _SPINNING)) and time.perf_counter() < give_up:
                os.sched_yield()
            if not is_over:
                sleep = self.relay.sleeper(self._doorbell)
                while not self._look(condition, _ASLEEP):
                    if self.is_everyone_waiting():  # Some waits end just for that.
                        self._wake_all()
                    sleep(next((rank for rank, state in enumerate(self._states) if state == _RUNNING), None))
                    with suppress(BlockingIOError):
                        os.read(self._doorbell, 4096)
            self._states[self.rank] = _RUNNING

    def _look(self, condition: Callable[[], bool], state: int) -> bool:
        """Do the work that has come up, and test the condition. Whatever happens after that finds `state` entered."""
        while True:
            self._states[self.rank] = state
            fence()
            if not self._news[self.rank]:
                return condition()
            self._states[self.rank], self._news[self.rank] = _RUNNING, 0
            fence()
            if self.while_waiting is not None:
                self.while_waiting()

    def is_everyone_waiting(self) -> bool:
        return not any(self._news) and _RUNNING not in self._states and not any(self._news)

    def wake(self, rank: int) -> None:
        """Tell a replica that there is news for it."""
        self._news[rank] = 1
        fence()
        if self._states[rank] == _ASLEEP:
            self._ring(rank)

    def _wake_all(self) -> None:
        fence()
        for rank, state in enumerate(self._states):
            if state == _ASLEEP and rank != self.rank:
                self._ring(rank)

    def _ring(self, rank: int) -> None:
        with suppress(BlockingIOError, BrokenPipeError):  # It has been rung already, or its owner has died.
            os.write(self._bell_pushes[rank], b"!")


def open_doorbells(count: int) -> tuple[list[int], list[int]]:
    """Return the reading ends and the writing ends of some pipes that never block."""
    ends: list[int] = []
    try:
        for _ in range(count):
            ends += os.pipe()
    except OSError:
        for end in ends:
            os.close(end)
        raise
    for end in ends:
        os.set_blocking(end, False)
    return ends[::2], ends[1::2]


def closing(descriptors: Sequence[int]) -> OnDrop:
    """Return an object that closes some descriptors when it is dropped."""
    return OnDrop(*[partial(os.close, it) for it in descriptors])
