"""Entries are what `forward` may set or remove in its arguments: a dict's keys, and a library batch's attributes."""

from typing import Any

from .leaves import Mark
from .library_batches import library_attributes, restore_library_batch


def entries_of(container: object) -> dict[Any, Any] | None:
    """Return a copy of a container's entries, or `None` if it has none that `forward` may set."""
    return dict(container) if isinstance(container, dict) else library_attributes(container)


def changes_between(before: dict[Any, Any], after: dict[Any, Any]) -> dict[Any, Any]:
    """Return the entries that are new or have another value, and `Mark.ABSENT` for those that are gone."""
    gone = {key: Mark.ABSENT for key in before if key not in after}
    return gone | {key: value for key, value in after.items() if before.get(key, Mark.ABSENT) is not value}


def update_entries(container: Any, changed: dict[Any, Any]) -> None:
    """Make the changes that `changes_between` has found in a copy of `container`."""
    mapping = container if isinstance(container, dict) else vars(container)
    for key, value in changed.items():
        if value is Mark.ABSENT:
            del mapping[key]
        else:
            mapping[key] = value
    restore_library_batch(container, changed)


def reset_entries(container: Any, entries: dict[Any, Any]) -> None:
    """Give a container the entries that it had, in their order."""
    (container if isinstance(container, dict) else vars(container)).clear()
    update_entries(container, entries)
