"""Flattens nested values into leaves and a tree spec, and rebuilds them with their types kept.

Tuples, lists, dicts, their subclasses and plain Python objects (dataclasses, a transformers cache) are branches.
They are rebuilt from their items and attributes without running their constructors, which may validate or convert.
"""

from collections import OrderedDict, UserDict, UserList, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import is_dataclass
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from .library_batches import is_library_batch, library_attributes, restore_library_batch


class Key(NamedTuple):
    """A key names one member of a branch: an item by its index or key, or else an attribute."""

    name: Any
    is_attribute: bool = False


KeyPath: TypeAlias = tuple[Key, ...]
"""A key path leads from a nested value to one of its members."""


class Branch(NamedTuple):
    """A branch is an inner node of a tree spec: it records the type and the members of one container or object."""

    cls: Any
    keys: tuple[Any, ...]
    """The indices or keys of its items."""
    attributes: tuple[str, ...]
    children: tuple["TreeSpec", ...]
    """The items, then the attributes."""

    @property
    def child_keys(self) -> list[Key]:
        return [*map(Key, self.keys), *(Key(name, is_attribute=True) for name in self.attributes)]


TreeSpec: TypeAlias = Branch | int | None
"""`None` is a leaf. A number `n` stands for the `n`th tensor or mutable branch met, where that is met again."""


Met: TypeAlias = dict[int, tuple[int, Any]]
"""The tensors and mutable branches met so far, by their ids, each with its number."""

NOWHERE = object()

SCALARS = frozenset([str, int, float, bool, bytes, type(None)])
"""Most leaves of a large value are of these types, about which no further question need be asked."""


def flatten(
    value: object, opens: Callable[[Any], bool] | None = None, met: Met | None = None
) -> tuple[list[Any], TreeSpec]:
    """Return the leaves of a value, with each tensor once, and the hashable tree spec that holds them.

    `opens` takes the place of `is_branch`. `met`, if given, is filled with the tensors and mutable branches.
    """
    leaves: list[Any] = []
    return leaves, _take_apart(value, leaves, {} if met is None else met, opens or is_branch)


def _take_apart(value: Any, leaves: list[Any], met: Met, opens: Callable[[Any], bool]) -> TreeSpec:
    if type(value) in SCALARS:
        leaves.append(value)
        return None
    is_tensor = isinstance(value, Tensor)
    if not is_tensor and not opens(value):
        leaves.append(value)
        return None
    if not isinstance(value, tuple):
        if id(value) in met:
            return met[id(value)][0]
        met[id(value)] = len(met), value
    if is_tensor:
        leaves.append(value)
        return None
    keys, attributes, members = _members(value)
    children = [_take_apart(member, leaves, met, opens) for member in members]
    return Branch(type(value), keys, attributes, tuple(children))


def open_branch(value: object) -> tuple[list[Any], Branch]:
    """Flatten a value by one level only."""
    keys, attributes, members = _members(value)
    return members, Branch(type(value), keys, attributes, (None,) * len(members))


def _members(value: Any) -> tuple[tuple[Any, ...], tuple[str, ...], list[Any]]:
    cls = type(value)
    if cls is dict:
        return tuple(value), (), list(value.values())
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
    """Tell whether a value is a branch that exists only to hold its members, unlike just any object."""
    return isinstance(value, tuple | list | dict | UserDict | UserList) or is_dataclass(type(value))


def is_branch(value: object) -> bool:
    """Tell whether `flatten` opens a value by default, rather than taking it for a leaf."""
    if isinstance(value, tuple | list | dict | SimpleNamespace):
        return True
    cls = type(value)
    in_python = cls.__new__ is object.__new__ and (hasattr(value, "__dict__") or hasattr(cls, "__slots__"))
    return in_python and (not callable(value) or is_library_batch(value))


def _dict_base(cls: type) -> Any:
    return OrderedDict if issubclass(cls, OrderedDict) else dict


def _attributes(value: object) -> dict[str, Any]:
    if (attributes := library_attributes(value)) is not None:
        return attributes
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
    if isinstance(value, defaultdict):
        in_slots["default_factory"] = value.default_factory
    return {**(in_dict or {}), **in_slots}


def _attribute(value: object, name: str) -> Any:
    """Return one of `_attributes`, without copying all of them where that can be helped."""
    is_in_dict = not is_library_batch(value) and name in getattr(value, "__dict__", ())
    return vars(value)[name] if is_in_dict else _attributes(value).get(name, NOWHERE)


def unflatten(leaves: Iterable[Any], tree_spec: TreeSpec) -> Any:
    """Rebuild the value that `flatten` took apart. A tensor may be replaced only by a tensor."""
    return _build(tree_spec, iter(leaves), [])


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return a copy of a nested value in which `change` has been applied to each tensor."""
    leaves, tree_spec = flatten(value)
    return unflatten([change(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves], tree_spec)


def _build(tree_spec: TreeSpec, leaves: Iterator[Any], met: list[Any]) -> Any:
    if tree_spec is None:
        leaf = next(leaves)
        if isinstance(leaf, Tensor):
            met.append(leaf)
        return leaf
    if isinstance(tree_spec, int):
        return met[tree_spec]

    cls, keys, attributes, children = tree_spec
    value: Any
    if issubclass(cls, tuple):
        items = [_build(child, leaves, met) for child in children[: len(keys)]]
        value = tuple.__new__(cls, items) if hasattr(cls, "_fields") else cls(items)
    else:
        value = cls.__new__(cls)
        met.append(value)
        members = [_build(child, leaves, met) for child in children[: len(keys)]]
        if isinstance(value, list):
            list.extend(value, members)
        elif keys:
            assign = _dict_base(cls).__setitem__
            for key, member in zip(keys, members, strict=True):
                assign(value, key, member)
    for name, child in zip(attributes, children[len(keys) :], strict=True):
        if isinstance(getattr(cls, name, None), MemberDescriptorType):
            object.__setattr__(value, name, _build(child, leaves, met))
        else:
            vars(value)[name] = _build(child, leaves, met)
    if attributes and is_library_batch(value):
        restore_library_batch(value)
    return value


def leaf_paths(tree_spec: TreeSpec, root: str) -> list[str]:
    """Return for each leaf the expression that reaches it from `root`, such as `root['a'][0].b`."""
    if not isinstance(tree_spec, Branch):
        return [root] if tree_spec is None else []
    fields = getattr(tree_spec.cls, "_fields", None) if issubclass(tree_spec.cls, tuple) else None
    steps = [f".{name}" for name in fields] if fields else [f"[{key!r}]" for key in tree_spec.keys]
    steps += [f".{name}" for name in tree_spec.attributes]
    return [it for step, child in zip(steps, tree_spec.children, strict=True) for it in leaf_paths(child, root + step)]


def leaf_key_paths(tree_spec: TreeSpec, key_path: KeyPath = ()) -> Iterator[KeyPath]:
    if tree_spec is None:
        yield key_path
    elif isinstance(tree_spec, Branch):
        for key, child in zip(tree_spec.child_keys, tree_spec.children, strict=True):
            yield from leaf_key_paths(child, (*key_path, key))


def members_of(value: object) -> dict[Key, Any]:
    """Return the items and attributes of a branch, by key."""
    members, branch = open_branch(value)
    return dict(zip(branch.child_keys, members, strict=True))


def follow(value: Any, key_path: KeyPath) -> Any:
    """Return the member at the end of `key_path`, or `NOWHERE` if there is none."""
    for key, is_attribute in key_path:
        if is_attribute:
            value = _attribute(value, key) if is_branch(value) else NOWHERE
        elif isinstance(value, dict):
            value = dict.get(value, key, NOWHERE)
        else:
            is_there = isinstance(value, tuple | list) and isinstance(key, int) and key < len(value)
            value = value[key] if is_there else NOWHERE
    return value
