"""The estimator under a model of finite states: the model's posterior, checked against the log.

The policy is the best one for the posterior's mean model, and intervals are credible intervals. A
model that fails a decisive check loses its numbers, and one that fails another gets wider
intervals, as does a log with clusters. A verdict must also be confirmed by the tabular estimator,
which scores the model's policy on held-out rows.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np
from scipy import sparse

from posterity._core.errors import ConvergenceError, InputError
from posterity._core.randomness import stream
from posterity._core.types import Range, Seed, TableLike
from posterity.agents.agent import Agent
from posterity.inference.draws import Draws
from posterity.inference.result import Inference
from posterity.io.logs.labels import Finder, text_of
from posterity.io.logs.reader import Dataset, read_log
from posterity.io.logs.reading import Reading
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import AverageReward, Discounted, Objective, horizon_of
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.trajectories import Trajectories
from posterity.offline.empirical import (
    behaviour_counts,
    independent_units,
    ratio,
    reachable,
    start_distribution,
    visit_counts,
)
from posterity.offline.estimator import (
    Allowance,
    Estimate,
    Estimator,
    Interval,
    Optimum,
    Target,
    is_learned,
)
from posterity.offline.model_checks import (
    RESAMPLES,
    ResampledLog,
    check_independence,
    check_returns,
    check_transitions,
    check_trend,
    check_value,
)
from posterity.offline.optimum import NOT_ALWAYS_A_CHOICE
from posterity.offline.policies import is_listed
from posterity.offline.posterior import (
    Check,
    SelectionBias,
    completed,
    confirmation,
    finite_agent,
    finite_posterior,
    first_failure,
    infer_policy,
)
from posterity.offline.rules import FoundRule, Tree
from posterity.offline.sequences import reason_not_to_plan
from posterity.offline.state_columns import StateTrees
from posterity.offline.tabular import LEAST_CLUSTERS, Tabular
from posterity.posteriors.dirichlet import Dirichlet
from posterity.posteriors.increments import Increments
from posterity.posteriors.parametric.prior import Parametric
from posterity.posteriors.tabular import TabularPosterior, TabularPrior
from posterity.solvers.exact import evaluate, solve

DRAWS = 2000
_FOR_AVERAGE = Discounted(0.95)  # a log alone has no long run, so this confirms a gain in one
_FAILS = "The model fails a check"
_IGNORES_CLUSTERS = "The model takes no account of clusters"
_IGNORES_LOSSES = "Some actions lose more outcomes than others, and these cannot allow for that."


class FiniteModel(Estimator):
    def __init__(self, prior: TabularPrior) -> None:
        self.prior = prior

    def read(self, log: TableLike, reading: Reading, objective: Objective) -> Dataset:
        horizon = horizon_of(objective)
        if not isinstance(self.prior, Dirichlet):  # only it explains an ending in no terminal state
            horizon = int(horizon == 1)
        data = read_log(log, reading, horizon)
        if isinstance(self.prior, Increments) and (states := _ordered_states(data)):
            return read_log(log, replace(reading, states=states), horizon)
        return data

    def learn(self) -> np.ndarray:
        if isinstance(self.prior, Increments):
            self.prior = _fitted_increments(self.prior, self.steps)
        self.policy_withheld = reason_not_to_plan(self.data)
        posterior, space = self.posterior(), self.steps.space
        self._mean = posterior.mean().in_rewards()
        if self.prior.supplies_rewards and self.data.reward_rule is not None:
            steps = replace(self.steps, rewards=self._mean.mean_rewards.ravel()[self.steps.pairs])
            self.data = replace(self.data, trajectories=steps)
        solution = solve(self._mean, self.objective)
        policy = _probabilities(solution.policy, space)
        if horizon := horizon_of(self.objective):
            pairs = np.arange(self._mean.matrix.shape[0])
            by_state = sparse.csr_array((np.ones(len(pairs)), (pairs // len(space.actions), pairs)))
            moves = by_state @ self._mean.matrix
            self.occurs = reachable(moves, start_distribution(self.steps), horizon)
        self._known: dict[bytes, Draws | str] = {}
        self._policies: dict[bytes, np.ndarray] = {}  # by the rows that they were learned from
        self._inference = infer_policy(self, posterior, policy, DRAWS)
        assert self._inference.regret is not None
        self._bias = SelectionBias.of(self._inference.regret)
        if "regret" in self._inference.withheld:  # so `estimate` turns to held-out rows
            self._bias = SelectionBias(0.0, 0.0)

        self._behaviour = behaviour = self._policy_by(behaviour_counts(self.data))
        self._named = {"current": self._current_draws(), "learned": self._draws(policy)}
        self._held_out = Tabular({"learned": self._policy_from, "rule": self._rule_from})
        is_average = isinstance(self.objective, AverageReward)
        self._held_out.fit(self.data, _FOR_AVERAGE if is_average else self.objective, self.seed)
        _, self._units = independent_units(self.data)
        # A plain Dirichlet's mean follows each pair's counts, so only its smoothing could fail.
        is_free = isinstance(self.prior, Dirichlet) and self.prior.counts is None
        of_next_states = () if is_free else (check_transitions, check_trend)
        self._checks = [
            *(check(self.steps, self._mean.matrix) for check in of_next_states),
            check_returns(self.steps, solution, self.data.costs),
            check_independence(self.steps, self._units, solution),
            *self._value_checks(behaviour[None], policy),
        ]
        failure = first_failure(self._checks)
        self._misfit = failure and f"The model does not fit the log. {failure}"
        self._flaw: str | None = None
        self._resampled: ResampledLog | None = None
        self._resampled_values: dict[bytes, np.ndarray] = {}
        if not all(check.passed for check in self._checks):
            self.allow_for(_FAILS)
        if self.data.clusters is not None:
            self.allow_for(_IGNORES_CLUSTERS)
        return policy

    def allow_for(self, flaw: str) -> None:
        self._flaw = self._flaw or flaw
        vars(self).pop("_findings", None)  # the log's checks have read `method` by now
        if self._misfit or self._resampled:
            return
        if self._units.max() + 1 < LEAST_CLUSTERS:
            self._misfit = f"An interval needs at least {LEAST_CLUSTERS} clusters."
        else:
            self._resampled = ResampledLog(self.steps, self._units, self._mean, self.seed)

    def estimate(self, policy: Target, baseline: Target | None = None) -> Estimate:
        found = self._credible(policy, baseline)
        if is_learned(policy) == is_learned(baseline):
            return found
        if not found.reason and (thin := self._inference.withheld.get("regret")):
            # The selection bias is measured by the regret, which would describe only the prior.
            if isinstance(self.objective, AverageReward):
                return Estimate.withheld(thin)
            return self._held_out.estimate(policy, baseline)
        return self._bias.taken_from(found) if is_learned(policy) else self._bias.added_to(found)

    def allowance(self, policy: Target, baseline: Target | None = None) -> Allowance:
        excess, below, above, _ = self._held_out.allowance(policy, baseline)
        scale = 1 - _FOR_AVERAGE.discount if isinstance(self.objective, AverageReward) else 1
        return Allowance(excess, scale * below, scale * above)

    def doubts(self, policy: Target, baseline: Target) -> list[str]:
        lost = self._held_out.allowance(policy, baseline)
        held_out = lost.widened(self._held_out.estimate(policy, baseline))
        return confirmation(self._credible(policy, baseline), held_out)

    def optimum(self) -> Optimum:
        if not self.data.is_choice.all():
            return Optimum.withheld(NOT_ALWAYS_A_CHOICE)
        if self._resampled:
            return Optimum.withheld(
                f"{self._flaw}, so the best policy under it may not be the true best."
            )
        inference, withheld = self._inference, self._inference.withheld
        # The learned policy's correction takes the place of the draws' own allowance for ties.
        optimal = self._interval(
            withheld.get("optimal_value", Draws(inference.optimal_value.draws))
        )
        if not optimal.reason:
            least = np.fmin(optimal.low - self._bias.low, self.estimate("learned").low)
            optimal = self._bias.taken_from(optimal)._replace(low=float(least))
        return Optimum(
            optimal,
            self._interval(withheld.get("regret", replace(inference.regret, bias=0.0))),
            self._misfit or withheld.get("best_action", inference.best_action),
        )

    def method(self) -> dict[str, Any]:
        method: dict[str, Any] = {
            "estimator": "finite model",
            "intervals": "credible",
            "model": type(self.prior).__name__,
            "draws": len(self._inference.optimal_value),
            "checks": [check._asdict() for check in self._checks],
            "selection_bias": 0.0 if self._misfit else self._bias.estimate,
            "resamples": RESAMPLES if self._resampled else 0,
        }
        learned = self.estimate("learned")
        if isinstance(self.objective, Discounted) and not learned.reason:
            ends = self.allowance("learned").widened(learned)[:3]
            per_step = Interval(*(float(end * (1 - self.objective.discount)) for end in ends))
            method["per_step"] = per_step._asdict()
        return method | copy.deepcopy(self._findings)

    def rule(self) -> FoundRule:
        return self._rule

    def uncertainty_by_state(self) -> np.ndarray:
        unsure = (1 - self._inference.best_action.max(axis=1)) * ~self.steps.space.terminal
        return unsure / (unsure.sum() or 1)

    def posterior(self) -> TabularPosterior:
        return finite_posterior(self.data, self.objective, self.prior)

    def inference(self) -> Inference:
        reason = self._misfit or (
            self._flaw and f"{self._flaw}, and these draws do not allow for that, as the fit does."
        )
        if not (reason := reason or self._excess_loss):
            return self._inference
        names = ["optimal_value", "value", "regret", "best_action"]
        names += ["parameters"] * isinstance(self.prior, Parametric)
        return replace(self._inference, withheld=dict.fromkeys(names, reason))

    def agent(
        self, name: str | None, reward_range: Range | None, rng: Seed, options: dict[str, Any]
    ) -> Agent:
        return finite_agent(self.data, self.objective, self.prior, name, reward_range, rng, options)

    @property
    def _excess_loss(self) -> str | None:
        return _IGNORES_LOSSES if self.allowance("learned", "current").excess else None

    @cached_property
    def _findings(self) -> dict[str, Any]:
        """The model's `parameters` or `thresholds`, and the reason for any that are `withheld`."""
        if not isinstance(self.prior, Parametric | Increments):
            return {}
        name = "parameters" if isinstance(self.prior, Parametric) else "thresholds"
        if reason := self._misfit or self._excess_loss:
            return {"withheld": {name: reason}}
        return self._parameters(self.prior) if isinstance(self.prior, Parametric) else self._turns()

    def _parameters(self, prior: Parametric) -> dict[str, Any]:
        """Under a wrong model, the intervals are for the θ that fits logs like this one best."""
        found = {name: draws.to_dict() for name, draws in self._inference.parameters.items()}
        if self._resampled is None:
            return {"parameters": found}
        resampled = self._resampled.parameters(cast(TabularPosterior, self._inference.posterior))
        widened = {
            name: Interval(*self._resampled.widened(Estimate(**found[name]), own)[:3])._asdict()
            for name, own, jumps in zip(found, resampled.T, prior.parameters.discrete, strict=True)
            if not jumps
        }
        reason = (
            f"{self._flaw}, and the interval of a discrete parameter cannot be widened for that."
        )
        lost = {f"parameter {name}": reason for name in found if name not in widened}
        return {"parameters": widened, "withheld": lost}

    def _turns(self) -> dict[str, Any]:
        """Under a wrong model, a threshold's interval holds that of every resample too."""
        space, best = self.steps.space, self._inference.best_action
        may_be_best, is_best = best > 0.025, best >= 0.975
        try:
            for mdp in self._resampled.models() if self._resampled else ():
                chosen = _probabilities(solve(mdp, self.objective).policy, space)[0] > 0
                may_be_best, is_best = may_be_best | chosen, is_best & chosen
        except ConvergenceError as error:
            return {"withheld": {"thresholds": f"{self._flaw}. By the log alone: {error}"}}
        return {"thresholds": _thresholds(space, self.policy[0], may_be_best, is_best)}

    def _draws(self, policy: Target) -> Draws | str:
        """The policy's value in each drawn model, or the reason why it has none."""
        if isinstance(policy, str) and policy != "rule":
            return self._named[policy]
        policy, space = self._as_it_happens(self._as_array(policy)), self.steps.space
        if (policy.any(axis=0) & ~space.allowed).any():
            return (
                "This policy takes actions that are not allowed, and the model cannot value those."
            )
        if (key := policy.tobytes()) not in self._known:
            self._known[key] = self._inference.value_of(completed(policy, space))
        return self._known[key]

    def _policy_by(self, counts: np.ndarray) -> np.ndarray:
        """`[s, a]`: each action in proportion to its count."""
        shares = ratio(counts, counts.sum(axis=1, keepdims=True))
        is_ordered = isinstance(self.prior, Increments)
        return _with_nearest_states(shares, self.steps.space) if is_ordered else shares

    def _current_draws(self) -> Draws | str:
        if isinstance(found := self._draws(self._behaviour[None]), str):
            return found
        errors = stream(self.seed, 6).normal(0, self._behaviour_se, len(found.draws))
        return replace(found, draws=found.draws + errors)

    @cached_property
    def _behaviour_se(self) -> float:
        """Of current practice's value, since that policy is estimated; by a Bayesian bootstrap."""
        rng, counts = stream(self.seed, 7), behaviour_counts(self.data)
        policies = (self._policy_by(rng.gamma(counts))[None] for _ in range(RESAMPLES))
        values = np.array([self._value_in(self._mean, policy) for policy in policies])
        return float(values.std(ddof=1)) if np.isfinite(values).all() else 0.0

    def _as_array(self, policy: Target) -> np.ndarray:
        if not isinstance(policy, str):
            return np.asarray(policy)
        if policy == "rule":
            return self._following(self._rule.tree)
        return self._behaviour[None] if policy == "current" else self.policy

    def _credible(self, policy: Target, baseline: Target | None) -> Estimate:
        found = self._under_model(policy, baseline)
        if found.reason or self._resampled is None:
            return found
        other = 0 if baseline is None else self._by_the_log(baseline)
        with np.errstate(invalid="ignore"):
            return self._resampled.widened(found, self._by_the_log(policy) - other)

    def _by_the_log(self, policy: Target) -> np.ndarray:
        """The policy's value in each model of the resampled log."""
        assert self._resampled is not None
        chosen, known = self._as_array(policy), self._resampled_values
        is_current = isinstance(policy, str) and policy == "current"
        if (key := b"current" if is_current else chosen.tobytes()) not in known:
            policies = self._resampled_behaviour() if is_current else [chosen] * (1 + RESAMPLES)
            known[key] = np.array(list(map(self._value_in, self._resampled.models(), policies)))
        return known[key]

    def _resampled_behaviour(self) -> Iterator[np.ndarray]:
        assert self._resampled is not None
        counts, visits = behaviour_counts(self.data), visit_counts(self.steps)
        for data in self._resampled.tallies():
            weighted = data.visits.reshape(counts.shape)
            growth = np.where(weighted > 0, ratio(weighted, visits), 1)
            yield self._policy_by(counts * growth)[None]

    def _under_model(self, policy: Target, baseline: Target | None) -> Estimate:
        value = self._draws(policy)
        if baseline is None or isinstance(value, str):
            return self._interval(value)
        if isinstance(other := self._draws(baseline), str):
            return self._interval(other)
        with np.errstate(invalid="ignore"):
            difference = value.draws - other.draws
        is_tied = np.isclose(value.draws, other.draws, 1e-9, 0)
        return self._interval(Draws(np.where(is_tied, 0, difference)))

    def _interval(self, draws: Draws | str) -> Estimate:
        if self._misfit or isinstance(draws, str):
            return Estimate.withheld(self._misfit or str(draws))
        interval = Interval(**draws.to_dict())
        if not np.isfinite(interval).all():
            return Estimate.withheld(
                "Under the model an episode may never end, so this may be infinite. Use a discount."
            )
        return Estimate(*interval)

    def _policy_from(self, rows: np.ndarray) -> np.ndarray:
        """The policy that the model gives on some of the rows."""
        if (key := np.packbits(rows).tobytes()) not in self._policies:
            mean = finite_posterior(self.data, self.objective, self.prior, rows).mean()
            solution = solve(mean, self.objective)
            self._policies[key] = _probabilities(solution.policy, self.steps.space)
        return self._policies[key]

    @cached_property
    def _trees(self) -> StateTrees:
        """A model speaks of states that the log lacks, so each counts for some rows more."""
        rows = visit_counts(self.data.choices()).sum(axis=1)
        counts = (rows + rows.mean() + 1) * is_listed(self)
        return StateTrees(self.data, counts if counts.any() else counts + 1)

    @cached_property
    def _rule(self) -> FoundRule:
        return self._trees.rule(self.policy.argmax(axis=2))

    def _rule_from(self, rows: np.ndarray) -> np.ndarray:
        return self._following(self._trees.grow(self._policy_from(rows).argmax(axis=2)))

    def _following(self, tree: Tree) -> np.ndarray:
        """`[stage, s, a]`, with current practice where the tree's action is not allowed."""
        chosen = _probabilities(self._trees.choices(tree), self.steps.space)
        return np.where(chosen.any(axis=2, keepdims=True), chosen, self._behaviour)

    def _as_it_happens(self, policy: np.ndarray) -> np.ndarray:
        """Where there is no choice, every policy does what the log did."""
        forced = visit_counts(self.steps.rows(~self.data.is_choice))
        forced = ratio(forced, visit_counts(self.steps).sum(axis=1, keepdims=True))
        return policy * (1 - forced.sum(axis=1, keepdims=True)) + forced

    def _value_checks(self, behaviour: np.ndarray, policy: np.ndarray) -> list[Check]:
        if isinstance(self.objective, AverageReward):
            return []
        checks, costs = [], self.data.costs
        if not isinstance(self._named["current"], str):
            observed = self._held_out.estimate("current")
            checks += check_value(
                "current practice", self._value_in(self._mean, behaviour), observed, costs
            )
        observed = self._held_out.estimate(policy)
        return checks + check_value(
            "the learned policy", self._value_in(self._mean, policy), observed, costs
        )

    def _value_in(self, mdp: MDP, policy: np.ndarray) -> float:
        space = self.steps.space
        whole, states = completed(self._as_it_happens(policy), space), len(space.states)
        added = [(0, 0)] * (whole.ndim - 2) + [(0, len(mdp.states) - states), (0, 0)]
        found = evaluate(mdp, np.pad(whole, added), self.objective)
        values = found.values if found.gains is None else found.gains
        return float(values[self.steps.starts].mean())


def _probabilities(choices: np.ndarray, space: FiniteSpace) -> np.ndarray:
    """`[stage, s, a]`, from a solution's actions, which may include those of an added state."""
    chosen = np.atleast_2d(choices)[:, : len(space.states), None] == np.arange(len(space.actions))
    return (chosen & space.allowed).astype(float)


# What is particular to a state that has an order


def _ordered_states(data: Dataset) -> range | None:
    """The whole numbers from the first state to the last, if the log skips some."""
    states, reading = data.trajectories.space.states, data.reading
    if len(reading.state) > 1:
        raise InputError("Increments need a state of one ordered column, but several are named.")
    if reading.states is not None or reading.bins:
        return None
    if not all(isinstance(state, int) for state in states):
        raise InputError(
            f"Increments need the order of the states {states}. List it with --states."
        )
    whole = range(states[0], states[-1] + 1)
    return whole if len(whole) > len(states) else None


def _fitted_increments(prior: Increments, steps: Trajectories) -> Increments:
    """In the log's own labels, and with the increments that it shows."""
    space = steps.space
    states, actions = Finder(space.states), Finder(space.actions)
    resets = {
        space.actions[actions.find(action)]: space.states[states.find(state)]
        for action, state in prior.resets
    }
    prior = replace(prior, resets=resets)
    if (steps.outcomes == len(space.states)).any():
        raise InputError(
            "Under Increments, an episode can end only in a terminal state. Name that state with "
            "--terminal-states (terminal_states in Python)."
        )
    moves = steps.outcomes - prior.origins(space).ravel()[steps.pairs]
    return replace(prior, steps=prior.steps or (min(moves.min(), 0), max(moves.max(), 0)))


def _with_nearest_states(behaviour: np.ndarray, space: FiniteSpace) -> np.ndarray:
    """The behaviour policy, with that of the nearest state for one that the log never left."""
    left = np.flatnonzero(behaviour.any(axis=1))
    nearest = ((left[1:] + left[:-1]) / 2).searchsorted(np.arange(len(behaviour)))
    return behaviour[left[nearest]] * ~space.terminal[:, None]


def _thresholds(
    space: FiniteSpace, policy: np.ndarray, may_be_best: np.ndarray, is_best: np.ndarray
) -> list[dict[str, Any]]:
    """Where the policy turns to an action that it keeps to the last state, with a 95% interval."""
    live = np.flatnonzero(~space.terminal)
    action = int(policy[live[-1]].argmax())

    def from_which(holds: np.ndarray) -> str | None:
        run = int(np.cumprod(holds[live, action][::-1]).sum())
        return text_of(space.states[live[-run]]) if run else None

    if policy[live, action].all():
        return []
    limits = {"estimate": policy > 0, "low": may_be_best, "high": is_best}
    found = {name: from_which(holds) for name, holds in limits.items()}
    return [{"action": text_of(space.actions[action])} | found]
