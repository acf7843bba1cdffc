"""A log of a game: that of an MDP whose actions are joint, with a reward for each player."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from posterity._core.errors import InputError
from posterity.io.columns import numbers
from posterity.io.games import players_named
from posterity.io.loading import column_names
from posterity.io.logs.finite import read_log
from posterity.io.logs.naming import as_declared, sorted_labels
from posterity.io.logs.reading import Reading
from posterity.io.logs.rules import allowed_mask
from posterity.io.logs.steps import Entries, read_entries
from posterity.io.table import Table
from posterity.mdp.labels import Labels
from posterity.mdp.log import Log
from posterity.mdp.spaces import GameSpace, by_player


class GameLog(NamedTuple):
    space: GameSpace
    joint: Log  # its rewards only number the distinct rows of `rewards`
    rewards: np.ndarray  # [row, k], or no columns if they were not read


@dataclass(frozen=True, kw_only=True)
class _JointReading(Reading):
    players_columns: tuple[str, ...]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*super().columns, *self.players_columns]))


def read_game_log(
    source: Any, action: Any, reward: Any, has_rewards: bool, horizon: int, **options: Any
) -> GameLog:
    """`options` are those of `Reading`, with `actions` and `allowed` given for each player."""
    players, acts, earns = _columns(source, action, reward, options.get("state", "state"))
    earns = earns if has_rewards else []
    declared, rules = (
        _each(name, options.pop(name, None), players) for name in ("actions", "allowed")
    )
    first_reward = earns[0] if earns else lambda state, action: 0
    reading = _JointReading(
        action=acts[0], reward=first_reward, players_columns=(*acts, *earns), **options
    )
    actions: list[Labels] = []
    distinct: list[np.ndarray] = []

    def read_choices(table: Table, reading: Reading) -> tuple[Labels, Entries]:
        choices = []
        for column, listed in zip(acts, declared, strict=True):
            own, (chosen,) = as_declared("action", listed, *sorted_labels(table, column))
            actions.append(own)
            choices.append(chosen)
        space = GameSpace.of(1, actions, players=players)
        joint = np.ravel_multi_index(choices, space.action_counts, mode="clip")
        entries = read_entries(table, reading, np.where(np.min(choices, axis=0) < 0, -1, joint))
        if not earns:
            return space.actions, entries
        rewards = np.column_stack(numbers(table, *earns))
        rows, number = np.unique(np.nan_to_num(rewards), axis=0, return_inverse=True)
        distinct.append(rows)
        numbered = np.where(np.isnan(rewards).any(axis=1), np.nan, number.ravel())
        return space.actions, entries._replace(reward=numbered)

    log = read_log(source, reading, horizon, read_choices)
    states, terminal = log.space.states, log.space.terminal
    masks = [
        allowed_mask(
            replace(reading, action=column, allowed=rule), states, own, terminal, log.account
        )
        for column, own, rule in zip(acts, actions, rules, strict=True)
    ]
    rewards = distinct[0][log.reward.astype(np.intp)] if earns else np.empty((len(log), 0))
    return GameLog(GameSpace.of(states, actions, terminal, masks, players), log, rewards)


def _columns(
    source: Any, action: Any, reward: Any, state: Any
) -> tuple[Labels, list[str], list[str]]:
    """The players, and the columns of their actions and of their rewards."""
    if action is None:
        found = players_named(column_names(source, [state] if isinstance(state, str) else state))
        action = {name: columns["action"] for name, columns in found.items()}
    if not (isinstance(action, Mapping | list | tuple) and action):
        raise InputError(
            "A game's log needs a column action_NAME for each player. Or list the players' columns "
            "as action=[...] and reward=[...]."
        )
    names = action if isinstance(action, Mapping) else players_named(list(action))
    players = Labels("player", list(names if len(names) == len(action) else action))
    if reward is None:
        reward = [f"reward_{player}" for player in players]
    return players, by_player("action", action, players), by_player("reward", reward, players)


def _each(name: str, given: Any, players: Labels) -> list[Any]:
    return [None] * len(players) if given is None else by_player(name, given, players)
