"""The runs of a comparison: what is to be run, the table of what has been, and who runs them."""

import contextlib
import copy
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from posterity._core.arrays import numeric
from posterity._core.errors import InputError, whole_number
from posterity._core.randomness import stream
from posterity._core.repeatable import repeatable
from posterity._core.users_code import is_users, seed_compiled_globals
from posterity._core.work import Job
from posterity.agents import play
from posterity.agents.footprint import MemoryUse, learner_size, memory_use
from posterity.agents.lineup import LineupLearner
from posterity.agents.loop import EPISODES, MISTAKES, QUANTITIES, REGRET, REWARD, Pace, new_metrics
from posterity.agents.play import GameProblem, Play
from posterity.agents.problem import Problem, ProblemSource
from posterity.agents.registry import agent_specs
from posterity.experiments.batches import Series
from posterity.experiments.comparison import Comparison
from posterity.experiments.sources import Source, lineups, named_source
from posterity.experiments.sweeps import Sweep, Variant, agent_variant, sweeps
from posterity.experiments.users_files import Files, files_of, watching
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import Objective, UntilTerminal, checked_objective, horizon_of
from posterity.mdp.task import checked_range
from posterity.posteriors.posterior import Posterior, Prior
from posterity.solvers.exact import solve

MAX_STEPS = 10**12
MAX_RUNS = 100_000
MAX_RECORDED = 50_000_000  # agents × runs × checkpoints
_ANYWHERE, _FROM_START, _PLAYERS = range(3)  # a game's curves: exploitability, then each reward
_NO_REGRET = "In a game the best action depends on the other players."
_NO_GAME = "The game's model is unknown, so it has no exploitability either."
_STALLED_STEPS = 2000  # a shorter run may only have been unlucky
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
    players: tuple[str, ...] = ()
    sweep: Sweep | None = None

    @property
    def steps(self) -> int:
        return int(self.checkpoints[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        quantities = _PLAYERS + len(self.players) if self.players else len(QUANTITIES)
        return len(self.agents), self.runs, quantities, len(self.checkpoints)


class RunResult(NamedTuple):
    curves: np.ndarray  # [quantity, checkpoint]
    regret_withheld: str | None
    files: Files | None = None  # that the user's code opened


@dataclass(frozen=True, eq=False)
class ComparisonSpec:
    """The checked arguments of `compare`. A run depends only on this, its agent and its number."""

    metadata: Metadata
    source: ProblemSource
    agents: list[Any]  # specifications or, in a game, lineups
    is_compiled: list[bool]  # threads only slow interpreted code, which may not be safe in them
    is_continuous: bool
    memory: MemoryUse
    files: Files | None = None  # that were opened before the runs; None if there is no need to know

    def run(self, agent: int, run: int, job: Job, pace: Pace) -> RunResult | None:
        """Make one run. Return None if the job was stopped part of the way."""
        with watching(self.files) as files:
            result = self._run(agent, run, job, pace)
        return result and result._replace(files=files)

    def _run(self, agent: int, run: int, job: Job, pace: Pace) -> RunResult | None:
        metadata, problem = self.metadata, self.source.problem(run)
        if isinstance(problem, GameProblem):
            key = [metadata.seed, run]
            played = problem.play(self.agents[agent], metadata.checkpoints, key, job)
            return None if job.stopped else _game_result(played)
        metrics = new_metrics(problem.gaps, metadata.checkpoints)
        if run and self.source.is_per_run:
            problem.check_prior(self.agents[agent])
        running = problem.start_run(self.agents[agent], metrics, metadata.seed, run)
        if running.is_compiled and is_users(type(self.agents[agent])):
            seed_compiled_globals(_global_seed(metadata.seed, run))
        running.advance_to(metadata.steps, job, pace)
        if job.stopped:
            return None
        withheld = problem.regret_withheld
        if not withheld and _has_stalled(problem, metrics.curves, metadata.checkpoints):
            withheld = (
                f"{metadata.agents[agent]} wandered without earning anything. Until a terminal "
                "state that has no regret, so it would look best. Use a horizon or a discount."
            )
        return RunResult(metrics.curves, withheld)

    def run_batch(self, group: int, tasks: list[int], job: Job) -> Iterator[RunResult]:
        """Some runs of one agent. Interpreted ones must have the process to themselves."""
        self.source.problem(0)
        pace, seed = Pace(), self.metadata.seed
        for run in tasks:
            is_compiled = self.is_compiled[group]
            with contextlib.nullcontext() if is_compiled else repeatable(_global_seed(seed, run)):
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


def _has_stalled(problem: Problem, curves: np.ndarray, checkpoints: np.ndarray) -> bool:
    """Whether a run's second half ended no episode and earned nothing, yet had little regret."""
    mdp, objective = problem.mdp, problem.task.objective
    if mdp is None or not isinstance(objective, UntilTerminal):
        return False
    half = checkpoints.searchsorted(checkpoints[-1] / 2, side="right")
    added = curves[:, -1] - (curves[:, half - 1] if half else 0)
    is_long = checkpoints[-1] >= max(_STALLED_STEPS, 20 * len(mdp.states))
    if not is_long or added[REWARD] or added[EPISODES]:
        return False
    return bool(added[REGRET] < solve(mdp.in_rewards(), objective).value / 2)


def _game_result(played: Play) -> RunResult:
    curves = np.pad(played.total_rewards.T, ((_PLAYERS, 0), (0, 0)))
    if played.exploitability is None or played.exploitability_from_start is None:
        return RunResult(curves, f"{_NO_REGRET} {_NO_GAME}")
    curves[_ANYWHERE] = played.exploitability.max(axis=1)
    curves[_FROM_START] = played.exploitability_from_start.max(axis=1)
    return RunResult(curves, None)


def _global_seed(seed: int, run: int) -> int:
    return int(stream(seed, run, _GLOBAL_STREAM).integers(2**32))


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
    checkpoints: Any = None,
    is_kept: bool = False,
) -> ComparisonSpec:
    """Check the arguments of `compare`, and fill in the defaults.

    `name` is what to call `env`, and `is_kept` says that the runs will be stored.
    """
    seed = whole_number("seed", seed, least=0)
    if isinstance(env, str):
        name, env = name or env, named_source(env)
    is_by_player = reward_range is not None and numeric("reward_range", reward_range).ndim > 1
    bounds = reward_range if is_by_player else checked_range(reward_range)
    files = files_of(env) if is_kept else None
    with watching(files) as by_source:
        source = Source(env, objective, bounds, actions, seed)
        first: Problem | GameProblem = source.problem(0)
    defaults, task = defaults_for(first), first.task
    most = play.MAX_STEPS if isinstance(first, GameProblem) else MAX_STEPS
    steps = whole_number("steps", defaults.steps if steps is None else steps, most=most)
    runs = run_count(defaults.runs if runs is None else runs)
    if isinstance(env, MDP) and runs > (env.batch_size or runs):
        raise InputError(
            f"The batch has {env.batch_size} models and each run takes one, so {runs} runs are "
            "too many."
        )
    agents = defaults.agents if agents is None else agents
    specs = lineups(agents, task) if isinstance(first, GameProblem) else agent_specs(agents)
    times = _checkpoints(defaults.checkpoints if checkpoints is None else checkpoints, steps)
    whole_number("Agents × runs × checkpoints", len(specs) * runs * len(times), most=MAX_RECORDED)

    objective = checked_objective(task.objective)
    variants = list(map(agent_variant, specs.values()))
    metadata = Metadata(name or _description(env, first), objective, list(specs), seed, runs, times)
    metadata = metadata._replace(sweep=sweeps([Variant(metadata.environment, {})], variants)[0])

    if is_kept and (of_agents := files_of(list(specs.values()))) is not None:
        files = of_agents.union(files or ())
    # Every agent is started first, so that a fault in the last does not waste the others' runs.
    started = _game_spec if isinstance(first, GameProblem) else _single_agent_spec
    with watching(files) as by_agents:
        spec = started(metadata, source, list(specs.values()))
    return spec if files is None else replace(spec, files=files | by_source | by_agents)


def _description(env: Any, problem: Problem | GameProblem) -> str:
    if isinstance(env, Posterior | Prior):
        return f"Draws from a prior on {problem.task.space}"
    if isinstance(problem, Problem):
        return problem.description
    return repr(problem.game) if problem.game else f"A game of {problem.task.space}"


def _single_agent_spec(metadata: Metadata, source: Source, agents: list[Any]) -> ComparisonSpec:
    first, objective = source.problem(0), metadata.objective
    is_compiled, learner_sizes = [], []
    for spec in agents:
        trial = first.trial_run(spec)
        is_compiled.append(trial.is_compiled)
        learner_sizes.append(learner_size(trial.learner, first.mdp, objective, metadata.steps))
    return ComparisonSpec(
        metadata._replace(costs=first.mdp is not None and first.mdp.costs),
        source,
        agents,
        is_compiled,
        isinstance(first.task.space, ColumnSpace),
        memory_use(first.mdp, objective, source.is_per_run, learner_sizes),
    )


def _game_spec(metadata: Metadata, source: Source, agents: list[Any]) -> ComparisonSpec:
    task = source.problem(0).task
    for lineup in agents:
        LineupLearner(lineup, task, task.space, [metadata.seed])
    players = tuple(map(str, task.space.players))
    steps_size = 16 * (len(players) + 5) * metadata.steps  # a run of a game keeps its steps
    memory = MemoryUse(0, [steps_size] * len(agents))
    interpreted = [False] * len(agents)
    return ComparisonSpec(
        metadata._replace(players=players), source, agents, interpreted, False, memory
    )


class Defaults(NamedTuple):
    agents: str
    steps: int
    runs: int
    checkpoints: int = 200


def defaults_for(problem: Problem | GameProblem) -> Defaults:
    """A plan for a game or for continuous states costs far more, so less is run."""
    if isinstance(problem, GameProblem):
        return Defaults("psrl,ds-psrl", 1000, 10, 20)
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
    files: dict[tuple[int, int], Files] = field(default_factory=dict)  # by agent and run

    def __post_init__(self) -> None:
        self.curves = np.empty(self.metadata.shape)
        self.done = np.zeros(self.metadata.shape[:2], bool)

    def add(self, agent: int, run: int, result: RunResult) -> None:
        self.curves[agent, run] = result.curves
        if result.regret_withheld:
            self.withheld[run] = result.regret_withheld
        if result.files:
            self.files[agent, run] = result.files
        self.done[agent, run] = True  # last, since another thread stores whatever is done

    def pending(self, agent: int) -> list[int]:
        return np.flatnonzero(~self.done[agent]).tolist()

    def comparison(self, settings: dict[str, Any] | None = None) -> Comparison:
        metadata, withheld = self.metadata, self.withheld

        def by_agent(quantity: int | slice) -> dict[str, np.ndarray]:
            return dict(zip(metadata.agents, self.curves[:, :, quantity], strict=True))

        def if_known(quantity: int, of_games: bool) -> dict[str, np.ndarray] | None:
            return None if withheld or of_games != is_game else by_agent(quantity)

        is_game = bool(metadata.players)
        reason = _NO_REGRET if is_game else None
        return Comparison(
            environment=metadata.environment,
            objective=metadata.objective,
            seed=metadata.seed,
            checkpoints=metadata.checkpoints,
            reward_curves=by_agent(slice(_PLAYERS, None) if is_game else REWARD),
            regret_curves=if_known(REGRET, of_games=False),
            mistake_curves=if_known(MISTAKES, of_games=False),
            regret_withheld=withheld[min(withheld)] if withheld else reason,
            settings=settings,
            costs=metadata.costs,
            players=metadata.players,
            exploitability_curves=if_known(_ANYWHERE, of_games=True),
            exploitability_from_start_curves=if_known(_FROM_START, of_games=True),
            _sweep=metadata.sweep,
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
