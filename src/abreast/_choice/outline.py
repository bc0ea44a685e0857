"""A model's outline is what the choice of replicas depends on, and can be checked in microseconds."""

from collections.abc import Hashable
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._torch.private import MEMBER_TABLES

_training, _requires_grad = attrgetter("training"), attrgetter("requires_grad")


class Outline:
    """An outline has the sizes of a model's layers. It does not hold the model itself."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._layers, self._weights = modules[1:], list(model.parameters())
        self._lazy = [weight for weight in self._weights if is_lazy(weight)]
        tables = [vars(module)[MEMBER_TABLES[0]] for module in modules]
        self._tables = [table for table in tables if table or table is tables[0]]
        self._saved_tables = [table.copy() for table in self._tables]

        tensors: list[Tensor] = [it for it in (*self._weights, *model.buffers()) if not is_lazy(it)]
        self.known_sizes = frozenset(size for it in self._weights if not is_lazy(it) for size in it.shape)
        """An axis of one of these sizes probably holds features."""
        lookups = {id(it.weight) for it in modules if isinstance(it, nn.Embedding | nn.EmbeddingBag)}
        matrices = [it for it in tensors if it.ndim > 1 and it.numel()]
        products = [it for it in matrices if id(it) not in lookups]
        self.narrowest = min((it.shape[1] for it in products), default=1)
        self.widest = max((it.shape[1] if id(it) in lookups else max(it.shape) for it in matrices), default=1)
        self.largest = max(map(Tensor.numel, products), default=0)
        self.total = sum(map(Tensor.numel, products))
        self._form = hash((*map(type, modules), *(it.shape for it in self._weights if not is_lazy(it))))

    def is_current(self) -> bool:
        """Tell whether the model still has the same layers."""
        return self._tables == self._saved_tables and (not self._lazy or all(map(is_lazy, self._lazy)))

    def settings(self, model: nn.Module) -> Hashable:
        """Return a key for the layers, what of them is in training mode or frozen, and torch's own settings."""
        return (
            self._form,
            self._weights[0].dtype if self._weights else None,
            model.training,
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu"),
            torch.get_num_threads(),
            *map(_training, self._layers),
            *map(_requires_grad, self._weights),
        )
