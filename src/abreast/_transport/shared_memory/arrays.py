"""An array holds the address of its memory, so a storage that shares memory with one must not be moved."""

import gc
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, UntypedStorage

from ..._torch.storage import as_bytes, storage_of
from ..._torch.tensors import base_of, has_owners, is_allocated_by_torch, tensors_using


def lent_to_arrays(users: Mapping[UntypedStorage, Sequence[Tensor]]) -> set[UntypedStorage]:
    """Return those of some storages, each with its known tensors, whose memory a living array may have.

    `.numpy()` marks the storage as not resizable. The array holds a tensor of its own, by a reference that the
    collector cannot see. A running function's variable looks the same, and its storage then stays where it is too.
    """
    others, tensors = _other_users({it: known for it, known in users.items() if not it.resizable()})
    if not others:
        return set()
    exported = _exported(tensors)
    tensors.append(torch.empty(0, device="cpu"))  # It shows what the counts are without any other reference.
    counts = [*map(sys.getrefcount, tensors)]
    seen = Counter(map(id, gc.get_referents(*gc.get_referrers(*tensors))))
    unseen = [count - seen[id(it)] for it, count in zip(tensors, counts, strict=True)]
    found = Counter(map(Tensor.untyped_storage, tensors))
    frozen = {it for it, count in others.items() if gc.get_freeze_count() and found[it] < count}
    pairs = zip(tensors, unseen, strict=True)
    return frozen | exported | {it.untyped_storage() for it, count in pairs if count > unseen[-1] and has_owners(it, 1)}


def mark_exported(users: Mapping[UntypedStorage, Sequence[Tensor]]) -> None:
    """Mark those storages that an array shares through DLPack as `.numpy()` would have. Finding them is slow."""
    for storage in _exported(_other_users({it: known for it, known in users.items() if it.resizable()})[1]):
        as_bytes(storage).numpy()


def _other_users(users: Mapping[UntypedStorage, Sequence[Tensor]]) -> tuple[dict[UntypedStorage, int], list[Tensor]]:
    """Return the number of further tensors on each storage that has any, and those of them that Python has seen."""
    counts = {storage: count for storage, known in users.items() if (count := tensors_using(storage) - len(known))}
    known, objects = {id(it) for tensors in users.values() for it in tensors}, gc.get_objects() if counts else ()
    return counts, [it for it in objects if type(it) is Tensor and id(it) not in known and storage_of(it) in counts]


def _exported(tensors: Sequence[Tensor]) -> set[UntypedStorage]:
    """Return the storages of those tensors that C++ holds, other than for their views. A DLPack capsule does so."""
    views = Counter(id(base_of(it)) for it in tensors)
    return {it.untyped_storage() for it in tensors if not (it.requires_grad or has_owners(it, 1 + views[id(it)]))}


def borrowed_from_arrays(storages: Sequence[UntypedStorage]) -> set[UntypedStorage]:
    """Return the storages whose memory may be an array's, as after `from_numpy`. That of a loaded file is not."""
    foreign = [it for it in storages if not it.resizable() and it.nbytes() and not is_allocated_by_torch(it)]
    files = _private_file_mappings() if foreign else []
    return {it for it in foreign if not any(it.data_ptr() in addresses for addresses in files)}


def _private_file_mappings() -> list[range]:
    with suppress(FileNotFoundError):
        rows = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
        private = [addresses for addresses, access, _, _, inode, *_ in rows if access.endswith(b"p") and int(inode)]
        return [range(*(int(it, 16) for it in addresses.split(b"-"))) for addresses in private]
    return []
