"""Puts a replica's weights where libraries expect those of torch's replicas.

torch empties a replica's table of parameters. It keeps the weights as plain attributes, and lists them in a table of
former parameters. Code that sees the replica flag, such as torchdiffeq's adjoint, looks only there. Our replicas keep
their parameters too, so each weight is in three places, and the classes here keep those in agreement.
"""

import weakref
from collections import OrderedDict
from collections.abc import Iterator, KeysView
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.modules import FORMER_PARAMETERS, PARAMETER_TABLE, REPLICA_FLAG


def lay_out_like_torch(replica: nn.Module) -> None:
    """Make the weights of one module of a finished replica plain attributes and former parameters too."""
    state = vars(replica)
    parameters = dict(state[PARAMETER_TABLE].items())
    weights = OrderedDict((name, tensor) for name, tensor in parameters.items() if tensor is not None)
    state[FORMER_PARAMETERS] = weights
    if isinstance(replica, torch.jit.ScriptModule):
        # Its table is in C++, where no assignment can be followed. Under other names the weights hide nothing.
        state.update({f"_replica_{name}": tensor for name, tensor in weights.items()})
        return
    state[PARAMETER_TABLE] = _ReplicaParameters(parameters, replica)
    attributes = _ReplicaAttributes(state)
    for name, tensor in weights.items():
        attributes.setdefault(name, tensor)
    object.__setattr__(replica, "__dict__", attributes)


class _ReplicaParameters(dict[str, Tensor | None]):
    """A replica's table of parameters, which repeats each change in the other two places.

    Python finds a plain attribute first. One that was left behind would silently undo `functional_call`, and whatever
    else swaps a weight by writing to this table.
    """

    __slots__ = ("_replica",)

    def __init__(self, parameters: dict[str, Tensor | None], replica: nn.Module) -> None:
        super().__init__(parameters)
        self._replica = weakref.ref(replica)  # A cycle would keep the weights until the garbage collector runs.

    def __setitem__(self, name: str, tensor: Tensor | None) -> None:
        super().__setitem__(name, tensor)
        self._repeat(name)

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        self._repeat(name)

    def pop(self, name: str, /, *default: Any) -> Any:
        if name not in self:
            return super().pop(name, *default)
        tensor = self[name]
        del self[name]
        return tensor

    def popitem(self) -> tuple[str, Tensor | None]:
        name, tensor = super().popitem()
        self._repeat(name)
        return name, tensor

    def clear(self) -> None:
        while self:
            self.popitem()

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, tensor in dict(*args, **kwargs).items():
            self[name] = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def _repeat(self, name: str) -> None:
        if (replica := self._replica()) is None:
            return
        for place in (vars(replica), vars(replica)[FORMER_PARAMETERS]):
            if (tensor := self.get(name)) is None:
                place.pop(name, None)
            else:
                place[name] = tensor


class _ReplicaAttributes(dict[str, Any]):
    """A replica's `__dict__`. A copy of it is that of an ordinary module, with its weights in one place.

    So a clone that is then given other parameters, as in meta-learning, computes with those.
    """

    __slots__ = ()

    def __iter__(self) -> Iterator[str]:
        """Iterate as usual. The override makes `dict.update` ask for `keys`, instead of copying every entry."""
        return super().__iter__()

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        """Return the keys that a copy gets. Libraries find the weights by `items` or `values`, which omit nothing."""
        return self.copy().keys()

    def copy(self) -> dict[str, Any]:
        weights = self[FORMER_PARAMETERS]
        return {
            name: value
            for name, value in self.items()
            if name not in (FORMER_PARAMETERS, REPLICA_FLAG) and not (name in weights and weights[name] is value)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.copy().items())
