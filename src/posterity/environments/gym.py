"""To and from Gymnasium."""

import contextlib
import copy
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle

from posterity._core.errors import InputError
from posterity.environments.stepping import model_environment
from posterity.mdp.columns import LARGEST
from posterity.mdp.continuous import Simulator
from posterity.mdp.finite import MDP, Outcomes, checked_model, mdp_from_outcomes
from posterity.mdp.game import Game
from posterity.mdp.labels import Labels
from posterity.mdp.objectives import Objective, horizon_of

_RESET_FIRST = "Call reset() before the first step of an episode."
_HARMLESS_WRAPPERS = (
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.TimeLimit,
)


class ModelEnv(gymnasium.Env[int, int]):
    """An MDP as a Gymnasium environment, whose observations and actions are indices."""

    def __init__(self, mdp: MDP, objective: Objective | None = None) -> None:
        self.mdp = mdp
        self._environment = model_environment(mdp, objective or mdp.objective)
        self._needs_reset = True
        self.observation_space: Any = spaces.Discrete(len(mdp.states))
        self.action_space: Any = spaces.Discrete(len(mdp.actions))
        self._actions = Labels("action", len(mdp.actions))
        self.spec = _spec(partial(ModelEnv, mdp, objective))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._environment.begin_episode(self.np_random)
        self._needs_reset = False
        return self._observation()

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if self._needs_reset:
            raise gymnasium.error.ResetNeeded(_RESET_FIRST)
        state, action = self._environment.current_state(), self._actions.find(action)
        if not self.mdp.allowed[state, action]:
            pair = self.mdp.space.name_pair(state * len(self._actions) + action)
            raise InputError(
                f"Not allowed: {pair}. info['action_mask'] shows the actions that are allowed."
            )
        step = self._environment.take(action, self.np_random)
        self._needs_reset = step.terminated or step.truncated
        state, info = self._observation()
        return state, float(step.reward), bool(step.terminated), bool(step.truncated), info

    def _observation(self) -> tuple[int, dict[str, Any]]:
        state = int(self._environment.current_state())
        return state, {"action_mask": self.mdp.allowed[state].astype(np.int8)}


class SimulatorEnv(gymnasium.Env[np.ndarray, int]):
    """One subject of a continuous model. Observations are states, and actions are indices."""

    def __init__(self, model: Simulator, objective: Objective | None = None) -> None:
        objective, space = objective or getattr(model, "objective", None), model.space
        self._model, self._horizon = model, horizon_of(objective) if objective else 0
        self._states: np.ndarray | None = None
        lags, codes = space.variables.lags, [[space.codes.min()], [space.codes.max()]]
        bounds = np.hstack([space.bounds] * (lags + 1) + [np.array(codes)] * lags)
        low, high = np.where(np.abs(bounds) < LARGEST, bounds, [[-np.inf], [np.inf]])
        self.observation_space: Any = spaces.Box(low, high, dtype=np.float64)
        self.action_space: Any = spaces.Discrete(len(space.actions))
        self._actions = Labels("action", len(space.actions))
        self.spec = _spec(partial(SimulatorEnv, model, objective))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._states, self._stage = self._model.first_states(1, self.np_random), 0
        return self._states[0].copy(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._states is None:
            raise gymnasium.error.ResetNeeded(_RESET_FIRST)
        actions = np.array([self._actions.find(action)])
        step, self._stage = self._model.step(self._states, actions, self.np_random), self._stage + 1
        ends, is_cut = bool(step.terminated[0]), self._stage == self._horizon
        self._states = None if ends or is_cut else step.next_states
        return step.next_states[0].copy(), float(step.rewards[0]), ends, is_cut, {}


def _spec(make: Callable[[], gymnasium.Env[Any, Any]]) -> EnvSpec:
    return EnvSpec("posterity/Model-v0", entry_point=lambda **_: make(), order_enforce=False)


def to_gymnasium(
    mdp: MDP | Simulator, objective: Objective | None = None
) -> gymnasium.Env[Any, int]:
    """Step a model through Gymnasium's interface.

    Args:
        mdp: the model. Observations and actions are the indices of its states and actions. With
            continuous states, an observation is a state as an array.
        objective: a horizon truncates each episode. By default, the model's own objective.

    Returns:
        A Gymnasium environment. With finite states, `info["action_mask"]` marks allowed actions.

    Example:
        >>> import posterity as po
        >>> state, info = po.to_gymnasium(po.riverswim()).reset(seed=0)
        >>> state, info["action_mask"].tolist()
        (0, [1, 1])
    """
    if isinstance(mdp, Game):
        raise InputError("Gymnasium has one player. Use play, or game.mdp() for joint actions.")
    if isinstance(mdp, Simulator):
        return SimulatorEnv(mdp, objective)
    return ModelEnv(checked_model(mdp), objective)


def make_env(name: str, **options: Any) -> gymnasium.Env[Any, Any]:
    try:
        return gymnasium.make(name, **options)
    except (gymnasium.error.Error, ImportError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"Gymnasium could not make {name!r}: {error}") from None


class EnvCopier:
    """Makes copies of an environment as it now is, here or on a cluster.

    An `EzPickle` environment copies itself by calling its constructor again, which would undo any
    later change. So its attributes are copied too, unless it is known to be as it was made.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], *, is_unchanged: bool = False) -> None:
        self.env = env
        is_remade = isinstance(env.unwrapped, EzPickle) and not is_unchanged
        self._attributes = vars(env.unwrapped) if is_remade else {}

    @classmethod
    def owning(cls, env: gymnasium.Env[Any, Any]) -> "EnvCopier":
        """For one that was just made from an id. It is closed when it is no longer needed."""
        copier = cls(env, is_unchanged=True)
        weakref.finalize(copier, env.close)
        return copier

    def __call__(self) -> gymnasium.Env[Any, Any]:
        try:
            env, attributes = copy.deepcopy((self.env, self._attributes))
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"Each run needs its own environment, and {self.env} cannot be copied ({error}). "
                "Give its id, or a function that makes it."
            ) from None
        vars(env.unwrapped).update(attributes)
        return env


def checked_env(env: Any) -> gymnasium.Env[Any, Any]:
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"Expected an MDP or a Gymnasium environment, not {type(env).__name__}.")
    return env


def has_model(env: Any) -> bool:
    """Whether the environment's own table of outcomes describes what its steps do."""
    while isinstance(env, _HARMLESS_WRAPPERS):
        env = env.env
    if isinstance(env, ModelEnv):
        return True
    return (
        not isinstance(env, gymnasium.Wrapper)
        and isinstance(getattr(env, "P", None), dict)
        and hasattr(env, "initial_state_distrib")
        and not getattr(env, "fickle_passenger", False)  # Taxi does this outside its table
        and not _overrides_its_table(type(env))
    )


def _overrides_its_table(kind: Any) -> bool:
    """A subclass of a toy-text environment inherits the table, whatever its own methods do."""
    return any(
        base.__module__.startswith("gymnasium.envs.toy_text")
        and (base.step, base.reset) != (kind.step, kind.reset)
        for base in kind.__mro__
    )


def from_gymnasium(env: str | gymnasium.Env[Any, Any], **options: Any) -> MDP:
    """Read the model of a toy-text environment, such as FrozenLake, from its table of outcomes.

    Args:
        env: the environment, or its id.
        options: for `gymnasium.make`, with an id.

    Returns:
        The model, with the environment's time limit. An action that its `action_mask` forbids is
        not allowed, unless the mask, like Taxi's, only marks actions that do nothing at a cost.

    Example:
        >>> import posterity as po
        >>> lake = po.from_gymnasium("FrozenLake-v1", map_name="8x8")
        >>> len(lake.states), lake.time_limit
        (64, 100)
    """
    if isinstance(env, str):
        with contextlib.closing(make_env(env, **options)) as made:
            return from_gymnasium(made)
    if options:
        raise InputError(
            f"The option {next(iter(options))} cannot change an environment that is already made. "
            "Give it to gymnasium.make, or give the environment's id here."
        )
    if not has_model(checked_env(env)):
        raise InputError(
            f"{env} has no table of transitions, or a wrapper, subclass or option changes what "
            "the table says. So its model is unknown. Agents can still be compared on it, by "
            "reward."
        )
    core: Any = env.unwrapped
    if isinstance(core, ModelEnv):
        return _cut_short(core.mdp, time_limit(env))
    states, actions = Labels("state", core.observation_space), Labels("action", core.action_space)
    listed = [
        (states.find(state), actions.find(action), states.find(successor), chance, reward, ends)
        for state, by_action in _allowed_outcomes(core).items()
        for action, outcomes in by_action.items()
        for chance, successor, reward, ends in outcomes
    ]
    types = (int, int, int, float, float, bool)
    columns: Any = map(np.array, zip(*listed, strict=True), types)
    return mdp_from_outcomes(
        Outcomes(*columns), states, actions, core.initial_state_distrib, time_limit=time_limit(env)
    )


def _allowed_outcomes(core: Any) -> dict[Any, dict[Any, Any]]:
    """The table `P`, without the actions that `action_mask(state)` forbids."""
    if not callable(getattr(core, "action_mask", None)):
        return core.P
    allowed, matters = {}, False
    for state, by_action in core.P.items():
        mask, first = core.action_mask(state), core.action_space.start
        allowed[state] = {a: outcomes for a, outcomes in by_action.items() if mask[a - first]}
        for action in by_action.keys() - allowed[state].keys():
            matters |= any(
                successor != state or reward >= 0 or ends
                for _, successor, reward, ends in by_action[action]
            )
    return allowed if matters else core.P


def _cut_short(mdp: MDP, limit: int | None) -> MDP:
    if limit is None:
        return mdp
    limited = copy.copy(mdp)
    limited.time_limit = min(limit, mdp.time_limit or limit)
    return limited


def time_limit(env: Any) -> int | None:
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, wrappers.TimeLimit):
            limits.append(env._max_episode_steps)  # its spec is None unless made by id
        env = env.env
    return min(limits, default=None)
