"""Runs a small program on tensors that are sharded in any given way."""

import warnings
from functools import cache
from typing import NamedTuple

import torch

import abreast
from abreast._controller.sessions import current
from tests.nested import leaves_of
from tests.support import Function


class Outcome(NamedTuple):
    outputs: list
    gradients: list
    report: object = None


def cotangent(output, index):
    generator = torch.Generator().manual_seed(index)
    return torch.randn(output.shape, generator=generator, dtype=output.dtype)


def is_differentiable(value):
    return torch.is_tensor(value) and value.requires_grad and value.layout == torch.strided


def gradients_of(roots, seeds, leaves):
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    found = iter(torch.autograd.grad(roots, wanted, seeds, allow_unused=True) if roots and wanted else ())
    return [next(found, None) if leaf.requires_grad else None for leaf in leaves]


def outcome_of(call, tensors):
    """Return what `call(tensors)` gives, with the gradients of a fixed function of it."""
    leaves = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in tensors]
    torch.manual_seed(0)
    outputs = leaves_of(call(leaves))
    roots = {index: output for index, output in enumerate(outputs) if is_differentiable(output)}
    seeds = [cotangent(output, index) for index, output in roots.items()]
    return Outcome(outputs, gradients_of(list(roots.values()), seeds, leaves))


def run_plain(program, tensors):
    return outcome_of(lambda leaves: program(*[leaf.clone() for leaf in leaves]), tensors)


@cache
def runner(replicas):
    """A parallelized model that calls the function which it is given. Its first argument is only there to have rows."""
    return abreast.parallelize(Function(lambda _, rows, action: action()), replicas)


def run_split(program, tensors, placements, shares):
    """Do the same in one replica for each of `shares`, with the tensors sharded as `placements` say."""
    model, reports = runner(len(shares)), []

    def action(leaves):
        controller = current.controller
        controller.divide(controller.division._replace(shares=shares, own_dropout=False, partitions=()))
        for leaf, placement in zip(leaves, placements, strict=True):
            controller.inputs.hint(leaf, placement)
        result = program(*[leaf.clone() for leaf in leaves])
        reports.append(controller.work.report())
        return result

    with warnings.catch_warnings(action="ignore", category=abreast.NotSplitWarning):
        outcome = outcome_of(lambda leaves: model(torch.empty(sum(shares)), lambda: action(leaves)), tensors)
    assert not abreast.status(model).whole_calls, abreast.status(model).last_reason
    return outcome._replace(report=reports[0])


def assert_alike(found, expected):
    """A gradient that is missing counts as zeros."""
    for ours, theirs in zip(found.outputs, expected.outputs, strict=True):
        if torch.is_tensor(theirs):
            assert ours.requires_grad == theirs.requires_grad
            assert_close(ours, theirs)
        else:
            assert ours == theirs or (ours != ours and theirs != theirs)
    for ours, theirs in zip(found.gradients, expected.gradients, strict=True):
        if ours is not None or theirs is not None:
            assert_close(
                torch.zeros_like(theirs) if ours is None else ours, torch.zeros_like(ours) if theirs is None else theirs
            )


def assert_close(ours, theirs):
    tolerance = {"rtol": 1e-9, "atol": 1e-10} if theirs.dtype in (torch.float64, torch.complex128) else {}
    torch.testing.assert_close(ours.detach().to_dense(), theirs.detach().to_dense(), equal_nan=True, **tolerance)
