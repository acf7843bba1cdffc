"""A problem made ready for runs: what agents are told, what they step, and their regret."""

import contextlib
import inspect
import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from posterity._core.errors import InputError
from posterity._core.memory import require_memory
from posterity._core.options import fixed_arguments
from posterity._core.randomness import stream
from posterity.agents.footprint import problem_size
from posterity.agents.loop import Checked, Recorder, Run, new_metrics
from posterity.agents.registry import spec_for
from posterity.agents.spec import AgentSpec
from posterity.environments.adapters import BoxEnvironment, GymEnvironment, check_grid
from posterity.environments.stepping import CohortEnvironment, model_environment
from posterity.mdp.columns import ColumnSpace, is_continuous
from posterity.mdp.continuous import ContinuousMDP
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import (
    AverageReward,
    Objective,
    checked_objective,
    discount_of,
    horizon_of,
)
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.tabular import reachable
from posterity.mdp.task import Task, checked_range
from posterity.posteriors.tabular import TabularPosterior
from posterity.solvers.exact import solve

# A run has a random stream for each. All agents get the same ones: common random numbers.
_AGENT, _ENVIRONMENT, _MODEL, MEASURING = range(4)
_TIE = 1e-10  # a gap this small beside the values is rounding
_NO_GAPS = np.zeros((0, 1, 1))


@dataclass(frozen=True, eq=False)
class Problem:
    """What every run on one model shares."""

    task: Task[Any]
    new_environment: Callable[[], Any]
    gaps: np.ndarray  # empty where regret is withheld
    regret_withheld: str | None
    mdp: MDP | None
    description: str

    def check_prior(self, spec: AgentSpec) -> None:
        """Refuse an agent whose prior rules out something that the model can do."""
        if self.mdp is not None and isinstance(
            prior := spec.posterior(self.task), TabularPosterior
        ):
            prior.check_model(self.mdp)

    def trial_run(self, spec: AgentSpec) -> Run:
        """A run that is started only to check that the agent fits, and to inspect its learner."""
        self.check_prior(spec)
        run = self.start_run(spec, new_metrics(self.gaps, np.ones(1, np.int64)), 0, 0)
        if not run.is_compiled and isinstance(self.task.space, FiniteSpace):
            _announce(interpreting_notice(spec, run))
        return run

    def start_run(self, spec: AgentSpec, recorder: Recorder, seed: int, run: int) -> Run:
        """Call `check_prior` first, once for all the runs."""
        task, spec, rng = self.task, spec_for(spec, self.task.space), stream(seed, run, _AGENT)
        spec = spec if self.mdp is None else spec.on_model(self.mdp)
        prior = None if self.mdp is not None else spec.posterior(task)
        if prior is not None and not prior.explains_anything:
            recorder = Checked(recorder, prior.check_step)
        learner, service = spec.learner(task, rng), partial(spec.service, task=task)
        return Run(
            learner, service, self.new_environment(), recorder, rng, stream(seed, run, _ENVIRONMENT)
        )


def interpreting_notice(spec: AgentSpec, run: Run) -> str:
    reason = spec.why_interpreted(run.learner) or "the environment has no finite model to compile"
    return f"{spec.name} runs in the interpreter, which is many times slower: {reason}."


@cache
def _announce(notice: str) -> None:
    """Once, however many problems a grid holds."""
    logging.getLogger("posterity").warning(notice)


class ProblemSource:
    """The problem of each run, from any of the ways of giving an environment."""

    def __init__(
        self, env: Any, objective: Objective | None, reward_range: Any, grid: Any, seed: int
    ) -> None:
        if not (callable(env) or isinstance(env, MDP | ContinuousMDP)):
            env = _model_or_copier(env)
        self._keyword = _seed_keyword(env) if callable(env) else None
        if callable(env) and not self._keyword:
            with _closed_after(env()) as made:
                env = made if isinstance(made, MDP) else env  # once, so all workers have the same
        self.env, self.reward_range, self.grid = env, reward_range, grid
        self._objective, self._seed = objective, seed
        self._is_batch = isinstance(env, MDP) and env.batch_size is not None
        self.is_per_run = self._is_batch or bool(self._keyword)  # each run has its own model
        self._first: Problem | None = None

    def problem(self, run: int) -> Problem:
        if run and self.is_per_run:
            return self._new_problem(run)
        if self._first is None:
            self._first = self._new_problem(0)
        return self._first

    def release(self) -> None:
        """Free the memory of the first problem. It is worked out again when it is needed."""
        self._first = None

    def _new_problem(self, run: int) -> Problem:
        with _closed_after(self._make(run)) as env:
            return self._problem_of(env, partial(self._make, run))

    def _problem_of(self, env: Any, make: Callable[[], Any]) -> Problem:
        objective, bounds = self._objective, self.reward_range
        if is_continuous(getattr(env, "observation_space", None)):
            return gym_problem(env, make, objective, bounds, self.grid)
        if self.grid is not None:
            raise InputError(
                "actions lists the values of a continuous action, for a Gymnasium environment "
                "with Box observations. Leave it out here."
            )
        if isinstance(env, ContinuousMDP):
            return cohort_problem(env, objective, bounds)
        if isinstance(env, MDP):
            return model_problem(env, objective, bounds)
        from posterity.environments.gym import checked_env, from_gymnasium, has_model

        if has_model(checked_env(env)):
            return model_problem(from_gymnasium(env), objective, bounds)
        return gym_problem(env, make, objective, bounds, None)

    def _make(self, run: int) -> Any:
        if self._is_batch:
            return self.env[run]
        if self._keyword:
            return self.env(**{self._keyword: stream(self._seed, run, _MODEL)})
        return self.env() if callable(self.env) else self.env


def _model_or_copier(env: object) -> Any:
    """In place of a user's Gymnasium environment, which is never stepped or closed."""
    from posterity.environments.gym import EnvCopier, checked_env, from_gymnasium, has_model

    env = checked_env(env)
    return from_gymnasium(env) if has_model(env) else EnvCopier(env)


def _closed_after(made: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.closing(made) if hasattr(made, "close") else contextlib.nullcontext(made)


def _seed_keyword(make: Callable[..., Any]) -> str | None:
    """The argument through which `make` takes a run's Generator, if it takes one."""
    for name, parameter in inspect.signature(make).parameters.items():
        if name in fixed_arguments(make):
            continue
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if name in ("rng", "seed") or (is_named and parameter.default is parameter.empty):
            return name
    return None


def model_problem(mdp: MDP, objective: Objective | None, reward_range: Any = None) -> Problem:
    objective = mdp.objective_or_own(objective)
    require_memory(
        f"Simulating {mdp}",
        {"its outcomes and action gaps": problem_size(mdp, objective).peak},
        "Use a smaller model, a shorter horizon, or a machine with more memory.",
    )
    environment = model_environment(mdp, objective)
    gaps, withheld = _gaps(mdp, objective)
    task = mdp.task(objective, reward_range)
    return Problem(task, environment.restarted, gaps, withheld, mdp, repr(mdp))


def cohort_problem(mdp: ContinuousMDP, objective: Objective | None, reward_range: Any) -> Problem:
    objective = mdp.objective_or_own(objective)
    return Problem(
        mdp.task(objective, reward_range),
        lambda: CohortEnvironment(mdp, horizon_of(objective)),
        _NO_GAPS,
        "The states are continuous, so there is no exact optimum to measure from.",
        None,
        repr(mdp),
    )


def gym_problem(
    env: Any, make_env: Callable[[], Any], objective: Any, reward_range: Any, grid: Any
) -> Problem:
    """For a Gymnasium environment whose model is unknown. Each run steps one from `make_env`."""
    space: FiniteSpace | ColumnSpace
    if is_continuous(env.observation_space):
        space = ColumnSpace.of(env.observation_space, env.action_space if grid is None else grid)
        check_grid(space.actions, env.action_space)
    else:
        space = FiniteSpace.of(env.observation_space, env.action_space)
    adapter = BoxEnvironment if isinstance(space, ColumnSpace) else GymEnvironment
    objective = checked_objective(objective)

    def new_environment() -> GymEnvironment:
        own = make_env()
        stepped = adapter(own, space, horizon_of(objective))
        weakref.finalize(stepped, own.close)  # when its run is over, however that ends
        return stepped

    return Problem(
        Task(space, objective, checked_range(reward_range)),
        new_environment,
        _NO_GAPS,
        "The environment's model is unknown, so there is no optimum to measure from.",
        None,
        env.spec.id if env.spec else type(env.unwrapped).__name__,
    )


def _gaps(mdp: MDP, objective: Objective) -> tuple[np.ndarray, str | None]:
    """V*(s) − Q*(s, a) as `[stage, s, a]`. Summed along a path, it has the mean of the regret."""
    if isinstance(objective, AverageReward) and mdp.terminal.any():
        raise InputError(
            "Average reward is for tasks that never end, and this one has terminal states. Use the "
            "until-terminal objective, a horizon or a discount."
        )
    solution = solve(mdp.in_rewards(), objective)
    q = solution.q.reshape(-1, *mdp.space.shape)
    doomed = np.isinf(q[0]) & mdp.allowed
    if (
        doomed.any()
        and (doomed := doomed & reachable(mdp.matrix, mdp.start, mdp.allowed)[:, None]).any()
    ):
        pair = mdp.space.name_pair(int(doomed.argmax()))
        return _NO_GAPS, f"Regret is infinite after {pair}, which may lose reward for ever."
    usable = np.isfinite(q)
    q = np.where(usable, q, 0)
    values = q.max(axis=2, keepdims=True, where=usable, initial=q.min())
    if solution.gains is not None:
        # A step in a class of lower gain loses the difference, whatever the action.
        values = (solution.values + solution.gain - solution.gains)[:, None]
    gaps = np.where(usable, values - q, 0)
    gaps[np.abs(gaps) <= _TIE * np.abs(values).max()] = 0
    gaps *= discount_of(objective) ** np.arange(len(gaps))[:, None, None]
    return gaps, None
