"""Adapts to transformers' `generate`, its `Trainer`, and how it collects hidden states."""

import sys
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def generating_methods(model: Any) -> list[str]:
    """Return `["generate"]` for a model of transformers' that has that method, or a wrapper of one such as peft's."""
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", ())
    return ["generate"] * (hasattr(type(model), "generate") and any(isinstance(it, mixin) for it in model.modules()))


def register_outputs(modules: Iterable[Any]) -> None:
    """Enter unpickled models in a table that only `__init__` fills. Without it, they return no hidden states."""
    library: Any = sys.modules.get("transformers.modeling_utils")
    if (registry := getattr(library, "_CAN_RECORD_REGISTRY", None)) is not None:
        for model in modules:
            if isinstance(model, library.PreTrainedModel):
                dict.setdefault(registry, str(type(model)), model._can_record_outputs)


def grouped_product(rows: Tensor, experts: Tensor, offs: Tensor) -> Tensor:
    """Do what the operator for mixtures of experts does that transformers uses in compiled code, in calls with rules.

    The rows are sorted by expert, and `offs` says where each expert's rows end. Any further ones give zeros.
    """
    ends = offs.tolist()
    products = [rows[start:end] @ expert for start, end, expert in zip([0, *ends], ends, experts, strict=False)]
    return torch.cat([*products, rows.new_zeros(len(rows) - ends[-1], experts.shape[2])])


OPERATORS = {"transformers.grouped_mm_fallback": grouped_product}
"""What a split call runs in the place of those of transformers' operators, by name, for which there is no rule."""


class _SeenByTrainerAlone(str):
    """The name of an attribute that exists only for a `Trainer` which is being made for several GPUs."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if str.__eq__(self, other) is not True:
            return False
        frames = (it for it, _ in traceback.walk_stack(sys._getframe(1)) if it.f_code.co_name != "__getattr__")
        frame = next(frames)
        is_trainer = (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("transformers.trainer", "__init__")
        return is_trainer and frame.f_locals["self"].args.n_gpu > 1


def attributes_for_trainer() -> dict[str, Any]:
    """Return what tells `Trainer` that a model is on several devices already, and needs no `DataParallel` around it.

    Other code must not see that: `generate` would add hooks to the model, and `pipeline` would refuse a device.
    """
    if "transformers" not in sys.modules:
        return {}
    return {_SeenByTrainerAlone("hf_device_map"): {"model": "the caller", "replicas": "the workers"}}


def trainer_advice() -> str:
    """Return advice for the error of a model inside `DataParallel`, where `Trainer` puts it on several GPUs."""
    if "transformers.trainer" not in sys.modules:
        return ""
    return " If transformers' Trainer has added the wrapper, call parallelize() before you make the Trainer."
