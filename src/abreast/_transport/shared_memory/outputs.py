"""The replicas write their parts of the outputs side by side in shared memory. A large output stays there."""

import math
from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from ..._torch.storage import aligned
from ..interface import TensorLayout, WorkerEnds
from . import lending
from .segment import KEPT_BYTES, HighWaterMark, SharedSegment, tensor_in

SEGMENTS = 3
"""The user's loop holds the last call's outputs while it makes the next. The third segment is only copied from."""

_SMALLEST_LENT_BYTES = 1 << 18


class SharedOutputs:
    """The segments in which tensors are gathered."""

    def __init__(self, segments: Sequence[SharedSegment]) -> None:
        self.segments = list(segments)
        self._marks = [HighWaterMark() for _ in segments]

    def reserve(self, workers: WorkerEnds, may_lend: bool) -> int:
        """In the caller, return the number of the segment into which the next tensors are to be gathered."""
        buffer = (lending.first_free(self.segments) or 0) if may_lend else SEGMENTS - 1
        if lending.is_inherited(self.segments[buffer]):
            workers.call_everywhere("replace_segment", "outputs", buffer, SharedSegment())
            self._marks[buffer] = HighWaterMark()
        return buffer

    def open(self, buffer: int, layouts: Sequence[TensorLayout]) -> list[Tensor]:
        """In each replica, return the whole tensors."""
        *offsets, size = _offsets(layouts)
        self.segments[buffer].grow(size)
        memory = self.segments[buffer].memory(size)
        return [tensor_in(memory, offset, *layout) for offset, layout in zip(offsets, layouts, strict=True)]

    def collect(self, buffer: int, layouts: Sequence[TensorLayout]) -> list[Tensor]:
        """In the caller, return the finished tensors, which nothing will overwrite."""
        segment, (*offsets, size) = self.segments[buffer], _offsets(layouts)
        for other, mark in zip(self.segments, self._marks, strict=True):
            if not (lending.is_lent(other) or lending.is_inherited(other)):
                other.give_back(used := size if other is segment else 0, mark.surplus_after(used))
        # For the third segment too, so that its memory is given back once the copies have been made.
        is_small = size < _SMALLEST_LENT_BYTES
        memory = segment.memory(size) if is_small else lending.lend(segment, 0, size, size > KEPT_BYTES)
        outputs = [tensor_in(memory, offset, *layout) for offset, layout in zip(offsets, layouts, strict=True)]
        # A small output is copied, so that keeping it does not keep a large one's memory.
        smallest = max(_SMALLEST_LENT_BYTES, size // (4 * len(layouts) or 1)) if buffer < SEGMENTS - 1 else math.inf
        return [output if output.nbytes >= smallest else output.clone() for output in outputs]


def _offsets(layouts: Sequence[TensorLayout]) -> list[int]:
    """Return where each output starts, and where the last one ends."""
    return list(accumulate((aligned(math.prod(shape) * dtype.itemsize) for dtype, shape, _ in layouts), initial=0))
