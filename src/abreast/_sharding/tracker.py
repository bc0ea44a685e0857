"""The tracker follows the rows through every torch function that a replica calls.

For each call the tracker finds a plan, which depends only on the function, the operands' specs and the other
arguments, and so is made once (`planning.py`). A plan runs the function on the local tensors where a rule allows that,
and on gathered inputs where none does. Around it, the tracker keeps the records by which replicas are compared.
"""

import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.overrides import TorchFunctionMode

from .._errors import CannotSplit, Lesson, is_out_of_memory, summarize, users_line
from .._torch.private import (
    divert_custom_functions,
    forbid_data_pointer,
    function_modes,
    make_wrapper,
    saved_tensor_hooks,
    without_function_modes,
    without_top_function_mode,
)
from . import checkpointing, custom_functions, planning, rules  # noqa: F401  Importing the rules registers them.
from .backward_code import PartialPass
from .calls import Call, describe, tensors_in
from .collectives import Communicator
from .functions import Traits, edited_by, traits_of
from .placement import Partition, Placement
from .provenance import ModelTensors, Provenance, content_hash
from .shortcuts import BUILTINS
from .steps.on_shares import TORCHS_ERRORS
from .tensor import Sharded, current, is_called_by_checkpoint, local_of, tracking_by
from .work import WorkCounter

_MOST_PLANS = 20_000
_plans: dict[Any, planning.Plan] = {}
_metadata_queries: set[Callable[..., Any]] = set()
"""The functions met so far that only query a tensor's metadata."""


class Tracker(TorchFunctionMode):
    """A tracker is the torch function mode under which one replica runs one call of the model.

    The user's code in that call's backward passes, such as hooks, runs under it too.
    """

    def __init__(
        self, communicator: Communicator, shares: tuple[int, ...], model: ModelTensors, own_dropout: bool = True
    ) -> None:
        self.communicator = communicator
        self.rank = communicator.rank
        self.device = model.device
        self.shares = shares
        self.rows = Partition.of_shares(shares)
        self.own_dropout = own_dropout
        """Whether each replica draws dropout masks for its own rows. If not, it gets the plain model's, at a cost."""
        self.provenance = Provenance(model)
        self.work = WorkCounter()
        communicator.on_exchange = self.work.exchange
        self.other_batch_sizes: Sequence[int] = ()
        """The sizes of other axes along which the caller could shard the arguments instead."""
        self.mimics_plain_shares = False
        self.is_recomputing = False
        self.has_failed_on_share = False
        self.has_backward_code = False
        """Whether the user's code may run in a backward pass, as a hook or a custom function."""
        self.has_unseen_code = False
        """Whether the user's code has run untracked, and so may have left such code behind unnoticed."""
        self.has_idle_replicas = False
        """Whether some replica has had no part in a call. A gradient may then be `None` there and not elsewhere."""
        self.partial_pass: PartialPass | None = None
        self.nested_passes = 0
        """How often the user's code has called `backward`."""
        self.last_checkpoint: Callable[[], Any] | None = None
        """A weak reference to the saved-tensor hook that was met last."""
        self.checks: list[Callable[[], None]] = []
        """The checks to run when the pass ends. Each raises if it fails."""
        self.await_weights: Callable[[Sequence[Tensor] | None], bool] | None = None
        """While weights are under way, it waits for those among some tensors, or all, and tells if any are left."""
        divert_custom_functions(custom_functions.divert, custom_functions.refuse_undiverted)
        self._context = hash((self.rank, shares, own_dropout))
        self._indices = model.indices
        self._opened: list[Callable[..., Any]] = []
        self._variables: list[weakref.ref[Sharded]] = []
        self._obstacle: Exception | None = None

    @contextmanager
    def following(self) -> Iterator[None]:
        """Track the calls that this thread makes."""
        with tracking_by(self), nullcontext() if self in function_modes() else self:
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let code run as it would without abreast, at full speed and on torch's fast paths."""
        self._await(None)
        with tracking_by(None), without_top_function_mode() if function_modes()[-1:] == [self] else nullcontext():
            yield

    @contextmanager
    def mimicking_plain_shares(self) -> Iterator[None]:
        """Do as code on plain shares does: shard no replicated input, and exchange nothing just for speed."""
        before, self.mimics_plain_shares = self.mimics_plain_shares, True
        context, self._context = self._context, hash((self._context, 0))
        try:
            yield
        finally:
            self.mimics_plain_shares, self._context = before, context

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Run a call by its plan's shortcut if it has one. That is the hot path, so it calls few other functions."""
        if current.tracker is not self:  # Inside `rowwise`, or in autograd's own code.
            return func(*args, **kwargs or {})
        if self._variables:
            self._settle_variables()
        if func in BUILTINS and (builtin := BUILTINS[func](*args, **kwargs)):
            (func, args), kwargs = builtin, None
        if func in _metadata_queries:
            return _answer(traits_of(func), func, args, kwargs or {})

        key: list[Any] = [func, self._context]
        tensors: list[Any] = []
        own = describe(args, key, tensors)
        if kwargs:
            key.append(tuple(kwargs))
            own_kwargs = dict(zip(kwargs, describe(kwargs.values(), key, tensors), strict=True))
        if self.await_weights is not None:
            self._await(None if _makes_blank_memory(func, tensors) else tensors)
        plan = _plans.get(tuple(key))
        if plan is None or (shortcut := plan.shortcut) is None or saved_tensor_hooks() is not None:
            return self._follow(plan, key, Call(func, args, kwargs or {}, tensors))

        parts: list[int | None] = [plan.digest, is_grad_enabled()]
        for tensor in tensors:
            if type(tensor) is Sharded:
                parts.append(tensor.fingerprint)
            else:
                parts.append(self._indices.get(id(tensor)) or self.provenance.known(tensor))
        if None in parts:
            return self._follow(plan, key, Call(func, args, kwargs or {}, tensors))
        spec = shortcut.spec
        try:
            if shortcut.view is not None:
                local = shortcut.view(tensors[0].local)
            else:
                local = func(*own, **own_kwargs) if kwargs else func(*own)
        except TORCHS_ERRORS as error:
            self.work.function = traits_of(func).name
            self.note_failure(error)
            raise
        if shortcut.wrap is not None:
            self.work.divided += shortcut.operations
            is_as_planned = local.dtype is spec.dtype and local.device == spec.device
            if not is_as_planned or local.stride() != shortcut.local_strides or (own and local is own[0]):
                result = shortcut.wrap(Call(func, args, kwargs or {}, tensors), local)
                self.provenance.record(result, hash(tuple(parts)))
                return result
        result = make_wrapper(*spec.wrapper)
        forbid_data_pointer(result)
        result.local, result.spec, result.fingerprint = local, spec, hash(tuple(parts))
        self.provenance.sharded.append(weakref.ref(result))
        return result

    def _await(self, tensors: Sequence[Tensor] | None) -> None:
        if self.await_weights is not None and not self.await_weights(tensors):
            self.await_weights = None

    def _follow(self, plan: planning.Plan | None, key: list[Any], call: Call) -> Any:
        """Run any call that the model's code makes, and keep all records of it."""
        traits = traits_of(call.func)
        if traits.asks is not None:
            _metadata_queries.add(call.func)
            return _answer(traits, *call[:3])
        if traits.body is not None and call.func not in self._opened:
            return self.open(traits.body, *call[:3], self)

        plan = plan or self._new_plan(traits, key, call)
        edited = edited_by(traits, call) if traits.edits or "out" in call.kwargs else ()
        provenance = self.provenance
        fingerprint = self._fingerprint(plan, call, traits, edited)
        self.communicator.fingerprint = hash((fingerprint, provenance.effects))
        self.work.function = traits.name
        try:
            for tensor in edited:
                provenance.before_edit(tensor)
            if saved_tensor_hooks() is None:
                result = plan.run(self, call)
            else:
                with checkpointing.recomputed_by(self):
                    result = plan.run(self, call)
        except CannotSplit as obstacle:
            self.refuse(obstacle)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                self.note_failure(error)
            raise

        if edited:
            self.note_effect(fingerprint)
        elif not traits.draws and traits.body is None:
            plan.shortcut = getattr(plan.run, "shortcut", None)
        if isinstance(result, Tensor):
            provenance.record(result, fingerprint)
        else:
            for position, tensor in enumerate(tensors_in(result)):
                provenance.record(tensor, hash((fingerprint, position)))
        return result

    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a call that a rule makes on its way to a result. The call that the rule is for has the fingerprint."""
        traits = traits_of(func)
        if traits.asks is not None:
            return _answer(traits, func, args, kwargs)
        if traits.body is not None and func not in self._opened:
            return self.open(traits.body, func, args, kwargs, nullcontext())
        key: list[Any] = [func, self._context]
        call = Call(func, args, kwargs, [])
        describe(args, key, call.tensors)
        if kwargs:
            key.append(tuple(kwargs))
            describe(kwargs.values(), key, call.tensors)
        return (_plans.get(tuple(key)) or self._new_plan(traits, key, call)).run(self, call)

    def open(self, body: Callable[..., Any], func: Any, args: Sequence[Any], kwargs: dict[str, Any], mode: Any) -> Any:
        """Run a Python function's `body`, and track each call that it makes.

        If the body leads back to `func` itself, that inner call counts as having no rule.
        """
        self._opened.append(func)
        try:
            with mode:
                return body(*args, **kwargs)
        finally:
            self._opened.pop()

    def _new_plan(self, traits: Traits, key: list[Any], call: Call) -> planning.Plan:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[tuple(key)] = planning.plan_for(self, traits, call, repr([traits.name, *key[2:]]))
        return plan

    def _fingerprint(self, plan: planning.Plan, call: Call, traits: Traits, edited: Sequence[Tensor]) -> int:
        parts, known = [plan.digest, torch.is_grad_enabled()], self.provenance.known
        for tensor in call.tensors:
            if (fingerprint := known(tensor)) is None:
                is_read = not (traits.overwrites and tensor is edited[0]) and not traits.name.startswith("new")
                fingerprint = self.fingerprint_of(tensor, is_read and not traits.name.endswith(("_like", "_as")))
            parts.append(fingerprint)
        if traits.draws:  # Another thread of the caller may have drawn from the same generator.
            parts.append(content_hash((call.kwargs.get("generator") or torch.default_generator).get_state()))
        return hash(tuple(parts))

    def fingerprint_of(self, tensor: Tensor, is_read: bool = True) -> int:
        """Return a tensor's fingerprint, and assign one first if the tensor comes from outside this call."""
        if self._variables:
            self._settle_variables()
        if (fingerprint := self.provenance.known(tensor)) is not None or self.is_recomputing:
            return fingerprint or 0
        try:
            fingerprint = self.provenance.admit(tensor, is_read)
        except CannotSplit as obstacle:
            self.refuse(obstacle)
        self.work.admit(tensor)
        return fingerprint

    def note_effect(self, *fingerprints: int) -> None:
        """Record a side effect that must happen in every replica, though no result may show it."""
        if not self.is_recomputing:
            self.provenance.effects = hash((self.provenance.effects, *fingerprints))

    def whole(self, tensor: Tensor) -> Tensor:
        """Return the whole tensor, with an all-gather if it is sharded."""
        if type(tensor) is not Sharded:
            return tensor
        self.raise_obstacle()
        whole = self.communicator.all_gather(tensor.local, tensor.spec)
        self.work.gather(whole)
        return whole

    def part(self, tensor: Tensor, placement: Placement) -> Tensor:
        """Return what this replica holds of a tensor under `placement`, whatever placement the tensor has now."""
        if type(tensor) is Sharded and tensor.spec.placement == placement:
            return tensor.local
        return placement.part(self.whole(tensor), self.rank)

    def partition_for(self, size: int) -> Partition:
        """Return a partition of an axis of this size that is likely to agree with that of the arguments."""
        factor, rest = divmod(size, self.rows.size)
        if not rest:
            return self.rows.stretched(factor)
        count = len(self.shares)
        return Partition.of_shares([size * (rank + 1) // count - size * rank // count for rank in range(count)])

    def suggest_batch_size(self, size: int) -> None:
        """Have the call start again if the arguments could be divided on an axis of this size, which suits better."""
        if size in self.other_batch_sizes:
            cause, lesson = "the batch is not on the axis that was guessed", Lesson(batch_size=size)
            raise CannotSplit(cause, "Say where it is with in_dims.", lesson=lesson)

    def detached_in_cpp(self, tensor: Sharded) -> Sharded:
        """Return the detached tensor for `torch.autograd.Variable(tensor)`, a call that no function mode sees."""
        if self.is_recomputing and is_called_by_checkpoint():
            with without_function_modes():
                return Sharded.of(tensor.local, tensor.spec)
        with without_function_modes():
            detached = Sharded.of(tensor.local.detach(), tensor.spec)
        self.provenance.record(detached, hash((tensor.fingerprint, -2)))
        self._variables.append(weakref.ref(detached))
        return detached

    def _settle_variables(self) -> None:
        """Move `requires_grad` to the local tensor from each wrapper on which `Variable` has set it."""
        with without_function_modes():
            while self._variables:
                if (variable := self._variables.pop()()) is not None and variable.requires_grad:
                    variable.requires_grad = False
                    variable.local.requires_grad = True

    def refuse(self, obstacle: CannotSplit) -> NoReturn:
        """Raise `obstacle`, and again at the end of the pass, in case the model's code catches it."""
        self._obstacle = self._obstacle or obstacle.without_traceback()
        raise obstacle

    def note_failure(self, error: Exception) -> None:
        """Remember that a function has raised on a share. On the whole batch it might not have.

        If memory has run out, that error ends the pass even if the model catches it, as other replicas have gone on.
        """
        if self._obstacle is not None or self.is_recomputing:
            return
        if is_out_of_memory(error):
            self._obstacle = copy.copy(error)
        else:
            self.has_failed_on_share = True
            self._obstacle = CannotSplit(
                f"at {users_line()}, {self.work.function} fails on a share of the rows",
                "Avoid raising and catching that error in forward().",
                summarize(error),
            )

    def raise_obstacle(self) -> None:
        """Raise the first reason found why this call cannot be split, if there is one."""
        if self._obstacle is not None:
            raise copy.copy(self._obstacle)


def _makes_blank_memory(func: Callable[..., Any], tensors: Sequence[Tensor]) -> bool:
    """Tell whether a call makes a plain tensor that a C extension might fill from the weights, unseen."""
    name = traits_of(func).name
    return ("empty" in name or "zeros" in name) and not (name.endswith("_like") and type(tensors[0]) is Sharded)


def _answer(traits: Traits, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Answer a metadata query from the local tensor or from the wrapper, whichever it is about."""
    if traits.asks == "local":
        return func(*map(local_of, args), **kwargs)
    with without_function_modes() if Sharded in map(type, args) else nullcontext():
        return func(*args, **kwargs)
