"""What the user says about a log, such as which column is which, and what became of its rows."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from posterity._core.errors import InputError
from posterity.io.loading import column_names, open_table
from posterity.io.models import players_named
from posterity.io.table import Table
from posterity.mdp.labels import Labels, as_list
from posterity.mdp.spaces import by_player

_USUAL_MARKERS = ("NA", "NaN", "nan", "NULL")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read a log. A column that has the name of its role need not be named.

    Args:
        subject: the column, or columns, that say whose row it is. Without one, the log is a
            single trajectory.
        time: a column of numbers or dates.
        state: the column, or columns, of the state.
        action: the column of the action.
        reward: the column of the reward that followed the row's action, or a function of
            `(state, action)` or `(state, action, next_state)`.
        reward_table: in place of `reward`, a table with a `reward` column and any of the state,
            action and next state.
        next_state: a column for each of `state`. By default, the state in the subject's next row.
        terminated: a column that is true where nothing can follow the row's action.
        probability: a column of the probability with which the action was chosen.
        terminal_states: the states in which an episode ends.
        bins: for a numeric column of the state, its cut points or a number of equally full bins.
        states, actions: a count or a list, where the order matters or the log lacks some.
        allowed: the actions that a policy may take: a dict from states to lists of actions, a
            function of `(state, action)`, or a table of those two. Other states allow any.
        reward_on_arrival: a row's reward and `terminated` belong to the action before it.
        max_gap: the longest time between rows that is one step, in days if times are dates. By
            default, one and a half usual gaps if rows come at regular times, and else no limit.
        date_order: "dmy" or "mdy", for dates such as 01/02/2024.
        missing: what stands for an empty cell.
    """

    subject: Any = None
    time: str | None = None
    state: Any = "state"
    action: Any = "action"
    reward: Any = None
    reward_table: Any = None
    next_state: Any = None
    terminated: str | None = None
    probability: str | None = None
    terminal_states: Any = ()
    bins: Any = None
    states: Any = None
    actions: Any = None
    allowed: Any = None
    reward_on_arrival: bool = False
    max_gap: float | None = None
    date_order: str | None = None
    missing: Any = ()

    def __post_init__(self) -> None:
        if self.reward is not None and self.reward_table is not None:
            raise InputError("Give the reward or a reward table, not both.")
        if self.reward is None and self.reward_table is None:
            object.__setattr__(self, "reward", "reward")
        for name in ("subject", "state", "next_state", "terminal_states", "missing"):
            object.__setattr__(self, name, tuple(as_list(getattr(self, name))))
        if not self.state or len(self.next_state) not in (0, len(self.state)):
            raise InputError("Name the state's columns, and as many for the next state if any.")
        if not all(isinstance(name, str) for name in self.columns):
            raise InputError(f"A column's name is text, but these were given: {self.columns}.")

    @property
    def action_columns(self) -> tuple[str, ...]:
        return (self.action,)

    @property
    def reward_columns(self) -> tuple[str, ...]:
        """There are none if a function or a table gives the rewards."""
        return () if self.reward is None or callable(self.reward) else (self.reward,)

    @property
    def columns(self) -> list[str]:
        single = (*self.action_columns, *self.reward_columns, self.terminated, self.probability)
        named = (*self.subject, self.time, *self.state, *self.next_state, *single)
        return [name for at, name in enumerate(named) if not (name is None or name in named[:at])]

    def for_each_player(self) -> list["Reading"]:
        """Outside a game there is one player."""
        return [self]


@dataclass(frozen=True, kw_only=True)
class GameReading(Reading):
    """`action`, `reward`, `actions` and `allowed` each hold an entry for each of the `players`.

    `reward` is empty if the rewards are not to be read.
    """

    players: Labels

    @classmethod
    def of(cls, source: Any, reads_rewards: bool, **options: Any) -> "GameReading":
        """By default, the players are those that have a column called action_NAME."""
        action, reward = options["action"], options["reward"]
        if action is None:
            found = players_named(column_names(source, as_list(options["state"])))
            action = {name: columns["action"] for name, columns in found.items()}
        if not (isinstance(action, Mapping | list | tuple) and action):
            raise InputError(
                "A game's log needs a column action_NAME for each player. Or list the players' "
                "columns as action=[...] and reward=[...]."
            )
        names = action if isinstance(action, Mapping) else players_named(list(action))
        players = Labels("player", list(names if len(names) == len(action) else action))
        if reward is None:
            reward = [f"reward_{player}" for player in players]
        options["action"] = by_player("action", action, players)
        options["reward"] = by_player("reward", reward, players) if reads_rewards else []
        for name in ("actions", "allowed"):
            given = [None] * len(players) if options[name] is None else options[name]
            options[name] = by_player(name, given, players)
        return cls(players=players, **options)

    @property
    def action_columns(self) -> tuple[str, ...]:
        return tuple(self.action)

    @property
    def reward_columns(self) -> tuple[str, ...]:
        return tuple(self.reward)

    def for_each_player(self) -> list[Reading]:
        shared: Any = {option.name: getattr(self, option.name) for option in fields(Reading)}
        return [
            Reading(**shared | {"action": own, "reward": None, "actions": labels, "allowed": rule})
            for own, labels, rule in zip(self.action, self.actions, self.allowed, strict=True)
        ]


@dataclass
class Account:
    """What became of a table's rows: each is used, or counted under one reason."""

    rows: int
    unused: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def set_aside(self, usable: np.ndarray, faulty: np.ndarray, reason: str) -> np.ndarray:
        """Count the usable rows that are faulty, and return the mask of the rest."""
        if count := np.count_nonzero(usable & faulty):
            self.unused[reason] = self.unused.get(reason, 0) + int(count)
        return usable & ~faulty

    def to_dict(self) -> dict[str, Any]:
        used = self.rows - sum(self.unused.values())
        return {"read": self.rows, "used": used, "unused": dict(self.unused)}


@contextlib.contextmanager
def open_log(source: Any, reading: Reading) -> Iterator[tuple[Table, Reading]]:
    """The log's table with its missing cells empty, and the reading with every column named."""
    roles = ["subject", "time", "terminated"]
    if [name.lower() for name in reading.state] == ["state"]:
        roles += ["next_state", "probability"]
    unnamed = [role for role in roles if not getattr(reading, role) and role not in reading.columns]
    with open_table(source, reading.columns, unnamed) as table:
        found: dict[str, Any] = {role: role for role in unnamed if role in table}
        if not ("next_state" in table and "terminated" in table):
            found.pop("probability", None)  # outside a study's export, it may be of anything
        reading = replace(reading, **found)
        _empty_missing_cells(table, reading.columns, reading.missing)
        yield table, reading


def _empty_missing_cells(table: Table, names: Sequence[str], given: Sequence[Any]) -> None:
    """NA among numbers is missing, and shows what it means in the rest of the table."""
    markers, usual = {str(marker).strip() for marker in given}, str(_USUAL_MARKERS)
    for name in names:
        cell = f"{table.column(name)}::VARCHAR"
        if table.is_text(name) and table.any(f"{cell} IN {usual}"):
            is_word = f"{cell} NOT IN {usual} AND NOT regexp_matches({cell}, '^[-+−.,]?[0-9]')"
            if not table.any(is_word):
                query = f"SELECT DISTINCT {cell} FROM cells WHERE {cell} IN {usual}"
                markers |= {marker for (marker,) in table.database.execute(query).fetchall()}
    for column in map(table.column, names if markers else ()):
        table.database.execute(
            f"""UPDATE cells SET {column} = NULL WHERE list_contains($markers, {column}::VARCHAR)
                OR list_contains($markers, regexp_replace({column}::VARCHAR, '[.,]0+$', ''))""",
            {"markers": sorted(markers)},
        )
