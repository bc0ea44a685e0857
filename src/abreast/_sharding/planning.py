"""The planner chooses how a call is run, from its function's rule and its operands' placements."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .._errors import tolerating
from .calls import Call
from .context import Context
from .functions import Traits
from .in_place import shard_in_place
from .placement import Partition, Placement
from .registry import Label, Labels, Operand, Rule
from .steps.on_one_replica import OnOneReplica
from .steps.on_shares import OnShares
from .tensor import Sharded

Step = Callable[[Context, Call], Any]
"""A step runs one call, and returns its result, or `NotImplemented` if it turns out to need gathered inputs."""

_BIAS_TO_ROWS = 8
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def step_for(context: Context, traits: Traits, call: Call) -> Step | None:
    """Return the step that a call's rule allows, or `None` if the function needs its inputs gathered."""
    rule, placements = traits.rule, [tensor.spec.placement for tensor in call.tensors if type(tensor) is Sharded]
    if rule is None or call.kwargs.get("out") is not None or not (placements or rule.for_replicated):
        return None
    if rule.kind == "composite":
        return lambda _, call: rule.function(call.func, *call.args, **call.kwargs)
    if rule.kind == "handler":
        return _handled_by(rule.function, call)
    if any(tensor.is_nested or tensor.layout != torch.strided for tensor in call.tensors):
        return None

    owners = {placement.owner for placement in placements}
    on_one = None
    if placements and None not in owners:
        on_one = OnOneReplica(traits, call)
    is_undivided = any(placement.axis is None for placement in placements)

    if rule.kind == "view":
        if len(call.tensors) == 1:
            step = None if is_undivided else _ask(rule, call, [call.tensors[0].spec], context.rank, call.func)  # type: ignore[attr-defined]
            if step or on_one:
                return step or on_one
        return rule.otherwise and _handled_by(rule.otherwise, call)

    operands = [_operand(index, tensor) for index, tensor in enumerate(call.tensors)]
    answer = _ask(rule, call, operands)
    if not isinstance(answer, Labels):
        stays_with_owner = len(owners) == 1 and type(call.tensors[0]) is Sharded
        return answer and ((stays_with_owner and on_one) or _handled_by(answer, call))
    if (answer.draws and not context.division.own_dropout) or any(_may_be_a_size(it, answer) for it in operands):
        return None
    if is_undivided and on_one:
        return on_one
    return _sharded_step(context, traits, answer, operands) or (on_one if len(owners) == 1 else None)


def _sharded_step(context: Context, traits: Traits, labels: Labels, operands: list[Operand]) -> Step | None:
    """Return a step that runs the call on shares, or `None` if the labels allow none."""
    if traits.edits and operands[0].placement is None:
        choice = _cheapest(context, labels, operands, operands)
        return None if choice is None or choice[2][0] is None else partial(_after_sharding_target, choice[2][0])
    if (choice := _cheapest(context, labels, operands, operands[:1] if traits.edits else operands)) is not None:
        return OnShares(traits, labels, *choice, context)
    if labels.layer_input is None or (sharding := _new_sharding(context, labels, labels.layer_input)) is None:
        return None
    if (choice := _choice(*sharding, labels, operands)) is None:
        return None
    step = OnShares(traits, labels, *choice, context)
    if labels.layer_input.placement is not None:
        step.likely_rows = sharding[1].size
    return step


def _after_sharding_target(placement: Placement, context: Context, call: Call) -> Any:
    if shard_in_place(context, call.tensors[0], placement):
        return context.run(call.func, call.args, call.kwargs)
    return NotImplemented


def _may_be_a_size(operand: Operand, labels: Labels) -> bool:
    """Tell whether torch may take an operand for a number, on which the shape of the result may depend."""
    return operand.numel == 1 and not operand.dtype.is_floating_point and operand not in labels.operands


def _operand(index: int, tensor: torch.Tensor) -> Operand:
    return Operand(index, tensor.shape, tensor.dtype, tensor.spec.placement if type(tensor) is Sharded else None)


def _keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items() if name != "out"}


def _ask(rule: Rule, call: Call, operands: list[Any], *leading: Any) -> Any:
    """Return a rule's answer for a call, or `None` if the rule does not accept it."""
    args, kwargs = call.arguments(operands)
    with tolerating(TypeError, ValueError, IndexError, AttributeError, RuntimeError):
        return rule.function(*leading, *args, **_keywords(kwargs))
    # The rule does not know this form of the call. If torch does not either, it will say so on the whole batch.
    return None


def _handled_by(handler: Callable[..., Any], call: Call) -> Step | None:
    try:
        inspect.signature(handler).bind(None, None, *call.args, **_keywords(call.kwargs))
    except TypeError:
        return None
    return partial(_handle, handler)


def _handle(handler: Callable[..., Any], context: Context, call: Call) -> Any:
    return handler(context, call.func, *call.args, **_keywords(call.kwargs))


Sharding = tuple[Label, Partition, list[Placement | None]]
"""The label along which the work is sharded, its partition, and the placement that this asks of each operand."""


def _cheapest(context: Context, labels: Labels, operands: list[Operand], leaders: list[Operand]) -> Sharding | None:
    """Of the shardings that the `leaders` have already, return the one that gathers the fewest elements."""
    options: dict[tuple[Label, Partition], None] = {}
    for operand in leaders:
        placement, own = operand.placement, labels.operands.get(operand)
        if placement is not None and placement.axis is not None and own is not None:
            options[own[placement.axis], placement.partition] = None
    choices = [choice for option in options if (choice := _choice(*option, labels, operands)) is not None]

    def gathered(choice: Sharding) -> int:
        elements = sum(it.numel for it, new in zip(operands, choice[2], strict=True) if it.placement not in (None, new))
        # Later steps are likely to want the result divided as the batch is.
        return elements * (_BIAS_TO_ROWS if choice[1].size % context.rows.size else 1)

    return min(choices, key=gathered, default=None)


def _choice(label: Label, partition: Partition, labels: Labels, operands: list[Operand]) -> Sharding | None:
    """Return the placements for sharding along `label`, or `None` if some operand does not allow that."""
    placements: list[Placement | None] = []
    for operand in operands:
        own = labels.operands.get(operand, [None] * operand.ndim)
        axes = [axis for axis, it in enumerate(own) if it == label]
        if label is None or len(own) != operand.ndim or len(axes) > 1:
            return None
        if axes and operand.shape[axes[0]] == partition.size:
            placements.append(Placement(axes[0], partition))
        elif axes and (operand.shape[axes[0]] != 1 or isinstance(label, str)):
            return None
        else:  # It is broadcast along that label.
            placements.append(None)
    return label, partition, placements


def _new_sharding(context: Context, labels: Labels, operand: Operand) -> tuple[Label, Partition] | None:
    """Choose an axis on which to shard a layer's input: one as long as the batch, or a multiple, or the longest."""
    rows = context.rows.size
    free = [(label, size) for label, size in zip(labels.operands[operand], operand.shape, strict=False)]
    free = [(label, size) for label, size in free if isinstance(label, int) and operand.numel]
    if operand.placement is None:
        free = [(label, size) for label, size in free if size > 1]
    if labels.only_rows:
        is_time_first = operand.ndim > 2 and operand.shape[0] > 1
        free = [
            (label, size)
            for label, size in free
            if size == rows and label in labels.operands[operand][: 1 + is_time_first]
        ]
    if not free:
        return None
    label, size = min(free, key=lambda pair: (pair[1] != rows, pair[1] % rows > 0, -pair[1]))
    return label, context.partition_for(size)
