"""Whether `fit` can be trusted under a stated model, right or wrong.

The first table is how often it says "better", where actions do nothing and where they help. The
second is how often its intervals hold the truth under a model of finite states, among those given.

Run `python benchmarks/false_alarms.py [LOGS] [PART OF A ROW'S NAME] [SEED] [EFFECTS]`. With EFFECTS
of 1, the first table has only the logs in which actions do nothing. The second has 3 × LOGS a row.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

import posterity as po
from posterity.offline.estimator import Interval

DISCOUNTED = po.Discounted(0.9)


def walk(states: int, rises: list[float]) -> np.ndarray:
    """A step up, with each action's chance, or else a step down."""
    up, down = (np.eye(states)[np.clip(np.arange(states) + by, 0, states - 1)] for by in (1, -1))
    return np.stack([rise * up + (1 - rise) * down for rise in rises], axis=1)


def coin_tossed_log(mdp: po.MDP, rng: np.random.Generator) -> pd.DataFrame:
    return po.simulate_log(mdp, np.full(mdp.mean_rewards.shape, 0.5), 50, 15, rng)


def alternating(effect: float) -> po.MDP:
    """The second action adds `effect` to the reward in odd states, and takes it off in even."""
    state = np.arange(12)[:, None]
    rewards = -0.1 * state - effect * (-1) ** state * np.arange(2)
    return po.MDP(walk(12, [0.5, 0.5]), rewards, np.full(12, 1 / 12), reward_noise=1.0)


def increments_fit(rng: np.random.Generator, effect: float) -> po.Fit:
    log = coin_tossed_log(alternating(effect), rng)
    return po.fit(log, DISCOUNTED, prior=po.Increments(), jobs=1)


def drifting(effect: float) -> po.MDP:
    """The second action adds `effect` to the chance of a step up."""
    rewards = np.arange(6.0)[:, None].repeat(2, axis=1)
    return po.MDP(walk(6, [0.5, 0.5 + effect]), rewards, np.full(6, 1 / 6))


DRIFT = po.Parametric(drifting, {"effect": stats.uniform(-0.4, 0.8)})


def parametric_fit(rng: np.random.Generator, effect: float) -> po.Fit:
    return po.fit(coin_tossed_log(drifting(effect), rng), DISCOUNTED, prior=DRIFT, jobs=1)


def interactions_fit(rng: np.random.Generator, effect: float, prior: str = "linear") -> po.Fit:
    """Six variables, each with an interaction through which a plan can fit the noise."""
    names = [*"abcdefuvwxyz"]
    rows = pd.DataFrame(rng.normal(size=(300, 12)), columns=names)
    rows["action"] = rng.integers(2, size=300)
    rows["reward"] = rows.a + effect * rows.action * rows.b + rng.normal(size=300)
    columns = {"state": names[:6], "next_state": names[6:]}
    return po.fit(rows, po.Horizon(1), prior=prior, draws=100, **columns)


def one_step_fit(rows: pd.DataFrame, prior: str = "linear", **options: str) -> po.Fit:
    return po.fit(rows, po.Horizon(1), state="x", prior=prior, draws=100, **options)


def strata_fit(rng: np.random.Generator, effect: float, prior: str = "linear") -> po.Fit:
    """The frail, whom the state does not mark, are treated less and do worse."""
    is_frail = rng.random(600) < 0.5
    chance = np.where(is_frail, 0.2, 0.8)
    action = 1 * (rng.random(600) < chance)
    rows = {"x": rng.normal(size=600), "action": action, "p": np.where(action, chance, 1 - chance)}
    rows["reward"] = rng.normal(effect * action - is_frail)
    return one_step_fit(pd.DataFrame(rows), prior, probability="p")


def subjects_fit(rng: np.random.Generator, effect: float) -> po.Fit:
    """Each subject has a level of reward and, apart from it, a habit."""
    subject, time = np.divmod(np.arange(600), 20)
    action = 1 * (rng.random(600) < rng.uniform(0.1, 0.9, 30)[subject])
    rows = {"subject": subject, "time": time, "x": rng.normal(size=600), "action": action}
    rows["reward"] = rng.normal(effect * action + rng.normal(0, 2, 30)[subject])
    return one_step_fit(pd.DataFrame(rows))


def threshold_fit(rng: np.random.Generator, effect: float) -> po.Fit:
    """Both treatment and the reward jump at one value of the state, which no line can follow."""
    x = rng.normal(size=600)
    action = 1 * (rng.random(600) < np.where(x > 0, 0.8, 0.2))
    reward = rng.normal(effect * action + 2 * (x > 0))
    return one_step_fit(pd.DataFrame({"x": x, "action": action, "reward": reward}))


MODELS: dict[str, tuple[Callable[[np.random.Generator, float], po.Fit], list[float]]] = {
    "Increments": (increments_fit, [0, 0.3, 0.6]),
    "Parametric": (parametric_fit, [0, 0.06, 0.12]),
    "Linear": (interactions_fit, [0, 0.4, 0.8]),
    "Linear, with hidden strata": (strata_fit, [0, 0.3, 0.6]),
    "Linear, with subjects who differ": (subjects_fit, [0, 0.8, 1.6]),
    "Linear, where the reward jumps": (threshold_fit, [0, 0.3, 0.6]),
    "Gaussian process": (partial(interactions_fit, prior="gp"), [0, 0.4, 0.8]),
    "Gaussian process, with hidden strata": (partial(strata_fit, prior="gp"), [0, 0.3, 0.6]),
}


Judged = dict[str, tuple[Interval | None, float]]  # each interval, and the truth
PRACTICE = np.tile([0.9, 0.1], (8, 1))


def judged(fit: po.Fit, kinds: list[po.MDP], practice: np.ndarray) -> Judged:
    """Subjects are of each of the `kinds` equally often. They start where the log's did."""
    starts, objective = fit.estimator.steps.starts, fit.objective
    current, learned = (
        np.mean([po.evaluate(mdp, policy, objective).values[starts] for mdp in kinds])
        for policy in (practice, fit.estimator.policy[0])
    )
    found = {"Current": (fit.current, current), "Learned": (fit.learned, learned)}
    found["Gain"] = fit.gain, learned - current
    if len(kinds) == 1:
        found["Optimal"] = fit.optimal, po.solve(kinds[0], objective).values[starts].mean()
    return found


def alternating_case(rng: np.random.Generator, effect: float, prior: Any) -> Judged:
    mdp = alternating(effect)
    log = po.simulate_log(mdp, practice := np.full((12, 2), 0.5), 50, 15, rng)
    return judged(po.fit(log, DISCOUNTED, prior=prior, draws=400, jobs=1), [mdp], practice)


def machine(wear: Any) -> po.MDP:
    """It has 8 levels, each with its chance of wearing. The second action replaces it."""
    chance = np.broadcast_to(wear, 8)[:, None]
    kept = (1 - chance) * np.eye(8) + chance * np.eye(8)[np.minimum(np.arange(8) + 1, 7)]
    return po.MDP(np.stack([kept, kept[[0] * 8]], axis=1), [[-0.5 * at, -6] for at in range(8)])


WEAR = po.Parametric(machine, {"wear": stats.uniform()})
RESETS = po.Increments({1: 0})


def machine_case(rng: np.random.Generator, wears: list[Any], prior: Any) -> Judged:
    """200 machines for 30 steps, each with one of the `wears`."""
    kinds, objective = list(map(machine, wears)), po.Discounted(0.95)
    counts = rng.multinomial(200, np.full(len(kinds), 1 / len(kinds)))
    logs = [
        po.simulate_log(mdp, PRACTICE, n, 30, rng) for mdp, n in zip(kinds, counts, strict=True)
    ]
    log = pd.concat(one.assign(subject=one.subject + 200 * at) for at, one in enumerate(logs))
    fit = po.fit(log, objective, prior=prior, states=8, draws=400, jobs=1)
    found, method = judged(fit, kinds, PRACTICE), fit.estimator.method()
    if prior is WEAR:
        interval = method.get("parameters", {}).get("wear")
        found["Parameter"] = interval and Interval(**interval), best_fitting_wear(kinds)
    elif len(kinds) == 1:
        turns = [
            [float(x[end] or 8) for end in Interval._fields] for x in method.get("thresholds", ())
        ]
        truth = po.solve(kinds[0], objective).policy.argmax()
        found["Threshold"] = Interval(*turns[0]) if turns else None, truth
    return found


def best_fitting_wear(kinds: list[po.MDP]) -> float:
    """The share of the steps that could wear a machine which do so, in an endless log."""
    worn = tried = 0.0
    for mdp in kinds:
        shares, chain = np.eye(8)[0], np.einsum("sa,sat->st", PRACTICE, mdp.transitions)
        for _ in range(30):
            origins = shares[:7] * PRACTICE[:7, 0] + np.eye(7)[0] * (shares @ PRACTICE[:, 1])
            worn, tried = worn + origins @ mdp.transitions[:, 0].diagonal(1), tried + origins.sum()
            shares = shares @ chain
    return worn / tried


WEARS = {
    "the model is right": [0.4],
    "wear rises from .36 to .44": [np.linspace(0.36, 0.44, 8)],
    "wear rises from .32 to .48": [np.linspace(0.32, 0.48, 8)],
    "wear is .46 at middling levels, and .34 at the rest": [[0.34] * 2 + [0.46] * 3 + [0.34] * 3],
    "machines wear at .3 or .5": [0.3, 0.5],
}
CASES: dict[str, Callable[[np.random.Generator], Judged]] = {
    "Increments, no effect": partial(alternating_case, effect=0, prior=po.Increments()),
    "Increments, a small effect": partial(alternating_case, effect=0.3, prior=po.Increments()),
    "Dirichlet, a small effect": partial(alternating_case, effect=0.3, prior=po.Dirichlet()),
} | {
    f"{type(prior).__name__}, {name}": partial(machine_case, wears=wears, prior=prior)
    for prior in (RESETS, WEAR)
    for name, wears in WEARS.items()
}
COLUMNS = "Current", "Learned", "Gain", "Optimal", "Threshold", "Parameter"


def coverage_row(logs: list[Judged]) -> list[str]:
    def covered(column: str) -> str:
        given = [log[column] for log in logs if log.get(column, [None])[0]]
        hits = sum(found.low - 1e-9 <= truth <= found.high + 1e-9 for found, truth in given)
        return f"{hits} of {len(given)}" if given else ""

    errors = [found.estimate - truth for found, truth in (log["Gain"] for log in logs) if found]
    error = f"{np.mean(errors):+.2f} ± {stats.sem(errors):.2f}" if len(errors) > 1 else ""
    return [*map(covered, COLUMNS), error, f"{np.mean([log['Gain'][1] for log in logs]):z.2f}"]


def main(logs: str = "200", part: str = "", seed: str = "0", count: str = "3") -> None:
    print("| Model | Says better: no effect | Small | Twice that |\n|---|---|---|---|")
    for name, (fit, effects) in MODELS.items():
        if part in name:
            shares = [
                np.mean(
                    [
                        fit(np.random.default_rng([int(seed), index]), effect).verdict == "better"
                        for index in range(int(logs))
                    ]
                )
                for effect in effects[: int(count)]
            ]
            print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)

    print(f"\n| Model and log | {' | '.join(COLUMNS)} | Gain's mean error | True gain |")
    print("|---" + "|--:" * (len(COLUMNS) + 2) + "|")
    for name, case in CASES.items():
        if part in name:
            found = [case(np.random.default_rng([int(seed), at])) for at in range(3 * int(logs))]
            print(f"| {name} | {' | '.join(coverage_row(found))} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
