"""A worker's life: running the caller's jobs, one after another."""

import gc
import socket
from contextlib import suppress
from typing import Any

import torch

from .._errors import not_rebuilt
from .._links.segment import Segment
from .._machine.allocator import keep_freed_memory
from .._replica.messages import Forward, Load
from .._replica.replica import Replica, Tape
from .._settings import Settings
from . import failures
from .channel import Channel
from .protocol import ANSWER, CANCEL, Done, Halted, Job, offer_header
from .remarks import Reporter
from .wire import Wire

_SPIN_SECONDS = 0.005
"""For an answer only. Between jobs a worker sleeps at once, since the user's loss and optimizer want its core."""


def serve(connection: int, inbox: int, outbox: int, rank: int) -> None:
    keep_freed_memory()
    gc.freeze()  # Spares every full collection a walk over all that torch's import made.
    wire = Wire(Channel(socket.socket(fileno=connection)), Segment(outbox), Segment(inbox), in_worker=True)
    with suppress(ConnectionError):
        _Server(wire, rank).run()


class _Server:
    """Also the `Peers` of the replicas that it runs."""

    def __init__(self, wire: Wire, rank: int) -> None:
        self.rank = rank
        self.size = 0
        self._wire = wire
        self._reporter = Reporter(wire)
        self._settings = Settings.capture()
        self._replicas: dict[int | None, Replica] = {}
        self._tapes: dict[int | None, tuple[Replica, Tape]] = {}

    def run(self) -> None:
        while True:
            frame = self._wire.channel.receive()
            if frame.startswith((ANSWER, CANCEL)):  # It crossed our last reply.
                continue
            try:
                job = self._decode(frame)
                # The caller has had the warnings of the imports that loading makes.
                with self._reporter.reporting(passes_warnings=not isinstance(job.request, Load)):
                    done = Done(self._do(job))
                self._wire.send(done)
            except BaseException as error:
                self._wire.send(failures.pack(error, self._wire))

    def _decode(self, frame: bytes) -> Job:
        try:
            job: Job = self._wire.decode(frame)
        except Exception as error:
            raise not_rebuilt("an argument", error) from None
        return job

    def _do(self, job: Job) -> Any:
        self._forget(job.forget)
        self.size = job.replicas
        if torch.get_num_threads() != job.threads:
            torch.set_num_threads(job.threads)
        if job.surroundings is not None:
            job.surroundings.adopt()
        if job.settings is not None:
            self._settings = job.settings
            self._settings.adopt_process_wide()

        if isinstance(job.request, Load):
            self._replicas[job.product] = Replica(job.request)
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

    def _forget(self, numbers: list[int]) -> None:
        for number in numbers:
            self._tapes.pop(number, None)
            self._replicas.pop(number, None)

    def exchange(self, tag: str, payload: bytes) -> bytes:
        self._wire.channel.send(offer_header(tag, payload) + payload)
        answer = self._wire.channel.receive(spin=_SPIN_SECONDS)
        if answer == CANCEL or len(answer) != len(ANSWER) + (self.size - 1) * len(payload):
            raise Halted
        place = len(ANSWER) + self.rank * len(payload)
        return answer[len(ANSWER) : place] + payload + answer[place:]
