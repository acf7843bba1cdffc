"""Small models, written as a rule that lists what may follow each state and action."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from posterity.mdp.finite import MDP

Branches = Iterable[tuple[float, Any, float]]  # probability, next state, mean reward


def model_of_rule(
    states: Sequence[Any],
    actions: Sequence[Any],
    rule: Callable[[Any, Any], Branches],
    **options: Any,
) -> MDP:
    """An action with no outcome is not allowed, and a state with no such action is terminal."""
    index = {state: at for at, state in enumerate(states)}
    transitions, earned = np.zeros((2, len(states), len(actions), len(states)))
    for state, at in index.items():
        for choice, action in enumerate(actions):
            for probability, successor, reward in rule(state, action):
                transitions[at, choice, index[successor]] += probability
                earned[at, choice, index[successor]] += probability * reward
    allowed = transitions.sum(axis=2) > 0
    rewards = np.divide(earned, transitions, out=earned, where=transitions > 0)
    known: dict[str, Any] = {"allowed": allowed, "terminal": ~allowed.any(axis=1)}
    return MDP(transitions, rewards.round(12), states=states, actions=actions, **known, **options)
