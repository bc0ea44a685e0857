"""This module watches the bytes of a model's buffers.

A large buffer on the host is *lent*: the replicas read the user's own memory, so the user's writes need no watching,
and each maps it copy-on-write, so that theirs reach nobody. From the first write that counts, it is compared like any
small one.
"""

from collections.abc import Collection, Mapping, Sequence

from torch import UntypedStorage

from .._system.pages import PrivateMapping
from .._torch.device_contents import DeviceContents, PackedContents
from .._torch.storage import HostContents, contents_of, memory_of

Loans = Mapping[int, PrivateMapping | None]
"""For the index of each lent storage, a replica has its mapping. The caller has none."""


class Contents:
    """This detects, undoes and makes changes to the bytes of some storages, on the host and on one GPU, by index."""

    def __init__(self, storages: Mapping[int, UntypedStorage], loans: Loans) -> None:
        self._storages = storages
        self._loans = dict(loans)
        self.accept()

    def accept(self) -> None:
        """Take the present bytes for those to compare with."""
        watched = {at: it for at, it in sorted(self._storages.items()) if at not in self._loans}
        self._on_host = [HostContents({at: it for at, it in watched.items() if it.device.type == "cpu"})]
        on_device = {at: it for at, it in watched.items() if it.device.type != "cpu" and it.nbytes()}
        self._on_device = [DeviceContents(on_device)] if on_device else []

    def _all(self) -> list[HostContents | DeviceContents]:
        return [*self._on_host, *self._on_device]

    def accept_on_device(self) -> None:
        for saved in self._on_device:
            saved.accept()

    def changed(self) -> tuple[dict[int, bytes], list[PackedContents]]:
        """Return the new bytes of the storages that have changed on the host, and of those on the GPU."""
        changed = {index: new for saved in self._on_host for index, new in saved.changed().items()}
        changed |= {at: bytes(it.memory) for at, it in self._loans.items() if it and it.is_written()}
        return changed, [saved.changed() for saved in self._on_device]

    def saved(self, index: int) -> bytes:
        if index in self._loans:
            return contents_of(self._storages[index])
        return next(it for saved in self._all() if (it := saved.saved(index)) is not None)

    def write(self, contents: Mapping[int, bytes], packed: Sequence[PackedContents] = ()) -> None:
        """Write bytes, and after them those that are packed."""
        for index in self._loans.keys() & contents.keys():
            memory_of(self._storages[index])[:] = contents[index]
            self._on_host.append(HostContents({index: self._storages[index]}))
            del self._loans[index]
        for saved in self._all() if contents else ():
            saved.write(contents)
        for new in (it for it in packed if it.sizes):
            if self._on_device and self._on_device[0].takes(new):
                self._on_device[0].write_packed(new)
            else:  # On a cluster, only one of the caller and the replicas may have a GPU.
                self.write(new.on_host())

    def restore(self, indices: Collection[int]) -> None:
        """Put back some storages on the host, and all on the GPU, which spares waiting to learn which have changed."""
        for saved in self._on_host if indices else ():
            saved.restore(indices)
        for on_device in self._on_device:
            on_device.restore()
        for index in indices:
            if mapping := self._loans.get(index):
                mapping.forget_writes()
