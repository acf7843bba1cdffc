"""What a name stands for: a built-in environment, a file, a Gymnasium id or a user's own object."""

import importlib
import importlib.machinery
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from posterity._core.errors import InputError, one_of
from posterity._core.options import parse_options
from posterity.environments.builtins import BUILT_IN, environment, environment_per_run, is_built_in
from posterity.environments.games import BUILT_IN_GAMES, built_in_game
from posterity.io.formats import has_data_suffix
from posterity.io.loading import split_options
from posterity.io.models import holds_game, read_game, read_model
from posterity.mdp.continuous import ContinuousMDP
from posterity.mdp.finite import MDP
from posterity.mdp.game import Game

if TYPE_CHECKING:
    from posterity.environments.gym import EnvCopier

# An ending such as .csv before any options, or a start that only a path has.
_FILE_NAME = re.compile(r"[^=]*\.[A-Za-z]\w*|([./~\\]|[A-Za-z]:[/\\]).*")


def resolve_environment(
    text: str,
) -> "MDP | Callable[[np.random.Generator], MDP] | EnvCopier":
    """A model, a maker of one model for each run, or an environment whose model is unknown."""
    if is_built_in(text):
        return environment_per_run(text)
    if _names_object(text):
        return users_object("model", *parse_options(text))
    if not built_in_game(text):
        if not _names_file(text):
            return _from_gymnasium_id(text)
        try:
            return read_model(text)
        except InputError:
            if not holds_game(text):
                raise
    raise InputError(f"{text} is a game. Solve it, play it, or compare agents on it.")


def resolve_game(text: str) -> Game | None:
    """The game that the text names, if it names one: a built-in, a file or module.name."""
    if is_built_in(text):
        return None
    if _names_object(text):
        found = users_object("model", *parse_options(text))
        return found if isinstance(found, Game) else None
    if game := built_in_game(text):
        return game
    return read_game(text) if _names_file(text) and holds_game(text) else None


def resolve_playable(text: str) -> Any:
    """What `play` is to step, if `resolve_game` finds nothing: a user's object, made if need be."""
    if not _names_object(text):
        if _names_file(text):
            read_model(text)  # so that a faulty file says why
        elif not is_built_in(text):
            one_of("game", text, BUILT_IN_GAMES)
        raise InputError(
            f"{text} has one player, so it is not a game. A game's table has a column "
            "action_NAME for each player."
        )
    found = users_object("game", *parse_options(text))
    return _called(text, found) if callable(found) else found


def _names_object(text: str) -> bool:
    """Whether it is module.name, for a module here or on Python's path. A file comes first."""
    name = text.partition(":")[0]
    if not is_dotted(name) or Path(name).exists() or has_data_suffix(name):
        return False
    places, module = [*sys.path, str(Path.cwd())], name.partition(".")[0]
    is_found = importlib.machinery.PathFinder.find_spec(module, places) is not None
    return is_found and ("=" in text or name == text)  # Gymnasium has module:id


def _names_file(text: str) -> bool:
    path = str(split_options(text)[0])
    return os.path.exists(path) or bool(_FILE_NAME.fullmatch(path))  # noqa: PTH110 (never raises)


def resolve_model(text: str) -> MDP:
    """One known model with finite states."""
    if isinstance(model := resolve_any_model(text), ContinuousMDP):
        raise InputError(
            f"{text} has continuous states, and this needs finite ones. Compare agents on it, or "
            "use po.plan in Python."
        )
    return model


def resolve_any_model(text: str) -> MDP | ContinuousMDP:
    """One known model. A random built-in takes its default seed."""
    model = environment(text) if is_built_in(text) else resolve_environment(text)
    if _names_object(text) and callable(model):
        model = _called(text, model)
    if isinstance(model, Game):
        raise InputError(
            f"{text} is a function that makes a game. Call it in your module, and name the Game "
            "that it returns."
        )
    if not isinstance(model, MDP | ContinuousMDP):
        raise InputError(
            f"{text} has no table of transitions, so its model is unknown. Agents can still be "
            "compared on it, by reward."
        )
    return model


def _called(text: str, make: Callable[..., Any]) -> Any:
    try:
        inspect.signature(make).bind()
    except TypeError as error:
        raise InputError(f"Cannot call {text}: {error}. Give it as {text}:key=value.") from None
    return make()


def _from_gymnasium_id(text: str) -> "MDP | EnvCopier":
    from posterity.environments.gym import EnvCopier, from_gymnasium, has_model, make_env

    # Gymnasium's own `module:id` has a colon too.
    parts = re.fullmatch(r"([^=]*):([^:=]*=.*)", text)
    name, options = (parts[1], parse_options(f":{parts[2]}")[1]) if parts else (text, {})
    try:
        env = make_env(name.strip(), **options)
    except InputError as error:
        if options:
            raise
        raise InputError(
            f"{text!r} is not a file, nor a built-in ({', '.join(BUILT_IN)}). {error}"
        ) from None
    copier = EnvCopier.owning(env)
    return from_gymnasium(env) if has_model(env) else copier


def is_dotted(name: Any) -> bool:
    return isinstance(name, str) and "." in name and all(map(str.isidentifier, name.split(".")))


def imported(kind: str, name: str, folder: Path = Path()) -> Any:
    """The object named as module.name. The module may be a file in `folder`."""
    module, _, attribute = name.rpartition(".")
    if (place := str(folder.absolute())) not in sys.path:
        sys.path.append(place)
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:  # the user's module may fail in any way
        raise InputError(f"Cannot import the {kind} {name}: {error}.") from None


def users_object(kind: str, name: str, options: Mapping[str, Any], folder: Path = Path()) -> Any:
    """`imported`, with any options bound to it."""
    found = imported(kind, name, folder)
    if not options:
        return found
    try:
        inspect.signature(found).bind_partial(**options)
    except TypeError as error:
        raise InputError(f"The options do not fit the {kind} {name}: {error}.") from None
    return partial(found, **options)
