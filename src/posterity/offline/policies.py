"""Policies between the user's labels and an estimator's arrays, for states of any kind."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from posterity.io.logs.labels import binned, text_of
from posterity.io.logs.rules import is_table, stated_policy
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.continuous import chooser
from posterity.mdp.objectives import Horizon, horizon_of
from posterity.mdp.policies import policy_probabilities
from posterity.mdp.spaces import FiniteSpace
from posterity.offline.empirical import behaviour_policy, normalised, visit_counts
from posterity.offline.estimator import Estimator, Target

if TYPE_CHECKING:
    import pandas as pd

_BANDS = 6
_PRIORITIES = 10


def encode_policy(policy: Any, estimator: Estimator) -> Target:
    """A user's policy, as an estimator takes it. States that it omits keep the behaviour policy."""
    space = estimator.steps.space
    if isinstance(space, ColumnSpace):
        return chooser(space, policy)
    if not (isinstance(policy, Mapping) or callable(policy) or is_table(policy)):
        return policy_probabilities(policy, space, horizon_of(estimator.objective))
    stated = stated_policy(policy, estimator.data.reading, space)
    any_allowed = (space.actions[action] for action in space.allowed.argmax(axis=1))
    whole = policy_probabilities(dict(zip(space.states, any_allowed, strict=True)) | stated, space)
    is_stated = np.array([state in stated for state in space.states])
    return np.where(is_stated[:, None], whole, behaviour_policy(estimator.steps))


def decode_policy(estimator: Estimator) -> Any:
    """The learned policy, as `Fit.policy` gives it."""
    space = estimator.steps.space
    if isinstance(space, ColumnSpace):
        return estimator.policy
    return {
        state: {space.actions[at]: float(row[at]) for at in np.flatnonzero(row)}
        for state, row in zip(space.states, estimator.policy[0], strict=True)
        if row.any()
    }


def policy_table(estimator: Estimator, summary: "Summary") -> "pd.DataFrame":
    import pandas as pd

    steps = estimator.steps
    if isinstance(steps.space, ColumnSpace):
        labels = steps.space.labels
        return pd.DataFrame(steps.states, columns=list(steps.space.variables.columns)).assign(
            logged_action=labels[steps.actions], action=labels[_first_choices(estimator)]
        )
    is_staged = isinstance(estimator.objective, Horizon)
    rows = [
        {"step": step} | row if is_staged else row
        for step in range(len(summary.policy))
        for row in summary.support(step)
    ]
    return pd.DataFrame(rows).astype({"action_rows": "Int64"})


class Summary(NamedTuple):
    """The learned policy beside the log's counts: by state or, for measured states, by band."""

    space: FiniteSpace
    visits: np.ndarray  # [s, a]
    policy: np.ndarray  # [stage, s, a]; all 0 where there is nothing to recommend
    keeps_current: np.ndarray | None = None  # [stage, s]
    best_action: np.ndarray | None = None  # [s, a]
    notes: tuple[str, ...] = ()

    def by_label(self, probabilities: np.ndarray) -> dict[str, dict[str, float]]:
        states, actions = (list(map(text_of, x)) for x in (self.space.states, self.space.actions))
        labelled: dict[str, dict[str, float]] = {}
        for state, action in np.argwhere(probabilities).tolist():
            probability = float(probabilities[state, action])
            labelled.setdefault(states[state], {})[actions[action]] = probability
        return labelled

    def support(self, stage: int = 0) -> list[dict[str, Any]]:
        """A row for each action that the policy takes in each state, and for a state with none."""
        policy, state_rows = self.policy[stage], self.visits.sum(axis=1)
        best = None if stage else self.best_action
        listed = policy > 0
        listed[~listed.any(axis=1) & ~self.space.terminal, 0] = True
        rows = []
        for state, action in np.argwhere(listed).tolist():
            row: dict[str, Any] = {
                "state": text_of(self.space.states[state]),
                "action": None,
                "probability": None,
                "basis": "no data",
                "state_rows": int(state_rows[state]),
                "action_rows": None,
                "current_share": None,
                "chance_best": None,
            }
            if policy[state, action]:
                keeps = self.keeps_current is not None and self.keeps_current[stage, state]
                row |= {
                    "action": text_of(self.space.actions[action]),
                    "probability": float(policy[state, action]),
                    "basis": "current practice" if keeps else "learned",
                    "action_rows": int(self.visits[state, action]),
                    "current_share": float(self.visits[state, action] / max(state_rows[state], 1)),
                    "chance_best": None if best is None else float(best[state, action]),
                }
            rows.append(row)
        return rows

    def priorities(self, uncertainty: np.ndarray | None) -> list[dict[str, Any]]:
        """The most uncertain states, each with the allowed action that it has tried least."""
        if uncertainty is None:
            return []
        least = np.where(self.space.allowed, self.visits, np.inf).argmin(axis=1)
        return [
            {
                "state": text_of(self.space.states[state]),
                "share": float(uncertainty[state]),
                "rows": int(self.visits[state].sum()),
                "least_tried": text_of(self.space.actions[least[state]]),
                "least_tried_rows": int(self.visits[state, least[state]]),
            }
            for state in np.argsort(-uncertainty.round(12), kind="stable")[:_PRIORITIES]
            if uncertainty[state] >= 0.001
        ]


def summarise(estimator: Estimator, best_action: np.ndarray | str) -> Summary:
    space = estimator.steps.space
    if isinstance(space, ColumnSpace):
        return _in_bands(estimator)
    visits, notes = visit_counts(estimator.steps), []
    if barred := int(visits[~space.allowed].sum()):
        notes.append(
            f"{barred:,} rows took an action that is not allowed. They count as current practice, "
            "but the learned policy never takes one."
        )
    best = None if isinstance(best_action, str) else best_action
    return Summary(space, visits, estimator.policy, estimator.keeps_current, best, tuple(notes))


def _in_bands(estimator: Estimator) -> Summary:
    """Bands of the variable that best tells the policy's choices apart."""
    steps, choices = estimator.steps, _first_choices(estimator)
    actions, candidates = steps.space.actions, []
    for column, name in enumerate(steps.space.variables.names):
        labels, (band,) = binned(name, [steps.states[:, column]], _BANDS)
        chosen, visits = np.zeros((2, len(labels), len(actions)))
        np.add.at(chosen, (band, choices), 1)
        np.add.at(visits, (band, steps.actions), 1)
        purity = (chosen * normalised(chosen)).sum()
        candidates.append((purity, [f"{name} {label}" for label in labels], chosen, visits))
    _, labels, chosen, visits = max(candidates, key=lambda candidate: candidate[0])
    commonest = np.eye(len(actions))[chosen.argmax(axis=1)] * chosen.any(axis=1, keepdims=True)
    note = (
        "The policy depends on the whole state: a band shows only its commonest action there. "
        "policy.csv has its action in every logged state."
        + (" Both are for the first step." if horizon_of(estimator.objective) > 1 else "")
    )
    return Summary(FiniteSpace.of(labels, actions), visits, commonest[None], notes=(note,))


def _first_choices(estimator: Estimator) -> np.ndarray:
    """The learned policy's action in each logged state, were it the first of an episode."""
    from posterity.posteriors.regression import CHUNK

    states = estimator.steps.states
    chunks = (states[at : at + CHUNK] for at in range(0, len(states), CHUNK))
    return np.concatenate([estimator.policy.choose(chunk, 0) for chunk in chunks])
