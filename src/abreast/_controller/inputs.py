"""Inputs are found by use: any ordinary tensor that a split operation needs is brought to the replicas then.

It makes no difference whether that is a parameter, an argument, a global or something that the call has computed.
"""

import weakref
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor, UntypedStorage

from .._errors import is_from_users_code
from .._program.instructions import STASH, Enter, Load, MakeLeaf
from .._sharding.placement import Placement
from .._sharding.tensor import Spec
from .._system.lifetimes import WeakIdentitySet
from .._torch.phases import phase
from .._torch.storage import dense_copy, dense_strides, is_plain
from .._torch.swapping import hidden_from_shape_profiler
from .._torch.tensors import is_view, version_of
from .segments import Input, Segment
from .team import Register, Team
from .weights import Resident, Weights

_MOST_UNREAD_BYTES = 64 << 20
_HOST = torch.device("cpu")


class Origin:
    """The call that has made some views of an ordinary tensor with rows."""

    def __init__(self, parent: Tensor, template: Register) -> None:
        self.parent, self.template = parent, template
        self.taken_of: _Loaded | None = None
        self.views: list[Register] = []
        """The replicas' views of that copy of the parent."""


class Hint(weakref.ref[Tensor]):
    """The spec with which an ordinary tensor that has rows is to be sharded when it is used."""

    __slots__ = ("origin", "position", "spec")

    spec: Spec
    origin: Origin | None
    position: int


class _Loaded(weakref.ref[Tensor]):
    """What the replicas have of one ordinary tensor."""

    __slots__ = ("copies", "on_tape", "resident", "segment", "storage", "version")

    storage: int
    version: int
    resident: Resident | None
    copies: dict[Placement | None, Register]
    segment: Segment | None
    on_tape: dict[Placement | None, Register]
    """The registers through which that segment's tape leads to it."""


class _LastView(weakref.ref[UntypedStorage]):
    """The copies of the view of some memory that was loaded last. Layers often take the same one, each for itself."""

    __slots__ = ("copies", "layout")

    copies: dict[Placement | None, Register]
    layout: tuple[object, ...]


def take_views(team: Team, template: Register, parent: Register) -> list[Register]:
    """Have the replicas call a view function."""
    first, _ = team.run((template.number, [parent.number], 0))
    return list(map(team.claim, takewhile(team.replica.registers.__contains__, range(first, first + STASH))))


class Inputs:
    """The ordinary tensors of one call, as far as the replicas have them or know how they are divided."""

    def __init__(self, team: Team, weights: Weights) -> None:
        self.hints: dict[int, Hint] = {}
        self._team, self._weights = team, weights
        self._devices = (_HOST, team.transport.device)
        self._loaded: dict[int, _Loaded] = {}
        self._by_storage = defaultdict[int, set[int]](set)
        self._last_views: dict[int, _LastView] = {}
        self._exposed = WeakIdentitySet[UntypedStorage]()

    def hint(self, tensor: Tensor, placement: Placement | None) -> None:
        """Have a tensor sharded so when it is used."""
        if placement is not None and self.can_load(tensor):
            self.set_hint(tensor, Spec.of(tensor.shape, tensor.stride(), tensor, placement))

    def set_hint(self, tensor: Tensor, spec: Spec, origin: Origin | None = None, position: int = 0) -> None:
        self.hints[id(tensor)] = hint = Hint(tensor, partial(self.hints.pop, id(tensor)))
        hint.spec, hint.origin, hint.position = spec, origin, position

    def placement_of(self, tensor: Tensor) -> Placement | None:
        return None if (hint := self.hints.get(id(tensor))) is None else hint.spec.placement

    def check_hint(self, tensor: Tensor) -> None:
        """Drop a tensor's hint if an edit has changed what it describes."""
        if (hint := self.hints.get(id(tensor))) is not None:
            spec, hint.origin = hint.spec, None
            if Spec.of(tensor.shape, tensor.stride(), tensor, spec.placement) is not spec:
                del self.hints[id(tensor)]

    def can_load(self, tensor: Tensor) -> bool:
        return (
            id(tensor) in self._weights.at_hand
            or id(tensor) in self.hints
            or id(tensor) in self._loaded
            or (is_plain(tensor) and tensor.device in self._devices)
        )

    def register(self, tensor: Tensor, placement: Placement | None, segment: Segment | None) -> Register:
        """Return the register in which the replicas have a tensor. Given a segment, its gradient flows back to it."""
        if placement is None and (weight := self._weights.at_hand.get(id(tensor))) is not None:
            if segment is None:
                return weight.data
            if not tensor.requires_grad:
                segment.constants.add(weight.storage)
                return weight.data
            if (input := weight.input) is not None and input.source is tensor:
                segment.inputs[weight.leaf_key] = input
                segment.storages.add(weight.storage)
                return input.register
        hint = self.hints.get(id(tensor))
        if hint is not None and hint.origin is not None and (segment is None or not tensor.requires_grad):
            parent = self._loaded.get(id(hint.origin.parent))
            is_current = parent is not None and parent is hint.origin.taken_of and parent.version == version_of(tensor)
            if is_current and hint.spec.placement == placement:
                return hint.origin.views[hint.position]
        loaded = self._loaded.get(id(tensor))
        if loaded is None or (loaded.resident is None and loaded.version != version_of(tensor)):
            loaded = self._admit(tensor)
        if segment is not None and loaded.resident is not None:
            segment.constants.add(loaded.storage)
        if segment is None or not tensor.requires_grad:
            return loaded.copies.get(placement) or self._copy(tensor, loaded, placement)
        if loaded.segment is not segment:
            loaded.segment, loaded.on_tape = segment, {}
        return loaded.on_tape.get(placement) or self._put_on_tape(tensor, loaded, placement, segment)

    def _admit(self, tensor: Tensor) -> _Loaded:
        key, storage = id(tensor), tensor.untyped_storage()
        loaded = _Loaded(tensor, partial(self._loaded.pop, key))
        loaded.storage, loaded.segment, loaded.copies = id(storage), None, {}
        loaded.resident = resident = self._weights.resident(tensor, storage)
        if resident is not None:
            loaded.copies[None] = resident.data
        else:
            loaded.version = version_of(tensor)
        if resident is not None or self._is_steady(storage):
            self._loaded[key] = loaded
            self._by_storage[id(storage)].add(key)
            if resident is None and is_view(tensor):
                loaded.copies = self._copies_of_view(tensor, storage, loaded.version)
        return loaded

    def _copies_of_view(self, view: Tensor, storage: UntypedStorage, version: int) -> dict[Placement | None, Register]:
        layout = version, view.dtype, view.shape, view.stride(), view.storage_offset(), view.is_conj(), view.is_neg()
        if (last := self._last_views.get(id(storage))) is None or last.layout != layout:
            last = self._last_views[id(storage)] = _LastView(storage, partial(self._last_views.pop, id(storage)))
            last.layout, last.copies = layout, {}
        return last.copies

    def _copy(self, tensor: Tensor, loaded: _Loaded, placement: Placement | None) -> Register:
        if (register := self._view_of_parent(tensor, placement)) is None:
            register = self._send(tensor, placement)
        loaded.copies[placement] = register
        return register

    def _view_of_parent(self, tensor: Tensor, placement: Placement | None) -> Register | None:
        """A loop over an argument's time steps would otherwise send each by itself."""
        hint = self.hints.get(id(tensor))
        if hint is None or (origin := hint.origin) is None or hint.spec.placement != placement:
            return None
        of_parent = self.hints.get(id(origin.parent))
        if of_parent is None or origin.parent.untyped_storage() is not tensor.untyped_storage():
            return None
        if not self._is_steady(tensor.untyped_storage()):
            return None
        parent = self.register(origin.parent, of_parent.spec.placement, None)
        if parent.value[1] is not of_parent.spec:  # It has gaps, which its copy lacks.
            return None
        if origin.taken_of is not (loaded := self._loaded[id(origin.parent)]):
            origin.taken_of, origin.views = loaded, take_views(self._team, origin.template, parent)
        return origin.views[hint.position]

    def _is_steady(self, storage: UntypedStorage) -> bool:
        """Tell whether memory cannot change unseen. If it cannot be resized, it may be a NumPy array's."""
        return storage.resizable() and storage not in self._exposed

    def _send(self, tensor: Tensor, placement: Placement | None) -> Register:
        team, shape = self._team, tuple(tensor.shape)
        if team.transport.unread_bytes > _MOST_UNREAD_BYTES:
            team.catch_up()
        with phase("transfer"), torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            with hidden_from_shape_profiler():
                data, cut = tensor.detach(), placement
            if 0 in (strides := data.stride()):  # What is only broadcast need not travel.
                data = data.as_strided(
                    [min(size, 1) if not step else size for size, step in zip(shape, strides, strict=True)], strides
                )
                cut = None if placement and placement.axis is not None and not strides[placement.axis] else placement
            strides = dense_strides(data.shape, strides)
            own = dense_copy(data if cut is None else cut.part(data, 0), strides)
            serial = team.serial
            try:
                instruction = Load(team.transport.send(data, strides, cut), shape, strides, placement)
                first, _ = team.run(instruction, lambda first, _: team.replica.keep_loaded(first, own, instruction))
            except BaseException as error:
                if team.serial == serial and (not isinstance(error, Exception) or is_from_users_code(error)):
                    raise team.pool.monitor.broken(error) from None  # A signal has left a transfer unannounced.
                raise
        if placement is None:
            self._weights.copied.add(tensor.untyped_storage())
        return team.claim(first)

    def _put_on_tape(self, tensor: Tensor, loaded: _Loaded, placement: Placement | None, segment: Segment) -> Register:
        team = self._team
        if placement is None and (resident := loaded.resident) is not None and (register := resident.leaf) is not None:
            resident.input = Input(register, tensor, None, None, register.number)
            segment.add(resident.input)
        else:
            data = loaded.copies.get(placement) or self._copy(tensor, loaded, placement)
            if placement is None:
                register = team.keep(MakeLeaf(data.number))
                segment.add(
                    Input(register, tensor, None, None, (tensor.shape, tensor.stride(), tensor.dtype, tensor.device))
                )
            else:
                register = team.keep(Enter(data.number))
                segment.add(Input(team.claim(register.number + 1), tensor, placement, None))
            segment.held_bytes += tensor.nbytes if placement is None else 0
        segment.storages.add(loaded.storage)
        loaded.on_tape[placement] = register
        return register

    def before_edit(self, storage: UntypedStorage, is_exposed: bool = False) -> None:
        """Forget the copies of some memory. If it `is_exposed`, as to NumPy, it may change at any later time too."""
        self._weights.before_edit(storage)
        self._last_views.pop(id(storage), None)
        for key in self._by_storage.pop(id(storage), ()):
            self._loaded.pop(key, None)
        if is_exposed:
            self._exposed.add(storage)

    def forget(self) -> None:
        """Forget all copies."""
        self._loaded.clear()
        self._by_storage.clear()
        self._last_views.clear()
