"""The replicas' gradients are reduced to the caller a bucket at a time, while the backward pass still runs.

Every replica reduces every bucket exactly once and in the same order, even if its pass fails. So the ends stay in
step, and an exception is no more than an exception.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._torch.buckets import Bucket, plan_buckets
from ..._torch.private import copy_each, tensors_using, without_function_modes
from ..interface import Contribution, FactorRows
from .parameters import BUCKET_BYTES

if TYPE_CHECKING:
    from .transport import DistributedTransport

_ALONE_BYTES = 1 << 20

BucketSize = tuple[torch.dtype, int]
"""A bucket's dtype and length are all that a process without gradients needs in order to take part."""


class BucketedGradientSum:
    """This is the distributed transport's `GradientSum`. Sparse gradients are left out of it."""

    factorable: Collection[int] = ()

    def __init__(
        self, transport: "DistributedTransport", weights: Sequence[Tensor], sparse: set[int], replicas: int
    ) -> None:
        self.replicas = replicas
        self._transport = transport
        self._count = len(weights)
        # Gradients mostly come in the reverse of the order in which layers were defined.
        packed = [(index, it.detach()) for index, it in enumerate(weights) if index not in sparse and it.numel()]
        self._buckets = plan_buckets(reversed(packed), BUCKET_BYTES, _ALONE_BYTES)
        self.sizes: list[BucketSize] = [(bucket.dtype, bucket.length) for bucket in self._buckets]
        self._late: set[int] = set()
        """The weights whose gradient has come in several parts, as under reentrant checkpointing."""
        self._sent: list[Tensor] = []
        self._present: list[bool] = []

    def reserve(self) -> int:
        self._sent = []
        return 0

    def receive(self) -> None:
        """In a caller that runs no replica, queue the receiving of the totals."""
        try:
            for dtype, length in self.sizes:
                self._reduce(torch.empty(length, dtype=dtype, device=self._transport.device))
        finally:
            self._transport.reduce_zeros(self.sizes[len(self._sent) :])

    @contextmanager
    def reducing(self, weights: Sequence[Tensor], buffer: int) -> Iterator[None]:
        """Whenever the next bucket's gradients are all there, take them out of `.grad` and reduce them."""
        self._sent, self._present = [], [False] * self._count
        missing = [set(bucket.indices) for bucket in self._buckets]

        def arrived(number: int, index: int, _: Tensor) -> None:
            missing[number].discard(index)
            with torch.no_grad(), without_function_modes():
                while not missing[len(self._sent)]:
                    indices = self._buckets[len(self._sent)].indices
                    for taken in self._send({it: weights[it].grad for it in indices}, True):
                        weights[taken].grad = None

        hooks = [
            weights[index].register_post_accumulate_grad_hook(partial(arrived, number, index))
            for number, indices in enumerate(missing[:-1] if self._transport.overlaps else ())
            for index in indices - self._late
        ]
        try:
            yield
        finally:
            self._transport.reduce_zeros(self.sizes[len(self._sent) :])
            for hook in hooks:
                hook.remove()
            if self._transport.endpoint.number:
                self._sent = []

    def choose_factored(self, rows: Mapping[int, FactorRows]) -> Collection[int]:
        return ()

    def add_factors(self, index: int, left: Tensor, right: Tensor) -> None:
        raise AssertionError("No weight has been chosen.")

    def contribute(self, gradients: Sequence[Tensor | None], are_own: bool) -> Contribution:
        rest = {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}
        self._late.update(index for index in rest if self._present[index])
        for bucket in self._buckets[len(self._sent) :]:
            for index in self._send({index: rest.get(index) for index in bucket.indices}, are_own):
                del rest[index]
        return Contribution(self._present, {index: gradient.detach() for index, gradient in rest.items()})

    def _send(self, gradients: dict[int, Tensor | None], are_own: bool) -> list[int]:
        """Reduce the next bucket, and return the indices of the gradients that are in it."""
        bucket = self._buckets[len(self._sent)]
        dense = {index: it for index, it in gradients.items() if it is not None and not it.is_sparse}
        if are_own and len(gradients) == 1 and dense and _can_be_reduced_in_place(dense[bucket.indices[0]], bucket):
            flat = dense[bucket.indices[0]].as_strided((bucket.length,), (1,))
        else:
            make = torch.empty if len(dense) == len(gradients) else torch.zeros
            flat = make(bucket.length, dtype=bucket.dtype, device=self._transport.device)
            views = dict(zip(bucket.indices, bucket.views(flat), strict=True))
            copy_each([views[index] for index in dense], [*dense.values()])
        self._reduce(flat)
        for index in dense:
            self._present[index] = True
        return list(dense)

    def _reduce(self, flat: Tensor) -> None:
        self._transport.reduce(flat)
        self._sent.append(flat)

    def collect(self, buffer: int, present: Sequence[bool]) -> list[Tensor | None]:
        totals: list[Tensor | None] = [None] * self._count
        for bucket, flat in zip(self._buckets, self._sent, strict=True):
            for index, view in zip(bucket.indices, bucket.views(flat), strict=True):
                totals[index] = view.data if present[index] else None  # `.data` is no view to autograd.
        self._sent = []
        return totals


def _can_be_reduced_in_place(gradient: Tensor, bucket: Bucket) -> bool:
    """The sum overwrites the gradient, and autograd may have made it of another's memory, or of the user's."""
    storage, ((_, strides),) = gradient.untyped_storage(), bucket.layouts
    is_laid_out = gradient.stride() == strides and storage.nbytes() == gradient.nbytes
    return is_laid_out and tensors_using(storage) == 1 and not (gradient.is_conj() or gradient.is_neg())
