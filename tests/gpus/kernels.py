"""This operator stands for a library's kernel, such as flash attention's: it has no form for the CPU or for shapes."""

import torch

from abreast._torch.devices import GPU


@torch.library.custom_op("abreast_tests::half_only_softsign", mutates_args=(), device_types=GPU)
def _kernel(x: torch.Tensor) -> torch.Tensor:
    if x.dtype != torch.float16 or not x.numel():
        raise RuntimeError("This kernel takes only float16, and cannot be launched without elements.")
    return x / (1 + x.abs())


_kernel.register_autograd(
    lambda context, gradient: gradient * (1 - context.saved_tensors[0].abs()).square(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


def half_only_softsign(x):
    return _kernel(x)
