"""Taking nested values apart into leaves, and putting them together again with their types kept.

Tuples, lists, dicts, their subclasses and plain Python objects (dataclasses, a transformers cache) are branches.
They are rebuilt from their items and attributes without running their constructors, which may validate or convert.
"""

from collections import OrderedDict, UserDict, UserList, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import is_dataclass
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor


class Branch(NamedTuple):
    cls: Any
    keys: tuple[Any, ...]
    """The indices or keys of its items."""
    attributes: tuple[str, ...]
    children: tuple["Structure", ...]
    """The items, then the attributes."""


Structure: TypeAlias = Branch | int | None
"""`None` is a leaf. A number `n` stands for the `n`th tensor or mutable branch met, where that is met again."""


def flatten(value: object, is_branch: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """The leaves of a value, with each tensor once, and the hashable structure that holds them.

    With `is_branch`, the branches that it rejects are leaves too.
    """
    leaves: list[Any] = []
    return leaves, _take_apart(value, leaves, {}, is_branch or _is_branch)


def _take_apart(value: Any, leaves: list[Any], met: dict[int, int], is_branch: Callable[[Any], bool]) -> Structure:
    is_tensor = isinstance(value, Tensor)
    if not is_tensor and not is_branch(value):
        leaves.append(value)
        return None
    if not isinstance(value, tuple):
        if id(value) in met:
            return met[id(value)]
        met[id(value)] = len(met)
    if is_tensor:
        leaves.append(value)
        return None
    keys, attributes, members = _members(value)
    children = [_take_apart(member, leaves, met, is_branch) for member in members]
    return Branch(type(value), keys, attributes, tuple(children))


def open_branch(value: object) -> tuple[list[Any], Branch]:
    """Like `flatten`, but only one level deep."""
    keys, attributes, members = _members(value)
    return members, Branch(type(value), keys, attributes, (None,) * len(members))


def _members(value: Any) -> tuple[tuple[Any, ...], tuple[str, ...], list[Any]]:
    cls = type(value)
    keys: tuple[Any, ...] = ()
    items: list[Any] = []
    if isinstance(value, dict):
        keys = tuple(_dict_base(cls).keys(value))
        items = [dict.__getitem__(value, key) for key in keys]
    elif isinstance(value, tuple | list):
        keys, items = tuple(range(len(value))), list(value)
    attributes = {} if cls in (tuple, list, dict) else _attributes(value)
    return keys, tuple(attributes), [*items, *attributes.values()]


def is_container(value: object) -> bool:
    """Whether a value is a branch that exists only to hold its members, unlike just any object."""
    return isinstance(value, tuple | list | dict | UserDict | UserList) or is_dataclass(type(value))


def _is_branch(value: object) -> bool:
    if isinstance(value, tuple | list | dict | SimpleNamespace):
        return True
    cls = type(value)
    in_python = cls.__new__ is object.__new__ and (hasattr(value, "__dict__") or hasattr(cls, "__slots__"))
    return in_python and not callable(value)


def _dict_base(cls: type) -> Any:
    return OrderedDict if issubclass(cls, OrderedDict) else dict


def _attributes(value: object) -> dict[str, Any]:
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
    if isinstance(value, defaultdict):
        in_slots["default_factory"] = value.default_factory
    return {**(in_dict or {}), **in_slots}


def unflatten(leaves: Iterable[Any], structure: Structure) -> Any:
    """The inverse of `flatten`. A tensor may be replaced only by a tensor."""
    return _build(structure, iter(leaves), [])


def _build(structure: Structure, leaves: Iterator[Any], met: list[Any]) -> Any:
    if structure is None:
        leaf = next(leaves)
        if isinstance(leaf, Tensor):
            met.append(leaf)
        return leaf
    if isinstance(structure, int):
        return met[structure]

    cls, keys, attributes, children = structure
    value: Any
    if issubclass(cls, tuple):
        items = [_build(child, leaves, met) for child in children[: len(keys)]]
        value = tuple.__new__(cls, items) if hasattr(cls, "_fields") else cls(items)
    else:
        value = cls.__new__(cls)
        met.append(value)
        for key, child in zip(keys, children, strict=False):
            if isinstance(value, list):
                list.append(value, _build(child, leaves, met))
            else:
                _dict_base(cls).__setitem__(value, key, _build(child, leaves, met))
    for name, child in zip(attributes, children[len(keys) :], strict=True):
        if isinstance(getattr(cls, name, None), MemberDescriptorType):
            object.__setattr__(value, name, _build(child, leaves, met))
        else:
            vars(value)[name] = _build(child, leaves, met)
    return value


def walk(structure: Structure, path: str = "") -> Iterator[tuple[str, Branch | None]]:
    """Every branch and leaf in the order of `flatten`, each with the Python that reaches it, such as `['a'][0].b`."""
    if structure is None:
        yield path, None
    elif isinstance(structure, Branch):
        yield path, structure
        fields = getattr(structure.cls, "_fields", None) if issubclass(structure.cls, tuple) else None
        steps = [f".{name}" for name in fields] if fields else [f"[{key!r}]" for key in structure.keys]
        steps += [f".{name}" for name in structure.attributes]
        for step, child in zip(steps, structure.children, strict=True):
            yield from walk(child, path + step)


def leaf_paths(structure: Structure, root: str) -> list[str]:
    return [path for path, branch in walk(structure, root) if branch is None]
