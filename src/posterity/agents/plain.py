"""A user's own agent: any object with `act` and `observe`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from posterity._core.errors import InputError
from posterity._core.options import fixed_arguments
from posterity.agents.learner import Learner
from posterity.agents.spec import AgentSpec
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.continuous import chosen_actions
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.task import Task
from posterity.mdp.trajectories import CohortStep, Transition


@dataclass(frozen=True, eq=False, kw_only=True)
class PlainAgent(AgentSpec):
    """`make` is a class or a function. It is passed whichever facts of the task it names."""

    make: Callable[..., Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        named = getattr(self.make, "func", self.make)
        object.__setattr__(self, "name", getattr(named, "__name__", type(self.make).__name__))

    @staticmethod
    def of(make: Callable[..., Any], options: dict[str, Any]) -> "PlainAgent":
        """With `options` bound to `make`. One that it does not take may be `exploration`."""
        signature, own = inspect.signature(make), dict(options)
        rate = None if "exploration" in signature.parameters else own.pop("exploration", None)
        try:
            signature.bind_partial(**own)
        except TypeError as error:
            name = getattr(make, "__name__", make)
            raise InputError(f"The options do not fit the agent {name}: {error}.") from None
        return PlainAgent(make=partial(make, **own) if own else make, exploration=rate)

    def greedy_learner(self, task: Task[Any], rng: np.random.Generator) -> Learner:
        space = task.space
        goal = {"objective": task.objective, "reward_range": task.given_range}
        if isinstance(space, ColumnSpace):
            sizes = {"states": space.variables, "actions": list(space.actions)}
            known = {"rewards": task.rewards, "terminal": task.terminal, "rng": rng}
            return _PlainCohort(self._made(sizes | goal | known), space, task.subjects == 1)
        sizes = {"states": len(space.states), "actions": len(space.actions)}
        known = {"terminal": space.terminal, "allowed": space.allowed, "rng": rng}
        return _PlainLearner(self._made(sizes | goal | known), space)

    def why_interpreted(self, learner: Learner) -> str:
        return "it is a plain class. To have it compiled, write it as a po.TabularSpec"

    def _made(self, offered: dict[str, Any]) -> Any:
        agent = self.make(**_wanted(self.make, offered))
        if not all(callable(getattr(agent, name, None)) for name in ("act", "observe")):
            raise InputError(f"{agent!r} is not an agent: it needs the methods act and observe.")
        return agent


class _PlainLearner:
    """Speaks indices to the loop and to the agent, and checks the actions that come back."""

    def __init__(self, agent: Any, space: FiniteSpace) -> None:
        self._agent, self._space = agent, space

    def act(self, state: int, rng: np.random.Generator) -> int:
        action = self._agent.act(int(state))
        allowed = self._space.allowed[state]
        if not (isinstance(action, int | np.integer) and 0 <= action < len(allowed)):
            raise InputError(
                f"{type(self._agent).__name__}.act returned {action!r}. It must return an action's "
                f"index, from 0 to {len(allowed) - 1}."
            )
        if not allowed[int(action)]:
            pair = self._space.name_pair(state * len(allowed) + int(action))
            raise InputError(
                f"{type(self._agent).__name__}.act chose {pair}, which is not allowed."
            )
        return int(action)

    def observe(self, transition: Transition) -> bool:
        state, action, reward, next_state, terminated, truncated = transition
        self._agent.observe(
            int(state),
            action,
            float(reward),
            int(next_state),
            terminated=bool(terminated),
            truncated=bool(truncated),
        )
        return False


class _PlainCohort:
    """The agent is given a row for each subject or, where there is only one, that row alone."""

    def __init__(self, agent: Any, space: ColumnSpace, is_alone: bool) -> None:
        self._agent, self._space, self._is_alone = agent, space, is_alone

    def act(self, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        labels = [self._agent.act(state[0])] if self._is_alone else self._agent.act(state)
        return chosen_actions(self._space, labels, len(state))

    def observe(self, transition: CohortStep) -> bool:
        states, actions, *others = transition.rows
        columns = states, self._space.labels[actions], *others
        *seen, ends = (column[0] for column in columns) if self._is_alone else columns
        self._agent.observe(*seen, terminated=ends, truncated=transition.truncated)
        return False


def _wanted(make: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(make)
    takes_any = any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
    wanted = {
        name: value
        for name, value in offered.items()
        if (takes_any or name in signature.parameters) and name not in fixed_arguments(make)
    }
    try:
        signature.bind(**wanted)
    except TypeError as error:
        raise InputError(
            f"Cannot make an agent from {make!r}: {error}. posterity can pass it any of "
            f"{', '.join(offered)}. Give other arguments with functools.partial."
        ) from None
    return wanted
