"""The CPU time and memory of `po.fit` on a million rows with 20 covariates. Give it a horizon."""

import resource
import sys
import time

import numpy as np
import pandas as pd

import posterity as po

ROWS, NAMES, horizon = 1_000_000, [f"x{at}" for at in range(20)], int(sys.argv[1])
rng = np.random.default_rng(0)
log = pd.DataFrame(rng.normal(size=(ROWS, 20)), columns=NAMES)
log["subject"], log["time"] = np.divmod(np.arange(ROWS), horizon)
log["action"] = (rng.random(ROWS) < 1 / (1 + np.exp(-log["x1"]))).astype(int)
log["reward"] = rng.normal(log["x1"] + log["action"] * log["x0"])


def report(what: str) -> None:
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{what}: {time.process_time() - start:.0f} s, {gigabytes:.1f} GB", flush=True)


start = time.process_time()
fit = po.fit(log, po.Horizon(horizon), state=NAMES)
report(f"{fit.gain}, truth {horizon / np.sqrt(2 * np.pi):.4f}")
fit.to_dict()
report("With the arms, the rule and the checks")
