"""Summing the replicas' gradients over the collective link, a bucket at a time, while the backward pass still runs.

Every replica passes up every bucket exactly once and in the same order, even if its pass fails. So the link stays
in step, and an exception is no more than an exception.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch.private import copy_each, tensors_using, without_function_modes
from ..._torch.storage import aligned, strides_of_clone
from ..interface import Contribution
from ..peers import Peers
from .parameters import BUCKET_BYTES
from .transport import Bucket, Port

_ALONE_BYTES = 1 << 20
"""A gradient this large is a bucket of its own, which spares copying it."""


class Buckets(NamedTuple):
    """How a model's gradients are to be summed."""

    loose: frozenset[int]
    """The weights whose gradients go with a replica's reply instead, such as sparse ones."""
    overlaps: bool = True

    def sum_of(self, weights: dict[int, Tensor], replicas: int, port: Port | None) -> "BucketSum":
        assert port is not None
        return BucketSum(self, weights, port)


class _Place(NamedTuple):
    parameter: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def within(self, bucket: Tensor) -> Tensor:
        return bucket.as_strided(self.shape, self.strides, self.offset)


class BucketSum:
    def __init__(self, recipe: Buckets, weights: dict[int, Tensor], port: Port) -> None:
        self._port = port
        self._overlaps = recipe.overlaps
        self._count = len(weights)
        # Gradients mostly come in the reverse of the order in which layers were defined.
        packed = [(at, it) for at, (index, it) in enumerate(weights.items()) if index not in recipe.loose][::-1]
        self._places = _divide([(at, weight) for at, weight in packed if weight.numel()])
        listed = list(weights.values())
        self.buckets: list[Bucket] = [
            (listed[last.parameter].dtype, last.offset + listed[last.parameter].numel()) for *_, last in self._places
        ]
        self._late: set[int] = set()
        """Parameters whose gradient has come in several parts, as under reentrant checkpointing."""
        self._sent: list[Tensor] = []
        self._present: list[bool] = []

    def reserve(self) -> int:
        self._sent = []
        return 0

    def expect(self) -> None:
        """In a caller that runs no replica."""
        try:
            for dtype, count in self.buckets:
                self._pass_up(torch.empty(count, dtype=dtype, device=self._port.device))
        finally:
            self._port.abstain(self.buckets[len(self._sent) :])

    @contextmanager
    def gathering(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """Around a replica's pass. Whenever the next bucket's gradients are all there, it takes them out of `.grad`."""
        self._sent, self._present = [], [False] * self._count
        missing = [{place.parameter for place in places} for places in self._places]

        def arrived(bucket: int, parameter: int, _: Tensor) -> None:
            missing[bucket].discard(parameter)
            with torch.no_grad(), without_function_modes():
                while not missing[len(self._sent)]:
                    places = self._places[len(self._sent)]
                    taken = self._send({place.parameter: weights[place.parameter].grad for place in places}, True)
                    for index in taken:
                        weights[index].grad = None

        hooks = [
            weights[parameter].register_post_accumulate_grad_hook(partial(arrived, bucket, parameter))
            for bucket, parameters in enumerate(missing[:-1] if self._overlaps else ())
            for parameter in parameters - self._late
        ]
        try:
            yield
        finally:
            self._port.abstain(self.buckets[len(self._sent) :])
            for hook in hooks:
                hook.remove()
            if self._port.seat:
                self._sent = []

    def contribute(self, gradients: Sequence[Tensor | None], slot: int, peers: Peers, are_own: bool) -> Contribution:
        rest = {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}
        self._late.update(index for index in rest if self._present[index])
        for places in self._places[len(self._sent) :]:
            for index in self._send({place.parameter: rest.get(place.parameter) for place in places}, are_own):
                del rest[index]
        return Contribution(self._present, {index: gradient.detach() for index, gradient in rest.items()})

    def _send(self, gradients: dict[int, Tensor | None], are_own: bool) -> list[int]:
        """Pass up the next bucket. Returns the parameters whose gradients are in it."""
        places, (dtype, count) = self._places[len(self._sent)], self.buckets[len(self._sent)]
        dense = {index: it for index, it in gradients.items() if it is not None and not it.is_sparse}
        if are_own and len(places) == 1 and dense and _can_be_a_bucket(only := dense[places[0].parameter], places[0]):
            bucket = only.as_strided((count,), (1,))
        else:
            make = torch.empty if len(dense) == len(places) else torch.zeros
            bucket = make(count, dtype=dtype, device=self._port.device)
            copy_each([place.within(bucket) for place in places if place.parameter in dense], [*dense.values()])
        self._pass_up(bucket)
        for index in dense:
            self._present[index] = True
        return list(dense)

    def _pass_up(self, bucket: Tensor) -> None:
        self._port.pass_up(bucket)
        self._sent.append(bucket)

    def collect(self, slot: int, present: Sequence[bool]) -> list[Tensor | None]:
        totals: list[Tensor | None] = [None] * self._count
        for places, bucket in zip(self._places, self._sent, strict=True):
            for place in places:
                # `.data` makes it no view, with a version counter of its own.
                totals[place.parameter] = place.within(bucket).data if present[place.parameter] else None
        self._sent = []
        return totals


def _divide(weights: Sequence[tuple[int, Tensor]]) -> list[list[_Place]]:
    """Buckets of one dtype each, in the order in which they will be full."""
    buckets: list[list[_Place]] = []
    unfilled: dict[torch.dtype, tuple[list[_Place], int]] = {}
    for parameter, weight in weights:
        is_alone = weight.nbytes >= _ALONE_BYTES
        places, size = ([], 0) if is_alone else unfilled.pop(weight.dtype, ([], 0))
        if not places:
            buckets.append(places)
        places.append(_Place(parameter, tuple(weight.shape), strides_of_clone(weight), size // weight.itemsize))
        if not is_alone and (size := size + aligned(weight.nbytes)) < BUCKET_BYTES:
            unfilled[weight.dtype] = places, size
    return sorted(buckets, key=lambda places: -places[-1].parameter)


def _can_be_a_bucket(gradient: Tensor, place: _Place) -> bool:
    """The sum overwrites it, and autograd may have made it of another gradient's memory, or of the user's."""
    storage = gradient.untyped_storage()
    is_laid_out = gradient.stride() == place.strides and storage.nbytes() == gradient.nbytes
    return is_laid_out and tensors_using(storage) == 1 and not (gradient.is_conj() or gradient.is_neg())
