"""Outputs are found by being alive: a proxy becomes the whole tensor in place, wherever the user's code holds it.

That is done by memory and not by tensor. The tensor that owns the memory is gathered, and its views are taken anew.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from .._program.instructions import Gather
from .._torch.storage import dense_empty, dense_strides
from .._torch.swapping import profiled
from .nodes import blank
from .proxies import Handle, ViewCall, become
from .team import Team

_NEED_MEMORY = ("view_as_complex", "as_strided")
"""The views that cannot be taken of a tensor which has the memory of one element."""


def gather(team: Team, handles: Sequence[Handle], are_outputs: bool = False) -> list[Tensor]:
    """Return a whole copy of each tensor, without history."""
    wholes: dict[Handle, Tensor] = {}
    for is_inference in (False, True):
        if alike := [it for it in handles if it.local.is_inference() == is_inference]:
            specs = [it.spec for it in alike]
            sizes = [it.shape.numel() * it.dtype.itemsize for it in specs]
            layouts = [(it.dtype, tuple(it.shape), dense_strides(it.shape, it.strides)) for it in specs]
            with torch.inference_mode(is_inference):
                ticket = team.transport.gathering_ticket([it.local for it in alike], sizes, are_outputs)
                _, gathered = team.run(Gather([it.register.number for it in alike], layouts, ticket))
            wholes.update(zip(alike, gathered, strict=True))
    return [wholes[it] for it in handles]


def cut_off_lone_views(handles: Iterable[Handle]) -> None:
    """Let each of these views own its memory if nothing else on that is alive, so that only its own elements travel."""
    for root in {it.root for it in handles if it.parent is not None}:
        living = [it for it in root.relatives() if it.proxy() is not None]
        if len(living) > 1 or not living:
            continue
        (lone,) = living
        is_sealed_view = lone.port is not None and lone.port.is_view
        if not (is_sealed_view or (lone.is_fragile and root.has_history and not lone.has_history)):
            lone.edited_at, lone.parent, lone.view, lone.follows_parent = root.edited_at, None, None, False


class Views:
    """The maker of ordinary tensors that view others as proxies do. A call with many results is made only once."""

    def __init__(self) -> None:
        self._made: dict[tuple[int, int], tuple[ViewCall, Tensor, list[Tensor]]] = {}

    def of(self, handle: Handle, parent: Tensor) -> Tensor:
        if (view := handle.view) is None:
            return parent.detach()
        if (key := (id(view), id(parent))) not in self._made:
            self._made[key] = view, parent, view.of(parent)
        return self._made[key][2][handle.position]


def token_maker(handle: Handle, views: Views) -> Callable[[], Tensor]:
    """Return the function that gives a handle its token. That of a view is a view of its parent's."""

    def make() -> Tensor:
        spec, parent = handle.spec, handle.parent
        if handle.port is not None and handle.port.is_view:
            assert parent is not None
            assert parent.token is not None
            if handle.view is not None and handle.view.template.func.__name__ in _NEED_MEMORY:
                root = (relatives := handle.relatives())[0].spec
                _fill_tokens(relatives, dense_empty(root.shape, root.strides, root.dtype, root.device))
            handle.token = views.of(handle, parent.token)
        else:
            handle.token = blank(spec.shape, spec.dtype, spec.device)
        return handle.token

    return make


def _fill_tokens(relatives: Sequence[Handle], whole: Tensor) -> dict[Handle, Tensor]:
    """Put the tokens of a family on this memory. Return each member's token, or else an ordinary view."""
    tensors, views, data = dict[Handle, Tensor](), Views(), {relatives[0]: whole}
    for handle in relatives:
        if handle.parent is not None:
            data[handle] = views.of(handle, data[handle.parent])
        if handle.token is not None:
            handle.token.data = data[handle]
            tensors[handle] = handle.token
        else:
            tensors[handle] = whole if handle.parent is None else views.of(handle, tensors[handle.parent])
    return tensors


def make_whole(team: Team, roots: Sequence[Handle], are_outputs: bool) -> list[tuple[Tensor, Handle]]:
    """Turn the proxies on these tensors' memory into ordinary tensors, and return them. Any history must be sealed."""
    made = []
    for root, whole in zip(roots, gather(team, roots, are_outputs), strict=True):
        with torch.inference_mode(whole.is_inference()), profiled(False):
            tensors = _fill_tokens(root.relatives(), whole.detach())
        for handle, tensor in tensors.items():
            if (proxy := handle.proxy()) is not None:
                become(proxy, tensor)
                if handle.port is not None:
                    handle.port.hand_over(proxy)
                made.append((proxy, handle))
    return made
