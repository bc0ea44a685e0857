"""The compiled parts of a replica, or all of it, run as compiled code on plain shares.

The first call of each kind is tracked and not compiled. If `parity.py` finds that a plain share gives the same,
later calls of that kind are compiled.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from .._batch.leaves import is_atom
from .._batch.tree import flatten, unflatten
from .._errors import CannotSplit, Lesson, tolerating
from .._model.pickling import COMPILER
from .._model.watch import Watch
from .._sharding.dropout import own_masks
from .._sharding.tensor import Sharded, Spec, current, local_of
from .._sharding.tracker import Tracker
from .._torch.compilers import Compiler, as_if_compiling, compiler_of, graphs_compiled, stance, uncompiled, without_data
from .._torch.private import (
    CALL_IMPLEMENTATION,
    COMPILED_CALL,
    function_modes,
    is_compiled_wrapper,
    saved_tensor_hooks,
    versions,
    without_top_function_mode,
)
from .._torch.rng import RngState, preserved
from .compiled_layers import CompiledLayers
from .messages import EntryPoint
from .parity import Comparison, DryRun, Trace
from .untracked import WholeBatchLayers

_MOST_KINDS = 512
_MOST_WRITING_CALLS = 3
_STORES = "it stores Python values or tensors as it runs"


class _Proof(NamedTuple):
    """This is what a tracked run has shown about a kind of call that may be compiled."""

    specs: list[Spec | None]
    """For each leaf of the result."""
    operations: int
    has_dropout: bool
    diversions: int
    """How many calls `CompiledLayers` is to divert."""


class CompiledParts:
    """These are the compiled parts of one replica, with what is known of the calls that they have had."""

    def __init__(self, modules: Sequence[Any], watch: Watch) -> None:
        self._watch = watch
        self.settings: tuple[Hashable, Hashable] = frozenset(), ()
        """This stands for all that has changed in the model since it was sent."""
        self.has_first_proof = self.has_slots = self._is_restarting = False
        self._attributes: dict[Any, Any] = {}
        self._parts: list[_Part] = []
        self._methods: dict[EntryPoint, _Part] = {}
        with watch.unnoticed():
            for module in modules:
                self._take_over(module)

    def _take_over(self, module: Any) -> None:
        entries = vars(module)
        if is_compiled_wrapper(module) and (compiler := compiler_of(module.forward)):
            entries["forward"] = self._part(compiler, next(module.children()))
        elif compiler := compiler_of(module.forward):
            entries["forward"] = self._part(compiler, uncompiled(module.forward))
        elif compiler := entries.get(COMPILER):
            # The compiler starts at none of torch's own code, unless that is wrapped.
            call, is_torchs = getattr(module, CALL_IMPLEMENTATION), type(module).__module__.startswith("torch.")
            entries[COMPILED_CALL] = self._part(compiler, partial(call) if is_torchs else call)

    def _part(self, compiler: Compiler, function: Callable[..., Any]) -> "_Part":
        self._parts.append(part := _Part(self, compiler, function))
        return part

    def method(self, model: nn.Module, entry: EntryPoint) -> Callable[..., Any]:
        """Return the replica's method, compiled if the user has called the model under `torch.compile`."""
        method: Callable[..., Any] = getattr(model, entry.method)
        if entry.compiler is None or isinstance(method, _Part):
            return method
        if entry not in self._methods:
            self._methods[entry] = self._part(entry.compiler, method)
        return self._methods[entry]

    def writes(self) -> list[tuple[int, Any, Any]]:
        """Return what the slots hold and what the pass has written so far, except for the contents of buffers."""
        changes = self._watch.changes()
        written = [(id(it.holder), it.key, it.after) for it in (*changes.edited, *changes.others)]
        return written + [(index, None, state) for index, state in changes.edits.generators.items()]

    def note_settings(self, attributes: Mapping[Any, Any], trainable: tuple[bool, ...]) -> None:
        self._attributes.update(attributes)
        self.settings = frozenset(self._attributes.items()) if attributes else self.settings[0], trainable

    @contextmanager
    def during_pass(self, has_slots: bool) -> Iterator[None]:
        """If a pass fails, the replicas may have got to different points in it. So all forget what they have proven."""
        self.has_first_proof, self.has_slots, self._is_restarting = False, has_slots, False
        try:
            yield
        except BaseException:
            for part in () if self._is_restarting else self._parts:
                part.proofs.clear()
            raise

    def restart_if_new(self) -> None:
        """If a part may now be compiled for the first time, have the call done again, so that it is."""
        if self.has_first_proof:
            self._is_restarting = True
            raise _try_again("a compiled part has been called for the first time")


class _Part:
    """A part stands in a replica for a compiled function, and decides for each call whether to run that."""

    def __init__(self, parts: CompiledParts, compiler: Compiler, function: Callable[..., Any]) -> None:
        self._parts = parts
        self._function = function
        self._compiled = compiler(function)
        self.proofs: dict[Hashable, _Proof | None] = {}
        """By the kind of call. Those with `None` must stay tracked."""
        self._writers: set[Hashable] = set()
        """The kinds of call that store something. A model may do that only at first, as when it fills a cache."""
        self._writing_calls = 0
        self._has_run: set[Hashable] = set()
        self._has_proof = self._has_warned = False
        self._objection: str | None = None
        """Why no kind of call can be compiled."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._function(*args, **kwargs)
        if (tracker := current.tracker) is None:
            return self._untracked(args, kwargs)
        # A share of one row would be compiled apart, and a checkpoint must do the same when it is run again.
        if min(tracker.shares) < 2 or saved_tensor_hooks() or tracker.is_recomputing or not tracker.own_dropout:
            return self._function(*args, **kwargs)
        if self._objection is not None:
            self._warn(tracker, self._objection)
            return self._function(*args, **kwargs)

        leaves, tree_spec = flatten((args, kwargs))
        with tracker.paused():
            writes = self._parts.writes() if self._parts.has_slots else []
            state = self._parts.settings, *((*place, _kind_of(value, type)) for *place, value in writes)
            kind = tree_spec, tracker.shares, state, _ambient(tracker.device), *map(_kind_of, leaves)
        if kind in self._writers:
            self._note_write()
            return self._function(*args, **kwargs)
        if kind not in self.proofs:
            return self._prove(tracker, kind, leaves, tree_spec)
        if (proof := self.proofs[kind]) is None:
            return self._function(*args, **kwargs)
        with tracker.paused():
            return self._on_share(tracker, kind, proof, leaves, tree_spec)

    def _untracked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(next(reversed(function_modes()), None), WholeBatchLayers):
            return self._compiled(*args, **kwargs)
        with without_top_function_mode(), CompiledLayers(is_tracked=False):
            return self._compiled(*args, **kwargs)

    def _on_share(self, tracker: Tracker, kind: Hashable, proof: _Proof, leaves: list[Any], tree_spec: Any) -> Any:
        args, kwargs = unflatten(list(map(local_of, leaves)), tree_spec)
        fingerprints = [tracker.fingerprint_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        masks = own_masks(tracker.rank, tracker.device) if proof.has_dropout else nullcontext()
        graphs, layers = graphs_compiled(), CompiledLayers(is_tracked=True)
        with stance("default"), masks, layers if proof.diversions else nullcontext():
            output = self._compiled(*args, **kwargs)
        results, result_spec = flatten(output)
        if layers.diversions != proof.diversions:
            self._objection = "the compiler does not see the steps that combine rows"
            _restart(tracker, self._objection)
        if graphs_compiled() != graphs and kind in self._has_run:  # Something that the code depends on has changed.
            self._has_run.clear()
            tracker.refuse(_try_again("a compiled part keeps being compiled anew", "Run with TORCH_LOGS=recompiles."))
        self._has_run.add(kind)

        given = {id(local_of(leaf)): leaf for leaf in leaves if isinstance(leaf, Tensor)}
        for position, (result, spec) in enumerate(zip(results, proof.specs, strict=True)):
            if id(result) in given:
                results[position] = given[id(result)]
            elif isinstance(result, Tensor):
                if spec is not None:
                    assert result.shape == spec.placement.local_shape(spec.shape, tracker.rank)
                    results[position] = Sharded.around(result, spec.shape, spec.placement, spec.strides)
                tracker.provenance.record(results[position], hash((*fingerprints, position)))
        tracker.work.divided += proof.operations
        return unflatten(results, result_spec)

    def _prove(self, tracker: Tracker, kind: Hashable, leaves: list[Any], tree_spec: Any) -> Any:
        """Run the call tracked, and remember whether a run on a plain share would have given the same."""
        with tracker.paused(), preserved(tracker.device), as_if_compiling():
            writes = self._parts.writes()
            steps, expected = self._dry_run(leaves, tree_spec)
            has_written = not _are_same(writes, self._parts.writes())
        if has_written:  # Tensors without data, or a share's values. Starting again undoes that.
            self._writers.add(kind)
            _restart(tracker, _STORES)

        tensors, (args, kwargs) = [it for it in leaves if isinstance(it, Tensor)], unflatten(leaves, tree_spec)
        comparison, random = Comparison(tracker, tensors, steps), RngState.capture()
        before, operations = versions(list(map(local_of, tensors))), tracker.work.divided
        had_backward_code, tracker.has_backward_code = tracker.has_backward_code, False
        with as_if_compiling(), tracker.mimicking_plain_shares(), comparison:
            output = self._function(*args, **kwargs)
        with tracker.paused():
            if not _are_same(writes, self._parts.writes()):
                comparison.object_to(_STORES)
        if tracker.has_backward_code:
            comparison.object_to("a custom autograd function or a hook may combine rows in the backward pass")
        if versions(list(map(local_of, tensors))) != before or flatten((args, kwargs))[1] != tree_spec:
            comparison.object_to("an argument is edited in place")
        if repr(RngState.capture()[2:]) != repr(random[2:]):
            comparison.object_to("it draws from NumPy or random")
        outline = _outline(comparison, output)
        if len(comparison.steps) != len(steps) or outline != expected or comparison.row_numbers & {*outline[1]}:
            comparison.object_to("its result depends on the values or the size of the batch")
        tracker.has_backward_code |= had_backward_code

        communicator, proof = tracker.communicator, None
        if communicator.all_reduce_array(communicator.next_tag("compile"), np.array(comparison.objection is not None)):
            self._warn(tracker, comparison.objection or "it depends on the size of the batch")
        else:
            specs = [leaf.spec if type(leaf) is Sharded else None for leaf in flatten(output)[0]]
            proof = _Proof(specs, tracker.work.divided - operations, comparison.has_dropout, comparison.diversions)
            self._parts.has_first_proof |= not self._has_proof
            self._has_proof = True
        if len(self.proofs) == _MOST_KINDS:
            self.proofs.clear()
        self.proofs[kind] = proof
        self._has_run.discard(kind)
        return output

    def _dry_run(self, leaves: list[Any], tree_spec: Any) -> tuple[list[Any], Any]:
        """Return the calls that a share leads to, as far as they can be made without data, and its result's outline."""
        with without_data() as stand_in:
            own = [stand_in(local_of(it)) if torch.is_tensor(it) else it for it in leaves]
            args, kwargs = unflatten(own, tree_spec)
            trace, outline = DryRun([it for it in own if isinstance(it, Tensor)], stand_in), None
            with tolerating(Exception), warnings.catch_warnings(action="ignore"):
                with trace:
                    output = self._function(*args, **kwargs)
                outline = _outline(trace, output)
        return trace.steps, outline

    def _note_write(self) -> None:
        self._writing_calls += 1
        if self._writing_calls == _MOST_WRITING_CALLS:
            self._objection = _STORES

    def _warn(self, tracker: Tracker, objection: str) -> None:
        if not (self._has_warned or tracker.rank):
            self._has_warned = True
            warnings.warn(
                f"A compiled part of the model is split, but runs without being compiled: {objection}. Compile only "
                "the layers around that step, or call abreast.rowwise() on the part if it treats each row by itself.",
                stacklevel=1,
            )


def _try_again(cause: str, way_out: str = "Call the model again.") -> CannotSplit:
    return CannotSplit(cause, way_out, lesson=Lesson())


def _restart(tracker: Tracker, cause: str) -> NoReturn:
    tracker.communicator.exchange("uncompiled", b"")  # No replica may be stopped before it has got here too.
    tracker.refuse(_try_again(cause))


def _are_same(before: list[tuple[int, Any, Any]], after: list[tuple[int, Any, Any]]) -> bool:
    def outline(writes: list[tuple[int, Any, Any]]) -> list[Any]:
        return [(holder, key, [it if is_atom(it) else id(it) for it in flatten(new)[0]]) for holder, key, new in writes]

    return outline(before) == outline(after)


def _outline(trace: Trace, output: Any) -> tuple[Any, list[Any]]:
    leaves, tree_spec = flatten(output)
    return tree_spec, [trace.origin_of(leaf) if isinstance(leaf, Tensor) else _kind_of(leaf) for leaf in leaves]


def _kind_of(leaf: Any, otherwise: Callable[[Any], Hashable] = id) -> Hashable:
    if type(leaf) is Sharded:
        return leaf.spec, leaf.local.requires_grad
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.requires_grad
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.dtype.str, hash(leaf.tobytes())
    return (type(leaf).__name__, repr(leaf)) if is_atom(leaf) else otherwise(leaf)


def _ambient(device: torch.device) -> Hashable:
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, torch.get_default_dtype()
