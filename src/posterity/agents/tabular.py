"""The protocol for a compiled agent with finite states: the baselines', and a user's own.

A `TabularSpec` holds the options, and makes a rule: a NamedTuple of arrays and numbers with the
methods below. `TabularLearner` keeps the counts, the stage and the schedule, and calls them.
"""

import copy
import inspect
import math
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from posterity._core.errors import InputError
from posterity._core.jit import kernel
from posterity._core.memory import require_memory
from posterity._core.randomness import stream
from posterity._core.users_code import is_called_within, method_or
from posterity.agents.learner import IS_STALE, STAGE, ModelLearner, keep_time
from posterity.agents.spec import CountBasedSpec
from posterity.mdp.objectives import Objective, checked_objective, discount_of, horizon_of
from posterity.mdp.task import Task
from posterity.mdp.trajectories import Trajectories, Transition
from posterity.posteriors.counts import MEAN, SQUARES, VISITS, Arrays, Counts, read_row

_FIRST_SUPPORT = 8


@dataclass(frozen=True, eq=False)
class TabularTask:
    """What a `TabularSpec` is told before the first step.

    Attributes:
        states, actions: how many there are.
        allowed: `[s, a]`, which is false throughout a terminal state.
        objective: what the agent maximises.
        horizon: the length of an episode, or 0 where the objective sets none.
        stages: how many values `stage` takes: the horizon, or 1 with none.
        discount: the objective's, which is 1 for average reward and until a terminal state.
    """

    states: int
    actions: int
    allowed: np.ndarray
    objective: Objective
    horizon: int
    stages: int
    discount: float
    _task: Task = field(repr=False)

    @property
    def reward_range(self) -> tuple[float, float]:
        """The lowest and highest mean reward of a step. It is an error if none was given."""
        return self._task.reward_range


def _tabular_task(task: Task) -> TabularTask:
    space, objective = task.space, checked_objective(task.objective)
    horizon, discount, allowed = horizon_of(objective), discount_of(objective), space.allowed.copy()
    return TabularTask(*space.shape, allowed, objective, horizon, max(horizon, 1), discount, task)


class CountArrays(NamedTuple):
    """All the steps so far, as plain arrays. A rule reads them, and must not write to them.

    Attributes:
        visits: `[s, a]`, the times that each action was taken in each state.
        rewards: `[s, a]`, the mean reward, or 0 before the first visit.
        squares: `[s, a]`, the sum of the rewards' squared deviations from that mean.
        transitions: `[s, a, s']`, the times that each state followed. A step that terminated is
            not among them. It is empty if the spec sets `dense = False`.
        support, successors, tallies: the same, for large models. For each k below
            `support[s, a]`, `successors[s, a, k]` followed `tallies[s, a, k]` times. One more
            state, numbered S, stands for terminating.
        allowed: `[s, a]`, which is false throughout a terminal state.
        counts: the compact form that these are read from.
    """

    visits: np.ndarray
    rewards: np.ndarray
    squares: np.ndarray
    transitions: np.ndarray
    support: np.ndarray
    successors: np.ndarray
    tallies: np.ndarray
    allowed: np.ndarray
    counts: Counts


def count_arrays(task: Task, counts: Counts, dense: bool) -> CountArrays:
    """With room for each pair to meet one more outcome."""
    shape = states, actions = task.space.shape
    widest = int(np.bincount(counts.listed()[:, 0], minlength=1).max())
    room = *shape, min(max(2 * widest, _FIRST_SUPPORT), states + 2)
    table = *shape, states if dense else 0
    require_memory(
        "The agent",
        {"its counts": 12 * math.prod(room), "counts.transitions": 8 * math.prod(table)},
        "An agent of your own can set dense = False, and read counts.successors.",
    )
    arrays = CountArrays(
        visits=np.zeros(shape),
        rewards=np.zeros(shape),
        squares=np.zeros(shape),
        transitions=np.zeros(table),
        support=np.zeros(shape, np.int64),
        successors=np.zeros(room, np.uint32),
        tallies=np.zeros(room),
        allowed=task.space.allowed.copy(),
        counts=counts,
    )
    for pair in np.flatnonzero(counts.pairs[:, VISITS]).tolist():
        _read_pair(arrays, *divmod(pair, actions))
    return arrays


@kernel(inline=True)
def _read_pair(arrays: CountArrays, state: int, action: int) -> bool:
    """Bring one pair up to date. Return whether its list of successors is now full."""
    counts, at = arrays.counts, (state, action)
    pair, end = state * counts.actions + action, len(counts.terminal)
    arrays.visits[at] = counts.pairs[pair, VISITS]
    arrays.rewards[at] = counts.pairs[pair, MEAN]
    arrays.squares[at] = counts.pairs[pair, SQUARES]
    successors, tallies = arrays.successors[at], arrays.tallies[at]
    arrays.support[at] = support = read_row(counts.entries, pair, successors, tallies, 0)
    for k in range(support):
        if successors[k] == end or counts.terminal[successors[k]]:
            successors[k] = end
        elif arrays.transitions.size:
            arrays.transitions[state, action, successors[k]] = tallies[k]
    return support == len(successors)


@method_or
def plan(rule: Any, counts: CountArrays, rng: np.random.Generator) -> None:
    """Before the first choice, and before the next one whenever the schedule says so."""


@method_or
def choose(rule: Any, counts: CountArrays, stage: int, state: int, rng: np.random.Generator) -> int:
    """The index of an allowed action. Every rule has this method; the others are optional."""
    raise NotImplementedError


@method_or
def learn(rule: Any, counts: CountArrays, stage: int, transition: Transition) -> None:
    """After each step, which is already among the counts."""


class TabularLearner(ModelLearner):
    """Its `posterior` is `CountArrays`, and its rule chooses each action itself."""

    def act(self, state: int, rng: np.random.Generator) -> int:
        counts, progress = self.posterior, self.progress
        if progress[IS_STALE]:
            plan(self.rule, counts, rng)
            self.schedule.restart()
            progress[IS_STALE] = 0
        action = choose(self.rule, counts, progress[STAGE], state, rng)
        is_index = action == int(action) and 0 <= action < counts.allowed.shape[1]
        if not (is_index and counts.allowed[state, int(action)]):
            raise InputError(
                "The agent's choose returned an action that does not exist, or is not allowed. "
                "po.check_agent finds where."
            )
        return int(action)

    def observe(self, transition: Transition) -> bool:
        counts = self.posterior
        is_full = counts.counts.update(transition)
        is_full |= _read_pair(counts, transition.state, transition.action)
        learn(self.rule, counts, self.progress[STAGE], transition)
        keep_time(self.schedule, self.horizon, self.progress, transition)
        return is_full

    def probabilities(self, state: int, draws: int | None) -> np.ndarray:
        """Each action's share of `draws` choices, each after a new plan if one is due."""
        trial = self._replace(**copy.deepcopy({"rule": self.rule, "schedule": self.schedule}))
        rng, draws = stream(self.steps), draws or 2000
        chosen = [
            trial._replace(progress=self.progress.copy()).act(state, rng) for _ in range(draws)
        ]
        return np.bincount(chosen, minlength=self.posterior.counts.actions) / draws

    def working_state(self) -> Arrays:
        state = super().working_state() | _arrays_in(self.rule, "rule")
        state.pop("policy", None)  # among the rule's arrays, if it has one
        return state


def _arrays_in(part: Any, name: str) -> Arrays:
    if isinstance(part, np.ndarray):
        return {name: part}
    if isinstance(part, np.generic | int | float):
        return {}
    if not isinstance(part, tuple):
        raise InputError("A rule can be saved only if it is a NamedTuple of arrays and numbers.")
    named = zip(getattr(part, "_fields", range(len(part))), part, strict=True)
    return {k: v for key, inner in named for k, v in _arrays_in(inner, f"{name}.{key}").items()}


@dataclass(frozen=True, eq=False, kw_only=True)
class TabularSpec(CountBasedSpec):
    """Subclass this, as a frozen dataclass whose fields are the options, for a compiled agent.

    Its `rule` is a NamedTuple of arrays and numbers, with one to three methods:

    - `choose(self, counts, stage, state, rng)` returns the index of an allowed action.
    - `plan(self, counts, rng)` is called before the first choice, and again as `schedule` says.
    - `learn(self, counts, stage, transition)` is called after each step.

    `counts` is a `CountArrays`, and `stage` is the steps taken in the episode, or 0 with no
    horizon. The options `schedule` and `exploration` come with the class.

    Attributes:
        dense: whether `counts.transitions` is kept. Set it in the class.

    Example:
        >>> from dataclasses import dataclass
        >>> from typing import NamedTuple
        >>> import numpy as np
        >>> import posterity as po
        >>> class UpperBound(NamedTuple):
        ...     scale: float
        ...
        ...     def choose(self, counts, stage, state, rng):
        ...         bonus = self.scale / np.sqrt(counts.visits[state] + 1e-9)
        ...         return np.argmax(counts.rewards[state] + bonus)
        >>> @dataclass(frozen=True, kw_only=True)
        ... class UCB(po.TabularSpec):
        ...     scale: float = 1.0
        ...
        ...     def rule(self, task):
        ...         return UpperBound(self.scale)
        >>> arms = po.MDP([[[1.0], [1.0]]], [[0.2, 0.8]])
        >>> result = po.compare(arms, UCB, po.Horizon(1), steps=1000, runs=1)
        >>> bool(result.regret["UCB"][0] < 5)
        True
    """

    dense: ClassVar[bool] = True

    @abstractmethod
    def rule(self, task: TabularTask) -> Any:
        """A new rule, which shares no array that it writes to with any other."""

    def parts(self, task: Task, counts: Counts, stored: Arrays) -> tuple[CountArrays, Any]:
        """The counts and a new rule, whose methods are checked."""
        rule = self.rule(_tabular_task(task))
        _check_methods(rule)
        return count_arrays(task, counts, self.dense), rule

    def stored(self, estimates: CountArrays) -> Arrays:
        """Nothing, since a rule's arrays are saved as its learner's working state."""
        return {}

    def learned_from(self, task: Task, seen: Trajectories | Arrays | None) -> ModelLearner:
        """A learner that knows some steps, or what a file holds, or nothing yet."""
        learner = TabularLearner(*super().learned_from(task, seen))
        if isinstance(seen, Trajectories) and hasattr(learner.rule, "learn"):
            raise InputError(
                f"{self.name} learns step by step, so it cannot start from a log's counts. Make it "
                "with po.agent, and let it observe the steps in order."
            )
        return learner

    def _service_greedy(self, learner: ModelLearner, task: Task) -> ModelLearner:
        counts = learner.posterior.counts.with_room()
        return learner._replace(posterior=count_arrays(task, counts, self.dense))


def _check_methods(rule: Any) -> None:
    if rule is None or isinstance(rule, type):
        raise InputError(f"The method rule must return a new rule, such as Rule(q), not {rule}.")
    kind = type(rule)
    for expected in (choose, plan, learn):
        name, (_, *arguments) = expected.__name__, inspect.signature(expected).parameters
        method = getattr(rule, name, None)
        if method is None and expected is not choose:
            continue
        given = list(inspect.signature(method).parameters) if callable(method) else []
        is_shuffled = given != arguments and sorted(given) == sorted(arguments)
        if len(given) != len(arguments) or is_shuffled:
            raise InputError(
                f"{kind.__name__} needs {name} to be the method "
                f"{name}(self, {', '.join(arguments)})."
            )
    # Such an agent would run, and learn nothing.
    for name in () if hasattr(rule, "learn") else ("observe", "update"):
        if callable(getattr(rule, name, None)) and not is_called_within(kind, name):
            raise InputError(
                f"Nothing calls {kind.__name__}.{name}. To learn from each step, write the "
                "method learn(self, counts, stage, transition)."
            )
