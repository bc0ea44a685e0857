"""The warning and the errors that abreast raises."""

import os
import sys
from types import FrameType

import torch

_TORCH_AND_ABREAST = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)


class NotSplitWarning(UserWarning):
    """A call gave the plain model's result, but ran whole in the calling process. The message says why."""


class WorkerError(RuntimeError):
    """A worker process died or stopped answering. The next call starts new workers."""


class LinkFailure(WorkerError):
    """A transfer has failed, and left the collective link out of step."""


class CannotSplit(Exception):
    """Abandons a split call, so that it is done whole. Users see it as a `NotSplitWarning`.

    `cause` holds nothing that varies from call to call, since each cause is warned about once; such figures go in
    `detail`. `passing` says that the obstacle may be gone on a later call of the same kind.
    """

    def __init__(self, cause: str, way_out: str, detail: str = "", passing: bool = False) -> None:
        super().__init__(cause, way_out, detail, passing)
        self.cause = cause
        self.way_out = way_out
        self.detail = detail
        self.passing = passing

    def __str__(self) -> str:
        detail = f" ({self.detail})" if self.detail else ""
        return f"{self.cause}{detail}. {self.way_out}"


class Unsuitable(CannotSplit):
    """The call cannot be split this way. With its batch on other axes, it might be."""


class Restart(CannotSplit):
    """The call has shown something about the model's state, and can be split once that is taken into account."""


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


def is_torchs_or_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH_AND_ABREAST)


def _users_frame() -> tuple[FrameType, int]:
    level, frame = 1, sys._getframe(2)
    while frame.f_back is not None and is_torchs_or_ours(frame):
        level, frame = level + 1, frame.f_back
    return frame, level


def users_stack_level() -> int:
    """The `stacklevel` that points a warning at the user's own line."""
    return _users_frame()[1]


def users_line() -> str:
    frame, _ = _users_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
