"""This module adapts to how transformers collects hidden states and attentions, and to what its tokenizers return."""

import sys
from collections.abc import Iterable
from typing import Any

_HOOKS_INSTALLED = "_output_capturing_hooks_installed"


def is_encoding(value: object) -> bool:
    """Tell whether a value is a `tokenizers.Encoding`, of which a `BatchEncoding` has one for each row."""
    return (type(value).__module__, type(value).__name__) == ("tokenizers", "Encoding")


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


def install_hooks(writes: Iterable[tuple[Any, Any]]) -> bool:
    """If a replica's `forward` has hooked its layers to collect their outputs, do that to the real model.

    `writes` are the objects that it wrote to, each with the attribute. Returns whether there was anything to do.
    """
    models = [model for model, name in writes if name == _HOOKS_INSTALLED and not getattr(model, name, False)]
    for model in sorted(models, key=lambda model: -len(list(model.modules()))):  # A model hooks those inside it too.
        sys.modules["transformers.utils.output_capturing"].maybe_install_capturing_hooks(model)
    return bool(models)


def trainer_advice() -> str:
    """Return advice for the error of a model inside `DataParallel`, where `Trainer` puts it on several GPUs."""
    if "transformers.trainer" not in sys.modules:
        return ""
    return (
        " If transformers' Trainer has added the wrapper, set args._n_gpu = 1 on the TrainingArguments before you "
        "make the Trainer. per_device_train_batch_size is then the size of the whole batch."
    )
