"""How often the checks of `po.fit` fail, rightly and wrongly, on logs whose faults are known.

    python benchmarks/log_checks.py [cost] [overlap] [markov] [failed] [confounder] [censoring]

With no name it runs them all. The tests use these simulators too, with other seeds.
"""

import sys
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from log_families import FAMILIES, Case, random_case, trial_case
from log_suite import Array

import posterity as po
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.trajectories import Trajectories
from posterity.offline.markov import markov_test

SEEDS = range(10_000, 20_000)


def as_steps(space: Any, states: Array, actions: Array, rewards: Array) -> Trajectories:
    subjects, length = actions.shape
    owner = np.repeat(np.arange(subjects), length)
    columns = (states[:, :-1], actions, rewards, states[:, 1:])
    return Trajectories(
        space,
        *(column.reshape(len(owner), *column.shape[2:]) for column in columns),
        np.zeros(len(owner), bool),
        subjects=owner,
        episodes=owner,
        steps=np.tile(np.arange(length), subjects),
    )


def chain(
    seed: int,
    subjects: int = 200,
    length: int = 10,
    size: int = 5,
    stay: float = 0.0,
    trait: float = 0.0,
    lag: float = 0.0,
    back: float = 0.0,
    rare: bool = False,
) -> Trajectories:
    """A random MDP, in which each subject has a habit of their own in choosing actions."""
    rng = np.random.default_rng(seed)
    moves = (1 - stay) * rng.dirichlet(np.full(size, 0.4), (size, 2)) + stay * np.eye(size)[:, None]
    means, own = rng.normal(size=(size, 2)), rng.normal(size=(subjects, 1))
    actions = (rng.random((subjects, length)) < rng.uniform(0.2, 0.8, (subjects, 1))).astype(int)
    states = rng.integers(size, size=(subjects, length + 1))
    for t in range(length):
        below = moves[states[:, t], actions[:, t]].cumsum(axis=1)[:, :-1]
        states[:, t + 1] = (rng.random((subjects, 1)) > below).sum(axis=1)
        returns = (rng.random(subjects) < back) & (t > 0)
        states[returns, t + 1] = states[returns, t - 1]
    rewards = means[states[:, :-1], actions] + rng.normal(size=actions.shape) + trait * own
    rewards[:, 1:] += lag * actions[:, :-1]
    rewards = (rng.random(actions.shape) < 0.02) * 1.0 if rare else rewards
    return as_steps(FiniteSpace.of(size, 2), states, actions, rewards)


def measured(
    seed: int,
    subjects: int = 200,
    length: int = 10,
    width: int = 3,
    bend: float = 0.0,
    trait: float = 0.0,
    lag: float = 0.0,
) -> Trajectories:
    rng = np.random.default_rng(seed)
    states, actions = rng.normal(size=(subjects, length + 1, width)), rng.random((subjects, length))
    actions = (actions < 0.5).astype(int)
    for t in range(length):
        now = states[:, t]
        states[:, t + 1] += 0.7 * now + 0.3 * actions[:, t, None] + lag * (t > 0) * states[:, t - 1]
        states[:, t + 1] += bend * np.sin(2 * np.roll(now, 1, axis=1))
    rewards = states[:, :-1, 0] - bend * states[:, 1:, 0] ** 2 + rng.normal(size=actions.shape)
    rewards += trait * rng.normal(size=(subjects, 1))
    return as_steps(ColumnSpace.of(po.Variables(width), 2), states, actions, rewards)


def misfit(
    seed: int,
    subjects: int = 200,
    length: int = 10,
    width: int = 10,
    keep: float = 0.7,
    trait: float = 0.0,
) -> Trajectories:
    """A Markov log whose reward has no noise, and is far from any sum of its columns' effects."""
    rng = np.random.default_rng(seed)
    states = rng.normal(size=(subjects, length + 1, width))
    actions = rng.integers(2, size=(subjects, length))
    for t in range(length):
        states[:, t + 1] = keep * states[:, t] + np.sqrt(1 - keep**2) * states[:, t + 1]
    x, y, z, w = states[:, :-1, :4].transpose(2, 0, 1)
    shapes = [x * y * z, 1.0 * (x * y > 0), np.sin(x * y + z), x * y + np.sin(2 * z) * w]
    rewards = shapes[seed % 4] / shapes[seed % 4].std() + trait * rng.normal(size=(subjects, 1))
    return as_steps(ColumnSpace.of(po.Variables(width), 2), states, actions, rewards)


def confounded(seed: int, rows: int, strength: float, length: int) -> pd.DataFrame:
    """No action matters. A hidden sign explains `strength` of both the action and the reward."""
    rng = np.random.default_rng(seed)
    hidden, state = rng.choice([-1, 1], rows), rng.integers(3, size=rows)
    return pd.DataFrame(
        {
            "subject": np.arange(rows) // length,
            "time": np.arange(rows) % length,
            "state": state,
            "action": rng.random(rows) < (1 + np.sqrt(strength) * hidden) / 2,
            "reward": state + np.sqrt(strength / (1 - strength)) * hidden + rng.normal(size=rows),
        }
    )


def forgetful(
    seed: int,
    subjects: int = 200,
    dose: float = 0.0,
    decay: float = 0.0,
    trait: float = 0.0,
    choosy: float = 0.0,
    drift: float = 0.0,
    hidden: float = 0.0,
) -> tuple[pd.DataFrame, float]:
    """A log of 10 steps whose state leaves something out, and the true contrast of its two arms.

    Recent treatments change the reward by `dose`, with a memory that falls by `decay` a step. A
    subject's type adds `trait` to the reward, `choosy` to the log odds of treatment and `drift` to
    those of the better state. Treatment raises a `hidden` level, which the state cuts in two.
    """

    def run(subjects: int, arm: int | None) -> pd.DataFrame:
        rng, rows = np.random.default_rng([seed, arm is None]), []
        (own, level), recent = rng.normal(size=(2, subjects)), np.zeros(subjects)
        for time in range(11):
            state, chosen = level > 0, rng.logistic(size=subjects) < choosy * own
            action = chosen if arm is None else np.full(subjects, arm)
            mean = 0.5 * state + 0.2 * action + dose * recent + trait * own + hidden * level
            columns = {"time": time, "state": state, "action": 1 * action}
            rows.append(pd.DataFrame(columns | {"reward": rng.normal(mean)}))
            recent = decay * recent + (1 - decay) * action
            level = rng.normal(0.8 * bool(hidden) * level + 0.5 * (action - 0.5) + drift * own, 0.6)
        return pd.concat(rows).rename_axis("subject").reset_index()

    untreated, treated = (run(5000, arm).query("time < 10").reward.sum() / 5000 for arm in (0, 1))
    return run(subjects, None), treated - untreated


def censored(seed: int, subjects: int) -> pd.DataFrame:
    """No action matters, but in one arm the sickest, whose x is above 0, leave soonest."""
    rng = np.random.default_rng(seed)
    (x, y), action = rng.normal(size=(2, subjects)), rng.integers(2, size=subjects)
    times = rng.exponential(np.where(x > 0, 0.5, 4))
    ends = rng.exponential(np.where((x > 0) & (action == 1), 0.7, 10))
    log = pd.DataFrame({"x": x, "y": y, "action": action, "p": 0.5})
    return log.assign(reward=np.minimum(times, ends), died=times <= ends)


def tabular_fit(case: Case) -> po.Fit:
    options = {"estimator": "tabular", "draws": 0, "jobs": 1} | case.options
    return po.fit(case.log, case.objective, **options)


def cost() -> None:
    """Clear gains that a check left unconfirmed, in families where actions matter."""
    names = [name for name in FAMILIES if "ICU" not in name and "no action" not in name]
    cases = (FAMILIES[name](np.random.default_rng(x)) for name in names for x in SEEDS[:30])
    verdicts = [
        fit.verdict for fit in map(tabular_fit, cases) if fit.verdict == "better" or fit.doubts
    ]
    lost = verdicts.count("inconclusive")
    print(f"In 30 logs of {len(names)} families, {lost} of {len(verdicts)} clear gains were lost")


def overlap() -> None:
    """No action matters, and some are rare or the rows are few."""
    kinds = [
        partial(trial_case, states=4, actions=3, rows=60),
        partial(trial_case, states=6, actions=3, rows=600, skew=0.3),
        partial(random_case, states=3, actions=2, subjects=10, steps=6, effect=0),
        partial(random_case, states=8, actions=3, subjects=60, steps=20, effect=0, skew=0.3),
    ]
    fits = (tabular_fit(kind(np.random.default_rng(x))) for kind in kinds for x in SEEDS[:200])
    checks = "overlap", "effective_sample_size"
    verdicts = [x.verdict for x in fits if False in (x.diagnostics[c]["passed"] for c in checks)]
    better = verdicts.count("better")
    print(f"Of 800 logs, {len(verdicts)} got a caution, and {better} of those were called better")


def markov() -> None:
    kinds = [
        (chain, 400, {}),
        (chain, 400, {"trait": 1 / 3}),
        (chain, 400, {"lag": 0.4}),
        (measured, 100, {}),
        (misfit, 40, {}),
        (measured, 100, {"trait": 0.5}),
        (measured, 100, {"lag": -0.2}),
    ]
    for simulate, logs, options in kinds:
        passed = [markov_test(simulate(x, **options))["passed"] for x in SEEDS[:logs]]
        counts = f"{passed.count(False)} failed and {passed.count(None)} not tested"
        print(f"{simulate.__name__} {options}: of {logs} logs, {counts}", flush=True)


FAULTS = {
    "the last action matters": {"dose": 0.4},
    "a weaker one, in 2,000 subjects": {"dose": -0.15, "subjects": 2000},
    "a dose that fades slowly": {"dose": -1.0, "decay": 0.7},
    "subjects differ": {"trait": 0.5},
    "subjects differ in their states too": {"trait": 0.7, "drift": 0.5},
    "subjects differ in their actions too": {"trait": 0.5, "choosy": 0.8},
    "the state is a coarse bin": {"hidden": 0.7},
}


def failed() -> None:
    """The contrast of the arms, in the logs that fail a check."""
    for name, options in FAULTS.items():
        found = []
        for log, truth in (forgetful(x, **options) for x in SEEDS[:100]):
            fit = po.fit(log, po.Horizon(10), draws=0, jobs=1)
            if False in (fit.diagnostics[check]["passed"] for check in ("balance", "markov")):
                both = fit.contrast(1, 0), fit.estimator.estimate(*map(fit.estimator.arm, (1, 0)))
                found.append([(x.low <= truth <= x.high, x.high - x.low) for x in both])
        (covered, width), (plain, plain_width) = np.sum(found, axis=0)
        print(
            f"{name}: {len(found)} logs failed; {covered:.0f} covered, and {plain:.0f} "
            f"without widening; {width / plain_width:.1f} times as wide",
            flush=True,
        )


def confounder() -> None:
    fits = (po.fit(confounded(x, 8000, 0.1, 1), po.Horizon(1), draws=0) for x in SEEDS[:40])
    found = [fit.diagnostics["sensitivity"]["to_change_verdict"] for fit in fits]
    print(f"A strength of 10% in 40 logs: reported {np.mean(found):.1%}, at most {max(found):.1%}")


def censoring() -> None:
    columns = {"state": "y", "adjust": "x", "event": "died", "probability": "p"}
    for subjects in (600, 3000):
        fits = (po.fit(censored(x, subjects), po.Horizon(1), **columns) for x in SEEDS[:200])
        given = [gain for fit in fits if (gain := fit.contrast(1, 0))]
        covered = sum(gain.low <= 0 <= gain.high for gain in given)
        print(f"{subjects} subjects: {covered} of {len(given)} intervals covered", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cost, overlap, markov, failed, confounder, censoring)}
    for name in sys.argv[1:] or parts:
        parts[name]()
