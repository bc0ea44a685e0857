"""accelerate's mixed-precision wrapper around `forward`."""

from typing import Any


def reduce_wrapper(obj: Any) -> tuple[Any, ...] | None:
    """How to pickle the wrapper, which refuses that only so that it does not end up in a checkpoint."""
    cls = type(obj)
    if cls.__name__ == "ConvertOutputsToFp32" and cls.__module__.startswith("accelerate."):
        return object.__new__, (cls,), vars(obj)
    return None
