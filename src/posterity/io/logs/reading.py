"""What the user says about a log, such as which column is which, and what became of its rows."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from posterity._core.errors import InputError
from posterity.io.columns import are_flags, players_named
from posterity.io.loading import column_names, open_table
from posterity.io.table import Table, TableOptions, as_markers, refuse_stray_codes
from posterity.mdp.labels import Labels, as_list
from posterity.mdp.spaces import by_player

# What Gymnasium, D4RL and Minari call the columns that mark an episode's end.
_MARKS = {
    "terminated": ("terminated", "terminals", "terminations"),
    "truncated": ("truncated", "timeouts", "truncations", "TimeLimit.truncated"),
}


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read a log: the options of `fit` of the same names."""

    subject: Any = None
    time: str | None = None
    state: Any = "state"
    adjust: Any = ()
    action: Any = "action"
    reward: Any = None
    reward_table: Any = None
    event: str | None = None
    restricted_to: float | None = None
    stages: Any = None
    next_state: Any = None
    terminated: str | None = None
    truncated: str | None = None
    probability: str | None = None
    probability_of: Any = None
    terminal_states: Any = ()
    cluster: Any = None
    available: str | None = None
    bins: Any = None
    states: Any = None
    actions: Any = None
    allowed: Any = None
    reward_on_arrival: bool = False
    max_gap: float | None = None
    date_order: str | None = None
    missing: Any = ()
    not_missing: Any = ()
    categorical: Any = ()
    sheet: str | int | None = None

    def __post_init__(self) -> None:
        if self.reward is not None and self.reward_table is not None:
            raise InputError("Give the reward or a reward table, not both.")
        if self.restricted_to is not None and self.event is None:
            raise InputError(
                "restricted_to applies only when the reward is a time to an event. Name the "
                "event's column with --event (event in Python)."
            )
        if self.reward is None and self.reward_table is None:
            object.__setattr__(self, "reward", "reward")
        if self.probability_of is not None and self.probability is None:
            object.__setattr__(self, "probability", "probability")
        listed = ("subject", "state", "next_state", "terminal_states", "categorical")
        for name in (*listed, "adjust", "cluster"):
            object.__setattr__(self, name, tuple(as_list(getattr(self, name))))
        for name in ("missing", "not_missing"):
            object.__setattr__(self, name, tuple(as_markers(getattr(self, name))))
        refuse_stray_codes(self.missing)
        if len(self.next_state) not in (0, len(self.state)):
            raise InputError(
                "The next state needs one column for each column of the state, in the same order."
            )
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
        marks = (self.terminated, self.truncated)
        single = (*self.action_columns, *self.reward_columns, *marks, self.probability)
        named = (*self.subject, self.time, *self.state, *self.next_state, *single)
        named += (*self.cluster, self.available, *self.adjust, self.event)
        return [name for at, name in enumerate(named) if not (name is None or name in named[:at])]

    @property
    def table_options(self) -> TableOptions:
        """A marker such as NA is a label too where the user lists it as a state or an action."""
        declared = [self.states, *(own.actions for own in self.for_each_player())]
        labels = [
            label for listed in (*declared, self.terminal_states) for label in as_list(listed)
        ]
        parts = [part for label in labels for part in as_list(label) if isinstance(part, str)]
        return TableOptions(self.sheet, self.categorical, self.missing, [*self.not_missing, *parts])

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
            found = players_named(
                column_names(source, as_list(options["state"]), TableOptions(options.get("sheet")))
            )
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
    doubts: list[str] = field(default_factory=list)  # reasons to withhold a verdict

    def set_aside(self, usable: np.ndarray, faulty: np.ndarray, reason: str) -> np.ndarray:
        """Count the usable rows that are faulty, and return the mask of the rest."""
        if count := np.count_nonzero(usable & faulty):
            self.unused[reason] = self.unused.get(reason, 0) + int(count)
        return usable & ~faulty

    def to_dict(self) -> dict[str, Any]:
        used = self.rows - sum(self.unused.values())
        return {"read": self.rows, "used": used, "unused": dict(self.unused)}


@contextlib.contextmanager
def open_log(source: Any, reading: Reading, horizon: int = 0) -> Iterator[tuple[Table, Reading]]:
    """The log's table, and the reading with every column that it has named."""
    usual = {"subject": ("subject",), "time": ("time",), **_MARKS}
    required = reading.columns
    if [name.lower() for name in reading.state] == ["state"]:
        usual |= {"next_state": ("next_state",), "probability": ("probability",)}
    taken = replace(reading, cluster=()).columns  # a cluster may well be the subject
    unnamed = {
        name: role
        for role, names in usual.items()
        for name in reversed(names)
        if not getattr(reading, role) and name not in taken
    }
    may_lack_state = horizon == 1 and reading.state == ("state",) and not reading.next_state
    if may_lack_state:
        required.remove("state")
    optional = [*unnamed, "state"] if may_lack_state else list(unnamed)
    with open_table(source, required, optional, reading.table_options) as table:
        table.refuse_misspelt_options()
        found: dict[str, Any] = {
            role: name
            for name, role in unnamed.items()
            if name in table and (name == role or are_flags(table, name))
        }
        if not ("next_state" in table and "terminated" in table):
            found.pop("probability", None)  # outside a study's export, it may be of anything
        if may_lack_state and "state" not in table:
            found |= {"state": (), "next_state": ()}
        if table.has_sheets:  # otherwise it is for a table of rewards, allowed actions or a policy
            found["sheet"] = None
        yield table, replace(reading, **found)
