"""The fallback for a call within a rule: every replica runs the function on gathered inputs."""

from typing import TYPE_CHECKING, Any

from ..calls import Call
from ..functions import Traits, edited_by
from ..tensor import Sharded
from ..work import operations

if TYPE_CHECKING:
    from ..tracker import Tracker


def on_gathered(tracker: "Tracker", traits: Traits, call: Call) -> Any:
    """Gather the sharded operands, call the function, and write its edits of the copies back to the shares."""
    copies = {id(tensor): tracker.whole(tensor) for tensor in call.tensors}
    result = call.on(copies[id(tensor)] for tensor in call.tensors)
    tracker.work.repeat(operations(traits.name, call, result))
    for tensor in edited_by(traits, call):
        if type(tensor) is Sharded:
            tensor.local.copy_(tensor.spec.placement.part(copies[id(tensor)], tracker.rank).reshape(tensor.local.shape))
    return next((tensor for tensor in call.tensors if copies[id(tensor)] is result), result)
