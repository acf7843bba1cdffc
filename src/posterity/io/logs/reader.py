"""`read_log`: a table in, `Trajectories` out, for finite states, measured states and games.

The table's columns become arrays, the rows are put in order of subject and time, and each row is
linked to the state that followed. Every row is then a step, or is counted with the reason why not.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError
from posterity.io.columns import flags, numbers
from posterity.io.logs.choices import (
    check_clusters,
    read_available,
    read_clusters,
    with_forced_steps,
)
from posterity.io.logs.labels import (
    StateColumns,
    as_declared,
    is_quantity,
    read_states,
    refuse_continuous,
    refuse_identifiers,
    refuse_subjects,
    sorted_labels,
)
from posterity.io.logs.probabilities import check_probabilities, read_probabilities
from posterity.io.logs.reading import Account, GameReading, Reading, open_log
from posterity.io.logs.rules import RewardRule, allowed_mask, reward_rule
from posterity.io.logs.steps import (
    find_steps,
    following,
    has_reward,
    is_decision,
    is_known,
    is_terminal,
    nearest_groups,
    with_endings_in_proportion,
)
from posterity.io.logs.timeline import Clock, Timeline, timeline
from posterity.io.table import Table
from posterity.mdp.columns import LARGEST, ColumnSpace, Variables
from posterity.mdp.continuous import known_rewards
from posterity.mdp.labels import Labels
from posterity.mdp.spaces import FiniteSpace, GameSpace
from posterity.mdp.trajectories import MAX_REWARD, Trajectories

_MANY_ACTIONS = 500
_FOR_FINITE_STATES = ("bins", "terminal_states", "reward_table", "allowed", "states")


@dataclass(frozen=True, eq=False)
class Dataset:
    """A log, as it was read.

    Attributes:
        trajectories: its whole steps. They may hold actions that the space does not allow. An
            episode is an index into their `starts`.
        incomplete: its other choices, each with a state and an action. A reward that the log
            lacks is NaN, and a next state that it lacks is −1 or NaN.
        account: what became of each row.
        reading: how it was read, with every column that was found.
        is_choice: for each step, whether there was a choice of action.
        clusters: each step's cluster, if the user named any.
        subjects_read: how many subjects the log has, with or without a whole step.
        reward_rule: with finite states, the rewards if the user stated them apart from the log.
        clock: how its times turn into steps.
        costs: whether the rewards are the log's costs, negated.
    """

    trajectories: Trajectories
    incomplete: Trajectories
    account: Account
    reading: Reading
    is_choice: np.ndarray
    clusters: np.ndarray | None
    subjects_read: int
    reward_rule: RewardRule | None = None
    clock: Clock = field(default_factory=Clock)
    costs: bool = False

    def choices(self) -> Trajectories:
        """The steps in which there was a choice."""
        return self.trajectories if self.is_choice.all() else self.trajectories.rows(self.is_choice)

    def allowed_steps(self) -> Trajectories:
        """The steps that a posterior learns from: with finite states, those of allowed actions."""
        steps = self.trajectories
        if not isinstance(steps.space, FiniteSpace):
            return steps
        return Trajectories(steps.space, *steps).rows(steps.space.allowed.ravel()[steps.pairs])


def read_log(
    source: Any, reading: Reading, horizon: int = 0, variables: Variables | None = None
) -> Dataset:
    """Read a file or a data frame.

    Args:
        reading: which column is which. A `GameReading` makes the actions joint.
        horizon: if there is one, a row that can only be its last step needs no next state.
        variables: if given, the state's columns are real numbers or categories. Lags are taken
            from each subject's earlier rows.
    """
    for name in _FOR_FINITE_STATES if variables else ():
        if getattr(reading, name):
            raise InputError(f"{name} is for finite states, so leave it out with this model.")
    with open_log(source, reading, horizon) as (table, reading):
        account = Account(len(table))
        if variables is None:
            labelled = read_states(table, reading, horizon)
            states = labelled.columns
            reading = replace(reading, bins=labelled.cuts)
        else:
            states, categories = _read_measurements(table, reading)
        read = read_rows(table, reading, states, horizon, account, variables is None)
    rows, line, timing, actions, available, clusters = read

    space: FiniteSpace | ColumnSpace
    if variables is None:
        space = _finite_space(labelled, actions, reading, account)
        now, *given = (column[line.rows] for column in states)
    else:
        space = ColumnSpace.of(variables, actions[0], categories)
        now, *given = np.hsplit(np.transpose(states)[line.rows], 2 if reading.next_state else 1)
    after = given[0] if given else following(now, line, np.nan if variables else -1)
    rows = replace(rows, space=space, states=now, next_states=after)
    read.check_probabilities(reading, space.actions)
    link = _link_measured if variables else _link_finite
    rows, available = with_forced_steps(rows, available, reading, account, horizon)
    rows, used = link(rows, line, timing, account, horizon)
    steps, incomplete, rule = _with_rewards(rows, used, available, reading, account)
    named = clusters[used] if reading.cluster else None
    subjects = int(line.subject[-1]) + 1
    return Dataset(
        steps, incomplete, account, reading, available[used], named, subjects, rule, line.clock
    )


class OrderedRows(NamedTuple):
    """A table's rows in order of subject and time. Their states are still indices into it."""

    rows: Trajectories
    line: Timeline
    timing: Reading  # the reading by which they were put in order
    actions: list[Labels]  # of each player
    available: np.ndarray
    clusters: np.ndarray

    def check_probabilities(self, reading: Reading, actions: Labels) -> None:
        if self.rows.probabilities is not None:
            groups = self.clusters if reading.cluster else self.line.subject
            check_probabilities(
                reading, actions, self.rows.actions, self.rows.probabilities, groups
            )


def read_rows(
    table: Table,
    reading: Reading,
    states: list[np.ndarray],
    horizon: int,
    account: Account,
    checks_actions: bool = True,
) -> OrderedRows:
    """Read all but the `states`, which serve only to tell a repeated row from a different one."""
    actions, chosen = _read_actions(table, reading, checks_actions)
    available = read_available(table, reading)
    rewards, probabilities = _read_outcomes(table, reading, actions, chosen, available)
    marks, cuts = (
        flags(table, name) if name else np.zeros(account.rows, bool)
        for name in (reading.terminated, reading.truncated)
    )
    account.notes += _notes_on_labels(table, reading)
    timing = reading
    if horizon == 1 and not reading.reward_on_arrival:  # then order and gaps do not matter
        timing = replace(reading, max_gap=np.inf, time=reading.time if reading.subject else None)
    clusters = read_clusters(table, reading)
    contents = [*states, chosen, *rewards.T, marks, probabilities]
    contents += [available, clusters] if reading.available or reading.cluster else []
    line = timeline(table, timing, contents, account, marks | cuts if horizon != 1 else None)
    if timing.time is None and reading.subject and horizon != 1 and not line.is_last.all():
        raise InputError("A subject has several rows, so name the column of their times.")
    if reading.truncated:
        line = line.cut_short(cuts[line.rows], has_action=chosen[line.rows] >= 0)
    rows: Trajectories = Trajectories(
        None,
        line.rows,
        chosen[line.rows],
        rewards[line.rows],
        line.rows,
        marks[line.rows],
        truncated=line.is_cut if reading.truncated else None,
        subjects=line.subject,
        probabilities=probabilities[line.rows] if reading.probability else None,
    )
    check_clusters(clusters := clusters[line.rows], line)
    return OrderedRows(rows, line, timing, actions, available[line.rows], clusters)


def _notes_on_labels(table: Table, reading: Reading) -> list[str]:
    """Among words, a marker such as NA might have been meant as one more."""
    notes = list(filter(None, map(table.about_markers, (*reading.state, *reading.action_columns))))
    if not reading.state:
        notes.append("The log has no state, so one action is chosen for all. --state names one.")
    return notes


def _read_measurements(table: Table, reading: Reading) -> tuple[list[np.ndarray], dict[str, Any]]:
    """The columns of the state and any next state, and the labels of those that are categories."""
    if not reading.state:
        raise InputError("This model needs a state. Name its columns.")
    read, categories = dict[str, np.ndarray](), {}
    for at, name in enumerate(reading.state):
        is_flag = not table.is_categorical(name) and table.all_match(name, "(?i)true|false")
        if not (is_flag or is_quantity(table, name)):
            refuse_identifiers(table, name)
            refuse_subjects(table, name, reading)
            refuse_continuous(table, name, "Leave it out of categorical, or group its values")
            own = name, *reading.next_state[at : at + 1]
            categories[name], codes = sorted_labels(table, *own)
            read |= zip(own, (np.where(x < 0, np.nan, x) for x in codes), strict=True)
    names = *reading.state, *reading.next_state
    quantities = [name for name in names if name not in read]
    read |= zip(quantities, numbers(table, *quantities), strict=True)
    columns = [read[name] for name in names]
    too_large = np.flatnonzero((np.abs(columns) > LARGEST).any(axis=0))
    table.refuse_rows(too_large, f"a state beyond ±{LARGEST:g}", "Rescale it.")
    return columns, categories


def _read_actions(
    table: Table, reading: Reading, are_checked: bool
) -> tuple[list[Labels], np.ndarray]:
    """Each player's actions, and each row's index: in a game, that of the joint action."""
    actions, choices = [], []
    for own in reading.for_each_player():
        if are_checked and own.actions is None:
            refuse_continuous(table, own.action, "Group its values into a few actions")
        refuse_subjects(table, own.action, reading)
        if own.actions is None and (are_checked or not table.all_match(own.action, r"[-+.,\d]+")):
            refuse_identifiers(table, own.action, most=_MANY_ACTIONS)
        labels, (chosen,) = as_declared("action", own.actions, *sorted_labels(table, own.action))
        actions.append(labels)
        choices.append(chosen)
    if not isinstance(reading, GameReading):
        return actions, choices[0]
    counts = GameSpace.of(1, actions, players=reading.players).action_counts
    joint = np.ravel_multi_index(choices, counts, mode="clip")
    return actions, np.where(np.min(choices, axis=0) < 0, -1, joint)


def _read_outcomes(
    table: Table, reading: Reading, actions: list[Labels], chosen: np.ndarray, available: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rewards `[row, column]`, and the probabilities of the `chosen` actions."""
    names = sorted(set(filter(None, (*reading.reward_columns, reading.probability))))
    read = dict(zip(names, numbers(table, *names), strict=True))
    rewards = np.reshape([read[name] for name in reading.reward_columns], (-1, len(chosen))).T
    too_large = np.flatnonzero((np.abs(rewards) > MAX_REWARD).any(axis=1))
    table.refuse_rows(too_large, "a reward beyond ±1e100", "Rescale the rewards.")
    if not reading.probability:
        return rewards, np.broadcast_to(np.nan, len(chosen))
    if len(actions) > 1 and reading.probability_of is not None:
        raise InputError("In a game, give the probability of the joint action that was taken.")
    logged = np.where(available, read[reading.probability], np.nan)
    return rewards, np.where(
        available, read_probabilities(table, reading, actions[0], chosen, logged), 1
    )


def _finite_space(
    states: StateColumns, actions: list[Labels], reading: Reading, account: Account
) -> FiniteSpace:
    labels, terminal, _, unseen, _ = states
    account.notes += [f"The terminal state {name!r} never occurs." for name in unseen]
    allowed = [
        allowed_mask(own, labels, choices, terminal, account)
        for own, choices in zip(reading.for_each_player(), actions, strict=True)
    ]
    if isinstance(reading, GameReading):
        return GameSpace.of(labels, actions, terminal, allowed, reading.players)
    return FiniteSpace.of(labels, actions[0], terminal, allowed[0])


def _link_finite(
    rows: Trajectories, line: Timeline, reading: Reading, account: Account, horizon: int
) -> tuple[Trajectories, np.ndarray]:
    """The rows with where each led, and which of them are whole steps."""
    is_marked, is_final = rows.terminated, _is_final(rows, line, horizon)
    if horizon > 1:  # only in states met at no other step, as in a trial with stages
        is_final = is_final & ~np.isin(rows.states, rows.states[~_at_last_step(line, horizon)])
    rows, used = find_steps(rows, line, reading, account, is_final)
    if not (reading.next_state or reading.reward_on_arrival):
        # The row after an ending begins a new episode, so it is not where the ending led.
        is_unseen = rows.terminated & ~is_terminal(rows.space, rows.next_states)
        rows = replace(rows, next_states=np.where(is_unseen, -1, rows.next_states))
    if horizon > 1:
        rows, used = _without_time_limit(rows, used, horizon, account)
    if (used & rows.terminated & is_marked).any():
        group = np.where(is_decision(rows), rows.pairs, -1)
        used = with_endings_in_proportion(rows, used, group, is_marked, account)
    return rows, used


def _is_final(rows: Trajectories, line: Timeline, horizon: int) -> np.ndarray | bool:
    """Rows that a subject ends with, at a horizon's last step."""
    if horizon <= 1:
        return horizon == 1
    return _at_last_step(line, horizon) & line.is_last & ~is_known(rows.next_states)


def _at_last_step(line: Timeline, horizon: int) -> np.ndarray:
    index = np.arange(len(line.rows))
    return (
        index - np.maximum.accumulate(np.where(np.roll(line.is_last, 1), index, 0)) == horizon - 1
    )


def _without_time_limit(
    rows: Trajectories, used: np.ndarray, horizon: int, account: Account
) -> tuple[Trajectories, np.ndarray]:
    """Endings that come at the horizon's last step, without fail, are no risk at earlier steps."""
    is_last = rows.steps == horizon - 1
    last, earlier = used & is_last, used & ~is_last
    reaches_terminal = is_terminal(rows.space, rows.next_states)
    unnamed = rows.terminated & ~reaches_terminal
    if not (rows.terminated[last].all() and unnamed[last].any()):
        return rows, used
    if (rows.next_states[last] >= 0).all() and not unnamed[earlier].any():
        return replace(rows, terminated=reaches_terminal), used
    reason = (
        "a horizon's last step, which hides what follows (to use it, put the step in the state)"
    )
    recurs = np.isin(rows.states, rows.states[earlier])
    return rows, account.set_aside(used, last & recurs, reason)


def _link_measured(
    rows: Trajectories, line: Timeline, reading: Reading, account: Account, horizon: int
) -> tuple[Trajectories, np.ndarray]:
    """As `_link_finite`. An ending whose next state was not seen keeps its own in that place."""
    space, values, is_marked = rows.space, rows.states, rows.terminated
    rows, used = find_steps(rows, line, reading, account, _is_final(rows, line, horizon))
    begins_anew = not (reading.next_state or reading.reward_on_arrival)
    is_unseen = rows.terminated & (begins_anew | ~is_known(rows.next_states))
    after = np.where(is_unseen[:, None], values, rows.next_states)
    goes_on = is_decision(rows) & ~(line.is_last | line.before_gap | rows.terminated)
    follows = np.roll(goes_on, 1) & (np.roll(after, 1, axis=0) == values).all(axis=1)

    lags = range(1, space.variables.lags + 1)
    earlier = [np.roll(values, lag, axis=0) for lag in lags]
    earlier_actions = [np.roll(space.codes[rows.actions], lag) for lag in lags]
    states = np.column_stack([values, *earlier, *earlier_actions])
    lacks_lags = np.zeros(rows.size, bool)
    for lag in lags:
        lacks_lags |= ~np.roll(follows, lag - 1)
    states[lacks_lags] = np.nan
    used = account.set_aside(used, lacks_lags, "the earlier rows for its lags are lacking")
    if not used.any():
        raise InputError(
            f"No row of the log has the {len(lags)} earlier rows that the lags need. Use fewer "
            "lags."
        )
    actions = rows.actions.astype(np.int64)
    rows = replace(
        rows, states=states, actions=actions, next_states=space.advance(states, actions, after)
    )

    went_on = is_decision(rows) & ~rows.terminated & has_reward(rows)
    endings = used & rows.terminated & is_marked
    if endings.any() and (went_on & ~used).any():
        group = nearest_groups(rows, went_on, endings)
        used = with_endings_in_proportion(rows, used, group, endings, account)

    # An episode starts with its first whole step, since the rows before it may lack their lags.
    assert rows.episodes is not None
    is_start = np.zeros(rows.size, bool)
    is_start[np.flatnonzero(used)[np.diff(rows.episodes[used], prepend=-1) > 0]] = True
    return replace(rows, episodes=np.cumsum(is_start) - 1, starts=states[is_start]), used


def _with_rewards(
    rows: Trajectories, used: np.ndarray, available: np.ndarray, reading: Reading, account: Account
) -> tuple[Trajectories, Trajectories, RewardRule | None]:
    """Part the whole steps from the other decisions, and fill in their rewards."""
    space, rule = rows.space, None
    is_incomplete = is_decision(rows) & available & ~used
    if reading.reward_columns:
        rewards = rows.rewards.reshape(rows.size, *space.reward_shape)
    else:
        rewards = np.zeros((rows.size, *space.reward_shape))
    rows = replace(rows, rewards=rewards)
    steps = rows.rows(used)
    if isinstance(space, ColumnSpace):
        if not reading.reward_columns:
            transitions = steps.states, steps.actions, steps.next_states
            steps = replace(steps, rewards=known_rewards(reading.reward, space, *transitions))
        return steps, rows.rows(is_incomplete), None

    if not (reading.reward_columns or isinstance(space, GameSpace)):
        rule = reward_rule(reading, space)
        steps = replace(steps, rewards=_ruled_rewards(steps, rule))
    if steps.probabilities is not None:
        steps = replace(steps, probabilities=_filled_probabilities(steps, account))
    is_unnamed = steps.outcomes == len(space.states)
    steps = replace(steps, next_states=np.where(is_unnamed, -1, steps.next_states))
    return steps, rows.rows(is_incomplete), rule


def _filled_probabilities(steps: Trajectories, account: Account) -> np.ndarray:
    assert steps.probabilities is not None
    missing = np.isnan(steps.probabilities)
    if not missing.any():
        return steps.probabilities
    account.notes.append(
        f"{missing.sum():,} rows have no probability, so their action's share of the state's "
        "rows stands in."
    )
    frequency = np.bincount(steps.pairs)[steps.pairs] / np.bincount(steps.states)[steps.states]
    return np.where(missing, frequency, steps.probabilities)


def _ruled_rewards(steps: Trajectories, rule: RewardRule) -> np.ndarray:
    """The rule is called once for each distinct state, action and next state."""
    ended = len(steps.space.states)
    shape = (*steps.space.shape, ended + 1)
    arrival = np.where(steps.next_states < 0, ended, steps.next_states)
    cells = np.ravel_multi_index((steps.states, steps.actions, arrival), shape)
    distinct, places = np.unique(cells, return_inverse=True)
    cases = zip(*(index.tolist() for index in np.unravel_index(distinct, shape)), strict=True)
    return np.array([rule.reward(*case) for case in cases])[places]
