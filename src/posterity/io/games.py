"""A game from an `.npz`, or from a table with a row for each outcome."""

import copy
import re
from typing import Any

import numpy as np

from posterity._core.errors import InputError
from posterity.io.archive import is_archive, read_arrays, read_shapes
from posterity.io.model_archive import as_arguments
from posterity.io.model_files import is_npz, start_among
from posterity.mdp.finite import Outcomes, mdp_from_outcomes
from posterity.mdp.game import Game
from posterity.mdp.labels import folded
from posterity.mdp.spaces import GameSpace
from posterity.mdp.validation import start_distribution

_COLUMNS = ("state", "next_state", "probability")
_ARRAYS = ("transitions", "rewards", "start", "terminal", "states", "players")
_OF_A_PLAYER = re.compile(r"(action|reward)[\s_-]*([^\s_-].*)", re.IGNORECASE)


def read_game(source: Any, start: Any = None) -> Game:
    """Read a game.

    Args:
        source: an `.npz` with `Game`'s arrays; or a CSV, TSV or Parquet file, or a pandas or Polars
            frame, with the columns state, next_state and probability, optionally terminated, and
            action_NAME and reward_NAME for each player.
        start: a state or a distribution. By default, that of the `.npz`, or the first state.
    """
    game = _from_arrays(source) if is_npz(source) else _from_table(source)
    return game if start is None else game_starting_from(game, start)


def holds_game(path: str) -> bool:
    """Whether a file holds a game, rather than an MDP."""
    if not is_npz(path):
        from posterity.io.loading import column_names

        names = column_names(path, _COLUMNS)
        return "action" not in map(folded, names) and len(players_named(names)) > 1
    shapes = read_shapes(path)
    if is_archive(shapes) or not {"transitions", "rewards"} <= set(shapes):
        return False
    moves, rewards = shapes["transitions"], shapes["rewards"]
    fits_batch = len(moves) == 4 and moves[1] == moves[3] and rewards in (moves, moves[:3])
    fits_game = len(moves) > 3 and rewards == (len(moves) - 2, *moves[:-1])
    return "players" in shapes or (fits_game and not fits_batch)


def players_named(columns: list[str]) -> dict[str, dict[str, str]]:
    """For each NAME with a column action_NAME: that column and any reward_NAME, by role."""
    found: dict[str, dict[str, str]] = {}
    names = {}
    for match in filter(None, (_OF_A_PLAYER.fullmatch(name.strip()) for name in columns)):
        found.setdefault(folded(match[2]), {})[match[1].lower()] = match[0]
        if match[1].lower() == "action":
            names[folded(match[2])] = match[2]
    return {name: found[key] for key, name in names.items()}


def game_starting_from(game: Game, start: Any) -> Game:
    moved = copy.copy(game)
    moved.start = start_distribution(start_among(start, game.states), game.space)
    return moved


def _from_arrays(path: Any) -> Game:
    arrays = read_arrays(path)
    if not set(_ARRAYS[:2]) <= set(arrays) <= set(_ARRAYS):
        raise InputError(
            f"{path} holds the arrays {list(arrays)[:20]}. A game needs transitions and rewards, "
            f"and may have only these besides: {', '.join(_ARRAYS[2:])}."
        )
    return Game(**as_arguments(arrays))


def _from_table(source: Any) -> Game:
    from posterity.io.columns import flags, labels, numbers
    from posterity.io.loading import column_names, open_table

    players = players_named(column_names(source, _COLUMNS))
    if not players:
        raise InputError("A game's table needs action_NAME and reward_NAME for each player.")
    acts = [columns["action"] for columns in players.values()]
    earns = [columns.get("reward", f"reward_{name}") for name, columns in players.items()]
    with open_table(source, [*_COLUMNS, *acts, *earns], ["terminated"]) as table:
        table.require(*_COLUMNS, *acts, *earns)
        ends = flags(table, "terminated") if "terminated" in table else np.zeros(len(table), bool)
        probability, *rewards = numbers(table, "probability", *earns)
        states, (state, next_state) = labels(table, "state", "next_state")
        actions, choices = zip(*(labels(table, column) for column in acts), strict=True)

    listed = GameSpace.of(states, list(actions), players=list(players))
    joint = np.ravel_multi_index([column for (column,) in choices], listed.action_counts)
    # Whether anything is at stake is all that the MDP needs to tell which states are terminal.
    at_stake = np.any(rewards, axis=0).astype(float)
    outcomes = Outcomes(state, joint, next_state, probability, at_stake, ends)
    mdp = mdp_from_outcomes(outcomes, states, listed.actions)

    allowed = mdp.allowed.reshape(-1, *listed.action_counts)
    axes = range(1, allowed.ndim)
    masks = [allowed.any(axis=tuple(other for other in axes if other != own)) for own in axes]
    space = GameSpace.of(mdp.states, list(actions), mdp.terminal, masks, list(players))
    if (missing := space.allowed & ~mdp.allowed).any():
        raise InputError(
            f"The table has no row for {space.name_pair(missing.argmax())}. The players "
            "choose independently, so list every combination of their actions in a state."
        )
    pairs = state * allowed[0].size + joint
    totals = np.maximum(np.bincount(pairs, probability, allowed.size), 1e-300)
    means = [np.bincount(pairs, probability * own, allowed.size) / totals for own in rewards]
    return Game(
        mdp.transitions,
        np.reshape(means, (len(players), *allowed.shape)),
        mdp.start,
        terminal=mdp.terminal,
        allowed=masks,
        states=mdp.states,
        players=list(players),
        actions=list(actions),
    )
