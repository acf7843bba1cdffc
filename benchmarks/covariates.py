"""Measure `po.fit`, and its peers, on logs with covariates whose true values are known.

    python benchmarks/covariates.py results.jsonl --logs 100
    python benchmarks/covariates.py results.jsonl --logs 10 --methods "linear Q" "forest Q" econml

Each log's result is appended to the file, and those already there are not run again, so start a
new file after changing the estimator. Seeds from 1000 are for tuning, and those below are not.
The first `--thorough` logs of each family also check the tree.
The peer "econml" needs that package.
"""

import argparse
import json
import time
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from log_holdout import DRIFTING, HELD_OUT
from log_peers import PEERS
from log_suite import FAMILIES, Bandit

KINDS = {kind.__name__: kind for kind in (*FAMILIES, *HELD_OUT, *DRIFTING)}
# A policy's true value is simulated on few rows, as its distance from the best rule known under
# common random numbers. That rule's own value is simulated once, on many.
MANY_ROWS = 1_000_000
ROWS = {"Ward": 150_000, "Churn": 150_000}  # where subjects drop out, the numbers are less alike
OTHER_ROWS = 50_000
OUR_MEASURES = ["better", "covered", "half-width", "withheld", "seconds", "low"]


@cache
def references(name: str) -> tuple[float, float, list[float]]:
    """The values of the best rule known, on many rows and on few, and those of the arms."""
    family = KINDS[name]()
    rules = [lambda s, a=a: np.full(len(s["time"]), a) for a in range(family.actions)]
    always = [family.rule_value(rule, MANY_ROWS) for rule in rules]
    return family.best_value(MANY_ROWS), family.best_value(ROWS.get(name, OTHER_ROWS)), always


@cache
def logging_value(name: str, seed: int) -> float:
    return KINDS[name]().logging_value(seed, rows=MANY_ROWS // 4 if seed else MANY_ROWS)


def judged(prefix: str, estimate: Any, truth: float) -> dict[str, Any]:
    """A withheld number claims nothing: it is not "better", and has no coverage or width."""
    given = estimate is not None
    result = {
        "truth": truth,
        "estimate": estimate.estimate if given else None,
        "covered": float(estimate.low <= truth <= estimate.high) if given else None,
        "half-width": (estimate.high - estimate.low) / 2 if given else None,
        "low": estimate.low if given else None,
        "better": float(given and estimate.low > 0),
        "withheld": float(not given),
    }
    return {prefix + key: value for key, value in result.items()}


def measure(method: str, name: str, null: bool, seed: int, thorough: bool) -> dict[str, Any]:
    family = KINDS[name](null=null)
    frame = family.log(seed=seed)
    # Only an adaptive logger's value depends on its log.
    current = logging_value(name, seed if isinstance(family, Bandit) and not null else 0)
    best, best_on_few, always = references(name)

    def gain(rule: Any) -> float:
        if null:
            return 0.0
        return family.rule_value(rule, ROWS.get(name, OTHER_ROWS)) - best_on_few + best - current

    if method in PEERS:
        rule = PEERS[method](family, frame)
        return {} if rule is None else {"share": gain(rule) / (best - current)}
    from log_policies import fitted, stepwise

    start = time.process_time()
    fit = fitted(family, frame)
    result: dict[str, Any] = {"seconds": time.process_time() - start}
    result |= judged("", fit.gain, gain(stepwise(family, fit)))
    result |= {"share": result["truth"] / (best - current), "better": fit.verdict == "better"}
    for action, value in enumerate(always):
        result |= judged(f"arm {action} ", fit.contrast(action), 0.0 if null else value - current)
    if thorough:
        result |= judged("tree ", fit.rule.gain, gain(stepwise(family, fit, by_tree=True)))
        result["tree share"] = result["tree truth"] / (best - current)
    return result


def summarise(results: pd.DataFrame) -> str:
    results = results.reindex(columns=results.columns.union(OUR_MEASURES))  # if only peers ran
    ours = results[results["method"] == "posterity"].astype({"better": float})
    real, null = (ours[ours["null"] == twin].groupby("family") for twin in (False, True))
    table = pd.DataFrame(
        {
            "logs": real.size(),
            "share": real["share"].mean(),
            "coverage": real["covered"].mean(),
            "power": real["better"].mean(),
            "half-width": real["half-width"].mean(),
            "nulls": null.size(),
            "null coverage": null["covered"].mean(),
            "false better": null["better"].mean(),
            "withheld": real["withheld"].mean(),
            "null withheld": null["withheld"].mean(),
            "clear gains": real["low"].agg(lambda low: (low > 0).sum()),
            "confirmed": real["better"].sum(),
            "seconds": ours.groupby("family")["seconds"].median(),
            "most seconds": ours.groupby("family")["seconds"].max(),
        }
    )
    if "tree share" in ours:
        table["tree logs"], table["tree share"] = (
            real["tree share"].count(),
            real["tree share"].mean(),
        )
        table["tree coverage"] = ours.groupby("family")["tree covered"].mean()
    for method, rows in results[results["method"] != "posterity"].groupby("method"):
        shares = rows.groupby("family")["share"]
        found = {"": shares.mean(), " error": shares.sem(), " logs": shares.count()}
        table = table.join(pd.DataFrame(found).add_prefix(str(method)), how="outer")
    parts = []
    for kinds in (FAMILIES, HELD_OUT, DRIFTING):
        part = table.reindex([kind.__name__ for kind in kinds]).dropna(how="all").astype(float)
        if len(part):
            parts.append(part.T.assign(mean=part.mean()).round(3).to_string())
    return "\n\n".join([*parts, summarise_arms(ours)] if len(ours) else parts)


def summarise_arms(ours: pd.DataFrame) -> str:
    """The gain of always taking one action, in each family and its null twin."""
    rows = {}
    for (null, name), logs in ours.groupby(["null", "family"]):
        for action in range(KINDS[name].actions):
            arm = logs.filter(like=f"arm {action} ").rename(columns=lambda x: x.split()[-1])
            arm = arm.astype(float)
            rows[name + " (null)" * null, action] = {
                "logs": len(arm),
                "withheld": arm["withheld"].sum(),
                "covered": arm["covered"].sum(),
                "truth": arm["truth"].mean(),
                "estimate": arm["estimate"].mean(),
                "its error": arm["estimate"].sem(),
                "half-width": arm["half-width"].mean(),
            }
    return pd.DataFrame(rows).T.round(3).to_string()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--logs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--thorough", type=int, default=20)
    parser.add_argument("--families", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument(
        "--methods", nargs="+", choices=["posterity", *PEERS], default=["posterity"]
    )
    options = parser.parse_args()

    keys = "method", "family", "null", "seed"
    options.results.touch()
    results = [json.loads(line) for line in options.results.read_text().splitlines()]
    done = {tuple(result[key] for key in keys) for result in results}
    cases = product(range(options.logs), options.methods, options.families, (False, True))
    for number, method, name, null in cases:
        case = method, name, null, options.first_seed + number
        if case not in done and not (null and method in PEERS):
            result = measure(*case, thorough=number < options.thorough)
            results.append(dict(zip(keys, case, strict=True)) | result)
            with options.results.open("a") as file:
                print(json.dumps(results[-1]), file=file)
    print(summarise(pd.DataFrame(results)))


if __name__ == "__main__":
    main()
