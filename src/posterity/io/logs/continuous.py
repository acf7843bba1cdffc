"""A log whose states are real numbers."""

from typing import Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError
from posterity.io.columns import numbers
from posterity.io.logs.naming import as_declared, sorted_labels
from posterity.io.logs.reading import Reading, open_log
from posterity.io.logs.steps import (
    Entries,
    Presence,
    Steps,
    find_steps,
    following,
    read_entries,
    with_endings_in_proportion,
)
from posterity.io.logs.timeline import timeline
from posterity.mdp.columns import LARGEST, ColumnSpace, Variables
from posterity.mdp.continuous import known_rewards
from posterity.mdp.log import Account
from posterity.mdp.trajectories import Trajectories

_FOR_FINITE_STATES = ("bins", "terminal_states", "reward_table", "allowed", "states")


class ContinuousLog(NamedTuple):
    """A row for each transition, by subject and then time."""

    space: ColumnSpace
    transitions: Trajectories
    subject: np.ndarray
    episode: np.ndarray  # counted from 0
    follows: np.ndarray  # whether it came one step after the row before
    account: Account

    @property
    def firsts(self) -> np.ndarray:
        """The row with which each episode begins."""
        return np.flatnonzero(np.diff(self.episode, prepend=-1))


def read_continuous_log(source: Any, reading: Reading, variables: Variables) -> ContinuousLog:
    """Lags are taken from each subject's earlier rows."""
    for name in _FOR_FINITE_STATES:
        if getattr(reading, name):
            raise InputError(f"{name} is for finite states, so leave it out with this model.")
    with open_log(source, reading) as (table, reading):
        account = Account(len(table))
        columns = numbers(table, *reading.state, *reading.next_state)
        table.refuse_rows(
            np.flatnonzero((np.abs(columns) > LARGEST).any(axis=0)),
            f"a state beyond ±{LARGEST:g}",
            "Rescale it.",
        )
        found = sorted_labels(table, reading.action)
        actions, (action,) = as_declared("action", reading.actions, *found)
        entries = read_entries(table, reading, action)
        line = timeline(table, reading, [*columns, *entries], account)
    if reading.time is None and not line.is_last.all():
        raise InputError("A subject has several rows, so name the column of their times.")

    space, entries = ColumnSpace.of(variables, actions), Entries(*(c[line.rows] for c in entries))
    values, given = np.hsplit(np.transpose(columns)[line.rows], [len(reading.state)])
    after = given if given.size else np.transpose([following(x, line, np.nan) for x in values.T])
    never = np.zeros(len(values), bool)
    now, then = (Presence(~np.isnan(x).any(axis=1), never) for x in (values, after))
    steps = find_steps(line, entries, now, then, reading, account)

    # The row after an ending begins a new episode, so it is not where the ending led.
    is_unseen = ~then.known | (steps.ends & (not given.size and not reading.reward_on_arrival))
    after = np.where(is_unseen[:, None], values, after)
    goes_on = ~(line.is_last | line.before_gap | steps.ends) & now.known & (entries.action >= 0)
    follows = np.roll(goes_on, 1) & (np.roll(after, 1, axis=0) == values).all(axis=1)

    lags = range(1, variables.lags + 1)
    earlier = [np.roll(values, lag, axis=0) for lag in lags]
    states = np.column_stack(
        [values, *earlier, *(np.roll(space.codes[entries.action], lag) for lag in lags)]
    )
    lacks_lags = np.any([never, *(~np.roll(follows, lag - 1) for lag in lags)], axis=0)
    used = account.set_aside(steps.used, lacks_lags, "the earlier rows for its lags are lacking")
    if not used.any():
        raise InputError(f"No step of the log has {variables.lags} before it. Use fewer lags.")
    is_choice = now.known & (entries.action >= 0) & ~lacks_lags
    went_on = is_choice & ~steps.ends & ~np.isnan(steps.reward)
    endings = used & steps.ends & entries.terminated
    if endings.any() and (went_on & ~used).any():
        group = _like_rows(steps, states, entries.action, went_on, endings)
        steps = with_endings_in_proportion(steps._replace(used=used), group, endings, account)
        used = steps.used

    states, chosen = states[used], entries.action[used].astype(np.int64)
    next_states = space.advance(states, chosen, after[used])
    rewards = steps.reward[used]
    if reading.reward_column is None:
        rewards = known_rewards(reading.reward, space, states, chosen, next_states)
    return ContinuousLog(
        space,
        Trajectories(space, states, chosen, rewards, next_states, steps.ends[used]),
        line.subject[used],
        np.unique(steps.episode[used], return_inverse=True)[1],
        (follows & np.roll(used, 1))[used],
        account,
    )


def _like_rows(
    steps: Steps, states: np.ndarray, action: np.ndarray, went_on: np.ndarray, endings: np.ndarray
) -> np.ndarray:
    """States seldom recur, so each ending is grouped with the nearest rows that went on.

    The step counts too, since follow-up often stops after a set number of them.
    """
    from scipy.spatial import KDTree

    spread = states[went_on | endings].std(axis=0)
    places = np.column_stack([steps.step, states / np.where(spread > 0, spread, 1)])
    group = np.full(len(action), -1)
    for chosen in np.intersect1d(action[went_on], action[endings]):
        others, own = went_on & (action == chosen), endings & (action == chosen)
        distinct, index = np.unique(places[others], axis=0, return_inverse=True)
        first = group.max() + 1
        group[others] = first + index.ravel()
        # A near row will do, and the very nearest is slow to find among many variables.
        group[own] = first + KDTree(distinct).query(places[own], eps=2)[1]
    return group
