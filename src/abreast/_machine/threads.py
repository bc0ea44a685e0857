"""Lending the caller's cores to the workers while replica 0 runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def limited_to(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
