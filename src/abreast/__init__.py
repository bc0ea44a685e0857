"""Data parallelism for PyTorch in one line, with the plain model's results.

The names listed here are the whole public interface.
"""

from ._caller.api import parallelize, release, status
from ._caller.engine import Status
from ._errors import NotSplitWarning, WorkerError

__all__ = ["NotSplitWarning", "Status", "WorkerError", "parallelize", "release", "status"]
