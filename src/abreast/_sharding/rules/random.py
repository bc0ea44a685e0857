"""Dropout draws masks for each replica's own rows. Any other draw is the caller's alone, and has no rule."""

from ..registry import Labels, Operand, labels
from .common import broadcast, leading


@labels("dropout alpha_dropout", in_place=True)
def dropout(input: Operand, p: float, train: bool) -> Labels:
    return Labels({input: broadcast(input)}, draws=train and 0 < p < 1)


@labels("feature_dropout feature_alpha_dropout", in_place=True)
def feature_dropout(input: Operand, p: float, train: bool) -> Labels:
    return Labels({input: leading(input, 2)}, draws=train and 0 < p < 1)
