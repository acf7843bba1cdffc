"""What the Bayesian estimators share: a posterior or an agent from a log, and selection bias."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError
from posterity.inference.draws import Draws
from posterity.inference.infer import infer
from posterity.inference.result import Inference
from posterity.inference.ties import BIAS_PER_GAP, estimated_bias, limiting_gap
from posterity.io.logs.reader import Dataset
from posterity.mdp.objectives import Objective, horizon_of
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.task import Task, checked_range
from posterity.mdp.trajectories import Trajectories
from posterity.offline.empirical import start_distribution, visit_counts
from posterity.offline.estimator import Estimate, Estimator
from posterity.posteriors.dirichlet import Dirichlet
from posterity.posteriors.mixed.prior import MixedEffects
from posterity.posteriors.posterior import Posterior
from posterity.posteriors.priors import checked_prior
from posterity.posteriors.rewards import ArrivalRewards, NormalGamma
from posterity.posteriors.tabular import TabularPosterior
from posterity.report.wording import figures

if TYPE_CHECKING:
    from posterity.agents.agent import Agent

_LEAST_REPEATS, _LEAST_OF_ACTION = 100, 20  # rows that repeat a state and action
_VAGUE = 0.01  # rows' worth of belief in the overall mean reward


class Check(NamedTuple):
    """One test of whether a model agrees with the log that it was fitted to."""

    name: str
    passed: bool
    decisive: bool  # whether failing it takes the model's numbers away
    detail: str


def first_failure(checks: list[Check]) -> str | None:
    return next((check.detail for check in checks if check.decisive and not check.passed), None)


def confirmation(modelled: Estimate, held_out: Estimate) -> list[str]:
    """Why the log does not confirm the sign of a model's gain, if it does not."""
    if held_out.reason:
        return [f"The log cannot confirm what the model says. {held_out.reason}"]
    if held_out.low > 0 if modelled.low > 0 else held_out.high < 0:
        return []
    _, low, high = figures(*held_out[:3], sign="+")
    return [
        "The log does not confirm what the model says. Without the model, and on rows that the "
        f"policy was not learned from, the gain is {low} to {high}."
    ]


class SelectionBias(NamedTuple):
    """What comes off an estimate and a lower limit, for the policy of a posterior's mean.

    A policy that fits a log's noise looks better than it is, and a vague prior believes it.
    """

    estimate: float
    low: float

    @classmethod
    def of(cls, regret: Draws) -> "SelectionBias":
        low = BIAS_PER_GAP * limiting_gap(regret.draws)
        return cls(float(estimated_bias(regret.draws)), float(low))

    def added_to(self, found: Estimate) -> Estimate:
        """For a difference whose baseline is the learned policy."""
        return found._replace(estimate=found.estimate + self.estimate, high=found.high + self.low)

    def taken_from(self, found: Estimate) -> Estimate:
        return found._replace(estimate=found.estimate - self.estimate, low=found.low - self.low)


def finite_posterior(
    data: Dataset, objective: Objective, prior: Any = None, rows: np.ndarray | None = None
) -> TabularPosterior:
    """Given the log, or a mask of its rows."""
    prior, task = checked_prior(prior), _task(data.trajectories, objective)
    rewards = None if prior.supplies_rewards else _reward_prior(data, task, prior)
    posterior = prior.posterior(task, rewards)
    if rows is not None:
        data = replace(data, trajectories=data.trajectories.rows(rows))
    posterior.add(data.allowed_steps())
    return posterior


def finite_agent(
    data: Dataset,
    objective: Objective,
    prior: Any,
    name: str | None,
    reward_range: Any,
    rng: Any,
    options: dict[str, Any],
) -> "Agent":
    from posterity.agents.agent import Agent
    from posterity.agents.registry import SAMPLING_DEFAULT, recipe

    task = _task(data.trajectories, objective, reward_range)
    chosen = recipe(name or SAMPLING_DEFAULT, **options)
    if (own := chosen.posterior(task)) is not None:
        stated = {} if prior is None else {"prior": prior}
        if not (prior or own.prior).supplies_rewards:
            known = _known_rewards(data, prior or own.prior)
            stated |= {} if known is None else {"rewards": known}
        chosen = recipe(chosen.name, **stated | chosen.options)
    return Agent(chosen, task, rng, data.allowed_steps())


def covariate_agent(
    data: Dataset,
    propensities: np.ndarray,
    objective: Objective,
    name: str | None,
    reward_range: Any,
    rng: Any,
    options: dict[str, Any],
) -> "Agent":
    """Under the mixed-effects model or, for steps between complete numbers, a Gaussian process."""
    from posterity.agents.agent import Agent
    from posterity.agents.registry import spec_for

    steps, task_range = data.trajectories, checked_range(reward_range)
    is_plain = not (steps.space.categories or np.isnan([steps.states, steps.next_states]).any())
    if "prior" in options:
        has_dynamics = (
            not isinstance(options["prior"], MixedEffects) and options["prior"] != "mixed"
        )
    else:
        has_dynamics = is_plain and horizon_of(objective) != 1
    if has_dynamics and is_plain:
        steps = Trajectories(replace(steps.space, allows_missing=False), *steps)
    else:
        steps = replace(steps, action_probabilities=propensities)
    chosen = spec_for(name or "default", steps.space, **options)
    return Agent(chosen, Task(steps.space, objective, task_range), rng, steps)


def infer_policy(
    estimator: Estimator, posterior: Posterior, policy: np.ndarray, usual_draws: int
) -> Inference:
    """Draws of a policy's value and regret, from the states in which the log's episodes began."""
    return infer(
        posterior,
        policy=completed(policy, estimator.steps.space),
        start=start_distribution(estimator.steps),
        draws=estimator.draws or usual_draws,
        keep_q=False,
        seed=estimator.seed,
        jobs=estimator.jobs,
    ).speaking_of(costs=False)


def completed(policy: np.ndarray, space: FiniteSpace) -> np.ndarray:
    """As `evaluate` and `infer` take it, with any allowed action where it has none."""
    whole = np.where(policy.any(axis=-1, keepdims=True), policy, space.uniform_policy())
    return whole[0] if len(whole) == 1 else whole


def _task(steps: Trajectories, objective: Objective, reward_range: Any = None) -> Task:
    low, high = float(steps.rewards.min()), float(steps.rewards.max())
    seen = (low, high) if low < high else (min(low, 0), max(high, 0) or float(low == 0))
    return Task(steps.space, objective, checked_range(reward_range) or seen)


def _reward_prior(data: Dataset, task: Task, prior: Any) -> Any:
    steps = data.trajectories
    if (known := _known_rewards(data, prior)) is not None:
        return known
    if isinstance(prior, Dirichlet):
        if arrivals := _arrival_rewards(steps):
            return arrivals
    elif (untried := steps.space.allowed & (visit_counts(steps) == 0)).any():
        raise InputError(
            f"The log never tries {steps.space.name_pair(untried.argmax())}, and the model says "
            "nothing of its reward. Give rewards by state and action, as a table or a function."
        )
    elif (fixed := _fixed_rewards(steps)) is not None:
        return fixed
    spread = float(steps.rewards.var()) or 1e-18 * np.ptp(task.reward_range) ** 2
    return NormalGamma(float(steps.rewards.mean()), _VAGUE, 0.5, spread / 2)


def _fixed_rewards(steps: Trajectories) -> np.ndarray | None:
    """`[s, a]`, if many rows repeat a pair and none changes its reward, as with a list of prices.

    Taken as noisy, a pair with one row would have a mean of infinite variance. Each action needs
    repeats of its own, since waiting may always pay 0 while a rare treatment is a gamble.
    """
    by_pair = np.zeros(steps.space.allowed.size)
    by_pair[steps.pairs] = steps.rewards
    repeats = np.maximum(visit_counts(steps) - 1, 0).sum(axis=0)[steps.space.allowed.any(axis=0)]
    is_tested = repeats.sum() >= _LEAST_REPEATS and repeats.min() >= _LEAST_OF_ACTION
    is_fixed = is_tested and (by_pair[steps.pairs] == steps.rewards).all()
    return by_pair.reshape(steps.space.shape) if is_fixed else None


def _arrival_rewards(steps: Trajectories) -> ArrivalRewards | None:
    """If every row's reward is set by where it led, as with survival."""
    by_outcome = np.full(len(steps.space.states) + 1, np.median(steps.rewards))
    by_outcome[steps.outcomes] = steps.rewards
    is_plain = (by_outcome[steps.outcomes] == steps.rewards).all()
    return ArrivalRewards(by_outcome) if is_plain and steps.size >= 2 * len(by_outcome) else None


def _known_rewards(data: Dataset, prior: Any) -> np.ndarray | None:
    """`[s, a]`, if the user's rule gives every allowed pair one reward, whatever follows."""
    rule, steps = data.reward_rule, data.trajectories
    if rule is None or rule.needs_outcome:
        return None
    rewards, end = np.zeros(steps.space.shape), len(steps.space.states)
    try:
        for state, action in np.argwhere(steps.space.allowed).tolist():
            rewards[state, action] = rule.reward(state, action, end)
    except InputError:
        if not isinstance(prior, Dirichlet):  # a stated model reaches pairs that the log does not
            raise
        return None
    return rewards
