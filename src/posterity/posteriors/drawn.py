"""One continuous MDP from a posterior, as a simulator."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from posterity.mdp.columns import ColumnSpace
from posterity.mdp.continuous import Normal, known_endings, known_rewards, pick
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.conjugate import Fitted, Moments, Regression
from posterity.posteriors.endings import Endings, FlatRewards

_MOST_INPUTS = 20_000
_ROWS_FOR_ANGLES = 500
_ROUNDING = 1e-6  # of single precision


class Basis(Protocol):
    @property
    def features(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray]: ...

    def regression(self, moments: Moments) -> Regression | None:
        """None while the data are too few to give it a scale."""


class Function(NamedTuple):
    basis: Basis
    fitted: Fitted

    def __call__(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self.fitted(self.basis.features(states, actions))


@dataclass(frozen=True, eq=False, repr=False)
class DrawnModel:
    """A simulator. What it does not hold as a function, it takes from the task as known."""

    task: Task[ColumnSpace]
    dynamics: Function
    on_increments: bool
    rewards: Function | FlatRewards | None
    endings: Endings | None
    inputs: np.ndarray  # equally likely rows
    starts: np.ndarray
    limits: np.ndarray  # [low or high, variable]: what stops an unstable draw from exploding
    categories: Function | None = None  # the expected changes in their indicators
    angles: tuple[tuple[int, int], ...] = ()  # pairs of variables that are a cosine and a sine
    shocks: Callable[..., np.ndarray] | None = None  # noise of another shape than the normal

    @property
    def space(self) -> ColumnSpace:
        return self.task.space

    def first_states(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return pick(self.starts, count, rng)

    def normal(self, states: np.ndarray, actions: np.ndarray) -> Normal:
        noise = self.dynamics.fitted.noise
        return Normal(self._means(states, actions), noise @ noise.T)

    def step(
        self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> Trajectories:
        task, space = self.task, self.space
        next_states = space.advance(states, actions, self._next_values(states, actions, rng))
        if self.endings is None:
            ends = known_endings(task.terminal, next_states)
        else:
            ends = rng.random(len(states)) < self.endings.probabilities(
                states, actions, next_states
            )
        if self.rewards is None:
            assert task.rewards is not None
            rewards = known_rewards(task.rewards, space, states, actions, next_states)
        elif isinstance(self.rewards, FlatRewards):
            rewards = self.rewards(actions, ends)
        else:
            rewards = self.rewards(states, actions)[:, 0].clip(*task.given_range or (None, np.inf))
        return Trajectories(space, states, actions, rewards, next_states, ends)

    def _means(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        means = self.dynamics(states, actions)
        return means + states[:, self.space.outputs] if self.on_increments else means

    def _next_values(
        self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        space, means = self.space, self._means(states, actions)
        values = np.empty((len(space.is_input), len(states)))  # by variable, which is quicker
        noise = self.dynamics.fitted.noise
        if self.shocks is None:
            values[space.outputs] = (means + np.dot(rng.standard_normal(means.shape), noise.T)).T
        else:
            values[space.outputs] = (means + self.shocks(states, actions, noise, rng)).T
        rows = (rng.random(len(states)) * len(self.inputs)).astype(int)
        if len(space.inputs):
            values[space.inputs] = self.inputs.take(rows, axis=0).T
        if self.categories is not None:
            chances = (indicators(space, states) + self.categories(states, actions)).clip(0, 1)
            for at in space.categorical_outputs:
                count = len(space.levels[at])
                totals, chances = list(itertools.accumulate(chances.T[:count])), chances[:, count:]
                values[at] = (totals < rng.random(len(states)) * totals[-1]).sum(axis=0)
        for cosine, sine in self.angles:
            radii = np.hypot(values[cosine], values[sine]) + 1e-300
            values[cosine] /= radii
            values[sine] /= radii
        low, high = self.limits[:, :, None]
        return np.minimum(np.maximum(values, low, out=values), high, out=values).T

    def __repr__(self) -> str:
        return f"DrawnModel({', '.join(self.space.variables.names)})"


def angles_in(seen: Trajectories[ColumnSpace], extremes: np.ndarray) -> tuple[tuple[int, int], ...]:
    """The pairs of outputs whose squares have always summed to 1.

    Off their circle there are no data, so a model that drifted there could do anything.
    """
    outputs = seen.space.outputs
    outputs = outputs[(np.abs(extremes[:, outputs]) < 1 + _ROUNDING).all(axis=0)]
    if len(outputs) < 2 or seen.size < 2:
        return ()
    squares = seen.states[:: seen.size // _ROWS_FOR_ANGLES + 1, outputs] ** 2
    within = np.flatnonzero(np.any(squares % 1, axis=0))  # two indicators also sum to 1
    return tuple(
        (outputs[one], outputs[other])
        for one, other in itertools.combinations(within, 2)
        if np.abs(squares[:, one] + squares[:, other] - 1).max() < _ROUNDING
    )


def indicators(space: ColumnSpace, states: np.ndarray) -> np.ndarray:
    """Of each label of each category that follows the dynamics."""
    own = [
        states[:, at] == k for at in space.categorical_outputs for k in range(len(space.levels[at]))
    ]
    return np.array(own, float).T


def sorted_inputs(space: ColumnSpace, states: np.ndarray) -> np.ndarray:
    """Those of `states`, in order, so that common random numbers pick alike in every draw."""
    if not len(space.inputs):
        return np.empty((1, 0))
    rows = states[:: -(-len(states) // _MOST_INPUTS), space.inputs]
    return rows.take(np.argsort(rows[:, 0]), axis=0)
