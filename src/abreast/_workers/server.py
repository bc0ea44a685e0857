"""A worker spends its life here, running the caller's instructions one after another."""

import gc
import os
import pickle
import select
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, NoReturn

import torch

from .._errors import TransferError, WorkerError
from .._program import instructions
from .._program.replica import Replica
from .._system.allocator import keep_freed_memory
from .._system.waiting import TICK, spin_seconds
from .._torch.devices import made_current
from .._torch.phases import phase, recorded
from .._torch.settings import Settings
from .._transport.interface import LOOPBACK, Transport
from . import failures, protocol
from .channel import Channel
from .log_forwarding import LogForwarder, Timed
from .protocol import ANSWER, BATCH, CALL, CANCEL, DONE, FAILED, NUMBERS, REFUSED, Cancelled, decode
from .watchdog import Heartbeat

_LINGER_SECONDS = 1.0
"""A failed transfer mostly follows another worker's death, which the caller should see first."""
_WITH_USERS_CODE = (instructions.CallRowwise, instructions.Backward)


def serve_locally(device: str, connection: int) -> None:
    serve(Channel(socket.socket(fileno=connection)), torch.device(device), LOOPBACK)
    os._exit(0)  # At an orderly exit, an aborted NCCL may hang.


def serve(channel: Channel, device: torch.device, host: str) -> None:
    """Open this end of the transport that the caller's first frame names, and serve until the caller hangs up."""
    keep_freed_memory()
    gc.freeze()  # Spares every full collection a walk over all that torch's import made.
    channel.descriptors = protocol.arrived_descriptors
    with made_current(device), suppress(ConnectionError):
        transport_class, endpoint, count = pickle.loads(channel.receive())
        descriptors = [channel.descriptors.popleft() for _ in range(count)]
        _Server(channel, transport_class(endpoint._replace(device=device, host=host), descriptors)).run()


class _WorkersRelay:
    """The `Relay` of a worker's replica, whose other end is the caller's `Coordinator`."""

    def __init__(self, channel: Channel, heartbeat: Heartbeat, rank: int) -> None:
        self.rank, self.size, self.on_device = rank, 1, None
        self.spin = 0.0
        """How long to poll for the caller's next frame before sleeping."""
        self.unhandled: list[bytes] = []
        """The frames that have come before an answer, or in its place."""
        self._channel, self._heartbeat = channel, heartbeat

    def exchange(self, tag: str, payload: bytes) -> list[bytes]:
        self._channel.send(protocol.offer_header(tag) + payload)
        self._heartbeat.is_in_exchange = True
        with phase("waiting"):
            # Before it cancels, the caller sends what it has held back.
            while not (answer := self._channel.receive(spin=self.spin)).startswith((ANSWER, CANCEL)):
                self.unhandled.append(answer)
        self._heartbeat.is_in_exchange = False
        if answer.startswith(CANCEL):
            self.unhandled.append(answer)
            raise Cancelled
        parts = protocol.parts_of(answer)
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
            # Until the exchange is complete, the caller has only one thing to say.
            is_cancelled = self._channel.has_buffered() or any(at != descriptor for at, _ in events.poll(TICK * 1000))

        return sleep

    def abandon(self, error: Exception) -> NoReturn:
        raise Cancelled(error)


class _Registers(dict[int, Any]):
    """A worker's registers, which lack the results of the instructions that it has skipped."""

    def __missing__(self, _: int) -> NoReturn:
        raise WorkerError("This needs a part of a graph that was lost when the call that made it failed.")


class _Server:
    """The loop that decodes the caller's frames, and runs the instructions in them under the caller's settings."""

    def __init__(self, channel: Channel, transport: Transport) -> None:
        self._channel = channel
        self._transport = transport
        self._log_forwarder = LogForwarder(channel)
        self._heartbeat = Heartbeat(channel, transport.transfers)
        self._relay = _WorkersRelay(channel, self._heartbeat, transport.endpoint.number)
        self._replica = Replica(transport, transport.open(self._relay))
        self._replica.registers = _Registers()
        self._serial = 0
        self._is_skipping = self._is_timed = False
        self._settings: Settings | None = None
        self._thread_settings, self._recording = ExitStack(), ExitStack()

    def run(self) -> None:
        """Serve until a transfer fails. Only this worker's end can then tell a caller that is blocked on its GPU."""
        relay = self._relay
        try:
            while True:
                frame = relay.unhandled.pop(0) if relay.unhandled else self._channel.receive(spin=relay.spin)
                self._heartbeat.is_at_work = True
                if not frame.startswith(ANSWER):  # This worker has failed after its offer.
                    self._handle(frame[:1], decode(frame))
                self._heartbeat.is_at_work = False
        except TransferError as error:
            self._channel.send(FAILED + failures.pack(error, self._serial))
            self._transport.transfers.abort()
            time.sleep(_LINGER_SECONDS if error.out_of_memory is None else 0)

    def _handle(self, kind: bytes, message: Any) -> None:
        if kind in (NUMBERS, BATCH):
            free = self._replica.registers.pop
            for instruction in message:
                if type(instruction) is int:
                    free(instruction, None)
                else:
                    self._take(instruction)
        elif kind == CANCEL:
            self._is_skipping = False
            self._replica.free_results_of(message)
            self._channel.send(DONE + pickle.dumps(self._transport.transfers.reductions))
        elif kind == CALL:
            self._channel.send(self._reply_to(message))
        else:
            message.run(self._transport)

    def _reply_to(self, call: protocol.TransportCall) -> bytes:
        try:
            result = call.run(self._transport)
        except TransferError:
            raise
        except Exception as error:
            return REFUSED + failures.pack(error, self._serial)
        self._transport.wait()
        return DONE + pickle.dumps(result)

    def _take(self, instruction: Any) -> None:
        if (kind := type(instruction)) is protocol.Begin:
            self._begin(instruction)
        elif kind is protocol.End:
            self._relay.spin = 0.0
            self._recording.close()
        elif kind is protocol.ImportContext:
            instruction.adopt()
        else:
            self._serial += 1
            if not self._is_skipping or kind is instructions.Load:  # The caller counts on that one's transfer.
                self._execute(instruction)

    def _execute(self, instruction: Any) -> None:
        first = self._serial << instructions.RESULT_BITS
        try:
            if type(instruction) is tuple:
                if self._is_timed:
                    with phase("compute"):
                        self._replica.call(first, *instruction)
                else:
                    self._replica.call(first, *instruction)
                return
            if type(instruction) is instructions.Configure:
                self._apply(instruction.settings)
            with self._log_forwarder.forwarding() if isinstance(instruction, _WITH_USERS_CODE) else nullcontext():
                self._replica.execute(first, instruction)
        except TransferError:
            raise
        except torch.AcceleratorError as error:  # After an assertion in a kernel, every call to CUDA raises.
            raise TransferError.caused_by(error) from None
        except BaseException as error:
            cause = next(iter(error.args), None) if isinstance(error, Cancelled) else error
            if cause is not None and not self._is_skipping:
                self._channel.send(FAILED + failures.pack(cause, self._serial))
            self._is_skipping = True
            del cause

    def _begin(self, begin: protocol.Begin) -> None:
        self._serial, self._relay.size, self._is_timed = begin.serial, begin.size, begin.is_timed
        self._relay.spin = spin_seconds(begin.size)
        self._transport.begin(begin.ticket)
        if torch.get_num_threads() != begin.threads:
            torch.set_num_threads(begin.threads)
        self._recording.close()
        if begin.is_timed:
            self._recording.callback(lambda: self._log_forwarder.send(Timed(self._relay.rank, timelines[None])))
            timelines = self._recording.enter_context(recorded())

    def _apply(self, settings: Settings) -> None:
        before, self._settings = self._settings, settings
        if before is None or settings.process_wide != before.process_wide:
            settings.adopt_process_wide()
        if before is None or settings.thread != before.thread:
            self._thread_settings.close()
            self._thread_settings.enter_context(settings.thread.applied())
