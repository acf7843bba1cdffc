"""Made-up problems of the kinds met in operations and health."""

import itertools
import math
from typing import Any

from posterity.environments.building import Branches, model_of_rule
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import AverageReward, Discounted, Horizon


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
