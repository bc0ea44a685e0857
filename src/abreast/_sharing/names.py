"""This module names each thing that a shared object reaches as a user would, for use in messages."""

from collections.abc import Collection, Iterable, Mapping
from itertools import pairwise
from typing import Any

from .._torch.private import MEMBER_TABLES


class Names:
    """This maps the objects that pickling has met to paths such as `self.encoder.cache[0]`.

    In `objects`, each must come after one that holds it.
    """

    def __init__(self, objects: list[Any]) -> None:
        self._paths = {id(objects[0]): "self"}
        # Their entries are written as attributes of the module.
        self._member_tables: set[int] = set()
        for previous, obj in pairwise([None, *objects]):
            if (
                id(previous) in self._paths
                and not hasattr(previous, "__dict__")
                and not isinstance(previous, Collection)
            ):
                # What an opaque object is pickled as, like a NumPy generator's state, goes by that object's name.
                self._paths.setdefault(id(obj), self._paths[id(previous)])
            if isinstance(obj, type):
                self._paths[id(obj)] = obj.__name__
            if id(obj) in self._paths:
                self._learn_members(obj)

    def of(self, obj: object, otherwise: str) -> str:
        """Return the path of an object, or `otherwise` if it has none."""
        return self._paths.get(id(obj), otherwise)

    def _of_entry(self, container: object, key: object) -> str:
        """Return the path of an attribute or item of `container`."""
        path = self.of(container, f"a {type(container).__name__}")
        is_item = isinstance(container, Mapping | list | tuple) and id(container) not in self._member_tables
        return f"{path}[{key!r}]" if is_item else f"{path}.{key}"

    def _learn_members(self, obj: Any) -> None:
        members: list[tuple[Any, Any]]
        if isinstance(obj, dict):
            members = list(obj.items())
        elif isinstance(obj, list | tuple):
            members = list(enumerate(obj))
        else:
            members = list(getattr(obj, "__dict__", {}).items())
            for table in (value for name, value in members if name in MEMBER_TABLES):
                self._paths[id(table)] = self._paths[id(obj)]
                self._member_tables.add(id(table))
        self._learn((self._of_entry(obj, key), value) for key, value in members)

    def _learn(self, named: Iterable[tuple[str, Any]]) -> None:
        for path, value in named:
            if id(value) not in self._paths:
                self._paths[id(value)] = path
                if type(value) is tuple:  # Tuples cannot change, so they are not among the objects.
                    self._learn_members(value)
