"""A `rowwise` function is the only code of the user's that workers run. Each replica calls it on plain shares.

The caller reads every replica's report of its result, and then tells them how to join the tensors in it.
"""

import io
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._batch.tree import SCALARS, flatten
from .._errors import is_out_of_memory, summarize
from .._integrations.transformers import register_outputs
from .._model.pickling import ReturnPickler, load_returned
from .._sharding.collectives import Communicator, communicating_through
from .._sharding.placement import Partition
from .._sharding.steps.dry_runs import without_computing
from .._sharding.tensor import Sharded, local_of
from .._sharding.tracker import Tracker
from .._torch.compilers import stance
from .._torch.private import BUFFER_TABLE, gradient_hooks, versions
from .._torch.rng import seed_all, used_since
from .._torch.storage import contents_of
from .._transport.peers import TO_CALLER, WithoutCaller
from .instructions import CallRowwise, Joining
from .whole_batch_layers import WholeBatchLayers, keep_fused


class Rows(NamedTuple):
    """An array or a list among a function's arguments, of which each replica takes its own rows."""

    value: Any
    axis: int | None
    """It is `None` for a list."""

    def of(self, rows: Partition, rank: int) -> Any:
        indices = rows.indices(rank).numpy()
        if self.axis is None:
            return type(self.value)(self.value[index] for index in indices.tolist())
        return self.value.take(indices, self.axis)


class OwnCall(NamedTuple):
    """A replica's own call of a function."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    modules: Sequence[nn.Module]
    """The modules that the function reaches, in the same order in every replica."""


class Caller(NamedTuple):
    """What only the caller's replica is given."""

    own_call: Callable[[list[Tensor]], AbstractContextManager[OwnCall]]
    """Given the operands, it yields a call of the user's very objects, and puts those among the operands."""
    on_loaded: Callable[[], None]
    """It is called when the workers' imports are over."""


class Part(NamedTuple):
    """A description of one tensor in a replica's result."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    is_on_host: bool
    """Whether it is on the CPU, while the replica is on a GPU."""
    operand: int | None
    """Its position among the operands, if it is one."""
    checksum: int | None
    """That of its values, unless it has an axis that is as long as the share."""
    upstream: tuple[int, ...] = ()
    """For a caller without rows, the positions of the other tensors in the result that it was computed from."""


class ShareReport(NamedTuple):
    """What a function has done in one replica. Each tensor in it is a meta tensor that stands for one of `parts`."""

    output: Any
    stored: dict[tuple[int, str], Any]
    """The tensors that it has put into attributes of modules, by the module's position and the attribute's name."""
    edited: dict[int, Tensor]
    """The operands that it has edited, by their positions."""
    cut: list[Tensor]
    """The operands that are shares. They come first."""
    drew: tuple[bool, ...]
    parts: list[tuple[Tensor, Part]]


class Unloadable(NamedTuple):
    """The report of a worker that could not unpickle the function."""

    error: str


def call(
    instruction: CallRowwise, operands: list[Tensor], tracker: Tracker, caller: Caller | None
) -> tuple[Any, list[Tensor]]:
    """Call the function. Return, in the caller, all `ShareReport`s or one `Unloadable`, and this rank's tensors."""
    communicator, rank, complaint = tracker.communicator, tracker.rank, ""
    if caller is None:
        try:
            own = _Loader(instruction, operands, rank).load()
            register_outputs(own.modules)
            keep_fused(own.modules)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            complaint = summarize(error)
    complaints = communicator.exchange("rowwise loaded", complaint.encode(), is_counted=False)
    if caller is not None:
        caller.on_loaded()
    if any(complaints):
        return Unloadable(next(filter(None, complaints)).decode()), []

    report, tensors, pickled = None, list[Tensor](), b""
    if rank in tracker.ranks:
        with nullcontext(own) if caller is None else caller.own_call(operands) as own:
            report, tensors = _run(instruction, own, operands, tracker)
        if rank:
            pickled = _Reporter(tensors).dumps(report)
    others = communicator.exchange(TO_CALLER + "rowwise", pickled, is_counted=False)[1:]
    return None if rank else [report, *map(_load_report, others)], tensors


def _run(
    instruction: CallRowwise, own: OwnCall, operands: list[Tensor], tracker: Tracker
) -> tuple[ShareReport, list[Tensor]]:
    rank, device = tracker.rank, next((it.device for it in operands if not it.is_cpu), torch.device("cpu"))
    tables = [(at, it) for at, module in enumerate(own.modules) for it in (vars(module), vars(module)[BUFFER_TABLE])]
    before, counts = [dict(table.items()) for _, table in tables], versions(operands)
    # A caller without rows has run nothing, so it must hear of writes that count no version too, as BatchNorm's.
    stands_in = rank == tracker.ranks.start > 0
    copies = {at: operands[at].clone() for at in instruction.written if stands_in}
    if rank:
        seed_all(instruction.seeds, rank, device)
    with _among_replicas(tracker):
        output = own.function(*own.args, **own.kwargs)
    drew = used_since(instruction.seeds, rank, device) if rank else ()

    stored = {
        (at, name): value
        for (at, table), old in zip(tables, before, strict=True)
        for name, value in table.items()
        if value is not old.get(name)
        and not isinstance(value, nn.Module)
        and (_tensors_of(value) or (stands_in and type(value) in SCALARS))
    }
    edited = {
        at: operand
        for at, (operand, now, count) in enumerate(zip(operands, versions(operands), counts, strict=True))
        if now != count or (at in copies and not torch.equal(operand, copies[at]))
    }
    cut = operands[: instruction.shares]
    tensors = _tensors_of((output, stored, edited, cut))
    # An operand that has been given a hook must stay on the tape. The caller's all have one of ours.
    places = {id(it): at for at, it in enumerate(operands) if not (rank and gradient_hooks(it))}
    share = instruction.rows.count(rank)
    parts = [
        (
            it,
            Part(
                tuple(it.shape),
                _strides_of(it),
                it.dtype,
                it.requires_grad,
                it.device != device,
                places.get(id(it)),
                None,
            ),
        )
        for it in tensors
    ]
    if stored or tracker.division.is_rowwise:  # Only then is the way to join a tensor left to a guess.
        parts = [(it, part if share in it.shape else part._replace(checksum=_checksum(it))) for it, part in parts]
    if stands_in:
        parts = [(it, part._replace(upstream=at)) for (it, part), at in zip(parts, _upstream(tensors), strict=True)]
    return ShareReport(output, stored, edited, cut, drew, parts), tensors


def _upstream(tensors: Sequence[Tensor]) -> Iterator[tuple[int, ...]]:
    """Yield, for each tensor, the positions of the nearest others behind it on the tape."""
    positions = {(it.grad_fn, it.output_nr): at for at, it in enumerate(tensors) if it.grad_fn is not None}
    for tensor in tensors:
        edges: list[Any] = [*tensor.grad_fn.next_functions] if tensor.grad_fn is not None else []
        seen = set()
        while edges:
            if (edge := edges.pop()) not in seen and edge[0] is not None:
                seen.add(edge)
                edges += () if edge in positions else edge[0].next_functions
        yield tuple(sorted(positions[edge] for edge in seen if edge in positions))


def _tensors_of(value: Any) -> list[Tensor]:
    return [] if type(value) in SCALARS else [leaf for leaf in flatten(value)[0] if isinstance(leaf, Tensor)]


def _strides_of(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.layout != torch.strided or tensor.is_contiguous() else tensor.stride()


def _checksum(tensor: Tensor) -> int | None:
    if not tensor.ndim and tensor.is_floating_point():  # The mean of equal numbers is right too, and needs no wait.
        return None
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return zlib.crc32(contents_of(dense.untyped_storage())) if dense.numel() else 0


@contextmanager
def _among_replicas(tracker: Tracker) -> Iterator[None]:
    """Let `all_sum`, `all_gather` and, in the model's own `forward`, BatchNorm and losses reach the other shares."""
    communicator = tracker.communicator
    if tracker.ranks.start:
        communicator = Communicator(WithoutCaller(communicator.peers))
    with ExitStack() as stack:
        stack.enter_context(communicating_through(communicator))
        if tracker.division.is_rowwise:
            stack.enter_context(stance("force_eager"))  # The compiler cannot trace those exchanges.
            stack.enter_context(WholeBatchLayers(communicator))
        yield


def in_backward(tracker: Tracker) -> AbstractContextManager[None]:
    """Return the context for a backward pass that may run a function's hooks, or a checkpoint within it."""
    return _among_replicas(tracker) if tracker.rank in tracker.ranks else nullcontext()


class _Loader(pickle.Unpickler):
    """The unpickler of a call, which puts in one replica's operands and rows."""

    def __init__(self, instruction: CallRowwise, operands: list[Tensor], rank: int) -> None:
        super().__init__(io.BytesIO(instruction.pickled))
        self._operands, self._rows, self._rank = operands, instruction.rows, rank

    def persistent_load(self, key: Any) -> Any:
        if type(key) is tuple:
            return Rows(*key).of(self._rows, self._rank)
        return self._operands[key]

    def load(self) -> OwnCall:
        (function, args, kwargs), (modules, attributes) = super().load(), super().load()
        for position, own in attributes.items():
            vars(self._operands[position]).update(own)
        return OwnCall(function, args, kwargs, modules)


class _Reporter(ReturnPickler):
    """The pickler of a report, which leaves the tensors behind."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._positions = {id(tensor): position for position, tensor in enumerate(tensors)}

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, Tensor):
            return None
        if id(obj) not in self._positions:
            raise TypeError("A rowwise function has returned a tensor inside an object that abreast cannot open.")
        return self._positions[id(obj)], tuple(obj.shape), obj.dtype


def _load_report(pickled: bytes) -> ShareReport:
    tensors: dict[int, Tensor] = {}

    def meta_tensor(key: tuple[int, tuple[int, ...], torch.dtype]) -> Tensor:
        return tensors.setdefault(key[0], torch.empty(key[1], dtype=key[2], device="meta"))

    report: ShareReport = load_returned(pickled, meta_tensor)
    return report


def join(
    joinings: Sequence[Joining],
    operands: list[Tensor],
    tensors: list[Tensor],
    communicator: Communicator,
    device: torch.device,
) -> list[Tensor]:
    """Return the tensors of the whole batch. In a caller without rows, they depend on each other as the others' do."""
    sharded = {it.positions[1]: at for at, it in enumerate(joinings) if it.placement is not None}
    upstream = {at: [sharded[it] for it in joining.upstream if it in sharded] for at, joining in enumerate(joinings)}
    joined: dict[int, Tensor] = {}
    for at in TopologicalSorter(upstream).static_order():
        earlier = [local_of(joined[it]) for it in upstream[at] if not communicator.rank]
        joined[at] = _join(joinings[at], operands + earlier, tensors, communicator, device)
    return [joined[at] for at in range(len(joinings))]


def _join(
    joining: Joining, operands: list[Tensor], tensors: list[Tensor], communicator: Communicator, device: torch.device
) -> Tensor:
    """Return one tensor of the whole batch: sharded, or replicated if it is a sum."""
    rank, placement = communicator.rank, joining.placement
    if (position := joining.positions[rank]) is not None:
        own = tensors[position].as_subclass(Tensor) if type(tensors[position]) is not Tensor else tensors[position]
        own = own.to(joining.dtype)
        if joining.requires_grad and not own.requires_grad:
            own = own + without_computing(operands, [joining], [()], own.device)[0]
    else:
        shape = joining.shape if placement is None else placement.local_shape(joining.shape, rank)
        (own,) = without_computing(operands, [joining], [shape], torch.device("cpu") if joining.is_on_host else device)
    if placement is None:
        return communicator.all_reduce(
            "rowwise", own if (weight := joining.weights[rank]) == 1 else _scaled(own, weight)
        )
    # A result that is an operand or a view must not share its place on the tape, or memory that the caller keeps.
    return Sharded.around(
        own.clone() if any(own.untyped_storage() is it.untyped_storage() for it in operands) else own,
        joining.shape,
        placement,
        joining.like if len(joining.like) == len(joining.shape) else (),
    )


def _scaled(tensor: Tensor, weight: float) -> Tensor:
    """A weight of zero must also silence an infinity."""
    return tensor * weight if weight else tensor.masked_fill(tensor.new_ones((), dtype=torch.bool), 0)
