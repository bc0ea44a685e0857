"""A team is the caller's own replica together with its workers. It streams the instructions, and keeps all in step."""

import math
import os
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from types import CodeType
from typing import Any, NoReturn

from torch import Tensor

from .._errors import WorkerError, line_of, users_place
from .._program.instructions import RESULT_BITS, Backward, Configure, Gather, Meet
from .._program.replica import Outcome, Replica
from .._program.templates import CallTemplate
from .._sharding.tracker import CACHE_BYTES
from .._system import threads
from .._system.allocator import keep_freed_memory
from .._system.caches import BoundedCache
from .._system.lifetimes import OnDrop, WeakIdentitySet
from .._torch.modes import is_profiling
from .._torch.phases import is_recorded, phase
from .._workers import failures
from .._workers.coordinator import Failure
from .._workers.launcher import Launcher
from .._workers.monitor import name_of
from .._workers.pool import WorkerPool
from .._workers.protocol import Begin, Cancelled, End, ImportContext
from .idling import IdleTimer

_BATCH_MICROSECONDS = 200
"""Instructions are held back until they amount to so much work, since sending costs each worker about ten."""
_FIRST_REMOTE_BATCH, _REMOTE_GROWTH = 1000, 8
"""On a cluster, the caller computes nothing and so gets far ahead. Each batch of a session is larger than the last."""
_MOST_PLACES = 50_000
_END_IN_AN_EXCHANGE = (Meet, Gather, Backward)

OnLoss = Callable[[int, BaseException], None]
"""A function that hears that the results of the instructions from a serial number on are lost, and to what error."""


class Register(OnDrop):
    """The caller's claim on a register. When it is dropped, the register is freed in every replica."""

    __slots__ = ("_registers", "number")

    def __init__(self, number: int, registers: dict[int, Any], tell_workers: Callable[[], None]) -> None:
        OnDrop.__init__(self, partial(registers.pop, number, None), tell_workers)
        self.number, self._registers = number, registers

    @property
    def value(self) -> Any:
        """What the caller's own replica has in it."""
        return self._registers[self.number]

    @property
    def local(self) -> Tensor:
        """The caller's own tensor in it."""
        local: Tensor = self._registers[self.number][0]
        return local


class Team:
    """The replicas of one model. One thread at a time has a *session* with some of them, and sends them instructions.

    The caller runs ahead of the workers, so it may hear late that one has failed. Nothing is left unheard of when a
    session ends.
    """

    def __init__(self, launcher: Launcher, timeout: float) -> None:
        self.launcher, self.timeout, self.pid = launcher, timeout, os.getpid()
        self.pool = WorkerPool(launcher, timeout)
        self.transport = self.pool.transport
        self.replica = Replica(self.transport, self.pool.peers)
        self.lock = threading.RLock()
        """A thread holds it for a whole session."""
        self.size = 0
        """The number of replicas in the session, of which the caller's is one. It is 0 between sessions."""
        self.serial = 0
        self.has_failed_elsewhere = False
        """Whether the error that was raised last was a worker's."""
        self.routes = BoundedCache[Any, Any](CACHE_BYTES)
        """How each call that has been met is run, with the template that the workers have for it."""
        self.configuration: Configure | None = None
        self.configured_for: object = None
        self._sending = threading.RLock()
        """Another thread that uses a proxy gets a turn between two instructions."""
        self._streams = defaultdict[int, list[Any]](list)
        """What has not been sent yet, by the size of the session that it is for. A register is freed at any time."""
        self.stream = self._streams[0]
        """The running session's stream of instructions."""
        self._unsent_work, self._batch_work = 0.0, _BATCH_MICROSECONDS
        self._sent_at = self._met_at = 0
        """The serial numbers of the last instruction that the workers have been sent, and are known to have run."""
        self._is_timed = False
        self._places = deque[tuple[int, tuple[CodeType, int]]](maxlen=_MOST_PLACES)
        self._listeners: list[OnLoss] = []
        self._imports: ImportContext | None = None
        self._thread: int | None = None
        self._spared = 0
        self._idle_since = -1
        self.pool.coordinator.before_exchange = weakref.WeakMethod(self._send_running_instruction)
        _teams.add(self)
        keep_freed_memory()
        self.pool.monitor.helpers.append(IdleTimer(self._send_frees_if_idle))

    def _send_frees_if_idle(self) -> None:
        was_idle, self._idle_since = self._idle_since == self.serial, self.serial
        if was_idle and any(self._streams.copy().values()) and self.lock.acquire(blocking=False):
            try:
                with suppress(WorkerError):  # The next call starts new workers.
                    if self.is_usable():
                        self._send_frees()
            finally:
                self.lock.release()

    def _send_frees(self) -> None:
        """Tell the workers of the registers that have been freed outside the running session."""
        for size, freed in list(self._streams.items()):
            if freed and size not in (0, self.size):
                self.pool.send(_taken(freed), size)

    def is_usable(self) -> bool:
        return self.pool.monitor.are_all_alive()

    def turn(self) -> AbstractContextManager[object]:
        """Return the lock, to wait for other threads' sessions. In a forked child, it may never be released."""
        if os.getpid() != self.pid:
            raise WorkerError(
                "The workers that ran this forward pass belong to the parent of this forked process. "
                "Run the forward pass again."
            )
        return self.lock

    @contextmanager
    def session(self, size: int, on_loss: OnLoss) -> Iterator[None]:
        """Have so many replicas follow this thread's instructions. Sessions may be nested."""
        with self.turn(), ExitStack() as stack:
            self.require_open()
            if not (outer := self.size):
                stack.enter_context(self.pool.monitor.watching())
                stack.enter_context(
                    threads.limited_to(self.launcher.threads(size - (not self.launcher.caller_has_rows))[0])
                )
            self._listeners.append(on_loss)
            self._thread = threading.get_ident()
            try:
                if size != outer:
                    self._switch(size)
                yield
            finally:
                try:
                    if size != outer and self.pool.close.alive:
                        self._switch(outer)
                finally:
                    self.size, self.stream, self._thread = outer, self._streams[outer], self._thread if outer else None
                    self._listeners.pop()

    def require_open(self) -> None:
        if not self.pool.close.alive:
            raise WorkerError(
                "The workers that ran this forward pass have been stopped, by a failure or by release(). "
                "Run the forward pass again."
            )

    def _switch(self, size: int) -> None:
        """End the running session, if there is one, and begin one of this size, unless that is 0."""
        try:
            if self.size:
                self.catch_up()
        finally:
            if self.pool.close.alive:
                self.guarded(self._end_and_begin, size)

    def _end_and_begin(self, size: int) -> None:
        if self.size:
            self.stream.append(End())
            self._flush()
            self.transport.wait(self.pool.check())
            self._send_frees()
            if is_recorded():
                self.pool.call_everywhere("wait")
            self.pool.coordinator.listen()
            self._places.clear()
        self.size, self.stream = size, self._streams[size]
        if size:
            if size != self.pool.coordinator.size:
                self.configuration = self._imports = None
            self.pool.select(size)
            self._begin()

    def _begin(self) -> None:
        count = self.launcher.threads(self.size - (not self.launcher.caller_has_rows))[1]
        self._is_timed = is_recorded() or is_profiling()
        self._batch_work = _BATCH_MICROSECONDS if self.launcher.caller_has_rows else _FIRST_REMOTE_BATCH
        self.stream.append(Begin(self.size, self.serial, count, self.transport.begin(), is_recorded()))
        self._flush()  # The workers wake up while the caller gets to its first call.

    def claim(self, number: int) -> Register:
        """Take charge of a register that an instruction has filled."""
        return Register(number, self.replica.registers, partial(self.stream.append, number))

    def _flush(self) -> None:
        if self.stream:
            self._unsent_work, self._sent_at = 0.0, self.serial
            try:
                self.pool.send(_taken(self.stream))
            except BaseException as error:
                raise self.pool.monitor.broken(error) from None

    def _send_running_instruction(self) -> None:
        """Workers that have it already may be waiting in its exchange, where they expect nothing but the answer."""
        if self._sent_at != self.serial:
            self._flush()

    def _flush_batch(self) -> None:
        if not self.launcher.caller_has_rows and self._unsent_work < math.inf:
            self._batch_work *= _REMOTE_GROWTH
        self._flush()

    def flush(self) -> None:
        """Send the instructions that have been held back."""
        with self._sending:
            self._flush()

    def call(
        self, instruction: tuple[int, list[int], int], work: float, template: CallTemplate, parts: Sequence[Tensor]
    ) -> tuple[int, Any]:
        """Have every replica take a template's shortcut. Return the result's register, and the caller's own part.

        That part is not put into the register. `work` is an estimate in microseconds.
        """
        with self._sending:
            serial = self.serial + 1
            try:
                self.stream.append(instruction)
                self.serial, first = serial, serial << RESULT_BITS
                self._unsent_work += work
                if self._unsent_work > self._batch_work:
                    self._flush_batch()
                if self._is_timed or self.replica.saving is not None:
                    with phase("compute"):
                        return first, self.replica.run_saving(first, template, parts)
                return first, template.run(parts)
            except BaseException as error:
                self._recover(error, serial)

    def call_by_plan(self, instruction: tuple[int, list[int], int], work: float) -> tuple[int, Outcome]:
        """Have every replica run a call through its tracker. `work` is an estimate in microseconds."""
        if self.launcher.caller_has_rows:
            return self.run(instruction, self.replica.call_by_plan, is_urgent=True)
        self.note_place()
        self._unsent_work += work
        if self._unsent_work > self._batch_work:
            with self._sending:
                self._flush_batch()
        return self.run(instruction, self.replica.call_by_plan)  # An exchange in it sends what is held back.

    def note_place(self) -> None:
        """Remember the user's line for the next instruction, in case that fails in a worker."""
        self._places.append((self.serial + 1, users_place()))

    def run(
        self, instruction: Any, own: Callable[[int, Any], Any] | None = None, is_urgent: bool = False
    ) -> tuple[int, Any]:
        """Have every replica run any other instruction. In the caller, `own` may take the place of the interpreter.

        One that makes the replicas wait for each other must be sent at once.
        """
        with self._sending:
            self.require_open()
            serial = self.serial + 1
            try:
                ends_in_step = type(instruction) in _END_IN_AN_EXCHANGE
                if is_urgent or ends_in_step:
                    self.note_place()
                self.stream.append(instruction)
                self.serial, first = serial, serial << RESULT_BITS
                if is_urgent or ends_in_step:
                    self._flush()
                result = (own or self.replica.execute)(first, instruction)
                if ends_in_step:
                    self._met_at = serial
                return first, result
            except BaseException as error:
                self._recover(error, serial)

    def keep(self, instruction: Any) -> Register:
        """Run an instruction that has one result, and return the claim on it."""
        return self.claim(self.run(instruction)[0])

    def catch_up(self) -> None:
        """Wait until the workers have run all that has been sent."""
        if self._met_at != self.serial:
            self.run(Meet())

    def meet_after_call(self) -> None:
        """Wait for the last call to end in every replica, and treat a failure of it as if it had been the caller's."""
        self._spared = 1
        try:
            self.run(Meet())
        finally:
            self._spared = 0

    def is_in_session_here(self) -> bool:
        return self._thread == threading.get_ident()

    def send_imports(self) -> None:
        """Have the workers find the modules that the caller would find now. Their next imports count as start-up."""
        if (imports := ImportContext.capture(is_remote=not self.launcher.caller_has_rows)) != self._imports:
            self.stream.append(imports)
            self._imports = imports
        self.pool.monitor.is_loading = True

    def guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        """Call a function that talks to the workers outside any instruction, which nothing may cut short."""
        with self._sending:
            try:
                return action(*args)
            except Warning:  # The user has made one of the workers' an error.
                raise
            except BaseException as error:
                raise self.pool.monitor.broken(error) from None

    def _get_in_step(self) -> Failure | None:
        """Have the workers give up the last instruction, and return their earliest failure."""
        self._flush()
        failure = self.pool.cancel(self.serial)
        self.pool.monitor.end_loading()
        self.replica.free_results_of(self.serial)
        self.configuration = self.configured_for = None
        self._met_at = self.serial
        if self.pool.close.alive:
            self._begin()
        return failure

    def _recover(self, error: BaseException, serial: int) -> NoReturn:
        """Get in step again after an instruction has raised in the caller, and raise what the user is to see."""
        self.serial = serial  # A signal handler may have raised before the instruction was counted.
        pool, own = self.pool, None if isinstance(error, Cancelled) else error
        if pool.coordinator.cause:
            own = pool.coordinator.cause.pop()
        try:
            if not pool.close.alive:
                raise own or error
            # A signal handler may have kept the caller from starting a collective that spins in the workers.
            is_in_doubt = own is not None and self.transport.transfers.are_in_doubt
            is_fatal = isinstance(own, WorkerError) or not isinstance(own, Exception | None)
            if is_fatal or is_in_doubt or pool.monitor.has_aborted():
                raise pool.monitor.broken(own or error) from None

            try:
                failure = self._get_in_step()
            except WorkerError:
                if own is None:
                    raise
                failure = None  # The call had failed anyway, and the next one starts new workers.
            self.has_failed_elsewhere = failure is not None and (own is None or failure.serial < self.serial)
            if failure is None or not self.has_failed_elsewhere:
                raise own or error
            place = next((f", at {line_of(*it)}" for at, it in self._places if at == failure.serial), "")
            failures.attribute(own := failure.error, name_of(failure.worker) + place)
            if failure.serial < self.serial - self._spared:
                self.routes.clear()
                for listener in self._listeners:
                    listener(failure.serial, own)
            raise own from None
        finally:
            own = error = failure = None  # type: ignore[assignment]  # Or they would hold this frame, and the workers.


_teams = WeakIdentitySet[Team]()


def are_all_stopped() -> bool:
    """Tell whether this process has no workers."""
    return not any(it.pool.close.alive and it.pid == os.getpid() for it in _teams)


def _taken(stream: list[Any]) -> list[Any]:
    batch = stream[:]
    del stream[: len(batch)]  # The collector may have added to it meanwhile.
    return batch
