"""What a comparison is to run, and the tally of its runs so far."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from posterity._core.work import Job
from posterity.agents.loop import MISTAKES, QUANTITIES, REGRET, REWARD, Pace, new_metrics
from posterity.agents.problem import Problem, is_per_run, problems
from posterity.agents.spec import AgentSpec
from posterity.experiments.comparison import Comparison
from posterity.mdp.objectives import Objective


class Heading(NamedTuple):
    """Enough to report a comparison, without its model or its agents."""

    environment: str
    objective: Objective
    agents: list[str]
    seed: int
    runs: int
    checkpoints: np.ndarray

    @property
    def steps(self) -> int:
        return int(self.checkpoints[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.agents), self.runs, len(QUANTITIES), len(self.checkpoints)


class Finished(NamedTuple):
    curves: np.ndarray  # [quantity, checkpoint]
    regret_withheld: str | None


class Footprint(NamedTuple):
    """In bytes, beyond the models that the user already holds."""

    shared: int  # by the threads of a process
    threads: list[int]  # for each thread that runs each agent


@dataclass(eq=False)
class Setting:
    """The source of each run's arena. It is pickled without what it has worked out."""

    env: Any
    objective: Objective | None
    reward_range: Any
    actions: Any
    seed: int
    runs: int

    def problem(self, run: int) -> Problem:
        first, problem_of = self._problems
        return problem_of(run) if run else first

    def release(self) -> None:
        vars(self).pop("_problems", None)

    @cached_property
    def _problems(self) -> tuple[Problem, Callable[[int], Problem]]:
        problem_of = problems(
            self.env, self.objective, self.reward_range, self.seed, self.runs, self.actions
        )
        return problem_of(0), problem_of

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


@dataclass(frozen=True, eq=False)
class Design:
    """A run depends on this, its agent and its number, and on nothing else."""

    heading: Heading
    setting: Setting
    specs: list[AgentSpec]
    in_threads: list[bool]  # whether each agent may run on several at once
    footprint: Footprint

    def run(self, agent: int, run: int, job: Job, pace: Pace) -> Finished | None:
        """None if the job was stopped part of the way."""
        heading, problem = self.heading, self.setting.problem(run)
        metrics = new_metrics(problem.gaps, heading.checkpoints)
        if run and is_per_run(self.setting.env):
            problem.check_prior(self.specs[agent])
        running = problem.start_run(self.specs[agent], metrics, heading.seed, run)
        running.advance_to(heading.steps, job, pace)
        return None if job.stopped else Finished(metrics.curves, problem.regret_withheld)


def curves_size(designs: list[Design]) -> int:
    """In bytes, with room for the copies that a summary or a stored chunk makes."""
    shapes = [design.heading.shape for design in designs]
    return 8 * sum(map(math.prod, shapes)) + 4 * max(math.prod(shape[1:]) for shape in shapes)


@dataclass(eq=False)
class Tally:
    heading: Heading
    withheld: dict[int, str] = field(default_factory=dict)  # by run

    def __post_init__(self) -> None:
        self.curves = np.empty(self.heading.shape)
        self.done = np.zeros(self.heading.shape[:2], bool)

    def add(self, agent: int, run: int, finished: Finished) -> None:
        self.curves[agent, run] = finished.curves
        if finished.regret_withheld:
            self.withheld[run] = finished.regret_withheld
        self.done[agent, run] = True  # last, since another thread stores whatever is done

    def pending(self, agent: int) -> list[int]:
        return np.flatnonzero(~self.done[agent]).tolist()

    def comparison(self, settings: dict[str, Any] | None) -> Comparison:
        heading, withheld = self.heading, self.withheld

        def by_agent(quantity: int) -> dict[str, np.ndarray]:
            return dict(zip(heading.agents, self.curves[:, :, quantity], strict=True))

        return Comparison(
            environment=heading.environment,
            objective=heading.objective,
            seed=heading.seed,
            checkpoints=heading.checkpoints,
            reward_curves=by_agent(REWARD),
            regret_curves=None if withheld else by_agent(REGRET),
            mistake_curves=None if withheld else by_agent(MISTAKES),
            regret_withheld=withheld[min(withheld)] if withheld else None,
            settings=settings,
        )
