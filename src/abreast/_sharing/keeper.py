"""The keeper is a small process that holds file descriptors until their receiver comes, even if the sender has gone.

It is run by its path, and so starts without importing torch. Each connection makes one request: a ticket with a
descriptor deposits it, and a ticket alone claims it. The keeper ends as soon as it has nothing left to hold.
"""

import errno
import os
import select
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress

TICKET_BYTES = 32
PATIENCE = 30.0
"""Seconds that either end of a connection waits for the other."""

_LINGER = 0.25
"""Idle seconds between checks of whether to exit. They also let one keeper serve a run of parcels."""


def main() -> None:
    listener = socket.socket(fileno=int(sys.argv[1]))
    if os.fork():  # So that the sender has no child to wait for.
        os._exit(0)
    address = listener.getsockname()
    held: dict[bytes, tuple[int, list[int]]] = {}
    # The listener has the number that it had in the sender, which may be above the 1,023 that `select()` can take.
    arrivals = select.poll()
    arrivals.register(listener, select.POLLIN)
    arrivals.poll(PATIENCE * 1000)
    while True:
        if arrivals.poll(_LINGER * 1000):
            with suppress(OSError, ValueError), listener.accept()[0] as connection:
                _serve(connection, held)
            continue
        alive = _alive({pid for _, pids in held.values() for pid in pids})
        for ticket in [ticket for ticket, (_, pids) in held.items() if alive.isdisjoint(pids)]:
            os.close(held.pop(ticket)[0])
        if not held:
            break
    if isinstance(address, str):
        os.unlink(address)


def _serve(connection: socket.socket, held: dict[bytes, tuple[int, list[int]]]) -> None:
    connection.settimeout(PATIENCE)
    message, descriptors, _, _ = socket.recv_fds(connection, 1 << 16, 1)
    ticket, pids = message[:TICKET_BYTES], message[TICKET_BYTES:]
    if descriptors:
        held[ticket] = descriptors[0], list(map(int, pids.split()))
        connection.sendall(b"+")
    elif ticket in held:
        socket.send_fds(connection, [b"+"], [held[ticket][0]])
        os.close(held.pop(ticket)[0])


def _alive(pids: set[int]) -> set[int]:
    alive = set()
    for pid in pids:
        import psutil  # Not sooner, since most descriptors are claimed at once, and the sender waits for our start.

        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                alive.add(pid)
    return alive


def request(address: str, ticket: bytes, pids: Sequence[int] = (), deposit: int | None = None) -> list[int]:
    """Deposit a descriptor for as long as one of `pids` lives, or claim one. Raise `OSError` if that fails."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(PATIENCE)
        connection.connect(address)
        message = ticket + " ".join(map(str, pids)).encode()
        socket.send_fds(connection, [message], [] if deposit is None else [deposit])
        answer, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
    if not answer:
        raise ConnectionResetError("the request was not served")
    if deposit is None and not descriptors:  # The kernel drops one for which the receiver has no room.
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return descriptors


if __name__ == "__main__":
    main()
