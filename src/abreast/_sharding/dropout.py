"""Each replica draws the dropout masks for its own rows, while its generator stays in step with the others'."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .calls import Call


@contextmanager
def own_masks(rank: int, device: torch.device, advance: bool = True) -> Iterator[None]:
    """Make the default generator give numbers that no other replica gets, and then resume in step with all of them.

    The seed is drawn from that generator itself. So seeding it repeats the masks, and so does restoring its state,
    which activation checkpointing relies on. Without `advance`, the generator is left just as it was.
    """
    seed = int(torch.randint(1 << 62, (), device="cpu")) if advance else 0
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed + rank)
    try:
        yield
    finally:
        generator.set_state(state)


def uses_dropout(name: str, call: Call) -> bool:
    """Tell whether a call may draw dropout masks."""
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        return any(type(value) is float and value > 0 for value in call.args)
    if name == "scaled_dot_product_attention":
        return bool(call.args[4] if len(call.args) > 4 else call.kwargs.get("dropout_p"))
    return "dropout" in name and bool(call.args[2] if len(call.args) > 2 else call.kwargs.get("train", True))
