"""What is known of a problem before any probability is: its states and its actions.

`FiniteSpace` has labelled states. `GameSpace` is a finite space whose actions are joint, one for
each player. `ColumnSpace`, in `columns`, has states that are rows of named measurements.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from posterity._core.arrays import frozen, mask, numeric
from posterity._core.errors import InputError, whole_number
from posterity.mdp.labels import MAX_LABELS, Labels, as_list
from posterity.mdp.trajectories import MAX_REWARD, CohortStep, Trajectories, Transition

MAX_PAIRS = 50_000_000


class AddedEnd(str):
    """The label of the state that `FiniteSpace.with_end` adds, which is none of the user's."""


class StateSpace(ABC):
    """The states and actions of a problem. It checks a user's, and encodes them as numbers."""

    actions: Labels

    @property
    def reward_shape(self) -> tuple[int, ...]:
        """That of one step's reward."""
        return ()

    @abstractmethod
    def arguments(self) -> dict[str, Any]:
        """What `state_space` needs to make it again, and so what a file holds of it."""

    @abstractmethod
    def encode(self, name: str, states: Any) -> np.ndarray:
        """Many states, with a row for each. `name` is what an error calls them."""

    @abstractmethod
    def encode_choice(self, state: Any) -> Any:
        """A state in which to choose an action, as a learner takes it."""

    @abstractmethod
    def decode_action(self, action: Any, state: Any) -> Any:
        """A learner's choice for the user's `state`, in the user's labels."""

    @abstractmethod
    def encode_step(
        self, state: Any, action: Any, reward: Any, next_state: Any, terminated: Any, truncated: Any
    ) -> Transition | CohortStep:
        """One step, as a learner observes it."""

    def trajectories(
        self, state: Any, action: Any, reward: Any, next_state: Any, terminated: Any = False
    ) -> Trajectories[Self]:
        """From one transition or sequences of them, in the user's labels."""
        rewards = self.checked_rewards(reward)
        if rewards.ndim == len(self.reward_shape):
            state, action, next_state = map(self._one_row, (state, action, next_state))
            rewards = rewards[None]
        mismatch = InputError("Give one transition, or sequences of the same length.")
        if rewards.shape[1:] != self.reward_shape or not all(
            isinstance(column, Sized) for column in (state, action, next_state)
        ):
            raise mismatch
        states, next_states = self.encode("state", state), self.encode("next_state", next_state)
        if not len(states) == len(action) == len(next_states) == len(rewards):
            raise mismatch
        if np.ndim(terminated) == 0:
            terminated = np.full(len(rewards), terminated)
        ends = mask("terminated", terminated, (len(rewards),))
        return Trajectories(self, states, self.actions.find_all(action), rewards, next_states, ends)

    def checked_rewards(self, reward: Any) -> np.ndarray:
        rewards = numeric("reward", reward)
        if not (np.abs(rewards) <= MAX_REWARD).all():
            raise InputError("Every reward must be a finite number.")
        return rewards

    def _one_row(self, entry: Any) -> Any:
        return [entry]


@dataclass(frozen=True, eq=False)
class FiniteSpace(StateSpace):
    """States, actions, `terminal[s]`, and `allowed[s, a]`, which is False in terminal states."""

    states: Labels
    actions: Labels
    terminal: np.ndarray
    allowed: np.ndarray

    @staticmethod
    def of(states: Any, actions: Any, terminal: Any = (), allowed: Any = None) -> "FiniteSpace":
        states, actions = Labels("state", states), Labels("action", actions)
        shape = (len(states), len(actions))
        whole_number("The number of state-action pairs", shape[0] * shape[1], most=MAX_PAIRS)
        is_terminal = _terminal_mask(states, terminal)
        is_allowed = np.ones(shape, bool) if allowed is None else mask("allowed", allowed, shape)
        is_allowed[is_terminal] = False
        if allowed is not None and (stuck := ~is_allowed.any(axis=1) & ~is_terminal).any():
            raise InputError(
                f"State {states[stuck.argmax()]!r} has no allowed action. "
                "Allow one, or make the state terminal."
            )
        if is_terminal.all():
            raise InputError("Every state is terminal, so there is nothing to decide.")
        return FiniteSpace(states, actions, frozen(is_terminal), frozen(is_allowed))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.states), len(self.actions)

    @cached_property
    def with_end(self) -> "FiniteSpace":
        """This space and one more state, terminal, for endings that name no terminal state."""
        label = "terminated"
        while self.states.get(label) is not None:
            label += "*"
        return FiniteSpace(
            self.states.with_one_more(AddedEnd(label)),
            self.actions,
            frozen(np.append(self.terminal, True)),
            frozen(np.vstack([self.allowed, np.zeros(len(self.actions), bool)])),
        )

    def uniform_policy(self) -> np.ndarray:
        """`[s, a]`: uniform over a state's allowed actions, and 0 in a terminal state."""
        return self.allowed / np.maximum(self.allowed.sum(axis=1, keepdims=True), 1)

    def name_pair(self, pair: int) -> str:
        """A row of the (S·A, S) matrix, in the user's words."""
        state, action = divmod(int(pair), len(self.actions))
        return f"state {self.states[state]!r}, action {self.actions[action]!r}"

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("states", "actions", "terminal", "allowed")}

    def encode(self, name: str, states: Any) -> np.ndarray:
        return self.states.find_all(states)

    def encode_choice(self, state: Any) -> int:
        states, _, terminal, _ = self._lookups
        try:
            index = states[state]
        except TypeError:  # an array, which cannot be a key
            index = self.states.find(state)
        if terminal[index]:
            raise InputError(f"State {state!r} is terminal. Start a new episode.")
        return index

    def decode_action(self, action: int, state: Any) -> Any:
        return self.actions.names[action]

    def encode_step(
        self, state: Any, action: Any, reward: Any, next_state: Any, terminated: Any, truncated: Any
    ) -> Transition:
        states, actions, terminal, allowed = self._lookups
        try:
            at, chosen, after = states[state], actions[action], states[next_state]
        except TypeError:
            at, after = self.states.find(state), self.states.find(next_state)
            chosen = self.actions.find(action)
        if not allowed[at][chosen]:
            raise InputError(
                f"Not allowed: {self.name_pair(at * len(self.actions) + chosen)}. Give one of "
                "that state's allowed actions."
            )
        if not (type(reward) is float and abs(reward) <= MAX_REWARD):
            reward = self._reward(reward)
        ends, is_cut = terminal[after] or bool(terminated), bool(truncated)
        # This is twice as quick as calling Transition.
        return tuple.__new__(Transition, (at, chosen, reward, after, ends, is_cut))

    def _reward(self, reward: Any) -> Any:
        try:
            if -MAX_REWARD <= reward <= MAX_REWARD:
                return float(reward)
        except (TypeError, ValueError):
            pass
        raise InputError(f"A reward must be a finite number, not {reward!r}.")

    @cached_property
    def _lookups(self) -> tuple[dict[Any, int], dict[Any, int], list[bool], list[list[bool]]]:
        """Plain dicts and lists, since an agent's step has a few microseconds in all."""
        labels = self.states.indices, self.actions.indices
        return *labels, self.terminal.tolist(), self.allowed.tolist()

    def __str__(self) -> str:
        return f"{len(self.states)} states, {len(self.actions)} actions"


def _terminal_mask(states: Labels, terminal: Any) -> np.ndarray:
    terminal = as_list(terminal)
    if terminal and all(isinstance(flag, bool | np.bool_) for flag in terminal):
        return mask("terminal", terminal, (len(states),))
    is_terminal = np.zeros(len(states), bool)
    is_terminal[[states.locate(state) for state in terminal]] = True
    return is_terminal


@dataclass(frozen=True, eq=False)
class GameSpace(FiniteSpace):
    """Its actions are tuples, of one action for each player, and so are its rewards."""

    players: Labels
    own: tuple[FiniteSpace, ...]  # each player's actions, in the same states

    @staticmethod
    def of(
        states: Any, actions: Any, terminal: Any = (), allowed: Any = None, players: Any = None
    ) -> "GameSpace":
        """`actions` and `allowed` are given for each player."""
        if players is None:
            if not isinstance(actions, Mapping | Sequence | np.ndarray) or isinstance(actions, str):
                raise InputError("Give actions as a count or a list of labels for each player.")
            players = list(actions) if isinstance(actions, Mapping) else len(actions)
        players = Labels("player", players)
        masks = [None] * len(players) if allowed is None else by_player("allowed", allowed, players)
        choices = zip(by_player("actions", actions, players), masks, strict=True)
        return _joined(players, [FiniteSpace.of(states, own, terminal, m) for own, m in choices])

    @property
    def reward_shape(self) -> tuple[int, ...]:
        return (len(self.players),)

    @cached_property
    def action_counts(self) -> tuple[int, ...]:
        """How many actions each player has."""
        return tuple(len(own.actions) for own in self.own)

    @cached_property
    def choices(self) -> np.ndarray:
        """`[k, j]`: player k's part of joint action j."""
        return np.indices(self.action_counts).reshape(len(self.own), -1)

    @cached_property
    def with_end(self) -> "GameSpace":
        return _joined(self.players, [own.with_end for own in self.own])

    def among(self, players: Sequence[int]) -> "GameSpace":
        names = Labels("player", [self.players[player] for player in players])
        return _joined(names, [self.own[player] for player in players])

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {
            "actions": [own.actions for own in self.own],
            "allowed": [own.allowed for own in self.own],
            "players": self.players,
        }

    def encode_step(
        self, state: Any, action: Any, reward: Any, next_state: Any, terminated: Any, truncated: Any
    ) -> Transition:
        if np.iterable(terminated) or np.iterable(truncated):  # [False, False] would count as true
            raise InputError("Give terminated and truncated as one flag each, for all the players.")
        return super().encode_step(state, action, reward, next_state, terminated, truncated)

    def checked_rewards(self, reward: Any) -> np.ndarray:
        rewards = numeric("rewards", reward)
        if rewards.shape[-1:] != self.reward_shape or not (np.abs(rewards) <= MAX_REWARD).all():
            raise InputError(
                f"A step needs a finite reward for each of the players {self.players}."
            )
        return rewards

    def _reward(self, reward: Any) -> np.ndarray:
        return self.checked_rewards(np.ravel(reward))

    def __str__(self) -> str:
        return f"{len(self.states)} states, {' × '.join(map(str, self.action_counts))} actions"


def _joined(players: Labels, own: Sequence[FiniteSpace]) -> GameSpace:
    counts = [len(space.actions) for space in own]
    joint = whole_number("The number of joint actions", math.prod(counts), most=MAX_LABELS)
    states, parts = own[0].states, np.indices(counts).reshape(len(own), -1)
    whole_number("The number of state-action pairs", len(states) * joint, most=MAX_PAIRS)
    actions = Labels("action", itertools.product(*(space.actions for space in own)))
    masks = [space.allowed[:, part] for space, part in zip(own, parts, strict=True)]
    allowed = frozen(np.all(masks, axis=0))
    return GameSpace(states, actions, own[0].terminal, allowed, players, tuple(own))


def by_player(name: str, given: Any, players: Labels) -> list[Any]:
    """From a list in the players' order, or a dict by player."""
    if isinstance(given, Mapping) and set(given) == set(players):
        return [given[player] for player in players]
    is_listed = np.iterable(given) and not isinstance(given, str | Mapping)
    if is_listed and len(listed := list(given)) == len(players):
        return listed
    raise InputError(f"Give {name} for each of the players {players}, as a list or a dict.")
