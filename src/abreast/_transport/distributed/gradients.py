"""The replicas' gradients are reduced to replica 0 a bucket at a time, while the backward pass still runs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from ..._torch.buckets import Bucket, plan_buckets
from ..._torch.private import copy_each, tensors_using, without_function_modes
from ..interface import Contribution, FactorRows
from .schedule import REDUCE, Operation, ScheduledPeers

_ON_GPUS = 32 << 20, 16 << 20
_ON_CPUS = 8 << 20, 1 << 20
"""These are the most bytes in a bucket, and the size from which a gradient is a bucket of its own, and is not copied.

Copying costs a GPU little beside starting a transfer, and on a CPU it is the other way round.
"""


class BucketedGradientSum:
    """This is the distributed transport's `GradientSum`. Sparse gradients are left out of it."""

    factorable: Collection[int] = ()

    def __init__(
        self,
        peers: ScheduledPeers | None,
        wait_for_totals: Callable[[], None],
        weights: Sequence[Tensor],
        sparse: set[int],
        is_for_gpus: bool,
    ) -> None:
        """A caller that runs no replica has no `peers`, and only collects."""
        self._peers = peers
        self._wait_for_totals = wait_for_totals
        self._count = len(weights)
        # Gradients mostly come in the reverse of the order in which layers were defined.
        packed = [(index, it.detach()) for index, it in enumerate(weights) if index not in sparse and it.numel()]
        self._buckets = plan_buckets(reversed(packed), *_ON_GPUS if is_for_gpus else _ON_CPUS)
        self._late: set[int] = set()
        """The weights whose gradient has come in several parts, as under reentrant checkpointing."""
        self._unused: set[int] = set()
        """Those that got no gradient in the last pass. No bucket waits for them."""

    def reserve(self) -> int:
        return 0

    @contextmanager
    def reducing(self, weights: Sequence[Tensor], buffer: int) -> Iterator[None]:
        """Whenever the next bucket's gradients are all there, offer them to the schedule."""
        peers = self._peers
        assert peers is not None
        missing = [set(bucket.indices) - self._unused for bucket in self._buckets]
        peers.buckets = self._filling = _Filling(self._buckets, missing, weights, peers)

        def arrived(number: int, index: int, _: Tensor) -> None:
            self._filling.note_stream()
            missing[number].discard(index)
            if not missing[number]:
                peers.reduce_ready_buckets()

        hooks = [
            weights[index].register_post_accumulate_grad_hook(partial(arrived, number, index))
            for number, indices in enumerate(missing[:-1])
            for index in indices - self._late
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
            peers.buckets = None
            del self._filling

    def choose_factored(self, rows: Mapping[int, FactorRows]) -> Collection[int]:
        return ()

    def add_factors(self, index: int, left: Tensor, right: Tensor) -> None:
        raise AssertionError("No weight has been chosen.")

    def contribute(self, gradients: Sequence[Tensor | None], are_own: bool) -> Contribution:
        assert self._peers is not None
        filling, rest = self._filling, {index: it for index, it in enumerate(gradients) if it is not None}
        self._late.update(index for index in rest if filling.present[index])
        self._unused = {index for index, it in enumerate(filling.present) if not it and index not in rest}
        filling.complete(rest, are_own)
        self._peers.reduce_remaining_buckets()
        if filling.totals:
            self._wait_for_totals()
        return Contribution(filling.present, {index: it.detach() for index, it in rest.items()}, filling.totals)

    def collect(self, buffer: int, present: Sequence[bool], first: Contribution) -> list[Tensor | None]:
        totals: list[Tensor | None] = [None] * self._count
        for bucket, flat in zip(self._buckets, first.totals, strict=True):
            for index, view in zip(bucket.indices, bucket.views(flat), strict=True):
                totals[index] = view.data if present[index] else None  # `.data` is no view to autograd.
        return totals


class _Filling:
    """These are the `Buckets` of one pass. They take gradients out of `.grad`, and at the end from what is left."""

    def __init__(
        self, buckets: Sequence[Bucket], missing: list[set[int]], weights: Sequence[Tensor], peers: ScheduledPeers
    ) -> None:
        self.present = [False] * len(weights)
        self.totals: list[Tensor] = []
        """In replica 0, the buckets that have been taken. The reduction leaves the sums in them."""
        self._buckets, self._missing, self._weights = buckets, missing, weights
        self._device, self._is_root = peers.device, not peers.rank
        self._taken = self._complete = 0
        self._rest: dict[int, Tensor] | None = None
        self._are_own = True
        self._streams: set[torch.Stream] = set()

    def note_stream(self) -> None:
        """Remember the stream on which a gradient has arrived, since `forward` may have used several."""
        if self._device.type != "cpu":
            self._streams.add(torch.accelerator.current_stream(self._device))

    def _join_streams(self, gradients: Collection[Tensor]) -> None:
        current = torch.accelerator.current_stream(self._device)
        if others := self._streams - {current}:
            for stream in others:
                current.wait_stream(stream)
            for gradient in gradients:
                gradient.record_stream(current)

    def complete(self, rest: dict[int, Tensor], are_own: bool) -> None:
        """Fill the remaining buckets from `rest`, in which only what fits into none will stay."""
        self._rest, self._are_own, self._complete = rest, are_own, len(self._buckets)

    def ready(self) -> int:
        while self._complete < len(self._buckets) - 1 and not self._missing[self._complete]:
            self._complete += 1
        return max(self._complete - self._taken, 0)

    def upcoming(self, count: int) -> list[Operation]:
        return [Operation(REDUCE, it.dtype, it.length) for it in self._buckets[self._taken : self._taken + count]]

    def take_next(self) -> Tensor:
        bucket, rest = self._buckets[self._taken], self._rest
        with torch.no_grad(), without_function_modes():
            found = {it: self._weights[it].grad if rest is None else rest.get(it) for it in bucket.indices}
            dense = {index: it for index, it in found.items() if it is not None and not it.is_sparse}
            if self._streams:
                self._join_streams(dense.values())
            flat = self._pack(bucket, dense)
            for index in dense:
                self.present[index] = True
                if rest is None:
                    self._weights[index].grad = None
                else:
                    del rest[index]
        self._taken += 1
        if self._is_root:
            self.totals.append(flat)
        return flat

    def _pack(self, bucket: Bucket, gradients: dict[int, Tensor]) -> Tensor:
        if self._are_own and len(bucket.indices) == len(gradients) == 1:
            (gradient,) = gradients.values()
            if _can_be_reduced_in_place(gradient, bucket):
                return gradient.as_strided((bucket.length,), (1,))
        make = torch.empty if len(gradients) == len(bucket.indices) else torch.zeros
        flat = make(bucket.length, dtype=bucket.dtype, device=self._device)
        views = dict(zip(bucket.indices, bucket.views(flat), strict=True))
        copy_each([views[index] for index in gradients], [*gradients.values()])
        return flat


def _can_be_reduced_in_place(gradient: Tensor, bucket: Bucket) -> bool:
    """The sum overwrites the gradient, and autograd may have made it of another's memory, or of the user's."""
    storage, ((_, strides),) = gradient.untyped_storage(), bucket.layouts
    is_laid_out = gradient.stride() == strides and storage.nbytes() == gradient.nbytes
    return is_laid_out and tensors_using(storage) == 1 and not (gradient.is_conj() or gradient.is_neg())
