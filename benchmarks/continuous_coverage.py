"""Do `infer`'s 95% intervals cover with continuous states, on data that Algorithm 1 collects?

Run `python benchmarks/continuous_coverage.py [RUNS [FIRST_SEED [CASE ...]]]`. The whole takes about
12 minutes on one core. The intervals were designed on seeds from 1,000.

In each run, epsilon-ts treats a cohort for 3 episodes of 5 steps. The policy in question acts
below a level that is drawn afresh, so its regret runs from almost 0 to large. The truth comes from
dynamic programming on a grid.
"""

import os

os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_NUM_THREADS="1")

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import posterity as po

Array = np.ndarray

HORIZON, EPISODES = 5, 3
START = stats.norm(4, 1)
QUANTITIES = ("value", "regret", "optimal_value")


def straight(level: Array, action: Array) -> Array:
    return 0.5 + 0.7 * level + 2 * action


def bent(level: Array, action: Array, by: float = 0.15) -> Array:
    return straight(level, action) + by * (level - 5).clip(-4, 4) ** 2


def wavy(level: Array, action: Array) -> Array:
    return straight(level, action) + 0.5 * np.sin(level) - 0.2 * action * np.tanh(level - 5)


def kinked(level: Array, action: Array) -> Array:
    return straight(level, action) - 0.4 * np.maximum(level - 5, 0)


def idle(level: Array, action: Array) -> Array:
    return straight(level, 0.5 + 0 * action)


def normal(level: Array, share: Array) -> Array:
    return 0.5 * special.ndtri(share)


def skewed(level: Array, share: Array) -> Array:
    """Gamma, with a spread that grows with the level."""
    return (special.gammaincinv(4, share) - 4) / 4 * (1 + 0.1 * (level - 5)).clip(0.5, 1.5)


def reward(states: Array, actions: Array, after: Array) -> Array:
    return -((after[:, 0] - 5) ** 2)


class Case(NamedTuple):
    prior: str
    mean: Callable[[Array, Array], Array]
    noise: Callable[[Array, Array], Array]  # of the level, and a uniform number
    subjects: int = 20
    told: Callable[[Array, Array, Array], Array] | None = reward
    first_seed: int = 0


CASES = {
    "linear": Case("linear", straight, normal),
    "linear-bent": Case("linear", bent, normal),
    "linear-large": Case("linear", partial(bent, by=0.04), skewed, subjects=150),
    # Seeds from 0 showed a fault here, so after it was mended they could not serve as a test.
    "gp-kinked": Case("gp", kinked, skewed, first_seed=200),
    "gp-no-effect": Case("gp", idle, normal),
    "gp-untold": Case("gp", wavy, normal, told=None),
}


def true_value(case: Case, threshold: float | None) -> float:
    """Of acting below `threshold`, or with None of the best policy."""
    grid, shares = np.linspace(-3, 13, 801), (np.arange(400) + 0.5) / 400
    after = case.mean(grid[:, None], np.arange(2)[:, None, None]) + case.noise(
        grid[:, None], shares
    )
    values = np.zeros(len(grid))
    for _ in range(HORIZON):
        q = (-((after - 5) ** 2) + np.interp(after, grid, values)).mean(axis=2)
        values = q.max(axis=0) if threshold is None else np.where(grid < threshold, q[1], q[0])
    return float(np.interp(START.ppf(shares), grid, values).mean())


def collected(case: Case, rng: np.random.Generator) -> po.Posterior:
    told = {"states": po.Variables("level"), "actions": 2, "objective": po.Horizon(HORIZON)}
    agent = po.agent("epsilon-ts", prior=case.prior, rewards=case.told, rng=rng, **told)
    for _ in range(EPISODES):
        states = START.rvs((case.subjects, 1), random_state=rng)
        for _ in range(HORIZON):
            actions = agent.act(states)
            after = case.mean(states, actions[:, None]) + case.noise(
                states, rng.random(states.shape)
            )
            agent.observe(states, actions, reward(states, actions, after), after)
            states = after
    return agent.posterior


def run(case: Case, seed: int, optimum: float) -> list[tuple[float, float, float]]:
    """For each quantity, its truth and its interval, which is NaN if it was withheld."""
    rng = np.random.default_rng(seed)
    threshold = rng.uniform(3.5, 6.5)
    options = {"draws": 100, "paths": 100, "seed": seed, "progress": False}
    found = po.infer(collected(case, rng), policy=lambda s: s[:, 0] < threshold, **options)
    value = true_value(case, threshold)
    return [
        (truth, *((np.nan, np.nan) if name in found.withheld else getattr(found, name).interval()))
        for name, truth in zip(QUANTITIES, (value, optimum - value, optimum), strict=True)
    ]


def report(name: str, runs: int, first_seed: int) -> None:
    case, started = CASES[name], time.process_time()
    optimum = true_value(case, None)
    found = np.array(
        [run(case, case.first_seed + first_seed + number, optimum) for number in range(runs)]
    )
    print(f"{name}: {runs} runs in {time.process_time() - started:.0f} s", flush=True)
    for quantity, (truth, low, high) in zip(QUANTITIES, found.transpose(1, 2, 0), strict=True):
        below, above, given = np.sum(truth < low), np.sum(truth > high), np.isfinite(low).sum()
        print(
            f"  {quantity}: {given - below - above} of {given} cover; the truth is below {below} "
            f"and above {above}; median width {np.nanmedian(high - low):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    numbers = [int(given) for given in sys.argv[1:3]]
    for chosen in sys.argv[3:] or CASES:
        report(chosen, *numbers, *(200, 0)[len(numbers) :])
