"""Kernels index arrays by code of our own, so it is checked against NumPy's."""

import numpy as np
import pytest

from posterity._core.jit import interpreted, kernel

pytestmark = pytest.mark.slow


@kernel
def move(source, target, places):
    for step in range(len(places)):
        i, j, k = places[step, 0], places[step, 1], places[step, -1]
        target[k, j, i] = source[i, j, k]
        target[0, -1][np.uint64(step % 2)] = source[i][j][k]


@pytest.mark.parametrize(
    ("read", "written", "index", "order"),
    [
        (np.float64, np.float32, np.int64, "C"),
        (np.bool_, np.int32, np.int8, "C"),
        (np.int16, np.bool_, np.int32, "C"),
        (np.float64, np.float64, np.int64, "F"),
    ],
)
def test_indices_wrap_and_values_are_cast_as_in_numpy(read, written, index, order):
    rng = np.random.default_rng(0)
    source = np.asarray(rng.normal(0, 2, (2, 3, 5)).round(), read, order=order)
    places = rng.integers([-2, -3, -5], [2, 3, 5], (40, 3)).astype(index)
    found, expected = (np.zeros((5, 3, 2), written, order=order) for _ in range(2))
    move(source, found, places)
    with interpreted():
        move(source, expected, places)
    assert expected.any()
    np.testing.assert_array_equal(found, expected)
