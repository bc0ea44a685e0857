"""This module watches the bytes of a model's buffers.

A large buffer is *lent*: the replicas read the user's own memory, so the user's writes need no watching, and each maps
it copy-on-write, so that theirs reach nobody. From the first write that counts, it is compared like any small one.
"""

from collections.abc import Collection, Mapping

from torch import UntypedStorage

from .._system.pages import PrivateMapping
from .._torch.storage import contents_of, memory_of, saved_contents

Loans = Mapping[int, PrivateMapping | None]
"""For the index of each lent storage, a replica has its mapping. The caller has none."""


class Contents:
    """This detects, undoes and makes changes to the bytes of some storages, which it knows by index."""

    def __init__(self, storages: Mapping[int, UntypedStorage], loans: Loans) -> None:
        self._storages = storages
        self._loans = dict(loans)
        self.accept()

    def accept(self) -> None:
        """Take the present bytes for those to compare with."""
        self._saved = saved_contents({at: it for at, it in self._storages.items() if at not in self._loans})

    def changed(self) -> dict[int, bytes]:
        changed = {index: new for saved in self._saved for index, new in saved.changed().items()}
        return changed | {at: bytes(it.memory) for at, it in self._loans.items() if it and it.is_written()}

    def saved(self, index: int) -> bytes:
        if index in self._loans:
            return contents_of(self._storages[index])
        return next(contents for saved in self._saved if (contents := saved.saved(index)) is not None)

    def write(self, contents: Mapping[int, bytes]) -> None:
        for index in self._loans.keys() & contents.keys():
            memory_of(self._storages[index])[:] = contents[index]
            self._saved += saved_contents({index: self._storages[index]})
            del self._loans[index]
        for saved in self._saved:
            saved.write(contents)

    def restore(self, indices: Collection[int]) -> None:
        for saved in self._saved:
            saved.restore(indices)
        for index in indices:
            if mapping := self._loans.get(index):
                mapping.forget_writes()
