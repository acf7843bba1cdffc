"""Agents by name."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from posterity._core.errors import InputError, one_of
from posterity._core.options import call_with_options, parse_options, split_names
from posterity.agents.baselines.dirichlet import OPSRL, BayesUCBVI
from posterity.agents.baselines.imed_rl import IMEDRL
from posterity.agents.baselines.kl_ucrl import KLUCRL
from posterity.agents.baselines.q_learning import OptimisticQ, QLearning
from posterity.agents.baselines.reference import Oracle, Random
from posterity.agents.baselines.rlsvi import RLSVI
from posterity.agents.baselines.ucbvi import UCBVI
from posterity.agents.baselines.ucrl3 import UCRL3
from posterity.agents.hierarchical_ucb import HierarchicalUCB
from posterity.agents.plain import PlainAgent
from posterity.agents.pooled_ucb import PooledUCB
from posterity.agents.sampling import PosteriorSampling, WeakPriorSampling
from posterity.agents.spec import AgentSpec
from posterity.agents.ucrl2 import UCRL2
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.spaces import GameSpace, StateSpace

AGENTS: dict[str, Callable[..., AgentSpec]] = {
    "psrl": PosteriorSampling,
    "hierarchical-ucb": HierarchicalUCB,
    "pooled-ucb": PooledUCB,
    "weak-prior-psrl": WeakPriorSampling,
    "ucrl2": UCRL2,
    "epsilon-ts": partial(PosteriorSampling, schedule="step", exploration=0.05),
    "tsmdp": partial(PosteriorSampling, schedule="return"),
    "tsde": partial(PosteriorSampling, schedule="dynamic"),
    "ds-psrl": partial(PosteriorSampling, schedule="powers-of-two"),
    "ucbvi": UCBVI,
    "bayes-ucbvi": BayesUCBVI,
    "opsrl": OPSRL,
    "rlsvi": RLSVI,
    "optimistic-q": OptimisticQ,
    "q-learning": QLearning,
    "ucrl3": UCRL3,
    "kl-ucrl": KLUCRL,
    "imed-rl": IMEDRL,
    "random": Random,
    "oracle": Oracle,
}
DEFAULT = "hierarchical-ucb"
SAMPLING_DEFAULT = "weak-prior-psrl"
_CONTINUOUS_DEFAULT = "psrl"  # continuous states have no visits to count
_GAME_DEFAULT = "epsilon-ts"
_SAMPLING_OPTIONS = ("prior", "rewards", "terminal", "planner")


def recipe(name: str | Callable[..., object] = "default", **options: Any) -> AgentSpec:
    """Describe an agent by its name and options, for `compare`, `play` or `agent`.

    Args:
        name: an agent's name, perhaps with options as `name:key=value`; or your own class, which
            is a `TabularSpec`, or plain Python with `act` and `observe`.
        options: that agent's options.

    Returns:
        A frozen, checked specification that fits any task.

    Example:
        >>> import posterity as po
        >>> po.recipe("psrl:rewards=beta", exploration=0.1).options
        {'rewards': 'beta', 'exploration': 0.1}
    """
    if callable(name):
        return _users_recipe(name, options)
    if not isinstance(name, str):
        raise InputError(f"An agent is given by its name or its class, not as {name!r}.")
    name, written = parse_options(name)
    is_default, options = name.lower() == "default", written | options
    name = one_of("agent", name, {known: known for known in AGENTS} | {"default": DEFAULT})
    if is_default and (given := [key for key in _SAMPLING_OPTIONS if key in options]):
        if not PosteriorSampling(**{key: options[key] for key in given}).is_for_continuous_states:
            raise InputError(
                f"With finite states the default agent is {DEFAULT}, which takes no {given[0]}. "
                f"Name one that does, such as {SAMPLING_DEFAULT} or psrl."
            )
        name = _CONTINUOUS_DEFAULT
    spec = call_with_options(name, AGENTS[name], options)
    for field, value in {"name": name, "options": options, "is_default": is_default}.items():
        object.__setattr__(spec, field, value)
    return spec


def _users_recipe(make: Any, options: dict[str, Any]) -> AgentSpec:
    if isinstance(make, partial) and not make.args:
        make, options = make.func, make.keywords | options
    if isinstance(make, type) and issubclass(make, AgentSpec):
        spec = call_with_options(make.__name__, _complete(make), options)
    elif hasattr(make, "choose") and not hasattr(make, "act"):
        raise InputError(
            f"{make.__name__} is a rule for choosing actions, and not a whole agent. Give the "
            "TabularSpec that makes it."
        )
    else:
        spec = PlainAgent.of(make, options)
    object.__setattr__(spec, "options", options)
    return spec


def _complete(cls: type[AgentSpec]) -> type[AgentSpec]:
    """Refuse a class that lacks a method, or whose options would be ignored."""
    if missing := sorted(cls.__abstractmethods__):
        raise InputError(f"{cls.__name__} needs the method {missing[0]}.")
    if "__dataclass_fields__" not in vars(cls) and inspect.get_annotations(cls):
        raise InputError(
            f"Put @dataclass(frozen=True, kw_only=True) above class {cls.__name__}, to make its "
            "fields options."
        )
    return cls


def spec_for(
    agent: str | AgentSpec | Callable[..., object], space: StateSpace, **options: Any
) -> AgentSpec:
    """From a name or a specification, and more options. The default depends on the `space`."""
    default = _other_default(space)
    if isinstance(agent, AgentSpec):
        if not (options or (agent.is_default and default)):
            return agent
        if agent.name not in AGENTS:
            option = next(iter(options))
            raise InputError(f"Give options to the agent itself, as {agent.name}({option}=...).")
        options, agent = agent.options | options, "default" if agent.is_default else agent.name
    if isinstance(agent, str) and default:
        name, written = parse_options(agent)
        if name.lower() == "default":
            return recipe(default, **written | options)
    return recipe(agent, **options)


def _other_default(space: StateSpace) -> str | None:
    """The default agent, where `DEFAULT` cannot act."""
    if isinstance(space, ColumnSpace):
        return _CONTINUOUS_DEFAULT
    return _GAME_DEFAULT if isinstance(space, GameSpace) else None


def from_format_1(spec: AgentSpec) -> AgentSpec:
    """The agent that a file of format 1 means. Its default was pooled-ucb; its draws, exact."""
    if spec.is_default and spec.name == DEFAULT:
        return recipe("pooled-ucb", **spec.options)
    if isinstance(spec, PosteriorSampling) and spec.name in AGENTS:
        return recipe(spec.name, **{"exact": True} | spec.options)
    return spec


def agent_specs(agents: Any) -> dict[str, AgentSpec]:
    """From one agent, a list, or a dict by name."""
    return {name: as_spec(agent) for name, agent in by_name(agents, _label).items()}


def by_name(agents: Any, label: Callable[[Any], str]) -> dict[str, Any]:
    """`label` names those that are not given in a dict."""
    if isinstance(agents, str):
        agents = split_names(agents)
    elif not isinstance(agents, Iterable):
        agents = [agents]
    listed = agents.items() if isinstance(agents, Mapping) else [(label(a), a) for a in agents]
    named: dict[str, Any] = {}
    for name, agent in listed:
        if str(name) in named:
            raise InputError(f"Two agents are named {name!r}. Drop one, or name them in a dict.")
        named[str(name)] = agent
    if not named:
        raise InputError("Name at least one agent.")
    return named


def as_spec(agent: Any) -> AgentSpec:
    """From a name, a specification, or the maker of a user's own agent."""
    if isinstance(agent, str):
        return recipe(agent)
    if isinstance(agent, AgentSpec):
        return agent
    if callable(agent):
        return recipe(agent)
    if isinstance(agent, list | tuple):
        raise InputError("An agent for each player needs a game. Give each agent on its own.")
    remedy = "its name or recipe" if hasattr(agent, "spec") else "its class, or a function"
    raise InputError(f"Each run needs a new agent, so in place of {agent!r} give {remedy}.")


def _label(agent: Any) -> str:
    if isinstance(agent, str):
        return agent.strip()
    spec = as_spec(agent)
    return "default" if spec.is_default else spec.name
