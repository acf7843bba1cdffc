"""The default estimator for finite states: cross-fitted importance weighting within each state.

It assumes nothing of how states move but that they are Markov. A policy gives each logged row a
self-normalised importance weight h within its state (Precup, Sutton and Singh 2000), and its value
is that of the Markov chain which the weighted rows make. With y = r + γV(s′), and ȳ the state's
plain mean of y, a row's score is

    occupancy(s) · h · [y − V(s) + h (y − ȳ)].

The last term restores the spread that a row with a large weight hides by pulling V(s) to itself.
Scores are summed by cluster for a standard error. The learned policy is cross-fitted: a row counts
if it agrees with the policy that was learned without its fold.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from posterity.io.logs.labels import text_of
from posterity.offline.empirical import FOLDS, Chain, EmpiricalMDP, endless_states
from posterity.offline.estimator import Estimate, Estimator, Optimum, Target
from posterity.offline.pessimism import pessimistic_policy

# Folds share their training rows, and a state's value rests on few rows. Neither shows in the
# standard error, and without this factor a gain's coverage falls as low as 77%.
ALLOWANCE = 1.5
LEAST_ROWS = 20
LEAST_CLUSTERS = 3  # that agree with the learned policy in a state
MOST_UNSUPPORTED = 0.05
_BEHAVIOUR_ROWS = 0.1  # mixed into each state, so that no chain is cut short by a thin one


class Tabular(Estimator):
    def learn(self) -> np.ndarray:
        self.mdp = EmpiricalMDP(self.steps, self.objective, self.seed)
        policy, self.keeps_current, weights = cross_fit(self.mdp)
        self._named = {
            "current": evaluate(self.mdp, behaviour_weights(self.mdp)),
            "learned": evaluate(self.mdp, weights),
        }
        return policy

    def estimate(self, policy: Target, baseline: Target | None = None) -> Estimate:
        sides = [self._scores(side) for side in (policy, baseline) if side is not None]
        for scores in sides:
            if reason := reason_to_withhold(self.mdp, scores):
                return Estimate.withheld(reason)
        if baseline is not None:
            return contrast_interval(self.mdp, *sides)
        is_current = sides[0] is self._named["current"]
        return value_interval(self.mdp, sides[0], 1.0 if is_current else ALLOWANCE)

    def optimum(self) -> Optimum:
        from posterity.offline.optimum import bounded_optimum

        return bounded_optimum(self, self.mdp)

    def method(self) -> dict[str, Any]:
        return {
            "intervals": "confidence",
            "folds": FOLDS,
            "units": self.mdp.cluster_count,
            "unit": self.mdp.cluster_kind,
            "logged_probabilities": self.steps.probabilities is not None,
        }

    def uncertainty_by_state(self) -> np.ndarray:
        """Each state's share of the gain's variance, with what is unsupported counted as error."""
        mdp, learned, current = self.mdp, self._named["learned"], self._named["current"]
        variance = mdp.by_state((learned.by_row - current.by_row) ** 2)
        if not variance.any():  # the two policies are one, so look at what that one rests on
            variance = mdp.by_state(learned.by_row**2)
        unsupported = learned.unsupported + current.unsupported
        variance += (unsupported * np.ptp(mdp.value_range()) / 4) ** 2
        return variance / (variance.sum() or 1)

    def _scores(self, policy: Target) -> "Scores":
        if isinstance(policy, str):
            return self._named[policy]
        return evaluate(self.mdp, fixed_weights(self.mdp, np.asarray(policy)))


# Importance weights


class Weights(NamedTuple):
    """Within a state, rows' weights sum to 1, less the probability of actions never tried there."""

    target: np.ndarray  # [fold, stage, s, a]: for a row of weight 1; one fold stands for all
    deferred: np.ndarray  # [stage, s]: what goes to `behaviour` instead
    behaviour: np.ndarray  # [s, a]

    def of_rows(self, mdp: EmpiricalMDP, stage: int) -> np.ndarray:
        pairs, stage = mdp.steps.pairs, min(stage, len(self.deferred) - 1)
        each = self.deferred[stage][:, None] * self.behaviour / np.maximum(mdp.visits, 1)
        target = self.target[:, stage].reshape(len(self.target), -1)
        fold = mdp.folds if len(target) > 1 else 0
        return target[fold, pairs] * mdp.weights + each.ravel()[pairs]


def behaviour_weights(mdp: EmpiricalMDP) -> Weights:
    return Weights(np.zeros((1, 1, *mdp.visits.shape)), np.ones((1, mdp.states)), mdp.behaviour)


def fixed_weights(mdp: EmpiricalMDP, policy: np.ndarray) -> Weights:
    """For a policy `[stage, s, a]` that was fixed before the log was seen."""
    tried = policy * (mdp.visits > 0)
    deferred = _BEHAVIOUR_ROWS / (((tried > 0) * mdp.visits).sum(axis=2) + _BEHAVIOUR_ROWS)
    target = (1 - deferred[..., None]) * tried / np.maximum(mdp.visits, 1)
    return Weights(target[None], deferred * tried.sum(axis=2), mdp.behaviour)


def cross_fit(mdp: EmpiricalMDP) -> tuple[np.ndarray, np.ndarray, Weights]:
    """The policy learned from all rows, where it keeps the behaviour policy, and its weights."""
    chosen = np.array([pessimistic_policy(mdp, mdp.folds != fold) for fold in range(FOLDS)])
    keys = mdp.folds.astype(np.int64) * mdp.visits.size + mdp.steps.pairs
    rows, mass = (
        np.bincount(keys, weights, FOLDS * mdp.visits.size).reshape(FOLDS, *mdp.visits.shape)
        for weights in (None, mdp.weights)
    )

    def agreeing(by_fold: np.ndarray) -> np.ndarray:
        return np.einsum("ftsa,fsa->ts", chosen, by_fold)

    keeps = agreeing(mdp.clusters_by_fold()) < LEAST_CLUSTERS
    deferred = np.where(keeps, 1.0, _BEHAVIOUR_ROWS / (agreeing(rows) + _BEHAVIOUR_ROWS))
    inverse = 1 / np.maximum(mdp.visits, 1)  # in proportion to the inverse propensity
    scale = (1 - deferred) / np.where(keeps, 1.0, agreeing(mass * inverse))
    allowed = mdp.visits * mdp.space.allowed
    behaviour = allowed / np.maximum(allowed.sum(axis=1, keepdims=True), 1)
    learned = pessimistic_policy(mdp, np.ones(mdp.steps.size, bool))
    weights = Weights(chosen * (scale[..., None] * inverse), deferred, behaviour)
    return np.where(keeps[..., None], behaviour, learned), keeps, weights


# Scores


class Scores(NamedTuple):
    """A policy's estimated value, and each row's influence on it."""

    value: float
    by_cluster: np.ndarray  # with the influence of the cluster's first states
    by_row: np.ndarray
    leverage: np.ndarray  # [row]: the steps of an episode for which the row stands
    residual_range: tuple[float, float]  # the lowest and highest y − V(s) of any row
    unsupported: np.ndarray  # [s]: the discounted probability of leaving what the log covers there


class _Stage(NamedTuple):
    weights: np.ndarray  # [row]
    unsupported: np.ndarray  # [s]: the part of a state that no row stands for
    occupancy: np.ndarray
    values: np.ndarray
    next_values: np.ndarray


def evaluate(mdp: EmpiricalMDP, policy: Weights) -> Scores:
    steps, unsupported = mdp.steps, np.zeros(mdp.states)
    by_row, leverage = np.zeros(steps.size), np.zeros(steps.size)
    lowest = highest = 0.0
    first = None
    for stage in (_stages if mdp.horizon else _stationary)(mdp, policy):
        first = stage.values if first is None else first
        targets = steps.rewards + mdp.discount * stage.next_values[steps.outcomes]
        plain_mean = mdp.by_state(targets) / np.maximum(mdp.visits.sum(axis=1), 1)
        mean = mdp.by_state(stage.weights * targets) + stage.unsupported * plain_mean
        residuals = targets - mean[steps.states]
        stands_for = stage.occupancy[steps.states] * stage.weights
        by_row += stands_for * (residuals + stage.weights * (targets - plain_mean[steps.states]))
        leverage += stands_for
        unsupported += stage.occupancy[:-1] * stage.unsupported
        lowest, highest = min(lowest, residuals.min()), max(highest, residuals.max())

    assert first is not None
    at_starts = first[mdp.starts]
    start_scores = (at_starts - at_starts.mean()) / len(at_starts)
    by_cluster = np.bincount(mdp.clusters, by_row, mdp.cluster_count)
    by_cluster += np.bincount(mdp.start_clusters, start_scores, mdp.cluster_count)
    value = float(at_starts.mean())
    return Scores(value, by_cluster, by_row, leverage, (lowest, highest), unsupported)


def _stationary(mdp: EmpiricalMDP, policy: Weights) -> Iterator[_Stage]:
    weights = policy.of_rows(mdp, 0)
    if mdp.discount == 1:
        weights *= ~endless_states(mdp.state_matrix(mdp.by_cell(weights)))[mdp.steps.states]
    chain = Chain(mdp.state_matrix(mdp.by_cell(weights)), mdp.discount)
    unsupported = _unsupported(mdp, weights)
    values = chain.values(_rewards(mdp, weights, unsupported, 0))
    yield _Stage(weights, unsupported, chain.occupancy(np.append(mdp.start, 0)), values, values)


def _stages(mdp: EmpiricalMDP, policy: Weights) -> Iterator[_Stage]:
    """Weights are worked out again on the way forward, since keeping them would take rows × H."""
    steps, values = mdp.steps, np.zeros((mdp.horizon + 1, mdp.states + 1))
    for stage in reversed(range(mdp.horizon)):
        weights = policy.of_rows(mdp, stage)
        values[stage] = _rewards(mdp, weights, _unsupported(mdp, weights), stage)
        values[stage, :-1] += mdp.by_state(weights * values[stage + 1][steps.outcomes])
    occupancy = np.append(mdp.start, 0)
    for stage in range(mdp.horizon):
        weights = policy.of_rows(mdp, stage)
        yield _Stage(weights, _unsupported(mdp, weights), occupancy, *values[stage : stage + 2])
        occupancy = np.bincount(steps.outcomes, weights * occupancy[steps.states], len(occupancy))


def _unsupported(mdp: EmpiricalMDP, weights: np.ndarray) -> np.ndarray:
    rest = 1 - mdp.by_state(weights)
    return np.where(mdp.space.terminal | (rest < 1e-7), 0.0, rest)


def _rewards(
    mdp: EmpiricalMDP, weights: np.ndarray, unsupported: np.ndarray, stage: int
) -> np.ndarray:
    """What no row stands for is worth the middle of the range of values."""
    known = mdp.by_state(weights * mdp.steps.rewards)
    return np.append(known + unsupported * np.mean(mdp.value_range(stage)), 0.0)


# Intervals


def reason_to_withhold(mdp: EmpiricalMDP, scores: Scores) -> str | None:
    steps = mdp.steps
    if steps.size < LEAST_ROWS:
        return f"An interval needs at least {LEAST_ROWS} steps, and the log has {steps.size}."
    if not steps.rewards.any():
        return (
            "Every reward used is 0. If the outcome is on each subject's last row, mark that row "
            "in a terminated column; under a horizon, also make the step part of the state."
        )
    if (chance := scores.unsupported.sum()) > MOST_UNSUPPORTED:
        worst = scores.unsupported.argmax()
        remedy = (
            "The policy takes an action never tried there, or never ends from there. Collect"
            if mdp.visits[worst].any()
            else "If episodes end there, name it as terminal; if not, use fewer states or collect"
        )
        return (
            f"There is a {min(chance, 1):.0%} chance of reaching a point beyond which the log "
            f"shows too little, most of all in state {text_of(mdp.space.states[worst])}. "
            f"{remedy} more data."
        )
    if (most := scores.leverage.max()) > 1:
        state = text_of(mdp.space.states[steps.states[scores.leverage.argmax()]])
        return (
            f"The objective looks further ahead than the log can support: one row in state {state} "
            f"would stand for {most:,.1f} steps. Look less far ahead, collect more data, or state "
            "a model."
        )
    return None


def value_interval(mdp: EmpiricalMDP, scores: Scores, allowance: float) -> Estimate:
    worst, best = mdp.value_limits()
    lowest, highest = scores.residual_range
    typical = _typical_leverage(mdp, scores.leverage)
    error = allowance * _standard_error(scores.by_cluster)
    jumps = -lowest * typical, highest * typical
    below, above = _margins(mdp, error, jumps, scores.unsupported.sum())
    value = min(max(scores.value, worst), best)
    return Estimate(value, max(value - below, worst), min(value + above, best))


def contrast_interval(mdp: EmpiricalMDP, scores: Scores, baseline: Scores) -> Estimate:
    """Paired: a row that both policies rest on equally adds no variance to their difference."""
    lowest, highest = scores.residual_range
    shift = scores.leverage - baseline.leverage
    more, less = (_typical_leverage(mdp, np.maximum(sign * shift, 0)) for sign in (1, -1))
    error = ALLOWANCE * _standard_error(scores.by_cluster - baseline.by_cluster)
    jumps = max(-lowest * more, highest * less), max(highest * more, -lowest * less)
    unsupported = scores.unsupported.sum() + baseline.unsupported.sum()
    below, above = _margins(mdp, error, jumps, unsupported)
    gain, rounding = scores.value - baseline.value, 1e-9 * max(map(abs, mdp.value_range()))
    return Estimate(gain, gain - below - rounding, gain + above + rounding)


def _standard_error(by_cluster: np.ndarray) -> float:
    return math.sqrt(len(by_cluster) * by_cluster.var(ddof=1))


def _typical_leverage(mdp: EmpiricalMDP, leverage: np.ndarray) -> float:
    """A geometric mean, in which each state counts by its rows and each row by its leverage.

    Were states to count by occupancy, a few that happen to loop in the log would take over.
    """
    rows = leverage > 0
    if not rows.any():
        return 0.0
    state, totals = mdp.steps.states[rows], mdp.by_state(leverage)
    weights = leverage[rows] / totals[state] * mdp.visits.sum(axis=1)[state]
    return math.exp(np.average(np.log(leverage[rows]), weights=weights))


def _margins(
    mdp: EmpiricalMDP, error: float, jumps: tuple[float, float], unsupported: float
) -> list[float]:
    """The distances to the lower and upper limits, as in a score interval for a count.

    If the truth lies d away because the log has too few rare events, each moving the estimate by
    one jump, then the variance is error² + d · jump. So solve d = t √(error² + d · jump).
    """
    t = float(special.stdtrit(mdp.cluster_count - 1, 0.975))
    unknown = unsupported * np.ptp(mdp.value_range()) / 2
    return [
        float(t**2 * jump / 2 + math.hypot(t**2 * jump / 2, t * error) + unknown) for jump in jumps
    ]
