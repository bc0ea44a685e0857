"""What the tests of torch's settings share."""

from contextlib import contextmanager


@contextmanager
def switched(set_to, on, off):
    set_to(on)
    try:
        yield
    finally:
        set_to(off)
