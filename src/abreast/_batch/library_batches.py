"""A library batch is a `TensorDict`, or a torch_geometric graph or one of its stores.

They are flattened like plain objects, though they hold more than their data: they may be callable, and keep caches
and weak references.
"""

from typing import Any

from .._integrations.tensordict import is_tensordict, restore_tensordict, tensordict_attributes
from .._integrations.torch_geometric import is_graph, is_store, restore_store, store_attributes


def is_library_batch(value: object) -> bool:
    return is_graph(value) or is_store(value) or is_tensordict(value)


def library_attributes(value: Any) -> dict[str, Any] | None:
    """Return the attributes from which a library batch can be rebuilt, or `None` if `value` is no library batch."""
    if is_store(value):
        return store_attributes(value)
    if is_tensordict(value):
        return tensordict_attributes(value)
    return dict(vars(value)) if is_graph(value) else None


def restore_library_batch(value: object) -> None:
    """Make a library batch usable after its attributes were written to its dict. Leave other values alone."""
    if is_store(value):
        restore_store(value, vars(value))
    elif is_tensordict(value):
        restore_tensordict(value)
