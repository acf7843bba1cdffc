"""Checks of a model of finite states against the log, and models to widen by where one fails."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse, special

from posterity._core.randomness import stream
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import discount_of
from posterity.mdp.trajectories import Trajectories
from posterity.offline.estimator import Estimate
from posterity.offline.posterior import Check
from posterity.report.wording import figures
from posterity.solvers.solution import Evaluation

_LEVEL = 0.01
_LEAST_EXPECTED = 5
_MATERIAL = 0.1  # of the spread in what steps are worth; a smaller error only widens intervals
_LEEWAY = 2  # times a 95% interval's reach, so that a right model all but never fails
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


def check_returns(steps: Trajectories, modelled: Evaluation, costs: bool) -> Check:
    """Rewards and the values of where steps led, against what the model expected of those steps."""
    mdp, discount = modelled.mdp, discount_of(modelled.objective)
    rows = steps.space.allowed.ravel()[steps.pairs]
    values = np.where(np.isfinite(modelled.values), modelled.values, 0)
    expected = mdp.mean_rewards.ravel() + discount * (mdp.matrix @ values)
    targets = (steps.rewards + discount * values[steps.outcomes])[rows]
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
    """Models that follow the log where it has rows, and the stated model where it has none.

    Each is a Bayesian bootstrap of the rows (Rubin 1981), in which the stated model counts as one
    more row of each pair. Iterating gives the same models each time.
    """

    def __init__(self, steps: Trajectories, stated: MDP, seed: int) -> None:
        self.stated, self.seed = stated, seed
        steps = steps.rows(steps.space.allowed.ravel()[steps.pairs])
        keys = steps.pairs.astype(np.int64) * len(stated.states) + steps.outcomes
        keys, cells, self.counts = np.unique(keys, return_inverse=True, return_counts=True)
        self.pairs, self.outcomes = np.divmod(keys, len(stated.states))
        self.means = np.bincount(cells, steps.rewards) / self.counts
        squares = np.bincount(cells, (steps.rewards - self.means[cells]) ** 2)
        self.errors = np.sqrt(squares) / self.counts

    def __iter__(self) -> Iterator[MDP]:
        stated, rng = self.stated, stream(self.seed, 5)
        matrix, shape = sparse.csr_array(stated.matrix), stated.mean_rewards.shape
        for _ in range(RESAMPLES):
            weights, rewards = rng.gamma(self.counts), rng.normal(self.means, self.errors)
            totals = 1 + np.bincount(self.pairs, weights, matrix.shape[0])
            moves = matrix + sparse.csr_array((weights, (self.pairs, self.outcomes)), matrix.shape)
            earned = np.bincount(self.pairs, weights * rewards, len(totals)).reshape(shape)
            yield MDP(
                sparse.csr_array(moves / totals[:, None]),
                (stated.mean_rewards + earned) / totals.reshape(shape),
                terminal=np.flatnonzero(stated.terminal).tolist(),
                allowed=stated.allowed,
            )


def widened(found: Estimate, resampled: np.ndarray) -> Estimate:
    """To hold the 95% interval of the same quantity in the models of a `ResampledLog`."""
    if not np.isfinite(resampled).all():
        return Estimate.withheld(
            "The model fails a check, and by the log's own transitions an episode may never end."
        )
    centre, reach = resampled.mean(), special.stdtrit(RESAMPLES - 1, 0.975) * resampled.std(ddof=1)
    return Estimate(found.estimate, min(found.low, centre - reach), max(found.high, centre + reach))
