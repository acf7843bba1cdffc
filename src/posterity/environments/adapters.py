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
    """One with discrete spaces. It is seeded once, from the run's stream.

    An `action_mask` in its `info` is known only on reaching a state, so agents cannot be told it.
    An action that it forbids is replaced by a random one that it allows. That leaves the optimal
    value as it is, and agents learn to avoid the forbidden action.
    """

    def __init__(self, env: Any, space: Any, horizon: int) -> None:
        self._env, self.space, self._horizon = env, space, horizon
        self._is_seeded, self._stage = False, 0
        self._state: Any = None
        self._info: Any = {}

    def begin_episode(self, rng: np.random.Generator) -> None:
        seed = None if self._is_seeded else int(rng.integers(2**32))
        observation, self._info = self._env.reset(seed=seed)
        self._state, self._stage, self._is_seeded = self._first_state(observation), 0, True

    def current_state(self) -> Any:
        return self._state

    def current_stage(self) -> int:
        return self._stage

    def take(self, action: Any, rng: np.random.Generator) -> Any:
        observation, reward, terminated, truncated = self._step(self.space.actions[action], rng)
        state, self._state = self._state, self._encode(observation)
        self._stage += 1
        is_cut = truncated or self._stage == self._horizon
        return Transition(state, action, reward, self._state, terminated, is_cut)

    def _step(self, action: Any, rng: np.random.Generator) -> tuple[Any, Any, bool, bool]:
        action = _playable(action, self._env.action_space, self._info, rng)
        observation, reward, ends, is_cut, self._info = self._env.step(action)
        reward = finite_number("The environment's reward", float(reward))
        return observation, reward, bool(ends), bool(is_cut)

    def _encode(self, observation: Any) -> Any:
        return self.space.states.find(observation)

    def _first_state(self, observation: Any) -> Any:
        return self._encode(observation)


class BoxEnvironment(GymEnvironment):
    """One whose observations are or hold a Box, as a cohort of one."""

    space: ColumnSpace

    def take(self, action: np.ndarray, rng: np.random.Generator) -> CohortStep:
        state, _, reward, after, ends, is_cut = super().take(action[0], rng)
        rows = Trajectories(self.space, state, action, np.array([reward]), after, np.array([ends]))
        return CohortStep(rows, reward, ends, is_cut)

    def _encode(self, observation: Any) -> np.ndarray:
        is_in_parts = isinstance(observation, tuple | dict)
        return self.space.encode(
            "An observation", observation if is_in_parts else np.ravel(observation)
        )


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

    def _step(self, action: Any, rng: np.random.Generator) -> tuple[Any, Any, bool, bool]:
        actions = {
            player: _playable(label, self._env.action_space(player), self._info.get(player), rng)
            for player, label in zip(self._players, action, strict=True)
        }
        observations, rewards, terminations, truncations, self._info = self._env.step(actions)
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


def _playable(label: Any, space: Any, info: Any, rng: np.random.Generator) -> Any:
    """The action as the space holds it or, if `info` has a mask that forbids it, an allowed one."""
    mask = info.get("action_mask") if info else None
    if mask is not None and (hasattr(space, "start") or hasattr(space, "spaces")):
        label = _unmasked(label, space, mask, rng)
    return in_space(label, space)


def _unmasked(label: Any, space: Any, mask: Any, rng: np.random.Generator) -> Any:
    """A mask is laid out as for `space.sample`: a space of several parts has one for each."""
    if isinstance(label, tuple):
        return tuple(_unmasked(part, space[k], mask[k], rng) for k, part in enumerate(label))
    allowed = space.start + np.flatnonzero(mask)
    return label if label in allowed or not len(allowed) else int(rng.choice(allowed))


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
