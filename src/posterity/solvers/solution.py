"""What `solve` and `evaluate` return."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from posterity._core.errors import InputError, whole_number
from posterity._core.types import Columns, Label, Seed
from posterity.mdp.finite import MDP
from posterity.mdp.labels import Labels, as_list
from posterity.mdp.objectives import (
    AverageReward,
    Horizon,
    Objective,
    discount_of,
    horizon_of,
    objective_text,
)
from posterity.mdp.paths import long_run_distribution, simulated_paths
from posterity.mdp.spaces import AddedEnd
from posterity.report.notebook import Shown

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Evaluation(Shown):
    """The values of a policy, as `evaluate` returns them.

    Arrays are indexed by step t, state s and action a, after a leading axis if the model is a
    batch. If the model has costs, values, gains and Q-values are costs.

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
        step = whole_number("step", step, least=0, most=self._horizon or np.inf)
        return self._in_own_terms(self._planned[..., step if self._horizon else 0, :])

    @property
    def gains(self) -> np.ndarray | None:
        """`[s]`: the long-run reward per step from each state. Only for average reward."""
        is_average = isinstance(self.objective, AverageReward)
        return self._in_own_terms(self._planned[..., 1, :]) if is_average else None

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
        """`[s, a]`, or `[t, s, a]` for a horizon. 0 in a terminal state.

        An action that is not allowed has −∞ or, with costs, +∞.
        """
        staged = isinstance(self.objective, Horizon)
        later = self._planned[..., 1:, :] if staged else self._planned[..., :1, :]
        q = discount_of(self.objective) * _expected(self.mdp, later)
        q += self.mdp.mean_rewards[..., None, :, :]
        if self.gains is not None:
            q -= self._planned[..., 1:, :, None]
        q[..., ~self.mdp.allowed] = -np.inf
        q[..., self.mdp.terminal, :] = 0
        return self._in_own_terms(q if staged else q[..., 0, :, :])

    @property
    def _horizon(self) -> int:
        return horizon_of(self.objective)

    def _in_own_terms(self, rewards: np.ndarray) -> np.ndarray:
        return 0.0 - rewards if self.mdp.costs else rewards  # unlike −0, this is plain 0

    def _shown(self) -> list[Any]:
        if self.mdp.batch_size is not None:
            return []
        goal = objective_text(self.objective, self.mdp.costs)
        return [f"From the start: {self.value:.6g} ({goal})", *self._details()]

    def _details(self) -> list[Any]:
        import pandas as pd

        name = "bias" if self.gains is not None else "cost" if self.mdp.costs else "value"
        return [pd.DataFrame({"state": list(self.mdp.states), name: self.values})]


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

    error_bound: float = field(default=0.0, repr=False)
    """How far the values or gains, and the policy's own, may be from optimal. Unless `tolerance`
    ended the solve early it is 0, and they are exact up to rounding."""

    def action(self, state: Label, step: int = 0) -> Any:
        """The label of the best action in a state, after `step` steps. None if it is terminal."""
        index = self._one_model("action").states.find(state)
        return None if self.mdp.terminal[index] else self.mdp.actions[self._policy_at(step)[index]]

    def to_frame(self) -> "pd.DataFrame":
        """A row for each state, and under a horizon for each step, with its action and value.

        A state that is a tuple has a column for each part, named by the model's `components`.
        """
        import pandas as pd

        parts = _components(self._one_model("to_frame"))
        table = pd.DataFrame(self.columns(self._horizon or 1)).drop(columns="state")
        parts = pd.concat([parts] * (self._horizon or 1), ignore_index=True)
        parts = _named_apart(parts, [*table.columns, "step"] if self._horizon else table.columns)
        if self._horizon:
            parts.insert(0, "step", np.arange(self._horizon).repeat(len(parts) // self._horizon))
        return pd.concat([parts, table.infer_objects()], axis=1)

    def columns(self, steps: int) -> dict[str, np.ndarray]:
        """Each state, its action and its value, at each of the first `steps` steps."""
        mdp = self.mdp
        own = np.arange(len(mdp.states) - isinstance(mdp.states[-1], AddedEnd))
        choices = np.where(mdp.terminal, -1, np.atleast_2d(self.policy)[:steps])[:, own].ravel()
        columns = {"state": np.tile(mdp.states.take(own), steps)}
        columns["action"] = np.fromiter([*mdp.actions, None], object)[choices]
        values = np.concatenate([self.values_at(step)[own] for step in range(steps)])
        if self.gains is None:
            return columns | {"cost" if mdp.costs else "value": values}
        return columns | {"average_cost" if mdp.costs else "gain": self.gains[own], "bias": values}

    def plot(
        self, by: Columns | None = None, at: Mapping[str, Any] | None = None, step: int = 0
    ) -> "Figure":
        """Draw the policy and the values over one or two components of the state.

        Args:
            by: the components along the axes. By default, those that `at` does not fix.
            at: the values of the other components. By default, those of the start.
            step: under a horizon, the step whose policy is drawn.
        """
        from posterity.report.solutions import solution_figure

        mdp, parts = self._one_model("plot"), _components(self.mdp)
        at, names = dict(at or {}), Labels("component", list(parts.columns))
        shown = as_list(by) or [name for name in names if name not in at][:2]
        if not 0 < len({names.find(name) for name in shown}) == len(shown) <= 2:
            raise InputError(f"Plot by one or two of the components {names}.")
        first = parts.iloc[int(mdp.start.argmax())]
        fixed = {name: first[name] for name in names if name not in shown} | at
        kept = ~mdp.terminal[: len(parts)]
        for name, value in fixed.items():
            kept = kept & (parts[names[names.find(name)]] == value).to_numpy(bool, na_value=False)
        where = ", ".join(f"{name} = {value}" for name, value in fixed.items())
        if not kept.any():
            raise InputError(f"No state has {where}. Give at= the values of a state that exists.")
        rows = np.flatnonzero(kept)
        measure = "cost" if mdp.costs else "value"
        measure = measure if self.gains is None else f"relative {measure} (bias)"
        when = f"step {step}" if self._horizon else ""
        title = ", ".join(filter(None, [objective_text(self.objective, mdp.costs), where, when]))
        actions, values = self._policy_at(step)[rows], self.values_at(step)[rows]
        return solution_figure(parts.loc[rows, shown], actions, mdp.actions, values, measure, title)

    def stationary(self) -> np.ndarray:
        """`[s]`: the long-run share of time in each state under this policy, from the start.

        Where episodes end, it is the probability of ending in each terminal state.
        """
        if self._horizon:
            raise InputError(
                "With a horizon, episodes end, so there is no long run. Use simulate() to see "
                "which states are visited."
            )
        return long_run_distribution(self._one_model("stationary"), self.policy)

    def simulate(self, steps: int | None = None, paths: int = 1, rng: Seed = 0) -> "pd.DataFrame":
        """Follow the policy from the start, with a row for each step of each path.

        Args:
            steps: the most that a path takes; by default the horizon, the time limit, or 100.
            paths: how many.
            rng: a seed or a NumPy Generator.

        Returns:
            The columns of `simulate_log`, with one more for each component of a state that is a
            tuple.
        """
        mdp = self._one_model("simulate")
        steps = (self._horizon or mdp.time_limit or 100) if steps is None else steps
        steps = whole_number("steps", steps, most=self._horizon or np.inf)
        policy = np.atleast_2d(self.policy)[..., None] == np.arange(len(mdp.actions))
        table = simulated_paths(mdp, policy, paths, steps, rng)
        parts = _components(mdp).iloc[mdp.states.find_all(table["state"])].reset_index(drop=True)
        if list(parts.columns) == ["state"]:
            return table
        return table.join(_named_apart(parts, table.columns))

    def _one_model(self, method: str) -> MDP:
        if self.mdp.batch_size is not None:
            raise TypeError(
                f"{method} describes one model, and this is a batch. Solve mdp[k] alone, or read "
                "the arrays policy and values."
            )
        return self.mdp

    def _policy_at(self, step: int) -> np.ndarray:
        step = whole_number(
            "step", step, least=0, most=self._horizon - 1 if self._horizon else np.inf
        )
        return self.policy[step] if self._horizon else self.policy

    def to_dict(self) -> dict[str, Any]:
        """A single model's answer by label, as `posterity solve --json` prints it."""
        self._one_model("to_dict")
        policies = [self._labelled_policy(policy) for policy in np.atleast_2d(self.policy)]
        document = {
            "objective": objective_text(self.objective, self.mdp.costs),
            "value": float(self.value),
            "values": self._by_state(self.values.tolist()),
            "policy": policies[0],
        }
        if self.mdp.costs:
            document["costs"] = True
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

    def _details(self) -> list[Any]:
        import pandas as pd

        details: list[Any] = [pd.DataFrame(self.columns(steps=1)).infer_objects()]
        if self._horizon > 1:
            details.append("These are for the first step.")
        with contextlib.suppress(InputError):  # some states make no figure, and the table stands
            details.append(self.plot())
        return details


def _components(mdp: MDP) -> "pd.DataFrame":
    """A row for each of the user's states, and a column for each part. Others' parts are empty."""
    import pandas as pd

    states = mdp.states[: len(mdp.states) - isinstance(mdp.states[-1], AddedEnd)]
    if not isinstance(first := states[int(mdp.start.argmax())], tuple):
        return pd.DataFrame({(mdp.components or ["state"])[0]: list(states)})
    names = mdp.components or [f"state_{part}" for part in range(len(first))]
    if all(isinstance(state, tuple) and len(state) == len(first) for state in states):
        return pd.DataFrame(list(states), columns=list(names))
    blank = (None,) * len(first)  # for a state of another form, such as "done"
    rows = [s if isinstance(s, tuple) and len(s) == len(first) else blank for s in states]
    return pd.DataFrame(rows, columns=list(names)).convert_dtypes()


def _named_apart(parts: "pd.DataFrame", taken: Iterable[str]) -> "pd.DataFrame":
    """A component such as "time", whose name another column has, becomes "state_time"."""
    return parts.rename(columns={name: f"state_{name}" for name in taken})


def _expected(mdp: MDP, values: np.ndarray) -> np.ndarray:
    """From values `[..., k, s']`, their expectations `[..., k, s, a]`, with 0 × ∞ taken as 0."""
    columns = values.swapaxes(-1, -2)
    expected = mdp.matrix @ np.where(np.isfinite(columns), columns, 0)
    for infinity in (np.inf, -np.inf):
        if (columns == infinity).any():
            expected[mdp.matrix @ (columns == infinity).astype(float) > 0] = infinity
    return np.ascontiguousarray(expected.swapaxes(-1, -2)).reshape(*values.shape, -1)
