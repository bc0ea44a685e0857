"""The caller's part in calling a function of the user's on plain shares.

The function is pickled anew for each call, with its tensors as inputs, so that nothing has to be watched for changes.
The caller runs the user's own object on its own rows, so that is where the function's writes land.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._batch.arguments import ITEMS, Axis
from .._batch.dims import Dims, stated_gathers
from .._batch.tree import SCALARS, flatten, is_branch, map_tensors, unflatten
from .._errors import CannotSplit, is_out_of_memory, summarize
from .._model.pickling import CallPickler, load_returned
from .._program.instructions import CallRowwise, Join
from .._program.rowwise import Caller, OwnCall, Rows, ShareReport, Unloadable, Writes
from .._program.whole_batch_layers import NeedsTracking
from .._sharding.collectives import current_communicator
from .._sharding.placement import Partition, Placement
from .._system.interrupts import is_from_a_handler
from .._torch.modules import BUFFER_TABLE
from .._torch.rng import RngState, advance
from .borrowing import as_aliases, needing_history
from .controller import Controller
from .joining import Builder, Joiner, Misfit
from .proxies import HANDLES
from .segments import Borrowed

_PICKLABLE = (
    "Keep locks, files and the like out of what it reaches, and make sure that a worker can import its modules."
)


class _CallPickler(CallPickler):
    """The pickler of a call, whose first operands are the tensors that are cut."""

    def __init__(self, cut: Sequence[Tensor], can_load: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self.tensors, self.indices = [*cut], {id(it): at for at, it in enumerate(cut)}
        self._can_load = can_load

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) is Rows:
            return tuple(obj)
        if isinstance(obj, Tensor) and id(obj) not in self.indices and not self._can_load(obj):
            if obj.requires_grad:
                raise TypeError(f"it reaches a tensor of layout {obj.layout} on {obj.device} that requires grad")
            return None
        return super().persistent_id(obj)


class CallOnShares:
    """One call of a function on each replica's own rows. The controller must be paused."""

    def __init__(
        self,
        controller: Controller,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        axes: Mapping[int, Axis],
        rows: Partition,
    ) -> None:
        """`axes` has the axis of each tensor, array and list among the arguments that is to be cut, by its `id`."""
        self._controller, self._function, self._args, self._kwargs = controller, function, args, kwargs
        self._axes, self._rows = axes, rows
        leaves, _ = flatten((args, kwargs), self._opens)
        self._cut = [it for it in leaves if isinstance(it, Tensor) and id(it) in axes]

    def _opens(self, value: object) -> bool:
        return id(value) not in self._axes and is_branch(value)

    def _arguments(
        self, tensors: Sequence[Tensor], cut_rows: Callable[[Rows], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments with other values for those that are cut. Any that holds none stays the user's own."""
        others = dict(zip(map(id, self._cut), tensors, strict=False))

        def cut(leaf: Any) -> Any:
            if id(leaf) not in self._axes or isinstance(leaf, Tensor):
                return others.get(id(leaf), leaf)
            return cut_rows(Rows(leaf, None if (axis := self._axes[id(leaf)]) == ITEMS else axis))

        def changed(argument: Any) -> Any:
            leaves, tree_spec = flatten(argument, self._opens)
            return unflatten(map(cut, leaves), tree_spec) if any(id(it) in self._axes for it in leaves) else argument

        return [*map(changed, self._args)], {name: changed(it) for name, it in self._kwargs.items()}

    def run(self, out_dims: Dims) -> Any:
        """Return the whole batch's result.

        Raise `CannotSplit` before anything has run if the function cannot be sent, and `Misfit` afterwards if the
        results do not fit together, or if with `verify=False` it was stopped before a change to a parameter.
        """
        controller, team = self._controller, self._controller.team
        pickled, self._modules, self._borrowed = self._pickle()
        controller.make_whole(self._borrowed)
        trained = [it for it in self._borrowed if it.requires_grad] if torch.is_grad_enabled() else []
        if (with_history := needing_history(trained)) is None:
            raise CannotSplit(
                "retain_grad(), or a profiler that records shapes, holds on to a computed weight that it reaches",
                "Give it a clone() of that weight, made inside forward.",
            )
        self._with_history = with_history
        placements = [Placement(self._axes[id(it)], self._rows) for it in self._cut]  # type: ignore[arg-type]
        misplaced = [
            it
            for it, at in zip(self._cut, placements, strict=True)
            if id(it) in HANDLES and HANDLES[id(it)].spec.placement != at
        ]
        copies = dict(zip(map(id, misplaced), controller.copies(misplaced), strict=True))
        written = list(filter(_may_be_written, self._borrowed))
        for tensor in written:  # Each replica needs its own copy of what the function may write, such as a buffer.
            controller.before_whole_edit(tensor, is_certain=False)
        controller.configure(fully=True)
        operands = controller.operands([copies.get(id(it), it) for it in self._cut], placements)
        private = {id(it): it.clone() for it in written if controller.weights.is_in_common(it.untyped_storage())}
        operands += controller.operands(
            [private.get(id(it), it) for it in self._borrowed], [None] * len(self._borrowed)
        )
        if torch.is_grad_enabled():
            controller.segment.has_users_code = True
            pairs = zip(self._borrowed, operands[len(self._cut) :], strict=True)
            controller.segment.borrowed += [
                Borrowed(it, register, id(it) in with_history)
                for it, register in pairs
                if it.requires_grad and it.is_leaf
            ]

        team.send_imports()
        seeds = RngState.capture(team.transport.device).digests()
        positions = [at for at, it in enumerate(self._borrowed, len(self._cut)) if _may_be_written(it)]
        grads = {at: it.grad for at, it in enumerate(self._borrowed, len(self._cut)) if isinstance(it, nn.Parameter)}
        self._gradients = {at: it for at, it in grads.items() if it is not None}
        parameters, numbers = {at: it is not None for at, it in grads.items()}, [it.number for it in operands]
        self._exposed = [it.untyped_storage() for it in (*self._cut, *written) if id(it) not in HANDLES]
        first, reports = self._call(
            CallRowwise(pickled, numbers, len(self._cut), positions, self._rows, seeds, parameters)
        )
        kept = team.claim(first)
        if controller.saving is not None:
            controller.hand_in_stash(first, True)
        if isinstance(reports, Unloadable):
            raise CannotSplit("it could not be unpickled in a worker", _PICKLABLE, reports.error)
        if drew := [it.drew for it in reports[1:]]:
            advance([*map(any, zip(*drew, strict=True))])
        result = self._join(kept.number, reports, out_dims)
        self._write(load_returned(reports[1].writes) if reports[0] is None and reports[1].writes else self._own_writes)
        return result

    def _call(self, instruction: CallRowwise) -> tuple[int, Any]:
        """Have the replicas call the function. What it has written before an error stays, as in the plain model."""
        team, self._own_writes = self._controller.team, Writes({}, {}, {}, {})
        caller = Caller(
            self._own_call,
            team.pool.monitor.end_loading,
            self._gradients,
            self._expose_gradients,
            self._own_writes.assigned,
        )
        try:
            return team.run(instruction, partial(team.replica.call_rowwise, own=caller), is_urgent=True)
        except Exception as error:
            writes = None
            if not team.launcher.caller_has_rows:
                with suppress(Exception):  # The workers may be gone, and the user's own error matters more.
                    _, writes = team.run(instruction._replace(pickled=b"", operands=()), is_urgent=True)
            if isinstance(error, NeedsTracking):
                raise Misfit(*error.args) from None
            self._write(writes or self._own_writes)
            raise
        finally:
            for storage in self._exposed:
                self._controller.inputs.before_edit(storage)

    def _expose_gradients(self) -> None:
        for storage in (it.untyped_storage() for it in self._gradients.values() if not it.is_sparse):
            self._exposed.append(storage)
            if self._controller.journal is not None:
                self._controller.journal.note_edit(storage, is_certain=False)

    def _write(self, writes: Writes) -> None:
        """Make those writes to the user's objects that the function could not make itself."""
        operands, device = [*self._cut, *self._borrowed], self._controller.team.launcher.model_device
        for key, value in writes.stored.items():
            self._store(*key, map_tensors(lambda it: it.to(device), value))
        for position, value in writes.edited.items():
            if position >= len(self._cut) and _may_be_written(operands[position]):
                operands[position].data.copy_(value)
        for position, value in writes.edited_gradients.items():
            self._gradients[position].detach().copy_(value)
        for position, gradient in writes.assigned.items():
            if gradient is not None and gradient is not self._gradients.get(position):
                gradient = gradient.detach().to(operands[position].device)
            operands[position].grad = gradient

    def _store(self, position: int, name: str, value: Any) -> None:
        attributes = vars(self._modules[position])
        (attributes[BUFFER_TABLE] if name in attributes[BUFFER_TABLE] else attributes)[name] = value

    def _pickle(self) -> tuple[bytes, list[nn.Module], list[Tensor]]:
        markers = [torch.empty(0, device="cpu") for _ in self._cut]
        pickler, modules = _CallPickler(markers, self._controller.inputs.can_load), list[nn.Module]()
        try:
            pickler.dump((self._function, *self._arguments(markers, lambda rows: rows)))
            modules = [it for it in pickler.objects.values() if isinstance(it, nn.Module)]
            tensors = enumerate([*self._cut, *pickler.tensors[len(markers) :]])
            attributes = {
                at: own for at, it in tensors if (own := {k: v for k, v in vars(it).items() if not k.startswith("__")})
            }
            pickler.dump(([*modules], attributes))
        except Exception as error:
            if is_out_of_memory(error) or is_from_a_handler(error):
                raise
            raise CannotSplit("it cannot be pickled for the workers", _PICKLABLE, summarize(error)) from None
        return pickler.file.getvalue(), modules, pickler.tensors[len(markers) :]

    @contextmanager
    def _own_call(self, operands: list[Tensor]) -> Iterator[OwnCall]:
        count = len(self._cut)
        for own, tensor in zip(operands, self._cut, strict=False):
            vars(own).update({name: it for name, it in vars(tensor).items() if not name.startswith("__")})
        pairs = [pair for pair in zip(self._borrowed, operands[count:], strict=True) if pair[1].requires_grad]
        for operand in operands:
            if operand.requires_grad:
                operand.register_hook(_refuse_stray_gradient)
        operands[count:] = self._borrowed
        with as_aliases(pairs, self._with_history):
            yield OwnCall(
                self._function, *self._arguments(operands[:count], lambda rows: rows.of(self._rows, 0)), self._modules
            )

    def _join(self, kept: int, reports: Sequence[ShareReport | None], out_dims: Dims) -> Any:
        controller, operands = self._controller, [*self._cut, *self._borrowed]
        given = [it for it in reports if it is not None]
        axis = next((it for it in self._axes.values() if isinstance(it, int)), 0)
        joiner = Joiner(reports, self._rows, operands, axis)
        build = joiner.plan([it.output for it in given], stated_gathers(out_dims, given[0].output, ()))
        stored: dict[tuple[int, str], Builder] = {}
        for key, value in given[0].stored.items():
            with suppress(Misfit, KeyError):  # It then stays what the caller's own share has made it.
                values = [value if type(value) in SCALARS else it.stored[key] for it in given]
                stored[key] = joiner.plan(values, {(): None} if type(value) in SCALARS else {}, is_state=True)
        edited = self._edits(joiner, given, has_own_rows=reports[0] is not None)

        first, _ = controller.team.run(Join(kept, [*joiner.joinings]), is_urgent=True)
        tensors = controller.take_results([controller.team.claim(first + at) for at in range(len(joiner.joinings))])
        controller.work.divided += self._operations([*self._cut, *tensors])
        for key, builder in stored.items():
            self._store(*key, builder(tensors))
        with controller.following():
            for position, builder in edited.items():
                target = operands[position]
                (target if position < len(self._cut) else target.data).copy_(builder(tensors))
            return build(tensors)

    def _edits(self, joiner: Joiner, reports: Sequence[ShareReport], has_own_rows: bool) -> dict[int, Builder]:
        """Return how to get the new values of the operands that the function has edited, unless the caller has them."""
        edits = {}
        for position in {position for it in reports for position in it.edited}:
            tensor = [*self._cut, *self._borrowed][position]
            if position < len(self._cut):
                edits[position] = joiner.tensor([it.cut[position] for it in reports], self._axes[id(tensor)])
            elif isinstance(tensor, nn.Parameter):
                raise RuntimeError(
                    "A rowwise function has edited a parameter in place, in every replica. "
                    "Make that edit outside the function, or leave out rowwise or verify=False."
                )
            elif not has_own_rows and position in reports[0].edited:
                edits[position] = joiner.first(reports[0].edited[position])
        return edits

    def _operations(self, tensors: Sequence[Tensor]) -> int:
        """Estimate the work, which cannot be counted: each weight is applied to each vector of the first input."""
        weights = sum(it.numel() for it in self._borrowed if isinstance(it, nn.Parameter))
        vectors = tensors[0].shape[:-1].numel() if tensors else 0
        return max((it.shape.numel() for it in tensors), default=0) + 2 * weights * vectors


def _may_be_written(tensor: Tensor) -> bool:
    return not (isinstance(tensor, nn.Parameter) or tensor.requires_grad)


def _refuse_stray_gradient(_: Tensor) -> None:
    if current_communicator() is None:
        raise RuntimeError(
            "A gradient has flowed into a tensor that a rowwise function has left in a list, a closure or a global. "
            "That tensor has only one share's rows. Return it, or store it in an attribute of a module."
        )
