"""Rules for functions whose result at each position depends only on the operands at that position."""

from typing import Any

from ..registry import Labels, Operand, labels
from .common import broadcast, operands_in

_ARITHMETIC = """
    abs absolute acos acosh add addcdiv addcmul arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh atan
    atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp
    clamp_max clamp_min clip conj_physical copysign cos cosh deg2rad digamma div divide eq erf erfc erfinv exp exp2
    expm1 fix float_power floor floor_divide fmod frac gcd ge greater greater_equal gt heaviside hypot i0 igamma igammac
    lcm ldexp le lerp less less_equal lgamma log log10 log1p log2 logical_and logical_not logical_or logical_xor logit
    lt masked_fill mul multiply mvlgamma nan_to_num ne neg negative nextafter not_equal polygamma pow rad2deg reciprocal
    remainder round rsqrt sgn sigmoid sign sin sinc sinh sqrt square sub subtract tan tanh true_divide trunc xlogy celu
    elu gelu hardsigmoid hardswish hardtanh leaky_relu mish relu relu6 selu silu threshold copy fill zero
"""
_WITHOUT_IN_PLACE_FORM = """
    angle complex fmax fmin frexp isclose isfinite isinf isnan isneginf isposinf isreal logaddexp logaddexp2 maximum
    minimum polar rsub signbit hardshrink softshrink softplus log_sigmoid clone empty_like full_like ones_like
    zeros_like bfloat16 bool byte cdouble cfloat char cpu cuda double float half int long short type
    fake_quantize_per_tensor_affine resolve_conj resolve_neg positive __and__ __or__ __xor__ __rand__ __ror__ __rxor__
    __invert__ __eq__ __ne__ __lshift__ __rshift__ __iand__ __ior__ __ixor__ __ilshift__ __irshift__ __add__ __radd__
    __iadd__ __sub__ __isub__ __mul__ __rmul__ __imul__ __div__ __idiv__ __truediv__ __mod__ __imod__ __ifloordiv__
    __lt__ __le__ __gt__ __ge__ torch._tensor.__rsub__ torch._tensor.__rdiv__ torch._tensor.__floordiv__
    torch._tensor.__rfloordiv__ torch._tensor.__rpow__ torch._tensor.__rmod__ torch._tensor.pow torch._tensor.pow_
"""
_SPECIAL = """
    airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 digamma entr erf erfc erfcx erfinv exp2 expit expm1 gammainc
    gammaincc gammaln i0 i0e i1 i1e log1p log_ndtr logit modified_bessel_i0 modified_bessel_i1 modified_bessel_k0
    modified_bessel_k1 multigammaln ndtr ndtri polygamma psi round sinc spherical_bessel_j0 xlog1py xlogy zeta
"""


@labels(_ARITHMETIC, in_place=True)
@labels(_WITHOUT_IN_PLACE_FORM)
@labels(" ".join(f"special_{name}" for name in _SPECIAL.split()))
def elementwise(*args: Any, **kwargs: Any) -> Labels:
    return Labels({operand: broadcast(operand) for operand in operands_in([*args, *kwargs.values()])})


@labels("where")
def where(condition: Any, *choices: Any, **named: Any) -> Labels | None:
    """Label the elementwise form. With a condition alone, `where` is `nonzero`, and has to gather."""
    return elementwise(condition, *choices, **named) if choices or named else None


@labels("tensor as_tensor asarray")
def from_tensor(data: Any, *args: Any, **options: Any) -> Labels | None:
    return elementwise(data) if isinstance(data, Operand) else None


@labels("to")
def to(input: Operand, *args: Any, **kwargs: Any) -> Labels | None:
    return None if operands_in([*args, *kwargs.values()]) else elementwise(input)


@labels("prelu")
def prelu(input: Operand, weight: Operand) -> Labels:
    return Labels({input: [None if axis == 1 else axis for axis in range(input.ndim)]})


@labels("bucketize")
def bucketize(input: Operand, boundaries: Operand, **options: Any) -> Labels:
    return elementwise(input)


@labels("isin")
def isin(elements: Operand, test_elements: Any, **options: Any) -> Labels:
    needed = {it: [None] * it.ndim for it in operands_in([test_elements])}
    return Labels({elements: broadcast(elements), **needed})
