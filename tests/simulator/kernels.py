"""The kernels that CUDA has and the CPU lacks: those of SyncBatchNorm, and the fused recurrent cells.

They are registered for the CPU, since the simulator runs them on aliases like any other, but refuse real CPU tensors.
"""

import torch

from .loading import native

_KERNELS = []
_libraries = []


def _kernel(function):
    _KERNELS.append(function)
    return function


def register():
    def guarded(function):
        def run(*args):
            if not native().sim_is_in_kernel():
                raise NotImplementedError(f"Could not run 'aten::{function.__name__}' with the 'CPU' backend.")
            with torch._C.DisableTorchFunction():
                return function(*args)

        return run

    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for function in _KERNELS:
        library.impl(function.__name__, guarded(function), "CPU")
    library.impl("native_dropout", _dropout, "PrivateUse1")
    library.impl("histc", _histogram, "PrivateUse1")
    library.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
    library.impl("_has_compatible_shallow_copy_type", _can_take_data_of, "PrivateUse1")
    for name in ("_to_sparse", "_to_sparse.sparse_dim"):
        library.impl(name, _to_sparse, "PrivateUse1")


def _can_take_data_of(tensor, other):
    """So `module.to()` keeps the `Parameter` objects, as it does between the CPU and CUDA."""
    with torch._C.DisableTorchFunction():
        return tensor.layout == other.layout and {tensor.device.type, other.device.type} <= {"cpu", "sim"}


def _to_sparse(x, *args, **kwargs):
    """As in CUDA, the host waits to learn how many elements are not zero."""
    with torch._C.DisableTorchFunction():
        return x.cpu().to_sparse(*args, **kwargs).to(x.device)


def _histogram(x, *args):
    """Unlike the CPU's kernel, CUDA's takes integers."""
    with torch._C.DisableTorchFunction():
        return x.cpu().double().histc(*args).to(x)


def _dropout(x, p, train):
    """The CPU's kernel would draw from the CPU's generator."""
    with torch._C.DisableTorchFunction():
        mask = torch.ones_like(x, dtype=torch.bool)
        if train is False:
            return x.clone(), mask
        return x * mask.bernoulli_(1 - p) * (0 if p == 1 else 1 / (1 - p)), mask


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Like flash attention, it lays out a half-precision result by token, and pads each head to a multiple of 8."""
    with torch._C.DisableTorchFunction():
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
        options = {"scale": scale, "enable_gqa": enable_gqa}
        result, _ = torch._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
        if result.ndim != 4 or result.itemsize != 2 or attn_mask is not None:
            return result
        padded = torch.nn.functional.pad(result.transpose(1, 2), (0, -result.size(3) % 8)).contiguous()
        return padded.transpose(1, 2)[..., : result.size(3)]


def _accumulating(dtype):
    """Return the dtype in which CUDA adds up numbers of `dtype`."""
    if not dtype.is_floating_point:
        raise NotImplementedError(f"BatchNorm's kernels are not implemented for {dtype}")
    return torch.float64 if dtype == torch.float64 else torch.float32


def _require(dtype, ndim, **tensors):
    for name, tensor in tensors.items():
        if tensor is not None and (tensor.dtype, tensor.ndim) != (dtype, ndim):
            raise RuntimeError(f"Expected {name} to have type {dtype} and {ndim} dimensions, but got {tensor.dtype}")


def _require_weights(x, **tensors):
    """Weights have the input's dtype, or all have float32 if that is a half-precision one."""
    first = next((tensor for tensor in tensors.values() if tensor is not None), x)
    _require(first.dtype if first.dtype == _accumulating(x.dtype) else x.dtype, 1, **tensors)


def _per_channel(x, *vectors):
    return [vector.reshape(-1, *[1] * (x.ndim - 2)) for vector in vectors]


def _other_axes(x):
    return [0, *range(2, x.ndim)]


def _inverse_deviation(variance, eps):
    return (variance + eps).rsqrt() if eps else variance.rsqrt().masked_fill(variance == 0, 0)


@_kernel
def batch_norm_stats(x, eps):
    if not x.numel():
        raise RuntimeError("cannot reshape tensor of 0 elements: SyncBatchNorm does not launch this for an empty share")
    variance, mean = torch.var_mean(x.to(_accumulating(x.dtype)), _other_axes(x), correction=0)
    return mean, _inverse_deviation(variance, eps)


@_kernel
def batch_norm_gather_stats_with_counts(x, means, inverses, running_mean, running_var, momentum, eps, counts):
    """The shares are merged one by one, so a first share without rows divides zero by zero."""
    dtype = (x if running_mean is None else running_mean).dtype
    _require(dtype, 1, running_mean=running_mean, running_var=running_var, counts=counts)
    _require(_accumulating(dtype), 2, mean=means, invstd=inverses)
    _require(_accumulating(x.dtype), 2, mean=means)
    mean, squares, seen = means.new_zeros(means.shape[1]), means.new_zeros(means.shape[1]), means.new_zeros(())
    for own_mean, inverse, count in zip(means, inverses, counts.to(means.dtype), strict=True):
        weight = 1 / (seen + count)
        squares += (inverse**-2 - eps) * count + (mean - own_mean) ** 2 * seen * count * weight
        mean = seen * weight * mean + count * weight * own_mean
        seen += count
    for running, value in ((running_mean, mean), (running_var, squares / (seen - 1))):
        if running is not None:
            running.copy_((1 - momentum) * running + momentum * value)
    return mean, (squares / seen + eps).rsqrt()


@_kernel
def batch_norm_elemt(x, weight, bias, mean, inverse, eps):
    _require_weights(x, weight=weight, bias=bias)
    _require(_accumulating(x.dtype), 1, mean=mean, invstd=inverse)
    scale = inverse if weight is None else inverse * weight
    mean, scale, shift = _per_channel(x, mean, scale, torch.zeros_like(mean) if bias is None else bias)
    return torch.empty_like(x).copy_((x - mean) * scale + shift)


@_kernel
def batch_norm_backward_reduce(dy, x, mean, inverse, weight, for_input, for_weight, for_bias):
    _require(x.dtype, x.ndim, grad_output=dy)
    _require_weights(x, weight=weight)
    _require(_accumulating(x.dtype), 1, mean=mean, invstd=inverse)
    if weight is None and (for_weight or for_bias):
        raise RuntimeError("The gradients of the weight and the bias take their dtype from the weight, which is None.")
    total = dy.sum(_other_axes(x), dtype=mean.dtype)
    centred = (dy * (x - _per_channel(x, mean)[0])).sum(_other_axes(x))
    return (
        total if for_input else None,
        centred if for_input else None,
        (centred * inverse).to(weight.dtype) if for_weight else None,
        total.to(weight.dtype, copy=True) if for_bias else None,
    )


@_kernel
def batch_norm_backward_elemt(dy, x, mean, inverse, weight, total, centred, counts):
    _require(x.dtype, x.ndim, grad_output=dy)
    _require_weights(x, weight=weight)
    _require(_accumulating(x.dtype), 1, mean=mean, invstd=inverse, sum_dy=total, sum_dy_xmu=centred)
    _require(torch.int32, counts.ndim, count=counts)
    count, scale = counts.sum(), inverse if weight is None else inverse * weight
    mean, shift, slope, scale = _per_channel(x, mean, total / count, inverse**2 * centred / count, scale)
    return torch.empty_like(x).copy_((dy - shift - (x - mean) * slope) * scale)


def _biased(gates, bias):
    return gates if bias is None else gates + bias


@_kernel
def _thnn_fused_lstm_cell(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    entry, forget, cell, out = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    gates = entry, forget, cell, out = entry.sigmoid(), forget.sigmoid(), cell.tanh(), out.sigmoid()
    cy = forget * cx + entry * cell
    return out * cy.tanh(), cy, torch.cat(gates, 1)


@_kernel
def _thnn_fused_lstm_cell_backward_impl(dhy, dcy, cx, cy, gates, has_bias):
    if dhy is None and dcy is None:
        return None, None, None
    entry, forget, cell, out = gates.chunk(4, 1)
    dhy, dcy = (torch.zeros_like(cx) if it is None else it for it in (dhy, dcy))
    dc = dhy * out * (1 - cy.tanh() ** 2) + dcy
    parts = [dc * cell * entry * (1 - entry), dc * cx * forget * (1 - forget), dc * entry * (1 - cell**2)]
    dgates = torch.cat([*parts, dhy * cy.tanh() * out * (1 - out)], 1)
    return dgates, dc * forget, dgates.sum(0) if has_bias else None


@_kernel
def _thnn_fused_gru_cell(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    ours, theirs = _biased(input_gates, input_bias).chunk(3, 1), _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset, keep = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
    new = (ours[2] + reset * theirs[2]).tanh()
    return new + keep * (hx - new), torch.cat([reset, keep, new, hx, theirs[2]], 1)


@_kernel
def _thnn_fused_gru_cell_backward(dhy, saved, has_bias):
    reset, keep, new, hx, hidden_new = saved.chunk(5, 1)
    dnew = dhy * (1 - keep) * (1 - new**2)
    shared = [dnew * hidden_new * reset * (1 - reset), dhy * (hx - new) * keep * (1 - keep)]
    dinput, dhidden = torch.cat([*shared, dnew], 1), torch.cat([*shared, dnew * reset], 1)
    return dinput, dhidden, dhy * keep, *(it.sum(0) if has_bias else None for it in (dinput, dhidden))
