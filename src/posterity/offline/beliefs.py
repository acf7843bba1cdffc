"""A log as the experience of a posterior, or of an agent."""

from typing import Any

import numpy as np

from posterity._core.errors import InputError
from posterity.agents.agent import Agent
from posterity.agents.registry import recipe
from posterity.mdp.objectives import Objective
from posterity.mdp.task import Task, checked_range
from posterity.mdp.trajectories import Trajectories
from posterity.offline.log import Log
from posterity.posteriors.dirichlet import Dirichlet
from posterity.posteriors.priors import checked_prior
from posterity.posteriors.rewards import ArrivalRewards, NormalGamma
from posterity.posteriors.tabular import TabularPosterior

_VAGUE = 0.01  # rows' worth of belief in the overall mean reward


def allowed_steps(log: Log) -> Trajectories:
    """The rows whose actions are allowed."""
    ended = log.outcome == len(log.space.states)
    columns = log.state, log.action, log.reward, np.where(ended, -1, log.outcome), log.ends
    return Trajectories(log.space, *columns).rows(log.space.allowed.ravel()[log.pair])


def log_posterior(log: Log, objective: Objective, prior: Any = None) -> TabularPosterior:
    prior, task = checked_prior(prior), _task(log, objective)
    rewards = None if prior.supplies_rewards else _reward_beliefs(log, task, prior)
    posterior = prior.posterior(task, rewards)
    posterior.add(allowed_steps(log))
    return posterior


def _reward_beliefs(log: Log, task: Task, prior: Any) -> Any:
    if (known := _known_rewards(log, prior)) is not None:
        return known
    if isinstance(prior, Dirichlet):
        if arrivals := _arrival_rewards(log):
            return arrivals
    elif (untried := log.space.allowed & (log.visits == 0)).any():
        raise InputError(
            f"The log never tries {log.space.name_pair(untried.argmax())}, and the model says "
            "nothing of its reward. Give rewards by state and action, as a table or a function."
        )
    spread = float(log.reward.var()) or 1e-18 * np.ptp(task.reward_range) ** 2
    return NormalGamma(float(log.reward.mean()), _VAGUE, 0.5, spread / 2)


def _arrival_rewards(log: Log) -> ArrivalRewards | None:
    """If every row's reward is set by where it led, as with survival."""
    by_outcome = np.full(len(log.space.states) + 1, np.median(log.reward))
    by_outcome[log.outcome] = log.reward
    is_plain = len(log) >= 2 * len(by_outcome) and (by_outcome[log.outcome] == log.reward).all()
    return ArrivalRewards(by_outcome) if is_plain else None


def log_agent(
    log: Log,
    objective: Objective,
    prior: Any,
    name: str,
    reward_range: Any,
    rng: Any,
    options: dict[str, Any],
) -> Agent:
    task = _task(log, objective, reward_range)
    chosen = recipe(name, **options)
    if (own := chosen.posterior(task)) is not None:
        stated = {} if prior is None else {"prior": prior}
        if not (prior or own.prior).supplies_rewards:
            known = _known_rewards(log, prior or own.prior)
            stated |= {} if known is None else {"rewards": known}
        chosen = recipe(chosen.name, **stated | chosen.options)
    return Agent(chosen, task, rng, allowed_steps(log))


def _task(log: Log, objective: Objective, reward_range: Any = None) -> Task:
    low, high = float(log.reward.min()), float(log.reward.max())
    seen = (low, high) if low < high else (min(low, 0), max(high, 0) or float(low == 0))
    return Task(log.space, objective, checked_range(reward_range) or seen)


def _known_rewards(log: Log, prior: Any) -> np.ndarray | None:
    """`[s, a]`, if the user's rule gives every allowed pair one reward, whatever follows."""
    if log.reward_rule is None or log.reward_rule.needs_outcome:
        return None
    rewards, end = np.zeros(log.space.shape), len(log.space.states)
    try:
        for state, action in np.argwhere(log.space.allowed).tolist():
            rewards[state, action] = log.reward_rule.reward(state, action, end)
    except InputError:
        if not isinstance(prior, Dirichlet):  # a stated model reaches pairs that the log does not
            raise
        return None
    return rewards
