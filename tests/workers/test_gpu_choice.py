"""Each worker gets the right GPU, under the name of the model's. None of this needs a GPU."""

import os
from types import SimpleNamespace

import pytest
import torch

from abreast._torch.devices import resolve
from abreast._transport.distributed.transport import DistributedTransport
from abreast._workers.local_launcher import LocalLauncher, swapped_gpus


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        (None, [2, 0, 1, 3]),
        (2, [2, 0]),
        ([0, "cuda:2", 2], [2, 0, 2]),
        (5, "finds 4 GPUs"),
        ([2, 4], "a GPU index, but torch finds 4"),
        ([0, 1], "model is on cuda:2"),
        ([2, "cpu"], "mixes the CPU with GPUs"),
    ],
)
def test_the_models_gpu_comes_first_and_only_distinct_ones_get_nccl(monkeypatch, devices, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            resolve(devices, torch.device("cuda:2"))
        return
    launcher = LocalLauncher.of(resolve(devices, torch.device("cuda:2")))
    assert [device.index for device in launcher.devices] == expected
    assert launcher.transport is DistributedTransport
    assert launcher.endpoint().tries_nccl == (len(set(expected)) == len(expected))


def pretend_to_have(monkeypatch, name, listed, counted=3, hip=None):
    """Three GPUs, which CUDA found before the variable was set to `listed`."""
    found = [SimpleNamespace(name=name, uuid=uuid) for uuid in "abc"]
    module = SimpleNamespace(
        init=lambda: None,
        device_count=lambda: counted,
        default_generators=found,
        get_device_properties=found.__getitem__,
    )
    monkeypatch.setattr("abreast._workers.local_launcher.gpus", module)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", listed)


@pytest.mark.parametrize(("listed", "counted"), [("4,5,7", 3), ("4", 3), ("7,5,4", 3), ("0,1,2,3", 4), ("", 3)])
def test_a_worker_sees_its_gpu_under_the_callers_number_whatever_the_variable_says_by_now(monkeypatch, listed, counted):
    pretend_to_have(monkeypatch, "NVIDIA H100", listed, counted)
    assert swapped_gpus(models=0, own=2) == "GPU-c,GPU-b,GPU-a"


@pytest.mark.parametrize(
    ("name", "hip", "listed", "expected"),
    [
        ("NVIDIA A100 MIG 1g.5gb", None, "MIG-x,MIG-y,MIG-z", "MIG-z,MIG-y,MIG-x"),
        ("AMD Instinct MI300X", "7.0", "4,5,7", "7,5,4"),
        ("AMD Instinct MI300X", "7.0", "", "2,1,0"),
    ],
)
def test_mig_instances_and_amd_gpus_keep_the_variables_names(monkeypatch, name, hip, listed, expected):
    pretend_to_have(monkeypatch, name, listed, hip=hip)
    assert swapped_gpus(models=0, own=2) == expected


def test_a_gpu_that_can_no_longer_be_named_gives_an_error_with_the_way_out(monkeypatch):
    pretend_to_have(monkeypatch, "AMD Instinct MI300X", "4", hip="7.0")
    with pytest.raises(RuntimeError, match=r"GPU 2 cannot be named.*before torch first uses a GPU"):
        swapped_gpus(models=0, own=2)
