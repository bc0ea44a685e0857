"""The simulator gives torch four devices, `sim:0` to `sim:3`, that compute on the CPU but have the manners of GPUs.

`python -m tests.simulator ...` runs any Python command on it, and `pytest --simulated` runs the tests that are meant
for it. It is the process's accelerator for good. CONTRIBUTING.md says what it models and what it cannot.

This package is imported in the middle of `import torch`, so nothing here imports torch before it is needed.
"""

import os
import sys

from .building import LIBRARY, environment
from .ledger import Counts, counting, counts, fail_allocation, in_flight, take_violations

__all__ = ["Counts", "counting", "counts", "environment", "fail_allocation", "in_flight", "install", "take_violations"]


def install():
    """Put this process and its future children on the simulator. Do so before importing abreast."""
    if LIBRARY not in os.environ:
        os.environ.update(environment())
        sys.path.append(os.path.dirname(os.environ[LIBRARY]))  # Workers take this path, and find the entry point on it.
    from .loading import load

    load()
