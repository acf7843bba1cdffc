"""A new study's settings, from a TOML file and from flags."""

import inspect
from pathlib import Path
from typing import Any

import posterity as po
from posterity._core.errors import InputError
from posterity._core.options import call_with_options, converted
from posterity.cli import flags
from posterity.io.files import read_toml, readable_file, user_path

_OBJECTIVES = {"horizon": None, "discount": None, "average": False, "until_terminal": False}


def read_settings(path: Path) -> dict[str, Any]:
    written = read_toml(path)
    settings = {name.lower().replace("-", "_"): value for name, value in written.items()}
    arguments = inspect.signature(po.Study.create).parameters.keys() - {
        "path",
        "objective",
        "options",
    }
    known = sorted([*arguments, *_OBJECTIVES, "variables", "features"])
    if unknown := [name for name in settings if name not in known]:
        raise InputError(f"{path} has an unknown setting, {unknown[0]}. Use: {', '.join(known)}.")
    for name, kind, form in (
        ("pilot", str, "a file's name"),
        ("pilot_columns", dict, "a table"),
        ("average", bool, "true or false"),
        ("until_terminal", bool, "true or false"),
    ):
        if not isinstance(settings.get(name, kind()), kind):
            raise InputError(f"In {path}, {name} must be {form}, not {settings[name]!r}.")
    if "pilot" in settings:
        settings["pilot"] = readable_file(path).parent / user_path(settings["pilot"])
    return settings


def creation_arguments(written: dict[str, Any], flagged: dict[str, Any]) -> dict[str, Any]:
    """Those of `Study.create`. A flag takes the place of what the file says."""
    flagged = {name: value for name, value in flagged.items() if value is not None}
    settings = written | flagged
    own = flags.chosen_objective(*(settings.pop(*absent) for absent in _OBJECTIVES.items()))
    settings["objective"] = flags.required_objective(flagged.get("objective"), own)
    if "variables" in settings:
        _name_linear_model(settings)
    elif "features" in settings:
        raise InputError("features belong to a linear model, so give its variables too.")
    for name in ("states", "actions"):
        if name not in settings:
            raise InputError(f"Give the {name}, with --{name} or in the file that --config names.")
    return settings


def _name_linear_model(settings: dict[str, Any]) -> None:
    if "states" in settings:
        raise InputError("Give the states or the variables, not both.")
    given = settings.pop("variables")
    options = {"names": (), **given} if isinstance(given, dict) else {"names": given}
    settings["states"] = call_with_options("variables", po.Variables, options)
    if "features" in settings:
        settings["prior"] = po.Linear(settings.pop("features"))


def labels(text: str | None) -> int | list[Any] | None:
    """A count, or a list whose labels are numbers if all of them are written as numbers."""
    if text is None or text.strip().isdecimal():
        return None if text is None else int(text)
    texts = flags.parts(text)
    numbers = list(map(number_or_text, texts))
    is_numeric = all(
        not isinstance(n, str) and str(n) == t for n, t in zip(numbers, texts, strict=True)
    )
    return numbers if is_numeric else texts


def limits(flag: str, text: str | None) -> Any:
    if text is None or "=" not in text:
        return number_or_text(text)
    listed = flags.assignments(flag, flags.parts(text))
    return {action: number_or_text(limit) for action, limit in listed.items()}


def number_or_text(text: str | None) -> Any:
    return None if text is None else converted(text.strip())
