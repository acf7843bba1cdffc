"""Rewards that an agent with continuous states adds to a draw, to explore or to keep safe."""

from dataclasses import dataclass

import numpy as np

from posterity.mdp.columns import ColumnSpace
from posterity.mdp.continuous import Simulator, endings_are_bad
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.conjugate import Moments
from posterity.posteriors.drawn import DrawnModel
from posterity.posteriors.endings import FlatRewards
from posterity.solvers.fitted_values import LONG

_SHAPING = 10.0  # the most that familiarity is worth at first, in steps' rewards


@dataclass(frozen=True, eq=False)
class Shaped:
    """A model whose rewards gain `weight` × how near the next state is to the data's centre."""

    model: DrawnModel
    centre: np.ndarray
    widths: np.ndarray
    weight: float

    @property
    def space(self) -> ColumnSpace:
        return self.model.space

    def first_states(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.model.first_states(count, rng)

    def step(
        self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> Trajectories:
        _, _, rewards, after, ends = self.model.step(states, actions, rng)
        distances = (self.space.with_indicators(after) - self.centre) / self.widths
        nearness = (1 / (1 + distances**2)).sum(axis=1) / len(self.centre)
        rewards = rewards + self.weight * nearness
        return Trajectories(self.space, states, actions, rewards, after, ends)


def shaped(model: DrawnModel, seen: Trajectories, steps: int, ahead: int) -> Simulator:
    """The model to plan in: the draw, with a bonus or a cost for staying near the data."""
    if not seen.size or not (weight := _shaping_weight(model, seen, steps, ahead)):
        return model
    moments = Moments.of(seen.space.with_indicators(seen.states))
    return Shaped(model, moments.mean, 2 * moments.scales(), weight)


def _shaping_weight(model: DrawnModel, seen: Trajectories, steps: int, ahead: int) -> float:
    """No draw holds an ending or a reward that is unlike all those seen, so draws cannot seek one.

    Where rewards have never depended on the state, only endings matter. If those are bad the agent
    keeps near its data, and otherwise it seeks what is far from them. That fades like 1/t. Other
    rewards are sought only in a long task, and only for its first few look-aheads.
    """
    flat, is_learned = FlatRewards.of(seen) if ahead > 1 else None, model.rewards is not None
    is_risky = endings_are_bad(seen, ahead)
    if flat is not None and (is_learned or not np.ptp(flat.by_action)):
        size = np.abs(flat.by_action).max() or abs(flat.at_ending) / ahead or float(is_learned)
        return (1 if is_risky else -1) * _SHAPING * size / (1 + steps / ahead)
    if is_learned and ahead >= LONG and not is_risky and seen.size < 5 * ahead:
        return -_SHAPING * seen.rewards.std() / 2 ** (seen.size / ahead)
    return 0.0
