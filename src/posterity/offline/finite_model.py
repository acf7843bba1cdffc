"""The estimator under a model of finite states: the model's posterior, checked against the log.

The policy is the best one for the posterior's mean model, and intervals are credible intervals. A
model that fails a decisive check loses its numbers. A verdict must also be confirmed by the
tabular estimator, which scores the model's policy on held-out rows.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse, special

from posterity._core.errors import InputError
from posterity._core.types import Range, Seed, TableLike
from posterity.agents.agent import Agent
from posterity.inference.draws import Draws
from posterity.inference.result import Inference
from posterity.io.logs.labels import Finder, text_of
from posterity.io.logs.reader import Dataset, read_log
from posterity.io.logs.reading import Reading
from posterity.mdp.objectives import AverageReward, Discounted, Objective, discount_of, horizon_of
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.trajectories import Trajectories
from posterity.offline.empirical import (
    behaviour_policy,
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
from posterity.offline.tabular import Tabular
from posterity.posteriors.dirichlet import Dirichlet
from posterity.posteriors.increments import Increments
from posterity.posteriors.parametric.prior import Parametric
from posterity.posteriors.tabular import TabularPosterior, TabularPrior
from posterity.report.wording import figures
from posterity.solvers.exact import evaluate, solve
from posterity.solvers.solution import Evaluation

DRAWS = 2000
_FOR_AVERAGE = Discounted(0.95)  # a log alone has no long run, so this confirms a gain in one
_LEVEL = 0.001
_LEAST_EXPECTED = 5
_MATERIAL = 0.1  # of the spread in what steps are worth; a smaller error is only a caution
_LEEWAY = 2  # times a 95% interval's reach, so that a right model all but never fails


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
        if isinstance(self.prior, Dirichlet):  # held-out rows must confirm its gain instead
            self._bias = SelectionBias(0.0, 0.0)

        behaviour = behaviour_policy(self.data)
        if isinstance(self.prior, Increments):
            behaviour = _with_nearest_states(behaviour, space)
        self._behaviour = behaviour
        self._named = {"current": self._draws(behaviour[None]), "learned": self._draws(policy)}
        self._held_out = Tabular({"learned": self._policy_from, "rule": self._rule_from})
        is_average = isinstance(self.objective, AverageReward)
        self._held_out.fit(self.data, _FOR_AVERAGE if is_average else self.objective, self.seed)
        self._checks = [
            check_transitions(self.steps, self._mean.matrix),
            check_returns(self.steps, solution, self.data.costs),
            *self._value_checks(behaviour[None], policy),
        ]
        failure = first_failure(self._checks)
        self._misfit = failure and f"The model does not fit the log. {failure}"
        return policy

    def estimate(self, policy: Target, baseline: Target | None = None) -> Estimate:
        found = self._credible(policy, baseline)
        if is_learned(policy) == is_learned(baseline):
            return found
        if isinstance(self.prior, Dirichlet) and self._is_unconfirmed:
            return Estimate.withheld(
                "Under a Dirichlet prior, a policy chosen from this log looks better than it is, "
                "and rows held out from its choice do not confirm a gain."
            )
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
        inference, withheld = self._inference, self._inference.withheld
        assert inference.regret is not None
        best = inference.optimal_value
        if self._bias.low:  # which takes the place of the draws' own allowance for ties
            best = Draws(best.draws)
        optimal = self._interval(withheld.get("optimal_value", best))
        return Optimum(
            self._bias.taken_from(optimal),
            self._interval(withheld.get("regret", inference.regret)),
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
        }
        if self._misfit:
            return method
        learned = self.estimate("learned").interval
        if isinstance(self.objective, Discounted) and learned:
            per_step = Interval(*(value * (1 - self.objective.discount) for value in learned))
            method["per_step"] = per_step._asdict()
        if isinstance(self.prior, Parametric):
            parameters = self._inference.parameters
            method["parameters"] = {name: draws.to_dict() for name, draws in parameters.items()}
        if isinstance(self.prior, Increments):
            best = self._inference.best_action
            method["thresholds"] = _thresholds(self.steps.space, self.policy[0], best)
        return method

    def rule(self) -> FoundRule:
        return self._rule

    def uncertainty_by_state(self) -> np.ndarray:
        unsure = (1 - self._inference.best_action.max(axis=1)) * ~self.steps.space.terminal
        return unsure / (unsure.sum() or 1)

    def posterior(self) -> TabularPosterior:
        return finite_posterior(self.data, self.objective, self.prior)

    def inference(self) -> Inference:
        return self._inference

    def agent(
        self, name: str | None, reward_range: Range | None, rng: Seed, options: dict[str, Any]
    ) -> Agent:
        return finite_agent(self.data, self.objective, self.prior, name, reward_range, rng, options)

    def _draws(self, policy: Target) -> Draws | str:
        """The policy's value in each drawn model, or the reason why it has none."""
        if isinstance(policy, str):
            if policy != "rule":
                return self._named[policy]
            policy = self._following(self._rule.tree)
        policy, space = self._as_it_happens(np.asarray(policy)), self.steps.space
        if (policy.any(axis=0) & ~space.allowed).any():
            return "The log has actions that are not allowed, and the model leaves those out."
        if (key := policy.tobytes()) not in self._known:
            self._known[key] = self._inference.value_of(completed(policy, space))
        return self._known[key]

    def _credible(self, policy: Target, baseline: Target | None) -> Estimate:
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
            return Estimate.withheld("Under the model it may have no end.")
        return Estimate(*interval)

    @cached_property
    def _is_unconfirmed(self) -> bool:
        is_better = self._credible("learned", "current").low > 0
        return is_better and not self._held_out.estimate("learned", "current").low > 0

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
            checks += check_value("current practice", self._mean_value(behaviour), observed, costs)
        observed = self._held_out.estimate(policy)
        return checks + check_value("the learned policy", self._mean_value(policy), observed, costs)

    def _mean_value(self, policy: np.ndarray) -> float:
        space = self.steps.space
        whole, states = completed(self._as_it_happens(policy), space), len(space.states)
        added = [(0, 0)] * (whole.ndim - 2) + [(0, len(self._mean.states) - states), (0, 0)]
        values = evaluate(self._mean, np.pad(whole, added), self.objective).values
        return float(values[self.steps.starts].mean())


def _probabilities(choices: np.ndarray, space: FiniteSpace) -> np.ndarray:
    """`[stage, s, a]`, from a solution's actions, which may include those of an added state."""
    chosen = np.atleast_2d(choices)[:, : len(space.states), None] == np.arange(len(space.actions))
    return (chosen & space.allowed).astype(float)


# Checks of the model against the log


def check_transitions(steps: Trajectories, matrix: Any) -> Check:
    """Pearson's test, with each pair's rare outcomes pooled.

    A large log shows up any simplification, so this is a caution: what decides is the values.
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
        return Check("transitions", True, False, "No pair has enough rows to test its next states.")
    counts = seen[pair, outcome]
    rest_seen, rest_due = (visits - np.bincount(pair, x, size) for x in (counts, due))
    misfit = np.bincount(pair, (counts - due) ** 2 / due, size)
    misfit += (rest_seen - rest_due) ** 2 / np.maximum(rest_due, 1)
    chance = special.chdtrc(len(pair), misfit.sum())
    if chance >= _LEVEL:
        return Check("transitions", True, False, f"Next states fit the model (p = {chance:.2g}).")
    detail = (
        f"Next states depart from the model (p < {_LEVEL}), most of all after "
        f"{steps.space.name_pair(int(misfit.argmax()))}. The intervals do not allow for that."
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
    return Check("returns", False, bool(abs(errors[worst]) > _MATERIAL * targets.std()), detail)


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


# What is particular to a state that has an order


def _ordered_states(data: Dataset) -> range | None:
    """The whole numbers from the first state to the last, if the log skips some."""
    states, reading = data.trajectories.space.states, data.reading
    if len(reading.state) > 1:
        raise InputError("Increments need a state of one column.")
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
        raise InputError("Under Increments an episode ends only in a terminal state. Name it.")
    moves = steps.outcomes - prior.origins(space).ravel()[steps.pairs]
    return replace(prior, steps=prior.steps or (min(moves.min(), 0), max(moves.max(), 0)))


def _with_nearest_states(behaviour: np.ndarray, space: FiniteSpace) -> np.ndarray:
    """The behaviour policy, with that of the nearest state for one that the log never left."""
    left = np.flatnonzero(behaviour.any(axis=1))
    nearest = ((left[1:] + left[:-1]) / 2).searchsorted(np.arange(len(behaviour)))
    return behaviour[left[nearest]] * ~space.terminal[:, None]


def _thresholds(space: FiniteSpace, policy: np.ndarray, best: np.ndarray) -> list[dict[str, Any]]:
    """Where the policy turns to an action that it keeps to the last state, with a 95% interval."""
    live = np.flatnonzero(~space.terminal)
    action = int(policy[live[-1]].argmax())

    def from_which(holds: np.ndarray) -> str | None:
        run = int(np.cumprod(holds[live, action][::-1]).sum())
        return text_of(space.states[live[-run]]) if run else None

    if policy[live, action].all():
        return []
    limits = {"estimate": policy > 0, "low": best > 0.025, "high": best >= 0.975}
    found = {name: from_which(holds) for name, holds in limits.items()}
    return [{"action": text_of(space.actions[action])} | found]
