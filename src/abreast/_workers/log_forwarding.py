"""What a worker says in the middle of a job: prints, warnings, its phases, and that an import or the link holds it up.

The caller repeats prints and warnings. So they appear in the notebook cell that made the call, and obey the user's
filters and redirections.
"""

import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple, TextIO

from .._torch.phases import Timeline, record_workers
from .protocol import REMARK
from .serialization import Wire

IMPORTING = REMARK + b"import"
"""torch imports its compiler, for seconds, at the first checkpoint. That is start-up, and must not time out."""

HELD_UP, GOING_ON = REMARK + b"held up", REMARK + b"going on"
"""Around a long wait for the link, for which another worker may be to blame."""


class _Printed(NamedTuple):
    stream: str
    text: str


class _Warned(NamedTuple):
    text: str
    category: bytes
    """Pickled."""
    file: str
    line: int


class Timed(NamedTuple):
    rank: int
    lane: Timeline


class Reporter:
    """In a worker. What is said between jobs or by other threads goes to the worker's own streams, as does C's."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._thread: int | None = None
        self._warned: set[_Warned] | None = None
        self._streams = [_Stream(name, self) for name in ("stdout", "stderr")]
        sys.stdout, sys.stderr = self._streams
        warnings.simplefilter("always")
        warnings.showwarning = self._warn
        self._imported: set[str] = set()
        sys.meta_path.insert(0, self)

    @contextmanager
    def reporting(self, passes_warnings: bool) -> Iterator[None]:
        self._thread, self._warned = threading.get_ident(), set() if passes_warnings else None
        try:
            yield
        finally:
            for stream in self._streams:
                stream.flush()
            self._thread = self._warned = None

    def find_spec(self, name: str, *_: Any) -> None:
        """As an import hook that finds nothing."""
        if self.is_listening() and name not in self._imported:
            self._imported.add(name)
            self._wire.channel.send(IMPORTING)

    def is_listening(self) -> bool:
        return threading.get_ident() == self._thread

    def send(self, remark: _Printed | _Warned | Timed) -> None:
        self._wire.channel.send(REMARK + pickle.dumps(remark))

    def _warn(self, message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any) -> None:
        if self._warned is not None and self.is_listening():
            remark = _Warned(str(message), self._wire.classes.dump(category) or b"", filename, lineno)
            if remark not in self._warned:
                self._warned.add(remark)
                self.send(remark)


class _Stream:
    """Sends whole lines, and those at once: the next thing that the worker does may be to crash."""

    def __init__(self, name: str, reporter: Reporter) -> None:
        self._name = name
        self._reporter = reporter
        self._own: TextIO = getattr(sys, name)
        self._unsent = ""

    def write(self, text: str) -> int:
        if not self._reporter.is_listening():
            return self._own.write(text)
        self._unsent += text
        if "\n" in text:
            self.flush()
        return len(text)

    def flush(self) -> None:
        if self._unsent and self._reporter.is_listening():
            text, self._unsent = self._unsent, ""
            self._reporter.send(_Printed(self._name, text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)


def repeat(frame: bytes, decode: Callable[[bytes], Any]) -> None:
    """In the caller. Raises a warning that the user has made an error."""
    remark = pickle.loads(frame[len(REMARK) :])
    if isinstance(remark, Timed):
        record_workers(*remark)
        return
    if isinstance(remark, _Printed):
        if (stream := getattr(sys, remark.stream)) is not None:
            print(remark.text, end="", file=stream, flush=True)
        return
    category = UserWarning
    with suppress(Exception):
        category = decode(remark.category)
    # Without its constructor, which may take something other than the text.
    warning = category.__new__(category)
    warning.args = (remark.text,)
    # In the registry that replica 0's own warning has gone into, so that the user sees only one of them.
    module = _module_in(remark.file)
    registry = vars(sys.modules[module]).setdefault("__warningregistry__", {})
    warnings.warn_explicit(warning, category, remark.file, remark.line, module, registry)


@lru_cache(maxsize=256)
def _module_in(file: str) -> str:
    modules = list(sys.modules.items())
    return next((name for name, it in modules if getattr(it, "__dict__", {}).get("__file__") == file), "__main__")
