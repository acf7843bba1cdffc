"""`compare`: run agents against an environment over many seeds, and keep or reload the runs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, Union

from numpy.typing import ArrayLike

from posterity._core.errors import InputError
from posterity._core.work import job_count, tracked_job
from posterity.agents.lineup import AgentLike, LineupLike
from posterity.experiments.comparison import Comparison, Comparisons
from posterity.experiments.cores import Cores
from posterity.experiments.runs import (
    ComparisonSpec,
    Executor,
    RunTable,
    comparison_spec,
    pending_steps,
)
from posterity.io.files import PathLike
from posterity.mdp.continuous import ContinuousMDP
from posterity.mdp.finite import MDP
from posterity.mdp.game import Game
from posterity.mdp.objectives import Objective
from posterity.posteriors.posterior import Posterior, Prior

if TYPE_CHECKING:
    import distributed
    import gymnasium
    from pettingzoo import ParallelEnv

EnvironmentLike: TypeAlias = Union[
    str,
    MDP,
    ContinuousMDP,
    Game,
    Posterior,
    Prior,
    "gymnasium.Env[Any, Any]",
    "ParallelEnv[Any, Any, Any]",
    Callable[..., Any],
]
"""A model, a prior on models, an environment, the name of one, or a function that makes one."""

Agents: TypeAlias = AgentLike | Sequence[LineupLike] | Mapping[str, LineupLike]
"""One agent, a list, or a dict by the names that the results are to use."""

ClientLike: TypeAlias = Union[str, "distributed.Client"]
"""A Dask client, or the address of a Dask scheduler."""


def compare(
    env: EnvironmentLike,
    agents: Agents | None = None,
    objective: Objective | None = None,
    *,
    steps: int | None = None,
    runs: int | None = None,
    seed: int = 0,
    jobs: int | None = None,
    reward_range: ArrayLike | None = None,
    actions: ArrayLike | None = None,
    checkpoints: int | ArrayLike | None = None,
    out: PathLike | None = None,
    force: bool = False,
    client: ClientLike | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Measure each agent's regret and reward in `runs` independent runs.

    Regret is the sum of the true action gaps V*(s) − Q*(s, a) along a run. Run k has the same model
    and common random numbers for every agent, so differences between agents are paired. In a game,
    exploitability and each player's reward take the place of regret.

    Args:
        env: an MDP, a ContinuousMDP or a Game; a batch, one model a run; a Gymnasium or PettingZoo
            environment; the name of a built-in, a file or a Gymnasium id; or a function that makes
            one from `rng`. With a Posterior or a Parametric prior, each run draws its model from
            that, so the mean is the Bayesian regret.
        agents: a list, or a dict by name, of names, recipes, or makers of a user's own agent. In a
            game, an entry may be a list with one for each player, as for `play`. By default psrl
            and ucrl2 or, with continuous states or a game, psrl and ds-psrl.
        objective: by default, the environment's own.
        steps: in each run. By default 10,000; or one horizon for a cohort; or 1,000 for a game or
            other continuous states.
        runs: of each agent. By default 100, or 10 with continuous states or a game.
        seed: the result depends on it, and not on `jobs` or on which other agents run.
        jobs: cores to use; by default, all. Agents in plain Python run in that many processes.
        reward_range: what agents are told; by default, that of the model.
        actions: a grid of actions, for a Gymnasium environment whose own are continuous.
        checkpoints: how many points the curves have, or the steps at which they have them. By
            default 200, or 20 in a game.
        out: a folder for the finished runs and the results. The same call again resumes.
        force: whether to replace other results or runs that are in `out`.
        client: a Dask client or a scheduler's address, to run on its cluster.
        progress: whether to show a bar; by default, at a terminal or in a notebook.

    Returns:
        The curves of every agent and run, with their tables and their plot.

    Example:
        >>> import posterity as po
        >>> result = po.compare("riverswim", ["psrl", "ucrl2"], steps=2000, runs=5)
        >>> result.summary()["regret"].idxmin()
        'psrl'

    References:
        Osband, Russo and Van Roy (2013), (More) efficient reinforcement learning via posterior
        sampling, section 6.
    """
    spec = comparison_spec(
        env,
        agents,
        objective,
        steps=steps,
        runs=runs,
        seed=seed,
        reward_range=reward_range,
        actions=actions,
        checkpoints=checkpoints,
        is_kept=out is not None,
    )
    [result] = run_comparisons(
        "comparison", [spec], out=out, force=force, jobs=jobs, client=client, progress=progress
    )
    return result


def load_results(folder: PathLike) -> Comparison | Comparisons:
    """Read the runs that `compare` or `run_experiment` kept. It needs neither models nor agents.

    Args:
        folder: the `out` of that call, which must have finished.

    Returns:
        What that call returned.

    Example:
        >>> import posterity as po, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     result = po.compare("riverswim", "psrl", steps=100, runs=2, out=folder)
        ...     po.load_results(folder).summary().equals(result.summary())
        True
    """
    from posterity.experiments.store import RunStore

    store = RunStore.read(folder)
    done, total = store.progress()
    if done < total:
        raise InputError(
            f"{folder} holds {done:,} of {total:,} runs. Repeat its command to finish."
        )
    return _result(store.kind, store.comparisons())


def run_comparisons(
    kind: Literal["comparison", "experiment"],
    specs: list[ComparisonSpec],
    *,
    out: PathLike | None,
    force: bool,
    jobs: int | None,
    client: ClientLike | None,
    progress: bool | None = None,
) -> list[Comparison]:
    """Make the runs of one comparison or of an experiment's many, except those kept in `out`."""
    with executor_for(jobs, client) as executor:
        executor.check_memory(specs)
        if out is None:
            tables = [RunTable(spec.metadata) for spec in specs]
            with tracked_job("Running", pending_steps(tables), progress) as job:
                executor.complete(specs, tables, job)
            return [table.comparison() for table in tables]

        from posterity.experiments.store import resumed

        with resumed(out, kind, specs, executor, progress, force) as store:
            _result(kind, store.comparisons())._claim(out, force)
            steps = pending_steps(store.tables)
            with tracked_job("Running", steps, progress) as job, store.saving(specs, job):
                executor.complete(store.as_stored(specs), store.tables, job)
            comparisons = store.comparisons()
            _result(kind, comparisons).save(out, force=force)
            return comparisons


def _result(kind: str, comparisons: list[Comparison]) -> Comparison | Comparisons:
    return comparisons[0] if kind == "comparison" else Comparisons(comparisons)


@contextlib.contextmanager
def executor_for(jobs: int | None, client: ClientLike | None) -> Iterator[Executor]:
    """This machine's cores, or a cluster."""
    if client is None:
        yield Cores(job_count(jobs))
        return
    if jobs is not None:
        raise InputError(
            "jobs cannot be used with a cluster, whose workers have their own cores. Leave it out."
        )
    try:
        from posterity.experiments.cluster import Cluster, connected
    except ImportError:
        raise InputError("A cluster needs Dask: pip install 'posterity[dask]'.") from None
    with connected(client) as ready:
        yield Cluster(ready)
