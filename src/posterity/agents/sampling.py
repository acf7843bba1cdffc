"""Posterior sampling: draw a model from the posterior, and act optimally for it.

With a draw at each episode this is PSRL (Osband, Russo and Van Roy 2013). With a draw at each step
and ε-greedy exploration it is Li and Laber's (2019) Algorithm 1. Other schedules give TSMDP, TSDE
and DS-PSRL. A finite draw is solved here or in `atoms`; `cohort` plans in a continuous one, and
`players` in a game.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError, one_of
from posterity.agents import incremental
from posterity.agents.atoms import SolveAtom, SolveLargeAtom, atom_rule
from posterity.agents.cohort import CohortLearner, PlanDraw, SimulatingLearner
from posterity.agents.exploration import greedy_part
from posterity.agents.learner import ModelLearner, planning_discount, require_plan
from posterity.agents.mixed import Cohort, MixedLearner
from posterity.agents.players import GameLearner, SolveGameDraw
from posterity.agents.spec import ModelBasedSpec
from posterity.environments.families import river_model, toy_model
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.objectives import (
    Horizon,
    UntilTerminal,
    checked_objective,
    discount_of,
)
from posterity.mdp.spaces import GameSpace
from posterity.mdp.tabular import DenseRows
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.counts import Arrays
from posterity.posteriors.dirichlet import ROUGH, Dirichlet, DirichletPosterior
from posterity.posteriors.games import MultiplayerPosterior
from posterity.posteriors.mixed.prior import MixedPosterior
from posterity.posteriors.parametric.prior import Parametric
from posterity.posteriors.parametric.running import AtomPosterior, LargeAtomPosterior
from posterity.posteriors.posterior import Posterior
from posterity.posteriors.priors import checked_prior, names_function_prior, posterior_of
from posterity.posteriors.regression import RegressionPosterior
from posterity.posteriors.rewards import KnownRewards, ModelledRewards, NormalGamma, reward_prior
from posterity.posteriors.tabular import (
    ACTING_TOLERANCE,
    RunningPosterior,
    TabularPosterior,
    TabularPrior,
)
from posterity.solvers import small
from posterity.solvers.approximate import checked_planner
from posterity.solvers.discounted import policy_iteration, unset_policy
from posterity.solvers.planners import Planner, planner_for


@dataclass(frozen=True, eq=False, kw_only=True)
class PosteriorSampling(ModelBasedSpec):
    """What to believe, and how to plan in a draw.

    Attributes:
        prior, rewards, terminal: as for `Posterior`. A prior may also be named, such as "river".
        concentration: short for `prior=Dirichlet(concentration)`.
        planner: for continuous states, as for `plan`.
        exact: whether to do without two shortcuts under a Dirichlet prior. One spreads the prior's
            share of a row over fewer states, and the other is that of `incremental`.
        independent: in `play`, whether to learn an MDP of the player's own, and not the game.
    """

    prior: Any = None
    concentration: float | None = None
    rewards: Any = None
    terminal: Any = None
    planner: Any = None
    exact: bool = False
    independent: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.concentration is not None and self.prior is not None:
            raise InputError(
                "Give prior or concentration, not both. concentration=c is short for "
                "prior=Dirichlet(c)."
            )
        if self.is_for_continuous_states:
            checked_planner(self.planner)
        else:
            reward_prior(self.rewards, self.finite_prior)

    @property
    def is_for_continuous_states(self) -> bool:
        """Whether any option that it was given is one for continuous states."""
        is_given = self.terminal is not None or self.planner is not None or callable(self.rewards)
        return is_given or names_function_prior(self.prior) or names_function_prior(self.rewards)

    @cached_property
    def finite_prior(self) -> TabularPrior:
        if self.concentration is not None:
            return Dirichlet(self.concentration)
        return named_prior(self.prior) if isinstance(self.prior, str) else checked_prior(self.prior)

    def finite_rewards(self, task: Task) -> Any:
        return self.rewards

    def posterior(self, task: Task[Any], learner: Any = None) -> Any:
        if isinstance(task.space, ColumnSpace):
            if learner is not None:
                return greedy_part(learner).posterior.copy()
            if self.concentration is not None:
                raise InputError("concentration is for finite states. Use prior=linear or gp.")
            told = task if self.terminal is None else replace(task, terminal=self.terminal)
            return posterior_of(told, self.prior, self.rewards)
        if self.is_for_continuous_states:
            raise InputError(
                "Linear and Gaussian-process priors, planners, and functions as rewards or "
                "terminal are for continuous states. These states are finite: give Variables(...) "
                "or a Box."
            )
        prior: Any = posterior_of(task, self.finite_prior, self.finite_rewards(task))
        return prior if learner is None else prior.caught_up(greedy_part(learner).posterior)

    def learned_from(self, task: Task[Any], seen: Trajectories | Arrays | None) -> ModelLearner:
        posterior: Posterior = self.posterior(task)
        if isinstance(seen, dict):
            posterior.restore(seen)
        elif seen is not None:
            posterior.add(seen)
        objective, timing = checked_objective(task.objective), self.timing(task)
        if isinstance(posterior, RegressionPosterior):
            rule = PlanDraw(checked_planner(self.planner), objective)
            if isinstance(seen, dict):
                rule.restore(task.space, seen)
            return SimulatingLearner.of(posterior, rule, *timing)
        if isinstance(posterior, MixedPosterior):
            return MixedLearner.of(posterior, Cohort(posterior), *timing)
        if isinstance(posterior, MultiplayerPosterior):
            if self.independent:
                raise InputError(
                    "An independent learner acts for one player of a game. Give it only that "
                    "player's actions."
                )
            # Play may end anywhere, so the draws have a state for that.
            running = posterior.running(ACTING_TOLERANCE, task.space.with_end)
            return GameLearner(running, SolveGameDraw(running.space, objective), *timing)
        assert isinstance(posterior, TabularPosterior)
        draws, solver = _tabular_parts(posterior, ACTING_TOLERANCE if self.exact else ROUGH)
        if (
            not self.exact
            and self.schedule in ("episode", "episode-or-quarter")
            and isinstance(draws, DirichletPosterior)
            and isinstance(solver, SolveDrawAhead)
            and task.space.allowed.size >= incremental.LEAST_PAIRS
        ):
            revised = incremental.revised_draw(solver, len(task.space.actions))
            return incremental.IncrementalLearner(draws, revised, *timing)
        return ModelLearner(draws, solver, *timing)

    def to_arrays(self, task: Task[Any], learner: ModelLearner) -> Arrays:
        plan = learner.rule.to_arrays() if isinstance(learner, SimulatingLearner) else {}
        return self.posterior(task, learner).to_arrays() | plan

    def _service_greedy(self, learner: ModelLearner, task: Task[Any]) -> ModelLearner:
        if isinstance(learner, CohortLearner | GameLearner):
            return learner
        running, rule = self.finite_prior.service(learner.posterior, task), learner.rule
        if isinstance(rule, SolveAtom | SolveLargeAtom):
            rule = atom_rule(running, task, before=rule)
        return learner._replace(posterior=running, rule=rule)


@dataclass(frozen=True, eq=False, kw_only=True)
class WeakPriorSampling(PosteriorSampling):
    """In an MDP, the prior on a mean reward is worth a tenth of a visit, with little noise."""

    schedule: Any = "episode-or-quarter"

    def finite_rewards(self, task: Task) -> Any:
        is_settled = self.rewards is not None or self.finite_prior.supplies_rewards
        if is_settled or isinstance(task.space, GameSpace):
            return self.rewards
        return NormalGamma(strength=0.1, shape=1.0, noise=1 / 6)


def _tabular_parts(posterior: TabularPosterior, tolerance: float) -> tuple[RunningPosterior, Any]:
    task, rewards = posterior.task, posterior.rewards
    running: Any = posterior.running(tolerance)
    objective, (states, actions) = checked_objective(task.objective), task.space.with_end.shape
    has_atoms = isinstance(running, AtomPosterior | LargeAtomPosterior)
    if has_atoms and isinstance(rewards, KnownRewards | ModelledRewards):
        return running, atom_rule(running, task)
    if isinstance(objective, Horizon):
        is_small = states <= small.MAX_STATES and isinstance(running.model.rows, DenseRows)
        planner = (small.small_horizon_planner if is_small else planner_for)(
            objective, states, actions
        )
        return running, SolveDraw(planner.policy, planner)
    if (
        isinstance(objective, UntilTerminal)
        and isinstance(rewards, NormalGamma)
        and task.given_range
    ):
        # Beyond the range, a state never reached would promise more than any ending does.
        running = running._replace(rewards=running.rewards._replace(highest=task.given_range[1]))
    return running, SolveDrawAhead(unset_policy(states), np.zeros(states), discount_of(objective))


class SolveDraw(NamedTuple):
    policy: np.ndarray
    planner: Planner

    def plan(self, posterior: RunningPosterior, rng: np.random.Generator) -> None:
        require_plan(self.planner.solve(posterior.sample(rng)))


class SolveDrawAhead(NamedTuple):
    """For objectives with no horizon."""

    policy: np.ndarray
    values: np.ndarray
    discount: float

    def plan(self, posterior: RunningPosterior, rng: np.random.Generator) -> None:
        discount = planning_discount(self.discount, posterior.counts)
        require_plan(policy_iteration(posterior.sample(rng), discount, self.policy[0], self.values))


_FAMILIES: dict[str, tuple[Any, list[str]]] = {
    "toy": (toy_model, ["theta1", "theta2"]),
    "river": (river_model, ["theta"]),
    "river-stay": (partial(river_model, slips=False), ["theta"]),
}


@cache
def named_prior(name: str) -> Parametric:
    """Li and Laber's for a built-in family: each parameter is uniform from .01 to .99."""
    from scipy import stats

    function, parameters = one_of("prior", name, _FAMILIES)
    return Parametric(function, dict.fromkeys(parameters, stats.uniform(0.01, 0.98)))
