"""An experiment as a TOML file: a grid of environments, agents and their options."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from posterity._core.errors import InputError, whole_number
from posterity.experiments.compare import designed
from posterity.experiments.comparisons import Comparisons
from posterity.experiments.naming import named_agent, named_environment, with_options
from posterity.experiments.running.conduct import GRID, conduct
from posterity.experiments.running.design import Design
from posterity.io.files import PathLike, read_toml, readable_file
from posterity.io.models import starting_from
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import AverageReward, Discounted, Horizon, Objective, UntilTerminal

VERSION = 1
MAX_GRID = 10_000  # environments, or agents

_OBJECTIVES = ("horizon", "discount", "average", "until_terminal")
_PASSED_ON = ("steps", "runs", "seed", "reward_range", "actions", "checkpoints")
_SETTINGS = (*_OBJECTIVES, *_PASSED_ON, "start")
_AXES = ("horizon", "discount", "steps", "start")  # the settings for which a list is a grid
_ENTRY = ("name", "label", "options")


def run_experiment(
    experiment: PathLike | Mapping[str, Any],
    *,
    out: PathLike | None = None,
    jobs: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Comparisons:
    """Compare every agent of an experiment on each of its environments.

    `experiment` is a TOML file, or a dict laid out like one. The other arguments are `compare`'s.
    """
    if isinstance(experiment, Mapping):
        designs = _designs(experiment, Path())
    else:
        designs = _designs(read_toml(experiment), readable_file(experiment).parent)
    return conduct(GRID, designs, out, jobs, client, progress)


def _designs(document: Mapping[str, Any], folder: Path) -> list[Design]:
    """All are checked before any runs."""
    _check_keys("The experiment", document, ("format", "environments", "agents", *_SETTINGS))
    if whole_number("format", document.get("format", VERSION)) > VERSION:
        raise InputError(f"This posterity reads experiments up to format {VERSION}. Upgrade it.")
    agents = {}
    for label, name, options, _ in _grid(document, "agents", ()):
        with _naming(label):
            agents[label] = named_agent(name, options, folder)
    designs = []
    for label, name, options, settings in _grid(document, "environments", _SETTINGS):
        with _naming(label):
            env = named_environment(name, options, folder)
            if "start" in settings:
                if not isinstance(env, MDP):
                    raise InputError("start is for one fixed model with finite states.")
                env = starting_from(env, str(settings["start"]))
            passed_on = {key: settings[key] for key in _PASSED_ON if key in settings}
            designs.append(designed(env, agents, _objective(settings), name=label, **passed_on))
            designs[-1].setting.release()  # so that only one model's gaps are held at a time
    return designs


def _grid(
    document: Mapping[str, Any], section: str, known: tuple[str, ...]
) -> list[tuple[str, str, dict[str, Any], dict[str, Any]]]:
    """The label, name, options and settings of each point."""
    entries = document.get(section)
    if not (isinstance(entries, list) and entries):
        raise InputError(f'List the {section}, as {section} = ["name"] or as [[{section}]] tables.')
    points: dict[str, Any] = {}
    for entry in entries:
        entry = entry if isinstance(entry, Mapping) else {"name": entry}
        name, options = entry.get("name"), entry.get("options", {})
        if not (isinstance(name, str) and isinstance(options, Mapping)):
            raise InputError(
                f"Each of the {section} needs a name in quotes, and options as a table."
            )
        _check_keys(name, entry, _ENTRY + known, " Its own options go in options = { ... }.")
        own = {key: entry[key] for key in known if key in entry}
        overridden = _OBJECTIVES if own.keys() & _OBJECTIVES else ()
        settings = {k: document[k] for k in known if k in document and k not in overridden} | own
        axes = {key: settings[key] for key in _AXES if isinstance(settings.get(key), list)}
        for chosen, varied in itertools.product(_product(options), _product(axes)):
            if "label" in entry:
                shown = {key: chosen[key] for key in chosen if isinstance(options[key], list)}
                label = with_options(str(entry["label"]), shown)
            else:
                label = with_options(name, chosen)
            label += "".join(f" ({key} {value})" for key, value in varied.items())
            if label in points:
                raise InputError(f"Two {section} are named {label!r}. Give one a label.")
            points[label] = label, name, chosen, settings | varied
            whole_number(f"The number of {section}", len(points), most=MAX_GRID)
    return list(points.values())


def _product(table: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every way of taking one value from each list."""
    axes = [value if isinstance(value, list) else [value] for value in table.values()]
    if [] in axes:
        raise InputError(f"{list(table)[axes.index([])]} is an empty list. Give it a value.")
    whole_number("The size of a grid", math.prod(map(len, axes)), most=MAX_GRID)
    return [dict(zip(table, values, strict=True)) for values in itertools.product(*axes)]


def _objective(settings: Mapping[str, Any]) -> Objective | None:
    chosen: list[Objective] = []
    if "horizon" in settings:
        chosen.append(Horizon(settings["horizon"], settings.get("discount", 1.0)))
    elif "discount" in settings:
        chosen.append(Discounted(settings["discount"]))
    for key, objective in (("average", AverageReward()), ("until_terminal", UntilTerminal())):
        if not isinstance(settings.get(key, False), bool):
            raise InputError(f"{key} must be true or false, without quotes.")
        if settings.get(key):
            chosen.append(objective)
    if len(chosen) > 1:
        raise InputError(f"Give only one of {', '.join(_OBJECTIVES)}, or a horizon and a discount.")
    return chosen[0] if chosen else None


def _check_keys(
    owner: str, table: Mapping[str, Any], known: tuple[str, ...], hint: str = ""
) -> None:
    for key in table:
        if key not in known:
            raise InputError(f"{owner} has no setting {key!r}. It has: {', '.join(known)}.{hint}")


@contextlib.contextmanager
def _naming(label: str) -> Iterator[None]:
    """Say which point of the grid is at fault."""
    try:
        yield
    except InputError as error:
        message = str(error)
        if message.startswith("There is no objective"):
            message = f"The answer depends on the objective. Give one of {', '.join(_OBJECTIVES)}."
        raise InputError(f"In {label}: {message}") from None
