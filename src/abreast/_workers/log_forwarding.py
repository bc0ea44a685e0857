"""A worker forwards its prints, warnings and timings to the caller.

The caller repeats prints and warnings. So they appear in the notebook cell that made the call, and obey the user's
filters and redirections.
"""

import pickle
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple, TextIO

from .._model.pickling import load_returned
from .._torch.phases import Timeline, record_worker_timeline
from . import failures
from .channel import Channel
from .protocol import LOG

IMPORTING = LOG + b"import"
"""torch imports its compiler, for seconds, at the first checkpoint. That is start-up, and must not time out."""


class _Printed(NamedTuple):
    """The worker has written this to `stdout` or `stderr`."""

    stream: str
    text: str


class _Warned(NamedTuple):
    """The worker has issued this warning."""

    text: str
    category: bytes
    """Pickled."""
    file: str
    line: int


class Timed(NamedTuple):
    """The worker has spent a session in these phases."""

    rank: int
    timeline: Timeline


class LogForwarder:
    """The taker of a worker's output while the user's code may run. That of other threads and of C is left alone."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._thread: int | None = None
        self._warned: set[_Warned] | None = None
        self._streams = [_Stream(name, self) for name in ("stdout", "stderr")]
        sys.stdout, sys.stderr = self._streams
        warnings.simplefilter("always")
        warnings.showwarning = self._warn
        self._imported: set[str] = set()
        sys.meta_path.insert(0, self)

    @contextmanager
    def forwarding(self) -> Iterator[None]:
        self._thread, self._warned = threading.get_ident(), set()
        try:
            yield
        finally:
            for stream in self._streams:
                stream.flush()
            self._thread = self._warned = None
            self._channel.flush()

    def find_spec(self, name: str, *_: Any) -> None:
        """Tell the caller of an import. This is an import hook that finds nothing."""
        if self.is_listening() and name not in self._imported:
            self._imported.add(name)
            self._channel.post(IMPORTING)

    def is_listening(self) -> bool:
        return threading.get_ident() == self._thread

    def send(self, record: _Printed | _Warned | Timed) -> None:
        self._channel.post(LOG + pickle.dumps(record))

    def _warn(self, message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any) -> None:
        if self._warned is not None and self.is_listening():
            record = _Warned(str(message), failures.dump(category) or b"", filename, lineno)
            if record not in self._warned:
                self._warned.add(record)
                self.send(record)


class _Stream:
    """A stream that sends each whole line at once, since the next thing that the worker does may be to crash."""

    def __init__(self, name: str, forwarder: LogForwarder) -> None:
        self._name = name
        self._forwarder = forwarder
        self._own: TextIO = getattr(sys, name)
        self._unsent = ""

    def write(self, text: str) -> int:
        if not self._forwarder.is_listening():
            return self._own.write(text)
        self._unsent += text
        if "\n" in text:
            self.flush()
        return len(text)

    def flush(self) -> None:
        if self._unsent and self._forwarder.is_listening():
            text, self._unsent = self._unsent, ""
            self._forwarder.send(_Printed(self._name, text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)


def repeat(frame: bytes) -> None:
    """In the caller, repeat a worker's record. This raises a warning that the user has made an error."""
    record = pickle.loads(frame[len(LOG) :])
    if isinstance(record, Timed):
        record_worker_timeline(*record)
        return
    if isinstance(record, _Printed):
        if (stream := getattr(sys, record.stream)) is not None:
            print(record.text, end="", file=stream, flush=True)
        return
    category = UserWarning
    with suppress(Exception):
        category = load_returned(record.category)
    # Without its constructor, which may take something other than the text.
    warning = category.__new__(category)
    warning.args = (record.text,)
    # In the registry that replica 0's own warning has gone into, so that the user sees only one of them.
    module = _module_in(record.file)
    registry = vars(sys.modules[module]).setdefault("__warningregistry__", {})
    warnings.warn_explicit(warning, category, record.file, record.line, module, registry)


@lru_cache(maxsize=256)
def _module_in(file: str) -> str:
    modules = list(sys.modules.items())
    return next((name for name, it in modules if getattr(it, "__dict__", {}).get("__file__") == file), "__main__")
