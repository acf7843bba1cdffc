"""Swept options: those in which agents of one algorithm, or environments of one name, differ."""

import contextlib
import dataclasses
import inspect
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from posterity.agents.lineup import FIXED, Lineup
from posterity.agents.plain import PlainAgent
from posterity.agents.spec import AgentSpec

Value: TypeAlias = bool | int | float | str | None

VERSUS = " vs "  # between the agents of a game's players

# The results' own columns, which an option must not take.
_COLUMN = re.compile(
    r"(regret|reward|cost|exploitability)(_se|_median|_from_start.*|_\d.*)?"
    r"|environment|agent|run|runs|step|measure|minus|mean|se|low|high|iqm|p|p_adjusted|differs"
    r"|learned|median|threshold"
)


class Variant(NamedTuple):
    """An agent or an environment, as one of a `family` that differ in their `options`."""

    family: str
    options: dict[str, Value]


class Sweep(NamedTuple):
    """The swept options of one comparison. None is the value of one that does not apply."""

    environment: Variant
    agents: list[Variant]


def sweeps(environments: list[Variant], agents: list[Variant]) -> list[Sweep]:
    """For each environment, with every option dropped that no family varies."""
    environments = _swept(environments, "environment", ())
    agents = _swept(agents, "agent", environments[0].options)
    return [Sweep(environment, agents) for environment in environments]


def _swept(variants: list[Variant], kind: str, taken: Collection[str]) -> list[Variant]:
    keys = dict.fromkeys(key for own in varied(variants).values() for key in own)
    columns = {f"{kind}_{k}" if k in taken or _COLUMN.fullmatch(k) else k: k for k in keys}
    return [
        Variant(family, {column: options.get(key) for column, key in columns.items()})
        for family, options in variants
    ]


def varied(variants: Iterable[Variant]) -> dict[str, list[str]]:
    """By family, the options that take more than one value in it."""
    families = defaultdict(list)
    for family, options in variants:
        families[family].append(options)
    return {
        family: [
            key
            for key in dict.fromkeys(key for options in members for key in options)
            if len({options.get(key) for options in members}) > 1
        ]
        for family, members in families.items()
    }


def agent_variant(agent: AgentSpec | Lineup, written: Mapping[str, Any] = {}) -> Variant:
    """With the defaults of its options. `written` ones are as an experiment's file has them."""
    if isinstance(agent, Lineup):
        return _lineup_variant(agent, written)
    fields = (field.name for field in dataclasses.fields(agent) if field.init)
    options = {name: getattr(agent, name) for name in fields}
    if isinstance(agent, PlainAgent):
        make = options.pop("make")
        options |= _defaults(make)
    return variant("default" if agent.is_default else agent.name, options | dict(written))


def _lineup_variant(lineup: Lineup, written: Mapping[str, Any]) -> Variant:
    """The first player's options keep their names, and another's end in that player's number."""
    first, *others = (
        Variant(FIXED, {}) if own is None else agent_variant(own, {} if player else written)
        for player, own in enumerate(lineup.agents)
    )
    if len(set(lineup.agents)) == 1:
        return first
    theirs = {f"{k}_{at}": v for at, own in enumerate(others, 1) for k, v in own.options.items()}
    return Variant(VERSUS.join(own.family for own in (first, *others)), first.options | theirs)


def variant(
    family: str, options: Mapping[str, Any], make: Callable[..., Any] | None = None
) -> Variant:
    """`make` is the function that takes the options, whose defaults stand for missing ones."""
    defaults = {} if make is None else _defaults(make)
    defaults.pop("seed", None)  # where none is given, each run has its own
    return Variant(
        family, {key: _value(given) for key, given in (defaults | dict(options)).items()}
    )


def _defaults(make: Callable[..., Any]) -> dict[str, Any]:
    with contextlib.suppress(TypeError, ValueError):  # some callables have no signature
        parameters = inspect.signature(make).parameters.values()
        named = {one.name: one.default for one in parameters if one.default is not one.empty}
        return named | getattr(make, "keywords", {})
    return {}


def _value(given: Any) -> Value:
    """As a table's cell can hold it, and JSON too."""
    given = given.item() if isinstance(given, np.generic) else given
    is_finite = isinstance(given, float) and math.isfinite(given)
    if is_finite or isinstance(given, bool | int | str | None):
        return given
    text = getattr(given, "__name__", None) or re.sub(r" at 0x\w+", "", repr(given))
    return textwrap.shorten(text, 200)


def with_options(name: str, options: Mapping[str, Any]) -> str:
    """The name:key=value form. Where each player has an agent, they are the first one's."""
    name, versus, others = name.partition(VERSUS)
    listed = ",".join(f"{key}={value}" for key, value in options.items())
    first = f"{name}{',' if '=' in name else ':'}{listed}" if options else name
    return first + versus + others
