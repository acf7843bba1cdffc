"""How far a posterior is from a known truth: the left sides of (8) to (11), averaged over draws."""

from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from posterity._core.arrays import numeric
from posterity._core.errors import ConvergenceError, InputError, PosterityError
from posterity.inference.distance import (
    POINTS,
    Occupancy,
    at_random,
    distance_weights,
    hellinger,
    normal_hellinger,
)
from posterity.inference.games import regrets
from posterity.inference.result import GAME_REGRETS
from posterity.inference.rollouts import PATHS
from posterity.mdp.continuous import (
    Chooser,
    ContinuousMDP,
    chooser,
    continuing_rollout,
    returns,
    rollout_steps,
)
from posterity.mdp.finite import MDP, model_over
from posterity.mdp.game import Game
from posterity.mdp.objectives import Objective, discount_of
from posterity.posteriors.conjugate import Fitted, square_root
from posterity.posteriors.drawn import DrawnModel, Function, sorted_inputs
from posterity.posteriors.games import RunningGamePosterior
from posterity.posteriors.parametric.running import AtomPosterior, LargeAtomPosterior
from posterity.posteriors.regression import RegressionPosterior
from posterity.posteriors.tabular import RunningPosterior, draw_models, empty_draws
from posterity.solvers.exact import evaluate, solve
from posterity.solvers.fitted_values import FittedValues
from posterity.solvers.games.equilibria import evaluate_game, solve_game
from posterity.solvers.games.profile import Equilibrium, Profile

_TIE = 1e-10  # a regret this small beside the value is rounding


def parameter_error(running: AtomPosterior | LargeAtomPosterior, theta: np.ndarray) -> float:
    """The posterior mean of ‖θ − θ₀‖."""
    return float(running.weights @ np.linalg.norm(running.parameters - theta, axis=1))


class SolvedReference:
    """The truth, solved once, against which a running agent's posterior is measured."""

    def __init__(
        self, truth: MDP, objective: Objective, draws: int, theta: np.ndarray | None, policy: Any
    ) -> None:
        truth = truth.in_rewards()
        self._truth, self._objective, self._draws = truth, objective, draws
        self._theta, self._policy = theta, policy
        self._weights = distance_weights(truth, objective)
        solution = solve(truth, objective)
        self._optimum, self._policy_shape = solution.value, solution.policy.shape
        self._policy_value = None if policy is None else evaluate(truth, policy, objective).value
        self._regret = lru_cache(maxsize=1024)(self._regret_of)
        empty_draws(truth.space, draws)  # so that too many are refused before any run

    def __call__(self, running: RunningPosterior, rng: np.random.Generator) -> dict[str, float]:
        truth = self._truth
        transitions, rewards = empty_draws(truth.space, self._draws)
        draw_models(running, rng, transitions, rewards)
        if (transitions.sum(axis=3)[:, truth.allowed] < 0.5).any():
            raise InputError(
                "A contraction study needs a model whose episodes end only in terminal states. "
                "Add a terminal state for the outcomes that are marked as terminated."
            )
        models = model_over(truth.space, transitions, rewards, start=truth.start)
        errors = {"distance": hellinger(models, truth, self._weights)} | self._value_errors(models)
        if self._theta is not None and isinstance(running, AtomPosterior | LargeAtomPosterior):
            errors["parameter_error"] = parameter_error(running, self._theta)
        return {name: float(np.mean(error)) for name, error in errors.items()}

    def _value_errors(self, models: MDP) -> dict[str, Any]:
        try:
            return self._solved_errors(models)
        except PosterityError:
            pass
        # An early draw may have no certified gain, or no finite total. It is left out.
        errors = defaultdict(list)
        for index in range(self._draws):
            try:
                found = self._solved_errors(models[index])
            except PosterityError:
                continue
            for name, error in found.items():
                errors[name].append(error)
        if not errors:
            raise ConvergenceError("No drawn model could be solved. Use a horizon or a discount.")
        return errors

    def _solved_errors(self, models: MDP) -> dict[str, Any]:
        solution = solve(models, self._objective)
        policies = solution.policy.reshape(-1, *self._policy_shape)
        errors = {
            "value_error": np.abs(solution.value - self._optimum),
            "regret": [self._regret(policy.tobytes()) for policy in policies],
        }
        if self._policy is not None:
            values = evaluate(models, self._policy, self._objective).value
            errors["policy_value_error"] = np.abs(values - self._policy_value)
        return errors

    def _regret_of(self, packed: bytes) -> float:
        policy = np.frombuffer(packed, np.intp).reshape(self._policy_shape)
        regret = self._optimum - evaluate(self._truth, policy, self._objective).value
        return float(regret) if regret > _TIE * abs(self._optimum) else 0.0


class GameReference:
    """Like `SolvedReference`, for Corollary 4.1. Each error is the largest of the players'.

    In each of `draws` rounds, every player solves a draw of their own.
    """

    def __init__(
        self,
        truth: Game,
        objective: Objective | None,
        draws: int,
        theta: np.ndarray | None = None,
        policies: Any = None,
    ) -> None:
        self._truth, self._draws, self._theta = solve_game(truth, objective), draws, theta
        self._weights = distance_weights(truth, objective)
        self._given = None if policies is None else evaluate_game(truth, policies, objective)
        self._rounding = _TIE * np.abs(self._truth.values).max()

    def __call__(self, running: RunningGamePosterior, rng: np.random.Generator) -> dict[str, float]:
        rounds = [self.errors(self.solved_draws(running, rng)) for _ in range(self._draws)]
        errors = {name: float(np.mean([found[name] for found in rounds])) for name in rounds[0]}
        if self._theta is not None:
            errors["parameter_error"] = parameter_error(running.dynamics, self._theta)
        return errors

    def solved_draws(
        self, running: RunningGamePosterior, rng: np.random.Generator
    ) -> list[Equilibrium]:
        """One for each player."""
        return [solve_game(running.sample(rng), self._truth.objective) for _ in running.space.own]

    def errors(self, drawn: list[Equilibrium]) -> dict[str, float]:
        truth, first, given = self._truth, drawn[0], self._given
        played = Profile(
            truth.game, truth.objective, [own.staged[k] for k, own in enumerate(drawn)]
        )
        losses = {"value_error": np.abs(first.value - truth.value)}
        losses |= dict(zip(GAME_REGRETS, regrets(truth, drawn), strict=True))
        losses["exploitability"] = played.temptations
        if given is not None:
            value = Profile(first.game, truth.objective, given.staged).value
            losses["policy_value_error"] = np.abs(value - given.value)
        errors = {
            name: float(loss.max()) * (loss.max() > self._rounding) for name, loss in losses.items()
        }
        return {"distance": float(hellinger(first.game, truth.game, self._weights))} | errors


class _TrueMeans(NamedTuple):
    truth: ContinuousMDP

    def features(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self.truth.normal(states, actions).means

    def regression(self, moments: Any) -> None:
        """There is nothing to learn."""


def _as_drawn(truth: ContinuousMDP, rng: np.random.Generator) -> DrawnModel:
    """The truth in the form of a drawn model, so that it shares common random numbers with them."""
    seen = continuing_rollout(truth, at_random(truth, rng), POINTS, 4, rng)
    noise = square_root(truth.normal(seen.states, seen.actions).covariance)
    dynamics = Function(_TrueMeans(truth), Fitted(np.eye(len(noise) + 1)[:, 1:], noise))
    task, space = truth.task(None), truth.space
    inputs = sorted_inputs(space, seen.next_states)
    return DrawnModel(task, dynamics, False, None, None, inputs, seen.states[:POINTS], space.bounds)


class SimulatedReference:
    """Like `SolvedReference`, with the default planner's policy standing in for the optimum."""

    def __init__(
        self,
        truth: ContinuousMDP,
        objective: Objective,
        draws: int,
        theta: Any,
        policy: Any,
        where: Occupancy,
    ) -> None:
        rng = np.random.default_rng(0)
        self._truth, self._objective, self._draws = _as_drawn(truth, rng), objective, draws
        self._theta, self._where = None if theta is None else numeric("theta", theta), where
        self._steps = rollout_steps(objective)
        self._first_plan = FittedValues().plan(self._truth, objective, rng)
        self._optimum = self._value(self._truth, self._plan(self._truth))
        self._policy = None if policy is None else chooser(truth.space, policy)
        self._policy_value = self._value(self._truth, self._policy) if self._policy else 0.0

    def __call__(
        self, posterior: RegressionPosterior, rng: np.random.Generator
    ) -> dict[str, float]:
        """Every error is NaN until the posterior is ready."""
        names = ["distance", "value_error", "regret"]
        names += ["policy_value_error"] * (self._policy is not None)
        names += ["parameter_error"] * (self._theta is not None)
        if not posterior.is_ready:
            return dict.fromkeys(names, np.nan)
        found = [self._errors(posterior.model(self._truth.starts, rng)) for _ in range(self._draws)]
        return dict(zip(names, np.mean(found, axis=0).tolist(), strict=True))

    def _errors(self, model: DrawnModel) -> list[float]:
        # The true inputs are kept, as in d_μ, so every error is that of the dynamics and rewards.
        model = replace(model, inputs=self._truth.inputs)
        plan = self._plan(model)
        errors = [
            normal_hellinger(model, self._truth, self._where),
            abs(self._value(model, plan) - self._optimum),
            max(self._optimum - self._value(self._truth, plan), 0),
        ]
        if self._policy is not None:
            errors.append(abs(self._value(model, self._policy) - self._policy_value))
        if self._theta is not None:
            coefficients = model.dynamics.fitted.coefficients.T.ravel()
            if model.on_increments or self._theta.size != coefficients.size:
                raise InputError(
                    "theta is for a linear model: for each variable that is not an input, its "
                    "intercept and then a slope for each feature."
                )
            errors.append(float(np.linalg.norm(coefficients - self._theta.ravel())))
        return errors

    def _plan(self, model: DrawnModel) -> Chooser:
        common_seed = np.random.default_rng(1)
        return FittedValues().replan(model, self._objective, common_seed, self._first_plan).choose

    def _value(self, model: DrawnModel, choose: Chooser) -> float:
        return returns(model, choose, PATHS, self._steps, discount_of(self._objective), 2).mean()
