"""Trying a few rows on throwaway replicas, whole and split, to learn how a call can be split and whether it may."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from .._batch.arguments import Batch
from .._batch.joins import Join, Misfit, candidates
from .._batch.tree import leaf_paths
from .._errors import USE_A_SUBMODULE, CannotSplit, WorkerError, summarize
from .._machine.allocator import return_freed_memory
from .._mirror.watch import Edits
from .._replica import mixing
from .._replica.messages import Forwarded
from .._replica.stage import promoted
from .._streams import preserved
from .._workers.crew import Crew
from .comparing import TOLERANCE, distance, has_nan, size
from .ensemble import Ensemble, Gradients, Graph
from .original import Original
from .plan import Plan

_ROWS = 5
_SAME_SEEDS = (1, 2, 3)
_NEGLIGIBLE = 1e-13
"""A difference that is rounding even in float64, for outputs whose true value is 0."""

_MIXES_ROWS = (
    "forward() seems to combine rows with each other, or the batch is not on axis 0. "
    "Return per-row values and combine them outside the model, or parallelize a submodule."
)
_MISSING_IN_WORKER = (AttributeError, ImportError, KeyError, NameError, TypeError)
"""How code fails that relies on something set up at run time, which a worker's fresh import lacks."""


class Inconclusive(CannotSplit):
    """The rehearsed rows fail even whole. If the batch itself is at fault, that is no verdict on the model."""


class _Difference(CannotSplit):
    """The split differs from the whole by an amount that, for all we know yet, is rounding."""


def rehearse(crew: Crew, original: Original, batch: Batch, with_one_row_share: bool) -> Plan:
    """A plan under which the split equals the whole. Raises `CannotSplit` if there is none."""
    batch.refuse_per_row_containers()
    # Of unequal sizes, so that a mean differs from a sum. A share of one row has faults of its own, like `squeeze()`.
    shares = (_ROWS - 1, 1) if with_one_row_share else (_ROWS - 2, 2)
    grad = torch.is_grad_enabled()
    with preserved(), torch.inference_mode(False), torch.set_grad_enabled(grad), torch.autocast("cpu", enabled=False):
        sample, uniform = _sample(batch)
        try:
            plan = _at_enough_precision(crew, original, sample, shares)
        finally:
            return_freed_memory()
    return plan._replace(uniform=uniform)


def _at_enough_precision(crew: Crew, original: Original, sample: Batch, shares: tuple[int, int]) -> Plan:
    """Rehearse in float32, and wherever that leaves a doubt, let float64 decide."""
    tensors = [*original.weights, *(leaf for leaf in sample.leaves if isinstance(leaf, Tensor))]
    if all(promoted(tensor.dtype, torch.float64) == tensor.dtype for tensor in tensors):
        return _Rehearsal(crew, original, sample, shares, torch.float64).run()

    tentative: Plan | CannotSplit
    try:
        tentative = _Rehearsal(crew, original, sample, shares, torch.float32).run()
        # A term of a loss that mixes rows, like a router's balance, can be smaller than float32's rounding.
        if not any(join.kind in ("mean", "sum") for join in tentative.joins):
            return tentative
    except _Difference as difference:  # And a deep net can amplify that rounding to several percent.
        tentative = CannotSplit(*difference.args)
    try:
        return _Rehearsal(crew, original, sample, shares, torch.float64).run()
    except Inconclusive:
        if isinstance(tentative, CannotSplit):
            raise tentative from None
        return tentative


def _sample(batch: Batch) -> tuple[Batch, frozenset[int]]:
    """Rows from all over the batch, in order, that differ in every argument that they can. And the other arguments."""
    rows = [round(step * (batch.rows - 1) / (_ROWS - 1)) for step in range(_ROWS)]
    odd_rows = {index: batch.odd_row(index) for index, axis in enumerate(batch.axes) if axis is not None}
    for turn, (index, odd_row) in enumerate(odd_rows.items()):
        if odd_row is not None and batch.select(rows).odd_row(index) is None:
            rows[1 + turn % (_ROWS - 1)] = odd_row
    return batch.select(sorted(rows)), frozenset(index for index, row in odd_rows.items() if row is None)


class _Outcome(NamedTuple):
    reply: Forwarded
    seeds: dict[int, Tensor]
    gradients: Gradients


class _Rehearsal:
    def __init__(self, crew: Crew, original: Original, sample: Batch, shares: tuple[int, int], least: torch.dtype):
        _require_memory(original, least)
        self._original = original
        self._shares = shares
        self._least = least
        leaves = [leaf.to(promoted(leaf.dtype, least)) if isinstance(leaf, Tensor) else leaf for leaf in sample.leaves]
        self._sample = sample._replace(leaves=leaves)
        self._ensemble = Ensemble(crew, original, len(shares), rehearsal=least)

    def run(self) -> Plan:
        try:
            whole = self._alone(self._sample, pooled=False)
        except CannotSplit:
            raise
        except Exception as error:
            raise Inconclusive(
                f"forward() fails on {_ROWS} of the batch's rows",
                "Let it take any number of rows, with the batch on axis 0 of every argument that has one.",
                summarize(error),
                passing=True,
            ) from None
        try:
            return self._split_like(whole)
        except (CannotSplit, WorkerError):
            raise
        except Exception as error:
            self._blame_the_split(error, whole.reply.could_pool)
            raise

    def _alone(self, batch: Batch, pooled: bool) -> _Outcome:
        replies, graph = self._ensemble.forward(batch, (batch.rows,), pooled, [_SAME_SEEDS])
        reply = replies[0]
        seeds = {index: _seed(index, leaf) for index, leaf in compress(enumerate(reply.leaves), reply.differentiable)}
        Plan(reply.structure, (Join("same"),) * len(reply.leaves), pooled).join(replies, graph)
        return _Outcome(reply, seeds, self._backward(graph, seeds))

    def _backward(self, graph: Graph, seeds: dict[int, Tensor]) -> Gradients:
        if not seeds:
            return Gradients([], Edits(), None)
        with torch.no_grad():
            return self._ensemble.backward(graph, list(seeds.values()), keep_graph=False, create_graph=False)

    def _split_like(self, whole: _Outcome) -> Plan:
        expected = whole.reply
        replies, graph = self._ensemble.forward(self._sample, self._shares, expected.could_pool, [_SAME_SEEDS] * 2)
        if any(reply.structure != expected.structure for reply in replies):
            raise CannotSplit("the structure of the output depends on the rows", "Return tensors, not per-row lists.")
        names = leaf_paths(expected.structure, "output")
        parts = zip(*(reply.leaves for reply in replies), strict=True)
        joins = tuple(map(self._find_join, names, expected.leaves, parts))
        plan = Plan(expected.structure, joins, expected.could_pool)
        plan.join(replies, graph)
        for index in graph.output_seams.keys() ^ whole.seeds.keys():
            raise CannotSplit(f"whether {names[index]} requires grad depends on the rows", _MIXES_ROWS)
        self._refuse_sightings(replies, joins)
        self._compare_writes(expected.writes, self._ensemble.agreed([reply.writes for reply in replies]))

        gradients = self._backward(graph, whole.seeds)
        self._compare_writes(whole.gradients.writes, gradients.writes)
        self._compare_gradients(whole.gradients.values, gradients.values)
        return plan._replace(saw_nan=any(map(has_nan, [*expected.leaves, *gradients.values])))

    def _find_join(self, name: str, whole: Any, parts: Sequence[Any]) -> Join:
        distances = {}
        for join in candidates(whole, parts):
            try:
                distances[join] = distance(whole, join(parts, self._shares))
            except Misfit:
                continue
            if self._is_close(whole, distances[join], _NEGLIGIBLE):
                return join
        values, sizes = " and ".join(map(_show, parts)), " and ".join(map(str, self._shares))
        detail = f"{_show(whole)} for {_ROWS} rows, but {values} for shares of {sizes}"
        if isinstance(whole, Tensor) and whole.numel() > 1 and size(whole) and distances:
            detail = f"off by {min(distances.values()) / size(whole):.2g} of its size in a trial on {_ROWS} rows"
        raise _Difference(f"{name} changes when the batch is split", _MIXES_ROWS, detail)

    def _is_close(self, whole: Any, difference: float, floor: float) -> bool:
        return difference <= TOLERANCE[self._least] * size(whole) + floor

    def _compare_gradients(self, expected: list[Tensor | None], found: list[Tensor | None]) -> None:
        # Each is compared with its own size, or a small router would drown in a large embedding. But some are
        # nothing but rounding, like that of a bias before a BatchNorm.
        floor = 30 * torch.finfo(self._least).eps * max(map(size, expected), default=0)
        weights = list(compress(self._original.weights, self._original.trainable()))
        for index, (whole, split) in enumerate(zip(expected, found, strict=True)):
            if not self._is_close(whole, distance(whole, split), floor):
                names = [*map(self._original.name_of_tensor, weights)]
                names += [self._sample.names()[leaf] for leaf in self._sample.differentiable]
                raise _Difference(f"the gradient of {names[index]} changes when the batch is split", _MIXES_ROWS)

    def _compare_writes(self, expected: Edits, found: Edits) -> None:
        for key, _ in expected.attributes.items() ^ found.attributes.items():
            raise _depends_on_rows(self._original.name_of_attribute(*key))
        for index in expected.contents.keys() | found.contents.keys():
            tensor = self._ensemble.local.tensors[index]
            unwritten = (
                bytes(tensor.untyped_storage()) if (index in expected.contents) != (index in found.contents) else b""
            )
            whole, split = (
                torch.frombuffer(bytearray(edits.contents.get(index, unwritten)), dtype=tensor.dtype)
                for edits in (expected, found)
            )
            if not self._is_close(whole, distance(whole, split), _NEGLIGIBLE):
                raise _depends_on_rows(self._original.name_of_tensor(self._original.tensors[index]))

    def _refuse_sightings(self, replies: Sequence[Forwarded], joins: Sequence[Join]) -> None:
        for sighting in mixing.confirmed(*(reply.sightings for reply in replies)):
            if sighting.kind == "mixes":
                raise CannotSplit(f"{sighting.line} applies a number computed from all rows to each", USE_A_SUBMODULE)
            if Join("mean") in joins:
                raise CannotSplit(
                    f"{sighting.line} takes a mean over a number of elements that depends on the data",
                    "Use F.cross_entropy's ignore_index, or return the sum and the count and divide outside the model.",
                )

    def _blame_the_split(self, error: Exception, pooled: bool) -> None:
        """Raises `CannotSplit`, unless `error` is a worker's own, which the user should see as it is."""
        first = self._shares[0]
        try:
            for rows in (range(first), range(first, _ROWS)):
                self._alone(self._sample.select(rows), pooled)
        except Exception:
            way_out = "Let it take any number of rows, with the batch on axis 0 of every argument that has one."
            raise CannotSplit("forward() fails on a share of the rows", way_out, summarize(error), True) from None
        if isinstance(error, _MISSING_IN_WORKER):
            way_out = "Workers import modules afresh, so keep what is set up at run time on the model."
            raise CannotSplit("forward() fails only in a worker process", way_out, summarize(error), True) from None


def _seed(index: int, output: Tensor) -> Tensor:
    """A random gradient, scaled so that a small output weighs as much as a large one."""
    noise = torch.randn(output.shape, dtype=output.dtype, generator=torch.Generator().manual_seed(index))
    return noise / max(size(output), 1e-4)


def _require_memory(original: Original, least: torch.dtype) -> None:
    """Weights that have to be converted cost a copy in each of two replicas, and four sets of gradients."""
    converted = [weight for weight in original.weights if promoted(weight.dtype, least) != weight.dtype]
    needed = sum(weight.numel() * least.itemsize * (6 if weight.requires_grad else 2) for weight in converted)
    if needed > psutil.virtual_memory().available:
        cause = f"there is too little memory to rehearse the split in {least}"
        raise Inconclusive(cause, "Free some memory.", f"{needed / 1e9:.1f} GB needed", passing=True)


def _depends_on_rows(name: str) -> CannotSplit:
    return _Difference(f"forward() writes a value to {name} that depends on the rows", USE_A_SUBMODULE)


def _show(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.item():.4g}" if value.numel() == 1 else f"shape {tuple(value.shape)}"
    return repr(value)
