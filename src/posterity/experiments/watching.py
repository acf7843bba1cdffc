"""Runs that pause at checkpoints, so that the agent's posterior can be measured."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from posterity._core.randomness import stream
from posterity._core.work import Job
from posterity.agents.exploration import greedy_part
from posterity.agents.loop import Pace, new_metrics
from posterity.agents.problem import MEASURING, Problem
from posterity.agents.spec import AgentSpec
from posterity.experiments.compare import usable_threads

Measure = Callable[[Any, np.random.Generator], dict[str, float]]


class Watched(NamedTuple):
    measured: dict[str, np.ndarray]  # [run, checkpoint]
    metrics_by_run: np.ndarray  # [quantity, run, checkpoint]


def watch_runs(
    agent: AgentSpec,
    problem: Problem,
    checkpoints: np.ndarray,
    measure: Measure,
    *,
    runs: int,
    seed: int,
    jobs: int,
    job: Job,
) -> Watched:
    """Measuring has its own stream, so these are the very runs that `compare` makes."""
    pace, measured, metrics_by_run = Pace(), {}, {}

    def run(index: int) -> None:
        metrics, rng = new_metrics(problem.gaps, checkpoints), stream(seed, index, MEASURING)
        running, found = problem.start_run(agent, metrics, seed, index), []
        for step in checkpoints.tolist():
            running.advance_to(step, job, pace)
            if job.stopped:
                return
            found.append(measure(greedy_part(running.learner).posterior, rng))
        measured[index], metrics_by_run[index] = found, metrics.curves

    job.run(run, runs, usable_threads(agent, problem, jobs))
    curves = {
        name: np.array([[found[name] for found in measured[index]] for index in range(runs)])
        for name in measured[0][0]
    }
    return Watched(curves, np.stack([metrics_by_run[index] for index in range(runs)], axis=1))
