"""The names that only code for GPUs uses. A CUDA build has them without a driver, which `make on-torch` relies on."""

import contextlib
import datetime
import functools
import sys
from pathlib import Path

import pytest
import torch

from abreast._torch.distributed import nccl_backend
from abreast._transport.distributed import backends
from tests.support import run_script

on_a_cuda_build = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")

SYNC_BATCH_NORM = {
    "batch_norm_stats": "input eps",
    "batch_norm_gather_stats_with_counts": "input mean invstd running_mean running_var momentum eps counts",
    "batch_norm_elemt": "input weight bias mean invstd eps",
    "batch_norm_backward_reduce": "grad_out input mean invstd weight input_g weight_g bias_g",
    "batch_norm_backward_elemt": "grad_out input mean invstd weight sum_dy sum_dy_xmu count",
}


@on_a_cuda_build
def test_nccls_options():
    options = torch.distributed.ProcessGroupNCCL.Options()
    options._timeout, options.is_high_priority_stream = datetime.timedelta(seconds=9), True
    options.config.blocking = 0
    assert (options._timeout.seconds, options.is_high_priority_stream, options.config.blocking) == (9, True, 0)


@on_a_cuda_build
def test_nccls_constructor_takes_our_arguments():
    """Without a GPU it refuses, but only after it has accepted their types."""
    refusal = pytest.raises(ValueError, match="only supported with GPUs")
    with contextlib.nullcontext() if torch.cuda.is_available() else refusal:
        nccl_backend(torch.distributed.HashStore(), 0, 1, datetime.timedelta(seconds=9)).abort()


class NcclsBindings:
    """This calls the real methods of NCCL's class, which check their arguments, on torch's backend that sends nothing.

    The class inherits them from `Backend`, which stands for it in a build without CUDA.
    """

    def __init__(self, rank, size):
        c10d = torch._C._distributed_c10d
        self._class = c10d.ProcessGroupNCCL if torch.backends.cuda.is_built() else c10d.Backend
        self._backend, self.used = c10d.FakeProcessGroup._create_internal(rank, size), set()

    def __getattr__(self, name):
        self.used.add(name)
        return functools.partial(getattr(self._class, name), self._backend)


def test_nccls_methods_take_every_call_that_the_transport_makes(monkeypatch):
    bindings = NcclsBindings(rank=0, size=2)
    monkeypatch.setattr(backends, "nccl_backend", lambda *_: bindings)
    group, tensor = backends.NcclGroup(None, 0, 2), torch.ones(3)
    group.connect(torch.device("cuda", 0))
    group.send([(tensor, 1)])
    group.receive([(tensor, 1)])
    group.broadcast(tensor)
    group.reduce(tensor, 2)
    group.all_reduce(tensor, 2)
    group.all_gather(table := torch.zeros(2, 3), tensor)
    group.abort()
    assert table[0].tolist() == [1, 1, 1]
    assert {"_start_coalescing", "_end_coalescing", "send", "recv", "reduce", "allreduce"} <= bindings.used


def test_the_variables_that_keep_nccls_threads_from_ending_the_caller():
    homes = Path(torch.__file__).parent, Path(sys.prefix)  # The second is conda's.
    header = next(it for home in homes for it in home.glob("include/torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp"))
    assert [name for name in backends._NCCL_MANNERS if f'"{name}"' not in header.read_text()] == []


@pytest.mark.parametrize("name", SYNC_BATCH_NORM)
def test_the_kernels_of_sync_batch_norm(name):
    schema = getattr(torch.ops.aten, name).default._schema
    assert [argument.name for argument in schema.arguments] == SYNC_BATCH_NORM[name].split()
    assert callable(getattr(torch, name))
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(schema.name, "CUDA")
    assert has_kernel == torch.backends.cuda.is_built()


def test_a_generators_graph_safe_state():
    assert {"graphsafe_get_state", "graphsafe_set_state", "get_offset", "set_offset"} <= vars(torch.Generator).keys()


@on_a_cuda_build
def test_neither_a_cpu_model_nor_a_caller_of_gpu_replicas_starts_cuda(tmp_path):
    source = """
        import torch, abreast
        from abreast._torch.settings import Settings

        model, x = abreast.parallelize(torch.nn.Linear(2, 2), 2), torch.ones(4, 2)
        torch.set_default_device("cuda")
        model(x).sum().backward()
        Settings.capture("cpu", "cuda")
        print(abreast.status(model).split_calls, torch.cuda.is_initialized())
    """
    assert run_script(tmp_path, source) == "1 False\n"
