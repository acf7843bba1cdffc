"""An experiment as a TOML file: a grid of environments, agents and their options."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from posterity._core.errors import InputError, whole_number
from posterity._core.options import parse_options
from posterity._core.settings import Number, Settings, WholeNumber, checked
from posterity.agents.registry import recipe
from posterity.environments.builtins import BUILT_IN, is_built_in
from posterity.environments.games import BUILT_IN_GAMES
from posterity.experiments.compare import ClientLike, run_comparisons
from posterity.experiments.comparison import Comparisons
from posterity.experiments.runs import ComparisonSpec, comparison_spec
from posterity.experiments.sources import named_source
from posterity.experiments.sweeps import (
    VERSUS,
    Variant,
    agent_variant,
    sweeps,
    variant,
    with_options,
)
from posterity.io.files import PathLike, read_toml, readable_file, user_path
from posterity.io.formats import has_data_suffix
from posterity.io.loading import split_options
from posterity.io.models import starting_from
from posterity.io.sources import imported, is_dotted, users_object
from posterity.mdp.finite import MDP
from posterity.mdp.settings import ObjectiveSettings

VERSION = 1
MAX_GRID = 10_000  # environments, or agents

_OBJECTIVES = tuple(ObjectiveSettings.model_fields)
_AXES = ("horizon", "discount", "steps", "start")  # the settings for which a list is a grid


def run_experiment(
    experiment: PathLike | Mapping[str, Any],
    *,
    out: PathLike | None = None,
    force: bool = False,
    jobs: int | None = None,
    client: ClientLike | None = None,
    progress: bool | None = None,
) -> Comparisons:
    """Compare every agent of an experiment on each of its environments.

    The whole grid is checked before anything runs.

    Args:
        experiment: a TOML file, or a dict laid out like one. A list of options is an axis of the
            grid.
        out: a folder for the finished runs and the results. The same call again resumes.
        force: whether to replace other results or runs that are in `out`.
        jobs: cores to use; by default, all.
        client: a Dask client or a scheduler's address, to run on its cluster.
        progress: whether to show a bar; by default, at a terminal or in a notebook.

    Returns:
        A `Comparison` for each environment, by its name.

    Example:
        >>> import posterity as po
        >>> rivers = {"name": "riverswim", "options": {"states": [4, 6]}}
        >>> grid = {"environments": [rivers], "agents": ["psrl"], "steps": 100, "runs": 2}
        >>> list(po.run_experiment(grid))
        ['riverswim:states=4', 'riverswim:states=6']
    """
    if isinstance(experiment, Mapping):
        settings, folder = checked(_Experiment, experiment), Path()
    else:
        settings = checked(_Experiment, read_toml(experiment), experiment)
        folder = readable_file(experiment).parent
    specs = _comparison_specs(settings, folder, is_kept=out is not None)
    return Comparisons(
        run_comparisons(
            "experiment", specs, out=out, force=force, jobs=jobs, client=client, progress=progress
        )
    )


class _RunSettings(Settings):
    """What may stand at the top of the file, or in one environment. `compare` checks the values."""

    horizon: WholeNumber | list[WholeNumber] | None = None
    discount: Number | list[Number] | None = None
    average: StrictBool = False
    until_terminal: StrictBool = False
    steps: WholeNumber | list[WholeNumber] | None = None
    runs: WholeNumber | None = None
    seed: WholeNumber = 0
    start: Any = None
    reward_range: Any = None
    actions: Any = None
    checkpoints: Any = None


class _Entry(Settings):
    hint = "Its own options go in options = { ... }."

    name: str
    label: str | int | float | None = None
    options: dict[str, Any] = Field(default_factory=dict)


class _Environment(_RunSettings, _Entry):
    pass


_NAME_ALONE = BeforeValidator(lambda entry: {"name": entry} if isinstance(entry, str) else entry)


class _Experiment(_RunSettings):
    format: WholeNumber = VERSION
    environments: list[Annotated[_Environment, _NAME_ALONE]]
    agents: list[Annotated[_Entry, _NAME_ALONE]]

    @model_validator(mode="before")
    @classmethod
    def _is_not_newer(cls, table: Mapping[str, Any]) -> Mapping[str, Any]:
        if whole_number("format", table.get("format", VERSION)) > VERSION:
            raise InputError(f"This posterity reads up to format {VERSION}. Upgrade it.")
        return table


class _Point(NamedTuple):
    """One environment or agent of the grid."""

    label: str
    name: str
    options: dict[str, Any]
    settings: dict[str, Any]


def _comparison_specs(experiment: _Experiment, folder: Path, is_kept: bool) -> list[ComparisonSpec]:
    agents, agent_points = {}, _grid("agents", experiment.agents, {})
    for point in agent_points:
        with _blaming(point.label):
            agents[point.label] = named_agent(point.name, point.options, folder)
    specs, variants, shared = [], [], experiment.given(*_RunSettings.model_fields)
    for label, name, options, settings in _grid("environments", experiment.environments, shared):
        with _blaming(label):
            env = _named_environment(name, options, folder)
            variants.append(_environment_variant(name, options, settings))
            if (start := settings.pop("start", None)) is not None:
                if not isinstance(env, MDP):
                    raise InputError("start is for one fixed model with finite states.")
                env = starting_from(env, str(start))
            named = {key: settings.pop(key) for key in _OBJECTIVES if key in settings}
            objective = ObjectiveSettings(**named).objective()
            specs.append(
                comparison_spec(env, agents, objective, name=label, is_kept=is_kept, **settings)
            )
            specs[-1].source.release()  # so that only one model's action gaps are held at a time
    written = [parse_options(p.name.partition(VERSUS)[0])[1] | p.options for p in agent_points]
    swept = sweeps(variants, list(map(agent_variant, specs[0].agents, written)))
    return [
        replace(spec, metadata=spec.metadata._replace(sweep=sweep))
        for spec, sweep in zip(specs, swept, strict=True)
    ]


def _environment_variant(text: str, options: dict[str, Any], settings: dict[str, Any]) -> Variant:
    """Its settings count as options, since they too may be swept."""
    name, written = text, dict[str, Any]()
    with contextlib.suppress(InputError):  # a path or a Gymnasium id may hold a colon
        name, written = parse_options(text)
    shown = {key: settings[key] for key in (*_OBJECTIVES, *_AXES) if key in settings}
    make = (BUILT_IN | BUILT_IN_GAMES).get(name.lower())
    return variant(name, shown | written | options, make)


def _grid(section: str, entries: Sequence[_Entry], shared: dict[str, Any]) -> list[_Point]:
    """The points of every entry. An entry's own settings take the place of the `shared` ones."""
    if not entries:
        raise InputError(f'List the {section}, as {section} = ["name"] or as [[{section}]] tables.')
    points: dict[str, _Point] = {}
    for entry in entries:
        own = entry.given(*_RunSettings.model_fields)
        overridden = _OBJECTIVES if own.keys() & _OBJECTIVES else ()
        settings = {key: value for key, value in shared.items() if key not in overridden} | own
        axes = {key: settings[key] for key in _AXES if isinstance(settings.get(key), list)}
        for options, varied in itertools.product(_product(entry.options), _product(axes)):
            if entry.label is None:
                label = with_options(entry.name, options)
            else:
                swept = {k: v for k, v in options.items() if isinstance(entry.options[k], list)}
                label = with_options(str(entry.label), swept)
            label += "".join(f" ({key} {value})" for key, value in varied.items())
            if label in points:
                raise InputError(f"Two {section} are named {label!r}. Give one a label.")
            points[label] = _Point(label, entry.name, options, settings | varied)
            whole_number(f"The number of {section}", len(points), most=MAX_GRID)
    return list(points.values())


def _product(table: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every way of taking one value from each list."""
    axes = [value if isinstance(value, list) else [value] for value in table.values()]
    if [] in axes:
        raise InputError(f"{list(table)[axes.index([])]} is an empty list. Give it a value.")
    whole_number("The size of a grid", math.prod(map(len, axes)), most=MAX_GRID)
    return [dict(zip(table, values, strict=True)) for values in itertools.product(*axes)]


@contextlib.contextmanager
def _blaming(label: str) -> Iterator[None]:
    """Say which point of the grid is at fault."""
    try:
        yield
    except InputError as error:
        message = str(error)
        if message.startswith("There is no objective"):
            message = f"The answer depends on the objective. Give one of {', '.join(_OBJECTIVES)}."
        raise InputError(f"In {label}: {message}") from None


def named_agent(text: str, options: Mapping[str, Any] = {}, folder: Path = Path()) -> Any:
    """A built-in agent, or a user's module.Class. An option may be a module.name too.

    "first vs second" is one for each player of a game, and `options` are then the first one's.
    """
    if VERSUS in text:
        first, *others = (part.strip() for part in text.split(VERSUS))
        made = {name: named_agent(name, {}, folder) for name in others}
        if options or first not in made:  # players with the very same agent learn together
            return [named_agent(first, options, folder), *(made[name] for name in others)]
        return [made[name] for name in (first, *others)]
    name, written = parse_options(text)
    options = written | dict(options)
    if "." in name:
        return users_object("agent", name, options, folder)
    own = {key: imported(key, value, folder) for key, value in options.items() if is_dotted(value)}
    return recipe(name, **options | own)


def _named_environment(text: str, options: Mapping[str, Any], folder: Path) -> Any:
    """Files and modules are looked for in `folder`."""
    if not is_built_in(text):
        file, name = folder / user_path(text), text.partition(":")[0]
        path = Path(str(split_options(file)[0]))
        if path.exists() or has_data_suffix(path.name):
            if options:
                raise InputError(f"{text} is a file, so it takes no options.")
            return named_source(str(file))
        if is_dotted(name) and ("=" in text or name == text):  # Gymnasium has module:id
            return users_object("model", name, parse_options(text)[1] | dict(options), folder)
    lists = {k: ",".join(map(str, v)) for k, v in options.items() if isinstance(v, list)}
    return named_source(with_options(text, dict(options) | lists))
