"""The names that only code for GPUs uses. A CUDA build has them without a driver, which `make on-torch` relies on."""

import datetime

import pytest
import torch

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
def test_nccls_methods():
    names = """
        eager_connect_single_device _start_coalescing _end_coalescing _allgather_base allreduce reduce broadcast send
        recv abort
    """
    assert [name for name in names.split() if not hasattr(torch.distributed.ProcessGroupNCCL, name)] == []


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
