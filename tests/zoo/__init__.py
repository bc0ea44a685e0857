"""Small versions of the models that people train, each with a way to make lopsided batches of any size."""

from tests.zoo import experts, generative, language, science, vision
from tests.zoo.parts import ZOO

__all__ = ["ZOO", "experts", "generative", "language", "science", "vision"]
