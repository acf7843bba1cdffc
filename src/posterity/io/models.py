"""Models and games in files: a table with a row for each outcome, or the arrays of an `.npz`."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from posterity._core.errors import InputError
from posterity._core.types import Columns, Start, TableLike
from posterity.io.archive import is_archive, open_archive, read_arrays, read_shapes, write_archive
from posterity.io.columns import flags, labels, loosely, numbers, players_named
from posterity.io.files import PathLike
from posterity.io.loading import column_names, open_table
from posterity.io.table import Table, TableOptions
from posterity.mdp.finite import MDP, Outcomes, checked_model, mdp_from_outcomes
from posterity.mdp.game import Game, game_from_outcomes
from posterity.mdp.labels import Labels, folded
from posterity.mdp.objectives import objective_from_json, objective_to_json
from posterity.mdp.spaces import AddedEnd, GameSpace
from posterity.mdp.validation import start_distribution

VERSION = 2
_MODEL_COLUMNS = ("state", "action", "next_state", "probability", "reward")
_GAME_COLUMNS = ("state", "next_state", "probability")
_GAME_VERSION = 1
_REQUIRED = ("transitions", "rewards")
_MODEL_ARRAYS = (
    "start",
    "terminal",
    "allowed",
    "states",
    "actions",
    "reward_noise",
    "reward_range",
    "layout",
)
_GAME_ARRAYS = ("start", "terminal", "states", "players")
_SPARSE_PARTS = ("data", "indices", "indptr")

Model = TypeVar("Model", MDP, Game)


def read_model(
    source: TableLike,
    start: Start | None = None,
    *,
    sheet: str | int | None = None,
    categorical: Columns = (),
    not_missing: str | Sequence[str] = (),
) -> MDP:
    """Read a model from a table with a row for each outcome, or from an `.npz`.

    Args:
        source: a table, as a file or a pandas or Polars frame, with the columns state, action,
            next_state, probability and reward, and optionally terminated. Rows that repeat a next
            state add up. Or an `.npz`, from `write_model` or with `MDP`'s arrays.
        start: a state or a distribution. By default, that of the `.npz`, or the first state.
        sheet: a workbook's sheet, by name or counted from 1. By default, the one with the columns.
        categorical: the columns whose cells are codes, so that 1.1 and 1.10 are two labels.
        not_missing: markers for missing, such as "NA", that are labels in this table.

    Returns:
        The model. An action is allowed in the states where the table has rows for it.

    Example:
        >>> import pandas as pd, posterity as po
        >>> rows = [("new", "run", "worn", 1, 5), ("worn", "mend", "new", 1, -2)]
        >>> columns = ["state", "action", "next_state", "probability", "reward"]
        >>> po.read_model(pd.DataFrame(rows, columns=columns)).states
        ['new', 'worn']
    """
    path = _npz_path(source)
    options = TableOptions(sheet, categorical, not_missing=not_missing)
    mdp = _from_arrays(path, "model") if path else _model_from_table(source, options)
    return mdp if start is None else starting_from(mdp, start)


def read_game(
    source: TableLike,
    start: Start | None = None,
    *,
    sheet: str | int | None = None,
    categorical: Columns = (),
    not_missing: str | Sequence[str] = (),
) -> Game:
    """Read a game from a table with a row for each outcome, or from an `.npz`.

    Args:
        source: a table, as a file or a pandas or Polars frame, with the columns state, next_state
            and probability, optionally terminated, and action_NAME and reward_NAME for each
            player. Or an `.npz` with `Game`'s arrays, or from `write_model`.
        start: a state or a distribution. By default, that of the `.npz`, or the first state.
        sheet: a workbook's sheet, by name or counted from 1. By default, the one with the columns.
        categorical: the columns whose cells are codes, so that 1.1 and 1.10 are two labels.
        not_missing: markers for missing, such as "NA", that are labels in this table.

    Returns:
        The game, with its players in the order of their columns.

    Example:
        >>> import pandas as pd, posterity as po
        >>> table = pd.DataFrame({"action_row": [0, 0, 1, 1], "action_column": [0, 1, 0, 1]})
        >>> table = table.assign(reward_row=[1, -1, -1, 1], reward_column=[-1, 1, 1, -1])
        >>> po.read_game(table.assign(state=0, next_state=0, probability=1)).players
        ['row', 'column']
    """
    if path := _npz_path(source):
        game = _from_arrays(path, "game")
    else:
        game = _game_from_table(source, TableOptions(sheet, categorical, not_missing=not_missing))
    return game if start is None else starting_from(game, start)


def write_model(mdp: MDP | Game, path: PathLike, *, force: bool = False) -> None:
    """Save the whole of a model, for `read_model`: its arrays, labels, noise and objective.

    Args:
        mdp: the model, or a game for `read_game`. Its labels must be text, numbers or tuples of
            them.
        path: the file to write, which ends in `.npz`.
        force: whether to replace a file that is not an earlier saved model.

    Example:
        >>> import tempfile, posterity as po
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     po.write_model(po.riverswim(), f"{folder}/river.npz")
        ...     len(po.read_model(f"{folder}/river.npz").states)
        6
    """
    if not _npz_path(path):
        raise InputError(f"A model is saved as an .npz file, so {path} needs that ending.")
    if isinstance(mdp, Game):
        _write_game(mdp, path, force)
        return
    arrays = _stored_arrays(checked_model(mdp)) | {"allowed": mdp.allowed}
    if mdp.stated_range:
        arrays["reward_range"] = np.array(mdp.stated_range)
    if mdp.reward_noise is not None:
        arrays["reward_noise"] = np.asarray(mdp.reward_noise)
    if mdp.unmerged is not None:
        arrays["unmerged"] = mdp.unmerged
    document = {
        "states": labels_to_json(mdp.states),
        "actions": labels_to_json(mdp.actions),
        "objective": mdp.objective and objective_to_json(mdp.objective),
        "time_limit": mdp.time_limit,
        "costs": mdp.costs,
        "components": mdp.components,
    }
    write_archive(path, "model", VERSION, document, arrays, force=force)


def _stored_arrays(model: MDP | Game) -> dict[str, np.ndarray]:
    arrays = {"start": model.start, "terminal": model.space.terminal}
    for name in _REQUIRED:
        if sparse.issparse(array := getattr(model, name)):
            arrays |= {f"{name}_{part}": getattr(array, part) for part in _SPARSE_PARTS}
        else:
            arrays[name] = array
    return arrays


def _write_game(game: Game, path: PathLike, force: bool) -> None:
    masks = {f"allowed_{k}": own.allowed for k, own in enumerate(game.space.own)}
    document = {
        "states": labels_to_json(game.states),
        "players": labels_to_json(game.players),
        "actions": list(map(labels_to_json, game.actions)),
        "objective": game.objective and objective_to_json(game.objective),
    }
    write_archive(path, "game", _GAME_VERSION, document, _stored_arrays(game) | masks, force=force)


def starting_from(model: Model, start: Any) -> Model:
    """The same model or game from another start, which may be text, as a command gives it."""
    states = model.states
    if isinstance(start, str) and states.get(start) is None:
        alike = [state for state in states if folded(state) == folded(start)]
        start = alike[0] if len(alike) == 1 else start
    elif isinstance(states[-1], AddedEnd) and np.shape(start) == (len(states) - 1,):
        start = np.append(start, 0)
    moved = copy.copy(model)
    moved.start = start_distribution(start, model.space)
    return moved


def holds_game(path: str) -> bool:
    """Whether a file holds a game, rather than an MDP."""
    if not _npz_path(path):
        names = column_names(path, _GAME_COLUMNS)
        return "action" not in map(folded, names) and len(players_named(names)) > 1
    shapes = read_shapes(path)
    if is_archive(shapes):
        return "allowed_0" in shapes
    if not set(_REQUIRED) <= set(shapes):
        return False
    moves, rewards = shapes["transitions"], shapes["rewards"]
    fits_batch = len(moves) == 4 and moves[1] == moves[3] and rewards in (moves, moves[:3])
    fits_game = len(moves) > 3 and rewards == (len(moves) - 2, *moves[:-1])
    return "players" in shapes or (fits_game and not fits_batch)


# Tables


class _Listing(NamedTuple):
    outcomes: Outcomes
    states: list[Any]
    actions: list[Any]


def _model_from_table(source: TableLike, options: TableOptions) -> MDP:
    with open_table(source, _MODEL_COLUMNS, ["terminated"], options) as table:
        table.require(*_MODEL_COLUMNS)
        columns = [*numbers(table, "probability", "reward"), _endings(table)]
        exact = _listing(table, columns, any_case=False)
        if all(len(set(map(loosely, names))) == len(names) for names in exact[1:]):
            return mdp_from_outcomes(*exact)
        return _valid_listing(table.name, exact, _listing(table, columns, any_case=True))


def _endings(table: Table) -> np.ndarray:
    return flags(table, "terminated") if "terminated" in table else np.zeros(len(table), bool)


def _listing(table: Table, columns: list[np.ndarray], any_case: bool) -> _Listing:
    states, (state, next_state) = labels(table, "state", "next_state", any_case=any_case)
    actions, (action,) = labels(table, "action", any_case=any_case)
    return _Listing(Outcomes(state, action, next_state, *columns), states, actions)


def _valid_listing(source: str, exact: _Listing, merged: _Listing) -> MDP:
    """'Low' and 'low' are one state, but 'Aa' and 'aa' are two: see which makes a valid model."""
    try:
        apart = mdp_from_outcomes(*exact)
    except InputError:
        return mdp_from_outcomes(*merged)
    try:
        together = mdp_from_outcomes(*merged)
    except InputError:
        return apart
    first: dict[str, Any] = {}
    for state, ends in zip(apart.states, apart.terminal, strict=True):
        if not ends and (other := first.setdefault(loosely(state), state)) != state:
            raise InputError(
                f"{source} has the states {other!r} and {state!r}, which could be one state or "
                "two. Spell them alike, or make them differ by more than letter case and spacing."
            )
    return together


def _game_from_table(source: TableLike, options: TableOptions) -> Game:
    players = players_named(column_names(source, _GAME_COLUMNS, options))
    if not players:
        raise InputError("A game's table needs action_NAME and reward_NAME for each player.")
    acts = [columns["action"] for columns in players.values()]
    earns = [columns.get("reward", f"reward_{name}") for name, columns in players.items()]
    with open_table(source, [*_GAME_COLUMNS, *acts, *earns], ["terminated"], options) as table:
        table.require(*_GAME_COLUMNS, *acts, *earns)
        ends = _endings(table)
        probability, *rewards = numbers(table, "probability", *earns)
        states, (state, next_state) = labels(table, "state", "next_state")
        actions, choices = zip(*(labels(table, column) for column in acts), strict=True)

    listed = GameSpace.of(states, list(actions), players=list(players))
    joint = np.ravel_multi_index([column for (column,) in choices], listed.action_counts)
    outcomes = Outcomes(state, joint, next_state, probability, np.array(rewards), ends)
    return game_from_outcomes(outcomes, listed)


# Arrays


def _npz_path(source: TableLike) -> str | None:
    is_npz = isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".npz"
    return str(source) if is_npz else None


def _from_arrays(path: str, kind: str) -> Any:
    arrays = read_arrays(path)
    try:
        if kind == "game" and is_archive(arrays):
            return _saved_game(*open_archive(path, arrays, "game", _GAME_VERSION)[1:])
        if kind == "game":
            return Game(**_arguments(path, arrays, "game", _GAME_ARRAYS))
        if is_archive(arrays):
            return _saved_model(*open_archive(path, arrays, "model", VERSION)[1:])
        return MDP(**_arguments(path, arrays, "model", _MODEL_ARRAYS))
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} holds no valid {kind} ({error!r}). Save it again.") from None


def _arguments(
    path: str, arrays: dict[str, np.ndarray], kind: str, optional: Sequence[str]
) -> dict[str, Any]:
    """A user's own arrays as arguments. A misspelt name, if ignored, would change the answer."""
    if not set(_REQUIRED) <= set(arrays) <= {*_REQUIRED, *optional}:
        raise InputError(
            f"{path} holds the arrays {list(arrays)[:20]}. A {kind} needs transitions and rewards, "
            f"and may have only these besides: {', '.join(optional)}."
        )
    return _plain(arrays)


def _plain(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    texts = {name: array.astype(str) for name, array in arrays.items() if array.dtype.kind == "S"}
    return {name: array if array.ndim else array.item() for name, array in (arrays | texts).items()}


def _stored_arguments(arrays: dict[str, np.ndarray], pairs: int) -> dict[str, Any]:
    arguments, shape = _plain(arrays), (pairs, len(arrays["terminal"]))
    for name in _REQUIRED:
        if name not in arrays:
            parts = tuple(arguments.pop(f"{name}_{part}") for part in _SPARSE_PARTS)
            arguments[name] = sparse.csr_array(parts, shape)
    return arguments


def _saved_game(document: dict[str, Any], arrays: dict[str, np.ndarray]) -> Game:
    arguments, objective = (
        _stored_arguments(arrays, arrays["rewards"][0].size),
        document["objective"],
    )
    players = labels_from_json("player", document["players"])
    allowed = [arguments.pop(f"allowed_{k}") for k in range(len(players))]
    return Game(
        **arguments,
        allowed=allowed,
        states=labels_from_json("state", document["states"]),
        players=players,
        actions=[labels_from_json("action", own) for own in document["actions"]],
        objective=objective and objective_from_json(objective),
    )


def _saved_model(document: dict[str, Any], arrays: dict[str, np.ndarray]) -> MDP:
    arguments = _stored_arguments(arrays, arrays["allowed"].size)
    objective, unmerged = document["objective"], arguments.pop("unmerged", None)
    mdp = MDP(
        **arguments,
        states=labels_from_json("state", document["states"]),
        actions=labels_from_json("action", document["actions"]),
        objective=objective and objective_from_json(objective),
        time_limit=document["time_limit"],
        components=document.get("components"),
    )
    mdp.costs = bool(document.get("costs"))  # the file holds rewards
    if unmerged is not None:
        mdp.keep_unmerged(unmerged)
    return mdp


def labels_to_json(labels: Labels) -> Any:
    """A count for 0, 1, 2, …, or else a list."""
    if labels.names == range(len(labels)):
        return len(labels)
    return [{"added_end": name} if isinstance(name, AddedEnd) else _saved(name) for name in labels]


def labels_from_json(kind: str, saved: Any) -> Labels:
    if isinstance(saved, list):
        saved = [AddedEnd(name["added_end"]) if isinstance(name, dict) else name for name in saved]
    return Labels(kind, saved)


def _saved(label: Any) -> Any:
    if isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, tuple):
        return list(map(_saved, label))
    if label is None or isinstance(label, str | int | float):
        return label
    raise InputError(f"Cannot save the label {label!r}. Use text, numbers or tuples of them.")
