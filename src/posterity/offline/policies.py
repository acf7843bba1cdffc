"""Policies between the user's labels and an estimator's arrays, for states of any kind."""

import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import special

from posterity._core.errors import InputError
from posterity.io.logs.covariates import CovariateLog
from posterity.io.logs.labels import Finder, binned, key_of, text_of
from posterity.io.logs.reader import Dataset
from posterity.io.logs.rules import is_table, stated_policy, stated_shares
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.continuous import Policy, chooser, chosen_actions
from posterity.mdp.labels import Labels
from posterity.mdp.objectives import Horizon, horizon_of
from posterity.mdp.policies import policy_probabilities
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.trajectories import Trajectories
from posterity.offline.empirical import behaviour_policy, normalised, ratio, visit_counts
from posterity.offline.estimator import Estimator, Target
from posterity.offline.plans import choose_by_stage
from posterity.offline.sequences import WithLastAction, as_read

if TYPE_CHECKING:
    import pandas as pd

_BANDS = 6
_ROWS_TO_TEST = 5  # for each state and action
_MOST_TESTED = 100_000
_PRIORITIES = 10


def named_action(side: Any, actions: Labels) -> int | None:
    """The action that a user named, or None if they gave a policy or the file of one."""
    if not isinstance(side, str | numbers.Number | np.generic | tuple):
        return None
    finder = Finder(actions)
    is_policy = isinstance(side, tuple) or (isinstance(side, str) and Path(side).suffix)
    return finder.get(side) if is_policy else finder.find(side)


def constant_policy(action: int, data: Dataset) -> Target:
    space = data.trajectories.space
    if isinstance(space, ColumnSpace):
        return lambda states, _: np.full(len(states), action)
    always = np.arange(len(space.actions)) == action
    return np.where(space.allowed[:, action, None], always, behaviour_policy(data))[None]


def encode_policy(policy: Any, estimator: Estimator) -> Target:
    """A user's policy, as an estimator takes it. States that it omits keep the behaviour policy."""
    data = estimator.data
    space = as_read(data).trajectories.space
    if isinstance(data, CovariateLog):
        return _actions_by_row(policy, data)
    if isinstance(space, ColumnSpace):
        return chooser(space, policy)
    states = data.plain_states if isinstance(data, WithLastAction) else slice(None)
    if not (isinstance(policy, Mapping) or callable(policy) or is_table(policy)):
        return policy_probabilities(policy, space, horizon_of(estimator.objective))[:, states]
    if isinstance(policy, Mapping) and None in map(Finder(space.states).get, policy):
        space, states = data.trajectories.space, slice(None)  # it may name the last action too
    stated = stated_policy(policy, data.reading, space)
    any_allowed = (space.actions[action] for action in space.allowed.argmax(axis=1))
    whole = policy_probabilities(dict(zip(space.states, any_allowed, strict=True)) | stated, space)
    is_stated = np.array([state in stated for state in space.states])
    return np.where(is_stated[states, None], whole[:, states], behaviour_policy(data))


def _actions_by_row(policy: Any, data: CovariateLog) -> np.ndarray:
    """From a function of a frame of states and steps, or from a dict or a table of states."""
    import pandas as pd

    rows, space = data.rows, data.rows.space
    assert rows.steps is not None
    if isinstance(policy, Policy):
        choose, chosen = chooser(space, policy), np.empty(rows.size, int)
        for step in np.unique(rows.steps).tolist():
            chosen[rows.steps == step] = choose(rows.states[rows.steps == step], step)
        return chosen
    frame = state_frame(rows)
    if callable(policy):
        given = policy(frame if "step" in frame else frame.assign(step=rows.steps))
        if np.shape(given) != (rows.size,):
            raise InputError(
                "With covariates, a policy is given a frame of states, and returns an action for "
                "each of its rows, or None to keep current practice."
            )
        given, chosen = np.asarray(given), np.full(rows.size, -1)
        is_stated = ~pd.isna(given)
        chosen[is_stated] = chosen_actions(space, given[is_stated], is_stated.sum())
        return chosen
    if not (isinstance(policy, Mapping) or is_table(policy)):
        raise InputError("With covariates, a policy is an action, a function, a dict or a table.")
    finder, stated = Finder(space.actions), dict[Any, int]()
    for state, action, share in stated_shares(policy, data.reading):
        if share not in (0, 1):
            raise InputError("With covariates, a policy names one action for each state.")
        stated |= {key_of(state): finder.find(action)} if share else {}
    chosen = np.array([stated.get(key_of(row), -1) for row in frame.itertuples(False, None)])
    if (chosen < 0).all():
        raise InputError(
            "None of the policy's states is in the log. Each needs a value for each of these "
            f"columns: {', '.join(data.reading.state)}."
        )
    return chosen


def action_labels(actions: Labels, chosen: np.ndarray) -> "pd.Series":
    """With None for −1, which leaves the choice to current practice."""
    import pandas as pd

    found = pd.Series(np.fromiter([*actions, None], object)[chosen], dtype=object, name="action")
    return found if (chosen < 0).any() else found.infer_objects()


def state_frame(rows: Trajectories) -> "pd.DataFrame":
    """States that are columns, with their categories by label."""
    import pandas as pd

    frame = pd.DataFrame(rows.states, columns=list(rows.space.variables.columns))
    for at, levels in rows.space.levels.items():
        codes = frame.iloc[:, at].fillna(-1).to_numpy(int)
        frame[frame.columns[at]] = pd.Categorical.from_codes(codes, pd.Index(list(levels)))
    return frame


def is_randomised(data: Dataset) -> bool:
    """Whether the log has probabilities, or episodes' first actions look unrelated to the state."""
    steps = data.choices()
    if isinstance(data, CovariateLog) and steps.probabilities is None:
        return _looks_randomised(data)
    if steps.probabilities is not None or isinstance(steps.space, ColumnSpace):
        return steps.probabilities is not None
    seen = visit_counts(steps.rows(steps.steps == 0))
    expected = np.outer(seen.sum(axis=1), normalised(seen.sum(axis=0)))
    freedom = (seen.any(axis=1).sum() - 1) * (seen.any(axis=0).sum() - 1)
    statistic = ratio((seen - expected) ** 2, expected).sum()
    is_testable = seen.sum() >= _ROWS_TO_TEST * np.count_nonzero(expected) > 0
    is_testable &= seen.any(axis=0).sum() > 1  # if all start alike, nothing was randomised
    return bool(is_testable and (not freedom or special.chdtrc(freedom, statistic) > 0.01))


def _looks_randomised(data: CovariateLog) -> bool:
    """Whether no covariate's ranks or categories differ between the first actions."""
    from scipy import stats

    rows = np.flatnonzero(data.available & (data.rows.actions >= 0) & (data.rows.steps == 0))
    rows, space, levels = rows[:: len(rows) // _MOST_TESTED + 1], data.rows.space, []
    taken, actions = np.unique(data.rows.actions[rows], return_inverse=True)
    if len(taken) < 2 or len(rows) < _ROWS_TO_TEST * 4 * len(taken):
        return False
    kinds = [space.categories.get(name) for name in space.variables.names]
    columns = [*zip(data.rows.states.T, kinds, strict=True), *data.adjust]
    for column, labels in columns:
        values = np.nan_to_num(column[rows], nan=np.inf)
        groups = np.unique(values, return_inverse=True)[1]
        groups = groups if labels else stats.rankdata(values, "min") * 3 // (len(rows) + 1)
        counts = stats.contingency.crosstab(groups, actions).count
        levels.append(stats.chi2_contingency(counts, correction=False).pvalue)
    return bool(min(levels) > 0.01 / len(levels))


def decode_policy(estimator: Estimator) -> Any:
    """The learned policy, as `Fit.policy` gives it."""
    space = estimator.steps.space
    if isinstance(space, ColumnSpace):
        return estimator.policy
    first = estimator.policy[0] * is_listed(estimator)[0, :, None]
    return {
        state: {space.actions[at]: float(row[at]) for at in np.flatnonzero(row)}
        for state, row in zip(space.states, first, strict=True)
        if row.any()
    }


def is_listed(estimator: Estimator) -> np.ndarray:
    """`[stage, s]`: the states that can occur, less those in which there is never a choice."""
    steps, choices = estimator.steps, estimator.data.choices()
    is_forced = visit_counts(steps).any(axis=1) & ~visit_counts(choices).any(axis=1)
    occurs = (
        np.ones(estimator.policy.shape[:2], bool) if estimator.occurs is None else estimator.occurs
    )
    return occurs & ~is_forced & ~steps.space.terminal


def policy_table(estimator: Estimator, summary: "Summary") -> "pd.DataFrame":
    import pandas as pd

    steps = estimator.steps
    if estimator.policy_withheld:
        return pd.DataFrame(columns=["state", "action"])
    if isinstance(steps.space, ColumnSpace):
        labels, chosen = steps.space.labels, first_choices(estimator)
        learned = action_labels(steps.space.actions, chosen)
        return state_frame(steps).assign(logged_action=labels[steps.actions], action=learned)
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
    is_listed: np.ndarray  # [stage, s]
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
        listed[~listed.any(axis=1) & self.is_listed[stage], 0] = True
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
    if estimator.policy_withheld:
        nothing = np.zeros((1, 1, len(space.actions)))
        return Summary(FiniteSpace.of(1, space.actions), nothing[0], nothing, nothing[0, :, :1] > 0)
    if isinstance(estimator.data, CovariateLog):
        return _in_leaves(estimator)
    if isinstance(space, ColumnSpace):
        return _in_bands(estimator)
    visits, notes = visit_counts(estimator.data.choices()), []
    if barred := int(visits[~space.allowed].sum()):
        notes.append(
            f"{barred:,} rows took an action that is not allowed. They count as current practice, "
            "but the learned policy never takes one."
        )
    best = None if isinstance(best_action, str) else best_action
    listed = is_listed(estimator)
    policy = estimator.policy * listed[..., None]
    return Summary(space, visits, policy, listed, estimator.keeps_current, best, tuple(notes))


def _in_leaves(estimator: Any) -> Summary:
    """The groups that the rule tells apart, each with the rule's action."""
    (tree, kinds, _), actions = estimator.rule(), estimator.steps.space.actions
    columns, labels, visits, chosen = estimator.column_values(), [], [], []
    for path, action in tree.leaves():
        rows = estimator.data.is_choice.copy()
        for question, answer in path:
            rows &= question.ask(columns) == answer
        labels.append(", ".join(one.text(kinds, answer) for one, answer in path) or "all")
        visits.append(np.bincount(estimator.steps.actions[rows], minlength=len(actions)))
        chosen.append(action)
    counts, keeps = np.array(visits), np.array(chosen) < 0
    policy = np.where(keeps[:, None], normalised(counts), np.eye(len(actions))[chosen])
    listed = np.ones((1, len(labels)), bool)
    return Summary(FiniteSpace.of(labels, actions), counts, policy[None], listed, keeps[None])


def _in_bands(estimator: Estimator) -> Summary:
    """Bands of the variable that best tells the policy's choices apart."""
    steps, choices = estimator.data.choices(), first_choices(estimator)[estimator.data.is_choice]
    actions, candidates = steps.space.actions, []
    for column, name in enumerate(steps.space.variables.names):
        if column in steps.space.levels:
            labels = [f"is {text_of(label)}" for label in steps.space.levels[column]]
            band = steps.states[:, column].astype(int)
        else:
            labels, (band,) = binned(name, [steps.states[:, column]], _BANDS)
        chosen, visits = np.zeros((2, len(labels), len(actions)))
        np.add.at(chosen, (band, choices), 1)
        np.add.at(visits, (band, steps.actions), 1)
        purity = (chosen * normalised(chosen)).sum()
        candidates.append((purity, [f"{name} {label}" for label in labels], chosen, visits))
    _, labels, chosen, visits = max(candidates, key=lambda candidate: candidate[0])
    commonest = np.eye(len(actions))[chosen.argmax(axis=1)] * chosen.any(axis=1, keepdims=True)
    note = (
        "The table shows the policy's commonest action in each range of one column. The policy "
        "itself looks at all the columns. policy.csv has its action in every logged state."
        + (" Both are for the first step." if horizon_of(estimator.objective) > 1 else "")
    )
    space, is_listed = FiniteSpace.of(labels, actions), np.ones((1, len(labels)), bool)
    return Summary(space, visits, commonest[None], is_listed, notes=(note,))


def first_choices(estimator: Estimator) -> np.ndarray:
    """The learned policy's action in each logged state, were it the first of an episode.

    With covariates it is given the steps before it. −1 is current practice, or no choice.
    """
    if isinstance(estimator.data, CovariateLog):
        return estimator.choices()  # type: ignore[attr-defined]
    steps = estimator.steps
    chosen = choose_by_stage(estimator.policy.choose, steps.states, np.zeros(steps.size, int))
    return np.where(estimator.data.is_choice, chosen, -1)
