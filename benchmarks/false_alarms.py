"""How often `fit` says "better" under a stated model, where actions do nothing and where they help.

Run `python benchmarks/false_alarms.py [LOGS] [PART OF A MODEL'S NAME] [SEED] [EFFECTS]`. With
EFFECTS of 1 it runs only the logs in which actions do nothing.
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats

import posterity as po

DISCOUNTED = po.Discounted(0.9)


def walk(states: int, rises: list[float]) -> np.ndarray:
    """A step up, with each action's chance, or else a step down."""
    up, down = (np.eye(states)[np.clip(np.arange(states) + by, 0, states - 1)] for by in (1, -1))
    return np.stack([rise * up + (1 - rise) * down for rise in rises], axis=1)


def coin_tossed_log(mdp: po.MDP, rng: np.random.Generator) -> pd.DataFrame:
    return po.simulate_log(mdp, np.full(mdp.mean_rewards.shape, 0.5), 50, 15, rng)


def increments_fit(rng: np.random.Generator, effect: float) -> po.Fit:
    """The second action adds `effect` to the reward in odd states, and takes it off in even."""
    state = np.arange(12)[:, None]
    rewards = -0.1 * state - effect * (-1) ** state * np.arange(2)
    mdp = po.MDP(walk(12, [0.5, 0.5]), rewards, np.full(12, 1 / 12), reward_noise=1.0)
    return po.fit(coin_tossed_log(mdp, rng), DISCOUNTED, prior=po.Increments(), jobs=1)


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


if __name__ == "__main__":
    main(*sys.argv[1:])
