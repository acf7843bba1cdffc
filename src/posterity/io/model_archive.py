"""A model in an `.npz`: one that `write_model` saved, or a user's own arrays."""

from typing import Any

import numpy as np
from scipy import sparse

from posterity._core.errors import InputError
from posterity.io.archive import is_archive, open_archive, read_arrays, write_archive
from posterity.io.files import PathLike
from posterity.mdp.finite import MDP
from posterity.mdp.labels import Labels
from posterity.mdp.objectives import objective_from_json, objective_to_json
from posterity.mdp.spaces import AddedEnd

VERSION = 2
_REQUIRED = ("transitions", "rewards")
_OPTIONAL = ("start", "terminal", "allowed", "states", "actions", "reward_noise")
_SPARSE_PARTS = ("data", "indices", "indptr")


def write_model_archive(mdp: MDP, path: PathLike) -> None:
    arrays = {"start": mdp.start, "terminal": mdp.terminal, "allowed": mdp.allowed}
    for name in _REQUIRED:
        if sparse.issparse(array := getattr(mdp, name)):
            arrays |= {f"{name}_{part}": getattr(array, part) for part in _SPARSE_PARTS}
        else:
            arrays[name] = array
    if mdp.reward_noise is not None:
        arrays["reward_noise"] = np.asarray(mdp.reward_noise)
    objective = mdp.objective
    document = {
        "states": labels_to_json(mdp.states),
        "actions": labels_to_json(mdp.actions),
        "objective": objective and objective_to_json(objective),
        "time_limit": mdp.time_limit,
    }
    write_archive(path, "model", VERSION, document, arrays)


def read_model_archive(path: PathLike) -> MDP:
    arrays = read_arrays(path)
    try:
        if is_archive(arrays):
            return _saved_model(*open_archive(path, arrays, "model", VERSION)[1:])
        _check_names(path, list(arrays))
        return MDP(**as_arguments(arrays))
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} holds no valid model ({error!r}). Save it again.") from None


def _check_names(path: PathLike, names: list[str]) -> None:
    # A misspelt `terminal`, if ignored, would change the answer unseen.
    if not set(_REQUIRED) <= set(names) <= {*_REQUIRED, *_OPTIONAL}:
        raise InputError(
            f"{path} holds the arrays {names[:20]}. A model needs {' and '.join(_REQUIRED)}, and "
            f"may have only these besides: {', '.join(_OPTIONAL)}."
        )


def as_arguments(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    texts = {name: array.astype(str) for name, array in arrays.items() if array.dtype.kind == "S"}
    return {name: array if array.ndim else array.item() for name, array in (arrays | texts).items()}


def _saved_model(document: dict[str, Any], arrays: dict[str, np.ndarray]) -> MDP:
    arguments = as_arguments(arrays)
    shape = arrays["allowed"].size, len(arrays["allowed"])
    for name in _REQUIRED:
        if name not in arrays:
            parts = tuple(arguments.pop(f"{name}_{part}") for part in _SPARSE_PARTS)
            arguments[name] = sparse.csr_array(parts, shape)
    objective = document["objective"]
    return MDP(
        **arguments,
        states=labels_from_json("state", document["states"]),
        actions=labels_from_json("action", document["actions"]),
        objective=objective and objective_from_json(objective),
        time_limit=document["time_limit"],
    )


def labels_to_json(labels: Labels) -> Any:
    """A count for 0, 1, 2, …, or else a list."""
    if labels.names == range(len(labels)):
        return len(labels)
    return [{"added_end": name} if isinstance(name, AddedEnd) else _saved(name) for name in labels]


def labels_from_json(kind: str, saved: Any) -> Labels:
    if isinstance(saved, list):
        saved = [AddedEnd(name["added_end"]) if isinstance(name, dict) else name for name in saved]
    return Labels(kind, saved)


def _saved(label: Any) -> Any:
    if isinstance(label, tuple):
        return list(map(_saved, label))
    if label is None or isinstance(label, str | int | float):
        return label
    raise InputError(f"Cannot save the label {label!r}. Use text, numbers or tuples of them.")
