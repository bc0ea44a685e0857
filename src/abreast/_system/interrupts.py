"""Signals are kept out of the moments at which they would leave a thread's settings half restored.

Python raises `KeyboardInterrupt` wherever the main thread happens to be. At the start of an `__exit__`, that leaves
a torch mode switched on, or OpenMP's threads asleep, for the rest of a notebook's life. A split call enters dozens of
contexts, and users interrupt it in order to go on afterwards.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import ctypes
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import cache, partial
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")

_NAMES = ("SIGINT", "SIGALRM", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGVTALRM", "SIGPROF")
_SIGNALS = [int(it) for it in signal.Signals if it.name in _NAMES]
"""The signals whose handlers may raise, so that the program can catch that and go on."""
_DELICATE = frozenset(["__enter__", "__exit__", "enter_context", "__del__"])
_WITH_FINALIZERS = ("weakref", "_weakrefset", "abreast._system.lifetimes")  # In which the interrupt would be lost.
_HANDLER = "run_interruptibly.<locals>.ours"
_DELAY, _MOST_DELAYS = 0.002, 50

Handler = Callable[[int, FrameType | None], object]

_held: list[tuple[dict[int, Handler], list[int]]] = []
"""While `run_uninterrupted` is running, the user's handlers and the signals that have come."""


def run_interruptibly(action: Callable[..., Result], *args: Any) -> Result:
    """Call `action`. A signal that falls into the entering or leaving of a context is sent again a moment later.

    If abreast's own code catches what a handler has raised, that is raised again at the end. So any code of ours that
    catches errors has to run below this function.
    """
    if threading.current_thread() is not threading.main_thread():
        return action(*args)
    theirs, delayed, raised, delays = _python_handlers(), list[int](), list[BaseException](), 0

    def ours(number: int, frame: FrameType | None) -> None:
        nonlocal delays
        if delays < _MOST_DELAYS and _is_delicate(frame):
            delays += 1
            delayed.append(number)
            # `threading` takes locks that this thread may be holding.
            _thread.start_new_thread(_send_again, (delayed, _DELAY))
            return
        try:
            theirs[number](number, frame)
        except BaseException as error:
            _restore(theirs, ours)  # This may be the moment at which that was about to be done.
            raised.append(error)
            raise

    try:
        vars(ours)["users"] = theirs.get(signal.SIGINT)
        for number in theirs:
            _set_python_handler(number, ours)
        return action(*args)
    finally:
        try:
            _restore(theirs, ours)
            while delayed:  # Any later, the program may have removed its handler.
                _send_again(delayed, 0)
            if raised and raised[0] is not sys.exception() and _was_caught_by_us(raised[0]):
                raise raised[0] from None
        finally:
            raised.clear()
            ours = None  # type: ignore[assignment]  # It refers to itself, and would be left to the collector.


def run_uninterrupted(action: Callable[..., Result], *args: Any) -> Result:
    """Call `action`, and handle any signal only afterwards, or where it calls `allow_interrupts`."""
    if _held or threading.current_thread() is not threading.main_thread():
        return action(*args)
    theirs, pending = _python_handlers(), list[int]()

    def hold(number: int, _: FrameType | None) -> None:
        pending.append(number)

    try:
        for number in theirs:
            _set_python_handler(number, hold)
        _held.append((theirs, pending))
        return action(*args)
    finally:
        _held.clear()
        _restore(theirs, hold)
        _handle(theirs, pending)


def run_in_finalizer(action: Callable[[], object], raised: BaseException | None = None) -> None:
    """Call `action`. Python drops what a finalizer raises, so a signal that comes meanwhile is sent again later.

    So is the one whose handler has `raised` an error already.
    """
    numbers, is_outermost = [] if raised is None else [_signal_behind(raised)], not _held

    def then_postpone() -> None:
        action()
        while is_outermost and threading.current_thread() is threading.main_thread() and (pending := _held[0][1]):
            numbers.append(pending.pop())
        for number in numbers:
            _thread.start_new_thread(_send_again, ([number], _DELAY))

    run_uninterrupted(then_postpone)


def _signal_behind(error: BaseException) -> int:
    """Return the signal whose handler is in an error's traceback. Python's own for Ctrl-C has no frame."""
    codes = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    found = (number for number, it in _python_handlers().items() if getattr(it, "__code__", None) in codes)
    return next(found, signal.SIGINT)


def allow_interrupts() -> None:
    """Handle the signals that `run_uninterrupted` has held back so far."""
    if _held and threading.current_thread() is threading.main_thread():
        _handle(*_held[0])


def _handle(handlers: dict[int, Handler], pending: list[int]) -> None:
    while pending:
        handlers[pending[0]](pending.pop(0), sys._getframe())


def _python_handlers() -> dict[int, Handler]:
    if sys.platform == "win32":  # It has no `sigaction`.
        return {}
    # `signal` tries to make an enum of each handler, which is slow.
    return {number: it for number in _SIGNALS if callable(it := _signal.getsignal(number))}


def _restore(theirs: dict[int, Handler], ours: Handler) -> None:
    for number, handler in theirs.items():
        if _signal.getsignal(number) is ours:
            _set_python_handler(number, handler)


@cache
def _sigaction() -> Any:
    return ctypes.PyDLL(None).sigaction


def _set_python_handler(number: int, handler: Handler) -> None:
    """Leave the process's own action for the signal as it is. That may be a C library's handler, around Python's."""
    sigaction, action = _sigaction(), _Action()
    sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        sigaction(number, action, None)


_Action = ctypes.c_int64 * 32
"""Room for a `struct sigaction`."""


def _was_caught_by_us(error: BaseException) -> bool:
    """A traceback starts at the frame that has caught the error. Python's library and torch act for their callers."""
    for frame, _ in traceback.walk_stack(error.__traceback__.tb_frame) if error.__traceback__ else ():
        module = frame.f_globals.get("__name__", "")
        if module in _WITH_FINALIZERS or (package := module.partition(".")[0]) == "abreast":
            break
        if package != "torch" and package not in sys.stdlib_module_names:
            return False
    return True


def is_from_a_handler(error: BaseException) -> bool:
    """Tell whether a signal handler has raised an error below `run_interruptibly`. It says nothing about the call."""
    return any(frame.f_code.co_qualname == _HANDLER for frame, _ in traceback.walk_tb(error.__traceback__))


def _is_delicate(frame: FrameType | None) -> bool:
    """Tell whether `frame` is entering or leaving a context, or in a finalizer, below `run_interruptibly`."""
    if frame is None:  # `walk_stack` would take that for the current stack.
        return False
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_code is run_interruptibly.__code__:
            break
        if caller.f_code.co_name in _DELICATE or caller.f_globals.get("__name__") in _WITH_FINALIZERS:
            return True
    return False


def _send_again(delayed: list[int], seconds: float) -> None:
    """Take a signal off the list, if it has one, and send it, with no bytecode between for threads to switch at."""
    main = threading.main_thread().ident or 0
    send = signal.raise_signal if sys.platform == "win32" else partial(signal.pthread_kill, main)
    time.sleep(seconds)
    list(map(send, map(list.pop, filter(None, [delayed]))))
