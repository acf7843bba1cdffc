"""A posterior as weighted points, and how it follows the data.

New data only change the weights. When too few atoms carry them, the atoms are *renewed*: a grid
grows and is refined, or particles are resampled and moved. Data that the present atoms did not
foresee are instead brought in gradually from the prior, by raising the likelihood to powers from 0
to 1, so that no mode is stepped over.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from posterity._core.errors import ConvergenceError, InputError
from posterity.posteriors.parametric.parameters import MAX_SCORE

LogLikelihood = Callable[[np.ndarray], np.ndarray]

_MAX_STAGES = 2000
_UNFORESEEN = 0.3  # of the size at which atoms are due to be renewed
_ALONE = 1.5  # an effective size under which one atom has nearly all the weight


class Atoms(NamedTuple):
    scores: np.ndarray  # [atom, parameter]
    offsets: np.ndarray  # an atom's log weight, less its log-likelihood
    levels: np.ndarray  # a grid's spacing on each axis is 2^−level; empty for particles
    least_size: np.ndarray  # one number: the effective sample size at which to renew
    is_fine: np.ndarray  # one flag: made for inference, rather than for acting


Renew = Callable[[Atoms, np.ndarray, LogLikelihood, bool], tuple[Atoms, np.ndarray]]
"""From atoms, their log-likelihoods, the function and whether to be fine, the first two anew."""


def weights_of(log_weights: np.ndarray) -> np.ndarray:
    """Normalised, or all 0 if every atom is ruled out."""
    if (top := log_weights.max()) == -np.inf:
        return np.zeros(len(log_weights))
    weights = np.exp(log_weights - top)
    return weights / weights.sum()


def effective_size(log_weights: np.ndarray) -> float:
    squares = float((weights_of(log_weights) ** 2).sum())
    return 1 / squares if squares else 0.0


def follow(
    atoms: Atoms | None, prior: Atoms, renew: Renew, log_likelihood: LogLikelihood, fine: bool
) -> Atoms:
    """Atoms that represent the posterior, starting from earlier ones if they still can."""
    atoms = atoms or prior
    logs = log_likelihood(atoms.scores)
    size = effective_size(atoms.offsets + logs)
    # A hair above the kernel's own test, so that rounding cannot keep it asking.
    if size > atoms.least_size * (1 + 1e-9) and atoms.is_fine == fine:
        return atoms
    if size >= max(_UNFORESEEN * float(atoms.least_size), min(_ALONE, float(atoms.least_size))):
        return renew(atoms, logs, log_likelihood, fine)[0]
    return _temper(prior, renew, log_likelihood, fine)


def _temper(atoms: Atoms, renew: Renew, log_likelihood: LogLikelihood, fine: bool) -> Atoms:
    logs, power = log_likelihood(atoms.scores), 0.0
    if logs.max() == -np.inf:
        raise InputError(
            "No parameter value that the prior makes likely explains all of these data together. "
            "Check the model against them, or widen the prior."
        )
    for _ in range(_MAX_STAGES):
        power = _next_power(atoms, logs, power)
        if power == 1:
            return renew(atoms, logs, log_likelihood, fine)[0]
        atoms, logs = renew(atoms, power * logs, _scaled(log_likelihood, power), False)
        logs = logs / power
    raise ConvergenceError(
        "The approximation to the posterior did not converge. Use fewer parameters, or a tighter "
        "prior."
    )


def _scaled(log_likelihood: LogLikelihood, power: float) -> LogLikelihood:
    return lambda scores: power * log_likelihood(scores)


def _next_power(atoms: Atoms, logs: np.ndarray, power: float) -> float:
    """The highest power, by bisection in its logarithm, at which the atoms are not yet too few."""
    low, high = max(power, 1e-30), 1.0
    # Atoms that the data rule out are lost at any power, so they do not count against it.
    share = effective_size(atoms.offsets + low * logs) / effective_size(
        atoms.offsets + (power * logs if power else 0)
    )
    wanted = float(atoms.least_size) * share
    if effective_size(atoms.offsets + logs) >= wanted:
        return 1.0
    for _ in range(16):
        middle = np.sqrt(low * high)
        if effective_size(atoms.offsets + middle * logs) >= wanted:
            low = middle
        else:
            high = middle
    return float(high)


MAX_GRID_DIMENSIONS = 3
_MAX_POINTS = 100_000
_MAX_LEVEL = 45
_BITS = 21  # for each axis of a point's key


class Resolution(NamedTuple):
    """How close a grid's points lie. Each tuple has an entry for 1, 2 and 3 dimensions."""

    to_act: tuple[float, ...]  # the widest spacing, in posterior standard deviations
    to_infer: tuple[float, ...]
    narrowing: tuple[float, ...]  # the fall in effective size that calls for renewal
    negligible: float  # in log density, below the highest


DENSE = Resolution((1 / 16, 1 / 3, 0.8), (1 / 128, 1 / 8, 0.4), (0.25, 0.5, 0.5), 10.0)
# For atoms that are costly. Sums over a grid converge so fast that a spacing of one standard
# deviation still gets a normal posterior's moments right; only its quantiles need a finer one.
COARSE = Resolution((0.75, 1, 1), (1 / 6, 1 / 4, 1 / 2), (0.6, 0.5, 0.5), 9.0)


class GridTooLargeError(Exception):
    """The posterior is a long thin ridge, or has steps, and particles will serve it better."""


@cache
def prior_grid(dimensions: int, resolution: Resolution) -> Atoms:
    levels = np.full(dimensions, np.ceil(-np.log2(resolution.to_act[dimensions - 1])), np.int64)
    centre = Atoms(np.zeros((1, dimensions)), np.zeros(1), levels, np.array(1.0), np.array(False))
    return renew_grid(centre, np.zeros(1), lambda at: np.zeros(len(at)), False, resolution)[0]


def renew_grid(
    atoms: Atoms,
    logs: np.ndarray,
    log_likelihood: LogLikelihood,
    fine: bool,
    resolution: Resolution,
) -> tuple[Atoms, np.ndarray]:
    dimensions = len(atoms.levels)
    spacing = (resolution.to_infer if fine else resolution.to_act)[dimensions - 1]
    lattice = _Lattice(atoms, logs, log_likelihood, resolution.negligible)
    lattice.spread(np.arange(len(logs)), reach=int(np.ceil(0.5 / spacing)))
    while True:
        # For a normal posterior, neighbours h apart overlap by exp(−h²/8σ²).
        widths = np.sqrt(-8 * np.log(lattice.overlaps().clip(1e-300, 1)))
        axis = int(widths.argmax())
        if widths[axis] <= spacing * 1.001 or lattice.levels[axis] >= _MAX_LEVEL:
            break
        lattice.halve(axis)
    kept = lattice.with_weight()
    scores, logs = lattice.scores(lattice.points[kept]), lattice.logs[kept]
    offsets = _log_prior(scores)
    least = resolution.narrowing[dimensions - 1] * effective_size(offsets + logs)
    return Atoms(scores, offsets, lattice.levels, np.array(least), np.array(fine)), logs


def _log_prior(scores: np.ndarray) -> np.ndarray:
    inside = (np.abs(scores) < MAX_SCORE).all(axis=1)
    return np.where(inside, -(scores**2).sum(axis=1) / 2, -np.inf)


class _Lattice:
    """Whole-number points with weight, and their log-likelihoods.

    It spreads from point to neighbouring point, so it follows ridges and keeps separate modes, and
    it halves its spacing as the points close in.
    """

    def __init__(
        self, atoms: Atoms, logs: np.ndarray, log_likelihood: LogLikelihood, negligible: float
    ) -> None:
        self.levels, self._negligible = atoms.levels.copy(), negligible
        self.points = np.ldexp(atoms.scores, self.levels).round().astype(np.int64)
        self.logs, self._log_likelihood = logs, log_likelihood
        self._densities = atoms.offsets + logs
        self._steps = np.eye(len(self.levels), dtype=np.int64)

    def scores(self, points: np.ndarray) -> np.ndarray:
        return np.ldexp(points, -self.levels)

    def with_weight(self) -> np.ndarray:
        return self._densities >= self._densities.max() - self._negligible

    def spread(self, frontier: np.ndarray, reach: int) -> None:
        """Add the neighbours of points with weight, `reach` steps at a time, until none is new."""
        moves = np.concatenate([self._steps * step for step in range(-reach, reach + 1) if step])
        while len(frontier := frontier[self.with_weight()[frontier]]):
            frontier = self._add(
                (self.points[frontier, None] + moves).reshape(-1, len(self.levels))
            )

    def halve(self, axis: int) -> None:
        kept = self.with_weight()
        self.points, self.logs = self.points[kept], self.logs[kept]
        self._densities = self._densities[kept]
        self.points[:, axis] *= 2
        self.levels[axis] += 1
        self.spread(np.arange(len(self.points)), reach=2)

    def overlaps(self) -> np.ndarray:
        """On each axis, Σ √(w w′) over neighbouring points."""
        roots = np.sqrt(weights_of(self._densities))
        keys = self._keys(self.points)
        order = keys.argsort()
        keys, roots = keys[order], roots[order]
        overlaps = np.empty(len(self.levels))
        for axis in range(len(overlaps)):
            wanted = keys + (1 << (_BITS * axis))
            at = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
            overlaps[axis] = (roots * roots[at] * (keys[at] == wanted)).sum()
        return overlaps

    def _keys(self, points: np.ndarray) -> np.ndarray:
        relative = points - self.points[0]
        if len(self.levels) > 1 and np.abs(relative).max() >= (1 << (_BITS - 1)) - 1:
            raise GridTooLargeError
        return (relative << (_BITS * np.arange(len(self.levels)))).sum(axis=1)

    def _add(self, candidates: np.ndarray) -> np.ndarray:
        """Return the positions of those that were new."""
        known = len(self.points)
        everything = np.concatenate([self.points, candidates])
        _, firsts = np.unique(self._keys(everything), return_index=True)
        if len(firsts) > _MAX_POINTS:
            raise GridTooLargeError
        new = everything[firsts[firsts >= known]]
        logs = self._log_likelihood(self.scores(new))
        self.points, self.logs = np.concatenate([self.points, new]), np.append(self.logs, logs)
        self._densities = np.append(self._densities, _log_prior(self.scores(new)) + logs)
        return np.arange(known, len(self.points))


_COUNTS = (1000, 4000)  # to act, and to infer
_RENEW_AT = 0.5  # of their number
_ACCEPTANCE = 0.3
_TRAVEL = 2.5  # Σ acceptance·(1 − ρ): what is left of a particle's past is about e^−travel
_MAX_STEPS = 60
_LEAST_MOVED = 0.5


def prior_particles(dimensions: int, rng: np.random.Generator) -> Atoms:
    return _equally_weighted(
        rng.standard_normal((_COUNTS[0], dimensions)), np.zeros(_COUNTS[0]), False
    )


def renew_particles(
    atoms: Atoms,
    logs: np.ndarray,
    log_likelihood: LogLikelihood,
    fine: bool,
    rng: np.random.Generator,
) -> tuple[Atoms, np.ndarray]:
    """Sequential Monte Carlo: resample the particles, then move them by Metropolis steps.

    A step proposes m + ρ(z − m) + √(1 − ρ²) ξ, with ξ from a normal fitted to the particles. Near a
    normal posterior ρ = 0 is accepted, and a few steps give fresh particles; elsewhere ρ rises
    towards a random walk.
    """
    count, weights = _COUNTS[fine], weights_of(atoms.offsets + logs)
    totals = weights.cumsum()
    chosen = totals.searchsorted((rng.random() + np.arange(count)) / count * totals[-1])
    scores, logs = atoms.scores[chosen], logs[chosen]

    novelty, travel, moved = 1.0, 0.0, np.zeros(count, bool)  # novelty is √(1 − ρ²)
    for _ in range(_MAX_STEPS):
        centre, root = scores.mean(axis=0), _covariance_root(scores)
        memory = np.sqrt(1 - novelty**2)
        standard = np.linalg.solve(root, (scores - centre).T).T
        stepped = memory * standard + novelty * rng.standard_normal(scores.shape)
        proposed = centre + stepped @ root.T
        proposed_logs = log_likelihood(proposed)
        # The proposal is reversible for the fitted normal, so the ratio is posterior over that.
        squares = scores**2 - proposed**2 + stepped**2 - standard**2
        accepted = -rng.standard_exponential(count) < proposed_logs - logs + squares.sum(axis=1) / 2
        scores[accepted], logs[accepted] = proposed[accepted], proposed_logs[accepted]
        moved |= accepted
        travel += accepted.mean() * (1 - memory)
        if travel >= _TRAVEL:
            break
        novelty = min(1.0, novelty * np.exp(2 * (accepted.mean() - _ACCEPTANCE)))
    if moved.mean() < _LEAST_MOVED:
        raise ConvergenceError(
            "The particles could not move through the posterior. Some parameters may be identified "
            "only in combination: use fewer, or a tighter prior."
        )
    return _equally_weighted(scores, logs, fine), logs


def _covariance_root(scores: np.ndarray) -> np.ndarray:
    """Never singular, even when one particle has been copied into every place."""
    covariance = np.atleast_2d(np.cov(scores, rowvar=False))
    floor = 1e-10 * covariance.diagonal() + (1e-6 if covariance.trace() < 1e-24 else 1e-24)
    return np.linalg.cholesky(covariance + np.diag(floor))


def _equally_weighted(scores: np.ndarray, logs: np.ndarray, fine: bool) -> Atoms:
    least = np.array(_RENEW_AT * len(scores))
    return Atoms(scores, -logs, np.empty(0, np.int64), least, np.array(fine))
