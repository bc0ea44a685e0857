"""A replica borrows the model's large buffers: it reads them in the user's memory, and its writes stay its own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import UntypedStorage

from .._errors import USE_A_SUBMODULE, CannotSplit, Lesson
from .._model.contents import Loans
from .._transport.interface import Transport
from .messages import Load


def borrow_buffers(load: Load, transport: Transport, storages: dict[int, UntypedStorage]) -> Loans:
    """Map privately the storages in the parameter buffer that hold no weight, and put those among `storages`."""
    of_weights = {spec.storage for spec in load.specs if spec.is_parameter or spec.requires_grad}
    loans = {at: transport.borrow(location) for at, location in load.locations.items() if at not in of_weights}
    for index, mapping in loans.items():
        storages[index] = torch.frombuffer(mapping.memory, dtype=torch.uint8).untyped_storage()
    return loans


@contextmanager
def refusing_growth(loans: Loans) -> Iterator[None]:
    """Turn torch's refusal to enlarge a borrowed buffer into a lesson."""
    try:
        yield
    except (RuntimeError, CannotSplit) as error:
        if not (loans and "not resizable" in str(error)):
            raise
        lesson = Lesson(grows_lent_buffer=True, needs_snapshot=True)
        raise CannotSplit("forward() enlarges a buffer in place", USE_A_SUBMODULE, lesson=lesson) from None
