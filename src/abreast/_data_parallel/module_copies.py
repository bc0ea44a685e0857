"""Makes shallow copies of a model around other tensors, cheaply enough to do so on every call."""

import weakref
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .._batch.tree import SCALARS
from .._system.lifetimes import WeakValueMap
from .._torch.modules import DATA_PARALLEL_COPY, HOOK_TABLES, MEMBER_TABLES, REPLICA_FLAG, RNN_WEIGHTS
from .references import References

_EMPTY_REPLICA = nn.Module()
_TABLES = frozenset(name for name, value in vars(_EMPTY_REPLICA).items() if isinstance(value, dict | set))
"""A copy gets its own of each of these tables, so that hooks which `forward` registers do not pile up on the model."""
vars(_EMPTY_REPLICA)[REPLICA_FLAG] = True

_USUAL_COPY = getattr(nn.Module, DATA_PARALLEL_COPY)


class ModuleCopier:
    """A copier lists a model's parts, each once, and the other attributes in the model that refer to them.

    The parts are its modules, parameters and buffers.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._members = [
            (index, table, name, member)
            for index, module in enumerate(self._modules)
            for table in MEMBER_TABLES
            for name, member in getattr(module, table).items()
        ]
        self.tensors = list({id(member): member for *_, member in self._members if isinstance(member, Tensor)}.values())
        attributes = [
            (index, name, value) for index, module in enumerate(self._modules) for name, value in _attributes(module)
        ]
        self._part_ids = list(map(id, (*self._modules, *self.tensors)))
        hooks = [hook for _, name, table in attributes if name in HOOK_TABLES for hook in table.values()]
        self._references = References(
            [value for *_, value in attributes], self._part_ids, filter(_is_outside_hook, hooks)
        )
        self._referring = [entry for entry in attributes if self._references.lead_to_a_part(entry[2])]

    def shallow_copies(self) -> list[nn.Module]:
        """Return a shallow copy of each module, for `fill`. A module that cannot be copied raises its error here."""
        return list(map(_shallow_copy, self._modules))

    def fill(self, modules: list[nn.Module], tensors: Sequence[Tensor]) -> "SelfReferences":
        """Connect shallow copies to each other, and to `tensors` in place of `self.tensors`.

        `modules[0]` is then a copy of the whole model.
        """
        copies: dict[int, Any] = dict(zip(self._part_ids, (*modules, *tensors), strict=True))
        self_references = SelfReferences(self._modules[0], self._references, self._referring, modules, copies)
        for index, table, name, member in self._members:
            if member is not None:
                getattr(modules[index], table)[name] = copies[id(member)]
        for index, name, value in self._referring:
            _assign(modules[index], name, self._references.redirect(value, copies))
        return self_references


class SelfReferences:
    """Records the attributes by which a copy refers to its own parts, without keeping the copy alive."""

    def __init__(
        self,
        model: nn.Module,
        references: References,
        referring: list[tuple[int, str, Any]],
        modules: list[nn.Module],
        copies: dict[int, Any],
    ) -> None:
        self.model = model
        self._references = references
        self._attributes = [(weakref.ref(modules[index]), name, value) for index, name, value in referring]
        self._copies = WeakValueMap[int, Any]()
        for key, copy in copies.items() if referring else ():
            self._copies[key] = copy

    def __bool__(self) -> bool:
        return bool(self._attributes)

    def free_if_unused(self) -> None:
        """Free the copy now, even if a bound method makes it a cycle.

        The garbage collector would get to it dozens of steps later, with a set of parameters from each.
        """
        self._assign_all(None)
        self._assign_all(self._copies.copy())  # Whatever has survived that is in use, and gets its references back.

    def _assign_all(self, copies: dict[int, Any] | None) -> None:
        for reference, name, value in self._attributes:
            if (module := reference()) is not None:
                _assign(module, name, value if copies is None else self._references.redirect(value, copies))


def _attributes(module: nn.Module) -> list[tuple[str, Any]]:
    """Return the attributes of `module` that might refer to a part of the model, each with its name."""
    if isinstance(module, torch.jit.ScriptModule):
        return [(RNN_WEIGHTS, getattr(module, RNN_WEIGHTS))] if hasattr(module, RNN_WEIGHTS) else []
    return [
        (name, value)
        for name, value in vars(module).items()
        if (value and name not in MEMBER_TABLES if name in _TABLES else type(value) not in SCALARS)
    ]


def _is_outside_hook(hook: object) -> bool:
    """Tell whether a hook was written outside the model's methods. If it names the model, it means the original."""
    return isinstance(hook, FunctionType) and "self" not in hook.__code__.co_freevars


def _assign(module: nn.Module, name: str, value: Any) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        setattr(module, name, value)
    else:
        vars(module)[name] = value


def _shallow_copy(module: nn.Module) -> nn.Module:
    own_way = getattr(module, DATA_PARALLEL_COPY)
    copy: nn.Module
    # A graph module's own way takes the graph away from the original.
    if getattr(own_way, "__func__", None) is _USUAL_COPY or isinstance(module, torch.fx.GraphModule):
        copy = object.__new__(type(module))
        vars(copy).update(vars(module))
    else:
        copy = own_way()

    state = vars(copy)
    if isinstance(module, torch.jit.ScriptModule):
        state.update({table: getattr(module, table).copy() for table in HOOK_TABLES})
    else:
        state.update({table: value.copy() for table, value in vars(module).items() if table in _TABLES})
    state[REPLICA_FLAG] = True
    if type(copy).zero_grad is nn.Module.zero_grad:
        # torch's warning that it has no effect, without a second one about reading the `.grad` of non-leaves.
        state["zero_grad"] = _EMPTY_REPLICA.zero_grad
    return copy
