"""Steps taken in a decision problem: one at a time, and as a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import TypeVar

if TYPE_CHECKING:
    from posterity.mdp.spaces import StateSpace

MAX_REWARD = 1e100  # so that sums of squares stay finite

Space = TypeVar("Space", default=Any, covariant=True)

_TRANSITION = ("states", "actions", "rewards", "next_states", "terminated")
_OPTIONAL = ("truncated", "subjects", "episodes", "steps", "probabilities", "action_probabilities")
_COLUMNS = (*_TRANSITION, *_OPTIONAL)


class Transition(NamedTuple):
    """One step between finite states.

    `terminated` means that nothing follows, and `truncated` only that we stopped looking. In a
    game, the action is joint and the reward is an array with an entry for each player.
    """

    state: int
    action: int
    reward: Any
    next_state: int
    terminated: bool
    truncated: bool


class CohortStep(NamedTuple):
    """One step of many subjects at once. The flags say whether it ended everyone's episode."""

    rows: "Trajectories"
    reward: float  # per subject enrolled
    terminated: bool
    truncated: bool


@dataclass(frozen=True, eq=False, repr=False)
class Trajectories(Generic[Space]):
    """A table with a row for each step. Readers, simulators and studies make it.

    It unpacks as `(states, actions, rewards, next_states, terminated)`. The columns after those are
    None where the source does not know them.

    Attributes:
        space: the `StateSpace` that encodes the states and actions.
        states, next_states: indices `[row]`, or numbers `[row, column]`. An episode may terminate
            in a finite state that was not seen, which is −1.
        actions: indices; in a game, of joint actions.
        rewards: `[row]`, or `[row, player]`.
        terminated: whether nothing can follow the step.
        truncated: whether the episode was cut short after it.
        subjects, episodes: indices. Rows are in order of subject, and then of time.
        steps: how many steps of its episode came before, in the table or not.
        probabilities: the probability with which the action was chosen.
        starts: the first state of each episode, even if that step is not in the table.
        action_probabilities: `[row, action]`, with which each action might have been chosen. Where
            the subject was not available, the first action has probability 1.
    """

    space: Space
    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_states: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray | None = None
    subjects: np.ndarray | None = None
    episodes: np.ndarray | None = None
    steps: np.ndarray | None = None
    probabilities: np.ndarray | None = None
    starts: np.ndarray | None = None
    action_probabilities: np.ndarray | None = None

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """One after another, with the columns that they all have."""
        tables = [part.columns() for part in parts]
        shared = [name for name in tables[0] if all(name in table for table in tables)]
        columns = {name: np.concatenate([table[name] for table in tables]) for name in shared}
        return cls(parts[0].space, **columns)

    @classmethod
    def from_arrays(
        cls, space: "StateSpace", arrays: dict[str, np.ndarray], prefix: str = ""
    ) -> Self:
        """What `to_arrays` stored."""
        return cls(cast(Any, space), *(arrays[prefix + name] for name in _TRANSITION))

    def to_arrays(self, prefix: str = "") -> dict[str, np.ndarray]:
        """The columns that a posterior learns from, under the names that files give them."""
        return {prefix + name: getattr(self, name) for name in _TRANSITION}

    def columns(self) -> dict[str, np.ndarray]:
        """Those that are known."""
        return {name: known for name in _COLUMNS if (known := getattr(self, name)) is not None}

    def rows(self, chosen: slice | ArrayLike) -> Self:
        """Those that a slice, a mask or indices pick."""
        picked: dict[str, Any] = {
            name: column[cast(Any, chosen)] for name, column in self.columns().items()
        }
        return replace(self, **picked)

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.actions)

    @cached_property
    def pairs(self: "Trajectories") -> np.ndarray:
        """With finite states, each row's state and action as one index, s·A + a."""
        return self.states * len(self.space.actions) + self.actions

    @cached_property
    def outcomes(self: "Trajectories") -> np.ndarray:
        """With finite states, the next state or, after an ending in no terminal state, S."""
        terminal = np.append(self.space.terminal, False)  # the last is for −1
        is_unnamed = self.terminated & ~terminal[self.next_states]
        return np.where(is_unnamed, len(self.space.states), self.next_states)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (getattr(self, name) for name in _TRANSITION)

    def __repr__(self) -> str:
        return f"Trajectories({self.size:,} steps; {self.space})"


class History:
    """All the steps so far. Adding to it takes time in proportion to what is added."""

    def __init__(self, first: Trajectories) -> None:
        self._room = self.seen = Trajectories(first.space, *first)

    def add(self, new: Trajectories) -> None:
        start, stop = self.seen.size, self.seen.size + new.size
        if stop > self._room.size:
            self._room = Trajectories.joined([self.seen, new, self.seen])
        for column, added in zip(self._room, new, strict=True):
            column[start:stop] = added
        self.seen = self._room.rows(slice(stop))
