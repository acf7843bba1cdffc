"""Time simulation, beside rlberry, and print a Markdown table. It needs two idle cores.

    make peers
    .venv/bin/python benchmarks/simulation.py .peers/rlberry/bin/python

Each figure is the best of three by the wall clock.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import posterity as po
from posterity.environments.published import icu_sepsis_assets

Row = tuple[str, str, str]

REPEATS, STEPS, HORIZON = 3, 10_000, 20
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}
MODELS = {  # each with enough runs to take about a second
    "RiverSwim": (po.riverswim(), 400),
    "random 10 × 5": (po.random_mdp(10, 5), 120),
    "random 100 × 10": (po.random_mdp(100, 10), 6),
}
LARGE_STEPS = {
    "Taxi": {"psrl": 10_000, "default": 200_000},
    "ICU-Sepsis": {"psrl": 2000, "default": 50_000},
}


def seconds(work: Callable[[], object], repeats: int = REPEATS) -> float:
    return min(timeit.repeat(work, "import gc; gc.enable()", number=1, repeat=repeats))


def python(*arguments: object, program: str = sys.executable, **variables: str) -> str:
    command = [program, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def steps_a_second(mdp: po.MDP, runs: int, jobs: int) -> float:
    """Through `compare`, so with its set-up and its regret."""
    run = partial(po.compare, mdp, "psrl", po.Horizon(HORIZON), jobs=jobs, progress=False)
    run(steps=STEPS, runs=1)  # compiles
    return runs * STEPS / seconds(partial(run, steps=STEPS, runs=runs))


def episodic_psrl(peer: str, scratch: Path) -> Iterator[Row]:
    script, file = Path(__file__).with_name("rlberry_psrl.py"), scratch / "model.npz"
    for name, (mdp, runs) in MODELS.items():
        np.savez(file, transitions=mdp.transitions, rewards=mdp.mean_rewards)
        printed = python(script, file, STEPS // HORIZON, REPEATS, program=peer, **ONE_THREAD)
        theirs = STEPS / float(printed.split()[-1])
        one, two = (steps_a_second(mdp, runs, jobs) for jobs in (1, 2))
        against = f"{one / theirs:,.0f}× rlberry's {theirs:,.0f}"
        yield f"PSRL on {name}, one core", f"{one:,.0f} steps/s", against
        yield f"PSRL on {name}, two cores", f"{two:,.0f} steps/s", f"{two / one:.2f}× one core"


def large_models() -> Iterator[Row]:
    """At a discount of .99, early in a run, when an agent plans most often."""
    models = {"Taxi": po.from_gymnasium("Taxi-v4")}
    if icu_sepsis_assets():
        models["ICU-Sepsis"] = po.environment("icu-sepsis")
    for name, mdp in models.items():
        for agent, steps in LARGE_STEPS[name].items():
            run = partial(po.compare, mdp, agent, po.Discounted(0.99), runs=1, progress=False)
            run(steps=10)  # compiles
            rate = steps / seconds(partial(run, steps=steps, jobs=1))
            yield f"`{agent}` on {name}, {steps:,} steps", f"{rate:,.0f} steps/s", ""


def microseconds_a_step(name: str, objective: object, steps: int = 100_000) -> float:
    """Plans are so rare here that they add nothing that shows."""
    agent = po.agent(name, states=6, actions=2, objective=objective, reward_range=(0, 1), rng=0)

    def step_through() -> None:
        for step in range(steps):
            agent.observe(step % 6, agent.act(step % 6), 0.5, step % 5)

    return 1e6 * seconds(step_through) / steps


def stepping() -> Iterator[Row]:
    for name, objective in (
        ("psrl", po.Horizon(50_000)),
        ("psrl", po.AverageReward()),
        ("psrl:rewards=beta,exploration=0.05", po.AverageReward()),
        ("ucrl2", po.AverageReward()),
    ):
        cost = microseconds_a_step(name, objective)
        yield f"`act` + `observe`: `{name}`, {objective}", f"{cost:.1f} µs", ""


def main() -> None:
    parser = argparse.ArgumentParser(description="Time simulation, beside rlberry.")
    parser.add_argument("peer", help="a Python that has rlberry 0.6.0; see `make peers`")
    peer = parser.parse_args().peer
    print("| What | Measured | Against |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for rows in (episodic_psrl(peer, scratch), large_models(), stepping()):
            for row in rows:
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
