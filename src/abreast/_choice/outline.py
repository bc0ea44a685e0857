"""A model's outline lists the sizes and options of its layers, and tells in microseconds whether they have changed."""

from collections.abc import Hashable, Iterator
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch.modules import MEMBER_TABLES

_MODULES, _PARAMETERS, _ = MEMBER_TABLES
_OPTIONS = {
    *("in_features", "out_features", "embedding_dim", "normalized_shape", "track_running_stats", "start_dim"),
    *("in_channels", "out_channels", "kernel_size", "stride", "groups", "transposed", "output_size", "scale_factor"),
    *("hidden_size", "bidirectional", "embed_dim", "num_heads", "p", "dropout"),
}
_training, _requires_grad, _dtype = map(attrgetter, ("training", "requires_grad", "dtype"))


class Layer(NamedTuple):
    """All that an estimate may know about one module. Reading it runs no property or parametrization."""

    cls: type[nn.Module]
    options: dict[str, Any]
    weights: dict[str, Tensor]
    """The module's own parameters, by name."""
    children: list[type]
    module: nn.Module | None
    """The module, for its `training` flag. It is `None` for the model, which an outline must not keep alive."""


class Outline:
    """A model's layers in the order of their definition, each after those that it contains."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(_modules_in(model, ()))
        self.layers = [_layer_of(module, module is model) for module in modules]
        self.weights = list({id(it): it for layer in self.layers for it in layer.weights.values()}.values())
        self._inner = modules[:-1]
        self._tables = [_table(module, name) for module in modules for name in (_MODULES, _PARAMETERS)]
        self._owners = [it.module for it in self.layers[:-1] for _ in it.options]
        self._names = [name for it in self.layers[:-1] for name in it.options]
        self._seen = self._form(model)
        self._children = [_table(it, _MODULES) for it in modules if it is model or _table(it, _MODULES)]
        self._seen_children = [table.copy() for table in self._children]
        self._is_lazy = any(map(nn.parameter.is_lazy, self.weights))

    def _form(self, model: nn.Module) -> list[object]:
        # Every call pays for these loops, so none of them is written in Python.
        return [
            *map(id, chain.from_iterable(map(dict.values, filter(None, self._tables)))),
            *map(Tensor.size, self.weights),
            *map(getattr, self._owners, self._names, repeat(None)),
            *map(vars(model).get, self.layers[-1].options),
        ]

    def has_same_layers(self) -> bool:
        """Tell whether no layer has been added, removed or replaced, and none was lazy. It is the quickest check."""
        return self._children == self._seen_children and not self._is_lazy

    def is_current(self, model: nn.Module) -> bool:
        """Tell whether the model still has the same layers and weights, with the same sizes and options."""
        return self._form(model) == self._seen

    def settings(self, model: nn.Module) -> Hashable:
        """Return a key for what switches between calls: training mode, frozen weights, precision and torch's state."""
        return (
            model.training,
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu"),
            torch.get_num_threads(),
            *map(_dtype, self.weights[:1]),
            *map(_training, self._inner),
            *map(_requires_grad, self.weights),
        )


def _table(module: nn.Module, name: str) -> dict[str, Any]:
    """Return a module's children or parameters. A scripted module shows none, and its work cannot be divided."""
    return table if isinstance(table := vars(module)[name], dict) else {}


def _modules_in(module: nn.Module, parents: tuple[nn.Module, ...]) -> Iterator[nn.Module]:
    """Yield a module once for each place that it has in the model, since it presumably runs so often."""
    parents = *parents, module
    for child in _table(module, _MODULES).values():
        if child is not None and not any(child is parent for parent in parents):
            yield from _modules_in(child, parents)
    yield module


def _layer_of(module: nn.Module, is_model: bool) -> Layer:
    options = {name: value for name, value in vars(module).items() if name in _OPTIONS and _is_simple(value)}
    weights = {name: weight for name, weight in _table(module, _PARAMETERS).items() if weight is not None}
    children = [type(child) for child in _table(module, _MODULES).values()]
    return Layer(type(module), options, weights, children, None if is_model else module)


def _is_simple(value: object) -> bool:
    return all(map(_is_simple, value)) if isinstance(value, tuple | list) else isinstance(value, int | float | None)
