"""Chains in which the best reward is far from the start."""

from typing import Any

from posterity._core.errors import whole_number
from posterity._core.randomness import generator
from posterity.environments.building import Branches, model_of_rule
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import AverageReward, Horizon, UntilTerminal


def door() -> MDP:
    """Five states, with a sure .2 in the first and 1 in the last.

    Nothing is random but the door in the middle, which opens 15% of the time, and so looks shut.
    """

    def rule(state: int, move: str) -> Branches:
        if move == "left":
            return [(1, max(state - 1, 0), 0.2 * (state == 0))]
        if state == 2:
            return [(0.15, 3, 0), (0.85, 2, 0)]
        return [(1, min(state + 1, 4), state == 4)]

    return model_of_rule(range(5), ["left", "right"], rule, objective=Horizon(20))


def lottery(states: int = 5) -> MDP:
    """A sure .2 in the first state. The last has an even chance of 1, or of 0 and a step back.

    Nothing else is random, so a first loss looks like a sure one.
    """
    last = whole_number("states", states, least=2, most=1000) - 1

    def rule(state: int, move: str) -> Branches:
        if move == "left":
            return [(1, max(state - 1, 0), 0.2 * (state == 0))]
        return [(0.5, last, 1), (0.5, last - 1, 0)] if state == last else [(1, state + 1, 0)]

    return model_of_rule(range(last + 1), ["left", "right"], rule, objective=AverageReward())


def chain() -> MDP:
    """The chain of Strens (2000): 2 for going back, and 10 at its end. One move in five slips."""

    def rule(state: int, move: str) -> Branches:
        onward = 0.8 if move == "on" else 0.2
        return [(onward, min(state + 1, 4), 10 * (state == 4)), (1 - onward, 0, 2)]

    return model_of_rule(range(5), ["back", "on"], rule, objective=AverageReward())


def lock(seed: Any = 0) -> MDP:
    """A combination of six digits from three, which `seed` sets. Rewards are Bernoulli.

    A right digit holds 90% of the time. A wrong one pays with probability .05, and resets the lock.
    The open lock pays with probability .7.
    """
    combination = generator(seed).integers(3, size=6)

    def rule(state: int, digit: int) -> Branches:
        if state == len(combination):
            return [(1, state, 0.7)]
        if digit == combination[state]:
            return [(0.9, state + 1, 0), (0.1, state, 0)]
        return [(1, 0, 0.05)]

    return model_of_rule(range(7), range(3), rule, reward_noise="bernoulli", objective=Horizon(15))


def gambler() -> MDP:
    """Turn 4 into 12, for a reward of 1. A stake of 1 to 4 is won 40% of the time."""

    def rule(capital: int, stake: int) -> Branches:
        if stake > min(capital, 12 - capital):
            return []
        return [(0.4, capital + stake, capital + stake == 12), (0.6, capital - stake, 0)]

    return model_of_rule(range(13), range(1, 5), rule, start=4, objective=UntilTerminal())
