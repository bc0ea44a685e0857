"""This module pickles the wrapper that accelerate puts around `forward` for mixed precision."""

from typing import Any


def reduce_wrapper(obj: Any) -> tuple[Any, ...] | None:
    """Return how to pickle the wrapper, or `None` for any other object.

    The wrapper refuses pickling only so that it does not end up in a checkpoint.
    """
    cls = type(obj)
    if cls.__name__ == "ConvertOutputsToFp32" and cls.__module__.startswith("accelerate."):
        return object.__new__, (cls,), vars(obj)
    return None
