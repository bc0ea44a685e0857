"""Spotting, from the operations alone, a `forward` that mixes rows in a way that the rehearsed rows may not show.

`x / x.max()` splits without error while both shares hold the same maximum, and a masked mean while they hold the
same amount of padding. Both first reduce all their rows to one number, and this module follows that number.
"""

import os
import re
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Literal, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._errors import is_torchs_or_ours, users_line
from .._private_torch import Operator

_POOLED = tuple(os.path.join(os.path.dirname(__file__), name) for name in ("losses.py", "batch_norm.py", "pool.py"))
_REDUCTIONS = re.compile(
    r"(nan)?(sum|mean|median)|a?(min|max)|aminmax|arg(min|max)|(std|var)(_mean)?|prod|logsumexp|count_nonzero|any|all"
    r"|linalg_vector_norm|norm|dist|v?dot|trace|kthvalue|mode|.*loss.*|binary_cross_entropy.*"
)
"""Other operators give a single number too, but only when they happen to get a single row."""


class Sighting(NamedTuple):
    kind: Literal["mixes", "counts"]
    """A number from all rows was applied to each, or a mean's divisor depends on the data."""
    line: str
    elements: int
    """How many elements went into the number."""


class _Origin(NamedTuple):
    """Where a tensor that depends on the rows comes from."""

    reduced_from: int = 0
    """Unless it is 0, the tensor depends on the rows only through a reduction of this many elements."""
    is_sum: bool = False
    selected: int | None = None
    """The length of an axis that the data decided, as in `x[mask]`."""


class Tracker:
    def __init__(self) -> None:
        self.sightings: list[Sighting] = []
        self.work = 0
        self._origins: weakref.WeakKeyDictionary[UntypedStorage, _Origin] = weakref.WeakKeyDictionary()

    def start_from(self, sources: Sequence[Tensor]) -> None:
        """Follow these arguments or random draws, which may differ from row to row."""
        self._origins.update({source.untyped_storage(): _Origin() for source in sources})

    def follows(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._origins

    def observe(self, operator: Operator, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if name.endswith("_like") or name.startswith("new_"):
            return
        known = [(x, self._origins[x.untyped_storage()]) for x in inputs if x.untyped_storage() in self._origins]
        if not known:
            return
        self.work += sum(map(Tensor.numel, outputs))
        rows = [(x, origin) for x, origin in known if not origin.reduced_from and (x.numel() > 1 or origin.selected)]
        reduced = [(x, origin) for x, origin in known if origin.reduced_from]
        selected = next((origin.selected for _, origin in rows if origin.selected is not None), None)

        for number, origin in reduced:
            divides = name == "reciprocal" or (name in ("div", "div_") and len(inputs) > 1 and number is inputs[1])
            if rows:
                self._sight("mixes", origin.reduced_from)
            elif divides or (name == "_local_scalar_dense" and origin.is_sum and number.dtype != torch.bool):
                self._sight("counts", origin.reduced_from)

        if torch.Tag.dynamic_output_shape in operator.tags and _selects(name, inputs):
            result = _Origin(selected=_selected_length(name, inputs, outputs[0]))
        elif rows and outputs and outputs[0].numel() == 1 and _REDUCTIONS.fullmatch(name):
            elements = rows[0][0].numel()
            if (selected is not None and name not in ("any", "all")) or name.startswith("nll_loss"):
                self._sight("counts", elements)
            result = _Origin(max(elements, 1), is_sum=name in ("sum", "count_nonzero"))
        elif rows:
            result = _Origin(selected=selected if any(selected in output.shape for output in outputs) else None)
        else:
            result = (reduced or known)[0][1]
        self._origins.update({output.untyped_storage(): result for output in outputs})

    def _sight(self, kind: Literal["mixes", "counts"], elements: int) -> None:
        if not _is_pooled():
            self.sightings.append(Sighting(kind, users_line(), elements))


def _is_pooled() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_torchs_or_ours(frame):
        if frame.f_code.co_filename in _POOLED:
            return True
        frame = frame.f_back
    return False


def _selects(name: str, inputs: Sequence[Tensor]) -> bool:
    if name == "index":
        return any(index.dtype == torch.bool for index in inputs[1:])
    return name in ("nonzero", "masked_select")


def _selected_length(name: str, inputs: Sequence[Tensor], output: Tensor) -> int:
    return int(next(x for x in inputs[1:] if x.dtype == torch.bool).sum()) if name == "index" else len(output)


def confirmed(first: Sequence[Sighting], second: Sequence[Sighting]) -> Iterator[Sighting]:
    """The sightings in two shares of different sizes that concern all of a share's rows.

    Such a line runs equally often in both, on different numbers of elements. One in a loop over the rows does not.
    """
    elements: defaultdict[tuple[str, str], tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for share, sightings in enumerate((first, second)):
        for sighting in sightings:
            elements[sighting.kind, sighting.line][share].append(sighting.elements)
    for sighting in first:
        here, there = elements[sighting.kind, sighting.line]
        if len(here) == len(there) and here != there:
            yield sighting
