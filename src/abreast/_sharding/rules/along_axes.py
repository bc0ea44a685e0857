"""Rules for functions that work along some axes, and treat each index of the others by itself."""

from typing import Any

from torch import Tensor

from ..context import Context
from ..registry import Labels, Operand, labels
from .common import all_but, broadcast, operands_in


def along(input: Operand, dims: Any) -> Labels:
    return Labels({input: all_but(input, input.axes(dims))})


@labels("softmax log_softmax special_softmax special_log_softmax logcumsumexp cummax cummin")
@labels("cumsum cumprod", in_place=True)
def scan(input: Operand, dim: int, dtype: Any = None) -> Labels:
    return along(input, dim)


@labels("sort argsort")
def sort(input: Operand, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Labels | None:
    return None if isinstance(dim, bool) else along(input, dim)


@labels("topk")
def topk(input: Operand, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Labels:
    return along(input, dim)


@labels("glu")
def glu(input: Operand, dim: int = -1) -> Labels:
    return along(input, dim)


@labels("flip")
def flip(input: Operand, *listed: Any, dims: Any = None) -> Labels:
    return along(input, dims if dims is not None else listed[0] if len(listed) == 1 else listed)


@labels("roll")
def roll(input: Operand, shifts: Any, dims: Any) -> Labels | None:
    return along(input, dims) if input.axes(dims) else None


@labels("diff")
def diff(input: Operand, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Labels:
    return equal_but_along(input, dim, operands_in([prepend, append]))


@labels("fft_fft fft_ifft fft_rfft fft_irfft fft_hfft fft_ihfft")
def fft(input: Operand, n: Any = None, dim: int = -1, norm: Any = None) -> Labels:
    return along(input, dim)


@labels("fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2")
def fft2(input: Operand, s: Any = None, dim: Any = (-2, -1), norm: Any = None) -> Labels:
    return along(input, dim)


@labels("fft_fftn fft_ifftn fft_rfftn fft_irfftn")
def fftn(input: Operand, s: Any = None, dim: Any = None, norm: Any = None) -> Labels:
    return along(input, dim)


@labels("fft_fftshift fft_ifftshift")
def fftshift(input: Operand, dim: Any) -> Labels:
    return along(input, dim)


@labels("stft")
def stft(input: Operand, *args: Any, **kwargs: Any) -> Labels | None:
    return Labels({input: [0, None]}) if input.ndim == 2 else None


@labels("tril triu", in_place=True)
def triangle(input: Operand, diagonal: int = 0) -> Labels:
    return along(input, (-2, -1))


@labels("pad")
def pad(input: Operand, pad: Any, mode: str = "constant", value: Any = None) -> Labels:
    pairs = enumerate(zip(pad[::2], pad[1::2], strict=True))
    return along(input, [-1 - place for place, pair in pairs if pair != (0, 0) or mode != "constant"])


@labels("constant_pad_nd")
def constant_pad(input: Operand, widths: Any, value: Any = 0) -> Labels:
    return pad(input, widths)


@labels("gather")
def gather(input: Operand, dim: int, index: Operand, *, sparse_grad: bool = False) -> Labels | None:
    if sparse_grad:
        return None
    answer = equal_but_along(input, dim, [index])
    # A replicated table can be read by a share of the indices, even along the axis of the lookup.
    (axis,), own = input.axes(dim), list(answer.operands[index])
    own[axis] = axis
    return Labels({**answer.operands, index: own}) if input.placement is None else answer


@labels("take_along_dim")
def take_along_dim(input: Operand, indices: Operand, dim: int) -> Labels:
    return equal_but_along(input, dim, [indices])


@labels("index_fill", in_place=True)
def index_fill(input: Operand, dim: int, index: Operand, value: Any) -> Labels:
    return Labels({**along(input, dim).operands, index: [None] * index.ndim})


def equal_but_along(input: Operand, dim: int, others: list[Operand]) -> Labels:
    """Label the axes other than `dim` on which all operands have one size. These functions do not broadcast."""
    if any(other.ndim != input.ndim for other in others):
        raise ValueError
    unequal = [axis for axis, size in enumerate(input.shape) if any(other.shape[axis] != size for other in others)]
    return Labels(dict.fromkeys([input, *others], all_but(input, [*input.axes(dim), *unequal])))


@labels("searchsorted")
def searchsorted(
    sorted_sequence: Operand, input: Operand, *, out_int32: bool = False, right: bool = False, side: Any = None
) -> Labels:
    if sorted_sequence.ndim == 1:
        return Labels({input: broadcast(input)})
    return equal_but_along(input, -1, [sorted_sequence])


@labels("one_hot")
def one_hot(tensor: Operand, num_classes: int = -1) -> Any:
    if num_classes == -1:
        return _count_classes if tensor.placement and tensor.placement.owner is None and tensor.numel else None
    return Labels({tensor: range(tensor.ndim)})


def _count_classes(context: Context, func: Any, tensor: Tensor, num_classes: int = -1) -> Any:
    return func(tensor, max(int(tensor.max()), 0) + 1)


@labels("diag_embed")
def diag_embed(input: Operand, offset: int = 0) -> Labels:
    return Labels({input: broadcast(input, 1, 2)})


@labels("linalg_cross")
def cross(input: Operand, other: Operand, *, dim: int = -1) -> Labels:
    return equal_but_along(input, dim, [other])


@labels(
    """
    inverse linalg_inv linalg_cholesky linalg_cholesky_ex det linalg_det logdet slogdet linalg_slogdet matrix_exp
    linalg_matrix_exp matrix_power linalg_matrix_power linalg_svdvals linalg_eigvalsh linalg_eigh linalg_qr linalg_svd
    """
)
def of_matrices(input: Operand, *args: Any, **options: Any) -> Labels | None:
    if options.get("compute_uv") is False or "r" in (*args, options.get("mode")):  # Some results are then left empty.
        return None
    return along(input, (-2, -1))


@labels("linalg_solve_triangular linalg_solve cholesky_solve")
def solve(matrix: Operand, right_side: Operand, **options: Any) -> Labels | None:
    if matrix.ndim != right_side.ndim:  # It may be a batch of vectors.
        return None
    return Labels({matrix: broadcast(matrix, 2), right_side: broadcast(right_side, 2)})
