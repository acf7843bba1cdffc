"""What `compare` takes beyond `agents.problem`: priors to draw models from, and games."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from posterity._core.errors import InputError
from posterity._core.options import call_with_options, parse_options
from posterity.agents.lineup import Lineup
from posterity.agents.play import GameProblem, game_problem
from posterity.agents.problem import ProblemSource
from posterity.agents.registry import agent_specs, by_name
from posterity.environments.games import random_game
from posterity.experiments.sweeps import VERSUS
from posterity.io.sources import resolve_environment, resolve_game
from posterity.mdp.game import Game
from posterity.mdp.objectives import Objective
from posterity.mdp.spaces import FiniteSpace, GameSpace
from posterity.mdp.task import Task
from posterity.posteriors.parametric.prior import Parametric
from posterity.posteriors.posterior import Posterior, Prior


def named_source(text: str) -> Any:
    """`resolve_environment`, for games too. A random one that fixes no seed is new in each run."""
    if text.partition(":")[0].strip().lower() == "random-game":
        name, options = parse_options(text)
        if "seed" not in options:
            return partial(_random_game, name, options)
    try:
        return resolve_environment(text)
    except InputError:
        if game := resolve_game(text):
            return game
        raise


def _random_game(name: str, options: dict[str, Any], rng: np.random.Generator) -> Game:
    return call_with_options(name, random_game, options | {"seed": rng})


class Source(ProblemSource):
    """Its problems may be `GameProblem`s."""

    def __init__(
        self, env: Any, objective: Objective | None, reward_range: Any, grid: Any, seed: int
    ) -> None:
        if isinstance(env, Posterior | Prior):
            if isinstance(env, Posterior) and reward_range is None:
                reward_range = env.task.given_range  # and not each draw's own, which would tell
            env = _drawer(env)
        elif isinstance(env, Game):
            env = partial(_itself, env)
        elif _has_players(env):
            from posterity.environments.gym import EnvCopier

            env = EnvCopier(env)
        super().__init__(env, objective, reward_range, grid, seed)

    def _problem_of(self, env: Any, make: Callable[[], Any]) -> Any:
        if not (isinstance(env, Game) or _has_players(env)):
            if np.ndim(self.reward_range) > 1:
                raise InputError("A reward_range for each player is for a game. Give one pair.")
            return super()._problem_of(env, make)
        if self.grid is not None:
            raise InputError(
                "actions lists the values of a continuous action, for a Gymnasium environment "
                "with Box observations. Leave it out here."
            )
        problem_of = partial(
            game_problem, objective=self._objective, reward_range=self.reward_range
        )

        def new_environment() -> Any:
            stepped = problem_of(own := make()).new_environment()
            weakref.finalize(stepped, own.close)
            return stepped

        problem: GameProblem = problem_of(env)
        return problem if problem.game else replace(problem, new_environment=new_environment)


def _has_players(env: object) -> bool:
    """Whether it is PettingZoo's."""
    return hasattr(env, "possible_agents") and not isinstance(env, type)


def _itself(game: Game) -> Game:
    return game


def _drawer(prior: Posterior | Prior) -> Callable[[np.random.Generator], Any]:
    if isinstance(prior, Parametric) and prior.supplies_rewards:
        return partial(_drawn_parameters, prior)
    if isinstance(prior, Posterior) and isinstance(prior.task.space, FiniteSpace):
        return partial(_drawn_model, prior.copy())
    raise InputError(
        "Bayesian regret needs whole models with finite states to draw. Give the prior as "
        "po.Posterior(states, actions, prior=..., rewards=...)."
    )


def _drawn_parameters(prior: Parametric, rng: np.random.Generator) -> Any:
    scores = rng.standard_normal((1, len(prior.parameters.names)))
    return prior.at(prior.parameters.values(scores)[0])


def _drawn_model(posterior: Posterior, rng: np.random.Generator) -> Any:
    return posterior.copy().sample(rng=rng)  # a copy, since threads draw at once


def lineups(agents: Any, task: Task[GameSpace]) -> dict[str, Lineup]:
    """From one agent, a list, or a dict by name. Each entry is what `play` takes as its agent."""

    def label(entry: Any) -> str:
        if isinstance(entry, Sequence | Mapping) and not isinstance(entry, str):
            return VERSUS.join(Lineup.of(entry, task).names)
        return entry.strip() if isinstance(entry, str) else next(iter(agent_specs([entry])))

    def by_player(entry: Any) -> Any:
        is_several = isinstance(entry, str) and VERSUS in entry
        return [part.strip() for part in entry.split(VERSUS)] if is_several else entry

    return {name: Lineup.of(by_player(one), task) for name, one in by_name(agents, label).items()}
