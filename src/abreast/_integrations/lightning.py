"""Finds the methods in which a Lightning module does its work, and the call in which it does none."""

import inspect
import sys
import traceback
from typing import Any

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def step_methods(model: Any) -> list[str]:
    """Return the steps that a Lightning module defines, except one that fetches its own batches."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if isinstance(model, base := getattr(sys.modules.get(package), "LightningModule", ())):
            own = [it for it in _STEPS if getattr(type(model), it) is not getattr(base, it) or it in vars(model)]
            steps = {name: step for name in own if callable(step := getattr(model, name))}
            return [name for name, it in steps.items() if "dataloader_iter" not in inspect.signature(it).parameters]
    return []


def is_summarizing() -> bool:
    """Tell whether Lightning is calling the model on its example input, to count its layers' operations."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(it.endswith(".utilities.model_summary.model_summary") for it in modules)
