"""This module finds the containers that no longer hold the same objects, at a cost that hardly grows with them."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import is_
from typing import Any

from .._system.identity import HAS_DICT_VERSIONS, DictVersions, starts_with
from .scopes import Variables

_LONG = 64


class SavedReferences:
    """This remembers the members of some dicts, lists, sets and views, which it knows by their positions."""

    def __init__(self, containers: Sequence[Any]) -> None:
        self._containers = containers
        self.saved = list(map(_contents_of, containers))
        """A dict or a list with the members that each container is compared with."""
        self._members = list(map(_members_of, containers))
        self._dicts = [at for at, it in enumerate(containers) if HAS_DICT_VERSIONS and isinstance(it, dict)]
        self._versions = DictVersions([containers[at] for at in self._dicts])
        self._written: set[int] = set()
        """The dicts that may differ from what is saved."""
        self._sort()

    def _sort(self) -> None:
        """Decide how each container is compared. Those that have no quicker way are read in one sweep."""
        self._ways = list(map(_way_of, self._containers, self.saved))
        self._long = [at for at, way in enumerate(self._ways) if way == "array"]
        self._swept = [at for at, way in enumerate(self._ways) if way == "sweep"]
        self._prepare_sweep()

    def _prepare_sweep(self) -> None:
        self._sized = [self._containers[at] for at in self._swept]
        self._lengths = [len(self.saved[at]) for at in self._swept]
        self._views = [view for at in self._swept if self.saved[at] for view in _live_views(self._containers[at])]
        self._swept_members = [member for at in self._swept for member in self._members[at]]

    def changed(self) -> list[int]:
        """Return the positions of the containers that differ from what is saved, in order."""
        doubtful = {self._dicts[at] for at in self._versions.take_written()}.union(self._written, self._long)
        self._written = doubtful.difference(self._long)  # In case that the comparison is interrupted.
        if list(map(len, self._sized)) != self._lengths or not all(
            map(is_, chain.from_iterable(self._views), self._swept_members)
        ):
            doubtful.update(self._swept)
        changed = sorted(filter(self._differs, doubtful))
        self._written.intersection_update(changed)
        return changed

    def _differs(self, at: int) -> bool:
        container, members = self._containers[at], self._members[at]
        if type(container) is list:
            return len(container) != len(members) or not starts_with(container, members)
        now = _members_of(container)
        return len(now) != len(members) or not starts_with(now, members)

    def accept(self, positions: Iterable[int]) -> None:
        """Save the members that some containers have now."""
        ways = set()
        for at in positions:
            container = self._containers[at]
            if type(container) is list:
                kept = len(self._members[at]) if starts_with(container, self._members[at]) else 0
                self._members[at][kept:] = container[kept:]
                self.saved[at] = self._members[at]
            else:
                self.saved[at], self._members[at] = _contents_of(container), _members_of(container)
            ways.add(self._ways[at] if self._ways[at] == _way_of(container, self.saved[at]) else "another")
        if "another" in ways:
            self._sort()
        elif "sweep" in ways:
            self._prepare_sweep()


def _way_of(container: Any, saved: Any) -> str:
    # An `OrderedDict` can be reordered without being written to.
    is_ordered = isinstance(container, OrderedDict) and len(saved) > 1
    if HAS_DICT_VERSIONS and isinstance(container, dict) and not is_ordered:
        return "version"
    return "array" if type(container) is list and len(saved) > _LONG else "sweep"


def _live_views(container: Any) -> list[Any]:
    if isinstance(container, Variables):  # Their names are fixed.
        return [container.live_values()]
    if isinstance(container, OrderedDict):
        return [OrderedDict.keys(container), OrderedDict.values(container)]
    if isinstance(container, dict):
        return [dict.keys(container), dict.values(container)]
    return [container, container.values()] if isinstance(container, Mapping) else [container]


def _members_of(container: Any) -> list[Any]:
    return list(chain.from_iterable(_live_views(container)))


def _contents_of(container: Any) -> Any:
    return dict(container.items()) if isinstance(container, Mapping) else list(container)
