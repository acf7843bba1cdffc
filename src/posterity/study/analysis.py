"""What `effects` and `fit` must be told, to analyse a study's export as it was designed."""

from typing import TYPE_CHECKING, Any

import numpy as np

from posterity._core.errors import InputError
from posterity.study.design import Design

if TYPE_CHECKING:
    import pandas as pd

_SUBJECTS_FOR_A_TERM = 2  # with fewer, the degrees of freedom that adjusting takes cost too much


def table_to_analyse(export: "pd.DataFrame") -> "pd.DataFrame":
    """With rewards that came after the deadline counted as missing."""
    if export["reward"].isna().all():
        raise InputError("The study has no rewards yet, so there is nothing to analyse.")
    return export.assign(reward=export["reward"].mask(export["late"]))


def adjusted_for(design: Design, subjects: int) -> list[str]:
    """By default: the state or context, if there are subjects enough for all its terms."""
    space = design.space
    if design.is_finite:
        # Where the choices differ between states, actions can be compared only within a state.
        if len(np.unique(space.allowed[space.allowed.sum(axis=1) > 1], axis=0)) > 1:
            return ["state"]
        names, terms = ["state"], len(space.states)
    else:
        names = list(space.variables.columns)
        terms = 2 * len(names) + sum(len(labels) - 2 for labels in space.categories.values())
    return names if subjects >= _SUBJECTS_FOR_A_TERM * (terms + len(space.actions)) else []


def column_roles(design: Design) -> dict[str, Any]:
    """The options that `effects` and `fit` share."""
    categorical = ["state"] if design.is_finite else list(design.space.categories)
    roles = {role: role for role in ("subject", "time", "probability", "available")}
    return roles | {"categorical": categorical}
