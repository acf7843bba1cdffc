"""A log whose state is a row of covariates, each a number or a category and perhaps missing.

A subject's history matters here, so the rows that are not whole steps are kept in their places.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError, whole_number
from posterity.io.columns import flags, numbers
from posterity.io.logs.choices import with_forced_steps
from posterity.io.logs.labels import (
    ONLY_STATE,
    is_name_for_subjects,
    is_quantity,
    key_of,
    refuse_identifiers,
    refuse_subjects,
    sorted_labels,
)
from posterity.io.logs.reader import Dataset, OrderedRows, read_rows
from posterity.io.logs.reading import Account, Reading, open_log
from posterity.io.logs.steps import find_steps, following, has_reward
from posterity.io.logs.timeline import Timeline
from posterity.io.table import Table
from posterity.mdp.columns import ColumnSpace, Variables
from posterity.mdp.trajectories import MAX_REWARD, Trajectories

MOST_ACTIONS = 50


class Covariate(NamedTuple):
    values: np.ndarray  # numbers, or indices of `levels`; NaN where missing
    levels: list[Any] | None


@dataclass(frozen=True, eq=False, kw_only=True)
class CovariateLog(Dataset):
    """A log, with every row of its episodes. The arrays here have an entry for each of those.

    Attributes:
        rows: an action that the log lacks is −1, and a reward NaN. Steps count missed visits.
        is_whole: whether the row is one of the `trajectories`.
        available: whether there was a choice.
        is_forced: whether there was none by the log's own showing, and not by the user's word.
        units: the cluster, or else the subject, or else the episode.
        adjust: the columns that remove confounding and noise, which a policy never sees.
        events: if the rewards are times to an event, whether each event was seen.
    """

    rows: Trajectories
    is_whole: np.ndarray
    available: np.ndarray
    is_forced: np.ndarray
    units: np.ndarray
    adjust: list[Covariate]
    events: np.ndarray | None


def needs_finite_states(reading: Reading) -> str | None:
    """The first of the options given that has no meaning for covariates."""
    if callable(reading.reward):
        return "A function as the reward"
    given = {name: getattr(reading, name) for name in ("reward_table", "allowed", "states")}
    given["bins"] = reading.bins or None
    return next((name for name, option in given.items() if option is not None), None)


def read_covariate(table: Table, *names: str) -> Covariate:
    """Columns that share their labels, one after another."""
    name = names[0]
    if is_quantity(table, name):
        columns = numbers(table, *names)
        too_large = np.flatnonzero((np.abs(columns) > MAX_REWARD).any(axis=0))
        table.refuse_rows(too_large, f"a {name} beyond ±1e100", "Rescale it.")
        return Covariate(np.concatenate(columns), None)
    refuse_identifiers(table, name)
    levels, columns = sorted_labels(table, *names)
    codes = np.concatenate(columns)
    return Covariate(np.where(codes < 0, np.nan, codes), levels or None)


def read_covariate_log(source: Any, reading: Reading, horizon: int) -> CovariateLog:
    """Read a file or a data frame. Rows beyond a horizon are left out."""
    _check_options(reading)
    with open_log(source, reading, horizon) as (table, reading):
        account = Account(len(table))
        state = {
            name: read_covariate(table, name, *reading.next_state[at : at + 1])
            for at, name in enumerate(reading.state)
        }
        for name, covariate in state.items():
            if covariate.levels or name in reading.subject or is_name_for_subjects(name):
                refuse_subjects(table, name, reading)
        adjust = [read_covariate(table, name) for name in reading.adjust if name not in state]
        if reading.event:
            table.require(reading.event)
        events = flags(table, reading.event) if reading.event else None
        contents = [one.values[: account.rows] for one in (*state.values(), *adjust)]
        read = read_rows(table, reading, contents, horizon, account)

    whole_number("With covariates, the number of actions", len(read.actions[0]), most=MOST_ACTIONS)
    state = state or {ONLY_STATE: Covariate(np.zeros(account.rows), None)}
    categories = {name: one.levels for name, one in state.items() if one.levels}
    space = ColumnSpace.of(Variables(list(state)), read.actions[0], categories, True)
    read.check_probabilities(reading, space.actions)
    # Until the end, a state is an index into these values. Given next states come after the rest.
    values = np.array([np.append(one.values, np.nan) for one in state.values()]).T
    rows, line = _linked(read, space, values, reading)
    rows, available = _with_choices(rows, line, read.available, reading, account, horizon)
    rows, used, kept = _within_episodes(rows, line, read.timing, account, horizon)

    if reading.next_state:  # an episode that is cut short gains a row for where it led
        source_row, is_added = _with_last_states(rows, used)
        rows, used = rows.rows(source_row), used[source_row] & ~is_added
        kept = kept[source_row]
        rows = replace(
            rows,
            states=np.where(is_added, rows.next_states, rows.states),
            actions=np.where(is_added, -1, rows.actions),
            rewards=np.where(is_added, np.nan, rows.rewards),
            steps=rows.steps + is_added,
        )
    available, units = available[kept], (read.clusters if reading.cluster else line.subject)[kept]
    place = rows.states % account.rows
    rows = replace(
        rows,
        states=values[rows.states],
        next_states=values[np.where(rows.terminated, rows.states, rows.next_states)],
        starts=values[rows.states[np.diff(rows.episodes, prepend=-1) > 0]],
    )
    return CovariateLog(
        trajectories=rows if used.all() else rows.rows(used),
        incomplete=rows.rows(~used & available & (rows.actions >= 0)),
        account=account,
        reading=reading,
        is_choice=available[used],
        clusters=units[used] if reading.cluster else None,
        subjects_read=int(line.subject[-1]) + 1,
        clock=line.clock,
        rows=rows,
        is_whole=used,
        available=available,
        is_forced=read.available[kept] & ~available & (rows.actions >= 0),
        units=units if reading.cluster or reading.subject else rows.episodes,
        adjust=[one._replace(values=one.values[place]) for one in adjust],
        events=None if events is None else events[place],
    )


def _check_options(reading: Reading) -> None:
    if option := needs_finite_states(reading):
        raise InputError(
            f"{option} is for finite states, so leave it out with covariates. Give rewards as a "
            "column, and mark the rows that had no choice with available."
        )
    outcomes = {reading.action: "action", reading.reward: "reward", reading.event: "event"}
    for name in (*reading.state, *reading.adjust):
        if name in outcomes and not (name == reading.reward and reading.reward_on_arrival):
            raise InputError(
                f"{name} is the {outcomes[name]}, so it cannot be a covariate too: those must be "
                "known before the action is chosen."
            )


def _linked(
    read: OrderedRows, space: ColumnSpace, values: np.ndarray, reading: Reading
) -> tuple[Trajectories, Timeline]:
    """The rows with their next states, and with arrival in a terminal state as an ending."""
    rows, line = replace(read.rows, space=space), read.line
    after = following(rows.states, line, -1)
    if reading.next_state:
        given = rows.states + len(values) // 2
        given = np.where(np.isnan(values[given]).all(axis=1), -1, given)
        is_same = np.isclose(values[given], values[after], equal_nan=True).all(axis=1)
        after, line = given, line._replace(is_last=line.is_last | ~is_same & (given >= 0))
    is_terminal = _terminal_values(space, values, reading.terminal_states)
    rows = replace(
        rows,
        actions=np.where(is_terminal[rows.states], -1, rows.actions),
        next_states=after,
        terminated=rows.terminated | (is_terminal[after] & ~is_terminal[rows.states]),
    )
    return rows, line


def terminal_codes(column: str, levels: Sequence[Any], named: Sequence[Any]) -> list[int]:
    """The categories of a column that are named as terminal, by `label` or `column=label`."""
    keys = set(map(key_of, named))
    return [at for at, x in enumerate(levels) if keys & {key_of(x), key_of(f"{column}={x}")}]


def _terminal_values(space: ColumnSpace, values: np.ndarray, named: tuple[Any, ...]) -> np.ndarray:
    """Whether each row of `values` has a category that is named."""
    is_terminal = np.zeros(len(values), bool)
    for at, column in enumerate(space.variables.names):
        if codes := terminal_codes(column, space.categories.get(column, ()), named):
            is_terminal |= np.isin(values[:, at], codes)
    if named and not is_terminal.any():
        raise InputError(
            f"The terminal state {named[0]!r} does not occur in any categorical column of the "
            "state. Check its spelling, or mark endings in a column named terminated."
        )
    return is_terminal


def _with_choices(
    rows: Trajectories,
    line: Timeline,
    available: np.ndarray,
    reading: Reading,
    account: Account,
    horizon: int,
) -> tuple[Trajectories, np.ndarray]:
    """There was no choice in a row that has a reward and no action, or a probability of 1."""
    is_blank = (rows.actions < 0) & has_reward(rows) & available
    is_blank &= horizon != 1 and not reading.reward_on_arrival
    is_blank &= ~line.is_last | rows.terminated | bool(horizon)
    forced, available = with_forced_steps(rows, available & ~is_blank, reading, account, horizon)
    if count := np.count_nonzero(is_blank & (forced.actions >= 0)):
        account.notes.append(
            f"{count:,} rows have a reward and no action, so they are read as steps with no choice."
        )
    is_certain = available & (rows.actions >= 0) & (rows.probabilities == 1)
    if count := np.count_nonzero(is_certain):
        account.notes.append(
            f"{count:,} actions had a probability of 1, so they are read as steps with no choice, "
            "in which every policy does what the log did."
        )
    return forced, available & ~is_certain


def _within_episodes(
    rows: Trajectories, line: Timeline, reading: Reading, account: Account, horizon: int
) -> tuple[Any, np.ndarray, np.ndarray]:
    """The rows that belong to episodes, which of them are whole steps, and their indices."""
    steps = np.zeros(rows.size, np.int64)
    if horizon != 1:
        linked, _ = find_steps(rows, line, reading, Account(rows.size), line.is_last)
        steps = _counted_steps(linked, line)
    kept = np.ones(rows.size, bool)
    if horizon:  # a further row may hold the last step's reward
        is_beyond = steps >= horizon + reading.reward_on_arrival
        kept = account.set_aside(kept, is_beyond, "it comes after the horizon's last step")
    is_last = line.is_last | ~np.roll(kept, -1)
    line = Timeline(
        line.rows[kept], line.subject[kept], is_last[kept], line.before_gap[kept], line.is_cut[kept]
    )
    index, steps = np.flatnonzero(kept), steps[kept]
    rows, used = find_steps(rows.rows(kept), line, reading, account, steps == horizon - 1)

    # An episode begins with an action, so a row that only shows an ending is in none.
    run = np.cumsum(np.roll(line.is_last | rows.terminated | (steps == horizon - 1), 1))
    run = run + np.cumsum(steps == 0)
    acted = np.maximum.accumulate(np.where(rows.actions >= 0, run, -1))
    inside = (acted == run) & (steps < (horizon or np.inf))
    episodes = np.cumsum(np.diff(run[inside], prepend=-1) > 0) - 1
    rows = rows.rows(inside)
    rows = replace(rows, rewards=rows.rewards[:, 0], steps=steps[inside], episodes=episodes)
    return rows, used[inside], index[inside]


def _counted_steps(rows: Any, line: Timeline) -> np.ndarray:
    """Each row's step, with missed visits counted. A row that shows an ending starts no count."""
    shows_ending = (rows.actions < 0) & np.roll(rows.terminated & ~line.is_last, 1)
    is_first = np.roll(line.is_last | rows.terminated | shows_ending, 1) & ~shows_ending
    count = np.arange(rows.size)
    if line.times is not None:
        count += np.cumsum(line.clock.missed(np.diff(line.times, prepend=0) * ~is_first))
    return count - np.maximum.accumulate(np.where(is_first, count, 0))


def _with_last_states(rows: Any, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Indices that repeat the last step of each episode which did not end, and the repeats."""
    is_cut = np.append(np.diff(rows.episodes) > 0, True) & used & ~rows.terminated
    index = np.repeat(np.arange(rows.size), 1 + is_cut)
    return index, np.diff(index, prepend=-1) == 0
