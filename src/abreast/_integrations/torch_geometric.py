"""Finds the rows of torch_geometric's graphs, and lets them be flattened and rebuilt."""

import re
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor


def _class(module: str, name: str) -> Any:
    """Return one of the library's classes, or if it has not been imported, `()`, which no value is an instance of."""
    return getattr(sys.modules.get(f"torch_geometric.{module}"), name, ())


def is_graph(value: object) -> bool:
    """Tell whether a value is a `Data`, a `HeteroData` or a `Batch` of either."""
    return isinstance(value, _class("data.data", "BaseData"))


def is_graph_batch(value: object) -> bool:
    return isinstance(value, _class("data.batch", "Batch"))


def is_store(value: object) -> bool:
    """Tell whether a value is one of the mappings in which a graph keeps its attributes."""
    return isinstance(value, _class("data.storage", "BaseStorage"))


def store_attributes(store: Any) -> dict[str, Any]:
    """Return a store's attributes without its cache, and with its graph in the place of the weak reference to that."""
    return {name: value for name, value in store.__getstate__().items() if name != "_cached_attr"}


def restore_store(store: Any, changed: dict[str, Any]) -> None:
    """Make a store usable after some of the attributes that `store_attributes` gives have been written to its dict."""
    vars(store).pop("_cached_attr", None)
    if changed.get("_parent") is not None:
        vars(store)["_parent"] = weakref.ref(changed["_parent"])


def count_rows(graph: Any) -> int | None:
    """Return the number of graphs in a batch, or that of the nodes of a single graph, of its commonest type."""
    if is_graph_batch(graph) and (graphs := getattr(graph, "_num_graphs", None)) is not None:
        return int(graphs)
    return max(map(_count_nodes, graph.node_stores), default=0) or None


def _count_nodes(store: Any) -> int:
    return int(store.num_nodes or 0) if getattr(store, "can_infer_num_nodes", False) else 0


def features_of(graph: Any) -> Iterator[tuple[Tensor, list[int] | None]]:
    """Yield each tensor that is worth sharding on its first axis, and for a batch, each graph's length on that axis.

    The edges and the `batch` vector are left out. Each replica needs them whole, to tell whose rows they point to.
    """
    slices = getattr(graph, "_slice_dict", None) if is_graph_batch(graph) else None
    for store in graph.stores:
        own = (slices if store._key is None else slices.get(store._key)) if slices else None
        bounds = [store.get("ptr"), *own.values()] if own else []
        for name, value in store.items():
            if not isinstance(value, Tensor) or not value.ndim or re.search("index|face|batch|ptr", str(name)):
                continue
            if own is None:
                if len(value) == _count_nodes(store):
                    yield value, None
                continue
            # What has been set since the graphs were collated most likely has a row for each node, edge or graph.
            for ends in [own.get(name), *bounds]:
                if isinstance(ends, Tensor) and ends.ndim == 1 and len(ends) and ends[-1] == len(value):
                    yield value, ends.diff().tolist()
                    break
