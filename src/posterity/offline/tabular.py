"""The default estimator for finite states: cross-fitted, doubly robust scores.

It assumes nothing of how states move but that they are Markov. The behaviour policy's value is that
of the empirical MDP. For any other policy π, each row has the score

    d(s) · h · [r + γV(s′) − V(s)],

where h is π(a|s) over the rows of the pair, d is π's discounted occupancy and V its value (Kallus
and Uehara 2022). The value is V at the start plus the sum of the scores, and the behaviour policy's
own scores are taken off to give the gain. V, d and a learned π come from the other folds, so no
row's outcome bears on its own weight. V is shrunk by empirical Bayes: were it not, a policy would
steer towards states whose values are high by chance, and the errors in V and d would go together.

Scores are summed by cluster for a standard error. A learned policy adds to the variance, since each
fold's policy depends on the other folds' outcomes, so that the folds' scores covary. Let U be the
variance that the policy's own randomness gives the scores. Two of K training sets have correlation
ρ = (K − 2) / (K − 1), and for a choice between tied actions Price's theorem makes the covariances
sum to U · (2 / π) / √(1 − ρ²), which is 0.96 U with five folds. The scores of two independent
policies differ with variance 2U, so two more are learned, on disjoint halves of the clusters.

In a lucky log the halves agree, which hides U just where a false gain appears. So each limit is
that of a score interval: it takes at least the U that there would be were the limit the truth.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from posterity._core.randomness import stream
from posterity.io.logs.labels import text_of
from posterity.offline.empirical import EmpiricalMDP, Sample, ratio, visit_counts
from posterity.offline.estimator import Allowance, Estimate, Estimator, Optimum, Target
from posterity.offline.missing import allowance_for_losses, excess_loss
from posterity.offline.pessimism import PRIOR_ROWS, pessimistic_choices
from posterity.offline.rules import FoundRule
from posterity.offline.sequences import WithLastAction, respecting_design
from posterity.offline.state_columns import StateTrees

LEAST_ROWS = 20
LEAST_CLUSTERS = 5
MOST_UNSUPPORTED = 0.05
_SPLITS = 4
_MARGIN_ROUNDS = 30  # each about halves the error
_MANY_STATES = 100  # over which one split is steady enough
_BEHAVIOUR_ROWS = 0.1  # mixed into each pair, so that no chain is cut short by a thin one

Policies = Callable[[int], np.ndarray]  # from a stage to probabilities [s, a]
Learner = Callable[[np.ndarray], np.ndarray]


class Scores(NamedTuple):
    """A policy's estimated value, and the rows' influence on it."""

    value: float
    by_cluster: np.ndarray  # with the influence of the cluster's first states
    by_group: np.ndarray  # the mean of its rows'
    leverage: np.ndarray  # [group]: the steps of an episode for which each row stands
    unsupported: np.ndarray  # [s]: the discounted probability of leaving what the log covers there
    instability: float = 0.0  # the variance that learning the policy adds
    is_chosen: bool = False  # whether the policy was learned from these rows
    shortfall: float = 0.0  # of the folds' policies, from the one that all rows give


class Tabular(Estimator):
    """Its policy comes from pessimistic policy iteration.

    Args:
        learners: in place of that, for "learned" and for "rule", a function from a mask of the rows
            to a policy `[stage, s, a]`.
    """

    def __init__(self, learners: dict[str, Learner] | None = None) -> None:
        self.learners = learners

    def learn(self) -> np.ndarray:
        self.data = respecting_design(self.data)
        self.mdp = mdp = EmpiricalMDP(self.data, self.objective, self.seed)
        self._whole = Nuisances(Sample(mdp, np.ones(mdp.fold_count, bool)))
        self._current, self._residuals = behaviour_scores(self._whole)
        self._fixed: dict[bytes, Scores] = {}
        self.occurs = mdp.reachable()
        choices = pessimistic_choices(self._whole.sample)
        self.keeps_current = choices < 0
        return np.array([mdp.policy_of(stage) for stage in choices])

    def estimate(self, policy: Target, baseline: Target | None = None) -> Estimate:
        if reason := reason_to_withhold(self.mdp, self._current):
            return Estimate.withheld(reason)
        sides = [self._scores(side) for side in (policy, baseline) if side is not None]
        for scores in sides:
            if reason := reason_to_withhold(self.mdp, scores):
                return Estimate.withheld(reason)
        return interval(self.mdp, self._residuals.skew, *sides)

    def allowance(self, policy: Target, baseline: Target | None = None) -> Allowance:
        mdp = self.mdp
        if not self._excess.any():
            return Allowance()
        shift = self._scores(policy).leverage
        shift = shift if baseline is None else shift - self._scores(baseline).leverage
        by_pair = mdp.by_pair(mdp.by_cell(shift * mdp.groups.size))[:, :-1]
        found = allowance_for_losses(by_pair.ravel(), self._excess.ravel(), self._residuals[:2])
        return found._replace(limits=mdp.value_limits()) if baseline is None else found

    def optimum(self) -> Optimum:
        from posterity.offline.optimum import bounded_optimum

        return bounded_optimum(self, self.mdp)

    def method(self) -> dict[str, Any]:
        return {
            "estimator": "tabular",
            "intervals": "confidence",
            "folds": self.mdp.fold_count,
            "units": self.mdp.cluster_count,
            "unit": self.mdp.cluster_kind,
            "logged_probabilities": self.steps.probabilities is not None,
        }

    def rule(self) -> FoundRule:
        assert self.keeps_current is not None
        return self._trees.rule(np.where(self.keeps_current, -1, self.policy.argmax(axis=2)))

    def uncertainty_by_state(self) -> np.ndarray:
        """Each state's share of the gain's variance, with what is unsupported counted as error."""
        mdp, learned, current = self.mdp, self._learned, self._current

        def squares(means: np.ndarray, slopes: np.ndarray) -> np.ndarray:
            return mdp.by_state(mdp.groups.size * means**2 + mdp.groups.squares * slopes**2)

        variance = squares(learned.by_group - current.by_group, learned.leverage - current.leverage)
        if not variance.any():  # the two policies are one, so look at what that one rests on
            variance = squares(learned.by_group, learned.leverage)
        unsupported = learned.unsupported + current.unsupported
        variance += (unsupported * np.ptp(mdp.value_range()) / 4) ** 2
        return variance / (variance.sum() or 1)

    def _scores(self, policy: Target) -> Scores:
        if isinstance(policy, str):
            if policy == "rule":
                return self._by_rule
            return self._learned if policy == "learned" else self._current
        if (key := np.asarray(policy).tobytes()) not in self._fixed:
            self._fixed = dict(list(self._fixed.items())[-1:])  # a contrast needs only two
            self._fixed[key] = self._cross_fit([self._given(np.asarray(policy))] * len(self._folds))
        return self._fixed[key]

    @cached_property
    def _excess(self) -> np.ndarray:
        return excess_loss(self.mdp.visits[:, :-1], self.mdp.lost[:, :-1])

    @cached_property
    def _folds(self) -> list["Nuisances"]:
        others = ~np.eye(self.mdp.fold_count, dtype=bool)
        return [Nuisances(Sample(self.mdp, training), self._whole) for training in others]

    @cached_property
    def _learned(self) -> Scores:
        if self.learners:
            return self._score_learner(self.learners["learned"])
        scores = self._score_chosen(self._policy_from)
        if not scores.is_chosen:
            return scores
        return scores._replace(shortfall=max(self._extrapolated(scores), 0.0))

    @cached_property
    def _trees(self) -> StateTrees:
        rows = visit_counts(self.data.choices()).sum(axis=1)
        counts = rows[None] if self.occurs is None else rows * self.occurs
        return StateTrees(self.data, counts if counts.any() else counts + 1)

    @cached_property
    def _by_rule(self) -> Scores:
        if self.learners:
            return self._score_learner(self.learners["rule"])
        mdp, states = self.mdp, np.arange(self.mdp.states)
        is_tried = mdp.space.allowed & (mdp.visits[:, :-1] > 0)

        def rule_from(sample: Sample) -> Policies:
            choices = self._trees.choices(self._trees.grow(pessimistic_choices(sample)))
            choices = np.where(is_tried[states, choices], choices, -1)
            return lambda stage: mdp.policy_of(choices[stage])

        return self._score_chosen(rule_from)

    def _score_learner(self, learner: Learner) -> Scores:
        return self._score_chosen(lambda sample: self._given(learner(sample.folds[self.mdp.folds])))

    def _score_chosen(self, learn: Callable[[Sample], Policies]) -> Scores:
        """The scores of a way of choosing a policy."""
        if self.mdp.cluster_count < LEAST_CLUSTERS:
            return self._current
        scores = self._cross_fit([learn(fold.sample) for fold in self._folds])
        return scores._replace(instability=self._instability(learn), is_chosen=True)

    def _extrapolated(self, scores: Scores) -> float:
        """What the last fold's rows add: where choices are mostly noise, a gain grows as √rows."""
        variance, folds = _variance(scores.by_cluster - self._current.by_cluster), len(self._folds)
        noise = min(float(ratio(scores.instability, variance)), 1.0)
        return (scores.value - self._current.value) * ((folds / (folds - 1)) ** (noise / 2) - 1)

    def _instability(self, learn: Callable[[Sample], Policies]) -> float:
        """U, averaged over a few ways of halving the folds."""
        shrunk, variances = Nuisances(self._whole.sample, self._whole), []
        for halves in self._halves:
            one, other = (
                policy_scores(self._whole, self._current, [(slice(None), shrunk, learn(half))])
                for half in halves
            )
            variances.append(_variance(one.by_cluster - other.by_cluster) / 2)
        return float(np.mean(variances))

    @cached_property
    def _halves(self) -> list[list[Sample]]:
        mdp, rng, folds = self.mdp, stream(self.seed, 1), np.arange(self.mdp.fold_count)
        splits = range(1 if mdp.states > _MANY_STATES else _SPLITS)
        masks = ((rng.permutation(folds) if split else folds) % 2 == 0 for split in splits)
        return [[Sample(mdp, mask), Sample(mdp, ~mask)] for mask in masks]

    def _policy_from(self, sample: Sample) -> Policies:
        choices = pessimistic_choices(sample)
        return lambda stage: self.mdp.policy_of(choices[stage])

    def _given(self, policy: np.ndarray) -> Policies:
        """A policy for the states as they were read applies whatever the last action."""
        if isinstance(self.data, WithLastAction) and policy.shape[1] != self.mdp.states:
            return _by_stage(policy[:, self.data.plain_states])
        return _by_stage(policy)

    def _cross_fit(self, policies: list[Policies]) -> Scores:
        folds = zip(self.mdp.fold_groups, self._folds, policies, strict=True)
        return policy_scores(self._whole, self._current, folds)


def _by_stage(policy: np.ndarray) -> Policies:
    return lambda stage: policy[min(stage, len(policy) - 1)]


# Nuisances


class Nuisances:
    """Values `[stage + 1, s]` and occupancies `[stage, s]`, from a sample of the rows.

    Without a horizon there is one stage, and it leads back to itself.

    Args:
        whole: those of all the rows, if this sample is a fold's. Its states' values are then shrunk
            towards the mean of all states.
    """

    def __init__(self, sample: Sample, whole: "Nuisances | None" = None) -> None:
        self.sample, self.mdp = sample, sample.mdp
        mdp, behaviour = self.mdp, sample.following(sample.mdp.behaviour, _BEHAVIOUR_ROWS)
        self.values, self._prior_rows = np.zeros((mdp.stages + 1, mdp.states + 1)), {}
        for stage in reversed(range(mdp.stages)):
            # A state that the log never leaves is worth the middle of the range of values.
            default = np.mean(mdp.value_range(stage)) * ~mdp.space.terminal
            if whole:
                known = whole.sample.is_known
                typical = ratio(whole.values[stage, :-1] @ whole.rows, whole.rows.sum())
                default = np.where(known, typical, default)
            reliance = sample.is_known.astype(float)
            self._back_up(stage, behaviour, reliance, default)
            for_states, for_pairs = sample.prior_rows(self.values[stage + 1])
            # A pair that was chosen for a few lucky rows has too few in other folds to undo that.
            self._prior_rows[stage] = max(for_pairs, PRIOR_ROWS[0])
            if whole:
                reliance = ratio(self.rows, self.rows + for_states)
                self._back_up(stage, behaviour, reliance, default)
        # A chosen action's moves were lucky in these rows, so they are shrunk as its value is.
        self._move_rows = max(sample.prior_rows_of_moves() if whole else 0, _BEHAVIOUR_ROWS)
        self.occupancy = self._occupancy(lambda _: sample.following(mdp.behaviour, self._move_rows))

    @cached_property
    def rows(self) -> np.ndarray:
        return self.sample.visits.sum(axis=1) * self.sample.is_known

    def of(self, policy: Policies) -> tuple[np.ndarray, np.ndarray]:
        """Another policy's values and occupancies."""
        followed = self._followed(policy)
        return self.values + self._gains(policy), self._occupancy(followed)

    def _back_up(
        self, stage: int, behaviour: np.ndarray, reliance: np.ndarray, default: np.ndarray
    ) -> None:
        policy = behaviour * reliance[:, None]
        rewards = (policy * self.sample.rewards).sum(axis=1) + (1 - reliance) * default
        self._solve(self.values, stage, policy, rewards)

    def _solve(self, values: np.ndarray, stage: int, policy: np.ndarray, now: np.ndarray) -> None:
        chain, now = self.sample.chain(policy), np.append(now, 0.0)
        if self.mdp.horizon:
            values[stage] = now + self.mdp.discount * (chain.moves @ values[stage + 1])
        else:
            values[:] = chain.values(now)

    def _followed(self, policy: Policies) -> Policies:
        return lambda at: self.sample.following(self.mdp.with_forced(policy(at)), self._move_rows)

    def _gains(self, policy: Policies) -> np.ndarray:
        """The performance difference (Kakade and Langford 2002), with advantages shrunk."""
        sample, mdp, gains = self.sample, self.mdp, np.zeros(self.values.shape)
        for stage in reversed(range(mdp.stages)):
            means, target = sample.means(self.values[stage + 1]), mdp.with_forced(policy(stage))
            reliance = ratio(sample.size, sample.size + self._prior_rows[stage])
            advantages = reliance * (means - sample.state_means(means)[:, None])
            now = ((target - mdp.behaviour) * advantages).sum(axis=1) * sample.is_known
            self._solve(gains, stage, sample.following(target, self._move_rows), now)
        return gains

    def _occupancy(self, followed: Policies) -> np.ndarray:
        visits = [np.append(self.mdp.start, 0)]
        if not self.mdp.horizon:
            return self.sample.chain(followed(0)).occupancy(visits[0])[None, :-1]
        for stage in range(self.mdp.horizon - 1):
            moves = self.sample.chain(followed(stage)).moves
            visits.append(self.mdp.discount * (moves.T @ visits[-1]))
        return np.array(visits)[:, :-1]


# Scores


class Residuals(NamedTuple):
    """How r + γV(s′) − V(s) is spread, under the behaviour policy."""

    lowest: float
    highest: float
    skew: float  # the third moment over the second: the size of a rare event, or 0 if there is none


def behaviour_scores(whole: Nuisances) -> tuple[Scores, Residuals]:
    mdp, groups = whole.mdp, whole.mdp.groups
    weights = mdp.row_weights(mdp.behaviour, slice(None), are_logged=False)
    weights = weights * whole.sample.is_known[groups.state]
    residuals = _residuals(mdp, whole.values, slice(None))
    # The values weight rows by their logged propensities, and the sum of these undoes that.
    by_group = weights * sum(
        d[groups.state] * x for d, x in zip(whole.occupancy, residuals, strict=True)
    )
    occupancy, first = whole.occupancy.sum(axis=0), whole.values[0]
    leverage = occupancy[groups.state] * weights
    # A row pulls its state's value towards itself, which hides a share of its residual.
    unhidden = by_group * (1 + weights)
    scores = Scores(
        float(first[mdp.starts].mean() + by_group @ groups.size),
        _by_cluster(mdp, unhidden, leverage * (1 + weights), first),
        unhidden,
        leverage,
        occupancy * (~whole.sample.is_known & ~mdp.space.terminal),
    )
    return scores, _spread_of_residuals(mdp, whole.values)


def policy_scores(
    whole: Nuisances, current: Scores, folds: Iterable[tuple[slice, Nuisances, Policies]]
) -> Scores:
    """Each fold's rows score that fold's policy, as a difference from the behaviour policy."""
    mdp, sizes = whole.mdp, whole.mdp.groups.size
    by_group, leverage, slopes = np.zeros((3, len(sizes)))
    first, unsupported = np.zeros(mdp.states + 1), np.zeros(mdp.states)
    is_unsupported = (mdp.visits == 0) | ~whole.sample.is_known[:, None]
    for held, fold, policy in folds:
        states, share = mdp.groups.state[held], sizes[held].sum() / mdp.steps.size
        values, occupancy = fold.of(policy)
        # Both occupancies rest on the same rows, so their ratio is steadier than either.
        occupancy = whole.occupancy * ratio(occupancy, fold.occupancy, otherwise=1.0)
        usual = mdp.row_weights(mdp.behaviour, held)
        both = zip(_residuals(mdp, values, held), _residuals(mdp, fold.values, held), strict=True)
        for stage, (own, behaviours) in enumerate(both):
            target = mdp.with_forced(policy(stage))
            weights = occupancy[stage, states] * mdp.row_weights(target, held)
            by_group[held] += weights * own - whole.occupancy[stage, states] * usual * behaviours
            leverage[held] += weights
            supported = (target * ~is_unsupported).sum(axis=1)
            unsupported += share * occupancy[stage] * (1 - supported) * ~mdp.space.terminal
        slopes[held] = leverage[held] - whole.occupancy.sum(axis=0)[states] * usual
        first += share * (values[0] - fold.values[0])
    return Scores(
        current.value + float(first[:-1] @ mdp.start + by_group @ sizes),
        current.by_cluster + _by_cluster(mdp, by_group, slopes, first),
        current.by_group + by_group,
        leverage,
        unsupported * (unsupported > 1e-12),
    )


def _residuals(mdp: EmpiricalMDP, values: np.ndarray, held: slice) -> Iterator[np.ndarray]:
    """The mean temporal differences of some groups, at each stage."""
    groups = mdp.groups
    states, rewards, outcomes = groups.state[held], groups.reward[held], groups.outcome[held]
    for stage in range(mdp.stages):
        yield rewards + mdp.discount * values[stage + 1, outcomes] - values[stage, states]


def _spread_of_residuals(mdp: EmpiricalMDP, values: np.ndarray) -> Residuals:
    steps, moments, lowest, highest = mdp.steps, np.zeros(2), 0.0, 0.0
    for now, after in itertools.pairwise(values):
        residuals = steps.rewards + mdp.discount * after[steps.outcomes] - now[steps.states]
        squares = residuals**2
        moments += squares.sum(), squares @ residuals
        lowest, highest = min(lowest, residuals.min()), max(highest, residuals.max())
    return Residuals(lowest, highest, float(ratio(moments[1], moments[0])))


def _by_cluster(
    mdp: EmpiricalMDP, means: np.ndarray, slopes: np.ndarray, first_values: np.ndarray
) -> np.ndarray:
    at_starts = first_values[mdp.starts]
    start_scores = (at_starts - at_starts.mean()) / len(at_starts)
    totals = mdp.by_cluster(means - means @ mdp.groups.size / mdp.steps.size, slopes)
    return totals + np.bincount(mdp.start_clusters, start_scores, mdp.cluster_count)


# Intervals


def reason_to_withhold(mdp: EmpiricalMDP, scores: Scores) -> str | None:
    steps = mdp.steps
    if steps.size < LEAST_ROWS:
        return f"An interval needs at least {LEAST_ROWS} steps, and the log has {steps.size}."
    if mdp.cluster_count < LEAST_CLUSTERS:
        return (
            f"An interval needs at least {LEAST_CLUSTERS} clusters, and the log has "
            f"{mdp.cluster_count}."
        )
    if not steps.rewards.any():
        return (
            "Every reward used is 0. A subject's last row is not used unless it ends the episode. "
            "So if the outcome is on that row, mark it with --terminated. Under a horizon, also "
            "add the step to the state."
        )
    if (chance := scores.unsupported.sum()) > MOST_UNSUPPORTED:
        worst = scores.unsupported.argmax()
        cause = (
            "There the policy takes an action that was never tried, or its episodes never end. "
            "Collect more data."
            if mdp.visits[worst].any()
            else "The log has no step from there. If nothing more can be earned, name the state "
            "with --terminal-states. Otherwise use fewer states, or collect more data."
        )
        return (
            f"The policy has a {min(chance, 1):.0%} chance of reaching a point where the log does "
            f"not show what follows, most often in state {text_of(mdp.space.states[worst])}. "
            f"{cause}"
        )
    if (most := scores.leverage.max()) > 1:
        state = text_of(mdp.space.states[mdp.groups.state[scores.leverage.argmax()]])
        return (
            f"The log has too few rows in state {state} to look this far ahead: one row there "
            f"would decide {most:,.1f} steps of every episode. Use a shorter horizon or a smaller "
            "discount, collect more data, or state a model."
        )
    return None


def interval(
    mdp: EmpiricalMDP, skew: float, scores: Scores, baseline: Scores | None = None
) -> Estimate:
    """For a value, or for a paired difference. It widens towards rare outcomes."""
    if baseline is not None:
        difference = Scores(*(one - other for one, other in zip(scores, baseline, strict=True)))  # type: ignore[operator]
        scores = difference._replace(
            instability=abs(difference.instability),
            is_chosen=scores.is_chosen or baseline.is_chosen,
        )
    t = float(special.stdtrit(mdp.cluster_count - 1, 0.975))
    variance, may_tie = _variance(scores.by_cluster), scores.is_chosen and baseline is not None
    events = [sign * skew * _typical_leverage(mdp, sign * scores.leverage) for sign in (1, -1)]
    low, high = mdp.value_range()
    unknown = np.abs(scores.unsupported).sum() * (high - low) / 2
    below, above = (
        margin(side * scores.value, variance, t, scores.instability, may_tie, jump) + unknown
        for side, jump in ((-1, max(0, -min(events))), (1, max(0, *events)))
    )
    # The folds' policies saw fewer rows. What the rest add is not taken on trust by the near limit.
    value, gap = scores.value, scores.shortfall
    found = np.array([value + gap, value + min(gap, 0) - below, value + max(gap, 0) + above])
    if baseline is None:
        return Estimate(*found.clip(*mdp.value_limits()).tolist())
    rounding = 1e-9 * max(abs(low), abs(high))
    return Estimate(*(found + np.array([0, -rounding, rounding])).tolist())


def margin(
    estimate: float, variance: float, t: float, instability: float, may_tie: bool, jump: float = 0.0
) -> float:
    """The distance d to an estimate's upper limit. For the lower, negate the estimate.

    If the truth lies d away because the log has too few rare events, each moving the estimate by
    one jump, then the variance is se² + d · jump, as in a score interval for a count. If it is a
    learned policy's gain, of z standard errors, then the choice was in doubt and adds at least
    se² · exp(−z² / 2): U is se² where all actions tie, and falls as the chance of a near tie does.
    """
    reach, shift = 0.0, t**2 * jump / 2
    for _ in range(_MARGIN_ROUNDS):
        z_squared = (estimate + reach) ** 2 / variance if may_tie and variance else math.inf
        added = max(instability, variance * math.exp(-z_squared / 2))
        reach = shift + math.hypot(shift, t * math.sqrt(variance + added))
    return reach


def _variance(by_cluster: np.ndarray) -> float:
    return len(by_cluster) * float(by_cluster.var(ddof=1))


def _typical_leverage(mdp: EmpiricalMDP, leverage: np.ndarray) -> float:
    """A geometric mean of what is positive, by each state's rows and then by each row's leverage.

    Were states to count by occupancy, a few that happen to loop in the log would take over.
    """
    some, totals = leverage > 1e-15, leverage * mdp.groups.size
    if not some.any():
        return 0.0
    state = mdp.groups.state[some]
    weights = totals[some] / mdp.by_state(totals * some)[state] * mdp.visits.sum(axis=1)[state]
    return math.exp(np.average(np.log(leverage[some]), weights=weights))
