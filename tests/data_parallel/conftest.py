"""Every test that takes `devices` runs on the CPU, on simulated devices, and on whatever GPUs there are."""

import pytest
import torch

import abreast

REAL = {
    "cpu-twice": (["cpu"] * 2, 0),
    "cpu-thrice": (["cpu"] * 3, 0),
    "one-gpu-twice": (["cuda:0"] * 2, 1),
    "two-gpus": (["cuda:0", "cuda:1"], 2),
    "two-gpus-reversed": (["cuda:1", "cuda:0"], 2),
}
SIMULATED = {
    "sim-two": (["sim:0", "sim:1"], 0),
    "sim-three-reversed": (["sim:3", "sim:2", "sim:1"], 0),
    "sim-one-twice": (["sim:1"] * 2, 0),
}


def pytest_generate_tests(metafunc):
    if "devices" in metafunc.fixturenames:
        places = []
        for name, (devices, gpus) in (SIMULATED if metafunc.config.option.simulated else REAL).items():
            missing = pytest.mark.skipif(torch.cuda.device_count() < gpus, reason=f"needs {gpus} GPU(s)")
            marks = [pytest.mark.gpu, missing] if gpus else []
            marks += [pytest.mark.slow] * (name in ("sim-two", "sim-one-twice"))
            places.append(pytest.param(list(map(torch.device, devices)), id=name, marks=marks))
        metafunc.parametrize("devices", places)


def by_class(module, devices, **options):
    return abreast.DataParallel(module, devices, **options)


def by_function(module, devices, **options):
    return lambda *args, **kwargs: abreast.data_parallel(module, args, devices, module_kwargs=kwargs, **options)


def by_steps(module, devices, output_device=None, dim=0):
    def call(*args, **kwargs):
        shares, keywords = abreast.scatter_kwargs(args, kwargs, devices, dim)
        shares, keywords = shares or [()], keywords or [{}]
        replicas = abreast.replicate(module, devices[: len(shares)])
        outputs = abreast.parallel_apply(replicas, shares, keywords, devices[: len(shares)])
        return abreast.gather(outputs, output_device or devices[0], dim)

    return call


@pytest.fixture(params=[by_class, by_function, by_steps])
def wrap(request):
    """Return a function that makes a module data-parallel, in each of the three ways."""
    return request.param
