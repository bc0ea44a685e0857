"""Walks nested values for the oracle, which must not share a fault with abreast's own flattening."""

import copy
import weakref
from collections.abc import Mapping
from types import SimpleNamespace

import torch


def members_of(value):
    """The items and attributes of a container or a plain object, by name, or `None` for any other value."""
    if torch.is_tensor(value) or isinstance(value, type):
        return None
    packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}  # A `Batch`'s own class is in `abc`.
    if packages & {"tensordict", "torch_geometric"} and hasattr(value, "to_dict"):
        return {f"[{key!r}]": value[key] for key in sorted(value.to_dict(), key=str)}
    has_attributes = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    is_plain = has_attributes and type(value).__new__ is object.__new__ and not callable(value)
    if not is_plain and not isinstance(value, tuple | list | dict | SimpleNamespace):
        return None
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, tuple | list) else ()
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()) if name[:2] != "__"]
    attributes = getattr(value, "__dict__", {}) | {name: getattr(value, name) for name in slots if hasattr(value, name)}
    owned = {f".{name}": item for name, item in attributes.items() if not isinstance(item, weakref.ref)}
    return {f"[{key!r}]": item for key, item in items} | owned


def take_apart(value):
    """The leaves by their paths, with each tensor once, and for every other path a type or the path that it aliases."""
    leaves, structure, seen = {}, {}, {}
    pending = [("value", value)]
    while pending:
        path, member = pending.pop()
        members = members_of(member)
        if torch.is_tensor(member) or not (members is None or isinstance(member, tuple)):
            first, _ = seen.setdefault(id(member), (path, member))
            if first != path:
                structure[path] = first
                continue
        if members is None:
            leaves[path] = member
        else:
            structure[path] = type(member)
            pending += [(path + name, it) for name, it in reversed(members.items())]
    return leaves, structure


def leaves_of(value):
    return list(take_apart(value)[0].values())


def tensors_of(value):
    return [leaf for leaf in leaves_of(value) if torch.is_tensor(leaf)]


def map_tensors(change, value):
    """A copy with `change` applied to each tensor. It shares all other leaves."""
    leaves = leaves_of(value)
    return copy.deepcopy(value, {id(leaf): change(leaf) if torch.is_tensor(leaf) else leaf for leaf in leaves})
