"""Lets tensordict's `TensorDict`, lazy stacks and tensor classes be flattened and rebuilt."""

import sys
from typing import Any

from torch import nn


def is_tensordict(value: object) -> bool:
    """Tell whether a value is one of the library's collections, other than one that holds a model's parameters."""
    is_collection = getattr(sys.modules.get("tensordict"), "is_tensor_collection", None)
    return is_collection is not None and is_collection(type(value)) and not isinstance(value, nn.Module)


def tensordict_attributes(value: Any) -> dict[str, Any]:
    """Return a collection's attributes without its caches, its weak references and the memory that it may lie in."""
    state = value.__getstate__() if isinstance(value, sys.modules["tensordict"].TensorDictBase) else vars(value)
    return {name: member for name, member in state.items() if name != "_consolidated"}


def restore_tensordict(value: Any) -> None:
    """Drop what a locked collection has cached, after some of its attributes have been written to its dict."""
    if "_cache" in vars(value):
        vars(value)["_cache"] = None
