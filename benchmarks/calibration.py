"""How often the tabular estimator's intervals hold the truth, on logs from known models.

Run `python benchmarks/calibration.py [LOGS] [PART OF A FAMILY'S NAME] [SEED] [DRAWS]`. Each log of
a random family has a model of its own. Coverage is among the logs for which the interval was given.
With 0 draws it is quicker, and leaves out the optimal value and regret.
"""

import sys
from typing import Any

import numpy as np
import pandas as pd
from log_families import FAMILIES, Case

import posterity as po
from posterity.environments.published import icu_sepsis_assets

QUANTITIES = ("current", "learned", "gain", "optimal", "regret")


def trial(case: Case, **options: Any) -> dict[str, float]:
    """Fit one log, and judge the result against the model behind it."""
    log, mdp, practice, objective, reading = case
    fit = po.fit(log, objective, jobs=1, **{"estimator": "tabular"} | reading | options)
    policy = _learned_policy(fit, practice)
    current, learned = (po.evaluate(mdp, each, objective).value for each in (practice, policy))
    truth = {"current": current, "learned": learned, "gain": learned - current}
    if fit.optimal:
        optimal = po.solve(mdp, objective).value
        truth |= {"optimal": optimal, "regret": optimal - learned}
    outcome = {
        name: float(found.low - 1e-9 <= truth[name] <= found.high + 1e-9) if found else np.nan
        for name in QUANTITIES
        for found in [getattr(fit, name)]
    }
    gain = fit.gain
    return outcome | {
        "half-width": (gain.high - gain.low) / 2 if gain else np.nan,
        "true gain": truth["gain"],
        "error": gain.estimate - truth["gain"] if gain else np.nan,
        "better": fit.verdict == "better",
    }


def _learned_policy(fit: po.Fit, practice: np.ndarray) -> np.ndarray:
    """In the model's indices. A state that the log never left keeps current practice."""
    space, stages = fit.estimator.steps.space, []
    for learned in fit.estimator.policy:
        is_chosen = learned.any(axis=1)
        states, policy = np.array(space.states, int)[is_chosen], practice.copy()
        policy[states] = 0
        policy[np.ix_(states, np.array(space.actions, int))] = learned[is_chosen]
        stages.append(policy)
    return np.array(stages) if len(stages) > 1 else stages[0]


def trials(family: str, logs: int, seed: int = 0, **options: Any) -> pd.DataFrame:
    cases = (FAMILIES[family](np.random.default_rng([seed, index])) for index in range(logs))
    return pd.DataFrame([trial(case, **options) for case in cases])


def main(logs: str = "200", part: str = "", seed: str = "0", draws: str = "") -> None:
    columns = ["Log", *QUANTITIES, "Gain's half-width", "True gain", "Says better"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for family in FAMILIES:
        if part in family and ("ICU" not in family or icu_sepsis_assets()):
            results = trials(family, int(logs), int(seed), draws=int(draws) if draws else None)
            means, given = results.mean(), results.count()
            cells = [
                "–"
                if not given[name]
                else f"{means[name]:.0%}"
                + (f" of {given[name]}" if given[name] < len(results) else "")
                for name in QUANTITIES
            ]
            cells += [f"{means[name]:z.3f}" for name in ("half-width", "true gain")]
            print(f"| {family} | {' | '.join(cells)} | {means['better']:.0%} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
