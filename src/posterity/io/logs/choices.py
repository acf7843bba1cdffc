"""What a log says of its design: the rows in which there was a choice, and the clusters."""

from dataclasses import replace

import numpy as np

from posterity._core.errors import InputError
from posterity.io.columns import flags, ranks
from posterity.io.logs.reading import Account, Reading
from posterity.io.logs.steps import has_reward, is_known, is_terminal
from posterity.io.logs.timeline import Timeline
from posterity.io.table import Table
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.trajectories import Trajectories


def read_available(table: Table, reading: Reading) -> np.ndarray:
    """Whether there was a choice in each row."""
    if reading.available is None:
        return np.ones(len(table), bool)
    table.require(reading.available)
    return flags(table, reading.available)


def read_clusters(table: Table, reading: Reading) -> np.ndarray:
    """Each row's cluster, which is 0 throughout if none are named."""
    if not reading.cluster:
        return np.broadcast_to(0, len(table))
    table.require(*reading.cluster)
    return ranks(table, *reading.cluster)


def check_clusters(clusters: np.ndarray, line: Timeline) -> None:
    if (np.diff(clusters) != 0)[~line.is_last[:-1]].any():
        raise InputError(
            "A subject's rows lie in more than one cluster. Give each subject one cluster, or "
            "name the cluster's column as part of the subject too."
        )


def with_forced_steps(
    rows: Trajectories, available: np.ndarray, reading: Reading, account: Account, horizon: int
) -> tuple[Trajectories, np.ndarray]:
    """A row with no choice needs no action, so that its reward counts. It takes the first.

    Nor is there a choice in a state that has rewards and never an action, such as that of the
    responders in a trial of two stages.
    """
    lacks_action = rows.actions < 0
    if not lacks_action.any():
        return rows, available
    marks_arrival = reading.reward_on_arrival or (lacks_action | ~rows.terminated).all()
    shows_ending = (
        rows.terminated if marks_arrival else np.roll(rows.terminated, 1) & ~rows.terminated
    )
    is_open = lacks_action & is_known(rows.states) & ~is_terminal(rows.space, rows.states)
    is_open &= ~shows_ending
    reads_own_reward = bool(reading.reward_columns) and not reading.reward_on_arrival
    if isinstance(rows.space, FiniteSpace) and horizon != 1 and reads_own_reward:
        is_forced = is_open & has_reward(rows) & ~np.isin(rows.states, rows.states[~lacks_action])
        if count := np.count_nonzero(is_forced & available):
            account.notes.append(
                f"{count:,} rows have a reward in a state in which no action is ever taken, so "
                "they are read as steps with no choice."
            )
        available = available & ~is_forced
    return replace(rows, actions=np.where(is_open & ~available, 0, rows.actions)), available
