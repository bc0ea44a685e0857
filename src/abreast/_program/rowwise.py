"""A `rowwise` function is the only code of the user's that workers run. Each replica calls it on plain shares.

The caller reads every replica's report of its result, and then tells them how to join the tensors in it.
"""

import io
import pickle
import threading
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._batch.tree import SCALARS, flatten, map_tensors
from .._errors import is_out_of_memory, summarize
from .._integrations.transformers import register_outputs
from .._model.pickling import ReturnPickler, load_returned
from .._sharding.collectives import Communicator, communicating_through
from .._sharding.placement import Partition
from .._sharding.steps.dry_runs import without_computing
from .._sharding.tensor import Sharded, local_of
from .._sharding.tracker import Tracker
from .._torch.autograd import gradient_hooks
from .._torch.compilers import never_compile, stance
from .._torch.modes import without_function_modes
from .._torch.modules import BUFFER_TABLE
from .._torch.rng import seed_all, used_since
from .._torch.storage import contents_of
from .._torch.tensors import versions
from .._transport.peers import TO_CALLER, WithoutCaller
from .instructions import CallRowwise, Joining
from .whole_batch_layers import WholeBatchLayers, keep_fused


class Rows(NamedTuple):
    """An array or a list among a function's arguments, of which each replica takes its own rows."""

    value: Any
    axis: int | None
    """The axis of the rows, or `None` for a list."""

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
    """Called when the workers' imports are over."""
    gradients: dict[int, Tensor]
    """The gradients of the user's parameters that have one, by position."""
    on_gradients_read: Callable[[], None]
    assigned: dict[int, Tensor | None]
    """Filled with what the function assigns to the parameters' `.grad`."""


class Writes(NamedTuple):
    """What a function has written in the first replica, by value, for a caller without rows."""

    stored: dict[tuple[int, str], Any]
    edited: dict[int, Tensor]
    edited_gradients: dict[int, Tensor]
    assigned: dict[int, Tensor | None]


class Returned(NamedTuple):
    """A description of one tensor in a replica's result."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    is_on_host: bool
    """Whether the tensor is on the CPU, while the replica is on a GPU."""
    operand: int | None
    """The tensor's position among the operands, if it is one."""
    checksum: int | None = None
    """The checksum of the tensor's values, unless it has an axis that is as long as the share."""
    upstream: tuple[int, ...] = ()
    """For a caller without rows, the positions of the other tensors in the result that it was computed from."""

    @classmethod
    def of(cls, tensor: Tensor, is_on_host: bool, operand: int | None) -> "Returned":
        strides = () if tensor.layout != torch.strided or tensor.is_contiguous() else tensor.stride()
        return cls(tuple(tensor.shape), strides, tensor.dtype, tensor.requires_grad, is_on_host, operand)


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
    parts: list[tuple[Tensor, Returned]]
    writes: bytes
    """For a caller without rows, the pickled `Writes` to gradients, if there are any."""


class Unloadable(NamedTuple):
    """The report of a worker that could not unpickle the function."""

    error: str


class _Gradients:
    """The gradients of the user's parameters, which a function gets as `.grad` in the place of its operands' own.

    They are sent only if a replica reads one. To learn that, each meets the others once: at its first read, or at the
    end of the function.
    """

    def __init__(self, instruction: CallRowwise, communicator: Communicator, caller: Caller | None) -> None:
        self._parameters: dict[int, Tensor] = {}
        self.assigned = {} if caller is None else caller.assigned
        self._given, self._pickled = {} if caller is None else caller.gradients, b""
        self._exist, self._must_meet = instruction.parameters, any(instruction.parameters.values())
        self._communicator, self._caller = communicator, caller

    def read(self, position: int) -> Tensor | None:
        if position in self.assigned or not self._exist[position]:
            return self.assigned.get(position)
        self.meet(is_reading=True)
        return self._given[position]

    def meet(self, is_reading: bool = False) -> None:
        must_meet, self._must_meet, exchange = self._must_meet, False, self._communicator.exchange
        if must_meet and any(exchange("rowwise reads .grad", b"1" * is_reading, is_counted=False)):
            with without_function_modes(), torch.inference_mode(False):
                self._pickled = exchange("rowwise .grad", _by_value(self._given) if self._caller else b"")[0]
                if self._caller is not None:
                    self._caller.on_gradients_read()
                elif is_reading:
                    sent = load_returned(self._pickled)
                    self._given = {at: it.to(self._parameters[at].device) for at, it in sent.items()}

    def edited(self) -> dict[int, Tensor]:
        """Return those that a worker has edited in place."""
        sent = load_returned(self._pickled) if self._given else {}
        return {at: it for at, it in self._given.items() if not torch.equal(it.cpu().to_dense(), sent[at].to_dense())}

    @contextmanager
    def shown_by(self, parameters: dict[int, Tensor]) -> Iterator[None]:
        """Divert `.grad` of the operands that are parameters. Autograd's own use of it does not pass through Python."""
        self._parameters = parameters
        if not parameters:
            yield
            return
        shown = {(threading.get_ident(), id(it)): (self, at) for at, it in parameters.items()}
        try:
            with _diverting:
                _shown.update(shown)
                nn.Parameter.grad = _DIVERTED  # type: ignore[assignment]
            yield
        finally:
            with _diverting:
                for key in shown:
                    _shown.pop(key, None)
                if not _shown and "grad" in vars(nn.Parameter):
                    del nn.Parameter.grad


@partial(never_compile, nor_its_callees=True)
def _get_gradient(parameter: Tensor) -> Any:
    # The compiler looks at every parameter's, and not in all replicas at once.
    if torch.compiler.is_compiling() or (shown := _shown.get((threading.get_ident(), id(parameter)))) is None:
        return _GRAD.__get__(parameter)
    return shown[0].read(shown[1])


@partial(never_compile, nor_its_callees=True)
def _set_gradient(parameter: Tensor, gradient: Tensor | None = None) -> None:
    if (shown := _shown.get((threading.get_ident(), id(parameter)))) is None:
        _GRAD.__set__(parameter, gradient)
    else:
        shown[0].assigned[shown[1]] = gradient


_GRAD: Any = Tensor.grad
_DIVERTED, _diverting = property(_get_gradient, _set_gradient, _set_gradient), threading.Lock()
_shown: dict[tuple[int, int], tuple[_Gradients, int]] = {}
"""By thread and `id`, the parameters of the functions that are running, each with its position."""
_unreported: list[Callable[[], Writes]] = []
"""In the first replica of a caller without rows, the writes of a call that has not succeeded. The caller will ask."""


def _by_value(value: Any) -> bytes:
    return ReturnPickler().dumps(map_tensors(lambda it: it.detach().to("cpu", copy=True), value))


def call(
    instruction: CallRowwise, operands: list[Tensor], tracker: Tracker, caller: Caller | None
) -> tuple[Any, list[Tensor]]:
    """Call the function. Return, in the caller, all `ShareReport`s or one `Unloadable`, and this rank's tensors."""
    communicator, rank, complaint = tracker.communicator, tracker.rank, ""
    if not instruction.pickled:
        writes = _by_value(_unreported.pop()()) if _unreported else b""
        pickled = communicator.exchange(TO_CALLER + "writes", writes, is_counted=False)[1]
        return load_returned(pickled) if pickled and not rank else None, []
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
    gradients = _Gradients(instruction, communicator, caller)
    if rank in tracker.ranks:
        with nullcontext(own) if caller is None else caller.own_call(operands) as own:
            report, tensors = _run(instruction, own, operands, tracker, gradients)
        if rank:
            pickled = _Reporter(tensors).dumps(report)
    gradients.meet()
    others = communicator.exchange(TO_CALLER + "rowwise", pickled, is_counted=False)[1:]
    _unreported.clear()
    return None if rank else [report, *map(_load_report, others)], tensors


def _run(
    instruction: CallRowwise, own: OwnCall, operands: list[Tensor], tracker: Tracker, gradients: _Gradients
) -> tuple[ShareReport, list[Tensor]]:
    rank, device = tracker.rank, next((it.device for it in operands if not it.is_cpu), torch.device("cpu"))
    tables = [(at, it) for at, module in enumerate(own.modules) for it in (vars(module), vars(module)[BUFFER_TABLE])]
    before, counts = [dict(table.items()) for _, table in tables], versions(operands)
    # A caller without rows has run nothing, so it must hear of writes that count no version too, as BatchNorm's.
    reports_writes = rank == tracker.ranks.start > 0
    copies = {at: operands[at].clone() for at in instruction.written if reports_writes}

    def written() -> Writes:
        stored = {
            (at, name): value
            for (at, table), old in zip(tables, before, strict=True)
            for name, value in table.items()
            if value is not old.get(name)
            and not isinstance(value, nn.Module)
            and (_tensors_of(value) or (reports_writes and type(value) in SCALARS))
        }
        edited = {
            at: operand
            for at, (operand, now, count) in enumerate(zip(operands, versions(operands), counts, strict=True))
            if now != count or (at in copies and not torch.equal(operand, copies[at]))
        }
        return Writes(stored, edited, *((gradients.edited(), gradients.assigned) if reports_writes else ({}, {})))

    _unreported[:] = [written] if reports_writes else []
    if rank:
        seed_all(instruction.seeds, rank, device)
    parameters = {at: operands[at] for at in instruction.parameters}
    with gradients.shown_by(parameters), _among_replicas(tracker, parameters.values()):
        output = own.function(*own.args, **own.kwargs)
    drew = used_since(instruction.seeds, rank, device) if rank else ()

    stored, edited, edited_gradients, assigned = written()
    writes = _by_value(Writes({}, {}, edited_gradients, assigned)) if edited_gradients or assigned else b""
    cut = operands[: instruction.shares]
    tensors = _tensors_of((output, stored, edited, cut))
    # An operand that has been given a hook must stay on the tape. The caller's all have one of ours.
    places = {id(it): at for at, it in enumerate(operands) if not (rank and gradient_hooks(it))}
    share = instruction.rows.count(rank)
    parts = [(it, Returned.of(it, it.device != device, places.get(id(it)))) for it in tensors]
    if stored or tracker.division.is_rowwise:  # Only then is the way to join a tensor left to a guess.
        parts = [(it, part if share in it.shape else part._replace(checksum=_checksum(it))) for it, part in parts]
    if reports_writes:
        parts = [(it, part._replace(upstream=at)) for (it, part), at in zip(parts, _upstream(tensors), strict=True)]
    return ShareReport(output, stored, edited, cut, drew, parts, writes), tensors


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


def _checksum(tensor: Tensor) -> int | None:
    if not tensor.ndim and tensor.is_floating_point():  # The mean of equal numbers is right too, and needs no wait.
        return None
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return zlib.crc32(contents_of(dense.untyped_storage())) if dense.numel() else 0


@contextmanager
def _among_replicas(tracker: Tracker, parameters: Collection[Tensor] = ()) -> Iterator[None]:
    """Let `all_sum`, `all_gather` and, in the model's own `forward`, BatchNorm and losses reach the other shares."""
    communicator = tracker.communicator
    if tracker.ranks.start:
        communicator = Communicator(WithoutCaller(communicator.peers))
    with ExitStack() as stack:
        stack.enter_context(communicating_through(communicator))
        if tracker.division.is_rowwise:
            stack.enter_context(stance("force_eager"))  # The compiler cannot trace those exchanges.
            stack.enter_context(WholeBatchLayers(communicator, parameters))
        yield


def in_backward(tracker: Tracker) -> AbstractContextManager[None]:
    """Return the context for a backward pass that may run a function's hooks, or a checkpoint within it."""
    return _among_replicas(tracker) if tracker.rank in tracker.ranks else nullcontext()


class _Loader(pickle.Unpickler):
    """The unpickler of a call, which puts in one replica's operands and rows."""

    def __init__(self, instruction: CallRowwise, operands: list[Tensor], rank: int) -> None:
        super().__init__(io.BytesIO(instruction.pickled))
        self._operands, self._rows, self._rank = operands, instruction.rows, rank
        for position in instruction.parameters:
            operands[position].__class__ = nn.Parameter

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
