"""Logged transitions between finite states, and an account of the rows that they came from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from posterity.mdp.spaces import FiniteSpace


@dataclass
class Account:
    """What became of a table's rows: each is used, or counted under one reason."""

    rows: int
    unused: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def set_aside(self, usable: np.ndarray, faulty: np.ndarray, reason: str) -> np.ndarray:
        """Count the usable rows that are faulty, and return the mask of the rest."""
        if count := np.count_nonzero(usable & faulty):
            self.unused[reason] = self.unused.get(reason, 0) + int(count)
        return usable & ~faulty

    def to_dict(self) -> dict[str, Any]:
        used = self.rows - sum(self.unused.values())
        return {"read": self.rows, "used": used, "unused": dict(self.unused)}


class RewardRule(NamedTuple):
    """Rewards that the user states apart from the log."""

    reward: Callable[[int, int, int], float]  # of a state, action and outcome, each an index
    needs_outcome: bool


@dataclass(frozen=True, eq=False)
class Log:
    """Columns of indices and numbers, with a row for each transition, by subject and then time.

    `outcome` is the next state or, if the episode ended in no terminal state, one more index: S.
    The log may hold actions that the layout does not allow, since they were still practice.
    """

    space: FiniteSpace
    subject: np.ndarray
    episode: np.ndarray  # an index into `starts`
    step: np.ndarray  # the rows of its episode before it, used or not
    state: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    outcome: np.ndarray
    probability: np.ndarray | None  # with which the action was chosen
    starts: np.ndarray  # the first state of each episode
    account: Account
    reward_rule: RewardRule | None = None

    def __len__(self) -> int:
        return len(self.state)

    @cached_property
    def pair(self) -> np.ndarray:
        return self.state * len(self.space.actions) + self.action

    @cached_property
    def visits(self) -> np.ndarray:
        """`[s, a]`: how often each pair was tried."""
        return np.bincount(self.pair, minlength=self.space.allowed.size).reshape(self.space.shape)

    @cached_property
    def practice(self) -> np.ndarray:
        """`[s, a]`: each action's share of a state's rows. All 0 for a state never left."""
        return self.visits / np.maximum(self.visits.sum(axis=1, keepdims=True), 1)

    @cached_property
    def start(self) -> np.ndarray:
        """`[s]`: the share of episodes that began in each state."""
        return np.bincount(self.starts, minlength=len(self.space.states)) / len(self.starts)

    @cached_property
    def ends(self) -> np.ndarray:
        """Whether each row ended its episode."""
        return np.append(self.space.terminal, True)[self.outcome]

    @cached_property
    def weight(self) -> np.ndarray:
        """Inverse probabilities of the actions, scaled to a mean of 1 within each pair."""
        if self.probability is None:
            return np.broadcast_to(1.0, len(self))
        inverse = 1 / self.probability
        return inverse * self.visits.ravel()[self.pair] / np.bincount(self.pair, inverse)[self.pair]

    def __repr__(self) -> str:
        states, actions = self.space.shape
        return f"Log({len(self):,} transitions, {states:,} states, {actions:,} actions)"
