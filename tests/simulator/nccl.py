"""This stand-in for `torch.distributed.ProcessGroupNCCL` takes the same calls, and refuses what that refuses."""

import atexit
import functools
import os
import time
import weakref
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

from .communicator import Communicator, Operation

_REDUCTIONS = {"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
_UNDEFINED = -(2**31)
WITHOUT_PEER_ACCESS, ABORT_SECONDS = "SIMULATOR_WITHOUT_PEER_ACCESS", "SIMULATOR_ABORT_SECONDS"
"""These environment variables make the GPUs like T4s, and an abort slow."""

_aborting = []


@atexit.register
def _crash_if_aborting():
    """A thread that is still in NCCL's abort at exit takes the process down."""
    if _aborting:
        os.abort()


def _unseen_by_modes(method):
    """The real methods are C++, whose look at a tensor no `__torch_function__` sees."""

    @functools.wraps(method)
    def run(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return method(*args, **kwargs)

    return run


class Work:
    """The handle on an operation that has been issued."""

    def __init__(self, end):
        self._end = end

    def wait(self, timeout=timedelta(0)):
        """Make the current stream wait. The host waits too only if there is a timeout."""
        torch.accelerator.current_stream(self._end.device).wait_event(self._end)
        give_up = time.monotonic() + timeout.total_seconds()
        while timeout and not self.is_completed():
            if time.monotonic() > give_up:
                raise dist.DistBackendError(f"An NCCL operation has run for {timeout} before timing out.")
            time.sleep(0.001)
        return True

    def is_completed(self):
        return self._end.query()


class ProcessGroupNCCL:
    """One rank of a group. Without an eager connection, it makes each communicator when it first needs it."""

    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.is_high_priority_stream = is_high_priority_stream
            self.config = SimpleNamespace(blocking=_UNDEFINED)
            self._timeout = timedelta(minutes=10)

    def __init__(self, store, rank, size, options=None):
        self.options = options or self.Options()
        self._store, self._rank, self._size = store, rank, size
        self._others = [other for other in range(size) if other != rank]
        self._communicators = {}
        self._is_eager = self._is_aborted = False
        self._coalesced = None
        weakref.finalize(self, _abort_all, self._communicators).atexit = False

    def rank(self):
        return self._rank

    def size(self):
        return self._size

    @_unseen_by_modes
    def eager_connect_single_device(self, device):
        self._is_eager = True
        if not self.options.config.blocking:
            raise NotImplementedError("A non-blocking communicator starts a thread for each operation, and may hang.")
        if os.environ.get(WITHOUT_PEER_ACCESS) and os.environ.get("NCCL_CUMEM_HOST_ENABLE") != "0":
            raise dist.DistBackendError("Cuda failure 217 'peer access is not supported between these two devices'")
        self._communicator(device, range(self._size)).wait_until_connected()

    def abort(self):
        self._is_aborted = True
        _aborting.append(self)
        _abort_all(self._communicators)
        time.sleep(float(os.environ.get(ABORT_SECONDS, 0)))
        _aborting.remove(self)

    def _start_coalescing(self):
        if self._coalesced is not None:
            raise RuntimeError("Coalescing has been started already.")
        self._coalesced = []

    @_unseen_by_modes
    def _end_coalescing(self):
        operations, self._coalesced = self._coalesced, None
        return self._issue(operations, range(self._size)) if operations else None

    @_unseen_by_modes
    def send(self, tensors, peer, tag):
        return self._submit(Operation("send", _form(tensor := _only(tensors)), [self._peer(peer)], tensor, None))

    @_unseen_by_modes
    def recv(self, tensors, peer, tag):
        return self._submit(Operation("recv", _form(tensor := _only(tensors)), [self._peer(peer)], None, tensor))

    @_unseen_by_modes
    def broadcast(self, tensors, options=None):
        tensor, root = _only(tensors), (options or dist.BroadcastOptions()).rootRank
        ends = (tensor, None) if root == self._rank else (None, tensor)
        return self._submit(Operation("broadcast", (*_form(tensor), root), self._others, *ends), options)

    @_unseen_by_modes
    def reduce(self, tensors, options=None):
        tensor, options = _only(tensors), options or dist.ReduceOptions()
        kind, combine = _reduction(tensor, options)
        signature, target = (*_form(tensor), kind, options.rootRank), tensor if options.rootRank == self._rank else None
        return self._submit(Operation("reduce", signature, self._others, tensor, target, combine), options)

    @_unseen_by_modes
    def allreduce(self, tensors, options=None):
        kind, combine = _reduction(tensor := _only(tensors), options or dist.AllreduceOptions())
        operation = Operation("allreduce", (*_form(tensor), kind), self._others, tensor, tensor, combine)
        return self._submit(operation, options)

    @_unseen_by_modes
    def _allgather_base(self, whole, own, options=None):
        if _form(_only([whole])) != (own.dtype, _only([own]).numel() * self._size):
            raise ValueError("The output must have the input's dtype, and its size times the number of ranks.")
        return self._submit(Operation("allgather", _form(own), self._others, own, whole), options)

    def _peer(self, rank):
        if rank not in self._others:
            raise ValueError(f"Rank {self._rank} of {self._size} has no peer {rank}.")
        return rank

    def _submit(self, operation, options=None):
        if self._coalesced is not None:
            return self._coalesced.append(operation)
        is_a_pair = operation.name in ("send", "recv") and not self._is_eager
        work = self._issue([operation], sorted([self._rank, *operation.peers]) if is_a_pair else range(self._size))
        if getattr(options, "asyncOp", True):
            return work
        work.wait()  # The real one would run on the current stream, and give no handle.
        return None

    def _issue(self, operations, ranks):
        devices = {tensor.device for it in operations for tensor in (it.source, it.target) if tensor is not None}
        if len(devices) > 1:
            raise ValueError(f"NCCL takes tensors on one device for each rank, but got {devices}.")
        return Work(self._communicator(devices.pop(), ranks).issue(operations))

    def _communicator(self, device, ranks):
        if (name := str(ranks)) not in self._communicators and not self._is_aborted:
            self._communicators[name] = Communicator(self._store, name, self._rank, ranks, device)
        if self._is_aborted:
            _abort_all(self._communicators)
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self._rank}.")
        if device != (connected := self._communicators[name].stream.device):
            raise ValueError(f"This rank is connected on {connected}, but got a tensor on {device}.")
        return self._communicators[name]


def _abort_all(communicators):
    """An operation of one may be waiting for another's, so none is waited for until all have been told."""
    for communicator in (all_of_them := list(communicators.values())):
        communicator.abort()
    for communicator in all_of_them:
        communicator.join()


def _form(tensor):
    return tensor.dtype, tensor.numel()


def _only(tensors):
    (tensor,) = tensors
    if tensor.device.type != "sim" or tensor.layout != torch.strided:
        raise ValueError("Tensors must be on a GPU and dense")
    if not tensor.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    if tensor.dtype in (torch.int16, torch.uint16, torch.uint32, torch.uint64):
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
    return tensor


def _reduction(tensor, options):
    """Return the name of a reduction, and the function that applies it to the ranks' bytes."""
    if (dtype := tensor.dtype).is_complex:
        raise TypeError(f"Input tensor data type is not supported for NCCL's reductions: {dtype}")
    (kind,) = [name for name in _REDUCTIONS if options.reduceOp == getattr(dist.ReduceOp, name)]

    def combine(parts):
        total = functools.reduce(_REDUCTIONS[kind], [torch.frombuffer(bytearray(it), dtype=dtype) for it in parts])
        return (total / len(parts) if kind == "AVG" else total).to(dtype).view(torch.uint8).numpy().tobytes()

    return kind, combine
