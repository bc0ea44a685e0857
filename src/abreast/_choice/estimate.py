"""An estimate lists the kernels of a call without running it, as if each layer took the result of the one before.

It follows the size of that result: so many *places* (rows, tokens, pixels or time steps), each so many values wide.
What `forward` does between its layers, such as a loop or a product of its own, is not seen.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from math import ceil, prod
from typing import Any

import torch
from torch import nn

from . import costs
from .costs import Kernel, Work
from .outline import Layer, Outline
from .sizes import CallSizes

_GLUE_CALLS = 2
"""A module that has children makes about so many cheap torch calls of its own, besides one sum or activation."""
_ATTENTION_CALLS = 22
"""An attention layer makes about so many to reshape, mask and rotate its heads."""
_NORM_KERNELS = 6
"""A norm that is written in Python runs about so many more kernels than torch's own."""


def estimate(outline: Outline, is_training: bool, sizes: CallSizes, is_tracked: bool) -> Work:
    """Return the work of a call. `is_training` is the flag of the model itself, which its outline lacks."""
    weights = outline.weights
    itemsize = 2 if torch.is_autocast_enabled("cpu") else max(2, weights[0].dtype.itemsize) if weights else 4
    has_gradients = torch.is_grad_enabled() and not sizes.new_tokens
    rows = sizes.rows * sizes.beams
    passes = [(_Walk(sizes, itemsize, has_gradients), 1)]
    if sizes.new_tokens > 1:  # After the prompt, each pass reads one token of each row.
        step = sizes._replace(rows=rows, features=(), indices=(rows,))
        passes.append((_Walk(step, itemsize, has_gradients), sizes.new_tokens - 1))

    kernels, meetings = Counter[Kernel](), sizes.new_tokens
    for walk, times in passes:
        walk.through(outline.layers, is_training)
        kernels.update({kernel: count * times for kernel, count in walk.kernels.items()})
        meetings += walk.meetings * times
    output_bytes = 0 if sizes.new_tokens else passes[0][0].elements * itemsize
    gradient_bytes = sum(prod(it.size()) * itemsize for it in weights if it.requires_grad and has_gradients)
    traffic_bytes, longest = sizes.nbytes + output_bytes, max(walk.longest for walk, _ in passes)
    return Work(sizes.rows, kernels, meetings, traffic_bytes, gradient_bytes, is_tracked, longest)


class _Walk:
    """One forward pass in the making: the size of the last layer's result, and the kernels so far."""

    def __init__(self, sizes: CallSizes, itemsize: int, has_gradients: bool) -> None:
        self.kernels, self.meetings, self.longest = Counter[Kernel](), 0, 0.0
        self._sizes, self._itemsize, self._has_gradients = sizes, itemsize, has_gradients
        self._has_backward = has_gradients and sizes.requires_grad
        self._is_training = False
        self._rows, shape = sizes.rows, sizes.features or sizes.indices
        self._width = shape[-1] if len(shape) > 1 else 1
        self._before = self._width
        """The width that the last linear layer took."""
        self._weighted_layers_left = 0
        self._places = max(self._rows, prod(shape[:-1]))
        self._grid = shape[1:]
        """The axes of one row, of which a convolution slides over the last ones."""
        self._grids: dict[int, tuple[int, ...]] = {}
        """The grid of the last result with so many channels."""

    @property
    def elements(self) -> int:
        return self._places * self._width

    def through(self, layers: list[Layer], is_model_training: bool) -> None:
        """Add the kernels of each layer."""
        self._weighted_layers_left = sum(bool(layer.weights) for layer in layers)
        for layer in layers:
            self._weighted_layers_left -= bool(layer.weights)
            self._is_training = is_model_training if layer.module is None else layer.module.training
            self._has_backward |= self._has_gradients and any(it.requires_grad for it in layer.weights.values())
            rule = next((_RULES[base] for base in layer.cls.__mro__ if base in _RULES), _Walk._unknown)
            # A subclass may lack the options of its base, or hold something else in them.
            with suppress(LookupError, TypeError, ValueError, ZeroDivisionError):
                rule(self, layer)

    def _add(self, seconds: float, serial_part: float = costs.SERIAL_PART, weights: int = 0, times: int = 1) -> None:
        repeated = weights * self._itemsize * costs.WEIGHT_BYTE
        self.kernels[Kernel(seconds, repeated, serial_part, self._has_backward)] += times
        self.longest = max(self.longest, seconds * torch.float64.itemsize / self._itemsize)

    def _product_seconds(self, multiplications: int) -> float:
        return 2 * multiplications * costs.PRODUCT_OPERATION * self._itemsize / 4

    def _draw_masks(self, elements: int, rate: float) -> None:
        self.longest = max(self.longest, elements * costs.DROPOUT_ELEMENT)
        is_drawn = self._is_training and rate > 0
        # The cost model adds a backward pass, but a mask is drawn only once.
        self._add(is_drawn * elements * costs.DROPOUT_ELEMENT / (1 + costs.BACKWARD * self._has_backward), 1.0)

    def _unknown(self, layer: Layer) -> None:
        """Take a module's own matrices for linear layers, and anything else for an elementwise function."""
        # Beside children, a matrix of another name is more often a table, such as of positions.
        shapes = [it.size() for name, it in layer.weights.items() if not layer.children or "weight" in name]
        matrices = [shape for shape in shapes if len(shape) == 2]
        for first, second in matrices:
            self._multiply(*((first, second) if first == self._width else (second, first)))
        if not matrices:
            self._elementwise(layer)
        if layer.children and _is_attention(layer.cls) and not any(map(_is_attention, layer.children)):
            self._attend(0, 0.0)
        elif layer.children:
            self._add(0.0, 1.0, times=_GLUE_CALLS)
        elif layer.cls.__name__.endswith("RMSNorm"):
            self._add(self.elements * costs.ELEMENT, times=_NORM_KERNELS)

    def _nothing(self, layer: Layer) -> None:
        pass

    def _elementwise(self, layer: Layer) -> None:
        self._add(self.elements * costs.ELEMENT)

    def _dropout(self, layer: Layer) -> None:
        # One that is defined after the head, which may be as wide as a vocabulary, is probably applied before it.
        width = self._width if self._weighted_layers_left else min(self._width, self._before)
        self._draw_masks(self._places * width, layer.options["p"])

    def _layer_norm(self, layer: Layer) -> None:
        self._width = layer.options["normalized_shape"][-1]
        self._elementwise(layer)

    def _batch_norm(self, layer: Layer) -> None:
        self._elementwise(layer)
        if self._is_training or not layer.options["track_running_stats"]:
            self.meetings += 1 + self._has_backward

    def _flatten(self, layer: Layer) -> None:
        if layer.options["start_dim"] == 1:
            self._places, self._width = self._rows, self.elements // self._rows

    def _embedding(self, layer: Layer) -> None:
        self._width = layer.options["embedding_dim"]
        if self._sizes.indices:
            self._places = self._rows if issubclass(layer.cls, nn.EmbeddingBag) else prod(self._sizes.indices)
        self._elementwise(layer)

    def _linear(self, layer: Layer) -> None:
        self._multiply(layer.options["in_features"] or self._width, layer.options["out_features"])

    def _multiply(self, before: int, after: int) -> None:
        is_after_convolution = self._grids.get(self._width) == self._grid
        if before != self._width and (is_after_convolution or before * self._rows == self.elements):
            self._places = self._rows  # `forward` has flattened or pooled each row.
        self._width, self._before = after, before
        self._add(self._product_seconds(self._places * before * after), weights=before * after)

    def _convolution(self, layer: Layer) -> None:
        options = layer.options
        window, strides, after = options["kernel_size"], options["stride"], options["out_channels"]
        before = options["in_channels"] or self._width
        if before != self._width and prod(strides) > 1 and not options["transposed"]:
            self._grid = self._grids.get(before, self._grid)  # A residual block's shortcut starts from its input.
        elif len(window) == 1 and before == self._width:
            self._grid = (self._places // self._rows,)
        self._grid = self._grid[-len(window) :]
        inputs = self._rows * prod(self._grid)
        self._width = after
        self._resize([it if options["transposed"] else 1 / it for it in strides])
        weights = before * after * prod(window) // options["groups"]
        places = inputs if options["transposed"] else self._places
        self._add(self._product_seconds(places * weights), weights=weights)

    def _resize(self, factors: list[float]) -> None:
        self._grid = tuple([ceil(size * by) for size, by in zip(self._grid[-len(factors) :], factors, strict=False)])
        self._places = self._rows * prod(self._grid)
        self._grids[self._width] = self._grid

    def _per_axis(self, value: Any) -> list[Any]:
        return list(value) if isinstance(value, tuple | list) else [value] * len(self._grid)

    def _pool(self, layer: Layer) -> None:
        self._elementwise(layer)
        if self._grids:
            self._resize([1 / it for it in self._per_axis(layer.options["stride"])])

    def _adaptive_pool(self, layer: Layer) -> None:
        self._elementwise(layer)
        wanted = self._per_axis(layer.options["output_size"])
        self._resize([(new or old) / old for new, old in zip(wanted, self._grid, strict=False)])

    def _upsample(self, layer: Layer) -> None:
        if self._grids:
            self._resize(self._per_axis(layer.options["scale_factor"] or 1))
        self._elementwise(layer)

    def _recurrent(self, layer: Layer) -> None:
        weights = sum(prod(it.size()) for it in layer.weights.values())
        self._width = layer.options["hidden_size"] * (1 + layer.options["bidirectional"])
        serial_part = costs.RECURRENT_SERIAL_PART if self._has_backward else costs.SERIAL_PART
        self._add(self._product_seconds(self._places * weights), serial_part, weights)

    def _cell(self, layer: Layer) -> None:
        """Take a cell to run once for each time step, and to leave its last state."""
        weights, steps = sum(prod(it.size()) for it in layer.weights.values()), self._places // self._rows
        self._places, self._width = self._rows, layer.options["hidden_size"]
        each = self.elements * costs.ELEMENT
        dense, gates = self._product_seconds(self._rows * weights), each * costs.CELL_KERNELS
        serial = dense * costs.SERIAL_PART + gates * (1 if each < costs.GRAIN else costs.SERIAL_PART)
        self._add(dense + gates, serial / (dense + gates), weights, steps)

    def _multihead_attention(self, layer: Layer) -> None:
        """Add the projections of queries, keys and values. That of the result is a child."""
        self._width = layer.options["embed_dim"]
        weights = 3 * self._width**2
        self._add(self._product_seconds(self._places * weights), weights=weights)
        self._attend(layer.options["num_heads"], layer.options["dropout"])

    def _attend(self, heads: int, dropout: float) -> None:
        pairs = self._places * (self._places // self._rows)
        self._add(self._product_seconds(2 * pairs * self._width))
        self._draw_masks(pairs * heads, dropout)
        self._add(0.0, 1.0, times=_ATTENTION_CALLS)


def _is_attention(cls: type) -> bool:
    return cls.__name__.endswith("Attention")


_CLASSES: dict[Callable[[_Walk, Layer], None], list[type]] = {
    _Walk._nothing: [nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, nn.Identity],
    _Walk._dropout: [nn.Dropout, nn.AlphaDropout],
    _Walk._layer_norm: [nn.LayerNorm, nn.RMSNorm],
    _Walk._batch_norm: [
        *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
        *(nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d),
    ],
    _Walk._flatten: [nn.Flatten],
    _Walk._embedding: [nn.Embedding, nn.EmbeddingBag],
    _Walk._linear: [nn.Linear],
    _Walk._convolution: [
        *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
        *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    ],
    _Walk._pool: [nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d],
    _Walk._adaptive_pool: [
        *(nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d, nn.AdaptiveMaxPool3d),
        *(nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d),
    ],
    _Walk._upsample: [nn.Upsample],
    _Walk._recurrent: [nn.RNNBase],
    _Walk._cell: [nn.RNNCellBase],
    _Walk._multihead_attention: [nn.MultiheadAttention],
}
_RULES = {cls: rule for rule, classes in _CLASSES.items() for cls in classes}
