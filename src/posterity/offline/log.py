"""Logged transitions between finite states, and an account of the rows that they came from."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from posterity.io.logs.reader import Dataset
from posterity.io.logs.reading import Account
from posterity.io.logs.rules import RewardRule
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.trajectories import Trajectories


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

    @classmethod
    def of(cls, data: Dataset) -> "Log":
        t = data.trajectories
        columns = t.subjects, t.episodes, t.steps, t.states, t.actions, t.rewards, t.outcomes
        return cls(t.space, *columns, t.probabilities, t.starts, data.account, data.reward_rule)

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


class ContinuousLog(NamedTuple):
    space: ColumnSpace
    transitions: Trajectories
    subject: np.ndarray
    episode: np.ndarray
    follows: np.ndarray
    account: Account

    @classmethod
    def of(cls, data: Dataset) -> "ContinuousLog":
        t = data.trajectories
        follows = (np.diff(t.episodes) == 0) & (np.diff(t.steps) == 1)
        follows &= (t.next_states[:-1] == t.states[1:]).all(axis=1)
        plain = Trajectories(t.space, *t)
        return cls(t.space, plain, t.subjects, t.episodes, np.append(False, follows), data.account)

    @property
    def firsts(self) -> np.ndarray:
        return np.flatnonzero(np.diff(self.episode, prepend=-1))
