"""The warning and the errors that abreast raises."""

import contextlib
import copy
import os
import sys
import traceback
from types import FrameType
from typing import Self

import torch

_NOT_THE_USERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, contextlib.__file__)


class NotSplitWarning(UserWarning):
    """A call gave the plain model's result, but ran whole in the calling process. The message says why."""


class WorkerError(RuntimeError):
    """A worker process died or stopped answering. The next call starts new workers."""


class TransferError(WorkerError):
    """A transfer has failed, and left the collective link out of step."""


class CannotSplit(Exception):
    """Abandons a split call, so that it is done whole. Users see it as a `NotSplitWarning`.

    `cause` holds nothing that varies from call to call, since each cause is warned about once. Such figures go in
    `detail`.
    """

    def __init__(self, cause: str, way_out: str, detail: str = "") -> None:
        super().__init__(cause, way_out, detail)
        self.cause = cause
        self.way_out = way_out
        self.detail = detail

    def __str__(self) -> str:
        detail = f" ({self.detail})" if self.detail else ""
        return f"{self.cause}{detail}. {self.way_out}"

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
        )


class Restart(CannotSplit):
    """The call has shown something about the model's state, and can be split once that is taken into account."""


class RowsElsewhere(Restart):
    """The model's layers expect the batch on another axis of the arguments than was guessed."""

    size: int

    @classmethod
    def on_axis_of(cls, size: int) -> "RowsElsewhere":
        lesson = cls("the batch is not on the axis that was guessed", "Say where it is with in_dims.")
        lesson.size = size
        return lesson


class Spoiled(Restart):
    """An earlier call has changed a replica in a way that could not be undone."""


class OneRow(CannotSplit):
    """There is nothing to split, and so nothing to warn about."""

    def __init__(self, *_: object) -> None:
        super().__init__("there is only one replica or one row", "")


class MissingImport(CannotSplit):
    """A worker lacks a module."""


USE_A_SUBMODULE = "Move that step out of forward(), or parallelize a submodule that does not contain it."


def not_rebuilt(what: str, error: Exception) -> CannotSplit:
    return (MissingImport if isinstance(error, ImportError) else CannotSplit)(
        f"{what} could not be unpickled in another process",
        "Make sure that a new interpreter can import its classes, or define them in the script.",
        summarize(error),
    )


def summarize(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _users_frame() -> tuple[FrameType, int]:
    level, frame = 1, sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        level, frame = level + 1, frame.f_back
    return frame, level


def users_stack_level() -> int:
    """The `stacklevel` that points a warning at the user's own line."""
    return _users_frame()[1]


def users_line() -> str:
    frame, _ = _users_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def users_line_in(error: BaseException) -> str:
    """Return the last line in an error's traceback that is neither torch's nor ours."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((it for it in reversed(frames) if not it.filename.startswith(_NOT_THE_USERS)), frames[-1])
    return f"{frame.filename}:{frame.lineno}"
