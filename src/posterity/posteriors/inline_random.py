"""Random numbers that compiled code makes in line, where it would otherwise call NumPy for each.

Those calls take two fifths of the time of drawing a model. The bits are SplitMix64's (Steele, Lea
and Flood 2014), and normal draws are by the ziggurat method (Marsaglia and Tsang 2000).
"""

import math
from typing import NamedTuple, Protocol

import numpy as np

from posterity._core.jit import compiled_protocol, kernel, portable

_LAYERS, _TAIL = 256, 3.6541528853610088  # with which layers of equal area just cover the density
_STEP, _FIRST, _SECOND = np.array(
    [0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64
)


def _layer_widths() -> np.ndarray:
    """From the lowest layer, whose part beyond `_TAIL` stands for the tail, to the peak."""
    height = math.exp(-(_TAIL**2) / 2)
    area = _TAIL * height + math.sqrt(math.pi / 2) * math.erfc(_TAIL / math.sqrt(2))
    widths = [area / height, _TAIL]
    while len(widths) < _LAYERS:
        height += area / widths[-1]
        widths.append(math.sqrt(-2 * math.log(height)))
    return np.array([*widths, 0.0])


_WIDTHS = _layer_widths()
_HEIGHTS = np.exp(-(_WIDTHS**2) / 2)


@compiled_protocol
class Draws(Protocol):
    """What a gamma draw needs of a generator. NumPy's has these too."""

    def random(self) -> float: ...

    def standard_normal(self) -> float: ...

    def standard_exponential(self) -> float: ...


class InlineGenerator(NamedTuple):
    state: np.ndarray  # one unsigned number

    def random(self) -> float:
        return _uniform(self.state)

    def standard_normal(self) -> float:
        return _normal(self.state)

    def standard_exponential(self) -> float:
        return (_normal(self.state) ** 2 + _normal(self.state) ** 2) / 2


@portable
def reseed(generator: InlineGenerator, rng: np.random.Generator) -> None:
    """Make its next draws depend on `rng` alone."""
    generator.state[0] = int(rng.random() * 2.0**53)


@portable
def _bits(state: np.ndarray) -> np.uint64:
    state[0] = bits = np.add(state[0], _STEP)  # as ufuncs, which wrap round with no warning
    bits = np.multiply(bits ^ (bits >> np.uint64(30)), _FIRST)
    bits = np.multiply(bits ^ (bits >> np.uint64(27)), _SECOND)
    return bits ^ (bits >> np.uint64(31))


@portable
def _uniform(state: np.ndarray) -> float:
    return np.int64(_bits(state) >> np.uint64(11)) * 2.0**-53


@portable
def _normal(state: np.ndarray) -> float:
    layer, x = _point(state)
    return x if abs(x) < _WIDTHS[layer + 1] else _normal_at_the_edge(state, layer, x)


@portable
def _point(state: np.ndarray) -> tuple[np.int64, float]:
    bits = _bits(state)
    layer = np.int64(bits & np.uint64(_LAYERS - 1))
    return layer, (np.int64(bits >> np.uint64(11)) * 2.0**-52 - 1) * _WIDTHS[layer]


@kernel
def _normal_at_the_edge(state: np.ndarray, layer: np.int64, x: float) -> float:
    while abs(x) >= _WIDTHS[layer + 1]:
        while layer == 0:
            beyond = -math.log(1 - _uniform(state)) / _TAIL
            if -2 * math.log(1 - _uniform(state)) > beyond**2:
                return math.copysign(_TAIL + beyond, x)
        height = _HEIGHTS[layer] + _uniform(state) * (_HEIGHTS[layer + 1] - _HEIGHTS[layer])
        if height < math.exp(-x * x / 2):
            break
        layer, x = _point(state)
    return x
