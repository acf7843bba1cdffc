"""`check_agent`: try a user's agent on small problems, and say what is wrong and where."""

import logging
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from posterity._core.errors import InputError, PosterityError, whole_number
from posterity._core.repeatable import repeatable
from posterity._core.users_code import quoted_line, seed_compiled_globals
from posterity._core.work import Job
from posterity.agents import tabular
from posterity.agents.exploration import greedy_part
from posterity.agents.loop import Pace, Run, new_metrics
from posterity.agents.problem import Problem, ProblemSource, interpreting_notice
from posterity.agents.registry import as_spec
from posterity.agents.spec import AgentSpec
from posterity.agents.tabular import CountArrays, TabularLearner
from posterity.environments.builtins import riverswim
from posterity.io.sources import resolve_environment
from posterity.mdp.continuous import ContinuousMDP
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import AverageReward, Discounted, Horizon, Objective, UntilTerminal
from posterity.mdp.trajectories import Transition

_PACKAGE = str(Path(__file__).parent.parent)


@dataclass(frozen=True)
class AgentCheck:
    """What `check_agent` found in an agent that works. It prints as a summary.

    Attributes:
        name: the agent's.
        is_compiled: whether `compare` runs it compiled.
        passed: the problems that it ran on.
        warnings: why it is interpreted, and the other problems that it refused or failed on.
    """

    name: str
    is_compiled: bool
    passed: list[str]
    warnings: list[str]

    def __str__(self) -> str:
        how = "compiled" if self.is_compiled else "interpreted"
        return f"{self.name} runs {how}. It passed on: {'; '.join(self.passed)}."


def check_agent(
    agent: str | AgentSpec | Callable[..., object],
    env: str | MDP | ContinuousMDP | None = None,
    objective: Objective | None = None,
    *,
    steps: int = 300,
) -> AgentCheck:
    """Check that an agent of your own keeps to the protocol, before a long run depends on it.

    It is run in the interpreter, where an error has a line, and then compiled. It must choose
    allowed actions, leave the counts alone, and repeat its run when it is given the same seed.

    Args:
        agent: a class or a `recipe`, as for `compare`.
        env: the model to try it on. By default it is tried on RiverSwim under three objectives, and
            on a maze with costs, a terminal state and actions that are not allowed. It must pass
            the first of these that it accepts; a fault in a later one is a warning.
        objective: the only one to try.
        steps: the length of each run.

    Returns:
        An `AgentCheck`. Its warnings are logged too.

    Raises:
        InputError: at the first fault, with the line of your code where there is one.

    Example:
        >>> import posterity as po
        >>> class Left:
        ...     def act(self, state):
        ...         return 0
        ...
        ...     def observe(self, state, action, reward, next_state, terminated, truncated):
        ...         pass
        >>> print(po.check_agent(Left, "riverswim"))
        Left runs interpreted. It passed on: riverswim, horizon 20.
    """
    spec, steps = as_spec(agent), whole_number("steps", steps)
    passed: list[str] = []
    faults: list[str] = []
    warnings: list[str] = []
    is_compiled = False
    for name, problem in _problems(env, objective):
        is_accepted = False
        try:
            problem.check_prior(spec)
            trial = _start(problem, spec, steps)[0]
            is_accepted = True
            if not _check_runs(problem, spec, steps):
                warnings.append(
                    f"On {name}, {spec.name} acts differently once compiled. That may be only "
                    "rounding, in a choice between equal values, or draws from np.random."
                )
        except Exception as error:  # the user's code may fail in any way
            is_refusal = isinstance(error, InputError) and not is_accepted
            verb = "does not take" if is_refusal else "fails on"
            faults.append(f"{spec.name} {verb} {name}:\n{_explained(error)}")
            if is_accepted and not passed:
                raise InputError(faults[-1]) from error
            continue
        if not (passed or trial.is_compiled):
            warnings.append(interpreting_notice(spec, trial))
        is_compiled = is_compiled or trial.is_compiled
        passed.append(name)
    if not passed:
        raise InputError(faults[0])
    for warning in warnings + faults:
        logging.getLogger("posterity").warning(warning)
    return AgentCheck(spec.name, is_compiled, passed, warnings + faults)


def _problems(env: Any, objective: Objective | None) -> Iterator[tuple[str, Problem]]:
    cases: list[tuple[str, Any, Objective | None]]
    if env is not None:
        is_named = isinstance(env, str)
        cases = [(str(env), resolve_environment(env) if is_named else env, objective)]
    else:
        usual: list[Objective] = [Horizon(20), Discounted(0.95), AverageReward()]
        cases = [("riverswim", riverswim(), each) for each in ([objective] if objective else usual)]
        cases = [] if isinstance(objective, UntilTerminal) else cases
        if not isinstance(objective, AverageReward):
            cases.append(("a maze", _maze(), objective or Horizon(20)))
    for name, model, goal in cases:
        problem = ProblemSource(model, goal, None, None, 0).problem(0)
        yield f"{name}, {problem.task.objective}", problem


def _maze() -> MDP:
    """Each of four rooms forbids one of three actions. Every step costs, until the exit."""
    rooms = np.arange(5)[:, None]
    allowed = np.arange(3) != rooms % 3
    transitions = 0.8 * np.eye(5)[(rooms + np.arange(3)) % 5] + 0.2 / 5
    return MDP(
        transitions, -np.ones((5, 3)), 0, terminal=[4], allowed=allowed, reward_range=(-1, 0)
    )


def _start(problem: Problem, spec: AgentSpec, steps: int) -> tuple[Run, np.ndarray]:
    metrics = new_metrics(problem.gaps, np.arange(1, steps + 1))
    return problem.start_run(spec, metrics, 0, 0), metrics.curves


def _check_runs(problem: Problem, spec: AgentSpec, steps: int) -> bool:
    """Return whether the run that `compare` would make is the interpreter's."""

    def curves_of(*, watched: bool) -> tuple[np.ndarray, bool]:
        with repeatable(0):
            run, curves = _start(problem, spec, steps)
            if watched:
                run.learner, run.is_compiled = _watched(run.learner), False
            elif run.is_compiled:
                seed_compiled_globals(0)
            run.advance_to(steps, Job(), Pace())
        return curves, run.is_compiled

    first, _ = curves_of(watched=True)
    if not np.array_equal(first, curves_of(watched=True)[0]):
        raise InputError(
            "Two runs from one seed differ. Draw from the rng that the agent is given, and not "
            "from a generator of its own. Keep nothing from one run to the next."
        )
    last, is_compiled = curves_of(watched=False)
    return not is_compiled or np.array_equal(first, last)


def _watched(learner: Any) -> Any:
    if (greedy := greedy_part(learner)) is not learner:
        return learner._replace(learner=_watched(greedy))
    is_tabular = isinstance(learner, TabularLearner)
    return learner._replace(rule=_WatchedRule(learner.rule)) if is_tabular else learner


class _WatchedRule:
    """Says what is wrong with a rule's choice, and notices if it writes to the counts."""

    def __init__(self, rule: Any) -> None:
        self._rule = rule

    def plan(self, counts: CountArrays, rng: np.random.Generator) -> None:
        self._call(tabular.plan, counts, rng)

    def learn(self, counts: CountArrays, stage: int, transition: Transition) -> None:
        self._call(tabular.learn, counts, stage, transition)

    def choose(self, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
        action = self._call(tabular.choose, counts, stage, state, rng)
        allowed = np.flatnonzero(counts.allowed[state]).tolist()
        if not (isinstance(action, int | np.integer) and action in allowed):
            raise InputError(
                f"{type(self._rule).__name__}.choose returned {action} in state {state}. It must "
                f"return one of the indices {allowed}, as counts.allowed[state] has them."
            )
        return int(action)

    def _call(self, method: Callable[..., Any], counts: CountArrays, *arguments: Any) -> Any:
        arrays = {name: part for name, part in counts._asdict().items() if name != "counts"}
        before = {name: array.tobytes() for name, array in arrays.items()}
        result = method(self._rule, counts, *arguments)
        for name, array in arrays.items():
            if array.tobytes() != before[name]:
                raise InputError(
                    f"{type(self._rule).__name__}.{method.__name__} wrote to counts.{name}. Work "
                    "on a copy."
                )
        return result


def _explained(error: Exception) -> str:
    """With the last line of the user's that it passed through."""
    if isinstance(error, PosterityError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [
        frame
        for frame in frames
        if not frame.filename.startswith((_PACKAGE, "<")) and "site-packages" not in frame.filename
    ]
    place = quoted_line(theirs[-1].filename, theirs[-1].lineno or 0) + "\n" if theirs else ""
    return f"{place}{type(error).__name__}: {error}"
