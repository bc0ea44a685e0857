"""A list of a model's layers, with which each call can tell in microseconds whether any has been replaced."""

from collections import deque
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn

from .._torch.modules import BUFFER_TABLE, MEMBER_TABLES, PARAMETER_TABLE

MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
"""The attributes that torch gives every module."""


class Layers:
    """A model's modules and parameters at one moment. It holds the model's attributes, but not the model."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = [it for it in model.modules() if it is not model]
        everyone = [vars(it) for it in (model, *self.modules)]
        self.tables: list[dict[str, Any]] = everyone + [
            it[BUFFER_TABLE] for it in everyone if type(it.get(BUFFER_TABLE)) is dict
        ]
        """The dicts that hold the modules' attributes and buffers."""
        self.containers = [
            value
            for attributes in everyone
            for name, value in attributes.items()
            if name not in MODULE_ATTRIBUTES and isinstance(value, list | dict | set | deque)
        ]
        self._members = [
            table
            for it in everyone
            for name in MEMBER_TABLES
            if name != BUFFER_TABLE and isinstance(table := it.get(name), dict)
        ]
        self._known = self._current_members()
        named = [it for attributes in everyone for it in attributes.get(PARAMETER_TABLE, {}).values() if it is not None]
        self.parameters = list({id(it): it for it in named if isinstance(it, nn.Parameter)}.values())
        self.has_substitutes = not all(isinstance(it, nn.Parameter) for it in named)
        """Whether other tensors stand in for parameters, as they do for a moment under `functional_call`."""

    def _current_members(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._members)))

    def is_current(self) -> bool:
        members = self._current_members()
        return len(members) == len(self._known) and all(map(is_, members, self._known))

    def buffers(self) -> list[Tensor]:
        """Return the buffers and other tensors that the modules hold now, besides their parameters."""
        return list({id(it): it for table in self.tables for it in table.values() if type(it) is Tensor}.values())
