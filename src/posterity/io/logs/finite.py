"""A log whose states are finite."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from posterity._core.errors import InputError
from posterity.io.logs.naming import as_declared, sorted_labels
from posterity.io.logs.reading import Reading, open_log
from posterity.io.logs.rules import allowed_mask, reward_rule
from posterity.io.logs.states import read_states, refuse_continuous
from posterity.io.logs.steps import (
    Entries,
    Presence,
    Steps,
    find_steps,
    following,
    read_entries,
    with_endings_in_proportion,
)
from posterity.io.logs.timeline import Timeline, timeline
from posterity.io.table import Table
from posterity.mdp.labels import Labels
from posterity.mdp.log import Account, Log, RewardRule
from posterity.mdp.spaces import FiniteSpace


def _read_choices(table: Table, reading: Reading) -> tuple[Labels, Entries]:
    if reading.actions is None:
        refuse_continuous(table, reading.action, "Group its values into a few actions")
    found = sorted_labels(table, reading.action)
    actions, (action,) = as_declared("action", reading.actions, *found)
    return actions, read_entries(table, reading, action)


def read_log(
    source: Any,
    reading: Reading,
    horizon: int = 0,
    read_choices: Callable[[Table, Reading], tuple[Labels, Entries]] = _read_choices,
) -> Log:
    """Read a file or a data frame. Under a `horizon`, a step that can only be last is kept."""
    with open_log(source, reading) as (table, reading):
        account = Account(len(table))
        states = read_states(table, reading)
        actions, entries = read_choices(table, reading)
        if horizon == 1 and not reading.reward_on_arrival:  # then order and gaps do not matter
            reading = replace(
                reading, max_gap=np.inf, time=reading.time if reading.subject else None
            )
        line = timeline(table, reading, [*states.columns, *entries], account)
    if reading.time is None and horizon != 1 and not line.is_last.all():
        raise InputError("A subject has several rows, so name the column of their times.")
    account.notes += [
        f"The terminal state {name!r} never occurs." for name in states.unseen_terminal
    ]

    allowed = allowed_mask(reading, states.labels, actions, states.terminal, account)
    space = FiniteSpace.of(states.labels, actions, states.terminal, allowed)
    entries = Entries(*(column[line.rows] for column in entries))
    state, *given = (column[line.rows] for column in states.columns)
    after = given[0] if given else following(state, line, -1)
    terminal = np.append(space.terminal, False)  # the last is for −1
    steps = find_steps(
        line,
        entries,
        Presence(state >= 0, terminal[state]),
        Presence(after >= 0, terminal[after]),
        reading,
        account,
        _can_only_be_last(line, state, after, horizon),
    )
    if not given and not reading.reward_on_arrival:  # the row after an ending begins a new episode
        after = np.where(steps.ends & ~terminal[after], -1, after)
    if horizon > 1:
        steps = _without_time_limit(steps, state, after, terminal[after], horizon, account)
    if (steps.used & steps.ends & entries.terminated).any():
        is_choice = (state >= 0) & ~terminal[state] & (entries.action >= 0)
        pair = np.where(is_choice, state * len(actions) + entries.action, -1)
        steps = with_endings_in_proportion(steps, pair, entries.terminated, account)

    used, ended = steps.used, len(space.states)
    log = Log(
        space,
        line.subject[used],
        steps.episode[used],
        steps.step[used],
        state[used],
        entries.action[used],
        steps.reward[used],
        np.where(steps.ends & ~terminal[after], ended, after)[used],
        None,
        state[steps.is_start],
        account,
    )
    if reading.probability:
        log = replace(log, probability=_probabilities(log, entries.probability[used]))
    if reading.reward_column is None:
        rule = reward_rule(reading, space)
        arrival = np.where(after < 0, ended, after)[used]
        log = replace(log, reward=_ruled_rewards(log, arrival, rule), reward_rule=rule)
    return log


def _can_only_be_last(line: Timeline, state: np.ndarray, after: np.ndarray, horizon: int) -> Any:
    """Rows at a horizon's last step, in states met at no other, as in a trial with stages."""
    if horizon <= 1:
        return horizon == 1
    first = np.flatnonzero(np.roll(line.is_last, 1))
    at_last_step = np.arange(len(state)) - first[line.subject] == horizon - 1
    return at_last_step & line.is_last & (after < 0) & ~np.isin(state, state[~at_last_step])


def _without_time_limit(
    steps: Steps,
    state: np.ndarray,
    after: np.ndarray,
    reaches_terminal: np.ndarray,
    horizon: int,
    account: Account,
) -> Steps:
    """Endings that come at the horizon's last step, without fail, are no risk at earlier steps."""
    is_last = steps.step == horizon - 1
    last, earlier = steps.used & is_last, steps.used & ~is_last
    unnamed = steps.ends & ~reaches_terminal
    if not (steps.ends[last].all() and unnamed[last].any()):
        return steps
    if (after[last] >= 0).all() and not unnamed[earlier].any():
        return steps._replace(ends=reaches_terminal)
    reason = (
        "a horizon's last step, which hides what follows (to use it, put the step in the state)"
    )
    recurs = np.isin(state, state[earlier])
    return steps._replace(used=account.set_aside(steps.used, last & recurs, reason))


def _probabilities(log: Log, logged: np.ndarray) -> np.ndarray:
    missing = np.isnan(logged)
    if missing.any():
        log.account.notes.append(
            f"{missing.sum():,} rows have no probability, so their action's share of the state's "
            "rows stands in."
        )
    return np.where(missing, log.practice.ravel()[log.pair], logged)


def _ruled_rewards(log: Log, arrival: np.ndarray, rule: RewardRule) -> np.ndarray:
    shape = (*log.space.shape, len(log.space.states) + 1)
    cells = np.ravel_multi_index((log.state, log.action, arrival), shape)
    distinct, places = np.unique(cells, return_inverse=True)
    cases = zip(*(index.tolist() for index in np.unravel_index(distinct, shape)), strict=True)
    return np.array([rule.reward(*case) for case in cases])[places]
