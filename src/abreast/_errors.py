"""abreast raises these errors and this warning, and points them at the user's own line."""

import contextlib
import copy
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, Self

import torch

_NOT_THE_USERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, contextlib.__file__)
_OUT_OF_MEMORY = ("can't allocate memory", "CUDA out of memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
"""These are the words of the CPU's allocator, of TorchScript's wrapper, of CUDA itself, and of cuBLAS and its kin."""


class NotSplitWarning(UserWarning):
    """A call gave the plain model's result, but ran whole in the calling process. The message says why."""


class WorkerError(RuntimeError):
    """A worker process died or stopped answering. The next call starts new workers."""


class TransferError(WorkerError):
    """A transfer has failed, and left the transport's ends out of step."""

    @property
    def out_of_memory(self) -> Exception | None:
        """The error that the user is to see, if the cause was a lack of memory."""
        return self.args[1] if len(self.args) > 1 else None

    @classmethod
    def caused_by(cls, error: Exception) -> "TransferError":
        if isinstance(error, TransferError):
            return cls(*error.args)
        if is_out_of_memory(error):
            return cls(summarize(error), type(error)(*error.args))  # The copy has no traceback to hold memory.
        return cls(summarize(error))


class Lesson(NamedTuple):
    """A lesson is what an abandoned attempt at a call has found out, so that the next attempt may succeed.

    An empty one says that the replicas have learnt something for themselves, such as that a part may be compiled.
    """

    batch_size: int | None = None
    """The model's layers expect the rows on the axis of this size, and not on the one that was guessed."""
    written_slots: Sequence[Any] = ()
    """`forward` has stored values in these slots, which were not known."""
    resized_slots: Sequence[Any] = ()
    """Those among them whose tensors it has given another shape or other memory."""
    is_portable: bool = True
    """Whether all that it has stored could be sent to the caller."""
    read_slot: str | None = None
    """`forward` has read this slot, whose tensors were withheld."""
    edited_slot: str | None = None
    """`forward` has edited the container in this slot, so the snapshot had better include it."""
    read_place: str | None = None
    """`forward` has reached for cargo, which the snapshot has withheld at this place."""
    grows_lent_buffer: bool = False
    """`forward` has tried to enlarge a buffer in place, which one that is lent to the replicas does not allow."""
    needs_snapshot: bool = False
    is_doubtful: bool = False
    """Whether another attempt is worth it only if this kind of call has not just failed."""


class CannotSplit(Exception):
    """This abandons a split call, which is then tried again if there is a `lesson`, and else done whole.

    Users see it as a `NotSplitWarning`, unless there is no `way_out` because nothing is wrong. `cause` holds nothing
    that varies from call to call, since each cause is warned about once. Such figures go in `detail`.
    """

    def __init__(self, cause: str, way_out: str, detail: str = "", lesson: Lesson | None = None) -> None:
        super().__init__(cause, way_out, detail)
        self.cause = cause
        self.way_out = way_out
        self.detail = detail
        self.lesson = lesson

    def __str__(self) -> str:
        detail = f" ({self.detail})" if self.detail else ""
        return f"{self.cause}{detail}. {self.way_out}".rstrip()

    def without_traceback(self) -> Self:
        """Return a copy that does not keep the failed attempt's tensors alive."""
        return copy.copy(self)


class Disagreement(CannotSplit):
    """The replicas have not done the same thing."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "the replicas did not do the same thing. Workers import modules afresh, so they miss a change that was "
            "made to one at run time, and forward() may depend on the process, the time or a share's own rows",
            "Keep what varies in an attribute of the model, or pass it as an argument.",
            # A tensor that a library caches may have been in one process's cache and not yet in another's.
            lesson=Lesson(is_doubtful=True),
        )


class MissingImport(CannotSplit):
    """A worker lacks a module."""


USE_A_SUBMODULE = "Move that step out of forward(), or parallelize a submodule that does not contain it."


def stray_tensor(name: str, found: object, expected: object) -> CannotSplit:
    return CannotSplit(
        f"{name} is on {found}, but the model was on {expected}",
        "Keep all of the model on one device, and call parallelize() again after moving it.",
    )


def too_few_values() -> CannotSplit:
    return CannotSplit("BatchNorm got fewer than two values for each channel", "Use a larger batch.")


def nothing_to_split() -> CannotSplit:
    return CannotSplit("there is only one replica or one row", "")


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error says that memory has run out, on the host or on a GPU.

    Such an error says nothing about the model, so no handler may take it for a reason to run a call in another way.
    torch has a class for it only in its GPU allocator, and that is a `RuntimeError` and no `MemoryError`.
    """
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)


@contextlib.contextmanager
def tolerating(*kinds: type[Exception]) -> Iterator[None]:
    """Suppress errors of these kinds, unless memory has run out."""
    try:
        yield
    except kinds as error:
        if is_out_of_memory(error):
            raise


def not_rebuilt(what: str, error: Exception) -> Exception:
    """Return what to raise when unpickling has failed with `error`."""
    if is_out_of_memory(error):
        return error
    return (MissingImport if isinstance(error, ImportError) else CannotSplit)(
        f"{what} could not be unpickled in another process",
        "Make sure that a new interpreter can import its classes, or define them in the script.",
        summarize(error),
    )


def summarize(error: BaseException) -> str:
    """Return an exception's type and the first line of its message."""
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _users_frame() -> tuple[FrameType, int]:
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(2)), 1):
        if frame.f_back is None or not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            return frame, level
    raise AssertionError


def users_stack_level() -> int:
    """Return the `stacklevel` that points a warning at the user's own line."""
    return _users_frame()[1]


def users_line() -> str:
    frame, _ = _users_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def users_line_in(error: BaseException) -> str:
    """Return the last line in an error's traceback that is neither torch's nor ours."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((it for it in reversed(frames) if not it.filename.startswith(_NOT_THE_USERS)), frames[-1])
    return f"{frame.filename}:{frame.lineno}"
