"""An agent's task and options as JSON, with their arrays set aside by name."""

import dataclasses
from typing import Any

import numpy as np
from scipy import sparse

from posterity._core.errors import InputError
from posterity.mdp.columns import Variables
from posterity.mdp.labels import Labels
from posterity.mdp.objectives import checked_objective, objective_from_json, objective_to_json
from posterity.mdp.task import Task, checked_ranges, state_space
from posterity.posteriors.counts import Arrays
from posterity.posteriors.dirichlet import Dirichlet
from posterity.posteriors.gaussian_process import GaussianProcess
from posterity.posteriors.increments import Increments
from posterity.posteriors.linear import Linear
from posterity.posteriors.mixed.prior import MixedEffects
from posterity.posteriors.rewards import Beta, KnownRewards, NormalGamma
from posterity.solvers.fitted_q import FittedQ

# The keys, and these classes' field names, are stored in files. A renaming must leave them be.
_STORABLE: dict[str, type] = {
    "Dirichlet": Dirichlet,
    "Increments": Increments,
    "Beta": Beta,
    "KnownRewards": KnownRewards,
    "NormalGamma": NormalGamma,
    "Variables": Variables,
    "Linear": Linear,
    "GaussianProcess": GaussianProcess,
    "MixedEffects": MixedEffects,
    "FittedQ": FittedQ,
}
_KEYS = {cls: key for key, cls in _STORABLE.items()}
CODE = {"type": "code"}


class _HoldsCodeError(Exception):
    pass


def encode_options(options: dict[str, Any], arrays: Arrays, prefix: str = "options") -> Any:
    """An option that holds code, which is never stored, is only marked as such."""
    encoded = {}
    for name, value in options.items():
        try:
            encoded[name] = _encode(value, f"{prefix}.{name}", arrays)
        except _HoldsCodeError:
            encoded[name] = CODE
    return encoded


def decode_options(encoded: Any, arrays: Arrays, supplied: dict[str, Any]) -> dict[str, Any]:
    code = {name for name, value in encoded.items() if value == CODE}
    if missing := code - set(supplied):
        raise InputError(
            f"The agent's option {min(missing)} holds code, which is not stored. Give it again, as "
            f"{min(missing)}=..."
        )
    if stored := set(supplied) - code:
        raise InputError(f"The option {min(stored)} cannot change when an agent is resumed.")
    return {name: _decode(encoded[name], arrays) for name in encoded if name not in code} | supplied


def encode_task(task: Task[Any], arrays: Arrays) -> Any:
    try:
        encoded = _encode(
            task.space.arguments() | {"reward_range": task.given_range}, "task", arrays
        )
    except _HoldsCodeError:
        raise InputError("Only labels that are text, numbers or tuples can be saved.") from None
    encoded["parts"]["objective"] = objective_to_json(checked_objective(task.objective))
    return encoded


def decode_task(encoded: Any, arrays: Arrays) -> Task[Any]:
    parts = dict(encoded["parts"])
    objective = objective_from_json(parts.pop("objective"))
    arguments = {name: _decode(part, arrays) for name, part in parts.items()}
    bounds = arguments.pop("reward_range")
    space = state_space(**arguments)
    return Task(space, objective, checked_ranges(bounds, space))


def _encode(value: Any, name: str, arrays: Arrays) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Labels) and value.names == range(len(value)):
        return len(value)
    if isinstance(value, list | Labels) or type(value) is tuple:
        return [_encode(part, f"{name}.{index}", arrays) for index, part in enumerate(value)]
    if sparse.issparse(value):
        listed = value.tocoo()
        kind, parts = "sparse", {"data": listed.data, "at": listed.coords, "shape": listed.shape}
    elif hasattr(value, "__array__"):
        arrays[name] = np.asarray(value)
        return {"type": "array", "name": name}
    elif type(value) in _KEYS:
        kind = _KEYS[type(value)]
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, dict):
        kind, parts = "dict", value
    else:
        raise _HoldsCodeError
    encoded = {key: _encode(part, f"{name}.{key}", arrays) for key, part in parts.items()}
    return {"type": kind, "parts": encoded}


def _decode(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, list):
        return [_decode(part, arrays) for part in value]
    if not isinstance(value, dict):
        return value
    if value["type"] == "array":
        return arrays[value["name"]]
    parts = {key: _decode(part, arrays) for key, part in value["parts"].items()}
    if value["type"] == "sparse":
        return sparse.coo_array((parts["data"], tuple(parts["at"])), tuple(parts["shape"]))
    return parts if value["type"] == "dict" else _STORABLE[value["type"]](**parts)
