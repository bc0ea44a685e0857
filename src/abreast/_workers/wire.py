"""Messages between the caller and one worker. Their tensors travel through shared memory that is reused.

A received tensor is a view of that memory, and is overwritten by the sender's next message that holds any tensor.
"""

import io
import pickle
import weakref
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from .._links.segment import Segment, aligned, tensor_in
from .._mirror.pickling import ByValuePickler
from .._mirror.scopes import is_importable
from .._mirror.tensors import dense_strides
from .channel import Channel, Patience

_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}


class Wire:
    def __init__(self, channel: Channel, outbox: Segment, inbox: Segment, in_worker: bool) -> None:
        self.channel = channel
        self.outbox = outbox
        self.inbox = inbox
        self.in_worker = in_worker
        self.classes: weakref.WeakValueDictionary[tuple[str, str], type] = weakref.WeakValueDictionary()
        """In the caller: the classes that were sent by value. They come back by name, since loading one here would
        rewrite the methods of the original."""

    def encode(self, message: object) -> tuple[bytes, list[int]]:
        encoder = _Encoder(self)
        encoder.dump(message)
        return encoder.file.getvalue(), encoder.descriptors

    def encode_inline(self, obj: object) -> bytes | None:
        """With any tensors in the pickle itself. `None` if it cannot be pickled."""
        encoder = _InlineEncoder(self)
        try:
            encoder.dump(obj)
        except Exception:
            return None
        return encoder.file.getvalue()

    def send(self, message: object, patience: Patience = None) -> None:
        self.channel.send(*self.encode(message), patience)

    def decode(self, frame: bytes) -> Any:
        return _Decoder(self, frame).load()

    def remember(self, cls: type) -> None:
        self.classes[cls.__module__, cls.__name__] = cls


class _InlineEncoder(ByValuePickler):
    def __init__(self, wire: Wire) -> None:
        super().__init__()
        self._wire = wire

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType) and (obj.__module__ or "").startswith("abreast."):
            return NotImplemented  # By name, without the cost of checking that this works.
        if isinstance(obj, type) and obj.__module__ != "builtins" and not is_importable(obj):
            if self._wire.in_worker:
                return _class, (obj.__module__, obj.__name__)
            self._wire.remember(obj)
        return super().reducer_override(obj)


class _Encoder(_InlineEncoder):
    def __init__(self, wire: Wire) -> None:
        super().__init__(wire)
        self.descriptors: list[int] = []
        self._filled = 0

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Tensor and obj.layout == torch.strided:
            return _tensor, self._post(obj)
        if isinstance(obj, Segment):
            self.descriptors.append(obj.descriptor)
            return _segment, ()
        return super().reducer_override(obj)

    def _post(self, tensor: Tensor) -> tuple[Any, ...]:
        offset, shape, strides = self._filled, tuple(tensor.shape), dense_strides(tensor)
        self._filled += aligned(tensor.nbytes)
        outbox = self._wire.outbox
        outbox.grow(self._filled)
        tensor_in(outbox.memory(self._filled), offset, tensor.dtype, shape, strides).copy_(tensor)
        return offset, self._filled, _DTYPE_NUMBERS[tensor.dtype], shape, strides


class _Decoder(pickle.Unpickler):
    def __init__(self, wire: Wire, frame: bytes) -> None:
        super().__init__(io.BytesIO(frame))
        self._wire = wire

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(found, self._wire) if module == __name__ else found


# A pickle calls these without their first argument, which the decoder supplies.


def _tensor(wire: Wire, offset: int, end: int, dtype: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    return tensor_in(wire.inbox.memory(end), offset, _DTYPES[dtype], shape, strides)


def _segment(wire: Wire) -> Segment:
    return Segment.received(wire.channel.descriptors.popleft())


def _class(wire: Wire, module: str, name: str) -> type:
    return wire.classes[module, name]
