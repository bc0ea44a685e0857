"""Registers the simulator with torch. An entry point makes `import torch` call it in every process."""

import ctypes
import os
import re
from functools import cache

from .building import LEDGERS, LIBRARY, torch_folder

_POLICIES = ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE")
"""Torch's names for its lists of operators, in the order of `Policy` in `native/autocast.h`."""


@cache
def native():
    library = ctypes.CDLL(os.environ[LIBRARY])
    library.sim_issue.restype = library.sim_visible_devices.restype = ctypes.c_char_p
    return library


def load():
    import torch

    if hasattr(torch, "sim"):
        return
    from . import device_module, kernels, nccl

    torch.utils.rename_privateuse1_backend("sim")
    native().sim_install(os.environ[LEDGERS].encode())
    torch._register_device_module("sim", device_module)
    torch.utils.generate_methods_for_privateuse1_backend()
    device_module.default_generators = _default_generators(torch)
    _register_autocast()
    kernels.register()
    torch.distributed.ProcessGroupNCCL = nccl.ProcessGroupNCCL


def _default_generators(torch):
    native().sim_want_default_generators(True)
    generators = tuple(torch.Generator(f"sim:{index}") for index in range(native().sim_device_count()))
    native().sim_want_default_generators(False)
    return generators


def _register_autocast():
    """Give each operator the policy that it has on CUDA, which torch lists in one of its headers."""
    header = (torch_folder() / "include/ATen/autocast_mode.h").read_text().replace("\\\n", "")
    for policy, name in enumerate(_POLICIES):
        (listed,) = re.findall(rf"#define AT_FORALL_{name}\(_\)(.*)", header)
        for operator in re.findall(r"_\(([\w, ]+)\)", listed):
            native().sim_autocast(operator.replace(", ", ".").encode(), policy)
