"""torch's own operator samples, run with their tensors sharded in every way.

`python -m tests.sharding.operators` records in `sharded_cases.csv` how many cases of each operator stay sharded.
"""

import csv
import random
import warnings
from collections import Counter
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from abreast._sharding.placement import Partition, Placement
from tests.sharding.ranks import assert_alike, run_plain, run_split

RECORD = Path(__file__).with_name("sharded_cases.csv")
RECORDED_CASES = 12
"""The record is of a seeded choice of so many cases for each operator."""
UNINITIALIZED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
"""Their results are whatever the memory held, so even two plain runs differ."""


@cache
def operators():
    with mock.patch("torch.backends.disable_global_flags"):  # Or no later test could set `cudnn.benchmark`.
        from torch.testing._internal.common_methods_invocations import op_db

    usable = [op for op in op_db if torch.float64 in op.supported_dtypes("cpu") and "jiterator" not in op.name]
    return {op.full_name: op for op in usable if op.name not in UNINITIALIZED}


def placements_of(tensor):
    """For three replicas: each axis divided unevenly, and with an empty share, and then all of it on one replica."""
    for axis, size in enumerate(tensor.shape):
        for shares in dict.fromkeys(
            [(size // 4, size // 3, size - size // 4 - size // 3), (size - size // 2, 0, size // 2)]
        ):
            yield Placement(axis, Partition.of_shares(shares))
    yield Placement.on(1)


def cases_of(op):
    """Yield a program, its tensors and their placements: one tensor sharded, or all that have that axis's size."""
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", torch.float64, requires_grad=op.supports_autograd))
    for sample in samples:
        leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        tensors = list({id(leaf): leaf for leaf in leaves if torch.is_tensor(leaf)}.values())
        if any(tensor.layout != torch.strided for tensor in tensors):
            continue
        for variant in variants_of(op, sample):

            def program(*given, leaves=leaves, tensors=tensors, structure=structure, variant=variant):
                own = dict(zip(map(id, tensors), given, strict=True))
                first, args, kwargs = tree_unflatten([own.get(id(leaf), leaf) for leaf in leaves], structure)
                return variant(first, *args, **kwargs)

            for tensor in tensors:
                for placement in placements_of(tensor):
                    alone = [placement if it is tensor else None for it in tensors]
                    together = [placement if fits(it, placement) else None for it in tensors]
                    for placements in [alone] if together == alone else [alone, together]:
                        yield program, tensors, placements


def fits(tensor, placement):
    return placement.axis is None or tensor.shape[placement.axis : placement.axis + 1] == (placement.partition.size,)


def variants_of(op, sample):
    """The function, and the form that works in place."""
    function = op.op
    if "wrapper_set_seed" in getattr(getattr(function, "__code__", None), "co_names", ()):
        function = without_seeding(function)
    return (
        [function]
        if op.inplace_variant is None or sample.broadcasts_input or function is not op.op
        else [function, op.inplace_variant]
    )


def without_seeding(function):
    """Such a sample saves and restores the generator with all function modes off."""
    namespace = function.__globals__ | {"wrapper_set_seed": lambda op, *args, **kwargs: op(*args, **kwargs)}
    return type(function)(function.__code__, namespace, closure=function.__closure__, argdefs=function.__defaults__)


def check_operator(name, most=None):
    """Compare all cases of an operator, or a seeded choice of `most`, and count how they were run."""
    counts, expected = Counter(), {}
    with warnings.catch_warnings(action="ignore"):
        cases = list(cases_of(operators()[name]))
        if most is not None and len(cases) > most:
            cases = random.Random(name).sample(cases, most)
        for program, tensors, placements in cases:
            if program not in expected:
                expected[program] = plain_outcome(program, tensors)
            if expected[program] is None:
                continue
            try:
                found = run_split(program, tensors, placements, (2, 2, 3))
                assert_alike(found, expected[program])
            except Exception as error:
                error.add_note(f"{name} of {[tuple(it.shape) for it in tensors]}, placed as {placements}")
                raise
            else:
                is_divided = any(it is not None and it.axis is not None and it.owner is None for it in placements)
                counts["gathered" if found.report.gathered else "sharded" if is_divided else "on one replica"] += 1
    return counts


def plain_outcome(program, tensors):
    """Some samples are refused in place, or have no derivative."""
    try:
        return run_plain(program, tensors)
    except (RuntimeError, TypeError, ValueError):
        return None


def recorded():
    """For each operator, how many of its cases stay sharded, and how many it has."""
    rows = csv.DictReader(RECORD.read_text().splitlines())
    return {row["operator"]: (int(row["sharded"]), int(row["cases"])) for row in rows}


if __name__ == "__main__":
    results = {name: check_operator(name, RECORDED_CASES) for name in sorted(operators())}
    lines = [f"{name},{counts['sharded']},{counts.total()}\n" for name, counts in results.items()]
    RECORD.write_text("".join(["operator,sharded,cases\n", *lines]))
    print(f"{len(results)} operators, {sum(results.values(), Counter())}")
    print(sum(counts["sharded"] > 0 for counts in results.values()), "stay sharded along some axis")
