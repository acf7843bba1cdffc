"""What `solve` and `evaluate` return."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from posterity.mdp.finite import MDP
from posterity.mdp.objectives import AverageReward, Horizon, Objective, discount_of
from posterity.mdp.spaces import AddedEnd


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The values of a policy, as `evaluate` returns them.

    Arrays are indexed by step t, state s and action a, after a leading axis if the model is a
    batch.

    Attributes:
        mdp, objective: what the policy is judged in, and by.
    """

    mdp: MDP
    objective: Objective
    _planned: np.ndarray = field(repr=False)  # the planner's `values`

    @property
    def values(self) -> np.ndarray:
        """`[s]`: at the first step for a horizon, and the bias for average reward."""
        return self.values_at(0)

    def values_at(self, step: int) -> np.ndarray:
        """`[s]`: the values of what is left after `step` steps. They change only with a horizon."""
        return self._planned[..., step if isinstance(self.objective, Horizon) else 0, :]

    @property
    def gains(self) -> np.ndarray | None:
        """`[s]`: the long-run reward per step from each state. Only for average reward."""
        return self._planned[..., 1, :] if isinstance(self.objective, AverageReward) else None

    @property
    def gain(self) -> float | np.ndarray | None:
        """The long-run reward per step from the start. Only for average reward."""
        return None if self.gains is None else self.value

    @property
    def value(self) -> Any:
        """The objective from the start: one number for each model."""
        by_state = self.values if self.gains is None else self.gains
        starts = self.mdp.start > 0
        return by_state[..., starts] @ self.mdp.start[starts]

    @cached_property
    def q(self) -> np.ndarray:
        """`[s, a]`, or `[t, s, a]` for a horizon. −∞ if not allowed, and 0 in a terminal state."""
        staged = isinstance(self.objective, Horizon)
        later = self._planned[..., 1:, :] if staged else self._planned[..., :1, :]
        q = discount_of(self.objective) * _expected(self.mdp, later)
        q += self.mdp.mean_rewards[..., None, :, :]
        if self.gains is not None:
            q -= self.gains[..., None, :, None]
        q[..., ~self.mdp.allowed] = -np.inf
        q[..., self.mdp.terminal, :] = 0
        return q if staged else q[..., 0, :, :]


@dataclass(frozen=True, eq=False)
class Solution(Evaluation):
    """An optimal policy and its values, as `solve` returns them.

    Example:
        >>> import posterity as po
        >>> solution = po.solve(po.riverswim(), po.AverageReward())
        >>> solution.policy.tolist(), round(float(solution.gain), 4)
        ([1, 1, 1, 1, 1, 1], 0.4286)
    """

    policy: np.ndarray = field(repr=False)
    """Action indices `[s]`, or `[t, s]` for a horizon. 0 in a terminal state."""

    def to_dict(self) -> dict[str, Any]:
        """A single model's answer by label, as `posterity solve --json` prints it."""
        if self.mdp.batch_size is not None:
            raise TypeError("to_dict describes one model. Solve mdp[k], or use the arrays.")
        policies = [self._labelled_policy(policy) for policy in np.atleast_2d(self.policy)]
        document = {
            "objective": str(self.objective),
            "value": float(self.value),
            "values": self._by_state(self.values.tolist()),
            "policy": policies[0],
        }
        if isinstance(self.objective, Horizon):
            document["policy_by_step"] = policies
        if self.gains is not None:
            document |= {"gain": document["value"], "gains": self._by_state(self.gains.tolist())}
        return document

    def _by_state(self, entries: list[Any]) -> dict[Any, Any]:
        return {
            state: entry
            for state, entry in zip(self.mdp.states, entries, strict=True)
            if entry is not None and not isinstance(state, AddedEnd)
        }

    def _labelled_policy(self, policy: np.ndarray) -> dict[Any, Any]:
        choices = zip(policy.tolist(), self.mdp.terminal.tolist(), strict=True)
        return self._by_state([None if ends else self.mdp.actions[at] for at, ends in choices])


def _expected(mdp: MDP, values: np.ndarray) -> np.ndarray:
    """From values `[..., k, s']`, their expectations `[..., k, s, a]`, with 0 × ∞ taken as 0."""
    columns = values.swapaxes(-1, -2)
    expected = mdp.matrix @ np.where(np.isfinite(columns), columns, 0)
    for infinity in (np.inf, -np.inf):
        if (columns == infinity).any():
            expected[mdp.matrix @ (columns == infinity).astype(float) > 0] = infinity
    return np.ascontiguousarray(expected.swapaxes(-1, -2)).reshape(*values.shape, -1)
