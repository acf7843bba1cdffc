"""The one act-observe loop. It is compiled if all its parts can be, and interpreted otherwise."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from posterity._core.errors import InputError
from posterity._core.jit import compiled_protocol, is_compilable, kernel
from posterity._core.users_code import COMPILE_ERRORS, compile_failure
from posterity._core.work import Job
from posterity.agents.learner import Learner
from posterity.environments.stepping import Environment

_CHUNK_SECONDS = 0.1
REGRET, REWARD, MISTAKES, EPISODES = QUANTITIES = range(4)
_STEPS, _CHECKPOINT = range(2)


@compiled_protocol
class Recorder(Protocol):
    def record(self, stage: int, transition: Any) -> None: ...


class Metrics(NamedTuple):
    """Running totals, kept at a fixed number of checkpoints."""

    gaps: np.ndarray  # [stage, s, a]: one stage with no horizon, and none if regret is unknown
    checkpoints: np.ndarray
    curves: np.ndarray  # [quantity, checkpoint]
    totals: np.ndarray
    cursor: np.ndarray

    def record(self, stage: int, transition: Any) -> None:
        if len(self.gaps):
            gap = self.gaps[min(stage, len(self.gaps) - 1), transition.state, transition.action]
            self.totals[REGRET] += gap
            self.totals[MISTAKES] += gap > 0
        self.totals[REWARD] += transition.reward
        self.totals[EPISODES] += transition.terminated or transition.truncated
        self.cursor[_STEPS] += 1
        at = self.cursor[_CHECKPOINT]
        if at < len(self.checkpoints) and self.cursor[_STEPS] == self.checkpoints[at]:
            for quantity in range(len(self.totals)):
                self.curves[quantity, at] = self.totals[quantity]
            self.cursor[_CHECKPOINT] += 1


def new_metrics(gaps: np.ndarray, checkpoints: np.ndarray) -> Metrics:
    curves = np.zeros((len(QUANTITIES), len(checkpoints)))
    return Metrics(gaps, checkpoints, curves, np.zeros(len(curves)), np.zeros(2, np.int64))


@dataclass(frozen=True)
class Checked:
    """With no model to check a prior against beforehand, each step is checked as it comes."""

    recorder: Recorder
    check: Callable[[Any], None]

    def record(self, stage: int, transition: Any) -> None:
        self.check(transition)
        self.recorder.record(stage, transition)


def interpreted_steps(
    learner: Learner,
    environment: Environment,
    recorder: Recorder,
    agent_rng: np.random.Generator,
    environment_rng: np.random.Generator,
    steps: int,
) -> tuple[int, bool]:
    """Take `steps` steps, or fewer if the learner asks for Python. Return how many, and if so."""
    for taken in range(1, steps + 1):
        stage = environment.current_stage()
        transition = environment.take(
            learner.act(environment.current_state(), agent_rng), environment_rng
        )
        recorder.record(stage, transition)
        needs_service = learner.observe(transition)
        if transition.terminated or transition.truncated:
            environment.begin_episode(environment_rng)
        if needs_service:
            return taken, True
    return steps, False


compiled_steps = kernel(open_to_users=True)(interpreted_steps)


class Pace:
    """How many steps to take between looks at the progress bar and Ctrl-C.

    It is learned from the clock, which is safe because no result depends on where a chunk ends.
    Runs of one agent share it, so that a short run is one call.
    """

    def __init__(self) -> None:
        self.steps = 16

    def learn(self, steps: int, seconds: float) -> None:
        if seconds > _CHUNK_SECONDS or steps >= self.steps:
            fitting = int(steps * _CHUNK_SECONDS / max(seconds, 1e-9))
            self.steps = max(1, min(fitting, 8 * steps))


class Run:
    """One learner in one environment, which can be advanced, inspected and advanced again."""

    def __init__(
        self,
        learner: Learner,
        service: Callable[[Learner], Learner],
        environment: Environment,
        recorder: Recorder,
        agent_rng: np.random.Generator,
        environment_rng: np.random.Generator,
    ) -> None:
        self.learner, self.steps = learner, 0
        self._service = service
        self._others = (environment, recorder, agent_rng, environment_rng)
        self.is_compiled = is_compilable((learner, environment, recorder))
        environment.begin_episode(environment_rng)

    def advance_to(self, step: int, job: Job, pace: Pace) -> None:
        take_steps = compiled_steps if self.is_compiled else interpreted_steps
        while self.steps < step and not job.stopped:
            started, wanted = time.perf_counter(), min(step - self.steps, pace.steps)
            try:
                taken, needs_service = take_steps(self.learner, *self._others, wanted)
            except COMPILE_ERRORS as error:
                raise InputError(
                    f"The agent cannot be compiled.\n{compile_failure(error, self.learner)}\n"
                    "A NamedTuple's methods may use what Numba supports. Change that line, or make "
                    "it a plain class to run it interpreted."
                ) from None
            except IndexError as error:
                if not self.is_compiled:
                    raise
                raise InputError(
                    f"In the agent's compiled code, an {error}. po.check_agent names the line."
                ) from None
            pace.learn(taken, time.perf_counter() - started)
            self.steps += taken
            job.report(taken)
            if needs_service:
                self.learner = self._service(self.learner)
