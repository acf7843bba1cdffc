"""All that is fixed when a study is created, and the form in which its states are stored.

Reading a design needs no compiled code. A finite state is stored as its index, and a row of columns
as little-endian doubles. A next state leaves out its lags, which follow from the decision.
"""

import contextlib
import difflib
import hmac
import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from posterity._core.errors import InputError, StorageError
from posterity.mdp.columns import LARGEST, ColumnSpace, Variables
from posterity.mdp.labels import Labels
from posterity.mdp.objectives import Horizon, Objective, horizon_of, objective_from_json
from posterity.mdp.task import Task, checked_range, state_space
from posterity.study.store import Arrays, Database, insert, packed, unpacked

MAX_EXTRAS = 10_000  # characters of JSON, for one state

Stored = int | bytes
"""A state as it is stored."""


@dataclass(frozen=True, eq=False)
class Design:
    """A study's settings as JSON, with the arrays of its agent's options and of its pilot."""

    document: dict[str, Any]
    arrays: Arrays

    @classmethod
    def read(cls, database: Database) -> "Design":
        """The one that `write` stored."""
        try:
            document, arrays = database.execute("SELECT document, arrays FROM design").fetchone()
            return cls(json.loads(document), unpacked(arrays))
        except (TypeError, ValueError):
            raise StorageError(
                "The study's design is damaged. Restore the file from a backup."
            ) from None

    def write(self, database: Database) -> None:
        """Store it in a new study."""
        insert(database, "design", json.dumps(self.document), packed(self.arrays))

    @cached_property
    def space(self) -> Any:
        """A `FiniteSpace`, or a `ColumnSpace` for variables or a context."""
        document = self.document
        if self.is_finite:
            names = ("states", "actions", "terminal", "allowed")
            return state_space(*(document[name] for name in names))
        states = document["context"] if self.has_context else Variables(**document["variables"])
        return state_space(states, document["actions"])

    @cached_property
    def is_finite(self) -> bool:
        """Whether its states are labels."""
        return "states" in self.document

    @cached_property
    def has_context(self) -> bool:
        """Whether it is described by a context, and so has no objective and no next states."""
        return "context" in self.document

    @property
    def is_blind(self) -> bool:
        """Whether its status leaves the policy out, unless that is asked for."""
        return self.has_context or self.document.get("blind", False)

    @property
    def keeps_plans(self) -> bool:
        """Of past versions. A linear model's take megabytes, and hold subjects' own states."""
        return self.is_finite or self.has_context

    @cached_property
    def objective(self) -> Objective | None:
        """What is maximised for each subject, unless it has a context."""
        return None if self.has_context else objective_from_json(self.document["objective"])

    @cached_property
    def horizon(self) -> int:
        """The length of an episode, or 0 where there is none."""
        return horizon_of(self.objective) if self.objective else 0

    @cached_property
    def task(self) -> Task[Any]:
        """What its agent is told."""
        if self.has_context:
            decisions = self.document["decisions"]
            return Task(self.space, decisions and Horizon(decisions))
        return Task(self.space, self.objective, checked_range(self.document["reward_range"]))

    @cached_property
    def as_context(self) -> ColumnSpace:
        """What is seen of a subject, as fields of a context: a finite state, or the variables."""
        if self.has_context:
            return self.space
        if self.is_finite:
            return state_space({"state": list(self.space.states)}, self.space.actions)
        return state_space(dict.fromkeys(self.space.variables.names, "number"), self.space.actions)

    @cached_property
    def limits(self) -> np.ndarray:
        """`[floor or ceiling, action]`."""
        return np.array([self.document["floor"], self.document["ceiling"]])

    @property
    def seed(self) -> int:
        """The secret from which all its random numbers follow."""
        return int(self.document["seed"])

    def keyed_hash(self, text: str) -> bytes:
        """HMAC-SHA256 under the digits of the seed."""
        keyed = _keyed(self.document["seed"]).copy()
        keyed.update(text.encode())
        return keyed.digest()

    def allowed(self, state: Stored) -> np.ndarray:
        """A mask of the actions, with none in a terminal state."""
        return self.space.allowed[state] if self.is_finite else self._every_action

    def is_terminal(self, state: Stored) -> bool:
        """Whether nothing can follow it."""
        return self.is_finite and bool(self.space.terminal[state])

    def stored(self, given: Any, is_next: bool = False) -> tuple[Stored, str | None]:
        """A user's state, and as JSON any further fields that came with it."""
        known = ("state",) if self.is_finite else self.space.variables.columns
        extras = {}
        if is_named := hasattr(given, "keys"):
            extras = {name: given[name] for name in given.keys() if name not in known}  # noqa: SIM118
        if self.is_finite:
            if is_named and "state" not in given:
                raise InputError("Give the state as a label, or among other fields as 'state'.")
            label = given["state"] if is_named else given
            return find_label(self.space.states, label), _as_json(extras)
        if self.has_context:
            return to_doubles(self._context_values(given, extras)), _as_json(extras)
        space, name = (self._unlagged, "The next state") if is_next else (self.space, "The state")
        if np.isscalar(given):
            given = [given]
        elif is_next and not is_named and np.shape(given) == (len(known),):
            given = given[: len(space.variables.names)]
        state = space.checked_states(name, given)
        if state.ndim > 1:
            raise InputError(
                f"{name} has several rows, but a call is for one subject. Make a call for each."
            )
        return to_doubles(state + 0.0), _as_json(extras)  # −0 + 0 is 0

    def encoded(self, states: Sequence[Stored | None], is_next: bool = False) -> np.ndarray:
        """Stored states as the space encodes them. One that is None becomes −1, or NaN."""
        if self.is_finite:
            return np.nan_to_num(np.array(states, float), nan=-1).astype(np.int64)
        width = len((self._unlagged if is_next else self.space).variables.columns)
        empty = to_doubles([np.nan] * width)
        blobs: Any = [state or empty for state in states]
        return np.frombuffer(b"".join(blobs), "<f8").reshape(len(states), width)

    def shown(self, state: Any) -> Any:
        """A stored state in the user's terms: a label, or a dict by column."""
        if self.is_finite:
            return self.space.states[state]
        values, shown = from_doubles(state), {}
        for name, value in zip(self.space.variables.columns, values, strict=False):
            levels = self.space.categories.get(name)
            shown[name] = None if value != value else levels[int(value)] if levels else value
        return shown

    def reading(self) -> dict[str, Any]:
        """What a log's reader must be told, for its states and actions to be the study's."""
        space = self.space
        if self.is_finite:
            terminal = [space.states[at] for at in np.flatnonzero(space.terminal)]
            labels = {"states": space.states, "actions": space.actions}
            return labels | {"allowed": space.allowed, "terminal_states": terminal}
        names = space.variables.names
        following = [] if self.has_context else [f"next_{name}" for name in names]
        return {"state": names, "next_state": following, "actions": space.actions}

    @cached_property
    def _every_action(self) -> np.ndarray:
        return np.ones(len(self.space.actions), bool)

    @cached_property
    def _unlagged(self) -> ColumnSpace:
        return ColumnSpace.of(Variables(self.space.variables.names), self.space.actions)

    def _context_values(self, given: Any, extras: Mapping[Any, Any]) -> list[Any]:
        """A field that is left out is missing, unless it seems to be there under a wrong name."""
        names, values = self.space.variables.names, []
        if not hasattr(given, "keys"):
            raise InputError(f"Give the context as a dict, with the fields {', '.join(names)}.")
        for name in names:
            if extras and name not in given:
                others = [str(other).lower() for other in extras]
                if close := difflib.get_close_matches(name.lower(), others, 1, cutoff=0.8):
                    raise InputError(
                        f"The context lacks {name!r} but has {close[0]!r}. Correct the name, or "
                        f"give {name!r} as None."
                    )
            value, levels = given.get(name), self.space.categories.get(name)
            if _is_missing(value):
                values.append(np.nan)
            else:
                values.append(find_label(levels, value) if levels else _number(name, value))
        return values


@lru_cache(8)
def _keyed(seed: str) -> hmac.HMAC:
    """Copying it is quicker than keying a new one."""
    return hmac.new(seed.encode(), digestmod="sha256")


def to_doubles(values: Sequence[float] | np.ndarray) -> bytes:
    """A row of numbers, as it is stored."""
    return struct.pack(f"<{len(values)}d", *values)


def from_doubles(stored: bytes) -> tuple[float, ...]:
    """What `to_doubles` was given."""
    return struct.unpack(f"<{len(stored) // 8}d", stored)


def find_label(labels: Labels, given: Any) -> int:
    """The index of a label, in any spelling that a log may use, such as the text of a number."""
    if (index := labels.get(given)) is not None:
        return index
    if isinstance(given, str) and given in (texts := list(map(str, labels))):
        return texts.index(given)
    if given is None:  # it is missing, not the label "None"
        return labels.find(given)
    from posterity.io.logs.labels import Finder

    return Finder(labels).find(given)


def seconds(name: str, given: Any) -> float:
    """From a timedelta, or text with a unit."""
    import pandas as pd

    has_unit = isinstance(given, str) and given.strip()[-1:].isalpha()
    with contextlib.suppress(ValueError, OverflowError):
        if (has_unit or isinstance(given, timedelta)) and pd.Timedelta(given) > timedelta(0):
            return pd.Timedelta(given) / timedelta(seconds=1)
    raise InputError(f"{name} is a length of time, such as '36h' or '2 days', not {given!r}.")


def _is_missing(value: Any) -> bool:
    """None, NaN, or pandas' NA, which is neither equal nor unequal to itself."""
    if isinstance(value, (float, np.floating)):
        return bool(value != value)
    return value is None or type(value).__name__ == "NAType"


def _number(name: str, value: Any) -> float:
    try:
        if abs(number := float(value)) <= LARGEST:
            return number + 0.0
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{name} must be a number within ±{LARGEST:g}, or None, not {value!r:.60}.")


def _as_json(extras: Mapping[Any, Any]) -> str | None:
    if not extras:
        return None
    fields = {str(name): None if _is_missing(value) else value for name, value in extras.items()}
    try:
        text = json.dumps(fields, sort_keys=True, default=_plain, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        raise InputError("A state's extra fields must be numbers, text, lists or dates.") from None
    if len(text) > MAX_EXTRAS:
        raise InputError(f"A state's extra fields may take at most {MAX_EXTRAS:,} characters.")
    # Half of an emoji, as a phone leaves by cutting text short, could never be exported.
    return text.encode(errors="replace").decode()


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
