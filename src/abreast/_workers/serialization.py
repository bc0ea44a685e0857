"""A message between the caller and a worker is a pickle in a frame, with its tensors in packets beside it."""

import copyreg
import io
import pickle
import struct
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._batch.per_rank import PerRank, Scattered
from .._batch.placements import Partial, Sharding
from .._batch.tree import Branch, walk
from .._integrations.torch_geometric import reduce_generated
from .._model.pickling import ByValuePickler
from .._model.scopes import is_importable
from .._model.watch import Edits
from .._torch.phases import phase
from .._torch.private import copy_each
from .._torch.storage import aligned, contents_of, storage_from, strides_of_clone
from .._transport.interface import Mailbox, SharedFile, View
from .channel import Channel
from .protocol import DONE

_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}
_PYTHONS_CONTAINERS = frozenset([tuple, list, dict])
_CONSTANTS = frozenset([Branch, Sharding, Partial])
_HEADER = struct.Struct("<cQ")
"""The kind of frame, and the number of its packets."""
_PACKET = struct.Struct("<BQ")
"""The index of a packet's mailbox, and its size."""


class Classes:
    """These classes have been sent by value. They come back by name, since loading one would rewrite the original."""

    def __init__(self, in_worker: bool = False) -> None:
        self.in_worker = in_worker
        self.sent: weakref.WeakValueDictionary[tuple[str, str], type] = weakref.WeakValueDictionary()

    def remember(self, classes: Iterable[type]) -> None:
        self.sent.update({(cls.__module__, cls.__name__): cls for cls in classes})

    def dump(self, obj: object) -> bytes | None:
        """Return a pickle that needs no packet, or `None` if there can be none."""
        encoder = _Encoder(self)
        try:
            encoder.dump(obj)
        except Exception:
            return None
        return encoder.file.getvalue()

    def load(self, pickled: bytes) -> Any:
        return _Decoder(pickled, {"_class": partial(_class, self)}).load()


class EncodedMessage(NamedTuple):
    """This message is ready to be sent: first its frame with the descriptors, and then its tensors."""

    frame: bytes
    descriptors: Sequence[int]
    packets: Sequence[tuple[Mailbox, Any]]

    def send_tensors(self) -> None:
        for mailbox, packet in self.packets:
            mailbox.send(packet)


class Serializer(NamedTuple):
    """A serializer encodes and decodes the messages to and from one other process."""

    channel: Channel
    mailboxes: Sequence[Mailbox]
    classes: Classes

    def encode(self, message: object, only_for: int | None = None) -> EncodedMessage:
        """Pickle a message, and copy its tensors to packets. `only_for` leaves out what is for other ranks."""
        encoder = _Encoder(self.classes, self.mailboxes, only_for)
        encoder.dump(message)
        header, outgoing = [_HEADER.pack(DONE, len(encoder.packets))], []
        for packet in encoder.packets:
            header.append(_PACKET.pack(packet.mailbox, packet.size))
            mailbox = self.mailboxes[packet.mailbox]
            if packet.places:
                view, contents = mailbox.prepare(packet.size)
                with phase("transfer"):
                    copy_each([view(*place) for place in packet.places], packet.tensors)
            else:
                contents = packet.tensors[0].as_strided((packet.tensors[0].numel(),), (1,)).view(torch.uint8)
            outgoing.append((mailbox, contents))
        for at in range(len(self.mailboxes)) - encoder.filling.keys():
            self.mailboxes[at].prepare(0)  # It may have memory to give back.
        return EncodedMessage(b"".join([*header, encoder.file.getvalue()]), encoder.descriptors, outgoing)

    def accept(self, frame: bytes) -> Callable[[], Any]:
        """Make room for a frame's packets, and return the function that decodes the message once they are there."""
        end = _HEADER.size + _HEADER.unpack_from(frame)[1] * _PACKET.size
        views = [self.mailboxes[at].accept(size) for at, size in _PACKET.iter_unpack(frame[_HEADER.size : end])]
        helpers = {
            "_tensor": partial(_tensor, views),
            "_shared_file": partial(_shared_file, self.channel),
            "_class": partial(_class, self.classes),
        }
        return _Decoder(frame[end:], helpers).load


def is_self_contained(frame: bytes) -> bool:
    """Tell whether a frame has no packet, so that equal frames are equal messages."""
    return not _HEADER.unpack_from(frame)[1]


@dataclass
class _Packet:
    """These tensors are to travel together. Without `places`, there is one, which is sent from its own memory."""

    mailbox: int
    size: int = 0
    tensors: list[Tensor] = field(default_factory=list)
    places: list[tuple[int, torch.dtype, tuple[int, ...], tuple[int, ...]]] = field(default_factory=list)


class _Encoder(ByValuePickler):
    """This pickler lists the tensors that a mailbox takes. Any others go in the pickle, and arrive on the CPU."""

    def __init__(self, classes: Classes, mailboxes: Sequence[Mailbox] = (), only_for: int | None = None) -> None:
        super().__init__()
        self.descriptors: list[int] = []
        self.packets: list[_Packet] = []
        self.filling: dict[int, int] = {}
        """For a mailbox, the index of the packet that its tensors are copied to."""
        self._classes = classes
        self._mailboxes = mailboxes
        self._only_for = only_for

    def reducer_override(self, obj: Any) -> Any:
        if (kind := type(obj)) is Tensor:
            return self._reduce_tensor(obj)
        if kind in _CONSTANTS and (pickled := _pickled_constant(obj)) is not None:
            return _constant, (pickled,)
        if kind is Edits:
            return Edits, tuple(vars(obj).values())
        # Nearly all that a step sends is ours or Python's, and needs none of cloudpickle's slow questions.
        if kind is type or kind is FunctionType:
            if obj in _PYTHONS_CONTAINERS or (obj.__module__ or "").startswith("abreast."):
                return NotImplemented
        elif kind in (PerRank, Scattered) and self._only_for is not None:
            return PerRank, ({self._only_for: obj.of(self._only_for)},)
        elif isinstance(obj, tuple) and kind.__module__.startswith("abreast."):
            return copyreg.__newobj__, (kind, *obj)  # type: ignore[attr-defined]
        elif isinstance(obj, SharedFile):
            self.descriptors.append(obj.descriptor)
            return _shared_file, (kind,)
        if isinstance(obj, type) and obj.__module__ != "builtins" and not is_importable(obj):
            if reduced := reduce_generated(obj):
                return reduced
            if self._classes.in_worker:
                return _class, (obj.__module__, obj.__name__)
            self._classes.remember([obj])
        return super().reducer_override(obj)

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        if tensor.layout != torch.strided:
            return NotImplemented  # torch pickles it as its dense parts.
        device, dtype, shape = tensor.device, _DTYPE_NUMBERS[tensor.dtype], tuple(tensor.shape)
        if (at := next((at for at, it in enumerate(self._mailboxes) if it.device == device), None)) is None:
            own = tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
            return _inline_tensor, (contents_of(own.untyped_storage()), dtype, shape)
        strides, is_large = strides_of_clone(tensor), tensor.nbytes >= self._mailboxes[at].alone_from
        if is_large and tensor.stride() == strides and not (tensor.is_conj() or tensor.is_neg()):
            self.packets.append(_Packet(at, tensor.nbytes, [tensor.detach()]))
            return _tensor, (len(self.packets) - 1, 0, dtype, shape, strides)
        if (number := self.filling.setdefault(at, len(self.packets))) == len(self.packets):
            self.packets.append(_Packet(at))
        packet = self.packets[number]
        offset, packet.size = packet.size, packet.size + aligned(tensor.nbytes)
        packet.tensors.append(tensor)
        packet.places.append((offset, tensor.dtype, shape, strides))
        return _tensor, (number, offset, dtype, shape, strides)


@lru_cache(maxsize=1024, typed=True)
def _pickled_constant(value: Any) -> bytes | None:
    """Pickle once what every step sends again. A tree spec counts only if it holds nothing of the user's."""
    is_plain = type(value) is not Branch or all(
        branch.cls in _PYTHONS_CONTAINERS and {*map(type, branch.keys)} <= {int, str}
        for _, branch in walk(value)
        if branch is not None
    )
    return pickle.dumps(value) if is_plain else None


@lru_cache(maxsize=1024)
def _constant(pickled: bytes) -> Any:
    return pickle.loads(pickled)


_found: dict[tuple[str, str], Any] = {}
"""This caches the names that never change their meaning."""


class _Decoder(pickle.Unpickler):
    """This unpickler finds tensors, files and classes through the `helpers` of one message."""

    def __init__(self, pickled: bytes, helpers: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._helpers = helpers

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in self._helpers:
            return self._helpers[name]
        if (found := _found.get((module, name))) is None:
            found = super().find_class(module, name)
            if module.startswith("abreast.") or module == "builtins":
                _found[module, name] = found
        return found


def _inline_tensor(contents: bytes, dtype: int, shape: tuple[int, ...]) -> Tensor:
    return torch.empty(0, dtype=_DTYPES[dtype], device="cpu").set_(storage_from(contents)).view(shape)


# A pickle calls these without their first argument, which the decoder supplies.


def _tensor(
    views: Sequence[View], packet: int, offset: int, dtype: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    return views[packet](offset, _DTYPES[dtype], shape, strides)


def _shared_file(channel: Channel, kind: type[SharedFile]) -> SharedFile:
    return kind.received(channel.descriptors.popleft())


def _class(classes: Classes, module: str, name: str) -> type:
    return classes.sent[module, name]
