"""Running a sample whole and split on throwaway replicas, and finding the joins under which both give the same."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress, zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._batch.arguments import Batch
from .._batch.dims import Dims, stated_joins
from .._batch.joins import Join, Misfit, Parts, candidates
from .._batch.seams import spans
from .._batch.tree import Route, leaf_routes, map_tensors, occurrences
from .._errors import CannotSplit, Unsuitable, WorkerError, summarize
from .._mirror.contents import contents_of
from .._mirror.watch import Edits
from .._replica import mixing
from .._replica.messages import result_names
from .._replica.stage import Notes, promoted
from .._workers.hub import DifferentPaths
from .comparing import TOLERANCE, distance, has_nan, size
from .ensemble import Ensemble, Gradients
from .plan import OUTPUT, Plan, Replies, Surprise, stated_join
from .stored import State

_SAME_SEEDS = (1, 2, 3)
_NEGLIGIBLE = 1e-13
"""A difference that is rounding even in float64, for outputs whose true value is 0."""

_POOL_THE_ROWS = (
    "Return per-row values and combine them outside the model, or pool the rows with abreast.all_sum() or "
    "abreast.all_gather()."
)
_MIXES_ROWS = f"forward() seems to combine rows with each other. {_POOL_THE_ROWS}"
_ANY_ROWS = "Let it take any number of rows, or state where they are with in_dims."
_NO_VERDICT = (CannotSplit, WorkerError, MemoryError)
"""Errors that are not `forward` objecting to its rows."""
_MISSING_IN_WORKER = (AttributeError, ImportError, KeyError, NameError, TypeError)
"""How code fails that relies on something set up at run time, which a worker's fresh import lacks."""


class Inconclusive(Unsuitable):
    """The rehearsed rows fail even whole. If the batch itself is at fault, that is no verdict on the model."""


class Difference(Unsuitable):
    """The split differs from the whole by an amount that, for all we know yet, is rounding."""


class _Whole(NamedTuple):
    replies: Replies
    gradients: Gradients


class Trial:
    """One sample, at one precision. `earlier` is the plan to prefer, where several fit."""

    def __init__(
        self,
        ensemble: Ensemble,
        state: State,
        sample: Batch,
        shares: tuple[int, ...],
        out_dims: Dims,
        earlier: Plan | None,
    ) -> None:
        assert ensemble.rehearsal is not None
        self._ensemble = ensemble
        self._least = least = ensemble.rehearsal
        self._state = state
        self._shares = shares
        self._out_dims = out_dims
        self._earlier = earlier
        self._sample = sample.around(map_tensors(lambda x: x.to(promoted(x.dtype, least)), sample.leaves))
        self._errors: dict[str, float] = {}
        self.progress = 0
        """How many operations ran before it failed."""
        self.saving = 0.0
        """The part of the work on the rows that the first replica was spared."""

    def run(self) -> Plan:
        try:
            replies = self._forward(self._sample, None)
            result, outputs = _trivial_plan(replies).join(replies)
            whole = _Whole(replies, self._backward(replies, result, outputs, result))
        except _NO_VERDICT:
            raise
        except Exception as error:
            cause = f"forward() fails on {self._sample.rows} of the batch's rows"
            raise Inconclusive(cause, _ANY_ROWS, summarize(error), passing=True) from None
        stated = stated_joins(self._out_dims, result[0], OUTPUT)
        exempt = None
        if _notes(replies).could_pool:
            exempt = (self._earlier and self._earlier.exempt) or frozenset()
        try:
            try:
                return self._split_like(whole, exempt, stated)
            except DifferentPaths:
                if exempt is None or not (per_row := self._per_row_lines() - exempt):
                    raise
            return self._split_like(whole, exempt | per_row, stated)
        except Surprise as surprise:
            raise Unsuitable(surprise.cause, surprise.way_out) from None
        except _NO_VERDICT:
            raise
        except Exception as error:
            self._blame_the_split(error, exempt)
            raise

    def _forward(self, batch: Batch, exempt: frozenset[str] | None, shares: tuple[int, ...] = ()) -> Replies:
        ensemble, shares = self._ensemble, shares or (batch.rows,)
        assert ensemble.local is not None
        assert ensemble.local.stage is not None
        try:
            each, graph = ensemble.forward(batch, self._state, shares, exempt, [_SAME_SEEDS] * len(shares))
        finally:
            self.progress += ensemble.local.stage.operations
        return Replies(ensemble, batch, each, graph)

    def _backward(self, replies: Replies, result: Any, outputs: list[Tensor], like: Any) -> Gradients:
        """With a random gradient for each tensor in `result`, scaled by its counterpart in `like`."""
        seeds: dict[int, Any] = dict.fromkeys(map(id, outputs), 0)
        ends = tuple(replies.batch.containers)
        for index, (leaf, model) in enumerate(zip(occurrences(result, ends), occurrences(like, ends), strict=True)):
            if id(leaf) in seeds:
                seeds[id(leaf)] = seeds[id(leaf)] + _seed(index, model)
        if not seeds:
            return Gradients([], Edits(), None)
        with torch.no_grad():
            return self._ensemble.backward(replies.graph, list(seeds.values()), keep_graph=False, create_graph=False)

    def _per_row_lines(self) -> frozenset[str]:
        """The lines that call a pooled function more often for more rows."""
        fewer = self._sample.select(range(self._shares[0]))
        few, many = (_notes(self._forward(batch, frozenset())).lines for batch in (fewer, self._sample))
        return frozenset(many - few)

    def _split_like(self, whole: _Whole, exempt: frozenset[str] | None, stated: Mapping[Route, Any]) -> Plan:
        split = self._forward(self._sample, exempt, self._shares)
        self.saving = 1 - _notes(split).work / max(_notes(whole.replies).work, 1)
        together = Replies(self._ensemble, self._sample, [*whole.replies.each, *split.each], split.graph)
        lists = together.lists(lambda values: len(set(map(len, values))) > 1, stated)
        structure, columns = together.columns(lists)
        joins = tuple(
            self._find_join(name, expected, split.parts(values, route), self._choices(route, stated))
            for name, route, (expected, *values) in zip(
                result_names(structure), leaf_routes(structure), columns, strict=True
            )
        )
        plan = Plan(structure, joins, lists, self._find_buffer_joins(whole.replies, split), exempt, errors=self._errors)
        result, outputs = plan.join(split)
        self._refuse_sightings(split, [*joins, *plan.buffers.values()])

        gradients = self._backward(split, result, outputs, whole.replies.results[0])
        self._compare_later_writes(whole.gradients.writes, gradients.writes)
        self._compare_gradients(whole.gradients.values, gradients.values)
        return replace(plan, saw_nan=any(map(has_nan, [*whole.replies.each[0].leaves, *gradients.values])))

    def _choices(self, route: Route, stated: Mapping[Route, Any]) -> tuple[list[Join], bool]:
        """The joins to try first, and whether they are the only ones."""
        if route in stated:
            return [stated_join(stated[route])], True
        earlier = dict(zip(self._earlier.routes, self._earlier.joins, strict=True)) if self._earlier else {}
        return [earlier[route]] if route in earlier and earlier[route].only is None else [], False

    def _find_buffer_joins(self, whole: Replies, split: Replies) -> dict[str, Join]:
        joins = {}
        replies = [*whole.each, *split.each]
        for index in set(_notes(whole).from_rows).union(*(reply.contents for reply in replies)):
            name, parts = split.buffer(index)
            earlier = self._earlier.buffers.get(name) if self._earlier else None
            first = [earlier] if earlier and earlier.only is None else []
            join = self._find_join(name, whole.buffer(index)[1].values[0], parts, (first, False))
            if join != Join("same"):
                joins[name] = join
        return joins

    def _find_join(self, name: str, whole: Any, parts: Parts, choices: tuple[list[Join], bool]) -> Join:
        first, is_stated = choices
        if is_stated and first[0].kind == "concatenate":
            first = [*first, first[0]._replace(kind="interleave"), Join("packed")]
        distances, scale = [], size(whole)
        for join in first if is_stated else [*first, *candidates(whole, parts)]:
            try:
                distances.append(distance(whole, join(parts)[0]))
            except Misfit:
                continue
            if self._is_close(name, distances[-1], scale, _NEGLIGIBLE):
                return join
        values, sizes = " and ".join(map(_show, parts.values)), " and ".join(map(str, self._shares))
        detail = f"{_show(whole)} for {self._sample.rows} rows, but {values} for shares of {sizes}"
        if isinstance(whole, Tensor) and whole.numel() > 1 and 0 < min(distances, default=0) < scale * 1e9:
            detail = f"off by {min(distances) / scale:.2g} of its size in a trial on {self._sample.rows} rows"
        if is_stated:
            raise Difference(f"{name} is not joined as out_dims says", "Correct out_dims, or leave it out.", detail)
        raise Difference(f"{name} changes when the batch is split", _MIXES_ROWS, detail)

    def _is_close(self, name: str, difference: float, scale: float, floor: float) -> bool:
        self._errors[name] = difference / max(scale, floor / TOLERANCE[self._least], 1e-300)
        return difference <= TOLERANCE[self._least] * scale + floor

    def _compare_gradients(self, expected: list[Tensor | None], found: list[Tensor | None]) -> None:
        # Each is compared with its own size, or a small router would drown in a large embedding. But some are
        # nothing but rounding, like that of a bias before a BatchNorm.
        sizes = list(map(size, expected))
        floor = 30 * torch.finfo(self._least).eps * max(sizes, default=0)
        original, arguments = self._ensemble.original, self._sample.names()
        names = [*map(original.name_of_tensor, compress(original.weights, original.trainable()))]
        names += [arguments[index] for index, _ in self._sample.inputs()]
        for name, whole, split, scale in zip_longest(names[: max(len(expected), len(found))], expected, found, sizes):
            if not self._is_close(f"the gradient of {name}", distance(whole, split), scale or 0, floor):
                raise Difference(f"the gradient of {name} changes when the batch is split", _MIXES_ROWS)

    def _compare_later_writes(self, expected: Edits, found: Edits) -> None:
        """Those of the backward pass, which runs checkpointed layers again."""
        original = self._ensemble.original
        names = [original.name_of_attribute(*key) for key, _ in expected.attributes.items() ^ found.attributes.items()]
        for index in expected.contents.keys() | found.contents.keys():
            own, name = self._ensemble.at_rest(index), original.name_of_tensor(original.tensors[index])
            before = contents_of(own.untyped_storage())
            whole, split = (
                torch.frombuffer(bytearray(edits.contents.get(index) or before), dtype=own.dtype)
                for edits in (expected, found)
            )
            names += [] if self._is_close(name, distance(whole, split), size(whole), _NEGLIGIBLE) else [name]
        if names:
            raise Difference(f"the backward pass writes a value to {names[0]} that depends on the rows", _POOL_THE_ROWS)

    def _refuse_sightings(self, split: Replies, joins: Sequence[Join]) -> None:
        for sighting in mixing.confirmed(*(_notes(split, rank).sightings for rank in range(2))):
            if sighting.kind == "mixes":
                raise Unsuitable(f"{sighting.line} applies a number computed from all rows to each", _POOL_THE_ROWS)
            if Join("mean") in joins:
                raise Unsuitable(
                    f"{sighting.line} takes a mean over a number of elements that depends on the data",
                    "Use F.cross_entropy's ignore_index, or divide abreast.all_sum(total) by abreast.all_sum(count).",
                )

    def _blame_the_split(self, error: Exception, exempt: frozenset[str] | None) -> None:
        """Raises `CannotSplit`, unless `error` is a worker's own, which the user should see as it is."""
        try:
            for rows in spans(self._shares):
                replies = self._forward(self._sample.select(rows), exempt)
                self._backward(replies, *_trivial_plan(replies).join(replies), replies.results[0])
        except (WorkerError, MemoryError):
            raise
        except Exception:
            raise Unsuitable("forward() fails on a share of the rows", _ANY_ROWS, summarize(error), True) from None
        is_a_nodes_fault = isinstance(error, ImportError) and self._ensemble.crew.site.is_remote
        if isinstance(error, _MISSING_IN_WORKER) and not is_a_nodes_fault:
            way_out = "Workers import modules afresh, so keep what is set up at run time on the model."
            raise CannotSplit("forward() fails only in a worker process", way_out, summarize(error), True) from None


def _notes(replies: Replies, rank: int = 0) -> Notes:
    notes = replies.each[rank].notes
    assert notes is not None
    return notes


def _trivial_plan(replies: Replies) -> Plan:
    """For a single replica."""
    (reply,) = replies.each
    return Plan(reply.structure, (Join("same"),) * len(reply.leaves))


def _seed(index: int, output: Tensor) -> Tensor:
    """A random gradient, scaled so that a small output weighs as much as a large one."""
    noise = torch.randn(output.shape, dtype=output.dtype, generator=torch.Generator().manual_seed(index))
    return noise.to(output.device) / max(size(output), 1e-4)


def _show(value: Any) -> str:
    if hasattr(value, "shape"):
        is_number = isinstance(value, Tensor) and value.numel() == 1
        return f"{value.item():.4g}" if is_number else f"shape {tuple(value.shape)}"
    return f"{len(value)} items" if isinstance(value, list | tuple) else repr(value)
