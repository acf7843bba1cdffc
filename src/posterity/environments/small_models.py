"""Small built-in models: chains, walks on a grid, and made-up problems of operations and health.

Each is written as a rule that lists what may follow a state and an action.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from posterity._core.errors import whole_number
from posterity._core.randomness import generator
from posterity._core.types import Seed
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import AverageReward, Discounted, Horizon, UntilTerminal

_MOVES = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}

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


def lock(seed: Seed = 0) -> MDP:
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


class _Map:
    """Cells are numbered row by row, and a move into a wall (#) or an edge stays put."""

    def __init__(self, *rows: str) -> None:
        self.places = [
            (r, c) for r, row in enumerate(rows) for c in range(len(row)) if row[c] != "#"
        ]
        self.letters = [rows[r][c] for r, c in self.places]
        self.cells = range(len(self.places))

    def moves(self, cell: int, move: str, slip: float) -> Iterator[tuple[float, int]]:
        """With probability `slip` each, the walker goes to the left or the right of `move`."""
        (row, column), (down, right) = self.places[cell], _MOVES[move]
        for probability, place in (
            (1 - 2 * slip, (row + down, column + right)),
            (slip, (row + right, column + down)),
            (slip, (row - right, column - down)),
        ):
            yield probability, self.places.index(place) if place in self.places else cell


def lake() -> MDP:
    """Gymnasium's slippery 4 × 4 FrozenLake, where holes and the goal hold you to step 50."""
    ice = _Map("....", ".H.H", "...H", "H..G")

    def rule(cell: int, move: str) -> Branches:
        if ice.letters[cell] != ".":
            return [(1, cell, 0)]
        return [(p, to, ice.letters[to] == "G") for p, to in ice.moves(cell, move, 1 / 3)]

    return model_of_rule(ice.cells, list(_MOVES), rule, objective=Horizon(50))


def rooms() -> MDP:
    """Four rooms (Sutton, Precup and Singh 1999). The far corner pays 1 and leads to the start."""
    floor = _Map("...#...", ".......", "...#...", "#.###.#", "...#...", ".......", "...#..G")

    def rule(cell: int, move: str) -> Branches:
        if floor.letters[cell] == "G":
            return [(1, 0, 1)]
        return [(p, to, 0) for p, to in floor.moves(cell, move, 0.1)]

    return model_of_rule(floor.cells, list(_MOVES), rule, objective=AverageReward())


def marsh() -> MDP:
    """Reach the goal cheaply. A step costs 1, or 4 into mud, with Gaussian noise of sd 1."""
    ground = _Map("..~~..", "..~#..", ".#~~~.", ".....G")

    def rule(cell: int, move: str) -> Branches:
        if ground.letters[cell] == "G":
            return []
        moves = ground.moves(cell, move, 0.1)
        return [(p, to, -4 if ground.letters[to] == "~" else -1) for p, to in moves]

    return model_of_rule(
        ground.cells, list(_MOVES), rule, reward_noise=1.0, objective=UntilTerminal()
    )


def maze() -> MDP:
    """In 30 steps, collect .1 a step from a coin nearby, or 1 a step from one far away."""
    paths = _Map("..c#.", ".#...", "...#.", "#.#..", "...#C")
    coins = {"c": 0.1, "C": 1}

    def rule(cell: int, move: str) -> Branches:
        reward = coins.get(paths.letters[cell], 0)
        return [(p, to, reward) for p, to in paths.moves(cell, move, 0.05)]

    return model_of_rule(paths.cells, list(_MOVES), rule, objective=Horizon(30))


def inventory() -> MDP:
    """Order up to 4 items, for a shelf of 8. Demand is Binomial(4, ½).

    An item sells for 3, and costs 1 to buy and .2 a night to keep. A delivery costs 1.5. Profit has
    Gaussian noise of sd 1, and the discount is .95.
    """

    def rule(stock: int, order: int) -> Branches:
        held = stock + order
        for demand in range(5 if held <= 8 else 0):
            left = max(held - demand, 0)
            profit = 3 * (held - left) - order - 0.2 * left - 1.5 * (order > 0)
            yield math.comb(4, demand) / 16, left, profit

    return model_of_rule(range(9), range(5), rule, reward_noise=1.0, objective=Discounted(0.95))


def queue() -> MDP:
    """Choose the speed of a server, with room for 11. A job arrives in 40% of steps.

    Each job held costs .5 a step. Finishing 20%, 50% or 80% of the time costs 0, 1 or 3.
    """
    servers = {"slow": (0.2, 0), "steady": (0.5, 1), "fast": (0.8, 3)}

    def rule(jobs: int, speed: str) -> Branches:
        finishes, cost = servers[speed]
        for arrived, p in ((0, 0.6), (1, 0.4)):
            for served, q in ((0, 1 - finishes), (1, finishes)):
                yield p * q, min(max(jobs + arrived - served, 0), 11), -0.5 * jobs - cost

    return model_of_rule(range(12), list(servers), rule, objective=AverageReward())


def repair() -> MDP:
    """A machine yields 1 − (wear/7)², and wears by one step 30% of the time.

    A service costs .3 and mostly undoes two steps; a new machine costs 2. Either stops the work.
    Rewards have Gaussian noise of sd .5.
    """

    def rule(wear: int, action: str) -> Branches:
        if action == "replace":
            return [(1, 0, -2)]
        if action == "service":
            return [(0.7, max(wear - 2, 0), -0.3), (0.3, wear, -0.3)]
        output = 1 - (wear / 7) ** 2
        return [(0.7, wear, output), (0.3, min(wear + 1, 7), output)]

    actions = ["run", "service", "replace"]
    return model_of_rule(range(8), actions, rule, reward_noise=0.5, objective=AverageReward())


def clinic() -> MDP:
    """Treat an illness of severity 1 to 5 for 12 visits, or until recovery (+1) or admission (−1).

    A higher dose works better, most of all in severe illness, but its side effects cost .02·dose²
    a visit. Rewards have Gaussian noise of sd .3.
    """
    states = ["recovered", *range(1, 6), "admitted"]

    def rule(severity: Any, dose: int) -> Branches:
        if severity not in range(1, 6):
            return []
        better, worse = 0.2 + 0.03 * dose * (1 + severity), 0.3 - 0.07 * dose
        cost = 0.02 * dose**2
        return [
            (better, states[severity - 1], (severity == 1) - cost),
            (worse, states[severity + 1], -(severity == 5) - cost),
            (1 - better - worse, severity, -cost),
        ]

    return model_of_rule(states, range(4), rule, start=3, reward_noise=0.3, objective=Horizon(12))


def booking() -> MDP:
    """Sell 6 seats in 15 days. At a price of 1 to 4, one sells with probability 1.1 − price/4."""

    def rule(seats: int, price: int) -> Branches:
        sells = 1.1 - price / 4
        return [(sells, seats - 1, price), (1 - sells, seats, 0)] if seats else []

    return model_of_rule(range(7), range(1, 5), rule, start=6, objective=Horizon(15))


def fishery() -> MDP:
    """Catch up to 3 from a stock of 1 to 10, leaving at least 1. The discount is .95.

    What is left grows by Binomial(3, left·(11 − left)/40). The catch has Gaussian noise of sd .5.
    """

    def rule(stock: int, catch: int) -> Branches:
        left = stock - catch
        p = left * (11 - left) / 40
        for born in range(4 if left > 0 else 0):
            yield math.comb(3, born) * p**born * (1 - p) ** (3 - born), min(left + born, 10), catch

    options: dict[str, Any] = {"start": 5, "reward_noise": 0.5, "objective": Discounted(0.95)}
    return model_of_rule(range(1, 11), range(4), rule, **options)


def battery() -> MDP:
    """Trade power, with room for 4 units. The price is 1, 2 or 4, drawn anew 40% of the time.

    A sale loses a tenth. Profit has Gaussian noise of sd .5.
    """
    prices, flows = (1, 2, 4), {"sell": -1, "hold": 0, "buy": 1}

    def rule(state: tuple[int, int], trade: str) -> Branches:
        charge, price = state[0] + flows[trade], state[1]
        profit = {"sell": 0.9 * price, "hold": 0, "buy": -price}[trade]
        for after in prices if 0 <= charge <= 4 else ():
            yield 0.4 / 3 + 0.6 * (after == price), (charge, after), profit

    states = list(itertools.product(range(5), prices))
    return model_of_rule(states, list(flows), rule, reward_noise=0.5, objective=AverageReward())


def habit() -> MDP:
    """Prompt someone to exercise for 14 days. States are a habit of 0 to 3 and a fatigue of 0 to 2.

    A prompt of strength 0 to 2 builds the habit, less so with fatigue, and adds to the fatigue.
    A day's activity rises with both habit and prompt, and has Gaussian noise of sd 1.
    """

    def rule(state: tuple[int, int], strength: int) -> Branches:
        level, fatigue = state
        effect = strength * (1 - fatigue / 2)
        builds = 0.1 + 0.3 * effect
        tires = [(0.3 * strength, 1), (1 - 0.3 * strength, 0)] if strength else [(1, -1)]
        for p, gain in ((builds, 1), (0.2, -1), (0.8 - builds, 0)):
            for q, wear in tires:
                after = min(max(level + gain, 0), 3), min(max(fatigue + wear, 0), 2)
                yield p * q, after, level + 0.3 * effect

    states = list(itertools.product(range(4), range(3)))
    return model_of_rule(states, range(3), rule, reward_noise=1.0, objective=Horizon(14))
