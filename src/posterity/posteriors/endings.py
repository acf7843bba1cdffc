"""What ends an episode with continuous states, and rewards that depend on little else.

Most endings follow a rule, such as a pole past an angle. So they are first explained by thresholds
on the state reached, and what is left by a logistic regression that is quadratic in that state and
the action. Where some states reached were not seen, it is in the state left instead.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import special

from posterity.mdp.columns import ColumnSpace
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.conjugate import Moments

_CONVINCING = 3  # endings beyond a threshold, where thresholds do not explain them all
_MOST_PAIRED = 12  # columns whose products are all features
_MOST_ROWS = 50_000  # of each kind: the rest are thinned out, and those kept weigh more
_FARTHEST = 5.0  # standard deviations, beyond which the regression is level
_SLOPE_SDS = (0.03, 0.15, 0.6, 2.5, 10.0)  # of the prior, to choose among by evidence
_INTERCEPT_SD = 30.0
_NEWTON_STEPS = 50


class Hazard(NamedTuple):
    """The log odds of ending, as a quadratic form in 1 and the standardised inputs."""

    centre: np.ndarray
    scales: np.ndarray
    form: np.ndarray

    def standardised(self, inputs: np.ndarray) -> np.ndarray:
        scores = np.ones((len(inputs), len(self.form)))
        scores[:, 1:] = ((inputs - self.centre) / self.scales).clip(-_FARTHEST, _FARTHEST)
        return scores

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        scores = self.standardised(inputs)
        return special.expit(np.einsum("ij,ij->i", scores @ self.form, scores))


class Endings(NamedTuple):
    """One value of the unknowns."""

    space: ColumnSpace
    on_arrival: bool
    thresholds: np.ndarray  # [low or high, column]
    hazard: Hazard | None

    def probabilities(
        self, states: np.ndarray, actions: np.ndarray, next_states: np.ndarray
    ) -> np.ndarray:
        points = self.space.with_indicators(next_states if self.on_arrival else states)
        is_beyond = ((points < self.thresholds[0]) | (points > self.thresholds[1])).any(axis=1)
        if self.hazard is None:
            return is_beyond
        inputs = np.hstack([points, self.space.regressors[actions]])
        return np.maximum(is_beyond, self.hazard(inputs))


class EndingPosterior:
    """Each threshold is uniform between the farthest step that went on and the nearest ending."""

    def __init__(self, seen: Trajectories[ColumnSpace]) -> None:
        self._space, self.size, ends = seen.space, seen.size, seen.terminated
        self._on_arrival = not is_unseen(seen).any()
        points = seen.space.with_indicators(seen.next_states if self._on_arrival else seen.states)
        outwards = np.hstack([-points, points])
        self._ranges = np.full((2, outwards.shape[1]), np.inf)
        if self._on_arrival and not ends.all():
            self._ranges = _threshold_ranges(outwards[~ends], outwards[ends])
        inside = (outwards < self._ranges[1]).all(axis=1)
        inputs = np.hstack([points, seen.space.regressors[seen.actions]])
        self._logistic = _Logistic(inputs[inside], ends[inside]) if ends[inside].any() else None

    def draw(self, rng: np.random.Generator | None) -> Endings:
        """With no `rng`, the centre of the posterior."""
        nearest, farthest = self._ranges
        limits, found = nearest.copy(), np.isfinite(nearest)
        shares = 0.5 if rng is None else rng.random(found.sum())
        limits[found] += shares * (farthest[found] - nearest[found])
        hazard = self._logistic.draw(rng) if self._logistic else None
        return Endings(self._space, self._on_arrival, limits.reshape(2, -1) * [[-1], [1]], hazard)


def is_unseen(seen: Trajectories[ColumnSpace]) -> np.ndarray:
    """Whether each step's next state is unknown: it is NaN or, at an ending, the state itself."""
    before, after = seen.states[:, seen.space.outputs], seen.next_states[:, seen.space.outputs]
    return np.isnan(after[:, 0]) | (seen.terminated & (before == after).all(axis=1))


def _threshold_ranges(went_on: np.ndarray, ended: np.ndarray) -> np.ndarray:
    """`[least or most, column]` for a few upper limits that explain the most endings."""
    records, scales = went_on.max(axis=0), Moments.of(np.vstack([went_on, ended])).scales()
    ranges, counts = np.full((2, len(records)), np.inf), np.zeros(len(records))
    while (is_beyond := ended > records).any():
        nearest = np.where(is_beyond, ended, np.inf).min(axis=0)
        column = np.lexsort([(nearest - records) / scales, is_beyond.sum(axis=0)])[-1]
        ranges[:, column] = records[column], nearest[column]
        counts[column], ended = is_beyond[:, column].sum(), ended[~is_beyond[:, column]]
    return np.where(counts >= _CONVINCING, ranges, np.inf) if len(ended) else ranges


class _Logistic:
    """A draw is the mode under random weights and a random prior mean (Newton and Raftery 1994).

    Unlike a draw from a normal approximation, it fits the data even where they are separable.
    """

    def __init__(self, inputs: np.ndarray, ends: np.ndarray) -> None:
        kinds = [np.flatnonzero(ends), np.flatnonzero(~ends)]
        kept = [rows[:: len(rows) // _MOST_ROWS + 1] for rows in kinds]
        shares = [len(rows) / max(len(few), 1) for rows, few in zip(kinds, kept, strict=True)]
        self._weights, rows = np.repeat(shares, list(map(len, kept))), np.concatenate(kept)
        moments, count = Moments.of(inputs), inputs.shape[1] + 1
        self._blank = Hazard(moments.mean, moments.scales(), np.zeros((count, count)))
        first, second = np.triu_indices(count)
        is_used = (count <= _MOST_PAIRED + 1) | (first == 0) | (first == second)
        self._pairs, scores = (first[is_used], second[is_used]), self._blank.standardised(inputs)
        self._features = scores[rows][:, first[is_used]] * scores[rows][:, second[is_used]]
        self._ends = ends[rows]

        self._mode, best = np.zeros(is_used.sum()), np.inf
        self._mode[0] = special.logit((ends.sum() + 0.5) / (len(ends) + 1))
        for sd in _SLOPE_SDS:
            sds = np.append(_INTERCEPT_SD, np.full(len(self._mode) - 1, sd))
            mode, surprise = self._fit(self._weights, 0 * sds, sds)
            if surprise >= best:
                break
            self._mode, self._sds, best = mode, sds, surprise

    def draw(self, rng: np.random.Generator | None) -> Hazard:
        coefficients, form = self._mode, self._blank.form.copy()
        if rng is not None:
            weights = rng.gamma(self._weights)
            coefficients, _ = self._fit(weights, rng.normal(0, self._sds), self._sds)
        form[self._pairs] = coefficients
        return self._blank._replace(form=form)

    def _fit(
        self, weights: np.ndarray, means: np.ndarray, sds: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """The mode by Newton's method, and minus the log evidence by Laplace's."""
        features, ends, mode = self._features, self._ends, self._mode

        def loss(coefficients: np.ndarray) -> float:
            odds, off = features @ coefficients, (coefficients - means) / sds
            misses = np.maximum(odds, 0) + np.log1p(np.exp(-np.abs(odds))) - ends * odds
            return weights @ misses + off @ off / 2

        least = loss(mode)
        for _ in range(_NEWTON_STEPS):
            chances = special.expit(features @ mode)
            gradient = (weights * (chances - ends)) @ features + (mode - means) / sds**2
            hessian = (features.T * (weights * chances * (1 - chances))) @ features
            hessian += np.diag(sds**-2)
            step = np.linalg.solve(hessian, gradient)
            if step @ gradient < 0.01:
                break
            while (tried := loss(mode - step)) > least:
                step /= 2
            mode, least = mode - step, tried
        return mode, least + np.linalg.slogdet(hessian)[1] / 2 + np.log(sds).sum()


class FlatRewards(NamedTuple):
    """Rewards that the state has no part in: a sum for each action, and one more for ending."""

    by_action: np.ndarray
    at_ending: float

    @classmethod
    def of(cls, seen: Trajectories[ColumnSpace]) -> Self | None:
        """None unless every reward seen is exactly so, and each action has shown its own."""
        ends, count = seen.terminated, len(seen.space.actions)
        if len(set(seen.rewards[: 2 * count + 1].tolist())) > 2 * count:  # a quick way to tell
            return None
        uses = np.bincount(seen.actions[~ends], minlength=count)
        if not uses.all() or uses.sum() < 3 * count:
            return None
        by_action = np.bincount(seen.actions[~ends], seen.rewards[~ends], count) / uses
        rest = seen.rewards - by_action[seen.actions]
        at_ending = rest[ends].mean() if ends.any() else 0.0
        is_exact = np.abs(rest - at_ending * ends).max() <= 1e-6 * np.abs(seen.rewards).max()
        return cls(by_action, at_ending) if is_exact else None

    def __call__(self, actions: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return self.by_action[actions] + self.at_ending * ends
