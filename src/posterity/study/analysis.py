"""What `effects` and `fit` must be told, to analyse a study's export as it was designed."""

from typing import TYPE_CHECKING, Any

import numpy as np

from posterity._core.errors import InputError
from posterity.mdp.labels import as_list
from posterity.mdp.objectives import Horizon
from posterity.study.design import Design

if TYPE_CHECKING:
    import pandas as pd

_ROLES: dict[str, Any] = {role: role for role in ("subject", "time", "probability", "available")}
_SUBJECTS_FOR_A_TERM = 2  # with fewer, the degrees of freedom that adjusting takes cost too much


def table_to_analyse(export: "pd.DataFrame") -> "pd.DataFrame":
    """With rewards that came after the deadline counted as missing."""
    rewards = export["reward"].mask(export["late"])
    if rewards.isna().all():
        raise InputError("The study has no rewards yet, so there is nothing to analyse.")
    return export.assign(reward=rewards)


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


def effects_options(design: Design) -> dict[str, Any]:
    """The roles of the export's columns."""
    categorical = ["state"] if design.is_finite else list(design.space.categories)
    return _ROLES | {"categorical": categorical}


def fit_options(design: Design, table: "pd.DataFrame", given: dict[str, Any]) -> dict[str, Any]:
    """The user's, and for the rest the design's."""
    own = {"objective": design.objective or _follow_up(design, table), **design.reading()}
    if design.has_context:
        used = [*as_list(given.get("state", own["state"])), *as_list(given.get("adjust"))]
        own |= _ROLES | {"categorical": [name for name in used if name in design.space.categories]}
    elif not table["available"].all():
        own["available"] = "available"
    is_own_state = as_list(given.get("state", "state")) == ["state"]
    if design.is_finite and ("adjust" in given or not is_own_state):
        del own["states"]  # they list the study's own state alone, and covariates take none
        if design.space.allowed.all():
            del own["allowed"]
    if variables := design.document.get("variables"):
        from posterity.study.learning import stored_agent

        own |= {name: variables[name] for name in ("lags", "inputs")}
        own["prior"] = stored_agent(design).options["prior"]
    return own | given


def _follow_up(design: Design, table: "pd.DataFrame") -> Horizon:
    """A subject's whole time in the study, so that a delayed cost counts.

    Early on, it is as far as a quarter of the subjects have got.
    """
    reached = int(table["subject"].value_counts().quantile(0.75, interpolation="higher"))
    return Horizon(min(reached, design.document["decisions"] or reached))
