"""A model from a function that lists what may follow a state, by breadth-first search."""

import contextlib
import itertools
from array import array
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from posterity._core.errors import InputError, whole_number
from posterity._core.work import tracked_job
from posterity.mdp.finite import MDP, Outcomes, mdp_from_outcomes
from posterity.mdp.game import Game, game_from_outcomes
from posterity.mdp.labels import MAX_LABELS, Labels
from posterity.mdp.spaces import GameSpace, by_player

MAX_OUTCOMES = 100_000_000
_REPORTED_EVERY = 200_000  # outcomes


def reachable_model(
    start: Any, actions: Any, outcomes: Callable[..., Any], max_states: int, **options: Any
) -> MDP:
    """The arguments are those of `MDP.from_function`."""
    search = _Search(start, actions, outcomes)
    search.run(max_states)
    if options["components"] is None:
        options["components"] = getattr(next(iter(search.states)), "_fields", None)
    listed, names = search.listed()
    return mdp_from_outcomes(listed, search.labels(), names, search.start(), **options)


def reachable_game(
    start: Any, actions: Any, outcomes: Callable[..., Any], max_states: int, objective: Any
) -> Game:
    """The arguments are those of `Game.from_function`."""
    if not isinstance(actions, Mapping | list | tuple) or not actions:
        raise InputError("Give actions as a list with an entry for each player, or as a dict.")
    players = Labels("player", list(actions) if isinstance(actions, Mapping) else len(actions))
    given = by_player("actions", actions, players)
    own: list[Any] = [each if callable(each) else Labels("action", each) for each in given]

    def joint_actions(state: Any) -> Any:
        choices = [each(state) if callable(each) else each for each in own]
        return itertools.product(*choices) if all(map(np.iterable, choices)) else None

    search = _Search(start, joint_actions, outcomes, len(players))
    search.run(max_states)
    listed, names = search.listed()
    parts = [
        _in_order(dict.fromkeys(met)) if callable(each) else each
        for each, met in zip(own, zip(*names, strict=True), strict=True)
    ]
    space = GameSpace.of(search.labels(), parts, players=players)
    joint = np.array([space.actions.find(name) for name in names])[listed.action]
    listed = listed._replace(action=joint, reward=listed.reward.reshape(-1, len(players)).T)
    return game_from_outcomes(listed, space, search.start(), objective)


def _in_order(labels: Iterable[Any]) -> list[Any]:
    try:
        return sorted(labels)
    except TypeError:  # labels of mixed kinds keep their order
        return list(labels)


def _checked_start(start: Any) -> Any:
    try:
        hash(start)
    except TypeError:
        raise InputError(
            f"A state must be hashable, such as a tuple of numbers, and {start!r} is not."
        ) from None
    return start


class _Search:
    """Outcomes are kept in typed arrays, at a fraction of the memory of lists."""

    def __init__(
        self, start: Any, actions: Any, outcomes: Callable[..., Any], players: int = 0
    ) -> None:
        """In a game, each outcome has a reward for each of the `players`."""
        starts = start if isinstance(start, Mapping) else {_checked_start(start): 1.0}
        if not starts:
            raise InputError(
                "start is an empty dict. Give a state, or states and their probabilities."
            )
        if not callable(outcomes):
            raise InputError(f"outcomes is a function of a state and an action, not {outcomes!r}.")
        self._starts, self._players = starts, players
        self.states = {state: index for index, state in enumerate(starts)}
        self._waiting, self._is_queued = list(self.states), bytearray([1] * len(self.states))
        self._outcomes, self._is_listed = outcomes, not callable(actions)
        listed = list(Labels("action", actions)) if self._is_listed else []
        self._actions_in = (lambda _: listed) if self._is_listed else actions
        self._actions = {action: index for index, action in enumerate(listed)}
        self._pairs, self._successors, self._endings = array("q"), array("q"), array("q")
        self._probabilities, self._rewards = array("d"), array("d")

    def run(self, max_states: int) -> None:
        max_states = whole_number("max_states", max_states, most=MAX_LABELS - 1)
        job, reported = None, 0
        with contextlib.ExitStack() as stack:
            for state in self._waiting:  # it grows as the search goes on
                self._expand(state)
                if (found := len(self._successors)) - reported >= _REPORTED_EVERY:
                    job = job or stack.enter_context(tracked_job("Listing outcomes", None, None))
                    job.report(found - reported)
                    reported = found
                    whole_number("The number of outcomes", found, most=MAX_OUTCOMES)
                if len(self.states) > max_states:
                    raise InputError(
                        f"The model has over {max_states:,} states, the last being "
                        f"{next(reversed(self.states))!r}. If a part of the state grows without "
                        "end, cap it. Otherwise raise max_states."
                    )

    def _expand(self, state: Any) -> None:
        index, actions = self.states[state], self._actions_in(state)
        if not isinstance(actions, Iterable):
            raise InputError(
                f"actions({state!r}) must give a list of actions, which is empty in a terminal "
                f"state, not {actions!r}."
            )
        for action in actions:
            try:
                listed = self._outcomes(state, action)
                listed = None if listed is None else list(listed)
            except Exception as error:
                error.add_note(f"This came from outcomes({state!r}, {action!r}).")
                raise
            before = len(self._successors)
            try:
                self._add(listed)
                choice = self._actions.setdefault(action, len(self._actions))
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"outcomes({state!r}, {action!r}) must give tuples (probability, next state, "
                    f"reward) and perhaps terminated, with hashable states and actions: {error}."
                ) from None
            if listed and len(self._successors) == before:
                raise InputError(f"The probabilities of state {state!r}, action {action!r} are 0.")
            self._pairs.extend((index, choice, len(self._successors) - before))

    def _add(self, listed: Any) -> None:
        states, is_queued = self.states, self._is_queued
        for outcome in listed:
            if len(outcome) == 3:
                (probability, state, reward), ends = outcome, False
            else:
                probability, state, reward, ends = outcome
            if probability == 0:
                continue
            if (index := states.get(state)) is None:
                index = states[state] = len(states)
                is_queued.append(0)
            if ends:
                self._endings.append(len(self._successors))
            elif not is_queued[index]:
                is_queued[index] = 1
                self._waiting.append(state)
            self._probabilities.append(probability)
            if not self._players:
                self._rewards.append(reward)
            elif np.shape(reward) == (self._players,):
                self._rewards.extend(map(float, reward))
            else:
                raise ValueError(f"{self._players} players need a reward each, not {reward!r}")
            self._successors.append(index)

    def labels(self) -> Labels:
        """Those of the states. Named tuples become plain ones, so that they print and are saved."""
        labels = self.states
        if hasattr(next(iter(labels)), "_fields"):
            labels = {tuple(s) if isinstance(s, tuple) else s: index for s, index in labels.items()}
        return Labels.of_indices("state", labels)

    def start(self) -> np.ndarray:
        """`[s]`: the probability of starting in each state."""
        distribution = np.zeros(len(self.states))
        distribution[: len(self._starts)] = list(self._starts.values())
        return distribution

    def listed(self) -> tuple[Outcomes, list[Any]]:
        """The outcomes found, and the labels of their actions."""
        if not self._successors:
            raise InputError(
                "The starting state has no action with an outcome, so there is no model. Check "
                "start, actions and outcomes."
            )
        origins, choices, counts = np.asarray(self._pairs).reshape(-1, 3).T
        names = list(self._actions)
        if not self._is_listed:
            names = _in_order(names)
            choices = np.argsort([self._actions[name] for name in names])[choices]
        successors = np.asarray(self._successors)
        ends = (np.bincount(origins, counts, len(self.states)) == 0)[successors]
        ends[np.asarray(self._endings)] = True
        pairs = origins.repeat(counts), choices.repeat(counts)
        numbers = np.asarray(self._probabilities), np.asarray(self._rewards)
        return Outcomes(*pairs, successors, *numbers, ends), names
