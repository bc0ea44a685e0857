"""A job is one request to the first so many replicas. Every worker does its part with `execute`, wherever it runs."""

from typing import Any

from .._replica.messages import Backward, Forward, Load
from .._replica.replica import Replica
from .._transport.interface import Transport
from .._transport.peers import Peers

Request = Load | Forward | Backward


class Handle:
    """A handle stands for something of which each worker keeps its own: a replica, or the tape of a pass.

    Workers in other processes know it by its number, and drop theirs after the handle has been dropped.
    """

    def __init__(self, number: int, keepers: int, dropped: dict[int, int]) -> None:
        self.number = number
        self._keepers, self._dropped = keepers, dropped
        self.value: Any = None
        """What the worker in this process keeps."""

    def __del__(self) -> None:
        self._dropped[self.number] = self._keepers


def execute(request: Request, subject: Any, transport: Transport, peers: Peers) -> tuple[Any, Any]:
    """Return the reply to a request, and what the worker is to keep. `subject` is what an earlier one had it keep."""
    if isinstance(request, Load):
        return None, Replica(request, transport)
    if isinstance(request, Forward):
        reply, tape = subject.forward(request.for_rank(peers.rank), peers)
        return reply, (subject, tape)
    replica, tape = subject
    reply, tape = replica.backward(tape, request.for_rank(peers.rank), peers)
    return reply, (replica, tape)


class InProcessWorker:
    """This worker runs replica 0 in the caller's own thread, while the other workers run theirs.

    It needs no messages: it has the caller's settings, generators and end of the transport.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def run(self, request: Request, subject: Handle | None, product: Handle | None, peers: Peers) -> Any:
        request = request.for_this_process() if isinstance(request, Load) else request._replace(rng=None)
        reply, kept = execute(request, subject and subject.value, self._transport, peers)
        if product is not None:
            product.value = kept
        return reply
