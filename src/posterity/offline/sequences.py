"""Designs that rule out some sequences of actions, such as a trial that assigns each subject once.

Such a log cannot show what switching would do, though each action occurs in each state. Once the
last action is part of the state, a switch that nobody made is an untried action, which no learned
policy takes and whose value is withheld. A user's model has its own states, so it gives no policy.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from posterity.io.logs.labels import text_of
from posterity.io.logs.reader import Dataset
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.trajectories import Trajectories
from posterity.offline.empirical import normalised, visit_counts

_LEAST_EXPECTED = 10  # times that a sequence should have occurred, for its absence to be by design
_MOST_ACTIONS = 200
RULE_KEEPS_TO_DESIGN = "The simple rule applies only where its action could follow the last action."

Propensities = Callable[[Trajectories], tuple[np.ndarray, np.ndarray]]
"""From some choices, the index of each one's state, and the actions' probabilities `[s, a]`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class WithLastAction(Dataset):
    """A log whose states, after an episode's first, are pairs such as `("mild", "after drug")`.

    Attributes:
        plain: the log as it was read.
        plain_states: for each state, its index in that log.
    """

    plain: Dataset
    plain_states: np.ndarray


def as_read(data: Dataset) -> Dataset:
    return data.plain if isinstance(data, WithLastAction) else data


def _shares_by_state(choices: Trajectories) -> tuple[np.ndarray, np.ndarray]:
    return choices.states, normalised(visit_counts(choices))


def reason_not_to_plan(data: Dataset, propensities: Propensities = _shares_by_state) -> str | None:
    """Why a model, which plans from its own states alone, must not give a policy for this log."""
    if not (absent := _absent_sequence(data, _last_choices(data)[0], propensities)):
        return None
    return (
        f"{absent}. A plan under a model might take them in that order, though the log cannot show "
        "the result. Fit the log without the model, for a policy that keeps to sequences that "
        "occur."
    )


def respecting_design(data: Dataset) -> Dataset:
    """The log, with the last action in its states if some action never follows another."""
    steps, actions = data.trajectories, data.trajectories.space.actions
    last = _last_choices(data)
    if not (absent := _absent_sequence(data, last[0], _shares_by_state)):
        return data
    note = (
        f"{absent}. So the last action is added to the state, and the policy keeps to sequences of "
        f"actions that occur. {RULE_KEEPS_TO_DESIGN}"
    )
    space, width = steps.space, len(actions) + 1

    def keys(states: np.ndarray, before: np.ndarray) -> np.ndarray:
        is_plain = np.append(space.terminal, True)[states]
        return states.astype(np.int64) * width + np.where(is_plain, 0, before + 1)

    assert steps.starts is not None
    columns = [
        keys(steps.states, last[0]),
        keys(steps.next_states, last[1]),
        keys(data.incomplete.states, last[2]),
        keys(steps.starts, np.full(len(steps.starts), -1)),
    ]
    distinct = np.unique(np.concatenate(columns))
    distinct = distinct[distinct >= 0]
    now, after, others, starts = (np.where(x < 0, -1, distinct.searchsorted(x)) for x in columns)
    plain, before = np.divmod(distinct, width)
    labels = [
        (space.states[state], f"after {text_of(actions[at - 1])}") if at else space.states[state]
        for state, at in zip(plain.tolist(), before.tolist(), strict=True)
    ]
    wider = FiniteSpace.of(labels, actions, space.terminal[plain].tolist(), space.allowed[plain])
    changed: dict[str, Any] = {
        "trajectories": replace(steps, space=wider, states=now, next_states=after, starts=starts),
        "incomplete": replace(data.incomplete, space=wider, states=others),
        "account": replace(data.account, notes=[*data.account.notes, note]),
        "reward_rule": None,
    }
    return WithLastAction(**vars(data) | changed, plain=data, plain_states=plain)


def _last_choices(data: Dataset) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The last chosen action, or −1: before each step, after it, and before other rows."""
    steps = data.trajectories
    both = Trajectories.joined([steps, data.incomplete])
    assert both.episodes is not None
    assert both.steps is not None
    order = np.argsort(both.episodes.astype(np.int64) << 32 | both.steps, kind="stable")
    is_choice = np.append(data.is_choice, np.ones(data.incomplete.size, bool))[order]
    episodes, actions = both.episodes[order], both.actions[order]
    latest = np.maximum.accumulate(np.where(is_choice, np.arange(both.size), -1))
    before, after = np.empty((2, both.size), np.int32)
    after[order] = np.where((latest >= 0) & (episodes[latest] == episodes), actions[latest], -1)
    before[order] = np.where(np.diff(episodes, prepend=-2) == 0, np.roll(after[order], 1), -1)
    return before[: steps.size], after[: steps.size], before[steps.size :]


def _absent_sequence(data: Dataset, last: np.ndarray, propensities: Propensities) -> str | None:
    """Says which action never followed which, if that is by design."""
    steps, actions = data.trajectories, data.trajectories.space.actions
    count, rows = len(actions), (last >= 0) & data.is_choice
    if count > _MOST_ACTIONS or not rows.any():
        return None
    seen = np.bincount(last[rows] * count + steps.actions[rows], minlength=count**2)
    if (seen := seen.reshape(count, count)).all():
        return None
    states, shares = propensities(data.choices())
    arrivals = np.zeros(shares.shape)
    np.add.at(arrivals, (states[rows[data.is_choice]], last[rows]), 1)
    expected = arrivals.T @ shares
    if np.trace(seen) == seen.sum():  # nobody switched, even if the state gives the arm away
        expected = np.maximum(expected, np.minimum.outer(np.diag(seen), np.diag(seen)))
    expected[seen > 0] = 0
    if expected.max() < _LEAST_EXPECTED:
        return None
    first, then = (text_of(actions[at]) for at in divmod(int(expected.argmax()), count))
    return f"In the log {then} never follows {first}"
