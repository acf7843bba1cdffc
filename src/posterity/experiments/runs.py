"""The runs of a comparison: what is to be run, the table of what has been, and who runs them."""

import contextlib
import copy
import math
import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from posterity._core.arrays import numeric
from posterity._core.blas import one_blas_thread
from posterity._core.errors import InputError, whole_number
from posterity._core.randomness import stream
from posterity._core.work import Job
from posterity.agents.footprint import MemoryUse, learner_size, memory_use
from posterity.agents.loop import MISTAKES, QUANTITIES, REGRET, REWARD, Pace, new_metrics
from posterity.agents.problem import Problem, ProblemSource
from posterity.agents.registry import agent_specs
from posterity.agents.spec import AgentSpec
from posterity.experiments.batches import Series
from posterity.experiments.comparison import Comparison
from posterity.io.sources import resolve_environment
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import Objective, checked_objective, horizon_of
from posterity.mdp.task import checked_range

MAX_STEPS = 10**12
MAX_RUNS = 100_000
MAX_RECORDED = 50_000_000  # agents × runs × checkpoints
_GLOBAL_STREAM = 100  # apart from those of `agents.problem`


class Metadata(NamedTuple):
    """Enough to report a comparison, without its model or its agents."""

    environment: str
    objective: Objective
    agents: list[str]
    seed: int
    runs: int
    checkpoints: np.ndarray
    costs: bool = False

    @property
    def steps(self) -> int:
        return int(self.checkpoints[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.agents), self.runs, len(QUANTITIES), len(self.checkpoints)


class RunResult(NamedTuple):
    curves: np.ndarray  # [quantity, checkpoint]
    regret_withheld: str | None


@dataclass(frozen=True, eq=False)
class ComparisonSpec:
    """The checked arguments of `compare`. A run depends only on this, its agent and its number."""

    metadata: Metadata
    source: ProblemSource
    agents: list[AgentSpec]
    is_compiled: list[bool]  # threads only slow interpreted code, which may not be safe in them
    is_continuous: bool
    memory: MemoryUse

    def run(self, agent: int, run: int, job: Job, pace: Pace) -> RunResult | None:
        """Make one run. Return None if the job was stopped part of the way."""
        metadata, problem = self.metadata, self.source.problem(run)
        metrics = new_metrics(problem.gaps, metadata.checkpoints)
        if run and self.source.is_per_run:
            problem.check_prior(self.agents[agent])
        running = problem.start_run(self.agents[agent], metrics, metadata.seed, run)
        running.advance_to(metadata.steps, job, pace)
        return None if job.stopped else RunResult(metrics.curves, problem.regret_withheld)

    def run_batch(self, group: int, tasks: list[int], job: Job) -> Iterator[RunResult]:
        """Some runs of one agent. Interpreted ones must have the process to themselves."""
        self.source.problem(0)
        pace, seed = Pace(), self.metadata.seed
        for run in tasks:
            with contextlib.nullcontext() if self.is_compiled[group] else _repeatable(seed, run):
                result = self.run(group, run, job, pace)
            if result is None:
                return
            yield result

    def release(self) -> None:
        self.source.release()

    def __getstate__(self) -> dict[str, Any]:
        """A worker works the problem out for itself."""
        source = copy.copy(self.source)
        source.release()
        return vars(self) | {"source": source}


@contextlib.contextmanager
def _repeatable(seed: int, run: int) -> Iterator[None]:
    """Users' code may draw from the global generators, and BLAS rounds by its number of threads."""
    before = random.getstate(), np.random.get_state()  # noqa: NPY002
    own = int(stream(seed, run, _GLOBAL_STREAM).integers(2**32))
    random.seed(own)
    np.random.seed(own)  # noqa: NPY002
    try:
        with one_blas_thread:
            yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])  # noqa: NPY002


def comparison_spec(
    env: Any,
    agents: Any,
    objective: Objective | None,
    *,
    name: str | None = None,
    steps: int | None = None,
    runs: int | None = None,
    seed: int = 0,
    reward_range: Any = None,
    actions: Any = None,
    checkpoints: Any = 200,
) -> ComparisonSpec:
    """Check the arguments of `compare`, and fill in the defaults. `name` is what to call `env`."""
    seed = whole_number("seed", seed, least=0)
    if isinstance(env, str):
        name, env = name or env, resolve_environment(env)
    source = ProblemSource(env, objective, checked_range(reward_range), actions, seed)
    first = source.problem(0)
    defaults = defaults_for(first)
    steps = whole_number("steps", defaults.steps if steps is None else steps, most=MAX_STEPS)
    runs = run_count(defaults.runs if runs is None else runs)
    if isinstance(env, MDP) and runs > (env.batch_size or runs):
        raise InputError(f"Each run takes one of {env.batch_size} models, so {runs} are too many.")
    specs = agent_specs(defaults.agents if agents is None else agents)
    times = _checkpoints(checkpoints, steps)
    whole_number("Agents × runs × checkpoints", len(specs) * runs * len(times), most=MAX_RECORDED)
    objective = checked_objective(first.task.objective)

    # Every agent is started first, so that a fault in the last does not waste the others' runs.
    is_compiled, learner_sizes = [], []
    for spec in specs.values():
        trial = first.trial_run(spec)
        is_compiled.append(trial.is_compiled)
        learner_sizes.append(learner_size(trial.learner, first.mdp, objective, steps))
    costs = first.mdp is not None and first.mdp.costs
    return ComparisonSpec(
        Metadata(name or first.description, objective, list(specs), seed, runs, times, costs),
        source,
        list(specs.values()),
        is_compiled,
        isinstance(first.task.space, ColumnSpace),
        memory_use(first.mdp, objective, source.is_per_run, learner_sizes),
    )


class Defaults(NamedTuple):
    agents: str
    steps: int
    runs: int


def defaults_for(problem: Problem) -> Defaults:
    """A plan for continuous states costs thousands of times more, so less is run."""
    task = problem.task
    if not isinstance(task.space, ColumnSpace):
        return Defaults("psrl,ucrl2", 10_000, 100)
    horizon = horizon_of(checked_objective(task.objective))
    return Defaults("psrl,ds-psrl", horizon if horizon and task.subjects > 1 else 1000, 10)


def run_count(runs: object) -> int:
    return whole_number("runs", runs, most=MAX_RUNS)


def _checkpoints(checkpoints: Any, steps: int) -> np.ndarray:
    if np.ndim(checkpoints) == 0:
        count = min(whole_number("checkpoints", checkpoints, most=MAX_RECORDED), steps)
        times = np.arange(1, count + 1) * (steps / count)
    else:
        times = np.append(numeric("checkpoints", checkpoints), steps)
    times = np.unique(times.round())
    if not 1 <= times[0] <= times[-1] <= steps:
        raise InputError(f"checkpoints must be steps from 1 to {steps:,}.")
    return times.astype(np.int64)


@dataclass(eq=False)
class RunTable:
    """The curves `[agent, run, quantity, checkpoint]` of one comparison, as its runs finish."""

    metadata: Metadata
    withheld: dict[int, str] = field(default_factory=dict)  # why a run has no regret

    def __post_init__(self) -> None:
        self.curves = np.empty(self.metadata.shape)
        self.done = np.zeros(self.metadata.shape[:2], bool)

    def add(self, agent: int, run: int, result: RunResult) -> None:
        self.curves[agent, run] = result.curves
        if result.regret_withheld:
            self.withheld[run] = result.regret_withheld
        self.done[agent, run] = True  # last, since another thread stores whatever is done

    def pending(self, agent: int) -> list[int]:
        return np.flatnonzero(~self.done[agent]).tolist()

    def comparison(self, settings: dict[str, Any] | None = None) -> Comparison:
        metadata, withheld = self.metadata, self.withheld

        def by_agent(quantity: int) -> dict[str, np.ndarray]:
            return dict(zip(metadata.agents, self.curves[:, :, quantity], strict=True))

        return Comparison(
            environment=metadata.environment,
            objective=metadata.objective,
            seed=metadata.seed,
            checkpoints=metadata.checkpoints,
            reward_curves=by_agent(REWARD),
            regret_curves=None if withheld else by_agent(REGRET),
            mistake_curves=None if withheld else by_agent(MISTAKES),
            regret_withheld=withheld[min(withheld)] if withheld else None,
            settings=settings,
            costs=metadata.costs,
        )


def pending_runs(
    specs: list[ComparisonSpec], tables: list[RunTable], compiled: bool = True
) -> Iterator[Series]:
    """Those of interpreted agents and, unless told otherwise, those of `compiled` ones."""
    for spec, table in zip(specs, tables, strict=True):
        for agent, is_compiled in enumerate(spec.is_compiled):
            if compiled or not is_compiled:
                yield Series(spec, agent, deque(table.pending(agent)), partial(table.add, agent))


def pending_steps(tables: list[RunTable]) -> int:
    return sum(int((~table.done).sum()) * table.metadata.steps for table in tables)


def curves_size(specs: list[ComparisonSpec]) -> int:
    """In bytes, with room for the copies that a summary or a stored chunk makes."""
    shapes = [spec.metadata.shape for spec in specs]
    return 8 * sum(map(math.prod, shapes)) + 4 * max(math.prod(shape[1:]) for shape in shapes)


Result = TypeVar("Result")


class Executor(Protocol):
    """What makes runs: this machine's cores, or a Dask cluster."""

    def check_memory(self, specs: list[ComparisonSpec]) -> None:
        """Refuse work that would not fit."""

    def complete(self, specs: list[ComparisonSpec], tables: list[RunTable], job: Job) -> None:
        """Add to each table the runs that it lacks, until the job is stopped."""

    def map(self, task: Callable[[int], Result], count: int, job: Job) -> list[Result]:
        """The results of a task written in Python, for 0 to `count` − 1."""
