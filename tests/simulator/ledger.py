"""Reads what any simulated process has done on its devices, and can make one of its allocations fail.

Each process keeps a ledger in a file, in the layout of `native/ledger.h`. A device has the index that it has in that
process, so a worker's own GPU has the model's.
"""

import ctypes
import mmap
import os
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .building import LEDGERS

_ENTRIES = 1 << 18
_KINDS = ("kernel", "host wait", "transfer", "allocation", "reseed", "communicator")


class _Entry(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_int32),
        *[(name, ctypes.c_int16) for name in ("device", "stream")],
        *[(name, ctypes.c_int64) for name in ("bytes", "allocated", "overlapped")],
        ("name", ctypes.c_char * 48),
        ("line", ctypes.c_char * 56),
    )


class _Ledger(ctypes.Structure):
    _fields_ = (
        *[(name, ctypes.c_int64) for name in ("length", "allocations_until_failure", "has_failed", "in_flight")],
        ("allocated", ctypes.c_int64 * 4),
        ("ring", _Entry * _ENTRIES),
    )


def _ledger(pid):
    with open(Path(os.environ[LEDGERS], str(pid or os.getpid())), "a+b") as file:
        file.truncate(ctypes.sizeof(_Ledger))
        return _Ledger.from_buffer(mmap.mmap(file.fileno(), 0))


class Entry(NamedTuple):
    """One thing that a process has done on a device."""

    kind: str
    name: str
    """An operator's name, "host-to-device", "device-to-host", "device-to-device", or an NCCL operation's name."""
    device: int
    stream: int
    """The default streams are 0 to 3, and any other has its `stream_id`."""
    bytes: int
    allocated: int
    """The bytes that were allocated on the device just afterwards."""
    overlapped: int
    """For a kernel, how many NCCL operations have been issued that it does not wait for."""
    line: str
    """The end of the Python file's name and the line, or the target of a copy between devices."""

    def __repr__(self):
        details = [f"of {self.bytes} bytes"] * bool(self.bytes) + [f"({self.line})"] * bool(self.line)
        return " ".join([self.kind, self.name, f"on sim:{self.device}", *details])


def _of_kind(kind):
    return property(lambda self: [entry for entry in self.entries if entry.kind == kind])


class Counts:
    """The entries of one process over some time, in the order in which the host issued them."""

    kernels, host_waits, transfers, allocations, reseeds, communicators = map(_of_kind, _KINDS)

    def __init__(self, entries=()):
        self.entries = list(entries)

    def on(self, device):
        return Counts(entry for entry in self.entries if entry.device == device)

    @property
    def peak_bytes(self):
        """The most that was allocated on one device, including what was there before."""
        return max((entry.allocated for entry in self.entries), default=0)


def counts(pid=None, since=0):
    """Return all that a process, by default this one, has done."""
    ledger = _ledger(pid)
    assert ledger.length - since <= _ENTRIES, "The ledger has overwritten its oldest entries. Count less at a time."
    ring = ledger.ring
    raw = (ring[index % _ENTRIES] for index in range(since, ledger.length))
    return Counts(
        Entry(_KINDS[it.kind], it.name.decode(), *(getattr(it, name) for name in Entry._fields[2:-1]), it.line.decode())
        for it in raw
    )


@contextmanager
def counting(pid=None):
    """Yield `Counts` that are filled, on leaving, with what a process has done meanwhile."""
    start, found = _ledger(pid).length, Counts()
    try:
        yield found
    finally:
        found.entries = counts(pid, start).entries


def in_flight(pid=None):
    """Return how many of a process's NCCL operations have been issued, and have neither finished nor been aborted."""
    return _ledger(pid).in_flight


class Failure:
    """This tells whether an injected failure has struck."""

    def __init__(self, ledger):
        self._ledger = ledger

    @property
    def has_struck(self):
        return bool(self._ledger.has_failed)


@contextmanager
def fail_allocation(number, pid=None):
    """Within this context, make a process's `number`-th device allocation, from 1, raise `torch.OutOfMemoryError`."""
    ledger = _ledger(pid)
    ledger.has_failed, ledger.allocations_until_failure = False, number
    try:
        yield Failure(ledger)
    finally:
        ledger.allocations_until_failure = 0


def take_violations():
    """Return and forget the races, early frees and mismatched NCCL operations of all processes, dead ones included."""
    # The file only grows, since a process may have opened it already, and be about to write.
    (path := Path(os.environ[LEDGERS], "violations")).touch()
    new = path.read_text().split("\n")[len(_taken) : -1]
    _taken.extend(new)
    return new


_taken = []
