"""This module watches and carries the bytes of buffers on a GPU, where they stay, with as few waits as possible."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, compress, pairwise
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .private import copy_each
from .storage import aligned, as_bytes, contents_of, storage_from

_BLOCK = 256
"""Each storage takes up whole blocks of this many bytes in a flat tensor."""


class PackedContents:
    """These are the bytes of some storages, side by side in one flat tensor."""

    def __init__(self, sizes: dict[int, int], flat: Tensor | None) -> None:
        self._contents = sizes, flat

    @property
    def sizes(self) -> dict[int, int]:
        """The size of each storage, by its index."""
        return self._contents[0]

    @property
    def flat(self) -> Tensor:
        flat = self._contents[1]
        assert flat is not None
        return flat

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedContents, self._contents

    def parts(self) -> Sequence[Tensor]:
        """Return each storage's blocks."""
        return self.flat.split([aligned(size, _BLOCK) for size in self.sizes.values()]) if self.sizes else ()

    def on_host(self) -> dict[int, bytes]:
        contents = contents_of(self.flat.cpu().clone().untyped_storage()) if self.sizes else b""
        starts = accumulate((aligned(size, _BLOCK) for size in self.sizes.values()), initial=0)
        return {index: contents[at : at + size] for (index, size), at in zip(self.sizes.items(), starts, strict=False)}


class _Changed(PackedContents):
    """These are the storages that have changed. The GPU finds out which, and is not waited for until someone asks."""

    def __init__(self, everything: PackedContents, counts: Tensor) -> None:
        """`counts` has the number of changed blocks up to the end of each storage."""
        self._everything = everything
        self._counts = counts.to("cpu", non_blocking=True)
        self._is_there = None if counts.is_cpu else torch.accelerator.current_stream(counts.device).record_event()

    @cached_property
    def _contents(self) -> tuple[dict[int, int], Tensor | None]:  # type: ignore[override]
        if self._is_there is not None:
            self._is_there.synchronize()
        everything, changed = self._everything, [a != b for a, b in pairwise([0, *self._counts.tolist()])]
        sizes = dict(compress(everything.sizes.items(), changed))
        flat = (
            everything.flat if all(changed) else torch.cat([*compress(everything.parts(), changed)]) if sizes else None
        )
        del self._everything
        return sizes, flat


def are_same(contents: Sequence[Sequence[PackedContents]]) -> bool:
    """Tell whether each of some lists has the same bytes for the same storages. That takes at most one wait."""
    first, *others = [[it for it in own if it.sizes] for own in contents]
    if any([it.sizes for it in own] != [it.sizes for it in first] for own in others):
        return False
    differences = [(a.flat != b.flat).any() for own in others for a, b in zip(own, first, strict=True)]
    return not (differences and torch.stack(differences).any())


class DeviceContents:
    """This keeps a copy of the bytes of some storages on one GPU, by index, to detect and undo changes to them."""

    def __init__(self, storages: Mapping[int, UntypedStorage]) -> None:
        """No storage may be empty."""
        self._views = {index: as_bytes(storage) for index, storage in storages.items()}
        self._sizes = {index: storage.nbytes() for index, storage in storages.items()}
        device = next(iter(storages.values())).device
        with torch.inference_mode(False):
            padding = torch.zeros(_BLOCK, dtype=torch.uint8, device=device)
            padded = [(view, padding[: -len(view) % _BLOCK]) for view in self._views.values()]
            self._pieces = [piece for pair in padded for piece in pair if len(piece)]
            self._whole = torch.cat(self._pieces)
            self._blocks = dict(zip(storages, PackedContents(self._sizes, self._whole).parts(), strict=True))
            self._saved = {index: blocks[: self._sizes[index]] for index, blocks in self._blocks.items()}
            ends = torch.tensor([*accumulate(len(it) // _BLOCK for it in self._blocks.values())], device="cpu")
            self._last_blocks = (ends - 1).to(device, non_blocking=True)
        self._streams: set[int] = set()

    def _note_stream(self) -> None:
        """Keep the allocator from reusing our memory while the user's stream, which may be a new one, still uses it."""
        if self._whole.is_cpu:
            return
        if (stream := torch.accelerator.current_stream(self._whole.device)).stream_id not in self._streams:
            self._streams.add(stream.stream_id)
            for tensor in (self._whole, self._last_blocks, *self._pieces):
                tensor.record_stream(stream)

    def changed(self) -> PackedContents:
        self._note_stream()
        now = torch.cat(self._pieces)
        differ = (now.view(torch.int64) != self._whole.view(torch.int64)).view(-1, _BLOCK // 8).any(1)
        return _Changed(PackedContents(self._sizes, now), differ.cumsum(0).index_select(0, self._last_blocks))

    def accept(self) -> None:
        self._note_stream()
        torch.cat(self._pieces, out=self._whole)

    def write(self, contents: Mapping[int, bytes]) -> None:
        """Write new bytes both to the storages and to their saved copy."""
        if own := {index: new for index, new in contents.items() if index in self._views}:
            joined = b"".join(new.ljust(aligned(len(new), _BLOCK), b"\0") for new in own.values())
            flat = as_bytes(storage_from(joined)).to(self._whole.device, non_blocking=True)
            self.write_packed(PackedContents({index: len(new) for index, new in own.items()}, flat))

    def takes(self, packed: PackedContents) -> bool:
        return packed.flat.device == self._whole.device and packed.sizes.keys() <= self._sizes.keys()

    def write_packed(self, packed: PackedContents) -> None:
        if [*packed.sizes] == [*self._sizes]:
            self._whole.copy_(packed.flat)
        else:
            copy_each([self._blocks[index] for index in packed.sizes], [*packed.parts()])
        self.restore(packed.sizes)

    def restore(self, indices: Collection[int] | None = None) -> None:
        """Put back the saved bytes of some storages, or of all."""
        self._note_stream()
        own = self._views if indices is None else [index for index in indices if index in self._views]
        copy_each([self._views[index] for index in own], [self._saved[index] for index in own])

    def saved(self, index: int) -> bytes | None:
        return contents_of(self._saved[index].cpu().clone().untyped_storage()) if index in self._saved else None
