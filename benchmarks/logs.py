"""Time and peak memory of `posterity fit`, each in a process of its own, once compiled.

Run `python benchmarks/logs.py [PART OF A CASE'S NAME]`. It needs a Unix, and 1 GB of scratch space.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
from log_families import icu_case
from processes import measure_process

import posterity as po
from posterity.environments.published import icu_sepsis_assets

FIT = ["-m", "posterity", "fit"]
REGRET_DRAWS = """
import sys, posterity as po
fit = po.fit(sys.argv[1], po.UntilTerminal(), terminal_states=[713, 714])
policy = dict.fromkeys(fit.estimator.steps.space.states, 0) | fit.policy
po.infer(fit.posterior, policy=policy, start=fit.estimator.mdp.start, draws=int(sys.argv[2]))
"""


def large_log(file: Path, rows: int, states: int) -> list[str]:
    """Shuffled rows, 100 to a subject, with text for subjects and dates for times."""
    rng, shape = np.random.default_rng(0), (100, rows // 100)
    successors, means = rng.integers(states, size=(states, 4, 20)), rng.random((states, 4))
    action, state = rng.integers(4, size=shape), rng.integers(states, size=shape)
    for day in range(1, 100):
        state[day] = successors[state[day - 1], action[day - 1], rng.integers(20, size=shape[1])]
    day, subject = np.indices(shape)
    columns = {"id": subject, "day": day, "state": state, "action": action}
    columns["reward"] = rng.normal(means[state, action]).round(3)
    order = rng.permutation(rows)
    duckdb.execute("SET enable_progress_bar = false")
    duckdb.register("log", {name: column.ravel()[order] for name, column in columns.items()})
    duckdb.sql(
        f"""COPY (SELECT 'p' || id AS subject, DATE '2024-01-01' + day::INT AS time, state, action,
            reward FROM log) TO '{file}'"""
    )
    duckdb.unregister("log")
    return [*FIT, str(file), "--discount", "0.95"]


def icu_log(file: Path, draws: int = 0) -> list[str]:
    icu_case(np.random.default_rng(0), 10_000).log.to_csv(file, index=False)
    if draws:
        return ["-c", REGRET_DRAWS, str(file), str(draws)]
    return [*FIT, str(file), "--until-terminal", "--terminal-states", "713,714"]


def example(file: Path) -> list[str]:
    po.example_log().to_csv(file, index=False)
    return [*FIT, str(file), "--discount", "0.9"]


CASES: dict[str, tuple[str, Callable[[Path], list[str]], bool]] = {  # the last: does it compile?
    "The example log": ("csv", example, True),
    "ICU-Sepsis, 10,000 stays": ("csv", icu_log, False),
    "ICU-Sepsis, 1,000 draws of regret": ("csv", partial(icu_log, draws=1000), True),
    "1 million rows, 1,000 states, CSV": ("csv", partial(large_log, rows=10**6, states=1000), True),
    **{
        f"10 million rows, 10,000 states, {name}": (
            name.lower(),
            partial(large_log, rows=10**7, states=10_000),
            False,
        )
        for name in ("CSV", "Parquet")
    },
}


def measured(arguments: list[str]) -> str:
    seconds, processor, peak = measure_process(arguments)
    return f"{seconds:.1f} s | {processor:.1f} s | {peak / 1000:.2f} GB"


def main(part: str = "") -> None:
    print(f"| On {os.cpu_count()} cores | Elapsed | CPU | Peak memory |\n|---|---|---|---|")
    for name, (suffix, write, compiles) in CASES.items():
        if part in name and ("ICU" not in name or icu_sepsis_assets()):
            with tempfile.TemporaryDirectory() as folder:
                arguments = write(Path(folder) / f"log.{suffix}")
                if compiles:
                    measured([*arguments[:-1], "4"] if arguments[0] == "-c" else arguments)
                print(f"| {name} | {measured(arguments)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
