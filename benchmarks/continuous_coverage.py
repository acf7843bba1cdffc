"""Do the 95% intervals of `infer` and `fit` cover with continuous states?

Run `python benchmarks/continuous_coverage.py infer|fit [RUNS [FIRST_SEED [CASE ...]]]`. Each takes
about an hour on one core. The intervals were designed on seeds from 1,000.

In each run a cohort is treated for 3 episodes of 5 steps. For `infer`, epsilon-ts treats it, and
the policy in question acts below a level that is drawn afresh, so its regret runs from almost 0 to
large. For `fit`, current practice treats it, and is more likely to act at a low level. The true
optimum comes from dynamic programming on a grid, and other values from 20,000 simulated paths.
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
from posterity.offline.continuous_model import ContinuousModel

Array = np.ndarray

HORIZON, EPISODES = 5, 3
START = stats.norm(4, 1)
SEVERAL = po.Variables(
    ["level", "load", "spare", "weather"], categories={"weather": ["calm", "rain", "storm"]}
)
WEATHER = np.array([[0.7, 0.2, 0.1], [0.3, 0.4, 0.3], [0.2, 0.3, 0.5]])  # from each, to each
MEMORY, SHOCK = 0.6, 0.8  # of load and spare, whose sd is thus 1
WITHHELD = np.nan, np.nan
SHARES = (np.arange(400) + 0.5) / 400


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


def idle_and_bent(level: Array, action: Array) -> Array:
    return bent(level, 0.5 + 0 * action, by=0.06)


def pushed(load: Array, weather: Array, action: Array) -> Array:
    """What the other variables add to the next level. The weather's effect has no order."""
    return 0.3 * load + 0.4 * (weather == 1) - (weather == 2) * 0.6 * action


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
    has_several: bool = False  # variables


CASES = {
    "linear": Case("linear", straight, normal),
    "linear-bent": Case("linear", bent, normal),
    "linear-large": Case("linear", partial(bent, by=0.04), skewed, subjects=150),
    # Seeds from 0 showed a fault here, so after it was mended they could not serve as a test.
    "gp-kinked": Case("gp", kinked, skewed, first_seed=200),
    "gp-no-effect": Case("gp", idle, normal),
    "gp-untold": Case("gp", wavy, normal, told=None),
    "linear-no-effect": Case("linear", idle_and_bent, skewed),
    # Likewise for seeds up to 240.
    "linear-several": Case(
        "linear", partial(bent, by=0.04), skewed, first_seed=400, has_several=True
    ),
    "gp-several": Case("gp", wavy, normal, has_several=True),
}


def true_model(case: Case) -> po.ContinuousMDP:
    def start(count: int, rng: np.random.Generator) -> Array:
        levels = START.rvs((count, 1), random_state=rng)
        if not case.has_several:
            return levels
        return np.column_stack([levels, rng.normal(size=(count, 2)), rng.integers(3, size=count)])

    def dynamics(states: Array, actions: Array, rng: np.random.Generator) -> Array:
        level = states[:, 0]
        level = case.mean(level, actions) + case.noise(level, rng.random(len(level)))
        if not case.has_several:
            return level
        load, weather = states[:, 1], states[:, 3].astype(int)
        others = rng.normal(MEMORY * states[:, 1:3], SHOCK)
        later = (WEATHER.cumsum(axis=1)[weather, :-1] < rng.random((len(level), 1))).sum(axis=1)
        return np.column_stack([level + pushed(load, weather, actions), others, later])

    variables = SEVERAL if case.has_several else po.Variables("level")
    return po.ContinuousMDP(variables, 2, dynamics, reward, start, objective=po.Horizon(HORIZON))


def true_optimum(case: Case) -> float:
    levels, actions = np.linspace(-3, 13, 321), np.arange(2)[:, None, None]
    after = case.mean(levels[:, None], actions) + case.noise(levels[:, None], SHARES)
    loads, weathers = (np.linspace(-4, 4, 17), range(3)) if case.has_several else (np.zeros(1), [0])
    others = [(load, weather) for load in loads for weather in weathers]
    by_load = stats.norm(MEMORY * loads[:, None], SHOCK).pdf(loads)
    moves = np.kron(by_load, WEATHER[np.ix_(weathers, weathers)])
    values = np.zeros((len(others), len(levels)))
    for _ in range(HORIZON):
        later = moves @ values / moves.sum(axis=1, keepdims=True)
        for at, (load, weather) in enumerate(others):
            reached = after + pushed(load, weather, actions)
            q = -((reached - 5) ** 2) + np.interp(reached, levels, later[at])
            values[at] = q.mean(axis=2).max(axis=0)
    first = np.average(values, axis=0, weights=stats.norm.pdf(loads).repeat(len(weathers)))
    return float(np.interp(START.ppf(SHARES), levels, first).mean())


class Unconfirmed(ContinuousModel):
    """The same intervals, without the seven further plans that confirm a verdict."""

    def doubts(self, policy: object, baseline: object) -> list[str]:
        return []


class Trial:
    """Each method makes one run, and gives the truth and the interval of each quantity."""

    def __init__(self, case: Case) -> None:
        self.case, self.model, self.optimum = case, true_model(case), true_optimum(case)
        self.is_idle, self.called_better = case.mean in (idle, idle_and_bent), 0
        self.current = po.evaluate(self.model, practice(np.random.default_rng(1))).value

    def infer(self, seed: int) -> dict[str, tuple[float, ...]]:
        case, model, rng = self.case, self.model, np.random.default_rng(seed)
        threshold = rng.uniform(3.5, 6.5)
        told = {"states": model.states, "actions": 2, "objective": model.objective}
        agent = po.agent("epsilon-ts", prior=case.prior, rewards=case.told, rng=rng, **told)
        for _ in range(EPISODES):
            states = model.first_states(case.subjects, rng)
            for _ in range(HORIZON):
                step = model.step(states, actions := agent.act(states), rng)
                agent.observe(states, actions, step.rewards, step.next_states)
                states = step.next_states

        def policy(states: Array) -> Array:
            return states[:, 0] < threshold

        options = {"draws": 100, "paths": 100, "seed": seed, "progress": False}
        found = po.infer(agent.posterior, policy=policy, **options)
        value = po.evaluate(model, policy).value
        regret = 0 if self.is_idle else max(self.optimum - value, 0)
        truths = {"value": value, "regret": regret, "optimal_value": self.optimum}
        return {
            name: (
                truth,
                *(WITHHELD if name in found.withheld else getattr(found, name).interval()),
            )
            for name, truth in truths.items()
        }

    def fit(self, seed: int) -> dict[str, tuple[float, ...]]:
        case, model, rng = self.case, self.model, np.random.default_rng(seed)
        log = po.simulate_log(model, practice(rng), EPISODES * case.subjects, HORIZON, rng)
        names = model.space.variables.names
        columns = {"state": names, "next_state": [f"next_{name}" for name in names]}
        columns["reward"] = case.told or "reward"
        estimator = (ContinuousModel if self.is_idle else Unconfirmed)(case.prior)
        fit = po.fit(log, model.objective, estimator=estimator, draws=100, seed=seed, **columns)
        learned = self.current if self.is_idle else po.evaluate(model, fit.policy).value
        self.called_better += self.is_idle and fit.verdict == "better"
        truths = {"current": self.current, "learned": learned, "gain": learned - self.current}
        truths["optimal"] = self.optimum
        found = {name: getattr(fit, name) for name in truths}
        return {
            name: (truths[name], *((one.low, one.high) if one else WITHHELD))
            for name, one in found.items()
        }


def practice(rng: np.random.Generator) -> Callable[[Array], Array]:
    return lambda states: rng.random(len(states)) < special.expit(0.5 * (4.5 - states[:, 0]))


def report(method: str, name: str, runs: int = 200, first_seed: int = 0) -> None:
    started, trial = time.process_time(), Trial(CASES[name])
    first_seed += trial.case.first_seed
    found = [getattr(trial, method)(first_seed + number) for number in range(runs)]
    print(f"{method}, {name}: {runs} runs in {time.process_time() - started:.0f} s")
    if trial.is_idle and method == "fit":
        print(f"  called better: {trial.called_better}")
    for quantity in found[0]:
        truth, low, high = np.transpose([run[quantity] for run in found])
        below, above, given = np.sum(truth < low), np.sum(truth > high), np.isfinite(low).sum()
        print(
            f"  {quantity}: {given - below - above} of {given} cover; the truth is below {below} "
            f"and above {above}; median width {np.nanmedian(high - low):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    for chosen in sys.argv[4:] or CASES:
        report(sys.argv[1], chosen, *map(int, sys.argv[2:4]))
