"""abreast raises these errors and this warning, and points them at the user's own line."""

import contextlib
import copy
import errno
import os
import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Self

import numpy as np
import torch

_NOT_THE_USERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    contextlib.__file__,
    "<eval_with_key>",
)
_NUMPY = os.path.dirname(np.__file__) + os.sep
_OUT_OF_MEMORY = ("can't allocate memory", "CUDA out of memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
"""The words of the CPU's allocator, of TorchScript's wrapper, of CUDA itself, and of cuBLAS and its kin."""


class NotSplitWarning(UserWarning):
    """A call gave the plain model's result, but your process did all or most of its work. The message says why."""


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


class CannotSplit(Exception):
    """The reason why a call runs whole.

    Users see it as a `NotSplitWarning`, unless there is no `way_out` because nothing is wrong. `cause` holds nothing
    that varies from call to call, since each cause is warned about once. Such figures go in `detail`.
    """

    def __init__(self, cause: str, way_out: str, detail: str = "") -> None:
        super().__init__(cause, way_out, detail)
        self.cause = cause
        self.way_out = way_out
        self.detail = detail

    def __str__(self) -> str:
        detail = f" ({self.detail})" if self.detail else ""
        return f"{self.cause}{detail}. {self.way_out}".rstrip()

    def without_traceback(self) -> Self:
        """Return a copy that keeps no frames alive."""
        return copy.copy(self)


def too_few_values() -> ValueError:
    return ValueError("Expected more than 1 value per channel when training, but the whole batch has fewer.")


def disagreement() -> RuntimeError:
    return RuntimeError(
        "The replicas did not make the same collectives. Under rowwise or verify=False, every replica must call "
        "all_sum, all_gather and BatchNorm in the same order, with tensors that fit together."
    )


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
    """Suppress errors of these kinds, unless memory has run out, or the user's signal handler has raised one."""
    try:
        yield
    except kinds as error:
        if is_out_of_memory(error) or is_from_users_code(error):
            raise


@contextlib.contextmanager
def explaining_limits() -> Iterator[None]:
    """Add the way out to an error that says that this process has too many open files."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
        way_out = "abreast needs a few for shared memory. Close some, or raise the limit with ulimit -n"
        raise OSError(error.errno, f"{os.strerror(error.errno)}. {way_out}") from None


def summarize(error: BaseException) -> str:
    """Return an exception's type and the first line of its message."""
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


_is_users: dict[str, bool] = {}
"""For the name of each source file that has been met, whether it is neither torch's nor ours."""


def _users_frame() -> tuple[FrameType, int]:
    frame, level = sys._getframe(2), 1
    while frame.f_back is not None:
        if (is_users := _is_users.get(name := frame.f_code.co_filename)) is None:
            is_users = _is_users[name] = not name.startswith(_NOT_THE_USERS)
        if is_users:
            break
        frame, level = frame.f_back, level + 1
    return frame, level


def users_stack_level() -> int:
    """Return the `stacklevel` that points a warning at the user's own line."""
    return _users_frame()[1]


def users_place() -> tuple[CodeType, int]:
    """Return the user's innermost running code, and the offset in it. `line_of` turns that into text."""
    frame, _ = _users_frame()
    return frame.f_code, frame.f_lasti


def line_of(code: CodeType, offset: int) -> str:
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), code.co_firstlineno)
    return f"{code.co_filename}:{line}"


def users_line() -> str:
    frame, _ = _users_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def is_from_users_code(error: BaseException) -> bool:
    """Tell whether an error from within abreast's own code was raised by the user's, such as a signal handler."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return not innermost.f_code.co_filename.startswith((*_NOT_THE_USERS, _NUMPY))
