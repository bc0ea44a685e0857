"""torch's private names within modules and distributions."""

from typing import Any

import torch
from torch import nn

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MEMBER_TABLES = ("_modules", "_parameters", "_buffers")
BUFFER_TABLE = "_buffers"
COMPILED_CALL = "_compiled_call_impl"
"""The attribute that `module.compile()` sets, and pickling leaves out."""
CALL_IMPLEMENTATION = "_call_impl"
"""The method to which a module's `__call__` leads, unless it is compiled."""
DATA_PARALLEL_COPY = "_replicate_for_data_parallel"
"""The method with which torch.nn.DataParallel copies each module."""
REPLICA_FLAG = "_is_replica"
"""The attribute of such a copy that makes `zero_grad` warn."""
PARAMETER_TABLE, FORMER_PARAMETERS = "_parameters", "_former_parameters"
"""A module lists its parameters in the first, and torch.nn.DataParallel's copy lists their copies in the second."""
RNN_WEIGHTS = "_flat_weights"
"""The list from which an RNN reads its parameters."""
BATCH_SHAPE = "_batch_shape"
"""The attribute behind a distribution's `batch_shape`."""
HIDDEN_EVENT_DIMS = {
    "_unbroadcasted_scale_tril": 2,
    "_unbroadcasted_cov_factor": 2,
    "_unbroadcasted_cov_diag": 1,
    "_capacitance_tril": 2,
}
"""The tensors that distributions keep without broadcasting them, each with the number of its axes for one row."""
TRANSFORM_CACHE = "_cached_x_y"
"""The last input and output of a distribution's transform."""


def transform_state(transform: Any) -> dict[str, Any]:
    """Return the attributes of a distribution's transform, without the inverse that it has made on demand."""
    is_an_inverse = isinstance(transform, torch.distributions.transforms._InverseTransform)
    return dict(vars(transform)) if is_an_inverse else {**vars(transform), "_inv": None}


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Tell whether `torch.compile(...)` returned this module."""
    return "_orig_mod" in module._modules


def compiled_from(module: object) -> nn.Module | None:
    """Return the module that was given to `torch.compile`, if that has returned this one."""
    return module._modules.get("_orig_mod") if isinstance(module, nn.Module) else None


def is_compiled(module: nn.Module) -> bool:
    """Tell whether `torch.compile(...)` returned this module, or `module.compile()` was called."""
    return is_compiled_wrapper(module) or getattr(module, COMPILED_CALL) is not None
