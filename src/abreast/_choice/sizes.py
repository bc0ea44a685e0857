"""The sizes of a call are all that an estimate knows about its arguments."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._batch.arguments import ITEMS, Batch
from .._batch.tree import flatten

_USUAL_NEW_TOKENS = 20
"""The default of transformers' `generate`."""


class CallSizes(NamedTuple):
    """The rows of a call, and the shapes of its main arguments."""

    rows: int
    features: tuple[int, ...]
    """The shape of the largest floating-point argument, with its row axis first, or `()` if there is none."""
    indices: tuple[int, ...]
    """The shape of the largest argument of another type, such as tokens."""
    nbytes: int
    requires_grad: bool
    new_tokens: int
    """How many tokens `generate` is to make for each row. It is 0 for any other method."""
    beams: int

    @classmethod
    def of(cls, batch: Batch, method: str) -> "CallSizes":
        shapes: dict[bool, list[tuple[int, ...]]] = {True: [()], False: [()]}
        nbytes, requires_grad = 0, False
        for leaf, axis in zip(batch.leaves, batch.axes, strict=True):
            # The first item of a list stands for the others.
            for array in () if axis is None else _arrays_in(leaf[0] if axis == ITEMS else leaf):
                shape = [batch.rows, *array.shape] if axis == ITEMS else [*array.shape]
                if isinstance(axis, int) and axis:
                    shape.insert(0, shape.pop(axis))
                shapes[_is_floating(array)].append(tuple(shape))
                nbytes += prod(shape) * array.dtype.itemsize
                requires_grad |= isinstance(array, Tensor) and array.requires_grad
        features, indices = (max(shapes[it], key=prod) for it in (True, False))
        prompt = prod(indices) // batch.rows
        decoding = _decoding(batch.arguments.kwargs, prompt) if method == "generate" else (0, 1)
        return cls(batch.rows, features, indices, nbytes, requires_grad, *decoding)

    def with_length(self, length: int, has_channels_first: bool) -> "CallSizes":
        """Return the sizes with another length for sequences of tokens or vectors. Images and signals keep theirs."""
        features, indices = self.features, self.indices
        if len(features) == 3 and not has_channels_first:
            features = features[0], length, features[2]
        if len(indices) > 1 and len(features) < 4:
            indices = *indices[:-1], length
        return self._replace(features=features, indices=indices, nbytes=4 * prod(features) + 8 * prod(indices))


def _arrays_in(value: object) -> list[Any]:
    return [
        it for it in flatten(value)[0] if isinstance(it, np.ndarray) or (isinstance(it, Tensor) and not it.is_nested)
    ]


def _is_floating(array: Any) -> bool:
    return (
        array.dtype.kind in "fc" if isinstance(array, np.ndarray) else array.is_floating_point() or array.is_complex()
    )


def _decoding(kwargs: dict[str, Any], prompt: int) -> tuple[int, int]:
    """Return the number of new tokens and of beams that the options of `generate` ask for."""
    counts = {name: value for name, value in kwargs.items() if type(value) is int}
    length = counts.get("max_length", prompt + _USUAL_NEW_TOKENS)
    beams = max(1, counts.get("num_beams", 1), counts.get("num_return_sequences", 1))
    return max(1, counts.get("max_new_tokens", length - prompt)), beams
