"""A worker in another process spends its life here, running the caller's jobs one after another."""

import gc
import os
import pickle
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch

from .._errors import TransferError, not_rebuilt
from .._system.allocator import keep_freed_memory
from .._system.waiting import TICK
from .._torch.devices import made_current
from .._torch.phases import phase, recorded
from .._torch.settings import Settings
from .._transport.interface import LOOPBACK, Transport
from . import failures
from .channel import Channel
from .jobs import execute
from .log_forwarding import LogForwarder, Timed
from .protocol import CANCEL, NOTICE, Cancelled, Job, TransportCall, offer_header, parts_of
from .serialization import Classes, EncodedMessage, Serializer
from .watchdog import Heartbeat

_LINGER_SECONDS = 1.0
"""A failed transfer mostly follows another worker's death, which the caller should see first."""

_SPIN_SECONDS = 0.005
"""This is for an answer only. Between jobs a worker sleeps at once, since the user's optimizer wants its core."""


def serve_locally(rank: int, device: str, connection: int) -> None:
    serve(Channel(socket.socket(fileno=connection)), rank, torch.device(device), LOOPBACK)
    os._exit(0)  # At an orderly exit, an aborted NCCL may hang.


def serve(channel: Channel, rank: int, device: torch.device, host: str) -> None:
    """Open this end of the transport that the caller's first frame names, and serve until the caller hangs up."""
    keep_freed_memory()
    gc.freeze()  # Spares every full collection a walk over all that torch's import made.
    with made_current(device), suppress(ConnectionError):
        transport_class, endpoint, count = pickle.loads(channel.receive())
        descriptors = [channel.descriptors.popleft() for _ in range(count)]
        _Server(channel, transport_class(endpoint._replace(device=device, host=host), descriptors), rank).run()


class _WorkersRelay:
    """This is the `Relay` of a worker's replica, whose other end is the caller's `Coordinator`."""

    def __init__(self, channel: Channel, heartbeat: Heartbeat, rank: int) -> None:
        self.rank, self.size, self.on_device = rank, 1, None
        self._channel, self._heartbeat = channel, heartbeat

    def exchange(self, tag: str, payload: bytes) -> list[bytes]:
        self._channel.send(offer_header(tag) + payload)
        self._heartbeat.is_in_exchange = True
        with phase("waiting"):
            answer = self._channel.receive(spin=_SPIN_SECONDS)
        self._heartbeat.is_in_exchange = False
        if answer == CANCEL:
            raise Cancelled
        parts = parts_of(answer)
        parts.insert(self.rank, payload)
        return parts

    def sleeper(self, descriptor: int) -> Callable[[int | None], None]:
        events, is_cancelled = select.poll(), False
        for watched in (descriptor, self._channel.fileno()):
            events.register(watched, select.POLLIN)

        def sleep(_: int | None) -> None:
            # The replica looks once more before it gives up, so that it completes an exchange if the caller has.
            nonlocal is_cancelled
            if is_cancelled:
                raise Cancelled
            # In the middle of such a wait, the caller has only one thing to say.
            is_cancelled = self._channel.has_buffered() or any(at != descriptor for at, _ in events.poll(TICK * 1000))

        return sleep

    def abandon(self, error: Exception) -> NoReturn:
        raise Cancelled(error)


class _Server:
    """The server decodes each job, runs it under the caller's settings, and sends back the reply or the exception."""

    def __init__(self, channel: Channel, transport: Transport, rank: int) -> None:
        self._rank = rank
        self._channel = channel
        self._transport = transport
        self._serializer = Serializer(channel, transport.mailboxes(0), Classes(in_worker=True))
        self._log_forwarder = LogForwarder(self._serializer)
        self._heartbeat = Heartbeat(channel, transport)
        self._relay = _WorkersRelay(channel, self._heartbeat, rank)
        self._settings = Settings.capture()
        self._kept: dict[int | None, Any] = {}
        """The replicas and tapes, by the numbers of the caller's handles."""

    def run(self) -> None:
        """Serve until a transfer fails. Only this worker's end can then tell a caller that is blocked on its GPU."""
        try:
            while True:
                frame = self._channel.receive()
                if frame.startswith(NOTICE):
                    pickle.loads(frame[len(NOTICE) :]).run(self._transport)
                elif not frame.startswith(CANCEL):  # That has crossed our last reply.
                    self._heartbeat.is_in_job = True
                    self._serve(frame)
                    self._heartbeat.is_in_job = False
        except TransferError as error:
            self._channel.send(failures.pack(error, self._serializer.classes))
            self._transport.abort()
            time.sleep(_LINGER_SECONDS if error.out_of_memory is None else 0)

    def _serve(self, frame: bytes) -> None:
        try:
            try:
                message = self._reply_to(self._decode(frame))
            except TransferError:
                raise
            except BaseException:
                self._transport.miss_pass(self._relay)
                raise
        except TransferError:
            raise
        except BaseException as error:
            cause = error.args[0] if isinstance(error, Cancelled) and error.args else error
            self._channel.send(failures.pack(cause, self._serializer.classes))
            del cause
        else:
            self._channel.send(message.frame)
            message.send_tensors()
            self._transport.post()

    def _decode(self, frame: bytes) -> Job:
        try:
            decode = self._serializer.accept(frame)
        except Exception as error:
            raise TransferError.caused_by(error) from None
        self._transport.wait()
        try:
            job: Job = decode()
        except Exception as error:
            raise not_rebuilt("an argument", error) from None
        return job

    def _reply_to(self, job: Job) -> EncodedMessage:
        if job.is_timed:
            with recorded() as timelines, phase("job"):
                message = self._reply_to(job._replace(is_timed=False))
            self._log_forwarder.send(Timed(self._rank, timelines[None]))
            return message
        self._prepare(job)
        # The caller has had the warnings of the imports that loading makes.
        with self._log_forwarder.forwarding(with_warnings=not job.is_setup):
            return self._serializer.encode(self._do(job))

    def _prepare(self, job: Job) -> None:
        for number in job.dropped:
            self._kept.pop(number, None)
        if job.threads and torch.get_num_threads() != job.threads:
            torch.set_num_threads(job.threads)
        if job.imports is not None:
            job.imports.adopt()
        if job.settings is not None:
            if job.settings.process_wide != self._settings.process_wide or job.is_setup:
                job.settings.adopt_process_wide()
            self._settings = job.settings

    def _do(self, job: Job) -> Any:
        if isinstance(job.request, TransportCall):
            result = job.request.run(self._transport)
            self._transport.wait()
            return result
        self._relay.size = job.replicas
        with self._settings.thread.applied(), self._transport.peers(self._relay) as peers:
            reply, kept = execute(job.request, self._kept.get(job.subject), self._transport, peers)
        if job.product is not None:
            self._kept[job.product] = kept
        return reply
