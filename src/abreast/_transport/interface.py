"""`Transport` is all that the rest of abreast knows about how tensors get from one process to another.

The caller and each worker hold one *end* of it. It keeps the workers' parameters up to date, scatters and gathers
tensors, serves the collectives, and sums the weights' gradients. Instructions go over a socket beside it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage

from .._errors import TransferError
from .._system.waiting import WaitCheck
from .peers import Peers, Relay

LOOPBACK = "127.0.0.1"
_MOST_CACHED_SUMS = 64

TensorLayout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]
"""The dtype, shape and strides of a dense tensor."""


class Placing(Protocol):
    """A placement, which says what each replica holds of a tensor."""

    def local_shape(self, shape: Sequence[int], rank: int) -> tuple[int, ...]: ...

    def part(self, whole: Tensor, rank: int) -> Tensor: ...

    def put(self, whole: Tensor, rank: int, part: Tensor) -> None: ...


Part = tuple[Tensor, Placing, TensorLayout]
"""A replica's part of a tensor, with its placement and the layout of the whole."""


class Endpoint(NamedTuple):
    """An endpoint describes one end of a transport."""

    number: int
    """This end's number: 0 for the caller, and from 1 for the workers. It is also the rank of its replica."""
    workers: int
    caller_has_rows: bool
    device: torch.device
    host: str = LOOPBACK
    """The address at which the other ends reach this one."""
    has_gpus: bool = False
    """Whether the workers are on GPUs, wherever this end is."""
    tries_nccl: bool = False


class SharedFile(ABC):
    """An open file of a transport's. Within a frame, it reaches a local worker as a descriptor."""

    descriptor: int

    @classmethod
    @abstractmethod
    def received(cls, descriptor: int) -> "SharedFile":
        """Take over a descriptor that has arrived."""


class ParameterBuffer(Protocol):
    """A parameter buffer is the memory from which the replicas read some of the model's tensors."""

    @property
    def locations(self) -> Sequence[Any]:
        """For each tensor, the value from which `Transport.storage_at` makes its storage in any process."""

    def is_in_common(self, index: int) -> bool:
        """Tell whether the workers read a tensor's own memory, and not a copy."""

    def sync(self, is_for_backward: bool = False) -> None:
        """Have the instructions that are sent from now on see the values that the tensors have now."""

    def check_later(self, indices: Iterable[int]) -> Callable[[], bool] | None:
        """Return what tells, after a backward pass, whether any of these tensors had changed since the last `sync`.

        That spares a wait for a GPU. `None` means that `sync` has to be called before the pass.
        """


class Contribution(NamedTuple):
    """A replica reports this about its part in a gradient sum."""

    present: list[bool]
    """For each weight, whether this replica has put a gradient into the sum."""
    loose: dict[int, Tensor]
    """The gradients that the sum could not take, such as sparse ones."""


class FactorRows(NamedTuple):
    """The number of rows that one replica has put through a weight: in matrix products, and as indices."""

    products: int
    lookups: int


class GradientSum(Protocol):
    """The sum of some weights' gradients over the replicas, for one pass at a time. The methods are in order."""

    @property
    def factorable(self) -> Collection[int]:
        """The weights for which it may want the factors of the gradient, and not the gradient."""

    def reserve(self) -> int:
        """In the caller, prepare for a backward pass. Return the number of the buffer that will hold the totals."""

    def reducing(self, weights: Sequence[Tensor], buffer: int, is_uniform: bool) -> AbstractContextManager[None]:
        """Surround a pass and `contribute`. This may take gradients out of `.grad` as they come.

        `is_uniform` says that they come once each, and in the same order in every replica.
        """

    def choose_factored(self, rows: Mapping[int, FactorRows]) -> Collection[int]:
        """Return those of the offered weights for which this replica is to call `add_factors`."""

    def add_factors(self, index: int, left: Tensor, right: Tensor) -> None:
        """Add `left.T @ right` to a gradient. If `left` is a vector, add the rows of `right` at those indices."""

    def contribute(self, gradients: Sequence[Tensor | None], are_own: bool) -> Contribution:
        """Add what is left of this replica's gradients. `are_own` says that no graph holds them."""

    def collect(self, buffer: int, present: Sequence[bool]) -> list[Tensor | None]:
        """Finish, once every replica has contributed. In the caller, return totals that nothing will overwrite."""


class WorkerEnds(Protocol):
    """Through this, the caller's end calls methods of the workers' ends, after the instructions that it has sent."""

    def call_everywhere(self, method: str, *arguments: Any, is_slow: bool = False) -> list[Any]:
        """Call a method of every end, the caller's included, and wait for its transfers. Return what workers return.

        A call that `is_slow` may take as long as a worker's start, whatever the user's time limit.
        """

    def notify(self, method: str, *arguments: Any) -> None:
        """Have every worker's end call a method, without waiting for that."""

    def check(self) -> WaitCheck:
        """Return the check for one wait of the caller's for a transfer."""


class Transfers:
    """The transfers that an end has under way in the background, for any thread to watch. Shared memory has none."""

    hold_up_workers = False
    """Whether a worker may have to wait for another without the caller being able to see that."""
    are_in_doubt = False
    """Whether the other ends may have started a transfer that an exception has kept this end from starting."""
    reductions = 0
    """How many transfers this end has started that need every replica to have started them too."""

    def post(self) -> None:
        """In the caller, start the transfers for the tickets that the workers have been sent."""

    def can_block(self) -> bool:
        """Tell whether a transfer that waits for another end can block this process, until `abort` is called."""
        return False

    def started(self) -> int:
        return 0

    def are_unfinished(self) -> bool:
        return False

    def own_failure(self) -> TransferError | None:
        """Return how a transfer has failed at this end, which other ends may have noticed first."""
        return None

    def abort(self) -> None:
        """End the transfers that are under way, and have all further ones fail. This returns soon."""


class Transport(ABC):
    """One process's end of a transport. A worker's is made with the descriptors that the caller's gives it."""

    staying_bytes = math.inf
    """An output of this size had better stay with the replicas than be gathered."""
    unread_bytes = 0
    """How much `send` keeps for workers that may not have taken it yet."""
    transfers = Transfers()

    def __init__(self, endpoint: Endpoint, descriptors: Sequence[int] = ()) -> None:
        self.endpoint = endpoint
        self.device = endpoint.device
        self._sums: dict[int, GradientSum] = {}

    def descriptors_for(self, number: int) -> Sequence[int]:
        """In the caller, return the open files that a worker's end needs."""
        return ()

    @abstractmethod
    def open(self, relay: Relay, workers: WorkerEnds | None = None) -> Peers:
        """Take up work, and return this replica's peers. Only the caller has `workers`."""

    @abstractmethod
    def begin(self, ticket: Any = None) -> Any:
        """Get in step with the replicas that the relay now has. The caller returns the ticket for the workers."""

    @abstractmethod
    def close(self) -> None:
        """Give up any transfer that is under way. This returns soon, whatever has become of the other ends."""

    @abstractmethod
    def parameter_buffer(self, tensors: Sequence[Tensor]) -> ParameterBuffer:
        """In the caller, make adopted tensors readable in every process."""

    @abstractmethod
    def storage_at(self, location: Any) -> UntypedStorage:
        """Return this process's storage for one of a parameter buffer's locations."""

    @abstractmethod
    def send(self, tensor: Tensor, strides: tuple[int, ...], placement: Placing | None) -> Any:
        """In the caller, take a copy of a tensor for the workers, and return their ticket for it.

        Each gets its part, or all of it if there is no placement, with its axes in the order that `strides` have.
        """

    @abstractmethod
    def receive(self, ticket: Any) -> Tensor:
        """In a worker, return what the caller has sent, in memory of its own."""

    @abstractmethod
    def gathering_ticket(self, parts: Sequence[Tensor], sizes: Sequence[int], are_outputs: bool) -> Any:
        """In the caller, prepare to gather tensors of so many bytes. Outputs may lie in memory that cannot grow."""

    @abstractmethod
    def gather(self, parts: Sequence[Part], ticket: Any) -> list[Tensor]:
        """Hand over this replica's parts. In the caller, return the whole tensors."""

    @abstractmethod
    def wait(self, check: WaitCheck = None) -> None:
        """Have all that follows find this end's transfers complete."""

    def gradient_sum(self, key: int, weights: Sequence[Tensor], sparse: Collection[int]) -> GradientSum:
        """Return the sum for gradients that are shaped like `weights`. `key` is the same whenever those are alike."""
        if key not in self._sums:
            if len(self._sums) == _MOST_CACHED_SUMS:
                del self._sums[next(iter(self._sums))]
            self._sums[key] = self._new_gradient_sum(weights, sparse)
        return self._sums[key]

    @abstractmethod
    def _new_gradient_sum(self, weights: Sequence[Tensor], sparse: Collection[int]) -> GradientSum:
        """Lay out a sum of gradients, without keeping the weights alive."""
