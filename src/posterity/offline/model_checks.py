"""Checks of a model of finite states against the log, and models to widen by where one fails."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse, special

from posterity._core.randomness import stream
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import discount_of
from posterity.mdp.trajectories import Trajectories
from posterity.offline.empirical import ratio
from posterity.offline.estimator import Estimate
from posterity.offline.posterior import Check
from posterity.posteriors.parametric.family import NO_NOISE, Data
from posterity.posteriors.parametric.running import LargeAtomPosterior
from posterity.posteriors.tabular import TabularPosterior
from posterity.report.wording import figures
from posterity.solvers.solution import Evaluation

_LEVEL = 0.01
_LEAST_EXPECTED = 5
_MATERIAL = 0.1  # of the spread in what steps are worth; a smaller error only widens intervals
_LEEWAY = 2  # times a 95% interval's reach, so that a right model all but never fails
_DESIGN_EFFECT = 1.1  # the factor by which alike rows may raise a variance, and pass
_ATOMS = 2000  # from a parametric posterior, by systematic resampling
RESAMPLES = 60
_WIDENED = "The intervals are widened to allow for that."


def check_transitions(steps: Trajectories, matrix: Any) -> Check:
    """Pearson's test, with each pair's rare outcomes pooled.

    A large log shows up any simplification, so a failure only widens the intervals.
    """
    matrix = sparse.csr_array(matrix)
    rows = steps.space.allowed.ravel()[steps.pairs]
    seen = sparse.csr_array(
        (np.ones(rows.sum()), (steps.pairs[rows], steps.outcomes[rows])), matrix.shape
    )
    visits, size = seen.sum(axis=1), matrix.shape[0]
    expected = sparse.coo_array(matrix * visits[:, None])
    common = expected.data >= _LEAST_EXPECTED
    pair, outcome, due = expected.row[common], expected.col[common], expected.data[common]
    if not len(pair):
        return Check("transitions", True, False, "No state and action has enough rows for a test.")
    counts = seen[pair, outcome]
    rest_seen, rest_due = (visits - np.bincount(pair, x, size) for x in (counts, due))
    misfit = np.bincount(pair, (counts - due) ** 2 / due, size)
    misfit += (rest_seen - rest_due) ** 2 / np.maximum(rest_due, 1)
    # A pair's counts add up to its visits, so one of them is not free.
    free = len(pair) - np.count_nonzero(rest_due[np.unique(pair)] < 1)
    chance = special.chdtrc(max(free, 1), misfit.sum())
    if chance >= _LEVEL:
        return Check("transitions", True, False, f"Next states fit the model (p = {chance:.2g}).")
    detail = (
        f"Next states do not fit the model (p < {_LEVEL}). The fit is worst after "
        f"{steps.space.name_pair(int(misfit.argmax()))}. {_WIDENED}"
    )
    return Check("transitions", False, False, detail)


def check_trend(steps: Trajectories, matrix: Any) -> Check:
    """A score test for errors that grow along the order of the states.

    That is the commonest way for a model to be wrong, and Pearson's test has little power for it.
    """
    steps, places = steps.rows(steps.space.allowed.ravel()[steps.pairs]), np.arange(matrix.shape[1])
    expected, squares = ((matrix @ places**power)[steps.pairs] for power in (1.0, 2.0))
    variances = np.maximum(squares - expected**2, 1e-6)
    centred = expected - expected @ variances / (variances.sum() or 1)
    score = centred @ (steps.outcomes - expected) / np.sqrt(max(centred**2 @ variances, 1e-12))
    if special.chdtrc(1, score**2) >= _LEVEL:
        return Check("trend", True, False, "Errors have no trend along the states.")
    detail = (
        f"Later states move {'up' if score > 0 else 'down'} more than the model expects, and "
        f"earlier ones less (p < {_LEVEL}). {_WIDENED}"
    )
    return Check("trend", False, False, detail)


def check_returns(steps: Trajectories, modelled: Evaluation, costs: bool) -> Check:
    """Rewards and the values of where steps led, against what the model expected of those steps."""
    mdp, discount = modelled.mdp, discount_of(modelled.objective)
    rows = steps.space.allowed.ravel()[steps.pairs]
    values, targets = _finite_values(modelled), _targets(steps, modelled)[rows]
    expected = mdp.mean_rewards.ravel() + discount * (mdp.matrix @ values)
    action = steps.actions[rows]
    residuals = targets - expected[steps.pairs[rows]]
    # By action, since errors of opposite sign would cancel and yet mislead the choice.
    totals, squares = (np.bincount(action, residuals**power) for power in (1, 2))
    scores = np.abs(totals) / np.maximum(np.sqrt(squares), 1e-6 * np.abs(expected).max() + 1e-300)
    errors = totals / np.maximum(np.bincount(action), 1) * (scores > _LEEWAY * special.ndtri(0.975))
    if not errors.any():
        return Check("returns", True, True, "What followed each action is what the model expects.")
    worst = int(np.abs(errors).argmax())
    detail = (
        f"What followed action {steps.space.actions[worst]!r} {'cost' if costs else 'was worth'} "
        f"{abs(errors[worst]):.2g} {'more' if (errors[worst] > 0) != costs else 'less'} than the "
        "model expects, which is "
        f"{scores[worst]:.1f} standard errors."
    )
    is_large = bool(abs(errors[worst]) > _MATERIAL * targets.std())
    return Check("returns", False, is_large, detail if is_large else f"{detail} {_WIDENED}")


def check_independence(steps: Trajectories, units: np.ndarray, modelled: Evaluation) -> Check:
    """Whether a unit that has done better than its pairs' means goes on doing so.

    Under the model, each surprise times the sum of the unit's earlier ones is a martingale
    difference. Twice their total is what the variance of a sum gains from rows being alike.
    """
    targets, order = _targets(steps, modelled), units.argsort(kind="stable")
    means = ratio(np.bincount(steps.pairs, targets), np.bincount(steps.pairs))
    surprises, units = (targets - means[steps.pairs])[order], units[order]
    before = surprises.cumsum() - surprises
    terms = surprises * (before - before[units.searchsorted(units)])
    effect = 1 + 2 * terms.sum() / max(surprises @ surprises, 1e-12 * targets @ targets, 1e-300)
    if effect < _DESIGN_EFFECT or terms.sum() < -special.ndtri(_LEVEL) * np.linalg.norm(terms):
        return Check("independence", True, False, "Subjects differ no more than the model allows.")
    detail = (
        "Some subjects or periods do steadily better than others, which the model denies. That "
        f"makes a mean's variance {effect:.1f} times as large. {_WIDENED}"
    )
    return Check("independence", False, False, detail)


def _finite_values(modelled: Evaluation) -> np.ndarray:
    return np.where(np.isfinite(modelled.values), modelled.values, 0)


def _targets(steps: Trajectories, modelled: Evaluation) -> np.ndarray:
    """Each step's reward, plus the value of where it led."""
    return (
        steps.rewards + discount_of(modelled.objective) * _finite_values(modelled)[steps.outcomes]
    )


def check_value(name: str, modelled: float, observed: Estimate, costs: bool) -> list[Check]:
    """Against the log's own interval for the same policy, if it supports one."""
    if observed.reason:
        return []
    estimate, low, high, _ = observed
    reach = _LEEWAY * (estimate - low if modelled < estimate else high - estimate)
    passed = abs(modelled - estimate) <= max(reach, (high - low) / 2, 0.01 * abs(estimate))
    shown = figures(-modelled, -high, -low) if costs else figures(modelled, low, high)
    detail = (
        f"The model values {name} at {shown[0]}, and the log alone at {shown[1]} to {shown[2]}."
    )
    return [Check(f"value of {name}", bool(passed), True, detail)]


class ResampledLog:
    """A Bayesian bootstrap (Rubin 1981) of the log's independent units, such as its subjects.

    Each method gives a result for the log as it is, and then one for each resample. They meet the
    same resamples every time.
    """

    def __init__(self, steps: Trajectories, units: np.ndarray, stated: MDP, seed: int) -> None:
        self.stated, self.seed, self.units = stated, seed, int(units.max()) + 1
        rows = steps.space.allowed.ravel()[steps.pairs]
        steps, units, width = steps.rows(rows), units[rows], len(steps.space.states) + 1
        keys = steps.pairs.astype(np.int64) * width + steps.outcomes
        self.cells, cells = np.unique(keys, return_inverse=True)
        self.pairs, self.outcomes = np.divmod(self.cells, width)
        shapes = (len(self.cells), self.units), (steps.space.allowed.size, self.units)
        self._counts = sparse.csr_array((np.ones(steps.size), (cells, units)), shapes[0])
        self._earned = sparse.csr_array((steps.rewards, (steps.pairs, units)), shapes[1])

    def tallies(self, noise: float = NO_NOISE) -> Iterator[Data]:
        rng, weights = stream(self.seed, 5), np.ones(self.units)
        for _ in range(1 + RESAMPLES):
            counts, earned = self._counts @ weights, self._earned @ weights
            visits = np.bincount(self.pairs, counts, len(earned))
            yield Data(self.cells, counts, visits, ratio(earned, visits), noise)
            weights = self.units * rng.dirichlet(np.ones(self.units))

    def models(self) -> Iterator[MDP]:
        """The stated model counts as one more row of each pair, and so fills the log's gaps."""
        stated = self.stated
        matrix, shape = sparse.csr_array(stated.matrix), stated.mean_rewards.shape
        for _, counts, visits, means, _ in self.tallies():
            added = 0, matrix.shape[0] - len(visits)  # pairs of a state for endings
            totals, earned = 1 + np.pad(visits, added), np.pad(visits * means, added)
            moves = matrix + sparse.csr_array((counts, (self.pairs, self.outcomes)), matrix.shape)
            yield MDP(
                sparse.csr_array(moves / totals[:, None]),
                (stated.mean_rewards + earned.reshape(shape)) / totals.reshape(shape),
                terminal=np.flatnonzero(stated.terminal).tolist(),
                allowed=stated.allowed,
            )

    def parameters(self, posterior: TabularPosterior) -> np.ndarray:
        """`[resample, parameter]`: the mean of a parametric posterior, to first order.

        It moves by the posterior covariance of θ with the change in the log-likelihood. Its spread
        is then the sandwich standard error, which does not rest on the model, and needs no refit.
        """
        running: Any = posterior.running(0.0)
        drawn = np.diff(np.rint(_ATOMS * running.weights.cumsum()), prepend=0)
        atoms = np.flatnonzero(drawn)
        thetas, weights = running.parameters[atoms], drawn[atoms] / _ATOMS
        if isinstance(running, LargeAtomPosterior):
            noise, family = running.noise, running.family
            chances = family.chances(thetas, self.pairs, self.outcomes)
            means = np.array([family.model(theta).means for theta in thetas if noise != NO_NOISE])
        else:
            noise, rows = running.table.noise, running.model.rows
            pairs = np.arange(len(rows.offsets) - 1).repeat(np.diff(rows.offsets))
            cells = pairs * len(running.model.rewards) + rows.successors
            chances = running.table.probabilities[np.ix_(cells.searchsorted(self.cells), atoms)].T
            means = running.table.means[:, atoms].T
        logs = np.array([data.log_likelihood(chances, means) for data in self.tallies(noise)])
        centre = running.weights @ running.parameters
        return centre + ((logs - logs[0]) * weights) @ (thetas - weights @ thetas)

    def widened(self, found: Estimate, resampled: np.ndarray) -> Estimate:
        """To hold the 95% interval of the same quantity, given its value in each resample."""
        if not np.isfinite(resampled).all():
            return Estimate.withheld("By the log's own transitions, an episode may never end.")
        # With n units, this bootstrap gives a mean (n − 1)/(n + 1) of its unbiased variance.
        se = resampled[1:].std(ddof=1) * np.sqrt((self.units + 1) / (self.units - 1))
        centre, reach = resampled[0], special.stdtrit(min(self.units, RESAMPLES) - 1, 0.975) * se
        low, high = min(found.low, centre - reach), max(found.high, centre + reach)
        return Estimate(found.estimate, float(low), float(high))
