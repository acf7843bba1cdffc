"""Which of a log's rows are steps, and where each led. This holds for states of any kind.

The functions here take `rows`, a table with every row of a timeline, in which an empty cell is −1
or NaN. Its rewards are `[row, column]`, with a column for each that the log has.
"""

from dataclasses import replace

import numpy as np

from posterity._core.errors import InputError
from posterity.io.logs.reading import Account, Reading
from posterity.io.logs.timeline import Timeline
from posterity.mdp.spaces import FiniteSpace, StateSpace
from posterity.mdp.trajectories import Trajectories

_LEAST_LATE = 10  # endings
_BEYOND_CHANCE = 4  # standard errors
_LIKE_GAPS = 0.05  # of the mean gap: a smaller difference between actions is let pass


def is_known(states: np.ndarray) -> np.ndarray:
    return states >= 0 if states.ndim == 1 else ~np.isnan(states).any(axis=1)


def is_terminal(space: StateSpace, states: np.ndarray) -> np.ndarray:
    if isinstance(space, FiniteSpace):
        return np.append(space.terminal, False)[states]  # the last is for −1
    return np.zeros(len(states), bool)


def is_decision(rows: Trajectories) -> np.ndarray:
    """Whether each row shows an action that was taken in a known state."""
    return is_known(rows.states) & ~is_terminal(rows.space, rows.states) & (rows.actions >= 0)


def has_reward(rows: Trajectories) -> np.ndarray:
    return ~np.isnan(rows.rewards).any(axis=1)


def following(column: np.ndarray, line: Timeline, otherwise: float) -> np.ndarray:
    """Each row's entry one step later."""
    later = np.roll(column, -1, axis=0)
    later[line.is_last | line.before_gap] = otherwise
    return later


def find_steps(
    rows: Trajectories,
    line: Timeline,
    reading: Reading,
    account: Account,
    is_final: np.ndarray | bool,
) -> tuple[Trajectories, np.ndarray]:
    """The rows with their episodes, each action's own reward and ending, and which are whole steps.

    Rows that are `is_final` need no next state.
    """
    rewards, ends, is_over = rows.rewards, rows.terminated, is_terminal(rows.space, rows.states)
    has_state, has_action = is_known(rows.states), rows.actions >= 0
    if reading.reward_on_arrival or not has_action[ends].any():  # endings are marked on arrival
        is_over = is_over | ends
        ends = following(ends, line, False)
    else:  # a row may be there only to show the state in which the episode ended
        is_over = is_over | (~has_action & np.roll(ends & ~line.is_last, 1))
    if reading.reward_on_arrival:
        rewards = following(rewards, line, np.nan)
    elif ignored := np.count_nonzero(np.nan_to_num(rewards[is_over]).any(axis=1)):
        account.notes.append(
            f"{ignored:,} rows at the end of an episode hold a reward, which is not counted. If "
            "rewards belong to the action before them, say --reward-on-arrival."
        )
    if reading.max_gap is None:
        _refuse_late_endings(line, ~(is_over | rows.terminated), np.roll(is_over, -1))
    ends = ends | is_terminal(rows.space, rows.next_states) | is_final
    rows = replace(rows, rewards=rewards, terminated=ends)
    needs_next_row = ~ends & (not reading.next_state)
    needs_next_row |= reading.reward_on_arrival and bool(reading.reward_columns)

    used = np.ones(rows.size, bool)
    for faulty, reason in (
        (is_over, "the end of an episode, which only supplies that state"),
        (needs_next_row & line.is_cut, "the last row of an episode that was cut short"),
        (needs_next_row & line.is_last, "a subject's last row, which only supplies a next state"),
        (~has_state, "no state"),
        (~has_action, "no action"),
        (needs_next_row & line.before_gap, "the next visit was missed"),
        (~has_reward(rows), "no reward"),
        (~ends & ~is_known(rows.next_states), "no next state"),
    ):
        used = account.set_aside(used, faulty, reason)
    _require_steps(used, account)
    if reading.max_gap is None and line.clock.gap is None and not reading.next_state:
        account.doubts += _unequal_gaps(rows, line, used & ~ends)

    index = np.arange(rows.size, dtype=np.int32)
    is_first = np.roll(line.is_last | ends | is_over, 1)
    first = np.maximum.accumulate(np.where(is_first, index, 0))
    # An episode starts in its first known state.
    live = np.flatnonzero(has_state & ~is_over)
    is_start = np.zeros(rows.size, bool)
    is_start[live[np.diff(first[live], prepend=-1) > 0]] = True
    return replace(
        rows,
        actions=np.where(is_over, -1, rows.actions),
        episodes=np.cumsum(is_start, dtype=np.int32) - 1,
        steps=index - first,
        starts=rows.states[is_start],
    ), used


def with_endings_in_proportion(
    rows: Trajectories, used: np.ndarray, group: np.ndarray, is_marked: np.ndarray, account: Account
) -> np.ndarray:
    """The rows still used. A marked ending needs no next state, so it outlasts other steps.

    That would overstate the risk of ending. So each `group` of like rows, such as a state and
    action, loses the same share of its endings as of its other steps. A row in no group has −1.
    """
    went_on = (group >= 0) & ~rows.terminated & has_reward(rows)
    size = group.max() + 1
    lost = np.bincount(group[went_on & ~used], minlength=size)
    share = lost / np.maximum(np.bincount(group[went_on], minlength=size), 1)
    endings = np.flatnonzero(used & rows.terminated & is_marked)
    endings = endings[np.argsort(group[endings], kind="stable")]
    surplus = np.zeros(len(group), bool)
    surplus[endings] = np.diff(np.floor(share[group[endings]].cumsum() + 0.5), prepend=0) > 0
    reason = "an ending, left out in the same share as steps that went on to no known state"
    used = account.set_aside(used, surplus, reason)
    _require_steps(used, account)
    return used


def nearest_groups(rows: Trajectories, went_on: np.ndarray, endings: np.ndarray) -> np.ndarray:
    """Measured states seldom recur, so each ending is grouped with the nearest rows that went on.

    The step counts too, since follow-up often stops after a set number of them.
    """
    from scipy.spatial import KDTree

    assert rows.steps is not None
    action, spread = rows.actions, rows.states[went_on | endings].std(axis=0)
    places = np.column_stack([rows.steps, rows.states / np.where(spread > 0, spread, 1)])
    group = np.full(len(action), -1)
    for chosen in np.intersect1d(action[went_on], action[endings]):
        others, own = went_on & (action == chosen), endings & (action == chosen)
        distinct, index = np.unique(places[others], axis=0, return_inverse=True)
        first = group.max() + 1
        group[others] = first + index.ravel()
        # A near row will do, and the very nearest is slow to find among many variables.
        group[own] = first + KDTree(distinct).query(places[own], eps=2)[1]
    return group


def _require_steps(used: np.ndarray, account: Account) -> None:
    if not used.any():
        reasons = "; ".join(f"{count:,}: {reason}" for reason, count in account.unused.items())
        raise InputError(
            "No row of the log has all of a state, an action, a reward and a next state "
            f"({reasons}). If each row is an episode of its own, use a horizon of 1."
        )


def _unequal_gaps(rows: Trajectories, line: Timeline, goes_on: np.ndarray) -> list[str]:
    """At irregular times, an action may earn more in a step only because its steps are longer."""
    if line.times is None or not goes_on.any():
        return []
    gaps, actions = np.diff(line.times, append=0)[goes_on], rows.actions[goes_on]
    counts = np.bincount(actions)
    means = np.bincount(actions, gaps)[counts >= _LEAST_LATE] / counts[counts >= _LEAST_LATE]
    errors = gaps.std() / np.sqrt(counts[counts >= _LEAST_LATE])
    margins = np.maximum(_BEYOND_CHANCE * errors / np.sqrt(2), _LIKE_GAPS * gaps.mean() / 2)
    if not len(means) or (means - margins).max() <= (means + margins).min():
        return []
    return [
        f"The mean time to the next row is {means.min():.3g} after one action and "
        f"{means.max():.3g} after another. Each gap counts as one step, so a gain per step may be "
        "no gain per unit of time. Give the log a row for each fixed period. If it is the gain "
        "per step that you want, say --max-gap inf (max_gap in Python)."
    ]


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
            f"{of_endings:.0%} of endings come after a long gap in time, against {of_others:.0%} "
            "of other rows. A long gap counts as a missed visit and is left out, which would "
            "hide these endings. Say how long a step may be, with --max-gap (max_gap in "
            "Python). Give inf to keep every step."
        )
