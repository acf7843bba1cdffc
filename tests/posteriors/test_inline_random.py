"""The in-line generator, against the exact distributions."""

import numpy as np
import pytest
from scipy import stats

from posterity._core.jit import interpreted, kernel
from posterity.posteriors.inline_random import InlineGenerator, reseed


@kernel
def fill(generator, draws):
    for row in range(len(draws)):
        draws[row, 0], draws[row, 1] = generator.random(), generator.standard_normal()
        draws[row, 2] = generator.standard_exponential()


def drawn(count, seed=0):
    generator, draws = InlineGenerator(np.zeros(1, np.uint64)), np.empty((count, 3))
    reseed(generator, np.random.default_rng(seed))
    fill(generator, draws)
    return draws


@pytest.mark.slow
def test_draws_have_their_distributions_into_the_tails_and_are_uncorrelated():
    draws, tails = drawn(4_000_000), np.array([0, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3])
    levels = np.concatenate([tails, np.linspace(0.01, 0.99, 500), 1 - tails[::-1]])
    for column, law in zip(draws.T, [stats.uniform, stats.norm, stats.expon], strict=True):
        counts = np.histogram(column, law.ppf(levels))[0]
        assert stats.chisquare(counts, np.diff(levels) * len(draws)).pvalue > 0.001
    assert np.corrcoef(np.hstack([draws[1:], draws[:-1]]).T) == pytest.approx(np.eye(6), abs=0.002)


def test_the_interpreter_gives_the_same_draws():
    with interpreted():
        draws = drawn(500)
    assert draws == pytest.approx(drawn(500), rel=1e-12)
    assert not np.isin(draws, drawn(500, seed=1)).any()
