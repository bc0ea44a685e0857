"""Drop-ins for `torch.nn.parallel.comm`, which move tensors between the devices of one process.

Wherever torch takes a GPU, any device will do, and one may repeat. Complex tensors stay complex. The two coalesced
functions record no graph, and the others are differentiable.
"""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ._data_parallel import buckets, checks, transfers
from ._data_parallel.gathering import first_mismatch
from ._torch.devices import Device, made_current

__all__ = ["broadcast", "broadcast_coalesced", "gather", "reduce_add", "reduce_add_coalesced", "scatter"]


def broadcast(
    tensor: Tensor, devices: Iterable[Device] | None = None, *, out: Sequence[Tensor] | None = None
) -> tuple[Tensor, ...]:
    """Copy `tensor` to each of `devices`, or into each of `out`, and return the copies.

    If `devices` lists the tensor's own device, the first result there is `tensor` itself.
    """
    checks.require_tensor("tensor", tensor)
    if (devices is None) == (out is None):
        raise RuntimeError("Exactly one of 'devices' and 'out' must be given. Leave one of them as None.")
    if out is not None:
        out = checks.listed_tensors("out", out)
        for index, place in enumerate(out):
            if place.shape != tensor.shape:
                raise RuntimeError(f"out[{index}] has shape {_shape(place)}, but needs the source's, {_shape(tensor)}.")
        return _copy_into(out, [tensor] * len(out))
    targets = checks.checked_devices("devices", devices)
    if tensor.device not in targets:
        return tuple(transfers.copies(tensor, targets))
    own = targets.index(tensor.device)
    results = transfers.copies(tensor, targets[:own] + targets[own + 1 :])
    return *results[:own], tensor, *results[own:]


def broadcast_coalesced(
    tensors: Iterable[Tensor], devices: Iterable[Device], buffer_size: int = buckets.BUCKET_BYTES
) -> list[list[Tensor]]:
    """Return a list of the tensors for each device. They must be on the first, whose list holds the originals.

    Small tensors travel together, in buffers of up to `buffer_size` bytes. Each copy has its own version counter.
    """
    tensors, targets = checks.listed_tensors("tensors", tensors), checks.checked_devices("devices", devices)
    _require_buffer_size(buffer_size)
    if not targets:
        raise RuntimeError("Expected at least one device to broadcast to, but the list is empty.")
    for index, tensor in enumerate(tensors):
        if tensor.device != targets[0]:
            raise RuntimeError(f"All tensors must be on devices[0], {targets[0]}, but {index} is on {tensor.device}.")
    return [tensors, *buckets.copies([tensor.detach() for tensor in tensors], targets[1:], buffer_size)]


def reduce_add(inputs: Iterable[Tensor], destination: Device | None = None) -> Tensor:
    """Return the sum of tensors of one shape, on `destination`.

    That device must hold one of them. By default it is the current GPU.
    """
    parts = checks.listed_tensors("inputs", inputs)
    _require_one_shape(parts)
    return transfers.total(parts, _destination_among(parts, destination))


def reduce_add_coalesced(
    inputs: Iterable[Iterable[Tensor]], destination: Device | None = None, buffer_size: int = buckets.BUCKET_BYTES
) -> tuple[Tensor, ...]:
    """Do `reduce_add` for many tensors: `inputs` has a list for each device. Each sum has its own version counter."""
    rows = checks.listed("inputs", inputs, "a list of tensors for each device")
    rows = [checks.listed_tensors(f"inputs[{index}]", row) for index, row in enumerate(rows)]
    _require_buffer_size(buffer_size)
    for index, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(f"inputs[{index}] has {len(row)} tensors, but needs as many as inputs[0], {len(rows[0])}.")
    if not rows or not rows[0]:
        return ()
    for column in zip(*rows, strict=True):
        _require_one_shape(column)
    return tuple(buckets.totals(rows, _destination_among([row[0] for row in rows], destination), buffer_size))


def scatter(
    tensor: Tensor,
    devices: Iterable[Device] | None = None,
    chunk_sizes: Iterable[int] | None = None,
    dim: int = 0,
    streams: Sequence[Any] | None = None,
    *,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Return pieces of `tensor` along `dim`, on `devices` or in `out`. One that stays on its device is a view.

    Without `chunk_sizes` it is split as by `Tensor.chunk`, which may leave the last devices without a piece.
    With `streams`, each copy runs on its stream, and it is up to you to wait for that.
    """
    checks.require_tensor("tensor", tensor)
    if not tensor.ndim:
        raise RuntimeError("A tensor without axes cannot be scattered. Use broadcast().")
    _require_axis(dim, tensor)
    streams = _checked_streams(streams)
    if out is None:
        targets = [] if devices is None else checks.checked_devices("devices", devices)
        sizes = _sizes_for(tensor.size(dim), len(targets), chunk_sizes)
    else:
        for name, value in {"devices": devices, "chunk_sizes": chunk_sizes}.items():
            if value is not None:
                raise RuntimeError(f"'{name}' must not be specified together with 'out', which determines it.")
        out = checks.listed_tensors("out", out)
        targets, sizes = [place.device for place in out], _sizes_of(out, tensor, dim)

    results: list[Tensor] = []
    for index, (piece, device) in enumerate(zip(tensor.to_dense().split_with_sizes(sizes, dim), targets, strict=False)):
        stream = streams[index] if index < len(streams) else None
        if stream is not None and stream.device != device:
            raise RuntimeError(f"streams[{index}] is on {stream.device}, but needs to be on its piece's, {device}.")
        with made_current(device, stream):
            results += [transfers.move(piece, device)] if out is None else _copy_into([out[index]], [piece])
    return tuple(results)


def gather(
    tensors: Iterable[Tensor], dim: int = 0, destination: Device | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Concatenate the tensors along `dim`, in `out` or on `destination`, which is by default the current GPU."""
    parts = checks.listed_tensors("tensors", tensors)
    if out is not None and destination is not None:
        raise RuntimeError("'destination' must not be specified together with 'out', which determines it.")
    if not parts:
        raise RuntimeError("Expected at least one tensor to gather from, but the list is empty.")
    _require_axis(dim, parts[0])
    if (index := first_mismatch(parts, dim)) is not None:
        raise RuntimeError(
            f"Input tensor at index {index} has invalid shape {_shape(parts[index])}: it may differ from the first, "
            f"{_shape(parts[0])}, only along dim {dim}."
        )
    sizes = tuple(part.size(dim) for part in parts)
    if out is None:
        return transfers.concatenate(parts, dim, _destination(parts, destination))
    checks.require_tensor("out", out)
    if first_mismatch([parts[0], out], dim) or out.size(dim) != sum(sizes):
        raise RuntimeError(f"out has shape {_shape(out)}, but needs the inputs' with {sum(sizes)} along dim {dim}.")
    for index, part in enumerate(parts):  # One view at a time, which autograd can follow.
        _copy_into([out.narrow(dim, sum(sizes[:index]), sizes[index])], [part])
    return out


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape)


def _copy_into(places: Sequence[Tensor], sources: Sequence[Tensor]) -> tuple[Tensor, ...]:
    pairs = zip(places, sources, strict=True)
    return tuple(place.copy_(source, non_blocking=transfers.may_lag(place.device)) for place, source in pairs)


def _require_axis(dim: int, tensor: Tensor) -> None:
    checks.require_integer("dim", dim)
    if not -tensor.ndim <= dim < tensor.ndim:
        raise IndexError(
            f"dim is {dim}, but a tensor of shape {_shape(tensor)} has no such axis. Pass one that it has."
        )


def _require_buffer_size(size: object) -> None:
    if not isinstance(size, Real):
        checks.refuse("buffer_size", size, "a number of bytes")


def _checked_streams(streams: object) -> list[Any]:
    listed = [] if streams is None else checks.listed("streams", streams, "a list with a stream or None for each piece")
    for index, stream in enumerate(listed):
        if stream is not None and not isinstance(stream, torch.Stream):
            checks.refuse(f"streams[{index}]", stream, "a stream or None")
    return listed


def _require_one_shape(parts: Sequence[Tensor]) -> None:
    if not parts:
        raise IndexError("Expected at least one tensor to add up, but the list is empty.")
    for index, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise ValueError(f"input {index} has invalid size {_shape(part)}: it needs input 0's, {_shape(parts[0])}.")


def _destination(parts: Sequence[Tensor], name: Device | None) -> torch.device:
    """Return the device that `name` names, by default the current device of the tensors' type."""
    return checks.checked_device("destination", parts[0].device.type if name is None else name)


def _destination_among(parts: Sequence[Tensor], name: Device | None) -> torch.device:
    device = _destination(parts, name)
    if all(part.device != device for part in parts):
        raise RuntimeError(f"The destination, {device}, holds none of the tensors. Pass one such as {parts[0].device}.")
    return device


def _sizes_for(rows: int, devices: int, chunk_sizes: Iterable[int] | None) -> tuple[int, ...]:
    if not devices:
        raise RuntimeError("Expected at least one device to scatter to. Pass 'devices' or 'out'.")
    if chunk_sizes is None:
        return transfers.chunk_sizes_for(rows, devices)
    sizes = tuple(checks.listed("chunk_sizes", chunk_sizes, "a list with the size of each piece"))
    for index, size in enumerate(sizes):
        checks.require_integer(f"chunk_sizes[{index}]", size, "a whole number")
    if len(sizes) != devices:
        raise RuntimeError(f"Expected devices and chunk_sizes to be of same length, not {devices} and {len(sizes)}.")
    if sum(sizes) != rows or min(sizes) < 0:
        raise RuntimeError(f"chunk_sizes {sizes} do not divide the tensor: they need to sum up to its size, {rows}.")
    return sizes


def _sizes_of(out: Sequence[Tensor], tensor: Tensor, dim: int) -> tuple[int, ...]:
    if not out:
        raise RuntimeError("Expected at least one output tensor to scatter to, but 'out' is empty.")
    if (index := first_mismatch([tensor, *out], dim)) is not None:
        raise RuntimeError(
            f"Output tensor at index {index - 1} has incorrect shape {_shape(out[index - 1])}: it may differ from the "
            f"source's, {_shape(tensor)}, only along dim {dim}."
        )
    sizes = tuple(place.size(dim) for place in out)
    if sum(sizes) != tensor.size(dim):
        raise RuntimeError(f"The tensors in 'out' hold {sum(sizes)} along dim {dim}, but need {tensor.size(dim)}.")
    return sizes
