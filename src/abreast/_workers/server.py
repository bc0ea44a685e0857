"""A worker's life: running the caller's jobs, one after another."""

import gc
import itertools
import pickle
import socket
from contextlib import suppress
from typing import Any

import torch

from .._errors import TransferError, not_rebuilt, summarize
from .._replica.messages import Forward, Load
from .._replica.replica import Replica
from .._replica.tape import Tape
from .._system.allocator import keep_freed_memory
from .._torch.devices import made_current
from .._torch.phases import phase, recorded
from .._torch.settings import Settings
from .._transport.distributed.transport import LOOPBACK, Port
from .._transport.shared_memory.segment import Segment
from . import failures
from .channel import Channel
from .log_forwarding import GOING_ON, HELD_UP, Reporter, Timed
from .posts import Mailboxes, Transfers
from .protocol import ANSWER, CANCEL, ERRAND, Cancelled, Errand, Job, is_setup, offer_header, parts_of
from .serialization import Classes, Letter, Wire

_SPIN_SECONDS = 0.005
"""For an answer only. Between jobs a worker sleeps at once, since the user's loss and optimizer want its core."""


def serve_locally(rank: int, device: str, connection: int, *boxes: int) -> None:
    """`boxes` are the descriptors of an outbox and an inbox, if the link is shared memory."""
    mailboxes = Mailboxes(*map(Segment, boxes)) if boxes else None
    serve(Channel(socket.socket(fileno=connection)), mailboxes, rank, rank, torch.device(device), LOOPBACK)


def serve(channel: Channel, mailboxes: Mailboxes | None, rank: int, seat: int, device: torch.device, host: str) -> None:
    keep_freed_memory()
    gc.freeze()  # Spares every full collection a walk over all that torch's import made.
    with made_current(device), suppress(ConnectionError):
        port = None if mailboxes else Port(seat, device, host)
        post = mailboxes if port is None else Transfers(port, 0)
        assert post is not None
        _Server(Wire(channel, post, Classes(in_worker=True)), port, rank).run()


class _Server:
    """Also the `Peers` of the replicas that it runs."""

    def __init__(self, wire: Wire, port: Port | None, rank: int) -> None:
        self.rank = rank
        self.size = 0
        self._wire = wire
        self._port = port
        self._reporter = Reporter(wire)
        self._settings = Settings.capture()
        self._replicas: dict[int | None, Replica] = {}
        self._tapes: dict[int | None, tuple[Replica, Tape]] = {}

    def run(self) -> None:
        channel = self._wire.channel
        while True:
            frame = channel.receive()
            if frame.startswith(ERRAND):
                pickle.loads(frame[len(ERRAND) :]).run(self._port)
            elif not frame.startswith((ANSWER, CANCEL)):  # Those have crossed our last reply.
                try:
                    self._send(self._reply_to(self._open(frame)))
                except BaseException as error:
                    channel.send(failures.pack(error, self._wire.classes))

    def _send(self, letter: Letter) -> None:
        self._wire.channel.send(letter.frame)
        letter.dispatch_tensors()

    def _open(self, frame: bytes) -> Job:
        try:
            load = self._wire.accept(frame)
        except Exception as error:
            raise TransferError(summarize(error)) from None
        if self._port is not None:
            self._wait_for(self._port)
        try:
            job: Job = load()
        except Exception as error:
            raise not_rebuilt("an argument", error) from None
        return job

    def _wait_for(self, port: Port) -> None:
        ticks = itertools.count()
        port.wait(lambda: None if next(ticks) else self._wire.channel.send(HELD_UP))
        if next(ticks):
            self._wire.channel.send(GOING_ON)

    def _reply_to(self, job: Job) -> Letter:
        if job.is_timed:
            with recorded() as lanes, phase("job"):
                letter = self._reply_to(job._replace(is_timed=False))
            self._reporter.send(Timed(self.rank, lanes[None]))
            return letter
        self._prepare(job)
        # The caller has had the warnings of the imports that loading makes.
        with self._reporter.reporting(passes_warnings=not is_setup(job.request)):
            return self._wire.encode(self._do(job))

    def _prepare(self, job: Job) -> None:
        for number in job.forget:
            self._tapes.pop(number, None)
            self._replicas.pop(number, None)
            if self._port is not None:
                self._port.arenas.pop(number, None)
        self.size = job.replicas
        if torch.get_num_threads() != job.threads:
            torch.set_num_threads(job.threads)
        if job.surroundings is not None:
            job.surroundings.adopt()
        if job.settings is not None:
            if job.settings.process_wide != self._settings.process_wide or is_setup(job.request):
                job.settings.adopt_process_wide()
            self._settings = job.settings

    def _do(self, job: Job) -> Any:
        if isinstance(job.request, Errand):
            assert self._port is not None
            job.request.run(self._port)
            self._port.wait()
            return self._port.complaint
        if isinstance(job.request, Load):
            self._replicas[job.product] = Replica(job.request, self._port)
            return None

        reply: Any
        tape: Tape | None
        with self._settings.thread.applied():
            if isinstance(job.request, Forward):
                replica = self._replicas[job.subject]
                reply, tape = replica.forward(job.request, self)
            else:
                replica, tape = self._tapes[job.subject]
                reply, tape = replica.backward(tape, job.request, self)
        if tape is not None and job.product is not None:
            self._tapes[job.product] = replica, tape
        return reply

    def exchange(self, tag: str, payload: bytes) -> list[bytes]:
        self._wire.channel.send(offer_header(tag) + payload)
        with phase("waiting"):
            answer = self._wire.channel.receive(spin=_SPIN_SECONDS)
        if answer == CANCEL:
            raise Cancelled
        parts = parts_of(answer)
        parts.insert(self.rank, payload)
        return parts
