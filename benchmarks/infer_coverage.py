"""How often the 95% intervals of `infer` hold the truth, under a Dirichlet prior.

Each data set has 20 or 100 visits to each state and action. Rewards are 0 or 1, and are learned.
The regret is that of a policy fixed beforehand: always the first action. Each cell gives the figure
for the reported interval and then, in brackets, for the plain central one.
"""

import argparse
from collections.abc import Callable

import numpy as np

import posterity as po
from posterity.mdp.objectives import Objective

Maker = Callable[[np.random.Generator], po.MDP]


def alike(states: int, actions: int, spread: float) -> Maker:
    """A state's actions have the same transitions, and rewards that differ with this sd."""

    def make(rng: np.random.Generator) -> po.MDP:
        transitions = rng.dirichlet(np.ones(states), (states, 1)).repeat(actions, axis=1)
        rewards = rng.uniform(0.3, 0.7, (states, 1)) + rng.normal(0, spread, (states, actions))
        return po.MDP(transitions, rewards.clip(0.02, 0.98))

    return make


def from_the_prior(rng: np.random.Generator) -> po.MDP:
    return po.MDP(rng.dirichlet(np.full(5, 1 / 5), (5, 3)), rng.random((5, 3)))


DISCOUNTED = po.Discounted(0.9)
CASES: dict[str, tuple[Maker, Objective]] = {
    "from the prior, 5 × 3": (from_the_prior, DISCOUNTED),
    "far apart, 5 × 2": (alike(5, 2, 0.3), DISCOUNTED),
    "nearly tied, 5 × 3": (alike(5, 3, 0.03), DISCOUNTED),
    "tied, 1 × 10": (alike(1, 10, 0), DISCOUNTED),
    "tied, 2 × 2": (alike(2, 2, 0), DISCOUNTED),
    "tied, 20 × 4": (alike(20, 4, 0), DISCOUNTED),
    "tied, 5 × 3, horizon 10": (alike(5, 3, 0), po.Horizon(10)),
    "tied, 5 × 3, average": (alike(5, 3, 0), po.AverageReward()),
}


def observed(mdp: po.MDP, visits: int, rng: np.random.Generator) -> po.Posterior:
    posterior = po.Posterior(mdp.states, mdp.actions, rewards=po.Beta(), reward_range=(0, 1))
    counts = rng.multinomial(visits, mdp.transitions)
    cells = np.arange(counts.size).repeat(counts.ravel())
    states, actions, successors = np.unravel_index(cells, counts.shape)
    rewards = rng.random(len(cells)) < mdp.mean_rewards[states, actions]
    posterior.update(states, actions, rewards, successors)
    return posterior


def trial(make: Maker, objective: Objective, visits: int, seed: list[int]) -> list[float]:
    """Whether each interval covers, and then how many times as wide as the central one it is."""
    mdp = make(rng := np.random.default_rng(seed))
    policy = np.zeros(len(mdp.states), int)
    found = po.infer(observed(mdp, visits, rng), objective, policy=policy, draws=400, jobs=1)
    optimum = po.solve(mdp, objective).value
    regret = optimum - po.evaluate(mdp, policy, objective).value
    covered, widths = [], []
    for draws, truth in ((found.optimal_value, optimum), (found.regret, regret)):
        for low, high in (draws.interval(), po.Draws(draws.draws).interval()):
            covered.append(low - 1e-9 <= truth <= high + 1e-9)
            widths.append(high - low)
    return [*covered, widths[0] / widths[1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-sets", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print("| States × actions | Visits | Optimal value | Regret | Width |\n|---|--:|---|---|--:|")
    for number, (name, case) in enumerate(CASES.items()):
        for visits in (20, 100):
            seeds = ([options.seed, number, visits, one] for one in range(options.data_sets))
            means = np.mean([trial(*case, visits, seed) for seed in seeds], axis=0)
            cells = "{:.2f} ({:.2f}) | {:.2f} ({:.2f}) | {:.1f}".format(*means)
            print(f"| {name} | {visits} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
