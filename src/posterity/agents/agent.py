"""An agent that is stepped by hand, in the user's own labels, and kept in a file."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from posterity._core.errors import InputError, whole_number
from posterity._core.randomness import generator
from posterity._core.types import Action, Label, LabelSet, Seed, State
from posterity._core.users_code import is_users
from posterity.agents.exploration import greedy_part
from posterity.agents.learner import IS_STALE, STAGE, ModelLearner
from posterity.agents.registry import AGENTS, from_format_1, recipe, spec_for
from posterity.agents.spec import AgentSpec, ModelBasedSpec
from posterity.io.archive import read_archive, write_archive
from posterity.io.files import PathLike
from posterity.io.specification import decode_options, decode_task, encode_options, encode_task
from posterity.mdp.columns import ColumnSpace, StateSet
from posterity.mdp.continuous import Terminal
from posterity.mdp.labels import as_list
from posterity.mdp.objectives import Objective, checked_objective
from posterity.mdp.task import Task, checked_ranges, state_space
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.counts import Arrays, without_stored
from posterity.posteriors.posterior import Posterior, Prior
from posterity.posteriors.rewards import Rewards

VERSION = 2
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "SFC64", "Philox", "MT19937")


class Agent:
    """Made by `agent` or `load_agent`. It runs the very methods that `compare` compiles.

    With continuous states, each method takes one state or a row for each subject of a cohort. In a
    game, the agent plays every part: an action and a reward have an entry for each player.

    Attributes:
        spec: its name and options.
        task: what it was told: the states and actions, the objective and the range of rewards.
        rng: the Generator behind its choices.
    """

    learner: Any

    def __init__(
        self, spec: AgentSpec, task: Task[Any], rng: Seed, seen: Trajectories | Arrays | None = None
    ) -> None:
        self.task, self.rng, self._space = task, generator(rng), task.space
        self._adopt(spec, None if seen is None else _model_based(spec).learned_from(task, seen))

    def act(self, state: State) -> Any:
        """Choose an action or, for a cohort, an array of them."""
        space = self._space
        return space.decode_action(self.learner.act(space.encode_choice(state), self.rng), state)

    def observe(
        self,
        state: State,
        action: Action,
        reward: ArrayLike,
        next_state: State,
        terminated: ArrayLike = False,
        truncated: ArrayLike = False,
    ) -> None:
        """Learn from the action really played. On an error, nothing is learned.

        `terminated` says that no reward can follow; `truncated`, only that we stopped looking.
        Either ends the episode, as does reaching the horizon. For a cohort, one call is one step,
        and ends the episode if every subject has a flag.
        """
        step = self._space.encode_step(state, action, reward, next_state, terminated, truncated)
        if self._check is not None:
            self._check(step)
        if self.learner.observe(step):
            self.learner = self.spec.service(self.learner, self.task)

    def probabilities(self, state: State, draws: int | None = None) -> dict[Any, Any]:
        """The probability that `act(state)` now returns each action. Asking changes nothing.

        It is exact while a plan is in force. When a new one is due, it is estimated from `draws`
        plans, with a standard error of at most 0.5/√`draws`. By default there are 2,000; with
        continuous states 500, and in a game 200.
        """
        _model_based(self.spec)
        space, draws = self._space, None if draws is None else whole_number("draws", draws)
        found = self.learner.probabilities(space.encode_choice(state), draws).astype(float)
        is_cohort = isinstance(space, ColumnSpace) and not space.is_one_state(state)
        by_action = found.T if is_cohort else found.ravel().tolist()
        return dict(zip(space.actions, by_action, strict=True))

    @property
    def posterior(self) -> Posterior:
        """A copy of what the agent believes now."""
        if (posterior := self.spec.posterior(self.task, self.learner)) is None:
            raise InputError(
                f"{self.spec.name} keeps no posterior. For one, use an agent that samples, such as "
                "weak-prior-psrl."
            )
        return posterior

    def replace_prior(self, prior: Prior | str | None, *, rewards: Rewards = None) -> None:
        """Apply another prior to all the data so far, and plan again. `rewards` may change too."""
        seen, before = without_stored(self.posterior.to_arrays()), greedy_part(self.learner)
        options = {key: given for key, given in self.spec.options.items() if key != "concentration"}
        options |= {"prior": prior} | ({} if rewards is None else {"rewards": rewards})
        spec = _model_based(recipe(self.spec.name, **options))
        try:
            learner = spec.learned_from(self.task, seen)
        except KeyError:  # such as each player's rewards, where the old prior knew them
            raise InputError(
                "The new prior learns from parts of the data that the old one did not keep. Make a "
                "new agent, and let it observe the steps again."
            ) from None
        learner.progress[:] = before.progress
        learner.progress[IS_STALE] = 1
        self._adopt(spec, learner._replace(schedule=before.schedule))

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write what it has learned, and all that it needs to go on.

        It resumes exactly as if there had been no break, but that in a game it begins a new plan.
        It replaces only a saved agent, unless `force` is true.
        """
        learner = greedy_part(self.learner)
        arrays = _model_based(self.spec).to_arrays(self.task, learner) | learner.working_state()
        options = self.spec.options
        if is_own := is_users(type(self.spec)):
            options = {
                key.name: getattr(self.spec, key.name) for key in fields(self.spec) if key.init
            }
        elif self.spec.name not in AGENTS:
            raise InputError(
                f"{self.spec.name} cannot be saved, because it has no name that load_agent could "
                "make it from."
            )
        document = {
            "name": self.spec.name,
            "is_own": is_own,
            "options": encode_options(options, arrays),
            "task": encode_task(self.task, arrays),
            "rng": encode_options(dict(self.rng.bit_generator.state), arrays, "rng"),
        }
        write_archive(path, "agent", VERSION, document, arrays, force=force)

    def _adopt(self, spec: AgentSpec, greedy: ModelLearner | None) -> None:
        self.spec, prior = spec, spec.posterior(self.task)
        self._check = None if prior is None or prior.explains_anything else prior.check_step
        self.learner = spec.exploring(greedy or spec.greedy_learner(self.task, self.rng), self.task)

    def __repr__(self) -> str:
        return f"Agent({self.spec.name}, {self._space}, {self.task.objective})"


def _model_based(spec: AgentSpec) -> ModelBasedSpec:
    if not isinstance(spec, ModelBasedSpec):
        raise InputError(
            f"{spec.name} can only act and observe. This needs a model-based agent, such as psrl."
        )
    return spec


def agent(
    name: str | AgentSpec | Callable[..., object] = "default",
    *,
    states: StateSet,
    actions: LabelSet | Mapping[Any, LabelSet],
    objective: Objective,
    reward_range: ArrayLike | None = None,
    terminal: Terminal | Label | ArrayLike = (),
    allowed: ArrayLike | None = None,
    players: LabelSet | None = None,
    rng: Seed = None,
    **options: Any,
) -> Agent:
    """Make a learning agent.

    Args:
        name: an agent's name, perhaps with options as `name:key=value`, a `recipe`, or your class.
            The default is hierarchical-ucb; with continuous states psrl, and in a game epsilon-ts.
        states, actions: counts, lists of labels, or discrete Gymnasium spaces. For continuous
            states, give `Variables` or a Box.
        objective: what the agent maximises.
        reward_range: the lowest and highest mean reward of a step.
        terminal, allowed: as for `MDP` or `ContinuousMDP`, where they are known.
        players: for a game, as for `Posterior`.
        rng: a seed or a NumPy Generator.
        options: the named agent's options.

    Returns:
        An `Agent`, to step with `act` and `observe`.

    Example:
        >>> import posterity as po
        >>> task = {"objective": po.Horizon(1), "reward_range": (0, 1)}
        >>> learner = po.agent("psrl", states=1, actions=["a", "b"], rng=0, **task)
        >>> for _ in range(200):
        ...     action = learner.act(0)
        ...     learner.observe(0, action, float(action == "b"), 0)
        >>> learner.probabilities(0)["b"] > 0.9
        True

    References:
        Osband, Russo and Van Roy (2013); Li and Laber (2019), Algorithm 1.
    """
    objective = checked_objective(objective)
    space = state_space(states, actions, terminal, allowed, players)
    if callable(name):
        name, options = recipe(name, **options), {}
    ends: Any = terminal if isinstance(space, ColumnSpace) and as_list(terminal) else None
    if ends is not None and (not isinstance(name, AgentSpec) or name.name in AGENTS):
        options["terminal"] = ends  # a file holds no code, so `load_agent` must ask for it again
    task = Task(space, objective, checked_ranges(reward_range, space), terminal=ends)
    return Agent(spec_for(name, space, **options), task, rng)


def load_agent(path: PathLike, agent: type[AgentSpec] | None = None, **options: Any) -> Agent:
    """Resume an agent that `Agent.save` wrote.

    Args:
        path: the file.
        agent: the class, if the agent is of your own.
        options: code is never stored, so give again any of the agent's options that held some.
    """
    version, document, arrays = read_archive(path, "agent", VERSION)
    try:
        task = decode_task(document["task"], arrays)
        name, is_own = document["name"], document.get("is_own")
        if is_own and getattr(agent, "__name__", None) != name:
            raise InputError(f"A file holds no code, so give the agent's class: agent={name}.")
        options = decode_options(document["options"], arrays, options)
        spec = recipe(agent if agent and is_own else name, **options)
        if version == 1:
            spec, arrays["can_end"] = (
                from_format_1(spec),
                np.asarray(document.get("can_end", False)),
            )
        resumed = Agent(spec, task, _generator(decode_options(document["rng"], arrays, {})), arrays)
        learner = greedy_part(resumed.learner)
        for part, array in learner.working_state().items():
            array[...] = arrays[part].reshape(array.shape)
        _check_plan(learner, task)
        resumed._adopt(spec, learner)
        return resumed
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise InputError(f"{path} is damaged: its parts do not fit ({error!r}).") from None


def _check_plan(learner: ModelLearner, task: Task[Any]) -> None:
    """Compiled code checks no bounds."""
    fits = 0 <= learner.progress[STAGE] < max(learner.horizon, 1)
    if (policy := learner.working_state().get("policy")) is not None:
        stages, states = np.nonzero(policy > 0)
        allowed = task.space.with_end.allowed[states, policy[stages, states]]
        fits = fits and allowed.all() and policy.min() >= -1
    if not fits:
        raise ValueError("the plan is not one for this task")


def _generator(state: dict[str, Any]) -> np.random.Generator:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise ValueError("the random generator is not one of NumPy's")
    bit_generator = getattr(np.random, state["bit_generator"])()
    bit_generator.state = state
    return np.random.Generator(bit_generator)
