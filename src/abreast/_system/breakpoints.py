"""Calls a function just before some lines call C code, by whichever of Python's hooks are free in this thread."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

Place = tuple[CodeType, int]
"""A line of a function."""


def can_break() -> bool:
    """Tell whether a hook is free. A debugger takes one, and a profiler the other."""
    return sys.gettrace() is None or sys.getprofile() is None


@contextmanager
def breaking_at(places: Collection[Place], action: Callable[[], None]) -> Iterator[None]:
    """Call `action` before each bytecode at these places, or under a debugger, before each call of a builtin."""
    functions = {code for code, _ in places}

    def trace(frame: FrameType, event: str, _: object) -> Any:
        if event == "call":
            if frame.f_code not in functions:
                return None
            frame.f_trace, frame.f_trace_opcodes = trace, True
        elif event == "opcode" and (frame.f_code, frame.f_lineno) in places:
            action()
        return trace

    def profile(frame: FrameType, event: str, _: object) -> None:
        if event == "c_call" and (frame.f_code, frame.f_lineno) in places:
            action()

    hooks: list[Any] = [(sys.gettrace, sys.settrace, trace), (sys.getprofile, sys.setprofile, profile)]
    sys._getframe().f_trace_opcodes = True  # Or Python 3.12 reports none of them.
    try:
        for get_hook, set_hook, ours in hooks:  # Both, since a debugger may be started meanwhile.
            if get_hook() is None:
                set_hook(ours)
        yield
    finally:
        for get_hook, set_hook, ours in hooks:
            if get_hook() is ours:
                set_hook(None)
