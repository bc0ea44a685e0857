"""Reads `in_dims` and `out_dims`, with which a user states where the rows are."""

import inspect
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any, Final, TypeAlias

from torch.nn.utils.rnn import PackedSequence

from .._integrations.torch_geometric import is_graph
from .arguments import ARGS, ITEMS, KWARGS, Arguments, is_plain_list, sizes_of
from .tree import Key, KeyPath, is_branch, members_of

AUTO: Final = "auto"
Dims: TypeAlias = int | str | tuple["Dims", ...] | list["Dims"] | dict[Any, "Dims"] | None

_WORDS = {"in_dims": (AUTO, ITEMS), "out_dims": (AUTO, ITEMS, "mean", "sum")}


def positional_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    parameters = inspect.signature(forward).parameters.values()
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


def check_dims(forward: Callable[..., Any], in_dims: Dims, out_dims: Dims) -> None:
    """Raise for the mistakes in `in_dims` and `out_dims` that can be found before the first call."""
    _check_form("in_dims", in_dims)
    _check_form("out_dims", out_dims)
    parameters = inspect.signature(forward).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    if isinstance(in_dims, dict) and inspect.Parameter.VAR_KEYWORD not in kinds:
        for name in in_dims.keys() - parameters.keys():
            raise ValueError(f"in_dims names {name!r}, but forward() takes only {', '.join(parameters) or 'nothing'}.")
    most = len(positional_names(forward))
    if isinstance(in_dims, tuple | list) and inspect.Parameter.VAR_POSITIONAL not in kinds and len(in_dims) > most:
        raise ValueError(f"in_dims has {len(in_dims)} entries, but forward() takes {most}. Give one for each argument.")


def _check_form(option: str, dims: Dims) -> None:
    if isinstance(dims, tuple | list | dict):
        for part in dims.values() if isinstance(dims, dict) else dims:
            _check_form(option, part)
    elif not (dims is None or type(dims) is int or (isinstance(dims, str) and dims in _WORDS[option])):
        words = ", ".join(map(repr, _WORDS[option]))
        error = ValueError if isinstance(dims, str) else TypeError
        raise error(f"{option} holds {dims!r}. Use an axis, None, one of {words}, or a tuple or dict of those.")


def stated_axes(in_dims: Dims, arguments: Arguments) -> dict[KeyPath, Any]:
    """Return what `in_dims` states for the tensors, arrays and lists among the arguments, if anything, by key path."""
    args, kwargs, names = arguments
    if isinstance(in_dims, tuple | list) and len(args) > len(in_dims):
        raise ValueError(
            f"in_dims has {len(in_dims)} entries, but the call has {len(args)} positional arguments. Give one for "
            "each, or a dict by name."
        )
    stated: dict[KeyPath, Any] = {}
    groups: dict[Key, dict[Any, Any]] = {ARGS: dict(enumerate(args)), KWARGS: kwargs}
    for group, members in groups.items():
        for key, value in members.items():
            dims = in_dims
            if isinstance(in_dims, dict):
                dims = in_dims.get(names[key] if group == ARGS and key < len(names) else key, AUTO)
            elif isinstance(in_dims, tuple | list):
                position = key if group == ARGS else names.index(key) if key in names else len(in_dims)
                dims = in_dims[position] if position < len(in_dims) else AUTO
            key_path, name = (group, Key(key)), arguments.name_of(group, key)
            stated.update(_resolve("in_dims", dims, value, key_path, name, is_own=dims is not in_dims))
    return stated


def stated_gathers(out_dims: Dims, output: Any, key_path: KeyPath) -> dict[KeyPath, Any]:
    """Return how `out_dims` says to gather each leaf and list of `output`, which lies at the end of `key_path`."""
    return dict(_resolve("out_dims", out_dims, output, key_path, "output", is_own=True))


def _resolve(
    option: str, dims: Dims, value: Any, key_path: KeyPath, name: str, is_own: bool
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the key path of each part of `value` for which `dims` states something, with what it states.

    `is_own` says that `dims` was given for this very value, and not for one that holds it.
    """
    if dims == AUTO or value is None:
        return
    axes = {0} if isinstance(value, PackedSequence) else set(sizes_of(value))  # A worker's pack cannot be read here.
    if dims == ITEMS and is_plain_list(value):
        yield key_path, ITEMS
    elif is_branch(value) and 0 not in axes and not is_graph(value):  # A graph's members lead back to it.
        if is_plain_list(value):
            yield key_path, None
        if isinstance(value, UserDict):
            yield from _resolve(option, dims, value.data, (*key_path, Key("data", is_attribute=True)), name, is_own)
            return
        for step, member, part in _pair_up(option, dims, value, name):
            yield from _resolve(option, part, member, (*key_path, step), f"{name}[{step.name!r}]", part is not dims)
    elif isinstance(dims, int) and -len(axes) <= dims < len(axes):
        yield key_path, dims % len(axes)
    elif dims is None or (dims in ("mean", "sum") and (is_own or not isinstance(value, str | bool))):
        yield key_path, dims
    elif (is_own and (hasattr(value, "shape") or not isinstance(dims, int))) or (axes and dims != ITEMS):
        kind = f"has shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is of type {type(value).__name__}"
        raise ValueError(f"{option} gives {dims!r} for {name}, which {kind}. Give an axis that it has, or None.")


def _pair_up(option: str, dims: Dims, value: Any, name: str) -> list[tuple[Key, Any, Dims]]:
    members = members_of(value)
    fields = getattr(value, "_fields", ())
    labels = {step: fields[step.name] if fields and not step.is_attribute else step.name for step in members}
    if isinstance(dims, tuple | list):
        # A `ModelOutput` has its items as attributes too.
        listed = [label for step, label in labels.items() if not (step.is_attribute and isinstance(value, dict))]
        if len(dims) != len(listed):
            raise ValueError(
                f"{option} has {len(dims)} entries for {name}, which has {len(listed)}. Give one for each."
            )
        dims = dict(zip(listed, dims, strict=True))
    if not isinstance(dims, dict):
        return [(step, member, dims) for step, member in members.items()]
    for key in dims.keys() - labels.values():
        known = ", ".join(map(repr, dict.fromkeys(labels.values())))
        raise ValueError(f"{option} names {key!r} in {name}, which holds only {known or 'nothing'}.")
    return [(step, member, dims.get(labels[step], AUTO)) for step, member in members.items()]
