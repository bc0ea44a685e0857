"""The cost model estimates a call's time, plain and split, from its kernels. It never reads a clock.

The plain model already uses all cores inside a large kernel. Replicas gain only what threads lose, which is a part of
every kernel and all of a small one, and they pay for tracking, meeting and copying. `docs/api.md` explains it.
"""

from collections.abc import Mapping
from typing import NamedTuple

# One core's kernels, in seconds. Only the ratios of all these constants matter.
PRODUCT_OPERATION = 1 / 50e9
"""A float32 multiplication or addition within a matrix product, a convolution or attention."""
ELEMENT = 0.7e-9
"""One element of any other kernel."""
DROPOUT_ELEMENT = 10e-9
"""torch draws its masks on one thread."""
WEIGHT_BYTE = 0.1e-9
"""Every replica reads all of a kernel's weights, however few rows it has."""
BACKWARD = 2.0
"""A kernel's backward pass takes so many times its forward pass."""
PLAIN_CALL = 8e-6
"""Python and torch's dispatcher take this for every call, and nothing divides it."""

# What threads lose.
GRAIN = 40e-6
"""A kernel keeps one thread busy for each such stretch of its forward pass."""
SERIAL_PART = 0.1
"""The part of a kernel that does not get faster with more threads."""
RECURRENT_SERIAL_PART = 0.25
"""A recurrent layer is many small kernels in one call. Without gradients, threads divide it as well as any other."""
CELL_KERNELS = 8
"""Besides its products, a recurrent cell runs about so many elementwise kernels of its output's size."""

# What replicas pay.
SPLIT_CALL = 1.5e-3
"""The fixed cost of a pass. A training step has two passes."""
REPLICA = 0.05e-3
"""What each replica adds to the fixed cost of a pass."""
TRACKED_CALL = 25e-6
LAYER = 30e-6
"""Watching a layer and handing over its gradients takes this, for each torch call."""
MEETING = 0.4e-3
"""A collective, with the wait for the slowest replica."""
STRAGGLING = 1.05
"""The slowest replica takes so many times the average."""
TRAFFIC_BYTE = 0.3e-9
"""The caller copies the arguments and the outputs, and their gradients."""
GRADIENT_BYTE = 0.3e-9
"""Every replica adds its part to the gradient of each trainable weight."""

# When to split.
LEAST_GAIN = 1.06
"""More replicas must promise this speed-up over fewer, since the estimate is rough."""
LEAST_KERNEL = 120e-6
"""A call that has no kernel as long as this gains nothing, however many it has."""

# GPUs. None of these is measured.
GPU_SPEED = 600
"""A GPU runs a large kernel so many times as fast as one core."""
GPU_LINK_BYTE = 1 / 20e9
"""The parameters go down a link between GPUs, and their gradients come back."""
LEAST_GPU_GAIN = 1.3
USUAL_LENGTH = 256
"""For GPUs, every sequence counts as so long, since each batch may be padded to another length."""


class Kernel(NamedTuple):
    """The forward pass of one torch call, in one core's seconds."""

    on_rows: float
    """The part that replicas divide."""
    repeated: float
    serial_part: float
    has_backward: bool


class Work(NamedTuple):
    """All that the cost model knows about a call."""

    rows: int
    kernels: Mapping[Kernel, int]
    """How often each kernel runs."""
    meetings: int
    """How often the replicas would exchange something, in both passes."""
    traffic_bytes: int
    gradient_bytes: int
    is_tracked: bool
    longest_kernel: float = 0.0
    """The most seconds that one kernel could spend on rows, in any precision, in training or not."""


def seconds(work: Work, replicas: int, threads: int) -> float:
    """Estimate the call and its backward pass, with so many replicas of so many threads. One is the plain model."""
    share, total = -(-work.rows // replicas) / work.rows, 0.0
    for kernel, count in work.kernels.items():
        alone = kernel.on_rows * share + kernel.repeated
        busy = min(max(alone / GRAIN, 1), threads)
        forward = PLAIN_CALL + alone * (kernel.serial_part + (1 - kernel.serial_part) / busy)
        total += count * forward * (1 + BACKWARD * kernel.has_backward)
    if replicas == 1:
        return total
    passes = 1 + any(kernel.has_backward for kernel in work.kernels)
    return (
        total * STRAGGLING
        + passes * (SPLIT_CALL + replicas * REPLICA + work.traffic_bytes * TRAFFIC_BYTE)
        + sum(work.kernels.values()) * (LAYER + work.is_tracked * TRACKED_CALL)
        + work.meetings * MEETING
        + work.gradient_bytes * GRADIENT_BYTE / threads
    )


def speed_ups(work: Work, cores: int, threads: int) -> dict[int, float]:
    """Estimate the gain of each count of replicas that is worth a look. The plain model has `threads` threads."""
    most = min(cores, work.rows)
    counts = sorted({most, *(cores // each for each in range(1, cores) if cores // each <= most)} - {1})
    plain = seconds(work, 1, threads)
    return {count: plain / seconds(work, count, max(1, threads // count)) for count in counts}


def speed_up_on_gpus(work: Work, count: int) -> float:
    """Estimate the gain of so many GPUs. A step takes as long as the host or as the kernels, whichever is slower."""
    passes = {kernel: times * (1 + BACKWARD * kernel.has_backward) for kernel, times in work.kernels.items()}
    kernels = sum(times * kernel.on_rows for kernel, times in passes.items()) / GPU_SPEED
    host, share = sum(passes.values()) * PLAIN_CALL, -(-work.rows // count) / work.rows
    busier_host = host + sum(work.kernels.values()) * (LAYER + TRACKED_CALL) + work.meetings * MEETING
    transfers = 2 * (work.gradient_bytes + work.traffic_bytes) * GPU_LINK_BYTE
    return max(host, kernels) / (max(busier_host, kernels * share * STRAGGLING) + 2 * SPLIT_CALL + transfers)


def best_count(gains: Mapping[int, float]) -> int:
    """Return the fewest replicas that come near the largest gain, or 1 if that gain is within the estimate's error."""
    largest = max(gains.values(), default=0.0)
    return min((count for count, gain in gains.items() if gain >= max(largest / LEAST_GAIN, LEAST_GAIN)), default=1)
