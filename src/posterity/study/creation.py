"""Checking a new study's settings, and fixing each of them for good."""

import dataclasses
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from posterity._core.errors import InputError, probability, whole_number
from posterity._core.options import call_with_options
from posterity.agents.exploration import Exploration
from posterity.agents.registry import SAMPLING_DEFAULT, recipe
from posterity.agents.spec import AgentSpec
from posterity.io.logs.labels import key_of, text_of
from posterity.io.specification import CODE, encode_options
from posterity.mdp.columns import ColumnSpace, is_continuous
from posterity.mdp.labels import Labels, as_list
from posterity.mdp.objectives import checked_objective, horizon_of
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.task import Task, checked_range
from posterity.posteriors.counts import Counts, counts_to_arrays, no_counts
from posterity.posteriors.rewards import ANY_REWARD
from posterity.posteriors.tabular import TabularPosterior
from posterity.study.continuous import linear
from posterity.study.design import Design
from posterity.study.states import find_label
from posterity.study.store import Arrays

MIN_DRAWS, MAX_DRAWS = 500, 100_000
MAX_CELLS = 2_000_000  # of the table of probabilities
_ROUNDING = 1e-12


def new_design(settings: dict[str, Any]) -> Design:
    """From the arguments of `Study.create`."""
    objective, seed = checked_objective(settings["objective"]), settings["seed"]
    if callable(settings["exploration"]):
        raise InputError("A study stores no code. Give exploration as a number, or as in t^-0.25.")
    Exploration.of(settings["exploration"])
    document: dict[str, Any] = {
        "objective": {type(objective).__name__: dataclasses.asdict(objective)},
        "reward_range": checked_range(settings["reward_range"]),
        "exploration": np.array(settings["exploration"]).item(),
        "update_every": _update_rule(settings["update_every"]),
        "draws": whole_number("draws", settings["draws"], MIN_DRAWS, MAX_DRAWS),
        "seed": str(secrets.randbits(128) if seed is None else whole_number("seed", seed, least=0)),
    }
    actions = _exportable(Labels("action", settings["actions"]))
    document["actions"] = list(actions)
    for name, otherwise in (("floor", 0.0), ("ceiling", 1.0)):
        document[name] = _by_action(name, settings[name], actions, otherwise)
    design = Design(document, {})
    add_model = _add_linear_model if is_continuous(settings["states"]) else _add_finite_model
    add_model(design, settings, actions)
    return design


def _update_rule(rule: Any) -> str | int:
    if isinstance(rule, str) and rule not in ("auto", "manual"):
        raise InputError(f"update_every is auto, manual or a number of outcomes, not {rule!r}.")
    return rule if isinstance(rule, str) else whole_number("update_every", rule)


def _recipe(agent: str | AgentSpec, options: dict[str, Any]) -> AgentSpec:
    if isinstance(agent, AgentSpec):
        return _recipe(agent.name, agent.options | options)
    chosen = recipe(agent, **options)
    if own := {"schedule", "exploration"} & set(chosen.options):
        raise InputError(
            f"Leave out the agent's {min(own)}: a study has its own exploration and update_every."
        )
    return chosen


def _specification(chosen: AgentSpec, arrays: Arrays, **resolved: Any) -> dict[str, Any]:
    """Defaults are written out, so that a release with other defaults changes no study."""
    encoded = encode_options(chosen.options, arrays)
    if code := [name for name, value in encoded.items() if value == CODE]:
        raise InputError(f"A study stores no code, but the agent's {code[0]} holds some.")
    encoded |= {
        name: value for name, value in encode_options(resolved, arrays).items() if value != CODE
    }
    encoded.pop("concentration", None)  # it is in the prior
    return {"name": chosen.name, "options": encoded}


def _exportable(labels: Labels) -> Labels:
    """Each must come back from an export as itself."""
    seen: dict[Any, Any] = {}
    for label in labels:
        parts = label if isinstance(label, tuple) else [label]
        if not all(isinstance(p, str | int | float) and p == p and str(p).strip() for p in parts):
            raise InputError(f"Label each {labels.kind} by text or a number, not by {label!r}.")
        if (first := seen.setdefault(key_of(text_of(label)), label)) != label:
            raise InputError(
                f"The {labels.kind}s {first!r} and {label!r} would be read as one. Rename either."
            )
    return labels


def _space(settings: dict[str, Any], actions: Labels) -> FiniteSpace:
    states, allowed = Labels("state", settings["states"]), settings["allowed"]
    cells = max(horizon_of(settings["objective"]), 1) * len(states) * len(actions)
    whole_number("The study's steps × states × actions", cells, most=MAX_CELLS)
    _exportable(states)
    if isinstance(allowed, Mapping):
        listed, allowed = allowed, np.ones((len(states), len(actions)), bool)
        for state, choices in listed.items():
            places = [find_label(actions, action) for action in as_list(choices)]
            allowed[find_label(states, state)] = np.isin(np.arange(len(actions)), places)
    terminal = [  # a mask passes as it is
        states[find_label(states, state)] if isinstance(state, str) else state
        for state in as_list(settings["terminal"])
    ]
    return FiniteSpace.of(states, actions, terminal, allowed)


def _by_action(name: str, given: Any, actions: Labels, otherwise: float) -> list[float]:
    listed = given if isinstance(given, Mapping) else dict.fromkeys(actions, given)
    limits = [otherwise] * len(actions)
    for action, limit in listed.items():
        limits[find_label(actions, action)] = probability(name, limit)
    return limits


def _check_limits(document: dict[str, Any], allowed: np.ndarray, states: Any) -> None:
    floor, ceiling = np.array([document["floor"], document["ceiling"]])
    if (floor > ceiling).any():
        raise InputError("An action's floor is above its ceiling. Lower it.")
    for is_unmet, fault in (
        (allowed @ floor > 1 + _ROUNDING, "floors add up to more than 1. Lower them"),
        (allowed @ ceiling < 1 - _ROUNDING, "ceilings add up to less than 1. Raise them"),
    ):
        if (is_unmet := is_unmet & (allowed.sum(axis=1) > 1)).any():
            where = "every state" if is_unmet.all() else f"state {states[is_unmet.argmax()]!r}"
            raise InputError(f"In {where}, the actions' {fault}.")


def _add_finite_model(design: Design, settings: dict[str, Any], actions: Labels) -> None:
    document, space = design.document, _space(settings, actions)
    _check_limits(document, space.allowed, space.states)
    chosen = _recipe(settings["agent"] or SAMPLING_DEFAULT, settings["options"])
    task = Task(space, design.objective, document["reward_range"])
    if not isinstance(beliefs := chosen.posterior(task), TabularPosterior):
        raise InputError(
            f"{chosen.name} keeps no posterior to draw from. Leave the agent out, or use psrl."
        )
    document |= {
        "agent": _specification(
            chosen, design.arrays, prior=beliefs.prior, rewards=beliefs.rewards
        ),
        "states": list(space.states),
        "terminal": space.terminal.tolist(),
        "allowed": space.allowed.tolist(),
        "reward_bounds": beliefs.reward_bounds,
    }
    if beliefs.support is not None:
        design.arrays["possible"] = np.column_stack(beliefs.support.nonzero())
    if settings["pilot"] is not None:
        options = dict(settings["pilot_columns"] or {}) | design.states.reading()
        counts, document["pilot"] = _pilot(settings["pilot"], options, task)
        beliefs.check_counts(counts)
        design.arrays.update(counts_to_arrays(counts, prefix="pilot."))


def _pilot(source: Any, options: dict[str, Any], task: Task) -> tuple[Counts, dict[str, Any]]:
    """Its experience, and the account of its rows."""
    from posterity.io.logs.reader import read_log
    from posterity.io.logs.reading import Reading

    reading = call_with_options("The pilot", Reading, options)
    log = read_log(source, reading, horizon_of(checked_objective(task.objective)))
    is_barred = ~task.space.allowed.ravel()[log.trajectories.pairs]
    log.account.set_aside(np.ones_like(is_barred), is_barred, "an action that is not allowed")
    return no_counts(task).with_steps(log.allowed_steps()), log.account.to_dict()


def _add_linear_model(design: Design, settings: dict[str, Any], actions: Labels) -> None:
    if settings["allowed"] is not None or as_list(settings["terminal"]):
        raise InputError("allowed and terminal are for finite states. Leave them out.")
    document, space = design.document, ColumnSpace.of(settings["states"], actions)
    _check_limits(document, np.ones((1, len(actions)), bool), None)
    chosen = _recipe(settings["agent"] or "psrl", settings["options"])
    chosen = recipe(chosen.name, **linear.linear_options(space, chosen.options))
    document |= {
        "agent": _specification(chosen, design.arrays),
        "variables": dataclasses.asdict(space.variables),
        "reward_bounds": ANY_REWARD,
    }
    linear.check_size_and_names(design)
    if settings["pilot"] is not None:
        source, columns = settings["pilot"], settings["pilot_columns"]
        arrays, document["pilot"] = linear.linear_pilot(design, source, columns)
        design.arrays.update(arrays)
