"""A new study's settings: reading them from TOML, checking them, and fixing each for good."""

import dataclasses
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import StrictBool, StrictInt, StrictStr

from posterity._core.errors import InputError, probability, whole_number
from posterity._core.options import call_with_options
from posterity._core.settings import Number, Settings, WholeNumber, checked
from posterity.agents.exploration import Exploration
from posterity.agents.registry import SAMPLING_DEFAULT, recipe
from posterity.agents.spec import AgentSpec
from posterity.io.files import PathLike, read_toml, readable_file, user_path
from posterity.io.logs.labels import key_of, text_of
from posterity.io.specification import CODE, encode_options
from posterity.mdp.columns import ColumnSpace, Variables, is_continuous
from posterity.mdp.labels import Labels, as_list
from posterity.mdp.objectives import checked_objective, horizon_of, objective_to_json
from posterity.mdp.settings import ObjectiveSettings
from posterity.mdp.spaces import FiniteSpace
from posterity.mdp.task import checked_range
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.counts import counts_to_arrays
from posterity.posteriors.linear import Linear, NamedFeatures
from posterity.posteriors.mixed.prior import MixedEffects
from posterity.posteriors.rewards import ANY_REWARD
from posterity.posteriors.tabular import TabularPosterior
from posterity.study.decisions import flag
from posterity.study.design import Design, find_label, seconds
from posterity.study.outcomes import WIDTHS_AT_FIRST, is_implausible, widths_outside
from posterity.study.tables import OWN_COLUMNS, probability_columns

EXPLORATION = 0.05
CONTEXT_FLOORS = 0.2  # what the floors of a study with a context add up to, by default
MIN_DRAWS, MAX_DRAWS = 500, 100_000
MAX_CELLS = 2_000_000  # of a finite study's table of probabilities
MAX_PLANS = 200_000  # steps × draws × actions, of about a kilobyte each
_ROUNDING = 1e-12


class VariableSettings(Settings):
    """The arguments of `Variables`."""

    names: StrictInt | StrictStr | list[str]
    low: Number | list[Number] | None = None
    high: Number | list[Number] | None = None
    lags: WholeNumber = 0
    inputs: StrictStr | list[str] = ()  # type: ignore[assignment]


class PriorSettings(Settings):
    """The arguments of `MixedEffects`."""

    mean: dict[str, Number] | None = None
    sd: dict[str, Number] | None = None
    subject_sd: dict[str, Number] | None = None


class StudySettings(ObjectiveSettings):
    """A study's TOML file. What it leaves out has the default of `Study.create`."""

    context: dict[str, Literal["number"] | list[Any]] | None = None
    decisions: WholeNumber | None = None
    prior: PriorSettings | None = None
    states: WholeNumber | list[Any] | None = None
    variables: StrictInt | StrictStr | list[str] | VariableSettings | None = None
    features: StrictStr | list[str] | None = None
    actions: WholeNumber | list[Any] | None = None
    reward_range: tuple[Number, Number] | None = None
    terminal: Any = None
    allowed: dict[str, Any] | list[Any] | None = None
    exploration: Number | StrictStr | None = None
    floor: Number | dict[str, Number] | None = None
    ceiling: Number | dict[str, Number] | None = None
    burn_in: WholeNumber | None = None
    burn_in_probabilities: dict[str, Number] | None = None
    fallback: dict[str, Number] | None = None
    deadline: StrictStr | None = None
    blind: StrictBool | None = None
    update_every: WholeNumber | Literal["auto", "manual"] | None = None
    draws: WholeNumber | None = None
    pilot: Path | None = None
    pilot_columns: dict[str, Any] | None = None
    agent: StrictStr | None = None
    seed: WholeNumber | None = None

    @classmethod
    def read(cls, path: PathLike) -> "StudySettings":
        """From a file. Its pilot is looked for beside it."""
        settings = checked(cls, read_toml(path), path)
        if settings.pilot is None:
            return settings
        pilot = readable_file(path).parent / user_path(settings.pilot)
        return settings.model_copy(update={"pilot": pilot})

    def arguments(self, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Those of `Study.create`. Any of the `overrides` that is not None takes precedence."""
        own = (name for name in StudySettings.model_fields if name not in _OBJECTIVE_SETTINGS)
        given = {"objective": self.objective(), **self.given(*own)}
        given |= {name: value for name, value in (overrides or {}).items() if value is not None}
        if self.prior is not None:
            given["prior"] = MixedEffects(**self.prior.given())
        if "variables" in given:
            if "states" in given:
                raise InputError("Give the states or the variables, not both.")
            variables = given.pop("variables")
            is_table = isinstance(variables, VariableSettings)
            given["states"] = Variables(**variables.given()) if is_table else Variables(variables)
            if "features" in given:
                given["prior"] = Linear(given.pop("features"))
        elif "features" in given:
            raise InputError(
                "features needs numeric states. Give variables too, or leave features out."
            )
        if "actions" not in given:
            raise InputError("Give the actions, with --actions or in the file of settings.")
        return given


_OBJECTIVE_SETTINGS = frozenset(ObjectiveSettings.model_fields)


def new_design(settings: dict[str, Any]) -> Design:
    """From the arguments of `Study.create`."""
    has_context = settings["context"] is not None
    if has_context == (settings["states"] is not None):
        raise InputError("Give either the context or the states (--context or --states).")
    given = settings["actions"]
    if isinstance(given, Mapping) and any(isinstance(own, list | tuple) for own in given.values()):
        raise InputError(
            "A study makes one choice at a time, so it takes no actions by player. Give one list "
            "of actions or, for a game, use po.agent or po.play."
        )
    actions, seed = _exportable(Labels("action", given)), settings["seed"]
    ceiling = _by_action("ceiling", settings["ceiling"], actions, 1.0)
    usual = min(CONTEXT_FLOORS / len(actions), *ceiling) if has_context else 0.0
    floor = _by_action(
        "floor", {} if settings["floor"] is None else settings["floor"], actions, usual
    )
    exploration = settings["exploration"]
    if exploration is None:
        exploration = 0.0 if has_context and min(floor) else EXPLORATION
    if callable(exploration):
        raise InputError("A study stores no code. Give exploration as a number, or as in t^-0.25.")
    Exploration.of(exploration)
    document: dict[str, Any] = {
        "reward_range": checked_range(settings["reward_range"]),
        "reward_bounds": ANY_REWARD,
        "exploration": np.array(exploration).item(),
        "update_every": _update_rule(settings["update_every"]),
        "seed": str(secrets.randbits(128) if seed is None else whole_number("seed", seed, least=0)),
        "actions": list(actions),
        "floor": floor,
        "ceiling": ceiling,
    }
    design = Design(document, {})
    if has_context:
        _add_context_model(design, settings)
    else:
        if settings["decisions"] is not None:
            raise InputError("decisions is for a study with a context. With states, use a horizon.")
        document["objective"] = objective_to_json(checked_objective(settings["objective"]))
        document["draws"] = whole_number("draws", settings["draws"], MIN_DRAWS, MAX_DRAWS)
        add_model = _add_linear_model if is_continuous(settings["states"]) else _add_finite_model
        add_model(design, settings, actions)
    _add_safeguards(design, settings, actions)
    return design


def _update_rule(rule: Any) -> str | int:
    if isinstance(rule, str) and rule not in ("auto", "manual"):
        raise InputError(f"update_every is auto, manual or a number of outcomes, not {rule!r}.")
    return rule if isinstance(rule, str) else whole_number("update_every", rule)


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


def _by_action(name: str, given: Any, actions: Labels, otherwise: float) -> list[float]:
    listed = given if isinstance(given, Mapping) else dict.fromkeys(actions, given)
    limits = [otherwise] * len(actions)
    for action, limit in listed.items():
        limits[find_label(actions, action)] = probability(name, limit)
    return limits


def _check_limits(design: Design) -> None:
    floor, ceiling = design.limits
    if (floor > ceiling).any():
        raise InputError("An action's floor is above its ceiling. Lower it.")
    allowed = design.space.allowed if design.is_finite else np.ones((1, len(floor)), bool)
    for is_unmet, fault in (
        (allowed @ floor > 1 + _ROUNDING, "floors add up to more than 1. Lower them"),
        (allowed @ ceiling < 1 - _ROUNDING, "ceilings add up to less than 1. Raise them"),
    ):
        if (is_unmet := is_unmet & (allowed.sum(axis=1) > 1)).any():
            first = int(is_unmet.argmax())
            where = "every state" if is_unmet.all() else f"state {design.shown(first)!r}"
            raise InputError(f"In {where}, the actions' {fault}.")


def _add_safeguards(design: Design, settings: dict[str, Any], actions: Labels) -> None:
    """The limits are checked, and any burn-in, fallback, deadline and blinding are added."""
    _check_limits(design)
    if burn_in := whole_number("burn_in", settings["burn_in"], least=0):
        design.document["burn_in"] = burn_in
    elif settings["burn_in_probabilities"] is not None:
        raise InputError(
            "burn_in_probabilities needs burn_in: the number of each subject's first decisions "
            "that use them."
        )
    for name in ("burn_in_probabilities", "fallback"):
        if settings[name] is not None:
            design.document[name] = _fixed_probabilities(name, settings[name], design, actions)
    if settings["deadline"] is not None:
        design.document["deadline"] = seconds("deadline", settings["deadline"])
    if flag("blind", settings["blind"]):
        design.document["blind"] = True


def _fixed_probabilities(name: str, given: Any, design: Design, actions: Labels) -> list[float]:
    """The actions that are not named share what is left."""
    if not isinstance(given, Mapping):
        raise InputError(f"Give {name} by action, as in {{{actions[-1]!r}: 0.25}}.")
    chances = np.array(_by_action(name, given, actions, np.nan))
    is_left = np.isnan(chances)
    chances[is_left] = max(1 - np.nansum(chances), 0) / max(is_left.sum(), 1)
    if abs(chances.sum() - 1) > 1e-9:
        raise InputError(f"The probabilities in {name} add up to {chances.sum():g}, not to 1.")
    if (np.abs(chances.clip(*design.limits) - chances) > _ROUNDING).any():
        raise InputError(f"The probabilities in {name} must lie between the floor and the ceiling.")
    return list(chances.tolist())


def _agent(agent: str | AgentSpec, options: dict[str, Any]) -> AgentSpec:
    if isinstance(agent, AgentSpec):
        return _agent(agent.name, agent.options | options)
    chosen = recipe(agent, **options)
    if own := {"schedule", "exploration"} & set(chosen.options):
        raise InputError(
            f"Leave out the agent's {min(own)}: a study has its own exploration and update_every."
        )
    return chosen


def _add_agent(design: Design, chosen: AgentSpec, **resolved: Any) -> None:
    """Defaults are written out, so that a release with other defaults changes no study."""
    encoded = encode_options(chosen.options, design.arrays)
    if code := [name for name, value in encoded.items() if value == CODE]:
        raise InputError(
            f"A study stores no code, but the agent's option {code[0]} holds a function or a "
            "class. Give plain values."
        )
    defaults = encode_options(resolved, design.arrays)
    encoded |= {name: value for name, value in defaults.items() if value != CODE}
    encoded.pop("concentration", None)  # it is in the prior
    design.document["agent"] = {"name": chosen.name, "options": encoded}


def _pilot(design: Design, settings: dict[str, Any]) -> Trajectories:
    """Its steps. The account of its rows goes into the design."""
    from posterity.io.logs.reader import read_log
    from posterity.io.logs.reading import Reading

    space, columns = design.space, dict(settings["pilot_columns"] or {})
    if design.is_finite:
        reading = call_with_options("The pilot", Reading, columns | design.reading())
        log = read_log(settings["pilot"], reading, design.horizon)
        is_barred = ~space.allowed.ravel()[log.trajectories.pairs]
        log.account.set_aside(np.ones_like(is_barred), is_barred, "an action that is not allowed")
        steps = log.allowed_steps()
    else:
        columns = {"state": space.variables.names, **columns, "actions": space.actions}
        reading = call_with_options("The pilot", Reading, columns)
        if len(reading.state) != len(space.variables.names):
            raise InputError(f"Name a column of the pilot for each of {space.variables.names}.")
        log = read_log(settings["pilot"], reading, variables=space.variables)
        steps = log.trajectories
    design.document["pilot"] = log.account.to_dict()
    check_pilot_rewards(design, steps.rewards)
    return steps


def check_pilot_rewards(design: Design, rewards: np.ndarray) -> None:
    """Refuse those that `record` would, since the study could never unlearn them."""
    if design.document["reward_range"] is None:
        return
    others = rewards[widths_outside(design, rewards) <= WIDTHS_AT_FIRST]
    if (wild := rewards[is_implausible(design, rewards, others)]).size:
        raise InputError(
            f"The pilot has a reward of {wild[0]:g}, far outside reward_range. If it stands for a "
            f"missing reward, add missing={wild[0]:g} to pilot_columns. If not, widen the range."
        )


def _add_finite_model(design: Design, settings: dict[str, Any], actions: Labels) -> None:
    space = _finite_space(settings, actions)
    design.document.update(
        states=list(space.states), terminal=space.terminal.tolist(), allowed=space.allowed.tolist()
    )
    chosen = _agent(settings["agent"] or SAMPLING_DEFAULT, settings["options"])
    if not isinstance(posterior := chosen.posterior(design.task), TabularPosterior):
        raise InputError(
            f"{chosen.name} keeps no posterior, so a study cannot use it. Leave the agent out, "
            "or use psrl."
        )
    _add_agent(design, chosen, prior=posterior.prior, rewards=posterior.rewards)
    design.document["reward_bounds"] = posterior.reward_bounds
    if posterior.support is not None:
        design.arrays["possible"] = np.column_stack(posterior.support.nonzero())
    if settings["pilot"] is not None:
        counts = posterior.counts.with_steps(_pilot(design, settings))
        posterior.check_counts(counts)
        design.arrays.update(counts_to_arrays(counts, prefix="pilot."))


def _finite_space(settings: dict[str, Any], actions: Labels) -> FiniteSpace:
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


def _add_linear_model(design: Design, settings: dict[str, Any], actions: Labels) -> None:
    if settings["allowed"] is not None or as_list(settings["terminal"]):
        raise InputError("allowed and terminal are for finite states. Leave them out.")
    space = ColumnSpace.of(settings["states"], actions)
    if space.categories:
        raise InputError("For states with categories, give a study a context instead.")
    design.document["variables"] = dataclasses.asdict(space.variables)
    chosen = _agent(settings["agent"] or "psrl", settings["options"])
    prior = chosen.options.get("prior", "linear")
    prior = Linear() if isinstance(prior, str) and prior.lower() == "linear" else prior
    if not isinstance(prior, Linear) or chosen.options.get("planner") is not None:
        raise InputError(
            "With continuous states, a study supports only a Linear prior and the default "
            "planner. Leave out any other prior or planner."
        )
    features = NamedFeatures(space, prior.features).names
    prior = dataclasses.replace(prior, features=prior.features or features)
    _add_agent(design, recipe(chosen.name, **chosen.options | {"prior": prior}))

    plans = max(design.horizon, 1) * design.document["draws"] * len(actions)
    whole_number("The study's steps × draws × actions", plans, most=MAX_PLANS)
    _check_column_names(design)
    if settings["pilot"] is not None:
        design.arrays.update(_pilot(design, settings).to_arrays("pilot."))


def _add_context_model(design: Design, settings: dict[str, Any]) -> None:
    options, context, decisions = (
        dict(settings["options"]),
        settings["context"],
        settings["decisions"],
    )
    prior = options.pop("prior", None) or MixedEffects()
    unused = [name for name in ("objective", "allowed", "agent") if settings[name] is not None]
    if unused := unused + ["terminal"] * len(as_list(settings["terminal"])) + list(options):
        raise InputError(f"A study with a context has no setting {unused[0]}. Leave it out.")
    if not isinstance(prior, MixedEffects):
        raise InputError(f"With a context, the prior is MixedEffects(...), not {prior!r}.")
    if not (isinstance(context, Mapping) and context):
        raise InputError(
            'Give the context by field: {"steps": "number", "place": ["home", "work"]}.'
        )
    design.document["context"] = {
        name: "number"
        if isinstance(kind, str) and kind == "number"
        else list(_exportable(_categories(name, kind)))
        for name, kind in context.items()
    }
    design.document["decisions"] = (
        None if decisions is None else whole_number("decisions", decisions)
    )
    _check_column_names(design)
    if settings["pilot"] is not None:
        from posterity.study.pilot import pilot_posterior

        pilot, account = pilot_posterior(design, settings["pilot"], settings["pilot_columns"])
        design.document["pilot"] = account.to_dict()
        check_pilot_rewards(design, pilot.seen.rewards[~np.isnan(pilot.seen.rewards)])
        learned = dataclasses.asdict(MixedEffects.from_pilot(pilot))
        prior = MixedEffects(**{part: learned[part] | getattr(prior, part) for part in learned})
    design.document["prior"] = dataclasses.asdict(prior)


def _categories(name: str, kind: Any) -> Labels:
    if isinstance(kind, str) or not np.iterable(kind):
        raise InputError(
            f'The context\'s field {name} must be "number" or a list of categories, not {kind!r}.'
        )
    return Labels(name, kind)


def _check_column_names(design: Design) -> None:
    taken = {*OWN_COLUMNS, *map(str.lower, probability_columns(design.space.actions))}
    for name in (*design.space.variables.columns, *design.reading()["next_state"]):
        if name.lower() in taken:
            raise InputError(f"The export would have two columns called {name}. Rename it.")
        taken.add(name.lower())
