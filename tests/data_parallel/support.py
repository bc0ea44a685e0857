"""These helpers compare the drop-in with the plain module."""

import copy

import torch

from tests.nested import map_tensors
from tests.support import assert_same, copy_of_arguments, loss_of, state_of


def on_cpu(value):
    return map_tensors(torch.Tensor.cpu, value)


def assert_like_plain(wrap, module, devices, *args, shares=None, plain=None, **kwargs):
    """Compare two steps with the plain module's on the CPU. `shares` replicas, by default all, must run each."""
    plain = copy.deepcopy(module) if plain is None else plain
    ran = []
    if any(tensor.device != devices[0] for tensor in module.state_dict(keep_vars=True).values()):
        module.to(devices[0])
    hook = module.register_forward_pre_hook(lambda replica, _: ran.append(replica is not module))
    parallel = wrap(module, devices)
    for _ in range(2):
        found, expected = (_step(*pair, args, kwargs) for pair in ((parallel, module), (plain, plain)))
        assert_same(found, expected)
    hook.remove()
    assert ran == [True] * 2 * (shares or len(devices))


def _step(call, module, args, kwargs):
    (args, kwargs), inputs = copy_of_arguments((args, kwargs))
    module.zero_grad()
    output = on_cpu(call(*args, **kwargs))
    if torch.is_tensor(loss := loss_of(output)):
        loss.backward()
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.grad is not None:
                assert parameter.grad.device == parameter.device
                parameter -= 0.01 * parameter.grad
    return output, [tensor.grad for tensor in inputs], on_cpu(state_of(module)[:3])


def by_shares(module, devices, *args):
    """Follow torch's conventions by hand: run the plain module on each share, and keep only the first one's writes."""
    shares = zip(*(arg.chunk(len(devices)) for arg in args), strict=True)
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    outputs = []
    for rank, share in enumerate(shares):
        buffers = {name: buffer.clone() for name, buffer in before.items()} if rank else {}
        outputs.append(torch.func.functional_call(module, buffers, share))
    return torch.cat(outputs)
