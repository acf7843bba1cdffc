"""Which of a log's rows are steps, and where each led. This holds for states of any kind."""

from typing import NamedTuple

import numpy as np

from posterity._core.errors import InputError
from posterity.io.columns import flags, numbers
from posterity.io.logs.reading import Reading
from posterity.io.logs.timeline import Timeline
from posterity.io.table import Table
from posterity.mdp.log import Account

_LEAST_LATE = 10  # endings
_BEYOND_CHANCE = 4  # standard errors


class Entries(NamedTuple):
    """What each row holds, apart from its states. An empty cell is −1 or NaN."""

    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    probability: np.ndarray


class Presence(NamedTuple):
    """For each row of a timeline, what kind of state it has."""

    known: np.ndarray
    terminal: np.ndarray


class Steps(NamedTuple):
    """For each row of a timeline."""

    used: np.ndarray
    reward: np.ndarray
    ends: np.ndarray
    episode: np.ndarray
    step: np.ndarray
    is_start: np.ndarray


def read_entries(table: Table, reading: Reading, action: np.ndarray) -> Entries:
    names = sorted(set(filter(None, (reading.reward_column, reading.probability))))
    read = dict(zip(names, numbers(table, *names), strict=True))
    reward = read.get(reading.reward_column or "", np.broadcast_to(0.0, len(action)))
    probability = read.get(reading.probability or "", np.broadcast_to(np.nan, len(action)))
    table.refuse_rows(
        np.flatnonzero((probability <= 0) | (probability > 1)),
        "an impossible probability",
        "Give the chance with which the row's action was chosen: above 0, and at most 1.",
        show=reading.probability,
    )
    table.refuse_rows(
        np.flatnonzero(np.abs(reward) > 1e100), "a reward beyond ±1e100", "Rescale the rewards."
    )
    ends = flags(table, reading.terminated) if reading.terminated else np.zeros(len(action), bool)
    return Entries(action, reward, ends, probability)


def following(column: np.ndarray, line: Timeline, otherwise: float) -> np.ndarray:
    """Each row's entry one step later."""
    return np.where(line.is_last | line.before_gap, otherwise, np.roll(column, -1, axis=0))


def find_steps(
    line: Timeline,
    entries: Entries,
    state: Presence,
    next_state: Presence,
    reading: Reading,
    account: Account,
    is_final: np.ndarray | bool = False,
) -> Steps:
    """`entries` are in the timeline's order. Rows that are `is_final` need no next state."""
    reward, ends, is_over = entries.reward, entries.terminated, state.terminal
    has_action = entries.action >= 0
    if reading.reward_on_arrival or not has_action[ends].any():  # endings are marked on arrival
        is_over = is_over | ends
        ends = following(ends, line, False)
    else:  # a row may be there only to show the state in which the episode ended
        is_over = is_over | (~has_action & np.roll(ends & ~line.is_last, 1))
    if reading.reward_on_arrival:
        reward = following(reward, line, np.nan) if reading.reward_column else reward
    elif ignored := np.count_nonzero(np.nan_to_num(reward[is_over])):
        account.notes.append(
            f"{ignored:,} rows at the end of an episode hold a reward, which is not counted. If "
            "rewards belong to the action before them, say --reward-on-arrival."
        )
    if reading.max_gap is None:
        _refuse_late_endings(line, ~(is_over | entries.terminated), np.roll(is_over, -1))
    ends = ends | next_state.terminal | is_final
    needs_next_row = ~ends & (not reading.next_state)
    needs_next_row |= reading.reward_on_arrival and reading.reward_column is not None

    used = np.ones(len(reward), bool)
    for faulty, reason in (
        (is_over, "the end of an episode, which only supplies that state"),
        (needs_next_row & line.is_last, "a subject's last row, which only supplies a next state"),
        (~state.known, "no state"),
        (~has_action, "no action"),
        (needs_next_row & line.before_gap, "the next visit was missed"),
        (np.isnan(reward), "no reward"),
        (~ends & ~next_state.known, "no next state"),
    ):
        used = account.set_aside(used, faulty, reason)
    _require_steps(used, account)

    index = np.arange(len(used), dtype=np.int32)
    is_first = np.roll(line.is_last | ends | is_over, 1)
    first = np.maximum.accumulate(np.where(is_first, index, 0))
    # An episode starts in its first known state.
    live = np.flatnonzero(state.known & ~is_over)
    is_start = np.zeros(len(used), bool)
    is_start[live[np.diff(first[live], prepend=-1) > 0]] = True
    episode = np.cumsum(is_start, dtype=np.int32) - 1
    return Steps(used, reward, ends, episode, index - first, is_start)


def with_endings_in_proportion(
    steps: Steps, group: np.ndarray, is_marked: np.ndarray, account: Account
) -> Steps:
    """A marked ending needs no next state, so it would be kept where a step that went on is lost.

    That would overstate the risk of ending. So each `group` of like rows, such as a state and
    action, loses the same share of both. A row in no group has −1.
    """
    went_on = (group >= 0) & ~steps.ends & ~np.isnan(steps.reward)
    size = group.max() + 1
    lost = np.bincount(group[went_on & ~steps.used], minlength=size)
    share = lost / np.maximum(np.bincount(group[went_on], minlength=size), 1)
    endings = np.flatnonzero(steps.used & steps.ends & is_marked)
    endings = endings[np.argsort(group[endings], kind="stable")]
    surplus = np.zeros(len(group), bool)
    surplus[endings] = np.diff(np.floor(share[group[endings]].cumsum() + 0.5), prepend=0) > 0
    reason = "an ending, left out in the same share as steps that went on to no known state"
    used = account.set_aside(steps.used, surplus, reason)
    _require_steps(used, account)
    return steps._replace(used=used)


def _require_steps(used: np.ndarray, account: Account) -> None:
    if not used.any():
        reasons = "; ".join(f"{count:,}: {reason}" for reason, count in account.unused.items())
        raise InputError(
            f"No row of the log is a whole step ({reasons}). If each row is an episode of its "
            "own, use a horizon of 1."
        )


def _refuse_late_endings(line: Timeline, goes_on: np.ndarray, next_is_over: np.ndarray) -> None:
    """Steps over a gap can be left out only if they end episodes no more often than others."""
    rows = goes_on & ~line.is_last
    late, ends = line.before_gap[rows], next_is_over[rows]
    if not late[ends].any() or ends.all():
        return
    of_endings, of_others = late[ends].mean(), late[~ends].mean()
    error = np.sqrt(late.var() * (1 / ends.sum() + 1 / (~ends).sum()))
    if late[ends].sum() >= _LEAST_LATE and of_endings - of_others > _BEYOND_CHANCE * error:
        raise InputError(
            f"{of_endings:.0%} of endings come after a long gap, against {of_others:.0%} of other "
            "rows, so leaving out such steps as missed visits would hide endings. Say how long a "
            "step may be, with --max-gap (max_gap in Python); inf keeps them all."
        )
