"""The replicas' gradients are reduced to one replica a bucket at a time, while the backward pass still runs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from ..._torch.buckets import Bucket, plan_buckets
from ..._torch.devices import has_streams
from ..._torch.modes import without_function_modes
from ..._torch.operators import copy_each
from ..._torch.storage import bytes_of
from ..._torch.tensors import tensors_using
from ..interface import Contribution, FactorRows
from .peers import DistributedPeers
from .transfers import QueuedTransfers

_ON_GPUS = 32 << 20, 16 << 20
_ON_CPUS = 8 << 20, 1 << 20
"""The most bytes in a bucket, and the size from which a gradient is a bucket of its own, and is not copied.

Copying costs a GPU little beside starting a transfer, and on a CPU it is the other way round.
"""


class BucketedGradientSum:
    """The distributed transport's `GradientSum`. Sparse gradients, and those on another device, are left out of it."""

    factorable: Collection[int] = ()

    def __init__(
        self, peers: DistributedPeers, transfers: QueuedTransfers, weights: Sequence[Tensor], sparse: Collection[int]
    ) -> None:
        self._peers, self._transfers, endpoint = peers, transfers, transfers.endpoint
        self._device, self._count = endpoint.device, len(weights)
        self._has_rows = bool(endpoint.number) or endpoint.caller_has_rows
        self._keeps_totals = endpoint.number <= (not endpoint.caller_has_rows)
        # Gradients mostly come in the reverse of the order in which the weights were used.
        dense = [(at, it.detach()) for at, it in enumerate(weights) if at not in sparse and it.numel()]
        packed = [(at, it) for at, it in reversed(dense) if it.device == self._device]
        self._buckets = plan_buckets(packed, *_ON_GPUS if endpoint.has_gpus else _ON_CPUS)
        self._flats: list[Tensor] = []
        self._has_streams = has_streams(self._device)
        self._streams: set[torch.Stream] = set()
        """The streams on which gradients have arrived in this pass, since `forward` may have used several."""

    def reserve(self) -> int:
        return 0

    @contextmanager
    def reducing(self, weights: Sequence[Tensor], buffer: int, is_uniform: bool) -> Iterator[None]:
        """Reduce each bucket as soon as it and those before it are complete."""
        buckets = self._buckets
        self._present, self._flats, self._reduced, self._are_own = [False] * len(weights), [], 0, True
        self._streams.clear()
        missing = [set(bucket.indices) for bucket in buckets[:-1]]

        def arrived(number: int, index: int, _: Tensor) -> None:
            missing[number].discard(index)
            if self._has_streams:
                self._streams.add(torch.accelerator.current_stream(self._device))
            while self._reduced < len(missing) and not missing[self._reduced]:
                bucket = buckets[self._reduced]
                taken = {at: it for at in bucket.indices if (it := weights[at].grad) is not None and not it.is_sparse}
                for at in taken:
                    weights[at].grad = None
                self._reduce([self._pack(bucket, taken)])

        overlaps = self._has_rows and (is_uniform or not self._transfers.replicas_use_nccl)
        hooks = [
            weights[index].register_post_accumulate_grad_hook(partial(arrived, number, index))
            for number, indices in enumerate(missing if overlaps else ())
            for index in indices
        ]
        try:
            yield
        except BaseException:
            self._flats = []
            raise
        finally:
            for hook in hooks:
                hook.remove()

    def choose_factored(self, rows: Mapping[int, FactorRows]) -> Collection[int]:
        return ()

    def add_factors(self, index: int, left: Tensor, right: Tensor) -> None:
        raise AssertionError("No weight has been chosen.")

    def contribute(self, gradients: Sequence[Tensor | None], are_own: bool) -> Contribution:
        self._are_own, remaining = are_own, self._buckets[self._reduced :]
        if not self._has_rows:
            self._reduce([torch.empty(it.length, dtype=it.dtype, device=self._device) for it in remaining])
            return Contribution([], {})
        rest = {index: it for index, it in enumerate(gradients) if it is not None}
        dense = {index for index, it in rest.items() if not it.is_sparse}
        self._reduce([self._pack(it, {at: rest.pop(at) for at in it.indices if at in dense}) for it in remaining])
        return Contribution(self._present, {index: it.detach() for index, it in rest.items()})

    def _reduce(self, flats: list[Tensor]) -> None:
        needs_meeting = self._transfers.replicas_use_nccl
        with self._peers.meeting(f"buckets from {self._reduced}") if needs_meeting else nullcontext():
            for flat in flats if self._has_rows else ():
                self._start_reduction(torch.view_as_real(flat).flatten() if flat.is_complex() else flat)
        self._reduced += len(flats)
        if self._keeps_totals:
            self._flats += flats

    def _start_reduction(self, flat: Tensor) -> None:
        """Start to leave the replicas' sum in the tensor of the first one that has rows."""
        transfers = self._transfers
        transfers.reductions += 1
        size = self._peers.size - (not transfers.endpoint.caller_has_rows)
        transfers.with_replicas.submit(partial(transfers.groups.replicas.reduce, flat, size))

    def collect(self, buffer: int, present: Sequence[bool]) -> list[Tensor | None]:
        flats, self._flats = self._flats, []
        transfers, number = self._transfers, self._transfers.endpoint.number
        transfers.finish()
        if flats and not transfers.endpoint.caller_has_rows:  # The totals are with the first worker.
            transfers.start("send" if number else "receive", [(bytes_of(it), 1 - number) for it in flats])
            transfers.finish()
        totals: list[Tensor | None] = [None] * self._count
        for bucket, flat in () if number else zip(self._buckets, flats, strict=True):
            for index, view in zip(bucket.indices, bucket.views(flat), strict=True):
                totals[index] = view.data if present[index] else None  # `.data` is no view to autograd.
        return totals

    def _pack(self, bucket: Bucket, gradients: dict[int, Tensor]) -> Tensor:
        for index in gradients:
            self._present[index] = True
        if self._streams:
            self._join_streams(gradients.values())
        if self._are_own and len(bucket.indices) == len(gradients) == 1:
            (gradient,) = gradients.values()
            if _can_be_reduced_in_place(gradient, bucket):
                return gradient.as_strided((bucket.length,), (1,))
        make = torch.empty if len(gradients) == len(bucket.indices) else torch.zeros
        flat = make(bucket.length, dtype=bucket.dtype, device=self._device)
        views = dict(zip(bucket.indices, bucket.views(flat), strict=True))
        with torch.no_grad(), without_function_modes():
            copy_each([views[index] for index in gradients], [*gradients.values()])
        return flat

    def _join_streams(self, gradients: Collection[Tensor]) -> None:
        current = torch.accelerator.current_stream(self._device)
        if others := self._streams - {current}:
            for stream in others:
                current.wait_stream(stream)
            for gradient in gradients:
                gradient.record_stream(current)


def _can_be_reduced_in_place(gradient: Tensor, bucket: Bucket) -> bool:
    """The sum overwrites the gradient, and autograd may have made it of another's memory, or of the user's."""
    storage, ((_, strides),) = gradient.untyped_storage(), bucket.layouts
    is_laid_out = gradient.stride() == strides and storage.nbytes() == gradient.nbytes
    return is_laid_out and tensors_using(storage) == 1 and not (gradient.is_conj() or gradient.is_neg())
