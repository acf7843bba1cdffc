"""Gymnasium's and PettingZoo's environments, whose models are unknown, as the loop steps them."""

from typing import Any

import numpy as np

from posterity._core.arrays import numeric
from posterity._core.errors import InputError, finite_number
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.labels import Labels
from posterity.mdp.spaces import GameSpace
from posterity.mdp.trajectories import CohortStep, Trajectories, Transition


class GymEnvironment:
    """One with discrete spaces. It is seeded once, from the run's stream."""

    def __init__(self, env: Any, space: Any, horizon: int) -> None:
        self._env, self.space, self._horizon = env, space, horizon
        self._is_seeded, self._stage = False, 0
        self._state: Any = None

    def begin_episode(self, rng: np.random.Generator) -> None:
        seed = None if self._is_seeded else int(rng.integers(2**32))
        observation, _ = self._env.reset(seed=seed)
        self._state, self._stage, self._is_seeded = self._first_state(observation), 0, True

    def current_state(self) -> Any:
        return self._state

    def current_stage(self) -> int:
        return self._stage

    def take(self, action: Any, rng: np.random.Generator) -> Any:
        observation, reward, terminated, truncated = self._step(self.space.actions[action])
        state, self._state = self._state, self._encode(observation)
        self._stage += 1
        is_cut = truncated or self._stage == self._horizon
        return Transition(state, action, reward, self._state, terminated, is_cut)

    def _step(self, action: Any) -> tuple[Any, Any, bool, bool]:
        observation, reward, ends, is_cut, _ = self._env.step(
            in_space(action, self._env.action_space)
        )
        reward = finite_number("The environment's reward", float(reward))
        return observation, reward, bool(ends), bool(is_cut)

    def _encode(self, observation: Any) -> Any:
        return self.space.states.find(observation)

    def _first_state(self, observation: Any) -> Any:
        return self._encode(observation)


class BoxEnvironment(GymEnvironment):
    """One whose observations are a Box, as a cohort of one."""

    space: ColumnSpace

    def take(self, action: np.ndarray, rng: np.random.Generator) -> CohortStep:
        state, _, reward, after, ends, is_cut = super().take(action[0], rng)
        rows = Trajectories(self.space, state, action, np.array([reward]), after, np.array([ends]))
        return CohortStep(rows, reward, ends, is_cut)

    def _encode(self, observation: Any) -> np.ndarray:
        return self.space.encode("An observation", np.ravel(observation))


class ParallelEnvironment(GymEnvironment):
    """PettingZoo's. Its state is what `observer` sees, or else the tuple of all observations."""

    def __init__(self, env: Any, horizon: int, observer: Any) -> None:
        from gymnasium import spaces

        if not hasattr(env, "possible_agents") or hasattr(env, "agent_iter"):
            raise InputError(
                f"Expected a Game or a PettingZoo parallel environment, not a {type(env).__name__}."
            )
        self._observer, self._players = observer, Labels("player", env.possible_agents)
        if observer is None:
            states = spaces.Tuple([env.observation_space(player) for player in self._players])
        else:
            states = env.observation_space(self._players[self._players.find(observer)])
        actions = [env.action_space(player) for player in self._players]
        super().__init__(env, GameSpace.of(states, actions, players=self._players), horizon)

    def _step(self, action: Any) -> tuple[Any, Any, bool, bool]:
        labels = zip(self._players, action, strict=True)
        actions = {p: in_space(label, self._env.action_space(p)) for p, label in labels}
        observations, rewards, terminations, truncations, _ = self._env.step(actions)
        ends = all(terminations[player] for player in self._players)
        is_over = all(terminations[player] or truncations[player] for player in self._players)
        if not is_over:
            self._require_everyone()
        earned = numeric("The environment's rewards", [rewards[p] for p in self._players])
        return observations, earned, ends, is_over and not ends

    def _encode(self, observation: dict[Any, Any]) -> int:
        if self._observer is None:
            return super()._encode([observation[player] for player in self._players])
        return super()._encode(observation[self._observer])

    def _first_state(self, observation: dict[Any, Any]) -> int:
        self._require_everyone()
        return self._encode(observation)

    def _require_everyone(self) -> None:
        if set(self._env.agents) != set(self._players):
            raise InputError(
                f"Only {list(self._env.agents)} of the players {self._players} are in play. In a "
                "Markov game all act at every step: keep each one until the episode ends."
            )


def in_space(label: Any, space: Any) -> Any:
    """An action as a Gymnasium space holds it."""
    if hasattr(space, "spaces"):  # a Tuple, whose parts may be arrays
        return tuple(map(in_space, label, space.spaces))
    return np.array(label, space.dtype).reshape(space.shape) if space.shape else label


def check_grid(actions: Labels, space: Any) -> None:
    """Refuse an action that is not in a Gymnasium action space."""
    for label in actions:
        if (
            numeric("actions", label).size != np.prod(space.shape)
            or in_space(label, space) not in space
        ):
            raise InputError(f"The action {label!r} is not in the environment's {space}.")
