"""Run agents against an environment, over many seeds."""

from typing import Any, NamedTuple

import numpy as np

from posterity._core.arrays import numeric
from posterity._core.errors import InputError, whole_number
from posterity.agents.footprint import ProblemSize, learner_size, problem_size
from posterity.agents.loop import Run, new_metrics
from posterity.agents.problem import Problem, is_per_run
from posterity.agents.registry import agent_specs
from posterity.agents.spec import AgentSpec
from posterity.experiments.comparison import Comparison
from posterity.experiments.running.conduct import ONE, conduct
from posterity.experiments.running.design import Design, Footprint, Heading, Setting
from posterity.io.files import PathLike
from posterity.io.sources import resolve_environment
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import Objective, checked_objective, horizon_of
from posterity.mdp.task import checked_range

MAX_STEPS = 10**12
MAX_RUNS = 100_000
MAX_RECORDED = 50_000_000  # agents × runs × checkpoints


class _Size(NamedTuple):
    agents: str
    steps: int
    runs: int


_FINITE = _Size("psrl,ucrl2", 10_000, 100)


def compare(
    env: Any,
    agents: Any = None,
    objective: Objective | None = None,
    *,
    steps: int | None = None,
    runs: int | None = None,
    seed: int = 0,
    jobs: int | None = None,
    reward_range: Any = None,
    actions: Any = None,
    checkpoints: Any = 200,
    out: PathLike | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Comparison:
    """Measure each agent's regret and reward in `runs` independent runs.

    Args:
        env: an MDP or a ContinuousMDP; a batch, one model a run; a Gymnasium environment; the name
            of a built-in, a file or a Gymnasium id; or a function that makes one from `rng`.
        agents: a list, or a dict by name, of names, recipes, or makers of a user's own agent.
            By default psrl and ucrl2 or, with continuous states, psrl and ds-psrl.
        objective: by default, the environment's own.
        steps, runs: by default 10,000 and 100. With continuous states there are 10 runs, of one
            horizon for a cohort and of 1,000 steps otherwise.
        seed: the result depends on it, and not on `jobs` or on which other agents run.
        jobs: threads; by default, one for each core. Agents written in Python use one.
        reward_range: what agents are told; by default, that of the model.
        actions: a grid of actions, for a Gymnasium environment whose own are continuous.
        checkpoints: how many points the curves have, or the steps at which they have them.
        out: a folder for the finished runs and the results. The same call again resumes.
        client: a Dask client or a scheduler's address, to run on its cluster.
        progress: whether to show a bar; by default, at a terminal or in a notebook.
    """
    options: dict[str, Any] = {"steps": steps, "runs": runs, "seed": seed, "actions": actions}
    design = designed(
        env, agents, objective, reward_range=reward_range, checkpoints=checkpoints, **options
    )
    return conduct(ONE, [design], out, jobs, client, progress)


def designed(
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
) -> Design:
    """The arguments of `compare`, checked and completed. `name` is what to call `env`."""
    seed = whole_number("seed", seed, least=0)
    wanted = _FINITE.runs if runs is None else run_count(runs)
    if isinstance(env, str):
        name, env = name or env, resolve_environment(env)
    if callable(env) and not is_per_run(env) and isinstance(made := env(), MDP):
        env = made  # once, so that every worker has the same
    setting = Setting(env, objective, checked_range(reward_range), actions, seed, wanted)
    first = setting.problem(0)
    usual = usual_size(first)
    steps = whole_number("steps", usual.steps if steps is None else steps, most=MAX_STEPS)
    runs, agents = (
        usual.runs if runs is None else wanted,
        usual.agents if agents is None else agents,
    )
    specs, times = agent_specs(agents), _checkpoints(checkpoints, steps)
    whole_number("Agents × runs × checkpoints", len(specs) * runs * len(times), most=MAX_RECORDED)
    objective = checked_objective(first.task.objective)
    heading = Heading(name or first.description, objective, list(specs), seed, runs, times)

    problem = ProblemSize(0, 0, 0) if first.mdp is None else problem_size(first.mdp, objective)
    # A model of a run's own is there twice while it is checked.
    own = problem.model + max(problem.model, problem.peak) if is_per_run(env) else 0
    in_threads, sizes = [], []
    # Every agent is tried first, so that a fault in the last does not waste the others' runs.
    for spec in specs.values():
        trial = _trial(spec, first)
        in_threads.append(trial.is_compiled)
        sizes.append(own + learner_size(trial.learner, first.mdp, objective, steps))
    footprint = Footprint(problem.kept + (problem.model if own else 0), sizes)
    return Design(heading, setting, list(specs.values()), in_threads, footprint)


def usual_size(problem: Problem) -> _Size:
    """A plan for continuous states costs thousands of times more, so less is run."""
    task = problem.task
    if not isinstance(task.space, ColumnSpace):
        return _FINITE
    horizon = horizon_of(checked_objective(task.objective))
    return _Size("psrl,ds-psrl", horizon if horizon and task.subjects > 1 else 1000, 10)


def run_count(runs: Any) -> int:
    return whole_number("runs", runs, most=MAX_RUNS)


def usable_threads(spec: AgentSpec, problem: Problem, jobs: int) -> int:
    """Threads only slow interpreted code down, and a user's may not be safe in them."""
    return jobs if _trial(spec, problem).is_compiled else 1


def _trial(spec: AgentSpec, problem: Problem) -> Run:
    problem.check_prior(spec)
    return problem.start_run(spec, new_metrics(problem.gaps, np.ones(1, np.int64)), 0, 0)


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
