"""How often the intervals of `po.effects` hold the truth, in simulated micro-randomised trials.

    python benchmarks/effects_coverage.py

Its seeds are not those of the tests.
"""

import numpy as np
import pandas as pd

import posterity as po
from posterity.offline.wcls import wcls

FIRST_SEED = 10_000
SIZES = [(8, 10, False), (15, 30, False), (30, 20, False), (15, 30, True), (40, 30, True)]


def trial(
    seed: int,
    subjects: int = 30,
    steps: int = 20,
    effect: float = 0.0,
    slope: float = 0.0,
    binary: bool = False,
) -> dict[str, np.ndarray]:
    """Subjects differ in level and in effect, and x drives both the outcome and the probability."""
    rng = np.random.default_rng(seed)
    subject = np.repeat(np.arange(subjects), steps)
    x, day = rng.normal(size=len(subject)), np.tile(np.linspace(0, 1, steps), subjects)
    chance = np.where(x > 0, 0.75, 0.3)
    action = (rng.random(len(x)) < chance).astype(int)
    level, own = rng.normal(size=(2, subjects))[:, subject]
    if binary:
        risk = (0.2 + 0.15 * (x > 0)) * (1 + 0.3 * np.tanh(level))
        reward = (rng.random(len(x)) < risk * np.exp(action * (effect + slope * day))) * 1.0
    else:
        reward = level + 2 * (x > 0) + action * (effect + slope * day + 0.3 * own)
        reward += rng.normal(size=len(x))
    probability = np.where(action, chance, 1 - chance)
    names = "subject", "x", "day", "action", "probability", "reward"
    return dict(zip(names, (subject, x, day, action, probability, reward), strict=True))


def covers(seed: int, subjects: int, steps: int, effect: float, binary: bool) -> np.ndarray:
    """For the main effect and for a moderator that does nothing. A withheld term does not cover."""
    log = trial(seed, subjects, steps, effect, binary=binary)
    arrays = (log[name] for name in ("reward", "action", "probability", "subject"))
    terms = wcls(*arrays, log["x"][:, None], log["day"][:, None], log_ratio=binary)
    return (terms.low[0] < [effect, 0]) & (terms.high[0] > [effect, 0])


def with_losses(seed: int, is_unequal: bool) -> tuple[bool, bool]:
    """With no effect, whether the interval was widened, and whether it covers."""
    log = pd.DataFrame(trial(seed, 40, 30))
    chance = 0.4 * log.action * (log.reward < log.reward.median()) if is_unequal else 0.15
    is_lost = np.random.default_rng([1, seed]).random(len(log)) < chance
    found = po.effects(log.assign(reward=log.reward.mask(is_lost)), adjust="x")
    term = found.summary().iloc[0]
    return found.to_dict()["excess_loss"] > 0, term.low < 0 < term.high


def is_withheld_unlogged(seed: int, varies: bool) -> bool:
    log = pd.DataFrame(trial(seed)).drop(columns="probability")
    if not varies:
        log["action"] = np.random.default_rng([1, seed]).integers(2, size=len(log))
    return bool(po.effects(log, adjust="x", by="day").withheld)


def main() -> None:
    seeds = range(FIRST_SEED, FIRST_SEED + 2000)
    print("| Subjects × decisions | Scale | Main effect | Moderator |\n|---|---|--:|--:|")
    for subjects, steps, binary in SIZES:
        main, moderator = np.mean([covers(x, subjects, steps, 0.3, binary) for x in seeds], axis=0)
        scale = "ratio" if binary else "difference"
        print(f"| {subjects} × {steps} | {scale} | {main:.1%} | {moderator:.1%} |", flush=True)
    for is_unequal, name in enumerate(["15% lost at random", "one action loses its poor outcomes"]):
        widened, covered = np.sum([with_losses(x, bool(is_unequal)) for x in seeds[:200]], axis=0)
        print(f"Of 200 trials, {name}: {widened} widened, {covered} covered")
    for varies, name in enumerate(["were the same", "varied"]):
        withheld = sum(is_withheld_unlogged(x, bool(varies)) for x in seeds[:200])
        print(f"Of 200 trials whose unlogged probabilities {name}: {withheld} withheld")


if __name__ == "__main__":
    main()
