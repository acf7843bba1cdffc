"""What the act-observe loop steps: a finite model, which is compiled; a game; or a cohort."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from posterity._core.errors import InputError
from posterity._core.jit import compiled_protocol, kernel
from posterity._core.loops import search
from posterity.mdp.continuous import ContinuousMDP
from posterity.mdp.finite import MDP
from posterity.mdp.game import Game
from posterity.mdp.objectives import Objective, horizon_of
from posterity.mdp.trajectories import CohortStep, Transition

_STATE, _STAGE = range(2)


@compiled_protocol
class Environment(Protocol):
    def begin_episode(self, rng: np.random.Generator) -> None: ...

    def current_state(self) -> Any: ...

    def current_stage(self) -> int:
        """The steps taken in this episode."""

    def take(self, action: Any, rng: np.random.Generator) -> Any:
        """The `Transition` or, for many subjects at once, the `CohortStep`."""


class ModelEnvironment(NamedTuple):
    offsets: np.ndarray  # of each pair's outcomes, in the next three arrays
    successors: np.ndarray
    cumulative: np.ndarray
    rewards: np.ndarray
    spreads: np.ndarray  # [s, a], of Gaussian noise
    is_bernoulli: bool
    lowest: float  # these two are what a Bernoulli reward can be
    highest: float
    terminal: np.ndarray
    starts: np.ndarray
    cumulative_starts: np.ndarray
    time_limit: int  # 0 for none
    position: np.ndarray

    def begin_episode(self, rng: np.random.Generator) -> None:
        chosen = search(self.cumulative_starts, 0, len(self.starts), rng.random())
        self.position[_STATE], self.position[_STAGE] = self.starts[chosen], 0

    def current_state(self) -> int:
        return self.position[_STATE]

    def current_stage(self) -> int:
        return self.position[_STAGE]

    def take(self, action: int, rng: np.random.Generator) -> Transition:
        state, stage = self.position[_STATE], self.position[_STAGE] + 1
        pair = state * self.spreads.shape[1] + action
        outcome = search(self.cumulative, self.offsets[pair], self.offsets[pair + 1], rng.random())
        successor, reward = self.successors[outcome], self.rewards[outcome]
        if self.is_bernoulli:
            wins = rng.random() * (self.highest - self.lowest) < reward - self.lowest
            reward = self.highest if wins else self.lowest
        elif self.spreads[state, action] > 0:
            reward += self.spreads[state, action] * rng.standard_normal()
        self.position[_STATE], self.position[_STAGE] = successor, stage
        ends, is_cut = self.terminal[successor], stage == self.time_limit
        return Transition(state, action, reward, successor, ends, is_cut)

    def restarted(self) -> "ModelEnvironment":
        """The same environment with a position of its own, for another run."""
        return self._replace(position=np.zeros(2, np.int64))


def model_environment(mdp: MDP, objective: Objective | None) -> ModelEnvironment:
    if mdp.batch_size is not None:
        raise InputError("Only a single model can be stepped. Choose one of the batch: mdp[k].")
    horizon = horizon_of(objective) if objective else 0
    if mdp.time_limit and horizon > mdp.time_limit:
        raise InputError(
            f"The environment cuts every episode at step {mdp.time_limit:,}, before the horizon of "
            f"{horizon:,}. Shorten the horizon, or raise the time limit (in Gymnasium, "
            "max_episode_steps)."
        )
    starts = np.flatnonzero(mdp.start)
    if mdp.terminal[starts].any():
        state = mdp.states[starts[mdp.terminal[starts]][0]]
        raise InputError(f"An episode cannot start in the terminal state {state!r}. Change start.")
    matrix, rewards = mdp.outcomes()
    offsets, cumulative = matrix.indptr.astype(np.int64), matrix.data.copy()
    _accumulate_rows(offsets, cumulative)
    is_gaussian = isinstance(mdp.reward_noise, np.ndarray)
    return ModelEnvironment(
        offsets,
        matrix.indices.astype(np.int64),
        cumulative,
        rewards.copy(),
        mdp.reward_noise.copy() if is_gaussian else np.zeros(mdp.space.shape),
        mdp.is_bernoulli,
        *(mdp.reward_range if mdp.is_bernoulli else (0.0, 0.0)),
        mdp.terminal,
        starts,
        mdp.start[starts].cumsum(),
        horizon or mdp.time_limit or 0,
        np.zeros(2, np.int64),
    )


@kernel
def _accumulate_rows(offsets: np.ndarray, probabilities: np.ndarray) -> None:
    for row in range(len(offsets) - 1):
        for position in range(offsets[row] + 1, offsets[row + 1]):
            probabilities[position] += probabilities[position - 1]


class GameEnvironment:
    """The MDP over a game's joint actions, with every player's reward."""

    def __init__(self, game: Game, objective: Objective) -> None:
        self._payoffs, self._joint = (
            game.payoffs,
            model_environment(game.mdp(game.players[0]), objective),
        )

    def begin_episode(self, rng: np.random.Generator) -> None:
        self._joint.begin_episode(rng)

    def current_state(self) -> int:
        return self._joint.current_state()

    def current_stage(self) -> int:
        return self._joint.current_stage()

    def take(self, action: int, rng: np.random.Generator) -> Transition:
        step = self._joint.take(action, rng)
        return step._replace(reward=self._payoffs[:, step.state, action])


class CohortEnvironment:
    """A subject who terminates leaves. The episode ends when all have, or at the horizon."""

    def __init__(self, mdp: ContinuousMDP, horizon: int) -> None:
        self._mdp, self._horizon = mdp, horizon

    def begin_episode(self, rng: np.random.Generator) -> None:
        self._states, self._stage = self._mdp.first_states(self._mdp.subjects, rng), 0

    def current_state(self) -> np.ndarray:
        return self._states

    def current_stage(self) -> int:
        return self._stage

    def take(self, actions: np.ndarray, rng: np.random.Generator) -> CohortStep:
        step = self._mdp.step(self._states, actions, rng)
        self._states, self._stage = step.next_states[~step.terminated], self._stage + 1
        reward = step.rewards.sum() / self._mdp.subjects
        return CohortStep(step, reward, not len(self._states), self._stage == self._horizon)
