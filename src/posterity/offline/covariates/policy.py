"""The policy that is handed over: it acts on new rows, stores itself, and can be summed up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from posterity.mdp.columns import ColumnSpace
from posterity.mdp.continuous import Policy
from posterity.offline.covariates.features import Episodes, expand
from posterity.offline.covariates.learning import LearnedPolicy, greedy
from posterity.offline.covariates.panel import allowed_by_design
from posterity.offline.rules import Column, Tree, grow_tree

_CHUNK = 50_000  # rows whose features are held at once
_SURE = 0.99


@dataclass(frozen=True)
class HistoryPolicy:
    """A learned policy, held to what the design of the log permits.

    Attributes:
        offered: as for `Panel`.
        has_choice: it gives 0 in states where the log had a choice, and −1 where it never had.
    """

    learned: LearnedPolicy
    offered: np.ndarray
    has_choice: Tree

    def choose(self, rows: Episodes, available: np.ndarray) -> np.ndarray:
        """An action for each row, or −1 to leave it to current practice."""
        # As in the log, a step with no choice and no action counts as the first action.
        is_forced = (rows.actions < 0) & (~available | ~np.isnan(rows.rewards))
        columns = self.learned.columns(rows._replace(actions=np.where(is_forced, 0, rows.actions)))
        available = available & (self.has_choice.choose(columns) == 0)
        chosen = np.where(available, rows.actions, -1)
        allowed = allowed_by_design(self.offered, rows.steps, rows.first, chosen)
        allowed &= available[:, None]
        actions = np.empty(len(allowed), int)
        for part in (slice(at, at + _CHUNK) for at in range(0, len(allowed), _CHUNK)):
            some = [column[part] for column in columns]
            features = expand(self.learned.basis, some, len(some[0]))
            actions[part] = self.learned.choose(features, allowed[part])
        return actions

    def to_data(self) -> dict[str, Any]:
        return self.learned.to_data() | {
            "offered": self.offered.astype(int).tolist(),
            "has_choice": self.has_choice.to_data(),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "HistoryPolicy":
        offered, has_choice = np.array(data["offered"], bool), Tree.from_data(data["has_choice"])
        return cls(LearnedPolicy.from_data(data), offered, has_choice)


class StatePolicy(Policy):
    """The policy for subjects with no earlier rows. It gives None for current practice."""

    def __init__(self, space: ColumnSpace, policy: HistoryPolicy) -> None:
        self.space, self.with_history = space, policy

    def choose(self, states: np.ndarray, stage: int) -> np.ndarray:
        ones = np.ones(len(states), int)
        rows = Episodes(states, -ones, np.nan * ones, stage * ones, ones > 0)
        return self.with_history.choose(rows, ones > 0)

    def __call__(self, state: Any, stage: int = 0) -> Any:
        chosen = self.choose(self.space.encode_choice(state), stage)
        labels = np.fromiter([*self.space.actions, None], object)
        return labels[chosen[0]] if self.space.is_one_state(state) else labels[chosen]


def where_choices_were(
    columns: Sequence[np.ndarray], kinds: Sequence[Column], available: np.ndarray
) -> Tree:
    """A tree for `has_choice`, if the columns tell the rows with no choice from the others."""
    tree = grow_tree(columns, kinds, 1.0 * np.column_stack([available, ~available]))
    agrees = (tree.choose(columns) == 0) == available
    sides = [agrees[rows].mean() for rows in (available, ~available) if rows.any()]
    return tree if min(sides) >= _SURE else Tree(0)


def distil(
    policy: LearnedPolicy,
    columns: Sequence[np.ndarray],
    kinds: Sequence[Column],
    allowed: np.ndarray,
) -> Tree:
    """A tree that loses little of the fitted advantages, which are far less noisy than rewards."""
    if not len(allowed):
        return Tree()
    features = expand(policy.basis, columns, len(allowed))
    options, advantages = policy.options(features, allowed), policy.advantages(features)
    average = (advantages * options).sum(axis=1) / options.sum(axis=1).clip(1)
    gains = (advantages - average[:, None]) * options
    # An action that the log has not tried in a state counts there as a clear loss.
    typical = gains.max(axis=1).mean()
    gains -= (allowed & ~options) * 2 * typical + ~allowed * typical / 10
    gains = np.column_stack([gains, np.zeros(len(gains))])
    return grow_tree(columns, kinds, gains)


def importance(
    policy: LearnedPolicy, columns: Sequence[np.ndarray], allowed: np.ndarray
) -> np.ndarray:
    """`[column]`: the fitted advantage that is lost if the column is shuffled (Breiman 2001)."""
    features = expand(policy.basis, columns, len(allowed))
    options, advantages = policy.options(features, allowed), policy.advantages(features)
    index, best = np.arange(len(options)), greedy(advantages, options)
    order = np.random.default_rng(0).permutation(len(index))
    source, losses = np.array([feature.column for feature in policy.basis]), np.zeros(len(columns))
    for column in range(len(columns)):
        shuffled = features.copy()
        shuffled[source == column] = features[source == column][:, order]
        chosen = greedy(policy.advantages(shuffled), options)
        losses[column] = (advantages[index, best] - advantages[index, chosen]).sum()
    return losses
