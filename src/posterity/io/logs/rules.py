"""What a user states apart from the log: rewards, allowed actions, a policy."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError, finite_number
from posterity.io.columns import numbers
from posterity.io.loading import open_table
from posterity.io.logs.labels import ONLY_STATE, Finder, key_of, sorted_labels
from posterity.io.logs.reading import Account, Reading
from posterity.io.table import Table, TableOptions
from posterity.mdp.labels import Labels
from posterity.mdp.spaces import FiniteSpace


class RewardRule(NamedTuple):
    """Rewards that the user states apart from the log."""

    reward: Callable[[int, int, int], float]  # of a state, action and outcome, each an index
    needs_outcome: bool


def reward_rule(reading: Reading, space: FiniteSpace) -> RewardRule:
    """Where an episode ends in no state, the user's rule is given None for the next state."""
    if callable(reading.reward):
        rule, takes = reading.reward, _arguments_taken(reading.reward)
    else:
        rule, takes = _tabled_rewards(reading, space)
    states = [*space.states, None]

    def reward_of(state: int, action: int, outcome: int) -> float:
        given = (states[state], space.actions[action], states[outcome])[:takes]
        reward = rule(*given)
        is_truth = isinstance(reward, bool | np.bool_)
        return finite_number(f"The reward of {given}", float(reward) if is_truth else reward)

    return RewardRule(reward_of, takes == 3)


def _arguments_taken(rule: Callable[..., Any]) -> int:
    parameters = inspect.signature(rule).parameters.values()
    takes = sum(p.default is p.empty and p.kind != p.VAR_KEYWORD for p in parameters)
    if takes not in (2, 3):
        raise InputError("A reward function takes (state, action) or (state, action, next_state).")
    return takes


def _tabled_rewards(reading: Reading, space: FiniteSpace) -> tuple[Callable[..., float], int]:
    roles = _roles(reading)
    states, actions = Finder(space.states), Finder(space.actions)

    @functools.cache
    def key(role: int, label: Any) -> Any:
        """A label of the log by its index, whatever its spelling; any other as it is."""
        place = (actions if role == 1 else states).get(label)
        return (key_of(label, as_numbers=False),) if place is None else place

    with open_table(
        reading.reward_table, ["reward"], _names(roles), _options(reading, roles)
    ) as table:
        columns = [_labels_in(table, choices) for choices in roles]
        given = [at for at, column in enumerate(columns) if column]
        if not given:
            raise InputError(f"{table.name} needs a column for the state, action or next_state.")
        table.require("reward")
        keys = list(zip(*([key(at, label) for label in columns[at]] for at in given), strict=True))
        [rewards] = numbers(table, "reward")
        listed = dict(zip(keys, rewards.tolist(), strict=True))
        clashes = {
            case for case, reward in zip(keys, rewards, strict=True) if listed[case] != reward
        }
        table.refuse_rows(
            np.flatnonzero([case in clashes for case in keys]),
            "different rewards for the same case",
            "Keep one of them.",
            show="reward",
        )

    def look_up(state: Any, action: Any, next_state: Any = None) -> float:
        named = [("state", state), ("action", action), ("next state", next_state)]
        if (case := tuple(key(at, named[at][1]) for at in given)) not in listed:
            described = ", ".join(f"{named[at][0]} {named[at][1]!r}" for at in given)
            raise InputError(f"{table.name} has no reward for {described}. Add a row for it.")
        return listed[case]

    return look_up, 3 if columns[2] else 2


def allowed_mask(
    reading: Reading, states: Labels, actions: Labels, terminal: Any, account: Account
) -> Any:
    """`[s, a]`, or None if any action is allowed anywhere."""
    rule = reading.allowed
    if callable(rule):
        return [
            [not ends and bool(rule(state, action)) for action in actions]
            for state, ends in zip(states, terminal, strict=True)
        ]
    if not (isinstance(rule, Mapping) or is_table(rule)):
        return rule
    if is_table(rule):
        pairs = [(state, action) for state, action, _ in _tabled_pairs(rule, reading)]
    else:
        pairs = [(state, action) for state in rule for action in _one_or_more(rule[state])]
    find_state, find_action = Finder(states), Finder(actions)
    places = [(find_state.get(state), find_action.get(action)) for state, action in pairs]
    if pairs and all(state is None for state, _ in places):
        find_state.find(pairs[0][0])
    for side, finder in enumerate((find_state, find_action)):
        absent = {pair[side]: None for pair in pairs if finder.get(pair[side]) is None}
        if absent:
            more = f" and {len(absent) - 1:,} more" if len(absent) > 1 else ""
            account.notes.append(
                f"The allowed pairs name the {finder.known.kind} {next(iter(absent))!r}{more}, "
                "which the log lacks. Check the spelling."
            )
    mask = np.ones((len(states), len(actions)), bool)
    mask[[state for state, _ in places if state is not None]] = False
    for place in places:
        if None not in place:
            mask[place] = True
    return mask


def stated_policy(policy: Any, reading: Reading, space: FiniteSpace) -> dict[Any, dict[Any, float]]:
    """In the space's labels, from a dict, a function of the state, or a table."""
    if callable(policy):
        live = (state for state, ends in zip(space.states, space.terminal, strict=True) if not ends)
        policy = {state: policy(state) for state in live}
    states, actions = Finder(space.states), Finder(space.actions)
    stated: dict[Any, dict[Any, float]] = {}
    for state, action, share in stated_shares(policy, reading):
        shares = stated.setdefault(space.states[states.find(state)], {})
        label = space.actions[actions.find(action)]
        shares[label] = shares.get(label, 0) + finite_number("A policy's probability", share)
    return stated


def stated_shares(policy: Any, reading: Reading) -> list[tuple[Any, Any, float]]:
    """The states, actions and probabilities of a policy that is a dict or a table."""
    if is_table(policy):
        return list(_tabled_pairs(policy, reading))
    return [
        (state, action, share)
        for state, choice in policy.items()
        for action, share in (choice if isinstance(choice, Mapping) else {choice: 1}).items()
    ]


def is_table(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) or hasattr(source, "columns")


def _one_or_more(actions: Any) -> Sequence[Any]:
    return list(actions) if np.iterable(actions) and not isinstance(actions, str) else [actions]


def _tabled_pairs(source: Any, reading: Reading) -> Iterator[tuple[Any, Any, float]]:
    """Each row's state, action and probability, which is 1 if there is no such column."""
    roles = _roles(reading)[:2]
    with open_table(
        source, [], [*_names(roles), "probability", "step"], _options(reading, roles)
    ) as table:
        if "step" in table and len(sorted_labels(table, "step")[0]) > 1:
            raise InputError(
                f"{table.name} has several steps, but a table applies to every step alike. Keep "
                "the rows of one step."
            )
        states, actions = (_labels_in(table, choices) for choices in roles)
        if not (states or reading.state):  # a log with no state has just one
            states = [ONLY_STATE] * len(actions)
        if not (states and actions):
            raise InputError(f"{table.name} needs the columns state and action.")
        shares = numbers(table, "probability")[0] if "probability" in table else np.ones(len(table))
    return zip(states, actions, shares.tolist(), strict=True)


def _roles(reading: Reading) -> list[list[tuple[str, ...]]]:
    """The columns that may hold the state, action and next state: the log's, or the plain one."""
    return [
        [reading.state, ("state",)],
        [(reading.action,), ("action",)],
        [reading.next_state or ("next_state",), ("next_state",)],
    ]


def _names(roles: list[list[tuple[str, ...]]]) -> list[str]:
    return list(dict.fromkeys(name for choices in roles for names in choices for name in names))


def _options(reading: Reading, roles: list[list[tuple[str, ...]]]) -> TableOptions:
    """Labels stay as they are written, to be matched with the log's."""
    return replace(reading.table_options, categorical=_names(roles), missing=())


def _labels_in(table: Table, choices: list[tuple[str, ...]]) -> list[Any]:
    """Each row's label, from the first choice of columns that the table has."""
    for names in choices:
        if names and all(name in table for name in names):
            table.require(*names)
            parts = [sorted_labels(table, name) for name in names]
            columns = [[found[code] for code in codes] for found, (codes,) in parts]
            return columns[0] if len(names) == 1 else list(zip(*columns, strict=True))
    return []
