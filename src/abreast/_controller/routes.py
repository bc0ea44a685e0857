"""A route says how the controller runs every call that has the same function, operand specs and other arguments."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import tolerating
from .._program.templates import CallTemplate, definition_of
from .._sharding.calls import UNUSUAL, Call, tensors_in
from .._sharding.dropout import RECURRENT_LAYERS, uses_dropout
from .._sharding.functions import Traits, traits_of
from .._sharding.placement import Placement
from .._sharding.steps.on_one_replica import OnOneReplica
from .._sharding.tensor import Sharded, Spec
from .._torch.storage import dense_empty
from .proxies import HANDLES, ViewCall
from .team import Register, Team

_WITH_RARER_SETTINGS = ("conv", "attention", "ctc")
"""Such functions heed settings like `sdpa_kernel` and cuDNN's flags, which take too long to compare for every call."""
_LINEAR_ALGEBRA = ("linalg_", "inverse", "cholesky")
"""Programs catch the errors of these, so those must be raised at their line."""
_CHECK_VALUES = ("loss", "entropy")
_MANY_OPERATIONS = 1 << 18
"""A call with more may run out of memory."""
_CALL_MICROSECONDS, _OPERATIONS_A_MICROSECOND = 12, 4000


class Route:
    """How a kind of call is run. Without a template, the caller runs it by itself, on ordinary tensors."""

    def __init__(self) -> None:
        self.template: Register | None = None
        self.step: object = None
        """The caller's plan."""
        self.placements: list[Placement | None] = []
        """The placement with which each operand is loaded, if it is an ordinary tensor."""
        self.view_placements: list[Placement] = []
        """For views of an ordinary tensor that has rows, where theirs are."""
        self.view_specs: list[Spec] = []
        self.view_template: Register | None = None
        """With this, the replicas take those views of what they have, and need not be sent each."""
        self.edits = self.copies_target = self.draws = self.heeds_rarer_settings = self.raises_at_once = False
        self.likely_rows: int | None = None
        """The size of an axis that would suit the call better as the batch's."""

        # The rest is learnt from running the call.
        self.shortcut: CallTemplate | None = None
        """The caller's own template, if that has a shortcut."""
        self.number = self.operations = 0
        """The number of the template's register, and the arithmetic of a call."""
        self.work = 0.0
        """An estimate in microseconds. It is infinite if the replicas wait for each other."""
        self.may_fail_elsewhere = False
        """Whether a call may well fail in one replica alone, as with an index that is out of range."""
        self.is_view: bool | None = None
        self.is_detached = self.is_identity = self.exchanges = self.has_idle_replicas = False

    def note_operations(self, count: int) -> None:
        if self.shortcut is None:
            self.work = _CALL_MICROSECONDS + count / _OPERATIONS_A_MICROSECOND

    def adopt_shortcut(self, call: Call) -> None:
        """Let later calls take the shortcut that the template has found, if it has."""
        assert self.template is not None
        template: CallTemplate = self.template.value
        if (shortcut := template.shortcut) is None or self.raises_at_once or self.likely_rows is not None:
            return
        self.shortcut, self.number, self.operations = template, self.template.number, shortcut.operations
        self.work = math.inf if shortcut.exchanges else _CALL_MICROSECONDS + self.operations / _OPERATIONS_A_MICROSECOND
        name, self.exchanges = traits_of(call.func).name, shortcut.exchanges
        self.may_fail_elsewhere = shortcut.view is None and (
            self.operations > _MANY_OPERATIONS
            or any(word in name for word in _CHECK_VALUES)
            or not all(it.is_floating_point() or it.dtype is torch.bool for it in call.tensors)
        )

    def view_call(self, has_many: bool) -> ViewCall:
        """Return the record of a call that has just made views of a proxy."""
        assert self.template is not None
        return ViewCall(self.template, self.shortcut or self.template.value, torch.is_grad_enabled(), has_many)


class Recorded(NamedTuple):
    """A call that has been split."""

    route: Route
    tensors: list[Tensor]
    result: Any
    operations: int


class Recording:
    """What one node of a compiled graph does when it is run."""

    def __init__(self) -> None:
        self.calls: list[Recorded] = []
        self.are_local = True
        """Whether those calls are all that it does, and each replica makes them on its own rows, without the others."""
        self.has_edits = False


def route_for(team: Team, traits: Traits, call: Call, specs: Sequence[Spec | None], key: list[Any]) -> Route:
    """Return the route of a call whose operands have these specs."""
    route, is_proxy = Route(), bool(call.tensors) and id(call.tensors[0]) in HANDLES
    if any(part is UNUSUAL for part in key) or not _stays_on_our_devices(team, traits, call):
        return route
    is_view = traits.rule is not None and traits.rule.kind == "view" and len(specs) == 1
    operands = [it if spec is None else _without_values(spec) for it, spec in zip(call.tensors, specs, strict=True)]
    step, planned = team.replica.tracker.plan(call.func, *call.arguments(operands))
    route.step = step
    if step is None:
        return route
    if is_view and not is_proxy:  # It stays a view of the user's own tensor.
        route.view_placements = _placements_of_views(team, step, planned)
        if route.view_placements and not isinstance(step, OnOneReplica) and (definition := definition_of(call, False)):
            route.view_template = team.keep(definition)
        return route
    route.edits, route.copies_target = traits.edits and is_proxy, traits.edits and not is_proxy
    if route.copies_target and not any(specs[1:]):
        return route
    if (definition := definition_of(call, route.copies_target)) is not None:
        route.template = team.keep(definition)
    route.placements = getattr(step, "placements", None) or [it and it.placement for it in specs]
    route.likely_rows = getattr(step, "likely_rows", None)
    route.draws = uses_dropout(traits.name, call)
    route.heeds_rarer_settings = traits.name in RECURRENT_LAYERS or any(
        it in traits.name for it in _WITH_RARER_SETTINGS
    )
    route.raises_at_once = traits.name.startswith(_LINEAR_ALGEBRA) and "norm" not in traits.name
    return route


def _without_values(spec: Spec) -> Sharded:
    shape = spec.placement.local_shape(spec.shape, 0)
    with torch.inference_mode(False):
        return Sharded.of(dense_empty(shape, spec.strides, spec.dtype, "meta"), spec)


def _placements_of_views(team: Team, step: Any, call: Call) -> list[Placement]:
    if isinstance(step, OnOneReplica):
        spec: Spec = call.tensors[0].spec  # type: ignore[attr-defined]
        assert spec.placement.owner is not None
        return [Placement.on(spec.placement.owner) for _ in tensors_in(call.on([spec.meta()]))]
    if not isinstance(step, partial):  # That would be a handler, which needs the values.
        with tolerating(RuntimeError):
            return [it.spec.placement for it in tensors_in(step(team.replica.tracker, call))]  # type: ignore[attr-defined]
    return []


def _stays_on_our_devices(team: Team, traits: Traits, call: Call) -> bool:
    """Tell whether the result is on the host or on the model's device. Any other has no counterpart in a worker."""
    if traits.name not in ("to", "cuda") and "device" not in call.kwargs:
        return True
    with tolerating(RuntimeError, TypeError, AssertionError, ValueError):
        if traits.name in ("to", "cuda"):
            device = call.on([torch.empty(0, device=it.device) for it in call.tensors]).device
        else:
            device = torch.empty(0, device=call.kwargs["device"] or call.tensors[0].device).device
        return bool(device.type == "cpu" or device == team.transport.device)
    return False
