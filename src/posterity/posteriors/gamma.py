"""Gamma draws, which take most of the time that drawing a model does."""

import math

import numpy as np

from posterity._core.jit import kernel
from posterity.posteriors.inline_random import Draws


@kernel(inline=True)
def gamma(shape: float, rng: Draws) -> float:
    """Marsaglia and Tsang's method (2000), inlined, which halves the time of NumPy's.

    A shape far below 1 can give exactly 0.
    """
    if shape == 1:
        return rng.standard_exponential()
    scale = 1.0
    if shape < 1:  # Gamma(a) = Gamma(a + 1)·U^(1/a)
        scale, shape = math.exp(-rng.standard_exponential() / shape), shape + 1
    d = shape - 1 / 3
    c = 1 / math.sqrt(9 * d)
    while True:
        t = c * rng.standard_normal()
        if t > -1:
            # Accept with log-probability 3d(log(1 + t) − t + t²/2 − t³/3). Its Taylor bound,
            # −¾dt⁴/min(1, 1 + t), settles nearly every draw with no logarithm.
            uniform, square = rng.random(), t * t
            sure = (1 - uniform) * min(1.0, 1 + t) > 0.75 * d * square * square
            if sure or math.log(uniform) < 3 * d * (math.log1p(t) - t + square * (0.5 - t / 3)):
                return scale * d * (1 + t) * (1 + t) * (1 + t)


@kernel(inline=True)
def gamma_weights(weights: np.ndarray, count: int, rng: Draws) -> float:
    """Turn the first `count` shapes into gamma draws, all scaled alike, and return their sum."""
    if count == 1:
        weights[0] = 1.0
        return 1.0
    if weights[count - 1] < 1 and _all_small(weights, count):
        return _small_gamma_weights(weights, count, rng)
    last = np.uint64(count - 1)
    for index in range(last):
        weights[index] = gamma(weights[index], rng)
    # The last shape is the prior's, the same in every row, so its own branches are predictable.
    total = weights[last] = gamma(weights[last], rng)
    for index in range(last):
        total += weights[index]
    return total


@kernel(inline=True)
def _all_small(shapes: np.ndarray, count: int) -> bool:
    largest = 0.0
    for index in range(count):
        largest = max(largest, shapes[index])
    return largest < 1


@kernel
def _small_gamma_weights(weights: np.ndarray, count: int, rng: Draws) -> float:
    """In logs, since plain draws could all round to 0."""
    largest = -np.inf
    for index in range(count):
        shape = max(weights[index], 1e-300)
        weights[index] = math.log(gamma(shape + 1, rng)) - rng.standard_exponential() / shape
        largest = max(largest, weights[index])
    total = 0.0
    for index in range(count):
        weights[index] = math.exp(weights[index] - largest)
        total += weights[index]
    return total
