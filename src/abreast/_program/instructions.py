"""The instructions that the caller sends. Every replica runs the same ones, in the same order, on its own rows.

A replica keeps what they make in *registers*. Both sides count the instructions, and the results of the one with serial
number `n` go to the registers `first_register(n)`, `first_register(n) + 1` and so on. So no instruction names its
results, and the caller need not wait to learn where they are.

The two commonest are plain integers, which need no pickling:

- A tuple `(template, operands, seed)` calls a torch function. The first two are registers, and the seed is for dropout.
- The number of a register frees it. That has no serial number.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from .._sharding.context import Division
from .._sharding.placement import Partition, Placement
from .._torch.rng import Seeds
from .._torch.settings import Settings

RESULT_BITS = 32
STASH = (1 << RESULT_BITS) - 1
"""Under a checkpoint, this result of a call holds the tensors that it has saved for the backward pass."""


def first_register(serial: int) -> int:
    return serial << RESULT_BITS


def serial_of(register: int) -> int:
    """Return the serial number of the instruction that fills a register."""
    return register >> RESULT_BITS


class Saving(Enum):
    """Where a call keeps the tensors that it saves for the backward pass, if not in its node as usual."""

    ON_THE_HOST = auto()
    IN_A_STASH = auto()
    """For a checkpoint's second run, which fills the stash."""
    NOWHERE = auto()
    """In its first run, the stash only takes note of them."""


class Configure(NamedTuple):
    """Run the following instructions under this division of the batch, and these settings of the user's."""

    division: Division
    settings: Settings
    saving: Saving | None


class Define(NamedTuple):
    """Keep a template: a call of a torch function, with the class `Tensor` in the place of each tensor."""

    func: Any
    """The function, or its name in `torch.Tensor` or `torch.nn.functional` if it cannot be pickled."""
    args: Sequence[Any]
    kwargs: dict[str, Any]
    copies_target: bool
    """Whether the function is to edit a copy of its first operand, which then comes first among the results."""


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


class ProgramCall(NamedTuple):
    """One call of a program. A program's *slots* are its operands, and then the results of its calls in order."""

    template: int
    operands: tuple[int, ...]
    """Their slots."""
    results: int | None
    """How many of the results get slots, unless there is just one that is not in a tuple."""


class ProgramResult(NamedTuple):
    """One result of a program, with the layout of the whole tensor."""

    slot: int
    requires_grad: bool
    layout: Layout
    placement: Placement


class DefineProgram(NamedTuple):
    """Keep a template that makes many calls, which all have shortcuts, through a backend of `torch.compile`."""

    calls: Sequence[ProgramCall]
    results: Sequence[ProgramResult]
    backend: bytes
    draws: bool
    is_dynamic: bool
    """Whether programs that differ from it only in sizes are to be expected."""


class Load(NamedTuple):
    """Take this replica's copy of a tensor that the caller has sent, or of its own part if there is a placement."""

    ticket: Any
    """What the transport needs in order to find it."""
    shape: tuple[int, ...]
    """The tensor's shape. Axes along which it is only broadcast have been sent with length one."""
    strides: tuple[int, ...]
    placement: Placement | None


class MapWeights(NamedTuple):
    """Keep the storages at these locations of the transport's parameter buffer."""

    locations: Sequence[Any]


class ViewWeight(NamedTuple):
    """Make a tensor on one of the storages that `MapWeights` has kept."""

    storages: int
    position: int
    layout: Layout


class NoteEdits(NamedTuple):
    """Count an edit of these weights, so that autograd objects to the same ones as in the plain model."""

    weights: Sequence[int]


class MakeLeaf(NamedTuple):
    """Make a replicated tensor an input of the tape. Its gradient is summed over the replicas."""

    value: int


class Enter(NamedTuple):
    """Make a sharded tensor an input of the tape. The results are its alias there, and the edge behind that."""

    value: int


class Conform(NamedTuple):
    """Give a result the dtype and layout that it has in a caller whose kind of device is not the workers'."""

    value: int
    layout: Layout


class KeepEdges(NamedTuple):
    """Keep the places of these tensors on the tape, from which a backward pass can start."""

    values: Sequence[int]


class Gather(NamedTuple):
    """Bring these sharded tensors to the caller."""

    values: Sequence[int]
    layouts: Sequence[tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]]
    """The dtype, shape and strides of each whole tensor."""
    ticket: Any


class Meet(NamedTuple):
    """Wait until every replica has got here."""


class EmptyStashes(NamedTuple):
    """Drop the tensors that some calls under a checkpoint have saved."""

    stashes: Sequence[int]


class RefillStashes(NamedTuple):
    """Fill stashes from those of the same calls in the checkpoint's second run."""

    stashes: Sequence[int]
    recomputed: Sequence[int]


class Start(NamedTuple):
    """One place at which a backward pass starts."""

    edge: int
    gradient: int
    is_term: bool
    """Whether the tensor there is this replica's term of a sum. Otherwise it is sharded or replicated."""


class Backward(NamedTuple):
    """Run the tape backward. The results are the gradients at `entries`, `stops` and, for a new graph, `leaves`."""

    starts: Sequence[Start]
    leaves: Sequence[int]
    entries: Sequence[int]
    stops: Sequence[int]
    """The edges within the tape at which the gradient is to be caught, and to go no further."""
    unwanted: Sequence[int]
    """The other leaves and entries that the pass could reach."""
    keep_graph: bool
    create_graph: bool
    is_uniform: bool
    """Whether the replicas' graphs are known to be alike, and to hold none of the user's code."""
    sum_key: int
    """A key that is the same for passes whose leaves are laid out alike."""
    sparse: Sequence[int]
    """The positions in `leaves` of those that promise sparse gradients."""
    buffer: int
    """The transport's buffer for the sums."""


class CallRowwise(NamedTuple):
    """Call a function of the user's on plain shares, and keep the tensors in its result."""

    pickled: bytes
    """The function and its arguments. If empty, the result is the `Writes` of the last call, which has failed."""
    operands: Sequence[int]
    shares: int
    """How many of the operands are shares. They come first."""
    written: Sequence[int]
    """The positions of the operands that the function may write to, such as buffers."""
    rows: Partition
    seeds: Seeds
    parameters: dict[int, bool]
    """The positions of the operands that are parameters, and whether each has a gradient."""


class Joining(NamedTuple):
    """How one tensor of the whole batch is made of those that a `rowwise` function has returned."""

    positions: tuple[int | None, ...]
    """Which of each rank's tensors is its part, if it has one."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    requires_grad: bool
    placement: Placement | None
    weights: tuple[float, ...] = ()
    """Without a placement, it is the sum of the parts with these weights."""
    is_on_host: bool = False
    like: tuple[int, ...] = ()
    """Strides that say how its axes are ordered in memory."""
    upstream: tuple[int, ...] = ()
    """If the caller has no rows, the tensors of rank 1 that its part was computed from."""


class Join(NamedTuple):
    """Make tensors of the whole batch from those that `CallRowwise` has kept."""

    kept: int
    joinings: Sequence[Joining]
