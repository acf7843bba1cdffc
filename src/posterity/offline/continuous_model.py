"""The estimator under a linear or Gaussian-process model, whose states are measured.

The posterior is widened as in `infer`. The policy is planned in its mean model. It and the
behaviour policy, which is learned from the log, are then simulated in each posterior draw. A model
that fails a check loses its numbers, and a verdict must also be confirmed by held-out scores. If
some rows had no choice, which ones and what was done in them are learned from the log too, and
become part of each model.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from posterity._core.errors import InputError
from posterity._core.randomness import stream
from posterity._core.types import Columns, Range, Seed, TableLike
from posterity.agents.agent import Agent
from posterity.agents.registry import recipe, spec_for
from posterity.inference.draws import Draws
from posterity.inference.misfit import CURVED, LEVEL, MATERIAL, curvature, explained, noise
from posterity.inference.result import Inference
from posterity.inference.rollouts import Simulated, Valued, simulate_values
from posterity.inference.trust import too_few_uses
from posterity.io.logs.reader import Dataset, read_log
from posterity.io.logs.reading import Reading
from posterity.mdp.columns import ColumnSpace, Variables
from posterity.mdp.continuous import Chooser, Policy, Simulator, rollout, rollout_steps
from posterity.mdp.objectives import Objective, horizon_of
from posterity.mdp.task import Task, checked_range
from posterity.mdp.trajectories import Trajectories
from posterity.offline.estimator import (
    Allowance,
    Estimate,
    Estimator,
    Interval,
    Optimum,
    Target,
    is_learned,
)
from posterity.offline.held_out import (
    BehaviourPolicy,
    HeldOutScores,
    excess_by_action,
    stages_of,
)
from posterity.offline.markov import follows
from posterity.offline.plans import PlanTrees, following, plan_to_data
from posterity.offline.policies import constant_policy
from posterity.offline.posterior import (
    Check,
    SelectionBias,
    confirmation,
    first_failure,
)
from posterity.offline.rules import FoundRule
from posterity.offline.sequences import reason_not_to_plan
from posterity.posteriors.gaussian_process import GaussianProcess
from posterity.posteriors.linear import Linear
from posterity.posteriors.priors import posterior_of
from posterity.posteriors.regression import FunctionPrior, RegressionPosterior
from posterity.posteriors.widened import widened
from posterity.solvers.approximate import plan

_BEST_ACTION = "It varies within each band. For a state, see fit.agent().probabilities(state)."
_NO_REGRET = (
    "With measured states, the best policy is known only from the same approximate planner as the "
    "learned one, so the gap between them would be understated."
)
_MOST_ARMS = 8  # that are simulated before they are asked for
_MOST_ROWS = 20_000
_FEWEST_EPISODES = 10
_PATHS = 4000


class ContinuousModel(Estimator):
    def __init__(self, prior: FunctionPrior | str, lags: int = 0, inputs: Columns = ()) -> None:
        self.prior, self.lags, self.inputs = prior, lags, inputs

    def read(self, log: TableLike, reading: Reading, objective: Objective) -> Dataset:
        variables = Variables(reading.state, lags=self.lags, inputs=self.inputs)
        is_one_step = horizon_of(objective) == 1 and not (self.lags or reading.next_state)
        return read_log(log, reading, int(is_one_step), variables)

    def learn(self) -> Policy:
        steps, reading, length = self.steps, self.data.reading, rollout_steps(self.objective)
        assert steps.starts is not None
        self._posterior = self._updated(None if reading.reward_columns else reading.reward, steps)
        self._is_linear = isinstance(self._posterior.prior, Linear)
        if reading.reward_columns and self._is_linear and not self._curvature("rewards").passed:
            note = "Rewards are not linear, so a Gaussian process models them."
            self.data.account.notes.append(note)
            self._posterior = self._updated(GaussianProcess(), steps)

        if not self.data.is_choice.any():
            raise InputError("No step of the log has a choice. Check the column for available.")
        self._behaviour = BehaviourPolicy(self.data.choices(), self.seed)
        self._forced = None if self.data.is_choice.all() else _forced_actions(self.data, self.seed)
        self._widened = self._models(self._posterior)
        mean = self._widened.model(steps.starts, None)
        self._has_dynamics = horizon_of(self.objective) != 1
        if self._has_dynamics:
            self.policy_withheld = reason_not_to_plan(self.data, self._propensities)
        # A reward that is a function of the next state rests on the dynamics even in one step.
        is_used = self._has_dynamics or not reading.reward_columns
        self._checks = [
            *([self._curvature("dynamics")] if self._is_linear and is_used else []),
            *(
                [check_memory(steps, noise(self._posterior, "dynamics"))]
                if self._has_dynamics
                else []
            ),
            check_returns(steps, mean, self._behaviour(-1), length, self.data.costs),
        ]
        failure = first_failure(self._checks)
        misfit = failure and f"The model does not fit the log: {failure}"
        self._reason = too_few_uses(self._posterior) or misfit
        self._plans: dict[bytes, Chooser] = {}  # by the rows that they were learned from
        count = len(steps.space.actions)
        self._arms = [constant_policy(action, self.data) for action in range(count)]
        arms = self._arms if count <= _MOST_ARMS else []
        learned, self._simulated = self._simulate(["current", *arms])
        named = {name: self._simulated[name] for name in ("current", "learned", "replanned")}
        self._valued = Valued(learned, named)
        self._bias = SelectionBias.of(self._valued.shortfall("learned")[1])
        return learned

    def estimate(self, policy: Target, baseline: Target | None = None) -> Estimate:
        values = self._values(policy)
        if baseline is not None:
            values = values.minus(self._values(baseline))
        found = self._interval(values.value_under(self._posterior.prior))
        if is_learned(policy) == is_learned(baseline):
            return found
        return self._bias.taken_from(found) if is_learned(policy) else self._bias.added_to(found)

    def allowance(self, policy: Target, baseline: Target | None = None) -> Allowance:
        if self._reason or not (excess := excess_by_action(self.data)).any():
            return Allowance()
        return self._held_out.allowance(policy, baseline, excess)

    def doubts(self, policy: Target, baseline: Target) -> list[str]:
        held_out = self.allowance(policy, baseline).widened(
            self._held_out.estimate(policy, baseline)
        )
        return confirmation(self.estimate(policy, baseline), held_out)

    def rule(self) -> FoundRule:
        return self._rule

    def saved_policy(self) -> dict[str, Any]:
        return plan_to_data(self.policy)

    def arm(self, action: int) -> Target:
        return self._arms[action]

    def optimum(self) -> Optimum:
        optimal = self._interval(self._valued.optimum("learned", self._posterior.prior)[0])
        least = min(optimal.low, self.estimate("learned").low)
        optimal = self._bias.taken_from(optimal)._replace(low=least)
        regret = Estimate.withheld(self._reason or _NO_REGRET)
        return Optimum(optimal, regret, self._reason or _BEST_ACTION)

    def method(self) -> dict[str, Any]:
        current, learned = self._values("current"), self._values("learned")
        return {
            "estimator": "continuous model",
            "model": "linear" if self._is_linear else "Gaussian process",
            "intervals": "credible",
            "draws": len(current.changes),
            "selection_bias": 0.0 if self._reason else self._bias.estimate,
            "monte_carlo_error": {
                "current": current.error,
                "learned": learned.error,
                "gain": learned.minus(current).error,
            },
            "parameters": {} if self._reason else self._parameters(),
            "checks": [check._asdict() for check in self._checks],
        }

    def posterior(self) -> RegressionPosterior:
        return self._posterior.copy()

    def inference(self) -> Inference:
        raise InputError("For draws with continuous states, use infer(fit.posterior).")

    def agent(
        self, name: str | None, reward_range: Range | None, rng: Seed, options: dict[str, Any]
    ) -> Agent:
        stated = {"prior": self._posterior.prior, "rewards": self._posterior.rewards}
        chosen = spec_for(name or "default", self.steps.space, **options)
        task = Task(self.steps.space, self.objective, checked_range(reward_range))
        return Agent(recipe(chosen.name, **stated | chosen.options), task, rng, self.steps)

    def _updated(self, rewards: Any, steps: Trajectories) -> RegressionPosterior:
        task = Task(steps.space, self.objective, (steps.rewards.min(), steps.rewards.max()))
        posterior: Any = posterior_of(task, self.prior, rewards)
        posterior.add(steps)
        return posterior

    def _parameters(self) -> dict[str, dict[str, float]]:
        named = {}
        for row in self._posterior.parameter_rows():
            target, found = row["target"], Interval(*(row[key] for key in Interval._fields))
            if not row["identified"] or not (self._has_dynamics or target == "rewards"):
                continue
            if self.data.costs and target == "rewards":
                target = "costs"
                if row["term"] != "noise sd":
                    found = Interval(-found.estimate, -found.high, -found.low)
            named[f"{target}, {row['term']}"] = found._asdict()
        return named

    def _propensities(self, choices: Trajectories) -> tuple[np.ndarray, np.ndarray]:
        """Without the lags, since the last action would explain any sequence's absence."""
        present = choices.states.copy()
        present[:, len(choices.space.variables.names) :] = 0
        behaviour = BehaviourPolicy(replace(choices, states=present), self.seed, refits=0)
        return np.arange(choices.size), behaviour.propensities(present)

    def _curvature(self, name: str) -> Check:
        return check_curvature(self.steps, noise(self._posterior, name), name)

    def _values(self, policy: Any) -> Simulated:
        """Every simulation meets the same draws and random numbers, so differences are paired."""
        if policy not in self._simulated:
            self._simulated[policy] = self._simulate([policy]).by_name[policy]
        return self._simulated[policy]

    @cached_property
    def _held_out(self) -> HeldOutScores:
        learners = {
            "learned": self._plan_from,
            "rule": lambda rows: following(self._trees.grow(self._plan_from(rows))),
        }
        return HeldOutScores(self.data, self.objective, learners, self.seed)

    @cached_property
    def _trees(self) -> PlanTrees:
        choices = self.data.choices()
        return PlanTrees(choices.space, choices.states, stages_of(choices, self.objective))

    @cached_property
    def _rule(self) -> FoundRule:
        return self._trees.rule(self.policy.choose)

    def _models(self, posterior: RegressionPosterior) -> Any:
        wider = widened(posterior)
        return wider if self._forced is None else _PartlyForcedModels(wider, self._forced)

    def _plan_from(self, rows: np.ndarray) -> Chooser:
        """The policy that the model gives on some of the rows."""
        assert self.steps.starts is not None
        if (key := np.packbits(rows).tobytes()) not in self._plans:
            models = self._models(self._updated(self._posterior.rewards, self.steps.rows(rows)))
            mean = models.model(self.steps.starts, None)
            self._plans[key] = plan(mean, self.objective, rng=stream(self.seed)).choose
        return self._plans[key]

    def _simulate(self, policies: list[Any]) -> Valued:
        def by_draw(policy: Any) -> Callable[[int], Chooser]:
            fixed = following(self._rule.tree) if policy == "rule" else policy
            return self._behaviour if policy == "current" else lambda _: fixed

        assert self.steps.starts is not None
        return simulate_values(
            self._widened,
            self.objective,
            {policy: by_draw(policy) for policy in policies},
            self.steps.starts,
            starts_are_a_sample=True,
            draws=2 if self._reason else self.draws,  # then only the plan is of use
            paths=None,
            planner=None,
            seed=self.seed,
            progress=None,
        )

    def _interval(self, draws: Draws) -> Estimate:
        if self._reason:
            return Estimate.withheld(self._reason)
        return Estimate(*Interval(**draws.to_dict()))


# Rows with no choice


def _forced_actions(data: Dataset, seed: int) -> BehaviourPolicy:
    """It gives the action where there is no choice, and otherwise −1."""
    steps = data.trajectories
    return BehaviourPolicy(
        replace(steps, actions=np.where(data.is_choice, -1, steps.actions)), seed
    )


class _PartlyForced(NamedTuple):
    """A simulator that takes a policy's action only where there is a choice."""

    model: Simulator
    forced: BehaviourPolicy
    draw: int

    @property
    def space(self) -> ColumnSpace:
        return self.model.space

    def first_states(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.model.first_states(count, rng)

    def step(
        self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> Trajectories:
        forced = self.forced.sample(states, rng, self.draw)
        return self.model.step(states, np.where(forced < 0, actions, forced), rng)


class _PartlyForcedModels(NamedTuple):
    """What planning and simulation ask of a posterior: a draw, or with no `rng` the mean."""

    posterior: RegressionPosterior
    forced: BehaviourPolicy

    def model(self, starts: np.ndarray, rng: np.random.Generator | None) -> Simulator:
        draw = -1 if rng is None else int(rng.integers(2**31))
        return _PartlyForced(self.posterior.model(starts, rng), self.forced, draw)


# Checks of the model against the log


def check_curvature(steps: Trajectories, residuals: np.ndarray, name: str) -> Check:
    """Do the state, the action and their squares and products explain what the model left?"""
    share = curvature(steps, residuals)
    detail = CURVED.format(share=share, name=name)
    return Check(name, not share, True, detail if share else f"the {name} show no curvature.")


def check_memory(steps: Trajectories, residuals: np.ndarray) -> Check:
    """Does the step before explain what the model left?"""
    rows = np.flatnonzero(follows(steps))
    rows = rows[:: max(-(-len(rows) // _MOST_ROWS), 1)]
    space = steps.space
    present, before = (
        np.column_stack(
            [space.with_indicators(steps.states[at]), space.regressors[steps.actions[at]]]
        )
        for at in (rows, rows - 1)
    )
    share = explained(residuals[rows], before, present)
    detail = f"the step before explains {share:.0%} of the noise in the dynamics. Add a lag."
    return Check("memory", not share, True, detail if share else "earlier steps add nothing.")


def check_returns(
    steps: Trajectories, model: Simulator, behaviour: Chooser, length: int, costs: bool
) -> Check:
    """Does current practice earn in the model what it earned in the log, over its first steps?"""
    assert steps.episodes is not None
    firsts = np.flatnonzero(np.diff(steps.episodes, prepend=-1))
    if len(firsts) < _FEWEST_EPISODES:
        return Check("practice", False, False, "too few episodes to compare totals with the log's.")
    breaks = np.append(np.flatnonzero(~follows(steps)), steps.size)
    lengths = np.minimum(breaks[breaks.searchsorted(firsts, "right")] - firsts, length)
    running = np.append(0, steps.rewards.cumsum())
    earned, length = running[firsts + lengths] - running[firsts], lengths.max()
    simulated, alive = np.zeros((2, length + 1))
    for stage, (step, is_live) in enumerate(rollout(model, behaviour, _PATHS, length, 0)):
        simulated[stage], alive[stage] = np.mean(step.rewards * is_live), is_live.mean()
    # An episode that was cut short is excused what the model's live ones go on to earn.
    to_come = simulated[::-1].cumsum()[::-1] / np.maximum(alive, 1 / _PATHS)
    expected = to_come[0] - np.where(steps.terminated[firsts + lengths - 1], 0, to_come[lengths])
    misses = earned - expected
    error = misses.std(ddof=1) * np.sqrt(1 / len(misses) + 1 / _PATHS)
    limit = special.stdtrit(len(misses) - 1, 1 - LEVEL / 2) * error
    sign, did, does = (-1, "cost", "costs") if costs else (1, "earned", "earns")
    detail = (
        f"in its first steps current practice {did} {sign * earned.mean():.4g} an episode, and "
        f"{does} {sign * expected.mean():.4g} in the model."
    )
    passed = abs(misses.mean()) <= max(limit, MATERIAL * np.abs(earned).mean())
    return Check("practice", bool(passed), True, detail)
