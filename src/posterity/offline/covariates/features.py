"""Features of a row: summaries of its episode so far, and a basis for its columns.

Both are plain data, so that a saved policy can rebuild the features of new rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from posterity.offline.covariates.panel import Panel, accumulate, previous, training_rows
from posterity.offline.rules import STEP, Column

MOST_LEVELS = 40  # the commonest categories of a column get an indicator each
LEAST_FOLLOW_UP = 4  # earlier steps
ACTION_DECAY = 0.7  # of the weight that an earlier action has among the recent ones

Kind = Literal["constant", "linear", "level", "missing", "above", "below", "step", "hinge"]


class Feature(NamedTuple):
    """A function of one column. Missing values take `fill`, and outliers are held to the bounds."""

    kind: Kind
    column: int = -1
    knot: float = 0.0  # the centre, category or threshold
    scale: float = 1.0
    fill: float = 0.0
    low: float = 0.0
    high: float = 0.0


def make_basis(columns: Sequence[np.ndarray], levels: Sequence[int]) -> list[Feature]:
    """A constant, indicators of categories, and lines, steps and hinges in each number.

    The basis looks at no outcome, so all folds can share it.
    """
    basis = [Feature("constant")]
    for j, (column, count) in enumerate(zip(columns, levels, strict=True)):
        seen = column[np.isfinite(column)]
        if 0 < len(seen) < len(column):
            basis.append(Feature("missing", j))
        if len(seen) == 0 or seen.min() == seen.max():
            continue
        if count or ((seen == seen.min()) | (seen == seen.max())).all():
            values, sizes = np.unique(seen, return_counts=True)
            common = np.sort(values[np.argsort(-sizes, kind="stable")[:MOST_LEVELS]])
            basis += [Feature("level", j, float(value)) for value in common]
            continue
        ordered = np.sort(seen)
        shares = np.array([0.002, 1 / 5, 1 / 3, 1 / 2, 2 / 3, 4 / 5, 0.998])
        low, *knots, high = ordered[(shares * len(seen)).astype(int)].tolist()
        if low == high:
            low, high = float(ordered[0]), float(ordered[-1])
        held = np.clip(seen, low, high)
        line = Feature("linear", j, float(held.mean()), float(held.std()), knots[2], low, high)
        basis.append(line)
        wanted: list[tuple[Kind, float]] = [("above", knots[2]), ("below", knots[2])]
        wanted += [("step", k) for k in sorted({knots[1], knots[3]} - {knots[2]})]
        wanted += [("hinge", k) for k in sorted({knots[0], knots[2], knots[4]} - {low})]
        basis += [line._replace(kind=kind, knot=knot) for kind, knot in wanted if knot < high]
    return basis


def expand(basis: Sequence[Feature], columns: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """The basis at each row, as [feature, row]. An unknown category has no indicator."""
    out = np.empty((len(basis), rows), np.float32)
    held, held_for = np.empty(0), -1
    for values, feature in zip(out, basis, strict=True):
        if feature.kind == "constant":
            values[:] = 1
        elif feature.kind == "missing":
            values[:] = ~np.isfinite(columns[feature.column])
        elif feature.kind == "level":
            values[:] = columns[feature.column] == feature.knot
        else:
            if held_for != feature.column:
                column, held_for = columns[feature.column], feature.column
                held = np.where(np.isfinite(column), column, feature.fill)
                held = held.clip(feature.low, feature.high)
            if feature.kind == "linear":
                values[:] = (held - feature.knot) / feature.scale
            elif feature.kind == "hinge":
                # Each hinge faces the nearer tail, which keeps it distinct from the line.
                side = 1 if feature.knot >= feature.fill else -1
                values[:] = np.maximum(side * (held - feature.knot), 0) / feature.scale
            else:
                values[:] = (held > feature.knot) != (feature.kind == "below")
    return out


def of_kind(basis: Sequence[Feature], *kinds: Kind) -> np.ndarray:
    return np.array([feature.kind in kinds for feature in basis])


MAIN: tuple[Kind, ...] = ("linear", "level", "missing")  # the terms of an ordinary linear model


class Episodes(NamedTuple):
    """Rows in order. An action that is not known is −1, and a reward NaN."""

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    steps: np.ndarray
    first: np.ndarray  # whether the row starts an episode


@dataclass(frozen=True)
class History:
    """Summaries of an episode's earlier rows.

    The subject's level is the mean of earlier rewards, less what the state and the action explain.
    A raw mean would confuse a subject who does well with one who has been treated well.
    """

    basis: list[Feature]
    state_effects: np.ndarray  # [feature]
    action_effects: np.ndarray  # [action]
    timed: bool  # whether the step is a column, as it is under a horizon

    def kinds(self, actions: Sequence[Any], costs: bool) -> list[Column]:
        """What the columns are, given the labels of the actions. Costs are held negated."""
        last, usual = "last reward", "subject's usual reward"
        if costs:
            last, usual = "-(last cost)", "-(subject's usual cost)"
        recent = [Column(f"recent use of {action}") for action in list(actions)[1:]]
        past = [Column("last action", list(actions)), Column(last), *recent]
        return [*past, *[STEP] * self.timed, Column(usual)]

    @property
    def levels(self) -> list[int]:
        return [len(self.action_effects)] + [0] * (len(self.action_effects) + self.timed + 1)

    def columns(self, rows: Episodes) -> list[np.ndarray]:
        """One array `[row]` for each of `kinds`. Only earlier actions and rewards are read."""
        states, actions, rewards, steps, first = rows
        taken = actions == np.arange(1, len(self.action_effects))[:, None]
        recent = accumulate((1 - ACTION_DECAY) * taken, ACTION_DECAY * ~first)
        explained = self.state_effects @ expand(self.basis, [*states.T, steps], len(steps))
        residuals = np.where(actions < 0, np.nan, rewards - self.action_effects[actions])
        return [
            np.where(first | (np.roll(actions, 1) < 0), np.nan, np.roll(actions, 1)),
            np.where(first, np.nan, np.roll(rewards, 1)),
            *previous(recent, first),
            *[steps.astype(float)] * self.timed,
            running_mean(residuals - explained, first),
        ]

    def to_data(self) -> dict[str, Any]:
        return {
            "basis": [feature._asdict() for feature in self.basis],
            "state_effects": self.state_effects.tolist(),
            "action_effects": self.action_effects.tolist(),
            "timed": self.timed,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "History":
        basis = [Feature(**feature) for feature in data["basis"]]
        effects = np.array(data["state_effects"]), np.array(data["action_effects"])
        return cls(basis, *effects, data["timed"])


def running_mean(values: np.ndarray, first: np.ndarray) -> np.ndarray:
    """The mean of an episode's earlier values, shrunk by counting one more value of 0."""
    seen = np.isfinite(values)
    total, count = previous(accumulate(np.stack([np.where(seen, values, 0), seen]), ~first), first)
    return total / (count + 1)


def fit_history(panel: Panel) -> History:
    """Estimate what states and actions add to a reward, given the subject's earlier rewards."""
    timed = panel.horizon is not None
    columns = [*panel.states.T, *[panel.steps] * timed]
    levels = [*panel.levels, *[0] * timed]
    basis = [f for f in make_basis(columns, levels) if f.kind in ("constant", *MAIN)]
    taken = panel.actions == np.arange(panel.action_count)[:, None]
    centred = np.where(panel.weights > 0, panel.rewards, np.nan)
    centred = (centred - np.nanmean(centred)) / (np.nanstd(centred) or 1.0)
    past = [running_mean(x, panel.first) for x in (centred, *(taken[1:].T - taken[1:].mean(1)).T)]
    rows = training_rows(panel, panel.weights > 0)
    lines = expand(basis, [column[rows] for column in columns], len(rows))
    x = np.vstack([lines, taken[:, rows], np.array(past)[:, rows]])
    ridge = np.diag(np.r_[1e-9, np.ones(len(x) - 1)])
    effects = np.linalg.solve(x @ x.T + ridge, x @ panel.rewards[rows])
    by_state, by_action, _ = np.split(effects, [len(basis), len(basis) + len(taken)])
    return History(basis, by_state, by_action, timed)


@dataclass(frozen=True)
class Design:
    """The columns of a panel and their basis, with the part that each model may see.

    The policy sees the state and the history. The value function sees those and `adjust`, but not
    the subject's level, which no action changes. Propensities see all that, and raw past rewards.
    """

    columns: list[np.ndarray]
    levels: list[int]
    basis: list[Feature]
    values: np.ndarray  # [feature, row]
    history: History | None
    policy_columns: int  # the policy sees this many columns, from the first
    value_columns: list[int]

    @property
    def policy_basis(self) -> list[Feature]:
        """The features that a policy may use. They come first in the basis."""
        return [feature for feature in self.basis if feature.column < self.policy_columns]

    def at(self, features: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """`[feature, row]`, with no copy of the other features or rows."""
        out = np.empty((len(features), len(rows)), np.float32)
        for values, feature in zip(out, features, strict=True):
            self.values[feature].take(rows, out=values, mode="clip")
        return out

    def within(self, columns: Sequence[int]) -> np.ndarray:
        """The indices of the constant and of the features of these columns."""
        return np.flatnonzero([f.column < 0 or f.column in columns for f in self.basis])


def _shows_history(panel: Panel) -> bool:
    """Whether the log can show what a history is worth.

    Without a horizon, a short follow-up ends in histories that are longer than any it goes on from.
    """
    is_last = np.roll(panel.first, -1)
    if panel.horizon or not (is_last & (panel.weights == 0)).any():
        return panel.sequential
    return bool(panel.steps[~is_last].max(initial=0) >= LEAST_FOLLOW_UP)


def make_design(panel: Panel) -> Design:
    columns, levels = [*panel.states.T], [*panel.levels]
    history = fit_history(panel) if _shows_history(panel) else None
    rewards = panel.outcomes
    if history is not None:
        rows = Episodes(panel.states, panel.actions, rewards, panel.steps, panel.first)
        columns += history.columns(rows)
        levels += history.levels
    seen = len(columns)
    columns += [one.values for one in panel.adjust]
    levels += [len(one.levels or ()) for one in panel.adjust]
    value_columns = [j for j in range(len(columns)) if history is None or j != seen - 1]
    if history is not None and panel.probabilities is None:
        columns.append(running_mean(rewards - np.nanmean(rewards), panel.first))
        levels.append(0)
    basis = make_basis(columns, levels)
    values = expand(basis, columns, len(panel))
    return Design(columns, levels, basis, values, history, seen, value_columns)
