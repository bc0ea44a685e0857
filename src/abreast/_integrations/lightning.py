"""Finds the methods in which a Lightning module does its work."""

import inspect
import sys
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
