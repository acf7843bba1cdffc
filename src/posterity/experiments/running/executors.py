"""Runs are made by an executor: this machine's threads, or a Dask cluster."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from posterity._core.errors import InputError
from posterity._core.memory import require_memory, room_for
from posterity._core.work import Job, job_count
from posterity.agents.loop import Pace
from posterity.experiments.running.design import Design, Tally, curves_size

_REMEDY = "Use fewer runs or checkpoints, a shorter horizon, or a machine with more memory."


class Executor(Protocol):
    def check_memory(self, designs: list[Design]) -> None:
        """Refuse work that would not fit."""

    def complete(self, designs: list[Design], tallies: list[Tally], job: Job) -> None:
        """Add to each tally the runs that it lacks, until the job is stopped."""


@contextlib.contextmanager
def chosen_executor(jobs: int | None, client: Any) -> Iterator[Executor]:
    if client is None:
        yield Threads(job_count(jobs))
        return
    if jobs is not None:
        raise InputError(
            "jobs counts local threads, and a cluster's workers have their own. Drop it."
        )
    try:
        from posterity.experiments.running.cluster import Cluster, connected
    except ImportError:
        raise InputError("A cluster needs Dask: pip install 'posterity[dask]'.") from None
    with connected(client) as ready:
        yield Cluster(ready)


@dataclass(frozen=True)
class Threads:
    """It uses fewer than `jobs` where memory holds no more."""

    jobs: int

    def check_memory(self, designs: list[Design]) -> None:
        curves = curves_size(designs)
        for design in designs:
            shared, threads = design.footprint
            parts = {"the curves": curves, "the model": shared, "one run": max(threads)}
            require_memory(design.heading.environment, parts, _REMEDY)

    def complete(self, designs: list[Design], tallies: list[Tally], job: Job) -> None:
        curves = curves_size(designs)
        for design, tally in zip(designs, tallies, strict=True):
            shared, threads = design.footprint
            room = room_for(curves + shared + self.jobs * max(threads)) - curves - shared
            for agent, size in enumerate(threads):
                if runs := tally.pending(agent):
                    design.setting.problem(0)  # before the threads, which would each work it out
                    jobs = self.jobs if design.in_threads[agent] else 1
                    task = partial(_run, design, tally, agent, runs, job, Pace())
                    job.run(task, len(runs), int(max(1, min(jobs, room / max(size, 1)))))
            design.setting.release()


def _run(
    design: Design, tally: Tally, agent: int, runs: list[int], job: Job, pace: Pace, index: int
) -> None:
    if finished := design.run(agent, runs[index], job, pace):
        tally.add(agent, runs[index], finished)
