"""A backward pass can hand the gradient sum the factors of a large weight's gradient, in place of that gradient.

The graph is left as it is. Autograd is only told not to compute those gradients, and a hook on each node that uses
such a weight takes the node's saved input and its output gradient. That is done only if every use of the weight is a
matrix product or a lookup, and the tape holds none of the user's code, which could see the difference.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._torch.autograd import is_saved_plainly, nodes_behind, output_shape, saved, sparse_bag_gradient
from .._torch.tensors import sparse_parts
from .._transport.interface import FactorRows, GradientSum

_PRODUCTS = {"AddmmBackward0": (2, "mat1"), "MmBackward0": (1, "self")}
"""For each kind of node, the edge that leads to the right operand, and the name of the left one."""

_LEAF, _TRANSPOSE = "torch::autograd::AccumulateGrad", "TBackward0"
_MAX_MODE = 2


class _Use(NamedTuple):
    """A node that uses a weight, with the way to get the factors from its output gradient."""

    node: Any
    rows: FactorRows
    factors: Callable[[Any, Tensor], tuple[Tensor, Tensor]]


@contextmanager
def factoring(
    roots: Sequence[GradientEdge], weights: Sequence[Tensor], total: GradientSum
) -> Iterator[Sequence[GradientEdge]]:
    """Hand `total` the factors that it wants. Yield the edges to run the pass as far as, or none for a complete one."""
    if not total.factorable or torch.is_anomaly_enabled():
        yield ()
        return
    nodes = nodes_behind(roots)
    users: defaultdict[Any, list[tuple[Any, int]]] = defaultdict(list)
    for node, edges in [*nodes.items(), (None, roots)]:
        for position, edge in enumerate(edges):
            users[edge[0]].append((node, position))
    indices = {id(weights[index]): index for index in total.factorable}
    leaves = {
        node: indices.get(id(node.variable)) for node, edges in nodes.items() if not edges and node.name() == _LEAF
    }

    uses = {index: _uses_of(leaf, users) for leaf, index in leaves.items() if index is not None}
    rows = {
        index: FactorRows(*map(sum, zip(*(it.rows for it in own), strict=True))) for index, own in uses.items() if own
    }
    chosen = total.choose_factored(rows)
    ends = [leaf for leaf, index in leaves.items() if index not in chosen]
    with ExitStack() as hooks:
        for index in chosen:
            for use in uses[index]:
                hooks.callback(use.node.register_hook(partial(_hand_over, total, index, use)).remove)
                ends.append(use.node)
        yield [GradientEdge(node, 0) for node in ends] if chosen else ()


def _uses_of(leaf: Any, users: dict[Any, list[tuple[Any, int]]]) -> list[_Use]:
    """Return the uses of a weight, or none unless all of them can be factored."""
    uses: list[_Use | None] = []
    for node, position in users[leaf]:
        if node is not None and node.name() == _TRANSPOSE:
            uses += [_use(*user, is_transposed=True) for user in users[node]]
        else:
            uses.append(_use(node, position, is_transposed=False))
    found = [use for use in uses if use is not None]
    return found if len(found) == len(uses) else []


def _use(node: Any, position: int, is_transposed: bool) -> _Use | None:
    name = None if node is None else node.name()
    if name in _PRODUCTS:
        edge, operand = _PRODUCTS[name]
        if position != edge or not is_saved_plainly(node, operand) or (operand == "mat1" and saved(node, "alpha") != 1):
            return None
        if saved(node, operand).layout != torch.strided:
            return None
        return _Use(node, FactorRows(output_shape(node)[0], 0), partial(_of_product, operand, is_transposed))
    if name not in ("EmbeddingBackward0", "EmbeddingBagBackward0") or position or is_transposed:
        return None
    if not is_saved_plainly(node, "indices") or saved(node, "sparse") or saved(node, "scale_grad_by_freq"):
        return None
    if name == "EmbeddingBagBackward0" and saved(node, "mode") == _MAX_MODE:
        return None
    factors = _of_lookup if name == "EmbeddingBackward0" else _of_bags
    return _Use(node, FactorRows(0, saved(node, "indices").numel()), factors)


def _of_product(operand: str, is_transposed: bool, node: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    return (gradient, saved(node, operand)) if is_transposed else (saved(node, operand), gradient)


def _of_lookup(node: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    indices, values = saved(node, "indices").flatten().long(), gradient.reshape(-1, gradient.shape[-1])
    if 0 <= (padding := saved(node, "padding_idx")) < 1 << 62:  # torch shows "none" as an unsigned -1.
        is_used = indices != padding
        return indices[is_used], values[is_used]
    return indices, values


def _of_bags(node: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    indices, values = sparse_parts(sparse_bag_gradient(node, gradient))
    return indices[0], values


def _hand_over(total: GradientSum, index: int, use: _Use, _: Any, output_gradients: Sequence[Tensor | None]) -> None:
    if (gradient := output_gradients[0]) is not None:
        total.add_factors(index, *use.factors(use.node, gradient.to_dense()))
