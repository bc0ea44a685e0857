"""A proxy *escapes* when it reaches code that nothing has announced: a C extension, or another thread.

If that code only reads values, it is served from gathered copies. Otherwise the call has to be started again, whole.
Its place is remembered, and in later calls the proxies are made whole just before it runs.
"""

import sys
import traceback
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import torch

from .._errors import CannotSplit
from .._sharding.calls import Call, describe
from .._system.breakpoints import Place, breaking_at, can_break
from .._torch.compilers import never_compile
from .._torch.modes import without_function_modes
from .._torch.operators import may_alias_or_write
from . import outputs
from .proxies import HANDLES
from .sessions import current
from .whole_calls import WholeCalls

_REFUSALS = (
    "Cannot access data pointer of Tensor",
    "its data is not allocated yet",
    "is not supported for tensor subclasses",
)
"""torch's words when a proxy is asked for its memory."""
_WAY_OUT = (
    "If the function that is called there treats each row by itself, call abreast.rowwise(function) in its place. "
    "Otherwise take data_ptr() of each tensor first, which makes it whole."
)


class Escaped(RuntimeError):
    """The unwinding of a call in which a proxy has escaped."""


def is_escape(error: BaseException) -> bool:
    """Tell whether an error, or one that has led to it, comes from an escaped proxy."""
    seen: BaseException | None = error
    while seen is not None:
        if isinstance(seen, Escaped) or (
            isinstance(seen, RuntimeError) and any(words in str(seen) for words in _REFUSALS)
        ):
            return True
        seen = seen.__cause__ or seen.__context__
    return False


class Escapes:
    """What is known about the places at which one model's proxies have escaped."""

    def __init__(self) -> None:
        self.obstacle: CannotSplit | None = None
        """Why the model's calls must run whole, if one of the places cannot be noticed in time."""
        self.opaque_functions: set[object] = set()
        """The code of the custom autograd functions that need whole tensors."""
        self.latest: tuple[Place, bool] | None = None
        """Where a proxy has escaped in the running call, and whether that was in the controller's thread."""
        self._places: set[Place] = set()

    def serve(self, controller: WholeCalls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator that has reached the dispatcher with proxies, below autograd."""
        describe([*args, *kwargs.values()], [], tensors := list[torch.Tensor]())
        handles = {id(it): handle for it in tensors if (handle := HANDLES.get(id(it))) is not None}
        loses_history = torch.is_grad_enabled() and any(it.has_history for it in handles.values())
        if loses_history or may_alias_or_write(func):
            self.note(controller)
        with without_function_modes():
            wholes = dict(zip(handles, outputs.gather(controller.team, [*handles.values()]), strict=True))
            return Call(func, args, kwargs, tensors).on([wholes.get(id(it), it) for it in tensors])

    def note(self, controller: WholeCalls) -> None:
        """Record that a proxy is escaping now. In the controller's own thread, end the call."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        frame = next(it for it in frames if it.f_back is None or not _is_ours(it))
        is_own_thread = controller.team.is_in_session_here()
        self.latest = self.latest or ((frame.f_code, frame.f_lineno), is_own_thread)
        if is_own_thread:
            raise Escaped(f"{self._cause((frame.f_code, frame.f_lineno))}. {_WAY_OUT}")
        if controller.journal is not None:
            controller.journal.rewind.other_threads.leave_out_current()

    def give_up(self, obstacle: CannotSplit) -> NoReturn:
        """End the call, so that it and all later ones run whole."""
        self.obstacle = obstacle
        raise Escaped(str(obstacle))

    def learn(self, error: BaseException | None) -> CannotSplit | None:
        """If a proxy has escaped in the call that has just ended, with this error, return the reason to start again."""
        latest, self.latest = self.latest, None
        if self.obstacle is not None:
            return self.obstacle
        if latest is None:
            if error is None or not is_escape(error):
                return None
            while not any(words in str(error) for words in _REFUSALS) and (
                earlier := error.__cause__ or error.__context__
            ):
                error = earlier
            *_, (frame, line) = ((frame, line) for frame, line in traceback.walk_tb(error.__traceback__))
            latest = (frame.f_code, line), True
        place, can_be_noticed = latest
        obstacle = CannotSplit(self._cause(place), _WAY_OUT)
        if place in self._places or not can_be_noticed:
            self.obstacle = obstacle
        self._places.add(place)
        return obstacle

    def _cause(self, place: Place) -> str:
        return (
            f"at {place[0].co_filename}:{place[1]}, a share of the rows reached code that abreast cannot see into, "
            "such as a C extension or another thread"
        )

    def require_splittable(self) -> None:
        if self.obstacle is not None:
            raise self.obstacle.without_traceback()
        if self._places and not can_break():
            raise CannotSplit(
                "a debugger and a Python profiler are both on, so the model's C extension cannot be noticed in time",
                "Use one at a time, or call abreast.rowwise() on the extension's function.",
            )

    def watching(self, controller: WholeCalls) -> AbstractContextManager[None]:
        """Return a context in which all proxies are made whole before any C code runs at one of the known places."""
        if not self._places:
            return nullcontext()
        serial = None

        @partial(never_compile, nor_its_callees=True)
        def make_whole() -> None:
            nonlocal serial
            if current.controller is controller and controller.team.serial != serial:
                with controller.paused():
                    controller.make_all_whole_for("a C extension")
                serial = controller.team.serial

        return breaking_at(self._places, make_whole)


def _is_ours(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("abreast."))
