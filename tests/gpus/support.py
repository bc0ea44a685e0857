"""These helpers are for the tests on GPUs."""

import copy
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import nn

from tests import simulator
from tests.support import loss_of


def normalized_mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


@contextmanager
def counting_everywhere(twins):
    """Yield the simulator's counts for each replica."""
    with ExitStack() as stack:
        yield [stack.enter_context(simulator.counting(pid)) for pid in (None, *twins.status.worker_pids)]


def assert_as_precise_as_plain(twins, x, setting=nullcontext, loss=lambda output, x: loss_of(output.double())):
    """In low precision the twins round differently, so each is compared with a third in float64.

    The results are the output, the gradient of `x`, those of the parameters and the floating-point buffers.
    """

    def results(model, x):
        model.zero_grad()
        x = x.clone().requires_grad_()
        with setting():
            output = model(x)
        loss(output, x).backward()
        buffers = [it for it in model.buffers() if it.is_floating_point()]
        groups = [output], [x.grad], [it.grad for it in model.parameters()], buffers
        forms = [(it.dtype, it.device, it.stride()) for group in groups for it in group]
        return forms, [torch.cat([it.detach().double().flatten() for it in group]) for group in groups if group]

    _, exact = results(copy.deepcopy(twins.plain).double(), x.double())
    before = twins.status
    (our_forms, ours), (plain_forms, plain) = (results(model, x) for model in twins)
    assert (twins.status.split_calls, twins.status.whole_calls) == (before.split_calls + 1, before.whole_calls)
    assert our_forms == plain_forms
    rounding = torch.finfo(plain_forms[0][0]).eps
    for own, theirs, truth in zip(ours, plain, exact, strict=True):
        assert (own - truth).norm() <= max(2 * (theirs - truth).norm(), rounding * truth.norm())
