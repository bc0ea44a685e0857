"""`Transport` is all that the rest of abreast knows about how tensors get from one process to another.

The caller and each worker hold one *end* of it. It keeps the workers' parameters up to date, carries the tensors of
messages, serves the collectives, and sums the weights' gradients. Small messages go over a socket beside it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage

from .._errors import TransferError
from .._system.pages import PrivateMapping
from .._system.waiting import WaitCheck
from .peers import Peers, Relay

LOOPBACK = "127.0.0.1"
_MOST_CACHED_SUMS = 16

View = Callable[[int, torch.dtype, tuple[int, ...], tuple[int, ...]], Tensor]
"""This returns the tensor at an offset of a packet, with a dtype, shape and strides."""


TensorLayout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]
"""This is the dtype, shape and strides of a dense tensor."""


class Endpoint(NamedTuple):
    """An endpoint describes one end of a transport."""

    number: int
    """It is 0 for the caller, and counts the workers from 1."""
    workers: int
    caller_is_replica: bool
    device: torch.device
    host: str = LOOPBACK
    """The address at which the other ends reach this one."""
    has_gpus: bool = False
    """Whether the replicas are on GPUs, wherever this end is."""
    tries_nccl: bool = False


class SharedFile(ABC):
    """This is an open file of a transport's. Within a message, it reaches a local worker as a descriptor."""

    descriptor: int

    @classmethod
    @abstractmethod
    def received(cls, descriptor: int) -> "SharedFile":
        """Take over a descriptor that has arrived."""


class Mailbox(Protocol):
    """A mailbox carries the tensors of each message between two ends, side by side in a packet."""

    @property
    def device(self) -> torch.device:
        """It carries only tensors that are on this device."""

    @property
    def alone_from(self) -> float:
        """The bytes of a dense tensor of this size are sent as a packet of their own, which spares copying them."""

    def prepare(self, size: int) -> tuple[View, Any]:
        """Return a packet to fill, and what `send` takes for it."""

    def send(self, packet: Any) -> None:
        """Have a packet sent at the next `Transport.post`."""

    def accept(self, size: int) -> View:
        """Return the other end's next packet, which is filled once `Transport.wait` has returned."""


class ParameterBuffer(Protocol):
    """A parameter buffer is the memory from which the replicas read some of the model's tensors."""

    @property
    def locations(self) -> Sequence[Any]:
        """For each tensor, the value from which `Transport.storage_at` makes its storage in any process."""

    def sync(self, is_for_backward: bool = False) -> None:
        """Have the next job see the values that the tensors have now."""


class ModelWeights(NamedTuple):
    """These are the weights of one snapshot of the model, as one process holds them."""

    number: int
    """It names the snapshot, and is the same in every process."""
    tensors: Sequence[Tensor]
    sparse: frozenset[int]
    """The indices of those that promise sparse gradients."""


class Contribution(NamedTuple):
    """A replica reports this about its part in a gradient sum."""

    present: list[bool]
    """For each trainable weight, whether this replica has put a gradient into the sum."""
    loose: dict[int, Tensor]
    """The gradients that the sum could not take, such as sparse ones. They travel with the reply."""
    totals: Sequence[Tensor] = ()
    """From replica 0: the sums, if that is where the transport leaves them."""


class FactorRows(NamedTuple):
    """This counts the rows that one replica has put through a weight: in matrix products, and as indices."""

    products: int
    lookups: int


class GradientSum(Protocol):
    """It sums the trainable weights' gradients over the replicas, one pass at a time. The methods are in order."""

    @property
    def factorable(self) -> Collection[int]:
        """The weights for which it may want the factors of the gradient, and not the gradient."""

    def reserve(self) -> int:
        """In the caller, prepare for a backward pass. Return the number of the buffer that will hold the totals."""

    def reducing(self, weights: Sequence[Tensor], buffer: int) -> AbstractContextManager[None]:
        """In each replica, surround its pass and `contribute`. This may take gradients out of `.grad` as they come."""

    def choose_factored(self, rows: Mapping[int, FactorRows]) -> Collection[int]:
        """Return those of the offered weights for which this replica is to call `add_factors`."""

    def add_factors(self, index: int, left: Tensor, right: Tensor) -> None:
        """Add `left.T @ right` to a gradient. If `left` is a vector, add the rows of `right` at those indices."""

    def contribute(self, gradients: Sequence[Tensor | None], are_own: bool) -> Contribution:
        """In each replica, add what is left of its gradients. `are_own` says that no graph holds them."""

    def collect(self, buffer: int, present: Sequence[bool], first: Contribution) -> list[Tensor | None]:
        """In the caller, return the totals, which nothing will overwrite. `first` is replica 0's report."""


class PassPlan(NamedTuple):
    """This is what a transport needs to know of a job for the replicas."""

    replicas: int
    kind: int = 0
    """Passes of one kind are likely to make the same collectives."""
    gradient_sum: GradientSum | None = None


class OutputBuffers(Protocol):
    """In these, each replica writes its part of the whole outputs, so that the caller has nothing to gather."""

    def reserve(self, workers: "WorkerEnds") -> int:
        """In the caller, return the number of the buffer for the next forward pass."""

    def open(self, buffer: int, layouts: Sequence[TensorLayout]) -> list[Tensor]:
        """In each replica, return the whole outputs."""

    def collect(self, buffer: int, layouts: Sequence[TensorLayout]) -> list[Tensor]:
        """In the caller, return the finished outputs, which nothing will overwrite."""


class WorkerEnds(Protocol):
    """Through this, the caller's end calls methods of the workers' ends."""

    def call_everywhere(self, method: str, *arguments: Any, is_slow: bool = False) -> list[Any]:
        """Call a method of every end, the caller's included, and wait for its transfers. Return what workers return.

        A call that `is_slow` may take as long as a worker's start, whatever the user's time limit.
        """

    def notify(self, count: int, method: str, *arguments: Any) -> None:
        """Have the ends of the first so many workers call a method, without waiting for that."""


class Transport(ABC):
    """This is one process's end of a transport. A worker's is made with the descriptors that the caller's gives it."""

    outputs: OutputBuffers | None = None
    """Without them, the replicas' parts of the outputs travel with their replies."""
    holds_up_workers = False
    """Whether a worker may have to wait for another without the caller being able to see that."""

    def __init__(self, endpoint: Endpoint, descriptors: Sequence[int] = ()) -> None:
        self.endpoint = endpoint
        self.device = endpoint.device
        self._sums: dict[tuple[int, tuple[bool, ...], int], GradientSum] = {}

    @abstractmethod
    def descriptors_for(self, number: int) -> Sequence[int]:
        """In the caller, return the open files that a worker's end needs."""

    @abstractmethod
    def close(self) -> None:
        """Give up any transfer that is under way. This returns soon, whatever has become of the other ends."""

    # Parameters

    @staticmethod
    @abstractmethod
    def adopt_parameters(tensors: Sequence[Tensor]) -> None:
        """Move the model's own tensors to where this kind of transport wants them, which needs no workers."""

    @staticmethod
    @abstractmethod
    def release_parameters(tensors: Iterable[Tensor]) -> None:
        """Undo `adopt_parameters`, also for the tensors' gradients."""

    @abstractmethod
    def parameter_buffer(self, tensors: Sequence[Tensor], workers: WorkerEnds) -> ParameterBuffer:
        """In the caller, make adopted tensors readable in every process."""

    @abstractmethod
    def storage_at(self, location: Any) -> UntypedStorage:
        """Return this process's storage for one of a parameter buffer's locations."""

    @abstractmethod
    def await_parameters(self, location: Any = None) -> None:
        """In a pass, wait for the storage at a location to arrive, or for all."""

    def has_parameters_under_way(self) -> bool:
        return False

    @staticmethod
    def lend_buffers(tensors: Sequence[Tensor]) -> bool:
        """Prepare large buffers to be read from a parameter buffer with `borrow`, and tell whether that is possible."""
        return False

    def borrow(self, location: Any) -> PrivateMapping:
        """Return a lent buffer's memory, in which a replica's writes stay its own."""
        raise NotImplementedError

    # Jobs

    @abstractmethod
    def mailboxes(self, number: int) -> Sequence[Mailbox]:
        """Return the mailboxes for messages to and from another end, each for the tensors on one device."""

    @abstractmethod
    def audiences(self, workers: int) -> Sequence[range]:
        """Divide the indices of the first workers into those that one message reaches together."""

    @abstractmethod
    def dispatching(self, workers: WorkerEnds, plan: PassPlan | None) -> AbstractContextManager[None]:
        """In the caller, surround the sending of a job with the transfers for it. A job for the ends has no plan."""

    @abstractmethod
    def post(self) -> None:
        """Start the transfers of the packets that have been sent or accepted."""

    @abstractmethod
    def wait(self, check: WaitCheck = None) -> None:
        """Post, and have all that follows find this end's transfers complete."""

    @abstractmethod
    def peers(self, relay: Relay) -> AbstractContextManager[Peers]:
        """Surround one pass of this process's replica, and yield its peers."""

    @abstractmethod
    def miss_pass(self, relay: Relay) -> None:
        """In a worker whose job has failed, do what the other ends need of it if it never got to `peers`."""

    # What a watchdog needs. Any thread may use these.

    @property
    def can_block(self) -> bool:
        """Whether a transfer that waits for another end can block this process, until `abort` is called."""
        return False

    def transfers_started(self) -> int:
        return 0

    def has_unfinished_transfer(self) -> bool:
        return False

    def own_failure(self) -> TransferError | None:
        """Return how a transfer has failed at this end in the background, which other ends may have noticed first."""
        return None

    @abstractmethod
    def abort(self) -> None:
        """End the transfers that are under way, and have all further ones fail. This returns soon."""

    # Gradients

    @abstractmethod
    def require_room_to_train(self, gradient_bytes: Callable[[], int]) -> None:
        """In the caller, raise `MemoryError` if it is certain that the gradients will not fit."""

    def gradient_sum(self, weights: ModelWeights, trainable: tuple[bool, ...], replicas: int) -> GradientSum:
        """Return the sum for a pass of so many replicas. The caller and a replica in its process get the same one."""
        if (key := (weights.number, trainable, replicas)) not in self._sums:
            if len(self._sums) == _MOST_CACHED_SUMS:
                self._sums.clear()
            indices = [index for index, is_trainable in enumerate(trainable) if is_trainable]
            sparse = {position for position, index in enumerate(indices) if index in weights.sparse}
            self._sums[key] = self._new_gradient_sum([weights.tensors[it] for it in indices], sparse, replicas)
        return self._sums[key]

    @abstractmethod
    def _new_gradient_sum(self, weights: Sequence[Tensor], sparse: set[int], replicas: int) -> GradientSum:
        """Lay out a sum of gradients that are shaped like `weights`, without keeping those alive."""
