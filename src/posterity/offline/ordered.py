"""What is particular to fitting a state that has an order."""

from dataclasses import replace
from typing import Any

import numpy as np

from posterity._core.errors import InputError
from posterity.io.logs.labels import Finder, text_of
from posterity.io.logs.reading import Reading
from posterity.mdp.spaces import FiniteSpace
from posterity.offline.log import Log
from posterity.posteriors.increments import Increments


def ordered_states(log: Log, reading: Reading) -> range | None:
    """The whole numbers from the first state to the last, if the log skips some."""
    states = log.space.states
    if len(reading.state) > 1:
        raise InputError("Increments need a state of one column.")
    if reading.states is not None or reading.bins:
        return None
    if not all(isinstance(state, int) for state in states):
        raise InputError(
            f"Increments need the order of the states {states}. List it with --states."
        )
    whole = range(states[0], states[-1] + 1)
    return whole if len(whole) > len(states) else None


def fitted_increments(prior: Increments, log: Log) -> Increments:
    """In the log's own labels, and with the increments that it shows."""
    space = log.space
    states, actions = Finder(space.states), Finder(space.actions)
    resets = {
        space.actions[actions.find(action)]: space.states[states.find(state)]
        for action, state in prior.resets
    }
    prior = replace(prior, resets=resets)
    if (log.outcome == len(space.states)).any():
        raise InputError("Under Increments an episode ends only in a terminal state. Name it.")
    steps = log.outcome - prior.origins(space).ravel()[log.pair]
    return replace(prior, steps=prior.steps or (min(steps.min(), 0), max(steps.max(), 0)))


def nearest_practice(log: Log) -> np.ndarray:
    """Current practice, with that of the nearest state for one never left."""
    left = np.flatnonzero(log.visits.any(axis=1))
    nearest = ((left[1:] + left[:-1]) / 2).searchsorted(np.arange(len(log.visits)))
    return log.practice[left[nearest]] * ~log.space.terminal[:, None]


def thresholds(space: FiniteSpace, policy: np.ndarray, best: np.ndarray) -> list[dict[str, Any]]:
    """Where the policy turns to an action that it keeps to the last state, with a 95% interval."""
    live = np.flatnonzero(~space.terminal)
    action = int(policy[live[-1]].argmax())

    def from_which(holds: np.ndarray) -> str | None:
        run = int(np.cumprod(holds[live, action][::-1]).sum())
        return text_of(space.states[live[-run]]) if run else None

    if policy[live, action].all():
        return []
    limits = {"estimate": policy > 0, "low": best > 0.025, "high": best >= 0.975}
    found = {name: from_which(holds) for name, holds in limits.items()}
    return [{"action": text_of(space.actions[action])} | found]
