"""The ways in which the replicas' values for one output can make up the whole batch's."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from .seams import Blend, Cut, Seam


class Misfit(Exception):
    """The replicas' values are not what the join expects."""


class Join(NamedTuple):
    kind: Literal["concatenate", "same", "mean", "sum"]
    axis: int = 0
    only_blank: bool = False
    """Whether the join was seen to hold only with zeros, or nothing, from the workers. That fits several joins: a
    count of 0 is both "same" and "sum". So any other value is a misfit."""

    def __call__(self, parts: Sequence[Any], shares: Sequence[int]) -> Any:
        """The whole batch's value, in memory of its own."""
        first = parts[0]
        if any(type(part) is not type(first) for part in parts):
            raise Misfit
        if self.only_blank and not all(map(_is_blank, parts[1:])):
            raise Misfit
        if not isinstance(first, Tensor):
            return self._join_atoms(parts, shares)
        if len({(part.dtype, part.ndim, self._other_sizes(part)) for part in parts}) > 1:
            raise Misfit
        if self.kind == "same":
            if not all(map(_identical, parts, parts[1:])):
                raise Misfit
            return first.clone()
        if self.kind == "concatenate" and first.ndim <= self.axis:
            raise Misfit
        return self.seam(parts, shares).join(parts)

    def seam(self, parts: Sequence[Tensor], shares: Sequence[int]) -> Seam:
        if self.kind == "concatenate":
            return Cut(self.axis, tuple(part.shape[self.axis] for part in parts))
        # Equal values count as their own mean: the replicas' gradients for them then add up to one whole.
        return Blend.sum(shares) if self.kind == "sum" else Blend.mean(shares)

    def _other_sizes(self, part: Tensor) -> tuple[int, ...]:
        shape = tuple(part.shape)
        return shape[: self.axis] + shape[self.axis + 1 :] if self.kind == "concatenate" else shape

    def _join_atoms(self, parts: Sequence[Any], shares: Sequence[int]) -> Any:
        first = parts[0]
        if self.kind == "same" and all(part == first or (part != part and first != first) for part in parts):
            return first
        if self.kind == "sum" and _is_number(first):
            return sum(parts)
        if self.kind == "mean" and _is_number(first):
            return sum(part * share for part, share in zip(parts, shares, strict=True)) / sum(shares)
        raise Misfit


def candidates(whole: Any, parts: Sequence[Any]) -> Iterator[Join]:
    """The joins that could turn `parts` into something shaped like `whole`, the most cautious first."""
    if not isinstance(whole, Tensor) or whole.numel():
        yield Join("same", only_blank=_is_blank(whole))
    if isinstance(whole, Tensor):
        if all(isinstance(part, Tensor) and part.ndim == whole.ndim for part in parts):
            for axis, size in enumerate(whole.shape):
                if size == sum(part.shape[axis] for part in parts):
                    # Integers may be the numbers of rows, which each share would count from 0.
                    yield Join("concatenate", axis, not whole.is_floating_point() and not parts[-1].numel())
        if whole.is_floating_point() or whole.is_complex():
            yield Join("mean")
    elif isinstance(whole, float):
        yield Join("mean")
    # A sum of flags would be their "any", which the rows of one rehearsal cannot tell from other rules.
    if _is_number(whole) or (isinstance(whole, Tensor) and whole.dtype.is_signed):
        yield Join("sum")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_blank(value: object) -> bool:
    return not value.any() if isinstance(value, Tensor) else _is_number(value) and not value


def _identical(first: Tensor, second: Tensor) -> bool:
    return first.equal(second) or bool(((first == second) | (first.isnan() & second.isnan())).all())
