"""How often the 95% intervals of `infer` hold the truth, and how far off its estimates are.

Each data set has 20 or 100 visits to each state and action. Learned rewards are 0 or 1. The regret
is that of a policy fixed beforehand: always the first action. Each cell gives the figure for what
is reported and then, in brackets, for the plain central interval or the median. Bias is that of the
optimal value, in standard deviations of the posterior.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

import posterity as po
from posterity.mdp.objectives import Objective

Maker = Callable[[np.random.Generator], po.MDP]
LEARNED = {"rewards": po.Beta(), "reward_range": (0, 1)}


class Case(NamedTuple):
    make: Maker
    objective: Objective = po.Discounted(0.9)
    beliefs: dict[str, Any] = LEARNED  # options of the posterior


def alike(states: int, actions: int, spread: float) -> Maker:
    """A state's actions have the same transitions, and rewards that differ with this sd."""

    def make(rng: np.random.Generator) -> po.MDP:
        transitions = rng.dirichlet(np.ones(states), (states, 1)).repeat(actions, axis=1)
        rewards = rng.uniform(0.3, 0.7, (states, 1)) + rng.normal(0, spread, (states, actions))
        return po.MDP(transitions, rewards.clip(0.02, 0.98))

    return make


def from_the_prior(rng: np.random.Generator) -> po.MDP:
    return po.MDP(rng.dirichlet(np.full(5, 1 / 5), (5, 3)), rng.random((5, 3)))


def arms(chances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each action has its own chance of leading to the second state, which pays 1."""
    rows = np.column_stack([1 - chances, chances])
    return np.array([rows, rows]), np.array([np.zeros(len(chances)), np.ones(len(chances))])


def arms_near(count: int, spread: float) -> Maker:
    return lambda rng: po.MDP(
        *arms(rng.normal(rng.uniform(0.2, 0.8), spread, count).clip(0.02, 0.98))
    )


def chance_of_success(state: Any, action: Any, next_state: Any, chances: np.ndarray) -> np.ndarray:
    chance = np.take_along_axis(chances, action[None], 0)[0]
    return np.where(next_state, chance, 1 - chance)


def arms_prior(count: int, **options: Any) -> dict[str, Any]:
    return {"prior": po.Parametric(arms, [stats.uniform()] * count, **options)}


def ladder(rises: Any, rewards: np.ndarray) -> po.MDP:
    """Each action has its own chance of a step up, and otherwise leads a step down."""
    states = np.arange(len(rewards))
    up, down = (np.eye(len(states))[np.clip(states + by, 0, states[-1])] for by in (1, -1))
    return po.MDP(np.stack([rise * up + (1 - rise) * down for rise in rises], axis=1), rewards)


def chance_of_step(state: Any, action: Any, next_state: Any, rise: Any) -> np.ndarray:
    up, down = next_state == np.minimum(state + 1, 7), next_state == np.maximum(state - 1, 0)
    return rise * up + (1 - rise) * down


HEIGHTS = np.linspace(0.2, 0.8, 8)[:, None].repeat(3, axis=1)
STEPS = {"prior": po.Increments(steps=(-1, 1)), "rewards": HEIGHTS}
# A `likelihood` makes a model count as large, whatever its size.
LARGE_ARMS = partial(arms_prior, likelihood=chance_of_success, vectorised=True)
LARGE_LADDER = LEARNED | {
    "prior": po.Parametric(
        lambda rise: ladder([rise] * 3, HEIGHTS).transitions,
        stats.uniform(),
        likelihood=chance_of_step,
        vectorised=True,
    )
}


def ladders(rise_spread: float, reward_spread: float) -> Maker:
    return lambda rng: ladder(
        rng.normal(rng.uniform(0.4, 0.6), rise_spread, 3).clip(0.02, 0.98),
        rng.normal(HEIGHTS, reward_spread).clip(0.02, 0.98),
    )


CASES = {
    "Dirichlet, from the prior, 5 × 3": Case(from_the_prior),
    "Dirichlet, far apart, 5 × 2": Case(alike(5, 2, 0.3)),
    "Dirichlet, nearly tied, 5 × 3": Case(alike(5, 3, 0.03)),
    "Dirichlet, tied, 1 × 10": Case(alike(1, 10, 0)),
    "Dirichlet, tied, 2 × 2": Case(alike(2, 2, 0)),
    "Dirichlet, tied, 20 × 4": Case(alike(20, 4, 0)),
    "Dirichlet, tied, 5 × 3, horizon 10": Case(alike(5, 3, 0), po.Horizon(10)),
    "Dirichlet, tied, 5 × 3, average": Case(alike(5, 3, 0), po.AverageReward()),
    "Grid, from the prior, 2 × 2": Case(
        lambda rng: po.MDP(*arms(rng.random(2))), beliefs=arms_prior(2)
    ),
    "Grid, nearly tied, 2 × 2": Case(arms_near(2, 0.03), beliefs=arms_prior(2)),
    "Grid, tied, 2 × 2": Case(arms_near(2, 0), beliefs=arms_prior(2)),
    "Increments, far apart, 8 × 3": Case(ladders(0.2, 0), beliefs=STEPS),
    "Increments, nearly tied, 8 × 3": Case(ladders(0.02, 0), beliefs=STEPS),
    "Increments, tied, 8 × 3": Case(ladders(0, 0), beliefs=STEPS),
    "Large, far apart, 2 × 6": Case(arms_near(6, 0.25), beliefs=LARGE_ARMS(6)),
    "Large, nearly tied, 2 × 6": Case(arms_near(6, 0.03), beliefs=LARGE_ARMS(6)),
    "Large, tied, 2 × 6": Case(arms_near(6, 0), beliefs=LARGE_ARMS(6)),
    "Large, learned rewards, far apart, 8 × 3": Case(ladders(0, 0.2), beliefs=LARGE_LADDER),
    "Large, learned rewards, tied, 8 × 3": Case(ladders(0, 0), beliefs=LARGE_LADDER),
}


def observed(mdp: po.MDP, visits: int, rng: np.random.Generator, **beliefs: Any) -> po.Posterior:
    posterior = po.Posterior(mdp.states, mdp.actions, **beliefs)
    counts = rng.multinomial(visits, mdp.transitions)
    cells = np.arange(counts.size).repeat(counts.ravel())
    states, actions, successors = np.unravel_index(cells, counts.shape)
    rewards = rng.random(len(cells)) < mdp.mean_rewards[states, actions]
    posterior.update(states, actions, rewards, successors)
    return posterior


def trial(case: Case, visits: int, seed: list[int]) -> list[float]:
    """Whether each interval covers, how many times as wide as the central one it is, and errors."""
    mdp, objective = case.make(rng := np.random.default_rng(seed)), case.objective
    policy, posterior = np.zeros(len(mdp.states), int), observed(mdp, visits, rng, **case.beliefs)
    found = po.infer(posterior, objective, policy=policy, draws=400, keep_q=False, jobs=1)
    optimum, best = po.solve(mdp, objective).value, found.optimal_value
    regret = optimum - po.evaluate(mdp, policy, objective).value
    covered, widths = [], []
    for draws, truth in ((best, optimum), (found.regret, regret)):
        for low, high in (draws.interval(), po.Draws(draws.draws).interval()):
            covered.append(low - 1e-9 <= truth <= high + 1e-9)
            widths.append(high - low)
    errors = (np.array([best.estimate, best.median]) - optimum) / best.sd
    return [*covered, widths[0] / widths[1], *errors]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-sets", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cases", default="", help="only those whose names contain this")
    options = parser.parse_args()
    print("| Prior, states × actions | Visits | Optimal value | Regret | Width | Bias |")
    print("|---|--:|---|---|--:|---|")
    for number, (name, case) in enumerate(CASES.items()):
        for visits in (20, 100) if options.cases in name else ():
            seeds = ([options.seed, number, visits, one] for one in range(options.data_sets))
            means = np.mean([trial(case, visits, seed) for seed in seeds], axis=0)
            cells = "{:.2f} ({:.2f}) | {:.2f} ({:.2f}) | {:.1f} | {:+.1f} ({:+.1f})".format(*means)
            print(f"| {name} | {visits} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
