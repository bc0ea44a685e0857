"""Redirects the lists, bound methods and closures that refer to a model's parts to those of a copy.

Only what leads to a part is rebuilt. All else stays shared with the model, so a list that `forward` appends results
to is still the user's list. Objects of other classes are not looked into: through a trainer, say, they would lead to
the whole program.
"""

import copy
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from functools import partial
from itertools import chain, islice
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from .._batch.tree import SCALARS
from .._model.pickling import is_set

_COLLECTIONS = (list, tuple, set, frozenset, deque)
_LONG = 256
"""A longer collection is taken for data, like a vocabulary, unless it starts with a module or a tensor."""


class References:
    """Knows which of `values`, and of the things that they hold, lead to one of the `parts`.

    The parts are a model's modules and tensors, given by their ids. Nothing in `left_alone` is looked into.
    """

    def __init__(self, values: Iterable[Any], parts: Collection[int], left_alone: Iterable[Any]) -> None:
        holders: defaultdict[int, list[int]] = defaultdict(list)
        met, unopened = {*parts, *map(id, left_alone)}, list(values)
        while unopened:
            value = unopened.pop()
            if id(value) not in met:
                met.add(id(value))
                for held in _held_by(value):
                    if type(held) not in SCALARS:
                        holders[id(held)].append(id(value))
                        unopened.append(held)

        self._leading = set(parts)
        reached = [part for part in holders if part in self._leading]
        while reached:
            found = holders.pop(reached.pop(), [])
            self._leading.update(found)
            reached += found

    def lead_to_a_part(self, value: object) -> bool:
        """Tell whether `value` is a part or holds one, however indirectly."""
        return id(value) in self._leading

    def redirect(self, value: Any, copies: dict[int, Any]) -> Any:
        """Return `value` with each part replaced by its entry in `copies`. Add what is rebuilt to `copies` too."""
        if id(value) not in self._leading or id(value) in copies:
            return copies.get(id(value), value)
        again = partial(self.redirect, copies=copies)
        # Every cycle runs through something mutable, so that is entered before it is filled.
        if isinstance(value, CellType):
            cell = copies[id(value)] = CellType()
            cell.cell_contents = again(value.cell_contents)
        elif isinstance(value, dict | list | set | deque):
            fresh: Any = copy.copy(value)
            copies[id(value)] = fresh
            fresh.clear()
            if isinstance(value, dict):
                fresh.update({again(key): again(item) for key, item in value.items()})
            else:
                (fresh.update if isinstance(value, set) else fresh.extend)(map(again, value))
        else:
            copies.setdefault(id(value), _rebuilt(value, again))
        return copies[id(value)]


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, _COLLECTIONS):
        return () if _is_data(value, islice(value, 1)) else value
    if isinstance(value, dict):
        first = chain(islice(value, 1), islice(value.values(), 1))
        return () if _is_data(value, first) else chain(value, value.values())
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords, vars(value)
    if isinstance(value, FunctionType):
        return *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value)
    if isinstance(value, CellType):
        return (value.cell_contents,) if is_set(value) else ()
    # Not to tensors: by such stale references an RNN learns that it has to lay out its weights anew for cuDNN.
    if type(value) is weakref.ref and isinstance(referent := value(), nn.Module):
        return (referent,)
    return ()


def _is_data(collection: Collection[Any], first: Iterable[Any]) -> bool:
    if len(collection) <= _LONG:
        return False
    members = [member for item in first for member in (item if isinstance(item, tuple) else (item,))]
    return not any(isinstance(member, nn.Module | Tensor) for member in members)


def _rebuilt(value: Any, again: Any) -> Any:
    rebuilt: Any
    if isinstance(value, tuple | frozenset):
        return getattr(type(value), "_make", type(value))(map(again, value))
    if isinstance(value, MethodType):
        return MethodType(again(value.__func__), again(value.__self__))
    if type(value) is weakref.ref:
        return weakref.ref(again(value()))
    if isinstance(value, partial):
        rebuilt = partial.__new__(type(value), again(value.func), *again(value.args), **again(value.keywords))
    elif isinstance(value, FunctionType):
        # The other cells stay the same cells, so an assignment to a `nonlocal` still reaches its owner.
        cells = tuple(map(again, value.__closure__ or ()))
        rebuilt = FunctionType(value.__code__, value.__globals__, value.__name__, again(value.__defaults__), cells)
        rebuilt.__kwdefaults__ = again(value.__kwdefaults__)
    else:
        return value  # A part without a copy.
    rebuilt.__dict__ = again(vars(value))
    return rebuilt
