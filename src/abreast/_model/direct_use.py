"""Finds the products in a backward pass's graph that multiply by a model's weights, and so were not split."""

import math
from collections import Counter
from collections.abc import Collection, Container
from typing import Any

from .._torch.autograd import is_nested_output, nodes_of_running_pass, output_shape, sequence_number

_PRODUCTS = ("MmBackward", "AddmmBackward", "BmmBackward", "BaddbmmBackward", "ConvolutionBackward")
_MOST_STEPS = 8
"""So many views and casts may lie between a weight and its product."""


def operations_by_weight(weights: Container[int], excluded: Collection[range]) -> Counter[int]:
    """Return the arithmetic of the running pass's products in its forward pass, by the `id` of their weight.

    Nodes whose sequence numbers are `excluded` do not count, nor do products of two weights, which have no rows.
    """
    operations = Counter[int]()
    for node in nodes_of_running_pass():
        if node.name().startswith(_PRODUCTS) and not any(sequence_number(node) in it for it in excluded):
            is_convolution = node.name().startswith("Convolution")
            factors = node.next_functions[:2] if is_convolution else node.next_functions[-2:]
            found = [it for edge in factors if id(it := _leaf_behind(edge[0])) in weights]
            if len(found) == 1 and not is_nested_output(node):
                shape, (weight,) = output_shape(node), found
                width = shape[1] if is_convolution else shape[-1] if shape[-1] in weight.shape else shape[-2]
                operations[id(weight)] += 2 * math.prod(shape) * weight.numel() // max(width, 1)
    return operations


def _leaf_behind(node: Any) -> Any:
    for _ in range(_MOST_STEPS):
        if node is None or len(node.next_functions) != 1 or node.name().startswith(("Embedding", "Index")):
            break
        node = node.next_functions[0][0]
    return getattr(node, "variable", None)
